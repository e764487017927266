"""The schema of stored metadata in the current format. docs/formats.md explains the keys.

It checks structure, types and ranges. `ModelSpec` and `Recipe` check the values of their fields,
and `set_weights` checks the weights against the model.
"""

import collections
import dataclasses
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from paddle_vit.config import MAX_CLASSES, Recipe
from paddle_vit.errors import UserError


@dataclasses.dataclass(frozen=True)
class _Value:
    description: str
    is_valid: Callable[[Any], bool]


@dataclasses.dataclass(frozen=True)
class _Nullable:
    schema: "_Schema"


@dataclasses.dataclass(frozen=True)
class _MapOf:
    values: "_Schema"


# A dict lists required keys, and allows others. `[schema]` is a list of any length, and a tuple
# is a list with one item per schema.
type _Schema = (
    _Value | _Nullable | _MapOf | dict[str, _Schema] | list[_Schema] | tuple[_Schema, ...]
)


def _define_integer(low: int = 0, high: int = sys.maxsize) -> _Value:
    description = (
        f"an integer from {low} to {high}" if high < sys.maxsize else f"an integer >= {low}"
    )
    return _Value(description, lambda value: type(value) is int and low <= value <= high)


def _define_number(description: str, low: float = -1e38, high: float = 1e38) -> _Value:
    return _Value(description, lambda value: type(value) in (int, float) and low <= value <= high)


_STRING = _Value("a string", lambda value: type(value) is str)
_BOOLEAN = _Value("a boolean", lambda value: value in (False, True))
_INTEGER = _define_integer()
_FINITE = _define_number("a finite number")
_POSITIVE = _define_number("a positive finite number", low=1e-38)
_FRACTION = _define_number("a number from 0 to 1", low=0, high=1)
_NUMBER = _Value(
    "a number", lambda value: type(value) is float or _FINITE.is_valid(value)
)  # or NaN

_PROVENANCE: _Schema = {
    "digests": _STRING,
    "perceptual_hashes": _STRING,
    "named_sets": _MapOf(_STRING),
    "old_folders": [(_STRING, _INTEGER)],
}
_MODEL: dict[str, _Schema] = {
    "spec": {
        **dict.fromkeys(("model", "resize", "resample"), _STRING),
        **dict.fromkeys(("num_layers", "hidden", "mlp_hidden", "head"), _INTEGER),
        **dict.fromkeys(("img_size", "patch"), _INTEGER),
        **dict.fromkeys(("is_cls_token", "takes_tensors"), _BOOLEAN),
        "classes": [_STRING],
        "mean": [_FINITE],
        "std": [_FINITE],
        "value_range": _Nullable((_NUMBER, _NUMBER)),
        "crop_fraction": _FINITE,
        "img_width": _Nullable(_INTEGER),
    },
    "origin": {},
    "seen": _PROVENANCE,
    "familiar": _Nullable(
        {"directions": _STRING, "classes": _define_integer(1, MAX_CLASSES), "threshold": _FINITE}
    ),
    "temperature": _POSITIVE,
    "acceptance_thresholds": _Nullable(_MapOf(_FRACTION)),
}
_REFERENCE_OUTPUT = _Nullable({"logits": [_FINITE], "tolerance": _FRACTION})
_EPOCH: _Schema = {
    **dict.fromkeys(("epoch", "images", "left_out"), _INTEGER),
    **dict.fromkeys(("loss", "accuracy", "lr", "top1", "top5", "val_loss"), _Nullable(_NUMBER)),
    "scored_on": _STRING,
    "seconds": _FINITE,
}
_SCHEMAS: dict[str, _Schema] = {
    "onnx": _MODEL,
    "packed": {**_MODEL, "witness": _REFERENCE_OUTPUT},
    "weights": {**_MODEL, "witness": _REFERENCE_OUTPUT, "masks": _MapOf(_STRING)},
    "resume": {
        **_MODEL,
        "witness": _REFERENCE_OUTPUT,
        "origin": {"epochs": _INTEGER, "started_from": _Value("any value", lambda _: True)},
        "recipe": {},
        "settled": _Nullable({}),
        "inherited": _PROVENANCE,
        "data": _INTEGER,
        **dict.fromkeys(("teacher", "weights_checksum"), _Nullable(_INTEGER)),
        "unflipped_labels": _MapOf([_INTEGER]),
        **dict.fromkeys(("own_loss", "began_in_format_1", "stopped"), _BOOLEAN),
        "first_threshold": _Nullable(_FINITE),
        "sizes": _MapOf([_FINITE]),
        "step": _INTEGER,
        "seconds": _FINITE,
        "sums": (_NUMBER, _NUMBER),
        "history": [_EPOCH],
    },
}
_KIND = _Value(f"one of {', '.join(_SCHEMAS)}", lambda value: value in tuple(_SCHEMAS))
_OPTIMIZER_SLOTS = {"muon"}, {"moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0"}


def validate_version(metadata: Any) -> None:
    """Raise `UserError` unless `metadata` has a `version`, the one key that every format has."""
    _validate_value(metadata, {"version": _define_integer(1)}, "metadata")


def validate_metadata(metadata: dict[str, Any]) -> None:
    """Raise a `UserError` that names the first malformed key of migrated `metadata`."""
    _validate_value(metadata, {"kind": _KIND}, "metadata")
    _validate_value(metadata, _SCHEMAS[metadata["kind"]], "metadata")
    if metadata["kind"] == "resume":
        Recipe(**metadata["recipe"])
        Recipe(**metadata["settled"] or {})


def validate_optimizer_state(arrays: dict[str, np.ndarray], metadata: dict[str, Any]) -> None:
    """Raise `UserError` unless the `optimizer:KEY/SLOT` arrays match the stored weights."""
    slots_by_key = collections.defaultdict(set)
    for name, array in arrays.items():
        if not name.startswith("optimizer:"):
            continue
        key, _, slot = name.removeprefix("optimizer:").rpartition("/")
        weight = arrays.get(f"weights:{key}")
        if weight is None or not metadata["sizes"].get(key):
            raise UserError(f"{name} has no matching entry in the weights or in metadata.sizes")
        shape = (1,) if slot.startswith("beta") else weight.shape
        if array.shape != shape or (weight.dtype == np.float32 and array.dtype != np.float32):
            raise UserError(
                f"{name} is {array.dtype} {list(array.shape)}; "
                f"expected {weight.dtype} {list(shape)}"
            )
        slots_by_key[key].add(slot)
    for key, slots in slots_by_key.items():
        if slots not in _OPTIMIZER_SLOTS:
            raise UserError(
                f"optimizer:{key} has the slots {sorted(slots)}; expected Muon's or Adam's"
            )


def _validate_value(value: Any, schema: _Schema, path: str) -> None:
    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise UserError(f"{path} is {reprlib.repr(value)}; expected {expected}")

    match schema:
        case _Value(description, is_valid):
            require(is_valid(value), description)
        case _Nullable(inner) if value is not None:
            _validate_value(value, inner, path)
        case _MapOf(inner):
            require(isinstance(value, dict), "an object")
            for key, item in value.items():
                _validate_value(item, inner, f"{path}[{reprlib.repr(key)}]")
        case dict():
            require(isinstance(value, dict), "an object")
            for key, inner in schema.items():
                if key not in value:
                    raise UserError(f"{path}.{key} is missing")
                _validate_value(value[key], inner, f"{path}.{key}")
        case list():
            require(isinstance(value, list), "a list")
            for index, item in enumerate(value):
                _validate_value(item, schema[0], f"{path}[{index}]")
        case tuple():
            require(isinstance(value, list) and len(value) == len(schema), f"{len(schema)} items")
            for index, (item, inner) in enumerate(zip(value, schema)):
                _validate_value(item, inner, f"{path}[{index}]")
