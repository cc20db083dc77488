"""One shard being written: framing, compression, size and hash."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import IO

from isal import isal_zlib

from shardmill.format.records import framed

_MAX_JOINED_BYTES = 32 << 20
_BLOCK_BYTES = 2 << 20


class ShardFile:
    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file = file
        self._hash = hashlib.sha256()
        # ISA-L's level 1 packs floats as tightly as zlib's level 6, many times faster. The GZIP
        # header that it writes has no time in it.
        self._compressor = isal_zlib.compressobj(1, wbits=31) if compression == "gzip" else None
        self.num_records = 0
        self.num_bytes = 0

    def write(self, records: Sequence[bytes]) -> None:
        for data in _blocks([piece for record in records for piece in framed(record)]):
            self._put(self._compressor.compress(data) if self._compressor else data)
        self.num_records += len(records)

    def finish(self) -> str:
        """Ends the stream and returns the file's SHA-256."""
        if self._compressor:
            self._put(self._compressor.flush())
        # The disk starts on the shard now, so that publishing need not wait for all of them.
        with contextlib.suppress(OSError, AttributeError):
            self._file.flush()
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return self._hash.hexdigest()

    def _put(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.num_bytes += len(data)


def _blocks(pieces: Sequence[bytes]) -> Iterator[bytes]:
    """A batch as one block. A huge one goes in many, to spare whole copies of it."""
    if sum(map(len, pieces)) <= _MAX_JOINED_BYTES:
        yield b"".join(pieces)
        return
    for piece in pieces:
        for start in range(0, len(piece), _BLOCK_BYTES):
            yield piece[start : start + _BLOCK_BYTES]
