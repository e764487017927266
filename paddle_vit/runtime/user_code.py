"""The rule that decides where a model runs.

A model with hooks, custom layers or patched methods runs in place: once per batch, in order, on the
user's own object and the calling thread. Only a model that consists of layers known to be free of
side effects is replicated, or run an extra time for verification.
"""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional

from paddle_vit.models.introspection import has_user_hooks, is_library_function

_KNOWN_MODULES = (
    "paddle_vit.",
    *(f"paddle.nn.layer.{name}" for name in ("activation", "common", "container", "conv")),
    *(f"paddle.nn.layer.{name}" for name in ("loss", "pooling", "vision")),
)
# The backward pass reduces BatchNorm's statistics over the replicas.
_KNOWN_NORMS = nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D
_KNOWN_TYPES = {base for norm in _KNOWN_NORMS for base in norm.__mro__}
_REPLACED_FUNCTIONS = "linear", "gelu", "silu", "swish", "mish", "softmax", "dropout"


def list_replaced_functions() -> list[Any]:
    """Return the current values of the Paddle functions that the kernels replace."""
    return [paddle.matmul, *(getattr(functional, name) for name in _REPLACED_FUNCTIONS)]


def has_patched_functions() -> bool:
    return not all(map(is_library_function, list_replaced_functions()))


def _is_known_class(base: type) -> bool:
    members = [value for name, value in vars(base).items() if name != "__init__"]
    if base in _KNOWN_TYPES or base.__module__.startswith(_KNOWN_MODULES):
        return all(is_library_function(value) for value in members if callable(value))
    # A subclass that defines only `__init__` adds no code to the forward pass.
    return not any(callable(value) or hasattr(value, "__get__") for value in members)


def _has_callable_attribute(layer: nn.Layer) -> bool:
    if type(layer).__module__.startswith("paddle_vit.training."):
        return False  # an objective's loss function is not part of the model
    return any(map(callable, vars(layer).values()))


def has_user_code(layers: Sequence[nn.Layer]) -> bool:
    """Return whether a forward pass through `layers` may call code that the user wrote."""
    bases = {base for layer_type in set(map(type, layers)) for base in layer_type.__mro__}
    return (
        any(map(has_user_hooks, layers))
        or not all(map(_is_known_class, bases.difference(nn.Layer.__mro__)))
        or any(map(_has_callable_attribute, layers))
        or not is_library_function(nn.Layer.__call__)
        or has_patched_functions()
    )
