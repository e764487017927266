"""Helpers for the Jupyter notebooks."""

import html
import zlib
from pathlib import Path
from typing import Any

from IPython.display import HTML, display

from paddle_vit import plots
from paddle_vit.config import ANNOTATION_FIELDS, Recipe
from paddle_vit.data.dataset import Data, compute_checksum
from paddle_vit.data.download import DownloadError
from paddle_vit.data.factory import load_dataset
from paddle_vit.plots.charts import History


def announce(message: str) -> None:
    """Display `message`, which is plain text, as a warning banner."""
    style = "padding:1em;border:3px solid #c00;font-size:1.15em;font-weight:bold"
    display(HTML(f'<div style="{style}">{html.escape(message)}</div>'))


def load_or_glyphs(name: str) -> Data:
    """Load a built-in dataset, with an offline fallback.

    Args:
        name: The dataset's name, such as "cifar100".

    Returns:
        That dataset or, if its download fails, the synthetic "glyphs", with a warning banner.
    """
    try:
        return load_dataset(name)
    except DownloadError as error:
        announce(
            f"This is NOT {name}. The notebook continues with synthetic letters, so its figures "
            f"and metrics do not apply to {name}. Cause: {error}"
        )
        return load_dataset("glyphs")


def load_or_stand_in(directory: str) -> Data:
    """Load the user's dataset, with placeholder data as a fallback.

    Args:
        directory: The dataset's path.

    Returns:
        That dataset or, if the path does not exist, five CIFAR-100 classes, with a warning banner.

    Raises:
        UserError: If `directory` exists but is not a valid dataset.
    """
    if Path(directory).expanduser().exists():
        return load_dataset(directory)
    announce(
        f"This is NOT your data: the directory {directory!r} does not exist. The notebook uses "
        "five classes of placeholder images. Set FOLDER to your dataset."
    )
    data = load_or_glyphs("cifar100")
    train, test = (split.take(split.labels < 5).limited(150) for split in (data.train, data.test))
    return Data(train, test, data.classes[:5], "stand-in")


def run_folder(recipe: Recipe, data: Data) -> Path:
    """Return an output directory that is specific to a recipe and a training set.

    Args:
        recipe: The recipe, whose values are hashed.
        data: The dataset, whose training images and labels are hashed.

    Returns:
        `checkpoints/RECIPE-DATA-HASH`, so an unchanged cell resumes and a changed one starts over.
    """
    data_checksum = compute_checksum(data.train.get_digests(), data.train.labels)
    # A stopped run is found by this name, so it must not change between releases.
    values = {
        name: value
        for name, value in recipe.get_hyperparameters().items()
        if value is not None or name not in ANNOTATION_FIELDS
    }
    if "check_flips" in recipe.base_values:
        values["check_flips"] = recipe.name == "finetune"  # its built-in value in release 0.3.0
    key = repr((values, data_checksum)).encode()
    return Path("checkpoints") / f"{recipe.name}-{data.name}-{zlib.crc32(key):08x}"


class LiveCurves:
    """A callback for `fit(on_epoch=...)` that redraws the learning curves after each epoch."""

    def __init__(self) -> None:
        self._display_handle: Any = None

    def __call__(self, history: History) -> None:
        if self._display_handle is None:
            self._display_handle = display(plots.curves(history), display_id=True)
        else:
            self._display_handle.update(plots.curves(history))
