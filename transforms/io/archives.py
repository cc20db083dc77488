"""An archive, read once, as units of members. Names stay names, and links are not followed."""

import bz2
import contextlib
import functools
import lzma
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from schemas import limits
from schemas.errors import JobError, hidden_rest
from shardmill.format.inflate import StreamError, inflated
from transforms.io import tar
from transforms.io.listing import is_hidden
from transforms.io.sources import UNIT_BYTES, Source, Unit

_ENDING = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz|zip)$", re.IGNORECASE)
_UNIT_MEMBERS = 10_000
_DAMAGE = (
    *(tar.TarError, StreamError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile),
    NotImplementedError,  # a ZIP method that Python lacks
)

_Members = Iterator[tuple[tar.Member, Callable[[], bytes]]]


def has_archive_name(name: str) -> bool:
    return _ENDING.search(name) is not None


def is_archive(source: Source) -> bool:
    """Whether the content is that of an archive, whatever the name."""
    with source.open() as file:
        return _format(file.read(512)) is not None


def archive_units(archive: Unit, takes: Callable[[Source], bool]) -> Iterator[Unit]:
    """Yields the members that `takes` accepts, with their content, a unit's worth at a time."""
    [source] = archive.sources
    members: list[Source] = []
    unused: list[str] = []
    number = size = reported = 0
    place = "at its start"

    def unit(position: int) -> Unit:
        suffix = f"-{number:06d}"
        weight = max(position - reported, 0)
        return Unit(archive.id + suffix, archive.order + suffix, weight, members, unused)

    with source.open() as file:
        try:
            for entry, read in _members(file):
                name = "/".join(part for part in entry.name.split("/") if part not in ("", "."))
                place = f"in or after the member {name}"
                if is_hidden(name.replace("../", "")):
                    continue
                root = _ENDING.sub("", source.file_name)
                member = Source(name, source.path, entry.size, root=root, data=b"")
                if not entry.is_file or not takes(member):
                    unused.append(str(member) if entry.is_file else f"{member} (not a plain file)")
                elif entry.size > limits.MEMBER:
                    what = f"a member of {entry.size:,} bytes"
                    raise JobError(f"{member}: {limits.over(what, limits.MEMBER)}")
                else:
                    member.data = read()
                    members.append(member)
                    size += entry.size
                # The first units are small, so that every core has work soon.
                full = size >= min(UNIT_BYTES, (1 << 20) << min(number // 2, 5))
                if full or len(members) + len(unused) >= _UNIT_MEMBERS:
                    position = file.tell()
                    yield unit(position)
                    members, unused = [], []
                    number, size, reported = number + 1, 0, max(position, reported)
        except (*_DAMAGE, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # bz2 raises one without, for damage
                raise
            cause = "the archive is cut" if isinstance(error, EOFError) else error
            raise hidden_rest(f"{source}: {place}: {cause}") from None
    yield unit(source.size)


def _format(head: bytes) -> str | None:
    if tar.is_header(head):
        return "tar"
    magic = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"PK\x03\x04": "zip"}
    return next((name for start, name in magic.items() if head.startswith(start)), None)


def _members(file: IO[bytes]) -> _Members:
    kind = _format(file.read(512))
    file.seek(0)
    if kind == "zip":
        yield from _zip_members(file)
        return
    with contextlib.ExitStack() as stack:
        stream = inflated(file, "gzip") if kind == "gzip" else file
        if kind == "bzip2":
            stream = stack.enter_context(bz2.BZ2File(file))
        elif kind == "xz":
            stream = stack.enter_context(lzma.LZMAFile(file))
        reader = tar.TarReader(stream)
        for member in reader:
            yield member, reader.read


def _zip_members(file: IO[bytes]) -> _Members:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise tar.TarError("the archive is cut or damaged: its index is missing") from None

    def read(info: zipfile.ZipInfo) -> bytes:
        if info.flag_bits & 1:
            raise tar.TarError("the member is encrypted")
        with archive.open(info) as member:
            return member.read(info.file_size + 1)  # never more than the size it claims

    with archive:
        for info in archive.infolist():
            name = info.filename.replace("\\", "/")  # as some Windows tools write them
            if not info.flag_bits & 0x800:  # macOS and Linux write UTF-8 without saying so
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith("/"):
                is_file = not stat.S_ISLNK(info.external_attr >> 16)
                yield tar.Member(name, info.file_size, is_file), functools.partial(read, info)
