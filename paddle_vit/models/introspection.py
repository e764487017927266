"""Inspection of a model's layers and parameters, and hooks into its forward pass.

Layers are identified by type, not by name, so these functions also work on custom models.
"""

import contextlib
import dis
import fnmatch
import functools
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from paddle_vit.errors import UserError
from paddle_vit.models.vit import Mlp, MultiHeadSelfAttention, ViT

# Attributes that affect a layer's name, initialization, device or training, but not its output.
_IGNORED_ATTRIBUTES = {"name", "_name", "_weight_attr", "_bias_attr", "_param_attr", "_device"}
_IGNORED_ATTRIBUTES |= {"_use_cudnn", "_momentum", "p"}
_STORE_INSTRUCTIONS = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"}
_SIDE_EFFECT_NAMES = {"print", "breakpoint", "append", "extend", "update", "setattr", "set_value"}


@functools.cache
def _has_side_effects(code: types.CodeType) -> bool:
    stores = any(item.opname in _STORE_INSTRUCTIONS for item in dis.get_instructions(code))
    return stores or not _SIDE_EFFECT_NAMES.isdisjoint(code.co_names)


def is_library_function(function: Any) -> bool:
    """Return whether Paddle or this package defines `function`.

    A function of `models/` that was edited to store or print a value counts as the user's.
    """
    # A wrapper can copy a function's name and module, but not its globals.
    module_name = getattr(function, "__globals__", {}).get("__name__", "")
    if module_name.startswith("paddle_vit.models."):
        return not _has_side_effects(function.__code__)
    return module_name.startswith(("paddle.", "paddle_vit."))


def uses_original_methods(layer: nn.Layer, owner: type, *methods: str) -> bool:
    """Return whether `layer` has `owner`'s own `methods`, neither overridden nor patched."""
    for name in methods:
        function = getattr(type(layer), name, None)
        if name in vars(layer) or not is_library_function(function):
            return False
        if getattr(function, "__qualname__", None) != f"{owner.__name__}.{name}":
            return False
    return True


def has_hooks(layer: nn.Layer) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def list_layers(model: nn.Layer) -> list[nn.Layer]:
    """Return `model` and its sublayers breadth-first; several times faster than `sublayers`."""
    layers, visited = [model], {id(model), id(None)}
    for layer in layers:
        for child in layer._sub_layers.values():
            if id(child) not in visited:
                visited.add(id(child))
                layers.append(child)
    return layers


@contextlib.contextmanager
def evaluation_mode(model: nn.Layer) -> Iterator[None]:
    """Put `model` in evaluation mode, and restore each layer's own mode on exit."""
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    try:
        for layer, _ in modes:
            layer.training = False
        yield
    finally:
        for layer, training in modes:
            layer.training = training


def _get_parameter_keys(model: nn.Layer) -> dict[int, str]:
    return {id(parameter): key for key, parameter in model.named_parameters()}


def _list_linear_layers(model: nn.Layer) -> list[nn.Layer]:
    root = model.fc if isinstance(model, ViT) else model  # a subclass adds its layers after fc
    return [child for child in root.sublayers(include_self=True) if isinstance(child, nn.Linear)]


def has_classifier_head(model: nn.Layer) -> bool:
    return bool(_list_linear_layers(model))


def get_classifier_head(model: nn.Layer) -> Any:
    """Return the last Linear layer, which maps features to logits."""
    if not has_classifier_head(model):
        raise UserError(
            f"{type(model).__name__} has no Linear layer, so features cannot be extracted"
        )
    return _list_linear_layers(model)[-1]


def get_classifier_head_keys(model: nn.Layer) -> tuple[str, str]:
    """Return the state-dict keys of the classifier head's weight and bias."""
    layer, keys = get_classifier_head(model), _get_parameter_keys(model)
    return keys[id(layer.weight)], keys[id(layer.bias)]


def get_matrix_keys(model: nn.Layer) -> set[str]:
    """Return the keys of weight matrices and kernels, excluding biases, norms and tokens."""
    keys, layers = _get_parameter_keys(model), model.sublayers(include_self=True)
    weights = [getattr(layer, "weight", None) for layer in layers]
    return {
        keys[id(weight)]
        for weight in weights
        if id(weight) in keys and getattr(weight, "ndim", 0) > 1
    }


def get_block_matrices(model: nn.Layer) -> dict[str, list[slice]]:
    """Map each attention and MLP weight's key to the column slices of the matrices in it."""
    keys, matrices = _get_parameter_keys(model), {}
    for layer in model.sublayers(include_self=True):
        if not isinstance(layer, MultiHeadSelfAttention | Mlp):
            continue
        for child in layer.children():
            if isinstance(child, nn.Linear) and id(child.weight) in keys:
                count = 3 if child is getattr(layer, "qkv", None) else 1  # queries, keys, values
                width = child.weight.shape[1] // count
                columns = [slice(index * width, (index + 1) * width) for index in range(count)]
                matrices[keys[id(child.weight)]] = columns
    return matrices


def set_dropout(vit: ViT, dropout: float, attn_dropout: float, mlp_dropout: float) -> None:
    for block in vit.encoder:
        block.msa.dropout.p = dropout
        block.msa.attn_dropout.p = attn_dropout
        block.mlp.dropout.p = mlp_dropout


def get_parameter_depths(model: nn.Layer) -> dict[str, int]:
    """Map each ViT parameter's key to its depth: 0 for the head, 1 for the last block, etc."""
    keys = _get_parameter_keys(model)
    depths: dict[str, int] = {}
    for vit in model.sublayers(include_self=True):
        if isinstance(vit, ViT):
            stages = [vit.fc, *reversed(list(vit.encoder.children()))]
            depths |= {keys[id(parameter)]: len(stages) for parameter in vit.parameters()}
            for depth, stage in enumerate(stages):
                depths |= {keys[id(parameter)]: depth for parameter in stage.parameters()}
    return depths


def find_modification(model: nn.Layer, reference: nn.Layer) -> str | None:
    """Return the name of the first layer or tensor that differs, ignoring tensor values."""
    for describe in (_describe_layers, _describe_tensors):
        actual, expected = describe(model), describe(reference)
        for name in [*actual, *expected]:
            if actual.get(name) != expected.get(name):
                return name or type(model).__name__
    ignored = vars(nn.Layer()).keys() | _IGNORED_ATTRIBUTES
    pairs = zip(model.named_sublayers(include_self=True), reference.sublayers(include_self=True))
    for (name, layer), reference_layer in pairs:
        settings = vars(reference_layer).keys() - ignored
        changed = any(
            getattr(layer, key, None) != getattr(reference_layer, key) for key in settings
        )
        patched = any(callable(getattr(type(layer), key, None)) for key in vars(layer))
        if changed or patched or has_user_hooks(layer):
            return name or type(model).__name__
    return None


def _describe_layers(model: nn.Layer) -> dict[str, tuple[int, type]]:
    layers = enumerate(model.named_sublayers(include_self=True))
    return {name: (index, type(layer)) for index, (name, layer) in layers}


def _describe_tensors(model: nn.Layer) -> dict[str, tuple[list[int], object]]:
    return {key: (list(tensor.shape), tensor.dtype) for key, tensor in model.state_dict().items()}


def has_user_hooks(layer: nn.Layer) -> bool:
    """Ignore this package's hooks, which only keep pruned weights at zero."""
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_post_hooks.values()]
    return any(not getattr(hook, "__module__", "").startswith("paddle_vit.") for hook in hooks)


def match_parameter_names(keys: Collection[str], patterns: Iterable[str], option: str) -> set[str]:
    """Return the state-dict `keys` that the shell `patterns` match, or that lie under a match.

    Raises:
        UserError: A pattern matches no key. The message names `option`.
    """
    matched: set[str] = set()
    for pattern in patterns:
        matches = fnmatch.filter(keys, pattern) + fnmatch.filter(keys, f"{pattern}.*")
        if not matches:
            examples = ", ".join(list(keys)[:6])
            raise UserError(f"{option}={pattern!r} matches no layer; names look like {examples}")
        matched.update(matches)
    return matched


def get_distillation_layers(vit: Any) -> list[nn.Layer]:
    """Return the last block and the classifier head, whose inputs a student learns to match."""
    return [vit.encoder[-1], get_classifier_head(vit)]


@contextlib.contextmanager
def capture_inputs(layers: list[nn.Layer]) -> Iterator[list[Tensor]]:
    """Yield a list to which each layer's input is appended when the layer runs."""
    captured: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hook = layer.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0]))
            hooks.callback(hook.remove)
        yield captured


@contextlib.contextmanager
def select_tokens(vit: Any, positions: Tensor | None) -> Iterator[None]:
    """Pass only the tokens at `positions` [B, count] to the blocks; if None, pass all."""

    def select(_: nn.Layer, inputs: tuple[Tensor]) -> tuple[Tensor]:
        count, length, width = inputs[0].shape
        rows = (positions + paddle.arange(count).unsqueeze(1) * length).flatten()
        selected = paddle.gather(inputs[0].reshape([-1, width]), rows)
        return (selected.reshape([count, -1, width]),)

    with contextlib.ExitStack() as hooks:
        if positions is not None:
            hooks.callback(vit.encoder.register_forward_pre_hook(select).remove)
        yield
