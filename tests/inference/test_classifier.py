import dataclasses
import itertools

import numpy as np
import paddle
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    write_image_directory,
)
from PIL import Image, ImageSequence

import paddle_vit as pv
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.inference.classifier import get_model_record
from paddle_vit.inference.ood import OodDetector

SPECIAL_CHARACTER_NAMES = ("$5 & 10_%$", "<b>=1+1", "猫")


def test_every_input_type_gives_the_same_prediction(tmp_path):
    classifier, array = create_random_classifier(), create_random_pixels(1, size=20)[0]
    Image.fromarray(array).save(path := tmp_path / "a.png")
    expected = classifier.predict(array)
    assert sum(expected.probabilities) == pytest.approx(1)
    single_inputs = [path, str(path), Image.fromarray(array)]
    predictions = [*map(classifier.predict, single_inputs), *classifier.predict(single_inputs)]
    predictions += classifier.predict(tmp_path) + classifier.predict(array[None])
    assert len(predictions) == 8
    for prediction in predictions:
        assert prediction.classes == expected.classes
        assert prediction.probabilities == pytest.approx(expected.probabilities, abs=1e-6)


def test_unreadable_file_does_not_affect_other_predictions(tmp_path):
    write_image_directory(tmp_path, {"a": 2})
    (tmp_path / "a/00.png").touch()
    with pytest.warns(UserWarning, match=r"00\.png"):
        predictions = create_random_classifier().predict(tmp_path)
    assert [bool(prediction.classes) for prediction in predictions] == [True, False, True]
    with pytest.raises(pv.UserError, match="empty"):
        create_random_classifier().predict(tmp_path / "a/00.png")


def test_stream_consumes_its_input_lazily():
    infinite_images = itertools.repeat(create_random_pixels(1)[0])
    assert len(next(create_random_classifier().stream(infinite_images, top=2)).classes) == 2


def test_classes_are_matched_by_name():
    classifier, data = create_random_classifier(), create_color_data()
    subset = data.test.take(np.flatnonzero(data.test.labels > 0))
    reordered = pv.Split(subset.images, 2 - subset.labels)
    result = classifier.evaluate(pv.Data(reordered, reordered, ("blue", "green")))
    np.testing.assert_array_equal(result.labels, subset.labels)
    assert result.top1 == (classifier.logits(subset.images).argmax(1) == subset.labels).mean()
    with pytest.raises(pv.UserError, match="'pink'"):
        classifier.evaluate(pv.Data(reordered, reordered, ("blue", "pink")))


def test_frames_in_a_reused_buffer_are_copied(tmp_path):
    classifier, frames = create_random_classifier(), create_random_pixels(4)
    expected = classifier.logits(frames)

    def generate_frames():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "animation.tif", save_all=True, append_images=rest)
    with Image.open(tmp_path / "animation.tif") as animation:
        for source in (generate_frames(), ImageSequence.Iterator(animation)):
            np.testing.assert_array_equal(
                [frame.pixels for frame in classifier.stream(source)], frames
            )
    np.testing.assert_allclose(classifier.logits(generate_frames()), expected, atol=1e-5)


def test_features_are_the_input_of_the_classifier_head():
    classifier, split = create_random_classifier(), create_color_data().test
    features, logits = classifier.extract_features(split), classifier.logits(split.images)
    head = classifier.model.fc[1]
    np.testing.assert_allclose(
        features @ head.weight.numpy() + head.bias.numpy(), logits, atol=1e-5
    )
    np.testing.assert_allclose(classifier.features(list(split.images)), features, atol=1e-5)
    assert (classifier.features([]).shape, classifier.logits([]).shape) == ((0, 16), (0, 3))


def test_ood_flag_survives_saving_and_appears_in_text_and_html(tmp_path):
    classifier, train = create_random_classifier(), create_color_data().train
    features = classifier.features(train.images)
    classifier.ood_detector = OodDetector.fit(features, train.labels, np.arange(len(train)))
    classifier.save(tmp_path / "a")
    inlier, outlier = pv.load(tmp_path / "a").predict([train.images[0], create_random_pixels(1)[0]])
    assert (inlier.unfamiliar, outlier.unfamiliar) == (False, True)
    for render in (repr, pv.Prediction._repr_html_):
        assert "unfamiliar" in render(outlier) and "unfamiliar" not in render(inlier)


def test_tensor_model_accepts_tensors_and_rejects_images(tmp_path):
    image_classifier, pixels = create_random_classifier(), create_random_pixels(3)
    create_random_classifier(takes_tensors=True).save(tmp_path / "a")
    classifier, tensors = pv.load(tmp_path / "a"), image_classifier.normalize(pixels)
    for inputs in (tensors, paddle.to_tensor(tensors), list(tensors.astype(np.float64))):
        np.testing.assert_allclose(
            classifier.logits(inputs), image_classifier.logits(pixels), atol=1e-5
        )
    assert classifier.predict(tensors[0]).classes == image_classifier.predict(pixels[0]).classes
    items = list(zip(tensors, range(3)))
    assert classifier.evaluate(pv.Data(items, items, classifier.classes)).images == 3
    Image.fromarray(pixels[0]).save(tmp_path / "a.png")
    for image in (tmp_path / "a.png", pixels[0], pixels):
        with pytest.raises(pv.UserError, match="same transforms"):
            classifier.predict(image)
    with pytest.raises(pv.UserError, match="same transforms"):
        classifier.evaluate(create_color_data())
    with pytest.raises(pv.UserError, match="uint8"):
        image_classifier.logits(tensors)


def test_copy_keeps_masks_and_is_independent():
    original, pixels = create_random_classifier(), create_random_pixels(2)
    pv.Pruner(original.model).prune(0.5)
    before, duplicate = original.logits(pixels), original.copy()
    np.testing.assert_array_equal(duplicate.logits(pixels), before)
    assert pv.Pruner(duplicate.model).sparsity == 0.5
    pv.Pruner(duplicate.model).prune(0.75)
    assert not np.allclose(duplicate.logits(pixels), before)
    np.testing.assert_array_equal(original.logits(pixels), before)
    assert pv.Pruner(original.model).sparsity == 0.5


def test_class_names_are_escaped_in_html():
    classifier = create_random_classifier(classes=SPECIAL_CHARACTER_NAMES)
    for displayable in (classifier.predict(create_random_pixels(1)[0]), classifier):
        assert (
            "&lt;b&gt;=1+1" in displayable._repr_html_() and "<b>" not in displayable._repr_html_()
        )


def test_classifier_and_model_share_one_record():
    classifier = create_random_classifier()
    record = get_model_record(classifier.model)
    classifier.spec = dataclasses.replace(classifier.spec, resize="pad")
    classifier.origin = {"recipe": "fast"}
    classifier.provenance = TrainingProvenance().add_dataset(create_color_data())
    assert (record.spec.resize, record.origin) == ("pad", {"recipe": "fast"})
    assert record.provenance and record.provenance is classifier.provenance


def test_copies_and_views_do_not_change_the_record():
    classifier = create_random_classifier()
    for derived in (classifier.copy(), classifier.with_model(classifier.model, classifier.spec)):
        derived.origin["pruned_to"] = 0.5
        derived.provenance = TrainingProvenance().add_dataset(create_color_data())
        record = get_model_record(classifier.model)
        assert record.origin is classifier.origin
        assert not record.origin and not record.provenance
