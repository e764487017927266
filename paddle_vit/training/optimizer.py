"""Paddle's Adam, AdamW and SGD, Muon for a ViT's block matrices, and parameter freezing."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn

from paddle_vit.config import Recipe
from paddle_vit.errors import UserError
from paddle_vit.models.introspection import (
    get_block_matrices,
    get_matrix_keys,
    get_parameter_depths,
    match_parameter_names,
)
from paddle_vit.models.spec import Weights
from paddle_vit.runtime.engine import Engine
from paddle_vit.runtime.onednn.ops import Algebra

_BATCH_NORM_TYPES = nn.BatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D
_MUON_MOMENTUM = 0.9
_ADAM_SLOTS = "moment1_0", "moment2_0", "beta1_pow_acc_0", "beta2_pow_acc_0"


@contextlib.contextmanager
def freeze_parameters(model: nn.Layer, patterns: str | None) -> Iterator[None]:
    """Temporarily freeze the parameters that match the comma-separated shell `patterns`."""
    parameters = dict(model.named_parameters())
    keys = match_parameter_names(parameters, patterns.split(",") if patterns else [], "freeze")
    newly_frozen = [parameters[key] for key in keys if not parameters[key].stop_gradient]
    try:
        for parameter in newly_frozen:
            parameter.stop_gradient = True
        if all(parameter.stop_gradient for parameter in parameters.values()):
            raise UserError(f"every parameter is frozen (freeze={patterns!r}); nothing can train")
        yield
    finally:
        for parameter in newly_frozen:
            parameter.stop_gradient = False


def freeze_batch_norm_statistics(model: nn.Layer) -> None:
    """Stop frozen batch normalization layers from updating their running mean and variance."""
    for layer in model.sublayers():
        if isinstance(layer, _BATCH_NORM_TYPES) and getattr(layer.weight, "stop_gradient", False):
            layer.eval()


def orthogonalize(matrix: Any, algebra: Algebra) -> Any:
    """Bring the singular values near 1 by five Newton-Schulz steps (Jordan et al., 2024)."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, algebra).T
    x = algebra.cast_to_compute_dtype(matrix / ((matrix * matrix).sum() ** 0.5 + 1e-20))
    for _ in range(5):  # X <- (2.0315 G^2 - 4.7750 G) X + 3.4445 X, where G = X X^T
        gram = algebra.matmul(x, x.T)
        x = algebra.matmul(algebra.matmul(gram, gram, 2.0315, -4.7750), x, 1, 3.4445)
    return algebra.cast_to_fp32(x)


def measure_initial_scales(model: nn.Layer) -> dict[str, list[float]]:
    """Return each parameter's RMS relative to a standard initialization, per column block.

    The tutorial's attention scale makes queries larger than other weights, and a converted ViT has
    a scaled-up residual stream. Updates are multiplied by these scales to compensate for both.
    """
    column_blocks, scales = get_block_matrices(model), {}
    for key, parameter in model.named_parameters():
        weight = parameter.numpy()
        if key in column_blocks:
            standard_rms = 1 / math.sqrt(min(weight.shape))
            scales[key] = [
                _compute_rms(weight[:, columns]) / standard_rms or 1.0
                for columns in column_blocks[key]
            ]
        else:
            scales[key] = [max(1.0, _compute_rms(weight))]
    return scales


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


@dataclasses.dataclass
class _MuonBlock:
    """Columns of a weight that are orthogonalized together, such as the queries of `qkv`."""

    key: str
    columns: slice
    lr_scale: float


class Optimizer:
    """Updates block matrices with Muon, if the recipe selects it, and the rest with Paddle."""

    def __init__(
        self, recipe: Recipe, engine: Engine, initial_scales: Mapping[str, list[float]]
    ) -> None:
        self.recipe, self.engine, model = recipe, engine, engine.model
        self.parameters = {key: p for key, p in model.named_parameters() if not p.stop_gradient}
        self.muon_momenta: dict[str, paddle.Tensor] = {}
        self.muon_blocks: list[_MuonBlock] = []
        self.base_parameters: dict[str, paddle.Tensor] = {}
        self.base_lr_scales: dict[str, float] = {}
        column_blocks, depths = get_block_matrices(model), get_parameter_depths(model)
        for key, parameter in self.parameters.items():
            decay = recipe.layer_decay ** depths.get(key, 0)
            if recipe.optimizer == "muon" and key in column_blocks:
                self.muon_momenta[key] = paddle.zeros_like(parameter)
                for columns, scale in zip(column_blocks[key], initial_scales[key]):
                    self.muon_blocks.append(_MuonBlock(key, columns, decay * scale))
            else:
                scale = float(np.median(initial_scales[key])) if recipe.relative_lr else 1.0
                self.base_parameters[key], self.base_lr_scales[key] = parameter, decay * scale
        self.base_optimizer = self._create_base_optimizer()

    def _create_base_optimizer(self) -> paddle.optimizer.Optimizer:
        recipe, parameters = self.recipe, self.base_parameters
        options: dict[str, Any] = {"learning_rate": recipe.lr, "parameters": [*parameters.values()]}
        if recipe.optimizer == "sgd":
            return paddle.optimizer.SGD(**options, weight_decay=recipe.weight_decay or None)
        options["beta2"] = recipe.beta2
        if recipe.optimizer == "adam":
            return paddle.optimizer.Adam(**options, weight_decay=recipe.weight_decay or None)
        matrix_keys = get_matrix_keys(self.engine.model) & parameters.keys()
        decayed = {parameters[key].name for key in matrix_keys}
        return paddle.optimizer.AdamW(
            **options, weight_decay=recipe.weight_decay, apply_decay_param_fun=decayed.__contains__
        )

    def step(self, lr_factor: float) -> None:
        """Update the parameters from their gradients, at `lr_factor` times the peak rates."""
        if self.recipe.clip:
            self._clip_gradients()
        self.base_optimizer.set_lr(self.recipe.lr * lr_factor)
        # The guard makes Paddle number its state from 0, regardless of earlier optimizers.
        # Running on the engine's workers keeps the update within the run's thread limit.
        with self._apply_lr_scales(), paddle.utils.unique_name.guard():
            self.engine.map_parallel(lambda optimizer: optimizer.step(), [self.base_optimizer])
        self.engine.map_parallel(
            lambda block: self._update_muon(block, lr_factor), self.muon_blocks
        )

    @contextlib.contextmanager
    def _apply_lr_scales(self) -> Iterator[None]:
        """Temporarily set each parameter's `optimize_attr`, where Paddle reads its rate scale."""
        originals = {key: p.optimize_attr for key, p in self.base_parameters.items()}
        try:
            for key, parameter in self.base_parameters.items():
                scale = originals[key].get("learning_rate", 1.0) * self.base_lr_scales[key]
                parameter.optimize_attr = {**originals[key], "learning_rate": scale}
            yield
        finally:
            for key, parameter in self.base_parameters.items():
                parameter.optimize_attr = originals[key]

    def _clip_gradients(self) -> None:
        gradients = [self.engine.algebra.get_view(p.grad) for p in self.parameters.values()]
        norm = math.sqrt(sum(self.engine.map_parallel(lambda g: float((g * g).sum()), gradients)))
        if norm > self.recipe.clip:
            factor = self.recipe.clip / norm
            self.engine.map_parallel(
                lambda p: p.grad.scale_(factor), list(self.parameters.values())
            )

    def _update_muon(self, block: _MuonBlock, lr_factor: float) -> None:
        algebra, parameter, columns = self.engine.algebra, self.parameters[block.key], block.columns
        weight, momentum = (
            algebra.get_view(parameter),
            algebra.get_view(self.muon_momenta[block.key]),
        )
        gradient = algebra.get_view(parameter.grad)[:, columns]
        momentum[:, columns] = velocity = _MUON_MOMENTUM * momentum[:, columns] + gradient
        direction = orthogonalize(gradient + _MUON_MOMENTUM * velocity, algebra)  # Nesterov
        lr = self.recipe.muon_lr * lr_factor
        step_size = lr * block.lr_scale * math.sqrt(max(direction.shape) / min(direction.shape))
        decay = 1 - lr * self.recipe.weight_decay
        weight[:, columns] = weight[:, columns] * decay - step_size * direction

    def get_state(self) -> Weights:
        """Return the state as "KEY/SLOT" arrays. Paddle's own names differ between models."""
        arrays = {f"{key}/muon": momentum.numpy() for key, momentum in self.muon_momenta.items()}
        base_state = self.base_optimizer.state_dict()
        for key, parameter in self.base_parameters.items():
            for slot in _ADAM_SLOTS:
                if (name := f"{parameter.name}_{slot}") in base_state:
                    arrays[f"{key}/{slot}"] = base_state[name].numpy()
        return arrays

    def set_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load the result of `get_state`."""
        base_state = {}
        for name, array in arrays.items():
            key, slot = name.rsplit("/", 1)
            if slot == "muon":
                self.muon_momenta[key] = paddle.to_tensor(array)
            else:
                base_state[f"{self.base_parameters[key].name}_{slot}"] = paddle.to_tensor(array)
        self.base_optimizer.set_state_dict(base_state)
