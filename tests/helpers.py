"""Small data, small recipes and an independent numpy ViT, shared by the tests."""

import math
import os
import pickle
import subprocess
import sys

import numpy as np
from PIL import Image

import paddle_vit as pv
from paddle_vit.inference.checkpoint import Checkpoint
from paddle_vit.inference.serialization import read_arrays
from paddle_vit.models.builder import build_model, get_weights
from paddle_vit.models.spec import ModelSpec
from paddle_vit.training import trainer

TINY = {"img_size": 8, "patch": 2, "num_layers": 2, "hidden": 16, "mlp_hidden": 24, "head": 2}
COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def create_tiny_recipe(name="tutorial", **changes):
    return pv.get_recipe(name, **{**TINY, "epochs": 2, "batch_size": 16, **changes})


def create_noisy_image(color, shape, rng):
    return (np.array(color) + rng.integers(-30, 30, (*shape, 3))).astype(np.uint8)


def create_color_data(count=48, size=8):
    rng = np.random.default_rng(0)

    def split(n):
        labels = np.arange(n) % 3
        colors = list(COLORS.values())
        return pv.Split(
            np.stack([create_noisy_image(colors[k], (size, size), rng) for k in labels]), labels
        )

    return pv.Data(split(count), split(15), tuple(COLORS), "colours")


def write_image_directory(directory, counts, suffix=".png"):
    rng = np.random.default_rng(0)
    for (name, count), color in zip(counts.items(), COLORS.values()):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(create_noisy_image(color, (12, 16), rng)).save(
                directory / name / f"{index}{suffix}"
            )
    return directory


def create_random_checkpoint(seed=0, classes=tuple(COLORS), **changes):
    spec = ModelSpec(classes, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3), **{**TINY, **changes})
    rng = np.random.default_rng(seed)
    weights = {
        key: np.float32(rng.normal(0, 0.2, w.shape) + (w.ndim == 1) * w)
        for key, w in get_weights(build_model(spec)).items()
    }
    return Checkpoint(spec, {k: np.abs(w) if "variance" in k else w for k, w in weights.items()})


def create_random_classifier(**changes):
    return pv.Classifier.from_checkpoint(create_random_checkpoint(**changes))


def create_random_pixels(count, size=8, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (read_arrays(f / "finished.pdparams")[0] for f in (first, second))
    assert first.keys() == second.keys()
    for key in first:
        np.testing.assert_allclose(first[key], second[key], rtol=0, atol=tolerance, err_msg=key)


def run_at_step(monkeypatch, step, action):
    original = trainer.Trainer.train_one_step

    def run_step(self, batch):
        if self.state.step == step:
            monkeypatch.setattr(trainer.Trainer, "train_one_step", original)
            action(self)
        return original(self, batch)

    monkeypatch.setattr(trainer.Trainer, "train_one_step", run_step)


def format_options(**fields):
    return [part for key, value in fields.items() for part in (f"--{key}".replace("_", "-"), value)]


def run_python(*arguments, env=None, **options):
    command, env = [sys.executable, *map(str, arguments)], {**os.environ, **(env or {})}
    return subprocess.run(command, capture_output=True, env=env, timeout=200, **options)


class MaliciousPickle:
    """A pickle that would create a directory if `pickle.load` read it."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

    def dumps(self):
        return pickle.dumps({"weight": self})


def compute_reference_logits(weights, images, heads, epsilon=1e-5, scale=None):
    """A ViT in plain numpy loops. It shares no code with the package."""
    w = {key: value.astype(np.float64) for key, value in weights.items()}

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    def compute_logits(image):
        size = math.isqrt(len(w["emb.weight"]) // len(image))
        edges = range(0, image.shape[1], size)
        patches = [image[:, y : y + size, x : x + size].ravel() for y in edges for x in edges]
        tokens = linear(np.array(patches), "emb")
        if "cls_token" in w:
            tokens = np.vstack([w["cls_token"][0], tokens])
        tokens = tokens + w["pos_embedding"][0]
        for block in range(sum(key.endswith("layer1.bias") for key in w)):
            name, head_outputs = f"encoder.{block}", []
            qkv = np.split(linear(norm(tokens, f"{name}.layer1"), f"{name}.msa.qkv"), 3, axis=1)
            for q, k, v in zip(*(np.split(part, heads, axis=1) for part in qkv)):
                exponentials = np.exp(q @ k.T * (scale or tokens.shape[1] ** -0.5))
                head_outputs.append(exponentials / exponentials.sum(1, keepdims=True) @ v)
            tokens = tokens + linear(np.hstack(head_outputs), f"{name}.msa.out")
            hidden = linear(norm(tokens, f"{name}.layer2"), f"{name}.mlp.fc1")
            hidden = hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
            tokens = tokens + linear(hidden, f"{name}.mlp.fc2")
        return linear(norm(tokens[0] if "cls_token" in w else tokens.mean(0), "fc.0"), "fc.1")

    return np.array([compute_logits(image) for image in images])
