"""Atomic file writes, file locks, overwrite protection, and unpickling that cannot execute code."""

import collections
import contextlib
import errno
import mmap
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from paddle_vit.errors import UserError

PathLike = str | os.PathLike[str]
# Returns whether a file's content is an earlier output of the same kind, which may be replaced.
type OutputDetector = Callable[[mmap.mmap], bool]

FIGURE_SIGNATURE = "Drawn by paddle_vit"  # stored in the metadata of each saved figure
_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")  # as `atomic_write` creates it
_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` only after it is complete and synced to disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        is_write_error = error.errno in _DISK_ERRORS and not error.filename
        if is_write_error or error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete the files that `atomic_write` left in `directory` when its process was killed."""
    for path in directory.iterdir():
        if _TEMPORARY_NAME.fullmatch(path.name):
            path.unlink()


def copy_new_files(source_by_target: Mapping[Path, Path]) -> None:
    """Copy files to new paths in one directory: all or none, so that a retry is not blocked."""
    directory = next(iter(source_by_target)).parent
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    copied: list[Path] = []
    try:
        for target, source in source_by_target.items():
            if target.exists():
                raise UserError(f"{target} already exists: move it, or choose another --out")
            copied.append(target)
            with atomic_write(target) as file:
                file.write(source.read_bytes())
    except BaseException:
        for target in copied:
            with contextlib.suppress(OSError):
                target.unlink()
        for path in new_directories:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


def lock_file_exclusively(file: IO[bytes]) -> None:
    """Lock `file` until it is closed, or raise `OSError` without waiting."""
    # Not filelock: importing it adds process-wide audit hooks, which slow small models by 10%.
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _has_figure_signature(content: mmap.mmap) -> bool:
    return content.find(FIGURE_SIGNATURE.encode()) >= 0


def check_output_path(path: PathLike, is_output: OutputDetector = _has_figure_signature) -> None:
    """Raise `UserError` if writing `path` would replace a file that the package did not write."""
    path = Path(path)
    if path.exists() and not path.is_file():
        actual = "a directory" if path.is_dir() else "not a regular file"
        raise UserError(f"output path {path} is {actual}; expected a file path")
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not is_output(content):
            raise UserError(
                f"{path} exists, and paddle_vit did not write it as an output of this kind: "
                "choose another name, or delete it"
            )


def open_output(
    path: PathLike, is_output: OutputDetector = _has_figure_signature
) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Check a path that the user supplied with `check_output_path`, then open it atomically."""
    check_output_path(path, is_output)
    return atomic_write(path)


def _create_numeric_dtype(code: str, *_: Any) -> np.dtype:
    dtype = np.dtype(code)
    if dtype.kind not in "biuf":
        raise UserError(f"it contains an array of dtype {dtype}; expected a numeric dtype")
    return np.dtype(dtype, copy=True)  # the pickle sets the byte order in place


def _create_array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape, order=order)


_ALLOWED_GLOBALS = {
    ("numpy", "ndarray"): None,  # only ever an argument of _reconstruct
    ("numpy", "dtype"): _create_numeric_dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0, np.uint8),
    ("numpy.core.numeric", "_frombuffer"): _create_array,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core"), name
        if key not in _ALLOWED_GLOBALS:
            raise UserError(f"it references {module}.{name}; only numpy arrays are allowed")
        return _ALLOWED_GLOBALS[key]


def load_restricted_pickle(file: IO[bytes], name: object) -> Any:
    """Load one pickle of numeric arrays and plain containers. `name` labels it in errors."""
    try:
        return _RestrictedUnpickler(file, encoding="latin1").load()
    except UserError as error:
        raise UserError(f"refusing to load {name}: {error}") from None
    except Exception as error:  # corrupt bytes raise almost any exception type
        raise UserError(f"{name} is truncated, damaged or not a pickle ({error})") from None
