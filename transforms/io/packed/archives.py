"""Reads an archive once, from its start, and groups its members into units.

Nothing is unpacked to disk. A member's name is never used as a path, and links are not followed.
"""

import bz2
import contextlib
import dataclasses
import functools
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from schemas import limits, splits
from schemas.errors import JobError, hidden_rest
from shardmill.format.inflate import StreamError
from transforms.io import digests, read_failures, watching
from transforms.io.listing import is_hidden_input
from transforms.io.packed import tar, zips
from transforms.io.packed.known_members import KnownMembers
from transforms.io.packed.read_ahead import InflatedAhead
from transforms.io.sources import ARCHIVE_ENDING, Source, plain_name
from transforms.io.units import UNIT_BYTES, ArchiveRead, Unit, part_id

UNIT_MEMBERS = 10_000
_XZ_READ_BYTES = io.DEFAULT_BUFFER_SIZE
# An xz stream chooses its dictionary's size: 64 MiB with `xz -9`, and up to 4 GiB.
_XZ_MEMORY = limits.MEMBER + (1 << 20)
DAMAGE_ERRORS = (
    *(tar.TarError, StreamError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile),
    NotImplementedError,  # a ZIP method that Python lacks
)


def has_archive_name(name: str) -> bool:
    """Returns whether a file name has an archive's ending, such as `.tar.gz` or `.zip`."""
    return ARCHIVE_ENDING.search(name) is not None


def is_archive(source: Source) -> bool:
    """Returns whether the file starts like a tar, a ZIP or a compressed stream."""
    with source.open() as file:
        return _format_by_first_bytes(file.read(512)) is not None


def archive_units(
    archive: Unit, takes: Callable[[Source], bool], known: KnownMembers | None = None
) -> Iterator[Unit]:
    """Reads an archive, and yields its members with their content, grouped into units.

    Args:
        archive: A unit whose only source is the archive.
        takes: Says whether the job wants a member. It is asked before the content is read.
        known: The members that the data set already has. They are counted and left out.

    Raises:
        JobError: The archive is damaged, is over a limit, or was changed while it was read.
    """
    source = watching.watched(archive.sources[0])
    members: list[Source] = []
    unused: list[str] = []
    # Maps each name's hash to the hash of its digest. Hashes take less memory than the strings.
    seen: dict[int, int] = {}
    number = size = reported = num_known = 0

    def unit(position: int) -> Unit:
        weight = max(position - reported, 0)
        names = part_id(archive.id, number), part_id(archive.order, number)
        return Unit(*names, weight, members, unused, num_known)

    try:
        with source.open() as file, contextlib.closing(_Reader(file)) as reader:
            for member in taken_members(source, reader.members(), takes):
                if isinstance(member, str):
                    unused.append(member)
                elif _is_repeated(member, seen):
                    unused.append(f"{member} (in the archive twice)")
                elif known and known.has(member):
                    num_known += 1
                else:
                    members.append(member)
                    size += member.size
                if size >= _size_of_unit(number) or len(members) + len(unused) >= UNIT_MEMBERS:
                    position = reader.position()
                    yield unit(position)
                    members, unused, num_known = [], [], 0
                    number, size, reported = number + 1, 0, max(position, reported)
        blocks = watching.block_digests(source) or []
    except (JobError, OSError):
        watching.check_unchanged([source])  # a file that changed is the real cause of the error
        raise
    watching.check_unchanged([source])
    read = ArchiveRead(source.path, 0, blocks, is_last=True)
    yield dataclasses.replace(unit(source.size), archive_read=read)


def _size_of_unit(number: int) -> int:
    """Returns the bytes at which an archive's unit with this number is full.

    The first units are small, so that every core has work soon. The size starts at 1 MiB and
    doubles after every second unit.
    """
    doublings = min(number // 2, 5)
    return min((1 << 20) << doublings, UNIT_BYTES)


def taken_members(
    archive: Source, members: tar.Members, takes: Callable[[Source], bool]
) -> Iterator[Source | str]:
    """Yields a source for each member that `takes` accepts, and only a name for any other.

    The sources have their content and its digest. Hidden members are left out entirely.
    """
    return read_failures.checked_items(_taken_members(archive, members, takes))


def _taken_members(
    archive: Source, members: tar.Members, takes: Callable[[Source], bool]
) -> Iterator[Source | str]:
    place = "at its start"
    try:
        for entry, read in members:
            name = plain_name(entry.name)
            place = f"in or after the member {name}"
            if is_hidden_input(name):
                continue
            member = _member(archive, name, entry.size)
            if not entry.is_file or not takes(member):
                yield str(member) if entry.is_file else f"{member} (not a plain file)"
            elif entry.size > limits.MEMBER:
                what = f"a member of {entry.size:,} bytes"
                raise JobError(f"{member}: {limits.over(what, limits.MEMBER)}")
            else:
                member.data = read()
                member.digest = digests.of_bytes(member.data)
                yield member
    except (*DAMAGE_ERRORS, OSError) as error:
        # An OSError with a number is a failed read. bz2 reports damage as one without a number.
        if isinstance(error, OSError) and error.errno:
            raise
        cause = "the archive is cut" if isinstance(error, EOFError) else error
        raise hidden_rest(f"{archive}: {place}: {cause}") from None


@functools.lru_cache(64)  # it is called for each member
def stem_of(name: str) -> str:
    """Returns an archive's file name without its ending, so `in/har.tar.gz` becomes `har`."""
    return ARCHIVE_ENDING.sub("", name.rpartition("/")[2])


def _member(archive: Source, name: str, size: int) -> Source:
    """Returns the source for a member, still without its content.

    The member gets the split that it would have if the archive were unpacked where it lies.
    """
    member = Source(name, archive.path, size, root=stem_of(archive.name), data=b"")
    depth = name.count("/")
    if "/" in archive.name or depth < 2:
        outer = archive.lineage if "/" in archive.name else archive.lineage[-1:]
        above = splits.from_the_split_down(outer)
        if above and depth and not splits.from_folder(member.root):
            *above, member.root = above  # the archive's own name is no class folder
        member.above = above
    return member


def _is_repeated(member: Source, seen: dict[int, int]) -> bool:
    """Returns whether the archive has had this member before, and adds the member to `seen`.

    Raises:
        JobError: An earlier member had the same name and another content.
    """
    is_new = hash(member.name) not in seen
    if seen.setdefault(hash(member.name), hash(member.digest)) != hash(member.digest):
        raise JobError(
            f"{member}: the archive holds two versions of it, as `tar -r` and `tar -u` leave "
            "them. Unpack the archive, or pack it anew."
        )
    return not is_new


def format_of(file: IO[bytes]) -> str | None:
    """Returns `tar`, `zip`, `gzip`, `bzip2`, `xz` or None for an open file, and rewinds the file.

    It also recognizes a self-extracting ZIP, which starts with a program.
    """
    kind = _format_by_first_bytes(file.read(512)) or ("zip" if zipfile.is_zipfile(file) else None)
    file.seek(0)
    return kind


def _format_by_first_bytes(head: bytes) -> str | None:
    if tar.is_header(head):
        return "tar"
    magic = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", zips.MAGIC: "zip"}
    return next((name for start, name in magic.items() if head.startswith(start)), None)


class _Reader:
    """Reads an open archive of any format, from its start.

    Attributes:
        position: Returns about how many of the file's bytes the members so far have taken.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._open = contextlib.ExitStack()
        self.position: Callable[[], int] = file.tell

    def members(self) -> tar.Members:
        kind = format_of(self._file)
        if kind == "zip":
            yield from zips.members(self._file, zips.index(self._file))
            return
        reader = tar.TarReader(self._uncompressed(kind))
        for member in reader:
            yield member, reader.read

    def close(self) -> None:
        self._open.close()

    def _uncompressed(self, kind: str | None) -> IO[bytes]:
        if kind == "gzip":
            stream = self._open.enter_context(contextlib.closing(InflatedAhead(self._file)))
            self.position = stream.position_in_file
            return cast(IO[bytes], stream)  # a tar that is read from its start needs only `read`
        if kind == "bzip2":
            return self._open.enter_context(bz2.BZ2File(self._file))
        return io.BufferedReader(_XzReader(self._file)) if kind == "xz" else self._file


class _XzReader(io.RawIOBase):
    """Decompresses one or more xz streams. Unlike `lzma.LZMAFile`, it limits its memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                if not (packed := self._after_padding()):
                    return 0
                self._stream = lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY)
            elif self._stream.needs_input and not (packed := self._file.read(_XZ_READ_BYTES)):
                raise EOFError
            if data := self._decompressed(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def _decompressed(self, packed: bytes, most: int) -> bytes:
        try:
            return self._stream.decompress(packed, most)
        except lzma.LZMAError as error:
            if "Memory usage limit" not in str(error):
                raise
            raise tar.TarError(limits.over("its xz dictionary", limits.MEMBER)) from None

    def _after_padding(self) -> bytes:
        """Skips the zeros after a stream, and returns the next stream's first bytes, if any."""
        packed = self._stream.unused_data.lstrip(b"\0")
        while not packed and (more := self._file.read(_XZ_READ_BYTES)):
            packed = more.lstrip(b"\0")
        return packed
