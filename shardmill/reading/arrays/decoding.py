"""A batch of serialized records as the arrays that they store."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.format import protos
from shardmill.format.features import Feature

_STEP_BYTES = 256 << 10  # of records at a time, so that their copies stay in the cache


class Decoder:
    def __init__(self, features: Mapping[str, Feature]) -> None:
        self._features = features
        self._blocks = {n: _Block.of(f) for n, f in features.items() if _Block.suits(f)}
        self._others = [name for name in features if name not in self._blocks]

    def batch(self, records: Sequence[bytes]) -> dict[str, Any]:
        """An array with a row for each record, or a list of arrays where the length varies.

        Raises `ValueError` for a record that does not fit. The arrays may be written to, as
        PyTorch wants.
        """
        count = len(records)
        if count == 1:  # as random access has it, where the steps below cost more than they save
            [own] = protos.encoded_features(records)
            batch = {name: block.single(own[name]) for name, block in self._blocks.items()}
            return batch | {
                name: _column(self._features[name], [own[name]]) for name in self._others
            }
        batch = {name: block.empty(count) for name, block in self._blocks.items()}
        encoded: dict[str, list[bytes]] = {name: [] for name in self._others}
        step = _STEP_BYTES // (len(records[0]) + 1) + 1
        for start in range(0, count, step):
            found = protos.encoded_features(records[start : start + step])
            for name, block in self._blocks.items():
                block.fill(batch[name][start : start + step], [own[name] for own in found])
            for name, items in encoded.items():
                items += [own[name] for own in found]
        return batch | {name: _column(self._features[name], own) for name, own in encoded.items()}


@dataclasses.dataclass(frozen=True)
class _Block:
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
            return _row(feature, encoded)[None]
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
            rows[:] = [_row(self.feature, item) for item in encoded]


def _column(feature: Feature, encoded: list[bytes]) -> Any:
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
    rows = [_row(feature, item) for item in encoded]
    return rows if feature.varies else np.stack(rows)


def _row(feature: Feature, encoded: bytes) -> np.ndarray:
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
