"""Checks a shard's index against the shard's bytes while `verify` reads them."""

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
    """Returns the label feature that each shard's index lists, or None, by the shard's path."""
    return {
        shard.path: listed_label(split.features)
        for split in manifest.splits.values()
        for shard in split.shards
    }


def labels_of(records: Sequence[bytes], label: Feature) -> Labels:
    """Returns the labels of serialized records, in the form in which an index lists them.

    Raises:
        ValueError: A record lacks the label feature.
    """
    return Labels.of(Decoder({label.name: label}).batch(records)[label.name], label)


class IndexCheck:
    """Checks that each block of an index can be read alone and holds the listed records.

    Pass the shard's stored bytes to `feed` in order, and then call `faults`. A block is dropped as
    soon as it is checked, so the whole shard is never in memory.

    Args:
        file: The index file, with its full path.
        shard: The shard that the index describes.
        label: The label feature that the index should list, or None.

    Raises:
        DataLossError: The index file is not the one that the manifest describes.
    """

    def __init__(self, file: IndexFile, shard: Shard, label: Feature | None) -> None:
        self._path, self._label = file.path, label
        self._blocks, self._labels = read_index(file)
        self._pending = bytearray()
        self._position = 0  # The offset in the shard at which `_pending` starts.
        self._block = self._labels_seen = 0
        self._fault: str | None = None
        first, last = self._blocks.records[[0, -1]]
        if first or self._blocks.plain_offsets[0] or last != shard.num_records:
            self._fault = f"its blocks do not hold the shard's {shard.num_records:,} records"
        elif label and (not self._labels or len(self._labels.counts) != last):
            self._fault = "it does not list every record's labels"

    def feed(self, data: memoryview) -> None:
        """Takes the shard's next bytes, and checks each block that they complete."""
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
        """Yields the index's first fault, if any. Call this after the whole shard has been fed."""
        fault = self._fault if self._is_done else "it has blocks beyond the shard's end"
        if fault:
            yield str(DataLossError(self._path, fault))

    @property
    def _is_done(self) -> bool:
        return bool(self._fault) or self._block == len(self._blocks.records) - 1

    def _check(self, stored: bytearray) -> None:
        """Raises `ValueError` if the current block's bytes do not fit its entry in the index."""
        blocks, ends = self._blocks, slice(self._block, self._block + 2)
        size = int(np.diff(blocks.plain_offsets[ends])[0])
        held = range(*blocks.records[ends])  # the numbers of the block's records
        data = bytes(stored)
        if blocks.offsets[0]:  # Only a GZIP shard has a header before its first block.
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
