"""Overrides that replace a layer's methods by faster ones. The layers and their hooks remain.

An override applies only to a method that has not been overridden or patched. That check cannot
detect an edit of vit.py itself, so `verification` also compares the outputs.
"""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.jit.dy2static.program_translator import StaticFunction

from paddle_vit.models.introspection import has_hooks, list_layers, uses_original_methods
from paddle_vit.models.vit import Mlp, MultiHeadSelfAttention, Patches, TransformerEncoder, ViT
from paddle_vit.runtime.autograd import (
    DROPOUT,
    KernelContext,
    create_override,
    is_dropout_active,
    is_standard_dropout,
)
from paddle_vit.runtime.onednn.kernels import (
    ATTENTION,
    KERNELS_BY_LAYER_TYPE,
    PATCHES,
    supports_attention,
)
from paddle_vit.runtime.user_code import has_patched_functions
from paddle_vit.runtime.verification import (
    LIBRARY_ERRORS,
    ExecutionPlan,
    verify_plan,
    warn_about_mismatch,
)

_TOKENWISE_LAYERS = (
    *(Mlp, nn.Sequential, nn.Linear, nn.LayerNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Silu, nn.Swish, nn.Mish, nn.Tanh),
)
_ATTENTION_METHODS = "attend", "split_qkv", "transpose_multi_head"
_thread_state = threading.local()

type Method = Callable[..., Any]


def supports_class_token_only(model: nn.Layer) -> bool:
    """Return whether `model` is a ViT that reads only the class token of its last block."""
    if not (uses_original_methods(model, ViT, "forward", "pool") and model.is_cls_token):
        return False
    if not (uses_original_methods(model.encoder, nn.Sequential, "forward") and len(model.encoder)):
        return False
    block = model.encoder[-1]
    return (
        uses_original_methods(block, TransformerEncoder, "forward")
        and block._sub_layers.keys() >= {"layer1", "msa"}
        and uses_original_methods(
            block.msa, MultiHeadSelfAttention, "forward", "attend", "split_qkv"
        )
        and all(_is_tokenwise(layer) for layer in list_layers(block)[1:] if layer is not block.msa)
    )


def _is_tokenwise(layer: nn.Layer) -> bool:
    return any(uses_original_methods(layer, owner, "forward") for owner in _TOKENWISE_LAYERS)


def _split_with_class_token_query(attention: nn.Layer, qkv: Tensor) -> tuple[Tensor, ...]:
    query, key, value = MultiHeadSelfAttention.split_qkv(attention, qkv)
    return query[:, :, :1], key, value


@contextlib.contextmanager
def compute_class_token_only(model: ViT) -> Iterator[None]:
    """Make the last block compute only the class token, unless a hook could read the others.

    The block's own `forward` runs on the class token. Only its attention branch receives all
    tokens, for the keys and values. Hooks do the routing because `paddle.jit.save` rewrites
    each layer's `forward`.
    """
    block, *sublayers = list_layers(model.encoder[-1])
    has_output_hooks = model.encoder._forward_post_hooks or block._forward_post_hooks
    if has_output_hooks or any(map(has_hooks, sublayers)):
        yield
        return
    tokens = class_token = None

    def select_class_token(_: nn.Layer, inputs: tuple[Tensor]) -> tuple[Tensor]:
        nonlocal tokens, class_token
        tokens, class_token = inputs[0], inputs[0][:, :1]
        return (class_token,)

    def restore_tokens(_: nn.Layer, inputs: tuple[Tensor]) -> tuple[Tensor]:
        return (tokens,) if inputs[0] is class_token else inputs  # `layer1` may be shared

    block_hook = block.register_forward_pre_hook(select_class_token)
    norm_hook = block.layer1.register_forward_pre_hook(restore_tokens)
    vars(block.msa)["split_qkv"] = types.MethodType(_split_with_class_token_query, block.msa)
    try:
        yield
    finally:
        del vars(block.msa)["split_qkv"]
        norm_hook.remove()
        block_hook.remove()


def try_class_token_only(
    model: nn.Layer, sample: Tensor
) -> contextlib.AbstractContextManager[None]:
    """Return `compute_class_token_only` if it preserves the logits of `sample`, else a no-op."""

    def run(plan: ExecutionPlan) -> list[np.ndarray]:
        with compute_class_token_only(model):
            return [model(sample).numpy()]

    if supports_class_token_only(model):
        with paddle.no_grad():
            if verify_plan(ExecutionPlan(class_token_only=True), run, [model(sample).numpy()]):
                return compute_class_token_only(model)
    return contextlib.nullcontext()


def _wrap_class_token_only(model: ViT, method: Method) -> Method:
    def call(*inputs: Any, **keywords: Any) -> Any:
        with compute_class_token_only(model):
            return method(*inputs, **keywords)

    return call


def _override_dropout(layer: nn.Dropout, context: KernelContext) -> Method:
    apply_dropout = create_override(DROPOUT, layer, layer.forward, context)
    apply_dropout = layer.forward if context.rng is None else apply_dropout
    return lambda input: apply_dropout(input) if is_dropout_active(layer) else input


def _override_attention(layer: MultiHeadSelfAttention, context: KernelContext) -> Method:
    fallback = layer.attend
    attend = create_override(ATTENTION, layer, fallback, context)
    if context.rng is not None:
        return attend
    # A hook may enable dropout during inference, which then draws from Paddle's generator.
    return lambda qkv: (fallback if is_dropout_active(layer.attn_dropout) else attend)(qkv)


def _create_overrides(
    layer: nn.Layer, plan: ExecutionPlan, context: KernelContext
) -> dict[str, Method]:
    """Return the methods of `layer` that `plan` replaces, by name."""

    def is_original(owner: type) -> bool:
        return uses_original_methods(layer, owner, "forward")

    layer_type = type(layer)
    if layer_type is nn.Dropout and is_original(nn.Dropout) and is_standard_dropout(layer):
        return {"forward": _override_dropout(layer, context)}
    kernel = KERNELS_BY_LAYER_TYPE.get(layer_type)
    if plan.kernels and kernel and is_original(layer_type):
        return {"forward": create_override(kernel, layer, layer.forward, context)}
    if plan.patches and layer_type is Patches and is_original(Patches):
        return {"forward": create_override(PATCHES, layer, layer.forward, context)}
    if plan.attention and isinstance(layer, MultiHeadSelfAttention) and supports_attention(layer):
        return {"attend": _override_attention(layer, context)}
    overrides: dict[str, Method] = {}
    if plan.class_token_only and isinstance(layer, ViT) and supports_class_token_only(layer):
        for name in ("forward", "features"):
            if uses_original_methods(layer, ViT, name):
                overrides[name] = _wrap_class_token_only(layer, getattr(layer, name))
    return overrides


def install_kernels(
    clones: Sequence[nn.Layer], plan: ExecutionPlan, context: KernelContext
) -> None:
    """Set the overrides of `plan` as instance attributes of a replica's layers."""
    overrides = [_create_overrides(layer, plan, context) for layer in clones]
    for layer, methods in zip(clones, overrides):
        vars(layer).update(methods)


@contextlib.contextmanager
def use_replica_kernels(
    clones: Sequence[nn.Layer], plan: ExecutionPlan, context: KernelContext
) -> Iterator[None]:
    """Like `install_kernels`, but break the overrides' reference cycles on exit."""
    install_kernels(clones, plan, context)
    try:
        yield
    finally:
        context.backward_functions.clear()
        for layer in clones:
            vars(layer).clear()


def _guard_override(layer: nn.Layer, name: str, override: Method, context: KernelContext) -> Method:
    """Restrict `override` to its own pass: other threads, nested passes and copies bypass it."""

    def call(self: nn.Layer, *inputs: Any, **keywords: Any) -> Any:
        if self is layer and is_current_context(context):
            return override(*inputs, **keywords)
        return getattr(type(self), name)(self, *inputs, **keywords)

    return types.MethodType(call, layer)


def is_current_context(context: KernelContext) -> bool:
    """Return whether `context` is that of the calling thread's innermost `use_kernels`."""
    return getattr(_thread_state, "context", None) is context


@contextlib.contextmanager
def use_kernels(
    layers: Sequence[nn.Layer], plan: ExecutionPlan, context: KernelContext
) -> Iterator[None]:
    """Install the overrides of `plan` on the user's own layers, and remove them on exit."""
    overrides = [
        (vars(layer), name, _guard_override(layer, name, override, context))
        for layer in (layers if _supports_overrides(layers) else ())
        for name, override in _create_overrides(layer, plan, context).items()
    ]
    state = vars(_thread_state)  # after a fork, another thread may run the cleanup
    previous = state.get("context")
    try:
        state["context"] = context
        for attributes, name, method in overrides:
            attributes[name] = method
        yield
    finally:
        state["context"] = previous
        context.backward_functions.clear()
        for attributes, name, method in overrides:
            if attributes.get(name) is method:  # a hook may have replaced it
                del attributes[name]


def _supports_overrides(layers: Sequence[nn.Layer]) -> bool:
    is_compiled = any(isinstance(layer.forward, StaticFunction) for layer in layers)
    return not is_compiled and not has_patched_functions()


def get_in_place_plan(use_onednn: bool) -> ExecutionPlan:
    """Return the plan for a model that may not be run for verification."""
    if not use_onednn or has_patched_functions():
        return ExecutionPlan()
    if not uses_original_methods(object.__new__(nn.Dropout), nn.Dropout, "forward"):
        return ExecutionPlan(kernels=True)
    attention = _verify_methods(MultiHeadSelfAttention, *_ATTENTION_METHODS)
    return ExecutionPlan(True, attention, _verify_methods(Patches, "forward"))


def _verify_methods(owner: type, *names: str) -> bool:
    if not uses_original_methods(object.__new__(owner), owner, *names):
        return False
    return _verify_source(owner, *(getattr(owner, name).__code__ for name in names))


@functools.cache
def _verify_source(owner: type, *_: types.CodeType) -> bool:
    """Compare the kernel for `owner` with its source in vit.py, which may have been edited.

    The comparison uses a layer that has only the attributes that the kernel reads.
    """
    layer: Any = object.__new__(owner)
    nn.Layer.__init__(layer)
    shape: tuple[int, ...]
    if owner is Patches:
        layer.patch_size = 2
        kernel, method, shape = PATCHES, layer.forward, (2, 3, 4, 6)
    else:
        layer.head, layer.feats, layer.sqrt_d, layer.attn_dropout = 2, 8, 1.5, nn.Dropout(0.0)
        kernel, method, shape = ATTENTION, layer.attend, (3, 5, 24)

    def run(plan: ExecutionPlan) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        x = paddle.to_tensor(rng.standard_normal(shape, np.float32), stop_gradient=False)
        override = create_override(kernel, layer, method, KernelContext(rng=rng))
        with paddle.enable_grad():
            out = override(x) if plan.kernels else method(x)
            out.backward(paddle.to_tensor(rng.standard_normal(out.shape, np.float32)))
        return [out.numpy(), x.grad.numpy()]

    try:
        matches = verify_plan(ExecutionPlan(kernels=True), run, run(ExecutionPlan()))
    except (AttributeError, *LIBRARY_ERRORS):  # the edited source needs more than this layer has
        matches = False
    if not matches and owner is not Patches:
        warn_about_mismatch("its attention")
    return matches
