"""Combines annotation files, and optionally class directories, into training and test files."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from paddle_vit.data.annotation.annotation_file import AnnotationFile, ResolvedRows
from paddle_vit.data.annotation.class_names import find_class_name_file, read_class_names
from paddle_vit.data.annotation.columns import Row, check_named_columns
from paddle_vit.data.annotation.tables import create_row_error
from paddle_vit.data.image_folder import (
    TEST,
    TRAIN,
    VAL,
    FilesByClass,
    ScanResult,
    SplitFiles,
    describe_unused_split,
    detect_split_name,
)
from paddle_vit.data.scanning import SkippedFile
from paddle_vit.errors import UserError

_NO_LABELS = "its images have no labels"
_FOREIGN_LABELS = "its labels are not the names of the class directories"


class _Source(NamedTuple):
    """The rows of one split: a whole file if `rows` is None."""

    file: AnnotationFile
    split: str | None
    rows: list[Row] | None = None
    resolved: ResolvedRows | None = None

    @property
    def origin(self) -> str:
        is_part = self.rows is not None and self.split
        return f"{self.split} rows of {self.file.name}" if is_part else self.file.name

    @property
    def location(self) -> str:
        path = self.file.path
        return str(path) if self.rows is None else f"the {self.split} rows of {path}"


def get_directory_rows(directories: ScanResult) -> ResolvedRows:
    """Return a row for each image in a class directory."""
    return {
        os.path.normpath(path): Row(0, path, name, None, "")
        for split in filter(None, (directories.train, directories.test))
        for name, paths in split.files.items()
        for path in paths
    }


def _group_by_label(rows: ResolvedRows) -> FilesByClass:
    """Group the files in the order that class directories would give."""
    files: FilesByClass = {}
    for path in sorted(rows, key=lambda path: path.split(os.sep)):
        files.setdefault(rows[path].label, []).append(path)
    return files


def _split_by_directory(rows: ResolvedRows) -> dict[str | None, ResolvedRows]:
    """Divide the images of one table between directories such as `train/` and `test/`."""
    names = {path.rpartition(os.sep)[0] for path in rows}
    directories = {name: os.path.abspath(name) for name in names}
    start = len(os.path.commonpath(list(directories.values()))) + 1
    by_name: dict[str, ResolvedRows] = {}
    for path, row in rows.items():
        name = directories[path.rpartition(os.sep)[0]][start:].partition(os.sep)[0]
        by_name.setdefault(name, {})[path] = row
    by_split = {detect_split_name(name): part for name, part in by_name.items()}
    labels = [{row.label for row in part.values()} for part in by_name.values()]
    are_splits = len(by_split) == len(by_name) > 1 and None not in by_split and TRAIN in by_split
    return by_split if are_splits and max(map(len, labels)) > 1 else {}


class DatasetAssembler:
    """Reads the training split and one evaluation split. The others are only listed."""

    def __init__(self, split_files: Mapping[str, AnnotationFile], split: str | None) -> None:
        self.sources = {name: _Source(file, name) for name, file in split_files.items()}
        self.requested_split = split
        self.skipped: list[SkippedFile] = []
        self.class_names: dict[str, str] = {}  # by class index, as a label list writes it
        self.name_error = ""
        self.known_rows: ResolvedRows = {}  # the labels for files that list only paths
        self.uses_directory_labels = False

    def read_labeled(self, file: AnnotationFile) -> ScanResult:
        """Read the dataset whose labels are in `file` and in the split files."""
        check_named_columns(file.table, file.options)
        if not file.has_labels:
            raise UserError(f"{file.path} has no column of labels; --label-column selects one")
        titles = {t for i, t in enumerate(file.table.header) if t and i not in file.labels[1]}
        for source in self.sources.values():
            if source.file is not file:
                source.file.ignored_titles = titles
        rows = file.read_rows()
        self._read_class_names(file, rows)
        if file.has_split_column or file.split_name == TRAIN:
            result = self._read_splits(self._add_sources(file, rows))
        else:
            self.known_rows = self._resolve(_Source(file, None, rows))
            if not self.sources:
                for name, part in _split_by_directory(self.known_rows).items():
                    self.sources[name or TRAIN] = _Source(file, name, list(part.values()), part)
            result = self._read_splits(self.sources.pop(TRAIN, None), file.name)
        names = sorted(result.train.files)
        if all(name.isdecimal() for name in names):
            names.sort(key=int)
        result.classes = tuple(self.class_names.values() or names)
        result.skipped += file.table.skipped
        return result

    def read_split_lists(self, directories: ScanResult, file: AnnotationFile | None) -> ScanResult:
        """Read labels from class directories, and splits from `file` or the split files."""
        self.known_rows, self.uses_directory_labels = get_directory_rows(directories), True
        if file:
            check_named_columns(file.table, file.options)
        train = self._add_sources(file, file.read_rows(False)) if file else None
        result = self._read_splits(train or self.sources.pop(TRAIN, None), directories.train.origin)
        result.skipped += directories.skipped
        return result

    def _add_sources(self, file: AnnotationFile, rows: list[Row]) -> _Source:
        """Register the splits of `file`, and return the one to train on."""
        by_split: dict[str | None, list[Row]] = {}
        for row in rows:
            by_split.setdefault(row.split, []).append(row)
        names = [name for name in (None, TRAIN, VAL, TEST) if name in by_split]
        if not names:
            raise UserError(f"{file.path} has no rows to train on")
        for name in by_split.keys() - set(names):
            self.skipped.append((f"the {name} rows of {file.path}", _NO_LABELS))
        self.sources.pop(TRAIN, None)
        self.sources |= {name: _Source(file, name, by_split[name]) for name in names[1:] if name}
        return _Source(file, names[0], by_split[names[0]])

    def _read_class_names(self, file: AnnotationFile, rows: list[Row]) -> None:
        labels = {row.label for row in rows} - {""}
        are_indices = all(label.isdecimal() and len(label) < 10 for label in labels)
        if file.table.is_list and are_indices and (path := find_class_name_file(file.path)):
            names = read_class_names(path, set(map(int, labels)), file.options.encoding)
            self.class_names = {str(index): name for index, name in names.items()}
            self.name_error = f"{path} has no class"

    def _apply_class_names(self, file: AnnotationFile, rows: list[Row]) -> list[Row]:
        if not self.name_error:
            return rows
        for row in rows:
            if row.label not in self.class_names:
                raise create_row_error(file.path, row.number, f"{self.name_error} {row.label}")
        return [row._replace(label=self.class_names[row.label]) for row in rows]

    def _resolve(self, source: _Source) -> ResolvedRows:
        """Return the labeled images of `source`, or {} if it has no labels."""
        file, rows = source.file, source.rows
        if source.resolved:
            return source.resolved
        if rows is None:
            rows = file.read_rows(not self.uses_directory_labels) if file.has_images else []
        if any(row.label for row in rows):
            file.check_labels(rows)
            return file.resolve_rows(self._apply_class_names(file, rows), source.split)
        if not self.known_rows:
            return {}
        paths = (files[0] for files in file.match_rows(rows, source.split) if files)
        if not any(os.path.normpath(path) in self.known_rows for path in paths):
            return self._resolve_with_own_labels(source)
        resolved = file.resolve_rows(rows, source.split)
        for path, row in resolved.items():
            if not (
                known := self.known_rows.get(path) or self.known_rows.get(os.path.normpath(path))
            ):
                raise create_row_error(file.path, row.number, f"{row.path} has no label")
            resolved[path] = row._replace(label=known.label, group=row.group or known.group)
        return resolved

    def _resolve_with_own_labels(self, source: _Source) -> ResolvedRows:
        """Read a split outside the class directories, if its file uses their names as labels."""
        file = source.file
        if source.rows is None and self.uses_directory_labels and file.has_labels:
            classes = {row.label for row in self.known_rows.values()}
            if not classes.isdisjoint(file.labels[0]):
                return file.resolve_rows(file.read_rows(), source.split)
        return {}

    def _read_splits(self, train: _Source | None, origin: str = "") -> ScanResult:
        """Read `train`. If it is None, train on the known rows that no other split lists."""
        train_rows = self._resolve(train) if train else dict(self.known_rows)
        if train and not train_rows:
            raise UserError(f"{train.file.path} has no rows that name an image and its label")
        result = ScanResult(SplitFiles(train.origin if train else origin, {}), None, self.skipped)
        for name in (VAL, TEST):
            if (source := self.sources.get(name)) is None:
                continue
            is_selected = result.test is None and self.requested_split in (None, name)
            rows = self._resolve(source) if is_selected or train is None else {}
            for path in rows if train is None else ():
                train_rows.pop(path, None)
            if not is_selected:
                self.skipped.append((source.location, describe_unused_split(name)))
            elif not rows:
                is_foreign = source.rows is None and source.file.has_labels
                self.skipped.append(
                    (source.location, _FOREIGN_LABELS if is_foreign else _NO_LABELS)
                )
            else:
                _check_shared_images(source, rows, train_rows)
                result.test, result.split_name = (
                    SplitFiles(source.origin, _group_by_label(rows)),
                    name,
                )
        result.train.files = _group_by_label(train_rows)
        result.groups = get_groups(train_rows)
        return result


def get_groups(rows: ResolvedRows) -> dict[str, str]:
    return {os.path.normpath(path): row.group for path, row in rows.items() if row.group}


def _check_shared_images(source: _Source, rows: ResolvedRows, train_rows: ResolvedRows) -> None:
    for path, row in rows.items():
        if (other := train_rows.get(path, row)).label != row.label:
            cause = f"{path} is {row.label!r}, but {other.label!r} in the training split"
            raise create_row_error(source.file.path, row.number, cause)
