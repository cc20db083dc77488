"""`classes=`: the records that have one of some classes, and those classes' new numbers."""

import dataclasses
import numbers
from collections.abc import Sequence

import numpy as np

from shardmill.format import protos
from shardmill.format.features import Feature
from shardmill.format.index import Labels, read_index
from shardmill.format.manifest import Manifest
from shardmill.reading.records.fetching import read_slice
from shardmill.reading.records.slices import Slice


def renumbering(manifest: Manifest, classes: Sequence[int | str]) -> np.ndarray:
    """Each label's new number, or -1. The last entry is for the label -1."""
    if isinstance(classes, str | bytes | set | frozenset | numbers.Integral) or not len(classes):
        raise ValueError(f"classes must be a list of labels or names, in order, not {classes!r}")
    names, count = manifest["classes"] or [], manifest.json.get("num_classes") or 0
    table = np.full(count + 1, -1, np.int64)
    for number, given in enumerate(classes):
        if isinstance(given, str) and names.count(given) == 1:
            label = names.index(given)
        elif isinstance(given, numbers.Integral) and 0 <= int(given) < count:
            label = int(given)
        else:
            named = f", named {', '.join(names[:20])}{', ...' * (len(names) > 20)}" * bool(names)
            raise ValueError(
                f"classes: {given!r} is not one class of {manifest.folder}. Its labels are 0 to "
                f"{count - 1}{named}"
            )
        if table[label] >= 0:
            raise ValueError(f"classes: {given!r} is listed twice")
        table[label] = number
    return table


def with_classes(part: Slice, label: Feature, table: np.ndarray) -> Slice | None:
    """Only the records that have a class which `table` keeps, if there are any."""
    labels = _labels_of(part, label)
    owners = np.repeat(np.arange(len(labels.counts)), labels.counts)[table[labels.values] >= 0]
    only = np.unique(owners[(owners >= part.start) & (owners < part.stop)])
    if len(only) == len(part):
        return part
    return dataclasses.replace(part, only=only).cut(0, len(only)) if len(only) else None


def has_multi_label_record(part: Slice, label: Feature, table: np.ndarray | None) -> bool:
    """Whether a record of `part` has several classes, among those that `table` keeps."""
    labels = _labels_of(part, label)
    values = labels.values if table is None else table[labels.values]
    owners = np.repeat(np.arange(len(labels.counts)), labels.counts)
    counted = (values >= 0) & (owners >= part.start) & (owners < part.stop)
    owners, values = owners[counted], values[counted]
    return bool(np.any((owners[1:] == owners[:-1]) & (values[1:] != values[:-1])))


def _labels_of(part: Slice, label: Feature) -> Labels:
    """Returns the labels of the shard's records, from its first record to at least `part.stop`."""
    return (read_index(part.index)[1] if part.index else None) or _read_labels(part, label)


def _read_labels(part: Slice, label: Feature) -> Labels:
    rows = []
    for data in read_slice(dataclasses.replace(part, start=0)):
        values = protos.parse_record(data)[0].get(label.name)
        rows.append(np.asarray([] if values is None else values, np.int64))
    return Labels(np.array(list(map(len, rows))), np.concatenate(rows))
