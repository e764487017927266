"""Computing and packing masks, with numpy only. In a mask, True marks a kept weight.

The packed format stores the kept values in 16 bits, and the mask in one bit per weight.
"""

import math
import numbers
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from paddle_vit.errors import UserError

type Arrays = dict[str, np.ndarray]


def check_sparsity(sparsity: float, bank_size: int | None) -> None:
    if not isinstance(sparsity, numbers.Real) or not 0 <= sparsity <= 1:
        raise UserError(f"sparsity must be a fraction from 0 to 1, not {sparsity!r}")
    if bank_size is not None and (not isinstance(bank_size, numbers.Integral) or bank_size < 2):
        raise UserError(f"bank_size must be an integer of at least 2, not {bank_size!r}")


def reshape_to_matrix(weight: np.ndarray) -> np.ndarray:
    """Return a Linear or Conv2D weight, or its mask, as [in_features, out_features]."""
    return weight if weight.ndim == 2 else weight.reshape(len(weight), -1).T


def normalize_qkv_scores(scores: np.ndarray, column_slices: Sequence[slice]) -> None:
    """Scale each of the `column_slices` of `scores` to their median norm, in place.

    Queries, keys and values can be rescaled against other weights without changing the model, so
    their relative scale does not indicate importance.
    """
    norms = [float(np.linalg.norm(scores[:, columns])) for columns in column_slices]
    for columns, norm in zip(column_slices, norms):
        scores[:, columns] *= statistics.median(norms) / norm if norm else 1


def _create_row_mask(scores: np.ndarray, sparsity: float) -> np.ndarray:
    """Prune the lowest `sparsity` of each row of `scores`. In a tie, lower indices are pruned."""
    pruned_count = int(np.ceil(scores.shape[1] * sparsity - 0.5 - 1e-9))  # rounds half down
    if pruned_count == 0:
        return np.ones(scores.shape, bool)
    threshold = np.partition(scores, pruned_count - 1, axis=1)[:, pruned_count - 1 : pruned_count]
    mask = scores > threshold
    ties_to_keep = scores.shape[1] - pruned_count - mask.sum(axis=1)
    if (rows := np.flatnonzero(ties_to_keep)).size:
        ties = scores[rows] == threshold[rows]
        rank_from_end = np.cumsum(ties[:, ::-1], axis=1)[:, ::-1]
        mask[rows] |= ties & (rank_from_end <= ties_to_keep[rows, None])
    return mask


def create_magnitude_mask(scores: np.ndarray, sparsity: float) -> np.ndarray:
    return _create_row_mask(scores.reshape(1, -1), sparsity).reshape(scores.shape)


def create_bank_mask(scores: np.ndarray, sparsity: float, bank_size: int) -> np.ndarray:
    """Return a bank-balanced mask (Cao et al., 2019) for `scores` [in_features, out_features].

    Each output's inputs are split into banks, and every bank, including a shorter last one, is
    pruned to `sparsity`.
    """
    matrix = scores.T
    full_width = matrix.shape[1] - matrix.shape[1] % bank_size
    parts = []
    if full_width:
        banks = matrix[:, :full_width].reshape(-1, bank_size)
        parts.append(_create_row_mask(banks, sparsity).reshape(len(matrix), full_width))
    parts.append(_create_row_mask(matrix[:, full_width:], sparsity))
    return np.ascontiguousarray(np.hstack(parts).T)


def create_global_masks(scores: Mapping[str, np.ndarray], sparsity: float) -> Arrays:
    """Return a mask for each layer's `scores`, with one threshold for all layers."""
    mask = create_magnitude_mask(np.concatenate([s.ravel() for s in scores.values()]), sparsity)
    parts = np.split(mask, np.cumsum([s.size for s in scores.values()])[:-1])
    return {key: part.reshape(s.shape) for (key, s), part in zip(scores.items(), parts)}


def pack_mask(mask: np.ndarray) -> np.ndarray:
    return np.packbits(mask.ravel())


def unpack_mask(bits: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    size = math.prod(shape)
    byte_count = math.ceil(size / 8)
    if bits.dtype != np.uint8 or bits.shape != (byte_count,):
        raise UserError(
            f"a packed mask is {bits.dtype} {list(bits.shape)}; "
            f"expected uint8 [{byte_count}] for a weight of shape {list(shape)}"
        )
    return np.unpackbits(bits, count=size).astype(bool).reshape(shape)


def _cast_for_storage(values: np.ndarray) -> np.ndarray:
    """Cast to float16, or to float32 if float16 would overflow or underflow."""
    largest = np.abs(values).max(initial=0)
    return values.astype(np.float16 if largest == 0 or 1e-3 < largest < 6e4 else np.float32)


def pack_weights(weights: Mapping[str, np.ndarray], masks: Mapping[str, np.ndarray]) -> Arrays:
    """Return the packed arrays. Vectors (biases, norms, running statistics) keep their dtype."""
    arrays = {}
    for key, weight in weights.items():
        if key in masks:
            arrays[key] = _cast_for_storage(weight[masks[key]])
            arrays[f"{key}:mask"] = pack_mask(masks[key])
            arrays[f"{key}:shape"] = np.array(weight.shape, np.int64)
        else:
            arrays[key] = _cast_for_storage(weight) if weight.ndim > 1 else weight
    return arrays


def unpack_weights(arrays: Mapping[str, np.ndarray]) -> tuple[Arrays, Arrays]:
    """Return the float32 weights and their masks."""
    weights = {key: value.astype(np.float32) for key, value in arrays.items() if ":" not in key}
    masks = {}
    for key, values in weights.items():
        if f"{key}:mask" in arrays:
            masks[key] = unpack_mask(arrays[f"{key}:mask"], arrays[f"{key}:shape"].tolist())
            weights[key] = np.zeros(masks[key].shape, np.float32)
            weights[key][masks[key]] = values
    return weights, masks
