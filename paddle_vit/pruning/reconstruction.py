"""Pruning without retraining: the kept weights are refitted to compensate for the pruned ones.

Layers are fitted in execution order. Each maps its inputs in the pruned model (the student) to its
outputs in the dense model (the teacher), so it also corrects the errors of earlier layers.
"""

import contextlib
import functools
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.models.vit import MultiHeadSelfAttention, ViT
from paddle_vit.progress import logger
from paddle_vit.pruning.fisher import estimate_output_fisher
from paddle_vit.pruning.masks import create_bank_mask, create_magnitude_mask, reshape_to_matrix
from paddle_vit.pruning.pruner import Pruner
from paddle_vit.pruning.solvers import MaskFunction, Regression, solve_sparse_admm
from paddle_vit.runtime.engine import collect_layer_inputs, run_forward

_MAX_CONVOLUTION_ROWS = 70_000


class EmbeddingStage(nn.Layer):
    """Images -> the input tokens of the first block."""

    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, images: Tensor) -> Tensor:
        return self.vit.embed(images)


class HeadStage(nn.Layer):
    """The output tokens of the last block -> logits."""

    def __init__(self, vit: ViT) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, tokens: Tensor) -> Tensor:
        return self.vit.fc(self.vit.pool(tokens))


def prune_with_reconstruction(
    pruner: Pruner,
    inputs: np.ndarray,
    sparsity: float,
    bank_size: int | None = None,
    *,
    globally: bool = False,
    threads: int | None = None,
) -> None:
    """Prune like `pruner.prune`, and refit the kept weights on normalized `inputs` [N, C, H, W]."""
    magnitude_masks = pruner.compute_masks(sparsity, bank_size, globally=globally)
    model, previous_masks = pruner.model, pruner.masks
    refittable = _find_refittable_layers(pruner, inputs[:1])
    if other_keys := [key for key in magnitude_masks if key not in refittable]:
        logger.info(f"pruned by magnitude only (cannot be refitted): {', '.join(other_keys)}")
    fishers = estimate_output_fisher(model, refittable, inputs, threads)
    student_activations = teacher_activations = inputs
    for stage, stage_layers in _split_into_stages(model, inputs[:1]):
        layers = {key: layer for key, layer in refittable.items() if layer in stage_layers}
        # Until it is pruned below, the stage is its own teacher.
        *teacher_inputs, teacher_activations = collect_layer_inputs(
            list(layers.values()), stage, teacher_activations, threads
        )
        pruner.set_masks(
            {key: magnitude_masks[key] for key in other_keys if pruner.layers[key] in stage_layers}
        )
        for key, layer in layers.items():
            student_rows = _unfold_inputs(
                layer, collect_layer_inputs([layer], stage, student_activations, threads)[0]
            )
            teacher_rows = _unfold_inputs(layer, teacher_inputs.pop(0))
            create_mask = functools.partial(
                _create_mask, magnitude_masks[key], previous_masks.get(key), sparsity, bank_size
            )
            token_weights = get_token_weights(model, layer, student_rows.shape[-2])
            mask = _refit_sparse_layer(
                layer, student_rows, teacher_rows, token_weights, fishers.pop(key), create_mask
            )
            pruner.set_masks({key: mask})
        student_activations = run_forward(stage, student_activations, threads)


def get_token_weights(model: nn.Layer, layer: nn.Layer, token_count: int) -> np.ndarray:
    """Return the sample weight of each token in `layer`. Only the class token is classified."""
    weights = np.ones(token_count, np.float32)
    if type(model) is ViT and model.is_cls_token and layer in model.encoder.sublayers():
        last_block = model.encoder[-1].sublayers(include_self=True)
        qkv_layers = [part.qkv for part in last_block if isinstance(part, MultiHeadSelfAttention)]
        only_class_token_matters = layer in last_block and layer not in qkv_layers
        weights[0] = token_count * (8 if only_class_token_matters else 0.25)
    return weights


@paddle.no_grad()
def _split_into_stages(model: nn.Layer, image: np.ndarray) -> list[tuple[nn.Layer, list[nn.Layer]]]:
    """Return sequential stages of `model`, each with the layers that it uses.

    A ViT is split by block if that reproduces its logits for `image`. Other models are one stage.
    """
    if type(model) is ViT:
        stages = nn.Sequential(EmbeddingStage(model), *model.encoder, HeadStage(model))
        inputs = paddle.to_tensor(image)
        if np.allclose(stages(inputs).numpy(), model(inputs).numpy(), rtol=1e-3, atol=1e-3):
            embedding, *blocks, head = stages
            head_layers = model.fc.sublayers(include_self=True)
            later_layers = [*model.encoder.sublayers(), *head_layers]
            return [
                (embedding, [layer for layer in model.sublayers() if layer not in later_layers]),
                *((block, block.sublayers(include_self=True)) for block in blocks),
                (head, head_layers),
            ]
    return [(model, model.sublayers(include_self=True))]


@paddle.no_grad()
def _find_refittable_layers(pruner: Pruner, image: np.ndarray) -> dict[str, Any]:
    """Return the selected layers that apply one matrix once per image, in execution order."""
    batch_size = 3
    calls: list[tuple[str, int]] = []  # the layer's key, and the leading dimension of its input

    def record_call(key: str, _: nn.Layer, inputs: tuple[Tensor, ...]) -> None:
        calls.append((key, inputs[0].shape[0]))

    with contextlib.ExitStack() as hooks:
        for key, layer in pruner.layers.items():
            hook = layer.register_forward_pre_hook(functools.partial(record_call, key))
            hooks.callback(hook.remove)
        pruner.model(paddle.to_tensor(np.concatenate([image] * batch_size)))
    keys = [key for key, _ in calls]
    return {
        key: pruner.layers[key]
        for key, size in calls
        if keys.count(key) == 1 and size == batch_size and _is_matrix_product(pruner.layers[key])
    }


def _is_matrix_product(layer: Any) -> bool:
    if type(layer) is not nn.Conv2D:
        return type(layer) is nn.Linear
    layout = layer._groups, layer._padding_mode, layer._data_format
    is_symmetric = layer._padding_algorithm != "SAME" and len(layer._updated_padding) == 2
    return layout == (1, "zeros", "NCHW") and is_symmetric


def _unfold_inputs(layer: Any, inputs: np.ndarray) -> np.ndarray:
    """Return the vectors that the layer's weight matrix multiplies (im2col for a convolution)."""
    if not isinstance(layer, nn.Conv2D):
        return inputs
    images = paddle.to_tensor(inputs[: max(1, _MAX_CONVOLUTION_ROWS // inputs[0, 0].size)])
    geometry = layer._kernel_size, layer._stride, layer._updated_padding, layer._dilation
    return nn.functional.unfold(images, *map(list, geometry)).numpy().swapaxes(1, 2)


def _refit_sparse_layer(
    layer: Any,
    student_rows: np.ndarray,
    teacher_rows: np.ndarray,
    sample_weight: np.ndarray,
    output_fisher: np.ndarray,
    create_mask: MaskFunction,
) -> np.ndarray:
    """Set the layer's pruned and refitted weight and its bias, and return the mask."""
    parameter = layer.weight.numpy()
    weight, has_bias = reshape_to_matrix(parameter), layer.bias is not None
    # If X_teacher - X_student ~ X_student C, then X_teacher W ~ X_student (W + C W).
    regression = Regression(student_rows, teacher_rows - student_rows, sample_weight, has_bias)
    corrected_weight = weight + regression.solve()[0] @ weight
    sparse, mask = solve_sparse_admm(corrected_weight, regression.gram, output_fisher, create_mask)
    if has_bias:  # the bias matches the mean output to the teacher's
        teacher_mean = regression.input_mean + regression.target_mean
        bias = layer.bias.numpy() + teacher_mean @ weight - regression.input_mean @ sparse
        layer.bias.set_value(bias.astype(np.float32))
    if parameter.ndim > 2:
        sparse, mask = (matrix.T.reshape(parameter.shape) for matrix in (sparse, mask))
    layer.weight.set_value(np.ascontiguousarray(sparse, np.float32))
    return mask


def _create_mask(
    magnitude_mask: np.ndarray,
    previous_mask: np.ndarray | None,
    sparsity: float,
    bank_size: int | None,
    scores: np.ndarray,
) -> np.ndarray:
    """Prune by `scores` as many weights as `magnitude_mask` does, including earlier pruning."""
    if previous_mask is not None:
        scores = np.where(reshape_to_matrix(previous_mask), scores, -1)
    if bank_size and magnitude_mask.ndim == 2:
        return create_bank_mask(scores, sparsity, bank_size)
    return create_magnitude_mask(scores, 1 - np.count_nonzero(magnitude_mask) / magnitude_mask.size)
