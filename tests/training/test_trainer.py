import errno
import json
import os
import signal
import threading

import numpy as np
import paddle
import pytest
from helpers import (
    assert_same_weights,
    create_color_data,
    create_random_checkpoint,
    create_tiny_recipe,
    run_at_step,
    run_python,
    write_image_directory,
)

import paddle_vit as pv
from paddle_vit.data.image_io import ImageRule
from paddle_vit.inference import checkpoint
from paddle_vit.models.builder import build_model
from paddle_vit.training import trainer
from paddle_vit.training.state import lock_directory, read_state

DATA = create_color_data()


def test_run_writes_the_tutorials_output_files(tmp_path, capsys):
    run = pv.fit(create_tiny_recipe(epochs=100, batch_size=48, lr=0.01), DATA, tmp_path)
    names = {path.name for path in tmp_path.glob("*.pdparams")}
    assert names == {"50.pdparams", "100.pdparams", "finished.pdparams"}
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == run.history
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (
        run.history[-1]["top1"] == pv.load(tmp_path / "finished.pdparams").evaluate(DATA).top1 == 1
    )
    output = capsys.readouterr()
    assert not output.out and "\r" not in output.err
    assert output.err.count("\n") <= 106


def test_tutorial_recipe_matches_a_plain_paddle_loop(tmp_path):
    initial = create_random_checkpoint()
    checkpoint.save_checkpoint(tmp_path / "init", initial)
    recipe = create_tiny_recipe(epochs=7, dropout_epochs=0, init=tmp_path / "init")
    run = pv.fit(recipe, DATA, tmp_path / "run")
    model, scheduler = build_model(initial.spec, initial.weights), pv.get_scheduler(7, 5, 1e-3)
    model.eval()
    adam = paddle.optimizer.Adam(scheduler, parameters=model.parameters(), weight_decay=5e-5)
    criterion = pv.LabelSmoothingCrossEntropyLoss(3, smoothing=0.1)
    statistics, augmentation = (
        (initial.spec.mean, initial.spec.std),
        pv.Augmentation(True, True, True),
    )
    batches = pv.Batches(DATA.train.images, DATA.train.labels, statistics, 16, 7, augmentation)
    for epoch, record in enumerate(run.history):
        losses = []
        for batch in batches.prefetch(range(3 * epoch, 3 * epoch + 3)):
            logits = model(paddle.to_tensor(batch["images"]))
            loss = criterion(logits, paddle.to_tensor(batch["labels"]))
            loss.backward()
            adam.step()
            adam.clear_grad()
            losses.append(loss.item())
        scheduler.step()
        assert record["loss"] == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "overrides", "stop_signal"),
    [
        ("tutorial", {}, signal.SIGINT),
        ("fast", {"sparsity": 0.5, "bank_size": 4, "prune_until": 0.9}, signal.SIGTERM),
        ("mnist-resnet", {"limit": 12, "batch_size": 4}, signal.SIGINT),
        ("mnist-pruned", {}, getattr(signal, "SIGHUP", signal.SIGTERM)),
        ("distill", {"num_layers": 1, "head": 4, "mlp_hidden": 8}, signal.SIGINT),
    ],
)
def test_resume_after_a_signal_is_bit_identical(
    tmp_path, monkeypatch, name, overrides, stop_signal
):
    if name == "distill":
        overrides = {**overrides, "teacher": tmp_path / "teacher"}
        checkpoint.save_checkpoint(overrides["teacher"], create_random_checkpoint())
    recipe = create_tiny_recipe(name, min_batches=1, **overrides)
    uninterrupted = pv.fit(recipe, DATA, tmp_path / "uninterrupted")
    handler, repeat_count = signal.getsignal(stop_signal), 1 if stop_signal == signal.SIGINT else 3
    run_at_step(
        monkeypatch, 1, lambda _: [signal.raise_signal(stop_signal) for _ in range(repeat_count)]
    )
    with pytest.raises(KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit):
        pv.fit(recipe, DATA, tmp_path / "resumed")
    assert read_state(tmp_path / "resumed").step == 2
    assert signal.getsignal(stop_signal) == handler
    resumed = pv.fit(recipe, DATA, tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert [r["loss"] for r in resumed.history] == [r["loss"] for r in uninterrupted.history]


SIGKILL_SCRIPT = """
import os, signal, sys
from helpers import create_color_data, pv, create_tiny_recipe
from paddle_vit.training import trainer
trainer.SAVE_INTERVAL_SECONDS, train_one_step = 0, trainer.Trainer.train_one_step
def train_and_kill(self, batch):
    lr = train_one_step(self, batch)
    if self.state.step == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return lr
trainer.Trainer.train_one_step = train_and_kill
pv.fit(create_tiny_recipe(), create_color_data(), sys.argv[1])
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="requires SIGKILL")
def test_resume_after_sigkill_is_bit_identical(tmp_path):
    tests_directory = os.path.dirname(os.path.dirname(__file__))
    assert (
        run_python("-c", SIGKILL_SCRIPT, tmp_path / "resumed", cwd=tests_directory).returncode
        == -signal.SIGKILL
    )
    assert read_state(tmp_path / "resumed").step == 2
    for name in ("uninterrupted", "resumed"):
        pv.fit(create_tiny_recipe(), DATA, tmp_path / name, resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_state_saves_are_rate_limited_by_model_size(tmp_path, monkeypatch):
    def record_lengths(_):
        lines = (tmp_path / "history.jsonl").read_text().splitlines()
        lengths.append((len(lines), len(read_state(tmp_path).history)))

    lengths = []
    monkeypatch.setattr(trainer, "PARAMETERS_SAVED_PER_SECOND", 1)
    pv.fit(create_tiny_recipe(epochs=3), DATA, tmp_path, on_epoch=record_lengths)
    assert lengths == [(1, 0), (2, 0), (3, 3)]


def test_full_disk_keeps_the_last_state(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        run_at_step(patch, 4, lambda _: patch.setattr(os, "fsync", raise_disk_full))
        pv.fit(create_tiny_recipe(), DATA, tmp_path / "resumed")
    assert not list(tmp_path.rglob("*.partial"))
    for name in ("uninterrupted", "resumed"):
        pv.fit(create_tiny_recipe(), DATA, tmp_path / name, resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_nan_stops_training_and_keeps_the_last_finite_state(tmp_path, monkeypatch):
    nan = np.full(3, np.nan, np.float32)
    run_at_step(monkeypatch, 4, lambda self: self.classifier.model.fc[1].bias.set_value(nan))
    with pytest.raises(pv.UserError, match="NaN"):
        pv.fit(create_tiny_recipe(), DATA, tmp_path)
    state = read_state(tmp_path)
    assert state.step == 3 and all(np.isfinite(w).all() for w in state.weights.values())


def test_existing_run_is_never_overwritten(tmp_path):
    pv.fit(create_tiny_recipe(), DATA, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(pv.UserError, match="--resume"):
        pv.fit(create_tiny_recipe(), DATA, tmp_path)
    with pytest.raises(pv.UserError, match="seed was 0, now 1"):
        pv.fit(create_tiny_recipe(seed=1), DATA, tmp_path, resume=True)
    with pytest.raises(pv.UserError, match="not the data"):
        pv.fit(create_tiny_recipe(), create_color_data(45), tmp_path, resume=True)
    with (
        lock_directory(tmp_path, resume=True),
        pytest.raises(pv.UserError, match="active run"),
    ):
        pv.fit(create_tiny_recipe(), DATA, tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("resume", [True, False])
def test_weights_without_resume_state_are_not_overwritten(tmp_path, resume):
    (tmp_path / "finished.pdparams").write_bytes(b"existing weights")
    with pytest.raises(pv.UserError, match="already holds"):
        pv.fit(create_tiny_recipe(), DATA, tmp_path, resume=resume)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing weights"]


def test_fit_preserves_random_state_and_thread_count(tmp_path):
    pv.fit(create_tiny_recipe(), DATA, tmp_path / "warmup")
    paddle.seed(5)
    expected, threads = paddle.rand([3]), threading.active_count()
    paddle.seed(5)
    pv.fit(create_tiny_recipe(), DATA, tmp_path / "run")
    np.testing.assert_array_equal(paddle.rand([3]), expected)
    assert threading.active_count() == threads


@pytest.mark.parametrize("counts", [{"a": 3, "b": 1}, {"a": 1, "b": 1}])
def test_minimal_image_directories_train(tmp_path, counts):
    run = pv.fit(
        create_tiny_recipe("fast"),
        write_image_directory(tmp_path / "data", counts),
        tmp_path / "run",
    )
    assert sorted(run.classifier.predict(tmp_path / "data/a/0.png").classes) == ["a", "b"]


@pytest.mark.parametrize("model", ["vit", "cnn"])
@pytest.mark.parametrize("name", ["head", "finetune"])
def test_init_replaces_the_head_for_other_classes(tmp_path, name, model):
    initial = create_random_checkpoint(classes=("x", "y"), model=model)
    checkpoint.save_checkpoint(tmp_path / "init", initial)
    run = pv.fit(pv.get_recipe(name, min_steps=0), DATA, tmp_path / "run", init=tmp_path / "init")
    assert run.classifier.classes == DATA.classes and run.history[-1]["top1"] == 1
    key = "emb.weight" if model == "vit" else "conv1.weight"
    is_frozen = (run.classifier.to_checkpoint().weights[key] == initial.weights[key]).all()
    assert is_frozen == (name == "head")


def test_architecture_override_that_init_ignores_is_logged(tmp_path, capsys):
    checkpoint.save_checkpoint(tmp_path / "init", create_random_checkpoint())
    run = pv.fit(create_tiny_recipe(hidden=32), DATA, tmp_path / "run", init=tmp_path / "init")
    stderr = capsys.readouterr().err
    assert run.classifier.spec.hidden == 16 and "hidden is 16, not 32" in stderr
    assert stderr.count("init determines the architecture") == 1


def test_memory_mapped_images_and_targets_give_identical_weights(tmp_path, monkeypatch):
    data = write_image_directory(tmp_path / "data", {"blue": 6, "green": 6, "red": 6})
    checkpoint.save_checkpoint(
        tmp_path / "teacher", create_random_checkpoint(classes=("blue", "green", "red"))
    )
    recipe = create_tiny_recipe("distill", teacher=tmp_path / "teacher")
    pv.fit(recipe, data, tmp_path / "memory")
    monkeypatch.setattr("paddle_vit.data.split._IN_MEMORY_BYTES", 0)
    assert isinstance(pv.load_dataset(data).train.load_pixels(ImageRule(8)), np.memmap)
    pv.fit(recipe, data, tmp_path / "disk")
    assert_same_weights(tmp_path / "memory", tmp_path / "disk")
