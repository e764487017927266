"""The training loop, with its per-epoch evaluation and its signal handling."""

import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from paddle import nn

from paddle_vit.config import Recipe
from paddle_vit.data.batches import Batch, Batches
from paddle_vit.data.split import Split
from paddle_vit.errors import AlreadyPrunedError, UserError
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.reference_output import compute_reference_output
from paddle_vit.models.builder import get_weights
from paddle_vit.progress import EtaEstimator, create_progress_bar, format_epoch, logger
from paddle_vit.pruning.pruner import Pruner
from paddle_vit.runtime import distributed
from paddle_vit.runtime.engine import Engine
from paddle_vit.training.losses import Objective
from paddle_vit.training.optimizer import Optimizer, freeze_batch_norm_statistics
from paddle_vit.training.schedules import (
    create_lr_schedule,
    get_patch_keep_ratio,
    get_target_sparsity,
)
from paddle_vit.training.state import (
    History,
    TrainingState,
    compute_weights_checksum,
    write_history,
    write_state,
)

SAVE_INTERVAL_SECONDS = 180.0
# Sets the minimum interval between end-of-epoch saves, which can outlast a large model's epoch.
PARAMETERS_SAVED_PER_SECOND = 1_000_000
_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"  # each platform has three of them
_STOP_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]

type EpochCallback = Callable[[History], object]


class StopTraining(Exception):
    """Raise this in `fit`'s `on_epoch` to stop early. The run still writes finished.pdparams."""


class EpochEvaluator:
    """Evaluates on the images of `split` that are not training images, sharded over the ranks."""

    def __init__(
        self, classifier: Classifier, split: Split, subset_size: int | None, split_name: str
    ) -> None:
        included = classifier.exclude_training_images(split)
        self.classifier, self.split_name = classifier, split_name
        self.image_count, self.excluded_count = len(included), len(split) - len(included)
        if self.excluded_count:
            logger.info(
                f"excluded {self.excluded_count:,} {split_name} images that were used in training"
                + ("" if self.image_count else "; none remain, so there are no metrics")
            )
        self._full_shard = _take_shard(included)
        if not included.are_tensors:  # decode now, so that a bad file fails before training
            self._full_shard.load_pixels(classifier.spec.rule, classifier.threads)
        subset = included.limited(subset_size)
        is_full = len(subset) == len(included)
        self._subset_shard = self._full_shard if is_full else _take_shard(subset)

    def evaluate(self, full_split: bool) -> dict[str, Any]:
        """Return the evaluation fields of a history record, on the full split or the subset."""
        shard, sums = self._full_shard if full_split else self._subset_shard, np.zeros(4)
        if len(shard):
            result = self.classifier.evaluate_split(shard)
            sums = result.images * np.array([1, result.top1, result.top5, result.loss])
        count, top1_sum, top5_sum, loss_sum = distributed.sum_values(sums).tolist()
        return {
            "images": int(count),
            "top1": round(top1_sum) / count if count else None,
            "top5": round(top5_sum) / count if count and len(self.classifier.classes) > 5 else None,
            "val_loss": loss_sum / count if count else None,
            "left_out": self.excluded_count,
            "scored_on": self.split_name,
        }


def _take_shard(split: Split) -> Split:
    return split.take(np.arange(len(split))[distributed.get_shard(len(split))])


class SignalHandler:
    """Defers stop signals to the end of a step, when the state can be saved.

    Launchers repeat signals, so only a second Ctrl-C in a single process interrupts at once.
    """

    def __init__(self) -> None:
        self._received: list[int] = []
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    self._previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record_signal(self, number: int, _frame: object) -> None:
        is_second_interrupt = number == signal.SIGINT and number in self._received
        if is_second_interrupt and distributed.get_world_size() == 1:
            raise KeyboardInterrupt
        self._received.append(number)

    def get_pending_exception(self) -> BaseException | None:
        """Return the exception for a signal to any rank. All ranks must call this together."""
        counts = distributed.sum_values([number in self._received for number in _STOP_SIGNALS])
        for number, count in zip(_STOP_SIGNALS, counts):
            if count:
                return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        return None


@dataclasses.dataclass
class Trainer:
    """Trains from `state.step` to the last epoch. `fit` builds it."""

    recipe: Recipe
    state: TrainingState
    output_directory: Path
    batches: Batches
    classifier: Classifier
    objective: Objective
    engine: Engine
    optimizer: Optimizer
    pruner: Pruner | None
    evaluator: EpochEvaluator
    start_time: float  # on the `perf_counter` clock, minus the time spent before a resume

    def __post_init__(self) -> None:
        epoch_count, step = len(self.state.history), self.state.step
        steps_per_epoch = self.batches.steps_per_epoch
        if self.recipe.epochs and not 0 <= step - epoch_count * steps_per_epoch <= steps_per_epoch:
            raise UserError(
                f"cannot resume: the stored step={step} does not follow {epoch_count} finished "
                f"epochs of {steps_per_epoch} steps"
            )
        self.get_lr_factor = create_lr_schedule(self.recipe, self.batches.steps_per_epoch)
        self.signal_handler = SignalHandler()
        self.eta_estimator = self._create_eta_estimator()
        self.last_save_time = time.perf_counter()

    def train(self, on_epoch: EpochCallback) -> None:
        state = self.state
        with self.signal_handler:
            self.save_state()
            while len(state.history) < self.recipe.epochs and not state.stopped_early:
                epoch = len(state.history) + 1
                self.finish_epoch(epoch, self.train_one_epoch(epoch))
                self._run_epoch_callback(on_epoch)
                self.stop_if_signaled()
        if not state.history:  # a run of zero epochs is still evaluated
            self.finish_epoch(0, {"loss": None, "accuracy": None, "lr": None})

    def train_one_epoch(self, epoch: int) -> dict[str, Any]:
        """Run the remaining steps of `epoch`, counted from 1, and return its training metrics."""
        recipe, state = self.recipe, self.state
        self.objective.train()
        freeze_batch_norm_statistics(self.objective)
        if recipe.dropout_epochs is not None and epoch > recipe.dropout_epochs:
            for layer in self.objective.sublayers():
                if isinstance(layer, nn.Dropout):
                    layer.eval()

        steps_per_epoch, image_count = self.batches.steps_per_epoch, len(self.batches.labels)
        first_step, end_step = (epoch - 1) * steps_per_epoch, epoch * steps_per_epoch
        description = f"epoch {epoch}/{recipe.epochs}"
        with create_progress_bar(description, steps_per_epoch, state.step - first_step) as bar:
            for batch in self.batches.prefetch(range(state.step, end_step)):
                lr = self.train_one_step(batch)
                self.stop_if_signaled()
                if time.perf_counter() - self.last_save_time > SAVE_INTERVAL_SECONDS:
                    self.save_state()
                processed = min((state.step - first_step) * recipe.batch_size, image_count)
                loss, accuracy = state.loss_sum / processed, state.correct_count / processed
                bar.set_postfix_str(f"loss={loss:.3f} acc={accuracy:.3f} lr={lr:.1e}", False)
                bar.update()
        return {
            "loss": state.loss_sum / image_count,
            "accuracy": state.correct_count / image_count,
            "lr": recipe.lr * self.get_lr_factor(end_step - 1),
        }

    def train_one_step(self, batch: Batch) -> float:
        """Update the weights once, and return the learning rate that was used."""
        recipe, state = self.recipe, self.state
        step, total_steps = state.step, len(self.batches)
        batch_size = self.batches.get_batch_size(step)  # over all ranks
        sparsity = get_target_sparsity(recipe, step, total_steps)
        if self.pruner and sparsity is not None:
            with contextlib.suppress(AlreadyPrunedError):  # the initial weights may be sparser
                self.pruner.prune(sparsity, recipe.bank_size)

        inputs = self.objective.prepare_inputs(batch, batch_size, step, total_steps)
        loss, correct_count = self.engine.backward(inputs, batch_size, seed=[recipe.seed, 4, step])
        if not math.isfinite(loss):
            raise self._create_divergence_error()
        lr_factor = self.get_lr_factor(step)
        self.optimizer.step(lr_factor)

        state.step += 1
        state.loss_sum += float(loss)
        state.correct_count += float(correct_count)
        self.eta_estimator.step(batch_size * get_patch_keep_ratio(recipe, step / total_steps))
        return recipe.lr * lr_factor

    def evaluate(self, full_split: bool) -> dict[str, Any]:
        self.objective.eval()
        running_statistics = [p for p in self.objective.parameters() if p.stop_gradient]
        distributed.broadcast_tensors(running_statistics)
        return self.evaluator.evaluate(full_split)

    def finish_epoch(self, epoch: int, training_metrics: dict[str, Any]) -> None:
        """Evaluate, append the history record and save."""
        recipe, state = self.recipe, self.state
        self._check_finite_weights()
        metrics = training_metrics | self.evaluate(full_split=epoch == recipe.epochs)
        seconds = round(time.perf_counter() - self.start_time, 1)
        state.history.append({"epoch": epoch, **metrics, "seconds": seconds})
        state.loss_sum = state.correct_count = 0.0
        if epoch and epoch % recipe.save_every == 0:
            self.save_weights(f"{epoch}.pdparams")
        parameter_count = sum(math.prod(p.shape) for p in self.objective.parameters())
        min_interval = parameter_count // PARAMETERS_SAVED_PER_SECOND
        if time.perf_counter() - self.last_save_time >= min_interval or epoch == recipe.epochs:
            self.save_state()
        elif distributed.get_rank() == 0:
            write_history(self.output_directory, state.history)
        logger.info(format_epoch(state.history[-1], recipe.epochs))

    def save_weights(self, file_name: str) -> None:
        if distributed.get_rank() == 0:
            self.classifier.save(self.output_directory / file_name)

    def save_state(self) -> None:
        self.last_save_time = time.perf_counter()
        if distributed.get_rank() != 0:
            return
        self._check_finite_weights()
        self.state.checkpoint.reference_output = compute_reference_output(
            self.classifier.model, self.classifier.spec
        )
        elapsed_seconds = self.last_save_time - self.start_time
        snapshot = dataclasses.replace(self.state, elapsed_seconds=elapsed_seconds)
        if self.recipe.epochs:
            snapshot.weights = get_weights(self.objective)
            snapshot.masks = self.pruner.masks if self.pruner else {}
            snapshot.optimizer = self.optimizer.get_state()
        else:  # there is no training to continue
            snapshot.weights_checksum = compute_weights_checksum(get_weights(self.classifier.model))
        write_state(self.output_directory, snapshot)
        write_history(self.output_directory, snapshot.history)

    def stop_if_signaled(self) -> None:
        """If any rank has received a stop signal, save the state and raise its exception."""
        if exception := self.signal_handler.get_pending_exception():
            self.save_state()
            distributed.sum_values([0])  # barrier: the launcher kills all ranks when one exits
            logger.info(f"stopped and saved at step {self.state.step}; continue with --resume")
            raise exception

    def _run_epoch_callback(self, on_epoch: EpochCallback) -> None:
        """Call `on_epoch`, and end the run if it raises `StopTraining` on any rank."""
        should_stop = False
        try:
            on_epoch(self.state.history)
        except StopTraining:
            should_stop = True
        if distributed.sum_values([should_stop])[0]:
            self.state.stopped_early = True
            self.state.history[-1] |= self.evaluate(full_split=True)
            self.save_state()

    def _check_finite_weights(self) -> None:
        if not all(np.isfinite(p.numpy()).all() for p in self.objective.parameters()):
            raise self._create_divergence_error()

    def _create_divergence_error(self) -> UserError:
        return UserError(
            f"training diverged: the loss or the weights are NaN or infinite at step "
            f"{self.state.step} with lr={self.recipe.lr:g}; try a lower learning rate. The last "
            f"saved state in {self.output_directory} is intact"
        )

    def _create_eta_estimator(self) -> EtaEstimator:
        """Measure work in training images. An evaluation image costs about a third of one."""
        recipe, total_steps = self.recipe, len(self.batches)
        sampled_steps = range(self.state.step, total_steps, 1 + total_steps // 1000)
        keep_ratios = [get_patch_keep_ratio(recipe, step / total_steps) for step in sampled_steps]
        remaining_epochs = (total_steps - self.state.step) / self.batches.steps_per_epoch
        train_count = remaining_epochs * len(self.batches.labels) * np.mean(keep_ratios or [0])
        full_count = self.evaluator.image_count
        eval_count = remaining_epochs * min(recipe.eval_images or math.inf, full_count) + full_count
        is_slow = recipe.schedule == "tutorial" and self.engine.on_cpu
        hint = ". --recipe fast exceeds the tutorial's final accuracy far sooner" if is_slow else ""
        return EtaEstimator(float(train_count + eval_count / 3), "training", hint)
