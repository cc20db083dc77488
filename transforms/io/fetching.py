"""Fetches the small files of a unit from an object store, while the first of them are decoded.

A small file costs one request. The store's answer also gives the file's size and time, so it shows
whether the bytes are those of the file that was listed, and no later check is needed.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from shardmill import storage
from transforms.io.sources import Fetch, Source

SMALL_FILE_BYTES = 16 << 20  # a larger file takes several requests anyway, and is streamed
# The most that is held for one unit. That is twice the size of a unit of several files, so only a
# large folder of files, such as a tile's rasters, can reach it.
BUDGET_BYTES = 64 << 20
_THREADS = 32


@contextlib.contextmanager
def fetched_ahead(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """Yields the sources, of which the small files in an object store are now being fetched.

    Those sources are copies, which hold their bytes for as long as they live. Any other file, and
    any file beyond `BUDGET_BYTES`, is read when a decoder asks for it. The failure of a request is
    raised when its file is read.
    """
    pool = storage.InheritingThreadPool(_THREADS, thread_name_prefix="fetch")
    room = BUDGET_BYTES

    def started(source: Source) -> Source:
        nonlocal room
        if source.known_by != "content" or storage.is_local(source.path):
            return source
        if source.parts:
            return dataclasses.replace(source, parts=[started(part) for part in source.parts])
        is_whole_file = source.data is None and source.weight == source.size
        if source.fetch or not is_whole_file or source.size > min(SMALL_FILE_BYTES, room):
            return source
        room -= source.size
        listed = storage.Entry(source.path, source.size, source.modified)
        return dataclasses.replace(source, fetch=Fetch(source.path, pool.submit(_read, listed)))

    try:
        yield [started(source) for source in sources]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read(listed: storage.Entry) -> bytes:
    data = storage.read_if_unchanged(listed)
    if data is None:
        raise OSError("it has changed since it was listed")
    return data
