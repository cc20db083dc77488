"""Divides an uncompressed tar or a ZIP into pieces, each of which a worker can read by itself."""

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
from transforms.io.sources import Source, plain_name
from transforms.io.units import UNIT_BYTES, ArchiveRead, Unit, part_id, unit_size


class _Entry(NamedTuple):
    member: tar.Member
    start: int  # the byte at which the member's first header starts
    info: zipfile.ZipInfo | None = None


@dataclasses.dataclass(frozen=True)
class Piece:
    """Says where a few neighbouring members lie in an archive. It does not hold their content.

    Attributes:
        id: The id of the unit that `read` returns.
        order: The sort key of that unit.
        archive: The archive, with the `span` whose digest this piece computes. The spans of all
            pieces together cover the whole file.
        start: The byte at which the headers of the first member start.
        stop: The byte at which the next piece starts, or the archive's size for the last piece.
        count: How many members the piece has.
        index: For a ZIP, the members' index entries, pickled and compressed. It is None for a tar.
        is_last: Whether this is the archive's last piece.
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
        """Reads the members and returns them as a unit. `archive_units` describes the arguments."""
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
    """Returns the pieces of an archive. It reads only a ZIP's index or a tar's headers.

    The result is None if one worker has to read the archive from its start, with `archive_units`.
    That is so if the archive is compressed as a whole, has a name twice, is empty or is damaged.
    Reading it from the start then reports what is wrong, and where.
    """
    source = archive.sources[0]
    target = unit_size(source.size)
    names: set[int] = set()  # the hashes of the names, which take less memory
    pieces: list[Piece] = []
    group: list[_Entry] = []
    size = begin = 0

    def close(end: int, stop: int) -> None:
        """Makes a piece of `group`, whose span ends at `end` and whose members end at `stop`."""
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
                name = hash(plain_name(entry.member.name))
                if name in names or not 0 <= entry.start < source.size:
                    return None
                names.add(name)
                # Spans end at multiples of the target size where they can. In a large archive, the
                # digest's blocks end there too, so no block has to be read by two pieces.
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
    """Yields the members of a ZIP or an uncompressed tar, and nothing for any other file."""
    kind = archives.format_of(file)
    if kind == "zip":
        for info in zips.index(file):
            yield _Entry(zips.member(info), info.header_offset, info)
    elif kind == "tar":
        reader, start = tar.TarReader(file, seeks=True), 0
        for member in reader:
            yield _Entry(member, start)
            start = reader.next_position()
