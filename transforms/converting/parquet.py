"""The format `parquet`, which Hugging Face datasets, DuckDB, Polars and mlcroissant open."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.format.features import Feature
from transforms.converting.card import card
from transforms.converting.croissant import croissant
from transforms.converting.formats import Batch, Conversion, Format

# A writer holds one row group in memory, and so does a reader that streams.
_ROW_GROUP_BYTES = 32 << 20
_ZSTD_LEVEL = 3  # at Arrow's level of 1, real video frames are larger than in our own shards


@dataclasses.dataclass(frozen=True)
class ParquetFormat(Format):
    """Parquet files with a column for each feature, a data set card and a Croissant description.

    An array is a nested list of fixed sizes, since few tools know Arrow's tensor type.

    Attributes:
        binary: The string features whose columns are of bytes. The others are of text.
    """

    binary: frozenset[str] = frozenset()
    name = "parquet"
    holds_several_schemas = True

    def with_binary(self, names: frozenset[str]) -> "ParquetFormat":
        return ParquetFormat(names)

    def file_name(self, split: str, index: int, count: int) -> str:
        return f"{split}/{split}-{index:05d}-of-{count:05d}.parquet"

    def write(
        self, file: IO[bytes], features: Mapping[str, Feature], batches: Iterable[Batch]
    ) -> None:
        tables = (self._table(features, batch) for batch in batches)
        first = next(tables)
        options = {"compression": "zstd", "compression_level": _ZSTD_LEVEL}
        options |= _encodings(features.values())
        with pq.ParquetWriter(file, first.schema, **options) as writer:
            for group in _row_groups(itertools.chain([first], tables)):
                writer.write_table(group, row_group_size=len(group))

    def describe(self, conversion: Conversion) -> dict[str, bytes]:
        return {
            "croissant.json": croissant(conversion).encode(),
            "README.md": card(conversion).encode(),
        }

    def _table(self, features: Mapping[str, Feature], batch: Batch) -> pa.Table:
        return pa.table({name: self._column(f, batch[name]) for name, f in features.items()})

    def _column(self, feature: Feature, rows: Any) -> pa.Array:
        """Returns one feature of a batch as an Arrow array with an element for each record."""
        values = (np.concatenate(rows) if feature.varies else rows).ravel()
        if feature.dtype != "string":
            column = pa.array(values)
        elif feature.name in self.binary:
            column = pa.array(values, pa.binary())
        else:  # A view checks nothing. If a value is not UTF-8, the stage writes the file again.
            column = pa.array(values, pa.binary()).view(pa.string())
        for size in reversed(feature.fixed_shape):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        if feature.varies:
            offsets = pa.array([0, *itertools.accumulate(map(len, rows))], pa.int32())
            column = pa.ListArray.from_arrays(offsets, column)
        return column


def _encodings(features: Iterable[Feature]) -> dict[str, list[str]]:
    """Returns the writer's arguments that choose each column's encoding."""
    split, dictionary = [], []
    for feature in features:
        path = feature.name + ".list.element" * len(feature.shape)
        if feature.dtype.startswith("float") and not _is_quantized(feature):
            split.append(path)
        elif feature.dtype != "string":
            dictionary.append(path)
    return {"use_byte_stream_split": split, "use_dictionary": dictionary}


def _is_quantized(feature: Feature) -> bool:
    """Tells whether a feature's floats come from integers so small that their values repeat.

    With a dictionary, such a column is half to a third of its size as byte streams.
    """
    return feature.encoding == "raw" and np.dtype(feature.staged_dtype).itemsize <= 2


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins consecutive tables until they are large enough for a row group."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)
