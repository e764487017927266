import dataclasses
import pickle

import numpy as np
import paddle
import pytest
from helpers import (
    MaliciousPickle,
    create_color_data,
    create_random_checkpoint,
    create_random_classifier,
)

import paddle_vit as pv
from paddle_vit.data.builtin import CIFAR100_CLASSES, TUTORIAL_STATISTICS
from paddle_vit.inference import checkpoint, serialization
from paddle_vit.models.builder import build_model
from paddle_vit.models.spec import ModelSpec


def test_saved_file_is_a_plain_state_dict_with_metadata(tmp_path):
    saved = create_random_checkpoint(classes=("猫", "$5 & 10_%", "=1+1"))
    checkpoint.save_checkpoint(tmp_path / "a.pdparams", saved)
    state_dict = paddle.load(str(tmp_path / "a.pdparams"))
    assert build_model(saved.spec).set_state_dict(state_dict) == ([], [])
    np.testing.assert_equal(
        {key: value.numpy() for key, value in state_dict.items()}, saved.weights
    )
    assert pv.load(tmp_path / "a.pdparams").spec == saved.spec


@pytest.mark.parametrize("protocol", [2, 4])
def test_bare_state_dict_requires_head(tmp_path, protocol):
    path, saved = str(tmp_path / "a.pdparams"), create_random_checkpoint(is_cls_token=False)
    paddle.save(build_model(saved.spec, saved.weights).state_dict(), path, protocol=protocol)
    with pytest.raises(pv.UserError, match="--head"):
        pv.load(path)
    loaded = pv.load(path, head=2)
    np.testing.assert_equal(loaded.to_checkpoint().weights, saved.weights)
    assert (loaded.spec.img_size, loaded.spec.patch, loaded.spec.is_cls_token) == (8, 2, False)
    assert loaded.evaluate(create_color_data()).images == 15  # unnamed classes match by index


def test_bare_state_dict_with_tutorial_shapes_loads_without_head(tmp_path):
    paddle.save(pv.ViT(num_classes=100, mlp_hidden=384).state_dict(), str(tmp_path / "a"))
    with pytest.warns(UserWarning, match="CIFAR-100"):
        classifier = pv.load(tmp_path / "a")
    assert (classifier.spec.head, classifier.classes[99]) == (12, "worm")


@pytest.mark.parametrize("packed", [True, False])
def test_truncated_file_is_rejected(tmp_path, packed):
    classifier, path = create_random_classifier(), tmp_path / "a"
    pv.Pruner(classifier.model).prune(0.5)
    classifier.save(path, packed)
    content = path.read_bytes()
    for length in [0, len(content) - 2, *np.random.default_rng(0).integers(len(content), size=40)]:
        path.write_bytes(content[:length])
        with pytest.raises(pv.UserError, match=r"empty|truncated"):
            pv.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (pickle.dumps({"linear_0.w_0_moment1_0": np.zeros(1)}), "optimizer"),
        (pickle.dumps([1]), "no state dict"),
        (pickle.dumps({"a": np.array([None])}), "expected a numeric dtype"),
        (pickle.dumps({}) + b'\npaddle_vit {"version": 99}', "newer"),
        (b"PK\x03\x04", "not a pickle"),
    ],
)
def test_invalid_file_raises_a_specific_error(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(pv.UserError, match=message):
        pv.load(tmp_path / "a")


def test_loading_runs_no_code(tmp_path):
    (tmp_path / "a").write_bytes(MaliciousPickle(tmp_path / "executed").dumps())
    with pytest.raises(pv.UserError, match="mkdir"):
        pv.load(tmp_path / "a")
    assert not (tmp_path / "executed").exists()


def test_shipped_weights_are_the_tutorial_model_and_cannot_be_overwritten():
    classifier = pv.load()
    assert classifier.to_checkpoint().spec == ModelSpec(CIFAR100_CLASSES, *TUTORIAL_STATISTICS)
    with pytest.raises(pv.UserError, match="shipped"):
        classifier.save(checkpoint.get_shipped_weights_path())


def test_bf16_weights_load_and_integer_weights_are_rejected(tmp_path):
    path, classifier = str(tmp_path / "a"), create_random_classifier()
    state = classifier.model.state_dict()
    paddle.save({key: tensor.astype("bfloat16") for key, tensor in state.items()}, path)
    for key, weight in pv.load(path, head=2).to_checkpoint().weights.items():
        np.testing.assert_allclose(weight, state[key].numpy(), rtol=2**-7)
    paddle.save({**state, "emb.weight": state["emb.weight"].astype("int8")}, path)
    with pytest.raises(pv.UserError, match=r"emb\.weight.*int8"):
        pv.load(path, head=2)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("num_layers", 10**9, "num_layers"),
        ("hidden", "16", "hidden"),
        ("hidden", 10**6, "hidden"),
        ("img_size", 100_000, "img_size"),
        ("patch", 0, "patch"),
        ("patch", 128, "patches"),
        ("std", [0.5], "std"),
        ("std", [0.5, 0, 0.5], "positive"),
        ("mean", None, "mean"),
        ("mean", ["a", "b", "c"], "mean"),
        ("classes", [1, 2, 3], "a string"),
        ("classes", ["a"] * 100_001, "classes"),
        ("resize", "stretch", "resize"),
        ("model", "mixer", "mixer"),
        ("color", "red", "color"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_invalid_spec_error_names_the_field(tmp_path, field, value, message):
    checkpoint.save_checkpoint(tmp_path / "a", create_random_checkpoint())
    arrays, metadata = serialization.read_arrays(tmp_path / "a")
    metadata["spec"][field] = value
    serialization.write_arrays(tmp_path / "a", arrays, metadata)
    with pytest.raises(pv.UserError, match=message):
        pv.load(tmp_path / "a")


def test_spec_with_numpy_scalars_is_serializable(tmp_path):
    spec = ModelSpec("ab", np.float32([0.5]), np.float32([0.25]), np.int64(8), model="cnn")
    pv.Classifier(build_model(spec), spec).save(tmp_path / "a")
    assert pv.load(tmp_path / "a").spec == ModelSpec("ab", (0.5,), (0.25,), 8, model="cnn")


def test_size_limits_allow_vit_huge():
    names, statistics = tuple(map(str, range(21_843))), (0.5,) * 3
    vit_huge = {"num_layers": 32, "hidden": 1280, "mlp_hidden": 5120, "head": 16}
    assert ModelSpec(names, statistics, statistics, 1024, 64, **vit_huge).patch_size == 16
    with pytest.raises(pv.UserError, match="billion parameters"):
        ModelSpec(names, statistics, statistics, **{**vit_huge, "hidden": 8192})
    with pytest.raises(pv.UserError, match="attention scores"):
        ModelSpec(names, statistics, statistics, 1024, 64, **{**vit_huge, "head": 1280})


def test_spec_serializes_every_field_and_requires_every_key():
    spec = create_random_checkpoint(resize="pad", value_range=(1, 9), img_width=4).spec
    stored = spec.to_dict()
    assert len(stored) == len(dataclasses.fields(ModelSpec))
    assert ModelSpec.from_dict(stored) == spec
    for missing_key in stored:
        with pytest.raises(pv.UserError, match=f"missing the key '{missing_key}'"):
            ModelSpec.from_dict({key: stored[key] for key in stored if key != missing_key})
