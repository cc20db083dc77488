"""`class_weights`, which computes the weights that balance the classes of a split."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.format.index import lists_labels, read_index
from shardmill.reading.examples import iter_examples
from shardmill.reading.options import one_or_several
from shardmill.reading.selection import Selection, select
from shardmill.reading.subsets import has_multi_label_record


@one_or_several
def class_weights(
    path: storage.PathLike,
    split: str,
    *,
    classes: Sequence[int | str] | None = None,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[int, float]:
    """Returns a weight for every label, in the form that Keras's `class_weight` takes.

    A class's weight is inversely proportional to how often it occurs in the split, and the mean
    over all occurrences is 1. A class that the split does not have gets 1.

    Args:
        path: The data set's folder or URL.
        split: The records to count, written as for `shardmill.load`. A list of splits gives a list
            of dicts.
        classes: The labels or names of the classes to keep. They are renumbered in this order, as
            in `shardmill.load`.
        version: The number of the data set's version. By default it is the newest.
        storage_options: The arguments of the store's client, as in `shardmill.load`.

    Warns:
        UserWarning: Some records have several labels. Keras gives each record one weight, so
            `class_weight` does not balance such data.

    Example:
        dataset = shardmill.load("out/har", "train", batch_size=32, as_supervised=True)
        model.fit(dataset, class_weight=shardmill.class_weights("out/har", "train"))
    """
    path = storage.with_options(path, storage_options)
    selection = select(path, split, None, classes=classes, version=version)
    label, count = selection.label, selection.num_classes
    if not label or not count:
        raise ValueError(f"class_weights needs labels, and {split!r} has none.")
    if _is_multi_label(selection):
        warnings.warn(
            f"{selection.manifest.folder}: records of {split!r} have several labels, so these "
            "weights do not balance the classes when they are passed to Keras as class_weight. "
            "Keras weighs a whole record by its lowest label alone. Multiply each class's term of "
            "the loss by its weight instead.",
            stacklevel=3,  # This skips the wrapper of `one_or_several`, and names the caller.
        )
    if split in selection.manifest.splits:
        counts = np.zeros(selection.manifest["num_classes"], np.int64)
        for key, number in selection.manifest.splits[split].label_counts.items():
            if int(key) >= 0:
                counts[int(key)] += number
        counts = _renumbered(counts, selection)
    elif lists_labels(label) and all(part.index for part in selection.slices):
        counts = _renumbered(_counts_from_indexes(selection), selection)
    else:
        counts = np.zeros(count, np.int64)
        batches = iter_examples(
            path,
            split,
            features=[label.name],
            classes=classes,
            batch_size=64,
            version=selection.manifest.version,
        )
        for batch in batches:
            labels = np.concatenate([np.ravel(row) for row in batch[label.name]])
            counts += _count_labels(labels, count)
    mean = counts.sum() / max(np.count_nonzero(counts), 1)
    return {index: float(mean / seen) if seen else 1.0 for index, seen in enumerate(counts)}


def _is_multi_label(selection: Selection) -> bool:
    label = selection.label
    if not (label and label.varies and lists_labels(label)):
        return False
    return any(has_multi_label_record(part, label, selection.classes) for part in selection.slices)


def _counts_from_indexes(selection: Selection) -> np.ndarray:
    """Returns how often each stored label occurs in the selection, without reading a shard."""
    counts = np.zeros(selection.manifest["num_classes"], np.int64)
    for part in selection.slices:
        labels = read_index(part.index)[1] if part.index else None
        assert labels
        start, stop = labels.counts[: part.start].sum(), labels.counts[: part.stop].sum()
        counts += _count_labels(labels.values[start:stop], len(counts))
    return counts


def _count_labels(labels: np.ndarray, count: int) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=count)


def _renumbered(counts: np.ndarray, selection: Selection) -> np.ndarray:
    """Returns the counts of the classes that `classes=` keeps, in their new order."""
    if selection.classes is None:
        return counts
    kept = np.flatnonzero(selection.classes >= 0)
    return counts[kept[np.argsort(selection.classes[kept])]]
