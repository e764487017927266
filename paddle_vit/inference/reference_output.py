"""A model's logits for one fixed input.

They are stored with the weights, so that loading can verify that the current code still computes
the function that was saved.
"""

from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_vit.inference.base_classifier import check_logit_shape
from paddle_vit.models.introspection import evaluation_mode
from paddle_vit.models.spec import CUSTOM, ModelSpec
from paddle_vit.runtime.device import get_input_dtype, get_model_place

_MAX_STORED_LOGITS = 64
_CPU_TOLERANCE = 1e-3  # relative to the largest absolute logit
_GPU_TOLERANCE = 2e-2  # TF32 has a 10-bit mantissa


def compute_reference_output(model: nn.Layer, spec: ModelSpec) -> dict[str, Any] | None:
    """Return the stored form, or None if the logits are non-finite or nondeterministic."""
    logits = _compute_logits(model, spec)
    check_logit_shape(logits[None], spec)
    reference = {"logits": logits[:_MAX_STORED_LOGITS].tolist(), "tolerance": _get_tolerance(model)}
    is_deterministic = spec.model != CUSTOM or matches_reference_output(reference, model, spec)
    return reference if is_deterministic and np.isfinite(logits).all() else None


def matches_reference_output(reference: dict[str, Any], model: nn.Layer, spec: ModelSpec) -> bool:
    expected = np.array(reference["logits"])
    actual = _compute_logits(model, spec)[:_MAX_STORED_LOGITS]
    if actual.shape != expected.shape:
        return False
    tolerance = max(reference["tolerance"], _get_tolerance(model)) * np.abs(expected).max()
    return bool(np.abs(actual - expected).max() <= tolerance)


def _compute_logits(model: nn.Layer, spec: ModelSpec) -> np.ndarray:
    # RandomState's stream, unlike Generator's, is the same in every version of numpy.
    image = np.random.RandomState(0).standard_normal((1, *spec.input_shape))
    inputs = paddle.to_tensor(image.astype(get_input_dtype(model)), place=get_model_place(model))
    with evaluation_mode(model), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        return model(inputs).astype("float32").numpy()[0]


def _get_tolerance(model: nn.Layer) -> float:
    return _CPU_TOLERANCE if get_model_place(model).is_cpu_place() else _GPU_TOLERANCE
