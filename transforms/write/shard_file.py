"""One shard being written: framing, compression in blocks, size and hash."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from typing import IO

import numpy as np
from isal import isal_zlib

from shardmill.format.index import Blocks
from shardmill.format.records import FRAMING_SIZE, framed

# A flush costs a new Huffman table and the window. Blocks are at least this large on disk, which
# inflates in under 0.1 ms, and larger where a flush would cost more than its share.
_STORED_BLOCK_BYTES = 16 << 10
_FLUSH_SHARE = 0.005  # of a block on disk; half of what is promised, since it is an estimate
_MAX_BLOCK_BYTES = 4 << 20  # before compression
_PIECE_BYTES = 2 << 20
_GZIP_HEADER_BYTES = 10


class ShardFile:
    """Its bytes depend on the records alone, not on how many are written at a time."""

    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        # ISA-L's level 1 packs floats as tightly as zlib's level 6, many times faster. The GZIP
        # header that it writes has no time in it.
        self._compressor = isal_zlib.compressobj(1, wbits=31) if compression == "gzip" else None
        self._points = [(0, _GZIP_HEADER_BYTES if self._compressor else 0, 0)]
        self._pending: list[bytes] = []
        self._plain_bytes = 0
        self._block_end = self._stored_block_bytes = _STORED_BLOCK_BYTES
        self.num_records = 0
        self.num_bytes = 0

    def write(self, records: Sequence[bytes]) -> None:
        for record in records:
            if self._plain_bytes >= self._block_end and self._is_worth_a_block():
                self._end_block(isal_zlib.Z_FULL_FLUSH)
            self._pending += framed(record)
            self._plain_bytes += len(record) + FRAMING_SIZE
            self.num_records += 1

    def finish(self) -> str:
        """Ends the stream and returns the file's SHA-256."""
        self._end_block(isal_zlib.Z_FINISH)
        # The disk starts on the shard now, so that publishing need not wait for all of them.
        with contextlib.suppress(OSError, AttributeError):
            self._file.flush()
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._hash.hexdigest()

    def blocks(self) -> Blocks:
        """Of the finished shard."""
        return Blocks(*np.array(self._points, np.int64).T)

    def _is_worth_a_block(self) -> bool:
        """The first block is tried out. Later ones are sized by how well those before it packed."""
        if self._points[1:] or not self._compressor or self._plain_bytes > 2 * _MAX_BLOCK_BYTES:
            return True
        data = b"".join(self._pending)
        before = self._pending[: self.num_records // 2 * 3]  # three pieces make a record
        cut = sum(map(len, before)) or len(data) // 2
        whole = _packed_size(data)
        cost = _packed_size(data[:cut]) + _packed_size(data[cut:]) - whole
        self._stored_block_bytes = max(_STORED_BLOCK_BYTES, int(cost / _FLUSH_SHARE))
        self._block_end = min(self._plain_bytes * 3 // 2, _MAX_BLOCK_BYTES)
        return whole >= self._stored_block_bytes or self._plain_bytes >= _MAX_BLOCK_BYTES

    def _end_block(self, flush: int) -> None:
        # A huge record is not joined to its neighbours, to spare whole copies of it.
        is_huge = self._plain_bytes - self._points[-1][2] > 2 * _MAX_BLOCK_BYTES
        for data in self._pending if is_huge else [b"".join(self._pending)]:
            for start in range(0, len(data), _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                self._put(self._compressor.compress(piece) if self._compressor else piece)
        if self._compressor:
            self._put(self._compressor.flush(flush))
        self._pending = []
        self._points.append((self.num_records, self.num_bytes, self._plain_bytes))
        size = self._stored_block_bytes * self._plain_bytes // max(self.num_bytes, 1)
        self._block_end = self._plain_bytes + min(size, _MAX_BLOCK_BYTES)

    def _put(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.num_bytes += len(data)


def _packed_size(data: bytes) -> int:
    return len(isal_zlib.compress(data, 1, wbits=-15))
