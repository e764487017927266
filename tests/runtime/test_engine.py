"""The engine's gradients against a plain backward pass, for built-in and custom models."""

import types

import numpy as np
import paddle
import pytest
from helpers import create_tiny_recipe
from paddle import nn
from paddle.nn import functional
from small_models import (
    HAS_ONEDNN,
    Loss,
    compute_plain_gradients,
    compute_plain_logits,
    create_batch,
    create_small_vit,
    flatten_gradients,
    needs_onednn,
    randomize_weights,
    record_kernel_calls,
)

import paddle_vit as pv
from paddle_vit.models.builder import describe_model, get_weights
from paddle_vit.runtime.engine import Engine, run_forward
from paddle_vit.runtime.onednn.binding import BF16
from paddle_vit.runtime.verification import is_onednn_available
from paddle_vit.training.losses import Objective
from paddle_vit.training.optimizer import Optimizer, measure_initial_scales

pytestmark = pytest.mark.filterwarnings("error:the fast kernels")
DROPOUT = {"dropout": 0.3, "attn_dropout": 0.2, "mlp_dropout": 0.1}


def compute_gradients(model, batch, seed=0, micro_batch_size=3, steps=2, **options):
    """Return the gradients and the plan. Two steps check that gradients are reset."""
    engine = Engine(Loss(model), **{"threads": 2, **options})
    engine.micro_batch_size = micro_batch_size
    for _ in range(steps):
        engine.backward(batch, len(batch["labels"]), [seed])
    return flatten_gradients(model), engine.backward_runner.plan


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance * max(1, np.abs(expected).max()))


@pytest.mark.parametrize("kernels", [pytest.param("1", marks=needs_onednn), "0"])
@pytest.mark.parametrize(
    ("create_model", "count", "threads", "expected"),
    [
        (create_small_vit, 7, 2, {"linear", "layer_norm", "activation", "attention", "patches"}),
        (create_small_vit, 1, 3, {"attention"}),
        (lambda: create_small_vit(patch=1), 7, 3, {"attention"}),
        (lambda: create_small_vit(is_cls_token=False, hidden=21, head=7), 7, 1, {"attention"}),
        (lambda: randomize_weights(pv.SmallCnn(3, 3, 8)), 7, 2, {"convolution", "linear"}),
    ],
)
def test_gradients_equal_a_plain_backward_pass(
    monkeypatch, create_model, count, threads, expected, kernels
):
    monkeypatch.setenv("PADDLE_VIT_KERNELS", kernels)
    model, batch = create_model(), create_batch(count)
    engine = Engine(Loss(model), threads)
    engine.micro_batch_size = 3
    engine.backward(batch, count, [0])
    calls = record_kernel_calls(monkeypatch)  # after the first step, which verifies the kernels
    engine.backward(batch, count, [0])
    assert_close(flatten_gradients(model), compute_plain_gradients(model, batch))
    assert expected <= set(calls) if kernels == "1" else not calls
    assert engine.backward_runner.plan.replicas


@pytest.mark.parametrize("head", [1, 2])
def test_every_batch_size_gives_the_same_logits_and_gradients(head):
    # Two tokens, so that 2 and 6 images make the strides coincide with the sizes.
    model = create_small_vit(patch=1, head=head)
    engine = Engine(Loss(model), 1)
    for count in range(1, 14):
        batch = create_batch(count)
        assert_close(
            run_forward(model, batch["images"], 1),
            compute_plain_logits(model, batch["images"]),
        )
        engine.backward(batch, count, [0])
        assert_close(flatten_gradients(model), compute_plain_gradients(model, batch))


@needs_onednn
def test_attention_as_on_a_cpu_without_avx512(monkeypatch):
    monkeypatch.setattr("paddle_vit.runtime.onednn.kernels.has_avx512", lambda: False)
    model, batch = create_small_vit(), create_batch(3)
    assert_close(compute_gradients(model, batch)[0], compute_plain_gradients(model, batch))


def freeze_layers(model):
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = any(k in name for k in ("emb", "0.msa", "1.layer1.b", "fc1.w"))


def tie_weights(model):
    model.encoder[1].msa.out.weight = model.encoder[0].msa.out.weight


def repeat_block(model):
    model.encoder = nn.Sequential(model.encoder[0], model.encoder[0])


def share_norm(model):
    model.encoder[1].layer2 = model.encoder[0].layer1 = model.encoder[1].layer1


def add_unused_layer(model):
    model.spare = nn.Linear(2, 2)


def use_weight_outside_layer(model):
    def pool(self, tokens):
        return self.listed[0](tokens.mean(1)) @ self.listed[1].T * self.gains[0]

    model.gains = nn.ParameterList([paddle.create_parameter([16], "float32")])
    model.listed = [model.encoder[0].msa.out, model.encoder[1].msa.out.weight]
    model.pool = types.MethodType(pool, model)


def add_closure(model):
    model.extra = nn.Linear(16, 16)
    model.pool = lambda tokens: model.extra(tokens.mean(1))


def replace_activations(model):
    kinds = nn.Silu(), nn.Mish(), nn.GELU(True), nn.Swish(), nn.ReLU()
    for block in model.encoder:
        block.mlp.act = nn.Sequential(*kinds)


def prepend_convolution(model):
    model.patches = nn.Sequential(nn.Conv2D(3, 3, 3, padding=1), model.patches)


def add_bottleneck(model):
    model.encoder[0].mlp.act = nn.Sequential(nn.Linear(24, 1), nn.Linear(1, 24))


def apply_weight_norm(model):
    nn.utils.weight_norm(model.encoder[0].mlp.fc1)


def add_gradient_hook(model):
    model.emb.weight.register_hook(lambda gradient: gradient * 3)


def learn_temperature(model):
    del model.encoder[0].msa.sqrt_d
    constant = nn.initializer.Constant(3)
    model.encoder[0].msa.sqrt_d = model.create_parameter([1], default_initializer=constant)


def add_hooks(model):
    model.encoder[1].msa.qkv.register_forward_post_hook(lambda _, x, out: out.cumsum(1).flip(1))
    model.encoder[0].msa.attn_dropout.register_forward_pre_hook(lambda _, x: x[0] * 2)
    model.encoder[0].mlp.dropout.register_forward_post_hook(lambda _, x, out: out + 1)


@pytest.mark.parametrize(
    "modify",
    [
        *(
            freeze_layers,
            tie_weights,
            repeat_block,
            add_unused_layer,
            use_weight_outside_layer,
            add_closure,
            replace_activations,
        ),
        *(
            add_bottleneck,
            prepend_convolution,
            apply_weight_norm,
            add_gradient_hook,
            learn_temperature,
            add_hooks,
        ),
        share_norm,
    ],
)
def test_a_modified_model_gets_correct_gradients_on_the_kernels(modify):
    model, batch = create_small_vit(), create_batch(7)
    modify(model)
    before = get_weights(model)
    actual, plan = compute_gradients(model, batch)
    assert_close(actual, compute_plain_gradients(model, batch))
    assert plan.kernels == plan.attention == HAS_ONEDNN
    has_user_code = modify in (use_weight_outside_layer, add_closure, apply_weight_norm, add_hooks)
    assert plan.replicas != has_user_code
    assert plan.class_token_only == (plan.replicas and modify is not repeat_block)
    np.testing.assert_equal(get_weights(model), before)
    assert not any(
        vars(layer).keys() & {"forward", "attend", "split_qkv"} for layer in model.sublayers(True)
    )


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_freezing_layers_leaves_the_other_gradients_as_they_were(monkeypatch, kernels):
    monkeypatch.setenv("PADDLE_VIT_KERNELS", kernels)
    model, batch = create_small_vit(), create_batch(5)
    compute_plain_gradients(model, batch)
    for parameter in model.encoder.parameters():
        parameter.stop_gradient = True
    expected = flatten_gradients(model)
    assert_close(compute_gradients(model, batch)[0], expected)


def test_a_modification_between_steps_takes_effect():
    model, batch = create_small_vit(), create_batch(4)
    engine = Engine(Loss(model), 2)
    for modify in (add_unused_layer, freeze_layers, add_closure):
        modify(model)
        engine.backward(batch, 4, [0])
        assert_close(flatten_gradients(model), compute_plain_gradients(model, batch))


def test_a_float64_model_runs_on_paddles_kernels():
    model, batch = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), create_batch(5)
    model.to(dtype="float64")
    batch["images"] = np.float64(batch["images"])
    assert_close(compute_gradients(model, batch)[0], compute_plain_gradients(model, batch), 1e-12)


def test_resnet_parallel_micro_batches_equal_sequential_ones():
    model, batch = randomize_weights(pv.ResNet(3, 3)), create_batch(8)
    actual, plan = compute_gradients(model, batch, micro_batch_size=4, steps=1)
    expected = compute_plain_gradients(model, batch, [slice(0, 4), slice(4, 8)])
    assert plan.replicas
    assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)


def test_batch_norm_learns_the_same_on_any_number_of_threads():
    batch, results = create_batch(64), []
    for threads in (1, 2, 16):
        layers = nn.BatchNorm2D(3), nn.Flatten(), nn.Linear(192, 3)
        model = randomize_weights(nn.Sequential(*layers))
        start = model[0]._mean.numpy()
        results.append(
            compute_gradients(model, batch, micro_batch_size=None, steps=1, threads=threads)[0]
        )
        expected_mean = 0.9 * start + 0.1 * batch["images"].mean(axis=(0, 2, 3))
        np.testing.assert_allclose(model[0]._mean, expected_mean, atol=1e-6)
    for actual in results:
        assert_close(actual, compute_plain_gradients(model, batch, [slice(0, 32), slice(32, 64)]))


class ImageCounter(nn.Layer):
    def __init__(self, state_kind):
        super().__init__()
        self.state_kind, self.calls = state_kind, 0
        self.register_buffer("images", paddle.zeros([1]))

    def forward(self, x):
        if self.state_kind == "attribute":
            self.calls += len(x)
        elif self.state_kind == "assigned":
            self.images = self.images + len(x)
        else:
            self.images.add_(paddle.full([1], len(x)))
        return x


@pytest.mark.parametrize("state_kind", ["attribute", "assigned", "in place"])
def test_a_stateful_model_processes_every_image_once(state_kind):
    model = nn.Sequential(ImageCounter(state_kind), create_small_vit())
    compute_gradients(model, create_batch(7), steps=3)
    assert model[0].calls + model[0].images.item() == 21


class DropPath(nn.Layer):
    def forward(self, x):
        return functional.dropout(x, 0.1) * (paddle.rand([len(x), 1, 1]) > 0.3).astype("float32")


@pytest.mark.parametrize("kind", ["layers", "functions", "whole tokens"])
def test_randomness_depends_only_on_the_seed(kind):
    model, batch = create_small_vit(**DROPOUT if kind == "layers" else {}), create_batch(12)
    if kind != "layers":
        model.encoder[0].mlp.dropout = DropPath() if kind == "functions" else nn.Dropout(axis=1)
    first, plan = compute_gradients(model, batch, steps=1)
    assert plan.replicas == (kind != "functions")
    paddle.seed(5)
    np.testing.assert_array_equal(compute_gradients(model, batch, steps=3)[0], first)
    following = paddle.rand([3])
    paddle.seed(5)
    np.testing.assert_array_equal(paddle.rand([3]), following)
    assert np.abs(compute_gradients(model, batch, seed=1)[0] - first).max() > 1e-3


def create_objective(model, callback):
    """Return a replicated objective whose loss function calls `callback` with the labels."""

    def compute_loss(logits, labels):
        return functional.cross_entropy(logits * callback(labels), labels)

    spec = describe_model(model, "abc", [0] * 3, [1] * 3, 8)
    return Objective(model, spec, create_tiny_recipe(), compute_loss)


def test_draws_that_begin_later_are_repeatable_too():
    model, clean = create_small_vit(), create_batch(24)
    noisy = {**clean, "labels": np.full(24, 2)}
    clean["labels"] %= 2
    objective = create_objective(model, lambda labels: paddle.rand([3]) if labels[0] == 2 else 1)
    results = []
    for batches in ([noisy], [clean, clean, noisy]):
        engine = Engine(objective, 2)
        engine.micro_batch_size = 3
        for batch in batches:
            engine.backward(batch, 24, [0])
        assert engine.backward_runner.plan.replicas
        results.append(flatten_gradients(model))
    np.testing.assert_array_equal(*results)


def test_an_error_in_a_serialized_pass_reaches_the_caller():
    def raise_on_marker(labels):
        if labels[0] == 99:
            raise ValueError("the user's own error")
        return paddle.rand([3])

    engine, batch = (
        Engine(create_objective(create_small_vit(), raise_on_marker), 2),
        create_batch(12),
    )
    engine.micro_batch_size = 3
    engine.backward(batch, 12, [0])
    batch["labels"][0] = 99
    with pytest.raises(ValueError, match="own error"):
        engine.backward(batch, 12, [1])


def test_a_loss_that_reads_the_weights_through_a_closure_runs_in_place():
    model, batch = create_small_vit(), create_batch(6)
    objective = create_objective(model, lambda _: model.emb.bias.sum())
    engine = Engine(objective, 2)
    engine.backward(batch, 6, [0])
    actual = flatten_gradients(model)
    model.clear_gradients()
    (objective(**{name: paddle.to_tensor(x) for name, x in batch.items()})[0] / 6).backward()
    assert_close(actual, flatten_gradients(model))
    assert not engine.backward_runner.plan.replicas


def test_dropout_is_the_same_with_and_without_kernels(monkeypatch):
    model, batch = create_small_vit(**DROPOUT, is_cls_token=False), create_batch(7)
    first = compute_gradients(model, batch)[0]
    monkeypatch.setenv("PADDLE_VIT_KERNELS", "0")
    assert_close(compute_gradients(model, batch)[0], first)


def test_dropout_zeroes_the_expected_fraction_and_preserves_the_mean():
    captured, model = [], nn.Sequential(nn.Flatten(), nn.Dropout(0.25), nn.Linear(192, 3))
    model[2].register_forward_pre_hook(lambda _, x: captured.append(x[0].numpy()))
    batch = {**create_batch(50), "images": np.ones((50, 3, 8, 8), np.float32)}
    compute_gradients(model, batch, micro_batch_size=50)
    assert (captured[-1] == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert captured[-1].mean() == pytest.approx(1, abs=0.03)


@pytest.mark.skipif(not is_onednn_available(BF16), reason="this CPU has no bf16")
@pytest.mark.parametrize(
    "create_model", [create_small_vit, lambda: randomize_weights(pv.SmallCnn(3, 3, 8))]
)
def test_bf16_gradients_are_close(create_model):
    model, batch = create_model(), create_batch(7)
    fp32_gradients, bf16_gradients = (
        compute_gradients(model, batch)[0],
        compute_gradients(model, batch, bf16=True)[0],
    )
    assert (
        1e-4
        < np.linalg.norm(bf16_gradients - fp32_gradients) / np.linalg.norm(fp32_gradients)
        < 0.1
    )


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_gpu_branches_run_on_the_cpu_take_the_same_steps(monkeypatch, optimizer):
    monkeypatch.setenv("PADDLE_VIT_KERNELS", "0")
    recipe, results = create_tiny_recipe(optimizer=optimizer, clip=0.1, lr=0.01), []
    for on_cpu in (True, False):
        model = create_small_vit()
        for block in model.encoder:  # the keys' bias has no gradient, and Adam scales up its noise
            block.msa.qkv.bias.stop_gradient = True
        start, engine = model.emb.weight.numpy(), Engine(Loss(model), 2)
        engine.on_cpu = engine.algebra.on_cpu = on_cpu
        model_optimizer = Optimizer(recipe, engine, measure_initial_scales(engine.model))
        for count in (7, 5, 6):
            engine.backward(create_batch(count), count, [0])
            model_optimizer.step(1.0)
        assert np.abs(model.emb.weight.numpy() - start).max() > 0.02
        results.append(np.concatenate([w.ravel() for w in get_weights(model).values()]))
    np.testing.assert_allclose(*results, atol=2e-4)
