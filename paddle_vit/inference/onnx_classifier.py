"""Predicting and evaluating with an ONNX file that `export` wrote."""

import importlib.util
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike
from paddle_vit.inference.base_classifier import BaseClassifier, ModelRecord
from paddle_vit.inference.checkpoint import decode_checkpoint
from paddle_vit.inference.serialization import parse_metadata, report_damaged_file
from paddle_vit.threads import get_thread_count, map_parallel


def is_onnx_file(path: PathLike) -> bool:
    """Detect ONNX by the suffix, or by a first byte that no pickle starts with."""
    path = Path(path)
    if not path.is_file() or path.suffix == ".safetensors":
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".onnx" or file.read(1) == b"\x08"


def _create_session(model: Any) -> Any:
    """Return an object whose `run(output_names, inputs)` executes the ONNX `model` on one core."""
    if importlib.util.find_spec("onnxruntime") is None:  # it has no wheel for Python 3.15
        from paddle_vit.inference.onnx_numpy import create_evaluator

        return create_evaluator(model)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    content = model.SerializeToString()
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


class OnnxClassifier(BaseClassifier):
    """Runs an exported ONNX file. There is no Paddle model to train, prune, save or inspect."""

    def __init__(self, path: PathLike, threads: int | None = None) -> None:
        self.path, self.threads = path, get_thread_count(threads)
        if importlib.util.find_spec("onnx") is None:
            raise UserError(f"running {path} requires the onnx extra: pip install '.[onnx]'")
        import onnx

        try:
            model = onnx.load_from_string(Path(path).read_bytes())
            # `features` is an internal tensor, so that other runtimes see a single output.
            self._has_features = any("features" in node.output for node in model.graph.node)
            if self._has_features:
                model.graph.output.append(onnx.ValueInfoProto(name="features"))
            self._session, self._input_name = _create_session(model), model.graph.input[0].name
        except Exception as error:  # the errors of protobuf and ONNX Runtime have no common base
            cause = str(error).strip().split("\n")[0]
            raise UserError(f"{path} is truncated, damaged or not ONNX ({cause})") from None
        properties = {entry.key: entry.value for entry in model.metadata_props}
        if "paddle_vit" not in properties:
            raise UserError(
                f"{path} has no paddle_vit metadata (added in 0.3.0): export the weights again"
            )
        metadata = parse_metadata(properties["paddle_vit"], path)
        with report_damaged_file(path):
            checkpoint = decode_checkpoint(metadata, {}, {})
        self._record = ModelRecord(checkpoint.spec, checkpoint.origin, checkpoint.provenance)
        self.ood_detector, self.calibration = checkpoint.ood_detector, checkpoint.calibration

    def _reject_paddle_operation(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            f"{self.path} is an ONNX file, which only predicts and evaluates: for anything else, "
            "use the .pdparams that it was exported from"
        )

    model = property(_reject_paddle_operation)
    attention = copy = save = with_model = _reject_paddle_operation
    device = "cpu"

    def _forward(self, batch: np.ndarray, with_features: bool, bf16: bool) -> list[np.ndarray]:
        if with_features and not self._has_features:
            raise UserError(f"{self.path} is an ONNX file without features: use its .pdparams")
        if batch.dtype != np.uint8 and not self.spec.takes_tensors:
            raise UserError(f"{self.path} takes images, not float tensors")
        names = ["features", "logits"] if with_features else ["logits"]

        # One image per call, on one core each, is fastest. Also, int8 computes activation scales
        # per call, so the images of a batch would affect each other's logits.
        def run_image(image: np.ndarray) -> list[np.ndarray]:
            return self._session.run(names, {self._input_name: image[None]})

        image_outputs = map_parallel(run_image, batch, self.threads)
        return [np.concatenate(outputs) for outputs in zip(*image_outputs)]

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.spec.input_shape[::-1]))
        return f"<Classifier: {self.path}, {shape} images, {len(self.classes)} classes>"
