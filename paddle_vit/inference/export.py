"""Export for deployment. Each export is verified in its target runtime before it is written."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paddle_vit.data.dataset import Data
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike, copy_new_files
from paddle_vit.inference.checkpoint import encode_metadata
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.export_paddle import (
    Runner,
    create_paddle_runner,
    get_input_signature,
    suppress_output,
    write_program,
)
from paddle_vit.inference.factory import load
from paddle_vit.models.introspection import get_classifier_head
from paddle_vit.models.spec import CUSTOM, ModelSpec
from paddle_vit.progress import logger
from paddle_vit.runtime.device import map_single_core, use_device

_FILE_NAMES = {
    "paddle": ("model.json", "model.pdiparams", "classes.json", "preprocessing.json"),
    "onnx": ("model.onnx",),
    "packed": ("model.packed",),
}
_RESIZE_DESCRIPTIONS = {
    "crop": "center-cropped to a square",
    "squash": "resized without preserving the aspect ratio",
    "pad": "padded to a square",
}
_ONNX_PACKAGES = "onnx", "onnxruntime"
_FP32_TOLERANCE, _PACKED_TOLERANCE = 1e-3, 0.1  # absolute, for logits of magnitude up to 10
_CALIBRATION_IMAGE_COUNT, _COMPARISON_IMAGE_COUNT = 8, 256
_MIN_INT8_AGREEMENT = 0.9


@dataclasses.dataclass(frozen=True)
class Int8Comparison:
    """An int8 model compared with its float32 source on real images."""

    image_count: int
    agreement: float  # the fraction of images with the same predicted class
    speedup: float

    def to_dict(self) -> dict[str, Any]:
        return {"images": self.image_count, "agreement": self.agreement, "speedup": self.speedup}


@dataclasses.dataclass(frozen=True)
class ExportResult:
    """The location and input signature of an exported model."""

    path: Path
    format: str
    spec: ModelSpec
    int8: Int8Comparison | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `export --json`."""
        fields: dict[str, Any] = {"path": str(self.path), "format": self.format}
        if self.format != "packed":
            name, dtype, shape = get_input_signature(self.spec)
            fields["input"] = {"name": name, "dtype": dtype, "shape": [None, *shape]}
            fields["preprocessing"] = _encode_preprocessing(self.spec)
        return fields | (self.int8.to_dict() if self.int8 else {})

    def describe(self) -> str:
        if self.format == "packed":
            return "load it with --weights or pv.load"
        spec = self.spec
        name, dtype, shape = get_input_signature(spec)
        color_mode = "grayscale" if spec.channels == 1 else "RGB"
        content = f"{color_mode}, {_RESIZE_DESCRIPTIONS[spec.resize]} ({spec.resample})"
        if spec.takes_tensors:
            content = "tensors preprocessed as in training"
        elif spec.value_range:
            low, high = spec.value_range
            content += f"; high-bit-depth values {low:g} to {high:g} map to 0 to 255"
        lines = [
            f"input: {name}, {dtype} [N, {', '.join(map(str, shape))}]: {content}",
            f"output: logits, float32 [N, {len(spec.classes)}]",
        ]
        if self.int8:
            lines.append(
                f"int8 predicts the same class as float32 for {self.int8.agreement:.1%} of "
                f"{self.int8.image_count} images; speedup on this machine: {self.int8.speedup:.1f}x"
            )
        return "\n".join(lines)


def export_model(
    classifier: Classifier,
    out: PathLike,
    format: str = "paddle",
    *,
    int8: bool = False,
    data: Data | None = None,
) -> Path:
    """Export a classifier for deployment.

    A "paddle" or "onnx" export maps `pixels`, uint8 [N, H, W, C], to logits, float32 [N, classes].
    If `spec.takes_tensors`, its input is `images`, float32 [N, C, H, W].

    Args:
        classifier: The classifier to export. It is not modified.
        out: The output directory for "paddle"; otherwise a file, or an existing directory.
        format: "paddle" (Paddle Inference), "onnx" or "packed" (a compact file for `pv.load`).
        int8: Quantize the linear layers of an ONNX model. Requires `data`.
        data: The images on which the int8 model is calibrated and verified.

    Returns:
        The path of the export.

    Raises:
        UserError: If the arguments conflict, an output file exists, the model cannot be converted,
            or verification fails. No file is written in these cases.
    """
    result = write_export(classifier, out, format, int8, data)
    logger.info(result.describe())
    return result.path


def write_export(
    classifier: Classifier, out: PathLike, format: str, int8: bool, data: Data | None
) -> ExportResult:
    """Validate the request, export to a temporary directory, verify, then copy to `out`."""
    check_export_request(format, int8, data is not None)
    path = Path(out)
    if format != "paddle" and path.is_dir():
        path /= _FILE_NAMES[format][0]
    targets = {name: path / name if format == "paddle" else path for name in _FILE_NAMES[format]}
    for target in targets.values():
        if target.exists():
            raise UserError(f"{target} already exists; delete it or choose another --out")
    int8_inputs = _load_int8_inputs(classifier, data) if data else None

    comparison = None
    with use_device("cpu"), _create_staging_directory() as directory:
        # The reference runs on the CPU: a GPU's TF32 rounding exceeds the tolerance.
        reference = classifier.copy()
        reference.model.to("cpu")
        if format == "packed":
            _export_packed(reference, directory)
        elif format == "paddle":
            _export_paddle(reference, directory)
        else:
            comparison = _export_onnx(reference, directory, int8_inputs)
        copy_new_files({target: directory / name for name, target in targets.items()})
    return ExportResult(path, format, classifier.spec, comparison)


def check_export_request(format: str, int8: bool, has_data: bool) -> None:
    if format not in _FILE_NAMES:
        raise UserError(f"format must be 'paddle', 'onnx' or 'packed', not {format!r}")
    if int8 and format != "onnx":
        raise UserError(f"int8 does not support format={format!r}: pass --format onnx")
    if int8 and not has_data:
        raise UserError("int8 requires images for calibration and verification: pass --data PATH")
    if has_data and not int8:
        raise UserError("data is used only for an int8 export: pass --int8 or omit --data")
    if format == "onnx" and not all(map(importlib.util.find_spec, _ONNX_PACKAGES)):
        packages = " ".join(_ONNX_PACKAGES)
        raise UserError(f"ONNX export requires the onnx extra: pip install {packages}")


def _export_packed(reference: Classifier, directory: Path) -> None:
    reference.save(directory / "model.packed", packed=True)
    model = reference.copy().model if reference.to_checkpoint().spec.model == CUSTOM else None
    loaded = load(directory / "model.packed", model=model, device="cpu")
    _verify_logits(reference, loaded.logits, _PACKED_TOLERANCE)


def _export_paddle(reference: Classifier, directory: Path) -> None:
    with suppress_output():
        write_program(reference.copy(), directory)
        _verify_logits(reference, create_paddle_runner(directory), _FP32_TOLERANCE)
    for name, text in _encode_serving_metadata(reference.spec).items():
        (directory / f"{name}.json").write_text(text, encoding="ascii")


def _export_onnx(
    reference: Classifier, directory: Path, int8_inputs: tuple[np.ndarray, np.ndarray] | None
) -> Int8Comparison | None:
    from paddle_vit.inference import export_onnx

    with suppress_output():
        write_program(reference.copy(), directory)
        model = export_onnx.convert_program(directory)
    checkpoint = reference.to_checkpoint()
    if checkpoint.ood_detector:
        head_weight = get_classifier_head(reference.model).weight.numpy()
        if not export_onnx.name_feature_tensor(model.graph, head_weight):
            checkpoint.ood_detector = None
    run_fp32 = export_onnx.create_onnx_runner(model)
    _verify_logits(reference, run_fp32, _FP32_TOLERANCE)

    comparison = None
    if int8_inputs is not None:
        calibration_inputs, comparison_inputs = int8_inputs
        model = export_onnx.quantize_model(model, calibration_inputs, directory)
        run_int8 = export_onnx.create_onnx_runner(model)
        comparison = compare_int8(run_fp32, run_int8, comparison_inputs, reference.threads)
    metadata = encode_metadata(checkpoint) | {"kind": "onnx", "int8": comparison is not None}
    properties = _encode_serving_metadata(reference.spec) | {"paddle_vit": json.dumps(metadata)}
    export_onnx.save_model(model, properties, directory / "model.onnx")
    return comparison


def _verify_logits(reference: Classifier, run_export: Runner, tolerance: float) -> None:
    """Compare the export with `reference` on random inputs, at two batch sizes."""
    _, dtype, image_shape = get_input_signature(reference.spec)
    rng = np.random.default_rng(0)
    for batch_size in (1, 3):
        shape = batch_size, *image_shape
        noise = rng.integers(256, size=shape) if dtype == "uint8" else rng.normal(size=shape)
        expected, actual = reference.logits(noise.astype(dtype)), run_export(noise.astype(dtype))
        limit = tolerance * max(1, np.abs(expected).max() / 10)
        if actual.shape != expected.shape:
            cause = f"logits have shape {list(actual.shape)}, expected {list(expected.shape)}"
        elif not (error := np.abs(actual - expected).max()) <= limit:  # also true for NaN
            cause = f"max logit error {error:.3g} exceeds tolerance {limit:.3g}"
        else:
            continue
        raise UserError(
            f"export verification failed: {cause} at batch_size={batch_size}; no file was written"
        )


def _load_int8_inputs(classifier: Classifier, data: Data) -> tuple[np.ndarray, np.ndarray]:
    """Return training images for calibration, and test images for the comparison.

    Test images have smaller logit margins, so they are the stricter check. A dataset with one
    split provides both.
    """
    spec = classifier.spec
    splits = [split for split in (data.train, data.test) if len(split)]
    if splits[0].are_tensors != spec.takes_tensors:
        expected = "float tensors" if spec.takes_tensors else "images"
        raise UserError(f"this model takes {expected}, which {data.name} does not contain")
    subsets = (
        splits[0].limited(_CALIBRATION_IMAGE_COUNT),
        splits[-1].limited(_COMPARISON_IMAGE_COUNT),
    )
    calibration_inputs, comparison_inputs = (
        split.load_inputs(np.arange(len(split)), spec.rule, classifier.threads) for split in subsets
    )
    return calibration_inputs, comparison_inputs


def compare_int8(
    run_fp32: Runner, run_int8: Runner, inputs: np.ndarray, threads: int
) -> Int8Comparison:
    """Measure the top-1 agreement and the speedup. Raise if the agreement is too low."""

    def compare_image(image: np.ndarray) -> tuple[bool, float]:
        start = time.perf_counter()
        expected = run_fp32(image[None])
        middle = time.perf_counter()
        actual = run_int8(image[None])
        speedup = (middle - start) / (time.perf_counter() - middle)
        return bool(np.isfinite(actual).all() and actual.argmax() == expected.argmax()), speedup

    matches, speedups = zip(*map_single_core(compare_image, list(inputs), threads))
    agreement = float(np.mean(matches))
    if agreement < _MIN_INT8_AGREEMENT:
        raise UserError(
            f"int8 verification failed: only {agreement:.1%} of {len(inputs)} images keep their "
            f"predicted class, expected at least {_MIN_INT8_AGREEMENT:.0%}; no file was written. "
            "Export without --int8"
        )
    return Int8Comparison(len(inputs), agreement, float(np.median(speedups)))


def _encode_preprocessing(spec: ModelSpec) -> dict[str, Any] | None:
    if spec.takes_tensors:
        return None
    return {
        "size": spec.img_size,
        "channels": spec.channels,
        "resize": spec.resize,
        "value_range": spec.value_range,
        "resample": spec.resample,
        "crop_fraction": spec.crop_fraction,
    }


def _encode_serving_metadata(spec: ModelSpec) -> dict[str, str]:
    """Return the JSON documents that a server needs in order to run without this package."""
    preprocessing = _encode_preprocessing(spec)
    return {"classes": json.dumps(spec.classes), "preprocessing": json.dumps(preprocessing)}


@contextlib.contextmanager
def _create_staging_directory() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    # On Windows, Paddle opens only ASCII paths, and the default one contains the user name.
    if os.name == "nt" and not parent.isascii():
        parent = os.path.join(os.environ["SYSTEMROOT"], "Temp")
    with tempfile.TemporaryDirectory(dir=parent) as name:
        try:
            yield Path(name)
        except OSError as error:
            error.filename = error.filename or name  # a failed write has no file name
            raise
