"""One `run_NAME` function per command. Results go to stdout, progress to stderr."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle_vit as pv
from paddle_vit.cli.options import ANNOTATION_OPTIONS
from paddle_vit.config import RECIPE_FIELDS, Recipe
from paddle_vit.data.builtin import BUILTIN_NAMES, CIFAR100_CLASSES
from paddle_vit.data.dataset import Data
from paddle_vit.data.factory import load_dataset
from paddle_vit.errors import UserError
from paddle_vit.inference.base_classifier import BaseClassifier
from paddle_vit.inference.metrics import Evaluation
from paddle_vit.inference.predictions import Prediction, check_csv_path, format_accuracy, write_csv
from paddle_vit.progress import logger
from paddle_vit.recipes import get_recipe

_MAX_PLOTTED_PREDICTIONS = 8


def _get_attributes(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _load_classifier(arguments: Namespace) -> Any:
    return pv.load(arguments.weights, **_get_attributes(arguments, "head", "threads", "device"))


def _get_builtin_name(classifier: BaseClassifier) -> str | None:
    """Return the name of the built-in dataset that the model was trained on, if any."""
    origin = classifier.origin
    if "data" not in origin:
        return "cifar100" if classifier.classes == CIFAR100_CLASSES else None
    is_builtin = origin.get("published", "files" not in origin)  # format 1 has no "published"
    return origin["data"] if is_builtin and origin["data"] in BUILTIN_NAMES else None


def _load_data(classifier: BaseClassifier, arguments: Namespace, **options: Any) -> Data:
    builtin_name = _get_builtin_name(classifier)
    if not (source := arguments.data or builtin_name):
        raise UserError("this model was not trained on a built-in dataset: pass --data PATH")
    options |= _get_attributes(arguments, *ANNOTATION_OPTIONS)
    return load_dataset(
        source, prefer=builtin_name or "cifar100", threads=classifier.threads, **options
    )


def _check_output_paths(figure_paths: list[str | None], csv_path: str | None) -> None:
    """Reject invalid or repeated output paths before any computation starts."""
    for path in filter(None, figure_paths):
        pv.plots.check_path(path)
    if csv_path:
        check_csv_path(csv_path)
    paths = [Path(path).resolve() for path in (*figure_paths, csv_path) if path]
    if repeated := [path for path in paths if paths.count(path) > 1]:
        raise UserError(f"two options write the same file, {repeated[0]}; use distinct paths")


def run_inspect(arguments: Namespace) -> None:
    inspect = pv.inspect  # reports a missing Paddle before the data is read
    classifier = _load_classifier(arguments) if arguments.weights else None
    options = _get_attributes(arguments, *ANNOTATION_OPTIONS, "threads")
    data = load_dataset(arguments.data, whole=True, **options)
    logger.info(data.describe())
    report = inspect(data, classifier, threads=arguments.threads, device=arguments.device)
    print(json.dumps(report.to_dict()) if arguments.json else report.describe(arguments.top))


def _select_recipe(arguments: Namespace, overrides: dict[str, Any]) -> Recipe:
    from paddle_vit.training.state import read_stored_recipe

    stored = read_stored_recipe(arguments.out) if arguments.resume and arguments.out else None
    if stored and not arguments.recipe:
        return stored.with_overrides(**overrides)
    return get_recipe(arguments.recipe or "tutorial", **overrides)


def run_train(arguments: Namespace) -> None:
    from paddle_vit.runtime import distributed

    options = _get_attributes(arguments, *(field.name for field in RECIPE_FIELDS))
    overrides = {name: value for name, value in options.items() if value is not None}
    run = pv.fit(
        _select_recipe(arguments, overrides),
        out=arguments.out,
        resume=arguments.resume,
        threads=arguments.threads,
        device=arguments.device,
    )
    if distributed.get_rank() == 0:
        record, weights_path = run.history[-1], str(run.folder / "finished.pdparams")
        summary = {"weights": weights_path, "split": record["scored_on"], **record}
        text = weights_path
        if record["images"]:
            accuracy = format_accuracy(record["top1"], record["top5"], len(run.classifier.classes))
            text += f": {accuracy} on {record['images']:,} {record['scored_on']} images"
        print(json.dumps(summary) if arguments.json else text)


def run_evaluate(arguments: Namespace) -> None:
    _check_output_paths([arguments.confusion, arguments.mistakes], arguments.csv)
    classifier = _load_classifier(arguments)
    data = _load_data(classifier, arguments, whole=True, split=arguments.split)
    logger.info(data.describe())
    result = classifier.evaluate(data, arguments.limit, include_seen=arguments.include_seen)
    if arguments.json:
        print(
            json.dumps({"split": data.split_name} | _collect_metrics(result, arguments.per_class))
        )
    else:
        print(repr(result))
        if arguments.per_class:
            _print_class_table(result)
    if arguments.csv:
        result.to_csv(arguments.csv)
    if arguments.confusion:
        pv.plots.save(pv.plots.confusion(result), arguments.confusion)
    if arguments.mistakes:
        pv.plots.save(pv.plots.mistakes(result), arguments.mistakes)


def _collect_metrics(result: Evaluation, per_class: bool) -> dict[str, Any]:
    names = "images", "top1", "top5", "left_out", "balanced", "baseline", "interval", "loss"
    metrics = _get_attributes(result, *names)
    if per_class:
        metrics["per_class"] = result.per_class()
        metrics["class_table"] = [row.to_dict() for row in result.get_class_metrics()]
        metrics["most_confused"] = result.most_confused()
    return metrics


def _print_class_table(result: Evaluation) -> None:
    layout = "{:>7} {:>9} {:>9} {:>7} {:>7}  {}"
    print(layout.format("images", "predicted", "precision", "recall", "F1", "class"))
    for row in result.get_class_metrics():
        percentages = (f"{value:.1%}" for value in (row.precision, row.recall, row.f1))
        print(layout.format(row.images, row.predicted, *percentages, row.name))
    for label, predicted, count in result.most_confused():
        print(f"{count:7} {label} misclassified as {predicted}")


def run_predict(arguments: Namespace) -> int:
    _check_output_paths([arguments.plot], arguments.csv)
    classifier, exit_status = _load_classifier(arguments), 0
    plotted: list[Prediction] = []

    def print_predictions() -> Iterator[Prediction]:
        nonlocal exit_status
        for prediction in classifier.stream(arguments.images, arguments.top):
            if prediction.error:
                print("error:", prediction.error, file=sys.stderr)
                exit_status = 2
            else:
                print(_format_json(prediction) if arguments.json else prediction)
                if len(plotted) < _MAX_PLOTTED_PREDICTIONS:
                    plotted.append(prediction)
            yield prediction

    if arguments.csv:
        write_csv(print_predictions(), arguments.csv)
    else:
        for _ in print_predictions():
            pass
    if arguments.plot and plotted:
        pv.plots.save(pv.plots.predictions(classifier, plotted), arguments.plot)
    return exit_status


def _format_json(prediction: Prediction) -> str:
    path = os.fsencode(prediction.path or "").decode(errors="surrogateescape")  # in any locale
    fields = _get_attributes(prediction, "classes", "probabilities", "unfamiliar")
    if prediction.frame_count > 1:
        fields |= {"frame": 1, "frame_count": prediction.frame_count}
    return json.dumps({"path": path} | fields)


def run_prune(arguments: Namespace) -> None:
    classifier, data = _load_classifier(arguments), None
    try:
        data = _load_data(classifier, arguments, download=arguments.data is not None)
    except UserError as error:
        options_needing_data = "data", "speedup", "epochs", "curve", "holdout", *ANNOTATION_OPTIONS
        if any(getattr(arguments, name) for name in options_needing_data):
            raise
        logger.warning(f"pruning by magnitude alone, without evaluation: {error}")
    names = "bank_size", "globally", "layers", "reconstruct", "epochs", "resume", "curve", "out"
    options = _get_attributes(arguments, *names, "holdout", "limit")
    sparsity, speedup = arguments.sparsity, arguments.speedup
    if sparsity is None and speedup is None:
        sparsity = 0.5
    report = pv.prune(classifier, sparsity, speedup=speedup, data=data, **options)
    print(json.dumps(report.to_dict()) if arguments.json else report)


def run_export(arguments: Namespace) -> None:
    from paddle_vit.inference.export import check_export_request, write_export

    check_export_request(arguments.format, arguments.int8, arguments.data is not None)
    classifier, data = _load_classifier(arguments), None
    if arguments.data is not None:
        data = _load_data(classifier, arguments)
        logger.info(data.describe())
    report = write_export(classifier, arguments.out, arguments.format, arguments.int8, data)
    text = f"{report.path}\n{report.describe()}"
    print(json.dumps(report.to_dict()) if arguments.json else text)
