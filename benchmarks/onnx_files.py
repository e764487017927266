"""Time exported ONNX files against each other in ONNX Runtime, on one thread.

`python benchmarks/onnx_files.py BASELINE.onnx OTHER.onnx [...]`, with nothing else running.
"""

import argparse
import platform
import re
import time
from pathlib import Path

import numpy as np
import onnxruntime

BATCH_SIZES = 1, 32


def get_cpu_name() -> str:
    """Return the CPU's model name."""
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()


def measure_latencies(paths: list[Path], batch_size: int, duration: float) -> np.ndarray:
    """Run the files interleaved, so that a change in machine load affects all of them equally.

    Args:
        paths: The ONNX files.
        batch_size: The number of random images per call.
        duration: The measurement time per file, in seconds.

    Returns:
        The seconds per call, [rounds, files].
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    calls = []
    for path in paths:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        (declared,) = session.get_inputs()
        rng, shape = np.random.default_rng(0), (batch_size, *declared.shape[1:])
        if declared.type == "tensor(uint8)":
            feeds = {declared.name: rng.integers(256, size=shape, dtype=np.uint8)}
        else:
            feeds = {declared.name: rng.standard_normal(shape, np.float32)}
        for _ in range(2):  # warm-up: the first calls allocate memory
            session.run(None, feeds)
        calls.append((session, feeds))
    rounds: list[np.ndarray] = []
    rng, deadline = np.random.default_rng(0), time.perf_counter() + duration * len(paths)
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append(np.empty(len(paths)))
        for index in rng.permutation(len(paths)):
            session, feeds = calls[index]
            start = time.perf_counter()
            session.run(None, feeds)
            rounds[-1][index] = time.perf_counter() - start
    return np.array(rounds)


def main() -> None:
    """Print each file's throughput, and its speedup over the first file, as a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, help="ONNX files; the first is the baseline")
    parser.add_argument("--seconds", type=float, default=5, help="per file and batch size")
    arguments = parser.parse_args()
    print(f"{get_cpu_name()}, ONNX Runtime {onnxruntime.__version__}, 1 thread\n")
    print("| File | Batch size | Images/s | Speedup | Quartiles |\n" + "| --- " * 5 + "|")
    for batch_size in BATCH_SIZES:
        latencies = measure_latencies(arguments.paths, batch_size, arguments.seconds)
        for path, seconds in zip(arguments.paths, latencies.T):
            low, median, high = np.percentile(latencies[:, 0] / seconds, [25, 50, 75])
            print(
                f"| {path.name} | {batch_size} | {batch_size / np.median(seconds):,.0f} "
                f"| {median:.3f} | {low:.3f} to {high:.3f} |"
            )


if __name__ == "__main__":
    main()
