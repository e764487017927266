"""Resolves the paths in an annotation file to the images below a directory."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from paddle_vit.data.image_folder import TRAIN, detect_split_name, normalize_class_name
from paddle_vit.data.scanning import (
    IMAGE_SUFFIXES,
    TEXT_SUFFIXES,
    is_image,
    is_run_directory,
    list_entries,
)

type Matches = list[Sequence[str]]  # the candidate files of each path; exactly one resolves it

_DERIVED_DIRECTORY = re.compile(r"\b(masks?|trimaps?|segmentations?|annotations?|thumb\w*)\b", re.I)


class _Node:
    """A node of a trie of directory names, from the last to the first. It expands on demand."""

    def __init__(self, directories: Sequence[tuple[str, ...]], depth: int = 0) -> None:
        self.directories, self.depth = directories, depth

    @functools.cached_property
    def children(self) -> dict[str, "_Node"]:
        groups = _group_by_name(
            (normalize_class_name(parts[-1 - self.depth]), parts)
            for parts in self.directories
            if len(parts) > self.depth
        )
        return {name: _Node(group, self.depth + 1) for name, group in groups.items()}


class _Inventory(NamedTuple):
    by_file_name: dict[str, _Node]  # by lowercase name, with and without the suffix
    directory_names: set[str]  # lowercase
    text_files: list[Path]
    image_count: int


def has_image_suffix(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def _group_by_name[T](pairs: Iterable[tuple[str, T]]) -> dict[str, list[T]]:
    """Group values by exact name and, where no name has that spelling, by lowercase name."""
    exact, lowercase = collections.defaultdict(list), collections.defaultdict(list)
    for name, value in pairs:
        exact[name].append(value)
        lowercase[name.lower()].append(value)
    return {**lowercase, **exact}


def _list_readable_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        return list_entries(directory)
    except (OSError, ValueError):  # not a readable directory, or not a valid path
        return []


def count_resolved(matches: Matches) -> int:
    return sum(len(files) == 1 for files in matches)


class ImageIndex:
    """Finds images by path, with either separator, in any case, with or without the suffix.

    The tree below `root` is scanned only if a path does not resolve directly.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._direct_bases: dict[Path, tuple[str, str]] = {}
        self._listings: dict[tuple[str, str], dict[str, list[str]]] = {}

    @functools.cached_property
    def inventory(self) -> _Inventory:
        by_file_name = collections.defaultdict(list)
        directory_names, text_files, image_count = set(), [], 0
        visited = {os.path.realpath(self.root), *map(str, self.root.resolve().parents)}
        pending: list[tuple[str, ...]] = [()]
        for parts in pending:  # breadth first
            for entry in _list_readable_entries(str(self.root.joinpath(*parts))):
                name = normalize_class_name(entry.name).lower()
                if entry.is_dir():
                    if is_run_directory(entry.path):
                        continue
                    if entry.is_symlink():
                        if (target := os.path.realpath(entry.path)) in visited:
                            continue
                        visited.add(target)
                    directory_names.add(name)
                    pending.append((*parts, entry.name))
                elif is_image(entry):
                    image_count += 1
                    by_file_name[name].append(parts)
                    if name.endswith(IMAGE_SUFFIXES):
                        by_file_name[name.rpartition(".")[0]].append(parts)
                elif name.endswith(TEXT_SUFFIXES) and entry.is_file():
                    text_files.append(Path(entry.path))
        nodes = {name: _Node(directories) for name, directories in by_file_name.items()}
        return _Inventory(nodes, directory_names, text_files, image_count)

    def _find_file(self, base: str, path: str) -> Sequence[str]:
        directory, separator, name = path.rpartition("/")
        listing = self._listings.get((base, directory))
        if listing is None:
            # fsdecode gives the file system's encoding in any locale.
            encoded = os.fsdecode((directory + separator).encode(errors="replace"))
            entries = _list_readable_entries(os.path.normpath(os.path.join(base, encoded)))
            files = [(normalize_class_name(e.name), e.path) for e in entries if not e.is_dir()]
            stems = [(n.rpartition(".")[0], file) for n, file in files if has_image_suffix(n)]
            listing = self._listings[base, directory] = _group_by_name(stems)
            listing |= _group_by_name(files)
        return listing.get(name) or listing.get(name.lower(), ())

    def _find_longest_suffix(self, path: str) -> _Node | None:
        """Return the directories that contain the longest suffix of `path`."""
        *directories, name = (part for part in path.split("/") if part != "." or part == path)
        node = self.inventory.by_file_name.get(name.lower())
        for directory in reversed(directories):
            child = node and (node.children.get(directory) or node.children.get(directory.lower()))
            if not child:
                # A prefix from another machine is dropped, but `dog/1.jpg` is never `cat/1.jpg`.
                return None if directory.lower() in self.inventory.directory_names else node
            node = child
        return node

    def _get_direct_bases(self, annotation_file: Path) -> tuple[str, str]:
        if annotation_file not in self._direct_bases:
            directory = annotation_file.parent
            self._direct_bases[annotation_file] = str(directory), str(directory.resolve().parent)
        return self._direct_bases[annotation_file]

    def contains(self, path: str, annotation_file: Path) -> bool:
        """Return whether `path`, written in `annotation_file`, names at least one file."""
        path = path.replace("\\", "/")
        bases = self._get_direct_bases(annotation_file)
        return any(self._find_file(base, path) for base in bases) or bool(
            path.strip("./") and self._find_longest_suffix(path)
        )

    def match_paths(
        self, paths: Sequence[str], labels: Sequence[str], annotation_file: Path, split: str | None
    ) -> Matches:
        """Return the candidate files of each path, which may omit its label's directory."""
        paths = [path.replace("\\", "/") for path in paths]
        direct = []
        for base in self._get_direct_bases(annotation_file):
            direct.append([self._find_file(base, path) for path in paths])
            if all(direct[-1]):
                return direct[-1]
        matches = self._match_suffixes(paths, annotation_file.parent, split or TRAIN)
        if any(label.lower() in self.inventory.directory_names for label in set(labels)):
            parts = (path.rpartition("/") for path in paths)
            labeled = [f"{d}{s}{label}/{name}" for (d, s, name), label in zip(parts, labels)]
            by_label = self._match_suffixes(labeled, annotation_file.parent, split or TRAIN, True)
            differs = any(files and files != other for files, other in zip(by_label, matches))
            if differs and 2 * count_resolved(by_label) > len(paths):
                matches = by_label
        return max(matches, *direct, key=lambda candidate: sum(map(bool, candidate)))

    def _match_suffixes(
        self, paths: list[str], directory: Path, split: str, has_label_directory: bool = False
    ) -> Matches:
        """Resolve `paths` against the fewest base directories that share none of them.

        Archive parts share no path and are all used. A mask directory, or `test/` with the file
        names of `train/`, shares paths with the best base, so it never supplies a missing file.
        """
        by_base: dict[tuple[str, ...], dict[str, Sequence[str]]] = collections.defaultdict(dict)
        get_directory = functools.cache(lambda parts: str(self.root.joinpath(*parts)))
        detect_split = functools.cache(detect_split_name)
        for path in dict.fromkeys(paths):
            node = self._find_longest_suffix(path) if path.strip("./") else None
            if node is None or (has_label_directory and not node.depth):
                continue
            *written, name = path.split("/")
            dropped = written[: len(written) - node.depth]
            expected_split = detect_split(dropped[-1]) if dropped else None
            expected_split = split if has_label_directory else expected_split
            for parts in node.directories:
                base = parts[: len(parts) - node.depth]
                base_split = detect_split(base[-1]) if base else None
                if not (expected_split and base_split) or base_split == expected_split:
                    by_base[base][path] = self._find_file(get_directory(parts), name)

        ranks = {
            base: (
                not any(_DERIVED_DIRECTORY.search(part.replace("_", " ")) for part in base),
                split in map(detect_split, base),
                len(files),
                self.root.joinpath(*base) == directory,
            )
            for base, files in by_base.items()
        }
        resolved: dict[str, list[str]] = {}
        bases: dict[str, tuple[str, ...]] = {}
        for base in sorted(by_base, key=ranks.__getitem__, reverse=True):
            shared = [path for path in by_base[base] if path in resolved]
            for path in shared:
                if ranks[bases[path]] == ranks[base]:
                    resolved[path] += by_base[base][path]
            if not shared:
                for path, files in by_base[base].items():
                    resolved[path], bases[path] = list(files), base
        return [resolved.get(path, ()) for path in paths]
