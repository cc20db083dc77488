"""`tf.train.Example` and `SequenceExample`, parsed without TensorFlow.

One message reads both, because an Example is a SequenceExample with no feature lists.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto

# Message -> its fields, numbered from 1, as (name, type, repeated). Feature lists stay bytes, so
# that frames can be viewed in place.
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
    # A map, whose values stay encoded, so that a feature costs nothing until it is asked for.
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
_LARGE_BYTES = 16 << 10
_FROM_128 = bytes(range(128, 256))


def _message_classes() -> dict[str, Any]:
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

# float32 or int64 values as an array, byte strings as a list; None if the feature has no kind.
Values = np.ndarray | list[bytes] | None


def parse_record(data: bytes) -> tuple[dict[str, Values], dict[str, bytes]]:
    """An Example's features, or a SequenceExample's context and its still encoded lists."""
    record = _parse("Record", data, "an Example or SequenceExample")
    features = {entry.name: _values(entry.feature) for entry in record.features.entries}
    return features, {entry.name: entry.encoded for entry in record.lists.entries}


def parse_in_place(data: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `parse_record`, but with views of `data` for feature lists and large byte strings.

    Protobuf copies them twice, which takes longer than all that is then done with a video.
    """
    features: dict[str, Any] = {}
    lists: dict[str, Any] = {}
    try:
        for number, message in _fields(memoryview(data)):
            if number == 1 and len(message) < _LARGE_BYTES:
                entries = _parse("Features", bytes(message), "").entries
                features |= {entry.name: _values(entry.feature) for entry in entries}
            elif number == 1:
                features |= {name: _values_in_place(value) for name, value in _entries(message)}
            elif number == 2:
                lists |= _entries(message)
    except (ValueError, IndexError):  # damage, or a rare form: protobuf knows which
        return parse_record(data)
    return features, lists


def encoded_features(records: Sequence[bytes]) -> list[Mapping[str, bytes]]:
    """Each Example's features, still encoded. A name that one lacks gives no bytes."""
    parse = _CLASSES["Example"].FromString
    try:
        return [parse(record).features.encoded for record in records]
    except DecodeError:
        raise ValueError("not an Example") from None


def listed(encoded: bytes, dtype: str) -> Any:
    """The values of an encoded feature, which must be of that kind or have none."""
    values = _values(_parse("Feature", encoded, "a feature"))
    if kind_of(values) not in (dtype, None):
        raise ValueError(f"a feature is {kind_of(values)}, not {dtype}")
    return [] if values is None else values


def integer_lists(encoded: Sequence[bytes]) -> tuple[np.ndarray, list[int]]:
    """The values of encoded int64 features in a row, and how many each has."""
    # Messages that are joined parse as one. Each number, and each of the two tags and two lengths
    # in front of them, has one byte below 128.
    feature = _parse("Feature", b"".join(encoded), "a feature")
    values = feature.int64_list.value[:]
    counts = [max(len(item.translate(None, _FROM_128)) - 4, 0) for item in encoded]
    if values and sum(counts) == len(values):
        return np.array(values, np.int64), counts
    rows = [np.asarray(listed(item, "int64"), np.int64) for item in encoded]
    return np.concatenate(rows), list(map(len, rows))


def single_bytes(encoded: bytes) -> bytes:
    [value] = listed(encoded, "string")
    return bytes(value)


@functools.lru_cache(256)
def head_of(encoding: str, shape: tuple[int, ...], item_bytes: int) -> bytes:
    """What precedes the values in an encoded feature of floats, a tensor or raw bytes."""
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
    return [_values(step) for step in _parse("FeatureList", bytes(encoded), "a feature list").steps]


@functools.cache
def frame_head(size: int) -> bytes:
    """What precedes each step in a feature list of byte strings of this size."""
    step = {"bytes_list": {"value": [bytes(size)]}}
    encoded: bytes = _CLASSES["FeatureList"](steps=[step]).SerializeToString()
    return encoded[: len(encoded) - size]


def encode_feature_lists(lists: Mapping[str, np.ndarray]) -> bytes:
    """uint8 [frames, size] arrays as the bytes that turn an Example into a SequenceExample."""
    record = _CLASSES["Record"]()
    for name, frames in lists.items():
        head = np.tile(np.frombuffer(frame_head(frames.shape[1]), np.uint8), (len(frames), 1))
        record.lists.entries.add(name=name, encoded=np.hstack([head, frames]).tobytes())
    return bytes(record.SerializeToString())


def kind_of(values: Values) -> str | None:
    """`float32`, `int64` or `string`."""
    if values is None:
        return None
    return "string" if isinstance(values, list) else _KINDS[values.dtype.kind]


def parse_tensor(data: bytes) -> np.ndarray:
    """A float32 tensor that `tf.io.serialize_tensor` wrote."""
    tensor = _parse("Tensor", data, "a serialized tensor")
    if tensor.dtype != _DT_FLOAT:
        raise ValueError(f"not a float32 tensor (its TensorFlow type number is {tensor.dtype})")
    shape = [dim.size for dim in tensor.shape.dims]
    values = np.frombuffer(tensor.content, "<f4") if tensor.content else np.array(tensor.floats)
    if values.size != np.prod(shape):
        raise ValueError(f"a tensor of shape {shape} with {values.size} values")
    return values.astype(np.float32, copy=False).reshape(shape)


def tensor_header(shape: tuple[int, ...]) -> bytes:
    """What precedes the little-endian values in a serialized float32 tensor of this shape."""
    size = 4 * int(np.prod(shape))
    tensor = _CLASSES["Tensor"](dtype=_DT_FLOAT, content=bytes(size))
    tensor.shape.SetInParent()
    for length in shape:
        tensor.shape.dims.add(size=length)
    return bytes(tensor.SerializeToString()[:-size])


def _fields(message: memoryview) -> list[tuple[int, memoryview]]:
    """The number and content of each field. Raises unless all are of the kind that has a length."""
    fields, at = [], 0
    while at < len(message):
        tag, size, shift = message[at], 0, 0
        while (byte := message[(at := at + 1)]) & 0x80 and shift < 28:
            size, shift = size | (byte & 0x7F) << shift, shift + 7
        start, at = at + 1, at + 1 + (size | byte << shift)
        if tag not in (0x0A, 0x12, 0x1A) or at > len(message):
            raise ValueError
        fields.append((tag >> 3, message[start:at]))
    return fields


def _entries(message: memoryview) -> list[tuple[str, memoryview]]:
    entries = []
    for number, entry in _fields(message):
        (first, name), (second, value) = _fields(entry)
        if (number, first, second) != (1, 1, 2):
            raise ValueError
        entries.append((str(name, "utf-8"), value))
    return entries


def _values_in_place(feature: memoryview) -> Any:
    if len(feature) < _LARGE_BYTES or feature[0] != 0x0A:
        return _values(_parse("Feature", bytes(feature), ""))
    [(_, strings)] = _fields(feature)
    [(number, value)] = _fields(strings)
    if number != 1:
        raise ValueError
    return [value]


def _parse(message: str, data: bytes, what: str) -> Any:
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
