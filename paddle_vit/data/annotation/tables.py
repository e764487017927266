"""Decodes a label list, CSV, TSV or JSON Lines file and parses it into a header and records."""

import collections
import csv
import dataclasses
import functools
import io
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paddle_vit.data.annotation.image_index import ImageIndex, has_image_suffix
from paddle_vit.data.image_folder import is_exact_split_name, split_words
from paddle_vit.data.scanning import IMAGE_SUFFIXES, JSON_LINES_SUFFIXES, SkippedFile
from paddle_vit.errors import UserError

LIST_SUFFIX = ".txt"
MAX_BYTES = 256 << 20
FILE_TITLE = re.compile(r"(file|image|img|photo|picture|path|id|文件|图片|图像|路径).*")
LABEL_TITLE = re.compile(r"(labels?|class(es)?|category|target|标签|类别|分类)(name|id|index)?")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]
# Windows-1252 decodes almost any bytes. It beat the correct GBK by up to 0.2 in measurements.
_CP1252_CHAOS_MARGIN = 0.25
_SAMPLE_SIZE = 20
MAX_PATH_WORDS = 12  # of a list row whose path has no suffix
_SEPARATORS = re.compile(r"[\s,;]+")
_SUFFIX_END = re.compile(rf"(?i)(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?(?=[\s,;]|$)")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Record(NamedTuple):
    number: int  # the line number, from 1
    cells: list[str]


@dataclasses.dataclass
class Table:
    path: Path
    header: list[str]  # empty strings if the file has no header
    records: list[Record]  # each as long as the header
    skipped: list[SkippedFile] = dataclasses.field(default_factory=list)

    @property
    def is_list(self) -> bool:
        return self.path.suffix.lower() == LIST_SUFFIX

    def get_column(self, column: int) -> list[str]:
        return [record.cells[column] for record in self.records]


def create_row_error(path: Path, number: int, cause: str) -> UserError:
    return UserError(f"{path}, row {number}: {cause}")


def sample_evenly[T](items: Sequence[T]) -> Sequence[T]:
    return items[:: 1 + len(items) // _SAMPLE_SIZE]


def match_titles(header: list[str], pattern: re.Pattern[str]) -> list[int]:
    """Return the columns whose title, without case, digits and punctuation, matches `pattern`."""
    return [i for i, title in enumerate(header) if pattern.fullmatch("".join(split_words(title)))]


def read_text(path: Path, encoding: str | None) -> str:
    """Return the NFC text of `path`, with LF line ends. None detects the encoding."""
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is not a file of at most {MAX_BYTES >> 20} MiB")
    content = path.read_bytes()
    try:
        text = content.decode(encoding) if encoding else _decode_automatically(path, content)
    except (LookupError, UnicodeError) as error:
        raise UserError(f"cannot decode {path} with --encoding {encoding}: {error}") from None
    text = text.lstrip("\ufeff").rstrip("\x1a")  # old Windows tools end a file with Ctrl-Z
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _decode_automatically(path: Path, content: bytes) -> str:
    import charset_normalizer  # slow to import, and only annotation files need it

    # Short class names have a high chaos score in any encoding, so there is no threshold.
    matches = list(charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=99))
    if not matches:
        raise UserError(f"{path} has an unknown encoding; pass --encoding, or save it as UTF-8")
    if utf8_matches := [match for match in matches if "utf_8" in match.could_be_from_charset]:
        return str(utf8_matches[0])
    best = matches[0]
    margin = _CP1252_CHAOS_MARGIN if best.encoding == "cp1252" else 0
    if len(matches) > 1 and not best.bom and matches[1].chaos <= best.chaos + margin:
        raise UserError(
            f"{path} is not UTF-8, and is valid in several encodings; pass --encoding "
            f"{best.encoding} or --encoding {matches[1].encoding}, or save it as UTF-8"
        )
    return str(best)


def read_table(path: Path, index: ImageIndex, encoding: str | None) -> Table:
    """Parse `path` in the format of its suffix."""
    text = read_text(path, encoding)
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        return _parse_json_lines(path, text)
    is_list = path.suffix.lower() == LIST_SUFFIX
    records = _parse_list(path, text, index) if is_list else _parse_csv(path, text, index)
    _pad_records(path, records, len(text))
    return _separate_header(path, records, index)


def _pad_records(path: Path, records: list[Record], text_length: int) -> None:
    width = max((len(record.cells) for record in records), default=0)
    if width * len(records) > 10 * text_length + 1000:
        raise UserError(f"{path} is not a table: it has {width:,} columns, which are mostly empty")
    for record in records:
        record.cells.extend([""] * (width - len(record.cells)))


def _parse_csv(path: Path, text: str, index: ImageIndex) -> list[Record]:
    first_lines = text[:100_000].split("\n")
    delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in first_lines))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    records, number = [], 1
    unclosed = 'an unclosed quote (") would merge the following rows into one cell'
    try:
        for cells in reader:
            if reader.line_num > number:
                merged_lines = (line for cell in cells for line in cell.split("\n")[1:])
                merged = (c for x in merged_lines if delimiter in x for c in x.split(delimiter))
                names = (cell.strip('" ') for cell in merged)
                if any(has_image_suffix(name) or index.contains(name, path) for name in names):
                    raise create_row_error(path, number, unclosed)
            if any(cells := [cell.strip() for cell in cells]):
                records.append(Record(number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        cause = unclosed if reader.line_num > number else str(error)
        raise create_row_error(path, number, cause) from None
    return records


def _find_path_end(line: str, path: Path, index: ImageIndex) -> int | None:
    """Return the length of the path that starts `line`, which may contain spaces."""
    if suffixes := list(_SUFFIX_END.finditer(line)):
        return suffixes[-1].end()
    ends = [match.start() for match in _SEPARATORS.finditer(line)][:MAX_PATH_WORDS]
    candidates = [*ends[-1:], len(line), *reversed(ends[:-1])]
    return next((end for end in candidates if index.contains(line[:end].strip('"'), path)), None)


def _split_fields(text: str) -> list[str]:
    """Split the text after a path into numbers, split names and labels, which may have spaces."""
    fields: list[str] = []
    for segment in re.split(r"[\t,;]", text):
        is_name = False
        for word in segment.replace('"', "").split():
            continues_name = is_name and not is_exact_split_name(word)
            is_name = not _NUMBER.fullmatch(word)
            fields.append(f"{fields.pop()} {word}" if is_name and continues_name else word)
    return fields


def _starts_with_number(line: str, path: Path, index: ImageIndex) -> bool:
    """Return True for `7 cat/1.jpg`, unless the number is a part of a file or directory name."""
    match = re.fullmatch(r"\d+\s+(.+)", line)
    if not match or not has_image_suffix(line) or not index.contains(match[1], path):
        return False
    first = re.split(r"[/\\]", line.lower())[0]
    inventory = index.inventory
    return first not in inventory.directory_names and first not in inventory.by_file_name


def _parse_list(path: Path, text: str, index: ImageIndex) -> list[Record]:
    lines = {
        number: line.rstrip(",; \t")
        for number, line in enumerate(map(str.strip, text.split("\n")), start=1)
        if line.strip(",; \t") and (not line.startswith("#") or _SUFFIX_END.search(line))
    }
    if all(_starts_with_number(line, path, index) for line in sample_evenly([*lines.values()])):
        return [Record(number, line.split(maxsplit=1)) for number, line in lines.items()]
    split_fields = functools.cache(_split_fields)
    rows = {
        number: [line[:end].strip('"'), *split_fields(line[end:])]
        for number, line in lines.items()
        if (end := _find_path_end(line, path, index))
    }
    # A header, or a row whose image is missing, has as many fields as the other rows.
    field_count = len(next(iter(rows.values()))) - 1 if rows else 1
    return [
        Record(number, rows.get(number) or _SEPARATORS.sub(" ", line).rsplit(" ", field_count))
        for number, line in lines.items()
    ]


def _format_json_value(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):  # an escape may be a decomposed letter or a lone surrogate
        return unicodedata.normalize("NFC", value.encode(errors="replace").decode().strip())
    return "" if value in (None, []) else json.dumps(value, ensure_ascii=False)


def _parse_json_lines(path: Path, text: str) -> Table:
    columns: dict[str, int] = collections.defaultdict(lambda: len(columns))
    records, cell_count = [], 0
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            item = json.loads(line)
            cells = {columns[key]: _format_json_value(value) for key, value in item.items()}
        except (ValueError, RecursionError, AttributeError):
            raise create_row_error(path, number, f"{line[:80]!r} is not a JSON object") from None
        if (cell_count := cell_count + len(columns)) > 10 * len(text) + 1000:
            raise create_row_error(path, number, f"the rows have {len(columns):,} different keys")
        records.append(Record(number, [cells.get(i, "") for i in range(len(columns))]))
    _pad_records(path, records, len(text))
    return Table(path, list(columns), records)


def _separate_header(path: Path, records: list[Record], index: ImageIndex) -> Table:
    """Find the header, which is optional and may follow titles and notes."""

    def has_titles(cells: list[str]) -> bool:
        titles = (cells[column] for column in match_titles(cells, FILE_TITLE))
        return any(not re.search(r"\d", title) for title in titles)  # `img_1` is an image id

    def is_data(cells: list[str]) -> bool:
        if any(map(has_image_suffix, cells)):
            return True
        return not has_titles(cells) and any(index.contains(cell, path) for cell in cells if cell)

    start = min(1, len(records))
    for row_index, (_, cells) in enumerate(records):
        is_header = has_titles(cells) and match_titles(cells, LABEL_TITLE)
        if is_header and not any(map(has_image_suffix, cells)):
            start = row_index + 1
            break
        if is_data(cells):
            start = row_index
            break
    width = len(records[0].cells) if records else 0
    # A row whose image is missing is still data: unlike a header, it repeats a value of the body.
    body = [cells for _, cells in records[start:1000] if cells != records[start - 1].cells]
    values = {cell for cells in body for cell in enumerate(cells) if cell[1]}
    while start and not has_titles(cells := records[start - 1].cells):
        if values.isdisjoint(enumerate(cells)):
            break
        start -= 1
    above = [record for record in records[:start] if sum(map(bool, record.cells)) >= min(2, width)]
    header = above[-1].cells if above else [""] * width
    table = Table(path, header, [record for record in records[start:] if record.cells != header])
    if above and not has_titles(header):
        table.skipped.append((f"row {above[-1].number} of {path}", "read as the header"))
    return table
