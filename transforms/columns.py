"""Records in memory, as a NumPy array for each feature, and their conversion to and from Arrow.

Such an array is called a column. For a feature of fixed shape, it is `[records, *shape]`. For text,
and for a feature whose length varies, it is an object array `[records]`. Each item of that array is
then one record's bytes, its list of bytes, or its array `[steps, ...]`.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.format.features import Feature

Columns = dict[str, np.ndarray]


def as_column(feature: Feature, values: Any) -> np.ndarray:
    """Turns a value for each record into a column, in the dtype that the feature is staged in.

    Raises:
        ValueError: The values have another shape, or the dtype cannot hold them.
    """
    if feature.dtype == "string":
        if feature.varies:
            return _object_array([[_as_bytes(feature, item) for item in row] for row in values])
        texts = [item if type(item) is bytes else _as_bytes(feature, item) for item in values]
        return _object_array(texts)
    if feature.varies:
        return _object_array([_as_numbers(feature, row, feature.fixed_shape) for row in values])
    return _as_numbers(feature, values, feature.fixed_shape)


def empty_lists(feature: Feature, count: int) -> np.ndarray:
    """Returns a column of `count` records that have no steps, for a feature whose length varies."""
    return as_column(feature, [[]] * count)


def flat_values(column: np.ndarray) -> np.ndarray:
    """Joins the steps of all records into one array `[steps, ...]`.

    A column of fixed shape is returned as it is. A single record, which may be huge, is not copied.
    """
    if column.dtype != object:
        return column
    return np.asarray(column[0]) if len(column) == 1 else np.concatenate(list(column))


def flattened(feature: Feature, columns: Columns) -> Columns:
    """Returns the `flat_values` of a feature, and of those that give its padding or its shift."""
    return {name: flat_values(columns[name]) for name in (feature.name, *feature.companions)}


def as_records(flat: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Undoes `flat_values`, with the lengths of the records in the column `like`."""
    return with_lengths(flat, [len(row) for row in like])


def with_lengths(flat: np.ndarray, lengths: Any) -> np.ndarray:
    """Cuts an array `[steps, ...]` into a column whose records have these numbers of steps."""
    return _object_array(np.split(flat, np.cumsum(lengths)[:-1]))


def size_of(columns: Columns) -> int:
    """Returns about how many bytes the records take in memory."""
    size = 0
    for column in columns.values():
        if column.dtype == object:
            size += sum(getattr(row, "nbytes", None) or len(row) + 8 for row in column)
        else:
            size += column.nbytes
    return size


def take(columns: Columns, rows: Any) -> Columns:
    """Returns the records that `rows` selects. It is a slice, a list of positions or a mask."""
    return {name: column[rows] for name, column in columns.items()}


def to_arrow(feature: Feature, column: np.ndarray) -> pa.Array:
    """Returns a column as an Arrow array, in which each record's numbers are one flat list."""
    if feature.dtype == "string":
        kind = pa.large_list(pa.large_binary()) if feature.varies else pa.large_binary()
        return pa.array(column.tolist(), kind)
    if feature.varies:
        offsets = np.cumsum([0, *(row.size for row in column)])
        return pa.LargeListArray.from_arrays(offsets, flat_values(column).ravel())
    return pa.FixedSizeListArray.from_arrays(column.ravel(), feature.fixed_size)


def from_arrow(features: Mapping[str, Feature], batch: pa.RecordBatch) -> Columns:
    """Undoes `to_arrow` for each feature, without copying the numbers.

    A list feature that the batch lacks is empty in each of its records.
    """
    columns = {}
    names = set(batch.schema.names)
    for name, feature in features.items():
        if name not in names:
            columns[name] = empty_lists(feature, batch.num_rows)
            continue
        array = batch.column(name)
        if feature.dtype == "string":
            columns[name] = _object_array(array.to_pylist())
        elif feature.varies:
            values = array.values.to_numpy().reshape(-1, *feature.fixed_shape)
            bounds = (array.offsets.to_numpy() // feature.fixed_size).tolist()
            columns[name] = _object_array([values[a:b] for a, b in itertools.pairwise(bounds)])
        else:
            columns[name] = array.flatten().to_numpy().reshape(-1, *feature.fixed_shape)
    return columns


def gather(features: Mapping[str, Feature], parts: Sequence[Columns], order: np.ndarray) -> Columns:
    """Joins several batches and reorders their records, copying each value only once.

    Args:
        parts: The batches. A list feature that one of them lacks is empty in its records.
        order: A permutation. The result's record `i` is the record `order[i]` of the joined parts.
    """
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    counts = [len(next(iter(part.values()))) for part in parts]
    targets = np.split(places, np.cumsum(counts)[:-1])
    joined = {}
    for name, feature in features.items():
        pieces = [
            part[name] if name in part else empty_lists(feature, count)
            for part, count in zip(parts, counts, strict=True)
        ]
        joined[name] = np.empty((len(order), *pieces[0].shape[1:]), pieces[0].dtype)
        for piece, target in zip(pieces, targets, strict=True):
            joined[name][target] = piece
    return joined


def _as_numbers(feature: Feature, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    given = np.asarray(values)
    if not given.size and given.ndim == 1:
        return np.zeros((0, *shape), feature.staged_dtype)
    if given.ndim == 0 or given.shape[1:] != shape:
        raise ValueError(f"{feature.name} has the shape {list(given.shape[1:])}, not {list(shape)}")
    if given.dtype == feature.staged_dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise ValueError(f"{feature.name} holds {given.dtype} values, not numbers")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = given.astype(feature.staged_dtype)
    if converted.dtype.kind != "f" and not np.array_equal(converted, given):
        raise ValueError(f"{feature.name} has values that {converted.dtype} cannot hold")
    return converted


def _as_bytes(feature: Feature, item: Any) -> bytes:
    if not isinstance(item, (bytes, str)):
        remedy = ". A list of texts needs shape=(None,)" if isinstance(item, list | tuple) else ""
        raise ValueError(f"{feature.name} must be text here, and it is {item!r}{remedy}")
    return item if isinstance(item, bytes) else item.encode(errors="surrogateescape")


def _object_array(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
