"""Plotting functions. Each returns a figure, which Jupyter displays and `save` writes."""

from paddle_vit.plots.charts import (
    confusion,
    curves,
    learning_rate,
    masks,
    sparsity_curve,
    tradeoff,
)
from paddle_vit.plots.figure import Figure, check_path, save
from paddle_vit.plots.images import mistakes, patches, predictions, samples

__all__ = [
    "Figure",
    "check_path",
    "confusion",
    "curves",
    "learning_rate",
    "masks",
    "mistakes",
    "patches",
    "predictions",
    "samples",
    "save",
    "sparsity_curve",
    "tradeoff",
]
