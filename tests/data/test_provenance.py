import json
import os
import shutil
import zlib

import numpy as np
import pytest
from helpers import create_random_pixels
from noise_files import PETS, write_noise_directory, write_noise_image
from PIL import Image

import paddle_vit as pv
from paddle_vit.data import builtin, factory
from paddle_vit.data.migration import split_as_format_1
from paddle_vit.data.provenance import (
    TrainingProvenance,
    get_evaluation_split,
    resplit_for_provenance,
)


def round_trip_json(provenance):
    return TrainingProvenance.from_dict(json.loads(json.dumps(provenance.to_dict())))


def get_evaluated_images(provenance, data):
    split = get_evaluation_split(data, provenance)
    return split.take(~provenance.contains(split))


def get_image_bytes(split):
    return {split[index][0].tobytes() for index in range(len(split))}


@pytest.mark.parametrize("seed", range(4))
def test_evaluation_excludes_every_training_image(tmp_path, seed):
    rng, provenance, trained = np.random.default_rng(seed), TrainingProvenance(), set()
    write_noise_directory(tmp_path, count=8)
    for run in range(4):
        data = resplit_for_provenance(pv.load_dataset(tmp_path), provenance)
        assert not get_image_bytes(data.test) & trained
        data = data.limited(rng.choice([None, 9]))
        provenance, trained = (
            round_trip_json(provenance.add_dataset(data)),
            trained | get_image_bytes(data.train),
        )
        for change in range(6):
            old = rng.choice(sorted(tmp_path.glob("*/*.png")))
            new = tmp_path / rng.choice(PETS) / f"{rng.integers(99)} {run} {change}.png"
            add, remove = lambda _, new: write_noise_image(new), lambda old, _: old.unlink()
            rng.choice([add, remove, shutil.move, shutil.copy])(old, new)
        whole = pv.load_dataset(tmp_path, whole=True)
        assert (
            get_image_bytes(get_evaluated_images(provenance, whole))
            == get_image_bytes(whole.test) - trained
        )
        assert (
            not get_image_bytes(get_evaluated_images(provenance, pv.load_dataset(tmp_path)))
            & trained
        )


def test_image_is_recognized_in_any_lossless_format(tmp_path):
    gray = create_random_pixels(1, 20)[0, ..., 0]
    exif = Image.Exif()
    exif[274] = 6
    image = Image.fromarray(gray)
    image.save(tmp_path / "a.png")
    image.convert("RGB").save(tmp_path / "b.bmp")
    image.convert("RGBA").save(tmp_path / "c.png", exif=exif)
    image.point(lambda level: level // 2).save(tmp_path / "other.png")
    (tmp_path / "unreadable.png").touch()
    array = pv.Split(gray[None], [0])
    files = pv.Split(np.array(sorted(tmp_path.iterdir())), range(5))
    provenance = TrainingProvenance().add_dataset(pv.Data(array, array, ["a"]))
    assert provenance.contains(files).tolist() == [True, True, True, False, False]


def test_digest_matches_the_stored_format():
    pixels = (np.arange(768).reshape(16, 16, 3) % 251).astype(np.uint8)
    assert pv.Split(pixels[None], [0]).get_digests()[0] == 0xFEFA50488AAD2A0A


def test_duplicates_and_near_duplicates_in_an_explicit_split_are_excluded(tmp_path):
    write_noise_directory(tmp_path / "train"), write_noise_directory(tmp_path / "val")
    shutil.copy(tmp_path / "train/cat/0.png", tmp_path / "val/cat/copy.png")
    Image.open(tmp_path / "train/cat/0.png").save(
        tmp_path / "val/cat/resaved.jpg", quality=99, subsampling=0
    )
    data = pv.load_dataset(tmp_path)
    assert (
        len(data.test) == 17
        and len(get_evaluated_images(TrainingProvenance().add_dataset(data), data)) == 15
    )
    assert resplit_for_provenance(data, TrainingProvenance().add_dataset(data)) is data


@pytest.fixture
def create_builtin(monkeypatch):
    """Register 300 random images as cifar100, and return a factory that shuffles them by seed."""
    images, labels = create_random_pixels(300, 32), np.arange(300) % 3

    def create_shuffled(seed):
        order = np.random.default_rng(seed).permutation(300)
        train, test = pv.Split(images[order], labels[order]), pv.Split(images[:9], labels[:9])
        return builtin.mark_as_builtin("cifar100", pv.Data(train, test, PETS))

    monkeypatch.setattr(factory, "_load_builtin", lambda name, allow_download: create_shuffled(9))
    return create_shuffled


def test_builtin_provenance_is_compact_and_order_independent(create_builtin):
    first, second = create_builtin(1), create_builtin(2)
    assert len(json.dumps(TrainingProvenance().add_dataset(first).to_dict())) < 100
    subset = first.split_holdout(100).limited(150)
    provenance = round_trip_json(TrainingProvenance().add_dataset(subset))
    assert subset.is_builtin and len(json.dumps(provenance.to_dict())) < 300
    assert get_image_bytes(second.train.take(provenance.contains(second.train))) == get_image_bytes(
        subset.train
    )
    assert not provenance.contains(subset.test).any()
    union = round_trip_json(provenance | TrainingProvenance().add_dataset(second))
    assert union.contains(first.train).all()
    assert not union.contains(first.test).any()  # although its images are duplicates


def test_images_exported_from_a_builtin_dataset_are_recognized(tmp_path, create_builtin):
    data = create_builtin(1)
    provenance = TrainingProvenance().add_dataset(data.split_holdout(100))
    for index in range(20):
        Image.fromarray(data.train.images[index]).save(tmp_path / f"{index:02}.png")
    files = pv.Split(np.array(sorted(tmp_path.iterdir())), range(20))
    assert 0 < provenance.contains(files).sum() < 20
    np.testing.assert_array_equal(provenance.contains(files), provenance.contains(data.train)[:20])


def test_missing_builtin_dataset_logs_a_warning(capsys):
    provenance = TrainingProvenance.from_format_1(
        {"data": "mine", "started_from": {"data": "cifar100"}}
    )
    assert not provenance.contains(pv.Split(create_random_pixels(2, 8), [0, 0])).any()
    assert not capsys.readouterr().err
    assert not provenance.contains(pv.Split(create_random_pixels(2, 32), [0, 0])).any()
    assert "cannot check" in capsys.readouterr().err


@pytest.mark.parametrize(
    "corruption",
    [
        {"digests": "AAAA"},
        {"perceptual_hashes": "AAAA"},
        {"named_sets": {"x": "all"}},
        {"named_sets": {"mnist": "AAAA"}},
    ],
)
def test_corrupt_provenance_is_rejected(corruption):
    with pytest.raises(pv.UserError, match="record of training images"):
        TrainingProvenance.from_dict(TrainingProvenance().to_dict() | corruption)


def create_format_1_provenance(directory):
    train = split_as_format_1(pv.load_dataset(directory)).train
    sizes = np.array([os.path.getsize(path) for path in train.images])
    checksum = zlib.crc32(sizes.tobytes() + train.labels.tobytes())  # as release 0.2.0 computed it
    return round_trip_json(
        TrainingProvenance.from_format_1({"data": directory.name, "files": checksum})
    )


def test_provenance_uses_the_stored_keys():
    stored = {
        "digests": "AQAAAAAAAAA=",
        "perceptual_hashes": "AQEB" * 10 + "AQE=",
        "named_sets": {"mnist": "all"},
        "old_folders": [["a", 7]],
    }
    provenance = TrainingProvenance(
        digests=(1).to_bytes(8, "little"),
        builtin_bitsets={"mnist": -1},
        format_1_directories=frozenset([("a", 7)]),
        perceptual_hashes=bytes([1] * 32),
    )
    assert TrainingProvenance.from_dict(stored) == provenance and provenance.to_dict() == stored


def test_format_1_split_is_reproduced(tmp_path):
    old = split_as_format_1(pv.load_dataset(write_noise_directory(tmp_path, PETS[:2], 10)))
    assert [name.replace("\\", "/") for name in old.test.names()] == [
        "cat/4.png",
        "cat/6.png",
        "dog/2.png",
        "dog/9.png",
    ]
    assert [name.replace("\\", "/") for name in old.split_holdout(2).test.names()] == [
        "cat/2.png",
        "dog/4.png",
    ]
    assert pv.load_dataset(tmp_path).test.names() == old.test.names()  # it has no duplicates


def test_format_1_weights_evaluate_their_holdout_in_a_moved_directory(tmp_path):
    provenance = create_format_1_provenance(write_noise_directory(tmp_path / "pets", count=10))
    moved = (tmp_path / "pets").rename(tmp_path / "moved")
    held_out = split_as_format_1(pv.load_dataset(moved)).test.names()
    for whole in True, False:
        assert (
            get_evaluated_images(provenance, pv.load_dataset(moved, whole=whole)).names()
            == held_out
        )
    assert not provenance.add_dataset(pv.load_dataset(moved)).format_1_directories


def test_format_1_weights_prevent_data_leakage_in_a_changed_directory(tmp_path, capsys):
    provenance = create_format_1_provenance(write_noise_directory(tmp_path / "pets"))
    write_noise_image(tmp_path / "pets/cat/new.png")
    assert not len(get_evaluated_images(provenance, pv.load_dataset(tmp_path / "pets", whole=True)))
    assert "it has changed" in capsys.readouterr().err
    assert (
        len(
            get_evaluated_images(
                provenance,
                pv.load_dataset(write_noise_directory(tmp_path / "other", count=6), whole=True),
            )
        )
        == 18
    )
    assert "cause data leakage" in capsys.readouterr().err
