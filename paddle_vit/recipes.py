"""The built-in recipes, whose results are in docs/recipes.md. This module imports no Paddle."""

import dataclasses
import difflib
from typing import Any

from paddle_vit.config import RECIPE_FIELDS, Recipe
from paddle_vit.errors import UserError

PRETRAINED_VIT = "hf:timm/vit_small_patch16_224.augreg_in21k"

_TUTORIAL = Recipe(
    name="tutorial",
    epochs=200,
    min_batches=1,
    optimizer="adam",
    weight_decay=5e-5,
    schedule="tutorial",
    dropout=0.5,
    attn_dropout=0.1,
    mlp_dropout=0.1,
    dropout_epochs=1,  # the tutorial never leaves evaluation mode after its first validation
    flip=True,
    vertical_flip=True,
    auto_transforms=True,
    bf16=False,
    eval_images=None,
)
_MUON_BASE = Recipe(optimizer="muon", lr=3e-3, beta2=0.95, weight_decay=0.01, scaled_init=True)
_FAST = dataclasses.replace(
    _MUON_BASE,
    name="fast",
    epochs=4,
    min_steps=300,
    batch_size=256,
    whiten=True,
    local_heads=True,
    first_patches=0.4,
    flip=True,
    check_flips=True,
    shift=1 / 16,
    colour=0.4,
    cutmix=1.0,
    grow_regularisation=True,
)
_DEMO = dataclasses.replace(
    _MUON_BASE,
    name="demo",
    data="glyphs",
    epochs=5,
    min_steps=100,
    batch_size=64,
    patch=4,
    num_layers=3,
    hidden=96,
    mlp_hidden=96,
    head=4,
    shift=1 / 16,
)
_FINETUNE = Recipe(
    name="finetune",
    init=PRETRAINED_VIT,
    epochs=1,
    min_steps=240,
    batch_size=64,
    min_batches=28,
    lr=1.5e-4,
    relative_lr=True,
    weight_decay=0.01,
    clip=1.0,
    warmup_steps=30,
    hold=0.0,
    layer_decay=0.9,
    bold_below=0.8,
    balance=1.0,
    flip=True,
    vertical_flip=True,
    check_flips=True,
    shift=0.04,
    colour=0.3,
    regularise_from=4,
)
_LINEAR_PROBE = Recipe(name="head", init=PRETRAINED_VIT, epochs=0, head_images=50_000)
_DISTILL = dataclasses.replace(
    _MUON_BASE,
    name="distill",
    teacher="checkpoints/finetune/finished.pdparams",
    scaled_init=False,
    epochs=10,
    min_steps=300,
    batch_size=256,
    lr=1e-3,
    muon_lr=0.007,
    first_patches=0.5,
    relative_lr=True,
    hold=0.1,
    flip=True,
    check_flips=True,
    colour=0.2,
    cutmix=0.5,
)
_RECOVER = dataclasses.replace(
    _DISTILL,
    name="recover",
    teacher=None,
    epochs=1,
    min_steps=0,
    batch_size=128,
    lr=3e-4,
    muon_lr=0.001,
    first_patches=1.0,
    weight_decay=0.0,
    flip=False,
    colour=0.0,
    cutmix=0.0,
)
_MNIST_VIT = dataclasses.replace(
    _MUON_BASE,
    name="mnist-vit",
    data="mnist",
    prefer="mnist",
    img_size=28,
    patch=4,
    num_layers=4,
    hidden=49,
    mlp_hidden=196,
    head=7,
    batch_size=256,
    muon_lr=0.05,
    shift=1 / 28,
)
_MNIST_RESNET = Recipe(
    name="mnist-resnet",
    data="mnist",
    prefer="mnist",
    model="resnet",
    img_size=28,
    epochs=1,
    min_steps=300,
    batch_size=64,
    lr=2e-3,
    weight_decay=0.01,
)
_MNIST_PRUNED = Recipe(
    name="mnist-pruned",
    data="mnist",
    prefer="mnist",
    model="cnn",
    img_size=28,
    epochs=20,
    batch_size=64,
    optimizer="sgd",
    lr=0.01,
    schedule="constant",
    loss="mse",
    smoothing=0.0,
    sparsity=0.5,
    bank_size=32,
    prune_until=0.0,
    bf16=False,
)
RECIPES = {
    recipe.name: recipe
    for recipe in (
        *(_TUTORIAL, _FAST, _DEMO, _FINETUNE, _LINEAR_PROBE, _DISTILL, _RECOVER),
        *(_MNIST_VIT, _MNIST_RESNET, _MNIST_PRUNED),
    )
}
# Times are for two cores with bf16; with AVX2 alone, expect three to five times as long.
RECIPE_SUMMARIES = {
    "tutorial": "the tutorial's 200 epochs on CIFAR-100; 20 hours",
    "fast": "the same model from scratch, to a higher accuracy; 11 min",
    "demo": "a tiny ViT on synthetic letters, offline; 12 s",
    "finetune": "fine-tune a pretrained ViT-S; 500 photos 5 min, CIFAR-100 11 min",
    "head": "a linear probe on that ViT-S; 500 photos 20 s",
    "distill": "distill finetune's model into the tutorial's; 50 min",
    "recover": "distill --teacher into a pruned --init; 5 min",
    "mnist-vit": "a ViT of 0.12M parameters on MNIST; 2 min",
    "mnist-resnet": "a ResNet of 2.8M parameters on MNIST; 4 min",
    "mnist-pruned": "a small CNN pruned to 50% sparsity; 2 min",
}


def get_recipe(name: str = "tutorial", **overrides: Any) -> Recipe:
    """Return a built-in recipe.

    Args:
        name: The recipe's name, as listed by `paddle-vit train --help`.
        **overrides: Values for any fields of `Recipe`. Passing `epochs` sets `min_steps` to 0
            unless that is passed too, so that the run has exactly that many epochs.

    Raises:
        UserError: If `name` or a field is unknown, or a value is invalid.
    """
    if name not in RECIPES:
        raise UserError(f"unknown recipe {name!r}; choose one of {', '.join(RECIPES)}")
    recipe = RECIPES[name]
    base_values = {field.name: getattr(recipe, field.name) for field in RECIPE_FIELDS}
    for key in overrides.keys() - base_values.keys():
        matches = difflib.get_close_matches(key, base_values, 1)
        hint = f"did you mean {matches[0]!r}?" if matches else "see paddle-vit train --help-all"
        raise UserError(f"a recipe has no field {key!r}; {hint}")
    if "epochs" in overrides:
        overrides = {"min_steps": 0, **overrides}
    return dataclasses.replace(recipe, base_values=base_values).with_overrides(**overrides)
