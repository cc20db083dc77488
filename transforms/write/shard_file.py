"""Writes one shard: it frames the records, compresses them in blocks, and hashes the file.

A compressed shard is an ordinary GZIP file with one member. The compressor is fully flushed between
blocks, so a reader that has the shard's index can inflate any block by itself. Small blocks make
that quick, but each flush makes the file larger, because the compressor starts afresh.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill.format.index import Blocks
from shardmill.format.records import FRAMING_SIZE, framed

_STORED_BLOCK_BYTES = 16 << 10  # the least size of a block on disk; it inflates in under 0.1 ms
# Blocks grow until a flush costs at most this share of a block's size on disk. The docs promise one
# percent, and this is half of that, because the cost is only an estimate.
_FLUSH_SHARE = 0.005
_MAX_BLOCK_BYTES = 4 << 20  # this limit is on the size before compression
_PIECE_BYTES = 2 << 20  # the compressor is given at most this much at a time
_GZIP_HEADER_BYTES = 10
_PIECES_PER_RECORD = 3  # `framed` returns a header, the data and a checksum


class _BlockStart(NamedTuple):
    """One entry of each of the arrays in `Blocks`."""

    num_records: int
    offset: int
    plain_offset: int


class ShardFile:
    """A shard that is being written. Its bytes do not depend on how the records are batched.

        shard = ShardFile(file, "gzip")
        shard.write(serialized_examples)
        sha256 = shard.finish()

    Args:
        file: An empty file that is open for writing. The caller closes it.
        compression: `gzip` or `none`.

    Attributes:
        num_records: The number of records that `write` was given.
        num_bytes: The size of the file so far.
    """

    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        # ISA-L's level 1 packs floats as tightly as zlib's level 6, and is many times faster. The
        # GZIP header that it writes has no time in it.
        self._compressor = isal_zlib.compressobj(1, wbits=31) if compression == "gzip" else None
        self._block_starts = [_BlockStart(0, _GZIP_HEADER_BYTES if self._compressor else 0, 0)]
        self._pending: list[bytes] = []  # the pieces of the current block's records
        self._plain_bytes = 0  # the size of all records so far, before compression
        self._planned_block_end = _STORED_BLOCK_BYTES  # as a value of `_plain_bytes`
        self._stored_block_bytes = _STORED_BLOCK_BYTES  # the size on disk to aim for
        self.num_records = 0
        self.num_bytes = 0

    def write(self, records: Sequence[bytes]) -> None:
        """Appends serialized records."""
        for record in records:
            if self._plain_bytes >= self._planned_block_end and self._is_block_large_enough():
                self._end_block(isal_zlib.Z_FULL_FLUSH)
            self._pending += framed(record)
            self._plain_bytes += len(record) + FRAMING_SIZE
            self.num_records += 1

    def finish(self) -> str:
        """Writes the last block, and returns the file's SHA-256 in hex."""
        self._end_block(isal_zlib.Z_FINISH)
        # This makes the disk start on the shard now, so publishing need not wait for all shards.
        with contextlib.suppress(OSError, AttributeError):
            self._file.flush()
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._hash.hexdigest()

    def blocks(self) -> Blocks:
        """Returns where the blocks of the finished shard start and end, for its index."""
        return Blocks(*np.array(self._block_starts, np.int64).T)

    def _is_block_large_enough(self) -> bool:
        """Returns whether the current block may end here. If not, its planned end moves on.

        Only the first block can be too small, since later ones are planned from how well the
        earlier ones packed. It is compressed on trial, whole and in two halves, and the difference
        between the two sizes is the cost of a flush.
        """
        is_first_block = len(self._block_starts) == 1
        if not is_first_block or not self._compressor or self._plain_bytes > 2 * _MAX_BLOCK_BYTES:
            return True
        data = b"".join(self._pending)
        first_half = self._pending[: self.num_records // 2 * _PIECES_PER_RECORD]
        cut = sum(map(len, first_half)) or len(data) // 2
        whole_size = _compressed_size(data)
        flush_cost = _compressed_size(data[:cut]) + _compressed_size(data[cut:]) - whole_size
        self._stored_block_bytes = max(_STORED_BLOCK_BYTES, int(flush_cost / _FLUSH_SHARE))
        self._planned_block_end = min(self._plain_bytes * 3 // 2, _MAX_BLOCK_BYTES)
        return whole_size >= self._stored_block_bytes or self._plain_bytes >= _MAX_BLOCK_BYTES

    def _end_block(self, flush_mode: int) -> None:
        """Writes the pending records as a block, and plans where the next block ends."""
        # A huge record is not joined to its neighbours, because that would copy all of it.
        is_huge = self._plain_bytes - self._block_starts[-1].plain_offset > 2 * _MAX_BLOCK_BYTES
        for data in self._pending if is_huge else [b"".join(self._pending)]:
            for start in range(0, len(data), _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                self._write_bytes(self._compressor.compress(piece) if self._compressor else piece)
        if self._compressor:
            self._write_bytes(self._compressor.flush(flush_mode))
        self._pending = []
        self._block_starts.append(_BlockStart(self.num_records, self.num_bytes, self._plain_bytes))
        plain_size = self._stored_block_bytes * self._plain_bytes // max(self.num_bytes, 1)
        self._planned_block_end = self._plain_bytes + min(plain_size, _MAX_BLOCK_BYTES)

    def _write_bytes(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.num_bytes += len(data)


def _compressed_size(data: bytes) -> int:
    return len(isal_zlib.compress(data, 1, wbits=-15))
