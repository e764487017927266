"""Selection of the device, and allocation of CPU cores to parallel tasks."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import metadata
from typing import Any

import numpy as np
import paddle

from paddle_vit.errors import UserError
from paddle_vit.runtime.onednn.binding import set_kernel_threads, use_kernel_threads
from paddle_vit.threads import map_parallel

_MAX_CORES_PER_KERNEL = 8  # a small model's matmuls are too short to use more
_PACKAGE_CONFLICT = (
    "both paddlepaddle and paddlepaddle-gpu are installed, and the CPU build has overwritten the "
    "GPU one. Uninstall both, then install paddlepaddle-gpu alone"
)


@functools.cache
def _has_package_conflict() -> bool:
    installed = all(
        any(metadata.distributions(name=name)) for name in ("paddlepaddle-gpu", "paddlepaddle")
    )
    return installed and not paddle.is_compiled_with_cuda()


def resolve_device(device: str | None) -> str:
    """Return "cpu", "gpu" or "gpu:N". The default is Paddle's current device."""
    gpu_count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    if device in (None, "auto"):
        if _has_package_conflict():
            warnings.warn(f"running on the CPU: {_PACKAGE_CONFLICT}", stacklevel=2)
        return paddle.get_device() if paddle.get_device().startswith("gpu") else "cpu"
    if device in ["cpu", *["gpu"][:gpu_count], *(f"gpu:{index}" for index in range(gpu_count))]:
        return str(device)
    if not str(device).startswith("gpu"):
        raise UserError(f"unknown device {device!r}; choose cpu, gpu or gpu:N")
    cause = _PACKAGE_CONFLICT if _has_package_conflict() else f"Paddle detects {gpu_count} GPUs"
    raise UserError(f"cannot use device {device}: {cause}")


@contextlib.contextmanager
def use_device(device: str) -> Iterator[None]:
    """Create new tensors on `device`, and restore the previous device on exit."""
    previous = paddle.get_device()
    if previous == device:
        yield
        return
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(previous)


def get_model_place(model: paddle.nn.Layer) -> Any:
    """Return the Paddle place of the model's weights, or the default place if it has none."""
    for _, parameter in model.named_parameters():
        return parameter.place
    return paddle.empty([]).place


def get_device_name(place: Any) -> str:
    return "cpu" if place.is_cpu_place() else f"gpu:{place.gpu_device_id()}"


def use_all_cores(threads: int) -> contextlib.AbstractContextManager[None]:
    """Give `threads` cores to the kernels of the calling thread."""
    return use_kernel_threads(min(threads, _MAX_CORES_PER_KERNEL))


def get_input_dtype(model: paddle.nn.Layer) -> type[np.floating]:
    """Return float64 if every weight of `model` has that dtype, else float32."""
    dtypes = set()
    for _, parameter in model.named_parameters():
        if parameter.dtype == paddle.float32:
            return np.float32
        if parameter.is_floating_point():
            dtypes.add(parameter.dtype)
    if unsupported := dtypes - {paddle.float64}:
        raise UserError(
            f"the model's weights have dtype {unsupported.pop()}; expected float32 or float64. "
            'Convert them with model.to(dtype="float32")'
        )
    return np.float64 if dtypes else np.float32


def map_single_core[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Return `function(item)` for each item, in order, with one core per task."""
    return _map_with_cores(function, items, threads, 1)


def map_sharing_cores[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """Like `map_single_core`, but divide any spare cores among the tasks' kernels."""
    workers = max(1, min(threads, len(items)))
    return _map_with_cores(function, items, workers, min(threads // workers, _MAX_CORES_PER_KERNEL))


def _map_with_cores[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, cores: int
) -> list[Result]:
    def run_task(item: Item) -> Result:
        set_kernel_threads(cores)
        return function(item)

    return map_parallel(run_task, items, workers)
