"""The prediction for one image, and its text, HTML and CSV forms."""

import base64
import codecs
import csv
import dataclasses
import html
import io
import mmap
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from PIL import Image

from paddle_vit.data.frames import format_frame
from paddle_vit.fileio import PathLike, check_output_path, open_output
from paddle_vit.numerics import softmax

type Row = Sequence[str | float | None]
_OOD_MESSAGE = "unfamiliar: unlike the training images"
_COMMON_COLUMNS = "path", "predicted", "probability"
_FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r"


@dataclasses.dataclass
class Prediction:
    """The most probable classes of one image.

    Attributes:
        path: The image file, or None for an in-memory image.
        classes: Class names in descending order of probability; empty if `error` is set.
        probabilities: The probability of each of `classes`.
        pixels: The resized image, uint8 [H, W, C], or None for a tensor input.
        error: Why the image could not be read, or None.
        unfamiliar: The image is out of distribution: far from every training class.
        frame_count: The number of frames or pages in the file. The first was classified.
    """

    path: str | None
    classes: list[str]
    probabilities: list[float]
    pixels: np.ndarray | None = dataclasses.field(default=None, compare=False)
    error: str | None = None
    unfamiliar: bool = False
    frame_count: int = 1

    @classmethod
    def from_logits(
        cls,
        path: str | None,
        logits: np.ndarray,
        class_names: Sequence[str],
        top: int,
        pixels: np.ndarray | None,
        unfamiliar: bool = False,
        frame_count: int = 1,
    ) -> Self:
        """Select the `top` classes from one image's `logits` [classes]."""
        indices = np.argsort(-logits, kind="stable")[:top]
        classes = [class_names[index] for index in indices]
        probabilities = softmax(logits.astype(np.float64))[indices].tolist()
        return cls(
            path, classes, probabilities, pixels, unfamiliar=unfamiliar, frame_count=frame_count
        )

    def _format_remarks(self) -> str:
        remarks = [format_frame(self.frame_count)] if self.frame_count > 1 else []
        if self.unfamiliar:
            remarks.append(_OOD_MESSAGE)
        return "; ".join(remarks)

    def __repr__(self) -> str:
        ranking = ", ".join(f"{name} {p:.1%}" for name, p in zip(self.classes, self.probabilities))
        if remarks := self._format_remarks():
            ranking += f" ({remarks})"
        return self.error or (f"{self.path}: {ranking}" if self.path else ranking)

    def _repr_html_(self) -> str:
        if self.pixels is None:
            return html.escape(repr(self))
        png = io.BytesIO()
        is_grayscale = self.pixels.shape[2] == 1
        Image.fromarray(self.pixels[..., 0] if is_grayscale else self.pixels).save(png, "PNG")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        rows = "".join(
            f'<tr><td>{html.escape(name)}</td><td><meter value="{p:.3f}"></meter> {p:.1%}</td></tr>'
            for name, p in zip(self.classes, self.probabilities)
        )
        if remarks := self._format_remarks():
            rows = f"<caption>{remarks}</caption>{rows}"
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="display:flex;gap:1em">'
            f'<img src="{source}" style="width:128px;height:128px;image-rendering:pixelated">'
            f"<table>{rows}</table></div>"
        )


def format_accuracy(top1: float, top5: float | None, class_count: int) -> str:
    """Omit top-5 accuracy with five classes or fewer, where it is always 100%."""
    if top5 is None or class_count <= 5:
        return f"top-1 {top1:.2%}"
    return f"top-1 {top1:.2%}, top-5 {top5:.2%}"


def write_csv(predictions: Prediction | Iterable[Prediction], path: PathLike) -> None:
    """Write one row per image, with its two most probable classes or its error.

    Args:
        predictions: The result of `predict` or `stream`. It is consumed lazily.
        path: The output file.

    Raises:
        UserError: If `path` exists and is not a CSV file that this package wrote.
    """
    if isinstance(predictions, Prediction):
        predictions = [predictions]
    extra_columns = "second", "second_probability", "unfamiliar", "error"
    write_table(path, extra_columns, map(_format_row, predictions))


def write_table(path: PathLike, extra_columns: Sequence[str], rows: Iterable[Row]) -> None:
    with open_output(path, _is_generated_csv) as file:
        # Excel detects UTF-8 only from a byte-order mark.
        text = codecs.getwriter("utf-8-sig")(file, "surrogateescape")
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow([*_COMMON_COLUMNS, *extra_columns])
        writer.writerows(map(_escape_formula, row) for row in rows)


def check_csv_path(path: PathLike) -> None:
    """Raise early the error that `write_table` would raise for `path`."""
    check_output_path(path, _is_generated_csv)


def _format_row(prediction: Prediction) -> Row:
    ranking = zip(prediction.classes, (round(p, 6) for p in prediction.probabilities))
    first, second = (next(ranking, (None, None)) for _ in range(2))
    return prediction.path, *first, *second, int(prediction.unfamiliar), prediction.error


def _is_generated_csv(content: mmap.mmap) -> bool:
    """Match the quoted header. A spreadsheet removes the quotes, which protects an edited file."""
    header = "".join(f'"{name}",' for name in _COMMON_COLUMNS).encode("utf-8-sig")
    return content[: len(header)] == header


def _escape_formula(cell: str | float | None) -> str | float | None:
    """Prefix an apostrophe, so that a spreadsheet does not evaluate a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell
