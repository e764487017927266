import numpy as np
import pytest
from helpers import create_random_classifier, create_random_pixels, write_image_directory


@pytest.fixture
def classifier(monkeypatch):
    """A classifier that records the size of each forward pass in `batch_sizes`."""
    classifier = create_random_classifier()
    forward, classifier.batch_sizes = classifier._forward, []

    def record_forward(batch, *arguments):
        classifier.batch_sizes.append(len(batch))
        return forward(batch, *arguments)

    monkeypatch.setattr(classifier, "_forward", record_forward)
    return classifier


@pytest.mark.parametrize("is_nested", [False, True])
def test_stream_yields_each_result_before_requesting_the_next_item(classifier, is_nested):
    frames, results = create_random_pixels(4), []

    def generate_frames():
        for index, frame in enumerate(frames):
            assert len(results) == index
            yield frame

    for prediction in classifier.stream([generate_frames()] if is_nested else generate_frames()):
        results.append(prediction.pixels)
    np.testing.assert_array_equal(results, frames)


def test_stream_batches_the_images_within_each_lazy_item(classifier):
    frames = create_random_pixels(5)
    assert len(list(classifier.stream(iter([frames[:3], [], list(frames[3:])])))) == 5
    assert classifier.batch_sizes == [3, 2]


def test_collections_and_eager_calls_use_full_batches(classifier, tmp_path):
    frames, directory = create_random_pixels(6), write_image_directory(tmp_path, {"a": 6})
    for source in (frames, list(frames), directory, set(directory.rglob("*.png"))):
        list(classifier.stream(source))
    classifier.predict(iter(frames))
    classifier.logits(iter(frames))
    assert classifier.batch_sizes == [6] * 6
