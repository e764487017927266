"""Finds the classes that a flip maps onto each other, such as left and right arrows."""

import dataclasses
from collections.abc import Callable

import numpy as np
from PIL import Image

from paddle_vit.data.split import Split
from paddle_vit.inference.classifier import Classifier
from paddle_vit.models.introspection import has_classifier_head
from paddle_vit.models.spec import ModelSpec
from paddle_vit.numerics import normalize_l2

type FeatureExtractor = Callable[[np.ndarray], np.ndarray]  # uint8 [N, H, W, C] to [N, F]
type Axes = tuple[int, ...]  # the axes of [N, H, W, C] that a flip reverses

_PIXEL_IMAGE_COUNT, _MODEL_IMAGE_COUNT = 6400, 150  # over all classes, within the next limits
_MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS = 10, 64
_THUMBNAIL_SIZE = 32
_MAX_OFFSET = 3  # between two edges that co-occur, in cells of 2 x 2 pixels
_CHUNK_SIZE = 64
_CANDIDATE_COUNT = 3  # nearest classes that each flipped class is tested against
_MIN_CLASS_SIZE, _MIN_GROUP_COUNT = 3, 5
_MAX_DISTANCE_RATIO = 0.3  # of the squared distance between two class means, after to before
_MIN_AGREEMENT, _MIN_Z_SCORE = 0.9, 5.0


def find_label_changes(
    split: Split, spec: ModelSpec, trained: Classifier | None, flips: list[Axes], threads: int
) -> list[set[int]]:
    """Return, for each of `flips`, the labels that it swaps in any of several feature spaces."""
    indices = _sample_indices(split, _PIXEL_IMAGE_COUNT, threads)
    thumbnails = _create_thumbnails(split.load_pixels(spec.rule, threads), indices)
    results = [
        _find_swapped_labels(extract, thumbnails, split.labels[indices], flips)
        for extract in (_extract_color_layout, _extract_edge_layout, _extract_edge_cooccurrence)
    ]
    if trained is not None and has_classifier_head(trained.model):
        indices = _sample_indices(split, _MODEL_IMAGE_COUNT, threads)
        pixels = split.load_pixels(trained.spec.rule, threads)[indices]
        results.append(_find_swapped_labels(trained.features, pixels, split.labels[indices], flips))
    return [set().union(*label_sets) for label_sets in zip(*results)]


def _sample_indices(split: Split, count: int, threads: int) -> np.ndarray:
    """Return a stratified sample of about `count` images, without most duplicates."""
    class_sizes = np.bincount(split.labels)
    per_class = np.clip(count // len(class_sizes), _MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS)
    indices = split.sample_indices(class_sizes.clip(max=per_class).sum())
    labels, groups = split.labels[indices], split.take(indices).get_duplicate_groups(threads)
    _, unique = np.unique([groups, labels], axis=1, return_index=True)
    # Duplicates are not independent evidence, but rendered symbols may have nothing else.
    is_selected = np.bincount(labels[unique])[labels] < _MIN_GROUP_COUNT
    is_selected[unique] = True
    return indices[is_selected]


def _create_thumbnails(pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Resize the images at `indices` of uint8 [N, H, W, C]."""
    size, channels = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), pixels.shape[3]
    images = (Image.fromarray(pixels[i, ..., 0] if channels == 1 else pixels[i]) for i in indices)
    thumbnails = [np.asarray(image.resize(size, Image.Resampling.BOX)) for image in images]
    return np.reshape(thumbnails, (-1, *size, channels))


def _pool(maps: np.ndarray, size: int) -> np.ndarray:
    """Sum [N, C, H, W] over cells of `size` x `size`."""
    return np.sum([maps[..., y::size, x::size] for y, x in np.ndindex(size, size)], axis=0)


def _compute_edge_maps(thumbnails: np.ndarray) -> np.ndarray:
    """Return the strength of the above-average edges in 4 orientations, [N, 4, 16, 16]."""
    dy, dx = np.gradient(np.moveaxis(thumbnails, 3, 0).astype(np.float32, "C"), axis=(2, 3))
    horizontal, diagonal = (dx * dx - dy * dy).sum(axis=0), (2 * dx * dy).sum(axis=0)
    edges = np.sqrt(np.stack([horizontal, -horizontal, diagonal, -diagonal], axis=1).clip(0))
    return _pool((edges - edges.mean(axis=(1, 2, 3), keepdims=True)).clip(0), 2)


def _flatten(features: np.ndarray) -> np.ndarray:
    return normalize_l2(features.reshape(len(features), -1))


def _extract_color_layout(thumbnails: np.ndarray) -> np.ndarray:
    cells = _pool(np.moveaxis(thumbnails, 3, 1).astype(np.float32), 4)
    return _flatten(cells - cells.mean(axis=(2, 3), keepdims=True))


def _extract_edge_layout(thumbnails: np.ndarray) -> np.ndarray:
    return _flatten(_pool(_compute_edge_maps(thumbnails), 4))


def _extract_edge_cooccurrence(thumbnails: np.ndarray) -> np.ndarray:
    """Correlate the edge maps at each offset. This describes a shape at any position."""
    edges = _compute_edge_maps(thumbnails)
    padded = np.pad(edges, [(0, 0), (0, 0), (_MAX_OFFSET,) * 2, (_MAX_OFFSET,) * 2])
    size, flat_shape = edges.shape[2], (*edges.shape[:2], -1)
    correlations = [
        edges.reshape(flat_shape) @ padded[..., y : y + size, x : x + size].reshape(flat_shape).mT
        for y, x in np.ndindex(2 * _MAX_OFFSET + 1, 2 * _MAX_OFFSET + 1)
    ]
    return _flatten(np.sqrt(np.stack(correlations, axis=1)))


@dataclasses.dataclass
class _ClassFeatures:
    """The features of each class, with their means and the variance of each mean."""

    samples: list[np.ndarray]  # [images, F] per class

    def __post_init__(self) -> None:
        self.means = np.stack([rows.mean(axis=0) for rows in self.samples])
        variances = np.array([rows.var(axis=0, ddof=1).sum() / len(rows) for rows in self.samples])
        self.squared_norms = np.square(self.means).sum(axis=1) - variances

    def estimate_distances(self, index: int, other: "_ClassFeatures") -> np.ndarray:
        """Return unbiased squared distances from class `index` to each class of `other`."""
        return self.squared_norms[index] + other.squared_norms - 2 * other.means @ self.means[index]


def _find_swapped_labels(
    extract: FeatureExtractor, pixels: np.ndarray, labels: np.ndarray, flips: list[Axes]
) -> list[set[int]]:
    """Return, for each of `flips`, the labels that it swaps in the features of `extract`."""
    classes = np.flatnonzero(np.bincount(labels) >= _MIN_CLASS_SIZE)
    if len(classes) < 2:
        return [set() for _ in flips]

    def extract_view(axes: Axes) -> _ClassFeatures:
        chunks = np.array_split(np.flip(pixels, axes), 1 + len(pixels) // _CHUNK_SIZE)
        features = np.concatenate([extract(chunk) for chunk in chunks])
        return _ClassFeatures([features[labels == label] for label in classes])

    original = extract_view(())
    return [set(classes[_find_swaps(original, extract_view(axes))].tolist()) for axes in flips]


def _find_swaps(original: _ClassFeatures, flipped: _ClassFeatures) -> list[int]:
    """Return the indices of the classes that, flipped, match another class, and of that class."""
    swapped = []
    for source in range(len(original.samples)):
        before, after = (view.estimate_distances(source, original) for view in (original, flipped))
        for target in np.argsort(after)[:_CANDIDATE_COUNT]:
            is_closer = target != source and after[target] < _MAX_DISTANCE_RATIO * before[target]
            if is_closer and _have_opposite_orientations(
                *(original.samples[index] - flipped.samples[index] for index in (source, target))
            ):
                swapped += [source, int(target)]
    return swapped


def _have_opposite_orientations(first: np.ndarray, second: np.ndarray) -> bool:
    """Test whether a flip changes the features of two classes in opposite directions.

    `first` and `second` [images, F] are features minus those of the flipped image, which cancels
    all that a flip preserves, such as color. Nearly every image of each class must agree with the
    other images. If orientations are random, so is the sign of each row; the z-score under that
    null hypothesis rejects chance agreement among few images.
    """
    directions = normalize_l2(np.concatenate([first, -second]))
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    agreement = min(part.mean() for part in np.split(cosines.sum(axis=1) > 0, [len(first)]))
    standard_deviation = np.sqrt(2 * np.square(cosines).sum())
    return bool(agreement >= _MIN_AGREEMENT and cosines.sum() > _MIN_Z_SCORE * standard_deviation)
