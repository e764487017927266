"""Convert a pretrained ViT from timm, transformers or PaddleClas to the tutorial's state dict."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from paddle_vit.errors import UserError
from paddle_vit.models.hub import HUB_PREFIX, WEIGHTS_FILE, download_model
from paddle_vit.models.pretrained_config import (
    Config,
    LayerSettings,
    get_class_names,
    get_layer_settings,
    get_preprocessing,
    infer_paddleclas_settings,
    read_config,
    read_json,
)
from paddle_vit.models.spec import ModelSpec, Weights
from paddle_vit.numerics import convert_bf16_to_fp32
from paddle_vit.progress import logger

_SHARD_INDEX_FILE = "model.safetensors.index.json"
_PYTORCH_FILE = "pytorch_model.bin"
_TUTORIAL_EPSILON = 1e-5
_TIMM_EPSILON = 1e-6
# The largest increase of LayerNorm's epsilon, as a fraction of a token's variance. The logits of
# google/vit-base-patch16-224 move by about twice this fraction.
_EPSILON_TOLERANCE = 3e-5
_TRANSFORMERS_TO_TIMM = {
    r"^(vit|timm_model)\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)": "blocks",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(attention\.query|q_proj)": "attn.query",
    r"attention\.(attention\.key|k_proj)": "attn.key",
    r"attention\.(attention\.value|v_proj)": "attn.value",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"^layernorm": "norm",
    r"^classifier": "head",
}
_TUTORIAL_TO_TIMM_BLOCK = {
    "layer1": "norm1",
    "msa.qkv": "attn.qkv",
    "msa.out": "attn.proj",
    "layer2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}
# The parameters whose outputs are added to the residual stream.
_RESIDUAL_PARAMETER = re.compile(r"cls_token|pos_embedding|emb\.|.*\.(out|fc2)\.")


def is_pretrained(source: str) -> bool:
    """Return whether `source` is a hub name, a safetensors file or a model directory."""
    if source.startswith(HUB_PREFIX) or Path(source).suffix == ".safetensors":
        return True
    file_names = WEIGHTS_FILE, _SHARD_INDEX_FILE, _PYTORCH_FILE
    return any(Path(source, file_name).is_file() for file_name in file_names)


def load_pretrained(source: str) -> tuple[ModelSpec, Weights]:
    """Load a ViT that timm or transformers saved, at its own resolution.

    Args:
        source: `hf:OWNER/NAME[@REVISION]`, a model directory, or a safetensors file in one.

    Returns:
        The model's spec, and float32 weights with the tutorial's keys.

    Raises:
        UserError: The download fails, a file is invalid, or the architecture is unsupported.
    """
    with _report_conversion_errors(source):
        path = download_model(source) if source.startswith(HUB_PREFIX) else Path(source)
        weight_paths = _find_weight_files(path)
        config = read_config(path if path.is_dir() else path.parent)
        settings = get_layer_settings(config, source)
        tensors: Weights = {}
        for weight_path in weight_paths:
            tensors |= _read_tensors(weight_path)
        return _convert_tensors(tensors, settings, config, source)


def is_paddleclas_vit(state_dict: Weights) -> bool:
    """Return whether a bare `.pdparams` state dict has the keys of PaddleClas's ViT."""
    return {"cls_token", "pos_embed", "patch_embed.proj.weight"} <= state_dict.keys()


def convert_paddleclas_weights(
    state_dict: Weights, num_heads: int | None, source: str
) -> tuple[ModelSpec, Weights]:
    """Convert a PaddleClas ViT or DeiT, and log the preprocessing that is assumed for it.

    Args:
        state_dict: Arrays with timm's keys, and linear weights shaped [in_features, out_features].
        num_heads: The attention head count, or None for a model in PaddleClas's zoo.
        source: The path of the file. A path that contains "deit" selects DeiT's preprocessing.

    Returns:
        The model's spec, and float32 weights with the tutorial's keys.

    Raises:
        UserError: The head count is unknown, or the architecture is unsupported.
    """
    with _report_conversion_errors(source):
        tensors = {
            key: convert_bf16_to_fp32(array.T if array.ndim == 2 else array).astype(np.float32)
            for key, array in state_dict.items()
        }
        settings, config = infer_paddleclas_settings(
            source,
            embed_dim=tensors["cls_token"].size,
            block_count=_count_blocks(tensors),
            token_count=tensors["pos_embed"].shape[1],
            has_qkv_bias="blocks.0.attn.qkv.bias" in tensors,
            num_heads=num_heads,
        )
        spec, weights = _convert_tensors(tensors, settings, config, source)
    logger.warning(
        f"{source} is a PaddleClas state dict, which stores no settings; assuming "
        f"head={spec.head}, mean={spec.mean} and std={spec.std}"
    )
    return spec, weights


@contextlib.contextmanager
def _report_conversion_errors(source: str) -> Iterator[None]:
    """Convert the exceptions that unexpected tensors or settings cause into `UserError`."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{source} has an unsupported architecture: missing key {error}") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise UserError(f"the config of {source} does not match its weights ({error})") from None


def _find_weight_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the safetensors file or shards in that directory."""
    if not path.is_dir():
        paths = [path]
    elif (path / WEIGHTS_FILE).exists():
        paths = [path / WEIGHTS_FILE]
    elif (path / _SHARD_INDEX_FILE).exists():
        weight_map = read_json(path / _SHARD_INDEX_FILE).get("weight_map")
        if not weight_map:
            raise UserError(f"{path / _SHARD_INDEX_FILE} has no 'weight_map'")
        paths = [path / file_name for file_name in sorted(set(weight_map.values()))]
    else:
        raise UserError(
            f"{path} has no {WEIGHTS_FILE}, and {_PYTORCH_FILE} is unsupported: save the model "
            "with safe_serialization=True"
        )
    for weight_path in paths:
        if not weight_path.is_file():
            raise UserError(f"{weight_path} does not exist")
    return paths


def _read_tensors(path: Path) -> Weights:
    """Read a safetensors file as float32 arrays with timm's keys."""
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or not a safetensors file ({error})") from None
    tensors = {}
    for key, entry in entries:
        if entry["dtype"] == "BF16":
            values = convert_bf16_to_fp32(np.frombuffer(entry["data"], "<u2"))
        elif entry["dtype"] in ("F16", "F32", "F64"):
            values = np.frombuffer(entry["data"], f"<f{int(entry['dtype'][1:]) // 8}")
        else:
            raise UserError(f"{key} in {path} has dtype {entry['dtype']}; expected floating point")
        for pattern, replacement in _TRANSFORMERS_TO_TIMM.items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith("pooler."):  # unused by transformers' classifier
            tensors[key] = values.astype(np.float32).reshape(entry["shape"])
    return tensors


def _count_blocks(tensors: Weights) -> int:
    return len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})


def _pop_tutorial_weights(tensors: Weights) -> Weights:
    """Remove the tutorial's parameters from `tensors`; return them with its keys and shapes."""
    layer_names = {"emb": "patch_embed.proj", "fc.0": "norm", "fc.1": "head"}
    for index in range(_count_blocks(tensors)):
        for name, timm_name in _TUTORIAL_TO_TIMM_BLOCK.items():
            layer_names[f"encoder.{index}.{name}"] = f"blocks.{index}.{timm_name}"
        for suffix in ("weight", "bias"):
            keys = [f"blocks.{index}.attn.{name}.{suffix}" for name in ("query", "key", "value")]
            if keys[0] in tensors:
                fused = np.concatenate([tensors.pop(key) for key in keys])
                tensors[f"blocks.{index}.attn.qkv.{suffix}"] = fused
    weights = {"cls_token": tensors.pop("cls_token"), "pos_embedding": tensors.pop("pos_embed")}
    tensors.setdefault("head.weight", np.zeros((1, weights["cls_token"].size), np.float32))
    for name, timm_name in layer_names.items():
        weight = tensors.pop(f"{timm_name}.weight")
        zero_bias = np.zeros(len(weight), np.float32)
        weights[f"{name}.weight"] = weight.reshape(len(weight), -1).T if weight.ndim > 1 else weight
        weights[f"{name}.bias"] = tensors.pop(f"{timm_name}.bias", zero_bias)
    return weights


def _select_residual_scale(weights: Weights, epsilon: float) -> np.float32:
    """Return the factor on the residual stream that emulates a LayerNorm `epsilon`.

    LayerNorm(s * x) with the tutorial's epsilon equals LayerNorm(x) with that epsilon / s**2. The
    exact s for transformers' epsilon=1e-12 is 3,162, which overflows float16 and shrinks gradients
    to the size of Adam's epsilon. Therefore an epsilon below timm's is increased toward timm's,
    while the increase is negligible relative to the smallest token variance. That variance is
    estimated at the first block's input for an all-zero image, since the blocks add to it.
    """
    tokens = weights["pos_embedding"][0].copy()
    tokens[0] += weights["cls_token"].ravel()
    tokens[1:] += weights["emb.bias"]
    tolerated_epsilon = epsilon + _EPSILON_TOLERANCE * float(tokens.var(axis=1).min())
    emulated_epsilon = max(epsilon, min(tolerated_epsilon, _TIMM_EPSILON))
    return np.float32(math.sqrt(_TUTORIAL_EPSILON / emulated_epsilon))


def _convert_tensors(
    tensors: Weights, settings: LayerSettings, config: Config, source: str
) -> tuple[ModelSpec, Weights]:
    """Convert tensors with timm's keys and shapes, so that the tutorial's ViT has their logits."""
    embed_dim, channel_count, patch_size, patch_width = tensors["patch_embed.proj.weight"].shape
    class_names = get_class_names(config, len(tensors.get("head.weight", ())), source)
    weights = _pop_tutorial_weights(tensors)
    if tensors:
        raise UserError(
            f"{source} has an unsupported architecture: unexpected key {min(tensors)!r}"
        )
    patch_count = weights["pos_embedding"].shape[1] - 1
    grid_size = math.isqrt(patch_count)
    if grid_size**2 != patch_count or patch_width != patch_size:
        raise UserError(
            f"{source} has {patch_count} patches of {patch_size}x{patch_width} pixels: the patch "
            "or the grid is not square"
        )

    residual_scale = _select_residual_scale(weights, settings.epsilon)
    # The tutorial divides attention scores by sqrt(embed_dim), not by sqrt(head_dim).
    query_scale = math.sqrt(settings.num_heads) if settings.scales_by_head_dim else 1
    qkv_scale = np.repeat(np.array([query_scale, 1, 1], np.float32), embed_dim)
    for key, value in weights.items():
        if _RESIDUAL_PARAMETER.match(key):
            weights[key] = value * residual_scale
        elif ".qkv." in key:
            weights[key] = value * qkv_scale

    spec = ModelSpec(
        class_names,
        **get_preprocessing(config, channel_count, source),
        img_size=grid_size * patch_size,
        patch=grid_size,
        num_layers=sum(key.endswith("layer1.bias") for key in weights),
        hidden=embed_dim,
        mlp_hidden=len(weights["encoder.0.mlp.fc1.bias"]),
        head=settings.num_heads,
    )
    return spec, weights
