"""Knowledge distillation from a teacher's logits and, between ViTs, its features and tokens."""

from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor, nn

from paddle_vit.config import Recipe
from paddle_vit.data.batches import Batch
from paddle_vit.data.split import Split, allocate_array
from paddle_vit.inference.classifier import Classifier
from paddle_vit.inference.inputs import load_model_inputs
from paddle_vit.models.builder import derive_spec
from paddle_vit.models.introspection import capture_inputs, get_distillation_layers, select_tokens
from paddle_vit.models.resample import create_resampling_matrix
from paddle_vit.models.spec import ModelSpec
from paddle_vit.numerics import softmax
from paddle_vit.progress import iterate_chunks, logger
from paddle_vit.pruning.solvers import Regression
from paddle_vit.runtime.device import map_single_core
from paddle_vit.runtime.engine import collect_layer_inputs
from paddle_vit.training.losses import Loss, Objective, cross_entropy

_TEMPERATURE = 1.5
_LEVELS_PER_STD = 24  # of the int8 quantization of token targets
_LABEL_WEIGHT, _FEATURE_WEIGHT, _TOKEN_WEIGHT = 0.25, 8.0, 16.0
_CALIBRATION_IMAGE_COUNT = 256


class Teacher:
    """Computes a student's targets. Token statistics are calibrated on `sample` [N, C, H, W]."""

    def __init__(
        self,
        model: nn.Layer,
        spec: ModelSpec,
        student_spec: ModelSpec,
        sample: np.ndarray,
        bf16: bool,
        threads: int,
    ) -> None:
        self.model, self.spec, self.bf16, self.threads = model, spec, bf16, threads
        are_both_vits = spec.model == student_spec.model == "vit"
        self.has_token_targets = are_both_vits and spec.is_cls_token == student_spec.is_cls_token
        if self.has_token_targets:
            self._token_resampler = _create_token_resampler(spec, student_spec)
            tokens, features, _ = self._run_forward(sample)
            tokens = self._align_tokens(tokens)
            self.token_mean = tokens.mean(axis=(0, 1))
            self.token_std = tokens.std(axis=(0, 1)) + 1e-3
            self.feature_variance = float(features.var(axis=0).mean()) + 1e-6

    def compute_targets(self, images: np.ndarray) -> Batch:
        """Return the targets for `images` [N, C, H, W], which are normalized for the teacher."""
        *activations, logits = self._run_forward(images)
        targets = {"probabilities": softmax(logits, _TEMPERATURE)}
        if self.has_token_targets:
            tokens, targets["features"] = activations
            chunks = np.array_split(tokens, 1 + len(tokens) // 16)
            quantized = map_single_core(self._quantize_tokens, chunks, self.threads)
            targets["tokens"] = np.concatenate(quantized)
        return targets

    def _run_forward(self, images: np.ndarray) -> list[np.ndarray]:
        layers = get_distillation_layers(self.model) if self.has_token_targets else []
        return collect_layer_inputs(layers, self.model, images, self.threads, bf16=self.bf16)

    def _align_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Standardize `tokens`, and resample them to the student's patch grid."""
        tokens = _standardize_tokens(tokens)
        return tokens if self._token_resampler is None else self._token_resampler @ tokens

    def _quantize_tokens(self, tokens: np.ndarray) -> np.ndarray:
        levels = (self._align_tokens(tokens) - self.token_mean) * (_LEVELS_PER_STD / self.token_std)
        return np.rint(levels).clip(-127, 127).astype(np.int8)


class TeacherCache:
    """The teacher's targets for each training image and its horizontal flip, computed once."""

    def __init__(
        self, teacher: Teacher, pixels: np.ndarray, normalize: Callable[..., np.ndarray], flip: bool
    ) -> None:
        view_count = 1 + flip
        self.targets: Batch = {}  # each [images, views, ...]
        logger.info("caching the teacher's targets for the training images")
        for rows in iterate_chunks("teacher", len(pixels), 128):
            for view in range(view_count):
                images = pixels[rows, :, ::-1] if view else pixels[rows]
                for name, values in teacher.compute_targets(normalize(images)).items():
                    if name not in self.targets:
                        shape = len(pixels), view_count, *values.shape[1:]
                        self.targets[name] = allocate_array(shape, values.dtype)
                    self.targets[name][rows, view] = values

    def get_targets(self, batch: Batch) -> Batch:
        """Under CutMix, a token's target comes from the source image of its patch."""
        base, pasted = (divmod(batch[name], 2) for name in ("views", "other_views"))
        mix_ratio = batch["boxes"].mean(axis=1, dtype=np.float32, keepdims=True)
        targets = {}
        for name, cached in self.targets.items():
            if name == "tokens":
                class_token_count = cached.shape[2] - batch["boxes"].shape[1]
                is_pasted = np.pad(batch["boxes"], [(0, 0), (class_token_count, 0)])
                targets[name] = np.where(is_pasted[..., None], cached[pasted], cached[base])
            else:
                targets[name] = cached[base] * (1 - mix_ratio) + cached[pasted] * mix_ratio
        return targets


class Distillation(Objective):
    """The distillation loss. Batches are preprocessed for the teacher, then for the student."""

    def __init__(
        self,
        model: nn.Layer,
        spec: ModelSpec,
        recipe: Recipe,
        loss: Loss | None,
        teacher: Classifier,
        train: Split,
        threads: int,
    ) -> None:
        super().__init__(model, spec, recipe, loss)
        teacher_spec = derive_spec(teacher.spec, teacher.model)  # the model may be modified
        indices = np.arange(0, len(train), 1 + len(train) // _CALIBRATION_IMAGE_COUNT)
        sample = load_model_inputs(train, indices, teacher_spec, threads)
        self.teacher = Teacher(teacher.model, teacher_spec, spec, sample, recipe.bf16, threads)
        # Cached token targets are invalid if augmentation moves patches.
        moves_patches = recipe.shift or recipe.vertical_flip or recipe.auto_transforms
        self.cache = None
        if not (moves_patches or train.are_tensors):
            pixels = train.load_pixels(teacher_spec.rule, threads)
            self.cache = TeacherCache(self.teacher, pixels, teacher.normalize, recipe.flip)
        if self.teacher.has_token_targets:
            self._add_projections(sample)

    def _add_projections(self, sample: np.ndarray) -> None:
        """Add trainable projections from the student's tokens and features to the teacher's.

        Their attribute names, `reader` and `feature_reader`, are keys in the resume state.
        """
        teacher = self.teacher
        if self.spec.hidden == teacher.spec.hidden:
            weight, bias = np.diag(1 / teacher.token_std), -teacher.token_mean / teacher.token_std
            self.feature_reader = nn.Identity()
        else:
            targets, layers = teacher.compute_targets(sample), get_distillation_layers(self.model)
            images = self._convert_for_student(sample)
            tokens, features, _ = collect_layer_inputs(layers, self.model, images, teacher.threads)
            target_tokens = targets["tokens"] / np.float32(_LEVELS_PER_STD)
            weight, bias = Regression(_standardize_tokens(tokens), target_tokens).solve()
            self.feature_reader = _create_linear(*Regression(features, targets["features"]).solve())
        self.reader = nn.Sequential(nn.LayerNorm(self.spec.hidden), _create_linear(weight, bias))

    def _convert_for_student(self, images: np.ndarray) -> np.ndarray:
        """Resize and renormalize the teacher's inputs [N, C, H, W]."""
        student, teacher = self.spec, self.teacher.spec
        if student.img_size != teacher.img_size:
            resampler = create_resampling_matrix(teacher.img_size, student.img_size)
            images = resampler @ images @ resampler.T
        scale = np.divide(teacher.std, student.std, dtype=np.float32)
        offset = (np.subtract(teacher.mean, student.mean) / student.std).astype(np.float32)
        return images * scale[:, None, None] + offset[:, None, None]

    def prepare_inputs(self, batch: Batch, batch_size: int, step: int, total_steps: int) -> Batch:
        inputs = super().prepare_inputs(batch, batch_size, step, total_steps)
        if not len(batch["images"]):  # a rank's shard of the last batch may be empty
            return inputs
        inputs["images"] = self._convert_for_student(batch["images"])
        if self.cache:
            inputs |= self.cache.get_targets(batch)
        else:
            inputs |= self.teacher.compute_targets(batch["images"])
        if "positions" in inputs and "tokens" in inputs:
            image_indices = np.arange(len(inputs["tokens"]))[:, None]
            inputs["tokens"] = inputs["tokens"][image_indices, inputs["positions"]]
        return inputs

    def forward(
        self, images: Tensor, positions: Tensor | None = None, **targets: Any
    ) -> tuple[Tensor, Tensor]:
        layers = get_distillation_layers(self.model) if self.teacher.has_token_targets else []
        with select_tokens(self.model, positions), capture_inputs(layers) as activations:
            logits = self.model(images)
        probabilities = targets.pop("probabilities")
        loss = _TEMPERATURE**2 * cross_entropy(logits / _TEMPERATURE, probabilities).sum()
        if self.teacher.has_token_targets:
            tokens, features = self.reader(activations[0]), self.feature_reader(activations[1])
            target_tokens = targets.pop("tokens").astype("float32").scale_(1 / _LEVELS_PER_STD)
            loss += _TOKEN_WEIGHT * (tokens - target_tokens).square().sum() / tokens[0].size
            feature_error = (features - targets.pop("features")).square().mean(axis=1).sum()
            loss += _FEATURE_WEIGHT / self.teacher.feature_variance * feature_error
        label_loss, correct_count = self.compute_label_loss(logits, **targets)
        return loss + _LABEL_WEIGHT * label_loss, correct_count


def _standardize_tokens(tokens: np.ndarray) -> np.ndarray:
    """Apply LayerNorm without its affine parameters; the next block ignores a token's scale."""
    centered = tokens - tokens.mean(axis=-1, keepdims=True)
    variance = np.einsum("...f,...f->...", centered, centered) / tokens.shape[-1]
    return centered / np.sqrt(variance + 1e-5)[..., None]


def _create_token_resampler(teacher: ModelSpec, student: ModelSpec) -> np.ndarray | None:
    """Return [student tokens, teacher tokens], which resizes the patch grid, or None if equal."""
    if teacher.patch == student.patch:
        return None
    offset = int(teacher.is_cls_token)
    axis_resampler = create_resampling_matrix(teacher.patch, student.patch)
    resampler = np.eye(offset + student.patch**2, offset + teacher.patch**2, dtype=np.float32)
    resampler[offset:, offset:] = np.kron(axis_resampler, axis_resampler)
    return resampler


def _create_linear(weight: np.ndarray, bias: np.ndarray) -> nn.Linear:
    layer = nn.Linear(*weight.shape)
    layer.weight.set_value(weight.astype(np.float32))
    layer.bias.set_value(bias.astype(np.float32))
    return layer
