import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    create_color_data,
    create_random_classifier,
    create_random_pixels,
    write_image_directory,
)
from PIL import Image

import paddle_vit as pv
from paddle_vit import plots
from paddle_vit.plots import figure as figure_module

MARKUP_NAMES = ("$5 & 10_%$", "<b>=1+1", "_third")


def get_texts(items):
    return [item.get_text() for item in items]


def create_evaluation(labels, predicted, classes):
    result = create_random_classifier().evaluate(create_color_data())
    arrays = {"labels": np.array(labels), "predicted": np.array(predicted)}
    return dataclasses.replace(result, classes=tuple(classes), **arrays)


def create_history(epochs, **changes):
    record = {"loss": 2, "val_loss": 3, "accuracy": 0.4, "top1": 0.3, "top5": None, **changes}
    return [{"epoch": epoch + 1, "scored_on": "test", **record} for epoch in range(epochs)]


def test_the_confusion_matrix_has_counts_and_a_linear_scale():
    axes = plots.confusion(create_evaluation([0, 0, 0, 0, 2], [0, 0, 0, 2, 2], "abc")).axes[0]
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "3",
        (1, 0): "1",
        (1, 1): "1",
    }
    assert get_texts(axes.get_yticklabels()) == ["a", "c"]
    image = axes.images[0]
    np.testing.assert_allclose(image.norm(image.get_array()), [[0.75, 0.25], [0, 1]])


def test_large_confusion_matrix_keeps_the_most_confused_classes():
    labels = np.repeat(np.arange(5000), 3)
    predicted = np.where(labels == 4321, 17, labels)
    predicted[::3] = (labels[::3] + 100) % 5000
    axes = plots.confusion(create_evaluation(labels, predicted, map(str, range(5000)))).axes[0]
    fractions = axes.images[0].get_array()
    assert fractions.shape == (25, 26) and {"17", "4321"} <= set(get_texts(axes.get_yticklabels()))
    np.testing.assert_allclose(fractions.sum(axis=1), 1)


def test_mistakes_show_the_most_confident_first_with_their_files(tmp_path):
    directory = write_image_directory(tmp_path, {"red": 3, "green": 3, "blue": 3})
    result = create_random_classifier().evaluate(pv.load_dataset(directory, whole=True))
    incorrect = np.flatnonzero(result.labels != result.predicted)
    index = incorrect[result.confidence[incorrect].argmax()]
    figure = plots.mistakes(result, 2)
    assert len(figure.axes) == 2 and f"2 of {len(incorrect)} mistakes" in figure.get_suptitle()
    assert figure.axes[0].get_title().splitlines() == [
        Path(result.split.names()[index]).name,
        f"label: {result.classes[result.labels[index]]}",
        f"predicted: {result.classes[result.predicted[index]]}, {result.confidence[index]:.0%}",
    ]
    perfect = dataclasses.replace(result, predicted=result.labels)
    assert plots.mistakes(perfect).get_suptitle() == "no mistakes in 9 images"


def test_curves_of_one_run_and_of_several():
    loss, accuracy = plots.curves(create_history(3)).axes
    assert [line.get_ydata()[0] for line in loss.lines] == [2, 3]
    assert get_texts(accuracy.get_legend().texts) == ["training top-1", "test top-1"]
    loss, _ = plots.curves(
        {"_builtin": create_history(3), "modified": create_history(2, val_loss=None)}
    ).axes
    assert [line.get_color() for line in loss.lines] == ["C0", "C0", "C1"]
    assert get_texts(loss.get_legend().texts) == ["_builtin", "modified", "training", "test"]


def test_mask_legend_matches_the_colormap():
    figure = plots.masks({"layer": np.eye(4, dtype=bool)})
    image, (legend,) = figure.axes[0].images[0], figure.legends
    colors = {t.get_text(): p.get_facecolor() for t, p in zip(legend.texts, legend.get_patches())}
    assert colors == {"kept": image.to_rgba(1), "pruned": image.to_rgba(0)}


def test_tradeoff_plots_accuracy_against_throughput():
    (axes,) = plots.tradeoff({"dense": (100, 0.8), "int8": (250, 0.79)}).axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[100, 0.8]], [[250, 0.79]]]
    assert get_texts(axes.get_legend().texts) == ["dense", "int8"]


def test_class_names_are_not_parsed_as_markup(tmp_path):
    classifier = create_random_classifier(classes=MARKUP_NAMES)
    prediction = classifier.predict(create_random_pixels(1)[0])
    confused = create_evaluation([0, 1], [1, 0], MARKUP_NAMES)
    for figure in (plots.predictions(classifier, prediction), plots.confusion(confused)):
        plots.save(figure, tmp_path / "a.svg")
        assert "$5 &amp; 10_%$" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("error:Glyph")
def test_class_labels_are_distinct_without_a_cjk_font(monkeypatch, capsys):
    monkeypatch.setattr(figure_module, "_CJK_FONTS", ())
    figure_module._warn_missing_font_once.cache_clear()
    long_names = ["x" * 100 + middle + "y" * 100 for middle in "ab"]
    figure = plots.confusion(create_evaluation(range(5), range(5), ["猫", "狗", "né", *long_names]))
    figure._repr_png_()
    names = get_texts(figure.axes[0].get_yticklabels())
    assert names[:3] == ["class 0", "class 1", "né"]
    assert len(set(names)) == 5 and max(map(len, names)) < 30
    (warning,) = capsys.readouterr().err.splitlines()
    assert "Noto Sans CJK" in warning
    assert figure_module.format_label("图\udce91.png") == r"\u56fe\udce91.png"


@pytest.mark.filterwarnings("error:Glyph")
def test_a_fallback_font_renders_glyphs_that_the_default_font_lacks(monkeypatch):
    name = "\N{SCRIPT SMALL G}\N{MATHEMATICAL BOLD CAPITAL A}"
    monkeypatch.setattr(figure_module, "_CJK_FONTS", ())
    assert figure_module.format_label(name) != name
    monkeypatch.setattr(figure_module, "_CJK_FONTS", ("STIXGeneral",))  # bundled with matplotlib
    figure = plots.samples(create_random_pixels(1), [name])
    figure._repr_png_()
    assert figure.axes[0].get_title() == name


@pytest.mark.parametrize("suffix", ["png", "JPG", "svg", "pdf", "eps", "tif", "webp"])
def test_save_overwrites_only_its_own_figures(tmp_path, suffix):
    figure, path = plots.Figure(figsize=(1, 1)), tmp_path / f"a.{suffix}"
    plots.save(figure, path)
    plots.save(figure, path)
    Image.new("RGB", (4, 4)).save(path, "JPEG")
    original = path.read_bytes()
    with pytest.raises(pv.UserError, match=f"a.{suffix}"):
        plots.save(figure, path)
    assert path.read_bytes() == original
