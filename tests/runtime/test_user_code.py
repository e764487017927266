"""A model with hooks or custom layers behaves as in plain Paddle, from any thread."""

import contextlib
import copy
import faulthandler
import gc
import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    create_tiny_recipe,
)
from paddle import nn
from paddle.nn import functional
from small_models import (
    HAS_ONEDNN,
    Loss,
    compute_plain_gradients,
    create_batch,
    create_small_vit,
    flatten_gradients,
    needs_onednn,
    record_kernel_calls,
    rewrite_source,
)

import paddle_vit as pv
from paddle_vit.models.builder import describe_model
from paddle_vit.pruning.reconstruction import prune_with_reconstruction
from paddle_vit.runtime.engine import Engine

pytestmark = pytest.mark.filterwarnings("error:the fast kernels")
PIXELS = create_random_pixels(12)
TIMEOUT_SECONDS = 60


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    """Limit a replica's micro-batches to three images, so that two threads share a batch."""
    monkeypatch.setattr("paddle_vit.runtime.engine._MAX_TOKEN_VALUES", 3 * 5 * 16)


@pytest.fixture
def exit_on_deadlock():
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def create_classifier(model=None):
    model = create_small_vit() if model is None else model
    return pv.Classifier(model, describe_model(model, "abc", [0.5] * 3, [0.25] * 3, 8), threads=2)


def compute_expected_logits(classifier, pixels, model=None):
    model = classifier.model if model is None else model
    layers = model.sublayers(include_self=True)
    modes = [layer.training for layer in layers]
    for layer in layers:
        layer.training = False
    with paddle.no_grad():
        inputs = paddle.to_tensor(classifier.normalize(pixels)).astype(model.emb.weight.dtype)
        logits = model(inputs).numpy()
    for layer, training in zip(layers, modes):
        layer.training = training
    return logits


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * max(1, np.abs(expected).max()))


class Recorder(nn.Layer):
    """An activation that stores its input, and whose output depends on its call count."""

    def __init__(self):
        super().__init__()
        self.call_count, self.last = 0, None

    def forward(self, x):
        self.call_count, self.last = self.call_count + 1, x.numpy()
        return x.tanh() + 0.01 * self.call_count


class ModifiedModel:
    """A ViT, the modifications to apply to it, and a log of all that its hooks observe."""

    def __init__(self):
        self.model, self.events, self.hooks = create_small_vit(), [], []

    def record(self, name, layer, tensor):
        owner = threading.get_ident(), self.model.sublayers(include_self=True).count(layer)
        self.events.append(((name, layer.training, *owner), tensor.numpy()))

    def add_output_hook(self, name, layer):
        hook = layer.register_forward_post_hook(lambda x, _, out: self.record(name, x, out))
        self.hooks.append(hook)

    def add_input_hook(self, name, layer):
        def scale_input(layer, inputs):
            self.record(name, layer, inputs[0])
            return inputs[0] * 0.9

        self.hooks.append(layer.register_forward_pre_hook(scale_input))

    def remove_hooks(self, *_):
        while self.hooks:
            self.hooks.pop().remove()

    def patch_forward(self, name, layer):
        def forward(x):
            self.record(name, layer, x)
            return type(layer).forward(layer, x)

        layer.forward = forward

    def insert_custom_layer(self, name, _):
        self.model.encoder[len(name) % 2].mlp.act = Recorder()

    def restore_builtin_layers(self, *_):
        self.remove_hooks()
        for layer in self.model.sublayers(include_self=True):
            vars(layer).pop("forward", None)
        for block in self.model.encoder:
            block.mlp.act = nn.GELU()

    def transpose_weight(self, name, _):
        with paddle.no_grad():
            self.model.encoder[len(name) % 2].msa.out.weight.transpose_([1, 0])

    def scale_weight(self, *_):
        self.model.emb.weight.set_value(self.model.emb.weight.numpy() * 0.8)

    def toggle_mode(self, _, layer):
        layer.training = not layer.training

    def toggle_frozen(self, _, layer):
        for parameter in layer.parameters(include_sublayers=False):
            if parameter is not self.model.pos_embedding and not isinstance(layer, nn.LayerNorm):
                parameter.stop_gradient = not parameter.stop_gradient

    def modify(self, modification, index):
        layers = list(self.model.named_sublayers(include_self=True))
        getattr(self, modification)(*layers[index % len(layers)])

    def pop_observations(self):
        layers = self.model.sublayers(include_self=True)
        recorders = [x for x in layers if isinstance(x, Recorder) and x.last is not None]
        events, self.events = self.events + [(x.call_count, x.last) for x in recorders], []
        modes = [layer.training for layer in layers]
        return [modes, *(key for key, _ in events)], [array for _, array in events]


MODIFICATIONS = (
    *("add_output_hook", "add_input_hook", "remove_hooks", "patch_forward", "insert_custom_layer"),
    *("restore_builtin_layers", "transpose_weight", "scale_weight", "toggle_mode", "toggle_frozen"),
)


@pytest.mark.parametrize("seed", range(6))
def test_generated_modifications_and_calls_match_plain_paddle(seed):
    rng, actual, expected = np.random.default_rng(seed), ModifiedModel(), ModifiedModel()
    classifier, engine = create_classifier(actual.model), Engine(Loss(actual.model), 2)
    engine.micro_batch_size = 2
    for _ in range(14):
        modification, index = rng.choice(MODIFICATIONS), rng.integers(1000)
        actual.modify(modification, index)
        expected.modify(modification, index)
        call, pixels = rng.choice(["logits", "predict", "backward"]), PIXELS[: rng.integers(1, 13)]
        if call == "backward":
            batch = create_batch(4)
            engine.backward(batch, 4, [0])
            gradients = compute_plain_gradients(expected.model, batch, [slice(2), slice(2, 4)])
            assert_close(flatten_gradients(actual.model), gradients)
        else:
            logits = compute_expected_logits(classifier, pixels, expected.model)
            if call == "logits":
                assert_close(classifier.logits(pixels), logits)
            else:
                labels = [prediction.classes[0] for prediction in classifier.predict(pixels)]
                assert labels == ["abc"[index] for index in logits.argmax(1)]
        actual_keys, actual_arrays = actual.pop_observations()
        expected_keys, expected_arrays = expected.pop_observations()
        assert actual_keys == expected_keys
        for pair in zip(actual_arrays, expected_arrays):
            assert_close(*pair)


def test_attributes_and_hook_outputs_belong_to_the_last_call():
    classifier, outputs = create_classifier(), {}
    model = classifier.model
    model.encoder[0].mlp.act = Recorder()
    model.fc.register_forward_post_hook(lambda layer, _, out: outputs.update({layer: out.numpy()}))
    for pixels in PIXELS[:1], PIXELS[1:]:
        logits = classifier.logits(pixels)
        np.testing.assert_array_equal(outputs[model.fc], logits)
        assert len(model.encoder[0].mlp.act.last) == len(pixels)
    assert model.encoder[0].mlp.act.call_count == 2


def test_an_attribute_that_an_edit_of_vit_py_sets_is_current(monkeypatch):
    classifier, attend = create_classifier(), pv.MultiHeadSelfAttention.attend
    classifier.logits(PIXELS)
    rewrite_source(monkeypatch, attend, "output = ", "self.last = attention; output = ")
    classifier.logits(PIXELS[:7])
    assert classifier.model.encoder[-1].msa.last.shape == [7, 2, 5, 5]


@needs_onednn
@pytest.mark.parametrize("edit", ["matmul(query, key.detach()", "matmul(query * self.gain, key"])
def test_an_edit_of_attend_is_detected_without_running_a_hooked_model(monkeypatch, edit):
    model, batch, calls = create_small_vit(), create_batch(1), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    for block in model.encoder:
        block.msa.gain = 2.0
    rewrite_source(monkeypatch, pv.MultiHeadSelfAttention.attend, "matmul(query, key", edit)
    with pytest.warns(UserWarning, match="its attention"):
        Engine(Loss(model), 1).backward(batch, 1, [0])
    assert len(calls) == 1
    assert_close(flatten_gradients(model), compute_plain_gradients(model, batch))


def test_a_hooked_model_uses_the_kernels_and_keeps_no_override(monkeypatch):
    classifier, copies = create_classifier(), []
    classifier.model.emb.register_forward_post_hook(lambda x, *_: copies.append(copy.deepcopy(x)))
    calls = record_kernel_calls(monkeypatch)
    classifier.logits(PIXELS)
    assert calls.keys() >= {"linear", "layer_norm", "attention", "patches"} or not HAS_ONEDNN
    assert not any(vars(x).keys() & {"forward", "attend"} for x in classifier.model.sublayers())
    copies[0].weight.set_value(np.zeros((48, 16), np.float32))  # a copy uses its own weights
    assert_close(copies[0](paddle.ones([1, 48]))[0].numpy(), copies[0].bias.numpy())


def test_a_hook_may_enable_dropout_and_gradients_during_prediction():
    def enable_dropout(block, inputs):
        block.msa.attn_dropout.training = block.mlp.dropout.training = True
        with paddle.enable_grad():
            block.msa(inputs[0]).sum().backward()

    classifier = create_classifier(create_small_vit(attn_dropout=0.5, mlp_dropout=0.5))
    classifier.model.encoder[0].register_forward_pre_hook(enable_dropout)
    paddle.seed(0)
    actual = classifier.logits(PIXELS)
    assert classifier.model.encoder[0].msa.qkv.weight.grad is not None
    paddle.seed(0)
    assert_close(actual, compute_expected_logits(classifier, PIXELS))


def test_the_packages_own_hooks_and_wrappers_keep_replicas(monkeypatch, tmp_path):
    monkeypatch.setattr("paddle_vit.runtime.engine.get_in_place_plan", None)
    monkeypatch.setattr("paddle_vit.runtime.backward.get_in_place_plan", None)
    teacher, data = create_random_classifier(), create_color_data(8)
    prune_with_reconstruction(pv.Pruner(teacher.model), teacher.normalize(PIXELS[:2]), 0.5)
    recipe = create_tiny_recipe(epochs=1, first_patches=0.5, sparsity=0.5)
    pv.fit(recipe, data, tmp_path, teacher=teacher).classifier.logits(PIXELS)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_transposed_weight_takes_effect(hooked):
    classifier = create_classifier()
    if hooked:
        classifier.model.register_forward_pre_hook(lambda *_: None)
    for _ in range(3):
        assert_close(classifier.logits(PIXELS), compute_expected_logits(classifier, PIXELS))
        with paddle.no_grad():
            classifier.model.encoder[0].msa.out.weight.transpose_([1, 0])


@pytest.mark.usefixtures("exit_on_deadlock")
@pytest.mark.parametrize("hooked", [False, True])
def test_concurrent_calls_return_the_results_of_sequential_calls(hooked):
    classifier = create_classifier(create_small_vit(mlp_dropout=0.5))
    if hooked:
        classifier.model.emb.register_forward_post_hook(lambda _, x, out: out * 2)
    wrapper = create_classifier(nn.Sequential(classifier.model, nn.Identity()))  # shares layers
    wrapper.model.register_forward_pre_hook(lambda *_: None)
    functions = classifier.attention, classifier.features, classifier.attention, wrapper.logits
    functions += (lambda image: classifier.copy().logits(image),)

    def call(index):
        return functions[index % 5](PIXELS[index % 12])

    expected = [call(index) for index in range(20)]
    with ThreadPoolExecutor(4) as callers:
        for pair in zip(callers.map(call, range(20)), expected):
            assert_close(*pair)
    assert all(layer.training for layer in classifier.model.sublayers())
    assert all(p.grad is None and not p.stop_gradient for p in classifier.model.parameters())


@pytest.mark.usefixtures("exit_on_deadlock")
def test_a_hook_may_call_another_classifier_or_its_own():
    outer, inner, results = create_classifier(), create_classifier(), []
    expected = outer.features(PIXELS)

    def call_classifiers(_, inputs, output):
        if len(output) == len(PIXELS):
            results.extend([inner.features(PIXELS[:8]), outer.features(PIXELS[:8])])

    outer.model.register_forward_post_hook(call_classifiers)
    assert_close(outer.features(PIXELS), expected)
    assert_close(results, [expected[:8]] * 2)


@pytest.mark.usefixtures("exit_on_deadlock")
def test_a_loss_may_call_a_classifier(tmp_path):
    other, results = create_classifier(), []

    def compute_loss(logits, labels):
        results.append(other.logits(PIXELS))
        return functional.cross_entropy(logits, labels)

    recipe = create_tiny_recipe(epochs=1)
    pv.fit(recipe, create_color_data(8), tmp_path, loss=compute_loss, threads=2)
    assert_close(results, [compute_expected_logits(other, PIXELS)] * len(results))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.usefixtures("exit_on_deadlock")
def test_a_child_that_is_forked_during_a_prediction_can_predict():
    classifier, other = create_classifier(), create_classifier()
    is_running, may_finish = threading.Event(), threading.Event()

    def wait_in_hook(_, inputs):
        if len(inputs[0]) == 1:
            is_running.set()
            may_finish.wait()

    def predict_in_child():
        assert_close([other.logits(PIXELS), classifier.logits(PIXELS)], [expected] * 2)
        assert all(x.training and "forward" not in vars(x) for x in classifier.model.sublayers())

    classifier.model.encoder.register_forward_pre_hook(wait_in_hook)
    expected = compute_expected_logits(classifier, PIXELS)
    child = multiprocessing.get_context("fork").Process(target=predict_in_child)
    other.logits(PIXELS)  # registers the workers with OpenMP, and then the forking thread
    classifier.logits(PIXELS)
    with ThreadPoolExecutor(1) as caller, contextlib.ExitStack() as cleanup:
        cleanup.callback(may_finish.set)
        caller.submit(classifier.logits, PIXELS[:1])
        is_running.wait()
        child.start()
        cleanup.callback(child.kill)
        child.join(TIMEOUT_SECONDS / 2)
    assert child.exitcode == 0


def test_a_copy_of_a_model_that_has_predicted_is_independent():
    classifier = create_classifier()
    expected = classifier.logits(PIXELS)
    other = classifier.copy()
    other.model.emb.bias.set_value(np.linspace(-3, 3, 16, dtype=np.float32))
    assert_close(other.logits(PIXELS), compute_expected_logits(other, PIXELS))
    assert_close(classifier.logits(PIXELS), expected)


def test_a_float64_model_predicts_and_saves(tmp_path):
    classifier = create_classifier()
    expected = classifier.logits(PIXELS), classifier.attention(PIXELS[0])
    classifier.model.to(dtype="float64")
    assert_close(classifier.logits(PIXELS), expected[0])
    assert_close(classifier.attention(PIXELS[0]), expected[1])
    assert classifier.logits(PIXELS).dtype == np.float32
    classifier.save(tmp_path / "model")
    assert_close(pv.load(tmp_path / "model", model=classifier.model).logits(PIXELS), expected[0])


def test_an_unsupported_dtype_is_named():
    classifier = create_classifier()
    classifier.model.to(dtype="float16")
    with pytest.raises(pv.UserError, match="float16"):
        classifier.logits(PIXELS)


@pytest.mark.parametrize("reference", ["hook", "state dict hook", "attribute", "masks"])
def test_a_model_in_a_reference_cycle_is_freed(reference):
    def predict_once():
        classifier = create_classifier()
        model = classifier.model
        if reference == "hook":
            model.emb.register_forward_pre_hook(lambda _, x: x[0] * model.patch)
        elif reference == "state dict hook":
            model.register_state_dict_hook(lambda _: model and None)
        elif reference == "attribute":
            model.owner = classifier
        else:
            pv.Pruner(model).prune(0.5)
        classifier.logits(PIXELS)
        return weakref.ref(model), weakref.ref(model.encoder[0].mlp.fc1)

    references = predict_once()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class ShiftedNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) + 0.1


class FunctionalNorm(nn.LayerNorm):
    def forward(self, x):
        return functional.layer_norm(x, [16], self.weight - 0.5, self.bias)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("norm_type", [ShiftedNorm, FunctionalNorm])
def test_a_frozen_custom_layer_norm_has_the_correct_input_gradient(norm_type, on_cpu):
    model, batch, operator = create_small_vit(), create_batch(5), paddle._C_ops.layer_norm
    model.fc[0] = norm = norm_type(16)
    norm.weight.set_value(np.linspace(-2, 2, 16, dtype=np.float32))
    compute_plain_gradients(model, batch)
    norm.weight.stop_gradient = norm.bias.stop_gradient = True
    expected, engine = flatten_gradients(model), Engine(Loss(model), 2)
    engine.on_cpu = on_cpu
    engine.backward(batch, 5, [0])
    assert_close(flatten_gradients(model), expected)
    assert norm.weight.stop_gradient and paddle._C_ops.layer_norm is operator


@needs_onednn
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_model_that_calls_paddle_grad_has_correct_gradients(create_graph):
    class InputGradient(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(24, 24)

        def forward(self, x):
            energy = self.linear(x).square().sum()
            return paddle.grad(energy, x, retain_graph=True, create_graph=create_graph)[0] + x

    model, batch = create_small_vit(), create_batch(3)
    model.encoder[0].mlp.act = InputGradient()
    with pytest.warns(UserWarning, match="paddle.grad"):
        Engine(Loss(model), 2).backward(batch, 3, [0])
    assert_close(flatten_gradients(model), compute_plain_gradients(model, batch))
