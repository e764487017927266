"""Default flips never map an image to another class."""

import dataclasses
import signal

import numpy as np
import pytest
from helpers import (
    assert_same_weights,
    create_random_classifier,
    create_tiny_recipe,
    run_at_step,
)
from PIL import Image, ImageDraw

import paddle_vit as pv
from paddle_vit.training import trainer
from paddle_vit.training.state import read_state, write_state

ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.6), (1, 0), (0.2, 0.6), (0.2, 0.2), (-1, 0.2)])
HOOK = np.array([(-1, -1), (-0.5, -1), (-0.5, 0.5), (0.3, 0.5), (0.3, 1), (-1, 1)])
LEFT, RIGHT, UP, DOWN = -ARROW, ARROW, -ARROW[:, ::-1], ARROW[:, ::-1]
DIAGONAL = ARROW @ [[0.7, 0.7], [-0.7, 0.7]]
ANGLES = [np.linspace(0, 2 * np.pi, count, endpoint=False) for count in (4, 6, 8, 10, 20)]
SYMMETRIC = [np.c_[np.cos(a), height * np.sin(a)] for height in (1, 0.4) for a in ANGLES]


def create_shape_data(polygons, images_per_class, jitter=5):
    """Draw one polygon per class, with a random position, size and color, on noise."""
    rng = np.random.default_rng(0)

    def draw_image(polygon):
        background = rng.integers(170, 230, 3) + rng.integers(-15, 15, (32, 32, 3))
        image = Image.fromarray(background.astype(np.uint8))
        points = 16 + rng.uniform(-jitter, jitter, 2) + rng.uniform(8, 11) * polygon
        ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(rng.integers(90, size=3)))
        return np.asarray(image)

    def create_split(count):
        labels = np.arange(count * len(polygons)) % len(polygons)
        return pv.Split(np.stack([draw_image(polygons[label]) for label in labels]), labels)

    classes = tuple(f"shape{index}" for index in range(len(polygons)))
    return pv.Data(create_split(images_per_class), create_split(8), classes)


def record_flipped_classes(monkeypatch, recipe, data, output_directory, **arguments):
    """Return the labels that a run's batches flip horizontally, and those flipped vertically."""
    horizontal, vertical = set(), set()

    def record_batches(self, on_epoch):
        batches = self.batches
        batches.augmentation = dataclasses.replace(
            batches.augmentation, shift=0, colour=0, cutmix=0, auto_transforms=False
        )
        batches.statistics = (0, 0, 0), (1 / 255,) * 3
        for batch in map(batches.__getitem__, range(len(batches))):
            for image, label, view in zip(batch["images"], batch["labels"], batch["views"]):
                expected = np.flip(batches.pixels[view // 2], [1] * (view % 2))
                if view % 2:
                    horizontal.add(label)
                if not np.allclose(image.transpose(1, 2, 0), expected, atol=0.1):
                    vertical.add(label)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(trainer.Trainer, "train", record_batches)
        pv.fit(recipe, data, output_directory, threads=1, **arguments)
    return horizontal, vertical


def create_recipe(name, **overrides):
    defaults = {"img_size": 32, "num_layers": 1, "epochs": 4, "min_batches": 1, "whiten": False}
    return create_tiny_recipe(name, **defaults | overrides)


@pytest.fixture
def skip_curves(monkeypatch):
    monkeypatch.setattr("paddle_vit.training.fit._draw_curves", lambda *_: None)


@pytest.mark.usefixtures("skip_curves")
def test_fast_learns_left_and_right_arrows(tmp_path):
    arrowhead = np.array([(-1.4, -1.4), (1.4, 0), (-1.4, 1.4)])
    data = create_shape_data([-arrowhead, arrowhead], 32, jitter=0)  # near-duplicates
    recipe = create_tiny_recipe("fast", epochs=4, num_layers=1, first_patches=1, lr=0.01)
    run = pv.fit(recipe, data, tmp_path, threads=1)
    assert run.history[-1]["top1"] == 1


@pytest.mark.parametrize(
    ("name", "class_count", "images_per_class"),
    [("finetune", 4, 12), ("finetune", 12, 8), ("fast", 12, 6), ("distill", 4, 12)],
)
def test_only_the_mirrored_classes_lose_the_flip(
    tmp_path, monkeypatch, capsys, name, class_count, images_per_class
):
    data = create_shape_data([LEFT, RIGHT, *SYMMETRIC][:class_count], images_per_class)
    source = create_random_classifier(classes=data.classes, img_size=32, num_layers=1)
    arguments = {"finetune": {"init": source}, "distill": {"teacher": source}}.get(name, {})
    flipped = record_flipped_classes(monkeypatch, create_recipe(name), data, tmp_path, **arguments)
    labels = set(range(class_count))
    assert flipped == (labels - {0, 1}, labels if name == "finetune" else set())
    assert "disabled flip for shape0, shape1:" in capsys.readouterr().err


@pytest.mark.parametrize("pair", [(UP, DOWN), (DIAGONAL, -DIAGONAL)], ids=["alone", "both"])
def test_vertical_flip_is_checked_alone_and_after_the_horizontal_flip(tmp_path, monkeypatch, pair):
    data = create_shape_data([*pair, SYMMETRIC[0]], 12)
    recipe = create_recipe("fast", vertical_flip=True, check_flips=True)
    assert record_flipped_classes(monkeypatch, recipe, data, tmp_path) == ({0, 1, 2}, {2})


def test_asymmetric_class_without_a_mirrored_class_keeps_the_flip(tmp_path, monkeypatch):
    data = create_shape_data([LEFT, HOOK, SYMMETRIC[0]], 12)
    flipped, _ = record_flipped_classes(monkeypatch, create_recipe("fast"), data, tmp_path)
    assert flipped == {0, 1, 2}


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("tutorial", {}, {0, 1}),
        ("fast", {"flip": True}, {0, 1}),
        ("fast", {"check_flips": False}, {0, 1}),
        ("fast", {"flip": True, "check_flips": True}, set()),
    ],
)
def test_explicit_flip_is_checked_only_on_request(tmp_path, monkeypatch, name, overrides, expected):
    recipe, data = create_recipe(name, **overrides), create_shape_data([LEFT, RIGHT], 12)
    assert record_flipped_classes(monkeypatch, recipe, data, tmp_path)[0] == expected


@pytest.mark.usefixtures("skip_curves")
def test_resumed_run_uses_the_stored_decision(tmp_path, monkeypatch):
    recipe, data = create_recipe("fast", epochs=2), create_shape_data([LEFT, RIGHT, HOOK], 6)
    pv.fit(recipe, data, tmp_path / "uninterrupted", threads=1)
    run_at_step(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pv.fit(recipe, data, tmp_path / "resumed", threads=1)
    state = read_state(tmp_path / "resumed")
    assert state.unflipped_labels == {"flip": [0, 1]}
    pv.fit(recipe, data, tmp_path / "resumed", resume=True, threads=1)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")

    write_state(tmp_path, dataclasses.replace(state, unflipped_labels={}))  # as in format 2
    flipped, _ = record_flipped_classes(monkeypatch, recipe, data, tmp_path, resume=True)
    assert flipped == {0, 1, 2}
