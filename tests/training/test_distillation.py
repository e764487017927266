import dataclasses

import numpy as np
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    create_tiny_recipe,
)

import paddle_vit as pv
from paddle_vit.training.distillation import Distillation

NOISE_SPLIT = pv.Split(create_random_pixels(40), np.arange(40) % 3)


def prepare_first_batch(teacher, student, **overrides):
    recipe = pv.Recipe(bf16=False, **overrides)
    objective = Distillation(student.model, student.spec, recipe, None, teacher, NOISE_SPLIT, 1)
    augmentation = pv.Augmentation(**overrides, cells=student.spec.patch)
    statistics = teacher.spec.mean, teacher.spec.std
    batch = pv.Batches(NOISE_SPLIT.images, NOISE_SPLIT.labels, statistics, 40, 1, augmentation)[0]
    return objective, batch, objective.prepare_inputs(batch, 40, 0, 1)


@pytest.mark.parametrize("overrides", [{"flip": True}, {"shift": 0.25}, {"vertical_flip": True}])
def test_teacher_targets_match_the_augmented_batch(overrides):
    teacher = create_random_classifier()
    objective, batch, inputs = prepare_first_batch(teacher, teacher.copy(), **overrides)
    for name, expected in objective.teacher.compute_targets(batch["images"]).items():
        np.testing.assert_allclose(inputs[name], expected, atol=1 if name == "tokens" else 1e-4)


def test_cutmix_token_targets_come_from_each_patchs_source_image():
    teacher = create_random_classifier(num_layers=1, patch=4)  # each token depends on one patch
    objective, batch, inputs = prepare_first_batch(teacher, teacher.copy(), flip=True, cutmix=1.0)
    assert batch["boxes"].any() and objective.cache
    np.testing.assert_allclose(
        inputs["tokens"], objective.teacher.compute_targets(batch["images"])["tokens"], atol=1
    )
    views = np.stack([NOISE_SPLIT.images, NOISE_SPLIT.images[:, :, ::-1]], 1).reshape(-1, 8, 8, 3)
    probabilities = objective.teacher.compute_targets(teacher.normalize(views))["probabilities"]
    mix_ratio = batch["boxes"].mean(axis=1, keepdims=True)
    expected = (
        probabilities[batch["views"]] * (1 - mix_ratio)
        + probabilities[batch["other_views"]] * mix_ratio
    )
    np.testing.assert_allclose(inputs["probabilities"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "student",
    [
        {"num_layers": 1, "mlp_hidden": 8, "head": 4},
        {"hidden": 12, "img_size": 4, "patch": 1, "cutmix": 0},
        {"model": "cnn", "lr": 0.003, "cutmix": 0},
    ],
)
def test_student_follows_the_teacher_despite_wrong_labels(tmp_path, student):
    data = create_color_data()
    teacher = pv.fit(
        create_tiny_recipe("demo", epochs=4, lr=0.03), data, tmp_path / "teacher"
    ).classifier
    mislabeled = dataclasses.replace(
        data, train=pv.Split(data.train.images, (data.train.labels + 1) % 3)
    )
    recipe = create_tiny_recipe(
        "distill", **{"epochs": 4, "lr": 0.02, "first_patches": 1, **student}
    )
    run = pv.fit(recipe, mislabeled, tmp_path / "student", teacher=teacher)
    assert run.history[-1]["top1"] == 1 and run.history[-1]["loss"] < run.history[0]["loss"]
    with pytest.raises(pv.UserError, match="not the teacher"):
        pv.fit(
            recipe,
            mislabeled,
            tmp_path / "student",
            teacher=create_random_classifier(),
            resume=True,
        )


def test_a_student_adopts_the_resampling_of_its_teacher(tmp_path):
    teacher = create_random_classifier(resample="bilinear", crop_fraction=0.9)
    recipe = create_tiny_recipe("distill", model="cnn", epochs=1)
    student = pv.fit(recipe, create_color_data(), tmp_path, teacher=teacher).classifier
    assert (student.spec.resample, student.spec.crop_fraction) == ("bilinear", 0.9)
