"""ONNX conversion and int8 quantization of a static Paddle program. Requires the onnx extra."""

import copy
import logging
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from paddle_vit.inference.export_paddle import Runner
from paddle_vit.inference.onnx_operators import CONVERTERS
from paddle_vit.inference.onnx_translator import UnsupportedModelError, translate_program

_CPU_PROVIDERS = ["CPUExecutionProvider"]
# Activation range over median RMS. Above it, most values span fewer than 5 of the 256 levels.
_MAX_RANGE_RATIO = 50


def convert_program(directory: Path) -> onnx.ModelProto:
    """Translate the program that `write_program` wrote. The model has one output, `logits`."""
    return translate_program(directory, CONVERTERS)


def _rename_tensor(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_name if name == old_name else name for name in names]
    for output in graph.output:
        output.name = new_name if output.name == old_name else output.name


def name_feature_tensor(graph: onnx.GraphProto, head_weight: np.ndarray) -> bool:
    """Rename the classifier head's input to `features`. Return whether it was found."""
    weights = {
        tensor.name
        for tensor in graph.initializer
        if np.array_equal(onnx.numpy_helper.to_array(tensor), head_weight)
    }
    consumers = [node for node in graph.node if weights.intersection(node.input[1:2])]
    if len(consumers) == 1:
        _rename_tensor(graph, consumers[0].input[0], "features")
    return len(consumers) == 1


def _find_outlier_layers(model: onnx.ModelProto, sample: np.ndarray) -> list[str]:
    """Return the names of the linear layers whose inputs have outliers too large for int8."""
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = [
        node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights
    ]
    if not layers:
        return []
    names = [layer.input[0] for layer in layers]
    instrumented = copy.deepcopy(model)
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in set(names))
    session = onnxruntime.InferenceSession(
        instrumented.SerializeToString(), providers=_CPU_PROVIDERS
    )

    def has_outliers(values: np.ndarray) -> bool:
        median_rms = np.sqrt(np.median(np.square(values).mean(axis=-1)))
        return bool(np.ptp(values) > _MAX_RANGE_RATIO * median_rms)

    runs = (session.run(names, {model.graph.input[0].name: image[None]}) for image in sample)
    outlier_rates = np.mean([[has_outliers(values) for values in run] for run in runs], axis=0)
    return [layer.name for layer, rate in zip(layers, outlier_rates) if rate >= 0.5]


def _find_embedding(model: onnx.ModelProto) -> list[str]:
    """Return the name of the first MatMul applied to tokens, not to [N, features], if any."""
    tensors = onnx.shape_inference.infer_shapes(model).graph.value_info
    matrices = {tensor.name for tensor in tensors if len(tensor.type.tensor_type.shape.dim) == 2}
    matmuls = [node for node in model.graph.node if node.op_type == "MatMul"]
    return [node.name for node in matmuls if node.output[0] not in matrices][:1]


def quantize_model(model: onnx.ModelProto, sample: np.ndarray, directory: Path) -> onnx.ModelProto:
    """Quantize the linear layers, except those with activation outliers on `sample`."""
    from onnxruntime.quantization import quantize_dynamic

    source, target = directory / "fp32.onnx", directory / "int8.onnx"
    onnx.save(model, source)
    # A ViT's embedding is cheap, and its rounding errors would propagate through every block.
    excluded_nodes = _find_embedding(model) + _find_outlier_layers(model, sample)
    previous_level = logging.root.manager.disable
    # The quantizer warns about any model that its own preprocessing script has not rewritten.
    logging.disable(max(previous_level, logging.WARNING))
    try:
        # Weights get 7 bits: on a CPU without VNNI, sums of 8-bit products saturate.
        quantize_dynamic(
            source,
            target,
            ["MatMul"],
            per_channel=True,
            reduce_range=True,
            nodes_to_exclude=excluded_nodes,
        )
    finally:
        logging.disable(previous_level)
    return onnx.load(target)


def save_model(model: onnx.ModelProto, metadata: dict[str, str], path: Path) -> None:
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)


def create_onnx_runner(model: onnx.ModelProto) -> Runner:
    """Return a single-threaded runner: concurrent calls scale better than intra-op threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=_CPU_PROVIDERS
        )
    except Exception as error:  # ONNX Runtime's exception types have no common base
        raise UnsupportedModelError(f"ONNX Runtime cannot load the graph ({error})") from error
    return lambda inputs: session.run(["logits"], {model.graph.input[0].name: inputs})[0]
