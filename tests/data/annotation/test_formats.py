import csv

import numpy as np
import pytest
from annotation_files import get_labels_by_file, write_lines
from noise_files import PETS, write_noise_directory, write_noise_image

import paddle_vit as pv

NAMES = "橘色的猫", "牧羊犬", "猫头鹰"


@pytest.mark.parametrize("seed", range(12))
def test_list_is_read_in_any_encoding_and_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    suffix, separator = rng.choice(["_list.txt", ".txt"]), rng.choice([" ", "\t", "  "])
    prefix = rng.choice(["my pics/", "my pics\\", "./my pics/", ""])
    encoding = ["utf-8", "utf-8-sig", "gbk", "utf-16"][seed % 4]
    directory = tmp_path / rng.choice(["", "wrapper"])
    labels = {f"照片 {index}.png": index % 3 for index in rng.permutation(9)}
    for name in labels:
        write_noise_image(directory / "my pics" / name)
    rows = [f"{prefix}{name}{separator}{label}" for name, label in labels.items()]
    write_lines(directory / f"train{suffix}", [*rows[:8], ""], encoding)
    write_lines(directory / f"val{suffix}", rows[8:], encoding)
    names = [f"{k} {name}" for k, name in enumerate(NAMES)] if seed % 3 else NAMES
    write_lines(directory / rng.choice(["label.txt", "labels.txt"]), names, encoding)
    for source in tmp_path, directory / f"train{suffix}":
        data = pv.load_dataset(source)
        assert (data.classes, len(data.train)) == (NAMES, 8)
        actual = get_labels_by_file(data, data.train) | get_labels_by_file(data, data.test)
        assert actual == {name: NAMES[label] for name, label in labels.items()}


def test_lists_override_class_directories(tmp_path):
    write_lines(write_noise_directory(tmp_path) / "train.txt", ["cat/0.png 7", "cat/1.png 10"])
    data = pv.load_dataset(tmp_path, whole=True)
    assert (data.classes, len(data.train)) == (("7", "10"), 2)


def test_shuffled_list_or_table_matches_class_directories(tmp_path):
    directories = pv.load_dataset(write_noise_directory(tmp_path, count=11))
    rows = [(f"{name}/{i}.png", name) for i in range(10, -1, -1) for name in PETS]
    write_lines(tmp_path / "labels.txt", PETS)
    as_list = write_lines(
        tmp_path / "all.txt", [f"{path} {PETS.index(name)}" for path, name in rows]
    )
    for data in map(
        pv.load_dataset, [as_list, write_lines(tmp_path / "all.csv", map(",".join, rows))]
    ):
        assert data.classes == directories.classes
        for split, expected in (data.train, directories.train), (data.test, directories.test):
            assert (split.names(), list(split.labels)) == (expected.names(), list(expected.labels))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("cat/9.png 1", r"cat/9\.png is not in"),
        ("cat/1.png", "has no label"),
        ("cat/1.png 0 1", "several labels"),
        ("cat/0.png 1", "'dog', but 'cat' in row 1"),
        ("cat/1.png 3", "has no class 3"),
    ],
)
def test_invalid_list_row_is_reported(tmp_path, row, cause):
    write_lines(write_noise_directory(tmp_path, count=2) / "labels.txt", PETS)
    write_lines(tmp_path / "train_list.txt", ["cat/0.png 0", row, "dog/0.png 1"])
    with pytest.raises(pv.UserError, match=rf"train_list\.txt, row 2: .*{cause}"):
        pv.load_dataset(tmp_path)


@pytest.mark.parametrize("seed", range(16))
def test_table_is_read_in_any_encoding_and_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    write_noise_directory(tmp_path, ["train_images", "test_images"], 6)
    classes = [("=1+1", 'barn "owl", young', "× ÷"), NAMES][seed % 2]  # noqa: RUF001
    suffix = rng.choice([".png", ""])
    rows = [[f"{index}{suffix}", classes[index % 3], f"note {index}"] for index in range(6)]
    header = [rng.choice(["image_id", "File Name", "id"]), rng.choice(["label", "Class"]), "notes"]
    order = rng.permutation(3)
    rows = [[row[index] for index in order] for row in [header, *rows]]
    preamble = [["My photos"], []] if rng.random() < 0.5 else []
    path = tmp_path / rng.choice(["train.csv", "labels.csv", "pets.csv"])
    encoding = ["utf-8", "gbk", "utf-16", "utf-8-sig"][seed % 4]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=rng.choice([*",;\t"])).writerows(
            [*preamble, *rows, ["", "", ""]]
        )
    for source in tmp_path, path:
        data = pv.load_dataset(source, whole=True)
        assert get_labels_by_file(data, data.train) == {
            f"{i}.png": classes[i % 3] for i in range(6)
        }
        assert all("train_images" in name for name in data.train.names())


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["file,color,size", "0.png,red,big"], "which column holds the labels"),
        (["file,label", "0.png,cat", "1.png,cat;dog"], "row 3: .*several labels"),
        (["file,label", "0.png,cat", "1.png,cat dog", "2.png,dog"], "row 3: .*several labels"),
        (["file,label", "0.png,cat", "1.png,cat,dog"], "row 3: .*several labels"),
        (["file,label", "0.png,cat", "0.png,dog"], "row 3: .*only one label"),
        (["file,label", "0.png,cat", "1.png,"], "row 3: 1.png has no label"),
        (["file,label", "0.png,cat", "1.png,Cat."], "row 3: .*also spelled 'cat'"),
        (["file,label", "0.png,cat", "3.png,dog"], "row 3: 3.png is not in .*train_images"),
    ],
)
def test_invalid_table_is_reported(tmp_path, lines, cause):
    (
        write_noise_directory(tmp_path, ["train_images"], 3),
        write_noise_directory(tmp_path, ["test_images"], 4),
    )
    write_lines(tmp_path / "train.csv", lines)
    with pytest.raises(pv.UserError, match=cause):
        pv.load_dataset(tmp_path)


def test_splits_come_from_a_column_or_a_second_table(tmp_path):
    write_noise_directory(tmp_path, ["images"], 3)
    write_lines(tmp_path / "train.csv", ["file,label", "0.png,10", "1.png,2.0"])
    write_lines(tmp_path / "test.csv", ["file", "2.png"])
    assert "test.csv: its images have no labels" in pv.load_dataset(tmp_path).describe()
    write_lines(tmp_path / "val.csv", ["2.png,10"])
    rows = ["file,y,split", "0.png,10,train", "1.png,2,train", "2.png,10,valid"]
    for data in map(pv.load_dataset, [tmp_path, write_lines(tmp_path / "all.csv", rows)]):
        assert (data.classes, get_labels_by_file(data, data.test)) == (("2", "10"), {"2.png": "10"})


@pytest.mark.parametrize(
    ("name", "lines"),
    [("answers.csv", ["file,class", "cat/0.png,dog"]), ("labels.csv", ["ClassId,Name", "0,cat"])],
)
def test_other_table_next_to_class_directories_is_reported_as_skipped(tmp_path, name, lines):
    write_lines(write_noise_directory(tmp_path) / name, lines)
    data = pv.load_dataset(tmp_path)
    assert data.classes == PETS and name in data.describe()
