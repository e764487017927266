"""Loading a Paddle classifier from a file, a run directory or a pretrained model name."""

import copy
import os
from pathlib import Path

from paddle import nn

from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike
from paddle_vit.inference.calibration import Calibration
from paddle_vit.inference.checkpoint import Checkpoint, get_shipped_weights_path, load_checkpoint
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.reference_output import matches_reference_output
from paddle_vit.models.builder import derive_spec
from paddle_vit.models.pretrained import is_pretrained, load_pretrained
from paddle_vit.models.resample import resize_vit
from paddle_vit.models.spec import CUSTOM
from paddle_vit.progress import logger
from paddle_vit.runtime.device import resolve_device, use_device


def load_classifier(
    weights: PathLike | None,
    model: nn.Layer | None,
    head: int | None,
    img_size: int | None,
    patch: int | None,
    threads: int | None,
    device: str | None,
) -> Classifier:
    """Load Paddle weights. `pv.load` documents the parameters."""
    if model is not None and not isinstance(model, nn.Layer):
        raise UserError(f"model must be a paddle.nn.Layer instance, not {model!r}")
    if model is not None and (img_size or patch):
        raise UserError(f"model cannot be combined with img_size={img_size} or patch={patch}")
    checkpoint, source = _read_checkpoint(weights, head), weights or "the shipped file"
    spec = checkpoint.spec
    with use_device(resolve_device(device)):
        if model is not None:
            # Verify on a copy, so that a failure leaves `model` unchanged.
            _create_verified_classifier(checkpoint, source, threads, copy.deepcopy(model))
            if device not in (None, "auto"):
                model.to(device)
            checkpoint.spec = derive_spec(spec, model)
            return Classifier.from_checkpoint(checkpoint, threads, model)
        classifier = _create_verified_classifier(checkpoint, source, threads, None)
        if img_size in (None, spec.img_size) and patch in (None, spec.patch):
            return classifier
        checkpoint.spec, checkpoint.weights = resize_vit(spec, checkpoint.weights, img_size, patch)
        checkpoint.masks.pop("emb.weight", None)
        # Resampling changes the features and the logits.
        checkpoint.ood_detector, checkpoint.calibration = None, Calibration()
        return Classifier.from_checkpoint(checkpoint, threads)


def _read_checkpoint(source: PathLike | None, head: int | None) -> Checkpoint:
    if source is None or source == "shipped":
        source = get_shipped_weights_path()
    if is_pretrained(name := os.fspath(source)):
        origin = {"started_from": name if name.startswith("hf:") else os.path.basename(name)}
        return Checkpoint(*load_pretrained(name), origin=origin)
    return load_checkpoint(_find_latest_weights(Path(name)) if os.path.isdir(name) else name, head)


def _find_latest_weights(directory: Path) -> Path:
    """Search the output directory of `fit`, or of `prune`, whose runs are subdirectories."""
    if (directory / "finished.pdparams").exists():
        return directory / "finished.pdparams"
    states = [*directory.glob("resume.pdstate")] or [*directory.glob("recovery/*/resume.pdstate")]
    if not states:
        raise UserError(f"the directory {directory} has no finished.pdparams or resume.pdstate")
    logger.info(f"the run in {directory} is unfinished; loading its latest checkpoint")
    return max(states, key=os.path.getmtime)


def _create_verified_classifier(
    checkpoint: Checkpoint, source: object, threads: int | None, model: nn.Layer | None
) -> Classifier:
    """Create a classifier, and verify that it reproduces the stored reference output."""
    if model is None and checkpoint.spec.model == CUSTOM:
        raise UserError(
            f"{source} contains the weights of a custom or modified model: build that model in "
            "Python, and call pv.load(path, model=...)"
        )
    try:
        classifier = Classifier.from_checkpoint(checkpoint, threads, model)
    except UserError as error:
        raise UserError(f"{source} does not match the model: {error}") from None
    reference = checkpoint.reference_output
    if reference and not matches_reference_output(reference, classifier.model, checkpoint.spec):
        cause = "model differs from the saved model"
        if model is None:
            cause = "it was saved with different code, such as an edited vit.py or a patched class"
        raise UserError(
            f"the logits do not match the reference output in {source}: {cause}. "
            "Pass the saved model's layers with pv.load(path, model=...)"
        )
    return classifier
