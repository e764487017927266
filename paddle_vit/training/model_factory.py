"""Creates a run's initial classifier: from scratch, a model, stored weights or a teacher."""

import dataclasses
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_vit.config import Architecture, Recipe
from paddle_vit.data.dataset import Data, measure_statistics
from paddle_vit.data.image_io import ImageRule
from paddle_vit.errors import UserError
from paddle_vit.inference.checkpoint import Checkpoint
from paddle_vit.inference.classifier import Classifier, get_model_record
from paddle_vit.inference.factory import load
from paddle_vit.inference.inputs import load_model_inputs
from paddle_vit.models.builder import build_model, derive_spec, get_weights
from paddle_vit.models.initialization import (
    apply_scaled_init,
    initialize_local_attention,
    whiten_patch_embedding,
)
from paddle_vit.models.resample import renormalize_vit, resize_vit
from paddle_vit.models.spec import CUSTOM, ModelSpec
from paddle_vit.models.vit import Patches, ViT
from paddle_vit.progress import logger
from paddle_vit.pruning.structured import prune_structure
from paddle_vit.recipes import PRETRAINED_VIT, get_recipe
from paddle_vit.training.autoconfig import select_resolution
from paddle_vit.training.linear_probe import fit_classifier_head

_CALIBRATION_IMAGE_COUNT = 256
_MAX_WHITENING_DIM = 4096  # values per patch; the whitening matrix is square in this


def create_from_scratch(recipe: Recipe, data: Data, threads: int) -> Classifier:
    """Initialize the recipe's architecture randomly."""
    architecture = _get_architecture(recipe) | {"patch": recipe.patch or ModelSpec.patch}
    size = recipe.img_size or ModelSpec.img_size
    spec = _create_spec(recipe, data, size, data.channels, threads, **architecture)
    paddle.seed(recipe.seed + 1)  # Paddle treats 0 as "seed from the clock"
    weights, rng = get_weights(build_model(spec)), np.random.default_rng([recipe.seed, 3])
    if spec.model == "vit":
        if recipe.scaled_init:
            apply_scaled_init(weights, spec, rng)
        if recipe.whiten:
            whiten_patch_embedding(weights, _sample_patches(spec, data, threads))
        if recipe.local_heads:
            initialize_local_attention(weights, spec, rng)
    return Classifier.from_checkpoint(Checkpoint(spec, weights), threads)


def create_from_model(model: nn.Layer, recipe: Recipe, data: Data, threads: int) -> Classifier:
    """Wrap `model` without copying it. A classifier's model keeps its preprocessing."""
    if record := get_model_record(model):
        spec = _adapt_preprocessing(record.spec, recipe, data)
        size = recipe.img_size or spec.img_size
        spec = derive_spec(dataclasses.replace(spec, classes=data.classes, img_size=size), model)
        return Classifier(model, spec, record.origin, threads, record.provenance)
    size, channels = recipe.img_size or ModelSpec.img_size, data.channels
    if isinstance(model, ViT):
        size, channels = recipe.img_size or model.img_size, model.in_c
    spec = derive_spec(_create_spec(recipe, data, size, channels, threads, model=CUSTOM), model)
    return Classifier(model, spec, {"started_from": "the model's own weights"}, threads)


def create_from_weights(
    init: Classifier, recipe: Recipe, data: Data, threads: int
) -> tuple[Classifier, Recipe]:
    """Copy `init` at the run's resolution, with a new head for new classes. Return its recipe."""
    if derive_spec(init.spec, init.model).model == CUSTOM:
        if init.classes != data.classes:
            raise UserError(
                f"init is a custom model whose classes differ from those of {data.name}: replace "
                "its classifier head and pass it as model="
            )
        return create_from_model(init.copy().model, recipe, data, threads), recipe
    checkpoint = _create_resized_checkpoint(init, recipe, data)
    overrides = recipe.get_overrides()
    for name, requested in _get_architecture(recipe).items():
        actual = getattr(checkpoint.spec, name)
        if name in overrides and requested not in (actual, getattr(Architecture, name)):
            logger.warning(f"{name} is {actual}, not {requested}: init determines the architecture")
    if checkpoint.spec.classes != data.classes or recipe.epochs == 0:
        return fit_classifier_head(checkpoint, data, recipe, threads)
    return Classifier.from_checkpoint(checkpoint, threads), recipe


def create_from_teacher(
    teacher: Classifier, recipe: Recipe, data: Data, threads: int
) -> Classifier:
    """Prune a copy of `teacher` to the recipe's architecture, if both are ViTs."""
    teacher_spec = derive_spec(teacher.spec, teacher.model)  # the model may be modified
    if teacher_spec.model != "vit" or recipe.model != "vit":
        recipe = dataclasses.replace(recipe, resize=teacher_spec.resize)
        return create_from_scratch(recipe, data, threads)
    architecture: dict[str, Any] = _get_architecture(recipe) | {
        "is_cls_token": teacher_spec.is_cls_token,
        "img_size": recipe.img_size or teacher_spec.img_size,
        "patch": recipe.patch or teacher_spec.patch,
    }
    spec = dataclasses.replace(teacher_spec, **architecture)
    sample = _sample_inputs(teacher_spec, data, _CALIBRATION_IMAGE_COUNT, threads)
    weights = prune_structure(teacher.model, teacher_spec, sample, spec, threads)
    if data.statistics:  # the tutorial's code normalizes with the dataset's statistics
        spec, weights = renormalize_vit(spec, weights, *data.statistics)
    return Classifier.from_checkpoint(Checkpoint(spec, weights, origin=teacher.origin), threads)


def load_backbone(
    data: Data, source: str = PRETRAINED_VIT, threads: int | None = None
) -> Classifier:
    """Load `source` with the resolution and preprocessing that the `head` recipe uses on `data`."""
    checkpoint = _create_resized_checkpoint(load(source, threads=threads), get_recipe("head"), data)
    return Classifier.from_checkpoint(checkpoint, threads)


def _get_architecture(recipe: Recipe) -> dict[str, Any]:
    return {field.name: getattr(recipe, field.name) for field in dataclasses.fields(Architecture)}


def _get_default_resize(data: Data) -> str:
    """Built-in datasets have centered subjects. In other images, a crop could remove it."""
    return "crop" if data.is_builtin else "squash"


def _create_spec(
    recipe: Recipe, data: Data, size: int, channels: int, threads: int, **architecture: Any
) -> ModelSpec:
    """Create a spec whose preprocessing is derived from the training images."""
    # This validates the architecture before any image is decoded.
    spec = ModelSpec(data.classes, (0.0,), (1.0,), size, **architecture)
    if data.train.are_tensors:
        return _adapt_to_tensors(spec, data)
    resize = recipe.resize or _get_default_resize(data)
    rule = ImageRule(size, channels, resize, data.get_value_range())
    known_statistics = data.statistics if channels == data.channels else None
    mean, std = known_statistics or measure_statistics(data.train.load_pixels(rule, threads))
    return dataclasses.replace(
        spec, mean=mean, std=std, resize=rule.resize, value_range=rule.value_range
    )


def _adapt_to_tensors(spec: ModelSpec, data: Data) -> ModelSpec:
    channels, height, width = data.train.load_tensors(np.arange(1)).shape[1:]
    return dataclasses.replace(
        spec,
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
        img_size=height,
        img_width=None if width == height else width,
        takes_tensors=True,
    )


def _adapt_preprocessing(spec: ModelSpec, recipe: Recipe, data: Data) -> ModelSpec:
    """Adapt a trained model's spec to `data`. With the same classes, it keeps its resize mode."""
    if data.train.are_tensors:
        return _adapt_to_tensors(spec, data)
    if spec.takes_tensors:
        raise UserError(f"these weights were trained on float tensors, but {data.name} has images")
    if spec.classes == data.classes:
        resize, value_range = spec.resize, spec.value_range or data.get_value_range()
    else:
        resize, value_range = _get_default_resize(data), data.get_value_range()
    if spec.classes != data.classes or recipe.resize:  # a publisher's margin would hide the edges
        spec = dataclasses.replace(spec, crop_fraction=1.0)
    return dataclasses.replace(spec, resize=recipe.resize or resize, value_range=value_range)


def _create_resized_checkpoint(init: Classifier, recipe: Recipe, data: Data) -> Checkpoint:
    checkpoint = init.to_checkpoint()
    spec, size = checkpoint.spec, recipe.img_size
    is_pretrained_vit = spec.model == "vit" and checkpoint.origin.keys() == {"started_from"}
    if data.train.are_tensors:
        size = _adapt_to_tensors(spec, data).img_size
    elif size is None and is_pretrained_vit:
        size = select_resolution(recipe, data, spec)
    if size not in (None, spec.img_size) or recipe.patch not in (None, spec.patch):
        spec, checkpoint.weights = resize_vit(spec, checkpoint.weights, size, recipe.patch)
        checkpoint.masks = {
            key: mask
            for key, mask in checkpoint.masks.items()
            if mask.shape == checkpoint.weights[key].shape
        }
    checkpoint.spec, checkpoint.ood_detector = _adapt_preprocessing(spec, recipe, data), None
    return checkpoint


def _sample_patches(spec: ModelSpec, data: Data, threads: int) -> np.ndarray:
    """Return flattened training patches, [N, channels * patch_size**2]."""
    patch_dim = spec.channels * spec.patch_size**2
    if patch_dim > _MAX_WHITENING_DIM:
        raise UserError(
            f"patches of {spec.patch_size} px are too large to whiten ({patch_dim} values, at most "
            f"{_MAX_WHITENING_DIM}): pass a larger --patch (patches per side), or --no-whiten"
        )
    sample = _sample_inputs(spec, data, min(1000, 1 + 2**22 // spec.img_size**2), threads)
    return Patches(spec.patch_size)(paddle.to_tensor(sample)).numpy().reshape(-1, patch_dim)


def _sample_inputs(spec: ModelSpec, data: Data, count: int, threads: int) -> np.ndarray:
    return load_model_inputs(data.train, data.train.sample_indices(count), spec, threads)
