"""Compatibility with format 1 (release 0.2.0): its directory splits and its training records.

Format 1 weights store no digests, only a directory name and a checksum of the training files'
sizes. They, and unfinished runs, depend on the exact split that this module reproduces.
"""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np

from paddle_vit.data.builtin import BUILTIN_NAMES
from paddle_vit.data.dataset import Data, compute_checksum
from paddle_vit.data.image_folder import (
    FilesByClass,
    create_file_split,
    detect_split_name,
    normalize_class_name,
)
from paddle_vit.data.scanning import IMAGE_SUFFIXES, find_images, is_ignored_name
from paddle_vit.data.split import Split
from paddle_vit.progress import logger

type DirectoryRecord = tuple[str, int]  # the directory name and the file size checksum

_TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("val", "valid", "validation", "test", "testing")
_SUFFIXES = tuple(suffix for suffix in IMAGE_SUFFIXES if suffix != ".mpo")


class _Format1Data(Data):
    """A dataset whose holdout is a stratified sample that ignores duplicates, as in format 1."""

    def _select_holdout(self, count: int) -> np.ndarray:
        return np.isin(np.arange(len(self.train)), self.train.get_stratified_order()[:count])


def _list_files_by_subdirectory(directory: Path) -> FilesByClass:
    files = {}
    for child in sorted(directory.iterdir(), key=str):
        if child.is_dir() and not is_ignored_name(child.name):
            files[child.name] = [
                path for path in find_images(child) if path.lower().endswith(_SUFFIXES)
            ]
    return {name: paths for name, paths in files.items() if paths}


def _read_directory(directory: Path) -> Data:
    files = _list_files_by_subdirectory(directory)
    nested = {
        name.lower(): directory / name
        for name, paths in files.items()
        if str(directory / name) not in map(os.path.dirname, paths)
    }
    split_directories = [
        next((nested[name] for name in names if name in nested), None)
        for names in (_TRAIN_NAMES, _TEST_NAMES)
    ]
    split_files = [_list_files_by_subdirectory(path) for path in split_directories if path]
    has_only_splits = all(name.lower() in _TRAIN_NAMES + _TEST_NAMES for name in files)
    if len(split_files) < 2 and not (split_files and has_only_splits):
        split_files = [files]
    train, *other_splits = (
        {normalize_class_name(name): paths for name, paths in files_by_class.items()}
        for files_by_class in split_files
    )
    classes = tuple(sorted(train))
    test = other_splits[0] if other_splits else {}
    rng = np.random.default_rng(0)
    for name in () if other_splits else classes:
        paths = [train[name][index] for index in rng.permutation(len(train[name]))]
        test_count = max(len(paths) // 5, int(len(paths) > 1))
        test[name], train[name] = sorted(paths[:test_count]), sorted(paths[test_count:])
    splits = (
        create_file_split(train, classes, directory),
        create_file_split(test, classes, directory),
    )
    data = _Format1Data(*splits, classes, directory.resolve().name)
    if not other_splits:
        return dataclasses.replace(data, test_origin="held out", split_name="held-out")
    is_validation = split_directories[1] and split_directories[1].name.lower().startswith("val")
    return dataclasses.replace(data, split_name="val" if is_validation else "test")


def split_as_format_1(data: Data) -> Data:
    """Return `data` with the splits that release 0.2.0 made."""
    if isinstance(data, _Format1Data):
        return data
    if data.train.directory is not None:
        return _read_directory(data.train.directory)
    return _Format1Data(data.train, data.test, data.classes, data.name, data.statistics)


def parse_format_1_origin(origin: Any) -> tuple[set[str], set[DirectoryRecord]]:
    """Return the built-in datasets and directories in a format 1 `origin` and its ancestors."""
    builtin_names, directories = set(), set()
    while isinstance(origin, dict):
        name = str(origin.get("data"))
        if isinstance(origin.get("files"), int):
            directories.add((name, origin["files"]))
        elif name in BUILTIN_NAMES:
            builtin_names.add(name)
        origin = origin.get("started_from")
    return builtin_names, directories


def compute_file_size_checksum(split: Split) -> int:
    return compute_checksum([os.path.getsize(path) for path in split.images], split.labels)


def find_format_1_training_files(name: str, checksum: int, split: Split) -> Split | None:
    """Return the files near `split` that a `DirectoryRecord` may refer to, or None."""
    if split.directory is None:
        return None
    directory = split.directory.resolve()
    current = _read_directory(directory)
    is_split_directory = detect_split_name(directory.name) and directory.parent.name == name
    for data in [current, _read_directory(directory.parent)] if is_split_directory else [current]:
        if compute_file_size_checksum(data.train) == checksum:
            return data.train
    prefix = f"weights from release 0.2.0 identify their training directory {name} by a checksum"
    if directory.name != name:
        logger.warning(f"{prefix}: any of its images in {directory.name} cause data leakage")
        return None
    if current.test_origin:  # any of the files may have been in the old training split
        logger.warning(f"{prefix}: it has changed, so all of its images count as training images")
        paths = [*current.train.images, *current.test.images]
        return Split(np.array(paths, object), np.zeros(len(paths), np.int64))
    logger.warning(
        f"{prefix}: it has changed, and images moved out of its training split cause data leakage"
    )
    return current.train
