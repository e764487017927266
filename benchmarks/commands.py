"""Each command and its Python API call, on a small and a ten times larger input.

`python benchmarks/commands.py [NAME...]`, with nothing else running. Needs Linux or macOS.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from speed import measure_process

# The API call is timed as in a notebook: Paddle is imported already.
API_SCRIPT = """
import sys, time, paddle, paddle_vit as pv
source, start = sys.argv[1], time.perf_counter()
{}
print(time.perf_counter() - start)
"""
SETUP_SCRIPT = """
import paddle_vit as pv
small = pv.get_recipe("fast", hidden=120, mlp_hidden=120, epochs=1, limit=100)
pv.fit(small, "400-files", "small").classifier.save("0.6M-parameters")
pv.load().save("6.3M-parameters")
"""
FILES, WEIGHTS = ("400-files", "4000-files"), ("0.6M-parameters", "6.3M-parameters")
# name: (inputs, the command's arguments before the input, its API call)
JOBS = {
    "inspect": (FILES, "--weights shipped --data", "pv.inspect(source, 'shipped')"),
    "train": (
        FILES,
        "--recipe fast --epochs 1 --batch-size 128 --out out --data",
        "pv.fit(pv.get_recipe('fast', epochs=1, batch_size=128), source, 'out')",
    ),
    "evaluate": (
        FILES,
        "--data",
        "pv.load().evaluate(pv.load_dataset(source, whole=True))",
    ),
    "evaluate --per-class": (
        FILES,
        "--mistakes out/a.png --confusion out/b.png --csv out/c.csv --data",
        "result = pv.load().evaluate(pv.load_dataset(source, whole=True)); "
        "pv.plots.save(pv.plots.mistakes(result), 'out/a.png'); "
        "pv.plots.save(pv.plots.confusion(result), 'out/b.png'); result.to_csv('out/c.csv')",
    ),
    "predict": (FILES, "", "pv.load().predict(source)"),
    "prune": (
        WEIGHTS,
        "--bank-size 32 --data 400-files --out out --weights",
        "pv.prune(pv.load(source), 0.5, 32, data=pv.load_dataset('400-files'), out='out')",
    ),
    "prune --speedup 2": (
        WEIGHTS,
        "--epochs 1 --data 400-files --out out --weights",
        "pv.prune(pv.load(source), speedup=2, epochs=1, data=pv.load_dataset('400-files'), "
        "out='out')",
    ),
    **{
        f"export --format {kind}": (
            WEIGHTS,
            "--out out/model --weights",
            f"pv.export_model(pv.load(source), 'out/model', '{kind}')",
        )
        for kind in ("paddle", "onnx", "packed")
    },
    "export --format onnx --int8": (
        WEIGHTS,
        "--data 400-files --out out/model --weights",
        "pv.export_model(pv.load(source), 'out/model', 'onnx', int8=True, "
        "data=pv.load_dataset('400-files'))",
    ),
}


def write_inputs() -> None:
    """Smooth random JPEG files of 160x120 pixels, in directories named as the shipped classes."""
    classes = measure_process("-c", "import paddle_vit as pv; print(*pv.load().classes)")[
        2
    ].decode()
    rng = np.random.default_rng(0)
    for name in FILES:
        for index, label in enumerate(np.resize(classes.split(), int(name.split("-")[0]))):
            Path(name, label).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8))
            image.resize((160, 120)).save(Path(name, label, f"{index}.jpg"))
    measure_process("-c", SETUP_SCRIPT)


def measure_without_outputs(*arguments: str) -> tuple[float, float, bytes]:
    shutil.rmtree("out", ignore_errors=True)
    return measure_process(*arguments)


def main(selected: list[str]) -> None:
    write_inputs()
    print("| Command | Small / large input | Whole command, s | Python API, s | Peak memory, GB |")
    print("| --- " * 5 + "|")
    for name, (inputs, options, api_call) in JOBS.items():
        if selected and name.split()[0] not in selected:
            continue
        runs = [
            measure_without_outputs("-m", "paddle_vit", *f"{name} {options}".split(), x)
            for x in inputs
        ]
        api_seconds = [
            float(measure_without_outputs("-c", API_SCRIPT.format(api_call), x)[2]) for x in inputs
        ]
        measurements = [run[0] for run in runs], api_seconds, [run[1] for run in runs]
        cells = [f"{small:.1f} / {large:.1f}" for small, large in measurements]
        sizes = f"{inputs[0].split('-')[0]} / {inputs[1].replace('-', ' ')}"
        print(f"| `{name}` | {sizes} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        main(sys.argv[1:])
