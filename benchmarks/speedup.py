"""The speedup of structured pruning, in this package and in ONNX Runtime.

    python benchmarks/speedup.py PRUNED [--dense WEIGHTS] [--data DATA] [--score]

Rounds are interleaved, on the same images, and the best one counts. In batches, ONNX Runtime
gets its fastest configuration: one call for all images, or calls of one or of four on each core.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

import paddle_vit as pv
from paddle_vit.threads import map_parallel

ROUNDS = 7
TOKENS_PER_BATCH = 4096
Runner = Callable[[np.ndarray], object]


def create_onnx_runner(path: Path, threads: int) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # An idle session would otherwise keep a core busy during the next measurement.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(path), options)
    return lambda pixels: session.run(None, {"pixels": pixels})


def run_per_image(runner: Runner, pixels: np.ndarray) -> None:
    for image in pixels:
        runner(image[None])


def export_onnx_files(classifier: pv.Classifier, data: pv.Data, directory: Path) -> dict[str, Path]:
    paths = {"fp32": directory / "fp32.onnx", "int8": directory / "int8.onnx"}
    if not paths["int8"].exists():
        pv.export_model(classifier, paths["fp32"], "onnx")
        pv.export_model(classifier, paths["int8"], "onnx", int8=True, data=data)
    return paths


def compare_models(
    models: dict[str, pv.Classifier], data: pv.Data, directory: Path, score: bool
) -> None:
    count = min(len(data.test), TOKENS_PER_BATCH // models["dense"].spec.patch ** 2)
    jobs: list[tuple[tuple[str, str], Callable[[], object]]] = []
    for name, classifier in models.items():
        pixels = data.test.limited(count).load_pixels(classifier.spec.rule)
        runtimes: dict[str, Runner] = {"paddle_vit": classifier.logits}
        for kind, path in export_onnx_files(classifier, data, directory / name).items():
            runtimes[f"ONNX Runtime {kind}"] = create_onnx_runner(path, classifier.threads)
            on_one_core = create_onnx_runner(path, 1)
            for size in (1, 4):
                parts = np.array_split(pixels, max(1, count // size))
                job = functools.partial(map_parallel, on_one_core, parts, classifier.threads)
                jobs.append(((f"ONNX Runtime {kind}, batches", name), job))
            if score:
                print(f"{name}, ONNX Runtime {kind}: top-1 {pv.load(path).evaluate(data).top1:.2%}")
        for runtime, runner in runtimes.items():
            singly = functools.partial(run_per_image, runner, pixels)
            jobs.append(((f"{runtime}, batches", name), functools.partial(runner, pixels)))
            jobs.append(((f"{runtime}, one image", name), singly))
    jobs.sort(key=lambda job: job[0])
    best = {key: 0.0 for key, _ in jobs}
    for _ in range(ROUNDS):
        for key, job in jobs:
            started = time.perf_counter()
            job()
            best[key] = max(best[key], count / (time.perf_counter() - started))
    print(f"{'images/s':30}{'dense':>8}{'pruned':>8}")
    for runtime in dict.fromkeys(runtime for runtime, _ in best):
        dense, pruned = best[runtime, "dense"], best[runtime, "pruned"]
        print(f"{runtime:30}{dense:8.0f}{pruned:8.0f}{pruned / dense:7.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pruned", help="the result of prune --speedup")
    parser.add_argument("--dense", help="the model before pruning (default: the shipped weights)")
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--score", action="store_true", help="also score the ONNX files")
    parser.add_argument("--exports", type=Path, help="keep the ONNX files here, or reuse them")
    options = parser.parse_args()
    models = {"dense": pv.load(options.dense), "pruned": pv.load(options.pruned)}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.exports or Path(temporary_directory)
        compare_models(models, pv.load_dataset(options.data), directory, options.score)


if __name__ == "__main__":
    main()
