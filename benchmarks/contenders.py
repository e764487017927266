"""One contender of benchmarks/speed.py, in a process of its own so that none affects another.

`contenders.py NAME MODEL DIRECTORY` reads `train`, `evaluate` or `one` from stdin, and prints
images per second. Each trains with Adam and no dropout.
"""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

CLASSES, WIDTH = 100, 384
# (one training step, the logits of the first n images)
Contender = tuple[Callable[[], Any] | None, Callable[[int], Any]]


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    shape: dict[str, int]

    @functools.cached_property
    def pixels(self) -> np.ndarray:
        size = self.shape["img_size"]
        return np.random.default_rng(0).integers(256, size=(self.batch, size, size, 3), dtype="u1")

    @functools.cached_property
    def images(self) -> np.ndarray:
        return np.ascontiguousarray(self.pixels.transpose(0, 3, 1, 2) / 64 - 2, np.float32)

    @property
    def labels(self) -> np.ndarray:
        return np.arange(self.batch) % CLASSES

    def create_classifier(self) -> Any:
        import paddle_vit as pv
        from paddle_vit.models.builder import build_model
        from paddle_vit.models.spec import ModelSpec

        spec = ModelSpec(tuple(map(str, range(CLASSES))), (0.5,) * 3, (0.25,) * 3, **self.shape)
        model = build_model(spec)
        model.eval()
        return pv.Classifier(model, spec)


_FIELDS = "img_size", "patch", "num_layers", "mlp_hidden", "head"
WORKLOADS = {
    "tutorial": Workload(128, dict(zip(_FIELDS, (32, 8, 7, 384, 12)))),
    "vit-s": Workload(32, dict(zip(_FIELDS, (224, 14, 12, 1536, 6)))),
}


def create_plain_paddle(workload: Workload) -> Contender:
    """An ordinary Paddle loop with default settings."""
    import paddle

    model = workload.create_classifier().model
    images, labels = map(paddle.to_tensor, (workload.images, workload.labels))
    adam = paddle.optimizer.Adam(1e-3, parameters=model.parameters())

    def train() -> None:
        paddle.nn.functional.cross_entropy(model(images), labels).backward()
        adam.step()
        adam.clear_grad()

    return train, paddle.no_grad()(lambda count: model(images[:count]))


def create_paddle_vit(workload: Workload, bf16: bool, modified: bool = False) -> Contender:
    """`modified`: every block gets another activation and an added layer."""
    import paddle
    from paddle import nn

    from paddle_vit.runtime.engine import Engine

    class Loss(nn.Layer):
        def __init__(self, model: nn.Layer) -> None:
            super().__init__()
            self.model = model

        def forward(self, images: paddle.Tensor, labels: paddle.Tensor) -> Any:
            loss = nn.functional.cross_entropy(self.model(images), labels, reduction="sum")
            return loss, paddle.zeros([])

    classifier = workload.create_classifier()
    for block in classifier.model.encoder if modified else ():
        block.mlp.act = nn.Sequential(nn.ReLU(), nn.LayerNorm(workload.shape["mlp_hidden"]))
    engine = Engine(Loss(classifier.model), bf16=bf16)
    adam = paddle.optimizer.Adam(1e-3, parameters=classifier.model.parameters())

    def train() -> None:
        engine.backward({"images": workload.images, "labels": workload.labels}, workload.batch, [0])
        engine.map_parallel(lambda optimizer: optimizer.step(), [adam])  # as `fit` does

    return train, lambda count: classifier.logits(workload.pixels[:count])


def export_onnx_files(workload: Workload, directory: Path) -> None:
    """The files that `create_onnx_runtime` loads."""
    import paddle_vit as pv

    classifier = workload.create_classifier()
    split = pv.Split(workload.pixels, workload.labels)
    data = pv.Data(split, split, classifier.classes)
    pv.export_model(classifier, directory / "fp32.onnx", "onnx")
    pv.export_model(classifier, directory / "int8.onnx", "onnx", int8=True, data=data)


def create_onnx_runtime(workload: Workload, path: Path, batch: int, per_core: bool) -> Contender:
    """`per_core`: one single-threaded call per core, instead of one call on all cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1 if per_core else os.cpu_count()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    for_each = ThreadPoolExecutor(os.cpu_count()).map if per_core else map

    def infer(count: int) -> Any:
        parts = np.array_split(workload.pixels[:count], max(1, count // batch))
        return list(for_each(lambda pixels: session.run(None, {"pixels": pixels}), parts))

    return None, infer


def create_pytorch(
    workload: Workload, bf16: bool, micro_batch: int, options: set[str]
) -> Contender:
    """The same network. Options: `sdpa` for fused attention, `compile` for `torch.compile`."""
    import torch
    from torch import nn

    size, patch, depth, mlp_hidden, heads = workload.shape.values()

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
            self.out = nn.Linear(WIDTH, WIDTH)
            units = nn.Linear(WIDTH, mlp_hidden), nn.GELU(), nn.Linear(mlp_hidden, WIDTH)
            self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *units)

        def forward(self, x: Any) -> Any:
            query, key, value = self.qkv(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            if "sdpa" in options:
                head_outputs = nn.functional.scaled_dot_product_attention(query, key, value)
            else:
                head_outputs = (query * WIDTH**-0.5 @ key.mT).softmax(-1) @ value
            x = x + self.out(head_outputs.transpose(1, 2).flatten(2))
            return x + self.mlp(x)

    blocks = [Block() for _ in range(depth)]
    for block in blocks if "compile" in options else ():
        block.compile(dynamic=False)
    embed, encoder = nn.Conv2d(3, WIDTH, size // patch, size // patch), nn.Sequential(*blocks)
    classifier_head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))
    class_token, positions = (nn.Parameter(torch.randn(1, n, WIDTH)) for n in (1, patch**2 + 1))
    weights = [
        class_token,
        positions,
        *nn.ModuleList([embed, encoder, classifier_head]).parameters(),
    ]
    adam = torch.optim.Adam(weights, 1e-3, fused=True)
    images, labels = map(torch.from_numpy, (workload.images, workload.labels))

    def forward(x: Any) -> Any:
        tokens = torch.cat([class_token.expand(len(x), -1, -1), embed(x).flatten(2).mT], 1)
        return classifier_head(encoder(tokens + positions)[:, 0])

    def train() -> None:
        with torch.autocast("cpu", enabled=bf16):  # around all, so that weights are cast once
            for x, y in zip(images.split(micro_batch), labels.split(micro_batch)):
                nn.functional.cross_entropy(forward(x), y).backward()
        adam.step()
        adam.zero_grad()

    infer = torch.inference_mode()(lambda n: [forward(x) for x in images[:n].split(micro_batch)])
    return train, infer


def create_contender(name: str, workload: Workload, directory: Path) -> Contender:
    """Parse a name: `package-bf16`, `onnx-int8-4-percore` or `torch-bf16-16-sdpa-compile`."""
    kind, precision, *rest = name.split("-")
    if kind == "onnx":
        return create_onnx_runtime(
            workload, directory / f"{precision}.onnx", int(rest[0]), "percore" in rest
        )
    if kind == "torch":
        return create_pytorch(workload, precision == "bf16", int(rest[0]), set(rest))
    if kind == "plain":
        return create_plain_paddle(workload)
    return create_paddle_vit(workload, precision == "bf16", "modified" in rest)


def main(name: str, model: str, directory: str) -> None:
    workload = WORKLOADS[model]
    if name == "export":
        return export_onnx_files(workload, Path(directory))
    train, infer = create_contender(name, workload, Path(directory))
    tasks = {
        "train": (train, workload.batch, 1),
        "evaluate": (lambda: infer(workload.batch), workload.batch, 1),
        "one": (lambda: infer(1), 1, workload.batch // 4),
    }
    for line in sys.stdin:
        function, images, repeats = tasks[line.strip()]
        start = time.perf_counter()
        for _ in range(repeats):
            function()
        print(images * repeats / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
