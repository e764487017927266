"""The two convolutional networks of the MNIST experiments."""

from paddle import Tensor, nn
from paddle.nn import functional

from paddle_vit.errors import UserError


def _create_conv_bn(in_channels: int, out_channels: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2D(in_channels, out_channels, size, stride, padding=size // 2, bias_attr=False)
    return nn.Sequential(conv, nn.BatchNorm2D(out_channels))


class BasicBlock(nn.Layer):
    """Two 3x3 convolutions with a residual connection."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.first = _create_conv_bn(in_channels, out_channels, 3, stride)
        self.second = _create_conv_bn(out_channels, out_channels, 3, 1)
        if stride == 1 and in_channels == out_channels:
            self.shortcut = nn.Identity()
        else:
            self.shortcut = _create_conv_bn(in_channels, out_channels, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.second(functional.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Layer):
    """A 3x3 stem, then two basic blocks each at 64, 128 and 256 channels.

    Args:
        in_c: The number of image channels.
        num_classes: The number of logits.
    """

    def __init__(self, in_c: int = 1, num_classes: int = 10) -> None:
        super().__init__()
        self.stem = _create_conv_bn(in_c, 64, 3, 1)
        shapes = (64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1), (128, 256, 2), (256, 256, 1)
        self.blocks = nn.Sequential(*(BasicBlock(*shape) for shape in shapes))
        self.fc = nn.Linear(256, num_classes)

    def features(self, x: Tensor) -> Tensor:
        """Map normalized images [B, in_c, H, W] to the classifier head's inputs [B, 256]."""
        return self.blocks(functional.relu(self.stem(x))).mean(axis=[2, 3])

    def forward(self, x: Tensor) -> Tensor:
        """Map normalized images [B, in_c, H, W] to logits [B, num_classes]."""
        return self.fc(self.features(x))


class SmallCnn(nn.Layer):
    """Two 5x5 convolutions, each with ReLU and max pooling, then one linear layer.

    Args:
        in_c: The number of image channels.
        num_classes: The number of logits.
        img_size: The height and width of the images, in pixels.

    Raises:
        UserError: `img_size` is below 4.
    """

    def __init__(self, in_c: int = 1, num_classes: int = 10, img_size: int = 28) -> None:
        super().__init__()
        if img_size < 4:
            raise UserError(f"img_size must be at least 4 px for SmallCnn, not {img_size}")
        # Paddle's default He initialization: plain SGD converges far slower from Xavier's.
        self.conv1 = nn.Conv2D(in_c, 16, 5, padding=2)
        self.conv2 = nn.Conv2D(16, 32, 5, padding=2)
        self.fc = nn.Linear(32 * (img_size // 4) ** 2, num_classes)

    def features(self, x: Tensor) -> Tensor:
        """Map normalized images [B, in_c, H, W] to the classifier head's inputs [B, F]."""
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        return x.flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        """Map normalized images [B, in_c, H, W] to logits [B, num_classes]."""
        return self.fc(self.features(x))
