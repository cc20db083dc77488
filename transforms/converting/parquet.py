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
# At Arrow's own level of 1, real video frames would be larger than they are in our shards.
_DICTIONARY_ZSTD_LEVEL = 3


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
        options = _writer_options(features.values(), first)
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


def _writer_options(features: Iterable[Feature], sample: pa.Table) -> dict[str, Any]:
    """Returns the writer's arguments, which choose an encoding for each column."""
    split, dictionary = [], []
    for feature in features:
        if feature.dtype == "int64" or _suits_a_dictionary(feature, sample):
            dictionary.append(feature)
        elif feature.dtype != "string":
            split.append(feature)
    return _options(split, dictionary)


def _suits_a_dictionary(feature: Feature, sample: pa.Table) -> bool:
    """Tells whether floats that were stored as integers are smaller with a dictionary.

    Video frames and reflectances have few distinct values, and take half to a third of the space.
    A waveform takes more. So both encodings are tried on a sample of the records.
    """
    if feature.encoding != "raw":
        return False

    def size(options: dict[str, Any]) -> int:
        sink = pa.MockOutputStream()  # it only counts the bytes
        pq.write_table(sample.select([feature.name]), sink, **options)
        return int(sink.size())

    return size(_options([], [feature])) < size(_options([feature], []))


def _options(split: Iterable[Feature], dictionary: Iterable[Feature]) -> dict[str, Any]:
    """Returns the arguments that write some features as byte streams, and some by dictionary."""
    paths = [_column_path(feature) for feature in dictionary]
    return {
        "compression": "zstd",
        "compression_level": dict.fromkeys(paths, _DICTIONARY_ZSTD_LEVEL),
        "use_byte_stream_split": [_column_path(feature) for feature in split],
        "use_dictionary": paths,
    }


def _column_path(feature: Feature) -> str:
    return feature.name + ".list.element" * len(feature.shape)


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
