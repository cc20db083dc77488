"""The staging format. A run holds records of one split, sorted by their keys.

A record's key is a hash of the seed and its origin, and a split's final order is that of the keys.
A run is a series of small Arrow record batches, the pages, and then an index: each page's first
and last key, its bytes and its checksum, followed by the Arrow schema. Whoever needs a range of
keys reads just those pages of each run, so mixing takes no file for each pair of unit and shard.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from isal import isal_zlib

from shardmill import storage
from shardmill.format.features import Feature
from shardmill.storage import join
from transforms import columns as cols
from transforms.io.ledger import Origin
from transforms.staging.folder import (
    checksum,
    verify_checksum,
)

NUM_BUCKETS = 1 << 16  # a key's top 16 bits are its bucket
BUCKET_SHIFT = np.uint64(48)
CHUNK_BYTES = 32 << 20  # the records that a worker sorts at a time
KEY = "/key"

_PAGE_BYTES = 64 << 10
_SAMPLE_BYTES = 256 << 10
_MAX_SAMPLE_BYTES = 16 << 20  # of a page that is one huge record


class SortedChunk(NamedTuple):
    order: str  # breaks ties between equal keys the same way in every job
    path: str  # relative to the staging folder
    index_offset: int
    index_size: int
    index_checksum: int
    num_pages: int
    num_records: int
    num_bytes: int
    compressed_bytes: int  # an estimate
    first_bucket: int
    last_bucket: int
    totals_size: int = 0  # of the records' statistics, which follow the index
    totals_checksum: int = 0

    @property
    def end(self) -> int:
        return self.index_offset + self.index_size + self.totals_size


def sort_keys(origins: Sequence[Origin], seed: int) -> np.ndarray:
    texts = (f"{seed}\0{o.source.name}\0{o.number}\0{o.part}" for o in origins)
    digests = (
        hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=8).digest()
        for text in texts
    )
    return np.frombuffer(b"".join(digests), "<u8")


def in_key_order(features: Mapping[str, Feature], parts: Sequence[cols.Columns]) -> cols.Columns:
    order = np.argsort(np.concatenate([part[KEY] for part in parts]), kind="stable")
    return cols.gather(_with_key(features), parts, order)


def write_chunk(
    file: IO[bytes],
    start: int,
    path: str,
    order: str,
    features: Mapping[str, Feature],
    columns: cols.Columns,
) -> SortedChunk:
    """Writes sorted records at byte `start` of an open file."""
    keys = columns[KEY]
    table = pa.record_batch(
        {n: cols.to_arrow(f, columns[n]) for n, f in _with_key(features).items()}
    )
    size = cols.size_of(columns)
    page_rows = max(1, _PAGE_BYTES * len(keys) // size)
    entries = []
    position = start
    sample = b""
    for row in range(0, len(keys), page_rows):
        page = table.slice(row, page_rows).serialize()
        file.write(memoryview(page))
        own, span = keys[row : row + page_rows], (position, position + page.size)
        entries.append((own[0], own[-1], *span, checksum(page)))
        position += page.size
        if len(sample) < _SAMPLE_BYTES:
            sample += page[:_MAX_SAMPLE_BYTES].to_pybytes()
    index = np.array(entries, "<u8").tobytes() + table.schema.serialize().to_pybytes()
    file.write(index)
    compressed = len(isal_zlib.compress(sample, 1)) * (position - start) // len(sample)
    first, last = (int(key >> BUCKET_SHIFT) for key in (keys[0], keys[-1]))
    about_index = (position, len(index), checksum(index), len(entries))
    return SortedChunk(order, path, *about_index, len(keys), size, compressed, first, last)


def write_totals(file: IO[bytes], run: SortedChunk, reduction: np.ndarray) -> SortedChunk:
    """Right behind the run."""
    data = reduction.astype("<f8").tobytes()
    file.write(data)
    return run._replace(totals_size=len(data), totals_checksum=checksum(data))


def read_totals(folder: str, run: SortedChunk) -> np.ndarray:
    path = join(folder, run.path)
    data = storage.read_range(path, run.end - run.totals_size, run.totals_size)
    verify_checksum(data, run.totals_checksum, path)
    return np.frombuffer(data, "<f8").reshape(5, -1)


class ChunkReader:
    def __init__(self, folder: str, run: SortedChunk, features: Mapping[str, Feature]) -> None:
        self._path = join(folder, run.path)
        self._features = _with_key(features)
        index = storage.read_range(self._path, run.index_offset, run.index_size)
        verify_checksum(index, run.index_checksum, self._path)
        table = np.frombuffer(index, "<u8", 5 * run.num_pages).reshape(-1, 5)
        self._first_buckets, self._last_buckets = (table[:, :2] >> BUCKET_SHIFT).astype(int).T
        self._spans = table[:, 2:4].astype(np.int64)
        self._checksums = table[:, 4]
        self.layout = index[table.nbytes :]  # runs of one split may differ in their extra lists
        self._schema = pa.ipc.read_schema(pa.py_buffer(self.layout))

    def buckets(self, start: int, stop: int) -> list[pa.RecordBatch]:
        """The records of the buckets from `start` up to `stop`."""
        first = bisect.bisect_left(self._last_buckets, start)
        last = bisect.bisect_left(self._first_buckets, stop)
        if first >= last:
            return []
        pages = self._pages(first, last)
        if self._last_buckets[last - 1] >= stop:
            pages[-1] = pages[-1].slice(0, _rows_before(stop, pages[-1]))
        if self._first_buckets[first] < start:
            pages[0] = pages[0].slice(_rows_before(start, pages[0]))
        return [page for page in pages if page.num_rows]

    def batches(self, size: int) -> Iterator[cols.Columns]:
        """All records, about `size` bytes at a time."""
        step = max(1, size * len(self._spans) // int(self._spans[-1, 1] - self._spans[0, 0]))
        for first in range(0, len(self._spans), step):
            yield _joined(self._features, self._pages(first, first + step))

    def _pages(self, first: int, last: int) -> list[pa.RecordBatch]:
        spans = self._spans[first:last].tolist()
        start = spans[0][0]
        data = pa.py_buffer(storage.read_range(self._path, start, spans[-1][1] - start))
        pages = []
        for (a, b), expected in zip(spans, self._checksums[first:last].tolist()):
            page = data.slice(a - start, b - a)
            verify_checksum(page, expected, self._path)
            pages.append(pa.ipc.read_record_batch(page, self._schema))
        return pages


def verify_chunk(folder: str, run: SortedChunk) -> None:
    """Raises `DamagedStagingError` or `OSError` unless every byte is as it was written."""
    for _ in ChunkReader(folder, run, {}).batches(CHUNK_BYTES):
        pass
    if run.totals_size:
        read_totals(folder, run)


def read_sorted(
    folder: str,
    runs: Sequence[SortedChunk],
    features: Mapping[str, Feature],
    bounds: Sequence[int],
    rows: int | None = None,
) -> Iterator[cols.Columns]:
    """The records between each two of the bucket `bounds`, from all runs, in key order.

    With `rows` they come so many at a time, each batch still in the cache from being gathered.
    """
    needed = [r for r in sorted(runs) if r.first_bucket < bounds[-1] and r.last_bucket >= bounds[0]]
    readers = storage.map_in_parallel(
        lambda run: ChunkReader(folder, run, features), needed, folder
    )

    def unsorted(start: int, stop: int) -> list[cols.Columns]:
        found = storage.map_in_parallel(lambda reader: reader.buckets(start, stop), readers, folder)
        pages = ((r.layout, page) for r, own in zip(readers, found, strict=True) for page in own)
        return [
            _joined(_with_key(features), [page for _, page in alike])
            for _, alike in itertools.groupby(pages, operator.itemgetter(0))
        ]

    def in_order(parts: list[cols.Columns]) -> Iterator[cols.Columns]:
        if parts:
            columns = in_key_order(features, parts) if parts[1:] else parts[0]
            del parts[:]
            order = np.argsort(columns[KEY], kind="stable")
            for start in range(0, len(order), rows or len(order)):
                yield cols.take(columns, order[start:][:rows])

    for start, stop in itertools.pairwise(bounds):
        yield from in_order(unsorted(start, stop))


def _joined(features: Mapping[str, Feature], pages: list[pa.RecordBatch]) -> cols.Columns:
    return cols.from_arrow(features, pa.concat_batches(pages) if pages[1:] else pages[0])


def _rows_before(bucket: int, page: pa.RecordBatch) -> int:
    return bisect.bisect_left(page.column(KEY).flatten().to_pylist(), bucket << int(BUCKET_SHIFT))


def _with_key(features: Mapping[str, Feature]) -> dict[str, Feature]:
    return {KEY: Feature(KEY, "int64", encoding="raw", stored_dtype="uint64"), **features}
