"""Closed-form fits to frozen features: an LDA classifier head and the OOD detector."""

import dataclasses

import numpy as np

from paddle_vit.config import Recipe
from paddle_vit.data.dataset import Data
from paddle_vit.data.split import Split
from paddle_vit.inference.checkpoint import Checkpoint
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.ood import OodDetector
from paddle_vit.models.builder import build_lazy_model
from paddle_vit.models.introspection import get_classifier_head_keys, has_classifier_head
from paddle_vit.progress import logger

_FOLD_COUNT = 5
_OOD_IMAGE_COUNT = 1000
_WEAK_FEATURE_LOGIT_SCALE = 0.1


def fit_lda(
    features: np.ndarray, labels: np.ndarray, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Fit linear discriminant analysis to `features` [N, F]. Return weight [F, K] and bias [K].

    The covariance is shrunk toward a scaled identity, more strongly for small N.
    """
    image_count, feature_count = features.shape
    center = features.mean(axis=0)
    class_sizes = np.bincount(labels, minlength=class_count)
    class_sums = np.zeros((class_count, feature_count))
    np.add.at(class_sums, labels, features - center)
    means = class_sums / class_sizes.clip(1)[:, None]
    residuals = features - center - means[labels]
    isotropic = (features.var(axis=0).mean() + 1e-12) * np.eye(feature_count)
    shrinkage = max(0.05, feature_count / (feature_count + image_count))
    covariance = (1 - shrinkage) * residuals.T @ residuals / image_count + shrinkage * isotropic
    weight = np.linalg.solve(covariance, means.T)
    bias = -0.5 * (means.T * weight).sum(axis=0) - center @ weight

    # LDA logits are overconfident: scale them to minimize the label-smoothed cross-entropy.
    sample = slice(None, None, 1 + image_count * class_count // 500_000)
    logits = features[sample] @ weight + bias
    logits -= logits.max(axis=1, keepdims=True)
    label_logits = logits[np.arange(len(logits)), labels[sample]]
    target_logit = 0.95 * label_logits.mean() + 0.05 * logits.mean()

    def compute_loss(scale: float) -> float:
        return np.log(np.exp(scale * logits).sum(axis=1)).mean() - scale * target_logit

    best_scale = min(np.geomspace(1e-4, 2, 40), key=compute_loss)
    return weight * best_scale, bias * best_scale


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each image's fold index. Folds are stratified by class and never split a group."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(0).permutation(len(first_indices))
    by_class = shuffled[np.argsort(labels[first_indices][shuffled], kind="stable")]
    return (np.argsort(by_class) % _FOLD_COUNT)[group_indices]


def cross_validate_lda(
    features: np.ndarray, labels: np.ndarray, class_count: int, groups: np.ndarray
) -> np.ndarray:
    """Return the out-of-fold LDA logits [N, class_count] of `features` [N, F]."""
    folds = assign_folds(labels, groups)
    logits = np.zeros((len(labels), class_count), np.float32)
    for fold in np.unique(folds):
        held_out = folds == fold
        if not held_out.all():
            weight, bias = fit_lda(features[~held_out], labels[~held_out], class_count)
            logits[held_out] = features[held_out] @ weight + bias
    return logits


def fit_classifier_head(
    checkpoint: Checkpoint, data: Data, recipe: Recipe, threads: int
) -> tuple[Classifier, Recipe]:
    """Return `checkpoint` with a new head for the classes of `data`, and the recipe to train it.

    The head fits its training images even on weak features, which leaves the backbone almost no
    gradient. So below `recipe.bold_below`, its logits are scaled down and layer decay is disabled.
    """
    weight_key, bias_key = get_classifier_head_keys(build_lazy_model(checkpoint.spec))
    feature_count, class_count = len(checkpoint.weights[weight_key]), len(data.classes)

    def create_classifier(weight: np.ndarray, bias: np.ndarray) -> Classifier:
        updated = dataclasses.replace(
            checkpoint,
            spec=dataclasses.replace(checkpoint.spec, classes=data.classes),
            weights={**checkpoint.weights, weight_key: weight, bias_key: bias},
            masks={key: mask for key, mask in checkpoint.masks.items() if key != weight_key},
        )
        return Classifier.from_checkpoint(updated, threads)

    indices = data.train.sample_indices(max(recipe.head_images, class_count))
    zero_head = np.zeros((feature_count, class_count)), np.zeros(class_count)
    features = create_classifier(*zero_head).extract_features(data.train, indices)
    sample = data.train.take(indices)
    weight, bias = fit_lda(features, sample.labels, class_count)
    if recipe.bold_below:
        groups = sample.get_duplicate_groups()
        logits = cross_validate_lda(features, sample.labels, class_count, groups)
        accuracy = float(np.mean(logits.argmax(axis=1) == sample.labels))
        if accuracy < recipe.bold_below:
            logger.info(
                f"linear probe accuracy {accuracy:.2f} is below bold_below={recipe.bold_below:g}; "
                "using full-rate fine-tuning"
            )
            weight, bias = _WEAK_FEATURE_LOGIT_SCALE * weight, _WEAK_FEATURE_LOGIT_SCALE * bias
            layer_decay = recipe.get_overrides().get("layer_decay", 1.0)
            recipe = dataclasses.replace(recipe, layer_decay=layer_decay)
    classifier = create_classifier(weight, bias)
    if _needs_ood_detector(data):
        classifier.ood_detector = _fit_ood_detector(features, sample)
    return classifier, recipe


def refit_ood_detector(
    classifier: Classifier, data: Data, max_threshold: float | None
) -> OodDetector | None:
    """Fit a detector to the current features, with a threshold of at most `max_threshold`."""
    if not _needs_ood_detector(data) or not has_classifier_head(classifier.model):
        return None
    indices = data.train.sample_indices(max(_OOD_IMAGE_COUNT, 3 * len(data.classes)))
    features = classifier.extract_features(data.train, indices)
    return _fit_ood_detector(features, data.train.take(indices)).cap_threshold(max_threshold)


def _needs_ood_detector(data: Data) -> bool:
    return not data.is_builtin and not data.train.are_tensors


def _fit_ood_detector(features: np.ndarray, split: Split) -> OodDetector:
    return OodDetector.fit(features, split.labels, split.get_duplicate_groups())
