"""Converting a ViT's weights to another image size or input normalization."""

import dataclasses

import numpy as np
from PIL import Image

from paddle_vit.errors import UserError
from paddle_vit.models.spec import ModelSpec, Weights


def create_resampling_matrix(source: int, target: int) -> np.ndarray:
    """Return the matrix, [target, source], of bicubic resizing along one axis."""
    identity = Image.fromarray(np.eye(source, dtype=np.float32))
    return np.asarray(identity.resize((source, target), Image.Resampling.BICUBIC))


def resize_images(images: np.ndarray, size: int) -> np.ndarray:
    """Resize square float `images` [N, C, H, W] to [N, C, size, size]."""
    matrix = create_resampling_matrix(images.shape[-1], size)
    return matrix @ images @ matrix.T


def resize_vit(
    spec: ModelSpec, weights: Weights, img_size: int | None, patch: int | None = None
) -> tuple[ModelSpec, Weights]:
    """Convert a ViT to `img_size` pixels and `patch` patches per side.

    Resizing a patch to the original patch size is linear, so it is folded into the patch embedding.
    The position embeddings are resized as an image.
    """
    img_size = img_size or spec.img_size
    if spec.model != "vit":
        raise UserError(
            f"a {spec.model} model cannot be resized from {spec.img_size} px to "
            f"img_size={img_size}; only the built-in ViT can"
        )
    if patch is None:
        patch = min(spec.patch, max(8, img_size // spec.patch_size))
    if not 1 <= patch <= img_size or img_size % patch:
        raise UserError(f"img_size={img_size} does not divide into patch={patch} patches per side")
    resized, weights = dataclasses.replace(spec, img_size=img_size, patch=patch), dict(weights)
    if resized.patch_size != spec.patch_size:
        matrix = create_resampling_matrix(resized.patch_size, spec.patch_size)
        kernels = weights["emb.weight"].reshape(spec.channels, *[spec.patch_size] * 2, -1)
        kernels = np.einsum("cyxf,yi,xj->cijf", kernels, matrix, matrix, optimize=True)
        weights["emb.weight"] = kernels.reshape(-1, spec.hidden)
    if patch != spec.patch:
        matrix = create_resampling_matrix(spec.patch, patch)
        prefix, grid = np.split(weights["pos_embedding"][0], [int(spec.is_cls_token)])
        grid = grid.reshape(spec.patch, spec.patch, -1)
        grid = np.einsum("yxf,iy,jx->ijf", grid, matrix, matrix, optimize=True)
        weights["pos_embedding"] = np.concatenate([prefix, grid.reshape(patch**2, -1)])[None]
    return resized, weights


def renormalize_vit(
    spec: ModelSpec, weights: Weights, mean: tuple[float, ...], std: tuple[float, ...]
) -> tuple[ModelSpec, Weights]:
    """Convert a ViT to inputs normalized by `mean` and `std`, without changing its logits."""
    # x_old = x_new * scale + offset, which is folded into the patch embedding.
    scale = np.repeat(np.divide(std, spec.std), spec.patch_size**2)
    offset = np.repeat(np.subtract(mean, spec.mean) / spec.std, spec.patch_size**2)
    embedding = {
        "emb.weight": weights["emb.weight"] * scale[:, None],
        "emb.bias": weights["emb.bias"] + offset @ weights["emb.weight"],
    }
    return dataclasses.replace(spec, mean=mean, std=std), {**weights, **embedding}
