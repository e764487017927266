"""Exceptions for invalid user input and for a missing Paddle installation."""

import contextlib
import sys
from collections.abc import Iterator

PADDLE_PYTHON_VERSION = "3.13"  # the newest Python that Paddle has a wheel for


class UserError(ValueError):
    """Invalid input. The command line prints the message and exits with status 2."""


class ImageError(UserError):
    """One image could not be read."""


class AlreadyPrunedError(UserError):
    """The requested sparsity is lower than the current one; pruning cannot be undone."""


class NothingToScoreError(UserError):
    """Every image to evaluate is a training image of the model."""


@contextlib.contextmanager
def report_missing_paddle() -> Iterator[None]:
    """Convert a failed `import paddle` into a `UserError` that says how to install Paddle."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        supported, current = PADDLE_PYTHON_VERSION, "{}.{}".format(*sys.version_info)
        raise UserError(
            f"this operation requires PaddlePaddle, which supports Python {supported} and is not "
            f"installed in this Python {current}. In a clone of paddle_vit, `pip install uv && "
            f"uv run paddle-vit ...` installs Python {supported} and Paddle. Without Paddle, only "
            "predict and evaluate work, with --weights FILE.onnx"
        ) from None
