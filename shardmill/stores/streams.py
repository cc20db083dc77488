"""Objects as open files."""

import contextlib
import io
from typing import IO, Any

from shardmill.stores.store import BLOCK_BYTES, Store, naming


def download(store: Store, name: str, url: str, size: int | None) -> IO[bytes]:
    """Asks for the `size` unless it is given. After that, each block is one request."""
    return io.BufferedReader(
        _Download(store, name, url, store.about(name).size if size is None else size)
    )


class _Download(io.RawIOBase):
    """It keeps the block itself, because some callers read a buffered file's `raw`."""

    def __init__(self, store: Store, name: str, url: str, size: int) -> None:
        self._store, self._name, self._url, self._size = store, name, url, size
        self._position = self._block_start = 0
        self._block = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(f"{self._url}: cannot seek to before its start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(self._size), b""))

    def close(self) -> None:
        self._block = memoryview(b"")
        super().close()

    def _next(self, limit: int) -> memoryview:
        start = self._position
        if start >= self._size or not limit:
            return memoryview(b"")
        if not 0 <= start - self._block_start < len(self._block):
            stop = min(start + max(limit, BLOCK_BYTES), self._size)
            with naming(self._url):
                block = self._store.get(self._name, start, stop)
                if len(block) != stop - start:
                    raise OSError(f"it no longer has the {self._size:,} bytes that it had")
            self._block, self._block_start = memoryview(block), start
        data = self._block[start - self._block_start :][:limit]
        self._position += len(data)
        return data


class Upload(io.RawIOBase):
    """An object that appears when it is closed. Up to a block, that is the only request."""

    def __init__(self, store: Store, name: str, url: str) -> None:
        self._store, self._name, self._url = store, name, url
        self._start = bytearray()
        self._parts: Any = None  # fsspec's file, once there is more than a block
        self._size = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        self._size += view.nbytes
        with naming(self._url):
            if self._size <= BLOCK_BYTES:
                self._start += view
                return view.nbytes
            if self._parts is None:
                self._parts = self._store.filesystem.open(self._name, "wb", block_size=BLOCK_BYTES)
                self._parts.write(self._start)
                self._start = bytearray()
            self._parts.write(view)
        return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        with naming(self._url):
            if self._parts is None:
                self._store.put(self._name, bytes(self._start))
            else:
                self._parts.close()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is None:
            self.close()
            return
        super().close()  # half an object is of no use, and the first error is the one to tell
        if self._parts is not None:
            with contextlib.suppress(Exception):
                self._parts.discard()
            self._parts.closed = True
