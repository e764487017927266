"""The `paddle_vit` logger and progress bars, both on stderr.

Bars appear on a terminal, or in a notebook with ipywidgets. To hide the log messages, call
`logging.getLogger("paddle_vit").setLevel(logging.WARNING)`.
"""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm


def _is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


class _ProgressHandler(logging.Handler):
    """Writes rank 0's log records to the current `sys.stderr`, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if _is_first_rank():
            with contextlib.suppress(OSError):  # a closed terminal must not abort a checkpoint
                tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("paddle_vit")
logger.addHandler(_ProgressHandler())
logger.propagate = False  # a handler on the root logger would print each message again
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def create_progress_bar(description: str, total: int, initial: int = 0) -> tqdm[Any]:
    """Return a tqdm bar that is disabled in pipes, log files and on ranks other than 0."""
    bar_class, is_visible = tqdm, sys.stderr.isatty()
    if _is_in_notebook() and importlib.util.find_spec("ipywidgets"):
        from tqdm.notebook import tqdm as notebook_tqdm

        bar_class, is_visible = notebook_tqdm, True
    disable = not is_visible or not _is_first_rank()
    return bar_class(desc=description, total=total, initial=initial, leave=False, disable=disable)


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 1.5 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


def format_epoch(record: dict[str, Any], epochs: int) -> str:
    """Format one record of a run's history as a log line."""
    parts = [f"epoch {record['epoch']}/{epochs}"] if epochs else []
    if record["loss"] is not None:
        parts += [f"loss {record['loss']:.4f}", f"train {record['accuracy']:.2%}"]
        parts += [f"lr {record['lr']:.2e}"]
    if record["images"]:
        top5 = "" if record["top5"] is None else f", top-5 {record['top5']:.2%}"
        images = f"{record['images']:,} {record['scored_on']} images"
        parts += [f"top-1 {record['top1']:.2%}{top5} on {images}"]
    return "  ".join([*parts, format_duration(record["seconds"])])


class EtaEstimator:
    """Logs the expected duration of `total_work` once, after a few steps have been timed."""

    def __init__(self, total_work: float, description: str, hint: str = "") -> None:
        self.total_work, self.description, self.hint = total_work, description, hint
        self.start_time: float | None = None
        self.completed_work, self.step_count, self.has_logged = 0.0, 0, False

    def step(self, work: float) -> None:
        """Record that `work` more units are complete."""
        now = time.perf_counter()
        if self.start_time is None:  # the first step compiles kernels, so it is not timed
            self.start_time = now
            return
        self.completed_work += work
        self.step_count += 1
        elapsed = now - self.start_time
        if not self.has_logged and (elapsed > 5 or (self.step_count >= 20 and elapsed > 1)):
            self.has_logged = True
            duration = format_duration(elapsed * self.total_work / self.completed_work)
            logger.info(f"expected time for {self.description}: {duration}{self.hint}")


def iterate_chunks(description: str, count: int, chunk_size: int) -> Iterator[slice]:
    """Yield slices that cover `count` items, with a progress bar and a time estimate."""
    estimator = EtaEstimator(count, f"the {description}")
    with create_progress_bar(description, count) as bar:
        for start in range(0, count, chunk_size):
            stop = min(start + chunk_size, count)
            yield slice(start, stop)
            bar.update(stop - start)
            estimator.step(stop - start)
