"""`fit`: builds the parts of a run, new or from its resume state, and runs the training loop."""

import contextlib
import dataclasses
import os
import reprlib
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_vit.config import ANNOTATION_FIELDS, Recipe
from paddle_vit.data.batches import Augmentation, Batches, TensorBatches, seed_global_generators
from paddle_vit.data.dataset import Data, format_names
from paddle_vit.data.factory import load_dataset
from paddle_vit.data.migration import split_as_format_1
from paddle_vit.data.provenance import TrainingProvenance, resplit_for_provenance
from paddle_vit.data.split import Split
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike
from paddle_vit.inference.classifier import Classifier, get_model_record
from paddle_vit.inference.factory import load
from paddle_vit.inference.reference_output import compute_reference_output
from paddle_vit.models.builder import derive_spec, set_weights
from paddle_vit.models.introspection import set_dropout
from paddle_vit.models.spec import CUSTOM, ModelSpec
from paddle_vit.progress import format_epoch, logger
from paddle_vit.pruning.pruner import Pruner, get_masks
from paddle_vit.recipes import get_recipe
from paddle_vit.runtime import distributed
from paddle_vit.runtime.device import get_device_name, get_model_place, resolve_device, use_device
from paddle_vit.runtime.engine import Engine
from paddle_vit.threads import get_thread_count
from paddle_vit.training.autoconfig import (
    adapt_recipe_to_inputs,
    adapt_recipe_to_model,
    disable_label_changing_flips,
)
from paddle_vit.training.distillation import Distillation
from paddle_vit.training.linear_probe import refit_ood_detector
from paddle_vit.training.losses import Loss, Objective, is_per_image_mean
from paddle_vit.training.model_factory import (
    create_from_model,
    create_from_scratch,
    create_from_teacher,
    create_from_weights,
)
from paddle_vit.training.optimizer import Optimizer, freeze_parameters, measure_initial_scales
from paddle_vit.training.state import (
    FINISHED_FILE,
    History,
    TrainingState,
    check_resume_inputs,
    compute_data_checksum,
    compute_teacher_checksum,
    get_resume_recipe,
    load_finished_checkpoint,
    lock_directory,
    migrate_format_1_state,
    read_state_on_all_ranks,
    restore_classifier,
    write_progress_file,
)
from paddle_vit.training.trainer import EpochCallback, EpochEvaluator, Trainer

_REDRAW_INTERVAL_SECONDS = 20


@dataclasses.dataclass
class Run:
    """A finished training run, as `fit` returns it.

    Attributes:
        history: One dict of metrics per epoch, as in the run's history.jsonl.
        classifier: The trained model with its classes and preprocessing.
        folder: The output directory.
    """

    history: History
    classifier: Classifier
    folder: Path

    def __repr__(self) -> str:
        last_record = self.history[-1]
        return f"<Run in {self.folder}: {format_epoch(last_record, last_record['epoch'])}>"


def fit(
    recipe: Recipe | str,
    data: Data | PathLike | None = None,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    model: nn.Layer | None = None,
    loss: Loss | None = None,
    init: Classifier | PathLike | None = None,
    teacher: Classifier | PathLike | None = None,
    threads: int | None = None,
    device: str | None = None,
    on_epoch: EpochCallback | None = None,
) -> Run:
    """Train a classifier, and write its weights, history and resume state to `out`.

    Args:
        recipe: A `Recipe`, or the name of a built-in one.
        data: A dataset, its path or a built-in dataset's name. Default: `recipe.data`.
        out: The output directory. Default: checkpoints/NAME, where NAME is `recipe.name`.
        resume: Continue the run in `out`, if there is one, exactly where it stopped.
        model: Any layer from images [B, C, H, W] to logits [B, classes]. It is trained in place,
            from its current weights.
        loss: `loss(logits [B, classes], labels [B])`, which returns the batch mean as a tensor.
        init: The initial weights. A `Classifier` is copied, not modified.
        teacher: The model to distill from. It is not modified.
        threads: The number of CPU threads. Default: the available cores.
        device: "cpu", "gpu" or "gpu:N". Default: that of `model`, else Paddle's current device.
        on_epoch: Called with the history after each epoch. It may raise `StopTraining`.

    Returns:
        The finished run.

    Raises:
        UserError: An argument is invalid, `out` is in use, the arguments differ from those of the
            run to resume, or training diverged.
    """
    start_time = time.perf_counter()
    if model is not None and not (isinstance(model, nn.Layer) and model.parameters()):
        raise UserError(f"model must be a built paddle.nn.Layer with parameters, not {model!r}")
    recipe = _add_paths_to_recipe(recipe, data=data, init=init, teacher=teacher)
    output_directory = Path(out or f"checkpoints/{recipe.name}")
    if model is not None and device is None:
        device = get_device_name(get_model_place(model))
    device, threads = resolve_device(device), get_thread_count(threads)
    is_main_rank, world_size = distributed.get_rank() == 0, distributed.get_world_size()

    with contextlib.ExitStack() as stack:
        # 1. Lock the output directory, and load the resume state, the data and the teacher.
        stack.enter_context(_isolate_paddle_state(device))
        if is_main_rank:
            stack.enter_context(lock_directory(output_directory, resume))
        state = read_state_on_all_ranks(output_directory) if resume else None
        finished = load_finished_checkpoint(state, output_directory) if state else None
        if state:
            recipe = get_resume_recipe(state, recipe, output_directory)
            if finished:
                state.weights = {f"model.{key}": array for key, array in finished.weights.items()}
                state.masks = finished.masks
            elif not state.weights:  # a run of zero epochs stores none, so it starts again
                state = None
        data = _load_data(data, recipe, threads)
        stack.enter_context(seed_global_generators([recipe.seed]))
        teacher = _load_teacher(teacher, recipe, data, threads)

        # 2. Select the training images, create or restore the model, and resolve the recipe.
        has_custom_loss = loss is not None
        if state:
            state, data, classifier = _resume_run(
                state, recipe, data, model, init, teacher, has_custom_loss, threads
            )
        else:
            state, data, classifier = _start_run(
                recipe, data, model, init, teacher, has_custom_loss, threads
            )
        recipe, spec = Recipe(**state.resolved_recipe), classifier.spec
        batch_spec = derive_spec(teacher.spec, teacher.model) if teacher else spec
        _check_same_preprocessing(spec, batch_spec)
        if model is None and spec.model == "vit":
            set_dropout(classifier.model, recipe.dropout, recipe.attn_dropout, recipe.mlp_dropout)
        model = classifier.model
        stack.enter_context(freeze_parameters(model, recipe.freeze))
        stack.callback(model.eval)
        stack.callback(model.clear_gradients, set_to_zero=False)
        compute_reference_output(model, spec)  # raises if the model does not fit the data
        if finished:
            classifier.origin, classifier.ood_detector = finished.origin, finished.ood_detector
            return Run(state.history, classifier, output_directory)

        # 3. Build the batches, the pruner, the evaluator and the loss.
        batches = _create_batches(recipe, data.train, batch_spec, spec.patch, threads)
        batches.unflipped_labels = state.unflipped_labels
        if state.began_in_format_1:  # that format has its own flip sequence
            batches.initial_flips = np.arange(len(data.train)) + recipe.seed
        pruner = _create_pruner(recipe, model)
        evaluator = EpochEvaluator(classifier, data.test, recipe.eval_images, data.split_name)
        if teacher is None:
            objective = Objective(model, spec, recipe, loss)
        else:
            objective = Distillation(model, spec, recipe, loss, teacher, data.train, threads)
        if state.weights:
            set_weights(objective, state.weights)
        else:
            distributed.broadcast_tensors(objective.parameters())
            state.initial_scales = measure_initial_scales(objective)

        # 4. Build the engine, which computes the gradients, and the optimizer.
        engine = Engine(objective, threads, recipe.bf16)
        if loss is not None and not is_per_image_mean(loss, len(data.classes), recipe.batch_size):
            logger.info("loss is not a per-image mean, so micro-batching is off; this is slower")
            engine.micro_batch_size = recipe.batch_size
        optimizer = Optimizer(recipe, engine, state.initial_scales)
        optimizer.set_state(state.optimizer)
        state.weights, state.optimizer = {}, {}  # the model and the optimizer hold them now
        if pruner:
            pruner.attach(optimizer)
        ranks = f", {world_size} ranks" if world_size > 1 else ""
        logger.info(f"device: {engine.describe_device()}{ranks}")

        # 5. Train.
        trainer = Trainer(
            recipe=recipe,
            state=state,
            output_directory=output_directory,
            batches=batches,
            classifier=classifier,
            objective=objective,
            engine=engine,
            optimizer=optimizer,
            pruner=pruner,
            evaluator=evaluator,
            start_time=start_time - state.elapsed_seconds,
        )
        trainer.train(_create_epoch_callback(output_directory, on_epoch))

        # 6. Write the results.
        if state.step:
            if is_main_rank:
                _draw_curves(output_directory, state.history)
            classifier.origin["epochs"] = len(state.history)
            classifier.ood_detector = refit_ood_detector(
                classifier, data, state.initial_ood_threshold
            )
        trainer.save_weights(FINISHED_FILE)
        distributed.sum_values([0])  # barrier: no rank returns before the weights are written
    return Run(state.history, classifier, output_directory)


def _start_run(
    requested_recipe: Recipe,
    data: Data,
    model: nn.Layer | None,
    init: Classifier | PathLike | None,
    teacher: Classifier | None,
    has_custom_loss: bool,
    threads: int,
) -> tuple[TrainingState, Data, Classifier]:
    """Return the state at step 0, the selected images and the initial classifier."""
    is_init_in_memory = isinstance(init, Classifier)
    init = _load_init(init, requested_recipe, model, threads)
    record = get_model_record(model) if model is not None else None
    inherited = record.provenance if record else TrainingProvenance()
    for source in filter(None, (init, teacher)):
        inherited |= source.provenance
    data = _select_images(resplit_for_provenance(data, inherited), requested_recipe)

    recipe = requested_recipe.resolve_schedule(len(data.train))
    recipe = adapt_recipe_to_inputs(recipe, data, model is not None, has_custom_loss)
    epochs = "1 epoch" if recipe.epochs == 1 else f"{recipe.epochs} epochs"
    logger.info(f"{recipe.name}: {epochs} on {len(data.train):,} images")
    if model is not None:
        initial = create_from_model(model, recipe, data, threads)
    elif init is not None:
        initial, recipe = create_from_weights(init, recipe, data, threads)
    elif teacher is not None:
        initial = create_from_teacher(teacher, recipe, data, threads)
    else:
        initial = create_from_scratch(recipe, data, threads)
    if teacher is not None:  # the batches are preprocessed for the teacher
        resample, crop_fraction = teacher.spec.resample, teacher.spec.crop_fraction
        initial.spec = dataclasses.replace(
            initial.spec, resample=resample, crop_fraction=crop_fraction
        )
    recipe = adapt_recipe_to_model(recipe, initial.spec, initial.model)
    if source_model := init or record:
        _warn_about_dropped_classes(source_model.spec.classes, source_model.origin, data)
    trained = teacher or (initial if init or record else None)
    recipe, unflipped_labels = disable_label_changing_flips(
        recipe, data, (teacher or initial).spec, trained, threads
    )

    weights_source = {"started_from": Path(recipe.init).name} if recipe.init else "random weights"
    origin = {
        "recipe": recipe.name,
        "epochs": recipe.epochs,
        "seed": recipe.seed,
        "data": data.name,
        "published": data.is_builtin,
        "started_from": initial.origin or weights_source,
        "resolved_recipe": _get_portable_values(recipe, data, is_init_in_memory),
    }
    provenance = inherited.add_dataset(data, threads)
    initial_detector = initial.ood_detector or (init.ood_detector if init else None)
    detector = None if recipe.epochs else initial.ood_detector  # training changes the features
    classifier = Classifier(initial.model, initial.spec, origin, threads, provenance, detector)
    state = TrainingState(
        checkpoint=dataclasses.replace(classifier.to_checkpoint(), weights={}, masks={}),
        recipe=requested_recipe.values(),
        resolved_recipe=recipe.values(),
        inherited_provenance=inherited,
        data_checksum=compute_data_checksum(data, threads),
        teacher_checksum=compute_teacher_checksum(teacher),
        has_custom_loss=has_custom_loss,
        unflipped_labels=unflipped_labels,
        initial_ood_threshold=initial_detector.threshold if initial_detector else None,
    )
    return state, data, classifier


def _warn_about_dropped_classes(classes: Sequence[str], origin: dict[str, Any], data: Data) -> None:
    is_pretrained = origin.keys() == {"started_from"}  # replacing its classes is the purpose
    dropped = sorted(set(classes) - set(data.classes))
    if dropped and not is_pretrained:
        logger.warning(
            f"the new model will not predict {format_names(dropped, 20)}: {data.name} lacks these "
            "classes of the initial weights. To keep a class, include its images"
        )


def _get_portable_values(recipe: Recipe, data: Data, is_init_in_memory: bool) -> dict[str, Any]:
    """Return the values to store in the weights, with each local path reduced to its last part."""
    values = recipe.get_hyperparameters() | {"data": data.name}
    if is_init_in_memory:
        values["init"] = None
    for name in ("init", "teacher"):
        if values[name] and not values[name].startswith("hf:"):
            values[name] = Path(values[name]).name
    return values


def _resume_run(
    state: TrainingState,
    recipe: Recipe,
    data: Data,
    model: nn.Layer | None,
    init: Classifier | PathLike | None,
    teacher: Classifier | None,
    has_custom_loss: bool,
    threads: int,
) -> tuple[TrainingState, Data, Classifier]:
    """Check the arguments against `state`. Return it, the selected images and its classifier."""
    logger.info(f"{recipe.name}: resuming from step {state.step} with the stored recipe")
    if state.began_in_format_1:
        full_data = split_as_format_1(data)
        data = _select_images(full_data, recipe)
        migrate_format_1_state(state, full_data, data, teacher, threads)
    else:
        data = _select_images(resplit_for_provenance(data, state.inherited_provenance), recipe)
    check_resume_inputs(state, data, teacher, has_custom_loss, threads)
    if isinstance(init, Classifier) and state.checkpoint.spec.model == CUSTOM:
        model = init.copy().model
    return state, data, restore_classifier(state, model, threads)


def _add_paths_to_recipe(recipe: Recipe | str, **arguments: object) -> Recipe:
    """Override `recipe` with the `arguments` that are paths, so that the run stores them."""
    recipe = get_recipe(recipe) if isinstance(recipe, str) else recipe
    paths = {}
    for name, value in arguments.items():
        expected_type = Data if name == "data" else Classifier
        if isinstance(value, str | os.PathLike):
            paths[name] = value
        elif not isinstance(value, expected_type | None):
            raise UserError(
                f"{name} must be a path or a pv.{expected_type.__name__}, not {type(value)}"
            )
    return recipe.with_overrides(**paths)


@contextlib.contextmanager
def _isolate_paddle_state(device: str) -> Iterator[None]:
    """Use `device`, then restore the caller's device, random state and warning filters."""
    with use_device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When training, we now always")  # BatchNorm, each step
        rng_state = paddle.get_rng_state()
        try:
            yield
        finally:
            paddle.set_rng_state(rng_state)


def _load_data(data: Data | PathLike | None, recipe: Recipe, threads: int) -> Data:
    if not isinstance(data, Data):
        options = {name: getattr(recipe, name) for name in ANNOTATION_FIELDS}
        data = load_dataset(recipe.data, prefer=recipe.prefer, threads=threads, **options)
        logger.info(data.describe())
    elif data.skipped or data.train.is_stochastic:
        logger.info(data.describe())
    return data


def _load_init(
    init: Classifier | PathLike | None, recipe: Recipe, model: nn.Layer | None, threads: int
) -> Classifier | None:
    if model is not None:
        if init is not None or recipe.get_overrides().get("init"):
            raise UserError(
                "init and model cannot be combined: model trains from its own weights. Load "
                "weights into it with pv.load(path, model=...)"
            )
        return None
    if isinstance(init, Classifier):
        return init
    if recipe.init is None:
        return None
    return load(recipe.init, head=recipe.init_head, threads=threads)


def _load_teacher(
    teacher: Classifier | PathLike | None, recipe: Recipe, data: Data, threads: int
) -> Classifier | None:
    if not isinstance(teacher, Classifier):
        if recipe.teacher is None:
            return None
        if "teacher" not in recipe.get_overrides() and not Path(recipe.teacher).exists():
            raise UserError(
                f"no teacher at {recipe.teacher}: train --recipe finetune, or pass --teacher"
            )
        teacher = load(recipe.teacher, threads=threads)
    if teacher.classes != data.classes:
        raise UserError(
            f"teacher must have the classes of {data.name}, {reprlib.repr(data.classes)}, not "
            f"{reprlib.repr(teacher.classes)}"
        )
    return teacher


def _select_images(data: Data, recipe: Recipe) -> Data:
    """Apply `recipe.holdout` and `recipe.limit`."""
    data = (data.split_holdout(recipe.holdout) if recipe.holdout else data).limited(recipe.limit)
    if len(data.classes) < 2 or not len(data.train):
        raise UserError(f"data must have training images and at least two classes; got {data}")
    return data


def _check_same_preprocessing(student_spec: ModelSpec, teacher_spec: ModelSpec) -> None:
    student, teacher = (
        (dataclasses.replace(spec.rule, size=None), spec.takes_tensors)
        for spec in (student_spec, teacher_spec)
    )
    if student != teacher:
        raise UserError(
            "student and teacher must have the same preprocessing, apart from the image size: "
            f"(rule, takes_tensors) is {student} for the student and {teacher} for the teacher"
        )


def _create_batches(
    recipe: Recipe, train: Split, spec: ModelSpec, grid_size: int, threads: int
) -> Batches:
    """Preprocess for `spec`, and align CutMix boxes to `grid_size` patches per side."""
    options: dict[str, Any] = {
        "batch_size": recipe.batch_size,
        "epochs": recipe.epochs,
        "seed": recipe.seed,
        "balance": recipe.balance,
        "rank": distributed.get_rank(),
        "ranks": distributed.get_world_size(),
    }
    if train.are_tensors:
        return TensorBatches(train, **options)
    names = [field.name for field in dataclasses.fields(Augmentation) if field.name != "cells"]
    augmentation = Augmentation(**{name: getattr(recipe, name) for name in names}, cells=grid_size)
    pixels, statistics = train.load_pixels(spec.rule, threads), (spec.mean, spec.std)
    return Batches(pixels, train.labels, statistics, augmentation=augmentation, **options)


def _create_pruner(recipe: Recipe, model: nn.Layer) -> Pruner | None:
    if not recipe.sparsity and not get_masks(model):
        return None
    pruner = Pruner(model, recipe.prune_layers.split(",") if recipe.prune_layers else None)
    if recipe.sparsity:
        pruner.compute_masks(recipe.sparsity, recipe.bank_size)  # validates them before training
    return pruner


def _create_epoch_callback(directory: Path, on_epoch: EpochCallback | None) -> EpochCallback:
    """Return a callback that periodically redraws curves.png, then calls `on_epoch`."""
    last_draw_time = time.perf_counter()

    def handle_epoch_end(history: History) -> None:
        nonlocal last_draw_time
        is_due = time.perf_counter() - last_draw_time > _REDRAW_INTERVAL_SECONDS
        if is_due and distributed.get_rank() == 0:
            _draw_curves(directory, history)
            last_draw_time = time.perf_counter()
        if on_epoch:
            on_epoch(history)

    return handle_epoch_end


def _draw_curves(directory: Path, history: History) -> None:
    from paddle_vit.plots.charts import curves  # deferred: matplotlib is slow to import
    from paddle_vit.plots.figure import render_figure

    write_progress_file(directory / "curves.png", render_figure(curves(history)))
