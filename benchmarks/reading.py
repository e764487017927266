"""The overhead of scanning, hashing and splitting small files, relative to decoding them.

    python benchmarks/reading.py [--files 50000] [--keep DIRECTORY]

The files are CIFAR-100's training images as JPEG, in its 100 class directories. Times are CPU
seconds on one thread, the best of two rounds.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import paddle_vit as pv
from paddle_vit.data.image_io import ImageRule

RULE = ImageRule(32)


def write_files(directory: Path, count: int) -> Path:
    directory = directory / str(count)
    if not directory.exists():
        split = pv.load_dataset("cifar100").train.limited(count)
        for index, (image, label) in enumerate(zip(split.images, split.labels)):
            (directory / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / str(label) / f"{index}.jpg")
    return directory


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_stages(directory: Path) -> dict[str, float]:
    listed = pv.load_dataset(directory, whole=True).train

    def decode() -> None:
        pv.Split(listed.images, listed.labels).load_pixels(RULE)

    def find_digest_and_decode() -> None:
        split = pv.load_dataset(directory, whole=True).train
        split.get_digests()
        split.load_pixels(RULE)

    def also_split_by_near_duplicates() -> None:
        data = pv.load_dataset(directory, threads=1)
        data.train.load_pixels(RULE)
        data.test.load_pixels(RULE)

    jobs = decode, find_digest_and_decode, also_split_by_near_duplicates
    rounds = [[measure_seconds(job) for job in jobs] for _ in range(2)]
    return {job.__name__.replace("_", " "): min(times) for job, times in zip(jobs, zip(*rounds))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--keep", type=Path, help="write the files here, or use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        counts = options.files // 10, options.files
        few, many = (
            measure_stages(write_files(options.keep or Path(temporary_directory), n))
            for n in counts
        )
    print(f"| Work | {counts[0]:,} files | {counts[1]:,} files | Growth | Against decoding |")
    for job, seconds in many.items():
        added = seconds / many["decode"] - 1
        growth = seconds / few[job]
        print(f"| {job} | {few[job]:.2f} s | {seconds:.2f} s | {growth:.1f}x | {added:+.0%} |")


if __name__ == "__main__":
    main()
