"""Magnitude pruning of Linear and Conv2D weights, and enforcing the masks in any training loop.

A mask is a non-persistent buffer of its layer, so the state-dict keys do not change and every
`Pruner` of a model sees the same masks. A hook zeroes the gradients of pruned weights, but
optimizer momentum can still move them. After a backward pass the masks are applied again, at the
latest before the next forward pass or `state_dict` call.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from paddle_vit.errors import AlreadyPrunedError, UserError
from paddle_vit.models.introspection import get_block_matrices, match_parameter_names
from paddle_vit.models.vit import ViT
from paddle_vit.pruning.masks import (
    check_sparsity,
    create_bank_mask,
    create_global_masks,
    create_magnitude_mask,
    normalize_qkv_scores,
)
from paddle_vit.threads import create_global_lock

type Masks = dict[str, np.ndarray]

# A model runs on several threads, and none may start on unmasked weights.
_LOCK = create_global_lock()


class Pruner:
    """Prunes the Linear and Conv2D weights of any `nn.Layer`, in place. Biases are not pruned.

    Args:
        model: The model to prune.
        layers: Shell patterns for layer names, such as `"encoder.*.mlp"`. The default selects the
            encoder blocks of a ViT, and every Linear and Conv2D layer of other models.

    Raises:
        UserError: `model` has no Linear or Conv2D layer, or a pattern matches none.
    """

    def __init__(self, model: nn.Layer, layers: str | Iterable[str] | None = None) -> None:
        self.model = model
        self._prunable = _get_prunable_layers(model)
        if not self._prunable:
            raise UserError(f"model {type(model).__name__} has no Linear or Conv2D layer to prune")
        if layers is None:  # a ViT's embedding and classifier head are small and sensitive
            layers = "encoder" if isinstance(model, ViT) else "*"
        patterns = [layers] if isinstance(layers, str) else list(layers) or [""]
        selected = match_parameter_names(self._prunable, patterns, "layers")
        self.layers = {key: layer for key, layer in self._prunable.items() if key in selected}

    @property
    def masks(self) -> Masks:
        """The boolean mask of every pruned layer, by state-dict key. True marks a kept weight."""
        return get_masks(self.model)

    @property
    def sparsity(self) -> float:
        """The pruned fraction of the selected layers' weights, from 0 to 1."""
        sizes = [int(layer.weight.size) for layer in self.layers.values()]
        return float(np.average(list(self.report().values()), weights=sizes))

    def report(self) -> dict[str, float]:
        """Measure the sparsity of each selected layer.

        Returns:
            The pruned fraction, from 0 to 1, by the state-dict key of the layer's weight.
        """
        masks = self.masks
        return {key: float(1 - masks[key].mean()) if key in masks else 0.0 for key in self.layers}

    def prune(
        self, sparsity: float, bank_size: int | None = None, *, globally: bool = False
    ) -> None:
        """Prune the weights of smallest magnitude.

        Args:
            sparsity: The fraction of each layer to prune, from 0 to 1, including earlier pruning.
            bank_size: Reach `sparsity` in each bank of this many inputs of each Linear output.
                Convolutions are still pruned per layer.
            globally: Reach `sparsity` over all selected layers together, with one threshold.

        Raises:
            UserError: An argument is invalid, a weight is not finite, or a layer is already
                pruned beyond `sparsity`. The model is then unchanged.
        """
        self.set_masks(self.compute_masks(sparsity, bank_size, globally=globally))

    def compute_masks(
        self, sparsity: float, bank_size: int | None = None, *, globally: bool = False
    ) -> Masks:
        """Return the masks that `prune` would set, with its arguments and errors.

        Args:
            sparsity: The fraction of weights to prune, from 0 to 1.
            bank_size: Reach `sparsity` in each bank of this many inputs.
            globally: Use one magnitude threshold for all layers.

        Returns:
            A boolean array of each weight's shape, True where it is kept, by state-dict key.

        Raises:
            UserError: An argument is invalid, or the model is already sparser.
        """
        check_sparsity(sparsity, bank_size)
        if globally and bank_size:
            raise UserError(
                f"--global (globally=True) cannot be combined with bank_size={bank_size}, "
                "which fixes the sparsity of every bank"
            )
        previous_masks, scores, column_slices = self.masks, {}, get_block_matrices(self.model)
        for key, layer in self.layers.items():
            scores[key] = np.abs(layer.weight.astype("float32").numpy())
            if not np.isfinite(scores[key]).all():
                raise UserError(f"{key} contains NaN or infinite values; expected finite weights")
            normalize_qkv_scores(scores[key], column_slices.get(key, []))
            if key in previous_masks:
                scores[key][~previous_masks[key]] = -1
        if globally:
            masks = create_global_masks(scores, sparsity)
        else:
            masks = {
                key: create_bank_mask(score, sparsity, bank_size)
                if bank_size and score.ndim == 2
                else create_magnitude_mask(score, sparsity)
                for key, score in scores.items()
            }
        for key in masks.keys() & previous_masks.keys():
            if (masks[key] & ~previous_masks[key]).any():
                scope = " in some of its banks" if bank_size else ""
                raise AlreadyPrunedError(
                    f"{key} is already pruned beyond sparsity={float(sparsity):g}{scope} "
                    f"({1 - previous_masks[key].mean():.1%} overall), and pruning cannot be undone"
                )
        return masks

    def set_masks(self, masks: Mapping[str, np.ndarray]) -> None:
        """Install masks on the model and zero the weights that they prune.

        Args:
            masks: Boolean arrays of the weights' shapes, by state-dict key. True keeps a weight.

        Raises:
            UserError: A key or shape matches no Linear or Conv2D weight. The model is unchanged.
        """
        for key, mask in masks.items():
            if key not in self._prunable:
                raise UserError(f"masks has the key {key!r}; expected a Linear or Conv2D weight's")
            if list(mask.shape) != (expected := list(self._prunable[key].weight.shape)):
                raise UserError(f"masks[{key!r}] has shape {list(mask.shape)}; expected {expected}")
        for key, mask in masks.items():
            if not hasattr(self.model, "_mask_enforcer"):
                self.model._mask_enforcer = MaskEnforcer(self.model)
            self.model._mask_enforcer.set_mask(self._prunable[key], mask)

    def attach(self, optimizer: Any) -> None:
        """Zero the pruned weights immediately after each optimizer step.

        Args:
            optimizer: A Paddle optimizer. Its `step` method is wrapped.
        """
        step = optimizer.step

        def step_and_apply_masks(*args: Any, **kwargs: Any) -> Any:
            result = step(*args, **kwargs)
            apply_masks(self.model)
            return result

        optimizer.step = step_and_apply_masks


class MaskEnforcer:
    """The hooks that keep the pruned weights of one model at zero."""

    def __init__(self, model: nn.Layer) -> None:
        self.layers: list[Any] = []
        self.hooked_weight_ids: set[int] = set()
        self.is_dirty = False  # whether pruned weights may be nonzero
        model.register_forward_pre_hook(self.apply_masks)
        model.register_state_dict_hook(self.apply_masks)

    def set_mask(self, layer: Any, mask: np.ndarray) -> None:
        tensor = paddle.to_tensor(mask.astype(np.float32), place=layer.weight.place)
        tensor = tensor.astype(layer.weight.dtype)
        if "weight_mask" in layer._buffers:
            paddle.assign(tensor, layer.weight_mask)
        else:
            layer.register_buffer("weight_mask", tensor, persistable=False)
            self.layers.append(layer)
        _zero_pruned_weights(layer)
        self.apply_masks()

    def apply_masks(self, *_: Any) -> None:
        with _LOCK:
            for layer in self.layers:
                # Hooks are registered here, because a weight may have been copied or unfrozen.
                weight = layer.weight
                if id(weight) not in self.hooked_weight_ids and not weight.stop_gradient:
                    self.hooked_weight_ids.add(id(weight))
                    # Python cannot collect a reference cycle through a gradient hook.
                    arguments = weakref.ref(self), layer.weight_mask
                    weight.register_hook(functools.partial(_mask_gradient, *arguments))
                if self.is_dirty:
                    _zero_pruned_weights(layer)
            self.is_dirty = False


def _mask_gradient(reference: weakref.ref[MaskEnforcer], mask: Tensor, gradient: Tensor) -> Tensor:
    if enforcer := reference():
        enforcer.is_dirty = True
    return gradient * mask


def get_masks(model: nn.Layer) -> Masks:
    """Return the boolean mask of each pruned layer, by the state-dict key of its weight."""
    return {
        key: layer.weight_mask.numpy() != 0
        for key, layer in _get_prunable_layers(model).items()
        if "weight_mask" in layer._buffers
    }


def apply_masks(model: nn.Layer) -> None:
    """Zero the pruned weights now, including those of sublayers that were pruned separately."""
    for layer in model.sublayers(include_self=True):
        if enforcer := getattr(layer, "_mask_enforcer", None):
            enforcer.is_dirty = True
            enforcer.apply_masks()


def _get_prunable_layers(model: nn.Layer) -> dict[str, Any]:
    return {
        f"{name}.weight".lstrip("."): layer
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(layer, nn.Linear | nn.Conv2D)
    }


@paddle.no_grad()
def _zero_pruned_weights(layer: Any) -> None:
    layer.weight.multiply_(layer.weight_mask)
