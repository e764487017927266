"""The built-in datasets: their readers, and their identification by content.

CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) are read from their Python layout, and MNIST (LeCun,
Cortes and Burges) from IDX files. Glyphs is synthetic: ten letters in varied fonts and poses.
"""

import dataclasses
import gzip
import io
import lzma
import math
import os
import struct
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from paddle_vit.data.dataset import Data
from paddle_vit.data.scanning import IMAGE_SUFFIXES
from paddle_vit.data.split import BuiltinSplit, Split
from paddle_vit.errors import UserError
from paddle_vit.fileio import load_restricted_pickle

BUILTIN_IMAGE_SIZES = {"cifar100": 32, "cifar10": 32, "mnist": 28, "glyphs": 32}
BUILTIN_NAMES = tuple(BUILTIN_IMAGE_SIZES)
MAX_BUILTIN_IMAGES = 60_000  # in the largest training split

# Prefixes of `compute_signature`. CIFAR-10's pixel sum follows from its published channel means.
SIGNATURES: dict[str, tuple[int, ...]] = {
    "cifar100": (100, 50_000, 10_000, 18729378732, 915760010856, 3755249331, 184031614263),
    "cifar10": (10, 50_000, 10_000, 18540682003),
    "mnist": (10, 60_000, 10_000, 1567298545, 6938537637, 264923200, 1176510827),
}

MAX_ARCHIVE_BYTES = 1 << 30  # uncompressed; the published archives hold under 200 MB
TUTORIAL_STATISTICS = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
# For the tutorial's weights, which store no class names.
CIFAR100_CLASSES = tuple(
    """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch
    crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain
    mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain
    plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
    skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone
    television tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
    """.split()  # noqa: SIM905
)

# name: (training members, test member, metadata member, class names key, labels key)
_CIFAR_LAYOUTS = {
    "cifar100": (["train"], "test", "meta", "fine_label_names", "fine_labels"),
    "cifar10": (
        [f"data_batch_{number}" for number in range(1, 6)],
        *("test_batch", "batches.meta", "label_names", "labels"),
    ),
}
_CIFAR_MEMBERS = {name for layout in _CIFAR_LAYOUTS.values() for name in (*layout[0], *layout[1:3])}
_CIFAR_BINARY_MEMBERS = "test.bin", "test_batch.bin", "train.bin", "data_batch_1.bin"

MNIST_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
MAX_IDX_BYTES = 1 << 30

LETTERS = "ACEHKMSTXZ"
_FONTS = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSansMono")


def compute_signature(data: Data) -> tuple[int, ...]:
    """Return sizes and sums over pixels and labels, which do not depend on the image order."""
    signature = [len(data.classes), len(data.train), len(data.test)]
    for split in (data.train, data.test):
        totals = split.images.sum(axis=(1, 2, 3), dtype=np.uint32).astype(np.int64)
        signature += [int(totals.sum()), int(totals @ split.labels)]
    return tuple(signature)


def mark_as_builtin(name: str, data: Data) -> Data:
    """Return `data` with both splits marked as those of the built-in dataset `name`."""
    train, test = (Split(split.images, split.labels) for split in (data.train, data.test))
    train.builtin, test.builtin = BuiltinSplit(name, False, train), BuiltinSplit(name, True, test)
    return dataclasses.replace(data, train=train, test=test, name=name)


def get_dataset_name(path: Path) -> str:
    """Return a name for the dataset at `path` that differs from every built-in name."""
    name = path.resolve().name
    return f"local-{name}" if name in BUILTIN_NAMES else name


def identify_builtin(data: Data, path: Path) -> Data:
    """Mark `data` as built-in if its signature matches; otherwise name it after `path`."""
    signature = compute_signature(data)
    for name, expected in SIGNATURES.items():
        if signature[: len(expected)] == expected:
            return mark_as_builtin(name, data)
    origin = f"in the format of {data.name}, with different content"
    return dataclasses.replace(data, name=get_dataset_name(path), train_origin=origin)


def get_canonical_indices(builtin: BuiltinSplit) -> np.ndarray:
    """Return each image's index in an order that is the same for every copy of the dataset."""
    if builtin.name == "glyphs":  # its order is fixed, but its pixels depend on the platform
        return builtin.full_split.original_indices
    return np.unique(builtin.full_split.get_digests(), return_inverse=True)[1]


def is_cifar_directory(directory: Path) -> bool:
    test_members = [layout[1] for layout in _CIFAR_LAYOUTS.values()]
    return any((directory / name).is_file() for name in (*test_members, *_CIFAR_BINARY_MEMBERS))


def _check_cifar_member(member: str, path: Path) -> None:
    if member in _CIFAR_BINARY_MEMBERS:
        raise UserError(f"{path} is CIFAR's binary version; expected its Python version")
    if member.lower().endswith(IMAGE_SUFFIXES):
        raise UserError(f"{path} is an archive of images; extract it and pass the directory")


def _read_archive_members(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                _check_cifar_member(name, path)
                if member.offset_data + member.size > MAX_ARCHIVE_BYTES:
                    raise UserError(f"{path} extracts to more than 1 GiB; expected a CIFAR archive")
                if (
                    name in _CIFAR_MEMBERS
                    and member.isfile()
                    and (file := archive.extractfile(member))
                ):
                    yield name, load_restricted_pickle(io.BytesIO(file.read()), f"{name} in {path}")
            if archive.fileobj:
                archive.fileobj.read(1 << 20)  # a decompressor verifies its checksum at the end
    except (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, OSError) and error.errno:  # gzip and bz2 set no errno for bad data
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise UserError(f"{path} is truncated, corrupt or not a CIFAR archive ({cause})") from None


def _read_directory_members(directory: Path) -> Iterator[tuple[str, Any]]:
    for name in (*_CIFAR_MEMBERS, *_CIFAR_BINARY_MEMBERS):
        if (directory / name).is_file():
            _check_cifar_member(name, directory)
            with (directory / name).open("rb") as file:
                yield name, load_restricted_pickle(file, directory / name)


def read_cifar(path: Path) -> Data:
    """Read a CIFAR archive or its extracted directory."""
    members = dict(_read_directory_members(path) if path.is_dir() else _read_archive_members(path))
    name = "cifar10" if members.keys() & {"test_batch", "data_batch_1"} else "cifar100"
    train, test, meta, names_key, labels_key = _CIFAR_LAYOUTS[name]
    if not members:
        raise UserError(f"{path} is truncated or not CIFAR; extract it and pass the directory")
    if missing := [member for member in (*train, test, meta) if member not in members]:
        raise UserError(f"{path} is an incomplete CIFAR dataset: missing {', '.join(missing)}")

    def get_field(member: str, key: str) -> Any:
        record = members[member]
        return record[key] if key in record else record[key.encode()]

    def create_split(member_names: list[str]) -> Split:
        planes = [get_field(member, "data").reshape(-1, 3, 32, 32) for member in member_names]
        images = np.ascontiguousarray(np.concatenate(planes).transpose(0, 2, 3, 1))
        return Split(
            images, np.concatenate([get_field(member, labels_key) for member in member_names])
        )

    try:
        classes = tuple(
            value.decode() if isinstance(value, bytes) else value
            for value in get_field(meta, names_key)
        )
        statistics = TUTORIAL_STATISTICS if name == "cifar100" else None
        return Data(create_split(train), create_split([test]), classes, name, statistics)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path} does not have the CIFAR layout ({error})") from None


def find_mnist_file(directory: Path, name: str) -> Path | None:
    candidates = name, f"{name}.gz", name.replace("-idx", ".idx")
    return next(
        (directory / candidate for candidate in candidates if (directory / candidate).is_file()),
        None,
    )


def _read_idx(directory: Path, name: str) -> np.ndarray:
    path, ndim = find_mnist_file(directory, name), 3 if "images" in name else 1
    if path is None:
        raise UserError(f"{directory} is an incomplete MNIST dataset: missing {name}.gz")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + ndim}I", file.read(4 + 4 * ndim))
            if magic != 0x800 + ndim:
                raise ValueError(f"magic number {magic:#x}, expected {0x800 + ndim:#x}")
            if 0 in shape:
                raise ValueError(f"shape {shape} has a zero dimension")
            if math.prod(shape) > MAX_IDX_BYTES:
                raise ValueError(f"shape {shape} exceeds 1 GiB")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is truncated, corrupt or not an MNIST file ({error})") from None


def read_mnist(directory: Path) -> Data:
    arrays = [_read_idx(directory, name) for name in MNIST_FILES]
    for name, images, labels in zip(MNIST_FILES[::2], arrays[::2], arrays[1::2]):
        if len(images) != len(labels):
            raise UserError(
                f"{directory / name} has {len(images):,} images, but its label file has "
                f"{len(labels):,} labels"
            )
    train, test = Split(*arrays[:2]), Split(*arrays[2:])
    max_label = max(train.labels.max(initial=9), test.labels.max(initial=9))  # variants have more
    return Data(train, test, tuple(map(str, range(max_label + 1))), "mnist")


def _render_letter(letter: str, font: str) -> Image.Image:
    path = os.path.join(matplotlib.get_data_path(), "fonts", "ttf", f"{font}.ttf")
    mask = Image.new("L", (48, 48))
    ImageDraw.Draw(mask).text((24, 24), letter, 255, ImageFont.truetype(path, 36), anchor="mm")
    return mask


def _generate_glyph_split(masks: list[list[Image.Image]], count: int, seed: int) -> Split:
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % len(LETTERS)
    images = np.empty((count, 32, 32, 3), np.uint8)
    for image, label in zip(images, labels):
        angle, zoom = rng.uniform(-0.3, 0.3), rng.uniform(1.2, 1.6)
        matrix = zoom * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        translation = 24 - matrix @ (16, 16) + rng.uniform(-3, 3, 2)
        affine = np.column_stack([matrix, translation]).ravel().tolist()
        warped = masks[label][rng.integers(len(_FONTS))].transform(
            (32, 32), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR
        )
        foreground, background = rng.uniform(130, 255, 3), rng.uniform(0, 110, 3)
        blended = background + np.asarray(warped)[..., None] / 255 * (foreground - background)
        image[:] = (blended + rng.normal(0, 6, image.shape)).clip(0, 255)
    return Split(images, labels)


def generate_glyphs() -> Data:
    masks = [[_render_letter(letter, font) for font in _FONTS] for letter in LETTERS]
    return Data(
        _generate_glyph_split(masks, 4000, seed=1),
        _generate_glyph_split(masks, 1000, seed=2),
        (*LETTERS,),
        "glyphs",
    )
