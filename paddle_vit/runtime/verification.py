"""Execution plans, and their verification against the model's own forward pass."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import paddle

from paddle_vit.numerics import derive_seed
from paddle_vit.progress import logger
from paddle_vit.runtime.device import map_single_core
from paddle_vit.runtime.onednn.binding import BF16, FP32, OneDnnError, has_native_bf16
from paddle_vit.runtime.onednn.ops import cast_array, matmul
from paddle_vit.threads import create_global_lock

_OUTPUT_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2  # rounding can flip a ReLU or a maximum, which changes gradients more
# Paddle and numpy report a bad shape or index as ValueError or LookupError. Paddle and oneDNN
# report other failures as RuntimeError, or as OSError from inside a backward pass.
LIBRARY_ERRORS = ValueError, LookupError, RuntimeError, OSError
_generator_lock = create_global_lock()

type Outputs = Sequence[np.ndarray]  # a model's output, then any gradients


@dataclasses.dataclass(frozen=True)
class ExecutionPlan:
    """How a model is run. The default is its own forward pass on Paddle's kernels."""

    kernels: bool = False  # oneDNN for Paddle's primitive layers
    attention: bool = False  # oneDNN for `MultiHeadSelfAttention.attend`
    patches: bool = False  # oneDNN for `Patches`
    class_token_only: bool = False  # see `dispatch.compute_class_token_only`
    replicas: bool = False  # one replica per thread; otherwise the model runs in place


REFERENCE_PLAN = ExecutionPlan(replicas=True)  # the model's own code, on a replica


def are_kernels_disabled() -> bool:
    return os.environ.get("PADDLE_VIT_KERNELS") == "0"


@functools.cache
def is_onednn_available(dtype: np.dtype) -> bool:
    """Return whether oneDNN 3 loads and computes a correct matmul in `dtype` on this CPU."""
    x = np.linspace(-2, 2, 32 * 32, dtype=np.float32).reshape(32, 32)

    def compute_gram(matrix: np.ndarray) -> np.ndarray:
        matrix = cast_array(matrix, dtype)
        return cast_array(matmul(matrix, matrix.T, scale=0.5), FP32)

    try:
        if dtype == BF16 and not has_native_bf16():
            return False
        (gram,) = map_single_core(compute_gram, [x], 1)  # only a worker limits OpenMP to one core
    except (OSError, OneDnnError) as error:  # expected on ARM, where Paddle has no oneDNN
        logger.debug(f"oneDNN is unavailable: {error!r}")
        return False
    tolerance = 1e-5 if dtype == FP32 else 2e-2
    return np.allclose(gram, 0.5 * x @ x.T, tolerance, tolerance)


def _list_plans(use_onednn: bool) -> list[ExecutionPlan]:
    """Return the plans with replicas, fastest first, without `REFERENCE_PLAN`."""
    fastest = ExecutionPlan(
        use_onednn, use_onednn, use_onednn, not are_kernels_disabled(), replicas=True
    )
    slower = dataclasses.replace(fastest, patches=False, class_token_only=False)  # by about 10%
    primitives_only = dataclasses.replace(slower, attention=False)
    plans = dict.fromkeys([fastest, slower, primitives_only])
    return [plan for plan in plans if plan != REFERENCE_PLAN]


@contextlib.contextmanager
def seed_paddle_generator(seed: Sequence[int]) -> Iterator[Callable[[], bool]]:
    """Temporarily seed Paddle's CPU generator. Yields a single-use test of whether it was used."""
    generator = paddle.framework.core.default_cpu_generator()
    with _generator_lock:
        previous_state = generator.get_state()
        first_draw = generator.manual_seed(derive_seed(seed)).random()
        generator.manual_seed(derive_seed(seed))
        try:
            yield lambda: generator.random() != first_draw
        finally:
            generator.set_state(previous_state)


def _compute_norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array).sum()))


def _are_close(actual: Outputs, expected: Outputs) -> bool:
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return False
    output_norm, *gradient_norms = map(_compute_norm, expected)
    # Some gradients are zero except for rounding error, such as that of a bias before a BatchNorm.
    noise = 1e-5 * (1 + sum(gradient_norms))
    limits = [_OUTPUT_TOLERANCE * output_norm + 1e-5]
    limits += [_GRADIENT_TOLERANCE * norm + noise for norm in gradient_norms]
    return all(_compute_norm(a - b) <= limit for a, b, limit in zip(actual, expected, limits))


def verify_plan(
    plan: ExecutionPlan, run: Callable[[ExecutionPlan], Outputs | None], expected: Outputs
) -> bool:
    """Return whether `run(plan)` reproduces `expected`, and log the cause if it does not."""
    try:
        actual = run(plan)
    except LIBRARY_ERRORS as error:  # the model ran without the plan, so the plan is the cause
        cause = repr(error)
    else:
        if actual is not None and _are_close(actual, expected):
            return True
        cause = "a replica has side effects" if actual is None else "the outputs differ"
    logger.debug(f"rejected {plan}: {cause}")
    return False


def warn_about_mismatch(affected: str) -> None:
    warnings.warn(
        f"the fast kernels do not reproduce this model's own output, so {affected} runs on "
        "Paddle's slower kernels; the paddle_vit logger reports the cause at level DEBUG",
        stacklevel=2,
    )


def select_plan(
    use_onednn: bool, run: Callable[[ExecutionPlan], Outputs | None], expected: Outputs
) -> ExecutionPlan:
    """Return the fastest plan with replicas that reproduces `expected`."""
    if not all(np.isfinite(array).all() for array in expected):
        return REFERENCE_PLAN  # no comparison is possible, and the caller gets the same values
    matching = (plan for plan in _list_plans(use_onednn) if verify_plan(plan, run, expected))
    selected = next(matching, REFERENCE_PLAN)
    if use_onednn and not selected.attention:
        warn_about_mismatch("its attention" if selected.kernels else "it")
    return selected
