"""Encodes columns as serialized `tf.train.Example`s.

This module writes protobuf's wire format itself. The protobuf library, and with it the coder of
`tfx_bsl`, orders an Example's features anew in each process, so the same records would not give the
same bytes. Copying the values as they lie in memory is also several times faster.

An Example nests these messages, each as a tag, a length and the content:

    Example > Features > an entry for each feature > its name, and a Feature > a list > the values

All lengths come before the values. So an entry is made of a short head, which is cached because it
depends only on the name and the size, and a body, which holds the values.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from shardmill.format.protos import tensor_header
from transforms.columns import Columns

# The tags of the fields 1, 2 and 3 of a message, where each field has a length.
_FIELD_1, _FIELD_2, _FIELD_3 = b"\x0a", b"\x12", b"\x1a"
# The message `Feature` has one such field for each kind of list.
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = _FIELD_1, _FIELD_2, _FIELD_3


def encode_examples(features: Mapping[str, Feature], columns: Columns) -> list[bytes]:
    """Returns a serialized Example for each record, with the features sorted by name."""
    heads_and_bodies: list[list[Any]] = []
    for name in sorted(features):
        heads, bodies = _encode_entries(features[name], columns[name])
        heads_and_bodies += [heads, bodies]
    return [
        b"".join((_field_head(_FIELD_1, sum(map(len, pieces))), *pieces))
        for pieces in zip(*heads_and_bodies)
    ]


def _encode_entries(feature: Feature, column: np.ndarray) -> tuple[list[bytes], list[Any]]:
    """Returns the head and the body of each record's entry for one feature."""
    name = feature.name
    if feature.dtype == "string":
        lists = column if feature.varies else ([text] for text in column)
        bodies: list[Any] = [_encode_texts(texts) for texts in lists]
        return [_entry_head(name, _BYTES_LIST, len(body)) for body in bodies], bodies
    if feature.encoding == "list" and feature.dtype == "int64":
        numbers = [row.tolist() for row in column] if feature.varies else _as_rows(column).tolist()
        bodies = [b"".join(map(_varint, row)) for row in numbers]
        return [_packed_entry_head(name, _INT64_LIST, len(body), b"") for body in bodies], bodies

    # Lists of floats, and all other encodings, hold the array's own bytes.
    kind = _FLOAT_LIST if feature.encoding == "list" else _BYTES_LIST
    prefix = tensor_header(feature.fixed_shape) if feature.encoding == "tensor" else b""
    if feature.varies:
        bodies = [row.ravel().view(np.uint8) for row in column]
        return [_packed_entry_head(name, kind, len(body), prefix) for body in bodies], bodies
    data = _as_rows(column).view(np.uint8)
    return [_packed_entry_head(name, kind, data.shape[1], prefix)] * len(data), list(data)


def _encode_texts(texts: Iterable[bytes]) -> bytes:
    return b"".join(_field_head(_FIELD_1, len(text)) + text for text in texts)


def _as_rows(column: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(column).reshape(len(column), -1)


@functools.lru_cache(4096)
def _packed_entry_head(name: str, kind: bytes, size: int, prefix: bytes) -> bytes:
    """Returns the head of an entry whose list is one field: packed numbers, or one byte string.

    Args:
        size: The number of bytes in the body.
        prefix: Bytes that start the field's content, and that are the same in every record.
    """
    if not size and kind != _BYTES_LIST:  # an empty list of numbers has no field at all
        return _entry_head(name, kind, 0)
    start_of_list = _field_head(_FIELD_1, len(prefix) + size) + prefix
    return _entry_head(name, kind, len(start_of_list) + size) + start_of_list


@functools.lru_cache(4096)
def _entry_head(name: str, kind: bytes, size: int) -> bytes:
    """Returns the protobuf bytes that come before the `size` bytes of one feature's values."""
    key = name.encode()
    list_head = _field_head(kind, size)
    feature_head = _field_head(_FIELD_2, len(list_head) + size) + list_head
    start_of_entry = _field_head(_FIELD_1, len(key)) + key + feature_head
    return _field_head(_FIELD_1, len(start_of_entry) + size) + start_of_entry


def _field_head(tag: bytes, size: int) -> bytes:
    return tag + _varint(size)


@functools.lru_cache(1 << 16)
def _varint(number: int) -> bytes:
    """Returns an int64 as protobuf writes it, with seven bits in each byte and the lowest first."""
    number &= (1 << 64) - 1  # a negative number becomes its two's complement
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
