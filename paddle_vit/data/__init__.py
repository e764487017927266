"""Datasets, image files, augmentation and batches."""
