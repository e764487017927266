"""The files in format_*/ are never regenerated: they represent users' files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import create_random_pixels
from paddle import nn
from PIL import Image

import paddle_vit as pv
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.inference import checkpoint
from paddle_vit.inference.calibration import Calibration
from paddle_vit.inference.migration import migrate_metadata
from paddle_vit.inference.serialization import read_arrays
from paddle_vit.training.state import check_resume_inputs, migrate_format_1_state, read_state

TESTS = Path(__file__).parent.parent
FORMATS = ["format_1", "format_2", "format_3"]
STORED_CALIBRATION = Calibration(1.5, {"a": 0.75, "c": 0.5})


def create_stored_data():
    return pv.Data(*[pv.Split(create_random_pixels(24), np.arange(24) % 3)] * 2, "abc")


def read_raw_file(path):
    """Return the arrays and the metadata as stored, without migration."""
    metadata = json.loads(path.read_bytes().rpartition(b"\npaddle_vit ")[2])
    metadata.pop("checksum", None)
    return read_arrays(path)[0], metadata


def decode_format_1(metadata, arrays):
    return checkpoint.decode_checkpoint(migrate_metadata(metadata), arrays, {})


@pytest.mark.parametrize("name", ["finished.pdparams", "finished.packed", "custom.pdparams"])
def test_load_and_save_preserves_every_stored_key_and_value(tmp_path, name):
    source, packed = TESTS / "format_2" / name, name.endswith(".packed")
    model = create_custom_model() if name == "custom.pdparams" else None
    pv.load(source, model=model).save(tmp_path / name, packed)
    expected_arrays, expected = read_raw_file(source)
    actual_arrays, actual = read_raw_file(tmp_path / name)
    expected |= {"version": 3, "temperature": 1.0, "acceptance_thresholds": None}
    expected["spec"] |= {"resample": "bicubic", "crop_fraction": 1.0}
    expected["seen"]["perceptual_hashes"] = ""
    # Saving recomputes the reference logits, whose rounding depends on the CPU.
    expected["witness"]["logits"] = pytest.approx(expected["witness"]["logits"], abs=1e-5)
    assert actual == expected
    np.testing.assert_equal(actual_arrays, expected_arrays)


@pytest.mark.parametrize("directory", FORMATS)
@pytest.mark.parametrize(("name", "tolerance"), [("pdparams", 1e-5), ("packed", 1e-2)])
def test_stored_weights_reproduce_their_logits(directory, name, tolerance):
    classifier = pv.load(TESTS / directory / f"finished.{name}")
    expected = np.load(TESTS / directory / "logits.npy")
    np.testing.assert_allclose(classifier.logits(create_random_pixels(2)), expected, atol=tolerance)
    assert pv.Pruner(classifier.model).sparsity == 0.5


@pytest.mark.parametrize("directory", FORMATS)
def test_interrupted_run_loads_and_resumes(tmp_path, capsys, directory):
    state = shutil.copy(TESTS / directory / "resume.pdstate", tmp_path)
    arrays, metadata = read_arrays(state)
    for key, weight in pv.load(tmp_path).to_checkpoint().weights.items():
        np.testing.assert_array_equal(weight, arrays[f"weights:model.{key}"])
    assert "unfinished" in capsys.readouterr().err

    expected = np.load(TESTS / directory / "logits.npy")
    assert not np.allclose(pv.load(state).logits(create_random_pixels(2)), expected, atol=2e-3)
    pv.fit(pv.Recipe(**metadata["recipe"]), create_stored_data(), tmp_path, resume=True, threads=1)
    np.testing.assert_allclose(
        pv.load(tmp_path).logits(create_random_pixels(2)), expected, atol=1e-3
    )
    assert "unfinished" not in capsys.readouterr().err


def test_format_1_directory_weights_assume_16_bit_images():
    arrays, metadata = read_raw_file(TESTS / "format_1/finished.pdparams")
    metadata["origin"]["files"] = 1234
    classifier = pv.Classifier.from_checkpoint(decode_format_1(metadata, arrays))
    twelve_bit = Image.fromarray(np.linspace(0, 4095, 64, dtype=np.uint16).reshape(8, 8))
    assert classifier.pixels(twelve_bit).max() == round(4095 / 257)


def test_format_1_provenance_comes_from_the_origin():
    arrays, metadata = read_raw_file(TESTS / "format_1/finished.pdparams")
    metadata["origin"] = {"recipe": "distill", "data": "cifar100"}
    assert decode_format_1(metadata, arrays).provenance == TrainingProvenance(
        builtin_bitsets={"cifar100": -1}
    )


def test_shipped_weights_have_cifar100_provenance():
    assert checkpoint.load_checkpoint(
        checkpoint.get_shipped_weights_path()
    ).provenance == TrainingProvenance(builtin_bitsets={"cifar100": -1})


def create_custom_model():
    return nn.Sequential(nn.Conv2D(3, 4, 4, 4), nn.BatchNorm2D(4), nn.Flatten(), nn.Linear(16, 3))


def test_stored_custom_model_reproduces_its_logits():
    path = TESTS / "format_2/custom.pdparams"
    with pytest.raises(pv.UserError, match="model="):
        pv.load(path)
    expected = np.load(TESTS / "format_2/custom_logits.npy")
    classifier = pv.load(path, model=create_custom_model())
    np.testing.assert_allclose(classifier.logits(create_random_pixels(2)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["finished.pdparams", "finished.packed", "resume.pdstate"])
def test_stored_provenance_excludes_training_images(name):
    images = np.concatenate([create_random_pixels(24), create_random_pixels(3, seed=1)])
    split = pv.Split(images, np.arange(27) % 3)
    result = pv.load(TESTS / "format_2" / name).evaluate(pv.Data(split, split, "abc"))
    assert (result.left_out, result.images) == (24, 3)


@pytest.mark.parametrize("name", ["finished.pdparams", "finished.packed"])
def test_format_3_round_trip_preserves_every_key_and_value(tmp_path, name):
    stored = checkpoint.load_checkpoint(TESTS / "format_3" / name)
    assert (stored.calibration, stored.spec.resample) == (STORED_CALIBRATION, "bilinear")
    assert pv.Recipe(**stored.origin["resolved_recipe"]).batch_size == 8
    checkpoint.save_checkpoint(tmp_path / name, stored, packed=name.endswith(".packed"))
    assert read_raw_file(tmp_path / name)[1] == read_raw_file(TESTS / "format_3" / name)[1]


def test_format_3_onnx_file_loads_with_its_metadata():
    classifier = pv.load(TESTS / "format_3/model.onnx")
    assert (classifier.calibration, classifier.spec.resample) == (STORED_CALIBRATION, "bilinear")
    expected = np.load(TESTS / "format_3/logits.npy")
    np.testing.assert_allclose(classifier.logits(create_random_pixels(2)), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["finished.pdparams", "finished.packed", "resume.pdstate", "model.onnx"]
)
def test_stored_perceptual_hashes_match_resized_training_images(name):
    images = np.concatenate([create_random_pixels(24), create_random_pixels(3, seed=1)])
    resized = [np.asarray(Image.fromarray(image).resize((20, 20))) for image in images]
    mask = pv.load(TESTS / "format_3" / name).provenance.contains(pv.Split(resized, [0] * 27))
    assert mask.tolist() == [True] * 24 + [False] * 3


def test_prune_directory_loads_its_latest_weights(tmp_path):
    with pytest.raises(pv.UserError, match=r"no finished\.pdparams"):
        pv.load(tmp_path)
    (tmp_path / "recovery/run").mkdir(parents=True)
    shutil.copy(TESTS / "format_1/resume.pdstate", tmp_path / "recovery/run")
    assert pv.Pruner(pv.load(tmp_path).model).sparsity > 0


@pytest.mark.parametrize("init", [None, "shipped"])
def test_format_1_run_detects_a_replaced_teacher_by_its_origin(init):
    def check_resume(epochs):
        state, data = read_state(TESTS / "format_1"), create_stored_data()
        state.recipe.update(teacher="shipped", init=init)
        state.checkpoint.origin["started_from"] = {"recipe": "distill", "epochs": 10}
        teacher = pv.load(TESTS / "format_1/finished.pdparams")
        teacher.origin = {"recipe": "distill", "epochs": epochs}
        migrate_format_1_state(state, data, data, teacher, threads=1)
        check_resume_inputs(state, data, teacher, has_custom_loss=False, threads=1)

    check_resume(epochs=10)
    with pytest.raises(pv.UserError, match="not the teacher"):
        check_resume(epochs=24)


@pytest.mark.parametrize("file_format", ["pdparams", "packed", "onnx"])
def test_classifier_saves_and_exports_its_calibration(tmp_path, file_format):
    classifier, path = pv.load(TESTS / "format_3/finished.pdparams"), tmp_path / "model"
    if file_format == "pdparams":
        classifier.save(path)
    else:
        pv.export_model(classifier, path, file_format)
    assert pv.load(path).calibration == STORED_CALIBRATION
    assert pv.load(TESTS / "format_3/finished.pdparams", img_size=16).calibration == Calibration()
