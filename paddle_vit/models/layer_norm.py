"""A workaround for the gradient of Paddle's CPU `layer_norm`.

Paddle 3.3 omits the weight from the gradient of the input unless the weight needs a gradient too.
`nn.LayerNorm`, its subclasses and `functional.layer_norm` all call one operator, so that operator
is wrapped. The wrapper changes no forward result.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

from paddle_vit.threads import create_global_lock

_paddle_layer_norm = paddle._C_ops.layer_norm
_lock = create_global_lock()
_user_count = 0


def _run_layer_norm(x: Any, weight: Any, *arguments: Any) -> Any:
    if isinstance(weight, Tensor) and weight.stop_gradient and not x.stop_gradient:
        weight = weight.detach()  # its gradient is computed and discarded
        weight.stop_gradient = False
    return _paddle_layer_norm(x, weight, *arguments)


@contextlib.contextmanager
def correct_layer_norm_gradient() -> Iterator[None]:
    """Wrap the operator until the last thread exits this context."""
    global _user_count
    with _lock:
        _user_count += 1
        paddle._C_ops.layer_norm = _run_layer_norm
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                paddle._C_ops.layer_norm = _paddle_layer_norm
