"""Out-of-distribution (OOD) detection by cosine similarity to the class centroids."""

import base64
import dataclasses
from typing import Any, Self

import numpy as np

from paddle_vit.errors import UserError

_FALSE_POSITIVE_RATE = 0.02  # the fraction of in-distribution images that are flagged
_DISABLED_THRESHOLD = -1.0  # flags nothing; used if no class has two duplicate groups


@dataclasses.dataclass(frozen=True, eq=False)
class OodDetector:
    """Flags an image if its similarity to every class centroid is below `threshold`."""

    class_centroids: np.ndarray  # [classes, features], with unit L2 norm
    threshold: float

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Self:
        """Fit to `features` [N, F], with `labels` [N] and duplicate `groups` [N].

        The threshold is a quantile of leave-one-group-out similarities, which estimate those of
        new images.
        """
        features = _normalize_rows(features)
        class_sums = _sum_by_index(features, labels)
        _, group_ids = np.unique(groups * len(class_sums) + labels, return_inverse=True)
        held_out_sums = class_sums[labels] - _sum_by_index(features, group_ids)[group_ids]
        has_other_groups = np.bincount(labels)[labels] > np.bincount(group_ids)[group_ids]
        similarities = (features * _normalize_rows(held_out_sums)).sum(axis=1)[has_other_groups]
        if not len(similarities):
            return cls(_normalize_rows(class_sums), _DISABLED_THRESHOLD)
        threshold = np.quantile(similarities, _FALSE_POSITIVE_RATE)
        return cls(_normalize_rows(class_sums), float(threshold))

    def cap_threshold(self, threshold: float | None) -> Self:
        """Limit the threshold: training inflates the similarities of the training images."""
        if threshold is None or threshold == _DISABLED_THRESHOLD:
            return self
        return dataclasses.replace(self, threshold=min(self.threshold, threshold))

    def detect_outliers(self, features: np.ndarray) -> np.ndarray:
        """Return bool [N], True for each out-of-distribution row of `features` [N, F]."""
        if features.shape[1] != self.class_centroids.shape[1]:
            raise UserError(
                f"the model has {features.shape[1]} features, but the class centroids that are "
                f"stored with it have {self.class_centroids.shape[1]}"
            )
        return (_normalize_rows(features) @ self.class_centroids.T).max(axis=1) < self.threshold

    def to_dict(self) -> dict[str, Any]:
        return {
            "directions": base64.b64encode(self.class_centroids.astype("<f2").tobytes()).decode(),
            "classes": len(self.class_centroids),
            "threshold": self.threshold,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        content = base64.b64decode(stored["directions"], validate=True)
        if not content or len(content) % (2 * stored["classes"]):
            raise UserError(
                f"familiar.directions has {len(content)} bytes; expected a row of float16 values "
                f"for each of {stored['classes']} classes"
            )
        values = np.frombuffer(content, "<f2").astype(np.float32)
        return cls(values.reshape(stored["classes"], -1), float(stored["threshold"]))


def _normalize_rows(vectors: np.ndarray) -> np.ndarray:
    # `numerics.normalize_l2` rounds differently, which would change the stored thresholds.
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)


def _sum_by_index(features: np.ndarray, indices: np.ndarray) -> np.ndarray:
    sums = np.zeros((indices.max() + 1, features.shape[1]), np.float32)
    np.add.at(sums, indices, features)
    return sums
