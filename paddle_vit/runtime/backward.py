"""The forward and backward pass of a batch on the CPU, as micro-batches.

With replicas, each thread accumulates its own gradients and BatchNorm statistics. They are reduced
in a fixed order, so the result does not depend on thread scheduling. A model with user code runs in
place instead, one micro-batch after another.
"""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.models.introspection import list_layers
from paddle_vit.runtime.autograd import KernelContext, UnsupportedGradientError, is_standard_dropout
from paddle_vit.runtime.device import map_sharing_cores, map_single_core, use_all_cores
from paddle_vit.runtime.dispatch import get_in_place_plan, use_kernels, use_replica_kernels
from paddle_vit.runtime.locking import lock_layers
from paddle_vit.runtime.onednn.binding import FP32, view_as_array
from paddle_vit.runtime.replica import is_same_snapshot, replicate_layers, take_snapshot
from paddle_vit.runtime.user_code import has_user_code
from paddle_vit.runtime.verification import (
    REFERENCE_PLAN,
    ExecutionPlan,
    seed_paddle_generator,
    select_plan,
)

_BATCH_NORM_TYPES = nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D
_STATISTIC_NAMES = "_mean", "_variance"

type Batch = Mapping[str, np.ndarray]


def get_trainable_parameters(layers: Sequence[nn.Layer]) -> list[Tensor]:
    """Return each parameter that is not frozen, without duplicates."""
    parameters = {id(p): p for layer in layers for p in layer._parameters.values() if p is not None}
    return [parameter for parameter in parameters.values() if not parameter.stop_gradient]


def allocate_gradient(tensor: Tensor) -> None:
    """Allocate `tensor.grad` with a backward pass that adds zero; Paddle has no other way."""
    tensor.scale(0.0).backward()


class GradientBuffers:
    """Per-thread tensors that share the parameters' memory but have their own gradients."""

    def __init__(self, parameters: Sequence[Tensor], threads: int) -> None:
        self.parameters, self.threads = parameters, threads
        self._buffers_by_thread: dict[int, list[Tensor]] = {}

    def get_zeroed(self, thread: int) -> dict[int, Tensor]:
        """Return the thread's zeroed buffers, keyed by their parameter's `id` and by their own."""
        buffers = self._buffers_by_thread.get(thread, [])
        if [tensor.data_ptr() for tensor in buffers] == [p.data_ptr() for p in self.parameters]:
            for buffer in buffers:
                view_as_array(buffer.grad).fill(0)
        else:
            buffers = self._buffers_by_thread[thread] = [p.detach() for p in self.parameters]
            for buffer in buffers:
                buffer.stop_gradient = False
                allocate_gradient(buffer)
        return {
            id(key): buffer for p, buffer in zip(self.parameters, buffers) for key in (p, buffer)
        }

    def get_gradients(self, thread: int) -> list[np.ndarray]:
        return [buffer.grad.numpy() for buffer in self._buffers_by_thread[thread]]

    def reduce(self, worker_count: int) -> None:
        """Add the gradients of the first `worker_count` threads to those of the parameters."""

        def reduce_shard(start: int) -> None:
            for index in range(start, len(self.parameters), self.threads):
                gradient, *others = (
                    self._buffers_by_thread[thread][index].grad for thread in range(worker_count)
                )
                for other in others:
                    view_as_array(gradient)[...] += view_as_array(other)
                # Use autograd, so that the parameter's gradient hooks run.
                self.parameters[index].backward(gradient)

        map_single_core(reduce_shard, range(self.threads), self.threads)


def get_training_batch_norms(layers: Sequence[nn.Layer]) -> list[nn.Layer]:
    """Return the BatchNorm layers that normalize with batch statistics."""
    return [
        x for x in layers if type(x) in _BATCH_NORM_TYPES and x.training and not x._use_global_stats
    ]


def detach_batch_norms(clones: Sequence[nn.Layer]) -> list[Tensor]:
    """Give a replica private statistics, which hold those of its latest micro-batch."""
    batch_norms = get_training_batch_norms(clones)
    for layer in batch_norms:
        layer._momentum = 0.0
        for name in _STATISTIC_NAMES:
            layer._parameters[name] = layer._parameters[name].clone()
    return [layer._parameters[name] for layer in batch_norms for name in _STATISTIC_NAMES]


def update_batch_norms(
    layers: Sequence[nn.Layer], batch_statistics: Sequence[Sequence[np.ndarray]]
) -> None:
    """Update the running statistics once, with the mean over the micro-batches."""
    running = [
        (x._parameters[name], x._momentum)
        for x in get_training_batch_norms(layers)
        for name in _STATISTIC_NAMES
    ]
    for (tensor, momentum), values in zip(running, zip(*batch_statistics)):
        tensor.set_value(momentum * tensor.numpy() + (1 - momentum) * np.mean(values, axis=0))


def accumulate_gradients(
    model: nn.Layer,
    batch: Batch,
    rows: slice,
    batch_size: int,
    after_forward: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """Accumulate the gradients of `rows`, and return [summed loss, correct count]."""
    loss, correct = model(**{name: paddle.to_tensor(x[rows]) for name, x in batch.items()})
    after_forward()
    (loss / batch_size).backward()
    return np.array([loss.item(), correct.item()])


@dataclasses.dataclass
class BackwardJob:
    """The inputs of one training step."""

    batch: Batch
    micro_batches: Sequence[slice]
    batch_size: int  # the batch size over all ranks
    seed: Sequence[int] | None  # None during verification, which runs without dropout
    dtype: np.dtype = FP32


class BackwardRunner:
    """Computes the gradients of `model`, in place or with the fastest verified plan.

    A loss function that has side effects on the model, or reaches its layers through a closure,
    also makes it run in place. If replicas draw from Paddle's global generator, their forward
    passes are serialized, so that each micro-batch gets reproducible random numbers.
    """

    def __init__(self, model: nn.Layer, threads: int, use_onednn: bool, sample: Batch) -> None:
        self.layers, self.threads = list_layers(model), threads
        self.gradients = GradientBuffers(get_trainable_parameters(self.layers), threads)
        self.serialized = True  # until a step draws no random number from Paddle
        self._replica_changed = False
        plan = None if has_user_code(self.layers) else self._select_plan(use_onednn, sample)
        self.plan = plan or get_in_place_plan(use_onednn)

    def _select_plan(self, use_onednn: bool, sample: Batch) -> ExecutionPlan | None:
        with _perturb_zero_parameters(self.gradients.parameters):
            expected = self._compute_outputs(REFERENCE_PLAN, sample)
            if expected is None:
                return None
            return select_plan(use_onednn, lambda x: self._compute_outputs(x, sample), expected)

    def run(self, job: BackwardJob) -> np.ndarray:
        """Set the parameters' gradients, and return [summed loss, correct count]."""
        if self.plan.replicas:
            return self._run_replicas(job)
        try:
            return self._run_in_place(job)
        except (UnsupportedGradientError, ValueError, OSError) as error:
            # `paddle.grad` fails on a PyLayer unless it asks for the gradient of every input.
            is_unsupported = any(
                x in repr(error) for x in ("UnsupportedGradient", "KernelFunction")
            )
            if not (is_unsupported and self.plan.kernels):
                raise
        warnings.warn(
            "the model calls paddle.grad, so it trains on Paddle's slower kernels; "
            "the interrupted step is repeated",
            stacklevel=2,
        )
        self.plan = ExecutionPlan()
        return self._run_in_place(job)

    def _run_in_place(self, job: BackwardJob) -> np.ndarray:
        assert job.seed is not None
        context, sums = KernelContext(job.dtype, np.random.default_rng(job.seed)), np.zeros(2)
        with (
            seed_paddle_generator(job.seed),
            use_all_cores(self.threads),
            paddle.enable_grad(),
            lock_layers(self.layers) as cleanup,
        ):
            cleanup.enter_context(use_kernels(self.layers, self.plan, context))
            for parameter in self.gradients.parameters:
                parameter.clear_gradient(False)
            for index, rows in enumerate(job.micro_batches):
                context.rng = np.random.default_rng([*job.seed, index])
                sums += accumulate_gradients(self.layers[0], job.batch, rows, job.batch_size)
                context.backward_functions.clear()
                context.cast_weights.clear()  # user code may change a weight between passes
            for parameter in self.gradients.parameters:
                if parameter.grad is None:
                    allocate_gradient(parameter)
        return sums

    def _run_replicas(self, job: BackwardJob) -> np.ndarray:
        assert job.seed is not None
        with seed_paddle_generator(job.seed) as was_generator_used:
            sums, batch_statistics = self._run_micro_batches(self.plan, job)
            was_serialized, self.serialized = self.serialized, was_generator_used()
        if self.serialized and not was_serialized:
            return self._run_replicas(job)  # the threads raced for the generator: repeat serialized
        self.gradients.reduce(self._get_worker_count(job))
        update_batch_norms(self.layers, batch_statistics)
        return sums

    def _get_worker_count(self, job: BackwardJob) -> int:
        return min(self.threads, len(job.micro_batches))

    def _run_micro_batches(
        self, plan: ExecutionPlan, job: BackwardJob
    ) -> tuple[np.ndarray, list[list[np.ndarray]]]:
        """Return [summed loss, correct count] and each micro-batch's BatchNorm statistics."""
        worker_count = self._get_worker_count(job)
        results: list[Any] = [None] * len(job.micro_batches)
        cast_weights: dict[int, Any] = {}  # the threads share their bf16 weights
        forward_done = [threading.Event() for _ in job.micro_batches]

        def run_worker(thread: int) -> None:
            buffers = self.gradients.get_zeroed(thread)
            context = KernelContext(job.dtype, np.random.default_rng(0), buffers, cast_weights)
            layers = replicate_layers(self.layers, buffers)
            statistics = detach_batch_norms(layers)
            if job.seed is None:
                _disable_dropout(layers)
            with use_replica_kernels(layers, plan, context):
                before = take_snapshot(layers) if job.seed is None else None
                for index in range(thread, len(job.micro_batches), worker_count):
                    if job.seed is not None:
                        context.rng = np.random.default_rng([*job.seed, index])
                    if self.serialized and index:
                        forward_done[index - 1].wait()
                    rows, done = job.micro_batches[index], forward_done[index].set
                    sums = accumulate_gradients(layers[0], job.batch, rows, job.batch_size, done)
                    results[index] = sums, [tensor.numpy() for tensor in statistics]
                if before is not None:
                    self._replica_changed = not is_same_snapshot(before, take_snapshot(layers))

        def run_worker_and_release(thread: int) -> None:
            try:
                run_worker(thread)
            finally:  # after an error, no other thread may wait for this one
                for event in forward_done[thread::worker_count]:
                    event.set()

        for parameter in self.gradients.parameters:
            parameter.clear_gradient(False)
        map_sharing_cores(run_worker_and_release, range(worker_count), self.threads)
        sums, batch_statistics = zip(*results)
        return np.sum(sums, axis=0), list(batch_statistics)

    def _compute_outputs(self, plan: ExecutionPlan, sample: Batch) -> list[np.ndarray] | None:
        """Return the loss and gradients under `plan`, or None if a replica had side effects."""
        parameters, job = self.gradients.parameters, BackwardJob(sample, [slice(None)], 1, None)
        with seed_paddle_generator([0]), _restore_state(self.layers) as has_changed:
            sums, _ = self._run_micro_batches(plan, job)
            leaked = any(p.grad is not None for p in parameters)
            if leaked or self._replica_changed or has_changed():
                return None
        return [sums[:1], *self.gradients.get_gradients(0)]


def _disable_dropout(clones: Sequence[nn.Layer]) -> None:
    for layer in clones:
        if isinstance(layer, nn.Dropout) and is_standard_dropout(layer):
            layer.p = 0.0


@contextlib.contextmanager
def _restore_state(layers: Sequence[nn.Layer]) -> Iterator[Any]:
    """Restore the layers' state on exit. Yields a function that tells whether it has changed."""
    saved_dicts = [(d, dict(d)) for layer in layers for d in (vars(layer), layer._buffers)]
    tensors = [t for x in layers for t in (*x._parameters.values(), *x._buffers.values())]
    values = [(t, t.numpy()) for t in tensors if t is not None and t.stop_gradient]
    before = take_snapshot(layers)

    def list_changed() -> list[tuple[Tensor, np.ndarray]]:
        return [(t, old) for t, old in values if t.numpy().tobytes() != old.tobytes()]

    try:
        yield lambda: bool(list_changed()) or not is_same_snapshot(before, take_snapshot(layers))
    finally:
        for tensor, old in list_changed():
            paddle.assign(old, tensor)
        for attributes, contents in saved_dicts:
            attributes.clear()
            attributes.update(contents)


@contextlib.contextmanager
def _perturb_zero_parameters(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Temporarily fill all-zero parameters with noise: they would mask upstream gradients."""
    zeros = [(array, array.copy()) for array in map(view_as_array, parameters) if not array.any()]
    rng = np.random.default_rng(0)
    try:
        for array, _ in zeros:
            array[...] = rng.normal(0, 0.05, array.shape)
        yield
    finally:
        for array, old in zeros:
            array[...] = old
