import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY,
    create_random_classifier,
    format_options,
    run_python,
    write_image_directory,
)
from PIL import Image

import paddle_vit as pv
from paddle_vit.cli import main
from paddle_vit.training.state import read_stored_recipe


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    def call(*arguments, status=0):
        assert main([*map(str, arguments), "--json"]) == status
        output = capsys.readouterr()
        return [json.loads(line) for line in output.out.splitlines()], output.err

    monkeypatch.chdir(tmp_path)
    return call


def test_the_demo_learns(tmp_path, run_cli):
    options = format_options(recipe="demo", out=tmp_path, epochs=3)
    (result,), progress = run_cli("train", *options)
    assert result["top1"] > 0.8 and "device: " in progress
    (metrics,), _ = run_cli("evaluate", "--weights", result["weights"])
    assert all(metrics[name] == result[name] for name in ("images", "top1", "top5", "left_out"))


def test_pipeline_from_image_directory_to_packed_export(tmp_path, run_cli):
    write_image_directory(tmp_path / "pets", {"cat": 10, "dog": 10}, ".JPG")
    run_cli("train", *format_options(recipe="fast", data="pets", epochs=6, **TINY))
    weights = "--weights", "checkpoints/fast/finished.pdparams"
    outputs = format_options(confusion="c.png", mistakes="m.png", csv="metrics.csv")
    (metrics,), log = run_cli("evaluate", *weights, "--data", "pets", "--per-class", *outputs)
    assert (metrics["images"], metrics["left_out"], metrics["balanced"]) == (4, 16, 1)
    assert metrics["per_class"] == {"cat": 1, "dog": 1} and "2 classes: cat, dog" in log
    assert run_cli("inspect", *weights, "--data", "pets")[0][0]["splits"] == {"all": 20}
    (report,), _ = run_cli(
        "prune", *weights, "--curve", *format_options(data="pets", bank_size=4, out="small")
    )
    assert report["after"]["sparsity"] == 0.5 and report["after"]["top1"] == 1
    run_cli(
        "export",
        "--weights",
        "small/finished.pdparams",
        *format_options(format="packed", out="model"),
    )
    (tmp_path / "pets/dog/00.jpg").write_text("not an image")
    outputs = format_options(weights="model", plot="p.png", csv="predictions.csv")
    predictions, errors = run_cli("predict", "pets/dog", *outputs, status=2)
    assert [prediction["classes"][0] for prediction in predictions] == [
        "dog"
    ] * 10 and "00.jpg" in errors
    assert sum(prediction["unfamiliar"] for prediction in predictions) <= 1
    Image.new("RGB", (16, 12), "blue").save("outlier.png")  # the classes are red and green
    assert run_cli("predict", "outlier.png", "--weights", "model")[0][0]["unfamiliar"] is True
    for csv_name, row_count in (("metrics.csv", 4), ("predictions.csv", 11)):
        assert len((tmp_path / csv_name).read_bytes().splitlines()) == 1 + row_count
    for figure in ("c.png", "m.png", "p.png", "small/masks.png", "small/sparsity.png"):
        assert (tmp_path / figure).stat().st_size > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "--data", "nowhere"], "does not exist"),
        (["train"], "--data PATH"),
        (["train", "--batch-size", "0"], "at least 1"),
        (["train", "--device", "tpu"], "unknown device"),
        (["train", "--recipe", "distill", "--data", "pets"], "finetune"),
        (["evaluate", "--weights", "nothing"], "missing"),
        (["evaluate", "--weights", "model", "--data", "pets"], "does not know"),
        (["predict", "--weights", "model", "nothing.jpg"], "cannot read nothing.jpg"),
        (["predict", "--weights", "model", "."], "contains no images"),
        (["prune", "--weights", "model", "--sparsity", "50"], "from 0 to 1"),
        (["prune", "--weights", "model", "--speedup", "2"], "--data PATH"),
        (["evaluate", "--weights", "model"], "--data PATH"),
        (["evaluate", "--mistakes", "a.png", "--confusion", "./a.png"], "same file"),
        (["predict", "a.jpg", "--plot", "a.docx"], "use .png"),
        (["export", "--out", "a", "--format", "onnx", "--int8"], "--data PATH"),
        (["inspect", "--data", "nowhere"], "does not exist"),
    ],
)
def test_user_errors_print_one_line_and_exit_with_status_2(tmp_path, run_cli, arguments, message):
    create_random_classifier().save("model")
    if "pets" in arguments:
        write_image_directory(tmp_path / "pets", {"cat": 5, "dog": 5})
    results, errors = run_cli(*arguments, status=2)
    assert not results and errors.count("error: ") == 1 and message in errors.splitlines()[-1]


def test_outputs_do_not_overwrite_user_files(tmp_path, run_cli):
    photos = sorted(write_image_directory(tmp_path / "pets", {"red": 2}, ".jpg").glob("*/*"))
    before = photos[0].read_bytes()
    create_random_classifier().save("model")
    for command, option in (
        ("predict", "--plot"),
        ("predict", "--csv"),
        ("evaluate", "--mistakes"),
        ("evaluate", "--confusion"),
        ("evaluate", "--csv"),
    ):
        rest = [photos[1]] if command == "predict" else ["--data", "pets"]
        results, errors = run_cli(command, "--weights", "model", option, photos[0], *rest, status=2)
        assert not results and "0.jpg exists" in errors
    assert photos[0].read_bytes() == before


def test_resume_needs_only_the_output_directory(tmp_path, run_cli):
    write_image_directory(tmp_path / "pets", {"cat": 5, "dog": 5})
    fields = format_options(recipe="demo", data="pets", epochs=1, resize="pad", out="run", **TINY)
    (first,), _ = run_cli("train", *fields, "--freeze", "emb", "encoder.0")
    stored = read_stored_recipe("run")
    assert (stored.freeze, stored.resize) == ("emb,encoder.0", "pad")
    assert run_cli("train", "--resume", "--out", "run")[0] == [first]
    assert "lr" in run_cli("train", "--resume", "--out", "run", "--lr", 0.5, status=2)[1]


def test_resume_continues_the_run_of_a_custom_recipe(tmp_path, run_cli):
    directory = write_image_directory(tmp_path / "pets", {"cat": 5, "dog": 5})
    run = pv.fit(pv.Recipe(epochs=1, **TINY), directory, "run")
    (result,), _ = run_cli("train", "--resume", "--out", "run")
    assert result["loss"] == run.history[-1]["loss"]


def test_directory_with_a_builtin_name_is_not_the_builtin_dataset(tmp_path, run_cli):
    write_image_directory(tmp_path / "in" / "glyphs", {"A": 5, "B": 5})
    run_cli("train", *format_options(recipe="demo", data="in/glyphs", epochs=1, out="run", **TINY))
    assert "--data PATH" in run_cli("evaluate", "--weights", "run", status=2)[1]


def test_non_ascii_names_work_in_the_c_locale(tmp_path):
    data = write_image_directory(tmp_path / "数据 集", {"猫": 2, "=1+1": 2})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    fields = format_options(recipe="demo", data=data, out=tmp_path / "运行", epochs=1, **TINY)
    process = run_python("-m", "paddle_vit.train", *fields, env=ascii_only)
    assert process.returncode == 0, process.stderr
    weights = "--weights", tmp_path / "运行/finished.pdparams"
    process = run_python(
        "-m", "paddle_vit", "predict", "--json", *weights, data / "猫/0.png", env=ascii_only
    )
    prediction = json.loads(process.stdout)
    assert set(prediction["classes"]) == {"猫", "=1+1"} and prediction["path"] == str(
        data / "猫/0.png"
    )
    assert not process.stderr


def write_noise_images(directory, count, seed=0):
    """Write `count` noise images per class, whose pixels are independent of their labels."""
    rng = np.random.default_rng(seed)
    for name in ("cat", "dog"):
        Path(directory, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8))
            image.save(Path(directory, name, f"{seed}-{index}.png"))


def train_one_epoch(run_cli, data, **overrides):
    return run_cli("train", *format_options(recipe="demo", data=data, epochs=1, **overrides))[0][0]


def get_image_counts(metrics):
    return metrics["images"], metrics["left_out"]


def test_training_images_stay_excluded_after_the_directory_changes(run_cli):
    write_noise_images("pets", 20)
    assert get_image_counts(train_one_epoch(run_cli, "pets", out="run", **TINY)) == (8, 0)
    write_noise_images("pets", 1, seed=1)
    for path in list(Path("pets/cat").iterdir()):
        path.rename(path.with_name(f"renamed {path.name[::-1]}.png"))
    weights = format_options(weights="run", data="pets")
    assert get_image_counts(run_cli("evaluate", *weights)[0][0]) == (10, 32)
    assert get_image_counts(run_cli("evaluate", *weights, "--include-seen")[0][0]) == (42, 0)
    assert get_image_counts(train_one_epoch(run_cli, "pets", init="run", out="again")) == (8, 0)
    assert get_image_counts(
        run_cli("evaluate", *format_options(weights="again", data="pets"))[0][0]
    ) == (8, 34)
    run_cli("prune", *weights, *format_options(limit=12, epochs=1, out="pruned"))
    metrics = run_cli("evaluate", *format_options(weights="pruned", data="pets"))[0][0]
    assert 8 <= metrics["images"] <= 10 and sum(get_image_counts(metrics)) == 42


def test_duplicates_are_assigned_to_the_same_split(run_cli):
    write_noise_images("pets", 10)
    for path in list(Path("pets").glob("*/*")):
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    assert get_image_counts(train_one_epoch(run_cli, "pets", out="run", **TINY)) == (8, 0)
    assert get_image_counts(
        run_cli("evaluate", *format_options(weights="run", data="pets"))[0][0]
    ) == (8, 32)


def test_fully_leaked_validation_set_yields_no_metrics(run_cli):
    write_noise_images("pets/train", 5)
    shutil.copytree("pets/train", "pets/val")
    result = train_one_epoch(run_cli, "pets", out="run", **TINY)
    assert get_image_counts(result) == (0, 10) and result["top1"] is None
    results, errors = run_cli("evaluate", *format_options(weights="run", data="pets"), status=2)
    assert not results and "--include-seen" in errors


def test_evaluate_selects_and_names_a_split(tmp_path, run_cli):
    classifier = create_random_classifier()
    classifier.save("model")
    for split, count in ("train", 1), ("val", 2), ("test", 3):
        write_image_directory(tmp_path / "pets" / split, {classifier.classes[0]: count})
    command = "evaluate", "--weights", "model", "--data", "pets"
    for options, expected in ((), ("val", 2)), (("--split", "test"), ("test", 3)):
        (metrics,), _ = run_cli(*command, *options)
        assert (metrics["split"], metrics["images"]) == expected


@pytest.mark.parametrize(
    "command",
    [["inspect"], ["evaluate"], ["prune"], ["export", "--format", "onnx", "--int8", "--out", "a"]],
)
def test_annotation_options_reach_the_reader(tmp_path, run_cli, command):
    create_random_classifier().save("model")
    write_image_directory(tmp_path / "pets", {"images": 1})
    (tmp_path / "pets/labels.csv").write_text("file,label\n0.png,cat\n")
    for option in "file-column", "label-column", "split-column", "group-column", "encoding":
        arguments = *command, "--weights", "model", "--data", "pets", f"--{option}", "typo"
        assert f"--{option} " in run_cli(*arguments, status=2)[1]


def test_a_run_inside_its_dataset_is_not_a_class(tmp_path, run_cli):
    write_image_directory(tmp_path, {"cat": 5, "dog": 5})
    run_cli("train", *format_options(recipe="fast", data=".", epochs=1, **TINY))
    (metrics,), log = run_cli("evaluate", "--weights", "checkpoints/fast", "--data", ".")
    assert "2 classes: cat, dog" in log and metrics["split"] == "held-out"
    run_cli("train", "--resume", "--out", "checkpoints/fast")
