"""`load_dataset`: resolves a name or path, and selects the reader for its layout."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np

from paddle_vit.data.annotation.columns import AnnotationOptions
from paddle_vit.data.annotation.discovery import find_primary_file, read_layout
from paddle_vit.data.builtin import (
    BUILTIN_NAMES,
    MNIST_FILES,
    find_mnist_file,
    generate_glyphs,
    get_canonical_indices,
    get_dataset_name,
    identify_builtin,
    is_cifar_directory,
    mark_as_builtin,
    read_cifar,
    read_mnist,
)
from paddle_vit.data.dataset import HELD_OUT, Data
from paddle_vit.data.download import download_file, matches_md5
from paddle_vit.data.frames import log_multi_frame_files
from paddle_vit.data.image_folder import (
    TEST,
    TRAIN,
    VAL,
    Directory,
    detect_split_name,
    is_exact_split_name,
)
from paddle_vit.data.scanning import ANNOTATION_SUFFIXES, IMAGE_SUFFIXES
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike

_CIFAR_MIRRORS = "https://dataset.bj.bcebos.com/cifar/", "https://www.cs.toronto.edu/~kriz/"
_MNIST_MIRRORS = (
    "https://dataset.bj.bcebos.com/mnist/",
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
)
_MNIST_MD5 = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
# name: (directory in Paddle's cache, mirrors, {file: MD5})
DOWNLOADS = {
    "cifar100": (
        "cifar",
        _CIFAR_MIRRORS,
        {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    ),
    "cifar10": (
        "cifar",
        _CIFAR_MIRRORS,
        {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"},
    ),
    "mnist": (
        "mnist",
        _MNIST_MIRRORS,
        {f"{file}.gz": md5 for file, md5 in zip(MNIST_FILES, _MNIST_MD5)},
    ),
}
_CIFAR_FILE_NAMES = {
    "cifar100": ("cifar-100-python", "cifar-100-python.tar.gz", "cifar-100-python.tar"),
    "cifar10": ("cifar-10-batches-py", "cifar-10-python.tar.gz", "cifar-10-python.tar"),
}
_UNSUPPORTED_FILE_HINTS = {
    (".zip", ".7z", ".rar"): "an archive; extract it and pass the directory",
    (".xlsx", ".xls", ".ods"): "a workbook; save it as CSV, and pass that",
    (".npz", ".npy"): (
        "a NumPy .npz or .npy file, as MedMNIST uses, which is not read directly; load it with "
        "numpy.load and pass pv.Data(pv.Split(images, labels), pv.Split(...), classes) to pv.fit"
    ),
    (".json", ".xml", ".parquet"): "in an unsupported format; convert it to CSV or JSON Lines",
    IMAGE_SUFFIXES: "one image; pass the directory that contains the class directories",
}
_MAX_THREADS = 8


def _has_labeled_images(path: Path) -> bool:
    directory = Directory(path)
    return bool(directory.children or find_primary_file(directory, AnnotationOptions()))


def _find_builtin(name: str, directory: Path) -> Path | None:
    if name == "mnist":
        return directory if all(find_mnist_file(directory, file) for file in MNIST_FILES) else None
    return next(
        (
            directory / candidate
            for candidate in _CIFAR_FILE_NAMES[name]
            if (directory / candidate).exists()
        ),
        None,
    )


def _read_builtin(name: str, path: Path) -> Data:
    return read_mnist(path) if name == "mnist" else read_cifar(path)


def _get_search_directories(name: str) -> list[Path]:
    """Return the directories to search for dataset `name`. The last is Paddle's cache."""
    cache = Path.home() / ".cache" / "paddle" / "dataset" / DOWNLOADS[name][0]
    configured = os.environ.get("PADDLE_VIT_DATA")
    return [Path(configured).expanduser(), cache] if configured else [cache]


def _download_builtin(name: str, directory: Path, replace: bool) -> Path:
    _, mirrors, files = DOWNLOADS[name]
    for file, md5 in files.items():
        if not (directory / file).exists() or (replace and not matches_md5(directory / file, md5)):
            download_file(directory / file, md5, mirrors)
    return directory if name == "mnist" else directory / next(iter(files))


def _load_builtin(name: str, allow_download: bool) -> Data:
    if name == "glyphs":
        return mark_as_builtin(name, generate_glyphs())
    directories = _get_search_directories(name)
    cache = directories[-1]
    path = next(filter(None, (_find_builtin(name, directory) for directory in directories)), None)
    if path is None:
        if not allow_download:
            raise UserError(f"{name} is not in {' or '.join(map(str, directories))}")
        path = _download_builtin(name, directories[0], replace=directories[0] == cache)
    try:
        data = _read_builtin(name, path)
    except UserError:
        # Paddle's downloader leaves a truncated file when it is interrupted.
        if not (allow_download and path.is_relative_to(cache)):
            raise
        path = _download_builtin(name, cache, replace=True)
        data = _read_builtin(name, path)
    if data.name != name:
        raise UserError(f"{path} contains {data.name}, not {name}")
    return identify_builtin(data, path)


def load_training_digests(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the digests and canonical indices of a built-in training split, without download."""
    return _load_cached_digests(
        name, tuple(_get_search_directories(name)) if name in DOWNLOADS else ()
    )


@functools.cache
def _load_cached_digests(name: str, _cache_key: tuple[Path, ...]) -> tuple[np.ndarray, np.ndarray]:
    train = _load_builtin(name, allow_download=False).train
    if train.builtin is None:
        raise UserError(f"the files stored as {name} contain a different dataset")
    return train.get_digests(), get_canonical_indices(train.builtin)


def _read_builtin_format(path: Path, prefer: str) -> Data | None:
    """Read `path` if it has the CIFAR or MNIST format; otherwise return None."""
    if path.is_file() and "ubyte" in path.name:
        return identify_builtin(read_mnist(path.parent), path.parent)
    if path.is_file() or is_cifar_directory(path):
        return identify_builtin(read_cifar(path), path)
    for name in sorted(DOWNLOADS, key=lambda name: name != prefer):
        if builtin_path := _find_builtin(name, path):
            return identify_builtin(_read_builtin(name, builtin_path), builtin_path)
    if any(find_mnist_file(path, file) for file in MNIST_FILES):
        return read_mnist(path)  # raises an error that names the missing file
    return None


def _load_by_name(name: str, allow_download: bool) -> Data:
    local = Path(name)
    if local.is_dir():
        data = _read_builtin_format(local, name)
        if data and data.is_builtin and data.name == name:
            return data
        if data or _has_labeled_images(local):
            raise UserError(
                f"{name} is both a built-in dataset and a directory; pass .{os.sep}{name} for the "
                "directory, or rename the directory to load the built-in dataset"
            )
    return _load_builtin(name, allow_download)


def _check_path(path: Path) -> None:
    if not path.exists():
        names = ", ".join(BUILTIN_NAMES)
        raise UserError(f"{path} does not exist, and is not a built-in dataset ({names})")
    if not path.is_dir() and not path.is_file():
        raise UserError(f"{path} is a pipe or a device, not a file or a directory")
    for suffixes, hint in _UNSUPPORTED_FILE_HINTS.items():
        if path.is_file() and path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {hint}")


def _read_files(path: Path, options: AnnotationOptions, split_name: str | None) -> Data:
    """Read image files. If they have no evaluation split, both splits are the same object."""
    directory = path.parent if path.is_file() else path
    result = read_layout(path, options, split_name if split_name in (VAL, TEST) else None)
    data = result.to_data(get_dataset_name(directory), directory)
    # The first images may be one split of a larger dataset, such as `photos/val`.
    name = directory.resolve().name
    own_name = detect_split_name(result.train.origin or (name if is_exact_split_name(name) else ""))
    if own_name in (VAL, TEST) and (result.test is None or own_name == split_name):
        return dataclasses.replace(data, test=data.train, split_name=own_name)
    return data if result.test else dataclasses.replace(data, split_name=HELD_OUT)


def load_dataset(
    source: PathLike,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    group_column: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    prefer: str = "cifar100",
    whole: bool = False,
    download: bool = True,
    threads: int | None = None,
) -> Data:
    """Load a built-in dataset or a dataset on disk.

    Args:
        source: "cifar100", "cifar10", "mnist", the synthetic "glyphs", or the path of an image
            directory, an annotation file (label list, CSV, TSV or JSON Lines), or a CIFAR or
            MNIST archive or directory.
        file_column: The annotation column of image paths, as a title or a number from 1. Each
            column is detected by default.
        label_column: The column of labels, which are then used as written. "directory" selects
            the names of the class directories.
        split_column: The column that assigns rows to train, val or test.
        group_column: A column, such as a patient ID, whose images stay on one side of every
            holdout split and cross-validation fold.
        encoding: The encoding of the annotation files, such as "gbk". It is detected by default.
        split: The split for `Data.test`: "val", "test", "held-out" or "train". The default is
            the first of these that the dataset has.
        prefer: The built-in dataset to read if the directory contains several.
        whole: If the images have no test split, use all of them as both splits instead of
            holding out one fifth.
        download: Whether to download a missing built-in dataset.
        threads: The number of decoding threads. The default is the CPU count, at most 8.

    Returns:
        The dataset.

    Raises:
        UserError: If `source` is missing, corrupt or ambiguous, if it lacks `split` or a named
            column, or if its download fails.
    """
    options = AnnotationOptions(file_column, label_column, split_column, group_column, encoding)
    split_name = split if split in (None, HELD_OUT) else detect_split_name(split or "")
    if split is not None and split_name not in (TRAIN, VAL, TEST, HELD_OUT):
        raise UserError(f"split must be train, val, test or {HELD_OUT}, got {split!r}")
    path = Path(source).expanduser()
    data: Data | None
    if isinstance(source, str) and source in BUILTIN_NAMES:
        data = _load_by_name(source, download)
    else:
        _check_path(path)
        is_annotation_file = path.is_file() and path.suffix.lower() in ANNOTATION_SUFFIXES
        data = None if is_annotation_file else _read_builtin_format(path, prefer)
    if data is None:
        data = _read_files(path, options, split_name)
        log_multi_frame_files([*data.train.images, *data.test.images])
    elif file_column or label_column or split_column or group_column:
        raise UserError(f"{source} has no annotation file, so the column options do not apply")
    if data.test is data.train and not whole:
        data = data.split_train_test(data.train, threads or min(os.cpu_count() or 1, _MAX_THREADS))
    if split_name == TRAIN:
        return dataclasses.replace(data, test=data.train, split_name=TRAIN)
    if split_name not in (None, data.split_name):
        raise UserError(
            f"{source} has no labeled {split_name} split; omit --split to use the default split"
        )
    return data
