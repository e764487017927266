import numpy as np
import paddle
import pytest
from helpers import compute_reference_logits, create_random_checkpoint, create_random_pixels

import paddle_vit as pv
from paddle_vit.inference.checkpoint import Checkpoint
from paddle_vit.models import initialization, resample
from paddle_vit.models.builder import build_model, get_weights, set_weights


@pytest.mark.parametrize("is_cls_token", [True, False])
def test_plain_and_optimized_paths_match_the_numpy_reference(is_cls_token):
    checkpoint = create_random_checkpoint(is_cls_token=is_cls_token)
    classifier, pixels = pv.Classifier.from_checkpoint(checkpoint), create_random_pixels(5)
    images = np.float32((pixels / 255 - checkpoint.spec.mean) / checkpoint.spec.std).transpose(
        0, 3, 1, 2
    )
    expected = compute_reference_logits(checkpoint.weights, images, heads=2)
    np.testing.assert_allclose(classifier.model(paddle.to_tensor(images)), expected, atol=1e-4)
    np.testing.assert_allclose(classifier.logits(pixels), expected, atol=1e-4)


def test_the_tutorials_keys_and_size():
    state = pv.ViT(num_classes=100, head=12, mlp_hidden=384).state_dict()
    parts = "layer1", "msa.qkv", "msa.out", "layer2", "mlp.fc1", "mlp.fc2"
    layers = ["emb", "fc.0", "fc.1", *(f"encoder.{n}.{p}" for n in range(7) for p in parts)]
    keys = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
    assert set(state) == keys | {"cls_token", "pos_embedding"}
    assert sum(int(tensor.size) for tensor in state.values()) == 6_303_460


def test_patches_match_unfold():
    images = paddle.randn([2, 3, 8, 12])
    expected = paddle.nn.functional.unfold(images, 4, 4).transpose([0, 2, 1])
    np.testing.assert_array_equal(pv.Patches(4)(images), expected)


def test_mlp_dropout_ignores_the_dropout_argument():
    assert pv.TransformerEncoder(8, 8, head=2, dropout=0.5).mlp.dropout.p == 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pv.ViT(img_size=30), "patch=8 .* img_size=30"),
        (lambda: pv.ViT(hidden=50), "head=8 .* 50"),
        (lambda: pv.Patches(5)(paddle.zeros([1, 3, 8, 8])), "8x8 .* patch_size=5"),
        (lambda: pv.ViT(in_c=1, num_layers=1)(paddle.zeros([1, 3, 32, 32])), r"\[N, 1, 32, 32\]"),
    ],
)
def test_errors_name_the_invalid_size(call, message):
    with pytest.raises(pv.UserError, match=message):
        call()


@pytest.mark.parametrize("fault", ["missing", "extra", "shape"])
def test_mismatched_weights_name_the_key_and_change_nothing(fault):
    checkpoint, other = create_random_checkpoint(), create_random_checkpoint(seed=1).weights
    model, key = (
        build_model(checkpoint.spec, checkpoint.weights),
        "fc.1.bias" + "2" * (fault == "extra"),
    )
    other[key] = np.zeros(7, np.float32)
    if fault == "missing":
        del other[key]
    with pytest.raises(pv.UserError, match=key):
        set_weights(model, other)
    np.testing.assert_equal(get_weights(model), checkpoint.weights)


def compute_logits(spec, weights, pixels):
    return pv.Classifier.from_checkpoint(Checkpoint(spec, weights)).logits(pixels)


def test_renormalizing_preserves_the_logits():
    checkpoint, pixels = create_random_checkpoint(), create_random_pixels(3)
    renormalized = resample.renormalize_vit(
        checkpoint.spec, checkpoint.weights, (0.1, 0.7, 0.5), (0.5, 0.1, 0.9)
    )
    expected = compute_logits(checkpoint.spec, checkpoint.weights, pixels)
    np.testing.assert_allclose(compute_logits(*renormalized, pixels), expected, atol=1e-4)


def test_resizing_preserves_the_logits_of_uniform_patches():
    checkpoint, cells = create_random_checkpoint(), create_random_pixels(3, size=2)
    smaller = resample.resize_vit(checkpoint.spec, checkpoint.weights, 4)
    expected = compute_logits(checkpoint.spec, checkpoint.weights, cells.repeat(4, 1).repeat(4, 2))
    actual = compute_logits(*smaller, cells.repeat(2, 1).repeat(2, 2))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_local_heads_initially_attend_to_neighbors():
    checkpoint = create_random_checkpoint(img_size=16, patch=8, hidden=128, head=4)
    rng = np.random.default_rng(0)
    initialization.apply_scaled_init(checkpoint.weights, checkpoint.spec, rng)
    initialization.initialize_local_attention(checkpoint.weights, checkpoint.spec, rng)
    model, captured = build_model(checkpoint.spec, checkpoint.weights), []
    model.encoder[0].msa.attn_dropout.register_forward_pre_hook(lambda _, x: captured.append(x[0]))
    model(paddle.randn([8, 3, 16, 16]))
    center = 1 + 4 * 8 + 4
    targets = captured[0].numpy().mean(0)[:, center].argmax(1) - center
    assert targets.tolist() == [-9, -8, -7, -1]
