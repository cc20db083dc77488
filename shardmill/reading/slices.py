"""A stretch of a shard's records."""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future

import numpy as np
from isal import igzip_lib

from shardmill import storage
from shardmill.errors import DataLossError, TruncatedError
from shardmill.format.index import Blocks, IndexFile, read_index
from shardmill.format.manifest import Manifest, Shard
from shardmill.format.records import PROTOBUF_LIMIT, iter_records, pick_records


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """The records `start` to `stop` of a shard that holds `total`.

    Attributes:
        only: The numbers of those that are wanted, rising, unless all are.
    """

    path: str
    start: int
    stop: int
    total: int
    num_bytes: int
    index: IndexFile | None
    only: np.ndarray | None = None

    @classmethod
    def whole(cls, manifest: Manifest, shard: Shard) -> "Slice":
        total, index = shard.num_records, manifest.index_of(shard)
        return cls(manifest.locate(shard.path), 0, total, total, shard.num_bytes, index)

    def __len__(self) -> int:
        return self.stop - self.start if self.only is None else len(self.only)

    @property
    def skips(self) -> bool:
        """Whether reading the shard from its start would pass records that are not wanted."""
        return self.start > 0 or self.only is not None

    def number(self, position: int) -> int:
        return self.start + position if self.only is None else int(self.only[position])

    def numbers(self) -> list[int] | range:
        return range(self.start, self.stop) if self.only is None else self.only.tolist()

    def cut(self, start: int, stop: int) -> "Slice":
        """By position among its wanted records, of which at least one is left."""
        stop = min(stop, len(self))
        only = None if self.only is None else self.only[start:stop]
        first, last = self.number(start), self.number(stop - 1)
        return dataclasses.replace(self, start=first, stop=last + 1, only=only)


def cut_slices(slices: Iterable[Slice], start: int, stop: int) -> Iterator[Slice]:
    """The positions `start` to `stop` of slices in a row."""
    for part in slices:
        if max(start, 0) < min(stop, len(part)):
            yield part.cut(max(start, 0), stop)
        start, stop = start - len(part), stop - len(part)


def check_size(part: Slice) -> None:
    try:
        size = storage.size(part.path)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    if size != part.num_bytes:
        raise DataLossError(
            part.path,
            f"the shard has {size:,} bytes and the manifest says {part.num_bytes:,}: "
            "it was cut or changed",
        )


def missing_shard_error(part: Slice) -> DataLossError:
    return DataLossError(part.path, "the manifest lists this shard, and it is missing")


# A slice's serialized records: by blocks where the shard has an index, or else from its start.


CHUNK_BYTES = 4 << 20  # uncompressed, of what is fetched at a time


def read_slice(
    part: Slice, pool: Executor | None = None, chunk_bytes: int = CHUNK_BYTES
) -> Iterator[bytes]:
    """With a `pool`, the next chunk is fetched and inflated there while this one is used."""
    if not part.index:
        return _read_from_start(part)
    chunks = _chunks(part, _cached_blocks(part.index), chunk_bytes)
    if pool:
        return itertools.chain.from_iterable(_fetch_ahead(part, chunks, pool))
    return itertools.chain.from_iterable(fetch_records(part, numbers) for numbers in chunks)


def fetch_records(part: Slice, numbers: Sequence[int]) -> list[bytes]:
    """The records of these rising numbers in an indexed shard. Neighbouring blocks are one read."""
    assert part.index
    blocks = _cached_blocks(part.index)
    found: list[bytes] = []
    while (done := len(found)) < len(numbers):
        first = int(blocks.records.searchsorted(numbers[done], "right")) - 1
        if numbers[-1] - numbers[done] == len(numbers) - 1 - done:  # without a gap
            stop, end = int(blocks.records.searchsorted(numbers[-1], "right")), len(numbers)
        else:
            stop, end = first + 1, bisect.bisect_left(numbers, blocks.records[first + 1])
            while end < len(numbers) and numbers[end] < blocks.records[stop + 1]:
                stop, end = stop + 1, bisect.bisect_left(numbers, blocks.records[stop + 1])
        found += _read_blocks(part, blocks, first, stop, numbers[done:end])
    return found


@functools.lru_cache(2048)  # at most 200 kB for a shard of the default size
def _cached_blocks(file: IndexFile) -> Blocks:
    return read_index(file)[0]


def _chunks(part: Slice, blocks: Blocks, size: int) -> Iterator[Sequence[int]]:
    numbers, done = part.numbers(), 0
    while done < len(numbers):
        first = blocks.records.searchsorted(numbers[done], "right") - 1
        stop = blocks.plain_offsets[:-1].searchsorted(blocks.plain_offsets[first] + size)
        end = bisect.bisect_left(numbers, blocks.records[stop])
        yield numbers[done:end]
        done = end


def _fetch_ahead(
    part: Slice, chunks: Iterator[Sequence[int]], pool: Executor
) -> Iterator[list[bytes]]:
    pending: collections.deque[Future[list[bytes]]] = collections.deque()
    for numbers in chunks:
        pending.append(pool.submit(fetch_records, part, numbers))
        if len(pending) > 1:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _read_blocks(
    part: Slice, blocks: Blocks, first: int, stop: int, numbers: Sequence[int]
) -> list[bytes]:
    size = blocks.plain_offsets.item(stop) - blocks.plain_offsets.item(first)
    try:
        data = storage.read(part.path, blocks.offsets.item(first), blocks.offsets.item(stop))
        if blocks.offsets[0]:  # behind a GZIP header
            data = igzip_lib.IgzipDecompressor().decompress(data, size)
        return pick_records(data, blocks.records.item(first), numbers)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    except (ValueError, igzip_lib.IsalError):
        pass
    # Reading in order tells the place and the cause.
    whole = Slice(part.path, 0, part.total, part.total, part.num_bytes, None)
    collections.deque(_read_from_start(whole), maxlen=0)
    raise DataLossError(part.path, "the shard does not fit its index: it has been replaced")


def _read_from_start(part: Slice) -> Iterator[bytes]:
    """Checks the count when it reaches the end of the shard."""
    count = offset = 0
    wanted = part.numbers() if part.only is None else set(part.numbers())
    try:
        records = iter_records(part.path, max_record_size=PROTOBUF_LIMIT)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    for count, record in enumerate(records, start=1):
        # The consumer may never ask for more, so the stream's end is read before the last record.
        if count == part.total and next(records, None):
            raise DataLossError(part.path, f"more than the manifest's {part.total} records")
        offset = record.next_offset
        if count - 1 in wanted:
            yield record.data
        if count == part.stop:
            return
    raise TruncatedError(part.path, f"the manifest lists {part.total} records", count, offset)
