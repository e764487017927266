"""Draws the README's figures, one from its table: `python benchmarks/readme_figures.py`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

import paddle_vit as pv

ROOT = Path(__file__).resolve().parent.parent
ROW = re.compile(r"^\| ([^,|]+).* \| ([\d.]+)% \| \D*(\d+) (minutes|days).* \| (.+) \|$", re.M)
TICKS = {10: "10 min", 60: "1 hour", 1440: "1 day", 10080: "1 week"}


def draw_prediction() -> None:
    classifier, images = pv.load(), pv.load_dataset("cifar100").test.limited(2).images
    figure = pv.plots.predictions(classifier, classifier.predict(images, top=3))
    pv.plots.save(figure, ROOT / "docs" / "prediction.png")


def draw_accuracy() -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes, starts = figure.subplots(), {}
    for name, top1, time, unit, start in ROW.findall((ROOT / "README.md").read_text("utf-8")):
        point = int(time) * (1440 if unit == "days" else 1), float(top1)
        starts.setdefault(start, []).append(point)
        side, gap = ("right", -8) if unit == "days" else ("left", 8)
        style = {"textcoords": "offset points", "ha": side, "va": "center"}
        axes.annotate(name.replace("`", ""), point, (gap, 0), **style)
    for start, points in starts.items():
        axes.scatter(*zip(*points), s=60, label=f"starts from {start}", zorder=2)
    axes.set(xscale="log", xlabel="training time on two CPU cores", ylabel="CIFAR-100 top-1, %")
    axes.set(xlim=(6, 25000), ylim=(45, 95))
    axes.set_xticks(list(TICKS), list(TICKS.values()))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / "docs" / "accuracy.png", dpi=100)


if __name__ == "__main__":
    draw_prediction()
    draw_accuracy()
