"""Building a Paddle model from a spec, deriving a spec from a model, and copying weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_vit.errors import UserError
from paddle_vit.models.convnets import ResNet, SmallCnn
from paddle_vit.models.introspection import find_modification
from paddle_vit.models.spec import CUSTOM, ModelSpec, Weights
from paddle_vit.models.vit import ViT
from paddle_vit.numerics import convert_bf16_to_fp32

_BUILTIN_MODELS = {ViT: "vit", ResNet: "resnet", SmallCnn: "cnn"}


def build_model(spec: ModelSpec, weights: Mapping[str, np.ndarray] | None = None) -> Any:
    """Build the model of `spec` with `weights`, or with Paddle's random initialization."""
    if weights is None:
        return _create_layers(spec)
    model = build_lazy_model(spec)
    set_weights(model, weights)
    return model


def build_lazy_model(spec: ModelSpec) -> nn.Layer:
    """Build the layers of `spec` without allocating weights or drawing random numbers."""
    with paddle.LazyGuard():
        return _create_layers(spec)


def _create_layers(spec: ModelSpec) -> nn.Layer:
    if spec.model == CUSTOM:
        raise UserError(
            "the weights belong to a custom model, which cannot be built from the file: "
            "load them with pv.load(path, model=...)"
        )
    sizes = spec.channels, max(1, len(spec.classes))  # a backbone has one unused output
    if spec.model == "resnet":
        return ResNet(*sizes)
    if spec.model == "cnn":
        return SmallCnn(*sizes, spec.img_size)
    fields = ("img_size", "patch", "num_layers", "hidden", "mlp_hidden", "head", "is_cls_token")
    return ViT(*sizes, **{name: getattr(spec, name) for name in fields})


def derive_spec(base: ModelSpec, model: nn.Layer) -> ModelSpec:
    """Return the classes and preprocessing of `base` with the current architecture of `model`."""
    model_name = _BUILTIN_MODELS.get(type(model), CUSTOM)
    try:
        architecture = _get_vit_architecture(model) if isinstance(model, ViT) else {}
        spec = dataclasses.replace(base, model=model_name, **architecture)
        if model_name == CUSTOM or not find_modification(model, build_lazy_model(spec)):
            return spec
    except (AttributeError, LookupError, TypeError, UserError):  # no longer a ViT's structure
        spec = base
    return dataclasses.replace(spec, model=CUSTOM)


def describe_model(
    model: nn.Layer,
    classes: Sequence[str],
    mean: Sequence[float],
    std: Sequence[float],
    img_size: int,
    **spec_fields: Any,
) -> ModelSpec:
    """Return the spec of an existing model; "custom" unless it is an unmodified built-in one."""
    base = ModelSpec(tuple(classes), tuple(mean), tuple(std), img_size, model=CUSTOM, **spec_fields)
    return derive_spec(base, model)


def _get_vit_architecture(vit: ViT) -> dict[str, Any]:
    block = vit.encoder[0]
    hidden, mlp_hidden = block.mlp.fc1.weight.shape
    return {
        "patch": vit.patch,
        "num_layers": len(vit.encoder),
        "hidden": hidden,
        "mlp_hidden": mlp_hidden,
        "head": block.msa.head,
        "is_cls_token": bool(vit.is_cls_token),
    }


def get_weights(model: nn.Layer) -> Weights:
    """Return a copy of the state dict of `model` as numpy arrays."""
    return {key: tensor.numpy() for key, tensor in model.state_dict().items()}


def set_weights(model: nn.Layer, weights: Mapping[str, np.ndarray]) -> None:
    """Load `weights` strictly: any mismatch raises `UserError` before `model` is changed."""
    state = model.state_dict()
    missing, unexpected = state.keys() - weights.keys(), weights.keys() - state.keys()
    for problem, keys in (("are missing the", missing), ("have the unexpected", unexpected)):
        if keys:
            suffix = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise UserError(f"the weights {problem} key {min(keys)!r}{suffix}")
    for key, tensor in state.items():
        if list(weights[key].shape) != list(tensor.shape):
            actual, expected = list(weights[key].shape), list(tensor.shape)
            raise UserError(f"weight {key!r} has shape {actual}, expected {expected}")
        if tensor.is_floating_point() and convert_bf16_to_fp32(weights[key]).dtype.kind != "f":
            raise UserError(
                f"weight {key!r} has dtype {weights[key].dtype}, expected floating-point"
            )
    for key, tensor in state.items():
        values = np.asarray(convert_bf16_to_fp32(weights[key]), order="C")
        if tensor.dtype == paddle.float32:
            tensor.set_value(values.astype(np.float32, copy=False))
        else:  # numpy lacks some of Paddle's types
            tensor.set_value(paddle.to_tensor(values).astype(tensor.dtype))
