"""Takes the digests of input files as they are read, and notices files that change meanwhile."""

import dataclasses
from collections.abc import Iterable

from schemas.errors import JobError
from shardmill import storage
from transforms.io import digests, fetching
from transforms.io.sources import Source


def watched(source: Source) -> Source:
    """Returns a copy of the source that computes the file's digest while it is read.

    A source that is not a single file known by its content is returned as it is.
    """
    if source.known_by != "content" or source.parts:
        return source
    digester = digests.Digester(source.path, source.size, source.span)
    return dataclasses.replace(source, digester=digester)


def block_digests(source: Source) -> list[str] | None:
    """Returns the block digests of a source from `watched`, after reading what was left unread.

    For a folder, there is one entry for each file, with its name and digest. The result is None if
    the source is not known by its content.
    """
    if source.known_by != "content":
        return None
    if source.digester:
        if source.fetch:
            source.digester.offer(0, memoryview(source.read()))
        return source.digester.finish()
    return [part.path.removeprefix(source.path) + str(digest_of(part)) for part in source.parts]


def digest_of(source: Source) -> str | None:
    """Reads the whole file and returns its digest, or None if it is not known by its content."""
    with fetching.fetched_ahead([dataclasses.replace(source, span=None)]) as [whole]:
        try:
            blocks = block_digests(watched(whole))
        finally:
            check_unchanged([whole])
    return None if blocks is None else digests.joined(blocks)


def check_unchanged(sources: Iterable[Source]) -> None:
    """Raises `JobError` if any of the files is no longer as it was when it was listed.

    A file that was fetched ahead is not asked for again. Its bytes came in one answer, which showed
    that they are those of the listed file, so a later change cannot reach the records.
    """
    for source in sources:
        if source.fetch and source.fetch.succeeds():
            continue
        if source.parts:
            check_unchanged(source.parts)
        elif source.known_by and _has_changed(source):
            raise JobError(
                f"{source.path} was changed or removed while the job ran, so nothing is published. "
                "Run the job again when nothing is writing to the file."
            )


def _has_changed(file: Source) -> bool:
    with storage.signatures_hidden(file.address):
        return not storage.is_unchanged(storage.Entry(file.address, file.size, file.modified))
