"""Entry point for tools that run setup.py. The metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    # The shipped weights live in checkpoints/ and are installed inside the package.
    packages=[*find_packages(include=["paddle_vit*"]), "paddle_vit.checkpoints"],
    package_dir={"paddle_vit": "paddle_vit", "paddle_vit.checkpoints": "checkpoints"},
    package_data={
        "paddle_vit": ["py.typed"],
        "paddle_vit.checkpoints": ["finished.pdparams", "README.md", "history.jsonl"],
    },
)
