import numpy as np
import paddle
import pytest
from helpers import create_random_classifier, create_random_pixels

import paddle_vit as pv


def create_patch_images(count, class_count, rng):
    """Return noise images in which one of 16 patches is red, green or gray, by class."""
    pixels = rng.integers(96, 160, (count, 8, 8, 3), dtype=np.uint8)
    labels, patch_indices = rng.integers(class_count, size=count), rng.integers(16, size=count)
    for image, label, patch_index in zip(pixels, labels, patch_indices):
        fill_patch(image, patch_index, [(255, 0, 0), (0, 255, 0), 128][label])
    return pixels, labels, patch_indices


def fill_patch(image, patch_index, color):
    row, column = divmod(patch_index, 4)
    image[2 * row : 2 * row + 2, 2 * column : 2 * column + 2] = color
    return image


@pytest.mark.parametrize("is_cls_token", [True, False])
def test_occluding_the_salient_patch_lowers_accuracy_more_than_a_random_patch(is_cls_token):
    classifier = create_random_classifier(classes="abc", patch=4, seed=1, is_cls_token=is_cls_token)
    model, rng = classifier.model, np.random.default_rng(0)
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    for _ in range(60):
        pixels, labels, _ = create_patch_images(32, 3, rng)
        logits = model(paddle.to_tensor(classifier.normalize(pixels)))
        paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(labels)).backward()
        optimizer.step()
        optimizer.clear_grad()

    def compute_occluded_accuracy(patch_indices):
        occluded = [
            fill_patch(image.copy(), patch_index, 128)
            for image, patch_index in zip(pixels, patch_indices)
        ]
        return np.mean(classifier.logits(occluded).argmax(axis=1) == labels)

    pixels, labels, patch_indices = create_patch_images(20, 2, rng)
    salient_indices = np.array([classifier.attention(image).argmax() for image in pixels])
    assert (salient_indices == patch_indices).mean() >= 0.6  # by chance, 1 in 16
    assert compute_occluded_accuracy(salient_indices) < 0.5 * compute_occluded_accuracy(
        rng.integers(16, size=20)
    )


def test_saliency_does_not_modify_the_model():
    classifier, image = create_random_classifier(), create_random_pixels(1)[0]
    expected = classifier.attention(image)
    assert expected.shape == (2, 2) and expected.sum() == pytest.approx(1)
    assert all(parameter.grad is None for parameter in classifier.model.parameters())
    classifier.model.train()
    for suffix in ("weight", ""):
        frozen = [p for key, p in classifier.model.named_parameters() if key.endswith(suffix)]
        for parameter in frozen:
            parameter.stop_gradient = True
        with paddle.no_grad():
            np.testing.assert_allclose(classifier.attention(image), expected, atol=1e-6)
        assert all(parameter.stop_gradient for parameter in frozen)
    assert classifier.model.training and classifier.to_checkpoint().spec.model == "vit"


def test_gradients_match_a_reference_layer_norm(monkeypatch):
    def compute_reference_layer_norm(norm, x):
        std = paddle.sqrt(x.var(-1, unbiased=False, keepdim=True) + 1e-5)
        return (x - x.mean(-1, keepdim=True)) / std * norm.weight + norm.bias

    classifier, image = create_random_classifier(), create_random_pixels(1)[0]
    actual = classifier.attention(image)
    monkeypatch.setattr(paddle.nn.LayerNorm, "forward", compute_reference_layer_norm)
    np.testing.assert_allclose(actual, classifier.attention(image), atol=1e-4)


def test_a_convnet_has_no_attention():
    with pytest.raises(pv.UserError, match="no attention"):
        create_random_classifier(model="cnn").attention(create_random_pixels(1)[0])
