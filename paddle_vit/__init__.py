"""Learn, train, prune and use a small Vision Transformer in PaddlePaddle.

Names are imported on first use, so that the command line starts without Paddle.
"""

from __future__ import annotations

import importlib
from typing import Any

from paddle_vit.errors import report_missing_paddle

__version__ = "0.3.0"

_EXPORTS = {
    "models.vit": ("Patches", "Mlp", "MultiHeadSelfAttention", "TransformerEncoder", "ViT"),
    "models.convnets": ("ResNet", "SmallCnn"),
    "data.dataset": ("Data",),
    "data.split": ("Split",),
    "data.image_io": ("ImageRule", "read_image"),
    "data.batches": ("Augmentation", "Batches"),
    "data.factory": ("load_dataset",),
    "data.transforms": ("AutoTransforms",),
    "pruning.pruner": ("Pruner",),
    "inference.classifier": ("Classifier",),
    "inference.factory": ("load",),
    "inference.metrics": ("Evaluation",),
    "inference.predictions": ("Prediction", "write_csv"),
    "training.losses": ("LabelSmoothingCrossEntropyLoss",),
    "training.schedules": ("get_scheduler",),
    "config": ("Recipe",),
    "recipes": ("get_recipe",),
    "training.trainer": ("StopTraining",),
    "inspection": ("Inspection", "inspect"),
    "training.fit": ("Run", "fit"),
    "compression": ("prune",),
    "inference.export": ("export_model",),
    "errors": ("UserError", "NothingToScoreError"),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with report_missing_paddle():
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "plots"]
