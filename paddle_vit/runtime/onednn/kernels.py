"""The oneDNN kernels for Linear, LayerNorm, activations, Patches, attention and Conv2D.

Each is a `Kernel`: a shape function, and a forward function that returns its backward function.
"""

import functools
from collections.abc import Sequence
from ctypes import c_float, c_void_p

import numpy as np
from paddle import nn

from paddle_vit.models.introspection import has_hooks, uses_original_methods
from paddle_vit.models.vit import MultiHeadSelfAttention, Patches
from paddle_vit.runtime.autograd import (
    Backward,
    Kernel,
    KernelContext,
    draw_dropout_mask,
    get_same_shape,
    is_dropout_active,
    is_standard_dropout,
)
from paddle_vit.runtime.onednn.binding import (
    BACKWARD,
    DIFF_DST,
    DIFF_SCALE,
    DIFF_SHIFT,
    DIFF_SRC,
    DIFF_WEIGHTS,
    DST,
    FORWARD,
    FP32,
    MEAN,
    SCALE,
    SHIFT,
    SRC,
    VARIANCE,
    WEIGHTS,
    Descriptors,
    Primitive,
    allocate_aligned,
    flatten_rows,
    has_avx512,
    pack_dims,
    run_primitive,
    view_as_array,
)
from paddle_vit.runtime.onednn.ops import cast_array, copy_array, matmul, multiply

# Algorithms and flags of dnnl_types.h.
_GELU_TANH, _SWISH, _GELU, _MISH = 0x2B, 0x2C, 0x31, 0x33
_SOFTMAX, _DIRECT_CONVOLUTION, _SCALE_AND_SHIFT = 0x30000, 1, 6
_ACTIVATIONS = {nn.GELU: _GELU, nn.Silu: _SWISH, nn.Swish: _SWISH, nn.Mish: _MISH}
_ALPHA_BETA = c_float(1), c_float(0)  # alpha is Swish's slope; the other activations ignore both
_SOFTMAX_AXIS = 3


@functools.lru_cache(maxsize=64)
def _get_ones(count: int, dtype: np.dtype) -> np.ndarray:
    return cast_array(np.ones((1, count), FP32), dtype)


def _get_linear_shape(layer: nn.Linear, shape: list[int]) -> list[int] | None:
    input_size, output_size = layer.weight.shape
    return [*shape[:-1], output_size] if shape[-1:] == [input_size] else None


def _run_linear(
    layer: nn.Linear, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    x = cast_array(flatten_rows(x), context.dtype)
    weight, bias = context.get_weight(layer.weight), layer.bias
    matmul(x, weight, flatten_rows(out), bias=None if bias is None else context.get_array(bias))

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        grad = cast_array(flatten_rows(grad), context.dtype)
        if (d_bias := context.get_gradient(bias)) is not None:
            matmul(_get_ones(len(grad), grad.dtype), grad, flatten_rows(d_bias), beta=1)
        if (d_weight := context.get_gradient(layer.weight)) is not None:
            matmul(x.T, grad, d_weight, beta=1)
        if grad_input is not None:
            matmul(grad, weight.T, flatten_rows(grad_input))

    return backward


def _get_layer_norm_shape(layer: nn.LayerNorm, shape: list[int]) -> list[int] | None:
    affine = layer.weight is not None and layer.bias is not None
    return shape if affine and shape[-1:] == list(layer._normalized_shape) else None


def _run_layer_norm(
    layer: nn.LayerNorm, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    x, epsilon = flatten_rows(x), layer._epsilon
    mean, variance = np.empty((2, len(x)), FP32)
    saved = {SRC: x, MEAN: mean, VARIANCE: variance}
    saved |= {SCALE: context.get_array(layer.weight), SHIFT: context.get_array(layer.bias)}

    def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        settings = layouts[MEAN], c_float(epsilon), _SCALE_AND_SHIFT, None
        return primitive.describe_operation(
            "layer_normalization_forward", FORWARD, layouts[SRC], layouts[SRC], *settings
        )

    def describe_backward(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        arguments = layouts[DIFF_SRC], layouts[DIFF_DST], layouts[SRC], layouts[MEAN]
        settings = c_float(epsilon), _SCALE_AND_SHIFT, describe(primitive, layouts), None
        return primitive.describe_operation(
            "layer_normalization_backward", BACKWARD, *arguments, *settings
        )

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        d_weight, d_bias = np.empty((2, x.shape[1]), FP32)
        d_x = allocate_aligned(x.shape, FP32) if grad_input is None else flatten_rows(grad_input)
        results = {DIFF_SRC: d_x, DIFF_SCALE: d_weight, DIFF_SHIFT: d_bias}
        operands = {**saved, DIFF_DST: flatten_rows(grad), **results}
        run_primitive(("norm_backward", epsilon), operands, describe_backward)
        for parameter, gradient in ((layer.weight, d_weight), (layer.bias, d_bias)):
            if (total := context.get_gradient(parameter)) is not None:
                total += gradient

    run_primitive(("norm", epsilon), {**saved, DST: flatten_rows(out)}, describe)
    return backward


def _run_activation(
    layer: nn.Layer, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    x, algorithm = flatten_rows(x), _ACTIVATIONS[type(layer)]
    if algorithm == _GELU and layer._approximate in (True, "tanh"):
        algorithm = _GELU_TANH

    def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        arguments = layouts[SRC], layouts[SRC]
        return primitive.describe_operation(
            "eltwise_forward", FORWARD, algorithm, *arguments, *_ALPHA_BETA, None
        )

    def describe_backward(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        arguments = layouts[SRC], layouts[SRC], layouts[SRC]
        settings = *_ALPHA_BETA, describe(primitive, layouts), None
        return primitive.describe_operation("eltwise_backward", algorithm, *arguments, *settings)

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        assert grad_input is not None  # the layer has no weights
        operands = {SRC: x, DIFF_DST: flatten_rows(grad), DIFF_SRC: flatten_rows(grad_input)}
        run_primitive(("activation_backward", algorithm), operands, describe_backward)

    run_primitive(("activation", algorithm), {SRC: x, DST: flatten_rows(out)}, describe)
    return backward


def _get_patches_shape(layer: Patches, shape: list[int]) -> list[int] | None:
    size = getattr(layer, "patch_size", None)
    if not isinstance(size, int) or len(shape) != 4 or shape[2] % size or shape[3] % size:
        return None
    return [shape[0], shape[2] * shape[3] // size**2, shape[1] * size**2]


def _run_patches(
    layer: Patches, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    """Extract the patches with one strided copy; Paddle copies element by element."""
    (count, channels, height, width), size = x.shape, layer.patch_size

    def view_as_grid(images: np.ndarray) -> np.ndarray:  # [B, rows, columns, channels, size, size]
        shape = count, channels, height // size, size, width // size, size
        return images.reshape(shape).transpose(0, 2, 4, 1, 3, 5)

    shape = view_as_grid(x).shape
    copy_array(view_as_grid(x), out.reshape(shape))

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        assert grad_input is not None  # the layer has no weights
        copy_array(grad.reshape(shape), view_as_grid(grad_input))

    return backward


def supports_attention(layer: MultiHeadSelfAttention) -> bool:
    """Return whether the attention kernel can replace `layer.attend`."""
    methods = "attend", "split_qkv", "transpose_multi_head"
    return (
        uses_original_methods(layer, MultiHeadSelfAttention, *methods)
        and vars(layer).keys() >= {"head", "feats"}
        and uses_original_methods(getattr(layer, "attn_dropout", None), nn.Dropout, "forward")
        and is_standard_dropout(layer.attn_dropout)
        and isinstance(getattr(layer, "sqrt_d", None), float | int)  # not a learned temperature
    )


def _get_attention_shape(layer: MultiHeadSelfAttention, shape: list[int]) -> list[int] | None:
    if has_hooks(layer.attn_dropout) or shape[2:] != [3 * layer.feats]:
        return None
    # Only `dispatch.compute_class_token_only` can have replaced `split_qkv` on a supported layer.
    return [shape[0], 1 if "split_qkv" in vars(layer) else shape[1], layer.feats]


def _describe_softmax(primitive: Primitive, source: c_void_p, out: c_void_p) -> c_void_p:
    return primitive.describe_operation(
        "softmax_forward", FORWARD, _SOFTMAX, source, out, _SOFTMAX_AXIS, None
    )


def _compute_softmax(scores: np.ndarray, dtype: np.dtype) -> np.ndarray:
    out = scores if dtype == FP32 else allocate_aligned(scores.shape, dtype)
    run_primitive(
        "softmax",
        {SRC: scores, DST: out},
        lambda primitive, layouts: _describe_softmax(primitive, layouts[SRC], layouts[DST]),
    )
    return out


def _compute_softmax_gradient(result: np.ndarray, grad: np.ndarray) -> np.ndarray:
    """Return the gradient of the scores, overwriting `grad`."""
    if not has_avx512():  # oneDNN would run its slow reference implementation
        grad -= np.einsum("...k,...k", grad, result)[..., None]
        return np.multiply(grad, result, out=grad)

    def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        arguments = layouts[DST], layouts[DST], layouts[DST]
        hint = _describe_softmax(primitive, layouts[DST], layouts[DST])
        return primitive.describe_operation(
            "softmax_backward", _SOFTMAX, *arguments, _SOFTMAX_AXIS, hint, None
        )

    run_primitive("softmax_backward", {DST: result, DIFF_DST: grad, DIFF_SRC: grad}, describe)
    return grad


def _run_attention(
    layer: MultiHeadSelfAttention, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    """Compute softmax(Q K^T / sqrt_d) V on strided views of the heads."""
    dtype, scale, query_count = context.dtype, 1 / layer.sqrt_d, out.shape[1]

    def split_heads(tokens: np.ndarray) -> np.ndarray:
        """View [B, T, n * F] as [n, B, head, T, F / head]."""
        shape = *tokens.shape[:2], -1, layer.head, layer.feats // layer.head
        return tokens.reshape(shape).transpose(2, 0, 3, 1, 4)

    query, key, value = split_heads(cast_array(x, dtype))
    query = query[:, :, :query_count]
    scores = allocate_aligned((*query.shape[:3], key.shape[2]), FP32)
    weights = _compute_softmax(matmul(query, key.swapaxes(2, 3), scores, scale=scale), dtype)
    mask = None
    if is_dropout_active(layer.attn_dropout):
        mask = draw_dropout_mask(layer.attn_dropout, weights.shape, context)
    masked_weights = weights if mask is None else multiply(weights, mask)
    matmul(masked_weights, value, split_heads(out)[0])

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        assert grad_input is not None  # the layer has no weights
        (d_output,) = split_heads(cast_array(grad, dtype))
        d_query, d_key, d_value = split_heads(grad_input)
        matmul(masked_weights.swapaxes(2, 3), d_output, d_value)
        d_weights = matmul(d_output, value.swapaxes(2, 3))
        if mask is not None:
            d_weights = multiply(d_weights, mask)
        d_scores = _compute_softmax_gradient(weights, d_weights)
        matmul(d_scores.swapaxes(2, 3), query, d_key, scale=scale)
        matmul(d_scores, key, d_query[:, :, :query_count], scale=scale)
        d_query[:, :, query_count:] = 0

    return backward


class _Convolution:
    """A 2-D convolution and its gradients, on [N, C, H, W] views of channels-last memory."""

    def __init__(self, stride: Sequence[int], padding: Sequence[int]) -> None:
        self._cache_key = (*stride, *padding)
        self._geometry = [pack_dims(dims) for dims in (stride, (0, 0), padding, padding)]

    def _describe_forward(
        self, primitive: Primitive, x: c_void_p, weight: c_void_p, out: c_void_p
    ) -> c_void_p:
        arguments = x, weight, None, out
        return primitive.describe_operation(
            "convolution_forward", FORWARD, _DIRECT_CONVOLUTION, *arguments, *self._geometry, None
        )

    def forward(self, x: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        run_primitive(
            ("conv", self._cache_key),
            {SRC: x, WEIGHTS: weight, DST: out},
            lambda primitive, layouts: self._describe_forward(
                primitive, layouts[SRC], primitive.describe_any_layout(weight), layouts[DST]
            ),
        )

    def backward_input(self, grad: np.ndarray, weight: np.ndarray, out: np.ndarray) -> None:
        def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
            arguments = layouts[DIFF_SRC], primitive.describe_any_layout(weight), layouts[DIFF_DST]
            settings = *self._geometry, self._describe_forward(primitive, *arguments), None
            return primitive.describe_operation(
                "convolution_backward_data", _DIRECT_CONVOLUTION, *arguments, *settings
            )

        operands = {DIFF_DST: grad, WEIGHTS: weight, DIFF_SRC: out}
        run_primitive(("conv_input", self._cache_key), operands, describe)

    def backward_weight(self, x: np.ndarray, grad: np.ndarray, out: np.ndarray) -> None:
        def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
            weight_layout = primitive.describe_any_layout(out, x.dtype)
            hint = self._describe_forward(primitive, layouts[SRC], weight_layout, layouts[DIFF_DST])
            arguments = layouts[SRC], primitive.describe_any_layout(out), None, layouts[DIFF_DST]
            settings = *self._geometry, hint, None
            return primitive.describe_operation(
                "convolution_backward_weights", _DIRECT_CONVOLUTION, *arguments, *settings
            )

        run_primitive(
            ("conv_weight", self._cache_key), {SRC: x, DIFF_DST: grad, DIFF_WEIGHTS: out}, describe
        )


def _allocate_channels_last(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    images, channels, height, width = shape
    return allocate_aligned((images, height, width, channels), dtype).transpose(0, 3, 1, 2)


def _get_convolution_shape(layer: nn.Conv2D, shape: list[int]) -> list[int] | None:
    """Only zero padding, one group and no dilation are supported."""
    settings = layer._groups, list(layer._dilation), layer._padding_mode, layer._data_format
    if settings != (1, [1, 1], "zeros", "NCHW") or not isinstance(layer._padding, int):
        return None
    out_channels, in_channels, *window = layer.weight.shape
    sides = zip(shape[2:], window, layer._stride)
    sizes = [(side + 2 * layer._padding - size) // stride + 1 for side, size, stride in sides]
    supported = len(shape) == 4 and shape[1] == in_channels and min(sizes) > 0
    return [shape[0], out_channels, *sizes] if supported else None


def _run_convolution(
    layer: nn.Conv2D, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    dtype, weight = context.dtype, context.get_weight(layer.weight)
    convolution = _Convolution(layer._stride, [layer._padding] * 2)
    x = copy_array(x, _allocate_channels_last(x.shape, dtype))
    result = _allocate_channels_last(out.shape, dtype)
    convolution.forward(x, weight, result)
    copy_array(result, out)
    if layer.bias is not None:
        out += view_as_array(layer.bias)[:, None, None]

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        if (d_bias := context.get_gradient(layer.bias)) is not None:
            d_bias += grad.sum(axis=(0, 2, 3))
        grad = copy_array(grad, _allocate_channels_last(grad.shape, dtype))
        if (d_weight := context.get_gradient(layer.weight)) is not None:
            gradient = allocate_aligned(weight.shape, FP32)
            convolution.backward_weight(x, grad, gradient)
            d_weight += gradient
        if grad_input is not None:
            d_x = _allocate_channels_last(x.shape, dtype)
            convolution.backward_input(grad, weight, d_x)
            copy_array(d_x, grad_input)

    return backward


LINEAR = Kernel(_get_linear_shape, _run_linear)
LAYER_NORM = Kernel(_get_layer_norm_shape, _run_layer_norm)
ACTIVATION = Kernel(get_same_shape, _run_activation)
PATCHES = Kernel(_get_patches_shape, _run_patches)
ATTENTION = Kernel(_get_attention_shape, _run_attention)
CONVOLUTION = Kernel(_get_convolution_shape, _run_convolution)
KERNELS_BY_LAYER_TYPE: dict[type, Kernel] = {
    nn.Linear: LINEAR,
    nn.LayerNorm: LAYER_NORM,
    nn.Conv2D: CONVOLUTION,
    **dict.fromkeys(_ACTIVATIONS, ACTIVATION),
}
