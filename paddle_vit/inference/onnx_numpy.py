"""Running an ONNX file in numpy, on Python versions that ONNX Runtime has no wheel for.

The `onnx` library's reference evaluator executes the graph. Its two slowest operators in a ViT
are replaced by vectorized versions.
"""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

# Abramowitz and Stegun, formula 7.1.26: absolute error below 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


class Erf(OpRun):
    """The error function. The reference version calls `math.erf` once per element."""

    def _run(self, x: np.ndarray) -> tuple[np.ndarray]:
        t = 1 / (1 + _ERF_SCALE * np.abs(x))
        polynomial = np.zeros_like(x)
        for coefficient in _ERF_COEFFICIENTS:
            polynomial = (polynomial + coefficient) * t
        return (np.copysign(1 - polynomial * np.exp(-x * x), x),)


class MatMulInteger(OpRun):
    """An int8 matrix product. numpy uses BLAS only for floats; float64 keeps the sums exact."""

    def _run(
        self,
        a: np.ndarray,
        b: np.ndarray,
        a_zero_point: np.ndarray | int = 0,
        b_zero_point: np.ndarray | int = 0,
    ) -> tuple[np.ndarray]:
        product = (a.astype(np.float64) - a_zero_point) @ (b.astype(np.float64) - b_zero_point)
        return (product.astype(np.int32),)


def create_evaluator(model: onnx.ModelProto) -> ReferenceEvaluator:
    """Return an evaluator for `model` whose `run` has the signature of ONNX Runtime's."""
    return ReferenceEvaluator(model, new_ops=[Erf, MatMulInteger])
