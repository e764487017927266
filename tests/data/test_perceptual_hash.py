"""Resized and re-encoded training images are excluded from scores; similar new images are not."""

import io
import tracemalloc

import numpy as np
import pytest
from helpers import create_random_classifier
from PIL import Image

import paddle_vit as pv
from paddle_vit.data import builtin
from paddle_vit.data.perceptual_hash import (
    HASH_SIZE,
    compute_perceptual_hashes,
    match_perceptual_hashes,
)
from paddle_vit.data.provenance import TrainingProvenance, resplit_for_provenance

CLASSES = "a", "b"


def create_photo(seed, size=(96, 72)):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_photos(directory, seeds, size=(96, 72), name="{}.png"):
    for seed in seeds:
        path = directory / CLASSES[seed % 2] / name.format(seed)
        path.parent.mkdir(parents=True, exist_ok=True)
        create_photo(seed, size).save(path)
    return directory


def compress_pixels(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=80)
    return np.asarray(Image.open(file))


def create_split(images):
    return pv.Split(np.array(images, np.uint8), np.arange(len(images)) % 2)


def create_provenance(split):
    return TrainingProvenance().add_dataset(pv.Data(split, split, CLASSES))


def load_trained_classifier(data, directory):
    classifier = create_random_classifier(classes=CLASSES)
    classifier.provenance = TrainingProvenance().add_dataset(data)
    classifier.save(directory / "weights.pdparams")
    return pv.load(directory / "weights.pdparams")


@pytest.mark.parametrize("name", ["{}.png", "renamed 9{}.jpg"])
def test_resized_directory_is_evaluated_on_its_original_holdout(tmp_path, name):
    data = pv.load_dataset(write_photos(tmp_path / "photos", range(30)))
    classifier = load_trained_classifier(data, tmp_path)
    write_photos(tmp_path / "resized", range(30, 32), (48, 48), name)  # these change the split
    resized = write_photos(tmp_path / "resized", range(30), (48, 48), name)
    for whole in (True, False):
        result = classifier.evaluate(pv.load_dataset(resized, whole=whole))
        assert (result.images, result.left_out) == (len(data.test) + 2, len(data.train))
    holdout = resplit_for_provenance(pv.load_dataset(resized), classifier.provenance).test
    assert len(holdout) and not classifier.provenance.contains(holdout).any()


def test_large_jpegs_opened_by_a_dataset_are_excluded(tmp_path):
    directory = write_photos(tmp_path / "photos", range(4), (1280, 1024), "{}.jpg")
    classifier = load_trained_classifier(pv.load_dataset(directory, whole=True), tmp_path)
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in directory.glob("*/*.jpg")]
    items = [(image, 0) for image in (*images, create_photo(99))]
    result = classifier.evaluate(pv.Data(items, items, CLASSES))
    assert (result.images, result.left_out) == (1, 4)


def test_reencoded_training_images_in_a_validation_directory_are_excluded(tmp_path):
    write_photos(tmp_path / "photos/train", range(10))
    write_photos(tmp_path / "photos/val", range(7, 15), name="{}.jpg")
    data = pv.load_dataset(tmp_path / "photos")
    result = load_trained_classifier(data, tmp_path).evaluate(data)
    assert (result.images, result.left_out) == (5, 3)


def test_copy_in_an_unchanged_holdout_excludes_only_that_image(tmp_path):
    data = pv.load_dataset(write_photos(tmp_path / "photos", range(20)))
    classifier = load_trained_classifier(data, tmp_path)
    classifier.provenance |= create_provenance(create_split([compress_pixels(data.test[0][0])]))
    result = classifier.evaluate(data)
    assert (result.images, result.left_out) == (len(data.test) - 1, 1)


def test_builtin_test_split_is_evaluated_whole():
    images = [np.asarray(create_photo(seed, (32, 32))) for seed in range(8)]
    split = create_split(images)
    provenance = create_provenance(create_split([compress_pixels(image) for image in images]))
    assert provenance.contains(split).all()
    data = builtin.mark_as_builtin("cifar100", pv.Data(split, split, CLASSES))
    assert not provenance.contains(data.test).any()


def create_flat_image(rng):
    return np.full((32, 32, 3), rng.integers(256, size=3) // 8 + 100)


def create_blank_frame(rng):
    return rng.integers(2, size=(32, 32, 3)) + 20


def create_fixed_camera_frame(rng):
    frame = np.array(create_photo(0, (32, 32))) // 2 + rng.integers(4, size=(32, 32, 3))
    frame[*rng.integers(32, size=2)] = 255  # a small defect
    return frame


def create_colored_square(rng):
    image = np.zeros((32, 32, 3))
    image[4:24, 8:28] = rng.integers(40, 256, size=3)
    return image


@pytest.mark.parametrize(
    "create_image",
    [create_flat_image, create_blank_frame, create_fixed_camera_frame, create_colored_square],
)
@pytest.mark.parametrize("train_count", [6, 300])
def test_new_images_that_resemble_training_images_are_evaluated(create_image, train_count):
    rng = np.random.default_rng(0)
    train = create_split([create_image(rng) for _ in range(train_count)])
    test = create_split([create_image(rng) for _ in range(200)])
    assert create_provenance(train).contains(test).mean() <= 0.05


def test_glyphs_are_distinguished_from_their_copies():
    images = builtin.generate_glyphs().train.images[:1500]
    provenance = create_provenance(create_split(images[:1200]))
    assert provenance.contains(create_split(images[1200:])).mean() <= 0.02
    copies = create_split([compress_pixels(image) for image in images[:50]])
    assert provenance.contains(copies).all()


def test_union_keeps_each_hash_with_its_digest():
    images = [np.asarray(create_photo(seed)) for seed in range(9)]
    first, second = (create_provenance(create_split(part)) for part in (images[:6], images[3:]))
    assert first | second == second | first == create_provenance(create_split(images))
    format_2 = TrainingProvenance(first.digests)
    assert format_2 | first == first | format_2 == first
    copies = create_split([compress_pixels(image) for image in images])
    assert (format_2 | second).contains(copies).tolist() == [False] * 3 + [True] * 6


def test_matching_uses_bounded_memory():
    references = np.random.default_rng(0).integers(-40, 40, (20_000, HASH_SIZE), np.int8)
    queries = np.vstack([references[:1000] + 1, references[:1000, ::-1]])
    tracemalloc.start()
    mask = match_perceptual_hashes(queries, references)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.tolist() == [True] * 1000 + [False] * 1000
    assert peak_bytes < 50e6  # all distances would take 160 MB


def test_hash_matches_the_stored_format():
    pixels = (np.arange(3072).reshape(32, 32, 3) ** 2 // 4001 % 251).astype(np.uint8)
    hashes = compute_perceptual_hashes(create_split([pixels]).get_image_infos())
    assert (
        hashes.tobytes().hex() == "04e7f6ffceff0c06f6c20aebedfefec4fcf71206ff010111da0422f6e6363536"
    )
