import random

import numpy as np
import paddle
import pytest
from helpers import create_random_pixels
from paddle.vision import transforms as paddle_transforms
from PIL import Image

import paddle_vit as pv
from paddle_vit.data.batches import get_epoch_order
from paddle_vit.data.transforms import apply_tutorial_transforms

IDENTITY_STATISTICS = (0, 0, 0), (1 / 255,) * 3
FULL_AUGMENTATION = pv.Augmentation(True, True, True, shift=0.2, colour=0.3, cutmix=0.5, cells=4)


def create_batches(augmentation=FULL_AUGMENTATION, **options):
    return pv.Batches(
        create_random_pixels(101),
        np.arange(101),
        IDENTITY_STATISTICS,
        50,
        2,
        augmentation,
        **options,
    )


def test_each_epoch_contains_each_image_once_and_flips_alternate():
    steps = list(create_batches(pv.Augmentation(flip=True)).prefetch(range(6)))
    assert sorted(np.concatenate([step["labels"] for step in steps[:3]])) == list(range(101))
    assert sorted(np.concatenate([step["views"] for step in steps])) == list(range(202))


@pytest.mark.parametrize("ranks", [2, 3])
def test_rank_shards_concatenate_to_the_full_batch(ranks):
    for step in range(3):
        shards = [create_batches(rank=rank, ranks=ranks)[step] for rank in range(ranks)]
        for name, expected in create_batches()[step].items():
            np.testing.assert_array_equal(
                np.concatenate([shard[name] for shard in shards]), expected
            )


def test_boxes_and_views_identify_the_source_of_each_pixel():
    batch = create_batches(pv.Augmentation(flip=True, cutmix=1, cells=8))[0]
    views = np.stack([create_random_pixels(101), create_random_pixels(101)[:, :, ::-1]], 1).reshape(
        -1, 8, 8, 3
    )
    boxes = batch["boxes"].reshape(-1, 8, 8, 1)
    expected = np.where(boxes, views[batch["other_views"]], views[batch["views"]])
    assert boxes.any()
    np.testing.assert_allclose(batch["images"].transpose(0, 2, 3, 1), expected, atol=1e-3)


def test_paddle_data_loader_yields_the_same_batches():
    loaded = list(paddle.io.DataLoader(create_batches(), batch_size=None))
    assert len(loaded) == 6
    np.testing.assert_array_equal(loaded[4]["images"], create_batches()[4]["images"])


def test_prefetch_propagates_errors():
    broken = create_batches()
    broken.pixels = broken.pixels[:3]
    with pytest.raises(IndexError):
        list(broken.prefetch(range(3)))


def test_tutorial_transforms_match_the_statistics_of_paddle_transforms():
    image = np.asarray(Image.fromarray(create_random_pixels(1, size=3)[0]).resize((16, 16)))
    kinds = "Brightness", "Saturation", "Contrast", "Hue"
    transforms = [getattr(paddle_transforms, f"{kind}Transform")(0.5) for kind in kinds]
    transforms += [
        paddle_transforms.RandomRotation(15, expand=True, fill=128),
        paddle_transforms.ColorJitter(*[0.5] * 4),
    ]
    reference = paddle_transforms.Compose(
        [
            pv.AutoTransforms([*transforms, paddle_transforms.Grayscale(3)]),
            paddle_transforms.RandomCrop(16),
        ]
    )
    random.seed(0)
    np.random.seed(0)
    expected = np.stack([np.asarray(reference(Image.fromarray(image))) for _ in range(3000)])
    actual = apply_tutorial_transforms(np.repeat(image[None], 3000, 0), np.random.default_rng(0))
    assert np.abs(actual.mean(0) - expected.mean(0)).mean() < 1.2
    assert np.abs(actual.std(0) - expected.std(0)).mean() < 1.5


@pytest.mark.parametrize("labels", [np.zeros(2), np.zeros(3, int), np.zeros((2, 2), int)])
def test_invalid_labels_are_rejected(labels):
    with pytest.raises(pv.UserError, match="2 integer labels"):
        pv.Split(create_random_pixels(2), labels)


def test_flips_are_uncorrelated_with_alternating_labels():
    labels, pixels = np.arange(2000) % 2, np.zeros((2000, 2, 2, 3), np.uint8)
    batch = pv.Batches(pixels, labels, IDENTITY_STATISTICS, 2000, 1, pv.Augmentation(flip=True))[0]
    assert abs(np.corrcoef(batch["labels"], batch["views"] % 2)[0, 1]) < 0.1


@pytest.mark.parametrize("seed", range(10))
def test_balance_samples_classes_and_images_proportionally(seed):
    rng = np.random.default_rng(seed)
    sizes, balance = rng.integers(1, 200, size=4), rng.choice([0.5, 1])
    labels = rng.permutation(np.repeat(np.arange(4), sizes))
    order = get_epoch_order(labels, balance, seed, 0)
    expected_counts = sizes ** (1 - balance) / (sizes ** (1 - balance)).sum() * len(labels)
    assert np.abs(np.bincount(labels[order]) - expected_counts).max() <= 1
    assert (
        np.abs(np.bincount(order, minlength=len(labels)) - (expected_counts / sizes)[labels]).max()
        <= 1
    )
    assert sorted(get_epoch_order(np.arange(60) % 3, balance, seed, 0)) == list(range(60))
