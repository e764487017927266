"""`prune`: structured pruning, weight masks, resumable recovery training and the report."""

import dataclasses
import json
import math
import numbers
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_vit.compression_report import (
    PruneReport,
    check_report_paths,
    create_report,
    write_report,
)
from paddle_vit.config import Recipe
from paddle_vit.data.dataset import Data, compute_checksum
from paddle_vit.data.migration import split_as_format_1
from paddle_vit.data.provenance import resplit_for_provenance
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike, atomic_write
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.inputs import load_model_inputs
from paddle_vit.inference.ood import OodDetector
from paddle_vit.models.builder import build_model, derive_spec, get_weights
from paddle_vit.progress import logger
from paddle_vit.pruning.pruner import Pruner, get_masks
from paddle_vit.pruning.reconstruction import prune_with_reconstruction
from paddle_vit.pruning.search import format_architecture, list_candidates, search_architecture
from paddle_vit.recipes import get_recipe
from paddle_vit.runtime.device import use_device
from paddle_vit.training.fit import fit
from paddle_vit.training.state import STATE_FILE, lock_directory, read_state, read_stored_recipe

_REQUEST_FILE, _RUN_DIRECTORY = "recovery/request.json", "recovery/run"
_STRUCTURED_PRUNING_RATIO = 3  # pruned per kept weight; recovery treats it like 75% sparsity
_RECONSTRUCTION_IMAGE_COUNT, _SEARCH_IMAGE_COUNT = 1000, 512  # for an 8x8 patch grid
_OOD_IMAGE_COUNT = 5000
_CURVE_SPARSITIES = 0.25, 0.5, 0.75, 0.9
_CURVE_IMAGE_COUNT = 1000


@dataclasses.dataclass(frozen=True)
class _MaskOptions:
    """The arguments of `prune` that control masks, other than the sparsity."""

    bank_size: int | None
    globally: bool
    layers: Sequence[str] | None
    reconstruct: bool


def prune(
    classifier: Classifier,
    sparsity: float | None = None,
    bank_size: int | None = None,
    *,
    speedup: float | None = None,
    data: Data | None = None,
    globally: bool = False,
    layers: Sequence[str] | None = None,
    reconstruct: bool = True,
    epochs: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    curve: bool = False,
    holdout: int | None = None,
    limit: int | None = None,
) -> PruneReport:
    """Prune a copy of `classifier` to a smaller architecture, to sparse weights, or both.

    Args:
        classifier: The model to prune. It is not modified.
        sparsity: The fraction of weights to mask, from 0 to 1, including earlier pruning.
        bank_size: Reach `sparsity` in each bank of this many inputs of each Linear output.
        speedup: The target inference speedup of structured pruning, above 1. Requires the
            built-in ViT and `data`.
        data: Training images for calibration and recovery, and test images for evaluation.
        globally: Use one magnitude threshold for all layers.
        layers: Shell patterns for the layers to mask; see `Pruner`.
        reconstruct: Refit the weights that the masks keep, if there is `data`.
        epochs: Epochs of recovery training. The default is 0 without `speedup`, and otherwise
            3 epochs or 100 steps, whichever is longer.
        out: The output directory for the weights, the report and the recovery run.
        resume: Continue the recovery run in `out`.
        curve: Also plot top-1 accuracy against sparsity, without retraining, into `out`.
        holdout: Evaluate on about this many images held out of the training split.
        limit: Use at most this many images of each split, after `holdout` is applied.

    Returns:
        The pruned classifier, with accuracy, size and speed before and after pruning.

    Raises:
        UserError: An argument is invalid, `speedup` is unreachable, `data` has unknown classes,
            or `out` holds earlier results or a run that these arguments do not resume.
    """
    dense = classifier.with_model(classifier.model, derive_spec(classifier.spec, classifier.model))
    options = _MaskOptions(bank_size, globally, layers, reconstruct)
    _check_targets(dense, sparsity, speedup, options)
    if epochs is not None and epochs < 0:
        raise UserError(f"epochs must be at least 0, not {epochs}")
    if data is not None:
        state = read_state(Path(out) / _RUN_DIRECTORY) if resume and out is not None else None
        if state and state.began_in_format_1:
            data = split_as_format_1(data)
        data = _prepare_data(data, dense, holdout, limit)
    elif speedup or epochs or curve:
        raise UserError("speedup, epochs and curve require data (--data), but data is None")
    request = _serialize_request(dense, sparsity, speedup, epochs, options)

    with tempfile.TemporaryDirectory() as temporary_directory, use_device(dense.device):
        directory = Path(out or temporary_directory)
        with lock_directory(directory, resume=False):
            check_report_paths(directory)
            _check_stored_request(directory, request, resume)
            recipe = stored_recipe = None
            if data is not None and (epochs or (speedup and epochs is None)):
                recipe = create_recovery_recipe(dense, data, sparsity, bool(speedup), epochs)
                stored_recipe = read_stored_recipe(directory / _RUN_DIRECTORY)

            pruned = dense
            if stored_recipe is None:  # otherwise the stored run has the pruned weights
                if speedup and data is not None:
                    pruned = _prune_to_speedup(pruned, speedup, data)
                if sparsity is not None:
                    method = "with reconstruction" if data and reconstruct else "by magnitude"
                    logger.info(f"pruning to {sparsity:.0%} sparsity {method}")
                    pruned = _prune_to_sparsity(pruned, sparsity, data, options)
            if recipe is not None and data is not None:
                with atomic_write(directory / _REQUEST_FILE) as file:
                    file.write(request)
                pruned = fit(
                    stored_recipe or recipe,
                    _create_recovery_data(dense, data, recipe.eval_images),
                    directory / _RUN_DIRECTORY,
                    resume=stored_recipe is not None,
                    init=pruned,
                    # The built-in convnets recover from the labels alone.
                    teacher=None if dense.spec.model in ("cnn", "resnet") else dense,
                    threads=dense.threads,
                    device=dense.device,
                ).classifier

            pruned.provenance |= dense.provenance
            pruned.ood_detector = _refit_ood_detector(classifier.ood_detector, pruned, data)
            report = create_report(dense, pruned, data, layers, measure_speed=speedup is not None)
            if out is not None:
                points = _measure_sparsity_curve(dense, data, options) if data and curve else {}
                write_report(report, points, directory)
    return report


def _check_targets(
    dense: Classifier, sparsity: float | None, speedup: float | None, options: _MaskOptions
) -> None:
    """Reject an invalid or unreachable `sparsity` or `speedup` before any work is done."""
    if sparsity is not None:
        pruner = Pruner(dense.model, options.layers)
        pruner.compute_masks(sparsity, options.bank_size, globally=options.globally)
    elif speedup is None:
        raise UserError("specify --speedup for a faster model, --sparsity for masks, or both")
    elif options.bank_size or options.globally or options.layers:
        raise UserError("--bank-size, --global and --layers apply to masks and require --sparsity")
    if speedup is not None:
        if not isinstance(speedup, numbers.Real) or not speedup > 1:
            raise UserError(f"speedup must be a number above 1, not {speedup!r}")
        if dense.spec.model != "vit":
            raise UserError(
                f"--speedup requires the built-in ViT, not a {dense.spec.model} model; "
                "--sparsity supports any model"
            )
        list_candidates(dense.spec, speedup)


def _prepare_data(data: Data, dense: Classifier, holdout: int | None, limit: int | None) -> Data:
    data = resplit_for_provenance(data, dense.provenance)
    data = (data.split_holdout(holdout) if holdout else data).limited(limit)
    logger.info(data.describe())
    data = dataclasses.replace(data, skipped=())  # so that fit does not log them again
    dense.map_labels(data, data.train)  # raises for classes that the model does not know
    if not len(data.train):
        raise UserError(f"{data.name} has no training images; calibration requires at least 1")
    return data


def _serialize_request(
    dense: Classifier,
    sparsity: float | None,
    speedup: float | None,
    epochs: int | None,
    options: _MaskOptions,
) -> bytes:
    """Return the contents of request.json. This is a stored format, compared byte for byte."""
    checksum = compute_checksum(*get_weights(dense.model).values())
    request: list[Any] = [checksum, sparsity, options.bank_size, options.globally]
    request += [list(options.layers or ()), options.reconstruct, epochs]
    if speedup:
        request.append(speedup)
    return json.dumps({"request": request}, default=float).encode()  # `default`: numpy scalars


def _check_stored_request(directory: Path, request: bytes, resume: bool) -> None:
    """Check that a recovery run in `directory` was started by the same `request`."""
    path = directory / _REQUEST_FILE
    if path.exists():
        if not resume:
            raise UserError(
                f"{directory} holds a recovery run: continue it with --resume (resume=True), "
                "or choose another --out"
            )
        if path.read_bytes() != request:
            raise UserError(
                f"cannot resume {directory}: the weights or settings differ from {_REQUEST_FILE}"
            )
    if resume and not (directory / _RUN_DIRECTORY / STATE_FILE).exists():
        logger.info(f"found no run to resume in {directory}; starting a new one")


def _sample_calibration_data(
    classifier: Classifier, data: Data, count: int
) -> tuple[np.ndarray, Data]:
    """Return up to `count` training images as model inputs, and `data` restricted to them."""
    spec = classifier.spec
    # Memory grows with the number of tokens or pixels, so fewer large images are used.
    relative_size = spec.patch**2 / 64 if spec.model == "vit" else spec.img_size**2 / 128
    split = data.train.limited(max(16, int(count / max(1, relative_size))))
    inputs = load_model_inputs(split, np.arange(len(split)), spec, classifier.threads)
    return inputs, dataclasses.replace(data, train=split)


def _prune_to_speedup(dense: Classifier, speedup: float, data: Data) -> Classifier:
    logger.info(f"searching for a {speedup:g}x speedup over {format_architecture(dense.spec)}")
    if get_masks(dense.model):
        logger.warning("structured pruning discards the existing masks; --sparsity sets new ones")
    inputs, calibration_data = _sample_calibration_data(dense, data, _SEARCH_IMAGE_COUNT)
    inputs = np.random.default_rng(0).permutation(inputs)
    half = len(inputs) // 2
    validation_inputs = inputs[: max(1, half)]  # a single image is used for both purposes
    spec, weights = search_architecture(
        dense.model, dense.spec, speedup, inputs[half:], validation_inputs, dense.threads
    )
    logger.info(f"pruned to {format_architecture(spec)}")
    pruned = dense.with_model(build_model(spec, weights), spec)
    pruned.model.eval()
    pruned.origin["cut_for_speedup"] = float(speedup)
    pruned.provenance = pruned.provenance.add_dataset(calibration_data, pruned.threads)
    return pruned


def _prune_to_sparsity(
    dense: Classifier, sparsity: float, data: Data | None, options: _MaskOptions
) -> Classifier:
    pruned = dense.copy()
    pruned.model.eval()
    pruned.origin["pruned_to"] = float(sparsity)
    pruner, bank_size = Pruner(pruned.model, options.layers), options.bank_size
    if data is None or not options.reconstruct:
        pruner.prune(sparsity, bank_size, globally=options.globally)
        return pruned
    inputs, calibration_data = _sample_calibration_data(pruned, data, _RECONSTRUCTION_IMAGE_COUNT)
    prune_with_reconstruction(
        pruner, inputs, sparsity, bank_size, globally=options.globally, threads=pruned.threads
    )
    pruned.provenance = pruned.provenance.add_dataset(calibration_data, pruned.threads)
    return pruned


def create_recovery_recipe(
    dense: Classifier, data: Data, sparsity: float | None, structured: bool, epochs: int | None
) -> Recipe:
    """Return the `recover` recipe, with learning rates scaled to the amount of pruning."""
    base = get_recipe("recover")
    # The more weights are pruned per kept weight, the further the kept weights have to move.
    pruning_ratio = sparsity / max(0.2, 1 - sparsity) if sparsity else 0
    if not structured:
        return get_recipe("recover", epochs=epochs, muon_lr=base.muon_lr * pruning_ratio)
    duration = {"epochs": 3, "min_steps": 100} if epochs is None else {"epochs": epochs}
    flip = _is_flip_invariant(dense, data)  # `fit` then exempts the classes that mirror each other
    recipe = get_recipe("recover", **duration, min_batches=16, flip=flip, check_flips=True)
    # Smaller batches give noisier gradients: scale the learning rates by the square-root rule.
    scale = math.sqrt(recipe.resolve_schedule(len(data.train)).batch_size / base.batch_size)
    muon_lr = base.muon_lr * max(_STRUCTURED_PRUNING_RATIO, pruning_ratio)
    return dataclasses.replace(recipe, lr=base.lr * scale, muon_lr=muon_lr * scale)


def _is_flip_invariant(dense: Classifier, data: Data) -> bool:
    """Return whether a horizontal flip preserves at least 80% of the model's predictions."""
    if data.train.are_tensors:
        return False
    pixels = data.train.limited(64).load_pixels(dense.spec.rule, dense.threads)
    original, flipped = (dense.logits(view).argmax(axis=1) for view in (pixels, pixels[:, :, ::-1]))
    return bool((original == flipped).mean() >= 0.8)


def _create_recovery_data(dense: Classifier, data: Data, test_count: int | None) -> Data:
    """Map the labels to the model's classes, and limit the test split; the report uses it all."""
    splits = data.train, data.test.limited(test_count)
    train, test = (split.with_labels(dense.map_labels(data, split)) for split in splits)
    return dataclasses.replace(data, train=train, test=test, classes=dense.classes)


def _refit_ood_detector(
    original: OodDetector | None, pruned: Classifier, data: Data | None
) -> OodDetector | None:
    """Fit a replacement for the `original` detector, since pruning changes the features."""
    if original is None:
        return None
    if data is not None:
        split = data.train.limited(max(_OOD_IMAGE_COUNT, 4 * len(pruned.classes)))
        labels = pruned.map_labels(data, split)
        if len(np.unique(labels)) == len(pruned.classes):
            features = pruned.extract_features(split)
            detector = OodDetector.fit(features, labels, split.get_duplicate_groups())
            return detector.cap_threshold(original.threshold)
    logger.warning(
        "the pruned model will not flag unfamiliar images: that requires data for all its classes"
    )
    return None


def _measure_sparsity_curve(
    dense: Classifier, data: Data, options: _MaskOptions
) -> dict[float, float]:
    """Return top-1 accuracy by sparsity, without retraining, on test images that no model used."""
    provenance = dense.provenance.add_dataset(data, dense.threads)
    is_leaked = provenance.contains(data.test, dense.threads)
    split = data.test.take(np.flatnonzero(~is_leaked)) if is_leaked.any() else data.test
    split = split.limited(_CURVE_IMAGE_COUNT)
    if not len(split):
        logger.warning("no sparsity curve: every test image is also a training image")
        return {}
    split = split.with_labels(dense.map_labels(data, split))
    pruner = Pruner(dense.model, options.layers)
    points = {pruner.sparsity: dense.evaluate_split(split).top1}
    for sparsity in _CURVE_SPARSITIES:
        if sparsity > max(pruner.report().values()):
            points[sparsity] = (
                _prune_to_sparsity(dense, sparsity, data, options).evaluate_split(split).top1
            )
    return points
