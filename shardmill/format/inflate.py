"""Reads GZIP and ZLIB streams, and raises an error when one is cut short or damaged."""

import io
from typing import IO, Any

from isal import isal_zlib

_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_READ_SIZE = 1 << 18


class StreamError(Exception):
    """Compressed data cannot be inflated."""


class StreamCutError(StreamError):
    """Compressed data ends before its end marker."""


def compression_of(head: bytes) -> str | None:
    """Returns `gzip` or `zlib` if `head` starts with that format's header, and otherwise None."""
    if head[:2] == b"\x1f\x8b":
        return "gzip"
    # A ZLIB header names the deflate method, and its two bytes are a multiple of 31 (RFC 1950).
    is_deflate = len(head) >= 2 and head[0] & 0x8F == 0x08
    return "zlib" if is_deflate and (head[0] << 8 | head[1]) % 31 == 0 else None


def inflated(
    source: IO[bytes], compression: str, head: bytes = b"", read_size: int = _READ_SIZE
) -> IO[bytes]:
    """Returns a file that gives the uncompressed bytes of `source`.

    Args:
        source: The compressed file. It may hold several streams, one after another.
        compression: `gzip` or `zlib`.
        head: The first bytes of the stream, if the caller has already read them from `source`.
        read_size: The number of compressed bytes to read from `source` at a time.
    """
    return io.BufferedReader(_Inflater(source, compression, head, read_size), 4 * read_size)


class _Inflater(io.RawIOBase):
    def __init__(self, source: IO[bytes], compression: str, head: bytes, read_size: int) -> None:
        self._source = source
        self._read_size = read_size
        self._compression = compression
        self._pending = head
        self._member = isal_zlib.decompressobj(_WINDOW_BITS[compression])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        name = self._compression.upper()
        while not self._member.eof or self._start_next_member():
            given = self._pending or self._source.read(self._read_size)
            try:
                data = self._member.decompress(given, len(buffer))
            except isal_zlib.error as error:
                raise StreamError(f"the {name} stream is damaged ({error})") from None
            ended = self._member.eof
            self._pending = self._member.unused_data if ended else self._member.unconsumed_tail
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not given and not ended:
                raise StreamCutError(f"the {name} stream is cut short")
        return 0

    def _start_next_member(self) -> bool:
        """Prepares to inflate the next stream in the file. Returns False if there is none."""
        # Tape archivers and some stores pad a file with zeros, which gzip itself accepts.
        self._pending = self._pending.lstrip(b"\0")
        while not self._pending:
            more = self._source.read(self._read_size)
            if not more:
                return False
            self._pending = more.lstrip(b"\0")
        self._member = isal_zlib.decompressobj(_WINDOW_BITS[self._compression])
        return True
