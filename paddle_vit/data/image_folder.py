"""The reader for one directory per class, with optional split directories.

It also defines the split names and the `ScanResult` that every reader returns.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from paddle_vit.data.dataset import Data, format_names
from paddle_vit.data.scanning import (
    RUN_DIRECTORY_REASON,
    DirectoryWalker,
    SkippedFile,
    is_image,
    is_run_directory,
    list_entries,
)
from paddle_vit.data.split import Split
from paddle_vit.errors import UserError

TRAIN, VAL, TEST, UNLABELED = "train", "val", "test", "unlabeled"
SPLIT_NAMES = TRAIN, VAL, TEST, UNLABELED  # after TRAIN, in order of evaluation priority

_SPLIT_PATTERNS = {
    TRAIN: "train|training|trainval|训练",
    VAL: "val|valid|validate|validation|eval|evaluation|dev|holdout|验证",
    TEST: "test|testing|测试",
    UNLABELED: "pred|predict|predictions?|infer|inference|unlabell?ed|预测",
}
_OPTIONAL_SUFFIX = "(?:sets?|data|dataset|images?|imgs?|list|split|集|数据|数据集|图片)?"

type FilesByClass = dict[str, list[str]]  # class name -> file paths

_GENERIC_NAMES = {"images", "image", "imgs", "img", "unknown"}  # not a class if it has no sibling


def split_words(name: str) -> list[str]:
    """Split a name into lowercase words: `seg_train`, `SegTrain` and `seg train 2` are equal."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def detect_split_name(name: str) -> str | None:
    """Return the split that the words of `name` indicate, or None for none or several."""
    words = split_words(name)
    split_names = [
        split_name
        for split_name, pattern in _SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"(?:{pattern}){_OPTIONAL_SUFFIX}", word) for word in words)
    ]
    return split_names[0] if len(split_names) == 1 else None


def is_exact_split_name(name: str) -> bool:
    """Return True for `train` and `val_list`, but not for `train_log` or `test_tube`."""
    pattern = f"(?:{'|'.join(_SPLIT_PATTERNS.values())}){_OPTIONAL_SUFFIX}"
    return re.fullmatch(pattern, "".join(split_words(name))) is not None


def describe_unused_split(split_name: str) -> str:
    """Return the reason for skipping a labeled split that is not the selected one."""
    return f"not used in training; evaluate it with --split {split_name}"


def normalize_class_name(name: str) -> str:
    """Return the NFC form of a file name, which is independent of the locale and platform."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def create_file_split(files: FilesByClass, classes: tuple[str, ...], directory: Path) -> Split:
    paths = [path for name in classes for path in files.get(name, [])]
    counts = np.array([len(files.get(name, [])) for name in classes], np.int64)
    split = Split(np.array(paths, object), np.repeat(np.arange(len(classes)), counts))
    split.directory = directory
    return split


@dataclasses.dataclass
class SplitFiles:
    origin: str  # the name of the directory or annotation file, for messages
    files: FilesByClass


@dataclasses.dataclass
class ScanResult:
    train: SplitFiles
    test: SplitFiles | None
    skipped: list[SkippedFile]
    classes: tuple[str, ...] = ()  # the default is the sorted classes of `train`
    split_name: str = TEST  # the name of `test`
    groups: dict[str, str] = dataclasses.field(default_factory=dict)  # by normalized path

    def to_data(self, name: str, directory: Path) -> Data:
        """Create the dataset. Without test files, both splits are the same object."""
        classes = self.classes or tuple(sorted(self.train.files))
        train = create_file_split(self.train.files, classes, directory)
        if self.groups:  # an image without a group is a group of its own
            keys = [self.groups.get(os.path.normpath(path), (path,)) for path in train.images]
            ids = {key: index for index, key in enumerate(dict.fromkeys(keys))}
            train.group_ids = np.array([ids[key] for key in keys], np.int64)
        data = Data(train, train, classes, name, None, tuple(self.skipped), self.train.origin)
        if self.test is None:
            return data
        if unknown := sorted(self.test.files.keys() - self.train.files.keys()):
            names = format_names([repr(name) for name in unknown])
            raise UserError(
                f"{self.test.origin} has classes that {self.train.origin} lacks: {names}"
            )
        test = create_file_split(self.test.files, classes, directory)
        return dataclasses.replace(
            data, test=test, test_origin=self.test.origin, split_name=self.split_name
        )


class Directory:
    """A directory with cached listings."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = normalize_class_name(path.name)
        self.split_name = detect_split_name(path.name)

    @functools.cached_property
    def entries(self) -> list[os.DirEntry[str]]:
        return list_entries(self.path)

    def iterate_images(self) -> Iterator[str]:
        return DirectoryWalker([self.path]).iterate_images(self.entries)

    @functools.cached_property
    def direct_images(self) -> list[str]:
        return [entry.path for entry in self.entries if not entry.is_dir() and is_image(entry)]

    @functools.cached_property
    def all_children(self) -> list[Directory]:
        """The subdirectories, except links to this directory or an ancestor."""
        real_path = self.path.resolve()
        paths = [Path(entry.path) for entry in self.entries if entry.is_dir()]
        return [Directory(path) for path in paths if not _is_link_to_ancestor(path, real_path)]

    @functools.cached_property
    def children(self) -> list[Directory]:
        """The subdirectories that contain an image at any depth."""
        return [
            child
            for child in self.all_children
            if not is_run_directory(child.path) and any(child.iterate_images())
        ]

    @functools.cached_property
    def has_classes(self) -> bool:
        """Whether the images are mainly in subdirectories."""
        if len(self.children) != 1:
            return len(self.children) > 1
        nested = itertools.islice(self.children[0].iterate_images(), len(self.direct_images) + 1)
        return len(list(nested)) > len(self.direct_images)

    @property
    def wrapped_directory(self) -> Directory | None:
        """The only subdirectory, if it contains the class directories."""
        is_wrapper = len(self.children) == 1 and self.has_classes and self.children[0].has_classes
        return self.children[0] if is_wrapper else None

    def list_unassigned(self) -> list[SkippedFile]:
        """List the images and subdirectories that belong to no class."""
        used = {child.path for child in self.children}
        skipped = [(path, "not in a class directory") for path in self.direct_images]
        for child in self.all_children:
            if is_run_directory(child.path):
                skipped.append((str(child.path), RUN_DIRECTORY_REASON))
            elif child.path not in used:
                skipped.append((str(child.path), "contains no image in a supported format"))
        return skipped


def _is_link_to_ancestor(path: Path, real_parent: Path) -> bool:
    return path.is_symlink() and real_parent.is_relative_to(path.resolve())


def _find_class_directories(
    split: Directory, known_classes: Collection[str] = ()
) -> tuple[list[Directory], list[SkippedFile]]:
    """Return the class directories, below wrappers such as `seg_train/seg_train`, if any."""
    skipped = split.list_unassigned()
    while (inner := split.wrapped_directory) and inner.name not in known_classes:
        split = inner
        skipped += split.list_unassigned()
    if not split.has_classes:
        return [], []
    first_child = split.children[0]
    is_generic = (
        first_child.name.lower() in _GENERIC_NAMES
        or first_child.name == split.name
        or first_child.split_name
    )
    if len(split.children) == 1 and is_generic and first_child.name not in known_classes:
        return [], []
    return split.children, skipped


def _collect_files(
    directories: list[tuple[str, Directory]], skipped: list[SkippedFile]
) -> FilesByClass:
    """Collect the images of each (class name, directory), reading a linked directory once."""
    walker = DirectoryWalker(directory.path for _, directory in directories)
    files: FilesByClass = {}
    first_by_target: dict[Path, Directory] = {}
    for name, directory in sorted(directories, key=lambda pair: pair[1].path.is_symlink()):
        first = first_by_target.setdefault(directory.path.resolve(), directory)
        if first is not directory:
            skipped.append(
                (str(directory.path), f"a link to {first.path}, which is already included")
            )
        elif paths := list(walker.iterate_images(directory.entries)):
            files.setdefault(name, []).extend(paths)
    skipped += walker.skipped
    return files


def _collect_split_files(
    origin: str, classes: list[Directory], skipped: list[SkippedFile]
) -> SplitFiles:
    return SplitFiles(
        origin, _collect_files([(directory.name, directory) for directory in classes], skipped)
    )


def _format_names(directories: list[Directory]) -> str:
    return format_names([directory.name for directory in directories])


def _create_ambiguity_error(root: Directory, reason: str, alternative: Directory) -> UserError:
    return UserError(
        f"{root.path} has an ambiguous layout: {reason}. If "
        f"{_format_names(root.children)} are the classes, move them into "
        f"{root.path / 'train'}. Otherwise pass the dataset directory, such as {alternative.path}, "
        "or keep only train and val there, each with one directory per class"
    )


def _read_splits(root: Directory, train: Directory, split: str | None) -> ScanResult:
    classes, skipped = _find_class_directories(train)
    known_classes = {directory.name for directory in classes}
    others = [child for child in root.children if child is not train]
    labeled = {child: _find_class_directories(child, known_classes) for child in others}
    test_splits = [
        child for child in others if child.split_name in (VAL, TEST) and labeled[child][0]
    ]
    test_splits.sort(
        key=lambda child: (SPLIT_NAMES.index(child.split_name), not is_exact_split_name(child.name))
    )
    test = next((child for child in test_splits if split in (None, child.split_name)), None)
    test_classes, test_skipped = labeled[test] if test else ([], [])
    ambiguous = [
        child for child in others if not child.split_name or not is_exact_split_name(child.name)
    ]
    ambiguous = [child for child in ambiguous if not _differ_only_in_split_name(child, train)]
    default_classes = labeled[test_splits[0]][0] if test_splits else []
    if ambiguous and not known_classes & {directory.name for directory in default_classes}:
        raise _create_ambiguity_error(root, f"{train.name} may be a split or a class", train)

    skipped += test_skipped
    for child in others:
        if not labeled[child][0]:
            skipped.append((str(child.path), "its images have no labels"))
        elif child is not test:
            first = next((c for c in test_splits if c.split_name == child.split_name), None)
            reason = "not used in training; pass it as the dataset to evaluate it"
            if child is first and child.split_name:
                reason = describe_unused_split(child.split_name)
            skipped.append((str(child.path), reason))
    return ScanResult(
        _collect_split_files(train.name + os.sep, classes, skipped),
        _collect_split_files(test.name + os.sep, test_classes, skipped) if test else None,
        skipped,
        split_name=(test and test.split_name) or TEST,
    )


def _differ_only_in_split_name(first: Directory, second: Directory) -> bool:
    """Return True for `seg_train` and `seg_pred`, but not for `toy_train` and `test_tube`."""
    words = [
        [word for word in split_words(directory.name) if not detect_split_name(word)]
        for directory in (first, second)
    ]
    return first.split_name not in (None, second.split_name) and words[0] == words[1]


def _read_splits_within_classes(root: Directory, split: str | None) -> ScanResult | None:
    """Read the layout `cat/train`, `cat/val`, `dog/train`, `dog/val`, or return None."""
    by_split: dict[str | None, list[tuple[str, Directory]]] = {}
    for child in root.children:
        split_names = [
            inner.split_name if is_exact_split_name(inner.name) else None
            for inner in child.children
        ]
        if TRAIN not in split_names or None in split_names:
            return None
        for inner in child.children:
            by_split.setdefault(inner.split_name, []).append((child.name, inner))
    test = next((name for name in (VAL, TEST) if name in by_split and split in (None, name)), None)
    skipped = [entry for child in root.children for entry in child.list_unassigned()]
    for split_name in sorted(by_split.keys() - {TRAIN, test}, key=SPLIT_NAMES.index):
        reason = describe_unused_split(split_name) if split_name in (VAL, TEST) else "not used"
        skipped += [(str(inner.path), reason) for _, inner in by_split[split_name]]

    def collect_split(name: str) -> SplitFiles:
        return SplitFiles(os.path.join("*", name, ""), _collect_files(by_split[name], skipped))

    return ScanResult(
        collect_split(TRAIN),
        collect_split(test) if test else None,
        skipped,
        split_name=test or TEST,
    )


def _reject_ambiguous_classes(root: Directory) -> None:
    classes = root.children
    train = next((child for child in classes if child.split_name == TRAIN), None)
    if train:
        siblings = [child for child in classes if _differ_only_in_split_name(child, train)]
        if siblings and (
            len(siblings) == len(classes) - 1 or VAL in (sibling.split_name for sibling in siblings)
        ):
            reason = f"{train.name} has a split name but no class directories or annotations"
            raise _create_ambiguity_error(root, reason, train)
    for child in classes:
        if any(inner.split_name == TRAIN and inner.has_classes for inner in child.children):
            raise _create_ambiguity_error(root, f"{child.name} may be a class or a dataset", child)
    shared = set.intersection(*({inner.name for inner in child.children} for child in classes))
    if len(shared) > len(classes) > 1:
        raise _create_ambiguity_error(
            root, f"each subdirectory contains {format_names(sorted(shared))}", classes[0]
        )


def _find_training_directory(root: Directory) -> Directory | None:
    """Return the training split. A `train` directory without subdirectories is a class."""
    labeled = [
        child for child in root.children if child.split_name and _find_class_directories(child)[0]
    ]
    train_splits = [child for child in labeled if child.split_name == TRAIN]
    exact_matches = [child for child in train_splits if is_exact_split_name(child.name)]
    if len(train_splits) > 1 and len(exact_matches) != 1:
        raise _create_ambiguity_error(
            root, f"{_format_names(train_splits)} all have training split names", train_splits[0]
        )
    if train_splits:
        return (exact_matches or train_splits)[0]
    if labeled and all(child.split_name in (VAL, TEST) for child in root.children):
        return min(labeled, key=lambda child: SPLIT_NAMES.index(child.split_name))
    return None


def _is_training_split(root: Directory) -> bool:
    """Return whether `root` is a training split, so that all subdirectories are classes."""
    split_names = {
        child.split_name for child in root.children if child.split_name and child.has_classes
    }
    holds_splits = TRAIN in split_names and len(split_names) > 1
    return root.split_name == TRAIN and is_exact_split_name(root.name) and not holds_splits


def read_image_folder(root: Directory, split: str | None = None) -> ScanResult:
    """Read split or class directories. `split` selects the evaluation split (default: val)."""
    if not root.children:
        names = format_names([entry.name for entry in root.entries]) or "nothing"
        raise UserError(
            f"{root.path} has no class directories with images, such as cats/1.jpg; it contains "
            f"{names}. To read one of its files, pass that file"
        )
    result = None
    if not _is_training_split(root):
        train = _find_training_directory(root)
        result = (
            _read_splits(root, train, split) if train else _read_splits_within_classes(root, split)
        )
        if result is None:
            _reject_ambiguous_classes(root)
    if result is None:
        skipped: list[SkippedFile] = []
        result = ScanResult(_collect_split_files("", root.children, skipped), None, skipped)
    result.skipped += root.list_unassigned()
    return result
