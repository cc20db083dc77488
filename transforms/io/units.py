"""Groups sources into units, which are the tasks of the decoding stage."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transforms.io.sources import Source, SourceList

UNIT_BYTES = 32 << 20
UNIT_FILES = 1000


class ArchiveRead(NamedTuple):
    """What one part of an archive contributes to the digest of the whole archive.

    Attributes:
        path: The path of the archive.
        start: The byte at which the part begins.
        blocks: The digests of the blocks that start within the part.
        is_last: Whether the part reaches to the end of the archive.
    """

    path: str
    start: int
    blocks: list[str]
    is_last: bool


@dataclasses.dataclass(frozen=True)
class Unit:
    """Sources that are decoded together, and whose records are staged as a whole or not at all.

    Attributes:
        id: A digest of the sources and of everything else that their decoding depends on.
        order: A key that sorts the units in the same way in every run.
        weight: The bytes of input, for the progress bar.
        sources: The files, or the members of one archive.
        unused: The names of an archive's members that the job has no use for.
        num_known: How many of an archive's members were left out because the data set has them.
        archive_read: What this part of an archive adds to the archive's digest.
    """

    id: str
    order: str
    weight: int
    sources: Sequence[Source]
    unused: Sequence[str] = ()
    num_known: int = 0
    archive_read: ArchiveRead | None = None


def part_id(archive_id: str, number: int) -> str:
    """Returns the id or the order key of an archive's part, given that of the whole archive."""
    return f"{archive_id}-{number:06d}"


def digest(*parts: Any) -> str:
    """Returns the SHA-256 of any values that can be written as JSON, in hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def unit_size(total: int) -> int:
    """Returns how many bytes a unit should have if the input has `total` bytes.

    It is a power of two from 512 KiB to 32 MiB. Within those bounds it gives about 32 to 64 units,
    so that even a small input keeps several workers busy.
    """
    return min(max(1 << (total // 64).bit_length(), 1 << 19), UNIT_BYTES)


def into_units(sources: Sequence[Source], decoding_digest: str) -> list[Unit]:
    """Groups small files into units. An archive is always a unit by itself.

    The result depends only on the input and the options, and never on the number of workers.

    Args:
        decoding_digest: A digest of all that decoding depends on apart from the sources. It goes
            into the units' ids, so that staged work is reused only with the same options.
    """
    target = unit_size(sum(source.weight for source in sources))
    is_compressed = isinstance(sources, SourceList)
    return [
        Unit(
            digest(decoding_digest, [source.to_json() for source in group])[:20],
            f"{group[0].name}\0{group[0].path}\0{group[0].span}",
            sum(source.weight for source in group),
            SourceList(group) if is_compressed else group,
        )
        for group in _groups(sources, target)
    ]


def _groups(sources: Sequence[Source], target: int) -> Iterator[list[Source]]:
    group: list[Source] = []
    weight = 0
    for source in sources:
        if source.is_archive:
            yield [source]
            continue
        if group and (weight + source.weight > target or len(group) == UNIT_FILES):
            yield group
            group, weight = [], 0
        group.append(source)
        weight += source.weight
    if group:
        yield group
