"""Saliency maps: how much each patch contributes to the class that a ViT predicts.

Each attention weight is multiplied by the gradient of that class's logit with respect to it, and
the positive products are summed over heads and blocks.
"""

import contextlib

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.errors import UserError
from paddle_vit.models.introspection import capture_inputs, evaluation_mode
from paddle_vit.models.layer_norm import correct_layer_norm_gradient
from paddle_vit.models.vit import MultiHeadSelfAttention, ViT

# Attention is clipped, because pretrained ViTs use a few background patches as attention sinks.
_MAX_RELATIVE_ATTENTION = 3  # as a multiple of uniform attention


def compute_saliency(
    model: nn.Layer, image: np.ndarray, cleanup: contextlib.ExitStack
) -> np.ndarray:
    """Return the saliency map, [patch, patch] summing to 1, of a normalized `image` [C, H, W].

    `model` stays frozen, hooked and in evaluation mode until `cleanup` is closed.
    """
    pairs = _compute_attention_gradients(model, image, cleanup) if isinstance(model, ViT) else []
    token_count = model.patch**2 + model.is_cls_token if pairs else 0
    if {attention.shape[-1] for attention, _ in pairs} != {token_count}:
        raise UserError(f"{type(model).__name__} has no attention over patches; expected a ViT")
    pooled_tokens = slice(1 if model.is_cls_token else None)
    relevance = np.full(token_count, 1e-30)  # uniform if no product is positive
    for attention, gradient in pairs:
        clipped = np.minimum(attention.numpy(), _MAX_RELATIVE_ATTENTION / token_count)
        products = clipped * gradient.numpy()
        relevance += np.maximum(products[0, :, pooled_tokens], 0).sum(axis=(0, 1))
    relevance = relevance[int(model.is_cls_token) :]
    return (relevance / relevance.sum()).reshape(model.patch, model.patch)


def _compute_attention_gradients(
    model: nn.Layer, image: np.ndarray, cleanup: contextlib.ExitStack
) -> list[tuple[Tensor, Tensor]]:
    """Return the attention weights that affect the logits, and their gradients: [1, head, T, T]."""
    layers = model.sublayers()
    dropouts = [layer.attn_dropout for layer in layers if isinstance(layer, MultiHeadSelfAttention)]
    cleanup.enter_context(evaluation_mode(model))
    captured = cleanup.enter_context(capture_inputs(dropouts))
    # `paddle.grad` crashes in two threads. With frozen weights, `backward` is equivalent.
    for parameter in model.parameters():
        cleanup.callback(setattr, parameter, "stop_gradient", parameter.stop_gradient)
        parameter.stop_gradient = True
    with paddle.enable_grad(), correct_layer_norm_gradient():
        logits = model(paddle.to_tensor(image[None], stop_gradient=False))[0]
        maps = [attention for attention in captured if not attention.stop_gradient]
        for attention in maps:
            attention.retain_grads()
        if maps:
            (logits.max() - logits.mean()).backward()
    return [(attention, attention.grad) for attention in maps if attention.grad is not None]
