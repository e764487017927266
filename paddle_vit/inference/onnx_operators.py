"""`CONVERTERS`, at the end of this file: how to express each Paddle operator in ONNX opset 17.

A conversion function takes the `GraphBuilder`, the `Operator` and the name of each input tensor.
It adds nodes and returns the name of the output. To support another operator, add an entry to the
table under the name that the export's error message gives.
"""

import math
from typing import Any

import numpy as np
from onnx import helper

from paddle_vit.inference.onnx_translator import Converter, GraphBuilder, Operator


def _map_to(op_type: str, **attribute_names: str) -> Converter:
    """For an operator that ONNX has too. The keywords map ONNX's attribute names to Paddle's."""
    return lambda graph, op, *inputs: graph.add_node(
        op_type, *inputs, **{name: op[source] for name, source in attribute_names.items()}
    )


def _chain(*op_types: str) -> Converter:
    """For a composition of ONNX operators, which are applied from left to right."""

    def convert(graph: GraphBuilder, op: Operator, *inputs: str) -> str:
        for op_type in op_types:
            inputs = (graph.add_node(op_type, *inputs),)
        return inputs[0]

    return convert


def _gate_by(*op_types: str) -> Converter:
    """For x * f(x), where f is the composition of `op_types`."""
    return lambda graph, op, x: graph.add_node("Mul", x, _chain(*op_types)(graph, op, x))


def _cast(graph: GraphBuilder, op: Operator, x: str) -> str:
    return graph.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(op.dtype))


def _to_scalar(graph: GraphBuilder, op: Operator, x: str) -> str:
    """Paddle passes a scalar argument as a tensor of shape [1], in any dtype."""
    return graph.add_node("Reshape", _cast(graph, op, x), [])


def _get_spatial_shape(shape: list[int]) -> list[int]:
    if -1 in shape[2:]:
        raise ValueError(f"shape={shape} has a dynamic height or width, expected constants")
    return shape[2:]


# Activations and elementwise arithmetic


def _convert_gelu(graph: GraphBuilder, op: Operator, x: str) -> str:
    # ONNX Runtime fuses exactly these node sequences into one kernel.
    if op["approximate"]:
        cubic = graph.add_node("Mul", graph.add_node("Pow", x, 3.0), 0.044715)
        scaled = graph.add_node("Mul", graph.add_node("Add", x, cubic), math.sqrt(2 / math.pi))
        gate = graph.add_node("Tanh", scaled)
    else:
        gate = graph.add_node("Erf", graph.add_node("Div", x, math.sqrt(2)))
    return graph.add_node("Mul", graph.add_node("Mul", x, graph.add_node("Add", gate, 1.0)), 0.5)


def _convert_softplus(graph: GraphBuilder, op: Operator, x: str) -> str:
    scaled = graph.add_node("Mul", x, op["beta"])
    smooth = graph.add_node("Div", graph.add_node("Softplus", scaled), op["beta"])
    return graph.add_node("Where", graph.add_node("Greater", scaled, op["threshold"]), x, smooth)


def _convert_prelu(graph: GraphBuilder, op: Operator, x: str, slope: str) -> str:
    if op["mode"] == "channel" and op["data_format"] == "NCHW":
        slope = graph.add_node("Reshape", slope, [-1] + [1] * (len(op.input_shape) - 2))
    return graph.add_node("PRelu", x, slope)


def _convert_scale(graph: GraphBuilder, op: Operator, x: str, factor: str) -> str:
    """x * factor + bias, which is how Paddle records arithmetic with a Python number."""
    steps = [("Mul", _to_scalar(graph, op, factor), 1)]
    steps.append(("Add", graph.add_constant(op["bias"], op.dtype), 0))
    for op_type, operand, identity in steps if op["bias_after_scale"] else reversed(steps):
        if graph.constants.get(operand) != identity:
            x = graph.add_node(op_type, x, operand)
    return x


def _convert_floor_divide(graph: GraphBuilder, op: Operator, x: str, y: str) -> str:
    if op.dtype.kind == "f":
        return graph.add_node("Floor", graph.add_node("Div", x, y))
    # Integer Div truncates toward zero, so subtract the remainder first.
    return graph.add_node("Div", graph.add_node("Sub", x, graph.add_node("Mod", x, y)), y)


def _convert_clip(graph: GraphBuilder, op: Operator, x: str, *bounds: str) -> str:
    return graph.add_node("Clip", x, *(_to_scalar(graph, op, bound) for bound in bounds))


def _convert_dropout(graph: GraphBuilder, op: Operator, x: str, seed: str, rate: str) -> str:
    if op["mode"] == "upscale_in_train":
        return x
    return graph.add_node("Mul", x, 1.0 - graph.get_constant(rate)[0])


# Reductions


def _reduce(graph: GraphBuilder, op_type: str, x: str, axes: list[int], keepdims: bool) -> str:
    """Empty `axes` means all axes. In opset 17, only ReduceSum takes them as an input."""
    if op_type == "ReduceSum":
        return graph.add_node(op_type, x, axes or "", keepdims=keepdims)
    return graph.add_node(op_type, x, axes=axes or None, keepdims=keepdims)


def _reduce_by(op_type: str) -> Converter:
    def convert(graph: GraphBuilder, op: Operator, x: str, axes_input: str = "") -> str:
        axes = graph.get_constant(axes_input) if axes_input else op["axis"]
        axes = [] if op.attributes.get("reduce_all") else axes
        x = _cast(graph, op, x) if op.name == "sum" else x  # the sum of booleans is an integer
        return _reduce(graph, op_type, x, axes, op["keepdim"])

    return convert


def _convert_p_norm(graph: GraphBuilder, op: Operator, x: str) -> str:
    op.require("porder", 1, 2)
    axes = [] if op["asvector"] else [op["axis"]]
    return _reduce(graph, f"ReduceL{op['porder']:.0f}", x, axes, op["keepdim"])


# Linear layers, convolution and pooling


def _swap_last_axes(graph: GraphBuilder, x: str, rank: int) -> str:
    if rank < 2:
        return x
    return graph.add_node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _convert_matmul(graph: GraphBuilder, op: Operator, x: str, y: str) -> str:
    x = _swap_last_axes(graph, x, len(op.input_shapes[0])) if op["transpose_x"] else x
    y = _swap_last_axes(graph, y, len(op.input_shapes[1])) if op["transpose_y"] else y
    return graph.add_node("MatMul", x, y)


def _convert_linear(graph: GraphBuilder, op: Operator, x: str, weight: str, bias: str) -> str:
    weight = _swap_last_axes(graph, weight, 2) if op["transpose_weight"] else weight
    return graph.add_node("Add", graph.add_node("MatMul", x, weight), bias)


def _get_required_padding(op: Operator, kernel: list[int]) -> list[int]:
    """The total padding of each spatial axis with which the last window fits in the input."""
    shapes = map(_get_spatial_shape, (op.input_shape, op.output_shape))
    return [
        max(0, (output_size - 1) * stride + kernel_size - input_size)
        for input_size, output_size, stride, kernel_size in zip(*shapes, op["strides"], kernel)
    ]


def _get_pads(op: Operator, kernel: list[int]) -> list[int]:
    """The padding in ONNX's order: [top, left, bottom, right]."""
    algorithm, pads = op.attributes.get("padding_algorithm"), op["paddings"]
    if algorithm == "SAME":
        totals = _get_required_padding(op, kernel)
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if algorithm == "VALID":
        return [0] * 4
    return pads * 2 if len(pads) == 2 else pads[::2] + pads[1::2]


def _convert_conv(graph: GraphBuilder, op: Operator, x: str, weight: str) -> str:
    op.require("data_format", "NCHW")
    if op["padding_algorithm"] == "SAME":
        op.require("dilations", [1, 1])
    options = {"strides": op["strides"], "dilations": op["dilations"], "group": op["groups"]}
    return graph.add_node("Conv", x, weight, pads=_get_pads(op, op.input_shapes[1][2:]), **options)


def _pool_adaptively(graph: GraphBuilder, op: Operator, x: str, is_max: bool) -> str:
    if op.output_shape[2:] == [1, 1]:
        return graph.add_node("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    # The windows can overlap and differ in size, so reduce each separately, one axis at a time.
    op_type = "ReduceMax" if is_max else "ReduceMean"
    for axis, size, count in zip((2, 3), _get_spatial_shape(op.input_shape), op.output_shape[2:]):
        bounds = [([i * size // count], [math.ceil((i + 1) * size / count)]) for i in range(count)]
        windows = [graph.add_node("Slice", x, start, end, [axis]) for start, end in bounds]
        pooled = [_reduce(graph, op_type, window, [axis], keepdims=True) for window in windows]
        x = graph.add_node("Concat", *pooled, axis=axis)
    return x


def _convert_pool(graph: GraphBuilder, op: Operator, x: str, kernel_input: str = "") -> str:
    if kernel_input:  # pool2d; max_pool2d_with_index has fewer attributes
        op.require("data_format", "NCHW")
        op.require("pooling_type", "max", "avg")
    is_max = op.attributes.get("pooling_type", "max") == "max"
    if op["adaptive"] or op["global_pooling"]:
        return _pool_adaptively(graph, op, x, is_max)
    kernel = graph.get_constant(kernel_input) if kernel_input else op["kernel_size"]
    pads = _get_pads(op, kernel)
    overhang = [0] * 4
    if op["ceil_mode"]:  # runtimes disagree on ONNX's own ceil_mode, so pad for the last window
        totals = _get_required_padding(op, kernel)
        overhang[2:] = [max(0, total - sum(pads[axis::2])) for axis, total in enumerate(totals)]
    if not is_max and not op["exclusive"]:  # the padding counts in the mean; the overhang does not
        x, pads = graph.add_node("Pad", x, [0, 0, *pads[:2], 0, 0, *pads[2:]]), [0] * 4
    pads = [pad + extra for pad, extra in zip(pads, overhang)]
    op_type = "MaxPool" if is_max else "AveragePool"
    return graph.add_node(op_type, x, kernel_shape=kernel, strides=op["strides"], pads=pads)


# Normalization


def _fill_affine(shape: list[int], scale: str, bias: str) -> tuple[Any, Any]:
    """Replace an absent `scale` or `bias` with the identity."""
    return scale or np.ones(shape, np.float32), bias or np.zeros(shape, np.float32)


def _convert_layer_norm(graph: GraphBuilder, op: Operator, x: str, scale: str, bias: str) -> str:
    axis = op["begin_norm_axis"] - len(op.input_shape)
    shape = op.input_shape[axis:]
    affine = [graph.add_node("Reshape", flat, shape) for flat in _fill_affine(shape, scale, bias)]
    return graph.add_node("LayerNormalization", x, *affine, axis=axis, epsilon=op["epsilon"])


def _convert_batch_norm(
    graph: GraphBuilder, op: Operator, x: str, mean: str, variance: str, scale: str, bias: str
) -> str:
    op.require("data_format", "NCHW")
    if not op["use_global_stats"]:  # otherwise it would use the statistics of the batch
        op.require("is_test", True)
        op.require("trainable_statistics", False)
    affine = _fill_affine(op.input_shapes[1], scale, bias)
    return graph.add_node("BatchNormalization", x, *affine, mean, variance, epsilon=op["epsilon"])


def _convert_instance_norm(graph: GraphBuilder, op: Operator, x: str, scale: str, bias: str) -> str:
    affine = _fill_affine(op.input_shape[1:2], scale, bias)
    return graph.add_node("InstanceNormalization", x, *affine, epsilon=op["epsilon"])


def _convert_group_norm(graph: GraphBuilder, op: Operator, x: str, scale: str, bias: str) -> str:
    op.require("data_format", "NCHW")
    groups = graph.add_node("Reshape", x, [0, op["groups"], -1])
    identity = _fill_affine([op["groups"]], "", "")
    groups = graph.add_node("InstanceNormalization", groups, *identity, epsilon=op["epsilon"])
    x = graph.add_node("Reshape", groups, graph.add_node("Shape", x))
    per_channel = [-1] + [1] * (len(op.input_shape) - 2)
    for op_type, operand in (("Mul", scale), ("Add", bias)):
        if operand:
            x = graph.add_node(op_type, x, graph.add_node("Reshape", operand, per_channel))
    return x


# Shapes and indexing


def _convert_reshape(graph: GraphBuilder, op: Operator, x: str, shape: str) -> str:
    # A constant shape needs no nodes to compute it, and ONNX infers one dimension.
    return graph.add_node("Reshape", x, op.output_shape if op.output_shape.count(-1) < 2 else shape)


def _convert_flatten(graph: GraphBuilder, op: Operator, x: str) -> str:
    start, stop = (op[name] % len(op.input_shape) for name in ("start_axis", "stop_axis"))
    trailing = graph.add_node("Shape", x, start=stop + 1)
    shape = graph.add_node("Concat", [0] * start + [-1], trailing, axis=0)  # 0 copies a dimension
    return _convert_reshape(graph, op, x, shape)


def _convert_squeeze(graph: GraphBuilder, op: Operator, x: str, axes_input: str) -> str:
    axes = graph.get_constant(axes_input) or range(len(op.input_shape))
    axes = [axis for axis in axes if op.input_shape[axis] == 1]  # Paddle ignores the others
    return graph.add_node("Squeeze", x, axes) if axes else x


def _convert_unsqueeze(graph: GraphBuilder, op: Operator, x: str, axes: str) -> str:
    for axis in graph.get_constant(axes):  # each refers to the result of the previous one
        x = graph.add_node("Unsqueeze", x, [axis])
    return x


def _convert_expand(graph: GraphBuilder, op: Operator, x: str, shape: str) -> str:
    # To keep a dimension, Paddle takes -1 and ONNX takes 1.
    return graph.add_node("Expand", x, graph.add_node("Abs", shape))


def _convert_expand_as(graph: GraphBuilder, op: Operator, x: str, other: str) -> str:
    return graph.add_node("Expand", x, graph.add_node("Shape", other))


def _convert_tile(graph: GraphBuilder, op: Operator, x: str, repeats: str) -> str:
    rank = len(op.output_shape)  # ONNX requires `x` and `repeats` to have this rank and length
    x = graph.add_node("Expand", x, [1] * rank) if len(op.input_shape) < rank else x
    repeats = graph.add_node("Pad", repeats, [rank - op.input_shapes[1][0], 0], 1)
    return graph.add_node("Tile", x, repeats)


def _convert_concat(graph: GraphBuilder, op: Operator, tensors: list[str], axis: str) -> str:
    return graph.add_node("Concat", *tensors, axis=int(graph.get_constant(axis)[0]))


def _convert_stack(graph: GraphBuilder, op: Operator, tensors: list[str]) -> str:
    expanded = [graph.add_node("Unsqueeze", x, [op["axis"]]) for x in tensors]
    return graph.add_node("Concat", *expanded, axis=op["axis"])


def _convert_split(graph: GraphBuilder, op: Operator, x: str, sizes: str, axis: str) -> list[str]:
    index, sections = int(graph.get_constant(axis)[0]), graph.get_constant(sizes)
    remainder = op.input_shape[index] - sum(size for size in sections if size != -1)
    sections = [remainder if size == -1 else size for size in sections]
    return graph.add_multi_output_node("Split", len(sections), x, sections, axis=index)


def _convert_chunk(graph: GraphBuilder, op: Operator, x: str, axis: str) -> list[str]:
    return graph.add_multi_output_node("Split", op["num"], x, axis=int(graph.get_constant(axis)[0]))


def _convert_unbind(graph: GraphBuilder, op: Operator, x: str) -> list[str]:
    indices = range(op.input_shape[op["axis"]])
    return [graph.add_node("Gather", x, index, axis=op["axis"]) for index in indices]


def _convert_slice(
    graph: GraphBuilder, op: Operator, x: str, starts: str, ends: str, *steps: str
) -> str:
    x = graph.add_node("Slice", x, starts, ends, op["axes"], *steps)
    removed_axes = op.attributes.get("decrease_axis")  # those with an integer index
    return graph.add_node("Squeeze", x, removed_axes) if removed_axes else x


def _convert_flip(graph: GraphBuilder, op: Operator, x: str) -> str:
    last, before_first = ([index] * len(op["axis"]) for index in (-1, np.iinfo(np.int64).min))
    return graph.add_node("Slice", x, last, before_first, op["axis"], [-1] * len(last))


def _convert_embedding(graph: GraphBuilder, op: Operator, indices: str, weight: str) -> str:
    op.require("padding_idx", -1)
    return graph.add_node("Gather", weight, indices)


def _convert_pad(graph: GraphBuilder, op: Operator, x: str, value: str) -> str:
    pads = op["paddings"]
    return graph.add_node("Pad", x, pads[::2] + pads[1::2], _to_scalar(graph, op, value))


def _convert_pad3d(graph: GraphBuilder, op: Operator, x: str, paddings: str) -> str:
    op.require("data_format", "NCDHW")
    op.require("mode", "constant", "reflect", "replicate")
    left, right, top, bottom, front, back = graph.get_constant(paddings)
    pads = [0, 0, front, top, left, 0, 0, back, bottom, right]
    mode = op["mode"].replace("replicate", "edge")
    return graph.add_node("Pad", x, pads, op["pad_value"], mode=mode)


# Tensor creation


def _fill(graph: GraphBuilder, op: Operator, value: str, shape: str) -> str:
    return graph.add_node("Expand", _to_scalar(graph, op, value), shape)


def _convert_full_batch_size_like(graph: GraphBuilder, op: Operator, x: str) -> str:
    op.require("input_dim_idx", 0)
    op.require("output_dim_idx", 0)
    shape = graph.add_node("Concat", graph.add_node("Shape", x, end=1), op["shape"][1:], axis=0)
    return _fill(graph, op, graph.add_constant(op["value"], op.dtype), shape)


CONVERTERS: dict[str, Converter] = {
    # Activations
    "celu": _map_to("Celu", alpha="alpha"),
    "elu": _map_to("Elu", alpha="alpha"),
    "gelu": _convert_gelu,
    "hardsigmoid": _map_to("HardSigmoid", alpha="slope", beta="offset"),
    "hardswish": _map_to("HardSwish"),
    "hardtanh": lambda graph, op, x: graph.add_node("Clip", x, op["t_min"], op["t_max"]),
    "leaky_relu": _map_to("LeakyRelu", alpha="negative_slope"),
    "log_softmax": _map_to("LogSoftmax", axis="axis"),
    "logsigmoid": _chain("Neg", "Softplus", "Neg"),
    "mish": _gate_by("Softplus", "Tanh"),
    "prelu": _convert_prelu,
    "relu": _map_to("Relu"),
    "relu6": lambda graph, op, x: graph.add_node("Clip", x, 0.0, 6.0),
    "selu": _map_to("Selu", alpha="alpha", gamma="scale"),
    "sigmoid": _map_to("Sigmoid"),
    "silu": _gate_by("Sigmoid"),
    "softmax": _map_to("Softmax", axis="axis"),
    "softplus": _convert_softplus,
    "softsign": _map_to("Softsign"),
    "swish": _gate_by("Sigmoid"),
    "tanh": _map_to("Tanh"),
    "tanh_shrink": lambda graph, op, x: graph.add_node("Sub", x, graph.add_node("Tanh", x)),
    # Elementwise arithmetic
    "abs": _map_to("Abs"),
    "add": _map_to("Add"),
    "assign": lambda graph, op, x: x,
    "cast": _cast,
    "clip": _convert_clip,
    "cos": _map_to("Cos"),
    "divide": _map_to("Div"),
    "dropout": _convert_dropout,
    "elementwise_pow": _map_to("Pow"),
    "erf": _map_to("Erf"),
    "exp": _map_to("Exp"),
    "floor": _map_to("Floor"),
    "floor_divide": _convert_floor_divide,
    "log": _map_to("Log"),
    "maximum": _map_to("Max"),
    "minimum": _map_to("Min"),
    "multiply": _map_to("Mul"),
    "pow": lambda graph, op, x: graph.add_node("Pow", x, op["y"]),
    "reciprocal": _map_to("Reciprocal"),
    "rsqrt": _chain("Sqrt", "Reciprocal"),
    "scale": _convert_scale,
    "sign": _map_to("Sign"),
    "sin": _map_to("Sin"),
    "sqrt": _map_to("Sqrt"),
    "square": lambda graph, op, x: graph.add_node("Mul", x, x),
    "subtract": _map_to("Sub"),
    # Comparisons
    "bitwise_and": _map_to("And"),
    "bitwise_not": _map_to("Not"),
    "bitwise_or": _map_to("Or"),
    "equal": _map_to("Equal"),
    "greater_equal": _map_to("GreaterOrEqual"),
    "greater_than": _map_to("Greater"),
    "less_equal": _map_to("LessOrEqual"),
    "less_than": _map_to("Less"),
    "masked_fill": lambda graph, op, x, mask, value: graph.add_node("Where", mask, value, x),
    "not_equal": _chain("Equal", "Not"),
    "where": _map_to("Where"),
    # Reductions
    "amax": _reduce_by("ReduceMax"),
    "amin": _reduce_by("ReduceMin"),
    "logsumexp": _reduce_by("ReduceLogSumExp"),
    "max": _reduce_by("ReduceMax"),
    "mean": _reduce_by("ReduceMean"),
    "min": _reduce_by("ReduceMin"),
    "p_norm": _convert_p_norm,
    "prod": _reduce_by("ReduceProd"),
    "sum": _reduce_by("ReduceSum"),
    # Linear layers, convolution and pooling. Paddle records the 1-D variants as 2-D operators.
    "bmm": _map_to("MatMul"),
    "conv2d": _convert_conv,
    "depthwise_conv2d": _convert_conv,
    "einsum": lambda graph, op, xs: graph.add_node("Einsum", *xs, equation=op["equation"]),
    "linear_v2": _convert_linear,
    "matmul": _convert_matmul,
    "max_pool2d_with_index": _convert_pool,
    "pool2d": _convert_pool,
    # Normalization
    "batch_norm": _convert_batch_norm,
    "group_norm": _convert_group_norm,
    "instance_norm": _convert_instance_norm,
    "layer_norm": _convert_layer_norm,
    # Shapes and indexing
    "combine": lambda graph, op, *tensors: list(tensors),
    "concat": _convert_concat,
    "embedding": _convert_embedding,
    "expand": _convert_expand,
    "expand_as": _convert_expand_as,
    "flatten": _convert_flatten,
    "flip": _convert_flip,
    "gather_nd": _map_to("GatherND"),
    "index_select": _map_to("Gather", axis="axis"),
    "numel": _map_to("Size"),
    "pad": _convert_pad,
    "pad3d": _convert_pad3d,
    "reshape": _convert_reshape,
    "shape64": _map_to("Shape"),
    "slice": _convert_slice,
    "split": _convert_split,
    "split_with_num": _convert_chunk,
    "squeeze": _convert_squeeze,
    "stack": _convert_stack,
    "strided_slice": _convert_slice,
    "tile": _convert_tile,
    "transpose": _map_to("Transpose", perm="perm"),
    "unbind": _convert_unbind,
    "unpack": lambda graph, op, tensors: tensors,
    "unsqueeze": _convert_unsqueeze,
    # Tensor creation
    "arange": lambda graph, op, *xs: graph.add_node(
        "Range", *(_to_scalar(graph, op, x) for x in xs)
    ),
    "assign_value": lambda graph, op, *_: graph.add_constant(
        np.reshape(op["values"], op["shape"]), op.dtype
    ),
    "full": lambda graph, op: graph.add_constant(np.full(op["shape"], op["value"], op.dtype)),
    "full_batch_size_like": _convert_full_batch_size_like,
    "full_int_array": lambda graph, op: graph.add_constant(op["value"]),
    "full_like": lambda graph, op, x, value: _fill(graph, op, value, graph.add_node("Shape", x)),
    "full_with_tensor": _fill,
}
