"""One annotation file as rows of file, label, split and group."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from paddle_vit.data.annotation.columns import (
    AnnotationOptions,
    Columns,
    NoImagesError,
    Row,
    check_labels,
    check_named_columns,
    read_labels,
    select_columns,
)
from paddle_vit.data.annotation.image_index import ImageIndex, has_image_suffix
from paddle_vit.data.annotation.tables import (
    LIST_SUFFIX,
    MAX_PATH_WORDS,
    Table,
    create_row_error,
    read_table,
    read_text,
)
from paddle_vit.data.dataset import format_names
from paddle_vit.data.image_folder import detect_split_name, is_exact_split_name
from paddle_vit.data.scanning import ANNOTATION_SUFFIXES
from paddle_vit.errors import UserError

type ResolvedRows = dict[str, Row]  # by the path of the image on disk

_CELL = re.compile(r"""[^\t\r\n,;|"'<>=\[\]{}]+""")
_SCANNED_BYTES = 256 << 10


@dataclasses.dataclass(eq=False)
class AnnotationFile:
    """A file that is parsed on demand, so that an error in an unused split does not matter."""

    path: Path
    index: ImageIndex
    options: AnnotationOptions
    # Columns that the training file has besides its labels. They are not labels here either.
    ignored_titles: Collection[str] = ()

    @functools.cached_property
    def split_name(self) -> str | None:
        """The split that the file's name indicates, or else its directory's name."""
        is_nested = self.path.parent != self.index.root
        directory = self.path.parent.name if is_nested else ""
        return detect_split_name(self.path.stem) or (
            detect_split_name(directory) if is_exact_split_name(directory) else None
        )

    @property
    def name(self) -> str:
        return os.path.relpath(self.path, self.index.root)

    @property
    def is_supported(self) -> bool:
        return self.path.suffix.lower() in ANNOTATION_SUFFIXES

    @property
    def is_list(self) -> bool:
        return self.path.suffix.lower() == LIST_SUFFIX

    def read_start(self) -> str:
        """Return the start of the file, accurate enough to search for names in any encoding."""
        with contextlib.suppress(PermissionError), self.path.open("rb") as file:
            return file.read(_SCANNED_BYTES).replace(b"\0", b"").decode(errors="replace")
        return ""

    def count_references(self) -> float:
        """Estimate the number of images that the file names, in any format, from its start."""
        tokens: set[str] = set()
        for cell in _CELL.findall(self.read_start().lower()):
            words = cell.split()[:MAX_PATH_WORDS]
            if not any(map(has_image_suffix, words)):
                words += [" ".join(words[:end]) for end in range(2, len(words) + 1)]
            elif sum(map(has_image_suffix, words)) == 1:
                words = [cell]  # a name may contain spaces
            tokens.update(word for word in words if self.is_supported or not word.isdecimal())
        by_file_name = self.index.inventory.by_file_name
        count = sum(
            any(map(has_image_suffix, token.split()))
            or re.split(r"[/\\]", token)[-1] in by_file_name
            for token in tokens
        )
        return count * max(1, self.path.stat().st_size / _SCANNED_BYTES)

    @functools.cached_property
    def table(self) -> Table:
        table = read_table(self.path, self.index, self.options.encoding)
        if table.is_list and len(table.header) == 2 and not any(table.header):
            self._join_split_file(table)
        return table

    def _join_split_file(self, table: Table) -> None:
        """Extend a list of `id path` by a sibling list of `id split`, as CUB-200 has."""
        ids = table.get_column(0)
        if not all(map(str.isdecimal, ids)) or not has_image_suffix(table.records[0].cells[1]):
            return
        for path in sorted(self.path.parent.glob("*split*.txt")):
            lines = read_text(path, self.options.encoding).split("\n")
            values = dict(fields for fields in map(str.split, lines) if len(fields) == 2)
            if path != self.path and values.keys() == set(ids):
                table.header = ["id", "file", path.stem]
                for record in table.records:
                    record.cells.append(values[record.cells[0]])
                return

    @functools.cached_property
    def columns(self) -> Columns:
        try:
            return select_columns(self.table, self.index, self.options)
        except UserError as error:
            if not isinstance(error, NoImagesError):  # a misspelled option is the likelier cause
                check_named_columns(self.table, self.options)
            raise

    @functools.cached_property
    def labels(self) -> tuple[list[str], list[int]]:
        """The label of each record and the columns that hold them."""
        return read_labels(self.table, self.columns, self.options.label_column, self.ignored_titles)

    @property
    def has_images(self) -> bool:
        try:
            return bool(self.columns)
        except NoImagesError:
            return False

    @property
    def has_labels(self) -> bool:
        return self.has_images and bool(self.labels[0])

    @property
    def has_split_column(self) -> bool:
        return self.has_images and self.columns.split_names[0] is not None

    def read_rows(self, with_labels: bool = True) -> list[Row]:
        file, split_names, group, _ = self.columns
        labels = (self.labels[0] if with_labels else []) or [""] * len(split_names)
        return [
            Row(number, cells[file], label, split, "" if group is None else cells[group])
            for (number, cells), label, split in zip(self.table.records, labels, split_names)
        ]

    def check_labels(self, rows: Sequence[Row]) -> None:
        column = self.labels[1][0]
        is_literal = bool(self.options.label_column) or len(self.labels[1]) > 1
        check_labels(self.path, rows, self.table.header[column] or str(column + 1), is_literal)

    def match_rows(self, rows: Sequence[Row], split: str | None) -> list[Sequence[str]]:
        paths, labels = [row.path for row in rows], [row.label for row in rows]
        return self.index.match_paths(paths, labels, self.path, split or self.split_name)

    def resolve_rows(self, rows: Sequence[Row], split: str | None) -> ResolvedRows:
        """Resolve every row to one image, or raise an error that names the row."""
        matches = self.match_rows(rows, split)
        resolved: ResolvedRows = {}
        for row, files in zip(rows, matches):
            if len(files) != 1:
                raise create_row_error(self.path, row.number, self._explain(row, files, matches))
            first = resolved.setdefault(files[0], row)
            if first.label != row.label:
                cause = (
                    f"{row.path} is {row.label!r}, but {first.label!r} in row {first.number}; "
                    "an image can have only one label"
                )
                raise create_row_error(self.path, row.number, cause)
        return resolved

    def _explain(self, row: Row, files: Sequence[str], matches: list[Sequence[str]]) -> str:
        if not row.path:
            return "it names no file"
        if files:
            return f"{row.path} may be any of {format_names(files, 3)}; write its full path"
        directories = {os.path.dirname(os.path.abspath(f[0])) for f in matches if f}
        directory = directories.pop() if len(directories) == 1 else self.index.root
        hint = "" if row.path.isascii() else "; if the name is garbled, pass --encoding"
        return f"{row.path[:200]} is not in {directory}{hint}"
