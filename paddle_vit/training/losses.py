"""The tutorial's label-smoothing loss, and the objective that a run minimizes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_vit.config import Recipe
from paddle_vit.data.batches import Batch
from paddle_vit.errors import UserError
from paddle_vit.models.introspection import select_tokens
from paddle_vit.models.spec import ModelSpec
from paddle_vit.runtime import distributed
from paddle_vit.training.schedules import get_patch_keep_ratio

type Loss = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> the batch mean


class LabelSmoothingCrossEntropyLoss(nn.Layer):
    """Cross-entropy with probability 1 - smoothing on the label and the rest on other classes.

    `paddle.nn.functional.label_smooth` differs: it spreads `smoothing` over the label too.

    Args:
        classes: The number of classes.
        smoothing: The total probability of the other classes, from 0 to 1.
        dim: The class axis of the logits.
    """

    def __init__(self, classes: int, smoothing: float = 0.0, dim: int = -1) -> None:
        super().__init__()
        self.confidence = 1.0 - smoothing
        self.smoothing = smoothing
        self.cls = classes
        self.dim = dim

    def smooth_labels(self, target: Tensor) -> Tensor:
        """Convert labels to smoothed probabilities.

        Args:
            target: Integer labels, [B] or [B, 1].

        Returns:
            Probabilities, [B, classes].

        Raises:
            UserError: A label is not an integer from 0 to `classes` - 1.
        """
        if target.is_floating_point():
            raise UserError(f"labels must be integers, not {target.dtype}")
        labels = target.astype("int64").reshape([-1])
        if labels.min() < 0 or labels.max() >= self.cls:
            raise UserError(
                f"labels must be from 0 to {self.cls - 1}, not from {labels.min().item()} to "
                f"{labels.max().item()}"
            )
        off_value = self.smoothing / max(self.cls - 1, 1)
        return functional.one_hot(labels, self.cls) * (self.confidence - off_value) + off_value

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        """Compute the loss of a batch.

        Args:
            pred: Logits, [B, classes].
            target: Integer labels, [B] or [B, 1].

        Returns:
            The mean loss in nats, as a scalar tensor.

        Raises:
            UserError: A label is invalid, or the shapes do not match.
        """
        probabilities = self.smooth_labels(target)
        if probabilities.shape != pred.shape:
            raise UserError(
                f"logits must have shape {list(probabilities.shape)} for labels of shape "
                f"{list(target.shape)}, not {list(pred.shape)}"
            )
        return cross_entropy(pred, probabilities, self.dim).mean()


def cross_entropy(logits: Tensor, target_probabilities: Tensor, axis: int = -1) -> Tensor:
    """Return the loss of each image, [B], for `logits` and targets of shape [B, classes]."""
    # Paddle's log_softmax is quadratic in the number of classes.
    log_probabilities = logits - paddle.logsumexp(logits, axis, keepdim=True)
    return -paddle.sum(target_probabilities * log_probabilities, axis)


class Objective(nn.Layer):
    """A model with its loss. `forward` returns the summed loss and the correct prediction count."""

    def __init__(
        self, model: nn.Layer, spec: ModelSpec, recipe: Recipe, loss: Loss | None = None
    ) -> None:
        super().__init__()
        # `model` and `own_loss` prefix their parameters' keys in the resume state.
        self.model, self.spec, self.recipe, self.own_loss = model, spec, recipe, loss
        self.criterion = LabelSmoothingCrossEntropyLoss(len(spec.classes), recipe.smoothing)

    def prepare_inputs(self, batch: Batch, batch_size: int, step: int, total_steps: int) -> Batch:
        """Return the arguments of `forward` for `batch`, this rank's shard of `batch_size`."""
        inputs = {"images": batch["images"], "labels": batch["labels"]}
        if self.recipe.cutmix:
            inputs["other_labels"] = batch["other_labels"]
            inputs["mix_ratio"] = batch["boxes"].mean(axis=1, dtype=np.float32, keepdims=True)
        grid_size, offset = self.spec.patch, int(self.spec.is_cls_token)
        # Keep a multiple of `grid_size` patches, so that few kernel shapes are compiled.
        row_count = max(1, round(get_patch_keep_ratio(self.recipe, step / total_steps) * grid_size))
        if row_count < grid_size:
            rng = np.random.default_rng([self.recipe.seed, 2, step])
            noise = rng.random((batch_size, grid_size**2))
            order = np.argsort(noise[distributed.get_shard(batch_size)], axis=1)
            kept_indices = np.sort(order[:, : row_count * grid_size], axis=1) + offset
            inputs["positions"] = np.pad(kept_indices, [(0, 0), (offset, 0)])
        return inputs

    def compute_label_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        other_labels: Tensor | None = None,
        mix_ratio: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Under CutMix, `mix_ratio` [B, 1] is the weight of `other_labels`."""
        correct_count = (logits.argmax(axis=1) == labels).sum()
        if self.own_loss is not None:
            return self.own_loss(logits, labels).reshape([]) * len(labels), correct_count
        targets = self.criterion.smooth_labels(labels)
        if mix_ratio is not None and other_labels is not None:
            targets += mix_ratio * (self.criterion.smooth_labels(other_labels) - targets)
        if self.recipe.loss == "mse":
            return (functional.softmax(logits) - targets).square().mean(axis=1).sum(), correct_count
        return cross_entropy(logits, targets).sum(), correct_count

    def forward(
        self, images: Tensor, positions: Tensor | None = None, **targets: Any
    ) -> tuple[Tensor, Tensor]:
        with select_tokens(self.model, positions):
            logits = self.model(images)
        return self.compute_label_loss(logits, **targets)


def is_per_image_mean(loss: Loss, class_count: int, batch_size: int) -> bool:
    """Return whether `loss` averages per-image losses. A class-weighted loss does not."""
    rng, count = np.random.default_rng(0), max(2, batch_size)
    logits = paddle.to_tensor(rng.normal(0, 2, (count, class_count)).astype(np.float32))
    labels = paddle.to_tensor(np.arange(count) % class_count)
    result = loss(logits, labels)
    if not isinstance(result, Tensor) or result.size != 1:
        actual = f"shape {result.shape}" if isinstance(result, Tensor) else type(result).__name__
        raise UserError(f"loss must return the batch mean as a scalar tensor, not {actual}")
    image_losses = [loss(logits[i : i + 1], labels[i : i + 1]).item() for i in range(count)]
    return bool(np.isclose(result.item(), np.mean(image_losses), rtol=1e-5))
