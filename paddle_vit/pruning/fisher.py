"""The output factor of a layer's Fisher matrix, as in K-FAC (Martens and Grosse, 2015).

K-FAC approximates the Fisher matrix of a layer y = x W by the Kronecker product of A = E[x^T x] and
G = E[g^T g], where g is the gradient with respect to y. G measures how sensitive the prediction is
to an error in y. It is estimated from weight gradients, which the fast kernels compute, and needs
no labels.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.pruning.masks import reshape_to_matrix
from paddle_vit.runtime.engine import Engine, run_forward
from paddle_vit.threads import split_range

_BATCH_COUNT = 32
_TEMPERATURE = 1.5  # above 1, so that confidently classified images contribute too
_DAMPING = 0.1


class FisherSampler(nn.Layer):
    """A loss whose random logit gradient has the cross-entropy's Hessian as its covariance."""

    def __init__(self, model: nn.Layer) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        # For z ~ N(0, I), v = sqrt(p) z - p sum(sqrt(p) z) has the covariance diag(p) - p p^T.
        logits = self.model(images)
        probabilities = nn.functional.softmax(logits.detach() / _TEMPERATURE)
        logit_gradient = noise * probabilities.sqrt()
        logit_gradient -= probabilities * logit_gradient.sum(axis=1, keepdim=True)
        return (logits * logit_gradient).sum(), paddle.zeros([])


def estimate_output_fisher(
    model: nn.Layer, layers: Mapping[str, Any], inputs: np.ndarray, threads: int | None
) -> dict[str, np.ndarray]:
    """Return the damped K-FAC output factor, [out_features, out_features], for each of `layers`.

    It is estimated on `inputs` [N, C, H, W]. The model's gradients are cleared.
    """

    def sample_gradients(batches: list[slice]) -> Iterator[tuple[str, np.ndarray]]:
        for rows in batches:
            noise = rng.standard_normal((len(inputs[rows]), class_count), np.float32)
            engine.backward({"images": inputs[rows], "noise": noise}, 1, [0])
            for key, layer in layers.items():
                yield key, reshape_to_matrix(layer.weight.grad.numpy())

    with contextlib.ExitStack() as cleanup:
        for layer in layers.values():
            if layer.weight.stop_gradient:
                layer.weight.stop_gradient = False
                cleanup.callback(setattr, layer.weight, "stop_gradient", True)
        cleanup.callback(model.clear_gradients, set_to_zero=False)
        engine, rng = Engine(FisherSampler(model), threads, bf16=True), np.random.default_rng(0)
        class_count = run_forward(model, inputs[:1], threads).shape[1]
        batches = split_range(0, len(inputs), _BATCH_COUNT)

        # A weight gradient is D = x^T g. Up to scale, A = E[D D^T] = L L^T, and whitening by L^-1
        # keeps a few large inputs from dominating G = E[(L^-1 D)^T (L^-1 D)].
        factors: dict[str, Any] = dict.fromkeys(layers, 0)
        for key, gradient in sample_gradients(batches[::4]):
            factors[key] += gradient @ gradient.T
        whitening = {
            key: np.linalg.inv(np.linalg.cholesky(_add_damping(input_factor)))
            for key, input_factor in factors.items()
        }
        factors = dict.fromkeys(layers, 0)
        for key, gradient in sample_gradients(batches):
            whitened = whitening[key] @ gradient
            factors[key] += whitened.T @ whitened
    return {key: _add_damping(output_factor) for key, output_factor in factors.items()}


def _add_damping(factor: np.ndarray) -> np.ndarray:
    diagonal = factor.diagonal()
    return factor + np.diag(_DAMPING * (diagonal + 0.05 * diagonal.mean()) + 1e-20)
