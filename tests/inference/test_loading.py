"""A loaded model computes the same function as the saved model, or loading fails."""

import dataclasses

import numpy as np
import paddle
import pytest
from helpers import TINY, create_random_classifier, create_random_pixels
from paddle import nn

import paddle_vit as pv
from paddle_vit.models.builder import describe_model, get_weights

STATISTICS = (0.5, 0.5, 0.5)


class NegatedViT(pv.ViT):
    def forward(self, x):
        return -super().forward(x)


MODIFICATIONS = {
    "activation": lambda m: setattr(m.encoder[1].mlp, "act", nn.ReLU()),
    "scale": lambda m: setattr(m.encoder[0].msa, "sqrt_d", 1.0),
    "heads of one block": lambda m: setattr(m.encoder[1].msa, "head", 4),
    "pool": lambda m: setattr(m, "pool", lambda tokens: tokens.mean(axis=1)),
    "hook": lambda m: m.fc.register_forward_post_hook(lambda _, x, out: out + 1),
    "pre-hook": lambda m: m.emb.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "added layer": lambda m: m.encoder.append(nn.Tanh()),
    "subclass": lambda m: setattr(m, "__class__", NegatedViT),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_modified_model_loads_only_into_matching_layers(tmp_path, capsys, modification):
    classifier, pixels, path = create_random_classifier(), create_random_pixels(2), tmp_path / "a"
    MODIFICATIONS[modification](classifier.model)
    classifier.save(path)
    assert "model=" in capsys.readouterr().err
    with pytest.raises(pv.UserError, match="model="):
        pv.load(path)

    model = create_random_classifier(seed=1).model
    before = get_weights(model)
    with pytest.raises(pv.UserError, match="do not match the reference output"):
        pv.load(path, model=model)
    np.testing.assert_equal(get_weights(model), before)
    MODIFICATIONS[modification](model)
    loaded = pv.load(path, model=model)
    assert loaded.model is model
    np.testing.assert_allclose(loaded.logits(pixels), classifier.logits(pixels), atol=1e-6)


@pytest.mark.parametrize("packed", [False, True])
def test_weights_saved_with_a_patched_class_require_the_patch(tmp_path, monkeypatch, packed):
    with monkeypatch.context() as patch:
        patch.setattr(pv.TransformerEncoder, "forward", lambda self, x: x + self.msa(x))
        create_random_classifier().save(tmp_path / "a", packed)
        assert pv.load(tmp_path / "a").spec.model == "vit"
    with pytest.raises(pv.UserError, match=r"edited vit\.py"):
        pv.load(tmp_path / "a")


def test_modifications_that_the_spec_describes_load_without_model(tmp_path):
    classifier, pixels = create_random_classifier(), create_random_pixels(2)
    classifier.model.encoder = nn.Sequential(classifier.model.encoder[1])
    classifier.model.encoder[0].msa.head = 4
    classifier.model.encoder[0].mlp.dropout.p = 0.5
    pv.Pruner(classifier.model).prune(0.5)
    classifier.model.train()
    classifier.save(tmp_path / "a")
    assert all(layer.training for layer in classifier.model.sublayers())
    loaded = pv.load(tmp_path / "a")
    assert loaded.spec == dataclasses.replace(classifier.spec, num_layers=1, head=4)
    np.testing.assert_allclose(loaded.logits(pixels), classifier.logits(pixels), atol=1e-6)


def test_builtin_models_are_recognized():
    models = pv.ViT(3, 2, **TINY), pv.ResNet(3, 2), pv.SmallCnn(3, 2, 8), pv.SmallCnn(3, 2, 16)
    kinds = [describe_model(model, "ab", STATISTICS, STATISTICS, 8).model for model in models]
    assert kinds == ["vit", "resnet", "cnn", "custom"]


def test_head_width_must_match_the_class_count(tmp_path):
    classifier = create_random_classifier()
    classifier.model.fc[1] = nn.Linear(16, 2)
    for operation in (lambda: classifier.save(tmp_path / "a"), lambda: classifier.logits([])):
        with pytest.raises(pv.UserError, match="3 class names"):
            operation()


class MixedDtypeModel(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm2D(3), nn.Linear(192, 3)
        self.register_buffer("order", paddle.randperm(192))
        self.register_buffer("counts", paddle.randint(0, 99, [2, 2]) + 2**40)
        self.register_buffer("steps", paddle.randint(9, 2**30, []))
        self.register_buffer("mask", paddle.rand([1, 192]) > 0.5)
        self.register_buffer("fp64_values", paddle.rand([2, 2], "float64"))
        self.register_buffer("bf16_values", paddle.rand([2, 2]).astype("bfloat16"))

    def forward(self, x):
        x = self.norm(x).flatten(1).index_select(self.order, axis=1)
        return self.head(x * self.mask.astype("float32"))


@pytest.mark.parametrize("packed", [False, True])
def test_state_of_every_dtype_round_trips_exactly(tmp_path, packed):
    model, pixels = MixedDtypeModel(), create_random_pixels(2)
    model(paddle.rand([4, 3, 8, 8]))  # updates the running statistics
    pv.Pruner(model).prune(0.5)
    classifier = pv.Classifier(model, describe_model(model, "abc", STATISTICS, STATISTICS, 8))
    classifier.save(tmp_path / "a", packed)
    loaded = pv.load(tmp_path / "a", model=MixedDtypeModel())
    expected, actual = get_weights(model), get_weights(loaded.model)
    for key in expected.keys() - {"head.weight"}:
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)
    np.testing.assert_allclose(loaded.logits(pixels), classifier.logits(pixels), atol=5e-3)
    assert pv.Pruner(loaded.model).sparsity == 0.5
