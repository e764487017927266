"""The overrides reproduce the model's own code, also after it is modified."""

import functools
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import nn
from small_models import (
    HAS_ONEDNN,
    Loss,
    compute_plain_gradients,
    compute_plain_logits,
    create_batch,
    create_small_vit,
    flatten_gradients,
    needs_onednn,
    record_kernel_calls,
    rewrite_source,
)

import paddle_vit as pv
from paddle_vit.progress import logger
from paddle_vit.runtime import dispatch, replica, verification
from paddle_vit.runtime.engine import Engine, collect_layer_inputs, run_forward
from paddle_vit.runtime.onednn import binding, kernels
from paddle_vit.runtime.onednn.binding import BF16, FP32

pytestmark = pytest.mark.filterwarnings("error:the fast kernels")
IMAGES = create_batch(5)["images"]


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    """Limit micro-batches to five images, so that two threads share IMAGES."""
    monkeypatch.setattr("paddle_vit.runtime.engine._MAX_TOKEN_VALUES", 5 * 5 * 16)


def assert_matches_plain_logits(model):
    np.testing.assert_allclose(
        run_forward(model, IMAGES, 2), compute_plain_logits(model, IMAGES), atol=2e-5
    )


def double_output(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, functools.wraps(original)(lambda *a, **k: 2 * original(*a, **k))
    )


def mix_tokens(*arguments):
    return arguments[-1] + arguments[-1].mean(1, keepdim=True)


Attention, Block = pv.MultiHeadSelfAttention, pv.TransformerEncoder
MODIFICATIONS = {
    "weights": lambda model, _: model.emb.weight.set_value(model.emb.weight.numpy() * 2),
    "new layer": lambda model, _: setattr(model.encoder[0].mlp, "act", nn.ReLU()),
    "fewer blocks": lambda model, _: setattr(model, "encoder", model.encoder[:1]),
    "scale": lambda model, _: setattr(model.encoder[0].msa, "sqrt_d", 0.5),
    "epsilon": lambda model, _: setattr(model.fc[0], "_epsilon", 1e-3),
    "pool": lambda model, _: setattr(model, "pool", lambda tokens: tokens[:, -1]),
    "no class token": lambda model, _: setattr(model, "is_cls_token", False),
    "encoder hook": lambda model, _: model.encoder.register_forward_post_hook(mix_tokens),
    "block hook": lambda model, _: model.encoder[-1].register_forward_post_hook(mix_tokens),
    "inner hook": lambda model, _: model.encoder[-1].mlp.fc1.register_forward_post_hook(mix_tokens),
    "mixing layer": lambda model, _: setattr(model.encoder[-1].mlp, "act", nn.Softmax(axis=1)),
    "one linear": lambda model, patch: double_output(patch, model.emb, "forward"),
    "Linear": lambda _, patch: double_output(patch, nn.Linear, "forward"),
    "GELU": lambda _, patch: patch.setattr(nn.GELU, "forward", nn.Tanh.forward),
    "Dropout": lambda _, patch: double_output(patch, nn.Dropout, "forward"),
    "attend": lambda _, patch: double_output(patch, Attention, "attend"),
    "block": lambda _, patch: patch.setattr(Block, "forward", lambda s, x: mix_tokens(s.mlp(x))),
    "patches' source": lambda _, patch: rewrite_source(
        patch, pv.Patches.forward, "1, 3, 5", "3, 5, 1"
    ),
    "pool's source": lambda _, patch: rewrite_source(patch, pv.ViT.pool, "[:, 0]", ".max(1)"),
    "block's source": lambda _, patch: rewrite_source(
        patch, Block.forward, "return x", "return x.flip(1)"
    ),
}


@pytest.mark.parametrize("edit", MODIFICATIONS)
def test_a_modification_invalidates_the_cache_and_keeps_the_kernels(monkeypatch, edit):
    model = create_small_vit()
    before = run_forward(model, IMAGES, 2)
    MODIFICATIONS[edit](model, monkeypatch)
    assert np.abs(run_forward(model, IMAGES, 2) - before).max() > 1e-4
    calls = record_kernel_calls(monkeypatch)
    assert_matches_plain_logits(model)
    assert ("layer_norm" in calls) == HAS_ONEDNN


@needs_onednn
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("fault", ["attend", "kernel"])
def test_a_mismatch_warns_and_falls_back_to_paddle(monkeypatch, fault, training):
    model, batch = create_small_vit(), create_batch(5)
    run_forward(model, IMAGES, 2)
    if fault == "attend":
        rewrite_source(monkeypatch, Attention.attend, "softmax(scores, axis=-1)", "sigmoid(scores)")
    else:
        model = create_small_vit()
        double_output(monkeypatch, kernels, "cast_array")
    with pytest.warns(UserWarning, match="its attention runs" if fault == "attend" else "it runs"):
        if training:
            model.fc[1].weight.set_value(np.zeros((16, 3), np.float32))  # zeroes upstream gradients
            Engine(Loss(model), 2).backward(batch, 5, [0])
            np.testing.assert_allclose(
                flatten_gradients(model), compute_plain_gradients(model, batch), atol=2e-5
            )
        else:
            assert_matches_plain_logits(model)


def test_a_patched_paddle_function_disables_the_kernels(monkeypatch):
    model, batch = create_small_vit(), create_batch(5)
    run_forward(model, IMAGES, 2)
    double_output(monkeypatch, nn.functional, "gelu")
    assert_matches_plain_logits(model)
    Engine(Loss(model), 2).backward(batch, 5, [0])
    np.testing.assert_allclose(
        flatten_gradients(model), compute_plain_gradients(model, batch), atol=2e-5
    )


@needs_onednn
def test_a_mismatch_in_only_the_gradient_is_detected(monkeypatch):
    model, batch = create_small_vit(), create_batch(5)
    rewrite_source(monkeypatch, Attention.attend, "matmul(query, key", "matmul(query, key.detach()")
    with pytest.warns(UserWarning, match="its attention"):
        Engine(Loss(model), 2).backward(batch, 5, [0])
    np.testing.assert_allclose(
        flatten_gradients(model), compute_plain_gradients(model, batch), atol=2e-5
    )


@needs_onednn
def test_the_last_block_computes_one_token_also_under_pre_hooks(monkeypatch):
    model = create_small_vit()
    run_forward(model, IMAGES, 1)
    calls = record_kernel_calls(monkeypatch)
    tokens, _, logits = collect_layer_inputs([model.encoder[-1], model.fc[1]], model, IMAGES, 1)
    assert calls["attention"] == [(5, 5, 16), (5, 1, 16)] and tokens.shape == (5, 5, 16)
    np.testing.assert_allclose(logits, compute_plain_logits(model, IMAGES), atol=2e-5)
    assert collect_layer_inputs([model.encoder[-1].mlp], model, IMAGES)[0].shape == (5, 5, 16)
    assert run_forward(model.encoder, tokens).shape == (5, 5, 16)


@pytest.mark.parametrize("edit", [None, "pool", "block hook", "pool's source", "block's source"])
def test_exports_use_class_token_only_if_the_logits_match(monkeypatch, edit):
    model, images = create_small_vit(), paddle.to_tensor(IMAGES)
    if edit:
        MODIFICATIONS[edit](model, monkeypatch)
    with dispatch.try_class_token_only(model, images):
        assert model.encoder(model.embed(images)).shape[1] == (5 if edit else 1)
    assert model.encoder(model.embed(images)).shape[1] == 5


def fail_in_linear_kernel(monkeypatch, error):
    def forward(*_):
        raise error

    monkeypatch.setattr(kernels.LINEAR, "forward", forward)


@needs_onednn
def test_a_library_error_is_logged_and_falls_back_to_paddle(monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "debug", messages.append)
    fail_in_linear_kernel(monkeypatch, binding.OneDnnError("status 3"))
    with pytest.warns(UserWarning, match="it runs"):
        assert_matches_plain_logits(create_small_vit())
    assert "status 3" in messages[0]


@needs_onednn
@pytest.mark.parametrize("error_type", [AttributeError, NameError, TypeError])
def test_a_bug_in_a_kernel_is_raised(monkeypatch, error_type):
    fail_in_linear_kernel(monkeypatch, error_type("a bug"))
    with pytest.raises(error_type, match="a bug"):
        run_forward(create_small_vit(), IMAGES, 2)


def test_a_block_that_requires_all_tokens_falls_back(monkeypatch):
    rewrite_source(monkeypatch, Block.forward, "return x", "return x.reshape([len(x), 5, 16])")
    model, images = create_small_vit(), paddle.to_tensor(IMAGES)
    assert_matches_plain_logits(model)
    with dispatch.try_class_token_only(model, images):
        assert model.encoder(model.embed(images)).shape[1] == 5


def test_an_exported_program_computes_only_the_class_token(tmp_path):
    model, images = create_small_vit(), paddle.to_tensor(IMAGES)
    model.eval()
    expected = compute_plain_logits(model, IMAGES)
    with dispatch.try_class_token_only(model, images):
        input_spec = [paddle.static.InputSpec([None, 3, 8, 8])]
        paddle.jit.save(model, str(tmp_path / "model"), input_spec=input_spec)
    loaded = paddle.jit.load(str(tmp_path / "model"))
    assert "-1x2x1x5xf32" in str(loaded.program())  # attention weights of one query
    np.testing.assert_allclose(loaded(images), expected, atol=2e-5)


def test_the_cache_reuses_replicas_and_does_not_keep_the_model_alive(monkeypatch):
    model = create_small_vit()
    run_forward(model, IMAGES[:1], 2)
    monkeypatch.setattr(replica, "replicate_layers", None)
    model.emb.bias.set_value(np.ones(16, np.float32))
    actual = run_forward(model, IMAGES[1:2], 2)
    np.testing.assert_allclose(actual, compute_plain_logits(model, IMAGES[1:2]), atol=2e-5)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_concurrent_calls_preserve_model_and_global_state():
    model = create_small_vit(mlp_dropout=0.5)
    model.forward = functools.partial(pv.ViT.forward, model)  # leads back to the model itself

    def get_state():
        layers = [(list(vars(layer)), layer.training) for layer in model.sublayers()]
        return dict(os.environ), layers, paddle.is_grad_enabled()

    before = get_state()
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda _: run_forward(model, IMAGES, 2), range(8)))
    assert get_state() == before
    model.eval()
    np.testing.assert_allclose(results, [compute_plain_logits(model, IMAGES)] * 8, atol=2e-5)


def test_another_major_version_of_onednn_is_rejected(monkeypatch):
    monkeypatch.setattr(binding, "_get_major_version", lambda library: 4)
    with pytest.raises(OSError):
        binding.load_library.__wrapped__()
    monkeypatch.setattr(binding, "load_library", binding.load_library.__wrapped__)
    assert not verification.is_onednn_available.__wrapped__(BF16)
    monkeypatch.setattr(verification, "matmul", lambda *_, **__: binding.load_library())
    assert not verification.is_onednn_available.__wrapped__(FP32)
