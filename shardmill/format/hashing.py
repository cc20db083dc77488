"""Measures a file's size and SHA-256 while the file is being read for another purpose."""

import hashlib
import io
from collections.abc import Callable, Iterator
from typing import IO, Any

_BUFFER_BYTES = 1 << 20


class HashedFile(io.RawIOBase):
    """A readable file that hashes each byte the first time that it is read.

    The caller may seek backwards, but must not seek past bytes that it has not read yet.

    Args:
        file: The open file, at its start.
        listener: A function that gets every byte of the file once, in order.
    """

    def __init__(
        self, file: IO[bytes], listener: Callable[[memoryview], None] | None = None
    ) -> None:
        self._file = file
        self._listener = listener
        self._digest = hashlib.sha256()
        self._size = 0

    def buffered(self) -> IO[bytes]:
        """Returns a buffered reader of this file.

        Keep a reference to the reader until `faults` has finished, because Python closes this file
        when it discards the reader.
        """
        return io.BufferedReader(self, _BUFFER_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start = self._file.tell()
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        new = memoryview(data)[self._size - start :]
        self._digest.update(new)
        self._size += len(new)
        if self._listener:
            self._listener(new)
        return len(data)

    def faults(self, path: str, num_bytes: int, sha256: str | None) -> Iterator[str]:
        """Reads the rest of the file, and yields a message if its size or hash is not as given."""
        while self.read(_BUFFER_BYTES):
            pass
        if self._size != num_bytes:
            yield f"{path}: {self._size:,} bytes, and the manifest says {num_bytes:,}"
        elif sha256 and self._digest.hexdigest() != sha256:
            yield f"{path}: its SHA-256 is not the manifest's"
