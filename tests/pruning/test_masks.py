import math
from fractions import Fraction

import numpy as np
import pytest
from paddle.incubate.asp import utils as asp

from paddle_vit.pruning import masks


def create_reference_mask(scores, percent):
    kept = np.ones(len(scores), bool)
    count = math.ceil(Fraction(len(scores) * int(percent), 100) - Fraction(1, 2))
    kept[sorted(range(len(scores)), key=lambda index: scores[index])[:count]] = False
    return kept


@pytest.mark.parametrize("seed", range(40))
def test_counts_are_exact_with_ties_and_short_banks(seed):
    rng = np.random.default_rng(seed)
    scores = np.float32(rng.integers(rng.choice([1, 3, 1000]), size=rng.integers(1, 50, 2)))
    percent, bank_size = rng.choice([0, 10, 50, 75, 90, 100]), int(rng.integers(2, 40))
    expected = create_reference_mask(scores.ravel(), percent)
    np.testing.assert_array_equal(
        masks.create_magnitude_mask(scores, percent / 100).ravel(), expected
    )
    global_masks = masks.create_global_masks({"a": scores[:1], "b": scores[1:]}, percent / 100)
    np.testing.assert_array_equal(np.vstack(list(global_masks.values())).ravel(), expected)
    mask = masks.create_bank_mask(scores, percent / 100, bank_size)
    for output in range(scores.shape[1]):
        for start in range(0, len(scores), bank_size):
            bank = slice(start, start + bank_size), output
            np.testing.assert_array_equal(mask[bank], create_reference_mask(scores[bank], percent))


@pytest.mark.parametrize(("pruned_count", "bank_size"), [(2, 4), (16, 32), (24, 32)])
def test_bank_masks_match_paddle_asp(pruned_count, bank_size):
    weight = np.random.default_rng(0).normal(size=(96, 10))
    expected = asp.get_mask_1d(weight.T, pruned_count, bank_size).T
    np.testing.assert_array_equal(
        masks.create_bank_mask(np.abs(weight), pruned_count / bank_size, bank_size), expected
    )


@pytest.mark.parametrize("seed", range(20))
def test_packing_round_trip(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 9, rng.choice([2, 4]))) < rng.choice([0, 0.5, 1])
    scale = rng.choice([1e-9, 1, 1e9])
    weights = {"w": np.float32(rng.normal(size=mask.shape) * mask * scale), "b": np.float32([0.1])}
    weights["w"].flat[0] = 0  # a kept zero is not a pruned weight
    unpacked, unpacked_masks = masks.unpack_weights(masks.pack_weights(weights, {"w": mask}))
    np.testing.assert_equal(unpacked_masks, {"w": mask})
    np.testing.assert_allclose(unpacked["w"], weights["w"], rtol=1e-3, atol=1e-7 * scale)
    assert unpacked["b"] == weights["b"]
