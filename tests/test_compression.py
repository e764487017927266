import dataclasses
import errno
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from helpers import (
    COLORS,
    TINY,
    assert_same_weights,
    compute_reference_logits,
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    create_tiny_recipe,
    write_image_directory,
)
from paddle import nn

import paddle_vit as pv
from paddle_vit import compression, compression_report, plots, recipes
from paddle_vit.inference.ood import OodDetector
from paddle_vit.models.builder import describe_model
from paddle_vit.runtime.onednn.binding import BF16
from paddle_vit.runtime.verification import is_onednn_available
from paddle_vit.training.trainer import Trainer


@pytest.fixture(autouse=True)
def disable_plots(monkeypatch):
    """Plotting would take most of these tests' time."""
    for name in ("masks", "sparsity_curve"):
        monkeypatch.setattr(plots, name, lambda *_, **__: None)
    monkeypatch.setattr(plots, "save", lambda _, path, **__: Path(path).touch())
    monkeypatch.setattr("paddle_vit.training.fit._draw_curves", lambda *_: None)


def assert_zero_where_masked(weights, masks):
    assert masks
    for key, mask in masks.items():
        assert not np.asarray(weights[key])[~mask].any()


@pytest.mark.parametrize(
    ("model", "options"), [("vit", {"bank_size": 6}), ("vit", {"globally": True}), ("cnn", {})]
)
def test_reconstruction_beats_magnitude_at_the_same_counts(model, options):
    dense, data = create_random_classifier(model=model), create_color_data(150)
    magnitude, reconstructed = (
        pv.prune(dense, 0.6, data=data, reconstruct=flag, **options) for flag in (False, True)
    )
    assert reconstructed.layers == magnitude.layers and pv.Pruner(dense.model).sparsity == 0
    expected = dense.logits(data.test.images)
    errors = [
        np.abs(r.classifier.logits(data.test.images) - expected).mean()
        for r in (magnitude, reconstructed)
    ]
    assert errors[1] < errors[0] / 2
    further = pv.prune(
        reconstructed.classifier, 0.85, data=data, **options
    ).classifier.to_checkpoint()
    assert_zero_where_masked(further.weights, pv.Pruner(reconstructed.classifier.model).masks)


@pytest.mark.parametrize("model", ["vit", "cnn"])
def test_masks_survive_recovery_saving_packing_and_more_training(tmp_path, model):
    data, dense = create_color_data(24), create_random_classifier(model=model, num_layers=1)
    masks = pv.Pruner(pv.prune(dense, 0.5, 4, data=data).classifier.model).masks
    report = pv.prune(dense, 0.5, 4, data=data, epochs=1, out=tmp_path)
    assert report.after["bytes"] == (tmp_path / "finished.packed").stat().st_size
    more = pv.fit(
        create_tiny_recipe("fast"), data, tmp_path / "more", init=tmp_path / "finished.packed"
    )
    for path in (tmp_path / "finished.pdparams", more.folder / "finished.pdparams"):
        np.testing.assert_equal(pv.Pruner(pv.load(path).model).masks, masks)
        assert_zero_where_masked(paddle.load(str(path)), masks)
    with pytest.raises(pv.UserError, match="already holds"):
        pv.prune(dense, 0.5, out=tmp_path)


@pytest.mark.parametrize(("model", "sparsity"), [("vit", 0), ("vit", 1), ("resnet", 0)])
def test_reconstruction_at_extreme_sparsities_from_one_image(model, sparsity):
    dense, data = create_random_classifier(model=model), create_color_data().limited(1)
    layers = ["*"] if model == "vit" else ["fc"]
    report = pv.prune(dense, sparsity, data=data, layers=layers)
    assert report.after["sparsity"] == sparsity
    if not sparsity:
        logits = [c.logits(data.test.images) for c in (dense, report.classifier)]
        np.testing.assert_allclose(*logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", [{"sparsity": 0.5}, {"speedup": 1.5}])
def test_recovery_resumes_in_a_moved_directory_with_its_stored_recipe(
    tmp_path, monkeypatch, capsys, target
):
    request = {**target, "data": create_color_data(24), "epochs": 2}
    pv.prune(create_random_classifier(), **request, out=tmp_path / "uninterrupted", resume=True)
    assert "found no run" in capsys.readouterr().err
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "stop_if_signaled", lambda self: self.state.history and 1 / 0)
        pv.prune(create_random_classifier(), **request, out=tmp_path / "interrupted")
    moved = (tmp_path / "interrupted").rename(tmp_path / "moved")
    with pytest.raises(pv.UserError, match="--resume"):
        pv.prune(create_random_classifier(), **request, out=moved)
    with pytest.raises(pv.UserError, match="weights or settings differ"):
        pv.prune(create_random_classifier(seed=1), **request, out=moved, resume=True)
    retuned = dataclasses.replace(recipes.RECIPES["recover"], lr=0.1)
    monkeypatch.setitem(recipes.RECIPES, "recover", retuned)
    for name in ("_prune_to_speedup", "_prune_to_sparsity"):
        monkeypatch.setattr(compression, name, None)  # neither may run again
    pv.prune(create_random_classifier(), **request, out=moved, resume=True)
    assert_same_weights(tmp_path / "uninterrupted", moved)


def test_a_recovery_run_of_release_0_2_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "_prune_to_sparsity", None)
    out = shutil.copytree(Path(__file__).parent / "format_1_recovery", tmp_path / "out")
    dense, finished = (
        pv.load(out / f"recovery/{name}.pdparams") for name in ("dense", "uninterrupted")
    )
    report = pv.prune(dense, 0.5, data=create_color_data(), epochs=2, out=out, resume=True)
    history = (out / "recovery/run/history.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["epoch"] for line in history] == [1, 2]
    np.testing.assert_equal(*(pv.Pruner(c.model).masks for c in (report.classifier, finished)))
    pixels = create_random_pixels(8)
    # Release 0.2.0 finished this run twice: in bf16 (`finished`), and in fp32.
    expected = (
        finished.logits(pixels) if is_onednn_available(BF16) else np.load(out / "logits_fp32.npy")
    )
    np.testing.assert_allclose(report.classifier.logits(pixels), expected, atol=2e-3)


def test_structured_pruning_gives_a_builtin_vit_that_supports_recovery_and_masks(tmp_path):
    dense, data = create_random_classifier(patch=4, num_layers=1), create_color_data(24)
    structured, recovered = (pv.prune(dense, speedup=2, data=data, epochs=n) for n in (0, 2))
    assert structured.layers == {} and structured.after["shape"] != structured.before["shape"]
    assert structured.after["parameters"] < structured.before["parameters"]
    assert "times as fast" in repr(structured) and dense.spec.patch == 4
    logits = [r.classifier.logits(data.test.images) for r in (structured, recovered)]
    assert np.abs(logits[0] - logits[1]).max() > 1e-3

    report = pv.prune(dense, 0.5, speedup=2, data=data, epochs=1, out=tmp_path)
    loaded, weights = pv.load(tmp_path), paddle.load(str(tmp_path / "finished.pdparams"))
    assert loaded.spec == structured.classifier.spec and report.after["sparsity"] == 0.5
    assert json.loads((tmp_path / "report.json").read_bytes()) == report.to_dict()
    pixels, weights = (
        create_random_pixels(4, loaded.spec.img_size),
        {k: np.array(w) for k, w in weights.items()},
    )
    expected = compute_reference_logits(weights, loaded.normalize(pixels), loaded.spec.head)
    np.testing.assert_allclose(loaded.logits(pixels), expected, atol=1e-4)


def test_reported_speedup_is_the_ratio_of_the_best_timings(monkeypatch):
    dense, clock = create_random_classifier(num_layers=1), SimpleNamespace(seconds=0)
    slowdowns = iter([3, 2, 1, 5, 2, 1, 4, 3, 2, 2])  # each model has one undisturbed round

    def advance_clock(model, batch, threads):
        seconds_per_image = 0.01 if model is dense.model else 0.004
        clock.seconds += len(batch) * seconds_per_image * next(slowdowns)

    clock.perf_counter = lambda: clock.seconds
    monkeypatch.setattr(compression_report, "time", clock)
    monkeypatch.setattr(compression_report, "run_forward", advance_clock)
    report = pv.prune(dense, speedup=1.5, data=create_color_data(24), epochs=0)
    assert report.before["images_per_second"] == pytest.approx(100)
    assert report.speedup == pytest.approx(2.5) and "2.50 times as fast" in repr(report)


def test_the_sparsity_curve_does_not_change_the_provenance(tmp_path):
    dense = create_random_classifier(num_layers=1)
    pv.prune(dense, 0.5, data=create_color_data(24), reconstruct=False, curve=True, out=tmp_path)
    assert (tmp_path / "sparsity.png").exists() and not dense.provenance


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "specify --speedup"),
        ({"speedup": 1}, "above 1"),
        ({"speedup": float("nan")}, "above 1"),
        ({"speedup": 1e6}, "is unreachable"),
        ({"speedup": 2, "data": None}, "require data"),
        ({"speedup": 2, "bank_size": 4}, "require --sparsity"),
        ({"sparsity": 0.5, "epochs": -1}, "at least 0"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output(tmp_path, arguments, message):
    with pytest.raises(pv.UserError, match=message):
        pv.prune(
            create_random_classifier(),
            **{"data": create_color_data(), **arguments},
            out=tmp_path / "out",
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["masks.png", "report.json", "finished.packed", "sparsity.png"])
def test_existing_files_are_not_overwritten(tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(pv.UserError, match=name):
        pv.prune(
            create_random_classifier(), 0.5, data=create_color_data(), curve=True, out=tmp_path
        )
    assert (tmp_path / name).read_bytes() == b"mine"


@pytest.mark.parametrize("target", [{"sparsity": 0.5}, {"speedup": 1.5, "epochs": 0}])
def test_metrics_exclude_training_and_calibration_images(capsys, target):
    dense, pixels, labels = (
        create_random_classifier(num_layers=1),
        create_random_pixels(30),
        np.arange(30) % 3,
    )

    def create_data(train, test):
        splits = (pv.Split(pixels[rows], labels[rows]) for rows in (train, test))
        return pv.Data(*splits, dense.classes)

    dense.provenance = dense.provenance.add_dataset(create_data(slice(0, 10), slice(0)))
    report = pv.prune(dense, **target, data=create_data(slice(10, 20), slice(5, 30)))
    assert "10 training images" in capsys.readouterr().err and "15 excluded" in repr(report)
    for metrics, classifier in ((report.before, dense), (report.after, report.classifier)):
        is_correct = classifier.logits(pixels[20:]).argmax(axis=1) == labels[20:]
        assert (metrics["images"], metrics["left_out"], metrics["top1"]) == (
            10,
            15,
            is_correct.mean(),
        )
    again = pv.prune(report.classifier, 0.6, data=create_data(slice(20, 30), slice(0, 20)))
    assert again.after["top1"] is None and "No score" in repr(again)


def test_resplitting_keeps_former_training_images_in_the_training_split(tmp_path):
    dense, directory = (
        create_random_classifier(num_layers=1),
        write_image_directory(tmp_path / "all", dict.fromkeys(COLORS, 20)),
    )
    before = pv.load_dataset(directory)
    dense.provenance = dense.provenance.add_dataset(
        pv.Data(before.test, before.train, before.classes)
    )
    report = pv.prune(dense, 0.5, data=before)
    assert (report.after["images"], report.after["left_out"]) == (12, 0)


def test_the_ood_detector_is_refitted_or_removed(capsys):
    dense, data = create_random_classifier(), create_color_data()
    dense.ood_detector = OodDetector.fit(
        dense.extract_features(data.train), data.train.labels, np.arange(48)
    )
    pruned = pv.prune(dense, 0.9, data=data, reconstruct=False).classifier
    features = pruned.extract_features(data.train)
    assert (
        dense.ood_detector.detect_outliers(features).mean()
        > 0.5
        > 0.1
        > pruned.ood_detector.detect_outliers(features).mean()
    )
    assert pv.prune(dense, 0.9).classifier.ood_detector is None
    assert "will not flag" in capsys.readouterr().err


def test_recovery_has_a_minimum_step_count_and_flips_only_for_an_invariant_model():
    dense, data = create_random_classifier(model="cnn"), create_color_data(300)
    recipe = compression.create_recovery_recipe(dense, data, None, True, None).resolve_schedule(300)
    assert recipe.epochs * 300 / recipe.batch_size >= 95 and recipe.flip
    assert recipe.get_overrides()["check_flips"]
    dense.logits = lambda pixels: pixels[:, 0, :3, 0]  # depends on one corner, so a flip changes it
    assert not compression.create_recovery_recipe(dense, data, None, True, 2).flip


class IrregularModel(nn.Layer):
    """Has layers that are out of order, unused, shared, grouped, dilated and frozen."""

    def __init__(self):
        super().__init__()
        self.last, self.unused, self.twice = nn.Linear(8, 3), nn.Linear(4, 4), nn.Linear(8, 8)
        self.grouped = nn.Conv2D(8, 8, 3, padding="same", groups=2)
        self.first = nn.Conv2D(3, 8, 3, padding=2, dilation=2)
        self.first.weight.stop_gradient = True

    def forward(self, x):
        return self.last(self.twice(self.twice(self.grouped(self.first(x)).mean(axis=[2, 3]))))


class TanhInputViT(pv.ViT):
    def __init__(self):
        super().__init__(num_classes=3, **TINY)

    def forward(self, x):
        return super().forward(x.tanh())


@pytest.mark.parametrize("build", [IrregularModel, TanhInputViT])
def test_any_model_is_pruned_on_a_tensor_dataset(tmp_path, build):
    paddle.seed(1)
    tensors = np.random.default_rng(0).standard_normal((72, 3, 8, 8), np.float32)
    tensors += tensors[..., :1, :1]
    items = [(tensor, index % 3) for index, tensor in enumerate(tensors)]
    data, model = pv.Data(items[:60], items[60:], tuple(COLORS)), build()
    spec = describe_model(model, data.classes, (0,) * 3, (1,) * 3, 8, takes_tensors=True)
    dense = pv.Classifier(model, spec)
    magnitude, reconstructed = (
        pv.prune(dense, 0.5, data=data, reconstruct=flag) for flag in (False, True)
    )
    errors = [
        np.abs(report.classifier.logits(tensors[60:]) - dense.logits(tensors[60:])).mean()
        for report in (magnitude, reconstructed)
    ]
    assert errors[1] < errors[0] / 2 and reconstructed.layers == magnitude.layers
    recovered = pv.prune(dense, 0.5, data=data, epochs=1, out=tmp_path).classifier
    loaded = pv.load(tmp_path / "finished.pdparams", model=build())
    np.testing.assert_array_equal(loaded.logits(tensors), recovered.logits(tensors))
    assert pv.Pruner(loaded.model).sparsity == 0.5 and pv.Pruner(model).sparsity == 0
    with pytest.raises(pv.UserError, match="requires the built-in ViT"):
        pv.prune(dense, speedup=2, data=data)


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_full_disk_leaves_no_partial_output_and_a_retry_completes(tmp_path, monkeypatch, epochs):
    out, replace = tmp_path / "out", Path.replace
    options = {"data": create_color_data(), "reconstruct": False, "epochs": epochs, "out": out}

    def fail_on_report(path, target):
        if target == out / "report.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*report\.json"):
        patch.setattr(Path, "replace", fail_on_report)
        pv.prune(create_random_classifier(), 0.5, **options)
    assert not list(out.glob("finished.*"))
    pv.prune(create_random_classifier(), 0.5, **options, resume=bool(epochs))
    assert pv.Pruner(pv.load(out / "finished.packed").model).sparsity == 0.5
    assert json.loads((out / "report.json").read_bytes())["after"]["sparsity"] == 0.5
