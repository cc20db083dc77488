"""A file's digest, taken from the bytes that are being read anyway.

It is the XXH3 of the XXH3s of the file's blocks, so that workers who share a file each do a part.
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
    view = memoryview(data)
    blocks = (view[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))
    return joined(map(xxhash.xxh3_128_hexdigest, blocks))


def joined(parts: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(parts).encode(errors="surrogateescape"))


class Digester:
    """Of the blocks that start within `span`, or of all. It reads only what it is not shown."""

    def __init__(self, path: str, size: int, span: Sequence[int] | None = None) -> None:
        self._path = path
        ends = (math.ceil(end / BLOCK_BYTES) * BLOCK_BYTES for end in span or (0, size))
        self._position, self._stop = (min(end, size) for end in ends)
        self._hash = xxhash.xxh3_128()
        self._blocks: list[str] = []

    def offer(self, position: int, data: memoryview) -> None:
        """Takes what it can use of the bytes that were read at `position`."""
        if self._position < position <= self._position + BLOCK_BYTES:
            self._read_up_to(position)
        if position <= self._position:
            self._take(data[self._position - position : max(self._stop - position, 0)])

    def finish(self) -> list[str]:
        """Each block's digest."""
        self._read_up_to(self._stop)
        return self._blocks

    def wrap(self, file: IO[bytes]) -> IO[bytes]:
        return io.BufferedReader(_DigestedFile(file, self))

    def _read_up_to(self, position: int) -> None:
        while (size := min(min(position, self._stop) - self._position, BLOCK_BYTES)) > 0:
            with read_failures.reading(self._path):
                data = storage.read_range(self._path, self._position, size)
            self._take(memoryview(data))

    def _take(self, data: memoryview) -> None:
        while data:
            piece = data[: BLOCK_BYTES - self._position % BLOCK_BYTES]
            self._hash.update(piece)
            self._position += len(piece)
            data = data[len(piece) :]
            if self._position % BLOCK_BYTES == 0 or self._position == self._stop:
                self._blocks.append(self._hash.hexdigest())
                self._hash.reset()


class _DigestedFile(io.RawIOBase):
    def __init__(self, file: Any, digester: Digester) -> None:
        self._owner = file
        self._file = getattr(file, "raw", file)  # one buffer is enough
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
