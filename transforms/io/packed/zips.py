"""The members of a ZIP."""

import contextlib
import functools
import io
import stat
import zipfile
from collections.abc import Iterable
from typing import IO

from transforms.io.packed import tar

_EMPTY = b"PK\x05\x06" + bytes(18)


def index(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    """The entries that are not folders, in the order in which they are stored."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = [info for info in archive.infolist() if not _name(info).endswith("/")]
    except zipfile.BadZipFile:
        raise tar.TarError("the archive is cut or damaged: its index is missing") from None
    return sorted(entries, key=lambda info: info.header_offset)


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
