"""Weight initializations that make a ViT converge in few epochs. All modify `weights` in place."""

import numpy as np

from paddle_vit.models.spec import ModelSpec, Weights

_GAINS = {"msa.out": 0.4, "mlp.fc1": 1.0, "mlp.fc2": 0.4}
_NEIGHBOR_OFFSETS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_HEAD_OFFSETS = [*_NEIGHBOR_OFFSETS, (-2, 0), (2, 0), (0, -2), (0, 2)]
_AMPLITUDE, _PEAK_LOGIT = 2.0, 5.0


def apply_scaled_init(weights: Weights, spec: ModelSpec, rng: np.random.Generator) -> None:
    """Initialize small residual branches, a zero classifier head and standard attention logits."""

    def sample_normal(key: str, gain: float | np.ndarray) -> None:
        shape = weights[key].shape
        weights[key] = rng.standard_normal(shape) * gain / np.sqrt(shape[0])

    # The tutorial's attention scale is sqrt(head) times smaller than usual; the queries compensate.
    qkv_gains = np.repeat([0.5 * np.sqrt(spec.head), 0.5, 1.0], spec.hidden)
    for block in range(spec.num_layers):
        sample_normal(f"encoder.{block}.msa.qkv.weight", qkv_gains)
        for layer, gain in _GAINS.items():
            sample_normal(f"encoder.{block}.{layer}.weight", gain)
    sample_normal("emb.weight", 1.0)
    weights["pos_embedding"] *= 0.1
    weights["fc.1.weight"] *= 0


def whiten_patch_embedding(weights: Weights, patches: np.ndarray) -> None:
    """Fold ZCA whitening of `patches` [N, C * patch_size**2] into the patch embedding."""
    eigenvalues, eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(patches.T, bias=True)))
    whitening = eigenvectors / np.sqrt(eigenvalues.clip(0) + 0.02) @ eigenvectors.T
    weights["emb.weight"] = whitening @ weights["emb.weight"]


def initialize_local_attention(weights: Weights, spec: ModelSpec, rng: np.random.Generator) -> None:
    """Make each head attend to one neighboring patch, like one element of a convolution kernel.

    The first channels hold Fourier features of the position p. Keys copy them, and queries rotate
    them by the head's offset d, so the attention logit from p to q is proportional to the sum of
    cos(w (p + d - q)) over the frequencies w, which peaks at q = p + d.
    """
    head_dim = spec.hidden // spec.head
    frequency_count = min(head_dim, spec.hidden // 4) // 2
    if not frequency_count:
        return
    reserved = 2 * frequency_count
    frequencies = rng.uniform(-np.pi, np.pi, (2, frequency_count)) * 0.6
    phases = np.indices((spec.patch, spec.patch)).reshape(2, -1).T @ frequencies
    positions = weights["pos_embedding"][0, spec.is_cls_token :]
    positions[:, :reserved] = _AMPLITUDE * np.hstack([np.cos(phases), np.sin(phases)])
    weights["emb.weight"][:, :reserved] = 0
    gain = np.sqrt(_PEAK_LOGIT * np.sqrt(head_dim) / (frequency_count * _AMPLITUDE**2))
    for block in range(spec.num_layers - 1):  # the last block keeps global attention
        for layer in ("msa.out", "mlp.fc2"):
            weights[f"encoder.{block}.{layer}.weight"][:, :reserved] = 0
        qkv = weights[f"encoder.{block}.msa.qkv.weight"]
        for head in range(spec.head):
            angles = np.array(_HEAD_OFFSETS[head % len(_HEAD_OFFSETS)]) @ frequencies
            cos, sin = np.diag(np.cos(angles)), np.diag(np.sin(angles))
            query, key = (qkv[:reserved, start + head * head_dim :] for start in (0, spec.hidden))
            query[:, :reserved] = gain * np.sqrt(spec.head) * np.block([[cos, sin], [-sin, cos]])
            key[:, :reserved] = gain * np.eye(reserved)
