"""Matrix multiplication and copies on oneDNN, in float32 or bfloat16.

Each compiled matmul is verified once against numpy. Verifying a whole model covers only a few
shapes, and oneDNN 3.6 silently returns wrong results for some rare ones, such as strided heads
with three times as many images as tokens.
"""

from ctypes import c_float, c_void_p
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from paddle import Tensor

from paddle_vit.numerics import convert_bf16_to_fp32
from paddle_vit.runtime.onednn.binding import (
    BF16,
    BIAS,
    DST,
    FP32,
    SRC,
    SRC_1,
    WEIGHTS,
    Compiled,
    Descriptors,
    Operands,
    Primitive,
    allocate_aligned,
    run_primitive,
    view_as_array,
)

_LINEAR, _MULTIPLY = 0x26, 0x1FFF1  # algorithms of dnnl_types.h
# The length is prime, so that no stride aliases with it.
_TEST_VALUES = np.random.default_rng(0).standard_normal(10_007, FP32)


def _round_to_dtype(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ((x.view(np.uint32) + 0x8000) >> 16).astype(BF16) if dtype == BF16 else x


def _create_test_operand(x: np.ndarray) -> np.ndarray:
    """Return test values with the shape, strides and dtype of `x`."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides)) // x.itemsize
    values = np.resize(_round_to_dtype(_TEST_VALUES, x.dtype), span)
    return np.lib.stride_tricks.as_strided(values, x.shape, x.strides)


def verify_matmul(compiled: Compiled, operands: Operands, scale: float, beta: float) -> Compiled:
    """Return `compiled` if it is correct for the layouts of `operands`, else a numpy fallback."""

    def numpy_matmul(arrays: Operands) -> None:
        left, right = convert_bf16_to_fp32(arrays[SRC]), convert_bf16_to_fp32(arrays[WEIGHTS])
        result = scale * (left @ right + arrays.get(BIAS, 0))
        if beta:
            result += beta * convert_bf16_to_fp32(arrays[DST])
        arrays[DST][...] = _round_to_dtype(result, arrays[DST].dtype)

    test_operands = {slot: _create_test_operand(array) for slot, array in operands.items()}
    height = test_operands[DST].shape[-2]
    rows = [0, height // 2, height - 1]
    sampled_rows = test_operands | {slot: test_operands[slot][..., rows, :] for slot in (SRC, DST)}
    numpy_matmul(sampled_rows)
    compiled(test_operands)
    actual = convert_bf16_to_fp32(test_operands[DST][..., rows, :])
    expected = convert_bf16_to_fp32(sampled_rows[DST])
    is_correct = np.abs(actual - expected).max() <= 0.02 * np.abs(expected).max()
    return compiled if is_correct else numpy_matmul


def copy_array(source: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Copy `source` to `out`, converting the layout and dtype."""
    run_primitive(
        "copy",
        {SRC: source, DST: out},
        lambda primitive, layouts: primitive.describe_reorder(layouts[SRC], layouts[DST]),
    )
    return out


def cast_array(source: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `source` as a contiguous array of `dtype`, without a copy if it already is one."""
    if source.dtype == dtype and source.flags.c_contiguous:
        return source
    return copy_array(source, allocate_aligned(source.shape, dtype))


def matmul(
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray | None = None,
    *,
    bias: np.ndarray | None = None,
    scale: float = 1.0,
    beta: float = 0.0,
) -> np.ndarray:
    """Compute out = scale * (left @ right + bias) + beta * out, accumulating in float32."""
    if out is None:
        out = allocate_aligned((*left.shape[:-1], right.shape[-1]), left.dtype)
    operands = {SRC: left, WEIGHTS: right, DST: out}
    if bias is not None:
        operands[BIAS] = bias.reshape(1, -1)

    def describe(primitive: Primitive, layouts: Descriptors) -> c_void_p:
        post_ops: list[tuple[Any, ...]] = []
        if scale != 1:
            post_ops.append(("eltwise", _LINEAR, c_float(scale), c_float(0)))
        if beta:
            post_ops.append(("sum", c_float(beta), 0, 0))
        arguments = layouts[SRC], layouts[WEIGHTS], layouts.get(BIAS), layouts[DST]
        attributes = primitive.create_post_ops(*post_ops)
        return primitive.describe_operation("matmul", *arguments, attributes)

    run_primitive(
        ("matmul", scale, beta),
        operands,
        describe,
        lambda primitive: verify_matmul(primitive, operands, scale, beta),
    )
    return out


def multiply(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    out = allocate_aligned(left.shape, left.dtype)
    run_primitive(
        "multiply",
        {SRC: left, SRC_1: right, DST: out},
        lambda primitive, layouts: primitive.describe_operation(
            "binary", _MULTIPLY, layouts[SRC], layouts[SRC_1], layouts[DST], None
        ),
    )
    return out


class Algebra:
    """Matrix arithmetic for optimizers, on numpy views on the CPU and on tensors on a GPU."""

    def __init__(self, on_cpu: bool, dtype: np.dtype | None) -> None:
        self.on_cpu, self.dtype = on_cpu, dtype  # dtype=None disables oneDNN

    def get_view(self, tensor: Tensor) -> Any:
        """Return a writable view of `tensor` that autograd does not track."""
        return view_as_array(tensor) if self.on_cpu else tensor.detach()

    def cast_to_compute_dtype(self, matrix: Any) -> Any:
        """Cast `matrix` to the dtype that `matmul` takes."""
        return matrix if self.dtype is None else cast_array(matrix, self.dtype)

    def cast_to_fp32(self, matrix: Any) -> Any:
        """Cast `matrix` to float32."""
        return matrix if self.dtype is None else cast_array(matrix, FP32)

    def matmul(self, left: Any, right: Any, scale: float = 1, beta: float = 0) -> Any:
        """Return scale * left @ right + beta * right."""
        if self.dtype is None:
            product = left @ right
            return scale * product + beta * right if beta else product * scale
        out = copy_array(right, allocate_aligned(right.shape, self.dtype)) if beta else None
        return matmul(left, right, out, scale=scale, beta=beta)
