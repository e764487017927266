import dataclasses

import numpy as np
import paddle
import pytest
from helpers import compute_reference_logits, create_random_checkpoint

from paddle_vit.models.builder import build_model
from paddle_vit.models.spec import ModelSpec
from paddle_vit.pruning import search
from paddle_vit.pruning.structured import prune_structure

IMAGES = np.random.default_rng(0).standard_normal((200, 3, 8, 8), np.float32)
CALIBRATION_IMAGES, VALIDATION_IMAGES = IMAGES[:170], IMAGES[170:]


def create_spec(grid_size, num_layers, num_heads, mlp_hidden):
    """Return the spec of a ViT with 4-pixel patches and 32 features per head."""
    sizes = {"num_layers": num_layers, "hidden": 32 * num_heads, "mlp_hidden": mlp_hidden}
    statistics = (0.5,) * 3, (0.25,) * 3
    return ModelSpec(
        ("a", "b"), *statistics, 4 * grid_size, patch=grid_size, head=num_heads, **sizes
    )


def count_multiplications(spec):
    """Count the multiplications of each matrix product, independently of `estimate_cost`."""
    tokens, width = spec.patch**2 + 1, spec.hidden
    count = spec.channels * spec.img_size**2 * width + width * len(spec.classes)
    for queries in [tokens] * (spec.num_layers - 1) + [1]:  # only the class token is classified
        count += tokens * width * 3 * width  # qkv
        count += 2 * queries * tokens * width  # attention scores and context
        count += queries * width * (width + 2 * spec.mlp_hidden)  # output projection and MLP
    return count


@pytest.mark.parametrize("seed", range(20))
def test_every_candidate_reduces_multiplications_by_the_speedup(seed):
    rng = np.random.default_rng(seed)
    num_heads, grid_size, num_layers, units = rng.integers([2, 3, 2, 1], [13, 15, 13, 30]).tolist()
    spec, speedup = create_spec(grid_size, num_layers, num_heads, 50 * units), rng.uniform(1.1, 4)
    grids = search.list_candidates(spec, speedup)
    assert grids
    for candidate in (candidate for grid in grids for candidate in grid.values()):
        assert count_multiplications(candidate) * speedup < count_multiplications(spec)
        assert (candidate.patch_size, candidate.hidden // candidate.head) == (4, 32)


def test_the_documented_result_for_the_shipped_architecture_is_a_candidate():
    finest_grid = search.list_candidates(create_spec(8, 7, 12, 384), speedup=2)[-1]
    assert finest_grid["width"] == create_spec(8, 7, 7, 368)


def test_resolution_loss_outweighs_recoverable_loss(monkeypatch):
    teacher = create_random_checkpoint()
    model = build_model(teacher.spec, teacher.weights)
    model.eval()
    coarse = dataclasses.replace(teacher.spec, img_size=4, patch=1)
    narrow = dataclasses.replace(teacher.spec, mlp_hidden=8)

    def prune_with_added_error(model, spec, inputs, target, threads):
        weights = prune_structure(model, spec, inputs, target, threads)
        weights["fc.1.bias"][0] += 0.7 * (target == narrow)  # about twice the coarse grid's error
        return weights

    monkeypatch.setattr(search, "prune_structure", prune_with_added_error)
    grids = [{"width": shape} for shape in (coarse, coarse, narrow)]  # the second does not improve
    monkeypatch.setattr(search, "list_candidates", lambda *_: grids)
    assert (
        search.search_architecture(
            model, teacher.spec, 2, CALIBRATION_IMAGES, VALIDATION_IMAGES, 1
        )[0]
        == narrow
    )
    monkeypatch.setattr(search, "_RECOVERABLE_FRACTION", 0)
    assert (
        search.search_architecture(
            model, teacher.spec, 2, CALIBRATION_IMAGES, VALIDATION_IMAGES, 1
        )[0]
        == coarse
    )


def test_the_search_removes_redundant_blocks():
    teacher = create_random_checkpoint(num_layers=4, mlp_hidden=16)
    for key, weight in teacher.weights.items():
        if key.startswith(("encoder.1", "encoder.2")) and (".out." in key or ".fc2." in key):
            weight *= 0
    model = build_model(teacher.spec, teacher.weights)
    model.eval()
    spec, weights = search.search_architecture(
        model, teacher.spec, 1.35, CALIBRATION_IMAGES, VALIDATION_IMAGES, 1
    )
    assert spec == dataclasses.replace(teacher.spec, num_layers=2)
    expected = model(paddle.to_tensor(VALIDATION_IMAGES)).numpy()
    np.testing.assert_allclose(
        compute_reference_logits(weights, VALIDATION_IMAGES, spec.head), expected, atol=0.01
    )
