import copy

import numpy as np
import paddle
import pytest
from helpers import create_random_checkpoint, create_random_classifier
from paddle import nn

import paddle_vit as pv
from paddle_vit.models.builder import build_model, get_weights


def create_model():
    return nn.Sequential(nn.Conv2D(1, 4, 3), nn.Flatten(), nn.Linear(16, 6))


def run_training_step(model, optimizer):
    model(paddle.randn([5, 1, 4, 4])).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def assert_zero_where_masked(weights, masks):
    assert masks
    for key, mask in masks.items():
        assert not np.asarray(weights[key])[~mask].any()


@pytest.mark.parametrize("attach", [True, False])
@pytest.mark.parametrize("optimizer_name", ["Adam", "AdamW", "Momentum", "RMSProp"])
def test_optimizer_momentum_cannot_restore_pruned_weights(optimizer_name, attach):
    model = create_model()
    optimizer = getattr(paddle.optimizer, optimizer_name)(0.01, parameters=model.parameters())
    run_training_step(model, optimizer)
    keys, pruner = list(model.state_dict()), pv.Pruner(model)
    pruner.prune(0.5, bank_size=4)
    if attach:
        pruner.attach(optimizer)
    before = get_weights(model)
    for _ in range(3):
        run_training_step(model, optimizer)
        weights = dict(model.named_parameters()) if attach else model.state_dict()
        assert_zero_where_masked(weights, pruner.masks)
    assert list(model.state_dict()) == keys
    assert (get_weights(model)["2.weight"] != before["2.weight"]).any()


def test_a_copy_keeps_its_own_masks():
    model = create_model()
    pv.Pruner(model).prune(0.5)
    model_copy = copy.deepcopy(model)
    run_training_step(model_copy, paddle.optimizer.Adam(0.1, parameters=model_copy.parameters()))
    assert_zero_where_masked(model_copy.state_dict(), pv.Pruner(model).masks)
    pv.Pruner(model_copy).prune(0.75)
    assert (pv.Pruner(model).sparsity, pv.Pruner(model_copy).sparsity) == (0.5, 0.75)


def test_sparsity_is_cumulative_and_layers_can_be_selected():
    model = create_random_classifier().model
    pv.Pruner(model, "encoder.*.mlp").prune(0.25)
    first_masks = pv.Pruner(model).masks
    assert len(first_masks) == 4
    pruner = pv.Pruner(model)
    pruner.prune(0.5, globally=True)
    assert pruner.sparsity == pytest.approx(0.5) and len(set(pruner.report().values())) > 1
    assert len(pruner.masks) == 8
    assert not any((pruner.masks[key] & ~mask).any() for key, mask in first_masks.items())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1.1,), "from 0 to 1"),
        ((float("nan"),), "from 0 to 1"),
        ((0.25,), "already pruned"),
        ((0.6, 0), "bank_size"),
        ((0.6, 2.5), "bank_size"),
        ((0.9,), "NaN"),
    ],
)
def test_invalid_arguments_leave_the_model_unchanged(arguments, message):
    model = create_model()
    pruner = pv.Pruner(model)
    pruner.prune(0.5)
    if message == "NaN":
        model[2].weight.set_value(np.full((16, 6), np.nan, np.float32))
    before = get_weights(model), pruner.masks
    with pytest.raises(pv.UserError, match=message):
        pruner.prune(*arguments)
    np.testing.assert_equal((get_weights(model), pruner.masks), before)
    with pytest.raises(pv.UserError, match="layers='decoder' matches no layer"):
        pv.Pruner(model, ["2", "decoder"])


def test_gradients_are_masked_after_a_layer_is_unfrozen():
    model = create_model()
    model[2].weight.stop_gradient = True
    pruner, optimizer = pv.Pruner(model), paddle.optimizer.SGD(parameters=model.parameters())
    pruner.attach(optimizer)
    pruner.prune(0.5)
    run_training_step(model, optimizer)
    model[2].weight.stop_gradient = False
    model(paddle.randn([5, 1, 4, 4])).sum().backward()
    np.testing.assert_array_equal(model[2].weight.grad.numpy() != 0, pruner.masks["2.weight"])


@pytest.mark.parametrize("globally", [False, True])
def test_query_scale_does_not_affect_qkv_sparsity(globally):
    checkpoint, key = create_random_checkpoint(), "encoder.0.msa.qkv.weight"
    checkpoint.weights[key][:, :16] *= 8
    masks = pv.Pruner(build_model(checkpoint.spec, checkpoint.weights)).compute_masks(
        0.5, globally=globally
    )
    assert all(0.4 < part.mean() < 0.6 for part in np.split(masks[key], 3, axis=1))
    assert globally or masks[key].mean() == 0.5
