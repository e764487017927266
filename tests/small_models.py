"""Small models, and reference results in plain Paddle, for the runtime tests."""

import inspect
import sysconfig
import textwrap
import types

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_vit as pv
from paddle_vit.models import vit
from paddle_vit.runtime.onednn import kernels

# Decided by the platform, not by the code under test, so that a broken binding fails the tests.
HAS_ONEDNN = sysconfig.get_platform() in ("linux-x86_64", "win-amd64")
needs_onednn = pytest.mark.skipif(not HAS_ONEDNN, reason="only Paddle's x86 wheels include oneDNN")


def randomize_weights(model):
    rng = np.random.default_rng(0)
    for p in model.parameters():
        noise = rng.standard_normal(p.shape, np.float32) / np.float32(max(5, p.size**0.4))
        p.set_value(p.numpy() + np.abs(noise) if p.ndim == 1 else noise * 2)
    return model


def create_small_vit(model_type=pv.ViT, **overrides):
    shape = {"img_size": 8, "patch": 2, "num_layers": 2, "hidden": 16, "mlp_hidden": 24, "head": 2}
    return randomize_weights(
        model_type(**{**shape, "num_classes": 3, "mlp_dropout": 0, **overrides})
    )


def create_batch(count):
    rng = np.random.default_rng(count)
    images = rng.standard_normal((count, 3, 8, 8), np.float32)
    return {"images": images, "labels": rng.integers(3, size=count)}


class Loss(nn.Layer):
    """An objective that the runtime treats as one of the package's, so that it is replicated."""

    __module__ = "paddle_vit.training.losses"

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        logits = self.model(images)
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return loss, (logits.argmax(1) == labels).sum()


Loss.forward = types.FunctionType(Loss.forward.__code__, {"__name__": Loss.__module__, "nn": nn})


def flatten_gradients(model):
    trainable = [p for p in model.parameters() if not p.stop_gradient]
    return np.concatenate(
        [(p * 0 if p.grad is None else p.grad).numpy().ravel() for p in trainable]
    )


def compute_plain_gradients(model, batch, micro_batches=(slice(None),)):
    model.clear_gradients()
    for rows in micro_batches:
        loss, _ = Loss(model)(**{name: paddle.to_tensor(x[rows]) for name, x in batch.items()})
        (loss / len(batch["labels"])).backward()
    return flatten_gradients(model)


def compute_plain_logits(model, images):
    return model(paddle.to_tensor(images)).numpy()


def rewrite_source(monkeypatch, function, old, new):
    """Simulate an edit of vit.py that a notebook has reloaded."""
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), vars(vit), names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


def record_kernel_calls(monkeypatch):
    """Return a dict that maps each kernel's name to the output shapes of its later calls."""
    calls = {}
    for name in ("activation", "attention", "convolution", "layer_norm", "linear", "patches"):
        kernel = getattr(kernels, name.upper())

        def forward(layer, context, x, out, name=name, original=kernel.forward):
            calls.setdefault(name, []).append(out.shape)
            return original(layer, context, x, out)

        monkeypatch.setattr(kernel, "forward", forward)
    return calls
