"""The pruning report: a model's accuracy, size and speed, before and after pruning."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paddle_vit.data.dataset import Data
from paddle_vit.errors import UserError
from paddle_vit.fileio import copy_new_files
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.predictions import format_accuracy
from paddle_vit.pruning.pruner import Pruner, get_masks
from paddle_vit.pruning.search import estimate_cost, format_architecture
from paddle_vit.runtime.engine import run_forward
from paddle_vit.training.state import FINISHED_FILE

_PACKED_FILE, _REPORT_FILE = "finished.packed", "report.json"
_MASKS_FILE, _CURVE_FILE = "masks.png", "sparsity.png"
_TIMING_ROUNDS = 5
_TIMING_COST = 4e10  # multiplications per thread and round: a few tenths of a second


@dataclasses.dataclass
class PruneReport:
    """The result of `prune`.

    Attributes:
        classifier: The pruned model.
        layers: The sparsity of each masked layer, from 0 to 1, by state-dict key.
        before: The original model's metrics; docs/pruning.md lists the keys.
        after: The pruned model's metrics, with the same keys.
        split_name: The split that both models were evaluated on, or None without data.
    """

    classifier: Classifier
    layers: dict[str, float]
    before: dict[str, Any]
    after: dict[str, Any]
    split_name: str | None

    @property
    def speedup(self) -> float | None:
        """The throughput ratio measured on this machine, or None without structured pruning."""
        before, after = self.before["images_per_second"], self.after["images_per_second"]
        return after / before if before else None

    def to_dict(self) -> dict[str, Any]:
        """Return report.json: `before`, `after`, `layers`, `speedup` and `split`."""
        metrics = {"before": self.before, "after": self.after}
        return {**metrics, "layers": self.layers, "speedup": self.speedup, "split": self.split_name}

    def __repr__(self) -> str:
        lines = [f"{sparsity:7.1%}  {key}" for key, sparsity in self.layers.items()]
        lines.append(f"before: {self._format_metrics(self.before)}")
        lines.append(f"after:  {self._format_metrics(self.after)}")
        image_count, excluded_count = self.after["images"], self.after["left_out"]
        images = f"{self.split_name} images"
        if image_count:
            suffix = f"; {excluded_count:,} excluded as training images" if excluded_count else ""
            lines.append(f"Both scores are of the same {image_count:,} {images}{suffix}.")
        elif excluded_count:
            lines.append(f"No score: the model has trained on all {excluded_count:,} {images}.")
        if self.after["packed"]:
            lines.append("Part of the size reduction is from 16-bit values. Masks give no speedup.")
        if self.speedup:
            lines.append(f"{self.speedup:.2f} times as fast, as measured here.")
        return "\n".join(lines)

    def _format_metrics(self, metrics: dict[str, Any]) -> str:
        parts = [f"sparsity {metrics['sparsity']:.1%}"] if self.layers else []
        if metrics["images"]:
            class_count = len(self.classifier.classes)
            parts.append(format_accuracy(metrics["top1"], metrics["top5"], class_count))
        file_format = "packed" if metrics["packed"] else ".pdparams"
        parts.append(f"{metrics['bytes']:,} bytes as {file_format}")
        if self.speedup:
            parts.append(f"{metrics['images_per_second']:,.0f} images/s\n{'':8}{metrics['shape']}")
        return ", ".join(parts)


def create_report(
    dense: Classifier,
    pruned: Classifier,
    data: Data | None,
    layers: Sequence[str] | None,
    measure_speed: bool,
) -> PruneReport:
    """Compare the two models, on the test images that neither has trained on."""
    has_masks = bool(get_masks(pruned.model))
    before = _measure_size(dense, layers, packed=False)
    after = _measure_size(pruned, layers, packed=has_masks)
    if data is not None:
        split = pruned.exclude_training_images(data.test)
        for metrics, classifier in ((before, dense), (after, pruned)):
            metrics |= {"images": len(split), "left_out": len(data.test) - len(split)}
            if len(split):
                evaluation = classifier.evaluate_split(
                    split.with_labels(dense.map_labels(data, split))
                )
                metrics |= {"top1": evaluation.top1, "top5": evaluation.top5}
    if measure_speed:
        before["images_per_second"], after["images_per_second"] = _measure_throughput(dense, pruned)
    layer_sparsities = Pruner(pruned.model, layers).report() if has_masks else {}
    return PruneReport(pruned, layer_sparsities, before, after, data.split_name if data else None)


def _measure_size(
    classifier: Classifier, layers: Sequence[str] | None, packed: bool
) -> dict[str, Any]:
    """Return a model's size metrics, with placeholders for its accuracy and throughput."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model"
        classifier.save(path, packed)
        byte_count = path.stat().st_size
    spec = classifier.spec
    return {
        "shape": format_architecture(spec) if spec.model == "vit" else None,
        "parameters": sum(int(parameter.size) for parameter in classifier.model.parameters()),
        "sparsity": Pruner(classifier.model, layers).sparsity,
        "bytes": byte_count,
        "packed": packed,
        **dict.fromkeys(("images", "left_out"), 0),
        **dict.fromkeys(("top1", "top5", "images_per_second")),
    }


def _measure_throughput(dense: Classifier, pruned: Classifier) -> list[float]:
    """Return each model's images per second in a batch: the best of several interleaved rounds."""
    count = dense.threads * int(np.clip(_TIMING_COST / estimate_cost(dense.spec), 1, 64))
    rng, classifiers, throughputs = np.random.default_rng(0), (dense, pruned), [0.0, 0.0]
    batches = [rng.standard_normal((count, *c.spec.input_shape), np.float32) for c in classifiers]
    for _ in range(_TIMING_ROUNDS):
        for index, (classifier, batch) in enumerate(zip(classifiers, batches)):
            start_time = time.perf_counter()
            run_forward(classifier.model, batch, dense.threads)
            throughputs[index] = max(throughputs[index], count / (time.perf_counter() - start_time))
    return throughputs


def check_report_paths(directory: Path) -> None:
    """Raise `UserError` if `write_report` would overwrite a file in `directory`."""
    for name in (_PACKED_FILE, _MASKS_FILE, _REPORT_FILE, _CURVE_FILE):
        if (directory / name).exists():
            raise UserError(f"{directory} already holds a {name}: move it, or choose another --out")


def write_report(report: PruneReport, curve: dict[float, float], directory: Path) -> None:
    """Write the pruned weights, report.json and the figures into `directory`: all or none."""
    from paddle_vit import plots  # matplotlib is slow to import

    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        report.classifier.save(staging / FINISHED_FILE)
        report.classifier.save(staging / _PACKED_FILE, packed=True)
        (staging / _REPORT_FILE).write_text(json.dumps(report.to_dict(), indent=1), "ascii")
        if masks := get_masks(report.classifier.model):
            plots.save(plots.masks(masks), staging / _MASKS_FILE)
        if curve:
            plots.save(plots.sparsity_curve({"without retraining": curve}), staging / _CURVE_FILE)
        copy_new_files({directory / path.name: path for path in sorted(staging.iterdir())})
