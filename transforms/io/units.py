"""Sources, grouped into units of work."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from transforms.io.sources import Source

UNIT_BYTES = 32 << 20
UNIT_FILES = 1000


class ArchiveRead(NamedTuple):
    """The digests of an archive's blocks from `start`, and whether the part is its last."""

    path: str
    start: int
    blocks: list[str]
    is_last: bool


@dataclasses.dataclass(frozen=True)
class Unit:
    """Sources that are decoded, staged and committed together.

    Attributes:
        id: A digest of the sources and of all that decoding them depends on.
        order: Sorts units the same way in every run.
        weight: Bytes of input, for the progress bar.
        unused: An archive's members that the job has no use for.
        num_known: An archive's members that the data set has already.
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
    return f"{archive_id}-{number:06d}"


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def unit_size(total: int) -> int:
    """A power of two, which gives even a small input enough units for several workers."""
    return min(max(1 << (total // 64).bit_length(), 1 << 19), UNIT_BYTES)


def into_units(sources: Sequence[Source], decoding_digest: str) -> list[Unit]:
    """Groups small files. The result depends on the input and options alone, not on the workers."""
    target = unit_size(sum(source.weight for source in sources))
    return [
        Unit(
            digest(decoding_digest, [source.to_json() for source in group])[:20],
            f"{group[0].name}\0{group[0].path}\0{group[0].span}",
            sum(source.weight for source in group),
            group,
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
