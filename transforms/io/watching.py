"""What was read of a file: its digest, and whether it was still the file that was planned."""

import dataclasses
from collections.abc import Iterable

from schemas.errors import JobError
from shardmill import storage
from transforms.io import digests
from transforms.io.sources import Source


def watched(source: Source) -> Source:
    """A copy whose reads go into its digest."""
    if source.known_by != "content" or source.parts:
        return source
    digester = digests.Digester(source.path, source.size, source.span)
    return dataclasses.replace(source, digester=digester)


def block_digests(source: Source) -> list[str] | None:
    """Of a watched source, reading what is left of it. None if it is not known by its content."""
    if source.known_by != "content":
        return None
    if source.digester:
        return source.digester.finish()
    return [part.path.removeprefix(source.path) + str(digest_of(part)) for part in source.parts]


def digest_of(source: Source) -> str | None:
    """Reads the whole file."""
    try:
        blocks = block_digests(watched(dataclasses.replace(source, span=None)))
    finally:
        check_unchanged([source])
    return None if blocks is None else digests.joined(blocks)


def check_unchanged(sources: Iterable[Source]) -> None:
    for source in sources:
        check_unchanged(source.parts)
        is_file = source.known_by and not source.parts
        if is_file and not storage.is_unchanged(
            storage.Entry(source.path, source.size, source.modified)
        ):
            raise JobError(
                f"{source.path} was changed or removed while the job ran, so nothing is published. "
                "Run the job again once the file is at rest."
            )
