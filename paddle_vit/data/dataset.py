"""`Data`: a training split, a test split and the class names."""

from __future__ import annotations

import collections
import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from paddle_vit.data.duplicates import group_repeated_indices
from paddle_vit.data.image_io import ValueRange
from paddle_vit.data.sampling import (
    get_default_quotas,
    get_proportional_quotas,
    select_group_holdout,
    select_holdout,
)
from paddle_vit.data.scanning import SkippedFile
from paddle_vit.data.split import Split, convert_to_split
from paddle_vit.errors import UserError

HELD_OUT = "held-out"  # the name of an evaluation split that the dataset does not define

type Statistics = tuple[tuple[float, ...], tuple[float, ...]]  # per-channel mean and std


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Join the first `max_count` names and count the others."""
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


@dataclasses.dataclass(frozen=True)
class Data:
    """A classification dataset.

    Args:
        train: A `Split`, or a map-style dataset of (image, label) pairs.
        test: The evaluation split, of the same kind.
        classes: The class names, indexed by label.
        name: The name shown in messages and stored with the weights.
        statistics: The published per-channel mean and standard deviation, on a 0 to 1 scale.
        skipped: The (path, reason) of each file that is not used.
        train_origin: A description of the training split's source, for `describe`.
        test_origin: The same for the test split.
        split_name: The split that `test` holds: "val", "test", "held-out" or, on request, "train".

    Raises:
        UserError: If an item or label is invalid, or only one split holds float tensors.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    name: str = "data"
    statistics: Statistics | None = None
    skipped: tuple[SkippedFile, ...] = ()
    train_origin: str = ""
    test_origin: str = ""
    split_name: str = "test"
    # All images, if `split_train_test` made the splits. `dataclasses.replace` resets it.
    unsplit: Split | None = dataclasses.field(default=None, init=False, compare=False)

    def __post_init__(self) -> None:
        train = convert_to_split(self.train)
        test = train if self.test is self.train else convert_to_split(self.test)
        object.__setattr__(self, "train", train)
        object.__setattr__(self, "test", test)
        object.__setattr__(self, "classes", tuple(map(str, self.classes)))
        for split in (train, test):
            if ((split.labels < 0) | (split.labels >= len(self.classes))).any():
                raise UserError(f"{self.name} has labels outside 0 to {len(self.classes) - 1}")
        if len(train) and len(test) and train.are_tensors != test.are_tensors:
            raise UserError("train and test must both hold float tensors or both hold images")

    def __repr__(self) -> str:
        sizes = f"{len(self.train):,} training and {len(self.test):,} {self.split_name} images"
        return f"<{self.name}: {sizes}, {len(self.classes)} classes>"

    @property
    def is_builtin(self) -> bool:
        """Whether this is the built-in dataset `name`, or a subset of it."""
        return self.train.builtin is not None and self.train.builtin.name == self.name

    @property
    def channels(self) -> int:
        """The number of channels of the training images."""
        return self.train.channels

    def get_typical_size(self) -> int:
        """Return the median longer side, in pixels, of a sample of the training images."""
        sizes = [
            max(info.size) for info in self.train.limited(25).get_image_infos() if not info.error
        ]
        return int(np.median(sizes or [1]))  # unreadable images are reported on loading

    def get_value_range(self, threads: int = 1) -> ValueRange | None:
        """Return the black and white levels of the high-bit-depth training images, if any.

        Args:
            threads: The number of decoding threads.
        """
        return self.train.get_value_range(threads)

    def describe(self) -> str:
        """Return a summary line, followed by lines on skipped files and duplicates."""

        def format_size(split: Split, kind: str, origin: str) -> str:
            return f"{len(split):,} {kind}images" + (f" ({origin})" if origin else "")

        sizes = format_size(self.train, "", self.train_origin)
        if self.test is not self.train:
            train = format_size(self.train, "training ", self.train_origin)
            origin = "" if self.split_name == HELD_OUT else self.test_origin
            sizes = f"{train} and {format_size(self.test, f'{self.split_name} ', origin)}"
        lines = [
            f"{self.name}: {sizes}; {len(self.classes):,} classes: {format_names(self.classes, 8)}"
        ]
        by_reason = collections.defaultdict(list)
        for path, reason in self.skipped:
            by_reason[reason].append(path)
        for reason, paths in list(by_reason.items())[:10]:
            lines.append(f"skipped {format_names(paths, 3)}: {reason}")
        if len(by_reason) > 10:
            lines.append(f"skipped {len(self.skipped):,} in total; paddle-vit inspect lists them")
        if self.unsplit is not None and self.unsplit.group_ids is not None:
            group_count = len(np.unique(self.unsplit.get_duplicate_groups()))
            lines.append(f"each group ({group_count:,} in total) stays in one split")
        elif self.unsplit is not None:
            lines += self._describe_duplicates(self.unsplit)
        if self.train.is_stochastic:
            lines.append(
                "the training items change between reads, so evaluation cannot recognize them; "
                "make sure that the test split does not contain them"
            )
        return "\n".join(lines)

    @staticmethod
    def _describe_duplicates(images: Split) -> list[str]:
        readable = images.get_digests() != 0
        groups = [
            group
            for group in group_repeated_indices(images.get_duplicate_groups())
            if readable[group[0]]
        ]
        if not groups:
            return []
        lines = [
            f"{sum(map(len, groups)):,} images are duplicates or near-duplicates; each duplicate "
            f"group ({len(groups):,} in total) stays in one split"
        ]
        mixed = [group for group in groups if len(set(images.labels[group])) > 1]
        if mixed:
            _, first_per_label = np.unique(images.labels[mixed[0]], return_index=True)
            names = " and ".join(images.take(mixed[0][first_per_label[:2]]).names())
            lines.append(f"groups with conflicting labels: {len(mixed):,}, such as {names}")
        return lines

    def limited(self, count: int | None) -> Data:
        """Return a fixed stratified sample of each split.

        Args:
            count: The maximum number of images per split, or None for all.

        Raises:
            UserError: If `count` is less than 1.
        """
        train, test = self.train.limited(count), self.test.limited(count)
        if train is self.train and test is self.test:
            return self
        return dataclasses.replace(self, train=train, test=test)

    def split_holdout(self, count: int) -> Data:
        """Return a dataset whose test split is held out from the training split.

        Args:
            count: The approximate number of images to hold out. Duplicate groups are not divided.

        Raises:
            UserError: If `count` is not between 1 and the training image count minus 1.
        """
        if not 0 < count < len(self.train):
            raise UserError(
                f"cannot hold out {count} of {len(self.train)} training images; "
                f"holdout must be between 1 and {len(self.train) - 1}"
            )
        holdout_mask = self._select_holdout(count)
        return self._apply_holdout(self.train, holdout_mask)

    def _select_holdout(self, count: int) -> np.ndarray:
        return _select_groups(self.train, get_proportional_quotas(self.train.labels, count))

    def _apply_holdout(self, images: Split, holdout_mask: np.ndarray) -> Data:
        train, test = images.take(~holdout_mask), images.take(holdout_mask)
        return dataclasses.replace(
            self, train=train, test=test, test_origin="held out", split_name=HELD_OUT
        )

    def split_train_test(
        self, images: Split, threads: int = 1, train_only_mask: np.ndarray | None = None
    ) -> Data:
        """Return a dataset that holds out a seeded fifth of each class of `images` for testing.

        Args:
            images: The images to split.
            threads: The number of decoding threads.
            train_only_mask: bool [N], the images that must stay in the training split.
        """
        quotas = get_default_quotas(images.labels)
        data = self._apply_holdout(images, _select_groups(images, quotas, threads, train_only_mask))
        object.__setattr__(data, "unsplit", images)
        return data


def _select_groups(
    images: Split, quotas: np.ndarray, threads: int = 1, train_only_mask: np.ndarray | None = None
) -> np.ndarray:
    groups = images.get_duplicate_groups(threads)
    if images.group_ids is None:
        return select_holdout(images.labels, groups, quotas, train_only_mask)
    holdout_mask = select_group_holdout(images.labels, groups, quotas, train_only_mask)
    if train_only_mask is None and not holdout_mask.any():
        raise UserError(
            f"no group of --group-column can be held out: each of the {groups.max() + 1:,} groups "
            "contains all images of a class; expected at least two groups per class"
        )
    return holdout_mask


def measure_statistics(pixels: np.ndarray) -> Statistics:
    """Estimate the per-channel mean and std, on a 0 to 1 scale, of uint8 [N, H, W, C]."""
    sample = pixels[:: 1 + pixels.size // 4_000_000].reshape(-1, pixels.shape[3]) / 255
    mean, std = sample.mean(axis=0), np.maximum(sample.std(axis=0), 0.01)
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


def compute_checksum(*arrays: Any) -> int:
    """Return the CRC-32 of `arrays`, which detects changed inputs when a run resumes."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
