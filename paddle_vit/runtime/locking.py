"""Exclusive access to a model's layers, for calls that change them temporarily.

Locks are per layer, because two models may share layers. They are reentrant, so that a hook may
call a classifier.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence

from paddle import nn

from paddle_vit.models.introspection import list_layers
from paddle_vit.threads import call_after_fork, create_global_lock


@dataclasses.dataclass(eq=False)
class _Lock:
    thread: int
    layer_ids: set[int]
    cleanup: contextlib.ExitStack

    def conflicts_with(self, other: "_Lock") -> bool:
        return self.thread != other.thread and not self.layer_ids.isdisjoint(other.layer_ids)


_held_locks: list[_Lock] = []
_condition = threading.Condition(create_global_lock())


@contextlib.contextmanager
def lock_layers(layers: Sequence[nn.Layer]) -> Iterator[contextlib.ExitStack]:
    """Wait until no other thread holds any of `layers`, and hold them.

    Yields:
        A stack for undoing temporary changes. It is closed on exit, and in a child process that
        another thread forks.
    """
    lock = _Lock(threading.get_ident(), set(map(id, layers)), contextlib.ExitStack())
    try:
        with _condition:
            _condition.wait_for(lambda: not any(map(lock.conflicts_with, _held_locks)))
            _held_locks.append(lock)
        with lock.cleanup:
            yield lock.cleanup
    finally:
        with _condition:
            _held_locks[:] = [other for other in _held_locks if other is not lock]
            _condition.notify_all()


def lock_model(model: nn.Layer) -> contextlib.AbstractContextManager[contextlib.ExitStack]:
    """Return `lock_layers` for `model` and its sublayers."""
    return lock_layers(list_layers(model))


def _release_locks_of_other_threads() -> None:
    for lock in _held_locks[::-1]:
        if lock.thread != threading.get_ident():
            _held_locks.remove(lock)
            lock.cleanup.close()


call_after_fork(_release_locks_of_other_threads)
