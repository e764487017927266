"""Structured pruning of a ViT: fewer patches, features, heads, MLP units or blocks.

The student keeps the parts of the teacher that its predictions on calibration images are most
sensitive to. Each Linear layer is then refitted in turn, from its inputs in the student to the
teacher's outputs, so it also corrects the errors of earlier layers.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from paddle import nn

from paddle_vit.errors import UserError
from paddle_vit.models.builder import build_lazy_model, build_model, get_weights
from paddle_vit.models.introspection import get_classifier_head
from paddle_vit.models.resample import resize_images, resize_vit
from paddle_vit.models.spec import ModelSpec, Weights
from paddle_vit.pruning.fisher import estimate_output_fisher
from paddle_vit.pruning.reconstruction import EmbeddingStage, HeadStage, get_token_weights
from paddle_vit.pruning.solvers import Basis, Regression, find_low_rank_basis
from paddle_vit.runtime.engine import collect_layer_inputs, run_forward

_SIZE_FIELDS = "num_layers", "hidden", "mlp_hidden", "head"
_BASIS_IMAGE_COUNT = 256


class Branch(NamedTuple):
    """A residual branch, attention or MLP. It adds `body(norm(tokens))` to the residual stream."""

    norm: Any
    body: nn.Layer
    input_projection: Any  # the first Linear layer of `body`
    output_projection: Any  # the last

    def to_layer(self) -> nn.Layer:
        return nn.Sequential(self.norm, self.body)


class Projection(NamedTuple):
    """Linear maps between the internal features of a teacher's and a student's branch."""

    to_student: np.ndarray  # [teacher, student], applied after the input projection
    to_teacher: np.ndarray  # [student, teacher], applied before the output projection


def prune_structure(
    model: Any, spec: ModelSpec, inputs: np.ndarray, target: ModelSpec, threads: int | None = None
) -> Weights:
    """Return weights for the `target` ViT that approximate `model` on `inputs` [N, C, H, W]."""
    _check_target(spec, target)
    teacher_logits = run_forward(model, inputs, threads)
    spec, weights = resize_vit(spec, get_weights(model), target.img_size, target.patch)
    student, inputs = build_model(spec, weights), resize_images(inputs, target.img_size)
    student.eval()
    if _get_sizes(target) != _get_sizes(spec):
        student = StructuredPruner(student, spec, target, threads).fit_student(inputs)
    head = get_classifier_head(student)
    features, _ = collect_layer_inputs([head], student, inputs, threads)
    # The head gets only one sample per image, so it needs more regularization.
    _refit_linear(head, features, teacher_logits, damping=0.01 + target.hidden / len(inputs) / 4)
    return get_weights(student)


def _get_sizes(spec: ModelSpec) -> dict[str, int]:
    return {name: getattr(spec, name) for name in _SIZE_FIELDS}


def _check_target(spec: ModelSpec, target: ModelSpec) -> None:
    if spec.model != "vit":
        raise UserError(f"structured pruning requires the built-in ViT, not a {spec.model} model")
    is_larger = (
        target.num_layers > spec.num_layers
        or target.hidden > spec.hidden
        or target.mlp_hidden > spec.mlp_hidden
        or target.hidden // target.head > spec.hidden // spec.head
    )
    is_uneven = target.hidden % target.head or (target.head > spec.head and target.head % spec.head)
    if is_larger or is_uneven or target.is_cls_token != spec.is_cls_token:
        raise UserError(
            f"a ViT with {_get_sizes(spec)} cannot be pruned to {_get_sizes(target)}: no size may "
            "grow, including hidden / head; heads can only be removed or all split evenly; and "
            f"is_cls_token must remain {spec.is_cls_token}"
        )


class StructuredPruner:
    """Fits the student branch by branch, and tracks the residual streams of both models."""

    def __init__(
        self, teacher: Any, spec: ModelSpec, target: ModelSpec, threads: int | None
    ) -> None:
        self.teacher, self.spec, self.target, self.threads = teacher, spec, target, threads
        self.student: Any = build_lazy_model(target)

    def fit_student(self, inputs: np.ndarray) -> Any:
        teacher, blocks = self.teacher, _get_branches(self.teacher)
        layers = {str(index): block[0].output_projection for index, block in enumerate(blocks)}
        fishers = list(estimate_output_fisher(teacher, layers, inputs, self.threads).values())
        self.teacher_tokens = run_forward(EmbeddingStage(teacher), inputs, self.threads)
        total_fisher = np.sum([fisher / fisher.trace() for fisher in fishers], 0)
        self.stream_basis = self._find_stream_basis(blocks, total_fisher)
        self._project_embedding_and_head()
        self.student_tokens = _matmul(self.teacher_tokens, self.stream_basis.encoder)

        # The MLP of a kept block also approximates the removed blocks that follow it.
        starts = np.linspace(0, len(blocks) - 1, self.target.num_layers).round().astype(int)
        stops = [*starts[1:], len(blocks)]
        for (attention, mlp), start, stop in zip(_get_branches(self.student), starts, stops):
            self._fit_attention(blocks[start][0], attention, fishers[start])
            removed = [branch for block in blocks[start + 1 : stop] for branch in block]
            self._fit_mlp(blocks[start][1], mlp, removed, fishers[min(stop, len(blocks) - 1)])

        staged_logits = run_forward(HeadStage(teacher), self.teacher_tokens[:2], self.threads)
        logits = run_forward(teacher, inputs[:2], self.threads)
        if not np.allclose(staged_logits, logits, rtol=1e-2, atol=1e-2):
            raise UserError(
                "structured pruning requires the built-in forward pass, but this ViT's logits "
                f"differ from it by {np.abs(staged_logits - logits).max():.3g}"
            )
        return self.student

    def _find_stream_basis(self, blocks: list[tuple[Branch, Branch]], fisher: np.ndarray) -> Basis:
        """Return one basis for the whole residual stream, in which LayerNorm only rescales."""
        teacher_width, student_width = self.spec.hidden, self.target.hidden
        if student_width == teacher_width:
            return Basis(np.eye(teacher_width), np.eye(teacher_width))
        tokens = self.teacher_tokens[:_BASIS_IMAGE_COUNT]
        moments = np.zeros((teacher_width, teacher_width))
        for branch in (branch for block in blocks for branch in block):
            weights = get_token_weights(self.teacher, branch.input_projection, tokens.shape[1])
            normalized = tokens / (tokens.std(axis=2, keepdims=True) + 1e-6)
            moments += _compute_moments(normalized, weights)
            tokens = tokens + run_forward(branch.to_layer(), tokens, self.threads)
        # LayerNorm discards the mean, so both models use zero-mean subspaces. Random axes avoid
        # outlier features, which would lose precision in 8-bit and 16-bit arithmetic.
        teacher_axes, student_axes = map(_create_zero_mean_axes, (teacher_width, student_width))
        moments, fisher = (teacher_axes.T @ matrix @ teacher_axes for matrix in (moments, fisher))
        (encoder, decoder), _ = find_low_rank_basis(moments, fisher, student_width - 1)
        return Basis(
            teacher_axes @ encoder @ student_axes.T, student_axes @ decoder @ teacher_axes.T
        )

    def _project_embedding_and_head(self) -> None:
        teacher, student, encoder = self.teacher, self.student, self.stream_basis.encoder
        _set_parameters(student.emb, *(part @ encoder for part in _get_parameters(teacher.emb)))
        _set_value(student.pos_embedding, teacher.pos_embedding.numpy() @ encoder)
        if teacher.cls_token is not None:
            _set_value(student.cls_token, teacher.cls_token.numpy() @ encoder)
        weight, bias = self._project_norm(teacher.fc[0], student.fc[0], teacher.fc[1])
        _set_parameters(student.fc[1], weight, bias)

    def _project_norm(
        self, teacher_norm: Any, student_norm: Any, next_linear: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set `student_norm`, and return the weight and bias of `next_linear` for its outputs."""
        (gamma, beta), (weight, bias) = _get_parameters(teacher_norm), _get_parameters(next_linear)
        student_width, teacher_width = self.stream_basis.decoder.shape
        if student_width == teacher_width:
            _set_parameters(student_norm, gamma, beta)
            return weight, bias
        # gamma and beta apply to the teacher's features, so they are folded into the Linear layer.
        _set_parameters(student_norm, np.ones(student_width), np.zeros(student_width))
        decoder = np.sqrt(teacher_width / student_width) * self.stream_basis.decoder
        return decoder * gamma @ weight, bias + beta @ weight

    def _fit_attention(self, teacher: Branch, student: Branch, fisher: np.ndarray) -> None:
        """Reduce the rank of each head, and keep the most important heads."""
        normalized, context = self._run_teacher_branch(teacher)
        num_heads, head_dim = self.spec.head, self.target.hidden // self.target.head
        # A head that is split gives each part its attention weights and a slice of its values.
        split_count = max(1, self.target.head // num_heads)
        weights = get_token_weights(self.teacher, teacher.output_projection, context.shape[1])
        qkv = run_forward(teacher.input_projection, normalized, self.threads)
        queries, keys, _ = qkv.reshape(*qkv.shape[:2], 3, num_heads, -1).transpose(2, 3, 0, 1, 4)
        keys = keys - keys.mean(axis=2, keepdims=True)  # softmax is invariant to the mean key
        context = context - np.average(context.mean(axis=0), axis=0, weights=weights)
        values = np.split(context, num_heads, axis=2)
        output_weights = np.split(teacher.output_projection.weight.numpy(), num_heads)
        candidates = []
        for head in range(num_heads):
            query_basis, _ = find_low_rank_basis(
                _compute_moments(queries[head], weights), _compute_moments(keys[head]), head_dim
            )
            value_fisher = output_weights[head] @ fisher @ output_weights[head].T
            (encoder, decoder), importance = find_low_rank_basis(
                _compute_moments(values[head], weights), value_fisher, head_dim * split_count
            )
            for part in zip(np.split(encoder, split_count, axis=1), np.split(decoder, split_count)):
                candidates.append((importance, (head, query_basis, Basis(*part))))
        candidates.sort(key=lambda candidate: -candidate[0])
        kept_heads = [head for _, head in candidates[: self.target.head]]
        projection = _create_head_projection(kept_heads, self.spec.hidden)
        self._fit_branch(teacher, student, projection, normalized)

    def _fit_mlp(
        self, teacher: Branch, student: Branch, removed: list[Branch], fisher: np.ndarray
    ) -> None:
        """Keep the MLP units that best predict the residual, in the metric of `fisher`."""
        normalized, activations = self._run_teacher_branch(teacher)
        for branch in removed:
            output = run_forward(branch.to_layer(), self.teacher_tokens, self.threads)
            self.teacher_tokens = self.teacher_tokens + output
        keep_indices = np.arange(self.spec.mlp_hidden)
        if self.target.mlp_hidden < self.spec.mlp_hidden:
            decoder = self.stream_basis.decoder
            eigenvalues, eigenvectors = np.linalg.eigh(decoder @ fisher @ decoder.T)
            targets = _matmul(self._compute_residual(), eigenvectors * np.sqrt(eigenvalues.clip(0)))
            regression = Regression(activations, targets, self._compute_sample_weight(student))
            keep_indices = regression.select_features(self.target.mlp_hidden)
        selection = np.eye(self.spec.mlp_hidden, dtype=np.float32)[keep_indices]
        self._fit_branch(teacher, student, Projection(selection.T, selection), normalized)

    def _run_teacher_branch(self, branch: Branch) -> tuple[np.ndarray, np.ndarray]:
        """Advance the teacher's tokens, and return the inputs of the branch's two projections."""
        layers = [branch.input_projection, branch.output_projection]
        normalized, activations, output = collect_layer_inputs(
            layers, branch.to_layer(), self.teacher_tokens, self.threads
        )
        self.teacher_tokens = self.teacher_tokens + output
        return normalized, activations

    def _fit_branch(
        self, teacher: Branch, student: Branch, projection: Projection, teacher_inputs: np.ndarray
    ) -> None:
        """Initialize `student` from `teacher`, refit it, and advance the student's tokens."""
        (to_student, to_teacher), encoder = projection, self.stream_basis.encoder
        weight, bias = self._project_norm(teacher.norm, student.norm, teacher.input_projection)
        _set_parameters(student.input_projection, weight @ to_student, bias @ to_student)
        weight, bias = _get_parameters(teacher.output_projection)
        _set_parameters(student.output_projection, to_teacher @ weight @ encoder, bias @ encoder)

        inputs = run_forward(student.norm, self.student_tokens, self.threads)
        weights = get_token_weights(self.student, student.input_projection, inputs.shape[1])
        weight, bias = (part @ to_student for part in _get_parameters(teacher.input_projection))
        targets = _matmul(teacher_inputs, weight) + bias
        _refit_linear(student.input_projection, inputs, targets, sample_weight=weights)

        layer = student.output_projection
        activations, _ = collect_layer_inputs([layer], student.body, inputs, self.threads)
        targets, weights = self._compute_residual(), self._compute_sample_weight(student)
        output = _refit_linear(layer, activations, targets, sample_weight=weights)
        self.student_tokens = self.student_tokens + output

    def _compute_residual(self) -> np.ndarray:
        """Return the teacher's tokens in the student's basis, minus the student's tokens."""
        return _matmul(self.teacher_tokens, self.stream_basis.encoder) - self.student_tokens

    def _compute_sample_weight(self, student: Branch) -> np.ndarray:
        """Weight each token by its inverse variance, since the next LayerNorm rescales it."""
        tokens = self.teacher_tokens
        weights = get_token_weights(self.student, student.output_projection, tokens.shape[1])
        return weights / (tokens.var(axis=2) + 1e-12)


def _get_branches(vit: Any) -> list[tuple[Branch, Branch]]:
    """Return the attention branch and the MLP branch of each block."""
    return [
        (
            Branch(block.layer1, block.msa, block.msa.qkv, block.msa.out),
            Branch(block.layer2, block.mlp, block.mlp.fc1, block.mlp.fc2),
        )
        for block in vit.encoder
    ]


def _create_head_projection(
    heads: Sequence[tuple[int, Basis, Basis]], teacher_width: int
) -> Projection:
    """`heads` holds a teacher head's index, query basis and value basis for each student head."""
    teacher_head_dim, student_head_dim = heads[0][1].encoder.shape
    student_width = len(heads) * student_head_dim
    to_student = np.zeros((3, teacher_width, 3, student_width), np.float32)
    to_teacher = np.zeros((student_width, teacher_width), np.float32)
    query_scale = np.sqrt(student_width / teacher_width)  # attention divides by sqrt(width)
    for student_head, (teacher_head, query_basis, value_basis) in enumerate(heads):
        teacher = slice(teacher_head * teacher_head_dim, (teacher_head + 1) * teacher_head_dim)
        student = slice(student_head * student_head_dim, (student_head + 1) * student_head_dim)
        to_student[0, teacher, 0, student] = query_basis.encoder * query_scale
        to_student[1, teacher, 1, student] = query_basis.decoder.T
        to_student[2, teacher, 2, student] = value_basis.encoder
        to_teacher[student, teacher] = value_basis.decoder
    return Projection(to_student.reshape(3 * teacher_width, 3 * student_width), to_teacher)


def _create_zero_mean_axes(width: int) -> np.ndarray:
    """Return random orthonormal columns, [width, width - 1], that each sum to zero."""
    vectors = np.random.default_rng(0).standard_normal((width, width - 1))
    return np.linalg.qr(vectors - vectors.mean(axis=0))[0]


def _refit_linear(
    layer: Any, inputs: np.ndarray, targets: np.ndarray, **options: Any
) -> np.ndarray:
    """Correct `layer` by ridge regression on its error, and return its new outputs."""
    weight, bias = _get_parameters(layer)
    error = targets - _matmul(inputs, weight) - bias
    weight_update, bias_update = Regression(inputs, error, **options).solve()
    _set_parameters(layer, weight + weight_update, bias + bias_update)
    return _matmul(inputs, weight + weight_update) + bias + bias_update


def _matmul(vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Compute `vectors @ matrix` as one product; numpy would compute one per image."""
    rows = vectors.reshape(-1, len(matrix)) @ matrix.astype(np.float32)
    return rows.reshape(*vectors.shape[:-1], -1)


def _compute_moments(vectors: np.ndarray, token_weights: np.ndarray | float = 1.0) -> np.ndarray:
    """Return the weighted second moments, [F, F], of `vectors` [B, T, F]."""
    scales = np.sqrt(np.asarray(token_weights / np.mean(token_weights)), dtype=np.float32)
    rows = (vectors * scales[..., None]).reshape(-1, vectors.shape[-1])
    return (rows.T @ rows).astype(np.float64) / len(rows)


def _get_parameters(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.numpy(), layer.bias.numpy()


def _set_parameters(layer: Any, weight: np.ndarray, bias: np.ndarray) -> None:
    _set_value(layer.weight, weight)
    _set_value(layer.bias, bias)


def _set_value(parameter: Any, value: np.ndarray) -> None:
    parameter.set_value(np.ascontiguousarray(value, np.float32))
