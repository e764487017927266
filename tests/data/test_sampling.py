import shutil

import numpy as np
import pytest
from helpers import create_random_pixels
from noise_files import write_noise_directory
from PIL import Image

import paddle_vit as pv
from paddle_vit.data import duplicates, sampling


def create_scene(rng, size=48):
    coarse = rng.integers(40, 200, (12, 12, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))


def vary_exposure(image, rng):
    exposed = image * rng.uniform(0.5, 1.2) + rng.normal(0, 2, image.shape)
    return exposed.clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("seed", range(30))
def test_groups_are_not_divided_and_every_class_keeps_training_images(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(rng.integers(1, 80), size=rng.integers(1, 120))
    labels = rng.integers(5, size=80)[groups]
    labels[0] = rng.integers(5)  # perhaps a duplicate under another label
    train_only_mask = rng.random(len(labels)) < 0.1
    for quotas in (
        sampling.get_default_quotas(labels),
        sampling.get_proportional_quotas(labels, rng.integers(len(labels))),
    ):
        holdout = sampling.select_holdout(labels, groups, quotas, train_only_mask)
        assert not set(groups[holdout]) & set(groups[~holdout | train_only_mask])
        assert set(labels[~holdout]) == set(labels)
        # Weights that trained on this split get the same one again.
        np.testing.assert_array_equal(
            sampling.select_holdout(labels, groups, quotas, ~holdout), holdout
        )


def test_holdout_is_stratified():
    split = pv.Split(create_random_pixels(208), np.repeat([0, 1], [200, 8]))
    data = pv.Data(split, split, ["common", "rare"]).split_holdout(50)
    assert np.bincount(data.test.labels).tolist() == [48, 2]


def test_duplicates_stay_in_one_split_and_label_conflicts_are_reported(tmp_path):
    for path in list(write_noise_directory(tmp_path, count=10).glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} - Copy"))
    shutil.copy(tmp_path / "cat/3.png", tmp_path / "dog/duplicate.png")
    data = pv.load_dataset(tmp_path)
    assert len(data.test) == 12 and not set(data.test.get_digests()) & set(data.train.get_digests())
    assert "conflicting labels: 1," in data.describe() and "duplicate.png" in data.describe()


def test_near_duplicates_stay_in_one_split(tmp_path):
    rng = np.random.default_rng(0)
    for scene_index in range(20):
        image, directory = create_scene(rng), tmp_path / "ab"[scene_index % 2]
        directory.mkdir(exist_ok=True)
        for exposure_index, size in enumerate((48, 48, 30)):
            exposed = Image.fromarray(vary_exposure(image, rng)).resize((size, size))
            exposed.save(directory / f"{scene_index}_{exposure_index}.jpg", quality=70)
    data = pv.load_dataset(tmp_path)
    train, test = ({n.split("_")[0] for n in split.names()} for split in (data.train, data.test))
    assert (len(train), len(test)) == (16, 4)
    holdout = data.split_holdout(12)
    assert len({name.split("_")[0] for name in holdout.test.names()}) == 4 == len(holdout.test) / 3


def test_near_duplicates_are_found_in_a_class_of_many_blocks(monkeypatch):
    monkeypatch.setattr(duplicates, "_COMPARISON_BLOCK_SIZE", 64)
    rng = np.random.default_rng(0)
    scenes = [create_scene(rng, 32) for _ in range(200)]
    images = np.stack([vary_exposure(image, rng) for image in scenes * 2])
    groups = pv.Split(images, np.zeros(400, int)).get_duplicate_groups()
    assert (groups[:200] == groups[200:]).mean() > 0.95 and np.bincount(groups).max() == 2


def test_shared_features_and_similarity_chains_form_no_large_group():
    rng = np.random.default_rng(0)
    shared_scene = create_scene(rng, 32)
    similar = [
        (0.9 * shared_scene + 0.1 * create_scene(rng, 32)).astype(np.uint8) for _ in range(60)
    ]
    assert len(set(pv.Split(np.stack(similar), np.zeros(60, int)).get_duplicate_groups())) == 60
    keyframes = [create_scene(rng, 32) for _ in range(30)]
    chain = [
        (1 - t) * a + t * b for a, b in zip(keyframes, keyframes[1:]) for t in (0, 0.25, 0.5, 0.75)
    ]
    groups = pv.Split(np.uint8(chain), np.zeros(len(chain), int)).get_duplicate_groups()
    assert np.bincount(groups).max() < 15
