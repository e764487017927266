"""Stratified holdout selection that never divides a duplicate group."""

import numpy as np

_TEST_SIZE_DIVISOR = 5


def get_default_quotas(labels: np.ndarray) -> np.ndarray:
    """Return the test image count per class: one fifth, and at least 1."""
    return np.maximum(np.bincount(labels) // _TEST_SIZE_DIVISOR, 1)


def get_proportional_quotas(labels: np.ndarray, count: int) -> np.ndarray:
    """Divide `count` among the classes by largest remainder. Each keeps a training image."""
    sizes = np.bincount(labels)
    exact = sizes * count / len(labels)
    quotas = exact.astype(np.int64)
    by_remainder = np.argsort(quotas - exact, kind="stable")
    eligible = by_remainder[(sizes - quotas)[by_remainder] > 1]
    quotas[eligible[: count - quotas.sum()]] += 1
    return quotas


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return int [N] IDs of the connected components of two int [N] groupings."""
    merged = np.arange(len(first))
    while True:
        previous = merged
        for groups in (first, second):
            smallest = np.full(groups.max(initial=0) + 1, len(groups))
            np.minimum.at(smallest, groups, merged)
            merged = smallest[groups]
        merged = merged[merged]  # pointer jumping shortens long chains
        if np.array_equal(merged, previous):
            return np.unique(merged, return_inverse=True)[1]


def select_group_holdout(
    labels: np.ndarray,
    groups: np.ndarray,
    quotas: np.ndarray,
    train_only_mask: np.ndarray | None = None,
) -> np.ndarray:
    """Do the same as `select_holdout` for a user's groups, which may have several labels.

    A group is drawn if it brings the counts closer to the quotas, and every class keeps a
    training image. If none does, the smallest possible group is held out.
    """
    members = np.split(np.argsort(groups, kind="stable"), np.cumsum(np.bincount(groups))[:-1])
    remaining, train_counts = quotas.copy(), np.bincount(labels)
    selected, eligible = np.zeros(len(labels), bool), []
    for group in np.random.default_rng(0).permutation(len(members)):
        indices = members[group]
        classes, counts = np.unique(labels[indices], return_counts=True)
        is_train_only = train_only_mask is not None and train_only_mask[indices].any()
        if is_train_only or (counts >= train_counts[classes]).any():
            continue
        eligible.append(indices)
        if np.abs(remaining[classes] - counts).sum() < np.abs(remaining[classes]).sum():
            selected[indices] = True
            remaining[classes] -= counts
            train_counts[classes] -= counts
    if eligible and not selected.any():
        selected[min(eligible, key=len)] = True
    return selected


def _get_shuffled_ranks(labels: np.ndarray) -> np.ndarray:
    """Return each image's index in a seeded shuffle of its class."""
    rng, ranks = np.random.default_rng(0), np.zeros(len(labels), np.int64)
    by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels)))
    for members in by_class:
        ranks[rng.permutation(members)] = np.arange(len(members))
    return ranks


def select_holdout(
    labels: np.ndarray,
    groups: np.ndarray,
    quotas: np.ndarray,
    train_only_mask: np.ndarray | None = None,
) -> np.ndarray:
    """Return a bool [N] mask of randomly drawn groups that approximates each class's quota.

    A group stays in training if it has an image in `train_only_mask`, has several labels, or is
    its entire class.
    """
    _, first, groups, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    group_labels, class_sizes = labels[first], np.bincount(labels)
    eligible = sizes < class_sizes[group_labels]
    eligible[groups[labels != group_labels[groups]]] = False
    if train_only_mask is not None:
        eligible[groups[train_only_mask]] = False
    order = np.argsort(_get_shuffled_ranks(labels)[first], kind="stable")
    candidates = order[eligible[order]]

    selected, remaining, total_remaining = np.zeros(len(sizes), bool), quotas.copy(), quotas.sum()
    for group in candidates:
        label, size = group_labels[group], sizes[group]
        # Slightly exceeding a quota is better than filling it with singletons, which are the
        # most likely to have an undetected near-duplicate.
        reduces_error = size < 2 * remaining[label] and size <= total_remaining
        if reduces_error and quotas[label] - remaining[label] + size < class_sizes[label]:
            selected[group] = True
            remaining[label] -= size
            total_remaining -= size
    # If every group of a class far exceeds its quota, hold out the smallest one.
    is_missing = (remaining == quotas) & (quotas > 0)
    for group in candidates[np.argsort(sizes[candidates], kind="stable")]:
        if is_missing[group_labels[group]]:
            selected[group], is_missing[group_labels[group]] = True, False
    return selected[groups]
