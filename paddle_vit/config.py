"""Size limits, the model architecture, and `Recipe`, which holds every training hyperparameter.

Field names are keys in stored runs. The default of a new field must reproduce the behavior
without that field, because older runs resume with it. This module does not import Paddle.
"""

import dataclasses
import functools
import math
import os
from typing import Any, Self, get_args

from paddle_vit.errors import UserError

# Larger inputs are rejected before memory is allocated. docs/formats.md lists these limits.
MAX_LAYERS = 256
MAX_WIDTH = 8192
MAX_IMAGE_SIZE = 2048
MAX_PATCHES = 4096  # per image: 1024 px with a patch size of 16
MAX_ATTENTION_SCORES = 600_000_000  # per image and block: heads * patches**2
MAX_CLASSES = 100_000
MAX_PARAMETERS = 1_000_000_000

# The order of `--help-all` and of `get_hyperparameters`, which `notebook.run_folder` hashes.
_GROUP_NAMES = (
    "data",
    "architecture",
    "input",
    "starting weights",
    "schedule",
    "optimizer",
    "loss and dropout",
    "augmentation",
    "pruning",
    "loop",
)
# The fields that `fit` passes to `load_dataset` for reading annotation files.
ANNOTATION_FIELDS = "file_column", "label_column", "split_column", "group_column", "encoding"
_FRACTION = {"low": 0, "high": 1}
_FRACTION_BELOW_ONE = {"low": 0, "high": 0.99}
# A dataset is large if this many steps, at this batch size, take under `regularise_from` epochs.
_REFERENCE_STEPS, _REFERENCE_BATCH_SIZE = 240, 64
_LARGE_DATASET_VALUES = {
    "vertical_flip": False,
    "shift": 0.0,
    "colour": 0.0,
    "layer_decay": 1.0,
    "bold_below": 0.0,
}


def _define_field(group: str, default: Any, help_text: str, **constraints: Any) -> Any:
    """Return a dataclass field. `constraints` are `choices`, or inclusive `low` and `high`."""
    metadata = {"group": group, "help": help_text, **constraints}
    return dataclasses.field(default=default, metadata=metadata)


_data_field = functools.partial(_define_field, "data")
_architecture_field = functools.partial(_define_field, "architecture")
_input_field = functools.partial(_define_field, "input")
_init_field = functools.partial(_define_field, "starting weights")
_schedule_field = functools.partial(_define_field, "schedule")
_optimizer_field = functools.partial(_define_field, "optimizer")
_loss_field = functools.partial(_define_field, "loss and dropout")
_augmentation_field = functools.partial(_define_field, "augmentation")
_pruning_field = functools.partial(_define_field, "pruning")
_loop_field = functools.partial(_define_field, "loop")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """The model type, and the arguments of `ViT`, which the other types ignore."""

    model: str = _architecture_field("vit", "model type", choices=("vit", "resnet", "cnn"))
    num_layers: int = _architecture_field(7, "number of encoder blocks", low=1, high=MAX_LAYERS)
    hidden: int = _architecture_field(384, "embedding dimension", low=1, high=MAX_WIDTH)
    mlp_hidden: int = _architecture_field(384, "MLP hidden dimension", low=1, high=4 * MAX_WIDTH)
    head: int = _architecture_field(12, "number of attention heads", low=1, high=MAX_WIDTH)
    is_cls_token: bool = _architecture_field(True, "use a class token instead of mean pooling")


@dataclasses.dataclass(frozen=True)
class Recipe(Architecture):
    """The hyperparameters of a training run. `get_recipe` returns the built-in recipes.

    Args:
        name: Label of the run and name of its default output directory; no effect on training.
        base_values: Values inherited from a built-in recipe, which `fit` may adapt to the data.
            Any other value is an override. Recipes are equal only if their overrides are.
        **fields: The fields below and those of `Architecture`; see `paddle-vit train --help-all`.

    Raises:
        UserError: If a value has the wrong type or is out of range.
    """

    name: str = "custom"
    base_values: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False, hash=False)
    _: dataclasses.KW_ONLY

    data: str = _data_field("cifar100", "built-in dataset name or path")
    prefer: str = _data_field("cifar100", "built-in dataset to load if a directory has several")
    file_column: str | None = _data_field(None, "annotation column with the image files")
    label_column: str | None = _data_field(None, "annotation column with the labels")
    split_column: str | None = _data_field(None, "annotation column with the split of each row")
    group_column: str | None = _data_field(
        None, "annotation column with groups, such as patients, that each stay in one split"
    )
    encoding: str | None = _data_field(None, "text encoding of the annotation files, such as gbk")
    limit: int | None = _data_field(None, "maximum number of images per split", low=1)
    holdout: int = _data_field(0, "training images to hold out in place of the test set", low=0)
    seed: int = _data_field(0, "seed for initialization, shuffling and augmentation", low=0)
    balance: float = _data_field(0.0, "class-balanced sampling; 1 is fully balanced", **_FRACTION)

    img_size: int | None = _input_field(
        None, "image size in pixels (default: 32, or set by --init)", low=1, high=MAX_IMAGE_SIZE
    )
    patch: int | None = _input_field(None, "patches per side (default: 8, or set by --init)", low=1)
    resize: str | None = _input_field(
        None, "resize mode (default: squash, or that of --init)", choices=("squash", "pad", "crop")
    )

    init: str | None = _init_field(None, "initial model: a file, 'shipped' or hf:OWNER/NAME")
    init_head: int | None = _init_field(
        None, "number of attention heads, if --init is a plain state dict", low=1
    )
    teacher: str | None = _init_field(
        None, "teacher for distillation; without --init, the student is a pruned copy of it"
    )
    scaled_init: bool = _init_field(False, "initialize small residual branches, sharp attention")
    whiten: bool = _init_field(False, "initialize the patch embedding as a whitening transform")
    local_heads: bool = _init_field(False, "initialize each head to attend to one adjacent patch")
    head_images: int = _init_field(5000, "number of images for the linear probe", low=1)
    bold_below: float = _init_field(
        0.0, "fine-tune at full rate if linear probe accuracy is below this", **_FRACTION
    )

    epochs: int = _schedule_field(10, "number of training epochs", low=0)
    min_steps: int = _schedule_field(0, "minimum number of steps; adds epochs to reach it", low=0)
    batch_size: int = _schedule_field(128, "batch size, summed over all ranks", low=1)
    min_batches: int = _schedule_field(
        8, "minimum batches per epoch; reduces the batch size, down to 8", low=1
    )
    schedule: str = _schedule_field(
        "linear", "learning rate schedule", choices=("linear", "tutorial", "constant")
    )
    warmup_epochs: int = _schedule_field(5, "warmup epochs of the tutorial schedule", low=0)
    warmup_steps: int = _schedule_field(
        20, "warmup steps of the linear schedule; at most 20% of the run", low=0
    )
    hold: float = _schedule_field(
        0.3, "start of the linear decay, as a fraction of the run", **_FRACTION_BELOW_ONE
    )
    first_patches: float = _schedule_field(1.0, "initial patch keep ratio", low=0.05, high=1)

    optimizer: str = _optimizer_field(
        "adamw", "optimizer; muon also uses adamw", choices=("adam", "adamw", "sgd", "muon")
    )
    lr: float = _optimizer_field(1e-3, "peak learning rate of Adam or SGD", low=0)
    muon_lr: float = _optimizer_field(
        0.03, "peak learning rate of Muon, relative to a matrix's initial scale", low=0
    )
    beta2: float = _optimizer_field(0.999, "Adam's second-moment decay rate", low=0, high=0.99999)
    weight_decay: float = _optimizer_field(
        0.0, "L2 penalty (adam, sgd), or decoupled weight decay on matrices", low=0
    )
    relative_lr: bool = _optimizer_field(
        False, "multiply Adam's learning rate by each parameter's initial scale"
    )
    layer_decay: float = _optimizer_field(1.0, "layer-wise learning rate decay factor", **_FRACTION)
    clip: float = _optimizer_field(0.0, "maximum gradient norm; 0 disables clipping", low=0)
    freeze: str | None = _optimizer_field(None, "name patterns of the layers to freeze")

    loss: str = _loss_field(
        "cross_entropy", "loss function; mse is on the softmax", choices=("cross_entropy", "mse")
    )
    smoothing: float = _loss_field(0.1, "label smoothing", **_FRACTION_BELOW_ONE)
    dropout: float = _loss_field(0.0, "dropout rate after attention", **_FRACTION_BELOW_ONE)
    attn_dropout: float = _loss_field(0.0, "attention weight dropout rate", **_FRACTION_BELOW_ONE)
    mlp_dropout: float = _loss_field(0.0, "dropout rate in the MLPs", **_FRACTION_BELOW_ONE)
    dropout_epochs: int | None = _loss_field(None, "disable dropout after this many epochs", low=0)

    flip: bool = _augmentation_field(False, "random horizontal flip")
    vertical_flip: bool = _augmentation_field(False, "random vertical flip")
    check_flips: bool = _augmentation_field(False, "do not flip classes that mirror each other")
    auto_transforms: bool = _augmentation_field(False, "apply one of the tutorial's 7 transforms")
    shift: float = _augmentation_field(
        0.0, "maximum translation, as a fraction of the image size", low=0, high=0.5
    )
    colour: float = _augmentation_field(0.0, "color jitter strength", **_FRACTION)
    cutmix: float = _augmentation_field(0.0, "CutMix probability", **_FRACTION)
    grow_regularisation: bool = _augmentation_field(
        False, "scale color jitter and CutMix with the number of epochs"
    )
    regularise_from: int = _augmentation_field(
        0,
        "use vertical flip, translation, color jitter and layer decay only on datasets that "
        f"{_REFERENCE_STEPS} batches of {_REFERENCE_BATCH_SIZE} cover in at least this many epochs",
        low=0,
    )

    sparsity: float = _pruning_field(0.0, "target sparsity of gradual pruning", **_FRACTION)
    bank_size: int | None = _pruning_field(None, "bank size for bank-balanced pruning", low=2)
    prune_layers: str | None = _pruning_field(None, "comma-separated patterns of layers to prune")
    prune_until: float = _pruning_field(
        0.5, "end of pruning, as a fraction of the run; 0 is one-shot", **_FRACTION_BELOW_ONE
    )

    bf16: bool = _loop_field(True, "use bfloat16 matrix multiplication if the CPU supports it")
    eval_images: int | None = _loop_field(1000, "images evaluated per epoch, but the last", low=1)
    save_every: int = _loop_field(50, "epochs between numbered .pdparams checkpoints", low=1)

    def __post_init__(self) -> None:
        for field in RECIPE_FIELDS:
            object.__setattr__(self, field.name, _validate_value(field, getattr(self, field.name)))
        # A value that `dataclasses.replace` changed is no longer inherited.
        inherited = {k: value for k, value in self.base_values.items() if getattr(self, k) == value}
        object.__setattr__(self, "base_values", inherited)

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return `name` and every hyperparameter."""
        hyperparameters = {field.name: getattr(self, field.name) for field in RECIPE_FIELDS}
        return {"name": self.name} | hyperparameters

    def values(self) -> dict[str, Any]:
        """Return the keyword arguments of an equal `Recipe`, including `base_values`."""
        return self.get_hyperparameters() | {"base_values": dict(self.base_values)}

    def get_overrides(self) -> dict[str, Any]:
        """Return the hyperparameters that are not inherited from a built-in recipe."""
        return {k: v for k, v in self.get_hyperparameters().items() if k not in self.base_values}

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy with the given fields replaced.

        Args:
            **overrides: New field values. Each counts as an override, even if it is unchanged.

        Raises:
            UserError: If a value has the wrong type or is out of range.
        """
        inherited = {key: value for key, value in self.base_values.items() if key not in overrides}
        return dataclasses.replace(self, **overrides, base_values=inherited)

    def resolve_schedule(self, image_count: int) -> Self:
        """Return a copy whose batch size, epochs and regularization match a training set.

        Args:
            image_count: Number of training images.
        """
        batch_size = min(self.batch_size, max(8, image_count // self.min_batches))
        steps_per_epoch = math.ceil(image_count / batch_size)
        epochs = max(self.epochs, math.ceil(self.min_steps / steps_per_epoch))
        changes: dict[str, Any] = {"batch_size": batch_size, "epochs": epochs}
        if self.grow_regularisation:
            strength = min(1, math.log(max(epochs / 5, 1), 8))  # 0 up to 5 epochs, 1 from 40
            changes |= {"colour": self.colour * strength, "cutmix": self.cutmix * strength}
        reference_batches = math.ceil(image_count / _REFERENCE_BATCH_SIZE)
        if math.ceil(_REFERENCE_STEPS / reference_batches) < self.regularise_from:
            changes |= {k: v for k, v in _LARGE_DATASET_VALUES.items() if k in self.base_values}
        return dataclasses.replace(self, **changes, grow_regularisation=False)


FIELD_GROUPS = {
    group: [field for field in dataclasses.fields(Recipe) if field.metadata.get("group") == group]
    for group in _GROUP_NAMES
}
RECIPE_FIELDS = [field for fields in FIELD_GROUPS.values() for field in fields]


def get_field_type(field: dataclasses.Field[Any]) -> Any:
    """Return `T` for a field annotated `T` or `T | None`."""
    return (get_args(field.type) or [field.type])[0]


def _validate_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return `value` converted to the type of `field`, or raise `UserError`."""
    name, value_type, constraints = field.name, get_field_type(field), field.metadata
    if value is None and type(None) in get_args(field.type):
        return None
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if name in ("freeze", "prune_layers") and isinstance(value, list | tuple):
        value = ",".join(map(str, value))
    if hasattr(value, "item"):  # a numpy scalar
        value = value.item()
    if not isinstance(value, (int, float) if value_type is float else value_type):
        raise UserError(f"{name} must be of type {value_type.__name__}, not {value!r}")
    if "choices" in constraints and value not in constraints["choices"]:
        raise UserError(f"{name} must be one of {', '.join(constraints['choices'])}, not {value!r}")
    if "low" in constraints and not constraints["low"] <= value <= constraints.get("high", 1e18):
        upper_bound = f" and at most {constraints['high']}" if "high" in constraints else ""
        raise UserError(f"{name} must be at least {constraints['low']}{upper_bound}, not {value}")
    return value_type(value)
