"""The members of a ZIP."""

import contextlib
import functools
import io
import stat
import zipfile
from collections.abc import Iterable
from typing import IO

from transforms.io.packed import tar

MAGIC = b"PK\x03\x04"
_MAX_END_BYTES = 66_000  # the end records, with the longest comment
_EMPTY = b"PK\x05\x06" + bytes(18)


def index(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """The entries that are not folders, in the order in which they are stored."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = sorted(archive.infolist(), key=lambda info: info.header_offset)
    except zipfile.BadZipFile:
        raise tar.TarError("the archive is cut or damaged: its index is missing") from None
    # `zipfile` reads both of these without a word, as archives with fewer members.
    if (_stated_count(file) - len(entries)) % (1 << 16):
        raise tar.TarError(f"its index is damaged: only {len(entries):,} entries can be read")
    file.seek(0)
    if file.read(4) == MAGIC and (not entries or entries[0].header_offset):
        raise tar.TarError(
            "its index leaves out the first members, as when ZIPs are joined. Pass each by itself"
        )
    return [info for info in entries if not _name(info).endswith("/")]


def _stated_count(file: IO[bytes]) -> int:
    """Of entries, from the end record. Some writers let it wrap around at 65,536."""
    file.seek(max(file.seek(0, io.SEEK_END) - _MAX_END_BYTES, 0))
    tail = file.read()
    end = tail.rfind(_EMPTY[:4], 0, len(tail) - len(_EMPTY) + 4)
    if end >= 76 and tail.startswith(b"PK\x06\x06", end - 76):  # ZIP64's record and its locator
        return int.from_bytes(tail[end - 44 : end - 36], "little")
    return int.from_bytes(tail[end + 10 : end + 12], "little")


def members(file: IO[bytes], entries: Iterable[zipfile.ZipInfo]) -> tar.Members:
    # Opened on the file itself, it would parse the whole index again for each piece.
    with zipfile.ZipFile(io.BytesIO(_EMPTY)) as archive:
        archive.fp = file
        for info in entries:
            yield member(info), functools.partial(_read, archive, info)


def member(info: zipfile.ZipInfo) -> tar.Member:
    return tar.Member(_name(info), info.file_size, not stat.S_ISLNK(info.external_attr >> 16))


def _name(info: zipfile.ZipInfo) -> str:
    name = info.filename.replace("\\", "/")  # as some Windows tools write them
    if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name


def _read(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    if info.flag_bits & 1:
        raise tar.TarError("the member is encrypted")
    with archive.open(info) as content:
        return content.read(info.file_size + 1)  # never more than the size it claims
