"""Translating a static Paddle program (PIR) to an ONNX graph, one operator at a time.

A program is a list of operators in execution order. `translate_program` calls the conversion
function of each (see `onnx_operators.py`), which adds the equivalent nodes to a `GraphBuilder`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import paddle
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from paddle.base import core

from paddle_vit.errors import UserError

OPSET = 17
_STRUCTURAL_OPERATORS = {"parameter", "data", "fetch"}

# (graph, operator, *input names) -> the output's name, or a list of names for a list of tensors.
type Converter = Callable[..., str | list[str]]


class UnsupportedModelError(UserError):
    """The program has no ONNX translation."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"ONNX export failed: {reason}; no file was written. Use --format paddle")


@dataclasses.dataclass(frozen=True)
class Operator:
    """One operator of a Paddle program. `operator["axis"]` is its attribute `axis`."""

    name: str
    attributes: dict[str, Any]
    input_shapes: list[list[int]]  # -1 is a dimension that is known only at run time
    output_shape: list[int]  # of the first output
    dtype: np.dtype  # of the first output

    @property
    def input_shape(self) -> list[int]:
        """The shape of the first input."""
        return self.input_shapes[0]

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def require(self, attribute: str, *supported: Any) -> None:
        """Check the value of an attribute.

        Args:
            attribute: The attribute's name.
            *supported: The values that the conversion function implements.

        Raises:
            UnsupportedModelError: If the attribute has any other value.
        """
        if self[attribute] not in supported:
            raise UnsupportedModelError(
                f"operator {self.name!r} has unsupported {attribute}={self[attribute]!r}, "
                f"expected {' or '.join(map(repr, supported))}"
            )


class GraphBuilder:
    """Collects ONNX nodes and constants. Tensors are identified by name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        """Add a constant tensor.

        Args:
            value: An array, a number or a list of integers.
            dtype: Its type. By default an array keeps its own, a float is float32, and
                anything else is int64.

        Returns:
            The tensor's name.
        """
        if dtype is None and not isinstance(value, np.ndarray | np.generic):
            dtype = np.float32 if isinstance(value, float) else np.int64
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def get_constant(self, name: str) -> Any:
        """Read a constant. Paddle passes many options, such as axes, as constant inputs.

        Args:
            name: The tensor's name.

        Returns:
            Its values, as a flat list.

        Raises:
            ValueError: If the tensor depends on the model's input.
        """
        if name not in self.constants:
            raise ValueError("an argument depends on the model's input, expected a constant")
        return self.constants[name].ravel().tolist()

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output, or its result if all of its inputs are constants.

        Args:
            op_type: A standard ONNX operator.
            *inputs: Tensor names, or values for `add_constant`. "" omits an optional input.
            **attributes: The node's attributes.

        Returns:
            The output's name.
        """
        return self.add_multi_output_node(op_type, 1, *inputs, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, output_count: int, *inputs: Any, **attributes: Any
    ) -> list[str]:
        """Add a node as `add_node` does, with any number of outputs.

        Args:
            op_type: A standard ONNX operator.
            output_count: The number of outputs.
            *inputs: As for `add_node`.
            **attributes: The node's attributes.

        Returns:
            The outputs' names.
        """
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        node_name = f"{op_type}_{len(self.nodes)}"
        outputs = [f"{node_name}_output_{index}" for index in range(output_count)]
        node = helper.make_node(op_type, names, outputs, node_name, **attributes)
        if not all(name in self.constants for name in names if name):
            self.nodes.append(node)
            return outputs
        # Constant folding: the quantizer recognizes a weight only if it is an initializer.
        feeds = {name: self.constants[name] for name in names if name}
        graph = helper.make_graph([node], node_name, _declare(list(feeds)), _declare(outputs))
        results = ReferenceEvaluator(graph, opsets={"": OPSET}).run(None, feeds)
        return [self.add_constant(np.asarray(result)) for result in results]

    def build_model(
        self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """Build a model from the nodes and constants that its outputs depend on.

        Args:
            inputs: The graph's inputs.
            outputs: The graph's outputs.

        Returns:
            The model, with the constants as initializers.
        """
        used_names, nodes = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                nodes.append(node)
        initializers = [
            numpy_helper.from_array(value, name)
            for name, value in self.constants.items()
            if name in used_names
        ]
        graph = helper.make_graph(nodes[::-1], "classifier", inputs, outputs, initializers)
        return helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], producer_name="paddle_vit"
        )


def translate_program(directory: Path, converters: Mapping[str, Converter]) -> onnx.ModelProto:
    """Translate a program that `paddle.jit.save` wrote.

    Args:
        directory: Contains `model.json` and `model.pdiparams`.
        converters: The conversion function for each operator name.

    Returns:
        A model with the program's input, the output `logits` and the batch dimension `N`.

    Raises:
        UnsupportedModelError: If an operator, or the way that it is used, has no translation.
    """
    program = paddle.static.Program()
    core.deserialize_pir_program(str(directory / "model.json"), program)
    operations = program.global_block().ops
    if missing := set(map(_get_name, operations)) - converters.keys() - _STRUCTURAL_OPERATORS:
        noun = "operator" if len(missing) == 1 else "operators"
        raise UnsupportedModelError(f"unsupported {noun} {', '.join(map(repr, sorted(missing)))}")
    weights = _load_weights(directory / "model.pdiparams", operations)
    graph, inputs, outputs = GraphBuilder(), [], []
    tensor_names: dict[int, Any] = {}  # by the id of Paddle's value
    for operation in operations:
        # An optional input that is absent, such as a bias, is an uninitialized value.
        operands = operation.operands_source()
        arguments = [tensor_names[value.id] if value.initialized() else "" for value in operands]
        result: str | list[str]
        match _get_name(operation):
            case "parameter":
                result = graph.add_constant(weights[operation.attrs()["parameter_name"]])
            case "data":
                result = operation.attrs()["name"]
                inputs.append(_declare_batch(operation.attrs()["name"], operation.result(0)))
            case "fetch":
                result = "logits"
                graph.nodes.append(helper.make_node("Identity", arguments, [result], result))
                outputs.append(_declare_batch(result, operands[0]))
            case name:
                result = _convert_operation(graph, operation, converters[name], arguments)
        # Only builtin.split, which unpacks a list of tensors, has several translated outputs.
        results = result if operation.name() == "builtin.split" else [result]
        tensor_names.update(zip((value.id for value in operation.results()), results))
        if any(not value.use_empty() for value in operation.results()[len(results) :]):
            raise UnsupportedModelError(
                f"only the first output of operator {_get_name(operation)!r} is supported"
            )
    model = graph.build_model(inputs, outputs)
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedModelError(f"the graph is invalid ({str(error).strip()})") from error
    return model


def _convert_operation(
    graph: GraphBuilder, operation: Any, converter: Converter, arguments: list[Any]
) -> str | list[str]:
    input_shapes = [_get_tensor_type(value)[0] for value in operation.operands_source()]
    name, output_type = _get_name(operation), _get_tensor_type(operation.result(0))
    operator = Operator(name, operation.attrs(), input_shapes, *output_type)
    try:
        return converter(graph, operator, *arguments)
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UnsupportedModelError(f"unsupported use of operator {name!r} ({error})") from error


def _get_name(operation: Any) -> str:
    """`pd_op.relu` and its in-place variant `pd_op.relu_` are both `relu`."""
    return operation.name().replace("builtin.split", "unpack").split(".")[-1].removesuffix("_")


def _get_tensor_type(value: Any) -> tuple[list[int], np.dtype]:
    """The shape and dtype of `value`, or placeholders if it is absent or a list of tensors."""
    if not (value.initialized() and value.is_dense_tensor_type()):
        return [], np.dtype(np.float32)
    return list(value.shape), np.dtype(value.dtype.name.lower())


def _load_weights(path: Path, operations: list[Any]) -> dict[str, np.ndarray]:
    """The file stores no names: its tensors are in the alphabetical order of the parameters."""
    parameters = [operation for operation in operations if _get_name(operation) == "parameter"]
    names = sorted({parameter.attrs()["parameter_name"] for parameter in parameters})
    tensors = [core.DenseTensor() for _ in names]
    for tensor in tensors:
        tensor.set(np.zeros(1, np.float32), paddle.CPUPlace())  # the loader reads its device
    if names:
        core.load_combine_func(str(path), names, tensors, False, paddle.CPUPlace())
    return {name: np.array(tensor) for name, tensor in zip(names, tensors)}


def _declare(names: list[str]) -> list[onnx.ValueInfoProto]:
    return [onnx.ValueInfoProto(name=name) for name in names]


def _declare_batch(name: str, value: Any) -> onnx.ValueInfoProto:
    shape, dtype = _get_tensor_type(value)
    dimensions = ["N", *(None if size < 0 else size for size in shape[1:])]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dimensions)
