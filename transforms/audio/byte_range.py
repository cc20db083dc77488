"""A stretch of a file, as a file of its own."""

import io
from typing import IO, Any

_SEARCH_BYTES = 1 << 20


class ByteRange(io.RawIOBase):
    """It has no name, so a decoder can only go by its bytes."""

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._position = file, start, 0
        self.size = end - start

    def part(self, start: int, end: int) -> "ByteRange":
        return ByteRange(self._file, self._start + start, self._start + min(end, self.size))

    def at(self, offset: int, count: int) -> bytes:
        """Fewer bytes at the end."""
        if offset >= self.size:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(count, self.size - offset))

    def find(self, marker: bytes, start: int) -> int:
        """The marker's next offset, or the size."""
        for offset in range(start, self.size, _SEARCH_BYTES):
            if (found := self.at(offset, _SEARCH_BYTES + len(marker)).find(marker)) >= 0:
                return offset + found
        return self.size

    def readinto(self, buffer: Any) -> int:
        """Reads for libsndfile and FFmpeg, through which an exception cannot pass.

        A failed read gives no bytes. The input remembers the failure, and `read_clip` raises it.
        """
        count = max(0, min(len(buffer), self.size - self._position))
        file: Any = self._file
        try:
            file.seek(self._start + self._position)
            done: int = file.readinto(memoryview(buffer)[:count])
        except OSError:
            return 0
        self._position += done
        return done

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
