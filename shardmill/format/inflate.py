"""Reads GZIP and ZLIB streams, and raises an error when one is cut short or damaged."""

import io
from typing import IO, Any

from isal import igzip_lib

_WRAPPERS = {"gzip": igzip_lib.DECOMP_GZIP, "zlib": igzip_lib.DECOMP_ZLIB}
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


def inflated(source: IO[bytes], compression: str, head: bytes = b"") -> IO[bytes]:
    """Returns a file that gives the uncompressed bytes of `source`. See `Inflater`."""
    return io.BufferedReader(Inflater(source, compression, head), 4 * _READ_SIZE)


class Inflater(io.RawIOBase):
    """The uncompressed bytes of a file, without a buffer.

    Args:
        source: The compressed file. It may hold several streams, one after another.
        compression: `gzip` or `zlib`.
        head: The first bytes of the stream, if the caller has already read them from `source`.
        read_size: The number of compressed bytes to read from `source` at a time.
    """

    def __init__(
        self, source: IO[bytes], compression: str, head: bytes = b"", read_size: int = _READ_SIZE
    ) -> None:
        self._source = source
        self._read_size = read_size
        self._compression = compression
        self._pending = head
        # Unlike `decompressobj`, this does not grow its output in steps, each of which would copy
        # the output and wait for the GIL.
        self._member = igzip_lib.IgzipDecompressor(_WRAPPERS[compression])

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.next_block(len(buffer))
        buffer[: len(block)] = block
        return len(block)

    def next_block(self, max_size: int) -> bytes:
        """Returns from 1 to `max_size` of the next bytes, or no bytes at the end of the file."""
        name = self._compression.upper()
        while not self._member.eof or self._start_next_member():
            given, is_file_exhausted = self._pending, False
            if not given and self._member.needs_input:
                given = self._source.read(self._read_size)
                is_file_exhausted = not given
            try:
                block: bytes = self._member.decompress(given, max_size)
            except igzip_lib.IsalError as error:
                raise StreamError(f"the {name} stream is damaged ({error})") from None
            self._pending = self._member.unused_data  # This is empty until the stream has ended.
            if block:
                return block
            if is_file_exhausted and not self._member.eof:
                raise StreamCutError(f"the {name} stream is cut short")
        return b""

    def _start_next_member(self) -> bool:
        """Prepares to inflate the next stream in the file. Returns False if there is none."""
        # Tape archivers and some stores pad a file with zeros, which gzip itself accepts.
        self._pending = self._pending.lstrip(b"\0")
        while not self._pending:
            more = self._source.read(self._read_size)
            if not more:
                return False
            self._pending = more.lstrip(b"\0")
        if len(self._pending) > 1 and compression_of(self._pending) != self._compression:
            name = self._compression.upper()
            raise StreamError(f"the {name} stream is damaged (other data follows its end)")
        self._member = igzip_lib.IgzipDecompressor(_WRAPPERS[self._compression])
        return True
