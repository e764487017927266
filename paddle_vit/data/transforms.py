"""Data augmentation. A batch of images is [N, H, W, C] with values from 0 to 255."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from paddle.vision.transforms import BaseTransform, functional
from PIL import Image

type Transform = Callable[[Image.Image], Image.Image]


def flip_images(images: np.ndarray, mask: np.ndarray, axis: int) -> np.ndarray:
    return np.where(mask[:, None, None, None], np.flip(images, axis), images)


def translate_images(images: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    """Translate each image by up to `fraction` of its side, with reflection padding."""
    count, size = images.shape[:2]
    max_offset = round(fraction * size)
    padded = np.pad(
        images, [(0, 0), (max_offset, max_offset), (max_offset, max_offset), (0, 0)], "reflect"
    )
    corners = rng.integers(2 * max_offset + 1, size=(count, 2))
    return np.stack([image[y : y + size, x : x + size] for image, (y, x) in zip(padded, corners)])


def jitter_colors(images: np.ndarray, strength: float, rng: Generator) -> np.ndarray:
    """Scale saturation, contrast and brightness, each by 1 +- `strength`."""
    factors = rng.uniform(1 - strength, 1 + strength, (3, len(images), 1, 1, 1))
    saturation, contrast, brightness = factors.astype(np.float32)
    output = images.astype(np.float32)
    gray = output @ np.full((output.shape[3], 1), 1 / output.shape[3], np.float32)
    mean_gray = gray.mean(axis=(1, 2), keepdims=True)
    output = gray + (output - gray) * saturation
    return ((mean_gray + (output - mean_gray) * contrast) * brightness).clip(0, 255)


def sample_cutmix_boxes(
    count: int, grid_size: int, probability: float, rng: Generator
) -> np.ndarray:
    """Return bool [count, grid_size, grid_size] square masks, each nonempty with `probability`."""
    sides = np.round(np.sqrt(rng.uniform(0.05, 0.5, count)) * grid_size) * (
        rng.random(count) < probability
    )
    corners = np.floor(rng.random((2, count)) * (grid_size - sides + 1))[..., None]
    inside = (np.arange(grid_size) >= corners) & (np.arange(grid_size) < corners + sides[:, None])
    return inside[0][:, :, None] & inside[1][:, None, :]


def apply_cutmix(images: np.ndarray, other_images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Apply CutMix (Yun et al., 2019): replace the pixels in `boxes` by those of `other_images`."""
    cell_indices = np.arange(images.shape[1]) * boxes.shape[1] // images.shape[1]
    return np.where(boxes[:, cell_indices][:, :, cell_indices, None], other_images, images)


class AutoTransforms(BaseTransform):
    """Apply one of `transforms`, chosen uniformly for each image.

    Args:
        transforms: Callables that map an image to an image. With none, images are unchanged.
        keys: The input types, as in `paddle.vision.transforms.BaseTransform`.
        rng: The random generator. The default is numpy's global one.
    """

    def __init__(
        self,
        transforms: Sequence[Callable[[Any], Any]] | None = None,
        keys: Any = None,
        rng: Generator | None = None,
    ) -> None:
        super().__init__(keys)
        self.transforms, self.rng = transforms, rng

    def _apply_image(self, image: Any) -> Any:
        if not self.transforms:
            return image
        sample_index = np.random.randint if self.rng is None else self.rng.integers
        return self.transforms[int(sample_index(len(self.transforms)))](image)


def create_tutorial_transforms(rng: Generator) -> list[Transform]:
    """Return the tutorial's seven transforms, using `rng` where Paddle's use the global one."""

    def randomize(adjust: Callable[[Any, float], Any], center: float) -> Transform:
        return lambda image: adjust(image, center + rng.uniform(-0.5, 0.5))

    color_transforms = [
        randomize(functional.adjust_brightness, 1),
        randomize(functional.adjust_saturation, 1),
        randomize(functional.adjust_contrast, 1),
        randomize(functional.adjust_hue, 0),
    ]

    def rotate(image: Image.Image) -> Image.Image:
        return image.rotate(rng.uniform(-15, 15), expand=True, fillcolor="rgb(128,128,128)")

    def jitter(image: Image.Image) -> Image.Image:
        for index in rng.permutation(len(color_transforms)):
            image = color_transforms[index](image)
        return image

    return [*color_transforms, rotate, jitter, lambda image: image.convert("L").convert(image.mode)]


def apply_tutorial_transforms(images: np.ndarray, rng: Generator) -> np.ndarray:
    """Apply one tutorial transform per image, then crop to size, since rotation enlarges it."""
    transform, output = (
        AutoTransforms(create_tutorial_transforms(rng), rng=rng),
        np.empty_like(images),
    )
    _, size, _, channels = images.shape
    for source, target in zip(images, output):
        image = transform(Image.fromarray(source[..., 0] if channels == 1 else source))
        left, top = (int(rng.integers(side - size + 1)) for side in image.size)
        target[:] = np.asarray(image.crop((left, top, left + size, top + size))).reshape(
            target.shape
        )
    return output
