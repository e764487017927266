"""Checkpoints, prediction, evaluation and export."""
