"""Upgrading the metadata of older file formats, once, when a file is read."""

from typing import Any

from paddle_vit.data.provenance import TrainingProvenance


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with every key of the current format."""
    if metadata["version"] < 2:
        metadata = metadata | _get_format_2_fields(metadata)
    if metadata["version"] < 3:
        metadata = metadata | _get_format_3_fields(metadata)
    return metadata


def _get_format_2_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    origin = metadata["origin"]
    defaults = {"resize": "crop", "value_range": None, "takes_tensors": False, "img_width": None}
    fields: dict[str, Any] = {
        "spec": defaults | metadata["spec"],
        "seen": TrainingProvenance.from_format_1(origin).to_dict(),
        "familiar": None,
        "witness": None,
    }
    if "files" in origin:  # trained on a directory, where high-bit-depth images were 16-bit
        fields["spec"]["value_range"] = [0, 65535]
    if metadata["kind"] == "resume":
        prefer = "mnist" if origin["data"] == "mnist" else "cifar100"
        fields |= {
            "recipe": metadata["recipe"] | {"prefer": prefer},
            **dict.fromkeys(("settled", "teacher")),
            **dict.fromkeys(("own_loss", "stopped"), False),
            "inherited": TrainingProvenance.from_format_1(origin["started_from"]).to_dict(),
            "began_in_format_1": True,
            "history": [{"val_loss": None, "left_out": 0, **row} for row in metadata["history"]],
        }
    return fields


def _get_format_3_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    fields = {
        "version": 3,
        "spec": metadata["spec"] | {"resample": "bicubic", "crop_fraction": 1.0},
        "seen": metadata["seen"] | {"perceptual_hashes": ""},
        "temperature": 1.0,
        "acceptance_thresholds": None,
    }
    if metadata["kind"] == "resume":
        fields["inherited"] = metadata["inherited"] | {"perceptual_hashes": ""}
        fields["first_threshold"] = metadata.get("first_threshold")  # optional in format 2
        fields |= {"unflipped_labels": {}, "weights_checksum": None}
    return fields
