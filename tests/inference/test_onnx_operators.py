"""Each conversion function against eager Paddle. One model computes a whole group of cases."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional

import paddle_vit as pv
from paddle_vit.models.builder import describe_model

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from onnx.reference import ReferenceEvaluator

from paddle_vit.inference import export_onnx

SHAPE = (4, 7, 6)


def create_activations():
    return [
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.ELU(0.7), nn.SELU(), nn.CELU(0.6)),
        *(nn.Silu(), nn.Swish(), nn.Mish(), nn.Tanh(), nn.Sigmoid(), nn.Tanhshrink()),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-2, 0.5), nn.Softsign(), nn.LogSigmoid()),
        *(nn.Softplus(), nn.Softplus(2, 1), nn.PReLU(), nn.PReLU(4), nn.GELU(), nn.GELU(True)),
        *(nn.Softmax(1), nn.LogSoftmax(2), nn.GLU()),
        *(nn.Dropout(0.3), nn.Dropout(0.3, mode="downscale_in_infer"), nn.Dropout2D(0.3)),
    ]


def create_arithmetic():
    return [
        lambda x: (2 - x) * x / 3 + 1 / (x.abs() + 1) - x.square(),
        lambda x: x**3 + 2**x + x.abs() ** x.tanh(),
        lambda x: x.abs().sqrt() + x.exp().rsqrt() + (x.abs() + 1).log() + x.exp().reciprocal(),
        lambda x: x.sin() + x.cos() * x.erf() + x.sign() + x.floor(),
        lambda x: paddle.scale(x, 2.0, 3.0, bias_after_scale=False),
        lambda x: x.clip(-1, 2) + x.clip(min=0) + x.clip(max=1),
        lambda x: paddle.maximum(x, x[:, :1]) + 2 * paddle.minimum(x, -x),
        lambda x: paddle.where((x > 0) & ~(x >= 2) | (x < -3), x, 0.1 * x),
        lambda x: paddle.where(x <= 1, x, 0.5) + x.masked_fill(x > 0, -1.0),
        lambda x: (x.floor() == 1).astype("float32") - (x.floor() != 0).astype("float32"),
        lambda x: (x.astype("int64") // 2).astype("float32") + x // 2,
        lambda x: x.clone() + paddle.ones_like(x) + paddle.full([paddle.shape(x)[0], 1, 1, 1], 2.0),
        lambda x: x * paddle.arange(6, dtype="float32") + paddle.to_tensor([[1.5]] * 7),
    ]


def create_reductions():
    return [
        lambda x: x.sum(1) + x.mean(1) + x.max(1) + 2 * x.min(1) + x.tanh().prod(1),
        lambda x: x.amax([2, 3]) + 2 * x.amin([-1, -2]) + x.logsumexp([2, 3]),
        lambda x: x - x.mean() + x.max() + x.sum() / 100,
        lambda x: (x > 0).sum(-1, keepdim=True).astype("float32"),
        lambda x: x.var(1) + x.std(1, unbiased=False),
        lambda x: x.norm(p=1, axis=2),
    ]


def create_pooling():
    layers_1d = (
        nn.MaxPool1D(3, 2),
        nn.AvgPool1D(4),
        nn.AdaptiveAvgPool1D(5),
        nn.AdaptiveMaxPool1D(1),
    )
    return [
        *(nn.MaxPool2D(2), nn.MaxPool2D(3, 2, 1, ceil_mode=True), nn.MaxPool2D(3, 2, "SAME")),
        *(nn.AvgPool2D([3, 2]), nn.AvgPool2D(2, ceil_mode=True), nn.AvgPool2D(3, 2, 1)),
        nn.AvgPool2D(3, 2, 1, exclusive=False),
        nn.AvgPool2D(3, 2, 1, ceil_mode=True),
        nn.AvgPool2D(3, 2, 1, ceil_mode=True, exclusive=False),
        nn.AvgPool2D(2, ceil_mode=True, exclusive=False),
        *(nn.AdaptiveAvgPool2D(1), nn.AdaptiveAvgPool2D([3, 4]), nn.AdaptiveMaxPool2D([2, 3])),
        *(nn.Sequential(nn.Flatten(2), layer) for layer in layers_1d),
    ]


def create_normalization():
    no_affine = {"weight_attr": False, "bias_attr": False}
    return [
        *(nn.LayerNorm(6), nn.LayerNorm([7, 6], 1e-3), nn.LayerNorm(6, **no_affine)),
        *(nn.BatchNorm2D(4, epsilon=0.1), nn.BatchNorm2D(4, **no_affine)),
        nn.Sequential(nn.Flatten(), nn.BatchNorm1D(168)),
        *(nn.GroupNorm(2, 4, 0.1), nn.GroupNorm(1, 4, **no_affine)),
        *(nn.InstanceNorm2D(4, 0.1), nn.InstanceNorm2D(4, **no_affine)),
        lambda x: x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        lambda x: functional.normalize(x, axis=-1),
    ]


def create_linear_layers():
    linear = nn.Linear(6, 6)
    weight, bias = linear.weight, linear.bias
    return [
        *(nn.Conv2D(4, 2, 3, [2, 1], [1, 2]), nn.Conv2D(4, 4, 3, groups=4, padding=1)),
        *(nn.Conv2D(4, 2, 2, dilation=2, groups=2), nn.Conv2D(4, 2, 4, 2, "SAME")),
        *(nn.Conv2D(4, 2, 3, padding=[0, 1, 2, 3]), nn.Conv2D(4, 2, 3, padding="VALID")),
        nn.Sequential(nn.Flatten(2), nn.Conv1D(4, 2, 3, padding=1)),
        nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoderLayer(6, 2, 8)),
        *(linear, nn.Linear(6, 3, bias_attr=False)),
        lambda x: paddle._C_ops.linear_v2(x, weight, bias, False),
        lambda x: paddle._C_ops.linear_v2(x, weight, bias, True),
        lambda x: paddle.matmul(x, x.tanh(), transpose_x=True),
        lambda x: paddle.matmul(x, weight, transpose_y=True),
        lambda x: paddle.bmm(x[:, 0], x[:, 1, :6]),
        lambda x: paddle.einsum("bhif,bhjf->bhij", x, x.tanh()),
    ]


class Indices(nn.Layer):
    def forward(self, x):
        return x.abs().clip(max=8).astype("int64")


def create_indexing():
    embedding = nn.Embedding(9, 6)
    table = embedding.weight
    return [
        lambda x: x[:, -1, 1:],
        lambda x: x[:, ::2, None, 1:-1:3],
        lambda x: x[..., ::-1] + x.flip([1, 2]),
        lambda x: x[:, [2, 0]] + x.index_select(paddle.to_tensor([1, 3]), 1),
        lambda x: paddle.concat(x.split([1, -1, 2], 2)[::-1], 2),
        lambda x: paddle.stack(x.chunk(2, -1), -1),
        lambda x: x.unbind(1)[2],
        lambda x: x.unsqueeze([1, -1]).squeeze([1, 2]).transpose([0, 4, 3, 1, 2]),
        lambda x: (
            x.reshape([paddle.shape(x)[0] * 2, -1, 6])
            .flatten(0, 1)
            .reshape([paddle.shape(x)[0], -1])
        ),
        lambda x: x.tile([2, 1]),
        lambda x: table.tile([paddle.shape(x)[0], 1, 2]),
        lambda x: table.expand([paddle.shape(x)[0], -1, -1]),
        lambda x: x[:, :1].expand_as(x),
        nn.Sequential(Indices(), embedding),
        lambda x: functional.pad(x, [0, 0, 1, 0, 2, 1, 0, 3], value=0.5),
        *(nn.Pad2D([1, 2, 0, 3], mode, 0.5) for mode in ("constant", "reflect", "replicate")),
    ]


class Branches(nn.Layer):
    """Applies each function to the input and concatenates the flattened results."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions
        self.layers = nn.LayerList([layer for layer in functions if isinstance(layer, nn.Layer)])
        self.eval()

    def forward(self, x):
        return paddle.concat([function(x).flatten(1) for function in self.functions], axis=1)


@pytest.mark.parametrize(
    "create_functions",
    [
        create_activations,
        create_arithmetic,
        create_reductions,
        create_pooling,
        create_normalization,
        create_linear_layers,
        create_indexing,
    ],
)
def test_translated_operators_match_eager_paddle(tmp_path, create_functions):
    paddle.seed(0)
    model, rng = Branches(create_functions()), np.random.default_rng(0)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # initial values of 0 and 1 would hide a missing scale or bias
            parameter.set_value(rng.uniform(0.5, 1.5, parameter.shape).astype(np.float32))
    input_spec = paddle.static.InputSpec([None, *SHAPE], "float32", "images")
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[input_spec])
    translated = export_onnx.convert_program(tmp_path)
    run_onnxruntime = export_onnx.create_onnx_runner(translated)

    def run_reference(images):
        return ReferenceEvaluator(translated).run(None, {"images": images})[0]

    for run, batch_size in ((run_onnxruntime, 1), (run_onnxruntime, 3), (run_reference, 1)):
        images = 3 * rng.standard_normal((batch_size, *SHAPE), np.float32)
        remaining = run(images)
        for index, function in enumerate(model.functions):
            expected = function(paddle.to_tensor(images)).flatten(1).numpy()
            actual, remaining = np.split(remaining, [expected.shape[1]], axis=1)
            np.testing.assert_allclose(
                actual, expected, rtol=1e-4, atol=1e-4, err_msg=f"{run.__name__}, case {index}"
            )
        assert remaining.size == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.lgamma().digamma(), "unsupported operators 'digamma', 'lgamma'"),
        (nn.Pad2D(1, "circular"), "'pad3d' has unsupported mode='circular', expected 'constant'"),
        (
            lambda x: functional.max_pool2d(x, 2, return_mask=True)[1].astype("float32"),
            "only the first output of operator 'max_pool2d_with_index'",
        ),
    ],
    ids=["operator", "attribute", "second-output"],
)
def test_an_unsupported_model_raises_and_writes_no_file(tmp_path, function, message):
    model = Branches([function])
    classifier = pv.Classifier(model, describe_model(model, "ab", (0.5,), (0.2,), 4))
    with pytest.raises(pv.UserError, match=f"{message}.*--format paddle"):
        pv.export_model(classifier, tmp_path / "model.onnx", "onnx")
    assert not list(tmp_path.iterdir())
