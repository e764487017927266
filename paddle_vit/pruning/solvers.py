"""Least-squares solvers: ridge regression, feature selection, low-rank bases and sparse weights.

Weights are [in_features, out_features]. The loss of a weight error E is trace(E^T A E G), with the
K-FAC factors A (the second moments of the inputs) and G (the output Fisher factor, see fisher.py).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type MaskFunction = Callable[[np.ndarray], np.ndarray]  # importance scores -> mask

_ADMM_PENALTIES = np.geomspace(0.02, 1, 50).tolist()
_CONJUGATE_GRADIENT_STEPS = 20
_CHUNK_ROWS = 4096


class Regression:
    """Weighted ridge regression from `inputs` to `targets`, both [..., features].

    `sample_weight` is broadcast over the leading axes. Without `bias`, the data is not centered.
    `damping` is the ridge coefficient, relative to the mean diagonal entry of the Gram matrix.
    """

    def __init__(
        self,
        inputs: np.ndarray,
        targets: np.ndarray,
        sample_weight: np.ndarray | float = 1.0,
        bias: bool = True,
        damping: float = 0.01,
    ) -> None:
        w = np.broadcast_to(sample_weight, inputs.shape[:-1]).astype(np.float32).reshape(-1, 1)
        w /= w.sum()
        x, y = inputs.reshape(len(w), -1), targets.reshape(len(w), -1)
        self.input_mean, self.target_mean = (w[:, 0] @ values * bias for values in (x, y))
        self.gram = np.zeros((x.shape[1], x.shape[1]))  # X^T diag(w) X + lambda I
        self.cross_covariance = np.zeros((x.shape[1], y.shape[1]))  # X^T diag(w) Y
        for start in range(0, len(x), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            sqrt_w = np.sqrt(w[rows])
            weighted_x = (x[rows] - self.input_mean) * sqrt_w
            self.gram += weighted_x.T @ weighted_x
            self.cross_covariance += weighted_x.T @ ((y[rows] - self.target_mean) * sqrt_w)
        diagonal = np.diag_indices_from(self.gram)
        self.gram[diagonal] += damping * self.gram[diagonal].mean() + 1e-12

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """Solve the normal equations, and return the weight and the bias."""
        weight = np.linalg.solve(self.gram, self.cross_covariance).astype(np.float32)
        return weight, self.target_mean - self.input_mean @ weight

    def select_features(self, count: int) -> np.ndarray:
        """Return the sorted indices of `count` input features, by greedy forward selection."""
        # A pivoted Cholesky factorization of the Gram matrix. Each pivot is the feature that
        # reduces the squared error most, given the features selected before it.
        covariance = self.cross_covariance.astype(np.float32)
        variance = self.gram.diagonal().copy()
        cholesky, selected = np.zeros((count, len(variance))), np.zeros(count, int)
        for step in range(count):
            gains = np.einsum("ij,ij->i", covariance, covariance) / variance.clip(1e-30)
            gains[selected[:step]] = -1
            best = selected[step] = gains.argmax()
            pivot = np.sqrt(variance[best])
            cholesky[step] = (self.gram[best] - cholesky[:step, best] @ cholesky[:step]) / pivot
            covariance -= np.outer((cholesky[step] / pivot).astype(np.float32), covariance[best])
            variance -= cholesky[step] ** 2
        return np.sort(selected)


class Basis(NamedTuple):
    """A low-rank approximation of vectors x by `x @ encoder @ decoder`."""

    encoder: np.ndarray  # [features, rank]
    decoder: np.ndarray  # [rank, features], with orthonormal rows


def find_low_rank_basis(moments: np.ndarray, metric: np.ndarray, rank: int) -> tuple[Basis, float]:
    """Return the best basis for vectors with these second `moments`, and its importance.

    It minimizes E[e M e^T] for the error e = x - x @ encoder @ decoder and the `metric` M. The
    importance is the part of E[x M x^T] that the basis explains.
    """
    # With M = R R^T, this is principal component analysis of x R.
    eigenvalues, eigenvectors = np.linalg.eigh(metric.astype(np.float64))
    scales = np.sqrt(eigenvalues.clip(eigenvalues[-1] * 1e-6 + 1e-30))
    root, inverse_root = eigenvectors * scales, (eigenvectors / scales).T
    variances, components = np.linalg.eigh(root.T @ moments @ root)
    leading = components[:, ::-1][:, :rank]
    q, r = np.linalg.qr(inverse_root.T @ leading)
    return Basis(root @ leading @ r.T, q.T), float(variances[::-1][:rank].sum())


def solve_sparse_admm(
    dense_weight: np.ndarray,
    input_factor: np.ndarray,
    output_factor: np.ndarray,
    create_mask: MaskFunction,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sparse approximation of `dense_weight` and its mask.

    ADMM (Boža, 2024; Meng et al., 2024) minimizes the loss of W - W0 subject to W = Z, where W0 is
    `dense_weight` and Z is sparse. With the dual variable U and a growing penalty rho, it repeats:

        solve A (W - W0) G + rho (W - W0) = rho (Z - W0) - U  for W
        Z = mask * (W + U / rho)
        U = U + rho (W - Z)

    The mask is recomputed in each iteration, so a pruned weight can be restored.
    """
    # With unit diagonals in A and G, the magnitude of a weight is its importance.
    input_factor, input_scale = _normalize_diagonal(input_factor)
    output_factor, output_scale = _normalize_diagonal(output_factor)
    scale = np.outer(input_scale, output_scale)
    dense_weight = (dense_weight * scale).astype(np.float32)
    # In the eigenbases of A and G, the linear system is diagonal.
    input_eigenvalues, input_eigenvectors = np.linalg.eigh(input_factor)
    output_eigenvalues, output_eigenvectors = np.linalg.eigh(output_factor)
    eigenvalues = np.outer(input_eigenvalues, output_eigenvalues)
    sparse_weight, dual = dense_weight, np.zeros_like(dense_weight)
    for penalty in _ADMM_PENALTIES:
        right_hand_side = penalty * (sparse_weight - dense_weight) - dual
        right_hand_side = input_eigenvectors.T @ right_hand_side @ output_eigenvectors
        solution = right_hand_side / (eigenvalues + penalty)
        primal = dense_weight + input_eigenvectors @ solution @ output_eigenvectors.T
        unmasked = primal + dual / penalty
        mask = create_mask(np.abs(unmasked))
        sparse_weight = unmasked * mask
        dual = penalty * (unmasked - sparse_weight)
    sparse_weight = _refine_by_conjugate_gradient(
        sparse_weight, dense_weight, lambda error: input_factor @ error @ output_factor * mask
    )
    return sparse_weight / scale, mask


def _normalize_diagonal(factor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `factor` with a unit diagonal, and the relative scale that each row had."""
    scale = np.sqrt(factor.diagonal())
    return (factor / scale / scale[:, None]).astype(np.float32), scale / scale.mean()


def _refine_by_conjugate_gradient(
    weight: np.ndarray, target: np.ndarray, apply_hessian: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Reduce the loss of `weight - target`. `apply_hessian` returns zero for pruned weights."""
    direction = residual = apply_hessian(target - weight)
    squared_norm = float(np.vdot(residual, residual))
    for _ in range(_CONJUGATE_GRADIENT_STEPS):
        hessian_product = apply_hessian(direction)
        alpha = squared_norm / (float(np.vdot(direction, hessian_product)) + 1e-30)
        weight, residual = weight + alpha * direction, residual - alpha * hessian_product
        previous_squared_norm, squared_norm = squared_norm, float(np.vdot(residual, residual))
        beta = squared_norm / (previous_squared_norm + 1e-30)
        direction = residual + beta * direction
    return weight
