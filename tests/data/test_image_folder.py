import os

import numpy as np
import pytest
from helpers import write_image_directory
from noise_files import PETS, create_symlink, write_noise_directory, write_noise_image

import paddle_vit as pv
from paddle_vit.data.scanning import find_images


def summarize_dataset(data):
    return data.classes, len(data.train), len(data.test)


@pytest.mark.parametrize("unassigned", ["train/preview.png", "val/preview.png", "preview.png"])
def test_unassigned_image_is_reported_and_skipped(tmp_path, unassigned):
    (
        write_noise_directory(tmp_path / "train"),
        write_noise_directory(tmp_path / "val", count=2),
        write_noise_image(tmp_path / unassigned),
    )
    data = pv.load_dataset(tmp_path)
    assert summarize_dataset(data) == (PETS, 15, 6)
    assert f"{tmp_path / unassigned}: not in a class directory" in data.describe()


@pytest.mark.parametrize(
    ("train", "test", "unlabeled"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("training_set", "test_set", "single_prediction"),
        ("pets-main/data/train", "pets-main/data/eval", "pets-main/data/test/unknown"),
        ("TrainData/images", "Validation Data/images", "test1"),
        ("training/train", "training/val", "training/test"),
        ("训练集", "验证集", "测试集"),
        ("train", None, "test1"),
        ("train", None, "val/images"),
    ],
)
def test_splits_are_detected_by_name(tmp_path, train, test, unlabeled):
    write_noise_directory(tmp_path / train), write_noise_directory(tmp_path / unlabeled, [""], 2)
    if test:
        write_noise_directory(tmp_path / test, count=2)
    data = pv.load_dataset(tmp_path)
    assert summarize_dataset(data) == ((PETS, 15, 6) if test else (PETS, 12, 3))
    ((path, reason),) = data.skipped
    assert (tmp_path / unlabeled).is_relative_to(path) and "no labels" in reason


def test_unused_annotation_file_is_reported(tmp_path):
    write_noise_directory(tmp_path / "train"), write_noise_directory(tmp_path / "val", ["images"])
    (tmp_path / "val/val_annotations.txt").write_bytes(b"0.png\tlion\t0\t0\t9\t9\n")
    assert (
        "val_annotations.txt: its labels are not the names" in pv.load_dataset(tmp_path).describe()
    )


def test_split_directories_inside_class_directories(tmp_path):
    for name in PETS:
        (
            write_noise_directory(tmp_path / name, ["train"], 4),
            write_noise_directory(tmp_path / name, ["test"], 3),
        )
    assert summarize_dataset(pv.load_dataset(tmp_path)) == (PETS, 12, 9)


@pytest.mark.parametrize(
    "directories",
    [["bullet_train", "freight_train"], ["test_tube", "toy_train"], ["a/x", "a/y", "b/x", "b/y"]],
)
def test_classes_that_resemble_splits(tmp_path, directories):
    expected = tuple(sorted({directory.split("/")[0] for directory in directories}))
    assert pv.load_dataset(write_noise_directory(tmp_path, directories, 2)).classes == expected


@pytest.mark.parametrize(
    "directories",
    [
        ["train", "test"],
        ["train/steam", "train/diesel", "bus"],
        ["pets/train/cat", "pets/train/dog", "docs"],
        [f"{part}/{pet}" for part in ("learn", "check") for pet in PETS],
    ],
)
def test_ambiguous_layout_error_suggests_a_valid_layout(tmp_path, directories):
    with pytest.raises(
        pv.UserError, match=r"ambiguous.*move them into.*pass the dataset directory"
    ):
        pv.load_dataset(write_noise_directory(tmp_path / "a", directories, 2))
    write_noise_directory(tmp_path / "b/train", directories, 2)
    assert set(pv.load_dataset(tmp_path / "b").classes) == {f.split("/")[0] for f in directories}


def test_unknown_suffixes_are_detected_or_reported(tmp_path):
    (
        write_noise_directory(tmp_path, ["cat"], suffix=""),
        write_noise_directory(tmp_path, ["dog"], suffix=".mpo"),
    )
    (tmp_path / "owl").mkdir()
    (tmp_path / "owl/scan.dcm").write_bytes(b"other")
    (tmp_path / "cat/clip.mp4").write_bytes(b"other")
    data = pv.load_dataset(tmp_path)
    assert summarize_dataset(data) == (("cat", "dog"), 8, 2)
    assert {os.path.basename(path) for path, _ in data.skipped} == {"owl", "clip.mp4"}


def test_links_count_each_file_once(tmp_path):
    pets = write_noise_directory(tmp_path / "pets")
    for name in PETS:
        for other in (*PETS, ".."):
            create_symlink(pets / name / f"to {other}x", pets / other)
    create_symlink(pets / "cat/also.png", pets / "dog/0.png")
    create_symlink(pets / "alias", pets / "owl")
    create_symlink(pets / "owl/outside.png", write_noise_image(tmp_path / ".store/1.png"))
    data = pv.load_dataset(pets, whole=True)
    assert (data.classes, np.bincount(data.train.labels).tolist()) == (PETS, [5, 5, 6])
    assert str((pets / "dog/0.png").resolve()) in dict(data.skipped)[str(pets / "cat/also.png")]
    assert len(list(find_images(pets))) == 16


def test_splits_may_link_into_one_directory(tmp_path):
    for index, name in enumerate(["train/a", "train/b", "val/a", "val/b"]):
        (tmp_path / name).mkdir(parents=True)
        create_symlink(tmp_path / name / "1.png", write_noise_image(tmp_path / f"all/{index}.png"))
    assert summarize_dataset(pv.load_dataset(tmp_path)) == (("a", "b"), 2, 2)


def test_metadata_files_are_ignored_and_a_test_split_is_created(tmp_path):
    write_image_directory(tmp_path, {"b": 10, "a": 5, "lone": 1})
    write_image_directory(
        tmp_path, {".ipynb_checkpoints": 1, "__MACOSX": 1, "a/.ipynb_checkpoints": 1}
    )
    for name in ("README.md", "a/._0.png", "a/.DS_Store", "b/Thumbs.db", "b/README"):
        (tmp_path / name).write_text("metadata")
    data = pv.load_dataset(tmp_path)
    assert data.classes == ("a", "b", "lone")
    assert np.bincount(data.train.labels).tolist() == [4, 8, 1]
    assert np.bincount(data.test.labels).tolist() == [1, 2]
    assert not set(data.train.images) & set(data.test.images)
    assert list(data.test.images) == list(pv.load_dataset(tmp_path).test.images)


@pytest.mark.parametrize("test_name", ["val", "Valid", "TEST"])
def test_explicit_splits_share_label_indices(tmp_path, test_name):
    write_image_directory(tmp_path / "Train", {"a": 2, "b": 2, "c": 2})
    write_image_directory(tmp_path / test_name, {"a": 1, "c": 1})
    assert pv.load_dataset(tmp_path).test.labels.tolist() == [0, 2]
    write_image_directory(tmp_path / test_name, {"unknown_class": 1})
    with pytest.raises(pv.UserError, match="unknown_class"):
        pv.load_dataset(tmp_path)


def test_class_named_train_is_kept_and_unlabeled_test_directory_is_skipped(tmp_path):
    write_image_directory(tmp_path / "a", {"bus": 2, "test": 2, "train": 2})
    assert pv.load_dataset(tmp_path / "a").classes == ("bus", "test", "train")
    write_image_directory(tmp_path / "b", {"train/cat": 2, "train/dog": 2, "test": 5})
    data = pv.load_dataset(tmp_path / "b")
    assert (data.classes, len(data.test)) == (("cat", "dog"), 2)
