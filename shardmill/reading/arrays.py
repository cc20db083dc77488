"""Decodes serialized records into the NumPy examples and batches that a reader returns.

`Decoder` parses the stored arrays. They are then cut, sampled, cropped and flipped as the options
ask, and last they are scaled. The module `tensors` takes the same steps in TensorFlow.
"""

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
from shardmill.reading.options import (
    ExampleOptions,
    marking_padding,
    with_fixed_steps,
    with_time_axis,
)

LocatedRecord = tuple[str, protos.Serialized]  # The path of a shard, and a record from that shard.
Seeds = Sequence[Sequence[int] | None]  # For each record, the seed of its random draws.
_FeaturesAndBatch = tuple[dict[str, Feature], dict[str, Any]]

# About this many bytes of records are decoded at a time, so that their copies stay in the cache.
_STEP_BYTES = 256 << 10


class ArrayOptions(ExampleOptions):
    """A NumPy reader's options, together with the decoder for the features that they need."""

    @functools.cached_property
    def decoder(self) -> "Decoder":
        return Decoder(self.features)


def decode_batch(options: ArrayOptions, records: Sequence[LocatedRecord], seeds: Seeds = ()) -> Any:
    """Returns the records as one batch. `seeds` is needed only if the options are random."""
    return options.arrange(_decode_columns(options, records, seeds))


def decode_examples(
    options: ArrayOptions, records: Sequence[LocatedRecord], seeds: Seeds = ()
) -> list[Any]:
    """Returns an example for each record. `seeds` is needed only if the options are random.

    Each example gets copies of its rows, so that keeping it does not keep the whole batch in
    memory.
    """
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
    """Returns the finished values of each returned feature, with a row for each record."""
    features, batch = options.features, _decode_stored(options, records)
    # Sampling and flipping come before scaling, while the values still have their small dtypes.
    if options.max_frames:
        features, batch = with_max_frames(features, batch, options.max_frames)
    if options.is_random:
        generators = [np.random.default_rng(seed) for seed in seeds]
    if count := options.temporal_samples:
        features, batch = sample_time(features, batch, options.timelines, count, generators)
    if count := options.temporal_crop:
        features, batch = crop_time(features, batch, options.timelines, count, generators)
    if options.augment:
        flip(features, batch, generators)
    return {name: _finish_feature(options, features[name], batch) for name in options.returned}


def _decode_stored(options: ArrayOptions, records: Sequence[LocatedRecord]) -> dict[str, Any]:
    """Returns the stored arrays, or raises a `DataLossError` that names a bad record's shard."""
    try:
        return options.decoder.batch([data for _, data in records])
    except ValueError as error:
        if len(records) > 1:
            # Decoding the records one by one makes the error name the shard of the bad record.
            for record in records:
                _decode_stored(options, [record])
        raise DataLossError(records[0][0], f"a record does not fit the manifest: {error}") from None


def _finish_feature(options: ArrayOptions, feature: Feature, batch: dict[str, Any]) -> Any:
    """Returns one feature of a batch as the reader gives it.

    A raw feature is scaled, and then `classes`, `one_hot` and `channel_axis` are applied.
    """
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
    """Returns float32 one-hot vectors [..., num_classes], which are all zero for the label -1.

    A list with an array of labels for each record gives multi-hot vectors [records, num_classes].
    """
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


class Decoder:
    """Parses serialized Examples into the arrays that they store, without scaling them."""

    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        self._fixed_size = {
            n: _FixedSizeFeature.of(f) for n, f in features.items() if _FixedSizeFeature.suits(f)
        }
        self._others = [name for name in features if name not in self._fixed_size]

    def batch(self, records: Sequence[protos.Serialized]) -> dict[str, Any]:
        """Returns each feature as an array [records, ...], or as a list if its length varies.

        The arrays are writable, because PyTorch warns of read-only arrays.

        Raises:
            ValueError: A record does not fit the features.
        """
        count = len(records)
        if count == 1:
            return self._single(records)
        batch = {name: layout.empty(count) for name, layout in self._fixed_size.items()}
        encoded: dict[str, list[bytes]] = {name: [] for name in self._others}
        step = _STEP_BYTES // (len(records[0]) + 1) + 1
        for start in range(0, count, step):
            examples = protos.encoded_features(records[start : start + step])
            for name, layout in self._fixed_size.items():
                rows = batch[name][start : start + step]
                layout.fill(rows, [example[name] for example in examples])
            for name, items in encoded.items():
                items += [bytes(example[name]) for example in examples]
        for name, items in encoded.items():
            batch[name] = _decode_column(self._features[name], items)
        return batch

    def _single(self, records: Sequence[protos.Serialized]) -> dict[str, Any]:
        """Decodes a batch of one record, as random access asks for, without joining any bytes."""
        [example] = protos.encoded_features(records)
        batch = {name: layout.single(example[name]) for name, layout in self._fixed_size.items()}
        for name in self._others:
            batch[name] = _decode_column(self._features[name], [bytes(example[name])])
        return batch


@dataclasses.dataclass(frozen=True)
class _FixedSizeFeature:
    """Decodes a feature that has the same number of bytes in every record, without parsing it.

    Attributes:
        stored: The little-endian dtype of the stored values.
        head: The bytes that come before the values in the encoded feature. They are the same in
            every record, and nothing follows the values.
    """

    feature: Feature
    stored: np.dtype
    head: bytes

    @staticmethod
    def suits(feature: Feature) -> bool:
        return not feature.varies and (feature.encoding != "list" or feature.dtype == "float32")

    @classmethod
    def of(cls, feature: Feature) -> "_FixedSizeFeature":
        stored = _stored_dtype(feature)
        head = protos.head_of(feature.encoding, feature.fixed_shape, stored.itemsize)
        return cls(feature, stored, head)

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.feature.fixed_shape), self.feature.staged_dtype)

    def single(self, encoded: bytes | memoryview) -> np.ndarray:
        """Returns a copy of the values of one record, with a batch axis of size 1."""
        return self._values(encoded)[None].astype(self.feature.staged_dtype)

    def _values(self, encoded: bytes | memoryview) -> np.ndarray:
        """Returns the values of one record, as a view of `encoded` if that is possible."""
        feature, start = self.feature, len(self.head)
        size = start + feature.fixed_size * self.stored.itemsize
        if len(encoded) != size or encoded[:start] != self.head:
            # Protobuf allows other encodings of the same values, and those need parsing.
            return _decode_value(feature, bytes(encoded))
        return np.ndarray(feature.fixed_shape, self.stored, encoded, start)

    def fill(self, rows: np.ndarray, encoded: list[Any]) -> None:
        """Writes the values of each encoded feature into its row of `rows`."""
        head, width = self.head, self.feature.fixed_size
        size = len(head) + width * self.stored.itemsize
        # Joining costs a copy, and pays only for small features, which are never views.
        if (
            size < protos.LARGE_BYTES
            and {*map(len, encoded)} == {size}
            and all(map(bytes.startswith, encoded, itertools.repeat(head)))
        ):
            shape, strides = (len(rows), width), (size, self.stored.itemsize)
            joined = b"".join(encoded)
            rows.reshape(shape)[:] = np.ndarray(shape, self.stored, joined, len(head), strides)
        else:
            for row, item in enumerate(encoded):
                rows[row] = self._values(item)


def _decode_column(feature: Feature, encoded: list[bytes]) -> Any:
    """Decodes one feature of many records. Integers and single strings are parsed all at once."""
    if feature.encoding == "list" and feature.dtype == "int64":
        values, counts = protos.integer_lists(encoded)
        if feature.varies:
            ends = itertools.pairwise([0, *itertools.accumulate(counts)])
            return [values[start:stop] for start, stop in ends]
        if {*counts} == {feature.fixed_size}:
            return values.reshape(len(encoded), *feature.fixed_shape)
    elif feature.dtype == "string" and not feature.shape and min(map(len, encoded)) > 2:
        # Joined messages parse as one. Each record has at least one string, so if the total is
        # right, each has exactly one.
        texts = protos.listed(b"".join(encoded), "string")
        if len(texts) == len(encoded):
            return np.array(texts, object)
    rows = [_decode_value(feature, item) for item in encoded]
    return rows if feature.varies else np.stack(rows)


def _decode_value(feature: Feature, encoded: bytes) -> np.ndarray:
    """Decodes one feature of one record, in any encoding."""
    if not encoded and not (feature.varies and feature.encoding == "list"):
        raise ValueError(f"the record has no feature {feature.name!r}")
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


def with_max_frames(
    features: dict[str, Feature], batch: dict[str, Any], count: int
) -> _FeaturesAndBatch:
    """Cuts or pads each time axis of varying length to `count` steps, and updates its length.

    Returns the features with their new shapes, and the new batch.
    """
    features, batch = dict(features), dict(batch)
    for name, feature in with_time_axis(features).items():
        if feature.varies:
            features[name] = with_fixed_steps(feature, count)
            _store_padded(features[name], [row[:count] for row in batch[name]], batch, 0)
    return features, batch


def sample_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    count: int,
    generators: Sequence[np.random.Generator],
) -> _FeaturesAndBatch:
    """Draws `count` different real steps of each record, and keeps them in their order.

    Features that have the same real steps get the same draw, and a record with too few steps is
    padded at the end. Returns the features with their new shapes, and the new batch.
    """
    reals = [_real_indices(features, batch, names) for names in timelines]
    drawn: list[list[np.ndarray]] = [[] for _ in timelines]
    for generator, *real_by_timeline in zip(generators, *reals):
        scores = generator.random(len(real_by_timeline[0]))
        # The further steps of longer timelines take their scores from another generator, so that
        # the flips do not depend on which features are read.
        if further := max(map(len, real_by_timeline)) - len(scores):
            scores = np.append(scores, generator.spawn(1)[0].random(further))
        for steps, real in zip(drawn, real_by_timeline):
            shuffled = real[np.argsort(scores[: len(real)])]
            steps.append(np.sort(shuffled[:count]))
    return _take_steps(features, batch, timelines, drawn, count)


def crop_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    count: int,
    generators: Sequence[np.random.Generator],
) -> _FeaturesAndBatch:
    """Takes `count` consecutive real steps of each record, from a uniformly random start.

    All features of a record are cropped at the same relative place, and a record with too few steps
    is padded at the end. Returns the features with their new shapes, and the new batch.
    """
    places = [generator.random() for generator in generators]
    cropped = []
    for names in timelines:
        reals = _real_indices(features, batch, marking_padding(features, names))
        steps = []
        for place, real in zip(places, reals):
            num_starts = max(len(real) - count, 0) + 1
            start = int(place * num_starts)
            steps.append(real[start : start + count])
        cropped.append(steps)
    return _take_steps(features, batch, timelines, cropped, count)


def _take_steps(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    chosen: list[list[np.ndarray]],
    count: int,
) -> _FeaturesAndBatch:
    """Keeps the steps whose indices are in `chosen[timeline][record]`, and pads them to `count`."""
    features, batch = dict(features), dict(batch)
    for names, steps_by_record in zip(timelines, chosen):
        for name in names:
            features[name] = feature = with_fixed_steps(features[name], count, mask=None)
            rows = [row[steps] for row, steps in zip(batch[name], steps_by_record)]
            _store_padded(feature, rows, batch, -1 if feature.label else 0)
    return features, batch


def flip(
    features: dict[str, Feature], batch: dict[str, Any], generators: Sequence[np.random.Generator]
) -> None:
    """Flips each record in place along `y` and along `x`, each with probability one half."""
    for row, generator in enumerate(generators):
        flipped = [axis for axis, coin in zip("yx", generator.random(2)) if coin < 0.5]
        for name, feature in features.items():
            if axes := [feature.axes.index(axis) for axis in flipped if axis in feature.axes]:
                batch[name][row] = np.flip(batch[name][row], tuple(axes)).copy()


def _real_indices(
    features: dict[str, Feature], batch: dict[str, Any], names: list[str]
) -> list[np.ndarray]:
    """Returns, for each record, the indices of the steps that are real in any of these features."""
    reals = [_real_steps(features[name], batch) for name in names]
    return [np.flatnonzero(np.any(by_feature, axis=0)) for by_feature in zip(*reals)]


def _real_steps(feature: Feature, batch: dict[str, Any]) -> Any:
    """Returns a bool array [steps] for each record, which is False for padding."""
    real = padding.real_steps_after_scaling(feature, batch, np)
    return [np.ones(len(row), bool) for row in batch[feature.name]] if real is None else real


def _store_padded(
    feature: Feature, rows: list[np.ndarray], batch: dict[str, Any], blank: int
) -> None:
    """Puts `rows` into `batch`, padded with `blank` to the feature's steps, and their lengths."""
    dense = np.empty((len(rows), *feature.fixed_shape), rows[0].dtype)
    dense[:] = b"" if feature.dtype == "string" else np.array(blank).astype(dense.dtype)
    for target, row in zip(dense, rows):
        target[: len(row)] = row
    batch[feature.name] = dense
    batch[str(feature.length)] = np.array(list(map(len, rows)), np.int64)
