"""Checks that directory names are labels, and that no annotation file contradicts them."""

import collections
import os
import re

from paddle_vit.data.annotation.annotation_file import AnnotationFile
from paddle_vit.data.annotation.assembly import get_directory_rows
from paddle_vit.data.annotation.columns import DIRECTORY_LABELS, are_equivalent
from paddle_vit.data.annotation.tables import match_titles
from paddle_vit.data.dataset import format_names
from paddle_vit.data.image_folder import TEST, VAL, ScanResult, detect_split_name, split_words
from paddle_vit.errors import UserError

_STORAGE_WORD = re.compile(
    r"(jpe?g)?(images?|imgs?)|part|batch|shard|fold(er)?|data(set)?|input|uploads?|annotations?"
    r"|masks|photos|pics|files|jpe?g|png|图片|图像"
)
_PREDICTION_TITLE = re.compile(r"predicted|probability")  # as in the CSV files that we write
_MIN_SPLIT_FRACTION = 0.1
_PROPERTY_TITLE = re.compile(
    r".*(width|height|size|bytes|channels|format|date|time|licen[sc]e|author|photographer|url)"
)


def has_storage_names(directories: ScanResult) -> bool:
    """Return True for `images_part_1, images_part_2` or `train, test`, but not `cat_images`."""
    names = directories.train.files
    remainders = [
        [w for w in split_words(name) if not (_STORAGE_WORD.fullmatch(w) or detect_split_name(w))]
        for name in names
    ]
    counts = collections.Counter(map(tuple, remainders))
    storage_count = sum(
        remainder != split_words(name) and (not remainder or counts[tuple(remainder)] > 1)
        for name, remainder in zip(names, remainders)
    )
    return 2 * storage_count > len(names)


def has_predictions(file: AnnotationFile) -> bool:
    return len(match_titles(file.table.header, _PREDICTION_TITLE)) > 1


def _match_directories(file: AnnotationFile, directories: ScanResult) -> dict[int, str]:
    """Return the class directory of each record whose image is in one, by record index."""
    rows = file.read_rows(with_labels=False)
    for column in file.columns.others:  # the paths may omit the directory that a column names
        if not directories.train.files.keys().isdisjoint(values := file.table.get_column(column)):
            rows = [row._replace(label=value) for row, value in zip(rows, values)]
            break
    known_rows = get_directory_rows(directories)
    return {
        index: row.label
        for index, files in enumerate(file.match_rows(rows, None))
        if len(files) == 1 and (row := known_rows.get(os.path.normpath(files[0])))
    }


def has_directory_labels(file: AnnotationFile, directories: ScanResult) -> bool:
    """Return whether the labels of `file` divide its images as the directories do."""
    names = _match_directories(file, directories)
    labels = [file.labels[0][index] for index in names]
    return len(set(labels)) > 1 and are_equivalent(list(names.values()), labels)


def _has_other_labels(file: AnnotationFile, directories: ScanResult) -> bool:
    """Return whether `file` has a categorical column, and none that matches the directories."""
    table = file.table
    columns = set(file.columns.others) - set(match_titles(table.header, _PROPERTY_TITLE))
    if not columns or has_predictions(file):
        return False
    names = _match_directories(file, directories)
    candidates = [[table.records[index].cells[column] for index in names] for column in columns]
    candidates.append(list(map(",".join, zip(*candidates))))  # one-hot columns
    if any(are_equivalent(list(names.values()), values) for values in candidates):
        return False
    return any(1 < len(set(values)) <= max(2, len(values) / 2) for values in candidates)


def check_consistency(file: AnnotationFile, directories: ScanResult, has_split: bool) -> None:
    """Raise an error if `file` may hold labels or a split that the class directories lack."""
    classes = sorted(directories.train.files)
    if file.is_supported:
        is_consistent = not file.has_images or not _has_other_labels(file, directories)
        if file.has_images and file.split_name in (VAL, TEST) and not has_split:
            image_count = sum(map(len, directories.train.files.values()))
            listed_count = (
                0 if has_predictions(file) else len(_match_directories(file, directories))
            )
            is_consistent &= listed_count < _MIN_SPLIT_FRACTION * image_count
        remedy = "pass it as the dataset, or name it like val.txt if it is a split"
    else:
        text = file.read_start()
        mentions_classes = any(name in text for name in classes)
        is_consistent = mentions_classes and (has_split or not file.split_name)
        remedy = "convert it to CSV or JSON Lines to use it"
    if not is_consistent:
        raise UserError(
            f"{file.path} names many of the images, and may assign other labels or splits than "
            f"the directories ({format_names(classes)}); {remedy}, or pass --label-column "
            f"{DIRECTORY_LABELS} to use the directory names"
        )
