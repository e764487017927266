"""Training and inference throughput of this installation against another release.

    python benchmarks/releases.py OTHER_PYTHON [--seconds N] [--tasks NAME...]

OTHER_PYTHON is an interpreter with the other release installed. Both use only the public API.
A shared machine's speed drifts within seconds, so the two alternate after every short epoch or
`predict` call, and the result is the median ratio of those pairs. Run nothing else meanwhile.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

import paddle_vit as pv

WARM_UP_ROUNDS = 2


def create_pixels(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)


def run_training(recipe_name: str, image_count: int, end_round: Callable[[int], None]) -> None:
    train = pv.Split(create_pixels(image_count), np.arange(image_count) % 10)
    data = pv.Data(train, pv.Split(255 - train.images[:2], train.labels[:2]), tuple("0123456789"))
    recipe = pv.get_recipe(recipe_name, epochs=1000, batch_size=64, min_batches=1)
    with tempfile.TemporaryDirectory() as directory:
        pv.fit(recipe, data, directory, on_epoch=lambda _: end_round(image_count))


def run_prediction(image_count: int, end_round: Callable[[int], None]) -> None:
    classifier, pixels = pv.load(), create_pixels(image_count)
    while True:
        end_round(len(classifier.predict(pixels)))


TASKS = {
    "train-fast": functools.partial(run_training, "fast", 32),
    "train-demo": functools.partial(run_training, "demo", 128),
    "predict-batch": functools.partial(run_prediction, 32),
    "predict-one": functools.partial(run_prediction, 1),
}


def run_worker(task: str) -> None:
    """Print the images per second of each round, then wait for a line on stdin."""
    start = time.perf_counter()

    def end_round(image_count: int) -> None:
        nonlocal start
        print(image_count / (time.perf_counter() - start), flush=True)
        if not sys.stdin.readline():
            sys.exit()
        start = time.perf_counter()

    TASKS[task](end_round)


def measure_task(task: str, other_python: str, seconds: float) -> np.ndarray:
    """Return images per second, [rounds, 2]: the other release, then this one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # -I keeps PYTHONPATH from giving the other interpreter this checkout.
    commands = [other_python, "-I"], [sys.executable]
    workers = [subprocess.Popen([*c, __file__, "--worker", task], **pipes) for c in commands]
    for worker in workers:
        worker.stdout.readline()
    rounds, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline and len(rounds) < 990:
        rates = [0.0, 0.0]
        for side in (0, 1) if len(rounds) % 2 else (1, 0):
            time.sleep(0.01)  # the other worker's OpenMP threads may still be spinning
            workers[side].stdin.write(b"\n")
            workers[side].stdin.flush()
            rates[side] = float(workers[side].stdout.readline())
        rounds.append(rates)
    for worker in workers:
        worker.communicate()
    return np.array(rounds[WARM_UP_ROUNDS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other_python")
    parser.add_argument("--seconds", type=float, default=30, help="per task")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    print("| Images/s | Other | This | Ratio | Pairs |\n" + "| --- " * 5 + "|")
    for task in arguments.tasks:
        other, this = measure_task(task, arguments.other_python, arguments.seconds).T
        rates = f"{np.median(other):.1f} | {np.median(this):.1f}"
        print(f"| {task} | {rates} | {np.median(this / other):.3f} | {len(this)} |", flush=True)


if __name__ == "__main__":
    run_worker(sys.argv[2]) if sys.argv[1:2] == ["--worker"] else main()
