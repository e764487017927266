"""Uses a minimal graph whose logits are an image's mean color."""

import json

import numpy as np
import pytest
from helpers import create_color_data, create_random_checkpoint, create_random_pixels

import paddle_vit as pv
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.errors import NothingToScoreError
from paddle_vit.inference import checkpoint

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")


def write_onnx(path, with_metadata=True, **changes):
    helper, types = onnx.helper, onnx.TensorProto
    nodes = [
        helper.make_node("Cast", ["pixels"], ["floats"], to=types.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["logits"], axes=[1, 2], keepdims=0),
    ]
    pixels = helper.make_tensor_value_info("pixels", types.UINT8, [None, 8, 8, 3])
    logits = helper.make_tensor_value_info("logits", types.FLOAT, [None, 3])
    graph = helper.make_graph(nodes, "mean_color", [pixels], [logits])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    saved = create_random_checkpoint()
    saved.provenance = TrainingProvenance().add_dataset(create_color_data())
    if with_metadata:
        metadata = checkpoint.encode_metadata(saved) | {"kind": "onnx"} | changes
        helper.set_model_props(model, {"paddle_vit": json.dumps(metadata)})
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("name", ["模型.onnx", "no_suffix"])
def test_predicts_and_excludes_training_images(tmp_path, name):
    classifier, data = pv.load(write_onnx(tmp_path / name)), create_color_data()
    assert classifier.predict(np.full((30, 20, 3), (0, 9, 0), np.uint8)).classes[0] == "green"
    pixels = create_random_pixels(20)
    np.testing.assert_allclose(classifier.logits(pixels), pixels.mean(axis=(1, 2)), atol=1e-3)
    assert classifier.evaluate(data).top1 == 1 and "3 classes" in repr(classifier)
    with pytest.raises(NothingToScoreError):
        classifier.evaluate(pv.Data(data.train, data.train, data.classes))


def test_paddle_only_operations_are_rejected(tmp_path):
    path, image = write_onnx(tmp_path / "a.onnx"), create_random_pixels(1)[0]
    classifier = pv.load(path)
    for operation in (
        lambda: classifier.save(tmp_path / "b"),
        lambda: classifier.attention(image),
        lambda: classifier.features(image),
        lambda: pv.prune(classifier, 0.5),
        lambda: pv.export_model(classifier, tmp_path / "c"),
        lambda: pv.fit("finetune", create_color_data(), tmp_path / "d", init=path),
        lambda: pv.load(path, img_size=16),
    ):
        with pytest.raises(pv.UserError, match="an ONNX file"):
            operation()


def test_invalid_onnx_files_are_rejected(tmp_path):
    path = tmp_path / "a.onnx"
    with pytest.raises(pv.UserError, match="export the weights again"):
        pv.load(write_onnx(path, with_metadata=False))
    with pytest.raises(pv.UserError, match="newer"):
        pv.load(write_onnx(path, version=99))
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(pv.UserError, match="truncated"):
        pv.load(path)
