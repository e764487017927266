"""Labeled images behind one interface, `Split`.

`ImageSplit` holds uint8 arrays or file paths, which the package preprocesses. `TensorSplit` holds
a user's dataset of float tensors, which are used unchanged. `DatasetImageSplit` is the image split
of a user's dataset.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from PIL import Image

from paddle_vit.data.duplicates import (
    ImageInfo,
    get_array_info,
    get_tensor_info,
    group_duplicates,
    read_image_info,
)
from paddle_vit.data.image_io import (
    ImageLike,
    ImageRule,
    ValueRange,
    decode_image,
    merge_value_ranges,
    preprocess_image,
    read_image,
)
from paddle_vit.data.sampling import merge_groups
from paddle_vit.errors import ImageError, UserError
from paddle_vit.progress import create_progress_bar

_IN_MEMORY_BYTES = 512 << 20  # larger arrays are memory-mapped
_DECODE_CACHE_BYTES = 256 << 20  # for images that were decoded to compute their digests
_IMAGES_PER_TASK = 16
_REREAD_COUNT = 16  # dataset items that are read twice to detect random transforms
_MAX_REPORTED_ERRORS = 20


@dataclasses.dataclass(frozen=True)
class BuiltinSplit:
    """The complete training or test split of a built-in dataset."""

    name: str
    is_test: bool
    full_split: Split


class Split:
    """Images with integer labels. `Split(images, labels)` creates an `ImageSplit`.

    Args:
        images: uint8 [N, H, W, C] with 1, 3 or 4 channels, uint8 [N, H, W], or N file paths.
        labels: N integer class indices.

    Attributes:
        original_indices: The index of each image before any `take`.
        directory: The dataset directory in which the files were found, if any.
        builtin: The built-in split that this is a subset of, if any.
        group_ids: int [N], equal for images that must stay in one split, or None.

    Raises:
        UserError: If `images` or `labels` has another dtype or shape.
    """

    directory: Path | None = None
    builtin: BuiltinSplit | None = None
    group_ids: np.ndarray | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Split:
        return super().__new__(ImageSplit if cls is Split else cls)

    def __init__(self, images: ArrayLike, labels: ArrayLike) -> None:
        self.images = _validate_images(images)
        self.labels = _validate_labels(labels, len(self.images))
        self.original_indices = np.arange(len(self))
        self._infos: list[ImageInfo] | None = None
        self._groups: np.ndarray | None = None
        self._pixel_cache: dict[ImageRule, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        """Return an image, uint8 [H, W, C] or a float32 [C, H, W] tensor, and its label."""
        raise NotImplementedError

    @property
    def channels(self) -> int:
        """The number of channels of a model input."""
        raise NotImplementedError

    @property
    def are_files(self) -> bool:
        """Whether `images` holds file paths."""
        return False

    @property
    def are_tensors(self) -> bool:
        """Whether the items are float tensors, which are not preprocessed."""
        return isinstance(self, TensorSplit)

    @property
    def is_stochastic(self) -> bool:
        """Whether an item changes between reads, as it does with random transforms."""
        return False

    def load_pixels(self, rule: ImageRule, threads: int = 1) -> np.ndarray:
        """Preprocess all images. The result for the most recent `rule` is cached.

        Args:
            rule: The preprocessing, which must have a `size`.
            threads: The number of decoding threads.

        Returns:
            uint8 [N, size, size, channels].

        Raises:
            UserError: If an image is unreadable or the split holds tensors.
        """
        raise UserError("the dataset returns float tensors; expected uint8 arrays or PIL images")

    def load_tensors(self, indices: ArrayLike) -> np.ndarray:
        """Read the items at `indices` from the user's dataset, without caching.

        Returns:
            float32 [len(indices), C, H, W].

        Raises:
            UserError: If the split holds images.
        """
        raise UserError("the split holds images, but the model expects a dataset's float tensors")

    def load_inputs(self, indices: np.ndarray, rule: ImageRule, threads: int = 1) -> np.ndarray:
        """Return the classifier inputs at `indices`, as `load_tensors` or `load_pixels` does.

        Args:
            indices: The images to return.
            rule: The preprocessing, unless the split holds tensors.
            threads: The number of decoding threads.

        Returns:
            uint8 [len(indices), size, size, C], or float32 [len(indices), C, H, W].
        """
        if self.are_tensors:
            return self.load_tensors(indices)
        return self.load_pixels(rule, threads)[indices]

    def names(self) -> list[str]:
        """Return each file's path relative to the dataset directory, or "image <index>"."""
        if not self.are_files:
            return [f"image {index}" for index in self.original_indices]
        prefix = os.path.join(self.directory, "") if self.directory else ""
        return [str(path).removeprefix(prefix) for path in self.images]

    def take(self, indices: np.ndarray) -> Self:
        """Return the subset that `indices`, an integer array or a boolean mask, selects.

        Args:
            indices: An integer array, or a boolean mask [N].

        Returns:
            The subset, which shares the decoded pixels.
        """
        indices = np.arange(len(self))[indices]
        subset = copy.copy(self)
        subset.images, subset.labels = self.images[indices], self.labels[indices]
        subset.original_indices = self.original_indices[indices]
        subset._infos = None if self._infos is None else [self._infos[i] for i in indices]
        subset.group_ids = None if self.group_ids is None else self.group_ids[indices]
        subset._groups = None
        subset._pixel_cache = {
            rule: pixels[indices]
            for rule, pixels in self._pixel_cache.items()
            if not isinstance(pixels, np.memmap)  # too large to copy
        }
        return subset

    def with_labels(self, labels: ArrayLike) -> Self:
        """Return the same images with N new integer `labels`, sharing the decoded pixels.

        Args:
            labels: N integer class indices.

        Returns:
            The relabeled split.

        Raises:
            UserError: If `labels` has another dtype or length.
        """
        relabeled = copy.copy(self)
        relabeled.labels, relabeled._groups = _validate_labels(labels, len(self)), None
        return relabeled

    def get_stratified_order(self) -> np.ndarray:
        """Return all indices in a fixed random order that cycles through the classes."""
        shuffled = np.random.default_rng(0).permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        sorted_labels = self.labels[by_class]
        rank_in_class = np.arange(len(self)) - np.searchsorted(sorted_labels, sorted_labels)
        return by_class[np.argsort(rank_in_class, kind="stable")]

    def sample_indices(self, count: int) -> np.ndarray:
        """Return the sorted indices of a fixed stratified sample of at most `count` images.

        Args:
            count: The maximum number of images.

        Returns:
            int64 [at most count].
        """
        return np.sort(self.get_stratified_order()[:count])

    def limited(self, count: int | None) -> Self:
        """Return a fixed stratified sample.

        Args:
            count: The maximum number of images, or None for all.

        Raises:
            UserError: If `count` is less than 1.
        """
        if count is not None and count < 1:
            raise UserError(f"limit must be at least 1, got {count}")
        if count is None or count >= len(self):
            return self
        return self.take(self.sample_indices(count))

    def get_image_infos(self, threads: int = 1) -> list[ImageInfo]:
        """Return each image's cached `ImageInfo`. An unreadable image has its `error` set.

        Args:
            threads: The number of decoding threads.
        """
        if self._infos is None:
            self._infos = self._read_infos(threads)
        return self._infos

    def get_digests(self, threads: int = 1) -> np.ndarray:
        """Return uint64 [N] pixel hashes, independent of the file format; 0 if unreadable.

        Args:
            threads: The number of decoding threads.
        """
        return np.array([info.digest for info in self.get_image_infos(threads)], np.uint64)

    def get_duplicate_groups(self, threads: int = 1) -> np.ndarray:
        """Return int [N] group IDs, equal for duplicates, near-duplicates and `group_ids`.

        Args:
            threads: The number of decoding threads.
        """
        if self._groups is None:
            self._groups = group_duplicates(self.get_image_infos(threads), self.labels)
            if self.group_ids is not None:
                self._groups = merge_groups(self._groups, self.group_ids)
        return self._groups

    def get_value_range(self, threads: int = 1) -> ValueRange | None:
        """Return the black and white levels of the high-bit-depth images, if there are any.

        Args:
            threads: The number of decoding threads.
        """
        if self.images.ndim > 1:
            return None
        infos = self.get_image_infos(threads)
        return merge_value_ranges([info.value_range for info in infos if info.value_range])

    def _read_info(self, index: int, cache_bytes: int) -> ImageInfo:
        raise NotImplementedError

    def _read_infos(self, threads: int) -> list[ImageInfo]:
        infos: dict[int, ImageInfo] = {}
        cache_bytes = _DECODE_CACHE_BYTES

        def read_info(index: int) -> None:
            nonlocal cache_bytes
            infos[index] = self._read_info(index, cache_bytes)
            cache_bytes -= infos[index].pixels.nbytes

        self._run_per_image(read_info, "reading images", threads)
        return [infos[index] for index in range(len(self))]

    def _run_per_image(
        self, function: Callable[[int], None], description: str, threads: int
    ) -> None:
        def run_task(indices: tuple[int, ...]) -> int:
            for index in indices:
                function(index)
            return len(indices)

        with (
            ThreadPoolExecutor(threads) as pool,
            create_progress_bar(description, len(self)) as bar,
        ):
            # A user's dataset may not be thread-safe.
            map_tasks = map if isinstance(self, _DatasetSplit) else pool.map
            tasks = itertools.batched(range(len(self)), _IMAGES_PER_TASK, strict=False)
            for count in map_tasks(run_task, tasks):
                bar.update(count)


class ImageSplit(Split):
    """A split of uint8 arrays or image files."""

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        if self.images.ndim > 1:
            return self.images[index], self.labels[index]
        image = decode_image(self._get_image(index)).corrected
        rule = ImageRule(value_range=self.get_value_range() if image.mode == "F" else None)
        return preprocess_image(image, rule), self.labels[index]

    @property
    def channels(self) -> int:
        return 1 if self.images.shape[3:] == (1,) else 3

    @property
    def are_files(self) -> bool:
        return self.images.ndim == 1

    def load_pixels(self, rule: ImageRule, threads: int = 1) -> np.ndarray:
        if self.images.shape[1:] == (rule.size, rule.size, rule.channels):
            return self.images
        if rule not in self._pixel_cache:
            self._pixel_cache = {rule: self._preprocess_images(rule, threads)}
        return self._pixel_cache[rule]

    def _get_image(self, index: int) -> ImageLike:
        return self.images[index]

    def _read_info(self, index: int, cache_bytes: int) -> ImageInfo:
        return read_image_info(self._get_image(index), cache_bytes)

    def _read_infos(self, threads: int) -> list[ImageInfo]:
        if self.images.shape[3:] in ((1,), (3,)):
            return [get_array_info(pixels) for pixels in self.images]
        return super()._read_infos(threads)

    def _preprocess_images(self, rule: ImageRule, threads: int) -> np.ndarray:
        if rule.size is None:
            raise UserError("rule.size must be an integer to load a split's pixels, got None")
        output = allocate_array((len(self), rule.size, rule.size, rule.channels), np.uint8)
        errors: list[str] = []

        def write_pixels(index: int) -> None:
            info = self._infos[index] if self._infos else None
            try:
                if not info or not info.is_full_size or (info.value_range and not rule.value_range):
                    output[index] = read_image(self._get_image(index), rule)
                elif info.pixels.shape == output.shape[1:]:
                    output[index] = info.pixels
                else:
                    output[index] = preprocess_image(Image.fromarray(info.pixels), rule)
            except ImageError as error:
                errors.append(str(error))

        self._run_per_image(write_pixels, "resizing images", threads)
        if errors:
            omitted_count = len(errors) - _MAX_REPORTED_ERRORS
            suffix = f"; and {omitted_count} more" if omitted_count > 0 else ""
            raise ImageError("; ".join(sorted(errors)[:_MAX_REPORTED_ERRORS]) + suffix)
        return output


class _DatasetSplit(Split):
    """A split of a user's dataset, `source`. Construction reads every label and digest."""

    def __init__(self, source: Any) -> None:
        super().__init__(np.empty(len(source), object), np.zeros(len(source), np.int64))
        self.source = source
        infos = self.get_image_infos()
        for index, info in enumerate(infos):
            if info.error:
                raise UserError(f"item {index} of the dataset: {info.error}")
        self._varies = any(
            self._read_info(index, 0).digest != info.digest
            for index, info in enumerate(infos[:_REREAD_COUNT])
        )

    @property
    def are_files(self) -> bool:
        return False

    @property
    def is_stochastic(self) -> bool:
        return self._varies

    def _get_item(self, index: int) -> tuple[Any, int]:
        return _read_dataset_item(self.source, int(self.original_indices[index]))


class DatasetImageSplit(_DatasetSplit, ImageSplit):
    """A user's dataset of uint8 arrays, PIL images or paths."""

    def _get_image(self, index: int) -> ImageLike:
        return self._get_item(index)[0]

    def _read_info(self, index: int, cache_bytes: int) -> ImageInfo:
        image, self.labels[index] = self._get_item(index)
        return read_image_info(image, cache_bytes)


class TensorSplit(_DatasetSplit):
    """A user's dataset of float tensors of `item_shape`, which are read again on every use."""

    def __init__(self, source: Any, item_shape: tuple[int, ...]) -> None:
        self._item_shape = item_shape
        super().__init__(source)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.int64]:
        return self.load_tensors([index])[0], self.labels[index]

    @property
    def channels(self) -> int:
        return self._item_shape[0] if len(self._item_shape) == 3 else 1

    def load_tensors(self, indices: ArrayLike) -> np.ndarray:
        tensors = [
            self._validate_tensor(self._get_item(index)[0], index)
            for index in np.asarray(indices, np.int64)
        ]
        return np.array(tensors, np.float32).reshape(-1, self.channels, *self._item_shape[-2:])

    def _read_info(self, index: int, cache_bytes: int) -> ImageInfo:
        image, self.labels[index] = self._get_item(index)
        return get_tensor_info(self._validate_tensor(image, index))

    def _validate_tensor(self, image: Any, index: int) -> np.ndarray:
        image = np.asarray(image)
        tensor = image[None] if image.ndim == 2 else image
        if image.dtype.kind != "f" or image.shape != self._item_shape:
            expected = f"float {list(self._item_shape)}, like the first item"
        elif tensor.ndim != 3 or tensor.shape[2] <= 4 < tensor.shape[0]:
            expected = "a float image to be [channels, height, width], as ToTensor returns it"
        else:
            return tensor.astype(np.float32)
        item = f"item {self.original_indices[index]} of the dataset"
        raise UserError(f"{item} is {_format_array(image)}; expected {expected}")


def convert_to_split(source: Any) -> Split:
    """Wrap a map-style dataset of (image, label) pairs. A `Split` is returned unchanged."""
    if isinstance(source, Split):
        return source
    is_map_style = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    # Paddle's IterableDataset defines both methods, but they only raise an error.
    is_iterable = any(base.__name__ == "IterableDataset" for base in type(source).__mro__)
    if not is_map_style or is_iterable or isinstance(source, str):
        raise UserError(
            "a dataset must have a length and return an (image, label) pair for an index, "
            f"got {type(source).__name__}"
        )
    first_image = _read_dataset_item(source, 0)[0] if len(source) else None
    if isinstance(first_image, np.ndarray) and first_image.dtype.kind == "f":
        return TensorSplit(source, first_image.shape)
    return DatasetImageSplit(source)


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an uninitialized array, memory-mapped to an anonymous temporary file if large."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if byte_count <= _IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    directory = Path.home() / ".cache" / "paddle_vit"  # the temporary directory may be a RAM disk
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk raises OSError here, not SIGBUS later
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return np.memmap(file, dtype, "w+", shape=shape)


def _read_dataset_item(source: Any, index: int) -> tuple[Any, int]:
    item = source[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UserError(f"item {index} of the dataset is not an (image, label) pair")
    image, label = (value.numpy() if hasattr(value, "numpy") else value for value in item)
    label = np.asarray(label)
    if label.dtype.kind not in "iu" or label.size != 1:
        raise UserError(
            f"item {index} of the dataset must have one integer label, got {_format_array(label)}"
        )
    return image, label.item()


def _validate_images(images: ArrayLike) -> np.ndarray:
    images = np.asarray(images)
    if images.ndim == 3:
        images = images[..., None]
    are_pixels = images.dtype == np.uint8 and images.shape[3:] in ((1,), (3,), (4,))
    if not are_pixels and not (images.ndim == 1 and images.dtype.kind in "OU"):
        raise UserError(
            f"images must be uint8 [N, height, width, channels], got {_format_array(images)}"
        )
    return images


def _validate_labels(labels: ArrayLike, count: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.dtype.kind not in "iu" or labels.shape not in ((count,), (count, 1)):
        raise UserError(f"{count} images need {count} integer labels, got {_format_array(labels)}")
    return labels.astype(np.int64).reshape(-1)


def _format_array(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"
