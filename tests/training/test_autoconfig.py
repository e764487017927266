"""Fine-tuning defaults for custom images, and evaluation without data leakage."""

import dataclasses
import shutil

import numpy as np
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    create_tiny_recipe,
    write_image_directory,
)
from PIL import Image

import paddle_vit as pv
from paddle_vit.models.spec import ModelSpec
from paddle_vit.training.autoconfig import select_resolution
from paddle_vit.training.state import read_state

VIT_S = ModelSpec(("a",), (0.5,) * 3, (0.5,) * 3, img_size=224, patch=14)


@pytest.mark.parametrize(
    ("side", "image_count", "expected_size"),
    [(32, 50_000, 32), (100, 300, 104), (320, 400, 224), (170, 400, 176), (320, 50_000, 128)],
)
def test_resolution_follows_image_size_and_compute_budget(capsys, side, image_count, expected_size):
    pixels = np.broadcast_to(create_random_pixels(1, side), (image_count, side, side, 3))
    split = pv.Split(pixels, np.arange(image_count) % 2)
    recipe = pv.get_recipe("finetune").resolve_schedule(image_count)
    assert select_resolution(recipe, pv.Data(split, split.limited(9), "ab"), VIT_S) == expected_size
    assert f"{expected_size} px" in capsys.readouterr().err


def create_marked_split(count, regions, seed):
    """Create wide images whose class is the region that contains a white square."""
    images = np.random.default_rng(seed).integers(60, size=(count, 8, 32, 3), dtype=np.uint8)
    labels = np.arange(count) % 2
    for image, label in zip(images, labels):
        rows, columns = regions[label]
        image[rows, columns] = 255
    return pv.Split(images, labels)


LEFT, RIGHT = np.s_[2:6, :6], np.s_[2:6, -6:]


def test_default_resize_keeps_edges_and_label_changing_flip_is_disabled(tmp_path, capsys):
    data = pv.Data(
        create_marked_split(40, [LEFT, RIGHT], 0),
        create_marked_split(20, [LEFT, RIGHT], 1),
        ("left", "right"),
    )
    recipe = pv.get_recipe("finetune", epochs=4)
    run = pv.fit(recipe, data, tmp_path / "run", init=create_random_classifier())
    assert run.history[-1]["top1"] == 1 and pv.load(run.folder).spec.resize == "squash"
    assert "disabled flip for left, right:" in capsys.readouterr().err
    cropped = pv.fit(pv.get_recipe("head", resize="crop"), data, tmp_path / "crop", init=run.folder)
    assert cropped.history[-1]["top1"] < 0.8
    second_run = pv.fit(
        create_tiny_recipe(epochs=1), data, tmp_path / "second_run", init=cropped.folder
    )
    assert second_run.classifier.spec.resize == "crop"


@pytest.mark.parametrize(("labels", "scale"), [("by color", 1), ("at random", 0.1)])
def test_only_weak_features_enable_full_rate_fine_tuning(tmp_path, labels, scale):
    data, logits = dataclasses.replace(create_color_data(), classes=("x", "y", "z")), {}
    if labels == "at random":
        data = dataclasses.replace(
            data, train=pv.Split(create_random_pixels(48), np.arange(48) % 3)
        )
    for name in ("head", "finetune"):
        recipe = pv.get_recipe(name, min_steps=0, lr=0)
        run = pv.fit(recipe, data, tmp_path / name, init=create_random_classifier())
        logits[name] = run.classifier.logits(data.test.images)
    np.testing.assert_allclose(logits["finetune"], scale * logits["head"], atol=1e-5)
    assert read_state(run.folder).resolved_recipe["layer_decay"] == (0.9 if scale == 1 else 1)


def test_training_does_not_raise_the_ood_threshold(tmp_path):
    data = create_color_data()
    init = pv.fit("head", data, tmp_path / "head", init=create_random_classifier()).classifier
    init.ood_detector = dataclasses.replace(init.ood_detector, threshold=-0.5)
    trained = pv.fit(create_tiny_recipe(epochs=1), data, tmp_path / "run", init=init).classifier
    assert trained.ood_detector.threshold == -0.5
    assert pv.prune(trained, 0.5, data=data).classifier.ood_detector.threshold == -0.5


def test_ood_threshold_from_one_image_per_class_is_not_inherited(tmp_path):
    data = create_color_data()
    recipe = pv.get_recipe("head", limit=len(data.classes))
    init = pv.fit(recipe, data, tmp_path / "head", init=create_random_classifier()).classifier
    assert init.ood_detector.threshold == -1
    trained = pv.fit(create_tiny_recipe(epochs=1), data, tmp_path / "run", init=init).classifier
    assert trained.ood_detector.threshold > 0


def test_layer_decay_scales_the_earlier_blocks_update(tmp_path):
    init, update_sizes = create_random_classifier(), []
    recipe = pv.get_recipe("finetune", epochs=1, limit=8, lr=1e-3, relative_lr=False)
    recipe = recipe.with_overrides(layer_decay=0.5, weight_decay=0)
    run = pv.fit(recipe, create_color_data(), tmp_path, init=init)
    for before, after in zip(init.model.encoder, run.classifier.model.encoder):
        update_sizes.append(float((after.mlp.fc1.weight - before.mlp.fc1.weight).abs().max()))
    assert update_sizes[0] == pytest.approx(update_sizes[1] / 2, rel=0.02) and update_sizes[0] > 0


def test_outliers_are_flagged_as_unfamiliar(tmp_path):
    data = create_color_data(120)
    for name in ("head", "finetune"):
        recipe = pv.get_recipe(name, min_steps=0)
        classifier = pv.load(
            pv.fit(recipe, data, tmp_path / name, init=create_random_classifier()).folder
        )
        assert np.mean([p.unfamiliar for p in classifier.predict(data.test.images)]) < 0.3
        assert np.mean([p.unfamiliar for p in classifier.predict(create_random_pixels(20))]) > 0.9


def test_run_has_no_metrics_if_all_test_images_are_training_images(tmp_path, capsys):
    data = create_color_data()
    run = pv.fit(
        create_tiny_recipe(), dataclasses.replace(data, test=data.train.limited(9)), tmp_path
    )
    assert (run.history[-1]["top1"], run.history[-1]["left_out"]) == (None, 9)
    assert "no metrics" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(4))
def test_training_images_are_never_evaluated_after_directory_changes(tmp_path, monkeypatch, seed):
    rng, directory = (
        np.random.default_rng(seed),
        write_image_directory(tmp_path / "data", {"a": 12, "b": 12}),
    )
    trained, evaluated, weights = set(), set(), None
    get_batch, score = pv.Batches.__getitem__, pv.Classifier.evaluate_split

    def record_batch(self, step):
        batch = get_batch(self, step)
        trained.update(image.tobytes() for image in self.pixels[batch["views"] // 2])
        return batch

    def record_evaluation(self, split, *labels):
        evaluated.update(image.tobytes() for image in split.load_pixels(self.spec.rule))
        return score(self, split, *labels)

    monkeypatch.setattr(pv.Batches, "__getitem__", record_batch)
    monkeypatch.setattr(pv.Classifier, "evaluate_split", record_evaluation)
    for run_index in range(3):
        evaluated.clear()
        argument = "teacher" if run_index == 2 and seed % 2 else "init"
        run = pv.fit(
            create_tiny_recipe(epochs=1),
            directory,
            tmp_path / str(run_index),
            **{argument: weights},
        )
        assert evaluated and not evaluated & trained
        for index, action in enumerate(rng.choice(["add", "remove", "rename", "copy"], 12)):
            path = rng.choice(sorted(directory.glob("*/*")))
            new_path = path.with_name(f"{rng.integers(99)}-{run_index}-{index}.png")
            if action == "add":
                Image.fromarray(rng.integers(256, size=(9, 9, 3), dtype=np.uint8)).save(new_path)
            if action in ("rename", "copy"):
                shutil.copy(path, new_path)
            if action in ("rename", "remove"):
                path.unlink()
        weights = tmp_path / f"{run_index}.packed"
        run.classifier.save(weights, packed=True)
        result = pv.load(weights).evaluate(pv.load_dataset(directory, whole=True))
        assert result.left_out and not evaluated & trained
        for index, name in enumerate("ab" * 5):  # so that the next run has images to evaluate
            pixels = rng.integers(256, size=(9, 9, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / name / f"new-{run_index}-{index}.png")
