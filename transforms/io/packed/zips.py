"""Reads the index and the members of a ZIP, in bounded memory and without hiding damage."""

import bz2
import contextlib
import copy
import functools
import io
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterable
from typing import IO

from transforms.io.packed import tar

MAGIC = b"PK\x03\x04"
_MAX_END_BYTES = 66_000  # the end records, with the longest comment
_EMPTY = b"PK\x05\x06" + bytes(18)
# Its fields are the encoder's version, the size of the properties, three bit counts in one byte,
# and the size of the dictionary.
_LZMA_HEADER = struct.Struct("<HHBI")
_MIN_LZMA_DICTIONARY = 4096
_ENCRYPTED_FLAG = 0x1
_UTF8_FLAG = 0x800


def index(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """Returns the entries that are not folders, in the order in which they are stored.

    Raises:
        TarError: The index is missing, or does not list all members.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            entries = sorted(archive.infolist(), key=lambda info: info.header_offset)
    except zipfile.BadZipFile:
        raise tar.TarError("the archive is cut or damaged: its index is missing") from None
    # `zipfile` takes both of the following kinds of damage for an archive with fewer members.
    if (_stated_count(file) - len(entries)) % (1 << 16):
        raise tar.TarError(f"its index is damaged: only {len(entries):,} entries can be read")
    file.seek(0)
    if file.read(4) == MAGIC and (not entries or entries[0].header_offset):
        raise tar.TarError(
            "its index leaves out the first members, as when ZIPs are joined. Pass each by itself"
        )
    return [info for info in entries if not _name(info).endswith("/")]


def _stated_count(file: IO[bytes]) -> int:
    """Returns the count of entries in the end record. Some writers let it wrap at 65,536."""
    file.seek(max(file.seek(0, io.SEEK_END) - _MAX_END_BYTES, 0))
    tail = file.read()
    end = tail.rfind(_EMPTY[:4], 0, len(tail) - len(_EMPTY) + 4)
    if end >= 76 and tail.startswith(b"PK\x06\x06", end - 76):  # ZIP64's record and its locator
        return int.from_bytes(tail[end - 44 : end - 36], "little")
    return int.from_bytes(tail[end + 10 : end + 12], "little")


def members(file: IO[bytes], entries: Iterable[zipfile.ZipInfo]) -> tar.Members:
    """Yields the members for some entries of `index`, each with a function that reads it."""
    # A `ZipFile` that is opened on the file itself would parse the whole index for each piece.
    with zipfile.ZipFile(io.BytesIO(_EMPTY)) as archive:
        archive.fp = file
        for info in entries:
            yield member(info), functools.partial(_read, archive, info)


def member(info: zipfile.ZipInfo) -> tar.Member:
    """Returns an entry of the index in the form that a tar's members have."""
    return tar.Member(_name(info), info.file_size, not stat.S_ISLNK(info.external_attr >> 16))


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")  # as some Windows tools write them
    if not info.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    """Returns a member's content. Decompression stops at the size that the index states."""
    if info.flag_bits & _ENCRYPTED_FLAG:
        raise tar.TarError("the member is encrypted")
    if info.compress_type not in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
        with archive.open(info) as content:
            return content.read(info.file_size + 1)
    # For these two methods, `zipfile` decompresses all that it has read, however large that gets.
    with archive.open(_as_stored(info)) as packed:
        is_bzip2 = info.compress_type == zipfile.ZIP_BZIP2
        with bz2.BZ2File(packed) if is_bzip2 else _lzma_file(packed, info.file_size) as stream:
            data = stream.read(info.file_size)
    if zlib.crc32(data) != info.CRC:
        raise tar.TarError("the member does not have the size or the checksum that is stated")
    return data


def _as_stored(info: zipfile.ZipInfo) -> zipfile.ZipInfo:
    """Returns a copy of the entry for which `zipfile` gives the member's compressed bytes."""
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC  # this checksum is of the decompressed bytes, so it would not match
    return stored


def _lzma_file(packed: IO[bytes], size: int) -> lzma.LZMAFile:
    """Opens an LZMA member, of which at most `size` bytes will be read."""
    header = packed.read(_LZMA_HEADER.size)
    if len(header) < _LZMA_HEADER.size:
        raise tar.TarError("the member's LZMA header is cut")
    _, _, bit_counts, dictionary = _LZMA_HEADER.unpack(header)
    options = {
        "id": lzma.FILTER_LZMA1,
        "lc": bit_counts % 9,
        "lp": bit_counts // 9 % 5,
        "pb": bit_counts // 45,
        # The header may ask for 4 GiB, but a dictionary larger than the content is never used.
        "dict_size": max(min(dictionary, size), _MIN_LZMA_DICTIONARY),
    }
    return lzma.LZMAFile(packed, format=lzma.FORMAT_RAW, filters=[options])
