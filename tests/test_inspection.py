import json
import shutil

import numpy as np
import pytest
from helpers import create_color_data, create_random_classifier, write_image_directory
from PIL import Image

import paddle_vit as pv
from paddle_vit import inspection
from paddle_vit.inspection import inspect


def get_names(entries):
    return {entry.name.replace("\\", "/") for entry in entries}


@pytest.fixture
def faulty_dataset(tmp_path):
    write_image_directory(tmp_path / "train", {"red": 12, "green": 12, "=1+1 & b": 12})
    rng = np.random.default_rng(1)
    for name in ("red", "green"):
        (tmp_path / "val" / name).mkdir(parents=True)
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "val/red/leak.png")
    (tmp_path / "train/green/3.png").rename(tmp_path / "train/red/mislabeled.png")
    (tmp_path / "train/green/truncated.jpg").write_bytes(b"\xff\xd8\xff")
    shutil.copy(tmp_path / "train/red/0.png", tmp_path / "train/unassigned.png")
    blocks = (
        np.uint8(np.add((30, 220, 30), rng.integers(-25, 25, (8, 8, 1)))).repeat(8, 0).repeat(8, 1)
    )
    Image.fromarray(blocks).save(tmp_path / "train/green/photo.png")
    Image.fromarray(blocks).save(tmp_path / "val/green/resaved.jpg", quality=95)
    return tmp_path


def test_inspect_reports_each_fault_and_modifies_no_file(faulty_dataset):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in faulty_dataset.rglob("*")}

    before, report = read_files(), inspect(faulty_dataset, create_random_classifier())
    assert read_files() == before
    assert report.counts == {
        "train": {"=1+1 & b": 12, "green": 13, "red": 13},
        "val": {"=1+1 & b": 0, "green": 1, "red": 1},
    }
    assert report.sizes == [((16, 12), 37), ((64, 64), 2)]
    assert [("unassigned.png" in name) for name, _ in report.skipped] == [True]
    assert [("truncated.jpg" in name) for name, _ in report.unreadable] == [True]
    assert list(map(get_names, report.copies)) == [{"train/red/0.png", "val/red/leak.png"}]
    assert list(map(get_names, report.near_copies)) == [
        {"train/green/photo.png", "val/green/resaved.jpg"}
    ]
    first = report.suspects[0]
    assert (get_names([first]), first.label, first.likelier) == (
        {"train/red/mislabeled.png"},
        "red",
        "green",
    )
    assert "label issues: 1 of 39\n" in repr(report) and "(in both splits)" in repr(report)
    payload = json.loads(json.dumps(report.to_dict()))
    assert payload["splits"] == {"train": 38, "val": 2}
    entry = {"name": first.name, "split": "train", "label": "red"}
    assert payload["suspects"][0] == entry | {"likelier": "green", "margin": first.margin}
    assert payload["copies"][0][0] == entry | {"name": report.copies[0][0].name}
    assert "=1+1 &amp; b" in report._repr_html_() and "=1+1 & b" not in report._repr_html_()


def test_other_checks_run_without_the_pretrained_model(faulty_dataset, monkeypatch):
    def fail_download(*_, **__):
        raise pv.UserError("cannot download it")

    monkeypatch.setattr(inspection, "load_backbone", fail_download)
    report = inspect(faulty_dataset)
    assert report.copies and not report.suspects
    assert "labels were not checked: cannot download it. --weights" in repr(report)


def test_duplicates_with_conflicting_labels_are_reported():
    split = create_color_data(12).train
    duplicated = pv.Split(split.images[[*range(12), 0]], [*split.labels, 1])
    text = repr(inspect(pv.Data(duplicated, duplicated, "abc"), create_random_classifier()))
    assert "image 0, image 12 (labels differ)" in text


def test_single_image_class_has_no_label_issue():
    logits, labels = np.array([[3.0, 0], [0, 2], [9, 0]]), np.array([0, 0, 1])
    assert inspection.rank_label_issues(logits, labels, np.arange(3)) == [(1, 1, 2.0)]
