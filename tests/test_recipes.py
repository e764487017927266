import dataclasses
import json

import numpy as np
import paddle
import pytest

import paddle_vit as pv
from paddle_vit.config import RECIPE_FIELDS
from paddle_vit.training import schedules


def test_lr_schedule_matches_the_tutorial_log():
    factor = schedules.create_lr_schedule(pv.get_recipe("tutorial"), steps_per_epoch=391)
    rates = [round(1000 * factor(391 * epoch + 7)) for epoch in range(19, 200, 20)]
    assert rates == [988, 931, 832, 702, 552, 397, 253, 134, 51, 12]
    assert pv.get_scheduler(10, 0, np.float32(0.5))() == 0.5


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_label_smoothing_accepts_each_label_dtype_and_shape(dtype, shape):
    probabilities = np.array([[0.7, 0.2, 0.1], [0.5, 0.3, 0.2]])
    labels = np.array([0, 2], dtype)
    expected = -(np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8]]) * np.log(probabilities)).sum() / 2
    logits, labels = np.float32(np.log(probabilities)), labels.reshape(shape)
    loss = pv.LabelSmoothingCrossEntropyLoss(3, 0.2)(*map(paddle.to_tensor, (logits, labels)))
    assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": 1}, "did you mean 'epochs'"),
        ({"epochs": -1}, "at least 0"),
        ({"epochs": 1.5}, "type int"),
        ({"epochs": None}, "type int"),
        ({"lr": float("nan")}, "lr must"),
        ({"optimizer": "lion"}, "one of"),
    ],
)
def test_invalid_overrides_are_rejected(overrides, message):
    with pytest.raises(pv.UserError, match=message):
        pv.get_recipe("fast", **overrides)


def test_resolved_schedule_depends_on_dataset_size_and_epochs():
    small, large = (pv.get_recipe("finetune").resolve_schedule(images) for images in (60, 50_000))
    assert small.batch_size == 8 and small.epochs > 10 and small.vertical_flip and small.colour
    assert large.epochs == 1 and large.flip and not (large.vertical_flip or large.colour)
    assert pv.get_recipe("finetune", colour=0.1).resolve_schedule(50_000).colour == 0.1
    assert pv.get_recipe("finetune", epochs=2).resolve_schedule(60).epochs == 2
    assert pv.get_recipe("tutorial").resolve_schedule(60).batch_size == 60
    cutmix = [pv.get_recipe("fast", epochs=n).resolve_schedule(50_000).cutmix for n in (3, 15, 200)]
    assert cutmix[0] == 0 < cutmix[1] < cutmix[2] == 1


def test_an_override_equal_to_the_inherited_value_is_still_an_override():
    inherited = pv.get_recipe("finetune")
    overridden = inherited.with_overrides(colour=inherited.colour)
    assert inherited.get_overrides() == {"name": "finetune"}
    assert overridden.get_overrides() == {"name": "finetune", "colour": inherited.colour}
    assert overridden.resolve_schedule(50_000).colour == inherited.colour
    assert overridden != inherited


@pytest.mark.parametrize("epochs", [1, 4, 30])
@pytest.mark.parametrize(("image_count", "is_small"), [(450, True), (5056, True), (5057, False)])
def test_small_dataset_settings_do_not_depend_on_epochs(epochs, image_count, is_small):
    recipe = pv.get_recipe("finetune", epochs=epochs).resolve_schedule(image_count)
    enabled = recipe.vertical_flip, recipe.shift, recipe.colour, recipe.bold_below
    assert {*map(bool, enabled), recipe.layer_decay < 1} == {is_small}


@pytest.mark.parametrize("overrides", [{}, {"colour": 0.3}, {"shift": 0.1}])
def test_values_round_trip_with_their_overrides(overrides):
    recipe = pv.get_recipe("finetune", **overrides)
    restored = pv.Recipe(**json.loads(json.dumps(recipe.values())))
    assert restored == recipe and hash(restored) == hash(recipe)
    assert restored.resolve_schedule(50_000).values() == recipe.resolve_schedule(50_000).values()


def test_a_replaced_value_is_an_override():
    recipe, expected = pv.get_recipe("finetune"), pv.get_recipe("finetune", colour=0.1)
    assert dataclasses.replace(recipe, colour=0.1) == expected
    assert pv.Recipe(**recipe.values() | {"colour": 0.1}) == expected


def test_every_hyperparameter_belongs_to_a_group():
    ungrouped = set(dataclasses.fields(pv.Recipe)) - set(RECIPE_FIELDS)
    assert {field.name for field in ungrouped} == {"name", "base_values"}


@pytest.mark.parametrize("steps", [1, 2, 7, 100, 1001])
@pytest.mark.parametrize("until", [0, 0.5, 0.99])
def test_gradual_pruning_rises_to_its_target(steps, until):
    recipe = pv.get_recipe("fast", sparsity=0.75, prune_until=until)
    per_step = (schedules.get_target_sparsity(recipe, step, steps) for step in range(steps))
    targets = [sparsity for sparsity in per_step if sparsity]
    assert targets == sorted(targets) and targets[-1] == 0.75
