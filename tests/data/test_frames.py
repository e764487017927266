import pytest
from helpers import create_random_classifier, create_random_pixels, write_image_directory
from PIL import Image

import paddle_vit as pv
from paddle_vit.progress import logger


def write_frames(path, frame_count, image_format=None):
    first, *rest = map(Image.fromarray, create_random_pixels(frame_count))
    first.save(path, image_format, save_all=True, append_images=rest)
    return path


@pytest.fixture
def warnings_logged(monkeypatch):
    monkeypatch.setattr(logger, "warning", (messages := []).append)
    return messages


@pytest.mark.parametrize("image_format", ["GIF", "TIFF", "PNG", "WEBP"])
def test_prediction_names_the_frame(tmp_path, image_format):
    path = write_frames(tmp_path / "misnamed.jpg", 3, image_format)
    classifier = create_random_classifier()
    prediction = classifier.predict(path)
    assert "frame 1 of 3" in repr(prediction) and "frame 1 of 3" in prediction._repr_html_()
    assert prediction.frame_count == 3
    with Image.open(path) as first_frame:
        assert (prediction.pixels == classifier.pixels(first_frame)).all()


def test_single_photos_have_no_frame_remark(tmp_path):
    paths = [write_frames(tmp_path / "a.gif", 1), write_frames(tmp_path / "b.jpg", 2, "MPO")]
    for prediction in create_random_classifier().predict(paths):
        assert prediction.frame_count == 1 and "frame 1" not in repr(prediction)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_corrupt_later_page_does_not_affect_the_first(tmp_path):
    path, classifier = write_frames(tmp_path / "a.tif", 2), create_random_classifier()
    expected, content = classifier.pixels(path), path.read_bytes()
    path.write_bytes(content[: len(content) // 2 + 10])
    assert (classifier.predict(path).pixels == expected).all()


def test_logits_log_one_line_for_all_files(tmp_path, warnings_logged):
    create_random_classifier().logits([write_frames(tmp_path / f"{n}.gif", n) for n in (3, 1, 2)])
    (message,) = warnings_logged
    assert message.startswith("2 files have") and "3.gif (frame 1 of 3) and 1 more" in message


def test_inspect_lists_multi_frame_files(tmp_path):
    write_image_directory(tmp_path, {"a": 3, "b": 3})
    write_frames(tmp_path / "a/pages.tif", 4)
    report = pv.inspect(tmp_path, create_random_classifier())
    assert "pages.tif: frame 1 of 4 is used" in report.describe()
    assert [entry["frame_count"] for entry in report.to_dict()["multi_frame"]] == [4]


def test_dataset_logs_one_line_for_all_splits(tmp_path, warnings_logged):
    for split_name in ("train", "val"):
        write_image_directory(tmp_path / split_name, {"a": 2, "b": 2})
        write_frames(tmp_path / split_name / "a/animation.gif", 3)
    pv.load_dataset(tmp_path)
    (message,) = warnings_logged
    assert message.startswith("2 files have") and "frame 1 of 3" in message
