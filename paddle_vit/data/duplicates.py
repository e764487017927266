"""Image digests and the detection of duplicates and near-duplicates.

Near-duplicates, such as re-encoded images, bursts and other exposures, are found by the cosine
similarity of their thumbnails' gradients and merged with a union-find structure.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from paddle_vit.data.image_io import (
    MIN_DECODE_SIZE,
    DecodedImage,
    ImageLike,
    ValueRange,
    iterate_strips,
    measure_value_range,
    process_image,
)
from paddle_vit.errors import ImageError
from paddle_vit.numerics import normalize_l2

THUMBNAIL_SIZE = 32
_NORM_EPSILON = 1e-3
_BYTES_PER_PIXEL = {"L": 1, "RGB": 3, "F": 4}
_DIGEST_DECODE_SIZE = 512  # stored digests depend on this value and on `compute_digest`

_SIMILARITY_THRESHOLDS = 0.7, 0.8, 0.9, 0.99  # minimum cosine; a loose group gets the next one
_MIN_MEAN_SIMILARITY = 0.5  # a group with a lower mean cosine is a chain of distinct images
_COMPARISON_BLOCK_SIZE = 512  # images that are compared pairwise
_PARTITION_COUNT = 4  # a pair is found if it shares a block in any partition of its class


class ImageInfo(NamedTuple):
    """The result of decoding an image once."""

    digest: int
    size: tuple[int, int]  # width and height
    pixels: np.ndarray  # [H, W] or [H, W, 3]; float32 for a high bit depth
    is_full_size: bool = False  # if False, `pixels` is a thumbnail
    value_range: ValueRange | None = None  # of a high-bit-depth image
    error: str | None = None  # why the image cannot be read


def compute_digest(values: np.ndarray) -> int:
    """Return a 64-bit hash of the pixels. A grayscale image hashes like its RGB equivalent."""
    return _hash_strips([values], *values.shape[:2])


def _hash_strips(strips: Iterable[np.ndarray], height: int, width: int) -> int:
    digest = hashlib.sha256()
    for values in strips:
        is_grayscale = values.ndim == 2 and values.dtype == np.uint8
        digest.update(np.ascontiguousarray(values.repeat(3) if is_grayscale else values).data)
    digest.update(b"%d %d" % (height, width))
    return int.from_bytes(digest.digest()[:8], "little")


def create_thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Resize an image to a small square without cropping."""
    size = THUMBNAIL_SIZE, THUMBNAIL_SIZE
    if pixels.shape[:2] == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def read_image_info(source: ImageLike, cache_bytes: int) -> ImageInfo:
    """Decode `source`, keeping up to `cache_bytes` of pixels. A failure is stored in `error`."""

    def create_info(decoded: DecodedImage) -> ImageInfo:
        raw, corrected, size = decoded
        value_range = measure_value_range(corrected) if corrected.mode == "F" else None
        digest = _hash_strips(map(np.asarray, iterate_strips(raw)), raw.height, raw.width)
        byte_count = corrected.width * corrected.height * _BYTES_PER_PIXEL[corrected.mode]
        # A larger JPEG is decoded at a scale that depends on the model, so it cannot be cached.
        is_full_size = min(size) < 2 * MIN_DECODE_SIZE and byte_count <= cache_bytes
        if not is_full_size:
            corrected = corrected.resize(
                (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR
            )
        return ImageInfo(digest, size, np.asarray(corrected), is_full_size, value_range)

    try:
        return process_image(source, _DIGEST_DECODE_SIZE, create_info)
    except ImageError as error:
        placeholder = np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
        return ImageInfo(0, (0, 0), placeholder, error=str(error))


def get_array_info(pixels: np.ndarray) -> ImageInfo:
    """Return the `ImageInfo` of uint8 [H, W, 1 or 3], which needs no decoding."""
    height, width, channels = pixels.shape
    pixels = pixels[..., 0] if channels == 1 else pixels
    return ImageInfo(compute_digest(pixels), (width, height), pixels, is_full_size=True)


def get_tensor_info(tensor: np.ndarray) -> ImageInfo:
    """Return the `ImageInfo` of float32 [C, H, W]."""
    _, height, width = tensor.shape
    return ImageInfo(compute_digest(tensor), (width, height), create_thumbnail(tensor.mean(axis=0)))


def group_repeated_indices(values: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each value that occurs more than once."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    ordered = repeated[np.argsort(values[repeated], kind="stable")]
    return np.split(ordered, np.cumsum(counts[counts > 1]))[:-1]


def _sum_pool(images: np.ndarray) -> np.ndarray:
    """Sum each 2 x 2 window of [..., H, W]."""
    rows = images[..., ::2, :] + images[..., 1::2, :]
    return rows[..., ::2] + rows[..., 1::2]


def create_rgb_thumbnails(infos: Sequence[ImageInfo]) -> np.ndarray:
    """Return float32 [N, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE], with values from 0 to 255."""
    thumbnails = np.empty((len(infos), 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.float32)
    for output, info in zip(thumbnails, infos):
        pixels = create_thumbnail(info.pixels)
        output[:] = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else _rescale_values(pixels)
    return thumbnails


def _compute_gradient_features(infos: Sequence[ImageInfo]) -> np.ndarray:
    """Return normalized gradients of the log intensity, which are invariant to exposure."""
    thumbnails = create_rgb_thumbnails(infos)
    log_values = np.log(_sum_pool(thumbnails) + 32)  # the offset suppresses shadow noise
    gray = log_values[:, 1]
    chroma = _sum_pool(log_values[:, ::2] - gray[:, None]) / 4
    gradients = [np.diff(planes, axis=axis) for planes in (gray, chroma) for axis in (-1, -2)]
    features = np.concatenate([gradient.reshape(len(infos), -1) for gradient in gradients], axis=1)
    return normalize_l2(features, _NORM_EPSILON)


def _rescale_values(values: np.ndarray) -> np.ndarray:
    """Map float images, which may have negative or infinite values, to 0 to 255."""
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return (values - values.min()) * (255 / (np.ptp(values) or 1))


def _partition_into_blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Yield blocks of row indices, made by repeated median splits along random projections."""
    count = len(vectors)
    depth = ((count - 1) // _COMPARISON_BLOCK_SIZE).bit_length()
    rng = np.random.default_rng(0)
    for _ in range(_PARTITION_COUNT if depth else 1):
        first, second = rng.integers(count, size=(2, depth))
        blocks = [np.arange(count)]
        for projections in (vectors[first] - vectors[second]) @ vectors.T:
            ordered = [block[np.argsort(projections[block], kind="stable")] for block in blocks]
            blocks = [half for block in ordered for half in np.array_split(block, 2)]
        yield from blocks


def _find_roots(parents: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    roots = parents[nodes]
    while (parents[roots] != roots).any():
        roots = parents[roots]
    parents[nodes] = roots
    return roots


def _merge_sets(parents: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
    """Merge the sets of each pair of nodes. A set's root is its lowest node."""
    while len(first):
        first, second = _find_roots(parents, first), _find_roots(parents, second)
        low, high = np.minimum(first, second), np.maximum(first, second)
        np.minimum.at(parents, high, low)
        first, second = low[low != high], high[low != high]


def _find_cohesive_groups(vectors: np.ndarray, thresholds: Sequence[float]) -> Iterator[np.ndarray]:
    """Yield the connected components at `thresholds[0]`, subdividing those of low similarity."""
    parents = np.arange(len(vectors))
    for block in _partition_into_blocks(vectors):
        rows = vectors[block]
        first, second = np.divmod(np.flatnonzero(rows @ rows.T > thresholds[0]), len(block))
        _merge_sets(parents, block[first[first < second]], block[second[first < second]])
    for group in group_repeated_indices(_find_roots(parents, np.arange(len(vectors)))):
        total, size = vectors[group].sum(axis=0), len(group)
        if total @ total - size >= _MIN_MEAN_SIMILARITY * size * (size - 1):
            yield group
        elif thresholds[1:]:
            for subgroup in _find_cohesive_groups(vectors[group], thresholds[1:]):
                yield group[subgroup]


def _find_near_duplicates(infos: Sequence[ImageInfo]) -> Iterator[np.ndarray]:
    chunks = itertools.batched(infos, 64, strict=False)
    vectors = np.concatenate([_compute_gradient_features(chunk) for chunk in chunks])
    vectors -= vectors.mean(axis=0)  # remove the features that the whole class shares
    return _find_cohesive_groups(normalize_l2(vectors, _NORM_EPSILON), _SIMILARITY_THRESHOLDS)


def group_duplicates(infos: Sequence[ImageInfo], labels: np.ndarray) -> np.ndarray:
    """Return int [N] group IDs, equal for duplicates and for near-duplicates with one label."""
    digests = np.array([info.digest for info in infos], np.uint64)
    # Sorting by digest makes the groups independent of file names and order.
    _, first, nodes = np.unique(digests, return_index=True, return_inverse=True)
    parents = np.arange(len(first))
    for members in group_repeated_indices(labels):
        class_nodes = np.unique(nodes[members])
        for group in _find_near_duplicates([infos[index] for index in first[class_nodes]]):
            _merge_sets(parents, class_nodes[group[:-1]], class_nodes[group[1:]])
    return np.unique(_find_roots(parents, nodes), return_inverse=True)[1]
