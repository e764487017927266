"""A run's output directory: its resume state, history and lock, and the checks for resuming."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from paddle import nn

from paddle_vit.config import Recipe
from paddle_vit.data.dataset import Data, compute_checksum
from paddle_vit.data.migration import compute_file_size_checksum
from paddle_vit.data.provenance import TrainingProvenance
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike, atomic_write, lock_file_exclusively, remove_temporary_files
from paddle_vit.inference.checkpoint import (
    Checkpoint,
    decode_checkpoint,
    encode_metadata,
    load_checkpoint,
)
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.reference_output import matches_reference_output
from paddle_vit.inference.serialization import read_arrays, write_arrays
from paddle_vit.models.builder import build_lazy_model, get_weights
from paddle_vit.models.spec import CUSTOM, Weights
from paddle_vit.progress import logger
from paddle_vit.runtime import distributed
from paddle_vit.training.autoconfig import adapt_recipe_to_model

STATE_FILE = "resume.pdstate"
FINISHED_FILE = "finished.pdparams"
_RESULT_PATTERNS = "*.pdparams", "history.jsonl", "curves.png"
_ARRAY_SECTIONS = "weights", "masks", "optimizer"  # arrays are stored as "SECTION:KEY"
_RELOCATABLE_FIELDS = "data", "teacher"  # compared by checksum, so their paths may change

type History = list[dict[str, Any]]


@dataclasses.dataclass
class TrainingState:
    """Everything needed to resume a run. Random streams derive from the seed and `step`."""

    checkpoint: Checkpoint  # metadata only; the arrays are in `weights` and `masks`
    recipe: dict[str, Any]  # as requested
    resolved_recipe: dict[str, Any]  # adapted to the data and the model; empty in format 1
    inherited_provenance: TrainingProvenance  # of the initial weights and the teacher
    data_checksum: int
    teacher_checksum: int | None = None
    has_custom_loss: bool = False
    initial_ood_threshold: float | None = None
    began_in_format_1: bool = False  # such a run keeps that format's split and flip sequence
    unflipped_labels: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # per flip
    weights_checksum: int | None = None  # a run of zero epochs stores this in place of its arrays
    initial_scales: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    step: int = 0
    stopped_early: bool = False  # by StopTraining
    elapsed_seconds: float = 0.0
    loss_sum: float = 0.0  # in the current epoch
    correct_count: float = 0.0  # in the current epoch
    history: History = dataclasses.field(default_factory=list)
    weights: Weights = dataclasses.field(default_factory=dict)
    masks: Weights = dataclasses.field(default_factory=dict)
    optimizer: Weights = dataclasses.field(default_factory=dict)

    def get_model_weights(self) -> Weights:
        """Return `weights` without the projections that distillation adds."""
        return {
            key.removeprefix("model."): weight
            for key, weight in self.weights.items()
            if key.startswith("model.")
        }

    def to_dict(self) -> dict[str, Any]:
        """Return all but the arrays. The keys are the file format, and must not change."""
        return {
            "kind": "resume",
            "began_in_format_1": self.began_in_format_1,
            "data": self.data_checksum,
            "first_threshold": self.initial_ood_threshold,
            "history": self.history,
            "own_loss": self.has_custom_loss,
            "recipe": self.recipe,
            "seconds": self.elapsed_seconds,
            "settled": self.resolved_recipe,
            "sizes": self.initial_scales,
            "step": self.step,
            "stopped": self.stopped_early,
            "sums": [self.loss_sum, self.correct_count],
            "teacher": self.teacher_checksum,
            "unflipped_labels": self.unflipped_labels,
            "weights_checksum": self.weights_checksum,
            **encode_metadata(self.checkpoint),
            "witness": self.checkpoint.reference_output,
            "inherited": self.inherited_provenance.to_dict(),
        }

    @classmethod
    def from_dict(cls, metadata: dict[str, Any]) -> Self:
        """Invert `to_dict`. Keys that older files lack have defaults."""
        loss_sum, correct_count = metadata["sums"]
        return cls(
            checkpoint=decode_checkpoint(metadata, {}, {}),
            recipe=metadata["recipe"],
            resolved_recipe=metadata["settled"] or {},
            inherited_provenance=TrainingProvenance.from_dict(metadata["inherited"]),
            data_checksum=metadata["data"],
            teacher_checksum=metadata.get("teacher"),
            has_custom_loss=metadata.get("own_loss", False),
            initial_ood_threshold=metadata.get("first_threshold"),
            began_in_format_1=metadata.get("began_in_format_1", False),
            unflipped_labels=metadata.get("unflipped_labels", {}),
            weights_checksum=metadata.get("weights_checksum"),
            initial_scales=metadata["sizes"],
            step=metadata["step"],
            stopped_early=metadata.get("stopped", False),
            elapsed_seconds=metadata["seconds"],
            loss_sum=loss_sum,
            correct_count=correct_count,
            history=metadata["history"],
        )


def write_state(directory: Path, state: TrainingState) -> None:
    arrays = {
        f"{section}:{key}": array
        for section in _ARRAY_SECTIONS
        for key, array in getattr(state, section).items()
    }
    write_arrays(directory / STATE_FILE, arrays, state.to_dict())


def read_state(directory: Path) -> TrainingState | None:
    """Return the resume state in `directory`, or None if it has none."""
    path = directory / STATE_FILE
    if not path.exists():
        return None
    arrays, metadata = read_arrays(path)
    if (kind := metadata.get("kind")) != "resume":
        raise UserError(f"{path} is not a run's resume state: its kind is {kind!r}, not 'resume'")
    try:
        state = TrainingState.from_dict(metadata)
        Recipe(**state.recipe)  # validates it
        for name, array in arrays.items():
            section, key = name.split(":", 1)
            getattr(state, section)[key] = array
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error})") from None
    return state


def read_state_on_all_ranks(directory: Path) -> TrainingState | None:
    """Like `read_state`, and check that every rank reads the same step."""
    state = read_state(directory)
    next_step = state.step + 1 if state else 0
    if distributed.sum_values([next_step])[0] != next_step * distributed.get_world_size():
        raise UserError(f"the ranks read different states in {directory}; copy it to every machine")
    if state is None:
        logger.info(f"found no run to resume in {directory}: starting a new one")
    return state


def read_stored_recipe(directory: PathLike) -> Recipe | None:
    state = read_state(Path(directory))
    return Recipe(**state.recipe) if state else None


def write_history(directory: Path, history: History) -> None:
    lines = "".join(json.dumps(record) + "\n" for record in history)
    write_progress_file(directory / "history.jsonl", lines.encode())


def write_progress_file(path: Path, content: bytes) -> None:
    """Write a file that resuming does not need. On Windows, an open viewer blocks the write."""
    try:
        with atomic_write(path) as file:
            file.write(content)
    except PermissionError:
        logger.warning(f"{path} was not updated: another program has it open")


@contextlib.contextmanager
def lock_directory(directory: Path, resume: bool) -> Iterator[None]:
    """Reserve `directory` for one run. The operating system unlocks it when the process ends."""
    directory.mkdir(parents=True, exist_ok=True)
    _check_no_overwrite(directory, resume)
    with (directory / ".lock").open("ab") as lock_file:
        try:
            lock_file_exclusively(lock_file)
        except (BlockingIOError, PermissionError):
            raise UserError(
                f"{directory} is locked by an active run; stop it and --resume, or choose "
                "another --out"
            ) from None
        except OSError as error:
            logger.warning(  # some network file systems have no locks
                f"{directory} cannot be locked ({error.strerror}): do not start a second run in it"
            )
        _check_no_overwrite(directory, resume)  # another run may have ended since the first check
        remove_temporary_files(directory)
        yield


def _check_no_overwrite(directory: Path, resume: bool) -> None:
    if (directory / STATE_FILE).exists():
        if not resume:
            raise UserError(
                f"{directory} already holds a run: continue it with --resume (resume=True), "
                "or choose another --out"
            )
    elif any(any(directory.glob(pattern)) for pattern in _RESULT_PATTERNS):
        raise UserError(
            f"{directory} already holds results, but no {STATE_FILE} for --resume; "
            "choose another --out"
        )


def get_resume_recipe(state: TrainingState, requested: Recipe, directory: Path) -> Recipe:
    """Return the stored recipe, after checking that the overrides of `requested` agree with it."""
    stored, overrides = Recipe(**state.recipe), requested.get_overrides()
    paths = {name: overrides.pop(name) for name in _RELOCATABLE_FIELDS if name in overrides}
    if "epochs" in overrides and overrides.get("min_steps") == 0:
        del overrides["min_steps"]  # `get_recipe` adds this to an override of `epochs`
    if overrides.get("epochs") == state.checkpoint.origin["epochs"]:  # as `min_steps` resolved it
        del overrides["epochs"]
    conflicts = [
        f"{name} was {getattr(stored, name)!r}, now {value!r}"
        for name, value in overrides.items()
        if value != getattr(stored, name)
    ]
    if conflicts:
        raise UserError(
            f"cannot resume {directory} with other settings: {'; '.join(conflicts)}. To continue "
            f"from its weights, start a run with --init {directory} and another --out"
        )
    return dataclasses.replace(stored, **paths)


def load_finished_checkpoint(state: TrainingState, directory: Path) -> Checkpoint | None:
    """Return the result of a finished run, if it exists. Raise if another file has its name."""
    path = directory / FINISHED_FILE
    if not path.exists():
        return None
    checkpoint = load_checkpoint(path)
    is_finished = state.stopped_early or len(state.history) >= state.checkpoint.origin["epochs"]
    expected_checksum = state.weights_checksum
    if expected_checksum is None:
        expected_checksum = compute_weights_checksum(state.get_model_weights())
    if not is_finished or compute_weights_checksum(checkpoint.weights) != expected_checksum:
        raise UserError(
            f"cannot resume: {path} does not contain this run's final weights and would be "
            "overwritten; move or rename it"
        )
    return checkpoint


def compute_weights_checksum(weights: Weights) -> int:
    return compute_checksum(*(weights[key] for key in sorted(weights)))


def compute_data_checksum(data: Data, threads: int) -> int:
    if data.train.is_stochastic:  # the images differ on every read
        return compute_checksum(data.train.labels)
    return compute_checksum(data.train.get_digests(threads), data.train.labels)


def compute_teacher_checksum(teacher: Classifier | None) -> int | None:
    return compute_checksum(*get_weights(teacher.model).values()) if teacher else None


def check_resume_inputs(
    state: TrainingState,
    data: Data,
    teacher: Classifier | None,
    has_custom_loss: bool,
    threads: int,
) -> None:
    """Raise `UserError` unless the data, the teacher and the kind of loss match `state`."""
    checksum = compute_data_checksum(data, threads)
    if checksum != state.data_checksum or data.classes != state.checkpoint.spec.classes:
        raise UserError(
            f"cannot resume: {data.name} is not the data that the run began with (its training "
            "images, labels or classes differ)"
        )
    if compute_teacher_checksum(teacher) != state.teacher_checksum:
        raise UserError("cannot resume: teacher is not the teacher that the run began with")
    if has_custom_loss != state.has_custom_loss:
        preposition = "with" if state.has_custom_loss else "without"
        raise UserError(f"cannot resume: the run began {preposition} a custom loss (loss=)")


def restore_classifier(state: TrainingState, model: nn.Layer | None, threads: int) -> Classifier:
    """Return the run's classifier. Its weights are loaded into `model`, if that is given."""
    checkpoint = dataclasses.replace(
        state.checkpoint, weights=state.get_model_weights(), masks=state.masks
    )
    if model is None and checkpoint.spec.model == CUSTOM:
        raise UserError("cannot resume: the run trains a custom model; pass it to fit again")
    # Verify on a copy, so that a mismatch leaves the caller's weights intact.
    candidate = Classifier.from_checkpoint(checkpoint, threads, copy.deepcopy(model))
    reference = checkpoint.reference_output
    if reference and not matches_reference_output(reference, candidate.model, checkpoint.spec):
        raise UserError(
            "cannot resume: model was modified after the run was saved (its output differs from "
            "the stored reference output); choose another out"
        )
    return candidate if model is None else Classifier.from_checkpoint(checkpoint, threads, model)


def migrate_format_1_state(
    state: TrainingState, full_data: Data, data: Data, teacher: Classifier | None, threads: int
) -> None:
    """Add the fields that a format 1 state lacks and that only the data or teacher can supply.

    `data` is `full_data` after `holdout` and `limit`. Checksums are upgraded only for inputs that
    pass format 1's own checks, so that other inputs are still rejected.
    """
    if state.resolved_recipe:  # migrated by an earlier resume
        return
    checkpoint, spec = state.checkpoint, state.checkpoint.spec
    # File sizes are compared too, because format 1 decoded color profiles differently.
    has_same_files = full_data.train.are_files and (
        compute_file_size_checksum(full_data.train) == checkpoint.origin.get("files")
    )
    pixels = data.train.load_pixels(spec.rule, threads)
    if has_same_files or compute_checksum(pixels, data.train.labels) == state.data_checksum:
        state.data_checksum = compute_data_checksum(data, threads)
    if teacher and not _has_different_format_1_teacher(state, teacher):
        logger.warning(
            "cannot verify the teacher's weights: this run's format stores no checksum of them. "
            "If the teacher has changed, start a new run"
        )
        state.teacher_checksum = compute_teacher_checksum(teacher)
    teacher_provenance = teacher.provenance if teacher else TrainingProvenance()
    inherited = state.inherited_provenance | teacher_provenance
    checkpoint.provenance = inherited.add_dataset(data, threads)
    checkpoint.origin["published"] = data.is_builtin
    recipe = Recipe(**state.recipe).resolve_schedule(len(data.train))
    state.resolved_recipe = adapt_recipe_to_model(recipe, spec, build_lazy_model(spec)).values()


def _has_different_format_1_teacher(state: TrainingState, teacher: Classifier) -> bool:
    """Format 1 has no teacher checksum, but a student pruned from a teacher stores its lineage."""
    if "published" in teacher.origin:  # a key of format 2: the teacher is newer than the run
        return True
    lineage = state.checkpoint.origin["started_from"]
    is_from_teacher = state.recipe["init"] in (None, state.recipe["teacher"])
    has_training_lineage = isinstance(lineage, dict) and "recipe" in lineage
    return is_from_teacher and has_training_lineage and lineage != teacher.origin
