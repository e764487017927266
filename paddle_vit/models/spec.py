"""The model specification: architecture, class names and preprocessing."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from paddle_vit.config import (
    MAX_ATTENTION_SCORES,
    MAX_CLASSES,
    MAX_IMAGE_SIZE,
    MAX_PARAMETERS,
    MAX_PATCHES,
    Architecture,
)
from paddle_vit.data.image_io import ImageRule
from paddle_vit.errors import UserError

type Weights = dict[str, np.ndarray]
CUSTOM = "custom"  # the `model` value of a layer that only the user's code can build


@dataclasses.dataclass(frozen=True)
class ModelSpec(Architecture):
    """Everything besides the weights that is needed to build a model and prepare its inputs.

    Args:
        classes: Class names in logit order. Empty for a backbone.
        mean: Per-channel mean of pixels scaled to [0, 1].
        std: Per-channel standard deviation, on the same scale.
        img_size: Input height in pixels, and the width unless `img_width` is set.
        patch: Number of patches along each side of the image.
        resize: "crop", "squash" or "pad".
        value_range: The values that map to 0 and 255 in high-bit-depth images.
        takes_tensors: The model takes preprocessed float tensors, and cannot read image files.
        img_width: Input width in pixels, for tensors that are not square.
        resample: The lower-case name of the Pillow filter that resizes images.
        crop_fraction: The central fraction of each side that resizing keeps.

    Raises:
        UserError: If a field is invalid or the model exceeds a size limit.
    """

    classes: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    img_size: int = 32
    patch: int = 8
    resize: str = "crop"
    value_range: tuple[float, float] | None = None
    takes_tensors: bool = False
    img_width: int | None = None
    resample: str = "bicubic"
    crop_fraction: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", tuple(self.classes))
        for name in ("mean", "std", "value_range"):  # JSON yields lists and rejects numpy scalars
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        self._check_sizes()
        self._check_preprocessing()
        if self.model == "vit":
            self._check_attention_size()
        if (parameter_count := self._estimate_parameter_count()) > MAX_PARAMETERS:
            raise UserError(
                f"this model would have {parameter_count / 1e9:.1f} billion parameters; "
                f"the limit is {MAX_PARAMETERS:,}"
            )

    @property
    def channels(self) -> int:
        """Number of input channels."""
        return len(self.mean)

    @property
    def rule(self) -> ImageRule:
        """The preprocessing that converts an image to this model's pixels."""
        return ImageRule(
            self.img_size,
            self.channels,
            self.resize,
            self.value_range,
            self.resample,
            self.crop_fraction,
        )

    @property
    def patch_size(self) -> int:
        """Side of one patch in pixels."""
        return self.img_size // self.patch

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """Shape of one model input, [C, H, W]."""
        return self.channels, self.img_size, self.img_width or self.img_size

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form. The keys are part of the file format."""
        return {
            "model": self.model,
            "num_layers": self.num_layers,
            "hidden": self.hidden,
            "mlp_hidden": self.mlp_hidden,
            "head": self.head,
            "is_cls_token": self.is_cls_token,
            "classes": self.classes,
            "mean": self.mean,
            "std": self.std,
            "img_size": self.img_size,
            "patch": self.patch,
            "resize": self.resize,
            "value_range": self.value_range,
            "takes_tensors": self.takes_tensors,
            "img_width": self.img_width,
            "resample": self.resample,
            "crop_fraction": self.crop_fraction,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Invert `to_dict`. Raises `UserError` for a missing, unknown or invalid key."""
        try:
            spec = cls(
                model=stored["model"],
                num_layers=stored["num_layers"],
                hidden=stored["hidden"],
                mlp_hidden=stored["mlp_hidden"],
                head=stored["head"],
                is_cls_token=stored["is_cls_token"],
                classes=stored["classes"],
                mean=stored["mean"],
                std=stored["std"],
                img_size=stored["img_size"],
                patch=stored["patch"],
                resize=stored["resize"],
                value_range=stored["value_range"],
                takes_tensors=stored["takes_tensors"],
                img_width=stored["img_width"],
                resample=stored["resample"],
                crop_fraction=stored["crop_fraction"],
            )
        except KeyError as error:
            raise UserError(f"the stored model spec is missing the key {error}") from None
        except (TypeError, ValueError) as error:
            raise UserError(f"the stored model spec is not valid: {error}") from None
        if unknown_keys := stored.keys() - spec.to_dict().keys():
            raise UserError(f"the stored model spec has unknown keys: {sorted(unknown_keys)}")
        return spec

    def _check_sizes(self) -> None:
        if self.model not in ("vit", "resnet", "cnn", CUSTOM):
            raise UserError(f"model must be 'vit', 'resnet' or 'cnn', not {self.model!r}")
        bounded_fields = [field for field in dataclasses.fields(self) if "high" in field.metadata]
        limits = {field.name: field.metadata["high"] for field in bounded_fields}
        limits |= {"img_size": MAX_IMAGE_SIZE, "patch": MAX_IMAGE_SIZE}
        if self.img_width is not None:
            limits["img_width"] = MAX_IMAGE_SIZE
        for name, limit in limits.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not 1 <= value <= limit:
                raise UserError(f"{name} must be an integer from 1 to {limit:,}, not {value!r}")
            object.__setattr__(self, name, int(value))
        if len(self.classes) > MAX_CLASSES:
            raise UserError(
                f"classes has {len(self.classes):,} names; the limit is {MAX_CLASSES:,}"
            )
        if invalid_names := [name for name in self.classes if not isinstance(name, str)]:
            raise UserError(f"classes must contain strings, not {invalid_names[0]!r}")

    def _check_preprocessing(self) -> None:
        actual = f"mean={self.mean}, std={self.std}"
        if len(self.std) != self.channels or not (self.channels in (1, 3) or self.takes_tensors):
            raise UserError(f"mean and std must both have 1 or 3 values, not {actual}")
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std) <= 0:
            raise UserError(f"mean must be finite and std positive, not {actual}")
        if self.rule.value_range is not None:  # `ImageRule` validates the resizing fields
            low, high = self.rule.value_range
            if not 0 <= high - low < math.inf:
                raise UserError(f"value_range must be finite and ascending, not {self.value_range}")

    def _check_attention_size(self) -> None:
        patch_count = self.patch**2
        if patch_count > MAX_PATCHES:
            raise UserError(
                f"patch={self.patch} gives {patch_count:,} patches per image; "
                f"the limit is {MAX_PATCHES:,}"
            )
        if self.head * patch_count**2 > MAX_ATTENTION_SCORES:
            raise UserError(
                f"head={self.head} with {patch_count:,} patches exceeds the limit of "
                f"{MAX_ATTENTION_SCORES:,} attention scores per image"
            )

    def _estimate_parameter_count(self) -> int:
        """Count the weights of the matrices that can grow large, without allocating them."""
        if self.model == "vit":
            block_rows = 4 * self.hidden + 2 * self.mlp_hidden
            embedding_rows = self.channels * self.patch_size**2 + self.patch**2
            return self.hidden * (self.num_layers * block_rows + embedding_rows + len(self.classes))
        return 2 * self.img_size**2 * len(self.classes) if self.model == "cnn" else 0
