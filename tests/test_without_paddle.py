"""The package on a Python that has neither Paddle nor ONNX Runtime, such as 3.15.

PYTHON_WITHOUT_PADDLE names such an interpreter with this package installed. By default the
tests use the current interpreter and block both imports.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import create_random_classifier, write_image_directory

import paddle_vit as pv

BLOCK_IMPORTS = "import sys; sys.modules.update(paddle=None, onnxruntime=None)\n"
RUN_CLI = "import sys; from paddle_vit.cli import main; sys.exit(main())"


def run_without_paddle(directory, code, *arguments):
    python = os.environ.get("PYTHON_WITHOUT_PADDLE")
    command = [python, "-c", code] if python else [sys.executable, "-c", BLOCK_IMPORTS + code]
    return subprocess.run(
        [*command, *arguments], cwd=directory, capture_output=True, encoding="utf-8", timeout=200
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds photos/, model.pdparams and its exports fp32.onnx and int8.onnx."""
    directory, classifier = tmp_path_factory.mktemp("exports"), create_random_classifier()
    photos = write_image_directory(directory / "photos", {"red": 5, "green": 5, "blue": 5})
    classifier.save(directory / "model.pdparams")
    pv.export_model(classifier, directory / "fp32.onnx", "onnx")
    pv.export_model(
        classifier, directory / "int8.onnx", "onnx", int8=True, data=pv.load_dataset(photos)
    )
    return directory


@pytest.mark.parametrize(
    ("weights", "reference", "tolerance"),
    [("fp32.onnx", "model.pdparams", 1e-5), ("int8.onnx", "int8.onnx", 1e-2)],
)
def test_predict_matches_the_reference(directory, weights, reference, tolerance):
    arguments = "predict", "photos", "--weights", weights, "--json"
    result = run_without_paddle(directory, RUN_CLI, *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    expected = pv.load(directory / reference).predict(directory / "photos")
    for line, prediction in zip(result.stdout.splitlines(), expected, strict=True):
        actual = json.loads(line)
        probabilities = dict(zip(actual["classes"], actual["probabilities"]))
        ordered = [probabilities[name] for name in prediction.classes]
        np.testing.assert_allclose(ordered, prediction.probabilities, atol=tolerance)


def test_evaluate_reports_metrics_and_writes_figures(directory):
    arguments = "evaluate", "--weights", "fp32.onnx", "--data", "photos", "--json"
    result = run_without_paddle(directory, RUN_CLI, *arguments, "--mistakes", "mistakes.png")
    assert result.returncode == 0, result.stderr
    data = pv.load_dataset(directory / "photos", whole=True)
    expected, actual = (
        pv.load(directory / "model.pdparams").evaluate(data),
        json.loads(result.stdout),
    )
    assert (actual["images"], actual["top1"]) == (15, expected.top1)
    assert actual["loss"] == pytest.approx(expected.loss, abs=1e-4)
    assert (directory / "mistakes.png").read_bytes().startswith(b"\x89PNG")


def test_help_works(directory):
    result = run_without_paddle(directory, RUN_CLI, "train", "--help")
    assert result.returncode == 0 and "--recipe" in result.stdout


@pytest.mark.parametrize(
    "command",
    [
        "train --recipe demo",
        "train --recipe demo --ranks 2",
        "predict photos",
        "evaluate --weights model.pdparams --data photos",
        "inspect --data photos",
        "prune",
        "export --out served",
    ],
)
def test_a_command_that_requires_paddle_names_the_supported_python(directory, command):
    result = run_without_paddle(directory, RUN_CLI, *command.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "Python 3.13" in line and "uv run" in line


def test_the_python_api_loads_datasets_and_raises_user_error(directory):
    code = """
import paddle_vit as pv
print(len(pv.load_dataset("photos").train), len(pv.load_dataset("glyphs").test))
for call in (lambda: pv.ViT(), lambda: pv.fit("demo"), lambda: pv.load("model.pdparams")):
    try:
        call()
    except pv.UserError as error:
        print("Python 3.13" in str(error))
"""
    result = run_without_paddle(directory, code)
    assert result.stdout.split() == ["12", "1000", "True", "True", "True"], result.stderr
