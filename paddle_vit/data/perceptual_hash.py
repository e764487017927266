"""A hash that survives resizing and re-encoding, and the search for copies by that hash.

A hash is 32 signed bytes: the 29 lowest DCT frequencies of the luma, scaled to a fixed norm, and
the mean color. Hashes are compared by Euclidean distance. The usual hash keeps only the signs of
the coefficients, which do not tell simple images such as digits apart.

Files store these hashes, so a change to `compute_perceptual_hashes` requires a new format version.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from paddle_vit.data.duplicates import THUMBNAIL_SIZE, ImageInfo, create_rgb_thumbnails

HASH_SIZE = 32
_FREQUENCY_COUNT = HASH_SIZE - 3
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # JPEG's, so chroma subsampling has no effect
_MIN_CONTRAST = 10  # below this norm, the coefficients are mostly rounding noise
_HASH_BATCH_SIZE = 256

_MAX_DISTANCE = 24  # two orthogonal hashes are 180 apart
_MAX_COLOR_DIFFERENCE = 2  # in units of two intensity levels
_NEIGHBOR_COUNT = 4
_MAX_DISTANCE_RATIO = 0.4
_MIN_RADIUS = 12  # re-encoding can move a hash this far, so smaller distances are not informative
_DISTANCE_BLOCK_SIZE = 1 << 22  # distances in memory at a time


def _create_dct_basis() -> np.ndarray:
    """Return [pixels, frequencies], weighted by frequency to offset the 1/f spectrum of photos."""
    pairs = sorted(itertools.product(range(8), repeat=2), key=lambda uv: uv[0] ** 2 + uv[1] ** 2)
    angles = np.pi * (np.arange(THUMBNAIL_SIZE) + 0.5) / THUMBNAIL_SIZE
    columns = []
    for u, v in pairs[1 : _FREQUENCY_COUNT + 1]:  # the first is the mean
        pattern = np.outer(np.cos(u * angles), np.cos(v * angles)).ravel()
        columns.append(pattern * np.hypot(u, v) / np.linalg.norm(pattern))
    return np.stack(columns, axis=1)


def compute_perceptual_hashes(infos: Sequence[ImageInfo]) -> np.ndarray:
    """Return int8 [N, HASH_SIZE]. A flat or unreadable image gets zeros, which match nothing."""
    hashes, basis = np.zeros((len(infos), HASH_SIZE), np.int8), _create_dct_basis()
    for start in range(0, len(infos), _HASH_BATCH_SIZE):
        rows = slice(start, start + _HASH_BATCH_SIZE)
        pixels = create_rgb_thumbnails(infos[rows]).reshape(-1, 3, THUMBNAIL_SIZE**2)
        coefficients = _LUMA_WEIGHTS @ pixels @ basis
        contrast = np.linalg.norm(coefficients, axis=1, keepdims=True)
        structure = 127 * coefficients / np.maximum(contrast, _MIN_CONTRAST)
        color = pixels.mean(axis=2) / 2.01  # from 0 to 127
        hashes[rows] = np.hstack([structure, color]).round() * (contrast >= _MIN_CONTRAST)
    return hashes


def match_perceptual_hashes(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return a bool [N] mask of the `queries` that are copies of any of the `references`.

    A copy is close to its original, and much closer to it than to other references (Lowe's ratio
    test). Where many references look alike, as digits or frames from a fixed camera do, a new
    image is about equally close to all of them. The ratio is taken to the fourth nearest
    reference, so that an original may have two near-duplicates.
    """
    mask = np.zeros(len(queries), bool)
    references = references[references.any(axis=1)].astype(np.float32)
    if not len(references):
        return mask
    # |q - r|^2 = |q|^2 + [q, 1] . [-2r, |r|^2]. Every sum is an integer below 2^24, hence exact.
    reference_terms = np.vstack([-2 * references.T, np.square(references).sum(axis=1)])
    query_indices = np.flatnonzero(queries.any(axis=1))
    block_size = max(1, _DISTANCE_BLOCK_SIZE // len(references))
    for start in range(0, len(query_indices), block_size):
        indices = query_indices[start : start + block_size]
        block = queries[indices].astype(np.float32)
        partial_distances = np.hstack([block, np.ones_like(block[:, :1])]) @ reference_terms
        query_terms = np.square(block).sum(axis=1)
        is_close = partial_distances.min(axis=1) + query_terms <= _MAX_DISTANCE**2
        for row in np.flatnonzero(is_close):
            squared_distances = partial_distances[row] + query_terms[row]
            mask[indices[row]] = _is_copy(block[row], references, squared_distances)
    return mask


def _is_copy(query: np.ndarray, references: np.ndarray, squared_distances: np.ndarray) -> bool:
    """Apply the color test and the ratio test to the reference that is nearest to `query`."""
    nearest = squared_distances.argmin()
    color_difference = np.abs(query - references[nearest])[_FREQUENCY_COUNT:].max()
    radius = max(math.sqrt(squared_distances[nearest]) / _MAX_DISTANCE_RATIO, _MIN_RADIUS)
    neighbor_count = np.count_nonzero(squared_distances <= radius**2)
    is_distinct = neighbor_count < min(_NEIGHBOR_COUNT, len(references))
    return bool(color_difference <= _MAX_COLOR_DIFFERENCE and is_distinct)
