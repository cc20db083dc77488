"""A batch of serialized records as the arrays that they store."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardmill.format import protos
from shardmill.format.features import Feature


def stored_batch(records: Sequence[bytes], features: Mapping[str, Feature]) -> dict[str, Any]:
    """An array with a row for each record, or a list of arrays where the length varies.

    Raises `ValueError` for a record that does not fit. The arrays may be written to, as PyTorch
    wants.
    """
    found = [protos.encoded_features(record) for record in records]
    return {
        name: _column(feature, [own.get(name) for own in found])
        for name, feature in features.items()
    }


def _column(feature: Feature, encoded: list[Any]) -> Any:
    if None in encoded or b"" in encoded:
        if not (feature.varies and feature.encoding == "list"):
            raise ValueError(f"it has no feature {feature.name!r}")
        encoded = [item or b"" for item in encoded]
    if feature.varies:
        return [_row(feature, item) for item in encoded]
    shape, first = (len(encoded), *feature.fixed_shape), encoded[0]
    if feature.dtype == "string" or (feature.encoding, feature.dtype) == ("list", "int64"):
        rows = [protos.listed(item, feature.dtype) for item in encoded]
        return np.array(rows, object if feature.dtype == "string" else np.int64).reshape(shape)
    # Floats and bytes end their encoding, behind a head that is the same in every record.
    dtype = _stored_dtype(feature)
    head = protos.head_of(feature.encoding, feature.fixed_shape, dtype.itemsize)
    size = len(head) + feature.fixed_size * dtype.itemsize
    if len(first) == size and all(len(item) == size and item.startswith(head) for item in encoded):
        table = np.frombuffer(b"".join(encoded), np.uint8).reshape(len(encoded), size)
        column = table[:, len(head) :].copy().view(dtype).reshape(shape)
        return column.astype(np.float32) if feature.encoding == "float16" else column
    return np.stack([_row(feature, item) for item in encoded])


def _row(feature: Feature, encoded: bytes) -> np.ndarray:
    if feature.encoding == "list":
        values = protos.listed(encoded, feature.dtype)
        array = np.array(values, object if feature.dtype == "string" else feature.dtype)
    elif feature.encoding == "tensor":
        array = protos.parse_tensor(protos.single_bytes(encoded)).copy()
    else:
        stored = np.frombuffer(protos.single_bytes(encoded), _stored_dtype(feature))
        array = stored.astype(feature.staged_dtype)
    if array.ndim == len(feature.shape) == 1 and feature.varies:
        return array
    return array.reshape([-1 if size is None else size for size in feature.shape])


def _stored_dtype(feature: Feature) -> np.dtype:
    name = "float16" if feature.encoding == "float16" else feature.staged_dtype
    return np.dtype(name).newbyteorder("<")
