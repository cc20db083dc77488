"""A slice is a range of the records of one shard. This module reads a slice's bytes.

If the shard has an index, only the blocks that hold wanted records are fetched. Otherwise the shard
is read from its start.
"""

import bisect
import collections
import contextlib
import dataclasses
import functools
import itertools
import mmap
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np
from isal import igzip_lib

from shardmill import storage
from shardmill.errors import DataLossError, TruncatedError
from shardmill.format.index import Blocks, IndexFile, Labels, read_index
from shardmill.format.manifest import Manifest, Shard
from shardmill.format.protos import LARGE_BYTES, Serialized
from shardmill.format.records import PROTOBUF_LIMIT, iter_records, pick_records
from shardmill.reading.cache import Cache

CHUNK_BYTES = 4 << 20  # About this many uncompressed bytes are fetched at a time.
_HUGE_PAGE_BYTES = 2 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """The records of one shard from the number `start` up to, but not including, `stop`.

    A record's number counts within the shard. Its position counts among the slice's wanted records.

    Attributes:
        path: The shard's full path or URL.
        total: The number of records in the whole shard.
        num_bytes: The size of the whole shard on disk.
        index: The shard's index file, if it has one.
        only: The ascending numbers of the wanted records, or None if the whole range is wanted.
        sha256: The hash of the whole shard, which is needed only with a cache.
        cache: The cache through which the shard and its index are read, if there is one.
    """

    path: str
    start: int
    stop: int
    total: int
    num_bytes: int
    index: IndexFile | None
    only: np.ndarray | None = None
    sha256: str = ""
    cache: Cache | None = None

    @classmethod
    def whole(cls, manifest: Manifest, shard: Shard) -> "Slice":
        """Returns the slice that holds all records of `shard`."""
        total, index = shard.num_records, manifest.index_of(shard)
        path = manifest.locate(shard.path)
        return cls(path, 0, total, total, shard.num_bytes, index, sha256=shard.sha256)

    def __len__(self) -> int:
        return self.stop - self.start if self.only is None else len(self.only)

    @property
    def skips(self) -> bool:
        """Whether reading the shard from its start would pass records that are not wanted."""
        return self.start > 0 or self.only is not None

    def number(self, position: int) -> int:
        """Returns the number in the shard of the wanted record at `position`."""
        return self.start + position if self.only is None else int(self.only[position])

    def numbers(self) -> list[int] | range:
        """Returns the numbers in the shard of all wanted records."""
        return range(self.start, self.stop) if self.only is None else self.only.tolist()

    def cut(self, start: int, stop: int) -> "Slice":
        """Returns the slice of the positions from `start` to `stop`, which must not be empty."""
        stop = min(stop, len(self))
        only = None if self.only is None else self.only[start:stop]
        first, last = self.number(start), self.number(stop - 1)
        return dataclasses.replace(self, start=first, stop=last + 1, only=only)


def cut_slices(slices: Iterable[Slice], start: int, stop: int) -> Iterator[Slice]:
    """Yields the slices for the positions from `start` to `stop`, counted across all `slices`."""
    for part in slices:
        if max(start, 0) < min(stop, len(part)):
            yield part.cut(max(start, 0), stop)
        start, stop = start - len(part), stop - len(part)


def check_size(part: Slice) -> None:
    """Raises `DataLossError` if the shard is missing or its size is not the manifest's."""
    if part.cache and part.cache.has(part):
        return
    try:
        size = storage.size(part.path)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    if size != part.num_bytes:
        raise DataLossError(
            part.path,
            f"the shard has {size:,} bytes and the manifest says {part.num_bytes:,}, so the shard "
            "was cut or changed",
        )


def missing_shard_error(part: Slice) -> DataLossError:
    return DataLossError(
        part.path,
        "the manifest lists this shard, and it is missing. If the data set was changed while it "
        "was being read, open it again. --keep-versions keeps the files of earlier versions.",
    )


def read_slice(part: Slice) -> Iterator[bytes]:
    """Returns an iterator over the serialized records of a slice."""
    if not part.index:
        return _read_without_index(part)
    chunks = _chunks(part, _blocks_of(part), CHUNK_BYTES)
    return itertools.chain.from_iterable(fetch_records(part, numbers) for numbers in chunks)


def stream_slice(part: Slice, pool: Executor, chunk_bytes: int) -> Iterator[Serialized]:
    """Reads like `read_slice`, but fetches ahead, and may give large records as views.

    A view keeps its whole chunk in memory, so the caller should not keep single records for long.

    Args:
        part: The slice to read.
        pool: If the shard has an index, this pool fetches and inflates the next chunk of records
            while the caller uses the current chunk.
        chunk_bytes: The approximate size of a chunk, in uncompressed bytes.
    """
    if not part.index:
        return _read_without_index(part)
    chunks = _chunks(part, _blocks_of(part), chunk_bytes)
    return itertools.chain.from_iterable(_fetch_ahead(part, chunks, pool))


def fetch_records(part: Slice, numbers: Sequence[int], views: bool = False) -> list[Any]:
    """Returns the records with these ascending numbers from a shard that has an index.

    Blocks that lie next to each other are fetched in one read. The records are bytes, except that
    with `views` large records may be uint8 arrays that share the memory of that read.
    """
    blocks = _blocks_of(part)
    if not part.cache:
        return _fetch_records(part, blocks, numbers, views)
    return part.cache.read(
        part, lambda path: _fetch_records(_at(path, part), blocks, numbers, views)
    )


def index_of(part: Slice) -> tuple[Blocks, Labels | None]:
    """Returns what `read_index` does, for a slice whose shard has an index."""
    assert part.index
    return _read_index(part.index, part.cache)


def _read_index(file: IndexFile, cache: Cache | None) -> tuple[Blocks, Labels | None]:
    if not cache:
        return read_index(file)
    return cache.read(file, lambda path: read_index(file._replace(path=path)))


def _blocks_of(part: Slice) -> Blocks:
    assert part.index
    return _remembered_blocks(part.index, part.cache)


@functools.lru_cache(2048)  # An entry takes at most 200 kB for a shard of the default size.
def _remembered_blocks(file: IndexFile, cache: Cache | None) -> Blocks:
    return _read_index(file, cache)[0]


def _at(path: str, part: Slice) -> Slice:
    """Returns the same records in the file `path`, which is the shard or a copy of the shard."""
    return dataclasses.replace(part, path=path, cache=None)


def _fetch_records(part: Slice, blocks: Blocks, numbers: Sequence[int], views: bool) -> list[Any]:
    found: list[Serialized] = []
    while (done := len(found)) < len(numbers):
        # The blocks from `first` to `stop` are read at once, and hold `numbers[done:end]`.
        first = int(blocks.records.searchsorted(numbers[done], "right")) - 1
        rest_is_consecutive = numbers[-1] - numbers[done] == len(numbers) - 1 - done
        if rest_is_consecutive:
            stop, end = int(blocks.records.searchsorted(numbers[-1], "right")), len(numbers)
        else:
            stop, end = first + 1, bisect.bisect_left(numbers, blocks.records[first + 1])
            # Extend the read for as long as the next block holds a wanted record too.
            while end < len(numbers) and numbers[end] < blocks.records[stop + 1]:
                stop, end = stop + 1, bisect.bisect_left(numbers, blocks.records[stop + 1])
        found += _read_blocks(part, blocks, first, stop, numbers[done:end], views)
    return found


def _chunks(part: Slice, blocks: Blocks, size: int) -> Iterator[Sequence[int]]:
    """Yields the slice's record numbers in chunks whose blocks span about `size` bytes."""
    numbers, done = part.numbers(), 0
    while done < len(numbers):
        first = blocks.records.searchsorted(numbers[done], "right") - 1
        stop = blocks.plain_offsets[:-1].searchsorted(blocks.plain_offsets[first] + size)
        end = bisect.bisect_left(numbers, blocks.records[stop])
        yield numbers[done:end]
        done = end


def _fetch_ahead(
    part: Slice, chunks: Iterator[Sequence[int]], pool: Executor
) -> Iterator[list[Serialized]]:
    """Yields the records of each chunk, while `pool` already fetches the next chunk."""
    pending: collections.deque[Future[list[Serialized]]] = collections.deque()
    for numbers in chunks:
        pending.append(pool.submit(fetch_records, part, numbers, views=True))
        if len(pending) > 1:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


def _read_blocks(
    part: Slice, blocks: Blocks, first: int, stop: int, numbers: Sequence[int], views: bool
) -> list[Any]:
    """Reads the blocks from `first` to `stop`, and returns the records `numbers` from them."""
    size = blocks.plain_offsets.item(stop) - blocks.plain_offsets.item(first)
    start, end = blocks.offsets.item(first), blocks.offsets.item(stop)
    number = blocks.records.item(first)
    is_gzip = blocks.offsets[0] > 0  # Only a GZIP shard has a header before its first block.
    # If the blocks hold other records too, views would keep those in memory.
    wants_all = len(numbers) == blocks.records.item(stop) - number
    is_large = size >= max(_HUGE_PAGE_BYTES, LARGE_BYTES * len(numbers))
    try:
        if views and wants_all and is_large and not is_gzip and _can_read_array(part.path):
            return pick_records(_read_array(part.path, start, end), number, numbers)
        data = storage.read(part.path, start, end)
        if is_gzip:
            data = igzip_lib.IgzipDecompressor().decompress(data, size)
        return pick_records(data, number, numbers)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    except (ValueError, igzip_lib.IsalError):
        pass
    # The blocks could not be read. Reading the whole shard raises an error that names the damaged
    # record and the cause. If the shard turns out to be sound, it does not belong to this index.
    whole = Slice(part.path, 0, part.total, part.total, part.num_bytes, None)
    collections.deque(_read_from_start(whole), maxlen=0)
    raise DataLossError(
        part.path, "the shard does not fit its index, so the shard has been replaced"
    )


def _can_read_array(path: str) -> bool:
    return hasattr(mmap, "MADV_HUGEPAGE") and storage.has_fast_seeks(path)


def _read_array(path: str, start: int, stop: int) -> np.ndarray:
    """Returns a file's bytes from `start` up to `stop` or the file's end, as a uint8 array.

    The array lies in Linux's huge pages, because setting up ordinary pages takes longer than the
    read itself. Its memory is mapped directly, because `malloc` would keep hundreds of megabytes
    of freed chunks for each thread.
    """
    size = stop - start
    in_huge_pages = size - size % _HUGE_PAGE_BYTES
    # Linux aligns a mapping whose length is a whole number of huge pages.
    memory = mmap.mmap(-1, in_huge_pages + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE, 0, in_huge_pages)
    array = np.frombuffer(memory, np.uint8, size)
    with storage.open_for_seeking(path) as file:
        file.seek(start)
        return array[: file.readinto(array)]  # type: ignore[attr-defined]


def _read_without_index(part: Slice) -> Iterator[bytes]:
    """Yields a slice's records from its copy. If the copy fails, the shard gives the rest."""
    if part.cache and (path := part.cache.path_of(part)) != part.path:
        done = 0
        try:
            for data in _read_from_start(_at(path, part)):
                yield data
                done += 1
            return
        except (DataLossError, OSError):
            part.cache.discard(part)
            part = part.cut(done, len(part))
    yield from _read_from_start(part)


def _read_from_start(part: Slice) -> Iterator[bytes]:
    """Yields a slice's records without an index, and checks the count at the end of the shard."""
    count = offset = 0
    wanted = part.numbers() if part.only is None else set(part.numbers())
    try:
        records = iter_records(part.path, max_record_size=PROTOBUF_LIMIT)
    except FileNotFoundError:
        raise missing_shard_error(part) from None
    for count, record in enumerate(records, start=1):
        # The caller may never ask for a record after the last, so the end of the file is checked
        # before the last record is yielded.
        if count == part.total and next(records, None):
            cause = f"the shard holds more than the manifest's {part.total} records"
            raise DataLossError(part.path, cause)
        offset = record.next_offset
        if count - 1 in wanted:
            yield record.data
        if count == part.stop:
            return
    cause = f"the shard ends here, but the manifest lists {part.total} records"
    raise TruncatedError(part.path, cause, count, offset)
