"""Reads a tar archive from front to back, including GNU tar's sparse members.

`tarfile` is not used. It stops without an error at a cut or damaged header, reads a header of any
size into memory, and spends most of a HAR tarball's reading time on its per-member objects.
"""

import io
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, NamedTuple

from schemas import limits

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_MAX_HEADER = 1 << 20  # for one header with a long name or with pax records
_MAX_HEADERS = 4 * _MAX_HEADER  # all the extended headers of one member together
_MAX_NAME = 16 << 10  # four times the longest path that Linux allows
_PAX_LENGTH = re.compile(rb"(\d{1,20}) ")
_MAX_ZERO_BLOCKS = 1 << 17
# An archive ends with two blocks of zeros, and tar then pads it to a multiple of 20 blocks.
_ZERO_BLOCKS_AT_AN_END = range(2, 22)
# This is enough for a member at the size limit that changes between hole and data every 512 bytes.
_MAX_SPARSE_MAP = 16 << 20
_PAX_SPARSE_MAP = b"GNU.sparse.map"

# The type flags of a header, each of which is one byte.
_PAX_TYPES = b"xX"
_LONG_NAME_TYPE = b"L"
_EXTENDED_HEADER_TYPES = b"xXgLK"  # also global pax records and the long targets of links
_FILE_TYPES = b"0\x007S"
_OLD_SPARSE_TYPE = b"S"
_FOLDER_TYPE = b"5"
_TYPES_WITHOUT_CONTENT = b"123456"  # links, devices, folders and pipes


class TarError(Exception):
    """The archive is cut or damaged, or is no tar archive."""


class Member(NamedTuple):
    """What an archive's header says about one member.

    Attributes:
        name: The path within the archive.
        size: The size of the content in bytes. For a sparse file, it includes the holes.
        is_file: Whether the member is a plain file, and not a link or a device.
    """

    name: str
    size: int
    is_file: bool


class SparseFile(NamedTuple):
    """The layout of a sparse member, of which the archive stores only the regions with data.

    Attributes:
        size: The size of the content in bytes, including the holes.
        regions: The offset and the length of the first region, then those of the second, and so on.
            It is None if these numbers are stored as text in front of the data.
    """

    size: int
    regions: Sequence[int] | None


# An archive's members, each with a function that reads its content.
Members = Iterator[tuple[Member, Callable[[], bytes]]]


def is_header(block: bytes) -> bool:
    """Returns whether the bytes start with a 512-byte tar header whose checksum is right."""
    if len(block) < _BLOCK:
        return False
    # The checksum is the sum of all bytes, with its own field counted as spaces. zlib adds faster
    # than Python: the low half of an Adler checksum is one more than the sum of the bytes, as long
    # as that stays below 65,521. That is why the block is added up in three parts.
    total = 8 * ord(" ")
    for part in (block[:148], block[156:334], block[334:_BLOCK]):
        total += (zlib.adler32(part) & 0xFFFF) - 1
    return _number(block[148:156]) == total


class TarReader:
    """Iterates over the members of a tar that are not folders, and reads their content on demand.

        reader = TarReader(file)
        contents = {member.name: reader.read() for member in reader}

    Args:
        stream: The uncompressed archive, positioned at a member's first header.
        seeks: The stream is a plain file, so content that is not read can be jumped over.
    """

    def __init__(self, stream: IO[bytes], seeks: bool = False) -> None:
        self._stream = stream
        self._seeks = seeks
        self._size = self._unread = 0
        self._sparse: SparseFile | None = None

    def __iter__(self) -> Iterator[Member]:
        overrides: dict[bytes, bytes] = {}
        header_bytes = 0
        while block := self._next_header():
            kind, size = block[156:157], _number(block[124:136])
            if size is not None and kind in _EXTENDED_HEADER_TYPES:
                if size > _MAX_HEADER:
                    raise TarError(
                        limits.over(f"an extended header of {size:,} bytes", _MAX_HEADER)
                    )
                header_bytes += size
                if header_bytes > _MAX_HEADERS:
                    raise TarError(
                        f"extended headers of {header_bytes:,} bytes for one member are over the "
                        f"limit of {_MAX_HEADERS >> 20} MiB"
                    )
                self._start(size)
                if kind in _PAX_TYPES:
                    overrides |= _pax_records(self.read())
                elif kind == _LONG_NAME_TYPE:
                    overrides[b"path"] = self.read().rstrip(b"\0")
                continue
            name = overrides.get(b"GNU.sparse.name") or overrides.get(b"path") or _name(block)
            if len(name) > _MAX_NAME:
                raise TarError(
                    f"a member's name of {len(name):,} bytes is over the limit of "
                    f"{_MAX_NAME >> 10} KiB"
                )
            if (stated := overrides.get(b"size")) is not None:
                size = int(stated) if stated.isdigit() and len(stated) <= 20 else None
            if size is None:
                raise TarError("a header has no valid size")
            try:
                sparse = (
                    self._old_gnu_sparse_file(block)
                    if kind == _OLD_SPARSE_TYPE
                    else _sparse_file_from_pax(overrides)
                )
            except ValueError as error:
                raise _damaged_sparse_file(error) from None
            overrides, header_bytes = {}, 0
            self._start(0 if kind in _TYPES_WITHOUT_CONTENT else size, sparse)
            if kind != _FOLDER_TYPE and not name.endswith(b"/"):
                size = sparse.size if sparse else size
                yield Member(name.decode(errors="surrogateescape"), size, kind in _FILE_TYPES)

    def read(self) -> bytes:
        """Returns the content of the current member. Call it at most once for each member."""
        if self._sparse is None:
            return self._read_stored()
        try:
            # The caller has checked the size with holes against its limit, but not the stored size.
            if self._size > self._sparse.size + _MAX_SPARSE_MAP:
                raise ValueError("it stores more than its size")
            return _with_holes_filled(self._sparse, self._read_stored())
        except ValueError as error:
            raise _damaged_sparse_file(error) from None

    def next_position(self) -> int:
        """Returns the byte at which the headers of the member after the current one start."""
        return self._stream.tell() + self._unread

    def _read_stored(self) -> bytes:
        data = self._stream.read(self._size)
        if len(data) < self._size:
            raise TarError("the archive is cut")
        self._unread -= self._size
        return data

    def _start(self, size: int, sparse: SparseFile | None = None) -> None:
        """Notes that `size` bytes of content follow, padded to a whole block."""
        self._size, self._unread, self._sparse = size, size + -size % _BLOCK, sparse

    def _old_gnu_sparse_file(self, header: bytes) -> SparseFile:
        """Reads the map of a sparse member in GNU's old format.

        The map starts in the header. It may go on in further blocks, which the size in the header
        does not count.
        """
        fields, is_continued = bytearray(header[386:482]), header[482]
        while is_continued:
            block = self._stream.read(_BLOCK)
            if len(block) < _BLOCK:
                raise TarError("the archive is cut")
            # The rest of a longer map is dropped without an error, so the member can be skipped.
            if len(fields) < _MAX_SPARSE_MAP:
                fields += block[:504]
            is_continued = block[504]
        numbers = []
        for start in range(0, len(fields), 12):
            if fields[start]:  # unused fields are empty
                numbers.append(_sparse_number(bytes(fields[start : start + 12])))
        return SparseFile(_sparse_number(header[483:495]), numbers)

    def _next_header(self) -> bytes:
        """Skips the rest of the current member. Returns the next header, or no bytes at the end."""
        if self._seeks and self._unread:  # past the end of a cut archive, no header is found
            self._stream.seek(self._unread, io.SEEK_CUR)
            self._unread = 0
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
        if zero_blocks and zero_blocks not in _ZERO_BLOCKS_AT_AN_END:
            raise TarError(
                f"{zero_blocks * _BLOCK:,} bytes of zeros lie between members, which is not how an "
                "archive ends, so members may be lost"
            )
        return block


def _name(block: bytes) -> bytes:
    name = block[:100].partition(b"\0")[0]
    prefix = block[345:500].partition(b"\0")[0] if block[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _number(field: bytes) -> int | None:
    """Returns the number in a header's field, or None if the field holds no number."""
    if field[0] == 0x80:  # GNU's base 256, for sizes from 8 GiB
        return int.from_bytes(field[1:], "big")
    digits = field.strip(b" \0") or b"0"
    return None if digits.strip(b"01234567") else int(digits, 8)


def _sparse_number(field: bytes) -> int:
    number = _number(field)
    if number is None:
        raise ValueError("its size or its map holds something that is no number")
    return number


def _damaged_sparse_file(cause: ValueError) -> TarError:
    return TarError(f"a sparse file is damaged: {cause}")


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Returns a pax header's values by key. Each record is a line `<length> <key>=<value>`."""
    records, regions = {}, []
    position, end = 0, len(data.rstrip(b"\0"))
    while position < end:
        length = _PAX_LENGTH.match(data, position)
        if not length or int(length[1]) <= len(length[0]):
            raise TarError("an extended header is damaged")
        position += int(length[1])
        key, _, value = data[length.end() : position - 1].partition(b"=")
        records[key] = value
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # format 0.0 repeats these
            regions.append(value)
    if regions:
        records[_PAX_SPARSE_MAP] = b",".join(regions)
    return records


# Sparse members of a GNU tar, which store only a map of their regions and those regions' data.


def _sparse_file_from_pax(records: Mapping[bytes, bytes]) -> SparseFile | None:
    """Returns the layout that a member's pax records describe, or None if it is not sparse.

    Raises:
        ValueError: The records are damaged, or their format is none of 0.0, 0.1 and 1.0.
    """
    if not records or not any(key.startswith(b"GNU.sparse.") for key in records):
        return None
    size = _decimal(records.get(b"GNU.sparse.realsize") or records.get(b"GNU.sparse.size", b""))
    version = records.get(b"GNU.sparse.major", b"0"), records.get(b"GNU.sparse.minor", b"0")
    if version == (b"1", b"0"):
        return SparseFile(size, None)
    if version[0] != b"0":
        raise ValueError("its format is none of 0.0, 0.1 and 1.0")
    listed = records.get(_PAX_SPARSE_MAP)
    return SparseFile(size, [_decimal(text) for text in listed.split(b",")] if listed else [])


def _with_holes_filled(file: SparseFile, stored: bytes) -> bytes:
    """Returns the content with zeros in the holes. Raises `ValueError` if the map does not fit."""
    regions, position = _leading_map(stored) if file.regions is None else (file.regions, 0)
    if len(regions) % 2 or position + sum(regions[1::2]) != len(stored):
        raise ValueError("its map does not fit its data")
    content, end = io.BytesIO(bytes(file.size)), 0
    for offset, length in zip(regions[::2], regions[1::2], strict=True):
        if offset < end or offset + length > file.size:
            raise ValueError("its regions overlap, or lie past its end")
        content.seek(offset)
        content.write(memoryview(stored)[position : position + length])
        position, end = position + length, offset + length
    return content.getvalue()


def _leading_map(stored: bytes) -> tuple[list[int], int]:
    """Returns the regions of a member in format 1.0, and the byte at which their data starts.

    The map is text with one number on each line, padded to a whole block. The first number is the
    count of regions.
    """
    text = io.BytesIO(stored[:_MAX_SPARSE_MAP])
    numbers = (_decimal(line.removesuffix(b"\n")) for line in text)
    count = min(2 * next(numbers, 0), _MAX_SPARSE_MAP)
    regions = list(itertools.islice(numbers, count))
    if len(regions) < count:
        raise ValueError("its map is cut")
    return regions, text.tell() + -text.tell() % 512


def _decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise ValueError("its size or its map holds something that is no number")
    return int(text)
