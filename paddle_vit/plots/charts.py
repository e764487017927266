"""Charts of training history, evaluation results and pruning masks."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colors, lines, patches, ticker
from matplotlib.axes import Axes

from paddle_vit.inference.metrics import Evaluation, compute_confusion_matrix
from paddle_vit.plots.figure import (
    Figure,
    create_figure,
    format_class_labels,
    format_label,
    get_text_style,
)
from paddle_vit.pruning.masks import reshape_to_matrix

type History = Sequence[Mapping[str, Any]]
_MAX_CONFUSION_CLASSES = 25  # with more, the counts do not fit in the cells
_PRUNED_COLOR, _KEPT_COLOR = "white", "#27408b"


def _add_legend(axes: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    labels = [format_label(label, 40) for _, label in entries]
    for text in axes.legend([handle for handle, _ in entries], labels).get_texts():
        text.set(**get_text_style())


def learning_rate(rates: Sequence[float]) -> Figure:
    """Return a plot of a learning rate schedule.

    Args:
        rates: The learning rate of each epoch.
    """
    figure = create_figure(6, 3)
    axes = figure.subplots()
    axes.plot(rates)
    axes.set(xlabel="epoch", ylabel="learning rate")
    return figure


def curves(history: History | Mapping[str, History]) -> Figure:
    """Return plots of loss and accuracy per epoch.

    Args:
        history: A `Run.history`, or `{name: history}` to compare runs, one color per run.
    """
    runs = history if isinstance(history, Mapping) else {"": history}
    split_name = " / ".join(sorted({run[-1]["scored_on"] for run in runs.values() if run}))
    figure = create_figure(9, 3.4)
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    _draw_curves(loss_axes, runs, {"loss": ("training", "--"), "val_loss": (split_name, "-")})
    metrics = {"accuracy": ("training top-1", "--"), "top1": (f"{split_name} top-1", "-")}
    if len(runs) == 1:
        metrics["top5"] = f"{split_name} top-5", ":"
    _draw_curves(accuracy_axes, runs, metrics)
    loss_axes.set_ylabel("loss")
    accuracy_axes.set_ylabel("accuracy")
    accuracy_axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return figure


def _draw_curves(
    axes: Axes, runs: Mapping[str, History], metrics: Mapping[str, tuple[str, Any]]
) -> None:
    """Draw each run. `metrics` maps a history key to its legend label and line style."""
    entries, drawn_keys = [], set()
    for index, (name, run) in enumerate(runs.items()):
        if name:
            entries.append((lines.Line2D([], [], color=f"C{index}"), name))
        for key, (_, style) in metrics.items():
            points = [
                (record["epoch"], record[key]) for record in run if record.get(key) is not None
            ]
            if points:
                marker = "." if len(points) <= 30 else ""
                axes.plot(*zip(*points), linestyle=style, marker=marker, color=f"C{index}")
                drawn_keys.add(key)
    color = "gray" if entries else "C0"
    for key, (label, style) in metrics.items():
        if key in drawn_keys:
            entries.append((lines.Line2D([], [], linestyle=style, color=color), label))
    if entries:
        _add_legend(axes, entries)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)


def _select_confused_classes(labels: np.ndarray, predicted: np.ndarray) -> list[int]:
    """Select the classes of the most frequent errors, then others up to the maximum."""
    incorrect = labels != predicted
    pairs = collections.Counter(zip(labels[incorrect].tolist(), predicted[incorrect].tolist()))
    ranked = [index for pair, _ in pairs.most_common() for index in pair] + labels.tolist()
    return sorted(list(dict.fromkeys(ranked))[:_MAX_CONFUSION_CLASSES])


def confusion(evaluation: Evaluation) -> Figure:
    """Return a plot of the confusion matrix, limited to the 25 most confused classes.

    Args:
        evaluation: The result of `Classifier.evaluate`.
    """
    labels, predicted = evaluation.labels, evaluation.predicted
    shown = _select_confused_classes(labels, predicted)
    omitted_count = len(np.union1d(labels, predicted)) - len(shown)
    # All other classes map to one extra row and column.
    matrix_index = np.full(len(evaluation.classes), len(shown))
    matrix_index[shown] = range(len(shown))
    counts = compute_confusion_matrix(matrix_index[labels], matrix_index[predicted], len(shown) + 1)
    counts = counts[:-1] if omitted_count else counts[:-1, :-1]
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)

    size = 3.5 + 0.3 * len(shown)
    figure = create_figure(size + 1, size)
    axes = figure.subplots()
    image = axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    percent = ticker.PercentFormatter(1)
    figure.colorbar(image, shrink=0.6, label="fraction of the true class", format=percent)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.55 else "black"
        count = str(counts[row, column])
        axes.text(column, row, count, ha="center", va="center", color=color, fontsize=8)
    names = format_class_labels(evaluation.classes, shown)
    columns = [*names, "any other"] if omitted_count else names
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(columns)), columns, fontsize=9, **rotation, **get_text_style())
    axes.set_yticks(range(len(names)), names, fontsize=9, **get_text_style())
    axes.set(xlabel="predicted", ylabel="true")
    if omitted_count:
        axes.set_title(f"the {len(shown)} most confused of {len(shown) + omitted_count:,} classes")
    return figure


def masks(
    layer_masks: Mapping[str, np.ndarray], max_layers: int = 4, max_inputs: int = 96
) -> Figure:
    """Return a plot of the top left corner of each pruning mask.

    Args:
        layer_masks: Boolean masks by parameter name, True where a weight is kept.
        max_layers: Maximum number of masks to show.
        max_inputs: Number of input features to show, with two thirds as many output features.
    """
    shown = list(layer_masks.items())[:max_layers]
    figure = create_figure(3 * len(shown), 3.1)
    colormap = colors.ListedColormap([_PRUNED_COLOR, _KEPT_COLOR])
    for axes, (key, mask) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown):
        corner = reshape_to_matrix(mask).T[: max_inputs * 2 // 3, :max_inputs]
        axes.imshow(corner, cmap=colormap, vmin=0, vmax=1, interpolation="nearest")
        title = f"{format_label(key, 36)}\n{1 - mask.mean():.0%} pruned"
        axes.set_title(title, fontsize=9, **get_text_style())
        axes.set(xlabel="input", ylabel="output")
    handles = [
        patches.Patch(facecolor=color, edgecolor="gray") for color in (_KEPT_COLOR, _PRUNED_COLOR)
    ]
    figure.legend(handles, ["kept", "pruned"], loc="outside lower center", ncols=2, frameon=False)
    return figure


def sparsity_curve(accuracies: Mapping[str, Mapping[float, float]]) -> Figure:
    """Return a plot of accuracy against sparsity, one line per pruning method.

    Args:
        accuracies: Top-1 accuracy as `accuracies[method][sparsity]`; both are fractions.
    """
    figure = create_figure(6, 3.6)
    axes, entries = figure.subplots(), []
    for method, points in accuracies.items():
        (line,) = axes.plot(list(points), list(points.values()), marker="o")
        entries.append((line, method))
    axes.set(xlabel="sparsity", ylabel="top-1 accuracy", ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.3)
    _add_legend(axes, entries)
    return figure


def tradeoff(
    models: Mapping[str, tuple[float, float]], speed_label: str = "images per second"
) -> Figure:
    """Return a scatter plot of accuracy against throughput.

    Args:
        models: (throughput, top-1 accuracy as a fraction) by legend label.
        speed_label: The x-axis label, which gives the unit of throughput.
    """
    figure = create_figure(6.5, 3.8)
    axes, entries = figure.subplots(), []
    for index, (label, point) in enumerate(models.items()):
        (marker,) = axes.plot(*point, marker="os^Dv"[index % 5], markersize=8, linestyle="")
        entries.append((marker, label))
    axes.margins(0.12)
    axes.set(xlabel=speed_label, ylabel="top-1 accuracy", xlim=(0, None))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.3)
    _add_legend(axes, entries)
    return figure
