"""Distinct random-noise image files, whose content is independent of their class."""

import contextlib
import itertools

import numpy as np
import pytest
from PIL import Image

PETS = "cat", "dog", "owl"
_seeds = itertools.count()


def write_noise_image(path, seed=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng([7, next(_seeds)] if seed is None else seed)
    Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(path, "PNG")
    return path


def write_noise_directory(directory, classes=PETS, count=5, suffix=".png"):
    for name, index in itertools.product(classes, range(count)):
        write_noise_image(directory / name / f"{index}{suffix}")
    return directory


def create_symlink(path, target):
    with contextlib.suppress(OSError):
        path.symlink_to(target, target.is_dir())
    if not path.is_symlink():
        pytest.skip("symbolic links are not supported")
