"""A forward-only tar reader.

`tarfile` is not used: it ends without a word at a cut or damaged header, reads a header of any
size into memory, and spends most of a HAR tarball's reading time on its per-member objects.
"""

import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_HEADER = 1 << 20  # long names and pax records
_MAX_ZERO_BLOCKS = 1 << 17


class TarError(Exception):
    """The archive is cut or damaged, or is no tar archive."""


class Member(NamedTuple):
    name: str
    size: int
    is_file: bool  # not a link, a device or a sparse file


def is_header(block: bytes) -> bool:
    if len(block) < _BLOCK:
        return False
    # The low half of an Adler checksum is one more than the bytes' sum, below 65,521.
    total = sum((zlib.adler32(part) & 0xFFFF) - 1 for part in (block[:148], block[156:334]))
    total += (zlib.adler32(block[334:_BLOCK]) & 0xFFFF) - 1 + 8 * ord(" ")
    return _number(block[148:156]) == total


class TarReader:
    """Iterating gives the members that are not folders. `read` gives the current one's content."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._size = self._unread = 0

    def __iter__(self) -> Iterator[Member]:
        overrides: dict[bytes, bytes] = {}
        while block := self._next_header():
            kind, size = block[156:157], _number(block[124:136])
            if size is not None and kind in b"xXgLK":
                if size > _MAX_HEADER:
                    raise TarError(f"an extended header of {size:,} bytes")
                self._start(size)
                if kind in b"xX":
                    overrides |= _pax_records(self.read())
                elif kind == b"L":
                    overrides[b"path"] = self.read().rstrip(b"\0")
                continue
            name = overrides.get(b"path") or _name(block)
            if b"size" in overrides:
                size = int(overrides[b"size"]) if overrides[b"size"].isdigit() else None
            if size is None:
                raise TarError("a header has no valid size")
            sparse = any(key.startswith(b"GNU.sparse") for key in overrides)
            overrides = {}
            self._start(0 if kind in b"123456" else size)
            if kind != b"5" and not name.endswith(b"/"):
                is_file = kind in b"0\x007" and not sparse
                yield Member(name.decode(errors="surrogateescape"), size, is_file)

    def read(self) -> bytes:
        data = self._stream.read(self._size)
        if len(data) < self._size:
            raise TarError("the archive is cut")
        self._unread -= self._size
        return data

    def _start(self, size: int) -> None:
        self._size, self._unread = size, size + -size % _BLOCK

    def _next_header(self) -> bytes:
        while self._unread:
            skipped = self._stream.read(min(self._unread, 1 << 20))
            if not skipped:
                raise TarError("the archive is cut")
            self._unread -= len(skipped)
        # Reading past the zeros at the end checks a compressed stream's own checksum, and finds
        # the members of archives that were joined with `cat`.
        zero_blocks = 0
        while (block := self._stream.read(_BLOCK)) == _ZEROS:
            zero_blocks += 1
            if zero_blocks > _MAX_ZERO_BLOCKS:
                raise TarError("more than 64 MiB of zeros where a header should be")
        if zero_blocks and not block.strip(b"\0"):
            return b""
        if len(block) < _BLOCK:
            raise TarError("the archive is cut")
        if not is_header(block):
            raise TarError("a header is damaged, or this is no tar archive")
        return block


def _name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    prefix = block[345:500].partition(b"\0")[0] if block[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's base 256, for sizes from 8 GiB
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b" \0") or b"0"
    return None if digits.strip(b"01234567") else int(digits, 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each record is `<length> <key>=<value>` and a newline."""
    records = {}
    while data.strip(b"\0"):
        length = data.partition(b" ")[0]
        if not length.isdigit() or int(length) <= len(length) + 1:
            raise TarError("an extended header is damaged")
        key, _, value = data[len(length) + 1 : int(length) - 1].partition(b"=")
        records[key] = value
        data = data[int(length) :]
    return records
