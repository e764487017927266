"""Adapts a recipe to a run's model and data, and logs each change."""

import dataclasses
import math

from paddle import nn

from paddle_vit.config import FIELD_GROUPS, Recipe
from paddle_vit.data.dataset import Data, format_names
from paddle_vit.inference.classifier import Classifier
from paddle_vit.models.introspection import get_block_matrices
from paddle_vit.models.spec import ModelSpec
from paddle_vit.progress import logger
from paddle_vit.training.flips import Axes, find_label_changes

_MIN_GRID_SIZE = 8  # patches per side
_PATCH_BUDGET = 12_000 * 14**2  # per run: ten minutes of a ViT-S on two cores
_FLIP_AXES: dict[str, Axes] = {"flip": (2,), "vertical_flip": (1,)}


def disable_options(recipe: Recipe, names: list[str], reason: str) -> Recipe:
    """Reset the fields `names` to their defaults, and log those that change."""
    default_recipe = Recipe()
    defaults = {name: getattr(default_recipe, name) for name in names}
    changes = {name: value for name, value in defaults.items() if getattr(recipe, name) != value}
    if changes:
        logger.info(f"disabled {', '.join(changes)}: {reason}")
    return dataclasses.replace(recipe, **changes)


def adapt_recipe_to_inputs(
    recipe: Recipe, data: Data, has_custom_model: bool, has_custom_loss: bool
) -> Recipe:
    """Disable the options that do not apply to a custom model, a custom loss or tensor data."""
    if has_custom_model:
        names = ["init", "scaled_init", "whiten", "local_heads"]
        names += ["dropout", "attn_dropout", "mlp_dropout"]
        recipe = disable_options(recipe, names, "model= keeps its own weights and dropout")
    if has_custom_loss:
        recipe = disable_options(recipe, ["cutmix"], "a custom loss takes one label per image")
    if data.train.are_tensors:
        names = [field.name for field in FIELD_GROUPS["augmentation"]]
        recipe = disable_options(recipe, names, "float tensors are not augmented")
    return recipe


def adapt_recipe_to_model(recipe: Recipe, spec: ModelSpec, model: nn.Layer) -> Recipe:
    """Disable the options that require a ViT, if `model` is not one."""
    if spec.model != "vit":
        reason = "patch dropping requires the built-in ViT"
        recipe = disable_options(recipe, ["first_patches"], reason)
    if recipe.optimizer == "muon" and not get_block_matrices(model):
        logger.info("optimizer='muon' requires TransformerEncoder blocks; using 'adamw'")
        recipe = dataclasses.replace(recipe, optimizer="adamw")
    return recipe


def select_resolution(recipe: Recipe, data: Data, spec: ModelSpec) -> int:
    """Return a pretrained ViT's input size in pixels, limited by the images and by the budget."""
    data_size = min(max(data.get_typical_size(), 32), spec.img_size)
    if recipe.patch:
        return recipe.patch * math.ceil(data_size / recipe.patch)
    reason = "to match the data"
    if data_size <= _MIN_GRID_SIZE * spec.patch_size:  # use smaller patches, not fewer
        size = _MIN_GRID_SIZE * math.ceil(data_size / _MIN_GRID_SIZE)
    else:
        inference_count = min(len(data.train), recipe.head_images) + len(data.test)
        image_cost = recipe.epochs * len(data.train) + inference_count / 2
        max_grid_size = max(_MIN_GRID_SIZE, math.isqrt(int(_PATCH_BUDGET / image_cost)))
        grid_size = math.ceil(data_size / spec.patch_size)
        if grid_size > max_grid_size:
            grid_size, reason = max_grid_size, "to limit the training time"
        size = grid_size * spec.patch_size
    if size >= spec.img_size:
        logger.info(f"images: {spec.img_size} px, the model's native size")
        return spec.img_size
    cost_ratio = spec.patch**2 / max(_MIN_GRID_SIZE, size // spec.patch_size) ** 2
    logger.info(
        f"images: {size} px, {reason}; {spec.img_size} px would take {cost_ratio:.1f} times as long"
    )
    return size


def disable_label_changing_flips(
    recipe: Recipe, data: Data, spec: ModelSpec, trained: Classifier | None, threads: int
) -> tuple[Recipe, dict[str, list[int]]]:
    """Disable `flip` and `vertical_flip` for the classes that they map to another class.

    Pixel features decide, and also the features of `trained`, the initial model or the teacher.

    Returns:
        `recipe` without the flips that no class keeps, and the labels that each other flip skips.
    """
    overrides = recipe.get_overrides()
    enabled = [name for name in _FLIP_AXES if getattr(recipe, name)]
    checked = [name for name in enabled if name not in overrides or "check_flips" in overrides]
    if not (recipe.check_flips and recipe.epochs and checked):
        return recipe, {}
    flips: list[tuple[int, ...]] = [_FLIP_AXES[name] for name in checked]
    if len(enabled) == 2:  # together they rotate an image by 180 degrees
        flips.append(_FLIP_AXES["flip"] + _FLIP_AXES["vertical_flip"])
    swapped = find_label_changes(data.train, spec, trained, flips, threads)
    labels_by_flip = dict(zip(checked, swapped))
    if len(enabled) == 2:
        labels_by_flip[checked[-1]] |= swapped[-1].difference(*swapped[:-1])

    unflipped_labels = {}
    for name, labels in labels_by_flip.items():
        if not labels:
            continue
        class_names = format_names([data.classes[label] for label in sorted(labels)], 10)
        logger.info(f"disabled {name} for {class_names}: it maps these classes to each other")
        if len(labels) == len(data.classes):
            recipe = recipe.with_overrides(**{name: False})
        else:
            unflipped_labels[name] = sorted(labels)
    return recipe, unflipped_labels
