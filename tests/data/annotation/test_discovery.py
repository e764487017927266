"""Layouts of public datasets, and the choice between annotation files and directories."""

import json

import numpy as np
import pytest
from annotation_files import (
    ALL,
    EVALUATION,
    TRAINING,
    assert_pets,
    get_labels_by_file,
    get_pet,
    write_images,
    write_lines,
    write_rows,
)
from noise_files import PETS, write_noise_image

import paddle_vit as pv

INDICES = "0", "1", "2"
CLASS_PATTERN = "{pet}/{index}.png"


def load_whole(source, **options):
    return pv.load_dataset(source, whole=True, **options)


def test_lists_with_a_prefix_override_split_directories(tmp_path):
    for name, indices in ("train", TRAINING), ("test", EVALUATION), ("other", range(20, 23)):
        write_images(tmp_path / name, indices)
        write_rows(tmp_path / f"label_list_{name}.txt", name + "/{index}.png {label}", indices)
    for source in tmp_path, tmp_path / "label_list_train.txt":
        assert_pets(load_whole(source), "test", INDICES)
    assert "label_list_other.txt" in load_whole(tmp_path).describe()


def test_lists_in_an_annotation_directory_never_resolve_to_masks(tmp_path):
    write_images(tmp_path / "images"), write_images(tmp_path / "annotations/trimaps")
    for name, indices in ("trainval", TRAINING), ("test", EVALUATION), ("list", ALL):
        write_rows(tmp_path / f"annotations/{name}.txt", "{index} {label} 1 {label}", indices)
    for source in tmp_path, tmp_path / "annotations/trainval.txt":
        data = load_whole(source)
        assert_pets(data, "test", INDICES)
        assert not any("trimaps" in path for path in [*data.train.images, *data.test.images])
    (tmp_path / "images/4.png").unlink()
    with pytest.raises(pv.UserError, match=r"trainval\.txt, row 5: 4 is not in"):
        load_whole(tmp_path)


def test_images_in_archive_parts_take_their_labels_from_the_table(tmp_path):
    write_images(tmp_path / "images_part_1", range(6))
    write_images(tmp_path / "images_part_2", range(6, 12))
    write_rows(tmp_path / "metadata.csv", "L{index},{index},{pet}", ALL, "lesion_id,image_id,label")
    assert_pets(load_whole(tmp_path))


@pytest.mark.parametrize(
    ("name", "header", "pattern"),
    [
        ("metadata.csv", "file_name,label", "{index}.png,{pet}"),
        ("metadata.jsonl", None, '{{"file_name": "{index}.png", "label": "{pet}"}}'),
        ("_classes.csv", "filename, cat, dog, owl", "{index}.png, {one_hot}"),
    ],
)
def test_each_split_directory_may_hold_its_annotation_file(tmp_path, name, header, pattern):
    write_rows(write_images(tmp_path / "single/train") / name, pattern, ALL, header)
    assert_pets(load_whole(tmp_path / "single"))
    for split, indices in ("train", TRAINING), ("valid", EVALUATION):
        write_rows(write_images(tmp_path / "two" / split, indices) / name, pattern, indices, header)
    assert_pets(load_whole(tmp_path / "two"), "val")


def test_one_hot_ground_truth_with_image_ids(tmp_path):
    for split, indices in ("Training", TRAINING), ("Validation", EVALUATION):
        write_images(tmp_path / f"Task3_{split}_Input", indices)
        path = tmp_path / f"Task3_{split}_GroundTruth.csv"
        write_rows(path, "{index},{one_hot}", indices, "image,cat,dog,owl")
    assert_pets(load_whole(tmp_path), "val")


@pytest.mark.parametrize(
    "prefix", ["/data/upload/1/", "C:\\Users\\me\\photos\\", "https://example.org/bucket/"]
)
def test_paths_from_another_machine_resolve_by_suffix(tmp_path, prefix):
    write_images(tmp_path / "upload/1")
    pattern = "{index},1,{pet},{index}," + prefix + "{index}.png,2.5"
    header = "annotation_id,annotator,choice,id,image,lead_time"
    write_rows(tmp_path / "project-1-export.csv", pattern, ALL, header)
    assert_pets(load_whole(tmp_path))


def test_a_missing_file_is_not_replaced_by_one_of_another_directory(tmp_path):
    write_images(tmp_path / "train"), write_images(tmp_path / "a", [0]), (tmp_path / "b").mkdir()
    write_rows(tmp_path / "train.txt", "train/{index}.png {label}")
    for path in "val/1.png", "b/0.png":
        write_lines(tmp_path / "val.txt", [f"{path} 1"])
        with pytest.raises(pv.UserError, match=rf"val\.txt, row 1: {path} is not in"):
            load_whole(tmp_path)


def test_paths_may_omit_the_directory_of_their_label(tmp_path):
    write_images(tmp_path / "images/cat"), write_images(tmp_path / "images/dog", range(3))
    write_lines(tmp_path / "labels.csv", ["file,label", "5.png,cat", "6.png,cat", "0.png,dog"])
    names = [name.replace("\\", "/") for name in load_whole(tmp_path).train.names()]
    assert names == ["images/cat/5.png", "images/cat/6.png", "images/dog/0.png"]


def test_a_test_table_with_only_metadata_is_unlabeled(tmp_path):
    write_images(tmp_path / "train"), write_images(tmp_path / "test", [20, 21])
    write_rows(tmp_path / "train.csv", "{index},P{index},4,{pet}", ALL, "image,patient,age,target")
    write_rows(tmp_path / "test.csv", "{index},P{index},4", [20, 21], "image,patient,age")
    data = load_whole(tmp_path)
    assert_pets(data)
    assert "test.csv: its images have no labels" in data.describe()


@pytest.mark.parametrize("has_directories", [False, True])
def test_one_table_covers_train_and_test_directories(tmp_path, has_directories):
    write_images(tmp_path / "train", TRAINING), write_images(tmp_path / "test", EVALUATION)
    rows = [
        f"{('test/' if i in EVALUATION else 'train/') * has_directories}{i}.png,{get_pet(i)}"
        for i in ALL
    ]
    write_lines(tmp_path / "labels.csv", ["file,label", *rows])
    assert_pets(load_whole(tmp_path), "test")


@pytest.mark.parametrize("names", [("meta/train", "meta/test"), ("TrainImages", "TestImages")])
def test_lists_of_paths_split_class_directories(tmp_path, names):
    write_images(tmp_path / "images", ALL, CLASS_PATTERN)
    train, test = (tmp_path / f"{name}.txt" for name in names)
    write_rows(train, "{pet}/{index}", TRAINING), write_rows(test, "{pet}/{index}", EVALUATION)
    (train.parent / "train.json").write_text(json.dumps([f"{get_pet(i)}/{i}" for i in TRAINING]))
    for source in tmp_path, train:
        assert_pets(load_whole(source), "test")
    train.unlink()  # the images that no list names are the training split
    assert_pets(load_whole(tmp_path), "test")


def test_lists_of_paths_split_a_table(tmp_path):
    write_rows(write_images(tmp_path / "images").parent / "labels.csv", "{index}.png,{pet}")
    write_rows(tmp_path / "splits/train.txt", "{index}.png", TRAINING)
    write_rows(tmp_path / "splits/val.txt", "{index}.png", EVALUATION)
    assert_pets(load_whole(tmp_path), "val")


def test_a_split_file_is_joined_by_image_id(tmp_path):
    write_images(tmp_path / "images", ALL, CLASS_PATTERN)
    write_rows(tmp_path / "images.txt", "{index} {pet}/{index}.png")
    write_rows(tmp_path / "image_class_labels.txt", "{index} {label}")
    write_lines(tmp_path / "train_test_split.txt", [f"{i} {int(i in TRAINING)}" for i in ALL])
    assert_pets(load_whole(tmp_path), "test")


def test_a_list_labels_the_validation_directory_of_class_directories(tmp_path):
    write_images(tmp_path / "train", TRAINING, CLASS_PATTERN)
    write_images(tmp_path / "val/images", EVALUATION)
    pattern = "{index}.png\t{pet}\t0\t{index}\t9\t9"
    write_rows(tmp_path / "val/val_annotations.txt", pattern, EVALUATION)
    assert_pets(load_whole(tmp_path), "val")


@pytest.mark.parametrize("name", ["info.csv", "export.json"])
def test_a_file_that_contradicts_the_directories_is_an_error(tmp_path, name):
    write_images(tmp_path / "paris", range(6)), write_images(tmp_path / "rome", range(6, 12))
    if name.endswith(".csv"):
        write_rows(tmp_path / name, "{index}.png,{pet},{label}", ALL, "file,species,age")
    else:
        (tmp_path / name).write_text(json.dumps({f"{i}.png": get_pet(i) for i in ALL}))
    with pytest.raises(pv.UserError, match=rf"{name} names many.*--label-column directory"):
        load_whole(tmp_path)
    assert load_whole(tmp_path, label_column="directory").classes == ("paris", "rome")
    if name.endswith(".csv"):
        assert_pets(load_whole(tmp_path, label_column="species"))


@pytest.mark.parametrize(
    ("name", "header", "pattern"),
    [
        ("LICENSE.txt", None, "{pet}/{index}.png CC-BY by someone"),
        ("files.txt", None, "{pet}/{index}.png"),
        ("metadata.csv", "file,species,age", "{index}.png,{pet},{is_test}"),
        ("sizes.csv", "file,width,caption", "{index}.png,{is_test},photo {index}"),
        ("results.csv", "path,predicted,probability", "{pet}/{index}.png,{is_test},0.5"),
    ],
)
def test_files_that_agree_with_class_directories_change_nothing(tmp_path, name, header, pattern):
    expected = pv.load_dataset(write_images(tmp_path, ALL, CLASS_PATTERN))
    write_rows(tmp_path / name, pattern, [*ALL, 99], header)  # image 99 has been deleted
    data = pv.load_dataset(tmp_path)
    assert (data.classes, data.test.names()) == (PETS, expected.test.names())


@pytest.mark.parametrize("marker", ["history.jsonl", "finished.pdparams"])
@pytest.mark.parametrize("run", ["run", "checkpoints/demo", "cat/run"])
def test_run_directories_are_not_data(tmp_path, marker, run):
    write_images(tmp_path, ALL, CLASS_PATTERN), write_noise_image(tmp_path / run / "curves.png")
    (tmp_path / run / marker).write_bytes(b"")
    assert_pets(load_whole(tmp_path))


def test_small_tables_in_many_directories_count_together(tmp_path):
    for camera in range(6):
        indices = range(6 * camera, 6 * camera + 6)
        directory = write_images(tmp_path / f"camera{camera}", indices)
        write_rows(directory / "labels.csv", "{index}.png,{pet}", indices, "file,label")
    with pytest.raises(pv.UserError, match=r"labels\.csv names many"):
        load_whole(tmp_path)


def test_an_unused_list_of_test_images_is_an_error(tmp_path):
    write_images(tmp_path, ALL, CLASS_PATTERN)
    write_rows(tmp_path / "final_test_v2.txt", CLASS_PATTERN, EVALUATION)
    with pytest.raises(pv.UserError, match=r"final_test_v2\.txt names many.*val\.txt"):
        load_whole(tmp_path)


def test_an_npz_file_is_named_as_such(tmp_path):
    np.savez(tmp_path / "scans.npz", train_images=np.zeros((2, 28, 28), np.uint8))
    with pytest.raises(pv.UserError, match=r"\.npz.*pv\.Data"):
        pv.load_dataset(tmp_path / "scans.npz")
    with pytest.raises(pv.UserError, match=r"contains scans\.npz"):
        pv.load_dataset(tmp_path)


def write_layout(root, layout, samples, classes, rng):
    """Write `samples`, each (file stem, class index, split), in `layout`."""
    has_class_directories = layout in ("directories", "path lists")
    is_per_split = layout in ("directories", "metadata", "one table")
    suffix = rng.choice([".png", ""])
    prefix = rng.choice(["", "/mnt/old/", "D:\\old\\"]) if layout != "path lists" else ""
    delimiter = rng.choice([*",;\t"])
    files = {}
    for stem, label, split in samples:
        name = classes[label]
        directory = root / (split if is_per_split else f"images_{rng.integers(2)}")
        if has_class_directories:
            directory = root / (split if is_per_split else "images") / name
        write_noise_image(directory / f"{stem}.png")
        path = prefix + stem + suffix
        one_hot = [str(int(label == index)) for index in range(len(classes))]
        file, header, row = {
            "directories": (None, None, None),
            "path lists": (f"meta/{split}.txt", None, f"{name}/{path}"),
            "index lists": (f"{split}_list.txt", None, f"{path} {label}"),
            "name lists": (f"my_{split}.txt", None, f"{path} {name}"),
            "tables": (f"{split}.csv", ["image", "class"], [path, name]),
            "one-hot": (f"{split}_truth.tsv", ["image", *classes], [path, *one_hot]),
            "split column": ("data.csv", ["split", "id", "label"], [split, path, name]),
            "one table": ("labels.csv", ["file", "label"], [path, name]),
            "metadata": (
                f"{split}/metadata.jsonl",
                None,
                json.dumps({"file": path, "label": name}),
            ),
        }[layout]
        if file:
            lines = files.setdefault(file, [delimiter.join(header)] if header else [])
            lines.append(delimiter.join(row) if header else row)
    if layout == "index lists":
        files["classes.txt"] = classes
    for file, lines in files.items():
        write_lines(root / file, lines, rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


LAYOUTS = "directories, path lists, index lists, name lists, tables, one-hot, split column"


@pytest.mark.parametrize("layout", [*LAYOUTS.split(", "), "one table", "metadata"])
@pytest.mark.parametrize("seed", range(4))
def test_any_dataset_reads_back_from_any_layout(tmp_path, layout, seed):
    rng = np.random.default_rng([seed, len(layout)])
    names = ["cat", "sea lion", "猫头鹰", "Größe", "b-2", "x_1"]
    classes = sorted(map(str, rng.choice(names, rng.integers(2, 6), replace=False)))
    splits = [["val"], ["test"], ["val", "test"]][seed % 3]
    assignments = [(label, "train") for label in range(len(classes))] * 2
    assignments += [
        (rng.integers(len(classes)), s) for s in splits for _ in range(rng.integers(2, 5))
    ]
    stem = rng.choice(["{}", "IMG_{}", "my photo {}", "图{}"])
    samples = [(stem.format(100 + i), *assignments[i]) for i in rng.permutation(len(assignments))]
    write_layout(tmp_path, layout, samples, classes, rng)
    for requested in None, *splits:
        data = pv.load_dataset(tmp_path, split=requested)
        assert (data.classes, data.split_name) == (tuple(classes), requested or splits[0])
        for split, name in (data.train, "train"), (data.test, data.split_name):
            expected = {f"{stem}.png": classes[k] for stem, k, s in samples if s == name}
            assert (get_labels_by_file(data, split), len(split)) == (expected, len(expected))
