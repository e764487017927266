"""Named splits and groups."""

import numpy as np
import pytest
from annotation_files import get_pet, write_images, write_lines
from noise_files import PETS, write_noise_directory, write_noise_image

import paddle_vit as pv
from paddle_vit.data.sampling import merge_groups


@pytest.mark.parametrize("pattern", ["{split}/{pet}", "{pet}/{split}"])
def test_each_split_keeps_its_name(tmp_path, pattern):
    counts = {"train": 4, "valid": 2, "test": 3}
    for split, count in counts.items():
        write_noise_directory(tmp_path, [pattern.format(split=split, pet=p) for p in PETS], count)
    data = pv.load_dataset(tmp_path)
    assert (data.split_name, len(data.test)) == ("val", 6)
    assert "6 val images" in data.describe() and "--split test" in data.describe()
    for split, expected in ("test", "test"), ("valid", "val"), ("train", "train"):
        data = pv.load_dataset(tmp_path, split=split)
        assert (data.split_name, len(data.test)) == (expected, 3 * counts[split])
    assert pv.load_dataset(tmp_path).split_holdout(3).split_name == "held-out"


def test_a_missing_split_is_an_error(tmp_path):
    write_noise_directory(tmp_path / "val")
    assert pv.load_dataset(tmp_path / "val", whole=True).split_name == "val"
    assert pv.load_dataset(tmp_path / "val").split_name == "held-out"
    with pytest.raises(pv.UserError, match="no labeled test split"):
        pv.load_dataset(tmp_path, split="test")
    with pytest.raises(pv.UserError, match=r"split must be .*got 'best'"):
        pv.load_dataset(tmp_path, split="best")


@pytest.mark.parametrize("has_class_directories", [False, True])
@pytest.mark.parametrize("get_patient", [lambda index: index // 4, lambda index: index % 15])
def test_a_group_stays_in_one_split(tmp_path, has_class_directories, get_patient):
    indices = range(60)
    write_images(tmp_path / "images", indices, "{pet}/" * has_class_directories + "{index}.png")
    rows = [
        f"{i}.png,P{get_patient(i)}" + f",{get_pet(i)}" * (not has_class_directories)
        for i in indices
    ]
    header = "file,patient" + ",label" * (not has_class_directories)
    write_lines(tmp_path / "metadata.csv", [header, *rows])

    def get_patients(split):
        names = (name.replace("\\", "/").rpartition("/")[2] for name in split.names())
        return [get_patient(int(name.removesuffix(".png"))) for name in names]

    data = pv.load_dataset(tmp_path, group_column="patient")
    assert data.classes == PETS and 8 <= len(data.test) <= 16
    for divided in data, data.split_holdout(12):
        assert len(divided.test)
        assert set(get_patients(divided.train)).isdisjoint(get_patients(divided.test))
    patients, groups = get_patients(data.train), data.train.get_duplicate_groups()
    assert len(set(zip(patients, groups))) == len(set(patients)) == len(set(groups))


def test_unusable_groups_are_an_error(tmp_path):
    write_images(tmp_path / "images")
    rows = [f"{i}.png,{get_pet(i)},{i % 3}" for i in range(12)]
    write_lines(tmp_path / "labels.csv", ["file,label,site", *rows])
    with pytest.raises(pv.UserError, match="no group of --group-column can be held out"):
        pv.load_dataset(tmp_path, group_column="site")
    for source in tmp_path, write_noise_image(tmp_path / "plain/cat/1.png").parents[1]:
        with pytest.raises(pv.UserError, match="--group-column 'typo'"):
            pv.load_dataset(source, group_column="typo")


def test_duplicates_connect_groups():
    merged = merge_groups(np.array([0, 1, 1, 2, 2, 3, 4]), np.array([5, 5, 1, 1, 0, 0, 3]))
    assert merged.tolist() == [0, 0, 0, 0, 0, 0, 1]
