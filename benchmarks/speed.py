"""The speed tables of docs/speed.md: `python benchmarks/speed.py`, with nothing else running.

Rounds are interleaved. Each figure is the best of its rounds, and a peer's is the best of its
settings. Needs Linux or macOS.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contenders import WORKLOADS
from PIL import Image

SCRIPT = Path(__file__).with_name("contenders.py")
ROWS = {
    "Training, fp32": ("train", "fp32"),
    "Training, bf16": ("train", "bf16"),
    "Evaluation, fp32": ("evaluate", "fp32"),
    "One image, fp32": ("one", "fp32"),
}
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}
# Runs the real loop, and times what it spends waiting for its batches.
DATA_WAIT_SCRIPT = """
import sys, time, paddle_vit as pv
prefetch, waits, steps = pv.Batches.prefetch, [], []
def timed(self, span):
    asked = time.perf_counter()
    for batch in prefetch(self, span):
        waits.append((got := time.perf_counter()) - asked)
        yield batch
        steps.append((asked := time.perf_counter()) - got)
pv.Batches.prefetch = timed
pv.fit(pv.get_recipe("tutorial", epochs=2, limit=640, eval_images=10), "glyphs", sys.argv[1])
print(sum(waits) / sum(steps))
"""


class Worker:
    def __init__(self, name: str, options: argparse.Namespace, directory: Path) -> None:
        python = options.torch_python if name.startswith("torch") else sys.executable
        environment = {**os.environ, **(AVX2 if options.avx2 else {})}
        if name.startswith("other"):
            environment["PYTHONPATH"] = options.against
        command = [python, "-W", "ignore", SCRIPT, name, options.model, directory]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=environment, **pipes)

    def measure_rate(self, task: str, pause: float = 0.1) -> float:
        time.sleep(pause)  # the previous contender's threads may still be spinning
        print(task, file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def list_contenders(task: str, precision: str, options: argparse.Namespace) -> dict[str, list[str]]:
    """Each column's contenders for one row; contenders.py reads their names."""
    quarter = WORKLOADS[options.model].batch // 4
    contenders = {
        "paddle_vit": [f"package-{precision}"],
        "Modified blocks": [f"package-{precision}-modified"],
    }
    if options.against:
        contenders["Other checkout"] = [f"other-{precision}"]
    if options.plain and precision == "fp32":
        contenders["Plain Paddle"] = ["plain-fp32"]
    if options.torch_python:
        eager = f"torch-{precision}-{quarter}" + "-sdpa" * (precision == "fp32")
        contenders["PyTorch"] = [eager]
        if task == "train":
            contenders["PyTorch"].append(f"torch-{precision}-{2 * quarter}-compile")
    if task != "train" and options.onnx:
        configurations = [quarter, "1-percore", "4-percore"] if task == "evaluate" else [quarter]
        for kind in ("fp32", "int8"):
            contenders[f"ONNX Runtime {kind}"] = [
                f"onnx-{kind}-{configuration}" for configuration in configurations
            ]
    return contenders


def measure_contenders(options: argparse.Namespace, directory: Path) -> dict[str, dict[str, float]]:
    """{row: {column: images per second}}"""
    rows = {row: kind for row, kind in ROWS.items() if not (options.avx2 and "bf16" in kind)}
    table = {row: list_contenders(*kind, options) for row, kind in rows.items()}
    names = {name for row in table.values() for names in row.values() for name in names}
    workers = {name: Worker(name, options, directory) for name in names}
    best = {row: dict.fromkeys(table[row], 0.0) for row in table}
    for row in table:
        for round_index in range(options.rounds):
            for column, names in table[row].items():
                if column != "Plain Paddle" or round_index < 2:  # it is slow, and steady once warm
                    rates = [workers[name].measure_rate(rows[row][0]) for name in names]
                    best[row][column] = max(best[row][column], *rates)
    for worker in workers.values():
        worker.process.communicate()
    return best


def print_table(best: dict[str, dict[str, float]]) -> None:
    """Print one line per contender, with paddle_vit's speed against it in brackets."""
    print("| Images/s |", " | ".join(best), "|")
    print("| --- " * (len(best) + 1) + "|")
    for column in dict.fromkeys(column for rates in best.values() for column in rates):
        cells = []
        for rates in best.values():
            rate, own_rate = rates.get(column), rates["paddle_vit"]
            ratio = f" ({own_rate / rate:.2f}x)" if rate and column != "paddle_vit" else ""
            cells.append(f"{rate:.3g}{ratio}" if rate else "")
        print(f"| {column} |", " | ".join(cells), "|")


def measure_gil_fraction(options: argparse.Namespace, directory: Path, seconds: int = 6) -> float:
    """The fraction of each thread's time in a training step for which it holds the GIL."""
    from paddle_vit.threads import get_thread_count

    worker, samples, rate = Worker("package-bf16", options, directory), directory / "samples", 200
    worker.measure_rate("train")
    command = f"py-spy record --gil --nonblocking -f raw -r {rate} -d {seconds}".split()
    command += ["-p", str(worker.process.pid), "-o", str(samples)]
    spy = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while spy.poll() is None:
        worker.measure_rate("train", pause=0)
    worker.process.communicate()
    held = sum(int(line.split()[-1]) for line in samples.read_text(encoding="utf-8").splitlines())
    return held / (rate * seconds) / get_thread_count()


def measure_process(*arguments: object) -> tuple[float, float, bytes]:
    """Seconds, peak GB and output of one Python process."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e9, output


def print_overheads(options: argparse.Namespace, directory: Path) -> None:
    Image.fromarray(WORKLOADS["tutorial"].pixels[0]).resize((640, 480)).save(directory / "one.jpg")
    commands = ("-m", "paddle_vit", "predict", directory / "one.jpg"), ("-c", "import paddle")
    times = [[measure_process(*command)[0] for command in commands] for _ in range(options.rounds)]
    predict, importing = map(min, zip(*times))
    _, peak, waiting = measure_process("-c", DATA_WAIT_SCRIPT, directory / "run")
    print(f"predict one.jpg: {predict - importing:.2f} s beyond import paddle ({importing:.2f} s)")
    print(
        f"waiting for data: {float(waiting):.1%} of a step; peak memory in training: {peak:.2f} GB"
    )
    if shutil.which("py-spy"):
        fraction = measure_gil_fraction(options, directory)
        print(f"a training thread holds the GIL {fraction:.1%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=WORKLOADS, default="tutorial")
    add("--rounds", type=int, default=4, help="the first one warms up")
    add("--torch-python", metavar="PATH", help="a Python with PyTorch")
    add("--against", metavar="DIRECTORY", help="another checkout of this package")
    add("--plain", action="store_true", help="also an ordinary Paddle loop")
    add("--avx2", action="store_true", help="as on a CPU with no more than AVX2")
    add("--overheads", action="store_true", help="start-up, waiting, memory and the GIL instead")
    options = parser.parse_args()
    # ONNX Runtime has no switch that restricts it to AVX2.
    options.onnx = not options.avx2 and importlib.util.find_spec("onnxruntime") is not None
    with tempfile.TemporaryDirectory() as directory:
        if options.overheads:
            return print_overheads(options, Path(directory))
        if options.onnx:
            measure_process(SCRIPT, "export", options.model, directory)
        print_table(measure_contenders(options, Path(directory)))


if __name__ == "__main__":
    main()
