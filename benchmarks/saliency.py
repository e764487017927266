"""An occlusion test of `classifier.attention`: its most salient patches against others.

python benchmarks/saliency.py WEIGHTS DATA [IMAGES]
"""

import sys

import numpy as np

import paddle_vit as pv

OCCLUDED_FRACTION = 0.2


def occlude_patches(classifier: pv.Classifier, pixels: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return each image with its most salient patches set to the mean color."""
    ranks = (-maps.reshape(len(maps), -1)).argsort(axis=1).argsort(axis=1).reshape(maps.shape)
    size = classifier.spec.patch_size
    is_occluded = (
        (ranks < OCCLUDED_FRACTION * maps[0].size).repeat(size, axis=1).repeat(size, axis=2)
    )
    color = np.multiply(classifier.spec.mean, 255).astype(np.uint8)
    return np.where(is_occluded[..., None], color, pixels)


def main(weights: str, data: str, count: str = "60") -> None:
    classifier = pv.load(weights)
    pixels = pv.load_dataset(data).test.limited(int(count)).load_pixels(classifier.spec.rule)
    maps = np.stack([classifier.attention(image) for image in pixels])
    predicted = classifier.logits(pixels).argmax(axis=1)
    trials = {
        "none": pixels,
        "random": occlude_patches(classifier, pixels, np.random.default_rng(0).random(maps.shape)),
        "another image's": occlude_patches(
            classifier, pixels, np.roll(maps, len(maps) // 2, axis=0)
        ),
        "most salient": occlude_patches(classifier, pixels, maps),
    }
    print("| Patches occluded | Probability of the predicted class | Predictions changed |")
    print("| --- | --- | --- |")
    for name, images in trials.items():
        logits = classifier.logits(images)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        probability = (
            exponentials[np.arange(len(exponentials)), predicted] / exponentials.sum(axis=1)
        ).mean()
        print(f"| {name} | {probability:.1%} | {(logits.argmax(axis=1) != predicted).mean():.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
