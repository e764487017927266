"""Recursive search for image files, which records skipped files and visits each file once."""

import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from paddle_vit.fileio import PathLike

type SkippedFile = tuple[str, str]  # the path and the reason

_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif")
_UNSUPPORTED_SUFFIXES = (".heic", ".heif")  # listed so that reading them reports the format
IMAGE_SUFFIXES = (*_SUFFIXES, ".tiff", ".ppm", ".pgm", ".pbm", ".avif", *_UNSUPPORTED_SUFFIXES)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
ANNOTATION_SUFFIXES = (".txt", ".csv", ".tsv", *JSON_LINES_SUFFIXES)
TEXT_SUFFIXES = (*ANNOTATION_SUFFIXES, ".md", ".json", ".xml", ".yaml", ".yml", ".ini")
RUN_DIRECTORY_REASON = "the output directory of a run"
_RUN_FILES = "history.jsonl", "finished.pdparams"
_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "README", "LICENSE"}


@functools.cache
def get_image_formats() -> tuple[str, ...]:
    """Return the decoders that Pillow may use. Some of its other decoders run external programs."""
    Image.init()
    allowed = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF"
    return tuple(name for name in allowed if name in Image.OPEN)


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in _IGNORED_NAMES


def is_run_directory(directory: PathLike) -> bool:
    """Return whether `train` or `prune` wrote to `directory`. Its figures are never data."""
    return any(os.path.isfile(os.path.join(directory, name)) for name in _RUN_FILES)


def list_entries(directory: PathLike) -> list[os.DirEntry[str]]:
    """List `directory` by name, without hidden files and other tools' metadata."""
    with os.scandir(os.fspath(directory)) as entries:
        return sorted((e for e in entries if not is_ignored_name(e.name)), key=lambda e: e.name)


def is_image(entry: os.DirEntry[str]) -> bool:
    """Detect an image by its suffix or, if that is unknown, by its header."""
    name = entry.name.lower()
    if name.endswith(IMAGE_SUFFIXES):
        return True
    if name.endswith(TEXT_SUFFIXES) or not entry.is_file():
        return False
    try:
        Image.open(entry.path, formats=get_image_formats()).close()
    except Exception as error:  # Pillow's decoders raise many exception types
        return "MAX_TEXT_CHUNK" in str(error)  # a PNG with large metadata, which is readable
    return True


class DirectoryWalker:
    """Traverses `directories`, skipping symbolic links that would duplicate a file."""

    def __init__(self, directories: Iterable[PathLike]) -> None:
        self._visited = {Path(os.path.realpath(directory)) for directory in directories}
        self._ancestors = {parent for directory in self._visited for parent in directory.parents}
        self.skipped: list[SkippedFile] = []

    def iterate_images(self, entries: list[os.DirEntry[str]]) -> Iterator[str]:
        """Yield the paths of the images in `entries`, recursively."""
        for entry in entries:
            if entry.is_symlink() and not self._register_link(entry.path):
                continue
            if entry.is_dir() and is_run_directory(entry.path):
                self.skipped.append((entry.path, RUN_DIRECTORY_REASON))
            elif entry.is_dir():
                yield from self.iterate_images(list_entries(entry.path))
            elif is_image(entry):
                yield entry.path
            elif not entry.name.lower().endswith(TEXT_SUFFIXES):
                self.skipped.append((entry.path, "not an image in a supported format"))

    def _register_link(self, link: str) -> bool:
        """Record the target of `link`, and return whether to follow it."""
        target = Path(os.path.realpath(link))
        if target in self._ancestors or self._is_visited(target):
            self.skipped.append((link, f"a link to {target}, which is already included"))
            return False
        self._visited.add(target)
        self._ancestors.update(target.parents)
        return True

    def _is_visited(self, target: Path) -> bool:
        for path in (target, *target.parents):
            if path in self._visited:
                return True
            if is_ignored_name(path.name):  # such as .git/annex, which is reached only by links
                break
        return False


def find_images(directory: PathLike) -> Iterator[str]:
    """Yield the image paths under `directory`, recursively and sorted by name."""
    return DirectoryWalker([directory]).iterate_images(list_entries(directory))
