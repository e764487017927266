"""`fit` with a custom model, dataset and loss."""

import copy
import random
import signal

import numpy as np
import paddle
import pytest
from helpers import (
    TINY,
    assert_same_weights,
    create_color_data,
    create_random_classifier,
    create_tiny_recipe,
    run_at_step,
    write_image_directory,
)
from paddle import nn

import paddle_vit as pv
from paddle_vit.models.builder import get_weights
from paddle_vit.training.state import read_state

DATA = create_color_data()


class HybridViT(pv.ViT):
    def __init__(self):
        super().__init__(num_classes=3, **TINY)
        self.stem = nn.Sequential(nn.Conv2D(3, 3, 3, padding=1), nn.BatchNorm2D(3), nn.ReLU())

    def embed(self, images):
        return super().embed(self.stem(images))


def create_model(kind, seed=1):
    paddle.seed(seed)
    if kind == "hybrid":
        return HybridViT()
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.Dropout(0.1), nn.Linear(8, 3))


@pytest.mark.parametrize("kind", ["hybrid", "plain"])
def test_custom_model_trains_prunes_resumes_and_loads(tmp_path, monkeypatch, capsys, kind):
    recipe, model = create_tiny_recipe("fast", epochs=4, lr=0.02, sparsity=0.5), create_model(kind)
    run = pv.fit(recipe, DATA, tmp_path / "uninterrupted", model=model)
    assert run.classifier.model is model and run.history[-1]["top1"] == 1
    stderr = capsys.readouterr().err
    assert "scaled_init, whiten, local_heads" in stderr and "first_patches" in stderr
    assert pv.Pruner(model).sparsity == 0.5

    run_at_step(monkeypatch, 4, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pv.fit(recipe, DATA, tmp_path / "resumed", model=create_model(kind))
    with pytest.raises(pv.UserError, match="pass it to fit again"):
        pv.fit(recipe, DATA, tmp_path / "resumed", resume=True)
    pv.fit(recipe, DATA, tmp_path / "resumed", model=create_model(kind, seed=2), resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")

    with pytest.raises(pv.UserError, match="model="):
        pv.load(run.folder)
    loaded, images = pv.load(run.folder, model=create_model(kind, seed=3)), DATA.test.images
    np.testing.assert_allclose(loaded.logits(images), run.classifier.logits(images), atol=1e-6)


def test_custom_model_trains_in_place_without_side_effects(tmp_path):
    model = create_random_classifier().model
    model.pos_embedding.set_value(model.pos_embedding * 50)  # gets a rate multiplier
    initial_weights = get_weights(model)

    def get_attributes():
        hooks = [len(layer._forward_pre_hooks) for layer in model.sublayers(True)]
        flags = [(dict(p.optimize_attr), p.stop_gradient) for p in model.parameters()]
        return hooks, flags, sorted(vars(model))

    initial_attributes = get_attributes()
    for attempt in "12":  # Paddle numbers a second_data optimizer's state differently
        recipe = create_tiny_recipe("finetune", freeze=["emb", "encoder.0"], first_patches=0.5)
        run = pv.fit(recipe, DATA, tmp_path / attempt, model=model)
    assert get_attributes() == initial_attributes and all(
        p.grad is None for p in model.parameters()
    )
    for key, weight in get_weights(model).items():
        assert (weight == initial_weights[key]).all() == key.startswith(("emb.", "encoder.0."))
        assert np.abs(weight - initial_weights[key]).max() < 0.1
    assert run.classifier.spec.mean == create_random_classifier().spec.mean
    assert any("moment1" in key for key in read_state(run.folder).optimizer)


def test_frozen_batch_norm_keeps_its_statistics(tmp_path):
    model = create_model("hybrid")
    for parameter in model.stem.parameters():
        parameter.stop_gradient = True
    initial_weights = get_weights(model.stem)
    pv.fit(create_tiny_recipe(), DATA, tmp_path, model=model)
    np.testing.assert_equal(get_weights(model.stem), initial_weights)


def test_overridden_forward_is_trained_and_checked_on_resume(tmp_path):
    class ZeroInputViT(pv.ViT):
        def forward(self, x):
            return super().forward(x * 0)

    recipe = create_tiny_recipe("fast", epochs=3)
    run = pv.fit(recipe, DATA, tmp_path, model=ZeroInputViT(num_classes=3, **TINY))
    assert run.history[-1]["top1"] == pytest.approx(1 / 3) and run.history[-1]["loss"] > 1.05
    with pytest.raises(pv.UserError, match="modified"):
        pv.fit(recipe, DATA, tmp_path, model=pv.ViT(num_classes=3, **TINY), resume=True)


@pytest.mark.parametrize("weights", [None, [1.0, 9.0, 0.2]])
def test_custom_loss_matches_a_plain_sgd_step(tmp_path, weights):
    loss = nn.CrossEntropyLoss(weights and paddle.to_tensor(weights))
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    reference = copy.deepcopy(model)
    fields = {"optimizer": "sgd", "lr": 0.1, "schedule": "constant", "bf16": False}
    recipe = pv.Recipe(img_size=8, epochs=1, batch_size=48, min_batches=1, **fields)
    run = pv.fit(recipe, DATA, tmp_path, model=model, loss=loss, threads=3)
    images = paddle.to_tensor(run.classifier.normalize(DATA.train.images))
    expected = loss(reference(images), paddle.to_tensor(DATA.train.labels))
    expected.backward()
    assert run.history[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    expected_weight = reference[1].weight - 0.1 * reference[1].weight.grad
    np.testing.assert_allclose(model[1].weight, expected_weight, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": pv.ViT}, "built"),
        ({"model": pv.ViT(num_classes=5, **TINY)}, "3 class"),
        ({"model": pv.ViT(num_classes=3, **TINY), "init": "shipped"}, "own weights"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "mean"),
        ({"init": 3}, "path or a pv.Classifier"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, arguments, message):
    with pytest.raises(pv.UserError, match=message):
        pv.fit(create_tiny_recipe(), DATA, tmp_path, **arguments)


class JitteredDataset(paddle.io.Dataset):
    def __init__(self, split):
        self.split, self.read_count, self.should_fail = split, 0, False

    def __len__(self):
        return len(self.split)

    def __getitem__(self, index):
        if self.should_fail:
            raise ZeroDivisionError("dataset error")
        self.read_count += 1
        image, label = self.split[index]
        return np.float32(image.transpose(2, 0, 1) / 99 + random.random() / 9), label


def test_float_tensors_are_read_each_epoch_and_resume_exactly(tmp_path, monkeypatch):
    def create_data():
        return pv.Data(JitteredDataset(DATA.train), JitteredDataset(DATA.test), DATA.classes)

    recipe, first_data = create_tiny_recipe("fast", epochs=5), create_data()
    run = pv.fit(recipe, first_data, tmp_path / "uninterrupted")
    assert first_data.train.source.read_count >= 5 * 48 and run.history[-1]["top1"] == 1
    with pytest.raises(pv.UserError, match="tensors"):
        pv.load(run.folder).predict(DATA.test.images[0])
    second_data = create_data()
    run_at_step(monkeypatch, 7, lambda _: setattr(second_data.train.source, "should_fail", True))
    with pytest.raises(ZeroDivisionError, match="dataset error"):
        pv.fit(recipe, second_data, tmp_path / "resumed")
    pv.fit(recipe, create_data(), tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_stop_training_finishes_the_run_and_persists_on_resume(tmp_path):
    def stop_after_two_epochs(history):
        if len(history) == 2:
            raise pv.StopTraining

    for _ in range(2):
        recipe = create_tiny_recipe(epochs=9, eval_images=3)
        run = pv.fit(recipe, DATA, tmp_path, on_epoch=stop_after_two_epochs, resume=True)
        assert [record["images"] for record in run.history] == [3, 15]
        assert pv.load(tmp_path / "finished.pdparams").origin["epochs"] == 2


def test_init_classifier_matches_its_file_and_is_not_modified(tmp_path):
    init = create_random_classifier()
    init.save(tmp_path / "init")
    pv.fit(create_tiny_recipe(), DATA, tmp_path / "object", init=init)
    pv.fit(create_tiny_recipe(), DATA, tmp_path / "file", init=tmp_path / "init")
    assert_same_weights(tmp_path / "object", tmp_path / "file")
    np.testing.assert_equal(get_weights(init.model), get_weights(create_random_classifier().model))
    assert not init.provenance


def test_weights_store_the_resolved_recipe_without_local_paths(tmp_path):
    directory = write_image_directory(tmp_path / "photos", {"a": 6, "b": 6})
    first = pv.fit(create_tiny_recipe(epochs=1), directory, tmp_path / "first").folder
    run = pv.fit("head", directory, tmp_path / "second", init=first, teacher=first)
    origin = pv.load(run.folder).origin
    stored = pv.Recipe(**origin["resolved_recipe"])
    assert (stored.data, stored.init, stored.batch_size) == ("photos", "first", 8)
    assert tmp_path.name not in str(origin)


def test_model_of_a_pruned_classifier_keeps_its_provenance(tmp_path):
    pruned = pv.prune(create_random_classifier(), 0.5, data=DATA).classifier
    swapped = pv.Data(DATA.test, DATA.train, DATA.classes)
    run = pv.fit(create_tiny_recipe(epochs=1), swapped, tmp_path, model=pruned.model)
    assert run.history[-1]["left_out"] == len(DATA.train)


def test_run_names_the_classes_that_it_drops_from_init(tmp_path, capsys):
    data = pv.Data(DATA.train, DATA.test, ("red", "cyan", "pink"))
    pv.fit("head", data, tmp_path, init=create_random_classifier())
    assert "will not predict blue, green:" in capsys.readouterr().err


def test_recipe_selects_the_annotation_columns_and_history_names_the_split(tmp_path):
    directory = write_image_directory(tmp_path / "photos", {"a": 6})
    rows = [
        f"a/{i}.png,{'xy'[i % 2]},{'牛羊'[i % 2]},{'train' if i < 4 else 'val'}" for i in range(6)
    ]
    (directory / "labels.csv").write_text("\n".join(["image,label,animal,part", *rows]), "gbk")
    recipe = create_tiny_recipe(
        epochs=0, label_column="animal", split_column="part", encoding="gbk"
    )
    run = pv.fit(recipe, directory, tmp_path / "run")
    assert set(run.classifier.classes) == {"牛", "羊"} and run.history[-1]["scored_on"] == "val"
