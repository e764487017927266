import csv
import errno
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    write_image_directory,
)
from PIL import Image

import paddle_vit as pv
from paddle_vit import fileio
from paddle_vit.inference.predictions import write_csv

NAMES = ("=1+1", '猫, "大"', "@home\nagain")
ESCAPED_NAMES = ("'=1+1", '猫, "大"', "'@home\nagain")


def read_rows(path):
    assert path.read_bytes().startswith(
        b"\xef\xbb\xbf"
    )  # without a BOM, Excel assumes a local code page
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_predictions_csv(tmp_path):
    photos = write_image_directory(tmp_path / "photos", {"照片": 2})
    (photos / "照片/2.png").touch()
    predictions = list(create_random_classifier(classes=NAMES).stream(photos))
    write_csv(iter(predictions), tmp_path / "a.csv")
    *readable, unreadable = rows = read_rows(tmp_path / "a.csv")
    assert [row["path"] for row in rows] == [prediction.path for prediction in predictions]
    for row, prediction in zip(readable, predictions):
        assert row["predicted"] == ESCAPED_NAMES[NAMES.index(prediction.classes[0])]
        assert float(row["probability"]) == pytest.approx(prediction.probabilities[0], abs=1e-6)
    assert "empty" in unreadable["error"] and not unreadable["predicted"]


def test_evaluation_csv(tmp_path):
    split = create_color_data().test
    result = create_random_classifier(classes=NAMES).evaluate(pv.Data(split, split, NAMES))
    result.to_csv(tmp_path / "a.csv")
    rows = read_rows(tmp_path / "a.csv")
    assert [row["label"] for row in rows] == [ESCAPED_NAMES[label] for label in split.labels]
    assert np.mean([int(row["correct"]) for row in rows]) == result.top1


def test_output_overwrites_only_a_generated_file_of_the_same_kind(tmp_path):
    classifier = create_random_classifier()

    def write_figure(path):
        with fileio.open_output(path) as file:
            file.write(b"\x89PNG " + fileio.FIGURE_SIGNATURE.encode())

    writers = {"figure": write_figure, "weights": classifier.save}
    writers["table"] = classifier.evaluate(create_color_data()).to_csv
    Image.fromarray(create_random_pixels(1)[0]).save(tmp_path / "photo.png")
    (tmp_path / "edited.csv").write_text("path,predicted,probability,label", encoding="utf-8-sig")
    paddle.save(classifier.model.state_dict(), str(tmp_path / "bare.pdparams"))
    shutil.copy(Path(__file__).parent.parent / "format_2/resume.pdstate", tmp_path)
    for name, write in writers.items():
        (tmp_path / name).touch()  # an empty file can be overwritten
        write(tmp_path / name)
        write(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, write in writers.items():
        for path in before.keys() - {tmp_path / name}:
            with pytest.raises(pv.UserError, match="did not write"):
                write(path)
        with pytest.raises(pv.UserError, match="directory"):
            write(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_format_1_weights_can_be_overwritten(tmp_path):
    path = shutil.copy(Path(__file__).parent.parent / "format_1/finished.pdparams", tmp_path)
    create_random_classifier().save(path)
    assert pv.load(path).classes == create_random_classifier().classes


def test_full_disk_error_names_the_path_and_keeps_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    create_random_classifier().save(path := tmp_path / "mine.pdparams")
    before = path.read_bytes()
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*mine\.pdparams'"):
        create_random_classifier(seed=1).save(path)
    assert [*tmp_path.iterdir()] == [path] and path.read_bytes() == before
