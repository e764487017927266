"""Creating and saving figures, and formatting class and file names as figure labels."""

import collections
import functools
import io
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.figure
from matplotlib import font_manager

from paddle_vit.errors import UserError
from paddle_vit.fileio import FIGURE_SIGNATURE, PathLike, check_output_path, open_output
from paddle_vit.progress import logger

# The `savefig` arguments that embed the signature by which `save` recognizes its own files.
_SIGNATURE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": FIGURE_SIGNATURE}},
    "svg": {"metadata": {"Creator": FIGURE_SIGNATURE}},
    "pdf": {"metadata": {"Creator": FIGURE_SIGNATURE}},
    "eps": {"metadata": {"Creator": FIGURE_SIGNATURE}},
    "jpg": {"pil_kwargs": {"comment": FIGURE_SIGNATURE}},
    "jpeg": {"pil_kwargs": {"comment": FIGURE_SIGNATURE}},
    "tif": {"pil_kwargs": {"software": FIGURE_SIGNATURE}},
    "tiff": {"pil_kwargs": {"software": FIGURE_SIGNATURE}},
    "webp": {"pil_kwargs": {"xmp": FIGURE_SIGNATURE.encode()}},
}
# Appended to matplotlib's font fallback list, if installed.
_CJK_FONTS = (
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Noto Sans SC",
    "Source Han Sans SC",
    "WenQuanYi Micro Hei",
    "WenQuanYi Zen Hei",
    "PingFang SC",
    "Hiragino Sans GB",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "SimHei",
)


class Figure(matplotlib.figure.Figure):
    """A matplotlib figure that Jupyter displays without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return render_figure(self)


def create_figure(width: float, height: float) -> Figure:
    """Return an empty figure of the given size in inches."""
    return Figure(figsize=(width, height), layout="constrained")


def render_figure(figure: matplotlib.figure.Figure, file_format: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=100, **_SIGNATURE_OPTIONS[file_format])
    return buffer.getvalue()


def _get_file_format(path: PathLike) -> str:
    file_format = Path(path).suffix[1:].lower() or "png"
    if file_format not in _SIGNATURE_OPTIONS:
        raise UserError(f"unsupported figure format in {path}; use .png, .svg or .pdf")
    return file_format


def check_path(path: PathLike) -> None:
    """Validate an output path before computing its figure.

    Args:
        path: The path that will be passed to `save`.

    Raises:
        UserError: If `save` would reject `path`.
    """
    _get_file_format(path)
    check_output_path(path)


def save(figure: matplotlib.figure.Figure, path: PathLike) -> None:
    """Write a figure to a file.

    Args:
        figure: Any matplotlib figure.
        path: The output file. Its suffix selects PNG, SVG, PDF, EPS, JPEG, TIFF or WebP.

    Raises:
        UserError: If the suffix is unsupported, or `path` was written by another program.
    """
    content = render_figure(figure, _get_file_format(path))
    with open_output(path) as file:
        file.write(content)


def get_text_style() -> dict[str, Any]:
    """Return `Text` properties for user-supplied names: no math parsing, and CJK font fallback."""
    return {"parse_math": False, "usetex": False, "fontfamily": _get_font_families()}


def format_label(name: str, width: int = 24) -> str:
    """Return `name` as one line of at most `width` columns, escaping characters with no glyph."""
    name = " ".join(name.split())
    missing = _find_missing_glyphs(name)
    escaped = "".join(ascii(char)[1:-1] if char in missing else char for char in name)
    return _truncate_middle(escaped, width)


def format_class_labels(names: Sequence[str], indices: Iterable[int], width: int = 24) -> list[str]:
    """Return a distinct label per class index. The index marks unrenderable or colliding names."""
    labels = {
        i: f"class {i}" if _find_missing_glyphs(names[i]) else format_label(names[i], width)
        for i in indices
    }
    counts = collections.Counter(labels.values())
    return [label if counts[label] == 1 else f"{label} ({i})" for i, label in labels.items()]


def _get_font_families() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [*matplotlib.rcParams["font.family"], *(f for f in _CJK_FONTS if f in installed)]


def _find_missing_glyphs(text: str) -> set[str]:
    """Return the characters of `text` that no font in the fallback list can render."""
    if text.isascii():
        return set()
    missing = set(text)
    for family in _get_font_families():
        font_path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(font_path)
        missing = {char for char in missing if not font.get_char_index(ord(char))}
    if missing:
        _warn_missing_font_once()
    return missing


@functools.cache
def _warn_missing_font_once() -> None:
    logger.warning(
        "no font has glyphs for some names, so figures show class indices and escape sequences; "
        "for Chinese, install Noto Sans CJK (fonts-noto-cjk), then delete matplotlib's font "
        f"cache, {Path(matplotlib.get_cachedir(), 'fontlist-*.json')}"
    )


def _count_columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def _truncate_middle(text: str, width: int) -> str:
    """Keep both ends of `text`, because names often differ only in their suffix."""
    truncated, end_length = text, width // 2
    while _count_columns(truncated) > width:
        truncated = f"{text[:end_length]}…{text[-end_length:]}"
        end_length -= 1
    return truncated
