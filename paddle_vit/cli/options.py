"""The argument parser and its help text. This module imports no Paddle, so `--help` is fast."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from paddle_vit import __version__
from paddle_vit.config import FIELD_GROUPS, get_field_type
from paddle_vit.recipes import RECIPE_SUMMARIES, RECIPES

_RECIPE_LIST = "\n".join(f"  {name:13} {summary}" for name, summary in RECIPE_SUMMARIES.items())

MAIN_DESCRIPTION = """\
Train, prune and use a small Vision Transformer.

examples:
  paddle-vit predict photo.jpg
  paddle-vit train --recipe finetune --data photos
  paddle-vit train --help
"""

COMMAND_DESCRIPTIONS = {
    "inspect": """\
Summarize a dataset and report its problems.

examples:
  paddle-vit inspect --data photos
  paddle-vit inspect --data photos --json > report.json

Counts classes and image sizes, and finds skipped and unreadable files,
duplicates, near-duplicates and likely label errors. No file is modified.
""",
    "train": f"""\
Train a model from a recipe.

examples:
  paddle-vit train --recipe demo
  paddle-vit train --recipe finetune --data photos --out run
  paddle-vit train --resume --out run

recipes, with run times on two cores with bf16 (several times longer without):
{_RECIPE_LIST}
""",
    "evaluate": """\
Evaluate a model on images that it was not trained on.

examples:
  paddle-vit evaluate
  paddle-vit evaluate --weights run --data photos --split test --per-class
  paddle-vit evaluate --weights run --data photos --mistakes mistakes.png
""",
    "predict": """\
Classify images.

examples:
  paddle-vit predict photo.jpg
  paddle-vit predict photo.jpg --weights run --plot prediction.png
  paddle-vit predict new_photos --weights run --csv predictions.csv
""",
    "prune": """\
Prune a model and report the change in accuracy.

examples:
  paddle-vit prune --speedup 2 --weights run --data photos --out small
  paddle-vit prune --sparsity 0.5 --bank-size 4
  paddle-vit prune --sparsity 0.8 --epochs 3

--speedup applies structured pruning to a ViT: it is faster in every runtime.
--sparsity sets individual weights to zero: the packed file is smaller.
""",
    "export": """\
Export a model for deployment and verify it in its runtime.

examples:
  paddle-vit export --format paddle --out served
  paddle-vit export --weights run --format onnx --out model.onnx
  paddle-vit export --format onnx --int8 --data cifar100 --out int8.onnx
""",
}


# The recipe fields that `train --help` shows; `--help-all` has the rest.
_COMMON_FIELDS = {"data", "limit", "holdout", "seed", "img_size", "resize", "init", "teacher"}
_COMMON_FIELDS |= {"epochs", "batch_size", "lr", "freeze"}
ANNOTATION_OPTIONS = {
    "file_column": "column of image paths: a title, or a number from 1",
    "label_column": "column of labels, or 'directory' for directory names",
    "split_column": "column that assigns each row to train, val or test",
    "group_column": "column, such as a patient ID, that no split may divide",
    "encoding": "text encoding, such as gbk",
}
_TYPE_METAVARS = {int: "N", float: "X", str: "TEXT"}
_FIELD_METAVARS = {"data": "PATH", "init": "WEIGHTS", "teacher": "WEIGHTS", "prefer": "NAME"}
_WEIGHTS_HELP = "a weights file, a run directory or hf:OWNER/NAME"
_INFERENCE_WEIGHTS_HELP = "a weights file, a run directory, an ONNX export or hf:OWNER/NAME"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **keywords: Any) -> None:
        formatter = functools.partial(argparse.RawDescriptionHelpFormatter, max_help_position=24)
        super().__init__(formatter_class=formatter, allow_abbrev=False, **keywords)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


class _HelpAllAction(argparse.Action):
    def __call__(self, *_: Any) -> None:
        build_parser(all_fields=True).parse_args(["train", "--help"])


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, not {text!r}")
    return int(text)


# Keyword arguments of `add_argument` for a count, such as `--limit N`.
_COUNT: dict[str, Any] = {"type": _parse_positive_int, "metavar": "N"}


def _add_weights_options(
    parser: _Parser, help_text: str, default: str = "the shipped CIFAR-100 model"
) -> None:
    parser.add_argument("--weights", metavar="PATH", help=f"{help_text} (default: {default})")
    parser.add_argument("--head", **_COUNT, help="attention head count, for a plain state dict")


def _add_annotation_options(parser: _Parser) -> None:
    """Add the options that describe `--data`. `train` has them as recipe fields."""
    group = parser.add_argument_group("annotation files of --data")
    for name, help_text in ANNOTATION_OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), metavar="NAME", help=help_text)


def _add_field_option(group: Any, field: dataclasses.Field[Any], visible: bool) -> None:
    value_type, choices = get_field_type(field), field.metadata.get("choices")
    keywords: dict[str, Any] = {"type": value_type, "choices": choices}
    if value_type is bool:
        keywords = {"action": argparse.BooleanOptionalAction}
    elif field.name == "freeze":
        keywords = {"nargs": "+", "action": "extend", "metavar": "PATTERN"}
    elif not choices:
        keywords["metavar"] = _FIELD_METAVARS.get(field.name, _TYPE_METAVARS[value_type])
    help_text = field.metadata["help"].replace("%", "%%") if visible else argparse.SUPPRESS
    group.add_argument("--" + field.name.replace("_", "-"), help=help_text, **keywords)


def _add_inspect_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="PATH", required=True, help="directory, annotation file or dataset name")
    _add_weights_options(parser, "feature extractor for the label check", "a pretrained ViT-S")
    add("--top", **_COUNT, default=10, help="maximum lines per section (default: 10)")
    _add_annotation_options(parser)


def _add_train_options(parser: _Parser, all_fields: bool) -> None:
    add = parser.add_argument
    add("--help-all", action=_HelpAllAction, nargs=0, help="show every recipe field, by group")
    add("--recipe", choices=RECIPES, metavar="NAME", help="one of the above (default: tutorial)")
    add("--out", metavar="DIR", help="output directory (default: checkpoints/RECIPE)")
    add("--resume", action="store_true", help="resume the run in --out with its stored recipe")
    add("--ranks", **_COUNT, default=1, help="number of processes, one per GPU (default: 1)")
    common = parser.add_argument_group("common recipe fields, which override the recipe's values")
    for title, fields in FIELD_GROUPS.items():
        group = parser.add_argument_group(f"recipe fields, {title}") if all_fields else common
        for field in fields:
            _add_field_option(group, field, all_fields or field.name in _COMMON_FIELDS)


def _add_evaluate_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_weights_options(parser, _INFERENCE_WEIGHTS_HELP)
    add("--data", metavar="PATH", help="dataset (default: the built-in one it was trained on)")
    add("--split", metavar="NAME", help="val, test, held-out or train (default: the first found)")
    add("--limit", **_COUNT, help="maximum number of images to evaluate")
    add("--include-seen", action="store_true", help="include the model's training images")
    add("--per-class", action="store_true", help="add per-class metrics and most confused pairs")
    add("--confusion", metavar="PNG", help="plot the confusion matrix")
    add("--mistakes", metavar="PNG", help="plot the most confident misclassifications")
    add("--csv", metavar="FILE", help="write a CSV file with one row per image")
    _add_annotation_options(parser)


def _add_predict_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="IMAGE", help="image files, or directories to search")
    _add_weights_options(parser, _INFERENCE_WEIGHTS_HELP)
    add("--top", **_COUNT, default=5, help="number of classes per image (default: 5)")
    add("--plot", metavar="PNG", help="plot the first 8 predictions with saliency maps")
    add("--csv", metavar="FILE", help="write a CSV file with one row per image")


def _add_prune_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_weights_options(parser, _WEIGHTS_HELP)
    add("--data", metavar="PATH", help="dataset (default: the model's built-in one, if on disk)")
    add("--speedup", type=float, metavar="X", help="target speedup of structured pruning")
    add("--sparsity", type=float, metavar="X", help="fraction (default: 0.5 without --speedup)")
    add("--bank-size", type=int, metavar="N", help="bank-balanced pruning; 4 at 0.5 gives 2:4")
    add("--global", dest="globally", action="store_true", help="use one threshold for all layers")
    add("--layers", nargs="+", metavar="PATTERN", help="layers to mask, such as 'encoder.*.mlp'")
    add("--no-reconstruct", dest="reconstruct", action="store_false", help="do not refit weights")
    add("--epochs", type=int, metavar="N", help="recovery epochs (default: 0; auto with --speedup)")
    add("--limit", **_COUNT, help="maximum number of images per split")
    add("--holdout", type=int, metavar="N", help="evaluate on N held-out training images")
    add("--curve", action="store_true", help="also plot accuracy against sparsity")
    add(
        "--out",
        metavar="DIR",
        default="checkpoints/pruned",
        help="output directory (default: %(default)s)",
    )
    add("--resume", action="store_true", help="resume the recovery training in --out")
    _add_annotation_options(parser)


def _add_export_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_weights_options(parser, _WEIGHTS_HELP)
    formats = "paddle", "onnx", "packed"
    add("--format", choices=formats, default="paddle", help="export format (default: paddle)")
    add("--out", metavar="PATH", required=True, help="output file, or directory for paddle")
    add("--int8", action="store_true", help="quantize the ONNX model to int8; requires --data")
    add("--data", metavar="PATH", help="dataset for verifying the int8 model's predictions")
    _add_annotation_options(parser)


def build_parser(all_fields: bool = False) -> argparse.ArgumentParser:
    """Return the parser. With `all_fields`, the help of `train` shows every recipe field."""
    parser = _Parser(
        prog="paddle-vit", usage="%(prog)s COMMAND [options]", description=MAIN_DESCRIPTION
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(
        title="commands", dest="command", required=True, metavar="COMMAND", prog="paddle-vit"
    )
    commands: dict[str, tuple[str, Callable[[_Parser], None]]] = {
        "inspect": ("--data PATH ", _add_inspect_options),
        "train": ("", functools.partial(_add_train_options, all_fields=all_fields)),
        "evaluate": ("", _add_evaluate_options),
        "predict": ("IMAGE... ", _add_predict_options),
        "prune": ("", _add_prune_options),
        "export": ("--out PATH ", _add_export_options),
    }
    for name, (required_arguments, add_options) in commands.items():
        description, usage = COMMAND_DESCRIPTIONS[name], f"%(prog)s {required_arguments}[options]"
        summary = description.splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=description, usage=usage)
        add_options(subparser)
        add = subparser.add_argument
        add("--threads", **_COUNT, help="number of CPU threads (default: all available cores)")
        add("--device", help="cpu, gpu or gpu:N (default: a GPU if one is available)")
        add("--json", action="store_true", help="print the results as JSON")
    return parser
