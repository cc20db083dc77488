"""Columns as serialized `tf.train.Example`s.

Written by hand, because protobuf, and with it `tfx_bsl`'s coder, orders an Example's features
anew in each process: the same records would not be the same bytes. Values go in as they lie in
memory, which is also several times faster.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from shardmill.format.protos import tensor_header
from transforms.columns import Columns

# The field that each kind of list has in the message `Feature`.
_BYTES, _FLOATS, _INTEGERS = b"\x0a", b"\x12", b"\x1a"
_FIRST, _SECOND = b"\x0a", b"\x12"


def encode_examples(features: Mapping[str, Feature], columns: Columns) -> list[bytes]:
    pieces: list[list[Any]] = []
    for name in sorted(features):
        pieces += _entries(features[name], columns[name])
    return [b"".join((_field(_FIRST, sum(map(len, row))), *row)) for row in zip(*pieces)]


def _entries(feature: Feature, column: np.ndarray) -> tuple[list[bytes], list[Any]]:
    """Each record's entry in the map of features, as a head and a body."""
    name = feature.name
    if feature.dtype == "string":
        rows = column if feature.varies else ([item] for item in column)
        bodies: list[Any] = [b"".join(_field(_FIRST, len(i)) + i for i in row) for row in rows]
        return [_list_head(name, _BYTES, len(body)) for body in bodies], bodies
    if feature.encoding == "list" and feature.dtype == "int64":
        numbers = [row.tolist() for row in column] if feature.varies else _rows(column).tolist()
        bodies = [_varints(row) for row in numbers]
        return [_value_head(name, _INTEGERS, len(body), b"") for body in bodies], bodies
    kind = _FLOATS if feature.encoding == "list" else _BYTES
    prefix = tensor_header(feature.fixed_shape) if feature.encoding == "tensor" else b""
    if feature.varies:
        bodies = [row.ravel().view(np.uint8) for row in column]
        return [_value_head(name, kind, len(body), prefix) for body in bodies], bodies
    data = _rows(column).view(np.uint8)
    return [_value_head(name, kind, data.shape[1], prefix)] * len(data), list(data)


def _rows(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(len(column), -1)


@functools.lru_cache(4096)
def _value_head(name: str, kind: bytes, size: int, prefix: bytes) -> bytes:
    """For a list with one length-delimited value: packed numbers, or a single byte string."""
    inner = _field(_FIRST, len(prefix) + size) + prefix if size or kind == _BYTES else b""
    return _list_head(name, kind, len(inner) + size) + inner


@functools.lru_cache(4096)
def _list_head(name: str, kind: bytes, size: int) -> bytes:
    key = name.encode()
    head = _field(kind, size)
    head = _field(_FIRST, len(key)) + key + _field(_SECOND, len(head) + size) + head
    return _field(_FIRST, len(head) + size) + head


def _field(tag: bytes, size: int) -> bytes:
    return tag + _varint(size)


def _varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(_varint, numbers))


@functools.lru_cache(1 << 16)
def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
