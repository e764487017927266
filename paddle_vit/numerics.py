"""Small numpy functions that several packages share."""

from collections.abc import Sequence

import numpy as np


def softmax(logits: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    """Return the probabilities of `logits / temperature` along the last axis."""
    exponentials = np.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of `logits` along the last axis."""
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def normalize_l2(vectors: np.ndarray, epsilon: float = 1e-12) -> np.ndarray:
    """Divide each row of `vectors` [N, F] by its L2 norm plus `epsilon`."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / (norms[:, None] + epsilon)


def convert_bf16_to_fp32(array: np.ndarray) -> np.ndarray:
    """Convert bfloat16, which numpy holds as uint16 bits, to float32. Other dtypes pass through."""
    if array.dtype != np.uint16:
        return array
    return (array.astype(np.uint32) << 16).view(np.float32)


def derive_seed(entropy: Sequence[int]) -> int:
    """Hash a list such as [seed, stream, step] to one 32-bit seed."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
