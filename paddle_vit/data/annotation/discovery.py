"""Decides whether annotation files or class directories give the labels and the splits."""

import collections
import re
from pathlib import Path

from paddle_vit.data.annotation.annotation_file import AnnotationFile
from paddle_vit.data.annotation.assembly import DatasetAssembler, get_groups
from paddle_vit.data.annotation.columns import (
    DIRECTORY_LABELS,
    AnnotationOptions,
    check_named_columns,
    find_column,
)
from paddle_vit.data.annotation.consistency import (
    check_consistency,
    has_directory_labels,
    has_predictions,
    has_storage_names,
)
from paddle_vit.data.annotation.image_index import ImageIndex
from paddle_vit.data.image_folder import (
    TEST,
    TRAIN,
    VAL,
    Directory,
    ScanResult,
    detect_split_name,
    is_exact_split_name,
    read_image_folder,
    split_words,
)
from paddle_vit.data.scanning import ANNOTATION_SUFFIXES, list_entries
from paddle_vit.errors import UserError

_LABEL_WORDS = {"label", "labels", "annotations", "标签"}
_FILLER_WORDS = {*_LABEL_WORDS, "files", "ids", "gt", "ground", "truth", "metadata", "classes"}
_METADATA_DIRECTORY = re.compile(r"(?i)annotations?|meta(data)?|labels?|lists?|splits?|imagesets")
_DOCUMENT_NAME = re.compile(
    r"(?i)licen[sc]e|readme|credit|attribution|checksum|md5|sha\d|submission"
)
_MANY_IMAGES_FRACTION = 0.2


def read_layout(path: Path, options: AnnotationOptions, split: str | None) -> ScanResult:
    """Read a dataset directory or an annotation file, with `split` as the evaluation split."""
    if not path.is_dir():
        return _read_passed_file(path, options, split)
    directory, skipped = Directory(path), []
    while not (primary := find_primary_file(directory, options)):
        if not (inner := directory.wrapped_directory or _find_annotated_child(directory, options)):
            break
        skipped += directory.list_unassigned()
        directory = inner
    if primary:
        files = _list_siblings(primary)
        if primary.split_name is None:
            files += _find_referencing_files(primary.index, options)
        split_files = _select_split_files(primary, files)
        result = DatasetAssembler(split_files, split).read_labeled(primary)
        evaluation_files = [file for file in files if file.split_name in (VAL, TEST)]
        _report_unused(result, evaluation_files, [primary, *split_files.values()], primary.name)
    else:
        result = _read_directory(directory, ImageIndex(path), options, split)
    result.skipped += skipped
    return result


def _read_passed_file(path: Path, options: AnnotationOptions, split: str | None) -> ScanResult:
    is_nested = path.parent.name and _METADATA_DIRECTORY.fullmatch(path.parent.name)
    root = path.parent.parent if is_nested else path.parent
    file = AnnotationFile(path, ImageIndex(root), options)
    siblings = _list_siblings(file) if file.split_name == TRAIN else []
    assembler = DatasetAssembler(_select_split_files(file, siblings), split)
    if file.columns and not file.has_labels:
        check_named_columns(file.table, options)
        directory = Directory(root)
        while directory.wrapped_directory:
            directory = directory.wrapped_directory
        directories = _try_image_folder(directory, None)
        if directories and len(directories.train.files) > 1 and not has_storage_names(directories):
            return assembler.read_split_lists(directories, file)
    return assembler.read_labeled(file)


def _has_standard_name(path: Path, split: str | None, ignored_words: set[str]) -> bool:
    """Match names such as `train_list.txt` and `trainLabels.csv`, or `labels.csv` for None."""
    words = split_words(path.stem)
    remainder = " ".join(word for word in words if word not in ignored_words)
    if split is None:
        return bool(words) and not remainder
    return detect_split_name(remainder) == split and is_exact_split_name(remainder)


def _list_files(
    index: ImageIndex, directory: Path, options: AnnotationOptions
) -> list[AnnotationFile]:
    return [
        AnnotationFile(Path(entry.path), index, options)
        for entry in list_entries(directory)
        if entry.name.lower().endswith(ANNOTATION_SUFFIXES) and not entry.is_dir()
    ]


def _list_siblings(file: AnnotationFile) -> list[AnnotationFile]:
    return _list_files(file.index, file.path.parent, file.options)


def _select_one(files: list[AnnotationFile]) -> AnnotationFile:
    files = [file for file in files if "trainval" not in file.path.name.lower()] or files
    if len(files) > 1:
        raise UserError(
            f"both {files[0].path} and {files[1].path} may contain the labels; pass the one to use"
        )
    return files[0]


def find_primary_file(directory: Directory, options: AnnotationOptions) -> AnnotationFile | None:
    """Return an annotation file with a standard name, which overrides class directories."""
    files = _list_files(ImageIndex(directory.path), directory.path, options)
    training = [file for file in files if _has_standard_name(file.path, TRAIN, _LABEL_WORDS)]
    tables = [file for file in training if not file.is_list] or [
        file
        for file in files
        if not file.is_list and _has_standard_name(file.path, None, _LABEL_WORDS)
    ]
    lists = [file for file in training if file.is_list]
    labeled = [file for file in lists if file.has_labels] or [f for f in tables if f.has_labels]
    delimited = [file for file in labeled if "json" not in file.path.suffix]
    return _select_one(delimited or labeled) if labeled else None


def _find_annotated_child(directory: Directory, options: AnnotationOptions) -> Directory | None:
    if len(directory.children) == 1 and find_primary_file(directory.children[0], options):
        return directory.children[0]
    return None


def _select_split_files(
    primary: AnnotationFile | None, files: list[AnnotationFile]
) -> dict[str, AnnotationFile]:
    """Return the file of each split: one with a standard name, or one named like `primary`."""

    def get_pattern(file: AnnotationFile) -> list[str]:
        return [word for word in split_words(file.name) if not detect_split_name(word)]

    split_files: dict[str, AnnotationFile] = {}
    for file in sorted(files, key=lambda file: file.is_list != (primary or file).is_list):
        name = file.split_name
        if name not in (TRAIN, VAL, TEST) or (primary and file.path == primary.path):
            continue
        is_standard = _has_standard_name(file.path, name, _FILLER_WORDS)
        if primary and primary.split_name == TRAIN and file.is_list != primary.is_list:
            is_standard = False
        if is_standard or (primary and get_pattern(file) == get_pattern(primary)):
            split_files.setdefault(name, file)
    return split_files


def _find_referencing_files(index: ImageIndex, options: AnnotationOptions) -> list[AnnotationFile]:
    """Return the text files that name many images, or that list any images of a split."""
    inventory = index.inventory
    many = max(2, _MANY_IMAGES_FRACTION * inventory.image_count)
    files = [
        AnnotationFile(path, index, options)
        for path in inventory.text_files
        if not _DOCUMENT_NAME.search(path.name) and path.suffix.lower() != ".md"
        # A caption or a bounding box file has the name of its image.
        if path.stem.lower() not in inventory.by_file_name or path.parent == index.root
    ]
    counts = {file: file.count_references() for file in files}
    totals: dict[str, float] = collections.defaultdict(float)  # each directory may have its own
    for file, count in counts.items():
        totals[file.path.name] += count
    return [
        file
        for file, count in counts.items()
        if count and (totals[file.path.name] >= many or (file.split_name and file.is_supported))
    ]


def _try_image_folder(directory: Directory, split: str | None) -> ScanResult | None:
    try:
        return read_image_folder(directory, split)
    except UserError:
        return None


def _read_directory(
    directory: Directory, index: ImageIndex, options: AnnotationOptions, split: str | None
) -> ScanResult:
    """Read a directory that has no labeled annotation file with a standard name."""
    directories = _try_image_folder(directory, split)
    has_classes = directories is not None and len(directories.train.files) > 1
    is_storage = directories is None or has_storage_names(directories)
    referencing = _find_referencing_files(index, options)
    # Tables near the root are read or reported even if their paths are wrong.
    listed = {file.path for file in referencing}
    tables = [
        AnnotationFile(path, index, options)
        for path in index.inventory.text_files
        if path.parent in (index.root, directory.path) and path not in listed
        if path.suffix.lower() in ANNOTATION_SUFFIXES[1:] and not _DOCUMENT_NAME.search(path.name)
    ]
    label_column = options.label_column
    if label_column != DIRECTORY_LABELS and (label_column or is_storage or not has_classes):
        files = [file for file in referencing if file.is_supported]
        primary = _select_labeled_file(files or tables)
        is_comparable = has_classes and not label_column
        if primary and not (
            is_comparable and directories and has_directory_labels(primary, directories)
        ):
            split_files = _select_split_files(primary, [*files, *_list_siblings(primary)])
            result = DatasetAssembler(split_files, split).read_labeled(primary)
            used = [primary, *split_files.values()]
            return _report_unused(result, referencing, used, primary.name)
        if label_column:
            raise UserError(f"--label-column {label_column!r} is in no annotation file")
        if referencing and is_storage and not primary:
            raise UserError(
                f"{referencing[0].path} names images of the dataset, but no labels could be read "
                "from it; expected a label list, CSV, TSV or JSON Lines file with files and "
                f"labels. To use directory names as labels, pass --label-column {DIRECTORY_LABELS}"
            )
    directories = directories or read_image_folder(directory, split)  # raises the cause
    result, used = _read_class_directories(directories, referencing, options, split)
    return _report_unused(result, [*referencing, *tables], used, "the directories")


def _select_labeled_file(files: list[AnnotationFile]) -> AnnotationFile | None:
    """Return the file with the training labels: one named for training, or else for no split."""
    for name in (TRAIN, None, VAL, TEST):
        candidates = [file for file in files if file.split_name == name and file.has_images]
        if labeled := [f for f in candidates if not has_predictions(f) and f.has_labels]:
            return _select_one(labeled)
    for file in files:
        check_named_columns(file.table, file.options)
    return None


def _report_unused(
    result: ScanResult, files: list[AnnotationFile], used: list[AnnotationFile], source: str
) -> ScanResult:
    used_paths = {file.path for file in used}
    used_directories = {str(path.parent) for path in used_paths}
    unused_paths = dict.fromkeys(file.path for file in files if file.path not in used_paths)
    reason = f"the labels come from {source}; pass this file to use it instead"
    result.skipped = [
        *(entry for entry in result.skipped if entry[0] not in used_directories),
        *((str(path), reason) for path in unused_paths),
    ]
    return result


def _read_class_directories(
    directories: ScanResult,
    files: list[AnnotationFile],
    options: AnnotationOptions,
    split: str | None,
) -> tuple[ScanResult, list[AnnotationFile]]:
    """Take labels from `directories`, and splits and groups from `files`. Return the used files."""
    readable = [file for file in files if file.is_supported and _has_readable_images(file)]
    result, used = directories, []
    if directories.test is None:
        tables = [file for file in readable if file.has_split_column]
        training = [file for file in readable if file.split_name == TRAIN]
        candidates = tables or [
            f for f in training if _select_split_files(f, readable).keys() - {TRAIN}
        ]
        primary = _select_one(candidates) if candidates else None
        split_files = _select_split_files(primary, readable)
        if primary or split_files:
            result = DatasetAssembler(split_files, split).read_split_lists(directories, primary)
            used = [*filter(None, [primary]), *split_files.values()]
    has_split = directories.test is not None or bool(used)
    if options.split_column and not any(file.has_split_column for file in used):
        raise UserError(f"--split-column {options.split_column!r} is in no annotation file in use")
    if name := options.group_column:
        tables = [file for file in readable if find_column(file.table, name) is not None]
        if not tables:
            raise UserError(f"--group-column {name!r} is in no annotation file")
        for file in tables:
            result.groups |= get_groups(file.resolve_rows(file.read_rows(False), None))
        used += tables
    joined = {title for file in used for title in file.table.header}
    used += [file for file in files if file.path.stem in joined]
    for file in files if options.label_column != DIRECTORY_LABELS else ():
        if file.path.stem not in joined:
            check_consistency(file, directories, has_split)
    return result, used


def _has_readable_images(file: AnnotationFile) -> bool:
    """Ignore a parsing error only if the user has selected the directory names as labels."""
    try:
        return file.has_images
    except UserError as error:
        if file.options.label_column == DIRECTORY_LABELS:
            return False
        raise UserError(
            f"{error}. To ignore the file, pass --label-column {DIRECTORY_LABELS}"
        ) from None
