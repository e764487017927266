import contextlib
import dataclasses
import errno
import importlib.util
import json
import logging
import re
import tempfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import TINY, create_color_data, create_random_classifier, create_random_pixels
from paddle import nn
from PIL import Image

import paddle_vit as pv
from paddle_vit import fileio
from paddle_vit.inference import export
from paddle_vit.inference.export import compare_int8
from paddle_vit.inference.export_paddle import create_paddle_runner
from paddle_vit.inference.ood import OodDetector
from paddle_vit.models.builder import describe_model
from paddle_vit.models.convnets import ResNet, SmallCnn

SPECIAL_CHARACTER_NAMES = ("$5 & 10_%$", "<b>=1+1", "猫")
MANUAL = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text(encoding="utf-8")
FORMAT_2 = Path(__file__).parents[1] / "format_2"
HAS_ONNX = all(map(importlib.util.find_spec, export._ONNX_PACKAGES))
needs_onnx = pytest.mark.skipif(not HAS_ONNX, reason="requires the onnx extra")


def create_custom_classifier(model, **spec):
    model.eval()
    return pv.Classifier(
        model, describe_model(model, SPECIAL_CHARACTER_NAMES, (0.5,) * 3, (0.2,) * 3, 8, **spec)
    )


class CustomPoolViT(pv.ViT):
    def pool(self, tokens):
        return 2 * tokens[:, 0] + tokens[:, 1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A pruned model with custom preprocessing, exported as on CUDA to a non-ASCII path."""
    directory = tmp_path_factory.mktemp("served") / "张 三"
    directory.mkdir()
    classifier = create_random_classifier(
        classes=SPECIAL_CHARACTER_NAMES, resize="pad", value_range=(1000.0, 5000.0)
    )
    pv.Pruner(classifier.model).prune(0.5)
    features = classifier.features(create_random_pixels(30))
    detector = OodDetector.fit(features, np.arange(30) % 3, np.arange(30))
    detector = OodDetector.from_dict(detector.to_dict())  # rounded, as it is stored
    similarities = (features @ detector.class_centroids.T).max(1) / np.linalg.norm(features, axis=1)
    threshold = float(np.sort(similarities)[:2].mean())  # flags exactly one image
    classifier.ood_detector = dataclasses.replace(detector, threshold=threshold)
    save = paddle.jit.save

    def save_as_on_cuda(*arguments, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
            save(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(directory))
        patch.setattr(paddle.jit, "save", save_as_on_cuda)
        pv.export_model(classifier, directory / "served")
        if HAS_ONNX:
            pv.export_model(classifier, directory / "model.onnx", "onnx")
    return classifier, directory


@pytest.mark.parametrize("snippet", [0, pytest.param(1, marks=needs_onnx)])
def test_manual_snippets_match_predict(exported, snippet, monkeypatch, capsys):
    classifier, directory = exported
    monkeypatch.chdir(directory)
    rng = np.random.default_rng(0)
    transparent = rng.integers(256, size=(20, 50, 4), dtype=np.uint8)
    high_bit_depth = rng.integers(1000, 5000, size=(30, 11), dtype=np.uint16)
    for image in (transparent, high_bit_depth):
        Image.fromarray(image).save("photo.jpg", "PNG")
        exec(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[snippet], names := {})
        np.testing.assert_allclose(names["logits"], classifier.logits("photo.jpg"), atol=1e-4)
        assert capsys.readouterr().out.strip() == classifier.predict("photo.jpg").classes[0]


@needs_onnx
def test_onnx_file_is_valid_and_runs_in_onnxruntime(exported, capfd):
    import onnx
    import onnxruntime

    classifier, directory = exported
    content = (directory / "model.onnx").read_bytes()
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    assert "Constant" not in {node.op_type for node in model.graph.node}
    assert [output.name for output in model.graph.output] == ["logits"]
    session = onnxruntime.InferenceSession(content)
    assert capfd.readouterr() == ("", "")
    (logits,) = session.run(None, {"pixels": create_random_pixels(5)})
    np.testing.assert_allclose(logits, classifier.logits(create_random_pixels(5)), atol=1e-4)


@needs_onnx
def test_onnx_file_preserves_spec_and_ood_detector(exported):
    classifier, directory = exported
    loaded, pixels = pv.load(directory / "model.onnx"), create_random_pixels(30)
    assert loaded.spec == classifier.spec
    flags = [prediction.unfamiliar for prediction in loaded.predict(pixels)]
    assert flags == [prediction.unfamiliar for prediction in classifier.predict(pixels)]
    assert sum(flags) == 1


def test_export_does_not_overwrite(exported):
    classifier, directory = exported
    with pytest.raises(pv.UserError, match="exists"):
        pv.export_model(classifier, directory / "served")


def test_a_subclass_exports_its_own_forward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier, pixels = (
        create_custom_classifier(CustomPoolViT(3, 3, **TINY)),
        create_random_pixels(4),
    )
    pv.Pruner(classifier.model).prune(0.5)
    expected = classifier.logits(pixels)
    run = create_paddle_runner(pv.export_model(classifier, "served"))
    np.testing.assert_allclose(run(pixels), expected, atol=1e-4)
    packed = pv.load(
        pv.export_model(classifier, "packed", "packed"), model=CustomPoolViT(3, 3, **TINY)
    )
    np.testing.assert_allclose(packed.logits(pixels), expected, atol=0.1)
    np.testing.assert_array_equal(classifier.logits(pixels), expected)


def test_resnet_export_writes_nothing_to_stdout(tmp_path, capfd):
    pv.export_model(create_random_classifier(model="resnet"), tmp_path)
    assert (tmp_path / "model.json").exists() and not capfd.readouterr().out


def test_tensor_model_export_takes_floats(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    layers = nn.Conv2D(3, 2, 3), nn.BatchNorm2D(2), nn.Flatten(), nn.Linear(72, 3)
    classifier = create_custom_classifier(nn.Sequential(*layers), takes_tensors=True)
    run = create_paddle_runner(pv.export_model(classifier, "served"))
    assert "float32 [N, 3, 8, 8]" in capsys.readouterr().err
    images = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)
    np.testing.assert_allclose(run(images), classifier.model(paddle.to_tensor(images)), atol=1e-4)
    assert json.loads(Path("served/preprocessing.json").read_bytes()) is None


@needs_onnx
def test_unsupported_onnx_operator_is_reported(tmp_path):
    class LgammaLinear(nn.Linear):
        def forward(self, x):
            return super().forward(paddle.lgamma(x.flatten(1).abs() + 1))

    with pytest.raises(pv.UserError, match=r"unsupported operator 'lgamma'.*--format paddle"):
        pv.export_model(create_custom_classifier(LgammaLinear(192, 3)), tmp_path / "a.onnx", "onnx")
    assert not list(tmp_path.iterdir())


def test_verification_uses_a_cpu_copy_as_reference(tmp_path, monkeypatch):
    classifier = create_random_classifier()
    compute_logits = classifier.logits
    monkeypatch.setattr(classifier, "logits", lambda x: compute_logits(x) + 3e-3)  # as TF32 rounds
    assert (pv.export_model(classifier, tmp_path) / "model.json").exists()


def test_failed_verification_writes_no_file(tmp_path, monkeypatch):
    classifier = create_random_classifier()
    monkeypatch.setattr(
        export, "create_paddle_runner", lambda _: lambda x: classifier.logits(x) + 0.01
    )
    with pytest.raises(pv.UserError, match=r"max logit error 0\.01 exceeds tolerance 0\.001"):
        pv.export_model(classifier, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_full_disk_leaves_no_file(tmp_path, monkeypatch):
    atomic_write, remaining_writes = fileio.atomic_write, [2]

    @contextlib.contextmanager
    def write_until_disk_is_full(path):
        with atomic_write(path) as file:
            yield file
            remaining_writes[0] -= 1
            if remaining_writes[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(fileio, "atomic_write", write_until_disk_is_full)
    with pytest.raises(OSError, match=r"No space.*classes\.json"):
        pv.export_model(create_random_classifier(), tmp_path / "new" / "served")
    assert not list(tmp_path.iterdir())


@needs_onnx
def test_int8_weights_cannot_saturate(tmp_path):
    import onnx

    classifier, data = create_random_classifier(), create_color_data()
    written = export.write_export(classifier, tmp_path, "onnx", True, data)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(written.path).graph.initializer)
    matrices = [array for array in arrays if array.dtype == np.int8 and array.ndim == 2]
    assert len(matrices) == 9  # all but the embedding
    assert max(np.abs(matrix).max() for matrix in matrices) == 64
    actual, expected = (
        model.logits(data.test.images) for model in (pv.load(written.path), classifier)
    )
    assert 0 < np.abs(actual - expected).max() < 0.2
    assert written.to_dict()["agreement"] == np.mean(actual.argmax(1) == expected.argmax(1))
    assert written.int8.to_dict().keys() == {"images", "agreement", "speedup"}
    assert "of 15 images" in written.describe()


@needs_onnx
def test_int8_skips_a_layer_with_activation_outliers(tmp_path):
    classifier, data = create_random_classifier(mlp_hidden=4096), create_color_data()
    mlp = classifier.model.encoder[0].mlp
    bias, weight = mlp.fc1.bias.numpy(), mlp.fc2.weight.numpy()
    bias[0], weight[0] = 1e4, 0  # an outlier that would round every other unit to zero
    mlp.fc1.bias.set_value(bias)
    mlp.fc2.weight.set_value(weight)
    written = pv.load(pv.export_model(classifier, tmp_path, "onnx", int8=True, data=data))
    actual, expected = (model.logits(data.test.images) for model in (written, classifier))
    assert np.abs(actual - expected).max() < 0.2


@needs_onnx
def test_int8_export_preserves_the_logging_disable_level(tmp_path):
    logging.disable(logging.INFO)
    try:
        pv.export_model(
            create_random_classifier(), tmp_path, "onnx", int8=True, data=create_color_data()
        )
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


@needs_onnx
def test_onnx_file_from_release_0_3_0_reproduces_its_logits():
    logits = pv.load(FORMAT_2 / "model.onnx").logits(create_random_pixels(2))
    np.testing.assert_allclose(logits, np.load(FORMAT_2 / "onnx_logits.npy"), atol=1e-5)


@needs_onnx
@pytest.mark.parametrize(
    ("create_model", "channel_count", "int8_matrix_count"),
    [
        (lambda: pv.ViT(3, 3, **TINY), 3, 9),
        (lambda: pv.ViT(1, 3, **TINY, is_cls_token=False), 1, 9),
        (lambda: ResNet(3, 3), 3, 1),
        (lambda: SmallCnn(1, 3, 8), 1, 1),
    ],
    ids=["vit", "grayscale-vit-without-class-token", "resnet", "grayscale-cnn"],
)
def test_builtin_models_give_the_same_logits_in_both_onnx_runtimes(
    tmp_path, create_model, channel_count, int8_matrix_count
):
    import onnx
    from onnx.reference import ReferenceEvaluator

    from paddle_vit.inference import export_onnx

    paddle.seed(0)
    model = create_model()
    model.eval()
    spec = describe_model(
        model, SPECIAL_CHARACTER_NAMES, (0.5,) * channel_count, (0.2,) * channel_count, 8
    )
    classifier = pv.Classifier(model, spec)
    pixels = np.ascontiguousarray(create_random_pixels(2)[..., :channel_count])
    expected = classifier.logits(pixels)
    fp32 = onnx.load(pv.export_model(classifier, tmp_path, "onnx"))
    int8 = export_onnx.quantize_model(fp32, pixels, tmp_path)
    assert sum(node.op_type == "MatMulInteger" for node in int8.graph.node) == int8_matrix_count
    scale = np.abs(expected).max()
    # In int8, a rounding difference between runtimes can move an activation by one level.
    for model, paddle_tolerance, runtime_tolerance in ((fp32, 1e-4, 1e-4), (int8, 0.1, 0.01)):
        assert {node.domain for node in model.graph.node} == {""}
        logits = export_onnx.create_onnx_runner(model)(pixels)
        np.testing.assert_allclose(logits, expected, atol=paddle_tolerance * scale)
        (reference_logits,) = ReferenceEvaluator(model).run(None, {"pixels": pixels})
        np.testing.assert_allclose(reference_logits, logits, atol=runtime_tolerance * scale)


class ConvolutionalPatches(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2D(3, 4, 3, stride=2, padding=1)
        self.second = nn.Conv2D(4, 48, 3, stride=2, padding=1)

    def forward(self, images):
        return self.second(nn.functional.gelu(self.first(images))).flatten(2).transpose([0, 2, 1])


class NoResidual(pv.TransformerEncoder):
    def forward(self, x):
        return self.mlp(self.layer2(self.msa(self.layer1(x))))


@needs_onnx
@pytest.mark.parametrize("takes_tensors", [False, True])
def test_the_custom_models_of_the_manual_export_to_onnx(tmp_path, takes_tensors):
    import onnxruntime

    paddle.seed(0)
    model = CustomPoolViT(3, 3, **TINY)
    model.patches, model.encoder = ConvolutionalPatches(), nn.Sequential(NoResidual(16, 24, 2))
    classifier = create_custom_classifier(model, takes_tensors=takes_tensors)
    session = onnxruntime.InferenceSession(pv.export_model(classifier, tmp_path, "onnx"))
    images = np.random.default_rng(0).standard_normal((5, 3, 8, 8), np.float32)
    name, inputs = ("images", images) if takes_tensors else ("pixels", create_random_pixels(5))
    assert session.get_inputs()[0].shape == ["N", *inputs.shape[1:]]
    assert session.get_outputs()[0].shape == ["N", 3]
    (logits,) = session.run(None, {name: inputs})
    np.testing.assert_allclose(logits, classifier.logits(inputs), atol=1e-4)


def test_low_int8_agreement_is_rejected():
    logits = np.eye(20)
    with pytest.raises(pv.UserError, match=r"only 80\.0% of 20"):
        compare_int8(lambda x: x, lambda x: x * (x[:, 16:].sum() == 0), logits, threads=2)


@pytest.mark.parametrize(
    ("format", "int8", "with_data", "message"),
    [("paddle", True, True, "--format onnx"), ("onnx", True, False, "--data"), ("tf", 0, 0, "tf")],
)
def test_invalid_export_requests_are_rejected(tmp_path, format, int8, with_data, message):
    data = create_color_data() if with_data else None
    with pytest.raises(pv.UserError, match=message):
        pv.export_model(create_random_classifier(), tmp_path, format, int8=int8, data=data)
