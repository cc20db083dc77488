"""From serialized records to the examples or the batch that a NumPy reader was asked for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.errors import DataLossError
from shardmill.format import scaling
from shardmill.format.features import Feature
from shardmill.format.index import lists_labels
from shardmill.reading.arrays import augmentation
from shardmill.reading.arrays.decoding import Decoder
from shardmill.reading.form import Form

Located = tuple[str, bytes]  # a record, with its shard's path
Seeds = Sequence[Sequence[int] | None]  # for each record's draws


class ArrayForm(Form):
    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.features)


def batch_of(form: ArrayForm, records: Sequence[Located], seeds: Seeds = ()) -> Any:
    return form.arranged(_columns(form, records, seeds))


def examples_of(form: ArrayForm, records: Sequence[Located], seeds: Seeds = ()) -> list[Any]:
    """Each has arrays of its own, so keeping one does not keep the others."""
    columns = _columns(form, records, seeds)
    for name, column in columns.items():
        if len(records) > 1 and isinstance(column, np.ndarray) and column.ndim > 1:
            columns[name] = [row.copy() for row in column]
    rows = range(len(records))
    return [form.arranged({name: column[row] for name, column in columns.items()}) for row in rows]


def _columns(form: ArrayForm, records: Sequence[Located], seeds: Seeds) -> dict[str, Any]:
    features, batch = form.features, _stored(form, records)
    # Sampling and flips come before scaling, while there are fewer and smaller numbers.
    if form.max_frames:
        features, batch = augmentation.with_max_frames(features, batch, form.max_frames)
    if form.is_random:
        generators = [np.random.default_rng(seed) for seed in seeds]
    if form.temporal_samples:
        count = form.temporal_samples
        features, batch = augmentation.sample_time(features, batch, count, generators)
    if form.augment:
        augmentation.flip(features, batch, generators)
    return {name: _finished(form, features[name], batch) for name in form.returned}


def _stored(form: ArrayForm, records: Sequence[Located]) -> dict[str, Any]:
    try:
        return form.decoder.batch([data for _, data in records])
    except ValueError as error:
        for record in records if len(records) > 1 else ():
            _stored(form, [record])  # to name the right shard
        raise DataLossError(records[0][0], f"a record does not fit the manifest: {error}") from None


def _finished(form: ArrayForm, feature: Feature, batch: dict[str, Any]) -> Any:
    values = batch[feature.name]
    if feature.encoding == "raw" and not feature.varies:
        values = scaling.read_back(feature, batch, np)
    elif feature.encoding == "raw":
        names = [name for name in (feature.name, *feature.companions) if name in batch]
        rows = ({name: batch[name][row][None] for name in names} for row in range(len(values)))
        values = [scaling.read_back(feature, row, np)[0] for row in rows]
    if feature.label and (table := form.selection.classes) is not None:
        values = [table[row] for row in values] if feature.varies else table[values]
        if feature.varies and lists_labels(feature):
            values = [row[row >= 0] for row in values]
    if feature.label and form.one_hot and form.num_classes:
        return _hot(values, form.num_classes)
    if form.channel_axis and form.adds_channel_axis(feature):
        return [row[..., None] for row in values] if feature.varies else values[..., None]
    return values


def _hot(labels: Any, num_classes: int) -> np.ndarray:
    """One-hot for each label (all zero for -1), or multi-hot for each of a list of arrays."""
    is_ragged = isinstance(labels, list)
    flat = np.concatenate([row.ravel() for row in labels]) if is_ragged else labels.ravel()
    if (largest := flat.max(initial=-1)) >= num_classes:
        raise ValueError(f"a label is too large for {num_classes} classes: {largest}")
    shape = (len(labels),) if is_ragged else labels.shape
    hot = np.zeros((*shape, num_classes), np.float32)
    rows = np.arange(hot.size // num_classes)
    if is_ragged:
        rows = np.repeat(rows, [row.size for row in labels])
    hot.reshape(-1, num_classes)[rows[flat >= 0], flat[flat >= 0]] = 1
    return hot
