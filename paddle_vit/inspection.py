"""Read-only dataset checks: class counts, unreadable files, duplicates and label issues."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from paddle_vit.data.dataset import Data
from paddle_vit.data.duplicates import group_duplicates
from paddle_vit.data.factory import load_dataset
from paddle_vit.data.image_io import count_frames
from paddle_vit.data.split import Split
from paddle_vit.errors import UserError
from paddle_vit.fileio import PathLike
from paddle_vit.inference.base_classifier import BaseClassifier
from paddle_vit.inference.factory import load
from paddle_vit.inspection_report import ImageEntry, Inspection, LabelIssue
from paddle_vit.progress import logger
from paddle_vit.runtime.device import resolve_device, use_device
from paddle_vit.threads import get_thread_count
from paddle_vit.training.linear_probe import cross_validate_lda
from paddle_vit.training.model_factory import load_backbone

_MIN_RANKED_FRACTION = 0.1  # of the images are ranked, even if the model agrees with their labels


def inspect(
    data: Data | PathLike,
    weights: BaseClassifier | PathLike | None = None,
    *,
    threads: int | None = None,
    device: str | None = None,
) -> Inspection:
    """Summarize a dataset, and find its unreadable files, duplicates and likely label errors.

    Args:
        data: A dataset, or a path or built-in dataset name for `load_dataset`.
        weights: The feature extractor for the label check: a classifier, or a source for `load`.
            The default is a pretrained ViT-S.
        threads: Number of CPU threads. The default is all available cores.
        device: "cpu", "gpu" or "gpu:N". The default is a GPU if one is available.

    Returns:
        The report. If the label check could not run, its `labels_unchecked` gives the reason.

    Raises:
        UserError: If `data` or `weights` cannot be loaded, or `threads` or `device` is invalid.
    """
    threads, device = get_thread_count(threads), resolve_device(device)
    if weights is not None and not isinstance(weights, BaseClassifier):
        weights = load(weights, threads=threads, device=device)
    if not isinstance(data, Data):
        data = load_dataset(data, whole=True, threads=threads)
        logger.info(data.describe())
    splits = {"train": data.train, data.split_name: data.test}
    if data.test is data.train:
        splits = {"all": data.train}
    readable = {name: _select_readable(split, threads) for name, split in splits.items()}
    infos = [info for split in readable.values() for info in split.get_image_infos(threads)]
    labels = np.concatenate([split.labels for split in readable.values()])
    entries = [
        ImageEntry(image_name, split_name, data.classes[label])
        for split_name, split in readable.items()
        for image_name, label in zip(split.names(), split.labels)
    ]
    group_ids = group_duplicates(infos, labels)
    digests = [info.digest for info in infos]
    report = Inspection(
        name=data.name,
        summary=data.describe().splitlines()[0],
        counts={name: _count_by_class(split, data.classes) for name, split in splits.items()},
        sizes=collections.Counter(info.size for info in infos).most_common(),
        skipped=list(data.skipped),
        unreadable=[pair for split in splits.values() for pair in _list_errors(split, threads)],
        multi_frame=[pair for split in readable.values() for pair in _list_frame_counts(split)],
        copies=[[entries[i] for i in group] for group in _group_repeated_keys(digests)],
        near_copies=[
            [entries[i] for i in group]
            for group in _group_repeated_keys(group_ids.tolist())
            if len({digests[i] for i in group}) > 1
        ],
    )
    try:
        if (class_count := len(np.unique(labels))) < 2:
            raise UserError(f"at least 2 classes must have readable images, found {class_count}")
        extractor = weights or _load_default_extractor(data, threads, device)
    except UserError as error:
        return dataclasses.replace(report, labels_unchecked=str(error))
    features = _extract_features(extractor, list(readable.values()))
    logits = cross_validate_lda(features, labels, len(data.classes), group_ids)
    issues = [
        LabelIssue(*entries[index], data.classes[alternative], margin)
        for index, alternative, margin in rank_label_issues(logits, labels, group_ids)
    ]
    return dataclasses.replace(report, suspects=issues)


def _select_readable(split: Split, threads: int) -> Split:
    return split.take(np.flatnonzero([not info.error for info in split.get_image_infos(threads)]))


def _list_errors(split: Split, threads: int) -> list[tuple[str, str]]:
    """Return (image name, error message) for each unreadable image."""
    infos = split.get_image_infos(threads)
    return [(name, info.error) for name, info in zip(split.names(), infos) if info.error]


def _list_frame_counts(split: Split) -> list[tuple[str, int]]:
    """Return (image name, frame count) for each file with several frames."""
    frame_counts = map(count_frames, split.images) if split.are_files else ()
    return [(name, count) for name, count in zip(split.names(), frame_counts) if count > 1]


def _count_by_class(split: Split, classes: Sequence[str]) -> dict[str, int]:
    return dict(zip(classes, np.bincount(split.labels, minlength=len(classes)).tolist()))


def _group_repeated_keys(keys: Sequence[int]) -> list[list[int]]:
    """Return the indices of each key that occurs more than once."""
    indices_by_key = collections.defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return [indices for indices in indices_by_key.values() if len(indices) > 1]


def _load_default_extractor(data: Data, threads: int, device: str) -> BaseClassifier:
    if data.train.are_tensors:
        raise UserError("data holds float tensors: pass a model that accepts them as `weights`")
    try:
        with use_device(device):
            return load_backbone(data, threads=threads)
    except UserError as error:
        raise UserError(f"{error}. --weights selects another model, such as 'shipped'") from None


def _extract_features(extractor: BaseClassifier, splits: Sequence[Split]) -> np.ndarray:
    logger.info(f"checking the labels of {sum(map(len, splits)):,} images")
    if any(extractor.provenance.contains(split, extractor.threads).any() for split in splits):
        logger.warning("the model was trained on some of these images, so it may miss label errors")
    return np.concatenate(
        [extractor.extract_features(split, bf16=True) for split in splits if len(split)]
    )


def rank_label_issues(
    logits: np.ndarray, labels: np.ndarray, group_ids: np.ndarray
) -> list[tuple[int, int, float]]:
    """Return (image index, best other class, its logit minus the label's), by descending margin."""
    rows = np.arange(len(labels))
    other_logits = logits.copy()
    other_logits[rows, labels] = -np.inf
    margins = other_logits.max(axis=1) - logits[rows, labels]
    # A class with a single duplicate group is absent from the folds that predict that group.
    groups_per_class = np.bincount(np.unique([labels, group_ids], axis=1)[0])
    order = np.argsort(-margins, kind="stable").tolist()
    ranked = [i for i in order if groups_per_class[labels[i]] > 1]
    count = max(math.ceil(_MIN_RANKED_FRACTION * len(labels)), int((margins[ranked] > 0).sum()))
    return [(i, int(other_logits[i].argmax()), float(margins[i])) for i in ranked[:count]]
