"""For `verify`: hold an index against its shard's bytes as they pass by."""

from collections.abc import Iterator, Sequence

import numpy as np
from isal import igzip_lib

from shardmill.errors import DataLossError
from shardmill.format.features import Feature
from shardmill.format.index import IndexFile, Labels, listed_label, read_index
from shardmill.format.manifest import Manifest, Shard
from shardmill.format.records import pick_records
from shardmill.reading.arrays import Decoder


def indexed_labels(manifest: Manifest) -> dict[str, Feature | None]:
    """By each shard's path, the label that its index lists."""
    return {
        shard.path: listed_label(split.features)
        for split in manifest.splits.values()
        for shard in split.shards
    }


def labels_of(records: Sequence[bytes], label: Feature) -> Labels:
    """Raises `ValueError` for a record without it."""
    return Labels.of(Decoder({label.name: label}).batch(records)[label.name], label)


class IndexCheck:
    """Keeps one block at a time. `file` has the whole path."""

    def __init__(self, file: IndexFile, shard: Shard, label: Feature | None) -> None:
        """Raises `DataLossError` if the index is not the manifest's."""
        self._path, self._label = file.path, label
        self._blocks, self._labels = read_index(file)
        self._pending = bytearray()
        self._position = 0  # in the shard, of what is pending
        self._block = self._labels_seen = 0
        self._fault: str | None = None
        first, last = self._blocks.records[[0, -1]]
        if first or self._blocks.plain_offsets[0] or last != shard.num_records:
            self._fault = f"its blocks do not hold the shard's {shard.num_records:,} records"
        elif label and (not self._labels or len(self._labels.counts) != last):
            self._fault = "it does not list every record's labels"

    def feed(self, data: memoryview) -> None:
        if self._is_done:
            return
        self._pending += data
        while not self._is_done:
            start, stop = self._blocks.offsets[self._block : self._block + 2] - self._position
            if stop > len(self._pending):
                return
            try:
                self._check(self._pending[start:stop])
            except (ValueError, igzip_lib.IsalError) as error:
                record = self._blocks.records[self._block]
                self._fault = f"the block at record {record:,} does not fit the shard ({error})"
            del self._pending[:stop]
            self._position += int(stop)
            self._block += 1

    def faults(self) -> Iterator[str]:
        """Once the whole shard has been fed."""
        if fault := self._fault if self._is_done else "it has blocks beyond the shard's end":
            yield str(DataLossError(self._path, fault))

    @property
    def _is_done(self) -> bool:
        return bool(self._fault) or self._block == len(self._blocks.records) - 1

    def _check(self, stored: bytearray) -> None:
        blocks, ends = self._blocks, slice(self._block, self._block + 2)
        size, held = int(np.diff(blocks.plain_offsets[ends])[0]), range(*blocks.records[ends])
        data = bytes(stored)
        if blocks.offsets[0]:  # behind a GZIP header
            data = igzip_lib.IgzipDecompressor().decompress(data, size + 1)
        if len(data) != size:
            raise ValueError(f"by itself it does not give the {size:,} bytes that are listed")
        records = pick_records(data, held.start, held) if held else []
        if self._label and self._labels and records:
            found, start = labels_of(records, self._label), self._labels_seen
            self._labels_seen += len(found.values)
            if not (
                np.array_equal(found.counts, self._labels.counts[held.start : held.stop])
                and np.array_equal(found.values, self._labels.values[start : self._labels_seen])
            ):
                raise ValueError("its records have other labels")
