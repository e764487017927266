"""Parsing annotation files: columns, labels, class names, encodings and damaged input."""

import contextlib

import numpy as np
import pytest
from annotation_files import (
    ALL,
    EVALUATION,
    assert_pets,
    get_pet,
    write_images,
    write_lines,
    write_rows,
)
from noise_files import PETS

import paddle_vit as pv


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "images").parent


def load_whole(source, **options):
    return pv.load_dataset(source, whole=True, **options)


def write_labels(root, labels, title="label", encoding="utf-8"):
    rows = [f'{index}.png,"{labels[index % len(labels)]}"' for index in ALL]
    return write_lines(root / "labels.csv", [f"file,{title}", *rows], encoding)


@pytest.mark.parametrize(
    ("title", "values", "split_name"),
    [
        ("is_valid", ("False", "True"), "val"),
        ("is_training_image", ("1", "0"), "test"),
        ("test", ("no", "yes"), "test"),
        ("split", ("1", "0"), "test"),
        ("partition", ("0", "1"), "test"),
        ("purpose", ("TRAIN", "Validation"), "val"),
    ],
)
def test_split_columns_hold_names_booleans_or_codes(root, title, values, split_name):
    rows = [f"{i}.png,{get_pet(i)},{values[i in EVALUATION]}" for i in ALL]
    write_lines(root / "labels.csv", [f"path,label,{title}", *rows])
    assert_pets(load_whole(root), split_name)


def test_a_blank_split_cell_is_an_error(root):
    rows = ["file,label,split", "0.png,cat,", "1.png,cat,train", "2.png,cat,test"]
    with pytest.raises(pv.UserError, match="row 2: '' in the split column 'split' is not train"):
        load_whole(write_lines(root / "labels.csv", rows))


@pytest.mark.parametrize(
    ("header", "pattern", "options"),
    [
        ("file,dx,site", "{index}.png,{pet},a{index}", {"label_column": "DX"}),
        (None, "{index}.png,a{index},{pet}", {"label_column": "3"}),
        ("left,right,label", "{index}.png,{index}.png,{pet}", {"file_column": "left"}),
        (
            "file,label,is_val,is_test",
            "{index},{pet},{is_test},{is_test}",
            {"split_column": "is_val"},
        ),
    ],
)
def test_an_ambiguous_column_names_the_option_that_selects_it(root, header, pattern, options):
    path = write_rows(root / "labels.csv", pattern, ALL, header)
    (name,) = options
    option = "--" + name.replace("_", "-")
    with pytest.raises(pv.UserError, match=f"pass {option} with one of"):
        load_whole(root)
    assert_pets(load_whole(root, **options), "val" if name == "split_column" else None)
    with pytest.raises(pv.UserError, match=f"{option} 'typo' is not in .*expected one of"):
        load_whole(path, **{name: "typo"})


@pytest.mark.parametrize(
    ("labels", "title"),
    [
        (["clear forest", "haze forest water", "clear forest water", "haze forest"], "label"),
        (["clear forest", "haze water"], "tags"),
        (["glass,dirty", "paper,clean"], "label"),
        (["glass, dirty", "glass, clean", "paper, dirty"], "label"),
        (["3 17", "4 20"], "label"),
        (["sea lion", "sea", "lion"], "label"),
    ],
)
def test_multi_label_data_is_an_error_unless_the_column_is_named(root, labels, title):
    write_labels(root, labels, title)
    with pytest.raises(pv.UserError, match=r"row 2: .*multi-label.*--label-column"):
        load_whole(root)
    assert load_whole(root, label_column=title).classes == tuple(sorted(labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["1", "1,000"],
        ["green apple", "green pepper", "red apple", "red pepper"],
        ["goldfish, Carassius auratus", "tench, Tinca tinca"],
    ],
)
def test_labels_with_separators_are_distinct_classes(root, labels):
    assert load_whole(write_labels(root, labels)).classes == tuple(labels)


@pytest.mark.parametrize(("row", "cause"), [("1,1,0", "several labels"), ("0,0,0", "no label")])
def test_a_one_hot_row_needs_exactly_one_label(root, row, cause):
    path = write_lines(root / "labels.csv", ["file,a,b,c", "0.png,1,0,0", f"1.png,{row}"])
    with pytest.raises(pv.UserError, match=f"row 3: .*{cause}"):
        load_whole(path)


def test_a_list_may_hold_class_names(root):
    assert_pets(load_whole(write_rows(root / "train.txt", "{index}.png {pet}")))


@pytest.mark.parametrize(
    ("name", "lines", "expected"),
    [
        ("synsets.txt", PETS, PETS),
        ("obj.names", PETS, PETS),
        ("labels.txt", ["owl 2", "cat 0", "dog 1"], PETS),
        ("labels.txt", ["cat", "", "dog", "owl"], PETS),
        ("labels.txt", ["0 crane", "1 heron", "2 crane"], ("0 crane", "heron", "2 crane")),
        ("labels.txt", ["1 star", "2 stars", "3 stars"], ("1 star", "2 stars", "3 stars")),
        ("labels.txt", ["grade 0", "grade 1", "grade 2"], ("grade 0", "grade 1", "grade 2")),
    ],
)
def test_class_name_files(root, name, lines, expected):
    write_rows(root / "train.txt", "{index}.png {label}"), write_lines(root / name, lines)
    assert_pets(load_whole(root), classes=expected)


def test_a_blank_line_may_stand_for_an_unused_class_index(root):
    write_lines(root / "train.txt", ["0.png 0", "1.png 2"])
    write_lines(root / "labels.txt", ["cat", "", "dog", "owl"])
    data = load_whole(root)
    assert [data.classes[label] for label in data.train.labels] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "notes"), [("labels.csv", {3: '"big'}), ("labels.tsv", {3: '"', 7: '"'})]
)
def test_a_quote_that_would_merge_rows_is_an_error(root, name, notes):
    delimiter = "," if name.endswith("csv") else "\t"
    rows = [("file", "label", "notes"), *((f"{i}.png", get_pet(i), notes.get(i, "")) for i in ALL)]
    with pytest.raises(pv.UserError, match="row 5: an unclosed quote"):
        load_whole(write_lines(root / name, map(delimiter.join, rows)))


def test_a_quoted_note_may_span_lines(root):
    pattern = '{index}.png,{pet},"one,\ntwo"'
    assert_pets(load_whole(write_rows(root / "labels.csv", pattern, ALL, "file,label,notes")))


def test_first_rows_without_a_suffix_are_not_a_header(root):
    rows = [f"{i}{'.png' * (i > 3)},{get_pet(i)}" for i in ALL]
    assert_pets(load_whole(write_lines(root / "labels.csv", rows)))
    (root / "images/0.png").unlink()
    with pytest.raises(pv.UserError, match="row 1: 0 is not in"):
        load_whole(root)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        ("牛 羊", "gbk"),
        ("猪 牛", "gbk"),
        ("鱼 虾", "gbk"),
        ("猫 狗", "gbk"),
        ("grün rot", "cp1252"),
    ],
)
def test_a_legacy_encoding_gives_the_names_or_asks_for_the_option(root, names, encoding):
    expected = tuple(sorted(names.split()))
    write_lines(root / "train.txt", ["0.png 0", "1.png 1"])
    write_lines(root / "labels.txt", expected, encoding)
    for path in root / "train.txt", write_labels(root, expected, encoding=encoding):
        try:
            assert load_whole(path).classes == expected
        except pv.UserError as error:
            assert "--encoding" in str(error)
        assert load_whole(path, encoding=encoding).classes == expected
    for wrong in "ascii", "no-such-codec", "hex":
        with pytest.raises(pv.UserError, match=f"--encoding {wrong}"):
            load_whole(path, encoding=wrong)


@pytest.mark.parametrize(
    ("name", "row"),
    [("a.csv", "0.png,{}"), ("a.txt", "0.png {}"), ("a.jsonl", '{{"file": "0.png", "label": {}}}')],
)
def test_a_5000_digit_label_is_one_short_error(root, name, row):
    with pytest.raises(pv.UserError, match="row 1: ") as error:
        load_whole(write_lines(root / name, [row.format("7" * 5000)]))
    assert len(str(error.value)) < 400


@pytest.mark.parametrize(
    ("name", "header", "pattern"),
    [
        ("train.txt", None, "images/{index}.png {label}"),
        ("train.csv", "file,label,is_valid", "{index}.png,{pet},{is_test}"),
        ("data.tsv", "image,cat,dog,owl", "{index},{one_hot}"),
        ("data.jsonl", None, '{{"file": "{index}.png", "label": ["{pet}"]}}'),
        ("labels.txt", None, "{index} name{index}"),
    ],
)
def test_mutated_files_raise_only_user_errors(root, name, header, pattern):
    if name == "labels.txt":
        write_rows(root / "train.txt", "{index}.png {label}")
    path, rng = write_rows(root / name, pattern, ALL, header), np.random.default_rng(0)
    original = path.read_bytes()
    fragments = [*(bytes([byte]) for byte in b'",;\t\n\r\0 /\\.#[{-\xff'), b"", b"9" * 5000]
    fragments += [b"\\ud800", b"..", "²".encode(), b"null", b"train"]
    for _ in range(150):
        content = original[: rng.integers(len(original))] if rng.random() < 0.3 else original
        for _ in range(rng.integers(1, 5)):
            start = rng.integers(len(content) + 1)
            fragment = fragments[rng.integers(len(fragments))]
            content = content[:start] + fragment + content[start + rng.integers(12) :]
        path.write_bytes(content)
        with contextlib.suppress(pv.UserError):
            assert len(load_whole(root).train)


def test_full_width_characters_are_numbers_and_split_names(root):
    rows = ["file,label,split", "0.png,0,train", "1.png,\uff10,\uff54rain", "2.png,0,val"]
    data = load_whole(write_lines(root / "labels.csv", rows))
    assert (data.classes, len(data.train)) == (("0",), 2)


@pytest.mark.parametrize(
    ("header", "pattern"),
    [("file,label,site", "{index}.png,,{pet}"), ("file,text", "{index}.png,a{index}")],
)
def test_metadata_never_replaces_missing_labels(root, header, pattern):
    with pytest.raises(pv.UserError, match="no column of labels"):
        load_whole(write_rows(root / "labels.csv", pattern, ALL, header))


def test_fold_numbers_are_reported_and_not_used_as_splits(root):
    data = load_whole(
        write_rows(root / "a.csv", "{index}.png,{pet},{label}", ALL, "file,label,split")
    )
    assert_pets(data)
    assert "fold numbers are not splits" in data.describe()
