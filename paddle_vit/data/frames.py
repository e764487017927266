"""Reporting animations and multi-page files, of which only the first frame is read."""

import os
from collections.abc import Iterable, Mapping

from paddle_vit.data.image_io import count_frames
from paddle_vit.fileio import PathLike
from paddle_vit.progress import logger

_SINGLE_FRAME_SUFFIXES = ".jpg", ".jpeg", ".bmp"  # not opened, which keeps large scans fast


def format_frame(frame_count: int) -> str:
    """Return which frame is read from a file of `frame_count` frames."""
    return f"frame 1 of {frame_count:,}"


def log_frame_counts(frame_counts: Mapping[str, int]) -> None:
    """Log one line about the files in `frame_counts` that have several frames, if there are any."""
    if paths := [path for path, count in frame_counts.items() if count > 1]:
        subject = "1 file has" if len(paths) == 1 else f"{len(paths):,} files have"
        example = f"{paths[0]} ({format_frame(frame_counts[paths[0]])})"
        suffix = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        logger.warning(f"{subject} several frames, and only the first is used: {example}{suffix}")


def log_multi_frame_files(paths: Iterable[PathLike]) -> None:
    """Read the headers of a dataset's files, and call `log_frame_counts` once."""
    unique_paths = dict.fromkeys(os.fspath(path) for path in paths)
    candidates = (p for p in unique_paths if not p.lower().endswith(_SINGLE_FRAME_SUFFIXES))
    log_frame_counts({path: count_frames(path) for path in candidates})
