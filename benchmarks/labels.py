"""The recall of `inspect` on injected label noise.

`python benchmarks/labels.py DIRECTORY [TRIALS]` changes 5% of the labels at random, in memory, and
counts how many of those are among the 10% of images that it ranks first.
"""

import sys

import numpy as np

import paddle_vit as pv


def measure_recall(data: pv.Data, seed: int) -> float:
    rng, labels, classes = np.random.default_rng(seed), data.train.labels.copy(), len(data.classes)
    corrupted = rng.choice(len(labels), round(0.05 * len(labels)), replace=False)
    labels[corrupted] = (labels[corrupted] + rng.integers(1, classes, len(corrupted))) % classes
    split = data.train.with_labels(labels)
    suspects = pv.inspect(pv.Data(split, split, data.classes)).suspects[: len(labels) // 10]
    suspected, names = {suspect.name for suspect in suspects}, split.names()
    return float(np.mean([names[index] in suspected for index in corrupted]))


if __name__ == "__main__":
    images = pv.load_dataset(sys.argv[1], whole=True)
    recalls = [measure_recall(images, seed) for seed in range(int((sys.argv[2:] or [3])[0]))]
    print(f"{len(images.train):,} images; found", ", ".join(f"{recall:.0%}" for recall in recalls))
