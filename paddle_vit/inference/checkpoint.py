"""Saving and loading weights with their metadata. docs/formats.md specifies the format."""

import base64
import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from paddle_vit.data.builtin import CIFAR100_CLASSES, TUTORIAL_STATISTICS
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike, check_output_path
from paddle_vit.inference.calibration import Calibration
from paddle_vit.inference.ood import OodDetector
from paddle_vit.inference.serialization import (
    FORMAT_VERSION,
    is_weights_file,
    read_arrays,
    report_damaged_file,
    write_arrays,
)
from paddle_vit.models.pretrained import convert_paddleclas_weights, is_paddleclas_vit
from paddle_vit.models.spec import ModelSpec, Weights
from paddle_vit.numerics import convert_bf16_to_fp32
from paddle_vit.pruning.masks import pack_mask, pack_weights, unpack_mask, unpack_weights

type Metadata = dict[str, Any]


@dataclasses.dataclass
class Checkpoint:
    """The contents of a weights file."""

    spec: ModelSpec
    weights: Weights
    masks: Weights = dataclasses.field(default_factory=dict)
    origin: Metadata = dataclasses.field(default_factory=dict)  # the lineage of the weights
    provenance: TrainingProvenance = dataclasses.field(default_factory=TrainingProvenance)
    ood_detector: OodDetector | None = None
    reference_output: Metadata | None = None  # the saved model's logits for a fixed input
    calibration: Calibration = dataclasses.field(default_factory=Calibration)


def get_shipped_weights_path() -> Path:
    """Return the path inside the package for a wheel, or beside it for a source checkout."""
    package = Path(__file__).resolve().parent.parent
    wheel_path = package / "checkpoints/finished.pdparams"
    return wheel_path if wheel_path.exists() else package.parent / "checkpoints/finished.pdparams"


def encode_metadata(checkpoint: Checkpoint) -> Metadata:
    """Return the metadata common to every kind of file. The keys are part of the file format."""
    return {
        "version": FORMAT_VERSION,
        "spec": checkpoint.spec.to_dict(),
        "origin": checkpoint.origin,
        "seen": checkpoint.provenance.to_dict(),
        "familiar": checkpoint.ood_detector.to_dict() if checkpoint.ood_detector else None,
        "temperature": checkpoint.calibration.temperature,
        "acceptance_thresholds": checkpoint.calibration.acceptance_thresholds,
    }


def decode_checkpoint(metadata: Metadata, weights: Weights, masks: Weights) -> Checkpoint:
    """Invert `encode_metadata`. `metadata` must be migrated and validated."""
    spec, detector = ModelSpec.from_dict(metadata["spec"]), metadata["familiar"]
    thresholds = metadata["acceptance_thresholds"]
    if unknown := set(thresholds or ()) - set(spec.classes):
        raise UserError(f"acceptance_thresholds names the unknown class {min(unknown)!r}")
    return Checkpoint(
        spec=spec,
        weights=weights,
        masks=masks,
        origin=dict(metadata["origin"]),
        provenance=TrainingProvenance.from_dict(metadata["seen"]),
        ood_detector=OodDetector.from_dict(detector) if detector else None,
        reference_output=metadata.get("witness"),  # an ONNX file has none
        calibration=Calibration(metadata["temperature"], thresholds),
    )


def save_checkpoint(path: PathLike, checkpoint: Checkpoint, packed: bool = False) -> None:
    if Path(path).exists() and Path(path).resolve() == get_shipped_weights_path():
        raise UserError(f"{path} contains the shipped weights; choose another path")
    check_output_path(path, is_weights_file)
    metadata = {**encode_metadata(checkpoint), "witness": checkpoint.reference_output}
    if packed:
        write_arrays(path, _pack_checkpoint(checkpoint), {"kind": "packed", **metadata})
        return
    masks = {
        key: base64.b64encode(pack_mask(mask).tobytes()).decode()
        for key, mask in checkpoint.masks.items()
    }
    write_arrays(path, checkpoint.weights, {"kind": "weights", **metadata, "masks": masks})


def load_checkpoint(path: PathLike, head: int | None = None) -> Checkpoint:
    """Read a file. `head` is required only for a bare state dict without the tutorial's shapes."""
    arrays, metadata = read_arrays(path)
    if not metadata and is_paddleclas_vit(arrays):
        spec, weights = convert_paddleclas_weights(arrays, head, str(path))
        return Checkpoint(spec, weights, origin={"started_from": Path(path).name})
    if not metadata:
        weights = {key: convert_bf16_to_fp32(array) for key, array in arrays.items()}
        return Checkpoint(_infer_spec(weights, head, path), weights)
    with report_damaged_file(path):
        checkpoint = decode_checkpoint(metadata, *_decode_arrays(arrays, metadata))
    if head not in (None, checkpoint.spec.head):
        raise UserError(
            f"head={head} conflicts with {path}, which has {checkpoint.spec.head} heads"
        )
    return checkpoint


def round_to_packed_precision(checkpoint: Checkpoint) -> Weights:
    """Return the weights as they are after a round trip through a packed file."""
    return _unpack_arrays(_pack_checkpoint(checkpoint))[0]


def _pack_checkpoint(checkpoint: Checkpoint) -> Weights:
    """Cast only float32 and masked arrays to float16: counters and indices must stay exact."""
    exact, lossy = {}, {}
    for key, weight in checkpoint.weights.items():
        if weight.dtype == np.float32 or key in checkpoint.masks:
            lossy[key] = convert_bf16_to_fp32(weight)
        else:
            exact[key] = weight
    return pack_weights(lossy, checkpoint.masks) | exact


def _unpack_arrays(arrays: Weights) -> tuple[Weights, Weights]:
    weights, masks = unpack_weights(arrays)
    exact = {key: arrays[key] for key in weights if arrays[key].dtype != np.float16}
    return weights | {key: array for key, array in exact.items() if key not in masks}, masks


def _decode_arrays(arrays: Weights, metadata: Metadata) -> tuple[Weights, Weights]:
    """Return the weights and the masks of a packed, resume or weights file."""
    if metadata["kind"] == "packed":
        return _unpack_arrays(arrays)
    if metadata["kind"] == "resume":
        return _select_prefix(arrays, "weights:model."), _select_prefix(arrays, "masks:")
    masks = {
        key: unpack_mask(np.frombuffer(base64.b64decode(text), np.uint8), arrays[key].shape)
        for key, text in metadata["masks"].items()
    }
    return arrays, masks


def _select_prefix(arrays: Weights, prefix: str) -> Weights:
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def _infer_spec(weights: Weights, num_heads: int | None, path: PathLike) -> ModelSpec:
    """Infer the spec of a bare ViT state dict from its shapes."""
    try:
        patch_dim, embed_dim = weights["emb.weight"].shape
        _, mlp_dim = weights["encoder.0.mlp.fc1.weight"].shape
        _, class_count = weights["fc.1.weight"].shape
        _, token_count, _ = weights["pos_embedding"].shape
    except KeyError as error:
        raise UserError(
            f"{path} is not a ViT state dict (the key {error} is missing) and has no metadata "
            "that describes its model, classes and preprocessing"
        ) from None
    except ValueError:
        raise UserError(f"{path} is not a ViT state dict: an array has the wrong rank") from None
    grid_size, is_grayscale = math.isqrt(token_count), math.isqrt(patch_dim) ** 2 == patch_dim
    mean, std = ((0.5,), (0.5,)) if is_grayscale else TUTORIAL_STATISTICS
    spec = ModelSpec(
        CIFAR100_CLASSES if class_count == 100 else tuple(map(str, range(class_count))),
        mean,
        std,
        img_size=grid_size * math.isqrt(patch_dim // len(mean)),
        patch=grid_size,
        num_layers=len({key.split(".")[1] for key in weights if key.startswith("encoder.")}),
        hidden=embed_dim,
        mlp_hidden=mlp_dim,
        is_cls_token=token_count != grid_size**2,
    )
    if num_heads is None and spec != ModelSpec(CIFAR100_CLASSES, *TUTORIAL_STATISTICS):
        raise UserError(
            f"{path} differs from the tutorial's model and does not store its number of attention "
            "heads: pass --head N (to train, --init-head N), or head=N in Python"
        )
    if class_count == 100:
        warnings.warn(
            f"{path} has 100 outputs and no class names; assuming CIFAR-100", stacklevel=2
        )
    return spec if num_heads is None else dataclasses.replace(spec, head=num_heads)
