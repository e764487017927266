import numpy as np
import pytest

from paddle_vit.pruning.masks import create_bank_mask
from paddle_vit.pruning.solvers import solve_sparse_admm


def create_random_moments(size, rng):
    samples = rng.normal(size=(size, size)) * np.geomspace(1, 0.05, size)
    return samples @ samples.T + 0.05 * np.eye(size)


def solve_exactly(mask, weight, hessian):
    """Return the optimal weights for `mask`, from the explicit Kronecker system."""
    kept, optimum = mask.ravel(), np.zeros(weight.size)
    optimum[kept] = np.linalg.solve(hessian[np.ix_(kept, kept)], (hessian @ weight.ravel())[kept])
    return optimum


@pytest.mark.parametrize("seed", range(10))
def test_admm_is_optimal_for_its_mask_and_beats_magnitude_pruning(seed):
    rng = np.random.default_rng(seed)
    weight = rng.normal(size=(rng.integers(12, 30), rng.integers(6, 15)))
    input_factor, output_factor = (create_random_moments(size, rng) for size in weight.shape)
    hessian, magnitude_mask = (
        np.kron(input_factor, output_factor),
        create_bank_mask(np.abs(weight), 0.5, 8),
    )

    def compute_loss(sparse):
        error = sparse.ravel() - weight.ravel()
        return error @ hessian @ error

    fitted, mask = solve_sparse_admm(
        weight, input_factor, output_factor, lambda scores: create_bank_mask(scores, 0.5, 8)
    )
    assert mask.sum() == magnitude_mask.sum() and not fitted[~mask].any()
    assert compute_loss(fitted) < 1.02 * compute_loss(solve_exactly(mask, weight, hessian))
    assert compute_loss(fitted) < compute_loss(solve_exactly(magnitude_mask, weight, hessian))
