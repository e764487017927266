import dataclasses

import numpy as np
import pytest
from helpers import compute_reference_logits, create_random_checkpoint

import paddle_vit as pv
from paddle_vit.models.builder import build_model
from paddle_vit.models.resample import resize_images
from paddle_vit.models.vit import TransformerEncoder
from paddle_vit.pruning.structured import prune_structure

IMAGES = np.random.default_rng(0).standard_normal((200, 3, 8, 8), np.float32)
CALIBRATION_IMAGES, VALIDATION_IMAGES = IMAGES[:170], IMAGES[170:]


def measure_pruning_error(teacher, images=IMAGES, **changes):
    """Return the RMS logit error on held-out images, relative to the logits' standard deviation."""
    spec, target = teacher.spec, dataclasses.replace(teacher.spec, **changes)
    calibration, validation = np.split(images, [len(CALIBRATION_IMAGES)])
    weights = prune_structure(build_model(spec, teacher.weights), spec, calibration, target, 1)
    build_model(target, weights)  # rejects any key or shape that is not the target's
    expected = compute_reference_logits(teacher.weights, validation, spec.head)
    actual = compute_reference_logits(
        weights, resize_images(validation, target.img_size), target.head
    )
    return np.sqrt(np.square(actual - expected).mean() / expected.var(axis=0).mean())


@pytest.mark.parametrize("is_cls_token", [True, False])
def test_unused_mlp_units_are_pruned_first(is_cls_token):
    teacher = create_random_checkpoint(is_cls_token=is_cls_token)
    baseline_error = measure_pruning_error(teacher, mlp_hidden=8)
    for block in range(2):
        teacher.weights[f"encoder.{block}.mlp.fc2.weight"][np.arange(24) % 3 != 1] = 0
    assert measure_pruning_error(teacher, mlp_hidden=8) < min(0.03, baseline_error / 5)


def test_an_identity_block_is_removed_without_error():
    teacher = create_random_checkpoint(num_layers=3)
    for key in ("msa.out.weight", "msa.out.bias", "mlp.fc2.weight", "mlp.fc2.bias"):
        teacher.weights[f"encoder.1.{key}"] *= 0
    assert measure_pruning_error(teacher, num_layers=2) < 0.01


@pytest.mark.parametrize("heads", [2, 4])
def test_a_model_that_uses_half_its_width_and_heads_is_halved_without_error(heads):
    teacher = create_random_checkpoint(hidden=32, head=4)
    basis = np.random.default_rng(1).normal(size=(32, 15))
    basis = np.linalg.qr(basis - basis.mean(axis=0))[0]
    for key, weight in teacher.weights.items():
        if key.startswith(("emb", "pos", "cls")) or ".out." in key or ".fc2." in key:
            teacher.weights[key] = np.float32(weight @ basis @ basis.T)
    for block in range(2):
        teacher.weights[f"encoder.{block}.msa.qkv.weight"] *= 2  # so that attention matters
        if heads == 2:
            teacher.weights[f"encoder.{block}.msa.out.weight"].reshape(4, 8, 32)[[0, 2]] = 0
        else:  # every head stays, at half its size
            teacher.weights[f"encoder.{block}.msa.qkv.weight"][:, ::2] = 0
            teacher.weights[f"encoder.{block}.msa.qkv.bias"][::2] = 0
    assert measure_pruning_error(teacher, hidden=16, head=heads) < 0.05


def test_split_heads_and_a_coarser_grid_approximate_the_teacher():
    assert measure_pruning_error(create_random_checkpoint(), head=4) < 0.3
    teacher = create_random_checkpoint(patch=4, is_cls_token=False)
    smooth = resize_images(IMAGES[..., :2, :2], 8)
    assert measure_pruning_error(teacher, smooth, img_size=6, patch=3) < 0.3


@pytest.mark.parametrize(
    "changes", [{"num_layers": 3}, {"hidden": 32, "head": 4}, {"head": 1}, {"is_cls_token": False}]
)
def test_a_larger_or_incompatible_target_is_rejected(changes):
    with pytest.raises(pv.UserError, match="cannot be pruned"):
        measure_pruning_error(create_random_checkpoint(), **changes)


def test_a_modified_forward_pass_is_rejected(monkeypatch):
    def forward_post_norm(self, x, *_, **__):
        x = self.layer1(x + self.msa(x))
        return self.layer2(x + self.mlp(x))

    monkeypatch.setattr(TransformerEncoder, "forward", forward_post_norm)
    with pytest.raises(pv.UserError, match="built-in forward pass"):
        measure_pruning_error(create_random_checkpoint(), mlp_hidden=8)
