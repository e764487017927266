"""Reads the file that names the class indices of a label list."""

import collections
import re
from collections.abc import Set
from pathlib import Path

from paddle_vit.data.annotation.tables import create_row_error, read_text
from paddle_vit.data.image_folder import detect_split_name
from paddle_vit.data.scanning import list_entries
from paddle_vit.errors import UserError

_STANDARD_NAMES = "labels.txt", "label.txt", "label_list.txt", "labels_list.txt", "classes.txt"
_OTHER_NAMES = "synsets.txt", "names.txt", "categories.txt", "class_list.txt", ".names"
_INDEX_FIRST = re.compile(r"(?P<index>\d{1,9})[\s,:]+(?P<name>.+)")
_INDEX_LAST = re.compile(r"(?P<name>.*[^\s,:])[\s,:]+(?P<index>\d{1,9})")


def find_class_name_file(label_list: Path) -> Path | None:
    """Return the sibling of `label_list` with a name such as `flowers102_label_list.txt`."""
    paths = [
        Path(entry.path)
        for entry in list_entries(label_list.parent)
        if entry.name.lower().endswith(_STANDARD_NAMES + _OTHER_NAMES)
        and entry.name != label_list.name
        and not re.search(r"file|image_?names", entry.name.lower())
        and not detect_split_name(Path(entry.name).stem)
    ]
    return min(
        paths,
        key=lambda p: (p.name.lower() not in _STANDARD_NAMES, p.name.endswith(_OTHER_NAMES)),
        default=None,
    )


def read_class_names(path: Path, used_indices: Set[int], encoding: str | None) -> dict[int, str]:
    """Return distinct names by index, in the first format that covers `used_indices`.

    The formats are `0 cat`, `cat 0`, and one name per line, counted from 0 or from 1.
    """
    text = read_text(path, encoding)
    lines = {i: line for i, line in enumerate(map(str.strip, text.split("\n"))) if line}
    candidates = []
    for pattern in (_INDEX_FIRST, _INDEX_LAST):
        matches = {i: match for i, line in lines.items() if (match := pattern.fullmatch(line))}
        names = {int(match["index"]): match["name"] for match in matches.values()}
        if pattern is _INDEX_LAST:
            if len(set(names.values())) == len(lines):  # `class 0` and `class 1` are names
                candidates.append(names)
        elif len(names) == len(lines):
            candidates.append(names)
        elif 2 * len(matches) > len(lines) and 0 in names:
            if len(matches) == len(lines):
                raise UserError(f"{path} has a duplicate class index")
            i = min(lines.keys() - matches.keys())
            raise create_row_error(path, i + 1, f"{lines[i][:80]!r} has no class index")
    is_numbered = any(0 in names for names in candidates)
    if not is_numbered:
        candidates += [lines, dict(enumerate(lines.values()))]  # a blank line may skip an index
        if len(used_indices) == len(lines):
            candidates.append(dict(enumerate(lines.values(), start=1)))
    names = next((c for c in candidates if used_indices <= c.keys()), candidates[0])
    counts = collections.Counter(names.values())
    return {i: f"{i} {name}" if counts[name] > 1 else name for i, name in sorted(names.items())}
