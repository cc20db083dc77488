"""The format of staged records. A sorted chunk holds records of one split, sorted by their keys.

A record's sort key is a hash of the seed and of the record's origin, and the final order of a split
is the order of those keys. The top 16 bits of a key are called its bucket.

In its file, a chunk has three parts:

    pages     Small Arrow record batches, which hold the records.
    index     Five numbers for each page (see `_PageEntry`), followed by the Arrow schema.
    totals    The records' totals (see `transforms.decode.totals`), if decoding wrote the chunk.

A task that needs a range of buckets reads only the matching pages of each chunk. That is how the
records are shuffled without a file for each pair of a unit and a shard.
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
from transforms.staging.folder import checksum, verify_checksum

NUM_BUCKETS = 1 << 16
BUCKET_SHIFT = np.uint64(48)  # `key >> BUCKET_SHIFT` is the key's bucket
CHUNK_BYTES = 32 << 20  # a worker sorts about this many bytes of records at a time
KEY = "/key"  # the name of the column of sort keys, which is uint64 `[records]`

_PAGE_BYTES = 64 << 10
_SAMPLE_BYTES = 256 << 10  # this much of a chunk is compressed, to estimate how well it packs
_MAX_SAMPLE_BYTES = 16 << 20  # a page that is one huge record adds at most this much to the sample
_TOTALS_ROWS = 5


class SortedChunk(NamedTuple):
    """Where a chunk lies in staging, and what it holds. Sizes and offsets are in bytes.

    Attributes:
        order: The chunk's place in the input. Records with equal keys are taken from the chunks in
            this order, so that the shards do not depend on which worker finished first.
        path: The path of its file, relative to the staging folder.
        num_bytes: About how much memory its records take.
        compressed_bytes: An estimate of their size in a GZIP shard.
        first_bucket, last_bucket: The buckets of its first and of its last record.
        totals_size: The size of its totals, or 0 if it has none.
    """

    order: str
    path: str
    index_offset: int
    index_size: int
    index_checksum: int
    num_pages: int
    num_records: int
    num_bytes: int
    compressed_bytes: int
    first_bucket: int
    last_bucket: int
    totals_size: int = 0
    totals_checksum: int = 0

    @property
    def end(self) -> int:
        """The offset in the file at which the chunk ends."""
        return self.index_offset + self.index_size + self.totals_size


class _PageEntry(NamedTuple):
    """One row of a chunk's index. The page lies in the file from the byte `start` up to `stop`."""

    first_key: int
    last_key: int
    start: int
    stop: int
    checksum: int


def sort_keys(origins: Sequence[Origin], seed: int) -> np.ndarray:
    """Returns the records' sort keys, as uint64 `[records]`. Moving the input changes no key."""
    digests = []
    for origin in origins:
        text = f"{seed}\0{origin.source.name}\0{origin.number}\0{origin.part}"
        data = text.encode(errors="surrogateescape")
        digests.append(hashlib.blake2b(data, digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")


def in_key_order(features: Mapping[str, Feature], parts: Sequence[cols.Columns]) -> cols.Columns:
    """Joins batches that each have the column `KEY`, and returns their records sorted by it."""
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
    """Appends the pages and the index of a chunk to an open file.

    Args:
        start: The number of bytes that the file already has.
        path, order: These are recorded in the `SortedChunk` that is returned.
        columns: At least one record, with the column `KEY` and sorted by it.
    """
    keys = columns[KEY]
    arrays = {name: cols.to_arrow(f, columns[name]) for name, f in _with_key(features).items()}
    table = pa.record_batch(arrays)
    num_bytes = cols.size_of(columns)
    rows_per_page = max(1, _PAGE_BYTES * len(keys) // num_bytes)

    entries, position, sample = [], start, b""
    for row in range(0, len(keys), rows_per_page):
        page = table.slice(row, rows_per_page).serialize()
        file.write(memoryview(page))
        page_keys, stop = keys[row : row + rows_per_page], position + page.size
        entries.append(_PageEntry(page_keys[0], page_keys[-1], position, stop, checksum(page)))
        position = stop
        if len(sample) < _SAMPLE_BYTES:
            sample += page[:_MAX_SAMPLE_BYTES].to_pybytes()

    index = np.array(entries, "<u8").tobytes() + table.schema.serialize().to_pybytes()
    file.write(index)
    return SortedChunk(
        order=order,
        path=path,
        index_offset=position,
        index_size=len(index),
        index_checksum=checksum(index),
        num_pages=len(entries),
        num_records=len(keys),
        num_bytes=num_bytes,
        compressed_bytes=len(isal_zlib.compress(sample, 1)) * (position - start) // len(sample),
        first_bucket=int(keys[0] >> BUCKET_SHIFT),
        last_bucket=int(keys[-1] >> BUCKET_SHIFT),
    )


def write_totals(file: IO[bytes], chunk: SortedChunk, totals: np.ndarray) -> SortedChunk:
    """Appends totals to the chunk that was just written, and returns the chunk with their size."""
    data = totals.astype("<f8").tobytes()
    file.write(data)
    return chunk._replace(totals_size=len(data), totals_checksum=checksum(data))


def read_totals(folder: str, chunk: SortedChunk) -> np.ndarray:
    """Returns the totals of a chunk in the staging `folder`, as float64 `[5, columns]`."""
    path = join(folder, chunk.path)
    data = storage.read_range(path, chunk.end - chunk.totals_size, chunk.totals_size)
    verify_checksum(data, chunk.totals_checksum, path)
    return np.frombuffer(data, "<f8").reshape(_TOTALS_ROWS, -1)


class ChunkReader:
    """Reads the records of one chunk, and raises `DamagedStagingError` if a checksum is wrong.

    Args:
        folder: The staging folder.
        features: The features that `batches` returns, besides the column `KEY`.

    Attributes:
        serialized_schema: The chunk's Arrow schema. The chunks of one split can differ in it,
            because only some records have the extra features of a `Batch`.
    """

    def __init__(self, folder: str, chunk: SortedChunk, features: Mapping[str, Feature]) -> None:
        self._path = join(folder, chunk.path)
        self._features = _with_key(features)
        index = storage.read_range(self._path, chunk.index_offset, chunk.index_size)
        verify_checksum(index, chunk.index_checksum, self._path)
        width = len(_PageEntry._fields)
        entries = np.frombuffer(index, "<u8", width * chunk.num_pages).reshape(-1, width)
        first_keys, last_keys, starts, stops, self._checksums = entries.T
        self._first_buckets = (first_keys >> BUCKET_SHIFT).astype(int)
        self._last_buckets = (last_keys >> BUCKET_SHIFT).astype(int)
        self._starts, self._stops = starts.astype(np.int64), stops.astype(np.int64)
        self.serialized_schema = index[entries.nbytes :]
        self._schema = pa.ipc.read_schema(pa.py_buffer(self.serialized_schema))

    def read_buckets(self, start: int, stop: int) -> list[pa.RecordBatch]:
        """Returns the records of the buckets from `start` up to `stop`, as Arrow pages."""
        first_page = bisect.bisect_left(self._last_buckets, start)
        stop_page = bisect.bisect_left(self._first_buckets, stop)
        if first_page >= stop_page:
            return []
        pages = self._read_pages(first_page, stop_page)
        # The pages at both ends may reach beyond the range.
        if self._last_buckets[stop_page - 1] >= stop:
            pages[-1] = pages[-1].slice(0, _count_rows_before(stop, pages[-1]))
        if self._first_buckets[first_page] < start:
            pages[0] = pages[0].slice(_count_rows_before(start, pages[0]))
        return [page for page in pages if page.num_rows]

    def batches(self, size: int) -> Iterator[cols.Columns]:
        """Yields all records of the chunk, about `size` bytes at a time."""
        num_pages, total_bytes = len(self._starts), int(self._stops[-1] - self._starts[0])
        pages_per_batch = max(1, size * num_pages // total_bytes)
        for first in range(0, num_pages, pages_per_batch):
            yield _join_pages(self._features, self._read_pages(first, first + pages_per_batch))

    def _read_pages(self, first_page: int, stop_page: int) -> list[pa.RecordBatch]:
        """Reads a range of pages with a single request."""
        wanted = slice(first_page, stop_page)
        starts, stops = self._starts[wanted].tolist(), self._stops[wanted].tolist()
        data = pa.py_buffer(storage.read_range(self._path, starts[0], stops[-1] - starts[0]))
        pages = []
        for start, stop, expected in zip(starts, stops, self._checksums[wanted].tolist()):
            page = data.slice(start - starts[0], stop - start)
            verify_checksum(page, expected, self._path)
            pages.append(pa.ipc.read_record_batch(page, self._schema))
        return pages


def verify_chunk(folder: str, chunk: SortedChunk) -> None:
    """Raises `DamagedStagingError` or `OSError` unless every byte is as it was written."""
    for _ in ChunkReader(folder, chunk, {}).batches(CHUNK_BYTES):
        pass  # reading a page checks its checksum
    if chunk.totals_size:
        read_totals(folder, chunk)


def read_sorted(
    folder: str,
    chunks: Sequence[SortedChunk],
    features: Mapping[str, Feature],
    bounds: Sequence[int],
    rows: int | None = None,
) -> Iterator[cols.Columns]:
    """Yields the records that several chunks have in a range of buckets, in the order of the keys.

    Args:
        folder: The staging folder.
        bounds: Ascending buckets. With `[0, 100, 300]`, the buckets 0 to 99 are read and sorted,
            and then the buckets 100 to 299. Only one such range is in memory at a time.
        rows: The most records in one batch. A small batch is still in the CPU's cache when the
            caller gets it. By default each range that has any records is one batch.
    """
    needed = [
        chunk
        for chunk in sorted(chunks)
        if chunk.first_bucket < bounds[-1] and chunk.last_bucket >= bounds[0]
    ]
    readers = storage.map_in_parallel(
        lambda chunk: ChunkReader(folder, chunk, features), needed, folder
    )

    def read_range(start: int, stop: int) -> list[cols.Columns]:
        """Returns the records unsorted. Arrow can only join the pages that share a schema."""
        pages_by_reader = storage.map_in_parallel(
            lambda reader: reader.read_buckets(start, stop), readers, folder
        )
        schemas_and_pages = [
            (reader.serialized_schema, page)
            for reader, pages in zip(readers, pages_by_reader, strict=True)
            for page in pages
        ]
        return [
            _join_pages(_with_key(features), [page for _, page in group])
            for _, group in itertools.groupby(schemas_and_pages, operator.itemgetter(0))
        ]

    def sorted_batches(parts: list[cols.Columns]) -> Iterator[cols.Columns]:
        if not parts:
            return
        columns = in_key_order(features, parts) if len(parts) > 1 else parts[0]
        parts.clear()  # this frees their memory while the batches are used
        order = np.argsort(columns[KEY], kind="stable")
        batch_rows = rows or len(order)
        for start in range(0, len(order), batch_rows):
            yield cols.take(columns, order[start : start + batch_rows])

    for start, stop in itertools.pairwise(bounds):
        yield from sorted_batches(read_range(start, stop))


def _join_pages(features: Mapping[str, Feature], pages: list[pa.RecordBatch]) -> cols.Columns:
    return cols.from_arrow(features, pa.concat_batches(pages) if len(pages) > 1 else pages[0])


def _count_rows_before(bucket: int, page: pa.RecordBatch) -> int:
    keys = page.column(KEY).flatten().to_pylist()
    return bisect.bisect_left(keys, bucket << int(BUCKET_SHIFT))


def _with_key(features: Mapping[str, Feature]) -> dict[str, Feature]:
    return {KEY: Feature(KEY, "int64", encoding="raw", stored_dtype="uint64"), **features}
