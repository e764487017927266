"""Searching for the pruned ViT architecture that reaches a target speedup most accurately."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from paddle_vit.errors import UserError
from paddle_vit.models.builder import build_model
from paddle_vit.models.resample import resize_images
from paddle_vit.models.spec import ModelSpec, Weights
from paddle_vit.numerics import log_softmax
from paddle_vit.progress import logger
from paddle_vit.pruning.structured import prune_structure
from paddle_vit.runtime.engine import run_forward

# The elementwise cost of a token feature, an MLP unit and an attention score, in multiplications.
_FEATURE_COST, _UNIT_COST, _SCORE_COST = 150, 60, 60
_SPEEDUP_MARGIN = 1.12  # the speedup has to hold on other runtimes and CPUs
_RECOVERABLE_FRACTION = 2 / 3  # of the divergence that is not caused by a lower resolution
_MLP_SIZE_STEP = 16  # a multiple of the SIMD width


def estimate_cost(spec: ModelSpec) -> float:
    """Estimate the time per image, in multiplications. Unlike a timing, this is deterministic."""
    tokens, width, units = spec.patch**2 + spec.is_cls_token, spec.hidden, spec.mlp_hidden
    products = width * (4 * width + 2 * units + 2 * tokens)
    elementwise = _FEATURE_COST * width + _UNIT_COST * units + _SCORE_COST * spec.head * tokens
    embedding = spec.channels * spec.img_size**2 * (width + _FEATURE_COST)
    block = tokens * (products + elementwise)
    # With a class token, the last block needs only the keys and values of the patch tokens.
    last_block = tokens * width * (3 * width + _FEATURE_COST) if spec.is_cls_token else block
    return embedding + (spec.num_layers - 1) * block + last_block + width * len(spec.classes)


def format_architecture(spec: ModelSpec) -> str:
    return (
        f"{spec.img_size} px in {spec.patch}x{spec.patch} patches, {spec.num_layers} blocks, "
        f"width {spec.hidden}, {spec.head} heads, MLP {spec.mlp_hidden}"
    )


def _reduce_width(spec: ModelSpec) -> Iterator[ModelSpec]:
    """Remove whole heads, and shrink the MLP roughly in proportion."""
    yield spec
    for num_heads in range(spec.head - 1, 0, -1):
        reduced = dataclasses.replace(
            spec, head=num_heads, hidden=spec.hidden // spec.head * num_heads
        )
        min_units = 0.75 * spec.mlp_hidden * num_heads / spec.head
        yield from (smaller for smaller in _reduce_mlp(reduced) if smaller.mlp_hidden >= min_units)


def _reduce_mlp(spec: ModelSpec) -> Iterator[ModelSpec]:
    yield spec
    for units in reversed(range(_MLP_SIZE_STEP, spec.mlp_hidden, _MLP_SIZE_STEP)):
        yield dataclasses.replace(spec, mlp_hidden=units)


def _reduce_depth(spec: ModelSpec) -> Iterator[ModelSpec]:
    for num_layers in range(spec.num_layers, 0, -1):
        yield dataclasses.replace(spec, num_layers=num_layers)


_STRATEGIES = {"width": _reduce_width, "mlp": _reduce_mlp, "depth": _reduce_depth}


def list_candidates(spec: ModelSpec, speedup: float) -> list[dict[str, ModelSpec]]:
    """List each strategy's largest architecture that reaches `speedup`, by increasing grid size."""
    budget, grids = estimate_cost(spec) / speedup / _SPEEDUP_MARGIN, []
    # The patch size is fixed, so a smaller grid needs a smaller image. Tensors cannot be resized.
    for grid_size in [spec.patch] if spec.takes_tensors else range(spec.patch, 0, -1):
        resized = dataclasses.replace(spec, patch=grid_size, img_size=grid_size * spec.patch_size)
        candidates = {}
        for strategy, reduce in _STRATEGIES.items():
            feasible = (smaller for smaller in reduce(resized) if estimate_cost(smaller) <= budget)
            if largest := next(feasible, None):
                candidates[strategy] = largest
        if candidates:
            grids.append(candidates)
        if estimate_cost(resized) <= budget:
            break
    if not grids:
        min_cost = min(estimate_cost(s) for reduce in _STRATEGIES.values() for s in reduce(resized))
        raise UserError(
            f"speedup={speedup:g} is unreachable: the smallest candidate has an estimated speedup "
            f"of {estimate_cost(spec) / min_cost / _SPEEDUP_MARGIN:.3g}"
        )
    return grids[::-1]


def search_architecture(
    model: Any,
    spec: ModelSpec,
    speedup: float,
    inputs: np.ndarray,
    validation_inputs: np.ndarray,
    threads: int | None = None,
) -> tuple[ModelSpec, Weights]:
    """Fit candidates to `inputs`, and return the one expected to recover closest to `model`.

    Larger grids are tried with the best strategy so far, until two in a row do not improve.
    """
    log_p = log_softmax(run_forward(model, validation_inputs, threads))
    if not np.isfinite(log_p).all():
        raise UserError("the model returns NaN or infinite logits; expected finite weights")

    def compute_kl_divergence(student: Any, images: np.ndarray) -> float:
        log_q = log_softmax(run_forward(student, images, threads))
        return float((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean())

    best: tuple[ModelSpec, Weights] = spec, {}
    best_loss, best_strategy, grids_since_best = np.inf, "", 0
    for candidates in list_candidates(spec, speedup):
        grids_since_best += 1
        # If the smaller grid alone reaches the speedup, all strategies give the same candidate.
        strategies = {target: strategy for strategy, target in candidates.items()}
        images = resize_images(validation_inputs, next(iter(strategies)).img_size)
        resize_divergence = compute_kl_divergence(model, resize_images(images, spec.img_size))
        for target in [candidates[best_strategy]] if best_strategy in candidates else strategies:
            weights = prune_structure(model, spec, inputs, target, threads)
            divergence = compute_kl_divergence(build_model(target, weights), images)
            logger.info(
                f"  {format_architecture(target)}: KL divergence {divergence:.4f} "
                f"({resize_divergence:.4f} from resizing alone)"
            )
            loss = divergence - _RECOVERABLE_FRACTION * max(0, divergence - resize_divergence)
            if loss < best_loss:
                best, best_loss, grids_since_best = (target, weights), loss, 0
                best_strategy = strategies[target] if len(strategies) > 1 else ""
        if grids_since_best == 2:
            break
    return best
