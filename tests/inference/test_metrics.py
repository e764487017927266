import tracemalloc

import numpy as np
import paddle
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    write_image_directory,
)

import paddle_vit as pv
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.errors import NothingToScoreError
from paddle_vit.inference import inputs


def create_evaluation(labels, logits):
    labels, logits = np.array(labels), np.array(logits, np.float32)
    classes = tuple("abcdefgh"[: logits.shape[1]])
    split = pv.Split(create_random_pixels(len(labels)), labels)
    return pv.Evaluation.from_logits(np.array_split(logits, 2), classes, split)


def test_metrics_of_a_small_known_case():
    result = create_evaluation([0, 0, 0, 2], [[1, 0, 0], [0, 0, 1], [0, 0, 5], [0, 0, 2]])
    assert (result.top1, result.baseline) == (0.5, 0.75)
    assert result.balanced == pytest.approx(2 / 3)
    assert result.per_class() == {"a": 1 / 3, "c": 1}
    assert result.get_class_metrics() == [("a", 3, 1, 1, 1 / 3, 0.5), ("c", 1, 3, 1 / 3, 1, 0.5)]
    assert result.get_class_metrics()[0].to_dict() == {
        "name": "a",
        "images": 3,
        "predicted": 1,
        "precision": 1,
        "recall": 1 / 3,
        "f1": 0.5,
    }
    assert result.most_confused() == [("a", "c", 2)]
    np.testing.assert_equal(result.confusion(), (["a", "c"], [[1, 2], [0, 1]]))
    assert [(m.position, m.label, m.predicted) for m in result.mistakes()] == [
        (2, "a", "c"),
        (1, "a", "c"),
    ]
    assert "balanced accuracy 66.67%" in repr(result) and "top-5" not in repr(result)


def test_metrics_match_paddle():
    rng = np.random.default_rng(0)
    labels, logits = np.arange(80) % 8, rng.normal(0, 3, (80, 8)).astype(np.float32)
    result = create_evaluation(labels, logits)
    tensors = paddle.to_tensor(logits), paddle.to_tensor(labels[:, None])
    assert result.loss == pytest.approx(paddle.nn.functional.cross_entropy(*tensors).item())
    assert result.top5 == pytest.approx(paddle.metric.accuracy(*tensors, k=5).item())
    assert "top-5" in repr(result) and "balanced" not in repr(result)


def test_ties_do_not_count_as_correct():
    result = create_evaluation(np.arange(8), np.zeros((8, 8)))
    assert (result.top1, result.top5) == (1 / 8, 5 / 8)


@pytest.mark.parametrize(("correct_count", "image_count"), [(0, 20), (15, 148), (29, 29)])
def test_interval_bounds_have_a_z_score_of_1_96(correct_count, image_count):
    result = create_evaluation(
        (np.arange(image_count) >= correct_count).astype(int), [[1, 0]] * image_count
    )
    low, high = result.interval
    assert low < high
    for bound in (low, high):
        deviation = np.sqrt(bound * (1 - bound) / image_count)
        assert abs(bound - correct_count / image_count) == pytest.approx(1.96 * deviation, abs=1e-6)


@pytest.mark.parametrize("packed", [False, True])
def test_training_images_are_excluded_before_the_limit(tmp_path, packed):
    classifier, data = create_random_classifier(), create_color_data()
    classifier.provenance = TrainingProvenance().add_dataset(data)
    classifier.save(tmp_path / "a", packed)
    classifier = pv.load(tmp_path / "a")
    combined = pv.Split(
        np.concatenate([data.train.images, data.test.images]),
        np.concatenate([data.train.labels, data.test.labels]),
    )
    mixed = pv.Data(combined, combined, data.classes)
    result = classifier.evaluate(mixed)
    np.testing.assert_array_equal(result.split.images, data.test.images)
    assert result.left_out == 48 and "excluded 48" in repr(result)
    assert classifier.evaluate(mixed, limit=12).images == 12
    assert classifier.evaluate(mixed, include_seen=True).images == 63
    with pytest.raises(NothingToScoreError, match="all 48"):
        classifier.evaluate(pv.Data(data.train, data.train, data.classes))
    assert classifier.evaluate_split(classifier.exclude_training_images(data.train)).images == 0


def test_mistakes_name_their_files(tmp_path):
    data = pv.load_dataset(
        write_image_directory(tmp_path, {"red": 3, "green": 3, "blue": 3}), whole=True
    )
    classifier = create_random_classifier()
    mistakes = classifier.evaluate(data).mistakes()
    assert mistakes
    for mistake in mistakes:
        path = data.test.images[mistake.position]
        assert str(path).replace("\\", "/").endswith(mistake.name.replace("\\", "/"))
        assert classifier.predict(path).classes[0] == mistake.predicted != mistake.label


def test_evaluation_does_not_retain_all_logits(monkeypatch):
    monkeypatch.setattr(inputs, "_MAX_BATCH_ELEMENTS", 100_000)
    classifier = create_random_classifier(classes=tuple(map(str, range(5000))), num_layers=1)
    split = pv.Split(create_random_pixels(600), np.arange(600))
    classifier.evaluate_split(split.limited(2))
    tracemalloc.start()
    assert classifier.evaluate_split(split).images == 600
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * 5000 * 4 / 3


def test_report_names_its_split():
    result = create_evaluation([0, 1], [[1, 0], [0, 1]])
    assert "on 2 test images" in repr(result)
    result.split_name = "val"
    assert "on 2 val images" in repr(result)
