"""Converting a classifier's inputs to batches.

A batch is uint8 pixels [N, H, W, C], or preprocessed float32 tensors [N, C, H, W].
"""

import math
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from paddle_vit.data.frames import log_frame_counts
from paddle_vit.data.image_io import ImageLike, count_frames, normalize_images, read_image
from paddle_vit.data.scanning import find_images
from paddle_vit.data.split import Split
from paddle_vit.errors import ImageError, UserError
from paddle_vit.models.spec import ModelSpec
from paddle_vit.threads import map_parallel

type ImageSources = ImageLike | Iterable[ImageLike]
_MAX_STREAM_BATCH_SIZE = 256
_MAX_BATCH_ELEMENTS = 8_000_000  # inputs and logits combined
_END_OF_BATCH = object()  # marks where reading the next item of a source may block


class ReadResult(NamedTuple):
    path: str | None  # None for an in-memory image
    content: np.ndarray | ImageError
    frame_count: int = 1


def is_single_image(source: ImageSources) -> bool:
    if hasattr(source, "numpy"):  # a Paddle tensor
        return np.ndim(source) != 4  # type: ignore[arg-type]
    if isinstance(source, np.ndarray):
        return source.ndim != 4 and source.dtype.kind not in "OU"
    if isinstance(source, str | os.PathLike):
        return not os.path.isdir(source)
    return isinstance(source, Image.Image | bytes) or not isinstance(source, Iterable)


def read_images(
    images: ImageSources, spec: ModelSpec, threads: int, low_latency: bool = False
) -> Iterator[list[ReadResult]]:
    """Yield batches of decoded images. Files are decoded in parallel.

    An in-memory image is read before the iterator advances, because a camera or an animation may
    reuse its buffer for the next frame. With `low_latency`, a batch never waits for the next item
    of a lazy source such as a generator.
    """

    def read_if_path(item: Any) -> ReadResult:
        return item if isinstance(item, ReadResult) else _read_input(item, spec)

    def read_paths(items: list[Any]) -> list[ReadResult]:
        if all(isinstance(item, ReadResult) for item in items):
            return items  # switching threads is a noticeable part of a single prediction
        return map_parallel(read_if_path, items, threads)

    batch_size = min(_MAX_STREAM_BATCH_SIZE, _get_batch_size(spec, threads))
    batch: list[Any] = []
    for item in _flatten_sources(images, low_latency):
        if item is not _END_OF_BATCH:
            batch.append(item if isinstance(item, str | os.PathLike) else _read_input(item, spec))
        if batch and (item is _END_OF_BATCH or len(batch) == batch_size):
            yield read_paths(batch)
            batch = []
    if batch:
        yield read_paths(batch)


def iterate_batches(images: ImageSources, spec: ModelSpec, threads: int) -> Iterator[np.ndarray]:
    """Yield stacked batches. Raise `ImageError` for an unreadable image."""
    if isinstance(images, np.ndarray) and images.size:
        blank = create_blank_batch(spec)
        if images.dtype == blank.dtype and images.shape[1:] == blank.shape[1:]:
            yield images
            return
    frame_counts = {}
    for batch in read_images(images, spec, threads):
        for path, content, frame_count in batch:
            if isinstance(content, ImageError):
                raise content
            if path and frame_count > 1:
                frame_counts[path] = frame_count
        yield np.stack([np.asarray(result.content) for result in batch])
    log_frame_counts(frame_counts)


def iterate_split_batches(split: Split, spec: ModelSpec, threads: int) -> Iterator[np.ndarray]:
    batch_size = _get_batch_size(spec, threads)
    for start in range(0, len(split), batch_size):
        indices = np.arange(start, min(start + batch_size, len(split)))
        yield load_batch(split, indices, spec, threads)


def load_batch(split: Split, indices: np.ndarray, spec: ModelSpec, threads: int) -> np.ndarray:
    if spec.takes_tensors and not split.are_tensors:
        raise create_tensor_input_error(spec)
    return split.load_inputs(indices, spec.rule, threads)


def load_model_inputs(
    split: Split, indices: np.ndarray, spec: ModelSpec, threads: int
) -> np.ndarray:
    """Return the images at `indices` as normalized model inputs, float32 [N, C, H, W]."""
    batch = load_batch(split, indices, spec, threads)
    return batch if split.are_tensors else normalize_images(batch, spec.mean, spec.std)


def create_blank_batch(spec: ModelSpec) -> np.ndarray:
    """Return a batch of one all-zero image."""
    if spec.takes_tensors:
        return np.zeros((1, *spec.input_shape), np.float32)
    return np.zeros((1, spec.img_size, spec.img_size, spec.channels), np.uint8)


def create_tensor_input_error(spec: ModelSpec) -> UserError:
    return UserError(
        "this model was trained on preprocessed float tensors and cannot read images: apply the "
        f"same transforms, and pass a float array of shape {list(spec.input_shape)} or a batch"
    )


def _get_batch_size(spec: ModelSpec, threads: int) -> int:
    elements_per_image = math.prod(spec.input_shape) + len(spec.classes)
    return threads * max(1, _MAX_BATCH_ELEMENTS // elements_per_image // threads)


def _flatten_sources(source: Any, low_latency: bool) -> Iterator[Any]:
    """Yield each image, and with `low_latency` `_END_OF_BATCH` after each lazily produced item."""
    if is_single_image(source):
        yield source
    elif isinstance(source, str | os.PathLike):
        paths = find_images(source)
        yield next(paths, source)  # an empty directory is reported like an unreadable file
        yield from paths
    else:
        is_lazy = not isinstance(source, Collection) and not hasattr(source, "numpy")
        for item in source:
            yield from _flatten_sources(item, low_latency)
            if low_latency and is_lazy:
                yield _END_OF_BATCH


def _read_input(image: ImageLike, spec: ModelSpec) -> ReadResult:
    if spec.takes_tensors:
        return ReadResult(None, _copy_tensor(image, spec))
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    try:
        return ReadResult(path, read_image(image, spec.rule), count_frames(path) if path else 1)
    except ImageError as error:
        return ReadResult(path, error)


def _copy_tensor(image: Any, spec: ModelSpec) -> np.ndarray:
    array = image.numpy() if hasattr(image, "numpy") else image
    if not isinstance(array, np.ndarray) or array.dtype.kind != "f":
        raise create_tensor_input_error(spec)
    if array.shape != spec.input_shape:
        raise UserError(
            f"this model takes tensors of shape {list(spec.input_shape)}, not {list(array.shape)}"
        )
    return array.astype(np.float32)
