"""The container of every stored file: one pickle of named arrays, then one line of JSON metadata.

`paddle.load` stops at the end of the pickle, so it reads a `.pdparams` as a plain state dict. The
last metadata key is a CRC-32 checksum of every preceding byte.
"""

import contextlib
import json
import mmap
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike, atomic_write, load_restricted_pickle
from paddle_vit.inference.migration import migrate_metadata
from paddle_vit.inference.schema import (
    validate_metadata,
    validate_optimizer_state,
    validate_version,
)

FORMAT_VERSION = 3
_PICKLE_HEADER = b"\x80\x04"
_METADATA_MARKER = b"\npaddle_vit "
_TRAILER = b', "checksum": "%08x"}\n'
_TRAILER_PATTERN = re.compile(rb', "checksum": "([0-9a-f]{8})"}\n')
_TRAILER_LENGTH = len(_TRAILER % 0)
_CHUNK_BYTES = 1 << 18
_OPTIMIZER_KEY_PATTERN = re.compile("_moment1_|_velocity_|LR_S")


def write_arrays(
    path: PathLike, arrays: Mapping[str, np.ndarray], metadata: dict[str, Any]
) -> None:
    line = json.dumps({**metadata, "version": FORMAT_VERSION}).encode()
    with atomic_write(path) as file:
        pickle.dump(dict(arrays), file, protocol=4)
        file.write(_METADATA_MARKER + line.removesuffix(b"}"))
        file.write(_TRAILER % _compute_checksum(file, file.tell()))


def read_arrays(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and the migrated metadata, which is empty for a `paddle.save` file."""
    if not Path(path).is_file():
        raise UserError(f"{path} is {'not a file' if Path(path).exists() else 'missing'}")
    with open(path, "rb") as file:
        header = file.read(32)
        if not header:
            raise UserError(f"{path} is empty")
        if header.startswith(b"version https://git-lfs"):
            raise UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
        # Verify before unpickling: a damaged pickle can request any amount of memory.
        has_checksum = _verify_checksum(file, path)
        file.seek(0)
        content, remainder = load_restricted_pickle(file, path), file.read()
    text = remainder.removeprefix(_METADATA_MARKER)
    metadata = parse_metadata(text, path, is_checksum_missing=not has_checksum) if remainder else {}
    arrays = _extract_arrays(content, bool(metadata), path)
    if metadata.get("kind") == "resume":
        with report_damaged_file(path):
            validate_optimizer_state(arrays, metadata)
    return arrays, metadata


def is_weights_file(content: mmap.mmap) -> bool:
    """Return whether this package wrote `content` as weights, in any format, even if damaged."""
    offset = content.rfind(_METADATA_MARKER + b'{"') if content[:2] == _PICKLE_HEADER else -1
    return offset >= 0 and content.find(b'"kind": "resume"', offset) < 0


def parse_metadata(
    text: str | bytes, path: PathLike, is_checksum_missing: bool = False
) -> dict[str, Any]:
    """Parse the JSON metadata of the file at `path`, migrate it, and validate it."""
    truncation_error = UserError(f"{path} is truncated or its metadata is damaged")
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError):
        raise truncation_error from None
    with report_damaged_file(path):
        validate_version(metadata)
    if metadata["version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {metadata['version']}, newer than the supported "
            f"{FORMAT_VERSION}; upgrade paddle_vit to read it"
        )
    if is_checksum_missing and metadata["version"] > 1:  # format 1 has no checksum
        raise truncation_error
    with report_damaged_file(path):
        metadata = migrate_metadata(metadata)
        validate_metadata(metadata)
    metadata.pop("checksum", None)
    return metadata


@contextlib.contextmanager
def report_damaged_file(path: PathLike) -> Iterator[None]:
    """Convert an error in decoding stored values to a `UserError` that names `path`."""
    try:
        yield
    except UserError as error:
        raise UserError(f"cannot load {path}: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error!r})") from None


def _compute_checksum(file: IO[bytes], length: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, length, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, length - start)), checksum)
    return checksum


def _verify_checksum(file: IO[bytes], path: PathLike) -> bool:
    """Return whether the file ends in a checksum. Raise if that checksum does not match."""
    length = file.seek(max(0, file.seek(0, 2) - _TRAILER_LENGTH))
    trailer = _TRAILER_PATTERN.fullmatch(file.read())
    if trailer and int(trailer[1], 16) != _compute_checksum(file, length):
        raise UserError(f"{path} is damaged: checksum mismatch. Copy or download it again")
    return trailer is not None


def _extract_arrays(content: Any, has_metadata: bool, path: PathLike) -> dict[str, np.ndarray]:
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise UserError(f"{path} contains no state dict")
    if not has_metadata and any(map(_OPTIMIZER_KEY_PATTERN.search, content)):
        raise UserError(f"{path} contains optimizer state; the weights are in the .pdparams file")
    content.pop("StructuredToParameterName@@", None)
    arrays = {}
    for key, value in content.items():
        # Paddle stores some tensors as (name, array).
        arrays[key] = value[-1] if isinstance(value, tuple) and value else value
        if not isinstance(arrays[key], np.ndarray):
            raise UserError(f"{path} contains no state dict: {key!r} is not an array")
    return arrays
