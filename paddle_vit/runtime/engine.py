"""Forward and backward passes over a batch; on a CPU, as micro-batches with one thread per core."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.models.introspection import evaluation_mode, list_layers
from paddle_vit.models.layer_norm import correct_layer_norm_gradient
from paddle_vit.models.vit import ViT
from paddle_vit.numerics import derive_seed
from paddle_vit.runtime import distributed
from paddle_vit.runtime.autograd import KernelContext
from paddle_vit.runtime.backward import (
    BackwardJob,
    BackwardRunner,
    Batch,
    accumulate_gradients,
    allocate_gradient,
    get_trainable_parameters,
    get_training_batch_norms,
)
from paddle_vit.runtime.device import (
    get_device_name,
    get_input_dtype,
    get_model_place,
    map_sharing_cores,
    use_all_cores,
    use_device,
)
from paddle_vit.runtime.dispatch import get_in_place_plan, is_current_context, use_kernels
from paddle_vit.runtime.locking import lock_layers
from paddle_vit.runtime.onednn.binding import BF16, FP32, SHARES_CORES
from paddle_vit.runtime.onednn.ops import Algebra
from paddle_vit.runtime.replica import get_replica_cache, is_same_snapshot, take_snapshot
from paddle_vit.runtime.verification import are_kernels_disabled, is_onednn_available
from paddle_vit.threads import get_thread_count, release_memory, split_range

_MAX_TOKEN_VALUES = 800_000  # cache-friendly: 32 images of the tutorial's model
_MAX_ACTIVATION_BYTES = 370_000_000  # 4 images of a ViT-S at 224 px, or 6 in bf16
_DEFAULT_MICRO_BATCH_SIZE = 32  # for other models, and enough for a BatchNorm
_MAX_IN_PLACE_BATCH_SIZE = 256
_MAX_IN_PLACE_INPUT_VALUES = 8_000_000  # 53 images at 224 px
_ARRAY_TYPES = Tensor, paddle.base.framework.EagerParamBase, np.ndarray

type InputHooks = Mapping[int, Callable[[Tensor], None]]  # id(layer) -> callback for its input
type Prepare = Callable[[Any], np.ndarray]  # a slice of the inputs -> the layer's input array


def _get_micro_batch_size(layers: Sequence[nn.Layer], training_dtype: np.dtype | None) -> int:
    """Return the images per micro-batch. `training_dtype` is None for inference."""
    vits = [layer for layer in layers if isinstance(layer, ViT) and hasattr(layer, "pos_embedding")]
    if not vits or get_training_batch_norms(layers):
        return _DEFAULT_MICRO_BATCH_SIZE
    tokens, width = vits[0].pos_embedding.shape[-2:]
    size = _MAX_TOKEN_VALUES // (tokens * width)
    if training_dtype is not None:
        image_bytes = tokens * sum(sum(x.weight.shape) for x in layers if isinstance(x, nn.Linear))
        image_bytes *= training_dtype.itemsize + 2  # approximate, per Linear input or output
        size = size * BF16.itemsize // training_dtype.itemsize
        size = min(size, _MAX_ACTIVATION_BYTES // max(1, image_bytes))
    return max(1, size)


class Engine:
    """Runs the forward and backward passes of any model, reproducibly for a given thread count.

    Args:
        model: The model, on the CPU or a GPU.
        threads: Number of CPU threads; by default, one per available core.
        bf16: Use bfloat16 matmuls if the CPU supports them natively.
    """

    def __init__(self, model: nn.Layer, threads: int | None = None, bf16: bool = False) -> None:
        self.model = model
        self.place = get_model_place(model)
        self.on_cpu = self.place.is_cpu_place()
        self.threads = get_thread_count(threads) if self.on_cpu else 1
        self.use_onednn = self.on_cpu and not are_kernels_disabled() and is_onednn_available(FP32)
        self.dtype = BF16 if bf16 and self.use_onednn and is_onednn_available(BF16) else FP32
        self.algebra = Algebra(self.on_cpu, self.dtype if self.use_onednn else None)
        self.micro_batch_size: int | None = None  # if set, overrides the automatic micro-batch size
        self.backward_runner: BackwardRunner | None = None
        self._cache_key: list[Any] = []

    def describe_device(self) -> str:
        """Return the device, thread count, kernels and precision, for the log."""
        if not self.on_cpu:
            return "GPU"
        kernels = "oneDNN" if self.use_onednn else "Paddle kernels"
        precision = "bf16" if self.dtype == BF16 else "fp32"
        return f"CPU, {self.threads} thread{'s' * (self.threads > 1)}, {kernels}, {precision}"

    def map_parallel[Result](
        self, function: Callable[[Any], Result], items: Sequence[Any]
    ) -> list[Result]:
        """Return `function(item)` for each item, computed in parallel without autograd."""

        def run_without_grad(item: Any) -> Result:
            with paddle.no_grad():  # this setting is per thread
                return function(item)

        if not self.on_cpu:
            return [run_without_grad(item) for item in items]
        return map_sharing_cores(run_without_grad, items, self.threads)

    def infer[Result](
        self,
        function: Callable[[Any, slice], Result],
        count: int,
        input_hooks: InputHooks,
        sample: Callable[[Any], np.ndarray],
        values_per_image: int,
    ) -> list[Result]:
        """Return `function(model, rows)` for consecutive slices of `count` images.

        The model is in evaluation mode. `sample(model)` returns the output that verifies a plan.
        """
        layers = list_layers(self.model)
        cast_weights: dict[int, Any] = {}

        def run_on_replica(rows: slice) -> Result:
            assert cache is not None
            replica = cache.get_replica(plan)
            replica.context.dtype, replica.context.cast_weights = self.dtype, cast_weights
            with _register_input_hooks(layers, replica.layers, input_hooks, lambda: True):
                return function(replica.layers[0], rows)

        with self._use_model_device():
            with lock_layers(layers):
                cache = get_replica_cache(layers, self.use_onednn) if self.on_cpu else None
            if cache is None:
                size = _MAX_IN_PLACE_INPUT_VALUES // max(1, values_per_image)
                size = max(1, min(size, _MAX_IN_PLACE_BATCH_SIZE))
                batches = split_range(0, count, math.ceil(count / size))
                return self._infer_in_place(function, layers, batches, input_hooks)
            plan, size = cache.get_plan(sample), _get_micro_batch_size(layers, None)
            try:
                return self.map_parallel(
                    run_on_replica, self._split_batch(size, count, self.threads)
                )
            finally:
                cast_weights.clear()

    def _infer_in_place[Result](
        self,
        function: Callable[[Any, slice], Result],
        layers: list[nn.Layer],
        batches: Sequence[slice],
        input_hooks: InputHooks,
    ) -> list[Result]:
        context = KernelContext(self.dtype)
        is_own_pass = functools.partial(is_current_context, context)
        with use_all_cores(self.threads), paddle.no_grad(), lock_layers(layers) as cleanup:
            cleanup.enter_context(evaluation_mode(self.model))
            cleanup.enter_context(use_kernels(layers, get_in_place_plan(self.use_onednn), context))
            cleanup.enter_context(_register_input_hooks(layers, layers, input_hooks, is_own_pass))
            return [function(self.model, rows) for rows in batches]

    def backward(self, batch: Batch, batch_size: int, seed: Sequence[int]) -> np.ndarray:
        """Set each parameter's gradient to that of the mean loss over `batch_size` images.

        Args:
            batch: This rank's shard. The model takes these arrays as keyword arguments, and
                returns the summed loss and the number of correct predictions.
            batch_size: Number of images over all ranks.
            seed: Seed of the step's random numbers.

        Returns:
            [summed loss, correct count] over all ranks.
        """
        count = len(next(iter(batch.values())))
        seed = [*seed, distributed.get_rank()]
        if get_input_dtype(self.model) is np.float64:
            batch = {k: x.astype(float) if x.dtype == FP32 else x for k, x in batch.items()}
        with self._use_model_device(), correct_layer_norm_gradient():
            if self.on_cpu and count:
                sums = self._backward_on_cpu(batch, count, batch_size, seed)
            else:
                paddle.seed(derive_seed(seed))
                for parameter in get_trainable_parameters(list_layers(self.model)):
                    parameter.clear_gradient()
                    allocate_gradient(parameter)
                sums = np.zeros(2)
                if count:
                    sums = accumulate_gradients(self.model, batch, slice(None), batch_size)
            if distributed.get_world_size() > 1:
                parameters = get_trainable_parameters(list_layers(self.model))
                with paddle.no_grad():
                    distributed.sum_tensors([parameter.grad for parameter in parameters])
            return distributed.sum_values(sums)

    def _backward_on_cpu(
        self, batch: Batch, count: int, batch_size: int, seed: Sequence[int]
    ) -> np.ndarray:
        layers = list_layers(self.model)
        for parameter in get_trainable_parameters(layers):
            parameter.contiguous()  # in place; the optimizer updates a view of its memory
        runner = self.backward_runner
        if runner is None or not is_same_snapshot(self._cache_key, self._get_cache_key(layers)):
            sample_size = 4 if get_training_batch_norms(layers) else 2
            sample = {name: array[:sample_size] for name, array in batch.items()}
            runner = BackwardRunner(self.model, self.threads, self.use_onednn, sample)
            self.backward_runner = runner
            release_memory()  # the verification thread would otherwise retain it
        # If images interact within a micro-batch, its size must not depend on the thread count.
        images_independent = runner.plan.replicas and not get_training_batch_norms(layers)
        threads = self.threads if images_independent else 1
        micro_batches = self._split_batch(_get_micro_batch_size(layers, self.dtype), count, threads)
        sums = runner.run(BackwardJob(batch, micro_batches, batch_size, seed, self.dtype))
        self._cache_key = self._get_cache_key(layers)  # ignores the step's own changes
        return sums

    def _get_cache_key(self, layers: Sequence[nn.Layer]) -> list[Any]:
        """Return the snapshot without arrays, plus the trainable parameters."""
        settings = [x for x in take_snapshot(layers) if type(x) not in _ARRAY_TYPES]
        return settings + get_trainable_parameters(layers)

    def _split_batch(self, size: int, count: int, threads: int) -> list[slice]:
        """Split `count` images into micro-batches of at most `size`, equally many per thread."""
        if self.micro_batch_size:
            return split_range(0, count, math.ceil(count / self.micro_batch_size))
        if self.use_onednn and SHARES_CORES:
            # Small tasks mostly wait for the GIL, so use fewer threads with several cores each.
            threads = max(1, min(threads, 4 * count // size))
        return split_range(0, count, threads * math.ceil(count / size / threads))

    def _use_model_device(self) -> contextlib.AbstractContextManager[None]:
        return use_device(get_device_name(self.place))


@contextlib.contextmanager
def _register_input_hooks(
    layers: Sequence[nn.Layer],
    targets: Sequence[nn.Layer],
    input_hooks: InputHooks,
    is_enabled: Callable[[], bool],
) -> Iterator[None]:
    """Register the hook of each of `layers` on the layer at the same index of `targets`."""

    def call_hook(key: int, _: nn.Layer, inputs: tuple[Tensor, ...]) -> None:
        if is_enabled():
            input_hooks[key](inputs[0])

    hooks = [
        target.register_forward_pre_hook(functools.partial(call_hook, id(layer)))
        for layer, target in zip(layers, targets)
        if id(layer) in input_hooks
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def run_forward(
    layer: nn.Layer,
    inputs: np.ndarray,
    threads: int | None = None,
    prepare: Prepare | None = None,
    bf16: bool = False,
) -> np.ndarray:
    """Return the output of `layer` in evaluation mode for the non-empty `inputs`."""
    return collect_layer_inputs([], layer, inputs, threads, prepare, bf16)[-1]


def collect_layer_inputs(
    sublayers: Sequence[nn.Layer],
    layer: nn.Layer,
    inputs: np.ndarray,
    threads: int | None = None,
    prepare: Prepare | None = None,
    bf16: bool = False,
) -> list[np.ndarray]:
    """Run `layer` on `inputs`, and return the input of each of `sublayers`, then the output."""
    captured, lock = threading.local(), threading.Lock()
    results: list[np.ndarray] = []
    dtype = get_input_dtype(layer)

    def load_rows(rows: slice) -> paddle.Tensor:
        array = prepare(inputs[rows]) if prepare else inputs[rows]
        return paddle.to_tensor(array.astype(dtype, copy=False) if array.dtype == FP32 else array)

    @functools.cache
    def load_sample() -> paddle.Tensor:  # read once, since a dataset may be nondeterministic
        return load_rows(slice(0, 1))

    def record_input(key: int, x: paddle.Tensor) -> None:
        captured.arrays[key] = x.numpy()

    def run_rows(model: nn.Layer, rows: slice) -> None:
        captured.arrays = {}
        output = model(load_rows(rows)).numpy()
        arrays = [*(captured.arrays[id(sublayer)] for sublayer in sublayers), output]
        with lock:
            if not results:  # preallocated, to avoid a concatenated copy
                results.extend(np.empty((len(inputs), *x.shape[1:]), x.dtype) for x in arrays)
        for result, array in zip(results, arrays):
            result[rows] = array

    def run_sample(model: nn.Layer) -> np.ndarray:
        return model(load_sample().clone()).numpy()

    input_hooks = {key: functools.partial(record_input, key) for key in map(id, sublayers)}
    engine, values_per_image = Engine(layer, threads, bf16), math.prod(inputs.shape[1:])
    engine.infer(run_rows, len(inputs), input_hooks, run_sample, values_per_image)
    return results
