"""Writes one shard: it frames the records, compresses them in blocks, and hashes the file.

A compressed shard is an ordinary GZIP file with one member. The compressor is fully flushed between
blocks, so a reader that has the shard's index can inflate any block by itself. Small blocks make
that quick, but each flush makes the file larger, because the compressor starts afresh.

Since no block depends on another, several threads can compress groups of blocks at the same time.
"""

import collections
import contextlib
import hashlib
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import IO, Any, NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill.format.index import Blocks
from shardmill.format.records import FRAMING_SIZE, framed

_STORED_BLOCK_BYTES = 16 << 10  # the least size of a block on disk; it inflates in under 0.1 ms
# Blocks grow until a flush costs at most this share of a block's size on disk. The docs promise one
# percent, and this is half of that, because the cost is only an estimate.
_FLUSH_SHARE = 0.005
_WRITEBACK_BYTES = 8 << 20  # the disk is told to start whenever the file has grown by this much

# These are sizes before compression.
_MAX_BLOCK_BYTES = 4 << 20
_PIECE_BYTES = 2 << 20  # the compressor is given at most this much at a time
_GROUP_BYTES = 1 << 20  # a thread is given at least this much at a time
_AHEAD_BYTES = 8 << 20  # `write` runs at most this far ahead of the file

# ISA-L's level 1 packs floats as tightly as zlib's level 6, and is many times faster.
_LEVEL = 1
_LEAD_BYTES = 4  # see `_start_block`; with fewer, ISA-L still has no history
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # it has no time and no name in it
_GZIP_TRAILER = struct.Struct("<II")  # the CRC-32 and the size of the uncompressed bytes
_PIECES_PER_RECORD = 3  # `framed` returns a header, the data and a checksum


class _Boundary(NamedTuple):
    """One entry of each of the arrays in `Blocks`."""

    num_records: int
    offset: int
    plain_offset: int


class _Block(NamedTuple):
    """The framed records of one block, before compression.

    Attributes:
        records_end, plain_end: The number of records and of bytes up to the end of the block.
    """

    pieces: list[bytes]
    records_end: int
    plain_end: int
    is_last: bool


class _BlockEnd(NamedTuple):
    """What follows a block's stored bytes out of `_pack`. `crc` is that of the block's records."""

    block: _Block
    crc: int


_Packed = bytes | _BlockEnd


class ShardFile:
    """A shard that is being written. Its bytes depend on neither the batches nor the threads.

        shard = ShardFile(file, "gzip")
        shard.write(serialized_examples)
        sha256 = shard.finish()

    Args:
        file: An empty file that is open for writing. The caller closes it.
        compression: `gzip` or `none`.
        threads: A pool that compresses, hashes and writes while the caller makes more records. The
            caller shuts it down before closing the file. A small shard does not use it.

    Attributes:
        num_records: The number of records that `write` was given.
    """

    def __init__(self, file: IO[bytes], compression: str, threads: Executor | None = None) -> None:
        self._is_gzip = compression == "gzip"
        self._output = _Output(file, self._is_gzip)
        self._threads = threads
        self._pending: list[bytes] = []  # the pieces of the current block's records
        self._group: list[_Block] = []  # the blocks that wait to be given to a thread
        self._under_way: collections.deque[Future[_Boundary]] = collections.deque()
        self._group_start = 0  # this and the next three count bytes before compression
        self._block_start = 0
        self._planned_block_end = _STORED_BLOCK_BYTES
        self._plain_bytes = 0
        # Blocks are planned from how well the file has packed up to here. This boundary moves on at
        # fixed sizes, and never just because a thread has finished.
        self._known_end = self._output.boundaries[0]
        self._stored_block_bytes = _STORED_BLOCK_BYTES  # the size on disk to aim for
        self.num_records = 0

    @property
    def num_bytes(self) -> int:
        """The size of the finished file."""
        return self._output.size

    def write(self, records: Sequence[bytes]) -> None:
        """Appends serialized records."""
        for record in records:
            if self._plain_bytes >= self._planned_block_end and self._is_block_large_enough():
                self._end_block(is_last=False)
            self._pending += framed(record)
            self._plain_bytes += len(record) + FRAMING_SIZE
            self.num_records += 1

    def finish(self) -> str:
        """Writes the last block, and returns the file's SHA-256 in hex."""
        self._end_block(is_last=True)
        return self._output.finish()

    def blocks(self) -> Blocks:
        """Returns where the blocks of the finished shard start and end, for its index."""
        return Blocks(*np.array(self._output.boundaries, np.int64).T)

    def _is_block_large_enough(self) -> bool:
        """Returns whether the current block may end here. If not, its planned end moves on.

        Only the first block can be too small, since later ones are planned from how well the
        earlier ones packed. It is compressed on trial, whole and in two halves, and the difference
        between the two sizes is the cost of a flush.
        """
        if self._block_start or not self._is_gzip or self._plain_bytes > 2 * _MAX_BLOCK_BYTES:
            return True
        data = b"".join(self._pending)
        first_half = self._pending[: self.num_records // 2 * _PIECES_PER_RECORD]
        cut = sum(map(len, first_half)) or len(data) // 2
        whole_size = _compressed_size(data)
        flush_cost = _compressed_size(data[:cut]) + _compressed_size(data[cut:]) - whole_size
        self._stored_block_bytes = max(_STORED_BLOCK_BYTES, int(flush_cost / _FLUSH_SHARE))
        self._planned_block_end = min(self._plain_bytes * 3 // 2, _MAX_BLOCK_BYTES)
        return whole_size >= self._stored_block_bytes or self._plain_bytes >= _MAX_BLOCK_BYTES

    def _end_block(self, is_last: bool) -> None:
        """Makes a block of the pending records, and plans where the next block ends."""
        self._group.append(_Block(self._pending, self.num_records, self._plain_bytes, is_last))
        self._pending, self._block_start = [], self._plain_bytes
        group_bytes = self._plain_bytes - self._group_start
        # The first blocks are written one by one, because each improves the plan for the next. A
        # thread would hold the whole of a huge record a second time.
        if is_last or self._plain_bytes < _AHEAD_BYTES or group_bytes > _AHEAD_BYTES:
            self._write_group_here()
        elif group_bytes >= _GROUP_BYTES:
            self._start_group()
        known = self._known_end
        plain_size = self._stored_block_bytes * known.plain_offset // max(known.offset, 1)
        self._planned_block_end = self._plain_bytes + min(plain_size, _MAX_BLOCK_BYTES)

    def _take_group(self) -> Iterator[_Packed]:
        """Starts a new group, and returns an iterator that packs the old one as it is read."""
        group, self._group, self._group_start = self._group, [], self._plain_bytes
        return _pack(group, self._is_gzip)

    def _write_group_here(self) -> None:
        while self._under_way:
            self._under_way.popleft().result()
        self._known_end = self._output.append(self._take_group())

    def _start_group(self) -> None:
        """Gives the group to a thread, and waits if the threads are too far behind."""
        group = self._take_group()
        if self._threads:
            before = self._under_way[-1] if self._under_way else None
            written = self._threads.submit(self._write_in_turn, group, before)
        else:
            written = Future()
            written.set_result(self._output.append(group))
        self._under_way.append(written)
        while self._plain_bytes - self._known_end.plain_offset > _AHEAD_BYTES:
            self._known_end = self._under_way.popleft().result()

    def _write_in_turn(
        self, group: Iterator[_Packed], before: Future[_Boundary] | None
    ) -> _Boundary:
        """Packs a group at once, and writes it when the group before it has been written."""
        packed = list(group)
        if before:
            before.result()
        return self._output.append(packed)


class _Output:
    """The file of a shard, with its hash and its GZIP frame. One thread at a time may use it."""

    def __init__(self, file: IO[bytes], is_gzip: bool) -> None:
        self._file = file
        self._is_gzip = is_gzip
        self._hash = hashlib.sha256()
        self._crc = 0
        self._next_writeback = _WRITEBACK_BYTES
        self.size = 0
        self._write(_GZIP_HEADER if is_gzip else b"")
        self.boundaries = [_Boundary(0, self.size, 0)]

    def append(self, pieces: Iterable[_Packed]) -> _Boundary:
        """Writes whole blocks, and returns the end of the last one."""
        for piece in pieces:
            if isinstance(piece, _BlockEnd):
                self._end_block(piece.block, piece.crc)
            else:
                self._write(piece)
        if self.size >= self._next_writeback:
            self._start_writeback()
        return self.boundaries[-1]

    def finish(self) -> str:
        """Returns the file's SHA-256 in hex."""
        self._file.flush()
        self._start_writeback()
        return self._hash.hexdigest()

    def _end_block(self, block: _Block, crc: int) -> None:
        plain_size = block.plain_end - self.boundaries[-1].plain_offset
        self._crc = isal_zlib.crc32_combine(self._crc, crc, plain_size)
        if block.is_last and self._is_gzip:
            self._write(_GZIP_TRAILER.pack(self._crc, block.plain_end % (1 << 32)))
        self.boundaries.append(_Boundary(block.records_end, self.size, block.plain_end))

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)

    def _start_writeback(self) -> None:
        """Makes the disk start on what is written, so that publishing has little to wait for."""
        with contextlib.suppress(OSError, AttributeError):  # it is no local file, or not on Linux
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._next_writeback = self.size + _WRITEBACK_BYTES


def _pack(blocks: list[_Block], is_gzip: bool) -> Iterator[_Packed]:
    """Yields the stored bytes of each block, and then its end. With GZIP, they are raw DEFLATE."""
    if not is_gzip:
        for block in blocks:
            yield from _plain_pieces(block)
            yield _BlockEnd(block, crc=0)
        return
    compressor = isal_zlib.compressobj(_LEVEL, wbits=-15)
    for block in blocks:
        crc = 0
        for number, piece in enumerate(_plain_pieces(block)):
            crc = isal_zlib.crc32(piece, crc)
            if number == 0:
                yield _start_block(compressor, piece[:_LEAD_BYTES])
                yield compressor.compress(memoryview(piece)[_LEAD_BYTES:])
            else:
                yield compressor.compress(piece)
        yield compressor.flush(isal_zlib.Z_FINISH if block.is_last else isal_zlib.Z_FULL_FLUSH)
        yield _BlockEnd(block, crc)


def _plain_pieces(block: _Block) -> Iterator[bytes]:
    """Yields a block's framed records in as few pieces as the memory allows."""
    # A huge record is not joined to its neighbours, because that would copy all of it.
    is_huge = sum(map(len, block.pieces)) > 2 * _MAX_BLOCK_BYTES
    for data in block.pieces if is_huge else [b"".join(block.pieces)]:
        for start in range(0, len(data), _PIECE_BYTES):
            yield data[start : start + _PIECE_BYTES]


def _start_block(compressor: Any, lead: bytes) -> bytes:
    """Compresses the first few bytes of a block, so that the block always packs in the same way.

    When ISA-L's fast loop starts without a history, it hashes the compressor's address in place of
    the third byte. Now and then that changes which match it finds. A few bytes that are flushed on
    their own never reach that loop, and give it a history.
    """
    return bytes(compressor.compress(lead) + compressor.flush(isal_zlib.Z_SYNC_FLUSH))


def _compressed_size(data: bytes) -> int:
    """Returns the size on disk of a block that holds `data`."""
    pieces = _pack([_Block([data], 0, len(data), is_last=False)], is_gzip=True)
    return sum(len(piece) for piece in pieces if not isinstance(piece, _BlockEnd))
