"""Training batches as a `paddle.io.Dataset`, in which item `i` is the seeded batch of step `i`."""

import contextlib
import dataclasses
import functools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle

from paddle_vit.data.dataset import Statistics
from paddle_vit.data.image_io import normalize_images
from paddle_vit.data.split import Split
from paddle_vit.data.transforms import (
    apply_cutmix,
    apply_tutorial_transforms,
    flip_images,
    jitter_colors,
    sample_cutmix_boxes,
    translate_images,
)
from paddle_vit.numerics import derive_seed

_CHUNK_SIZE = 32  # images per seed, so that a batch is independent of the rank count
type Batch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The random transforms applied to training images.

    Args:
        flip: Whether to flip half of the images horizontally.
        vertical_flip: Whether to flip half of the images vertically.
        auto_transforms: Whether to apply one of the tutorial's seven transforms to each image.
        shift: The maximum translation, as a fraction of the side length.
        colour: The color jitter strength; saturation, contrast and brightness scale by 1 +- this.
        cutmix: The probability of CutMix per image.
        cells: The side length of the grid to which CutMix boxes are aligned.
    """

    flip: bool = False
    vertical_flip: bool = False
    auto_transforms: bool = False
    shift: float = 0.0
    colour: float = 0.0
    cutmix: float = 0.0
    cells: int = 8


@dataclasses.dataclass(eq=False)
class Batches(paddle.io.Dataset):
    """Shuffled, augmented and normalized batches, indexed by training step.

    A batch maps `images` to float32 [B, C, H, W] and `labels` to int64 [B]. `views` [B] is twice
    each image's index, plus 1 if it is flipped. `boxes` [B, cells * cells] marks the cells that
    CutMix took from the image that `other_labels` and `other_views` describe.

    Args:
        pixels: uint8 [N, H, W, C].
        labels: int64 [N].
        statistics: The per-channel mean and standard deviation, on a 0 to 1 scale.
        batch_size: The number of images per step, over all ranks.
        epochs: The number of epochs.
        augmentation: The random transforms.
        seed: The seed of the order and the augmentation.
        rank: The index of the process whose shard of each batch is returned.
        ranks: The number of processes.
        balance: The strength of class-balanced sampling, from 0 (none) to 1 (equal classes).
        unflipped_labels: For "flip" and "vertical_flip", the labels that it is not applied to.
    """

    pixels: np.ndarray
    labels: np.ndarray
    statistics: Statistics
    batch_size: int
    epochs: int = 1
    augmentation: Augmentation = dataclasses.field(default_factory=Augmentation)
    seed: int = 0
    rank: int = 0
    ranks: int = 1
    balance: float = 0.0
    unflipped_labels: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.labels) / self.batch_size)
        self._get_order = functools.lru_cache(maxsize=1)(
            functools.partial(get_epoch_order, self.labels, self.balance, self.seed)
        )
        # The images that epoch 0 flips: random, so that flips are uncorrelated with labels.
        self.initial_flips = np.random.default_rng([self.seed, 5]).integers(
            2, size=len(self.labels)
        )

    def __len__(self) -> int:
        return self.epochs * self.steps_per_epoch

    def get_batch_size(self, step: int) -> int:
        """Return the number of images in the batch of `step`, over all ranks.

        Args:
            step: The index of the batch, counted over all epochs.
        """
        start = step % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, len(self.labels) - start)

    def __getitem__(self, step: int) -> Batch:
        if not 0 <= step < len(self):
            raise IndexError(step)
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        indices = self._get_order(epoch)[batch_index * self.batch_size :][: self.batch_size]
        shard_start, shard_stop = (
            len(indices) * rank // self.ranks for rank in (self.rank, self.rank + 1)
        )
        chunk_start = shard_start - shard_start % _CHUNK_SIZE
        chunks = []
        for start in range(chunk_start, max(shard_stop, chunk_start + 1), _CHUNK_SIZE):
            seed = [self.seed, 1, step, start]
            chunks.append(self._create_chunk(indices[start : start + _CHUNK_SIZE], epoch, seed))
        rows = slice(shard_start - chunk_start, shard_stop - chunk_start)
        return {name: np.concatenate([chunk[name] for chunk in chunks])[rows] for name in chunks[0]}

    def _create_chunk(self, indices: np.ndarray, epoch: int, seed: list[int]) -> Batch:
        augmentation, rng = self.augmentation, np.random.default_rng(seed)
        count, images = len(indices), np.asarray(self.pixels[indices])
        flipped = np.zeros(count, bool)
        if augmentation.flip:
            # Alternating flips cover both views sooner than random flips (Jordan, 2024).
            alternating = (self.initial_flips[indices] + epoch) % 2 == 1
            flipped = rng.random(count) < 0.5 if augmentation.auto_transforms else alternating
            flipped &= self._get_flippable_mask("flip", indices)
            images = flip_images(images, flipped, axis=2)
        if augmentation.auto_transforms:
            images = apply_tutorial_transforms(images, rng)
        if augmentation.vertical_flip:
            is_flippable = self._get_flippable_mask("vertical_flip", indices)
            images = flip_images(images, (rng.random(count) < 0.5) & is_flippable, axis=1)
        if augmentation.shift:
            images = translate_images(images, augmentation.shift, rng)
        if augmentation.colour:
            images = jitter_colors(images, augmentation.colour, rng)
        boxes = sample_cutmix_boxes(count, augmentation.cells, augmentation.cutmix, rng)
        if augmentation.cutmix:
            images = apply_cutmix(images, np.roll(images, 1, axis=0), boxes)
        labels, views = self.labels[indices], 2 * indices + flipped
        return {
            "images": normalize_images(images, *self.statistics),
            "labels": labels,
            "views": views,
            "boxes": boxes.reshape(count, -1),
            "other_labels": np.roll(labels, 1),
            "other_views": np.roll(views, 1),
        }

    def _get_flippable_mask(self, name: str, indices: np.ndarray) -> np.ndarray:
        return ~np.isin(self.labels[indices], self.unflipped_labels.get(name, ()))

    def prefetch(self, steps: range) -> Iterator[Batch]:
        """Yield the batches of `steps`, preparing the next one in a background thread.

        `paddle.io.DataLoader(batches, batch_size=None)` yields the same batches, but it hangs if
        preparing one fails and leaks a thread if iteration stops early.

        Args:
            steps: The batch indices, counted over all epochs.
        """
        with ThreadPoolExecutor(1) as executor:
            pending = [executor.submit(self.__getitem__, step) for step in steps[:1]]
            for step in steps:
                if step + 1 in steps:
                    pending.append(executor.submit(self.__getitem__, step + 1))
                yield pending.pop(0).result()


class TensorBatches(Batches):
    """Batches of a `TensorSplit`, read again in every epoch and used unchanged."""

    def __init__(self, split: Split, **options: Any) -> None:
        super().__init__(np.empty(0), split.labels, ((), ()), **options)
        self.split = split

    def _create_chunk(self, indices: np.ndarray, epoch: int, seed: list[int]) -> Batch:
        with seed_global_generators(seed):
            return {"images": self.split.load_tensors(indices), "labels": self.labels[indices]}


@contextlib.contextmanager
def seed_global_generators(seed: list[int]) -> Iterator[None]:
    """Temporarily seed the Python and numpy global generators, which Paddle's transforms use."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    derived_seed = derive_seed(seed)
    random.seed(derived_seed)
    np.random.seed(derived_seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def get_epoch_order(labels: np.ndarray, balance: float, seed: int, epoch: int) -> np.ndarray:
    """Return N shuffled indices, sampling a class of n images with weight n ** (1 - balance)."""
    rng = np.random.default_rng([seed, 0, epoch])
    order = rng.permutation(len(labels))
    if not balance:
        return order
    # Systematic sampling: each image's count is within 1 of its expected count.
    order = order[np.argsort(labels[order], kind="stable")]
    cumulative_weights = np.cumsum(np.bincount(labels)[labels[order]] ** -balance)
    samples = (
        (np.arange(len(labels)) + rng.uniform(0.01, 0.99)) * cumulative_weights[-1] / len(labels)
    )
    return rng.permutation(order[np.searchsorted(cumulative_weights, samples)])
