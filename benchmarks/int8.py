"""An int8 export against its float one: top-1, agreement, speed and size.

`python benchmarks/int8.py [--weights PATH] [--data PATH] [--limit N]`, with nothing else running.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import paddle_vit as pv

SECONDS = 0.5


def measure_throughput(classifier: pv.Classifier, pixels: np.ndarray) -> float:
    """Images per second, over `SECONDS`."""
    start, image_count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        image_count += len(classifier.logits(pixels))
    return image_count / (time.perf_counter() - start)


def main(weights: str | None, source: str, limit: int | None, directory: Path) -> None:
    original, data = pv.load(weights), pv.load_dataset(source)
    paths = {
        "fp32": pv.export_model(original, directory / "fp32.onnx", "onnx"),
        "int8": pv.export_model(original, directory / "int8.onnx", "onnx", int8=True, data=data),
    }
    models = {name: pv.load(path) for name, path in paths.items()}
    pixels = data.test.limited(8).load_pixels(original.spec.rule)
    # The rounds are interleaved, so that both see the same system load.
    speeds = np.median(
        [[measure_throughput(model, pixels) for model in models.values()] for _ in range(5)], 0
    )
    scores = [model.evaluate(data, limit) for model in models.values()]
    print(f"| {scores[0].images:,} images | Top-1 | Images/s | MB |\n" + "| --- " * 4 + "|")
    for (name, path), score, rate in zip(paths.items(), scores, speeds):
        print(f"| {name} | {score.top1:.2%} | {rate:.0f} | {path.stat().st_size / 1e6:.1f} |")
    agreement = np.mean(scores[0].predicted == scores[1].predicted)
    print(f"{speeds[1] / speeds[0]:.2f}x as fast; the same class for {agreement:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights")
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(arguments.weights, arguments.data, arguments.limit, Path(temporary_directory))
