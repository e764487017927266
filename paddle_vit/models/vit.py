"""The Vision Transformer (ViT) of Paddle's CIFAR-100 tutorial, in five layers.

Class names, arguments, defaults and state-dict keys are the tutorial's, so weights are
interchangeable. In shapes, B is the batch size, T the number of tokens and F the token width.
"""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from paddle_vit.errors import UserError


class Patches(nn.Layer):
    """Split images into non-overlapping square patches, and flatten each patch to a vector.

    Maps [B, C, H, W] to [B, H * W / patch_size**2, C * patch_size**2], in row-major order.

    Args:
        patch_size: Side of a patch, in pixels.

    Raises:
        UserError: In `forward`, H or W is not divisible by `patch_size`.
    """

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        self.patch_size = patch_size

    def forward(self, images: Tensor) -> Tensor:
        _, channels, height, width = images.shape
        size = self.patch_size
        if height % size or width % size:
            raise UserError(f"image size {height}x{width} is not divisible by patch_size={size}")
        rows, columns = height // size, width // size
        grid = images.reshape([-1, channels, rows, size, columns, size])
        grid = grid.transpose([0, 2, 4, 1, 3, 5])  # [B, rows, columns, channels, size, size]
        return grid.reshape([-1, rows * columns, channels * size * size])


class Mlp(nn.Layer):
    """The feed-forward network: Linear, GELU, Linear, applied to each token independently.

    Maps [B, T, F] to [B, T, F].

    Args:
        feats: Token width F.
        mlp_hidden: Width of the hidden layer.
        dropout: Dropout probability after the activation and after the output.
    """

    def __init__(self, feats: int, mlp_hidden: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.fc1 = nn.Linear(feats, mlp_hidden)
        self.fc2 = nn.Linear(mlp_hidden, feats)
        self.act = nn.GELU()
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.act(self.fc1(x)))  # [B, T, mlp_hidden]
        return self.dropout(self.fc2(hidden))  # [B, T, F]


class MultiHeadSelfAttention(nn.Layer):
    """Replace each token by a weighted average over all tokens: softmax(Q K^T / sqrt(F)) V.

    Q, K and V are linear projections of the input. Each head attends with its own F / head of
    their features, and `out` mixes the heads. Maps [B, T, F] to [B, T, F].

    Args:
        feats: Token width F.
        head: Number of attention heads.
        dropout: Dropout probability of the output.
        attn_dropout: Dropout probability of the attention weights.

    Raises:
        UserError: `head` is not a positive divisor of `feats`.
    """

    def __init__(
        self, feats: int, head: int = 8, dropout: float = 0.0, attn_dropout: float = 0.0
    ) -> None:
        super().__init__()
        if head < 1 or feats % head:
            raise UserError(f"head={head} must be a positive divisor of the token width, {feats}")
        self.head = head
        self.feats = feats
        self.sqrt_d = feats**0.5  # the tutorial's scale; most ViTs use sqrt(feats / head)
        self.qkv = nn.Linear(feats, feats * 3)
        self.out = nn.Linear(feats, feats)
        self.dropout = nn.Dropout(dropout)
        self.attn_dropout = nn.Dropout(attn_dropout)

    def transpose_multi_head(self, x: Tensor) -> Tensor:
        """[B, T, F] -> [B, head, T, F / head]."""
        return x.reshape([0, 0, self.head, self.feats // self.head]).transpose([0, 2, 1, 3])

    def split_qkv(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T, 3 * F] -> queries, keys and values, each [B, head, T, F / head]."""
        query, key, value = map(self.transpose_multi_head, qkv.chunk(3, axis=-1))
        return query, key, value

    def attend(self, qkv: Tensor) -> Tensor:
        """[B, T, 3 * F] -> the attention-weighted average of the values, [B, T, F]."""
        query, key, value = self.split_qkv(qkv)
        scores = paddle.matmul(query, key, transpose_y=True) / self.sqrt_d  # [B, head, T, T]
        attention = self.attn_dropout(functional.softmax(scores, axis=-1))
        output = paddle.matmul(attention, value).transpose([0, 2, 1, 3])  # [B, T, head, F / head]
        return output.flatten(2)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.out(self.attend(self.qkv(x))))


class TransformerEncoder(nn.Layer):
    """One pre-norm transformer block: self-attention, then an MLP, each with a residual connection.

    Attention mixes information across tokens, and the MLP across the features of one token.
    Maps [B, T, F] to [B, T, F].

    Args:
        feats: Token width F.
        mlp_hidden: Width of the MLP's hidden layer.
        head: Number of attention heads.
        dropout: Dropout probability of the attention output.
        attn_dropout: Dropout probability of the attention weights.
        mlp_dropout: Dropout probability in the MLP, independent of `dropout`.

    Raises:
        UserError: `head` is not a positive divisor of `feats`.
    """

    def __init__(
        self,
        feats: int,
        mlp_hidden: int,
        head: int = 8,
        dropout: float = 0.0,
        attn_dropout: float = 0.0,
        mlp_dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.layer1 = nn.LayerNorm(feats)
        self.msa = MultiHeadSelfAttention(feats, head, dropout, attn_dropout)
        self.layer2 = nn.LayerNorm(feats)
        self.mlp = Mlp(feats, mlp_hidden, mlp_dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.msa(self.layer1(x))
        return x + self.mlp(self.layer2(x))


class ViT(nn.Layer):
    """The classifier: embed patches as tokens, apply the blocks, pool, and project to logits.

    Maps normalized images [B, in_c, img_size, img_size] to logits [B, num_classes]. There are
    T = patch**2 tokens, plus the class token.

    Args:
        in_c: Number of image channels.
        num_classes: Number of classes.
        img_size: Side of an image, in pixels.
        patch: Number of patches per side. `Patches` takes their size, img_size / patch.
        dropout: Dropout probability of the attention output.
        attn_dropout: Dropout probability of the attention weights.
        num_layers: Number of `TransformerEncoder` blocks.
        hidden: Token width F.
        mlp_hidden: Width of each MLP's hidden layer.
        head: Number of attention heads.
        is_cls_token: Classify a learned class token; if False, the mean of the patch tokens.
        mlp_dropout: Dropout probability in the MLPs.

    Raises:
        UserError: `patch` does not divide `img_size`, `head` does not divide `hidden`, or the
            images passed to `forward` have another shape.
    """

    def __init__(
        self,
        in_c: int = 3,
        num_classes: int = 10,
        img_size: int = 32,
        patch: int = 8,
        dropout: float = 0.0,
        attn_dropout: float = 0.0,
        num_layers: int = 7,
        hidden: int = 384,
        mlp_hidden: int = 384 * 4,
        head: int = 8,
        is_cls_token: bool = True,
        mlp_dropout: float = 0.1,
    ) -> None:
        super().__init__()
        if not 1 <= patch <= img_size or img_size % patch:
            raise UserError(f"patch={patch} must be a positive divisor of img_size={img_size}")
        self.in_c = in_c
        self.img_size = img_size
        self.patch = patch
        self.patch_size = img_size // patch
        self.is_cls_token = is_cls_token

        self.patches = Patches(self.patch_size)
        self.emb = nn.Linear(in_c * self.patch_size**2, hidden)
        self.cls_token = self._create_tokens(1, hidden) if is_cls_token else None
        self.pos_embedding = self._create_tokens(patch**2 + is_cls_token, hidden)
        self.encoder = nn.Sequential(
            *(
                TransformerEncoder(hidden, mlp_hidden, head, dropout, attn_dropout, mlp_dropout)
                for _ in range(num_layers)
            )
        )
        self.fc = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, num_classes))

    def _create_tokens(self, count: int, hidden: int) -> Tensor:
        normal = nn.initializer.Normal()
        return self.create_parameter([1, count, hidden], default_initializer=normal)

    def embed(self, images: Tensor) -> Tensor:
        """Images [B, C, H, W] -> tokens [B, T, F], with position embeddings added."""
        if list(images.shape[1:]) != [self.in_c, self.img_size, self.img_size]:
            expected = f"[N, {self.in_c}, {self.img_size}, {self.img_size}]"
            raise UserError(f"images must have shape {expected}, got {list(images.shape)}")
        tokens = self.emb(self.patches(images))
        if self.cls_token is not None:
            class_tokens = self.cls_token.expand([paddle.shape(tokens)[0], -1, -1])
            tokens = paddle.concat([class_tokens, tokens], axis=1)
        return tokens + self.pos_embedding.squeeze(0)  # Paddle adds [T, F] faster than [1, T, F]

    def pool(self, tokens: Tensor) -> Tensor:
        """Tokens [B, T, F] -> one vector per image, [B, F]."""
        return tokens[:, 0] if self.is_cls_token else tokens.mean(axis=1)

    def features(self, x: Tensor) -> Tensor:
        """Images [B, C, H, W] -> the input of the classifier head, [B, F]."""
        return self.fc[0](self.pool(self.encoder(self.embed(x))))

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.pool(self.encoder(self.embed(x))))
