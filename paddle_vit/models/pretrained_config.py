"""The settings of a pretrained ViT that its tensors do not show, such as its preprocessing."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from paddle_vit.errors import UserError

type Config = dict[str, Any]

PROCESSOR_FILES = "processor_config.json", "preprocessor_config.json"  # in order of precedence
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TIMM_ARCHITECTURE = re.compile(r"(?:vit|deit)_([a-z]+)_patch\d+_\d+(?:_miil)?|(test)_vit")
_TIMM_HEAD_COUNTS = {
    "test": 2, "tiny": 3, "small": 6, "medium": 8, "base": 12, "large": 16, "huge": 16,
}  # fmt: skip
# Arguments of timm's VisionTransformer that the tensor shapes show, or that do not affect logits.
_TIMM_IGNORED_ARGUMENTS = re.compile(
    r"img_size|patch_size|in_chans|num_classes|embed_dim|depth|mlp_ratio|(qkv|proj)_bias"
    r"|\w*drop\w*_rate|weight_init|fix_init|dynamic_img_(size|pad)|attn_backend"
)
# Any argument that is in neither table must be unset: None, False or 0.
_TIMM_REQUIRED_VALUES = {
    "global_pool": ("token",),
    "class_token": (True,),
    "final_norm": (True,),
    "pos_embed": ("learn",),
    "act_layer": (None, "gelu"),
    "norm_layer": (None, "layernorm"),
    "attn_layer": (None, "attn"),
}
# The head count of each model in PaddleClas's zoo, by (embed_dim, block count).
_PADDLECLAS_HEAD_COUNTS = {
    (192, 12): 3, (384, 12): 6, (768, 8): 8, (768, 12): 12, (1024, 24): 16, (1280, 32): 16,
}  # fmt: skip


class LayerSettings(NamedTuple):
    """The hyperparameters that affect the logits but not the tensor shapes."""

    num_heads: int
    epsilon: float  # of every LayerNorm
    scales_by_head_dim: bool = True  # False if attention scores are divided by sqrt(embed_dim)


def read_json(path: Path) -> Config:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise UserError(f"{path} is not a valid JSON object ({error})") from None


def read_config(directory: Path) -> Config:
    """Merge the model's and the image processor's settings, omitting null values."""
    config = read_json(directory / "config.json")
    processor = (
        config.get("pretrained_cfg")
        or read_json(directory / PROCESSOR_FILES[0]).get("image_processor")
        or read_json(directory / PROCESSOR_FILES[1])
    )
    return {key: value for key, value in [*processor.items(), *config.items()] if value is not None}


def is_transformers_config(config: Config) -> bool:
    """Return False for a timm model, even if transformers saved it."""
    return config.get("model_type", "timm_wrapper") != "timm_wrapper"


def get_layer_settings(config: Config, source: str) -> LayerSettings:
    """Return the settings of a timm or transformers ViT; reject any other model."""
    name = config.get("model_type" if is_transformers_config(config) else "architecture")
    if name is None:
        raise UserError(
            f"{source} requires a config.json in its directory, with 'architecture' (timm) or "
            "'model_type' (transformers)"
        )
    problem_type = config.get("problem_type", "single_label_classification")
    if problem_type != "single_label_classification":
        raise UserError(
            f"{source} has problem_type={problem_type!r}; multi-label classification and "
            "regression are unsupported"
        )
    settings = config | config.get("model_args", {})
    for key in ("image_size", "img_size", "input_size", "size"):
        sides = settings.get(key, ())
        sides = list(sides.values()) if isinstance(sides, dict) else np.ravel(sides).tolist()
        if len(set(sides[-2:])) > 1:
            raise UserError(f"{source} has {key}={settings[key]}, which is not square")
    if name == "vit":
        _check_value(source, "hidden_act", config.get("hidden_act", "gelu"), ("gelu",))
        num_heads = config.get("num_attention_heads", 12)
        return LayerSettings(num_heads, config.get("layer_norm_eps", 1e-12))

    match = _TIMM_ARCHITECTURE.fullmatch(name.partition(".")[0])
    default_heads = _TIMM_HEAD_COUNTS.get(match[1] or match[2]) if match else None
    if default_heads is None:
        raise UserError(
            f"{source} has the unsupported architecture {name!r}; expected a standard ViT with a "
            "class token and exact GELU"
        )
    arguments = {"global_pool": config.get("global_pool", "token"), **config.get("model_args", {})}
    num_heads = arguments.pop("num_heads", default_heads)
    for key, value in arguments.items():
        if not _TIMM_IGNORED_ARGUMENTS.fullmatch(key):
            _check_value(source, key, value, _TIMM_REQUIRED_VALUES.get(key, (None, False)))
    return LayerSettings(num_heads, 1e-6)


def _check_value(source: str, key: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        expected = " or ".join(map(repr, supported))
        raise UserError(f"{source} has the unsupported {key}={value!r}; expected {expected}")


def infer_paddleclas_settings(
    source: str,
    embed_dim: int,
    block_count: int,
    token_count: int,
    has_qkv_bias: bool,
    num_heads: int | None,
) -> tuple[LayerSettings, Config]:
    """Return the settings and preprocessing of the PaddleClas model that has these shapes."""
    shape = embed_dim, block_count
    num_heads = _PADDLECLAS_HEAD_COUNTS.get(shape) if num_heads is None else num_heads
    if num_heads is None:
        raise UserError(
            f"{source} is a PaddleClas ViT with embed_dim={embed_dim} and depth={block_count}, "
            "whose head count is unknown: pass --head N (to train, --init-head N), or head=N in "
            "Python"
        )
    # Each model in the zoo sets both qkv_bias=True and epsilon=1e-6, or neither.
    epsilon = 1e-6 if has_qkv_bias else 1e-5
    is_vit_small = shape == (768, 8) and not has_qkv_bias  # it sets qk_scale=768**-0.5
    settings = LayerSettings(num_heads, epsilon, scales_by_head_dim=not is_vit_small)
    crop_pct = 224 / 256 if token_count == 197 else 1.0  # the 224 px models with 16 px patches
    # DeiT_base and ViT_base have the same shapes, so only the path distinguishes them.
    if shape in ((192, 12), (384, 12)) or "deit" in source.lower():
        return settings, {"architecture": "deit", "interpolation": "bicubic", "crop_pct": crop_pct}
    return settings, {"architecture": "vit", "interpolation": "bilinear", "crop_pct": crop_pct}


def get_preprocessing(config: Config, channel_count: int, source: str) -> dict[str, Any]:
    """Return ModelSpec's resizing fields, and `mean` and `std` for pixels in [0, 1]."""
    is_deit = config.get("architecture", "").startswith("deit")
    defaults: Any = _IMAGENET_STATISTICS if is_deit else (0.5, 0.5)
    mean = config.get("mean", config.get("image_mean", defaults[0]))
    std = config.get("std", config.get("image_std", defaults[1]))
    if not config.get("do_normalize", True):
        mean, std = 0, 1
    rescale_factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    mean, std = (
        np.broadcast_to(np.divide(values, 255 * rescale_factor), channel_count).tolist()
        for values in (mean, std)
    )
    # transformers' ViT processor resizes the whole image unless do_center_crop is set.
    is_squashed = is_transformers_config(config) and not config.get("do_center_crop")
    is_squashed = is_squashed or config.get("crop_mode") == "squash"
    resize = "squash" if is_squashed else "crop"
    return {
        "mean": mean,
        "std": std,
        "resize": resize,
        "resample": _get_filter(config, source),
        "crop_fraction": min(1.0, config.get("crop_pct", 1.0)),
    }


def _get_filter(config: Config, source: str) -> str:
    """Return the name of the Pillow filter. transformers stores its number, and timm its name."""
    if is_transformers_config(config):
        value = config.get("resample", "bilinear")
    else:
        value = config.get("interpolation", "bicubic")
    names = {int(member): member.name.lower() for member in Image.Resampling}
    name = names.get(value, value)
    if name not in names.values():
        raise UserError(
            f"{source} has the unsupported resampling filter {value!r}; expected one of {names}"
        )
    return str(name)


def get_class_names(config: Config, class_count: int, source: str) -> tuple[str, ...]:
    """Return a name for each output, or the class indices if `config` has no names."""
    if class_count == 1:
        raise UserError(f"{source} has a single output; expected at least 2 classes")
    names = config.get("id2label") or config.get("label_names") or config.get("labels")
    if not isinstance(names, dict):
        names = {str(index): name for index, name in enumerate(names or range(class_count))}
    if class_count and names.keys() != set(map(str, range(class_count))):
        raise UserError(
            f"the config.json of {source} has {len(names)} label names; expected one for each "
            f"class index from 0 to {class_count - 1}"
        )
    return tuple(str(names[str(index)]) for index in range(class_count))
