"""The kernel interface, its connection to Paddle's autograd, and the dropout kernel.

Dropout has a kernel so that each thread draws from its own generator; Paddle's is shared.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.autograd import PyLayer

from paddle_vit.runtime.onednn.binding import FP32, allocate_tensor, view_as_array
from paddle_vit.runtime.onednn.ops import cast_array

# backward(grad, grad_input) writes `grad_input`, unless None, and accumulates weight gradients.
type Backward = Callable[[np.ndarray, np.ndarray | None], None]


class UnsupportedGradientError(RuntimeError):
    """A kernel was asked for a differentiable gradient."""


@dataclasses.dataclass
class KernelContext:
    """The state of one thread's kernels. Matmuls run in `dtype`, everything else in float32.

    In a replica, kernels add weight gradients to `gradient_buffers`. Without buffers they return
    them to Paddle's autograd, which is slower, but runs gradient hooks as plain Paddle does.
    """

    dtype: np.dtype = FP32
    rng: np.random.Generator | None = None  # for dropout; None during inference
    gradient_buffers: Mapping[int, Tensor] | None = None
    cast_weights: dict[int, tuple[Tensor, np.ndarray]] = dataclasses.field(default_factory=dict)
    backward_functions: dict[object, Backward] = dataclasses.field(default_factory=dict)
    _gradients: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    _views: dict[int, tuple[object, np.ndarray]] = dataclasses.field(default_factory=dict)

    def get_array(self, parameter: Tensor) -> np.ndarray:
        """Return a view of the parameter's memory, which therefore reflects every update."""
        if not parameter.is_contiguous():  # as after `transpose_`
            return view_as_array(parameter)
        layout = parameter.data_ptr(), parameter.shape
        cached = self._views.get(id(parameter))
        if cached is None or cached[0] != layout:
            cached = self._views[id(parameter)] = layout, view_as_array(parameter)
        return cached[1]

    def get_weight(self, parameter: Tensor) -> np.ndarray:
        """Return the parameter cast to `dtype`."""
        if self.dtype is FP32:
            return self.get_array(parameter)
        address = parameter.data_ptr()  # holding the tensor keeps its address from being reused
        if address not in self.cast_weights:
            self.cast_weights[address] = parameter, cast_array(view_as_array(parameter), self.dtype)
        return self.cast_weights[address][1]

    def get_gradient(self, parameter: Tensor | None) -> np.ndarray | None:
        """Return the array that accumulates the gradient, or None for a frozen or absent one."""
        if parameter is None or parameter.stop_gradient:
            return None
        if self.gradient_buffers is None:
            return self._gradients.get(id(parameter))
        return view_as_array(self.gradient_buffers[id(parameter)].grad)

    def allocate_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return zeroed tensors, whose memory `get_gradient` returns until the next call."""
        gradients = [allocate_tensor(parameter.shape) for parameter in parameters]
        self._gradients = {id(p): array for p, (_, array) in zip(parameters, gradients)}
        for array in self._gradients.values():
            array.fill(0)
        return [tensor for tensor, _ in gradients]

    @functools.cached_property
    def anchor(self) -> Tensor:
        """A dummy input that makes Paddle call `backward` when only weights need a gradient."""
        return paddle.to_tensor(0.0, stop_gradient=False)


@dataclasses.dataclass
class Kernel:
    """An implementation of one layer type. It reads the layer's attributes on every call.

    Attributes:
        get_output_shape: Maps (layer, input shape) to the output shape, or to None if the layer's
            settings or the input are unsupported.
        forward: Takes (layer, context, x, out), writes `out`, and returns the backward function.
    """

    get_output_shape: Callable[[Any, list[int]], list[int] | None]
    forward: Callable[[Any, KernelContext, np.ndarray, np.ndarray], Backward]


class _KernelFunction(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, compute: Callable[[], Any], context: KernelContext, *weights: Tensor
    ) -> Tensor:
        # The context owns the activations, so that a tensor that a hook stores does not keep them.
        ctx.context, ctx.key, ctx.weights = context, object(), weights
        out, context.backward_functions[ctx.key] = compute()
        ctx.input_shape = None if x.stop_gradient else x.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if paddle.is_grad_enabled():
            raise UnsupportedGradientError("the kernels do not support create_graph=True")
        context = ctx.context
        out, memory = (None, None) if ctx.input_shape is None else allocate_tensor(ctx.input_shape)
        if context.gradient_buffers is not None:
            context.backward_functions.pop(ctx.key)(view_as_array(grad), memory)
            return out, None
        gradients = context.allocate_gradients(ctx.weights)
        context.backward_functions[ctx.key](view_as_array(grad), memory)  # the graph may be reused
        return out, *gradients


def create_override(
    kernel: Kernel, layer: nn.Layer, fallback: Callable[..., Any], context: KernelContext
) -> Callable[..., Any]:
    """Return a replacement method that runs `kernel`, or `fallback` for unsupported inputs."""

    def call(*inputs: Any, **keywords: Any) -> Any:
        x: Any = inputs[0] if len(inputs) == 1 and not keywords else None
        # weight_norm stores a computed weight as a buffer, which only autograd can differentiate.
        if type(x) is not Tensor or "weight" in layer._buffers or "bias" in layer._buffers:
            return fallback(*inputs, **keywords)
        shape = kernel.get_output_shape(layer, list(x.shape))
        if not shape or 0 in shape or x.dtype != paddle.float32:
            return fallback(x)

        def compute() -> tuple[Tensor, Backward]:
            out, memory = allocate_tensor(shape)
            return out, kernel.forward(layer, context, view_as_array(x), memory)

        if not paddle.is_grad_enabled():
            return compute()[0]
        if context.rng is None:  # a hook enabled gradients during inference
            return fallback(x)
        weights = [p for p in layer._parameters.values() if p is not None and not p.stop_gradient]
        if x.stop_gradient and not weights:
            return compute()[0]
        if context.gradient_buffers is not None:
            weights = [context.anchor]
        return _KernelFunction.apply(x, compute, context, *weights)

    return call


def is_standard_dropout(layer: nn.Dropout) -> bool:
    """Return whether `layer` is elementwise inverted dropout, Paddle's default."""
    return layer.axis is None and layer.mode == "upscale_in_train" and 0 <= layer.p < 1


def is_dropout_active(layer: nn.Dropout) -> bool:
    return layer.training and layer.p > 0


def draw_dropout_mask(
    layer: nn.Dropout, shape: Sequence[int], context: KernelContext
) -> np.ndarray:
    """Return a random mask whose values are 0 or 1 / (1 - p)."""
    assert context.rng is not None
    count = math.prod(shape)
    # Four 16-bit draws from each raw word: several times faster than drawing floats.
    draws = context.rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
    keep_mask = draws.reshape(shape) >= round(layer.p * 65535)
    return keep_mask * np.float32(1 / (1 - layer.p))


def get_same_shape(layer: nn.Layer, shape: list[int]) -> list[int]:
    return shape


def _run_dropout(
    layer: nn.Dropout, context: KernelContext, x: np.ndarray, out: np.ndarray
) -> Backward:
    mask = draw_dropout_mask(layer, x.shape, context)
    np.multiply(x, mask, out=out)

    def backward(grad: np.ndarray, grad_input: np.ndarray | None) -> None:
        np.multiply(grad, mask, out=grad_input)

    return backward


DROPOUT = Kernel(get_same_shape, _run_dropout)
