import contextlib
import dataclasses
import errno
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY,
    assert_same_weights,
    create_color_data,
    create_random_classifier,
    create_tiny_recipe,
    run_at_step,
    run_python,
)

import paddle_vit as pv
from paddle_vit import recipes
from paddle_vit.fileio import atomic_write
from paddle_vit.inference.serialization import read_arrays
from paddle_vit.training.state import (
    STATE_FILE,
    TrainingState,
    lock_directory,
    migrate_format_1_state,
    read_state,
    write_state,
)

DATA = create_color_data()
FORMAT_1 = Path(__file__).parent.parent / "format_1"
FORMAT_2 = Path(__file__).parent.parent / "format_2"


def test_format_2_state_round_trips(tmp_path):
    write_state(tmp_path, read_state(FORMAT_2))
    arrays, metadata = read_arrays(tmp_path / STATE_FILE)
    expected_arrays, expected_metadata = read_arrays(FORMAT_2 / STATE_FILE)
    np.testing.assert_equal(arrays, expected_arrays)
    newer_keys = {"first_threshold": None, "unflipped_labels": {}, "weights_checksum": None}
    assert metadata == expected_metadata | newer_keys


@pytest.mark.parametrize(
    ("key", "value", "fields"),
    [
        ("settled", {"epochs": 7}, {"resolved_recipe": {"epochs": 7}}),
        ("data", 11, {"data_checksum": 11}),
        ("teacher", 12, {"teacher_checksum": 12}),
        ("own_loss", True, {"has_custom_loss": True}),
        ("first_threshold", 0.25, {"initial_ood_threshold": 0.25}),
        ("began_in_format_1", True, {"began_in_format_1": True}),
        ("sizes", {"weight": [2.0]}, {"initial_scales": {"weight": [2.0]}}),
        ("stopped", True, {"stopped_early": True}),
        ("seconds", 1.5, {"elapsed_seconds": 1.5}),
        ("sums", [3.5, 2.0], {"loss_sum": 3.5, "correct_count": 2.0}),
    ],
)
def test_stored_keys_map_to_their_fields(key, value, fields):
    _, metadata = read_arrays(FORMAT_2 / STATE_FILE)
    state = TrainingState.from_dict(metadata | {key: value})
    assert {name: getattr(state, name) for name in fields} == fields
    assert state.to_dict()[key] == value


def test_distillation_state_keeps_its_projection_keys(tmp_path):
    recipe = create_tiny_recipe("distill", epochs=1, hidden=12)
    pv.fit(recipe, DATA, tmp_path, teacher=create_random_classifier())
    arrays, _ = read_arrays(tmp_path / STATE_FILE)
    assert {"weights:reader.1.weight", "weights:feature_reader.weight"} <= arrays.keys()


def test_lock_is_exclusive_until_released(tmp_path):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock_directory(tmp_path, resume=False))
        with pytest.raises(pv.UserError, match="active run"):
            stack.enter_context(lock_directory(tmp_path, resume=False))
    with lock_directory(tmp_path, resume=False):
        pass


def test_resume_uses_the_stored_recipe(tmp_path, monkeypatch):
    pv.fit(create_tiny_recipe("fast"), DATA, tmp_path / "uninterrupted")
    run_at_step(monkeypatch, 3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pv.fit(create_tiny_recipe("fast"), DATA, tmp_path / "resumed")
    updated_recipe = dataclasses.replace(recipes.RECIPES["fast"], lr=0.5, flip=False)
    monkeypatch.setitem(recipes.RECIPES, "fast", updated_recipe)
    with pytest.raises(pv.UserError, match=r"epochs was 2, now 4.*--init"):
        pv.fit(create_tiny_recipe("fast", epochs=4), DATA, tmp_path / "resumed", resume=True)
    pv.fit(create_tiny_recipe("fast"), DATA, tmp_path / "resumed", resume=True)
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_recipe_name_does_not_affect_the_weights(tmp_path):
    for name in ("tutorial", "renamed"):
        pv.fit(dataclasses.replace(create_tiny_recipe("fast"), name=name), DATA, tmp_path / name)
    assert_same_weights(tmp_path / "tutorial", tmp_path / "renamed")


def test_resume_without_state_is_logged(tmp_path, capsys):
    pv.fit(create_tiny_recipe(epochs=1), DATA, tmp_path, resume=True)
    assert "found no run" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="requires flock")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_file_system_without_locks_trains_with_a_warning(tmp_path, monkeypatch, capsys, code):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    pv.fit(create_tiny_recipe(epochs=1), DATA, tmp_path)
    assert (
        "cannot be locked" in capsys.readouterr().err and (tmp_path / "finished.pdparams").exists()
    )


def test_blocked_progress_files_do_not_stop_the_run(tmp_path, monkeypatch, capsys):
    replace = os.replace

    def replace_as_on_windows(source, target):
        if Path(target).name in ("curves.png", "history.jsonl"):
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(os, "replace", replace_as_on_windows)
    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    assert len(pv.fit(create_tiny_recipe(), DATA, tmp_path).history) == 2
    assert "curves.png was not updated" in capsys.readouterr().err


TWO_RANK_SCRIPT = """
import signal, sys
from pathlib import Path
sys.path.insert(0, {tests!r})
from helpers import create_color_data, pv, create_tiny_recipe
from paddle_vit.runtime import distributed
from paddle_vit.training import trainer
from paddle_vit.training.state import read_state

def train():
    recipe, data = create_tiny_recipe(), create_color_data()
    train_one_step = trainer.Trainer.train_one_step
    def signal_and_train(self, batch):
        if self.state.step in signals_by_step and distributed.get_rank() == 1:
            signal.raise_signal(signals_by_step[self.state.step])
        return train_one_step(self, batch)
    trainer.Trainer.train_one_step = signal_and_train
    signals_by_step = {{}}
    pv.fit(recipe, data, "uninterrupted", model=create_model())
    signals_by_step = {{0: signal.SIGINT, 1: signal.SIGTERM, 3: signal.SIGHUP}}
    for step in signals_by_step:
        try:
            pv.fit(recipe, data, "resumed", model=create_model(), resume=True)
        except (KeyboardInterrupt, SystemExit):
            pass
        assert read_state(Path("resumed")).step == step + 1
    pv.fit(recipe, data, "resumed", model=create_model(), resume=True)
    return 0

def create_model():
    import paddle
    paddle.seed(1 + distributed.get_rank())
    return pv.ViT(num_classes=3, **{tiny!r})

if __name__ == "__main__":
    sys.exit(distributed.spawn_ranks(train, 2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Paddle's CPU collectives need Linux")
def test_signal_to_one_of_two_ranks_saves_that_step(tmp_path):
    script = TWO_RANK_SCRIPT.format(tests=str(Path(__file__).parent.parent), tiny=TINY)
    (tmp_path / "ranks.py").write_text(script)
    process = run_python("ranks.py", cwd=tmp_path)
    assert process.returncode == 0, process.stderr.decode()
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_resume_accepts_the_requested_and_the_resolved_epochs(tmp_path):
    pv.fit(create_tiny_recipe("fast", epochs=1, min_steps=2, limit=8), DATA, tmp_path)
    for epochs in (1, 2):
        run = pv.fit(pv.get_recipe("fast", epochs=epochs), DATA, tmp_path, resume=True)
        assert len(run.history) == 2


@pytest.mark.parametrize("epochs", [0, 1])
def test_resume_never_overwrites_finished_weights(tmp_path, epochs):
    recipe, path = create_tiny_recipe(epochs=epochs, limit=8), tmp_path / "finished.pdparams"
    classifier = pv.fit(recipe, DATA, tmp_path).classifier
    classifier.origin["note"] = "the same weights"
    classifier.save(path)
    pv.fit(recipe, DATA, tmp_path, resume=True)
    assert "note" in pv.load(path).origin

    create_random_classifier().save(path)
    content = path.read_bytes()
    with pytest.raises(pv.UserError, match=r"finished\.pdparams does not contain"):
        pv.fit(recipe, DATA, tmp_path, resume=True)
    assert path.read_bytes() == content

    path.rename(tmp_path / "other.pdparams")
    pv.fit(recipe, DATA, tmp_path, resume=True)
    np.testing.assert_equal(*(c.to_checkpoint().weights for c in (pv.load(path), classifier)))


def test_run_of_zero_epochs_stores_its_weights_once_and_resumes(tmp_path, capsys):
    first, second = (
        pv.fit("head", DATA, tmp_path, init=create_random_classifier(), resume=True)
        for _ in range(2)
    )
    assert not read_arrays(tmp_path / STATE_FILE)[0]
    assert "epoch 0" not in capsys.readouterr().err + repr(first)
    assert second.history == first.history and second.classifier.ood_detector
    np.testing.assert_equal(*(run.classifier.logits(DATA.test.images) for run in (first, second)))


def test_lock_deletes_only_the_temporary_files_of_atomic_write(tmp_path):
    with atomic_write(tmp_path / "output") as file:
        temporary_name = Path(file.name).name
    user_names = ".thesis.docx.partial", ".thesis.notahash.partial", ".0123abcd.partial"
    for name in (temporary_name, *user_names):
        (tmp_path / name).touch()
    with lock_directory(tmp_path, resume=False):
        assert {path.name for path in tmp_path.glob(".*.partial")} == set(user_names)


@pytest.mark.parametrize("has_init", [False, True])
def test_resume_rejects_a_changed_teacher_file(tmp_path, has_init):
    path, recipe = tmp_path / "teacher.pdparams", create_tiny_recipe("distill", epochs=0)
    arguments = {"teacher": path, "init": create_random_classifier(seed=2) if has_init else None}
    create_random_classifier().save(path)
    pv.fit(recipe, DATA, tmp_path / "run", **arguments)
    create_random_classifier(seed=1).save(path)
    with pytest.raises(pv.UserError, match="not the teacher"):
        pv.fit(recipe, DATA, tmp_path / "run", resume=True)


def test_format_1_run_with_init_does_not_accept_a_teacher_silently(capsys):
    def migrate_state(teacher_directory):
        state = read_state(FORMAT_1)
        state.recipe.update(teacher="teacher.pdparams", init="student.pdparams")
        migrate_format_1_state(state, DATA, DATA, pv.load(teacher_directory), threads=1)
        return state

    assert migrate_state(FORMAT_2).teacher_checksum is None  # it is newer than the run
    assert migrate_state(FORMAT_1).teacher_checksum is not None
    assert "cannot verify the teacher" in capsys.readouterr().err
