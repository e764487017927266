"""The CPU cores that this process may use, and a thread pool over them."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from paddle_vit.errors import UserError

_thread_state = threading.local()


def _read_cpu_quota(root: Path = Path("/sys/fs/cgroup")) -> float:
    """Return the CPU quota of cgroup v2 or v1, in cores."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def get_thread_count(requested: int | None = None) -> int:
    """Return `requested`, or this rank's share of the cores that affinity and cgroups allow."""
    if requested is not None:
        if requested < 1:
            raise UserError(f"threads must be at least 1, got {requested}")
        return requested
    cores = os.process_cpu_count()
    local_rank_count = int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))
    return max(1, int(min(cores or 1, _read_cpu_quota())) // local_rank_count)


def _configure_malloc() -> None:
    # By default glibc returns each freed activation to the OS, and faulting it in again
    # takes longer than most of the operations that fill it.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 512 << 20)
        mallopt(top_pad, 64 << 20)


def release_memory() -> None:
    """Return the memory that malloc has cached to the OS."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def call_after_fork(function: Callable[[], object]) -> None:
    """Call `function` in each child process that a later `fork` creates."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def create_global_lock() -> "threading.RLock":
    """Return a reentrant lock that is unlocked in a forked child, which lacks its owner."""
    lock = threading.RLock()
    call_after_fork(lambda: lock._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


@functools.cache
def _get_thread_pool(threads: int, depth: int) -> ThreadPoolExecutor:
    """Return a persistent pool, so that each thread keeps its compiled kernels.

    Each nesting `depth` has its own pools: a task that waited for its own pool would deadlock.
    """
    _configure_malloc()
    return ThreadPoolExecutor(threads, "paddle_vit", setattr, (_thread_state, "depth", depth + 1))


call_after_fork(_get_thread_pool.cache_clear)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """Return `function(item)` for each item, in order. No task outlives an error or Ctrl-C."""
    pool = _get_thread_pool(threads, getattr(_thread_state, "depth", 0))
    futures = [pool.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures[threads:]:  # the first tasks may be waiting for each other
            future.cancel()
        wait([future for future in futures if not future.cancelled()])


def split_range(start: int, stop: int, parts: int) -> list[slice]:
    """Split [start, stop) into at most `parts` non-empty slices of nearly equal length."""
    edges = [start + (stop - start) * part // parts for part in range(parts + 1)] if parts else []
    return [slice(low, high) for low, high in zip(edges, edges[1:]) if high > low]
