"""Classification metrics and error analysis."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from paddle_vit.data.split import Split
from paddle_vit.fileio import PathLike
from paddle_vit.inference.predictions import format_accuracy, write_table

_IMBALANCE_RATIO = 1.5  # largest to smallest class, from which balanced accuracy is printed
_Z_95 = 1.96  # the two-sided 95% quantile of the normal distribution


class ClassMetrics(NamedTuple):
    """The metrics of one class."""

    name: str
    images: int  # number of images with this label
    predicted: int  # number of images predicted as this class
    precision: float
    recall: float
    f1: float

    def to_dict(self) -> dict[str, Any]:
        """Return a row of `class_table` in the output of `evaluate --json`."""
        return {
            "name": self.name,
            "images": self.images,
            "predicted": self.predicted,
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
        }


class Mistake(NamedTuple):
    """A misclassified image."""

    position: int  # index in `Evaluation.split`
    name: str
    label: str
    predicted: str
    confidence: float


@dataclasses.dataclass
class Evaluation:
    """The result of `Classifier.evaluate`. Accuracies are fractions from 0 to 1.

    Attributes:
        images: Number of evaluated images, N.
        top1: Top-1 accuracy.
        top5: Top-5 accuracy; always 1 with five classes or fewer.
        classes: The model's class names.
        labels: True class indices, [N].
        predicted: Predicted class indices, [N].
        confidence: Probability of the predicted class, [N].
        loss: Mean cross-entropy in nats, without label smoothing.
        split: The evaluated images.
        left_out: Number of images excluded because the model was trained on them.
        split_name: The split that the images come from, such as "val" or "test".
    """

    images: int
    top1: float
    top5: float
    classes: tuple[str, ...]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    loss: float
    split: Split
    left_out: int = 0
    split_name: str = "test"

    @classmethod
    def from_logits(
        cls, logit_batches: Iterable[np.ndarray], classes: tuple[str, ...], split: Split
    ) -> Self:
        """Reduce the logits of consecutive batches of `split`, without retaining them."""
        labels = split.labels
        statistics, count = np.empty((4, len(labels))), 0
        for logits in logit_batches:
            rows = slice(count, count + len(logits))
            statistics[:, rows] = _compute_image_statistics(logits, labels[rows])
            count = rows.stop
        ranks, losses, predicted, confidence = statistics
        top1, top5, loss = (float(x.sum() / max(1, count)) for x in (ranks < 1, ranks < 5, losses))
        predicted = predicted.astype(np.int64)
        return cls(count, top1, top5, classes, labels, predicted, confidence, loss, split)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval of `top1`, assuming independent images."""
        z_squared, correct_count = _Z_95**2, self.top1 * self.images
        total = self.images + z_squared
        center = (correct_count + z_squared / 2) / total
        margin = math.sqrt(z_squared * (correct_count * (1 - self.top1) + z_squared / 4)) / total
        return max(0.0, center - margin), min(1.0, center + margin)

    @property
    def balanced(self) -> float:
        """Balanced accuracy: the mean recall of the classes that have images."""
        recalls = [row.recall for row in self.get_class_metrics() if row.images]
        return sum(recalls) / max(1, len(recalls))

    @property
    def baseline(self) -> float:
        """The accuracy of always predicting the majority class."""
        return float(np.bincount(self.labels).max(initial=0) / max(1, self.images))

    def get_class_metrics(self) -> list[ClassMetrics]:
        """Return the metrics of each class that has images or was predicted. 0 / 0 counts as 0."""
        correct_labels = self.labels[self.labels == self.predicted]
        counts = (
            np.bincount(indices, minlength=len(self.classes)).tolist()
            for indices in (self.labels, self.predicted, correct_labels)
        )
        rows = []
        for name, support, predicted_count, correct_count in zip(self.classes, *counts):
            if support or predicted_count:
                precision = correct_count / max(1, predicted_count)
                recall = correct_count / max(1, support)
                f1 = 2 * correct_count / (support + predicted_count)
                rows.append(ClassMetrics(name, support, predicted_count, precision, recall, f1))
        return rows

    def per_class(self) -> dict[str, float]:
        """Return the top-1 accuracy of each class that has images, by class name."""
        return {row.name: row.recall for row in self.get_class_metrics() if row.images}

    def mistakes(self, count: int = 16) -> list[Mistake]:
        """Find the most confident misclassifications.

        Args:
            count: Maximum number of results.

        Returns:
            The misclassified images, in descending order of confidence.
        """
        indices = np.flatnonzero(self.labels != self.predicted)
        indices = indices[np.argsort(-self.confidence[indices], kind="stable")[:count]]
        names, mistakes = self.split.names(), []
        for i in indices.tolist():
            label, predicted = self.classes[self.labels[i]], self.classes[self.predicted[i]]
            mistakes.append(Mistake(i, str(names[i]), label, predicted, float(self.confidence[i])))
        return mistakes

    def most_confused(self, count: int = 10) -> list[tuple[str, str, int]]:
        """Find the most frequently confused pairs of classes.

        Args:
            count: Maximum number of pairs.

        Returns:
            (true class, predicted class, image count), in descending order of image count.
        """
        is_incorrect = self.labels != self.predicted
        pairs = collections.Counter(zip(self.labels[is_incorrect], self.predicted[is_incorrect]))
        return [
            (self.classes[label], self.classes[predicted], image_count)
            for (label, predicted), image_count in pairs.most_common(count)
        ]

    def confusion(self) -> tuple[list[str], np.ndarray]:
        """Return the classes that occur, and their confusion matrix, int64 [true, predicted]."""
        present, indices = np.unique(np.append(self.labels, self.predicted), return_inverse=True)
        labels, predicted = indices.reshape(2, -1)
        matrix = compute_confusion_matrix(labels, predicted, len(present))
        return [self.classes[index] for index in present], matrix

    def to_csv(self, path: PathLike) -> None:
        """Write one row per image: path, predicted, probability, label, correct.

        Args:
            path: The output file.

        Raises:
            UserError: If `path` exists and is not a CSV file that this package wrote.
        """
        names = self.split.images if self.split.are_files else self.split.names()
        columns = names, self.predicted, self.confidence.round(6).tolist(), self.labels
        classes = self.classes
        rows = (
            (str(name), classes[predicted], confidence, classes[label], int(predicted == label))
            for name, predicted, confidence, label in zip(*columns)
        )
        write_table(path, ("label", "correct"), rows)

    def __repr__(self) -> str:
        accuracy = format_accuracy(self.top1, self.top5, len(self.classes))
        low, high = self.interval
        images = f"{self.images:,} {self.split_name} images"
        lines = [f"{accuracy} on {images} (95% interval of top-1: {low:.1%} to {high:.1%})"]
        class_sizes = np.unique(self.labels, return_counts=True)[1]
        if self.images and class_sizes.max() >= _IMBALANCE_RATIO * class_sizes.min():
            lines.append(
                f"balanced accuracy {self.balanced:.2%}; "
                f"majority-class baseline {self.baseline:.2%}"
            )
        if self.left_out:
            lines.append(f"excluded {self.left_out:,} images that the model was trained on")
        return "\n".join(lines)


def compute_confusion_matrix(
    labels: np.ndarray, predicted: np.ndarray, class_count: int
) -> np.ndarray:
    """Count the images of each (label, prediction) pair: int64 [class_count, class_count]."""
    counts = np.zeros((class_count, class_count), np.int64)
    np.add.at(counts, (labels, predicted), 1)
    return counts


def _compute_image_statistics(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return [4, N]: the label's rank, the loss, the predicted class and its probability."""
    rows, predicted = np.arange(len(logits)), logits.argmax(axis=1)
    label_logits, max_logits = logits[rows, labels], logits[rows, predicted]
    ranks = (logits >= label_logits[:, None]).sum(axis=1, dtype=np.int32) - 1
    for row in np.flatnonzero(ranks):  # ties go to the lower index, as in argmax
        ranks[row] -= np.count_nonzero(logits[row, labels[row] + 1 :] == label_logits[row])
    # The softmax denominator gives both the loss and the confidence, without a full softmax.
    normalizers = np.exp(logits - max_logits[:, None]).sum(axis=1)
    losses = np.log(normalizers) + max_logits - label_logits
    return np.array([ranks, losses, predicted, 1 / normalizers])
