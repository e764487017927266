"""Figures that show images: samples, patches, predictions and misclassifications."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from paddle_vit.data.image_io import (
    DecodedImage,
    ImageRule,
    preprocess_image,
    process_image,
    read_image,
)
from paddle_vit.data.split import Split
from paddle_vit.errors import UserError
from paddle_vit.inference.metrics import Evaluation
from paddle_vit.inference.predictions import Prediction
from paddle_vit.plots.figure import (
    Figure,
    create_figure,
    format_class_labels,
    format_label,
    get_text_style,
)

if TYPE_CHECKING:
    from paddle_vit.inference.classifier import Classifier

_MAX_CLASSES_PER_PREDICTION = 8
_THUMBNAIL_SIZE = 256


def _draw_image(axes: Axes, pixels: np.ndarray) -> None:
    axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
    axes.set_axis_off()


def samples(images: Sequence[np.ndarray] | np.ndarray, titles: Sequence[str]) -> Figure:
    """Return a square grid of images.

    Args:
        images: uint8 images, each [H, W, 3] or [H, W].
        titles: One title per image.
    """
    grid_size = math.ceil(math.sqrt(len(titles)))
    figure = create_figure(1.3 * grid_size, 1.45 * grid_size)
    for index, (image, title) in enumerate(zip(images, titles)):
        _draw_image(axes := figure.add_subplot(grid_size, grid_size, index + 1), image)
        axes.set_title(format_label(str(title), 18), fontsize=9, **get_text_style())
    return figure


def patches(image: np.ndarray, patch_size: int) -> Figure:
    """Return a figure of an image beside the output of the `Patches` layer.

    Args:
        image: A uint8 image, [H, W, C].
        patch_size: Patch height and width in pixels.
    """
    import paddle  # the other figures work without Paddle

    from paddle_vit.models.vit import Patches

    pixels = paddle.to_tensor(image.transpose(2, 0, 1)[None].astype(np.float32))
    patch_pixels = Patches(patch_size)(pixels).numpy()
    patch_pixels = patch_pixels.reshape(-1, image.shape[2], patch_size, patch_size)
    figure = create_figure(7, 3.5)
    image_panel, patch_panel = figure.subfigures(1, 2, squeeze=False)[0]
    _draw_image(image_panel.subplots(), image)
    grid = patch_panel.subplots(
        image.shape[0] // patch_size, image.shape[1] // patch_size, squeeze=False
    )
    for axes, patch in zip(grid.flat, patch_pixels):
        _draw_image(axes, patch.transpose(1, 2, 0).astype(np.uint8))
    return figure


def predictions(classifier: Classifier, results: Prediction | Sequence[Prediction]) -> Figure:
    """Return a figure with one row per image: model input, saliency map and top classes.

    Args:
        classifier: The classifier that made the predictions.
        results: The output of `classifier.predict`. Predictions without pixels are skipped.

    Raises:
        UserError: If no prediction has pixels.
    """
    results = [results] if isinstance(results, Prediction) else results
    rows = [(result, result.pixels) for result in results if result.pixels is not None]
    if not rows:
        raise UserError(f"none of the {len(results)} predictions in results has an image to plot")
    figure = create_figure(8, 1.9 * len(rows))
    class_indices = {name: index for index, name in enumerate(classifier.classes)}
    grid = figure.subplots(len(rows), 3, squeeze=False, width_ratios=[1, 1, 2])
    for (image_axes, saliency_axes, bar_axes), (result, pixels) in zip(grid, rows):
        top_indices = [class_indices[name] for name in result.classes[:_MAX_CLASSES_PER_PREDICTION]]
        names = format_class_labels(classifier.classes, top_indices)
        _draw_image(image_axes, pixels)
        file_name = format_label(Path(result.path or "").name)
        image_axes.set_title(file_name, fontsize=9, **get_text_style())
        if _draw_saliency(saliency_axes, classifier, pixels):
            saliency_axes.set_title(f"saliency: {names[0]}", fontsize=9, **get_text_style())
        probabilities = result.probabilities[: len(names)]
        color = "gray" if result.unfamiliar else "C0"
        bars = bar_axes.barh(range(len(names)), probabilities, color=color)
        bar_axes.bar_label(bars, [f"{value:.1%}" for value in probabilities], padding=3)
        bar_axes.set_yticks(range(len(names)), names, **get_text_style())
        bar_axes.set_title(
            "unfamiliar (out of distribution)" if result.unfamiliar else "", fontsize=9
        )
        bar_axes.set(xlim=(0, 1.2), xticks=[])
        bar_axes.invert_yaxis()
        bar_axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def _draw_saliency(axes: Axes, classifier: Classifier, pixels: np.ndarray) -> bool:
    """Overlay the saliency map on `pixels`, and return whether the model provides one."""
    axes.set_axis_off()
    try:
        saliency = classifier.attention(pixels)
    except UserError:  # not every model has attention
        return False
    _draw_image(axes, pixels.mean(axis=2))
    extent = axes.images[0].get_extent()
    axes.imshow(saliency, cmap="inferno", alpha=0.6, extent=extent, interpolation="bicubic")
    return True


def mistakes(evaluation: Evaluation, count: int = 16) -> Figure:
    """Return a grid of the most confident misclassifications, with their file names.

    Args:
        evaluation: The result of `Classifier.evaluate`.
        count: Maximum number of images.
    """
    shown = evaluation.mistakes(count)
    columns = min(4, max(2, len(shown)))
    rows = math.ceil(len(shown) / columns)
    figure = create_figure(2.3 * columns, 0.4 + 2.5 * rows)
    error_count = int((evaluation.labels != evaluation.predicted).sum())
    title = "no mistakes"
    if error_count:
        title = f"the most confident {len(shown)} of {error_count:,} mistakes"
    figure.suptitle(f"{title} in {evaluation.images:,} images", fontsize=11)
    for index, mistake in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw_image(axes, _load_thumbnail(evaluation.split, mistake.position))
        pair = evaluation.labels[mistake.position], evaluation.predicted[mistake.position]
        label, predicted = format_class_labels(evaluation.classes, pair, width=18)
        caption = f"{format_label(Path(mistake.name).name, 30)}\nlabel: {label}\n"
        caption += f"predicted: {predicted}, {mistake.confidence:.0%}"
        axes.set_title(caption, fontsize=9, **get_text_style())
    return figure


def _create_thumbnail(decoded: DecodedImage) -> Image.Image:
    decoded.corrected.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    return decoded.corrected


def _load_thumbnail(split: Split, index: int) -> np.ndarray:
    if split.are_files:  # a file may be large, so it is resized before any conversion
        image = process_image(split.images[index], _THUMBNAIL_SIZE, _create_thumbnail)
        value_range = split.get_value_range() if image.mode == "F" else None
        return preprocess_image(image, ImageRule(value_range=value_range))
    if not split.are_tensors:
        image = Image.fromarray(read_image(split[index][0], ImageRule()))
        image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
        return np.asarray(image)
    values = split.load_tensors(np.array([index]))[0].transpose(1, 2, 0)
    values = values if values.shape[2] == 3 else values.mean(axis=2)
    return (255 * (values - values.min()) / (np.ptp(values) or 1)).astype(np.uint8)
