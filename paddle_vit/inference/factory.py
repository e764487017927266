"""`load`: a classifier from any supported source. An ONNX file loads without Paddle."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from paddle_vit.errors import UserError, report_missing_paddle
from paddle_vit.fileio import PathLike
from paddle_vit.inference.onnx_classifier import OnnxClassifier, is_onnx_file

if TYPE_CHECKING:
    from paddle import nn


def load(
    weights: PathLike | None = None,
    *,
    model: nn.Layer | None = None,
    head: int | None = None,
    img_size: int | None = None,
    patch: int | None = None,
    threads: int | None = None,
    device: str | None = None,
) -> Any:
    """Load a classifier.

    Args:
        weights: A weights file, ONNX file, run directory, safetensors file or `hf:OWNER/NAME`.
            By default, the shipped CIFAR-100 weights.
        model: The layer to load the weights into. Required for a custom or modified model.
        head: Number of attention heads, for a bare state dict without the tutorial's shapes.
        img_size: Resample a ViT to this input size, in pixels.
        patch: Resample a ViT to this number of patches per side.
        threads: Number of CPU threads; by default, one per available core.
        device: "auto", "cpu", "gpu" or "gpu:N".

    Returns:
        A `Classifier`. For an ONNX file, a classifier that only predicts and evaluates.

    Raises:
        UserError: If the file is missing or damaged, or does not match the model.
    """
    if weights is not None and is_onnx_file(weights):
        if model is not None or head or img_size or patch or device not in (None, "auto", "cpu"):
            raise UserError(
                f"{weights} is an ONNX file: it runs on the CPU and does not support model, head, "
                "img_size or patch"
            )
        return OnnxClassifier(weights, threads)
    with report_missing_paddle():
        from paddle_vit.inference.loading import load_classifier

    return load_classifier(weights, model, head, img_size, patch, threads, device)
