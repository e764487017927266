"""Export to a static Paddle program, the input of Paddle Inference and of ONNX conversion."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, nn

from paddle_vit.errors import UserError
from paddle_vit.inference.classifier import Classifier
from paddle_vit.models.spec import ModelSpec
from paddle_vit.runtime.dispatch import try_class_token_only

type Runner = Callable[[np.ndarray], np.ndarray]


def get_input_signature(spec: ModelSpec) -> tuple[str, str, tuple[int, int, int]]:
    """Return the name, dtype and per-image shape of an exported model's input."""
    if spec.takes_tensors:
        return "images", "float32", spec.input_shape
    return "pixels", "uint8", (spec.img_size, spec.img_size, spec.channels)


class _ServingModel(nn.Layer):
    """Applies input normalization, then the model."""

    def __init__(self, model: nn.Layer, spec: ModelSpec) -> None:
        super().__init__()
        self.model, self.takes_tensors = model, spec.takes_tensors
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            scaled = np.array(values, np.float32).reshape(1, -1, 1, 1) * 255
            self.register_buffer(name, paddle.to_tensor(scaled))
        self.eval()

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if not self.takes_tensors:
            # Normalization must come between this transpose and the one in Patches: Paddle
            # Inference otherwise fuses the two incorrectly.
            x = (x.astype("float32").transpose([0, 3, 1, 2]) - self.mean) / self.std
        return self.model(x)


@contextlib.contextmanager
def suppress_output() -> Iterator[None]:
    """Silence file descriptors 1 and 2, to which Paddle and ONNX Runtime log from C++."""
    sys.stdout.flush()
    duplicates = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as null_file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for descriptor in duplicates:
                os.dup2(null_file.fileno(), descriptor)
            yield
    finally:
        sys.stdout.flush()
        for descriptor, duplicate in duplicates.items():
            os.dup2(duplicate, descriptor)
            os.close(duplicate)


def write_program(classifier: Classifier, directory: Path) -> None:
    """Write `model.json` and `model.pdiparams`. Tracing modifies the model: pass a copy."""
    name, dtype, shape = get_input_signature(classifier.spec)
    serving_model = _ServingModel(classifier.model, classifier.spec)
    for parameter in serving_model.parameters():
        parameter.stop_gradient = True  # the masks' gradient hooks cannot be traced
    sample = np.random.default_rng(0).standard_normal((2, *classifier.spec.input_shape), np.float32)
    # Paddle ignores write errors, so check for free disk space with a file of the same size.
    weight_bytes = sum(4 * int(tensor.size) for tensor in serving_model.state_dict().values())
    (directory / "model.pdiparams").write_bytes(bytes(weight_bytes + (1 << 20)))
    try:
        with try_class_token_only(classifier.model, paddle.to_tensor(sample)):
            inputs = [paddle.static.InputSpec([None, *shape], dtype, name)]
            paddle.jit.save(serving_model, str(directory / "model"), input_spec=inputs)
    except Exception as error:  # a user's forward can raise any type during tracing
        cause = (re.findall(r"\w+Error: .*", str(error)) or [repr(error)])[-1]  # skip the trace
        raise UserError(f"Paddle cannot convert this model to a static program: {cause}") from error


def create_paddle_runner(directory: Path) -> Runner:
    config = inference.Config(str(directory / "model.json"), str(directory / "model.pdiparams"))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)

    def run(inputs: np.ndarray) -> np.ndarray:
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(inputs)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return run
