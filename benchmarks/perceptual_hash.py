"""The recall, false matches and speed of recognizing training images by their perceptual hashes.

    python benchmarks/perceptual_hash.py [--copies 300] DATASET...

Each dataset is treated as a user's own, so a built-in test split is matched too. "Test images" is
the fraction of the test split that is excluded beyond what exact digests exclude: an upper bound
on false matches, since some are real near-duplicates. The other columns are the fractions of
converted training images that are recognized. Times are CPU seconds.
"""

import argparse
import dataclasses
import io
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
from PIL import Image

import paddle_vit as pv
from paddle_vit.data.duplicates import read_image_info
from paddle_vit.data.perceptual_hash import (
    HASH_SIZE,
    compute_perceptual_hashes,
    match_perceptual_hashes,
)
from paddle_vit.data.provenance import TrainingProvenance


def encode_image(image: Image.Image, image_format: str, quality: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, image_format, quality=quality)
    return Image.open(file)


def scale_image(image: Image.Image, resample: Image.Resampling) -> Image.Image:
    """Halve the size of a photo, or double that of a thumbnail."""
    factor = 0.5 if max(image.size) > 64 else 2
    return image.resize((int(image.width * factor), int(image.height * factor)), resample)


CONVERSIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG 75": lambda image: encode_image(image, "JPEG", 75),
    "JPEG 40": lambda image: encode_image(image, "JPEG", 40),
    "Bicubic": lambda image: scale_image(image, Image.Resampling.BICUBIC),
    "Nearest": lambda image: scale_image(image, Image.Resampling.NEAREST),
    "64 x 64 WebP": lambda image: encode_image(image.resize((64, 64)), "WEBP", 80),
}


def measure_dataset(source: str, copy_count: int) -> list[float]:
    data = pv.load_dataset(source)
    train, test = (pv.Split(split.images, split.labels) for split in (data.train, data.test))
    provenance = TrainingProvenance().add_dataset(pv.Data(train, test, data.classes))
    digests_only = dataclasses.replace(provenance, perceptual_hashes=b"")
    additional_matches = provenance.contains(test) & ~digests_only.contains(test)

    references = np.frombuffer(provenance.perceptual_hashes, np.int8).reshape(-1, HASH_SIZE)
    hashes = []
    for index in train.sample_indices(copy_count):
        image = Image.fromarray(train[index][0].squeeze())
        infos = [read_image_info(convert(image), 0) for convert in CONVERSIONS.values()]
        hashes.append(compute_perceptual_hashes(infos))
    queries = np.concatenate(hashes)
    recalls = match_perceptual_hashes(queries, references).reshape(-1, len(CONVERSIONS)).mean(0)
    return [additional_matches.mean(), *recalls]


def measure_matching() -> None:
    references = np.random.default_rng(0).integers(-40, 40, (50_000, HASH_SIZE), np.int8)
    tracemalloc.start()
    start = time.process_time()
    match_perceptual_hashes(references[:10_000], references)  # the slowest case: all match
    seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
    print(f"50,000 x 10,000 hashes: {seconds:.1f} s, {peak_bytes / 1e6:.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*")
    parser.add_argument("--copies", type=int, default=300)
    arguments = parser.parse_args()
    print(f"| Dataset | Test images | {' | '.join(CONVERSIONS)} |")
    for source in arguments.datasets:
        cells = [f"{fraction:.2%}" for fraction in measure_dataset(source, arguments.copies)]
        print(f"| {source} | {' | '.join(cells)} |", flush=True)
    measure_matching()


if __name__ == "__main__":
    main()
