"""Presents a range of a file's bytes as a file of its own."""

import io
from typing import IO, Any

_SEARCH_BYTES = 1 << 20


class ByteRange(io.RawIOBase):
    """A read-only file that consists of the bytes of `file` from `start` up to `end`.

    Offsets count from the start of the range. The range has no file name, so a decoder has to
    recognize the format by the content.
    """

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file, self._start, self._position = file, start, 0
        self.size = end - start

    def part(self, start: int, end: int) -> "ByteRange":
        """Returns the part of this range from `start` up to `end`, which may lie beyond it."""
        return ByteRange(self._file, self._start + start, self._start + min(end, self.size))

    def at(self, offset: int, count: int) -> bytes:
        """Returns the `count` bytes at `offset`, or fewer if the range ends before them."""
        if offset >= self.size:
            return b""
        self._file.seek(self._start + offset)
        return self._file.read(min(count, self.size - offset))

    def find(self, marker: bytes, start: int) -> int:
        """Returns the first offset of `marker` from `start` on, or `size` if there is none."""
        for offset in range(start, self.size, _SEARCH_BYTES):
            if (found := self.at(offset, _SEARCH_BYTES + len(marker)).find(marker)) >= 0:
                return offset + found
        return self.size

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer` for libsndfile or FFmpeg, and returns the count of bytes read.

        An exception cannot pass through those libraries, so a failed read returns 0. The underlying
        file remembers the failure, and `mix_down` raises it afterwards.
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
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
