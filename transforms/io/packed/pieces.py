"""A plain tar or a ZIP, divided into pieces that any worker can read by itself."""

import dataclasses
import itertools
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from transforms.io import read_failures, watching
from transforms.io.packed import archives, tar, zips
from transforms.io.packed.known_members import KnownMembers
from transforms.io.sources import Source
from transforms.io.units import UNIT_BYTES, ArchiveRead, Unit, part_id, unit_size


class _Entry(NamedTuple):
    member: tar.Member
    start: int  # of its first header
    info: zipfile.ZipInfo | None = None


@dataclasses.dataclass(frozen=True)
class Piece:
    """Neighbouring members of an archive, without their content.

    Attributes:
        archive: With the `span` that this piece digests. The spans make the whole.
        start, stop: Where its first member's headers are, and where the next piece's are.
        index: A ZIP's entries, packed.
    """

    id: str
    order: str
    archive: Source
    start: int
    stop: int
    count: int
    index: bytes | None
    is_last: bool

    @property
    def weight(self) -> int:
        return self.archive.weight

    def read(self, takes: Callable[[Source], bool], known: KnownMembers | None) -> Unit:
        source = watching.watched(self.archive)
        try:
            with source.open(self.stop) as file:
                found = list(archives.taken_members(source, self._members(file), takes))
            blocks = watching.block_digests(source) or []
        finally:  # a file that changed is the real cause of any other fault
            watching.check_unchanged([source])
        taken = [member for member in found if isinstance(member, Source)]
        new = [member for member in taken if not (known and known.has(member))]
        unused = [name for name in found if isinstance(name, str)]
        assert source.span
        read = ArchiveRead(source.path, source.span[0], blocks, self.is_last)
        return Unit(self.id, self.order, self.weight, new, unused, len(taken) - len(new), read)

    def _members(self, file: IO[bytes]) -> tar.Members:
        if self.index:
            yield from zips.members(file, pickle.loads(zlib.decompress(self.index)))
            return
        file.seek(self.start)
        reader = tar.TarReader(file, seeks=True)
        for member in itertools.islice(reader, self.count):
            yield member, reader.read


def divided(archive: Unit) -> list[Piece] | None:
    """Reads only the index, or the headers.

    None for an archive that one worker has to read from its start: one that is compressed as a
    whole, has a name twice, or is damaged. That reading tells what is wrong, and where.
    """
    source = archive.sources[0]
    target = unit_size(source.size)
    names: set[int] = set()  # hashes, which take less room
    pieces: list[Piece] = []
    group: list[_Entry] = []
    size = begin = 0

    def close(end: int, stop: int) -> None:
        nonlocal begin
        number = len(pieces)
        infos = [entry.info for entry in group if entry.info]
        piece = Piece(
            part_id(archive.id, number),
            part_id(archive.order, number),
            dataclasses.replace(source, span=(begin, end)),
            group[0].start,
            stop,
            len(group),
            zlib.compress(pickle.dumps(infos), 1) if infos else None,
            stop == source.size,
        )
        pieces.append(piece)
        begin = end

    try:
        with read_failures.checked(), source.open() as file:
            for entry in _entries(file):
                name = hash(archives.plain_name(entry.member.name))
                if name in names or not 0 <= entry.start < source.size:
                    return None
                names.add(name)
                # Spans that end where the digest's blocks do need nothing read twice.
                is_beyond = bool(group) and entry.start // target > group[0].start // target
                if is_beyond or size >= UNIT_BYTES or len(group) == archives.UNIT_MEMBERS:
                    close(entry.start // target * target if is_beyond else entry.start, entry.start)
                    group, size = [], 0
                group.append(entry)
                size += entry.member.size
    except archives.DAMAGE_ERRORS:
        return None
    if not group:
        return None
    close(source.size, source.size)
    return pieces


def _entries(file: IO[bytes]) -> Iterator[_Entry]:
    kind = archives.format_of(file)
    if kind == "zip":
        for info in zips.index(file):
            yield _Entry(zips.member(info), info.header_offset, info)
    elif kind == "tar":
        reader, start = tar.TarReader(file, seeks=True), 0
        for member in reader:
            yield _Entry(member, start)
            start = reader.next_position()
