"""Data parallelism over processes (ranks). With one rank, each collective is a no-op.

The ranks of `spawn_ranks` communicate over inherited socket pairs, because Paddle's rendezvous
listens on every network interface. Ranks that another launcher started use Paddle's collectives.
"""

import contextlib
import io
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_vit.errors import UserError
from paddle_vit.runtime.device import get_device_name, resolve_device

_SAVE_TIMEOUT_SECONDS = 60
_FAILURE_TIMEOUT_SECONDS = 3
_LOGGING_ENVIRONMENT = {"GLOG_minloglevel": "1", "PYTHONWARNINGS": "ignore:No ccache found"}
# Rank 0 has a connection to each other rank, and each other rank has one to rank 0.
_connections: list[socket.socket] = []


def get_rank() -> int:
    return dist.get_rank()


def get_world_size() -> int:
    return dist.get_world_size()


def _initialize_process_group(place: Any) -> None:
    if dist.is_initialized():
        return
    if place.is_cpu_place():  # a GPU build would choose NCCL, which takes no CPU tensors
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    with contextlib.redirect_stderr(io.StringIO()):  # it lists Paddle's flags
        dist.init_parallel_env()
    paddle.set_device(get_device_name(place))  # initialization selects the launcher's device


def get_shard(count: int) -> slice:
    """Return this rank's slice of `count` items, which may be empty."""
    rank, world_size = get_rank(), get_world_size()
    return slice(count * rank // world_size, count * (rank + 1) // world_size)


def _receive_array(connection: socket.socket, out: np.ndarray) -> np.ndarray:
    remaining = out.data.cast("B")
    while remaining:
        byte_count = connection.recv_into(remaining)
        if not byte_count:
            raise ConnectionError(f"another rank exited while rank {get_rank()} waited for it")
        remaining = remaining[byte_count:]
    return out


def _sum_over_connections(values: np.ndarray) -> np.ndarray:
    """Replace the flat `values` by their sum, which rank 0 computes in the order of the ranks."""
    if get_rank():
        _connections[0].sendall(values.data)
        return _receive_array(_connections[0], values)
    received = np.empty_like(values)
    for connection in _connections:
        values += _receive_array(connection, received)
    for connection in _connections:
        connection.sendall(values.data)
    return values


def sum_tensors(tensors: Sequence[paddle.Tensor]) -> None:
    """Replace each tensor by its sum over the ranks, in one all-reduce."""
    if get_world_size() == 1:
        return
    flat = paddle.concat([tensor.flatten() for tensor in tensors])
    if _connections:
        flat = paddle.to_tensor(_sum_over_connections(flat.numpy()), place=flat.place)
    else:
        _initialize_process_group(flat.place)
        dist.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([int(t.size) for t in tensors])):
        paddle.assign(total.reshape(tensor.shape).contiguous(), tensor)


def sum_values(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the sums over the ranks, in float64 so that counts are exact. Also a barrier."""
    if get_world_size() == 1:
        return np.asarray(values, np.float64)
    tensor = paddle.to_tensor(np.asarray(values, np.float64))
    sum_tensors([tensor])
    return tensor.numpy()


def broadcast_tensors(tensors: Sequence[paddle.Tensor]) -> None:
    """Copy the values of rank 0 to every rank."""
    if get_world_size() == 1 or not tensors:
        return
    with paddle.no_grad():
        if get_rank():
            for tensor in tensors:
                tensor.zero_()
        sum_tensors(tensors)


def _run_rank(
    environment: dict[str, str],
    connections: list[socket.socket],
    function: Callable[..., Any],
    *arguments: Any,
) -> None:
    def stop_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    os.environ.update(environment)
    _connections[:] = connections
    if resolve_device(None) != "cpu":
        gpu = get_rank() % paddle.device.cuda.device_count()
        os.environ.update(FLAGS_selected_gpus=str(gpu))
        paddle.set_device(f"gpu:{gpu}")
    result = function(*arguments)
    sys.exit(result if isinstance(result, int) else 0)


def _create_environment(rank: int, ranks: int) -> dict[str, str]:
    counts = dict.fromkeys(["PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"], str(ranks))
    return {**counts, "PADDLE_TRAINER_ID": str(rank)}


def _wait_for_ranks(processes: Sequence[Any]) -> int:
    """Return the exit status once all ranks exit, or after one fails and a timeout expires."""
    running = {process.sentinel: process for process in processes}
    while running:
        finished = running.pop(multiprocessing.connection.wait(list(running))[0])
        finished.join()
        if finished.exitcode:
            signaled = finished.exitcode > 128  # rank 0 may still be saving
            timeout = _SAVE_TIMEOUT_SECONDS if signaled else _FAILURE_TIMEOUT_SECONDS
            deadline = time.monotonic() + timeout
            for process in running.values():
                process.join(max(0, deadline - time.monotonic()))
            return finished.exitcode if finished.exitcode > 0 else 128 - finished.exitcode
    return 0


def spawn_ranks(function: Callable[..., Any], ranks: int, *arguments: Any) -> int:
    """Run `function(*arguments)` in `ranks` local processes, and return the exit status.

    Signals are forwarded. Unlike Paddle's launcher, this does not log the environment.
    """
    if sys.platform != "linux":
        raise UserError(f"ranks={ranks} requires Linux; one process already uses every core")
    context = multiprocessing.get_context("spawn")
    pairs = [socket.socketpair() for _ in range(ranks - 1)]
    connections = [[first for first, _ in pairs], *([second] for _, second in pairs)]
    processes = [
        context.Process(
            target=_run_rank, args=(_create_environment(rank, ranks), own, function, *arguments)
        )
        for rank, own in enumerate(connections)
    ]

    def list_running() -> list[Any]:
        return [process for process in processes if process.is_alive()]

    def forward_signal(signum: int, _: Any) -> None:
        for process in list_running():
            os.kill(process.pid, signum)

    stop_signals = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    previous_handlers = {signum: signal.getsignal(signum) for signum in stop_signals}
    added_variables = {
        name: value for name, value in _LOGGING_ENVIRONMENT.items() if name not in os.environ
    }
    try:
        os.environ.update(added_variables)  # a rank imports Paddle before `_run_rank` runs
        for process, own in zip(processes, connections):
            process.start()
            for connection in own:
                connection.close()  # so that the other end is closed when that rank exits
        for signum, handler in previous_handlers.items():
            if handler != signal.SIG_IGN:  # as under nohup
                signal.signal(signum, forward_signal)
        return _wait_for_ranks(processes)
    finally:
        for name in added_variables:
            del os.environ[name]
        for process in list_running():
            process.kill()
        for signum, handler in previous_handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
