import numpy as np
import pytest
from helpers import create_random_checkpoint, create_random_pixels
from PIL import Image

import paddle_vit as pv
from paddle_vit.inference.checkpoint import Checkpoint
from paddle_vit.models.resample import renormalize_vit, resize_vit


def resize_plane(plane, size):
    return np.asarray(Image.fromarray(plane).resize((size, size), Image.Resampling.BICUBIC))


@pytest.mark.parametrize("is_cls_token", [True, False])
@pytest.mark.parametrize("patch", [3, 8])
def test_position_embeddings_are_resized_as_an_image(is_cls_token, patch):
    checkpoint = create_random_checkpoint(img_size=16, patch=4, is_cls_token=is_cls_token)
    _, weights = resize_vit(checkpoint.spec, checkpoint.weights, 4 * patch, patch)
    old, new = checkpoint.weights["pos_embedding"][0], weights["pos_embedding"][0]
    prefix_length = int(is_cls_token)
    np.testing.assert_array_equal(new[:prefix_length], old[:prefix_length])
    for before, after in zip(old[prefix_length:].T, new[prefix_length:].T):
        np.testing.assert_allclose(
            after, resize_plane(before.reshape(4, 4), patch).ravel(), atol=1e-5
        )


def test_smaller_patches_are_embedded_as_if_they_were_upsampled():
    checkpoint = create_random_checkpoint()
    _, weights = resize_vit(checkpoint.spec, checkpoint.weights, 4, 2)
    small = np.random.default_rng(0).normal(size=(3, 2, 2)).astype(np.float32)
    large = np.stack([resize_plane(plane, 4) for plane in small])
    expected = large.ravel() @ checkpoint.weights["emb.weight"]
    np.testing.assert_allclose(small.ravel() @ weights["emb.weight"], expected, atol=1e-5)


def test_renormalization_preserves_logits():
    checkpoint, pixels = create_random_checkpoint(), create_random_pixels(2)
    renormalized = Checkpoint(
        *renormalize_vit(checkpoint.spec, checkpoint.weights, (0.1, 0.6, 0.9), (1, 0.5, 2))
    )
    before, after = (
        pv.Classifier.from_checkpoint(c).logits(pixels) for c in (checkpoint, renormalized)
    )
    np.testing.assert_allclose(after, before, atol=1e-4)
