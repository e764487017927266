"""Selects the file, label, split and group columns of a table, and validates the labels."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from paddle_vit.data.annotation.image_index import ImageIndex, has_image_suffix
from paddle_vit.data.annotation.tables import (
    FILE_TITLE,
    LABEL_TITLE,
    Table,
    create_row_error,
    match_titles,
    sample_evenly,
)
from paddle_vit.data.dataset import format_names
from paddle_vit.data.image_folder import (
    TEST,
    TRAIN,
    VAL,
    detect_split_name,
    is_exact_split_name,
    split_words,
)
from paddle_vit.errors import UserError

DIRECTORY_LABELS = "directory"  # the `label_column` that selects the class directories

_SPLIT_TITLE = re.compile(r"(data)?(set|split)|subset|partition|phase|usage|.*split")
_CODED_SPLIT_TITLE = re.compile(r".*(split|partition)")
_OTHER_LABEL_TITLE = re.compile(r"choices?|tags?")
_TAGS_TITLE = re.compile(r"tags|attributes?(ids)?|genres")
_BOOLEANS = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no", "f", "n", ""), False),
}
_SPLIT_CODES = {"0": TRAIN, "1": VAL, "2": TEST}
_MISSING_LABELS = {"", "nan", "null", "n/a", "#n/a"}
_MAX_LABEL_LENGTH = 255
_MIN_ID_COUNT = 8  # fewer distinct values may be one image per class
_MULTI_LABEL = "multi-label data is not supported"


@dataclasses.dataclass(frozen=True)
class AnnotationOptions:
    """The columns, each a title or a number from 1, and the encoding. None detects the value."""

    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    encoding: str | None = None


class Row(NamedTuple):
    number: int  # the line number, from 1
    path: str
    label: str  # empty if the row has none
    split: str | None
    group: str


class NoImagesError(UserError):
    """A table has no column of image paths."""


class Columns(NamedTuple):
    file: int
    split_names: Sequence[str | None]  # per record
    group: int | None
    others: list[int]  # the remaining columns that have values


def find_column(table: Table, name: str) -> int | None:
    """Return the column with the title or the number `name`."""
    titles = [title.casefold() for title in table.header]
    numbers = [str(number) for number in range(1, len(titles) + 1)]
    for names, key in ((table.header, name), (titles, name.casefold()), (numbers, name)):
        if key in names:
            return names.index(key)
    return None


def check_named_columns(table: Table, options: AnnotationOptions) -> None:
    for kind in ("file", "label", "split", "group"):
        name = getattr(options, f"{kind}_column")
        if (
            name
            and find_column(table, name) is None
            and (kind, name) != ("label", DIRECTORY_LABELS)
        ):
            raise UserError(
                f"--{kind}-column {name!r} is not in {table.path}; expected one of "
                f"{_format_columns(table, range(len(table.header)))}"
            )


def _to_ascii_form(text: str) -> str:
    """Convert full-width digits and letters, which Chinese input methods produce."""
    return re.sub(r"[\uff01-\uff5e]", lambda match: unicodedata.normalize("NFKC", match[0]), text)


def _format_columns(table: Table, columns: Sequence[int]) -> str:
    return format_names([repr(table.header[i] or i + 1)[:40] for i in columns], 12)


def _create_column_error(table: Table, kind: str, columns: Sequence[int]) -> UserError:
    return UserError(
        f"{table.path}: cannot determine which column holds the {kind}s; pass --{kind}-column "
        f"with one of {_format_columns(table, columns)}"
    )


def _select_one(table: Table, kind: str, columns: list[int]) -> int:
    exact = [column for column in columns if table.header[column].lower() == kind]
    if len(exact or columns) != 1:
        raise _create_column_error(table, kind, columns)
    return (exact or columns)[0]


def _select_file_column(table: Table, index: ImageIndex) -> int:
    sample = [record.cells for record in sample_evenly(table.records)]
    columns = range(len(table.header))
    by_suffix = [i for i in columns if any(has_image_suffix(cells[i]) for cells in sample)]
    if table.is_list and not by_suffix:
        return 0
    by_title = match_titles(table.header, FILE_TITLE)
    candidates = by_suffix or by_title
    if len(candidates) == 1 and (by_suffix or index.contains(sample[0][by_title[0]], table.path)):
        return candidates[0]
    # Under an unknown title, numbers are more likely class or row numbers than image ids.
    untitled = [
        i
        for i in columns
        if table.header[i].lower() in ("", "name") or not sample[0][i].isdecimal()
    ]
    for tier in (by_suffix, by_title, untitled):
        counts = [
            len({cells[i] for cells in sample if index.contains(cells[i], table.path)})
            for i in tier
        ]
        if any(counts):
            best = [i for i, count in zip(tier, counts) if count == max(counts)]
            return _select_one(table, "file", best)
    if candidates:
        return candidates[0]  # resolving the paths reports the first missing file
    raise NoImagesError(_create_column_error(table, "file", columns))


def _decode_split_values(title: str, values: set[str], is_explicit: bool) -> dict[str, str | None]:
    """Map the values of a split column to split names. Return {} if it is not one."""
    words = split_words(title)
    named_split = detect_split_name(title)
    is_flag = named_split and (is_explicit or words[0] == "is" or is_exact_split_name(title))
    flags = {value: _BOOLEANS.get(value.lower()) for value in values}
    if is_flag and {True, False} <= set(flags.values()):
        meanings = {True: named_split, False: TEST if named_split == TRAIN else TRAIN, None: None}
        return {value: meanings[flag] for value, flag in flags.items()}
    names = {value: detect_split_name(_to_ascii_form(value)) for value in values}
    if any(names.values()) and (is_explicit or match_titles([title], _SPLIT_TITLE)):
        return names
    if is_explicit or match_titles([title], _CODED_SPLIT_TITLE):
        return {value: _SPLIT_CODES.get(value) for value in values} if len(values) > 1 else {}
    is_only_names = all(map(is_exact_split_name, values - {""})) and TRAIN in names.values()
    return names if is_only_names and len(values - {""}) > 1 else {}


def _read_split_column(table: Table, column: int, is_explicit: bool) -> list[str | None] | None:
    values = table.get_column(column)
    counts = collections.Counter(values)
    names = _decode_split_values(table.header[column], set(counts), is_explicit)
    is_coded = not detect_split_name(table.header[column]) and len(counts) == 2
    if names and is_coded and {_BOOLEANS.get(value.lower()) for value in counts} == {True, False}:
        # 1 is training in some datasets and validation in others, but training is the larger.
        (larger, larger_count), (smaller, smaller_count) = counts.most_common()
        names = {larger: TRAIN, smaller: TEST} if larger_count > smaller_count else {}
        is_explicit = True
    is_numbered = len(counts) > 2 and all(map(str.isdecimal, counts))
    if names and not is_explicit and is_numbered and 2 * counts["0"] <= len(values):
        reason = "fold numbers are not splits; --group-column keeps each fold together"
        table.skipped.append((f"column {table.header[column]!r} of {table.path}", reason))
        return None
    if not names and not is_explicit:
        return None
    for record, value in zip(table.records, values):
        if not names.get(value):
            title = _format_columns(table, [column])
            cause = f"{value[:80]!r} in the split column {title} is not train, val or test"
            raise create_row_error(table.path, record.number, cause)
    return [names[value] for value in values]


def select_columns(table: Table, index: ImageIndex, options: AnnotationOptions) -> Columns:
    """Select every column but the label's. A named column that is absent is detected instead."""
    if not table.records:
        raise NoImagesError(f"{table.path} has no rows that name an image")
    names = options.file_column, options.label_column, options.split_column, options.group_column
    file, label, split, group = (find_column(table, name) if name else None for name in names)
    if file is None:
        file = _select_file_column(table, index)
    others = [
        column
        for column, title in enumerate(table.header)
        if column not in (file, split, group)
        and (title or not any(table.header))
        and any(record.cells[column] for record in table.records)
    ]
    if split is not None:
        return Columns(file, _read_split_column(table, split, True) or [], group, others)
    labels = match_titles(table.header, LABEL_TITLE) if label is None else [label]
    one_hot = [] if labels else _find_one_hot_columns(table, others)  # a class may be `train`
    found = {
        column: split_names
        for column in others
        if column not in (*labels, *one_hot)
        and (split_names := _read_split_column(table, column, False))
    }
    if not found:
        return Columns(file, [None] * len(table.records), group, others)
    split = _select_one(table, "split", list(found))
    return Columns(file, found[split], group, [column for column in others if column != split])


def _find_one_hot_columns(table: Table, columns: list[int]) -> list[int]:
    """Return the binary columns, if there are several and most rows have exactly one 1."""
    binary = [
        column
        for column in columns
        if split_words(table.header[column])[:1] != ["is"]
        or not detect_split_name(table.header[column])
        if table.header[column] and all(r.cells[column].lower() in _BOOLEANS for r in table.records)
    ]
    if len(binary) < 2:
        return []
    sums = [sum(_BOOLEANS[r.cells[column].lower()] for column in binary) for r in table.records]
    is_one_hot = sums.count(1) > 0.9 * len(sums) or (binary == columns and len(binary) > 2)
    return binary if is_one_hot else []


def _read_one_hot_labels(table: Table, columns: list[int]) -> list[str]:
    labels = []
    for number, cells in table.records:
        names = [table.header[column] for column in columns if _BOOLEANS[cells[column].lower()]]
        if len(names) > 1:
            cause = f"it has several labels ({format_names(names)}); {_MULTI_LABEL}"
            raise create_row_error(table.path, number, cause)
        labels.append(names[0] if names else "")
    return labels


def are_equivalent(*columns: Sequence[str]) -> bool:
    """Return whether the value in each column determines the values in the others."""
    return {len(set(column)) for column in columns} == {len(set(zip(*columns)))}


def _select_label_column(table: Table, file: int, columns: list[int]) -> int:
    values = {column: table.get_column(column) for column in columns}
    names = [i for i in columns if not all(value.isdecimal() for value in values[i])]
    if len(names) == 1 and are_equivalent(*values.values()):
        return names[0]  # a class name beside its index
    if table.is_list and not any(table.header) and len(columns) > 1:
        first = values[columns[0]]
        for number, cells in table.records:
            if bool(cells[columns[1]]) != bool(table.records[0].cells[columns[1]]):
                cause = f"{cells[file]} has several labels, or the first row has; {_MULTI_LABEL}"
                raise create_row_error(table.path, number, cause)
        # The other fields are coarser labels or box coordinates.
        is_finest = len(set(first)) == len(set(zip(*values.values()))) > 2
        if is_finest or names == columns[:1]:
            return columns[0]
    return _select_one(table, "label", columns)


def read_labels(
    table: Table, columns: Columns, label_column: str | None, ignored_titles: Collection[str]
) -> tuple[list[str], list[int]]:
    """Return the label of each record and the columns that hold them; both are empty if none do."""
    if label_column:
        column = find_column(table, label_column)
        if column is None or not any(table.get_column(column)):
            return [], []
        return table.get_column(column), [column]
    candidates = [i for i in columns.others if table.header[i] not in ignored_titles]
    titled = [i for i in match_titles(table.header, LABEL_TITLE) if i in candidates] or [
        i for i in match_titles(table.header, _OTHER_LABEL_TITLE) if i in candidates
    ]
    one_hot = _find_one_hot_columns(table, candidates)
    if one_hot and set(titled) <= set(one_hot) and len(titled) != 1:
        return _read_one_hot_labels(table, one_hot), one_hot
    if not candidates or (not titled and match_titles(table.header, LABEL_TITLE)):
        return [], []  # no column remains, or the label column is blank
    column = _select_label_column(table, columns.file, titled or candidates)
    labels = table.get_column(column)
    is_long = bool(table.header[column]) and len(labels) >= _MIN_ID_COUNT
    may_be_ids = column < columns.file if table.is_list else is_long and not ignored_titles
    if not titled and may_be_ids and len(set(labels)) == len(labels):
        return [], []  # ids, captions or measurements
    if any(table.header):
        end = max(i for i, title in enumerate(table.header) if title) + 1
        for number, cells in table.records:
            if any(cells[end:]):
                cause = "it has more cells than the header, or several labels"
                raise create_row_error(table.path, number, cause)
    return _normalize_numbers(labels, table.is_list), [column]


def _normalize_numbers(labels: list[str], is_list: bool) -> list[str]:
    """Remove a spreadsheet's zero decimals (`3.0`), but not a thousands group (`1,000`)."""
    distinct = set(labels)
    has_three_decimals = all(re.fullmatch(r"\d+[.,]000", label) for label in distinct)
    normalized = {}
    for label in distinct:
        match = re.fullmatch(r"(\d{1,9})([.,]0+)?", _to_ascii_form(label))
        if match and (len(match[2] or "") != 4 or has_three_decimals):
            normalized[label] = str(int(match[1])) if is_list else match[1]
    return [normalized.get(label, label) for label in labels]


def _normalize_spelling(label: str) -> str:
    if len(label) == 1:  # "A" and "a" may be two classes
        return label
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def _find_multi_labels(labels: Collection[str], is_tag_column: bool) -> set[str]:
    """Return the values that are lists of labels. `sea lion` and `tench, Tinca` are names."""
    words = {label: frozenset(re.split(r"[\s,/+]+", label)) for label in labels}
    frequencies = collections.Counter(word for parts in words.values() for word in parts)
    word_sets = set(words.values())
    # Tags recur in several combinations, and some combinations extend others.
    are_tags = is_tag_column or (
        min(frequencies.values()) > 1
        and any(parts - {word} in word_sets for parts in word_sets for word in parts)
    )
    return {
        label
        for label, parts in words.items()
        if not re.fullmatch(r"\d{1,3}(,\d{3})+|-?\d+,\d+", label)
        and (
            re.search(r"[;|]|^\[.*,|\S,\S", label)
            or (len(parts) > 1 and (are_tags or all(part in words for part in parts)))
            or (len(parts) > 1 and all(part.isdecimal() for part in label.split()))
            or (", " in label and all(frequencies[part] > 1 for part in parts))
        )
    }


def check_labels(path: Path, rows: Sequence[Row], title: str, is_literal: bool) -> None:
    """Reject missing labels and, unless `is_literal`, label lists and inconsistent spellings."""
    first_rows: dict[str, Row] = {}
    for row in rows:
        first_rows.setdefault(row.label, row)
        if len(row.label) > _MAX_LABEL_LENGTH:
            cause = f"the label has {len(row.label):,} characters; the limit is {_MAX_LABEL_LENGTH}"
            raise create_row_error(path, row.number, cause)
    is_tag_column = bool(match_titles([title], _TAGS_TITLE))
    multi_labels = _find_multi_labels(first_rows, is_tag_column)
    spellings: dict[str, str] = {}
    for label, row in first_rows.items():
        if label.lower() in _MISSING_LABELS:
            raise create_row_error(path, row.number, f"{row.path} has no label")
        if any(unicodedata.category(letter) == "Cc" for letter in label):
            raise create_row_error(path, row.number, f"{label!r} contains a control character")
        other = spellings.setdefault(_normalize_spelling(label), label)
        if label in multi_labels:
            cause = f"{label!r} is several labels, and {_MULTI_LABEL}"
        elif other != label:
            cause = f"{label!r} is also spelled {other!r}"
        else:
            continue
        if not is_literal:
            hint = f"pass --label-column {title!r} to use the labels as they are written"
            raise create_row_error(path, row.number, f"{cause}; {hint}")
