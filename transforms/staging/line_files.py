"""Staged lists that are too long for memory: GZIP files of JSON lines, written as they grow."""

import json
from collections.abc import Iterator
from typing import IO, Any

from isal import isal_zlib

from shardmill.format.inflate import StreamError, inflated
from transforms.io import storage
from transforms.staging.checksums import DamagedStagingError

_PENDING_BYTES = 1 << 16


class LineFile:
    """No file is made until there is a line."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._compressor = isal_zlib.compressobj(1, wbits=31)
        self._pending = bytearray()

    def add(self, line: Any) -> None:
        self._file = self._file or storage.create(self._path)
        self._pending += json.dumps(line).encode() + b"\n"
        if len(self._pending) >= _PENDING_BYTES:
            self._file.write(self._compressor.compress(self._pending))
            self._pending.clear()

    def close(self) -> bool:
        """Returns whether there is a file."""
        if self._file and not self._file.closed:
            with self._file:
                self._file.write(self._compressor.compress(self._pending))
                self._file.write(self._compressor.flush())
        return self._file is not None


def inflated_blocks(path: str) -> Iterator[bytes]:
    """GZIP's own checksum guards them."""
    with storage.open_read(path) as file:
        stream = inflated(file, "gzip")
        try:
            yield from iter(lambda: stream.read(1 << 20), b"")
        except StreamError:
            raise DamagedStagingError(path) from None
