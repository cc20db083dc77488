"""From serialized records to the examples or the batch that a NumPy reader was asked for."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.errors import DataLossError
from shardmill.format import padding, protos, scaling
from shardmill.format.features import Feature
from shardmill.format.index import lists_labels
from shardmill.reading.options import ExampleOptions, with_fixed_steps, with_time_axis

LocatedRecord = tuple[str, bytes]  # a record, with its shard's path
Seeds = Sequence[Sequence[int] | None]  # for each record's draws


class ArrayOptions(ExampleOptions):
    @functools.cached_property
    def decoder(self) -> "Decoder":
        return Decoder(self.features)


def decode_batch(options: ArrayOptions, records: Sequence[LocatedRecord], seeds: Seeds = ()) -> Any:
    return options.arrange(_decode_columns(options, records, seeds))


def decode_examples(
    options: ArrayOptions, records: Sequence[LocatedRecord], seeds: Seeds = ()
) -> list[Any]:
    """Each has arrays of its own, so keeping one does not keep the others."""
    columns = _decode_columns(options, records, seeds)
    for name, column in columns.items():
        if len(records) > 1 and isinstance(column, np.ndarray) and column.ndim > 1:
            columns[name] = [row.copy() for row in column]
    rows = range(len(records))
    return [
        options.arrange({name: column[row] for name, column in columns.items()}) for row in rows
    ]


def _decode_columns(
    options: ArrayOptions, records: Sequence[LocatedRecord], seeds: Seeds
) -> dict[str, Any]:
    features, batch = options.features, _decode_stored(options, records)
    # Sampling and flips come before scaling, while there are fewer and smaller numbers.
    if options.max_frames:
        features, batch = with_max_frames(features, batch, options.max_frames)
    if options.is_random:
        generators = [np.random.default_rng(seed) for seed in seeds]
    if options.temporal_samples:
        count = options.temporal_samples
        features, batch = sample_time(features, batch, count, generators)
    if options.augment:
        flip(features, batch, generators)
    return {name: _finish_feature(options, features[name], batch) for name in options.returned}


def _decode_stored(options: ArrayOptions, records: Sequence[LocatedRecord]) -> dict[str, Any]:
    try:
        return options.decoder.batch([data for _, data in records])
    except ValueError as error:
        for record in records if len(records) > 1 else ():
            _decode_stored(options, [record])  # to name the right shard
        raise DataLossError(records[0][0], f"a record does not fit the manifest: {error}") from None


def _finish_feature(options: ArrayOptions, feature: Feature, batch: dict[str, Any]) -> Any:
    values = batch[feature.name]
    if feature.encoding == "raw" and not feature.varies:
        values = scaling.read_back(feature, batch, np)
    elif feature.encoding == "raw":
        names = [name for name in (feature.name, *feature.companions) if name in batch]
        rows = ({name: batch[name][row][None] for name in names} for row in range(len(values)))
        values = [scaling.read_back(feature, row, np)[0] for row in rows]
    if feature.label and (table := options.selection.classes) is not None:
        values = [table[row] for row in values] if feature.varies else table[values]
        if feature.varies and lists_labels(feature):
            values = [row[row >= 0] for row in values]
    if feature.label and options.one_hot and options.num_classes:
        return _one_hot(values, options.num_classes)
    if options.channel_axis and options.adds_channel_axis(feature):
        return [row[..., None] for row in values] if feature.varies else values[..., None]
    return values


def _one_hot(labels: Any, num_classes: int) -> np.ndarray:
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


# A batch of serialized records as the arrays that they store.


_STEP_BYTES = 256 << 10  # of records at a time, so that their copies stay in the cache


class Decoder:
    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        self._fixed_size = {
            n: _FixedSizeFeature.of(f) for n, f in features.items() if _FixedSizeFeature.suits(f)
        }
        self._others = [name for name in features if name not in self._fixed_size]

    def batch(self, records: Sequence[bytes]) -> dict[str, Any]:
        """An array with a row for each record, or a list of arrays where the length varies.

        Raises `ValueError` for a record that does not fit. The arrays may be written to, as
        PyTorch wants.
        """
        count = len(records)
        if count == 1:  # as random access has it, where the steps below cost more than they save
            [own] = protos.encoded_features(records)
            batch = {name: block.single(own[name]) for name, block in self._fixed_size.items()}
            return batch | {
                name: _decode_column(self._features[name], [own[name]]) for name in self._others
            }
        batch = {name: block.empty(count) for name, block in self._fixed_size.items()}
        encoded: dict[str, list[bytes]] = {name: [] for name in self._others}
        step = _STEP_BYTES // (len(records[0]) + 1) + 1
        for start in range(0, count, step):
            found = protos.encoded_features(records[start : start + step])
            for name, block in self._fixed_size.items():
                block.fill(batch[name][start : start + step], [own[name] for own in found])
            for name, items in encoded.items():
                items += [own[name] for own in found]
        return batch | {
            name: _decode_column(self._features[name], own) for name, own in encoded.items()
        }


@dataclasses.dataclass(frozen=True)
class _FixedSizeFeature:
    """A feature whose values end its encoding, behind a head that is the same in every record."""

    feature: Feature
    stored: np.dtype
    head: bytes

    @staticmethod
    def suits(feature: Feature) -> bool:
        return not feature.varies and (feature.encoding != "list" or feature.dtype == "float32")

    @classmethod
    def of(cls, feature: Feature) -> "_Block":
        stored = _stored_dtype(feature)
        head = protos.head_of(feature.encoding, feature.fixed_shape, stored.itemsize)
        return cls(feature, stored, head)

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.feature.fixed_shape), self.feature.staged_dtype)

    def single(self, encoded: bytes) -> np.ndarray:
        feature, start = self.feature, len(self.head)
        size = start + feature.fixed_size * self.stored.itemsize
        if len(encoded) != size or not encoded.startswith(self.head):
            return _decode_value(feature, encoded)[None]
        stored = np.ndarray((1, *feature.fixed_shape), self.stored, encoded, start)
        return stored.astype(feature.staged_dtype)

    def fill(self, rows: np.ndarray, encoded: list[bytes]) -> None:
        head, width = self.head, self.feature.fixed_size
        size = len(head) + width * self.stored.itemsize
        if {*map(len, encoded)} == {size} and all(
            map(bytes.startswith, encoded, itertools.repeat(head))
        ):
            shape, strides = (len(rows), width), (size, self.stored.itemsize)
            joined = b"".join(encoded)
            rows.reshape(shape)[:] = np.ndarray(shape, self.stored, joined, len(head), strides)
        else:  # protobuf allows other forms
            rows[:] = [_decode_value(self.feature, item) for item in encoded]


def _decode_column(feature: Feature, encoded: list[bytes]) -> Any:
    if feature.encoding == "list" and feature.dtype == "int64":
        values, counts = protos.integer_lists(encoded)
        if feature.varies:
            ends = itertools.pairwise([0, *itertools.accumulate(counts)])
            return [values[start:stop] for start, stop in ends]
        if {*counts} == {feature.fixed_size}:
            return values.reshape(len(encoded), *feature.fixed_shape)
    elif feature.dtype == "string" and not feature.shape and min(map(len, encoded)) > 2:
        texts = protos.listed(b"".join(encoded), "string")  # each has at least one
        if len(texts) == len(encoded):
            return np.array(texts, object)
    rows = [_decode_value(feature, item) for item in encoded]
    return rows if feature.varies else np.stack(rows)


def _decode_value(feature: Feature, encoded: bytes) -> np.ndarray:
    if not encoded and not (feature.varies and feature.encoding == "list"):
        raise ValueError(f"it has no feature {feature.name!r}")
    if feature.encoding == "list":
        values = protos.listed(encoded, feature.dtype)
        array = np.array(values, object if feature.dtype == "string" else feature.dtype)
    elif feature.encoding == "tensor":
        array = protos.parse_tensor(protos.single_bytes(encoded))
    else:
        stored = np.frombuffer(protos.single_bytes(encoded), _stored_dtype(feature))
        array = stored.astype(feature.staged_dtype)
    return array.reshape([-1 if size is None else size for size in feature.shape])


def _stored_dtype(feature: Feature) -> np.dtype:
    name = "float16" if feature.encoding == "float16" else feature.staged_dtype
    return np.dtype(name).newbyteorder("<")


# Cutting, sampling and flipping a batch of stored arrays, alike for every feature of a record.


_Changed = tuple[dict[str, Feature], dict[str, Any]]


def with_max_frames(features: dict[str, Feature], batch: dict[str, Any], count: int) -> _Changed:
    features, batch = dict(features), dict(batch)
    for name, feature in with_time_axis(features).items():
        if feature.varies:
            features[name] = with_fixed_steps(feature, count)
            _store_padded(features[name], [row[:count] for row in batch[name]], batch, 0)
    return features, batch


def sample_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    count: int,
    generators: Sequence[np.random.Generator],
) -> _Changed:
    """Draws `count` real steps without replacement, in order; padding fills up behind them."""
    timed = with_time_axis(features)
    reals = [_real_steps(feature, batch) for feature in timed.values()]
    drawn = []
    for generator, *own in zip(generators, *reals):
        real = np.flatnonzero(np.any(own, axis=0))
        drawn.append(np.sort(real[np.argsort(generator.random(len(real)))[:count]]))
    features, batch = dict(features), dict(batch)
    for name, feature in timed.items():
        features[name] = with_fixed_steps(feature, count, mask=None)
        rows = [row[steps] for row, steps in zip(batch[name], drawn)]
        _store_padded(features[name], rows, batch, -1 if feature.label else 0)
    return features, batch


def flip(
    features: dict[str, Feature], batch: dict[str, Any], generators: Sequence[np.random.Generator]
) -> None:
    """Flips each record along `y` and along `x`, each with probability one half."""
    for row, generator in enumerate(generators):
        flipped = [axis for axis, coin in zip("yx", generator.random(2)) if coin < 0.5]
        for name, feature in features.items():
            if axes := [feature.axes.index(axis) for axis in flipped if axis in feature.axes]:
                batch[name][row] = np.flip(batch[name][row], tuple(axes)).copy()


def _real_steps(feature: Feature, batch: dict[str, Any]) -> Any:
    real = padding.real_steps_after_scaling(feature, batch, np)
    return [np.ones(len(row), bool) for row in batch[feature.name]] if real is None else real


def _store_padded(
    feature: Feature, rows: list[np.ndarray], batch: dict[str, Any], blank: int
) -> None:
    """Enters the rows, padded to the feature's steps, and their lengths."""
    dense = np.empty((len(rows), *feature.fixed_shape), rows[0].dtype)
    dense[:] = b"" if feature.dtype == "string" else np.array(blank).astype(dense.dtype)
    for target, row in zip(dense, rows):
        target[: len(row)] = row
    batch[feature.name] = dense
    batch[str(feature.length)] = np.array(list(map(len, rows)), np.int64)
