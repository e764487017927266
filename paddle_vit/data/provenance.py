"""The record of a model's training images, which evaluation excludes to prevent data leakage."""

from __future__ import annotations

import base64
import dataclasses
import zlib
from typing import Any, Self

import numpy as np

from paddle_vit.data.builtin import (
    BUILTIN_IMAGE_SIZES,
    BUILTIN_NAMES,
    MAX_BUILTIN_IMAGES,
    get_canonical_indices,
)
from paddle_vit.data.dataset import Data
from paddle_vit.data.factory import load_training_digests
from paddle_vit.data.migration import (
    DirectoryRecord,
    find_format_1_training_files,
    parse_format_1_origin,
)
from paddle_vit.data.perceptual_hash import (
    HASH_SIZE,
    compute_perceptual_hashes,
    match_perceptual_hashes,
)
from paddle_vit.data.split import Split
from paddle_vit.errors import UserError
from paddle_vit.progress import logger

_DIGEST_DTYPE = np.dtype("<u8")
_ALL_BITS = -1  # the bitset of a complete training split


def _create_bitset(indices: np.ndarray) -> int:
    mask = np.bincount(indices) > 0
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _pack_bitset(bitset: int) -> bytes:
    return (bitset % (1 << MAX_BUILTIN_IMAGES)).to_bytes(MAX_BUILTIN_IMAGES // 8, "little")


def _test_bits(bitset: int, indices: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(_pack_bitset(bitset), np.uint8), bitorder="little")
    return bits[indices] > 0


@dataclasses.dataclass(frozen=True)
class TrainingProvenance:
    """The set of images that a model was trained on. It is empty by default; `a | b` is a union."""

    digests: bytes = dataclasses.field(default=b"", repr=False)  # sorted, 8 bytes per image
    # One bit per training image of a built-in dataset, indexed by `get_canonical_indices`.
    builtin_bitsets: dict[str, int] = dataclasses.field(default_factory=dict, repr=False)
    format_1_directories: frozenset[DirectoryRecord] = frozenset()
    # HASH_SIZE bytes per digest, in the same order: zeros for an image without a hash, such as one
    # from a format 2 file. Empty if no image has one.
    perceptual_hashes: bytes = dataclasses.field(default=b"", repr=False)

    def __bool__(self) -> bool:
        return bool(self.digests or self.builtin_bitsets or self.format_1_directories)

    def __or__(self, other: TrainingProvenance) -> TrainingProvenance:
        bitsets = {
            name: self.builtin_bitsets.get(name, 0) | other.builtin_bitsets.get(name, 0)
            for name in sorted({*self.builtin_bitsets, *other.builtin_bitsets})
        }
        images = self._from_arrays(
            np.concatenate([self._get_digest_array(), other._get_digest_array()]),
            np.concatenate([self._get_hash_array(), other._get_hash_array()]),
        )
        directories = self.format_1_directories | other.format_1_directories
        return dataclasses.replace(
            images, builtin_bitsets=bitsets, format_1_directories=directories
        )

    @classmethod
    def _from_arrays(cls, digests: np.ndarray, hashes: np.ndarray) -> Self:
        """Keep one row per digest, in sorted order, preferring a row that has a hash."""
        order = np.argsort(~hashes.any(axis=1), kind="stable")
        digests, first_indices = np.unique(digests[order], return_index=True)
        hash_bytes = hashes[order[first_indices]].tobytes() if hashes.any() else b""
        return cls(digests.astype(_DIGEST_DTYPE).tobytes(), perceptual_hashes=hash_bytes)

    def _get_digest_array(self) -> np.ndarray:
        return np.frombuffer(self.digests, _DIGEST_DTYPE)

    def _get_hash_array(self) -> np.ndarray:
        hash_bytes = self.perceptual_hashes or bytes(HASH_SIZE * len(self._get_digest_array()))
        return np.frombuffer(hash_bytes, np.int8).reshape(-1, HASH_SIZE)

    def add_dataset(self, data: Data, threads: int = 1) -> TrainingProvenance:
        """Return the union of this set and the training images of `data`."""
        split, builtin = data.train, data.train.builtin
        if builtin and not builtin.is_test:
            bitset = _ALL_BITS
            if len(np.unique(split.original_indices)) < len(builtin.full_split):
                bitset = _create_bitset(get_canonical_indices(builtin)[split.original_indices])
            return self | TrainingProvenance(builtin_bitsets={builtin.name: bitset})
        if split.is_stochastic and split is not data.test:
            return self  # randomly transformed items never recur
        resolved = self._resolve_format_1_directories(split, threads)
        hashes = compute_perceptual_hashes(split.get_image_infos(threads))
        return resolved | self._from_arrays(split.get_digests(threads), hashes)

    def contains(self, split: Split, threads: int = 1) -> np.ndarray:
        """Return a bool [N] mask of the training images in `split` and their near-duplicates.

        Resized and re-encoded copies count, except in the test split of a built-in dataset.
        """
        mask = self._resolve_format_1_directories(split, threads).match_digests(split, threads)
        for name, bitset in self.builtin_bitsets.items():
            mask |= _match_builtin_images(name, bitset, split, threads)
        copy_mask = np.zeros(len(split), bool)
        if self.perceptual_hashes and not mask.all():
            copy_mask = _match_copies(self._get_hash_array(), split, threads)
        matches = mask | copy_mask
        if split.builtin or matches.all() or not matches.any():
            return matches
        # A hash can match falsely, so hashes exclude a whole group only if half of it matches.
        groups = split.get_duplicate_groups(threads)
        copy_fractions = np.bincount(groups, copy_mask)[groups] / np.bincount(groups)[groups]
        return matches | np.isin(groups, groups[mask]) | (copy_fractions >= 0.5)

    def match_digests(self, split: Split, threads: int = 1) -> np.ndarray:
        """Return a bool [N] mask of the images in `split` whose exact pixels are recorded."""
        if not self.digests:
            return np.zeros(len(split), bool)
        digests = split.get_digests(threads)
        return (digests != 0) & np.isin(digests, self._get_digest_array())  # 0 is unreadable

    def _resolve_format_1_directories(self, split: Split, threads: int) -> TrainingProvenance:
        """Replace each format 1 record that matches the directory of `split` by digests."""
        provenance = self
        for record in sorted(self.format_1_directories):
            if (files := find_format_1_training_files(*record, split)) is not None:
                unresolved = provenance.format_1_directories - {record}
                provenance = dataclasses.replace(provenance, format_1_directories=unresolved)
                provenance |= TrainingProvenance(
                    files.get_digests(threads).astype(_DIGEST_DTYPE).tobytes()
                )
        return provenance

    def to_dict(self) -> dict[str, Any]:
        """Serialize to JSON types. The keys are part of the file format."""

        def encode_bitset(bitset: int) -> str:
            packed = zlib.compress(_pack_bitset(bitset), 9)
            return "all" if bitset == _ALL_BITS else base64.b64encode(packed).decode()

        return {
            "digests": base64.b64encode(self.digests).decode(),
            "perceptual_hashes": base64.b64encode(self.perceptual_hashes).decode(),
            "named_sets": {
                name: encode_bitset(bitset) for name, bitset in self.builtin_bitsets.items()
            },
            "old_folders": [list(record) for record in sorted(self.format_1_directories)],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Deserialize the result of `to_dict`, raising `UserError` if it is corrupt."""

        def decode_bitset(text: str) -> int:
            if text == "all":
                return _ALL_BITS
            packed = base64.b64decode(text, validate=True)
            unpacked = zlib.decompressobj().decompress(packed, MAX_BUILTIN_IMAGES // 8)
            return int.from_bytes(unpacked, "little")

        try:
            digest_bytes = base64.b64decode(stored["digests"], validate=True)
            hash_bytes = base64.b64decode(stored["perceptual_hashes"], validate=True)
            bitsets = {name: decode_bitset(text) for name, text in stored["named_sets"].items()}
        except (ValueError, zlib.error) as error:
            raise UserError(f"the record of training images is corrupt ({error})") from None
        image_count, remainder = divmod(len(digest_bytes), _DIGEST_DTYPE.itemsize)
        if remainder or len(hash_bytes) not in (0, image_count * HASH_SIZE):
            raise UserError(
                f"the record of training images has {len(digest_bytes)} bytes of digests and "
                f"{len(hash_bytes)} of perceptual_hashes; expected 8 and {HASH_SIZE} per image"
            )
        if unknown := bitsets.keys() - set(BUILTIN_NAMES):
            raise UserError(
                f"the record of training images names an unknown dataset: {min(unknown)}"
            )
        directories = frozenset((name, checksum) for name, checksum in stored["old_folders"])
        return cls(digest_bytes, bitsets, directories, hash_bytes)

    @classmethod
    def from_format_1(cls, origin: Any) -> Self:
        """Create the provenance of format 1 weights from their `origin` metadata."""
        names, directories = parse_format_1_origin(origin)
        return cls(b"", dict.fromkeys(sorted(names), _ALL_BITS), frozenset(directories))


def _match_copies(hashes: np.ndarray, split: Split, threads: int) -> np.ndarray:
    """Return a bool [N] mask of the images in `split` that match the perceptual `hashes`.

    A built-in test split never matches, so that its scores are comparable with published ones.
    """
    if split.builtin and split.builtin.is_test:
        return np.zeros(len(split), bool)
    split_hashes = compute_perceptual_hashes(split.get_image_infos(threads))
    return match_perceptual_hashes(split_hashes, hashes)


def _match_builtin_images(name: str, bitset: int, split: Split, threads: int) -> np.ndarray:
    """Return a bool [N] mask of the images in `split` that `bitset` records for dataset `name`.

    A built-in test split never matches, although CIFAR's duplicate a few training images.
    """
    no_matches, builtin = np.zeros(len(split), bool), split.builtin
    if builtin and (builtin.is_test or builtin.name != name):
        return no_matches
    if builtin and bitset == _ALL_BITS:
        return ~no_matches
    if builtin:
        return _test_bits(bitset, get_canonical_indices(builtin)[split.original_indices])
    # The images may have been exported as files, so compare with the dataset's digests.
    size = BUILTIN_IMAGE_SIZES[name]
    if split.are_tensors or all(
        info.size != (size, size) for info in split.get_image_infos(threads)
    ):
        return no_matches
    try:
        digests, indices = load_training_digests(name)
    except UserError as error:
        logger.warning(f"cannot check whether these are training images of {name}: {error}")
        return no_matches
    return np.isin(split.get_digests(threads), digests[_test_bits(bitset, indices)])


def resplit_for_provenance(data: Data, provenance: TrainingProvenance) -> Data:
    """Repeat an automatic split of `data` so that no image in `provenance` is held out."""
    if data.unsplit is None or not provenance:
        return data
    return data.split_train_test(data.unsplit, train_only_mask=provenance.contains(data.unsplit))


def get_evaluation_split(data: Data, provenance: TrainingProvenance) -> Split:
    """Return the test split, or all images if the model trained on another split of them.

    A changed directory is split differently, so its new test split is mostly training images.
    """
    if data.unsplit is None or not provenance.contains(data.test).any():
        return data.test
    # The split that the model trained on can still hold out a re-encoded copy.
    is_same_split = (
        provenance.match_digests(data.train).any() and not provenance.match_digests(data.test).any()
    )
    return data.test if is_same_split else data.unsplit
