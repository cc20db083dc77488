"""Parses `tf.train.Example` and `SequenceExample` without TensorFlow.

The message `Record` reads both, because an Example is encoded like a SequenceExample that has no
feature lists.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto

# The fields of each message as (name, type, repeated), numbered from 1. Feature lists are declared
# as bytes, so that their frames can be viewed without being parsed.
_MESSAGES: dict[str, list[tuple[str, Any, bool]]] = {
    "BytesList": [("value", _Field.TYPE_BYTES, True)],
    "FloatList": [("value", _Field.TYPE_FLOAT, True)],
    "Int64List": [("value", _Field.TYPE_INT64, True)],
    "Feature": [
        ("bytes_list", "BytesList", False),
        ("float_list", "FloatList", False),
        ("int64_list", "Int64List", False),
    ],
    "NamedFeature": [("name", _Field.TYPE_STRING, False), ("feature", "Feature", False)],
    "Features": [("entries", "NamedFeature", True)],
    "FeatureList": [("steps", "Feature", True)],
    "NamedList": [("name", _Field.TYPE_STRING, False), ("encoded", _Field.TYPE_BYTES, False)],
    "FeatureLists": [("entries", "NamedList", True)],
    "Record": [("features", "Features", False), ("lists", "FeatureLists", False)],
    # The values of this map stay encoded, so that a feature costs nothing until it is asked for.
    "Example": [("features", "FeatureMap", False)],
    "FeatureMap": [("encoded", "FeatureMap.EncodedEntry", True)],
    "Dim": [("size", _Field.TYPE_INT64, False)],
    "Shape": [("unused", _Field.TYPE_BYTES, False), ("dims", "Dim", True)],
    "Tensor": [
        ("dtype", _Field.TYPE_INT32, False),
        ("shape", "Shape", False),
        ("version", _Field.TYPE_INT32, False),
        ("content", _Field.TYPE_BYTES, False),
        ("floats", _Field.TYPE_FLOAT, True),
    ],
}
_DT_FLOAT = 1
_KINDS = {"f": "float32", "i": "int64"}
LARGE_BYTES = 16 << 10  # From this size on, viewing bytes is faster than having them copied.
_CONTINUATION_BYTES = bytes(range(128, 256))  # Every byte of a varint but the last is among these.
_SIZED_FIELD_TAGS = (0x0A, 0x12, 0x1A)  # The tags of the length-delimited fields 1, 2 and 3.
_BYTES_LIST_TAG = 0x0A


def _message_classes() -> dict[str, Any]:
    """Returns a protobuf class for each message in `_MESSAGES`."""
    file = descriptor_pb2.FileDescriptorProto(name="shardmill.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeated) in enumerate(fields, start=1):
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kind
        if name == "FeatureMap":
            entry = message.nested_type.add(name="EncodedEntry", options={"map_entry": True})
            entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
            entry.field.add(name="value", number=2, type=_Field.TYPE_BYTES)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


_CLASSES = _message_classes()

# A feature's values: a float32 or int64 array, a list of byte strings, or None if no list is set.
Values = np.ndarray | list[bytes] | None
# A serialized record. A large one may be a uint8 array that views the bytes read from its shard.
Serialized = bytes | np.ndarray


def parse_record(data: bytes) -> tuple[dict[str, Values], dict[str, bytes]]:
    """Returns a record's features, and its feature lists as bytes that are still encoded.

    For a SequenceExample, the features are its context. An Example has no feature lists.
    """
    record = _parse("Record", data, "an Example or SequenceExample")
    features = {entry.name: _values(entry.feature) for entry in record.features.entries}
    return features, {entry.name: entry.encoded for entry in record.lists.entries}


def parse_in_place(data: bytes | memoryview) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parses like `parse_record`, but returns feature lists and large byte strings as views.

    Protobuf would copy these bytes twice, which takes longer than all the later work on a video.
    """
    features: dict[str, Any] = {}
    lists: dict[str, Any] = {}
    try:
        for number, message in _fields(memoryview(data)):
            if number == 1 and len(message) < LARGE_BYTES:
                entries = _parse("Features", bytes(message), "").entries
                features |= {entry.name: _values(entry.feature) for entry in entries}
            elif number == 1:
                features |= {name: _values_in_place(value) for name, value in _entries(message)}
            elif number == 2:
                lists |= _entries(message)
    except (ValueError, IndexError):
        # The record is damaged or has a rare encoding, and protobuf can tell which.
        return parse_record(bytes(data))
    return features, lists


def encoded_features(records: Sequence[Serialized]) -> list[Mapping[str, Any]]:
    """Returns a map from names to still encoded features for each serialized Example.

    Looking up a name that an Example does not have gives empty bytes. If a record is an array, its
    large features are memoryviews. All other features are bytes.
    """
    parse = _CLASSES["Example"].FromString
    try:
        return [
            parse(record).features.encoded if isinstance(record, bytes) else _viewed(record)
            for record in records
        ]
    except DecodeError:
        raise ValueError("not an Example") from None


def _viewed(record: np.ndarray) -> Mapping[str, Any]:
    """Returns the encoded features of an Example, without copying the large ones."""
    features: dict[str, Any] = collections.defaultdict(bytes)
    try:
        for number, message in _fields(record.data):
            if number == 1:
                for name, value in _entries(message):
                    features[name] = bytes(value) if len(value) < LARGE_BYTES else value
    except (ValueError, IndexError):
        # The record is damaged or has a rare encoding, and protobuf can tell which.
        return encoded_features([record.tobytes()])[0]
    return features


def listed(encoded: bytes, dtype: str) -> Any:
    """Returns the values of an encoded feature. Raises `ValueError` if they are not `dtype`."""
    values = _values(_parse("Feature", encoded, "a feature"))
    if kind_of(values) not in (dtype, None):
        raise ValueError(f"a feature is {kind_of(values)}, not {dtype}")
    return [] if values is None else values


def integer_lists(encoded: Sequence[bytes]) -> tuple[np.ndarray, list[int]]:
    """Returns the values of many encoded int64 features in one array, and each feature's count."""
    # Joined messages parse as one, which gives all values at once. To count a feature's values,
    # count its bytes below 128: each varint has exactly one such byte, and four of the varints are
    # the two tags and two lengths in front of the values.
    feature = _parse("Feature", b"".join(encoded), "a feature")
    values = feature.int64_list.value[:]
    counts = [max(len(item.translate(None, _CONTINUATION_BYTES)) - 4, 0) for item in encoded]
    if values and sum(counts) == len(values):
        return np.array(values, np.int64), counts
    rows = [np.asarray(listed(item, "int64"), np.int64) for item in encoded]
    return np.concatenate(rows), list(map(len, rows))


def single_bytes(encoded: bytes) -> bytes:
    """Returns the byte string of an encoded feature that must hold exactly one."""
    [value] = listed(encoded, "string")
    return bytes(value)


@functools.lru_cache(256)
def head_of(encoding: str, shape: tuple[int, ...], item_bytes: int) -> bytes:
    """Returns the bytes that come before the values in an encoded feature of a fixed size.

    Args:
        encoding: The feature's encoding. `list` stands for a list of floats here.
        shape: The shape of the values.
        item_bytes: The size of one value, in bytes.
    """
    count = math.prod(shape)
    feature = _CLASSES["Feature"]()
    if encoding == "list":
        feature.float_list.value.extend(np.zeros(count, np.float32))
    else:
        prefix = tensor_header(shape) if encoding == "tensor" else b""
        feature.bytes_list.value.append(prefix + bytes(count * item_bytes))
    encoded: bytes = feature.SerializeToString()
    return encoded[: len(encoded) - count * item_bytes]


def parse_feature_list(encoded: bytes) -> list[Values]:
    """Returns the values of each step of an encoded feature list."""
    return [_values(step) for step in _parse("FeatureList", bytes(encoded), "a feature list").steps]


@functools.cache
def frame_head(size: int) -> bytes:
    """Returns the bytes that come before each step in a feature list of `size`-byte strings."""
    step = {"bytes_list": {"value": [bytes(size)]}}
    encoded: bytes = _CLASSES["FeatureList"](steps=[step]).SerializeToString()
    return encoded[: len(encoded) - size]


def encode_feature_lists(lists: Mapping[str, np.ndarray]) -> bytes:
    """Encodes uint8 arrays [frames, size] as feature lists with a byte string for each frame.

    Appending the result to a serialized Example makes it a SequenceExample.
    """
    record = _CLASSES["Record"]()
    for name, frames in lists.items():
        head = np.tile(np.frombuffer(frame_head(frames.shape[1]), np.uint8), (len(frames), 1))
        record.lists.entries.add(name=name, encoded=np.hstack([head, frames]).tobytes())
    return bytes(record.SerializeToString())


def kind_of(values: Values) -> str | None:
    """Returns `float32`, `int64` or `string`, or None for a feature in which no list is set."""
    if values is None:
        return None
    return "string" if isinstance(values, list) else _KINDS[values.dtype.kind]


def parse_tensor(data: bytes) -> np.ndarray:
    """Returns the float32 array in the bytes that `tf.io.serialize_tensor` wrote."""
    tensor = _parse("Tensor", data, "a serialized tensor")
    if tensor.dtype != _DT_FLOAT:
        raise ValueError(f"not a float32 tensor (its TensorFlow type number is {tensor.dtype})")
    shape = [dim.size for dim in tensor.shape.dims]
    values = np.frombuffer(tensor.content, "<f4") if tensor.content else np.array(tensor.floats)
    if values.size != np.prod(shape):
        raise ValueError(f"a tensor of shape {shape} with {values.size} values")
    return values.astype(np.float32, copy=False).reshape(shape)


def tensor_header(shape: tuple[int, ...]) -> bytes:
    """Returns the bytes that come before the values in a serialized float32 tensor of `shape`."""
    size = 4 * int(np.prod(shape))
    tensor = _CLASSES["Tensor"](dtype=_DT_FLOAT, content=bytes(size))
    tensor.shape.SetInParent()
    for length in shape:
        tensor.shape.dims.add(size=length)
    return bytes(tensor.SerializeToString()[:-size])


def _fields(message: memoryview) -> list[tuple[int, memoryview]]:
    """Returns the number of each field of a message, with a view of its content.

    Raises `ValueError` or `IndexError` unless all are complete, length-delimited fields with a
    number from 1 to 3.
    """
    fields, at = [], 0
    while at < len(message):
        tag, size, shift = message[at], 0, 0
        at += 1
        # The size is a varint: each byte holds seven bits, and its top bit says that more follow.
        while message[at] & 0x80 and shift < 28:
            size |= (message[at] & 0x7F) << shift
            shift += 7
            at += 1
        size |= message[at] << shift
        start = at + 1
        at = start + size
        if tag not in _SIZED_FIELD_TAGS or at > len(message):
            raise ValueError
        fields.append((tag >> 3, message[start:at]))
    return fields


def _entries(message: memoryview) -> list[tuple[str, memoryview]]:
    """Returns the key of each entry of an encoded map, with a view of its value."""
    entries = []
    for number, entry in _fields(message):
        (first, name), (second, value) = _fields(entry)
        if (number, first, second) != (1, 1, 2):
            raise ValueError
        entries.append((str(name, "utf-8"), value))
    return entries


def _values_in_place(feature: memoryview) -> Any:
    """Returns the values of an encoded feature, with a view for a single large byte string."""
    if len(feature) < LARGE_BYTES or feature[0] != _BYTES_LIST_TAG:
        return _values(_parse("Feature", bytes(feature), ""))
    [(_, strings)] = _fields(feature)
    [(number, value)] = _fields(strings)
    if number != 1:
        raise ValueError
    return [value]


def _parse(message: str, data: bytes, what: str) -> Any:
    """Parses `data` as `message`. `what` names the expected content in the error."""
    try:
        return _CLASSES[message].FromString(data)
    except DecodeError:
        raise ValueError(f"not {what}") from None


def _values(feature: Any) -> Values:
    if feature.HasField("float_list"):
        count = len(feature.float_list.value)
        packed = feature.float_list.SerializeToString()
        return np.frombuffer(packed, "<f4", count, len(packed) - 4 * count)
    if feature.HasField("int64_list"):
        return np.array(feature.int64_list.value[:], np.int64)
    return feature.bytes_list.value[:] if feature.HasField("bytes_list") else None
