"""Computes a file's digest from the bytes that a decoder reads anyway.

A file is cut into blocks of `BLOCK_BYTES`, and its digest is the XXH3 hash of the blocks' XXH3
hashes. So several workers that share a file can each hash the blocks of their own part.
"""

import io
import math
from collections.abc import Iterable, Sequence
from typing import IO, Any

import xxhash

from shardmill import storage
from transforms.io import read_failures

BLOCK_BYTES = 16 << 20


def of_bytes(data: bytes) -> str:
    """Returns the digest that a file with this content has, as 32 hexadecimal digits."""
    view = memoryview(data)
    blocks = (view[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
    return joined(map(xxhash.xxh3_128_hexdigest, blocks))


def joined(parts: Iterable[str]) -> str:
    """Returns the digest of a whole file, given the digests of its blocks in their order."""
    return xxhash.xxh3_128_hexdigest("".join(parts).encode(errors="surrogateescape"))


class Digester:
    """Hashes the blocks of one file, and reads only the bytes that nobody has offered to it.

    Args:
        path: The file.
        size: The size of the file in bytes.
        span: A start and a stop in bytes. Only the blocks that start between them are hashed. By
            default all blocks are.
    """

    def __init__(self, path: str, size: int, span: Sequence[int] | None = None) -> None:
        self._path = path
        start, stop = span or (0, size)
        self._position = min(_next_block_boundary(start), size)
        self._stop = min(_next_block_boundary(stop), size)
        self._hash = xxhash.xxh3_128()
        self._blocks: list[str] = []

    def offer(self, position: int, data: memoryview) -> None:
        """Hashes the part of `data` that comes next in the file. `data` was read at `position`.

        If the reader has jumped ahead by at most one block, the gap is read here first.
        """
        if self._position < position <= self._position + BLOCK_BYTES:
            self._read_up_to(position)
        if position <= self._position:
            self._take(data[self._position - position : max(self._stop - position, 0)])

    def finish(self) -> list[str]:
        """Reads whatever is still missing, and returns the digest of each block."""
        self._read_up_to(self._stop)
        return self._blocks

    def wrap(self, file: IO[bytes]) -> IO[bytes]:
        """Returns a view of the open file that offers every read to this digester."""
        return io.BufferedReader(_DigestedFile(file, self))

    def _read_up_to(self, position: int) -> None:
        stop = min(position, self._stop)
        while self._position < stop:
            size = min(stop - self._position, BLOCK_BYTES)
            with read_failures.reading(self._path):
                data = storage.read_range(self._path, self._position, size)
            self._take(memoryview(data))

    def _take(self, data: memoryview) -> None:
        """Hashes bytes that start exactly where the hashing has stopped."""
        while data:
            piece = data[: BLOCK_BYTES - self._position % BLOCK_BYTES]
            self._hash.update(piece)
            self._position += len(piece)
            data = data[len(piece) :]
            if self._position % BLOCK_BYTES == 0 or self._position == self._stop:
                self._blocks.append(self._hash.hexdigest())
                self._hash.reset()


def _next_block_boundary(position: int) -> int:
    return math.ceil(position / BLOCK_BYTES) * BLOCK_BYTES


class _DigestedFile(io.RawIOBase):
    """An open file that offers everything that is read from it to a `Digester`."""

    def __init__(self, file: Any, digester: Digester) -> None:
        self._owner = file
        self._file = getattr(file, "raw", file)  # the caller adds a buffer of its own
        self._digester = digester
        self._position = 0
        self.name = getattr(file, "name", None)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(self._file.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        count: int = self._file.readinto(buffer)
        self._offer(memoryview(buffer)[:count])
        return count

    def readall(self) -> bytes:
        data: bytes = self._file.read()
        self._offer(memoryview(data))
        return data

    def close(self) -> None:
        self._owner.close()
        super().close()

    def _offer(self, data: memoryview) -> None:
        self._digester.offer(self._position, data)
        self._position += len(data)
