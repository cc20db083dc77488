"""Tells `--append` which members of an archive are already in the data set.

The launcher makes keys for the members that the data set has, and stages a sorted table of the
keys' 16-byte hashes. Each worker then looks up the members that it reads in that table.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash

from schemas.errors import REBUILD_CAUTION, JobError
from shardmill import storage
from transforms.io.sources import Source


class Member(NamedTuple):
    """An archive's member that a run has read, as the data set's list of inputs describes it.

    Attributes:
        archive: The path of the archive.
        name: The member's path within the archive.
        size: The member's size in bytes.
        digest: The digest of the member's content.
        records: How many of its input records went into the data set, or None if that is unknown.
        table_values: What the user's tables said about the member, and what the split lists said.
    """

    archive: str
    name: str
    size: int
    digest: str
    records: int | None
    table_values: tuple[str | None, str | None] = (None, None)


def content_key(name: str, folder: str, digest: str, gave_records: bool) -> str:
    """Returns the key by which a file with this name and content is recognized.

    A file that gave records is the same file in any folder. For a file that gave none, the folder
    is part of the key. It then gets another try if it is moved, since the wrong folder may have
    been the reason why it gave nothing.
    """
    return f"{digest}/{name}" if gave_records else f"{digest}/{folder}/{name}"


def undigested_key(name: str, folder: str, size: int) -> str:
    """Returns the key of a file that went into the data set without a digest."""
    return f"{size}\0\0{folder}/{name}"


def place_key(archive: str, name: str) -> str:
    """Returns the key of a member's place in an archive, whatever the member's content is."""
    return f"{archive}\0{name}"


def packed(keys: Iterable[str]) -> bytes:
    """Returns the table that `KnownMembers` searches: the keys' 16-byte hashes, sorted."""
    table = np.fromiter(map(_hashed, keys), "S16")
    table.sort()
    return table.tobytes()


@dataclasses.dataclass(frozen=True)
class KnownMembers:
    """Looks up whether the data set already has an archive's member.

    Attributes:
        path: The file with the `packed` keys. It has a key for the content of every known file, and
            a `place_key` for every member that gave records.
        origins: Maps the present path of an archive that the data set knows to the path under which
            that archive first went in.
    """

    path: str
    origins: Mapping[str, str]

    def has(self, member: Source) -> bool:
        """Returns whether the data set has a file with this member's name and content.

        Raises:
            JobError: The member has been edited since its records went in, or it cannot be told
                from a file that went in without a digest.
        """
        assert member.digest
        about = (member.file_name, member.folders[-1], member.digest)
        if any(self._lists(content_key(*about, gave)) for gave in (True, False)):
            return True
        if self._lists(place_key(self.origins.get(member.path, member.path), member.name)):
            raise changed_input(str(member))
        if self._lists(undigested_key(member.file_name, member.folders[-1], member.size)):
            raise look_alike(str(member), "a file")
        return False

    def _lists(self, key: str) -> bool:
        table, hashed = _table(self.path), np.array([_hashed(key)], "S16")
        at = int(np.searchsorted(table, hashed)[0])
        return bool((table[at : at + 1] == hashed).any())


def changed_input(names: str) -> JobError:
    """Returns the error for files that were edited after their records went into the data set."""
    return JobError(
        f"{names}: changed since it went into the data set, so its records would be there twice "
        "or out of date. Rebuild the data set with --overwrite. " + REBUILD_CAUTION
    )


def look_alike(name: str, earlier: str) -> JobError:
    """Returns the error for the file `name`, which may or may not be the file `earlier`."""
    return JobError(
        f"{name} has the name and size of {earlier} that went into the data set without a digest "
        "and is not there to compare. If it is that file, take it out of the input. If it is "
        "another file, rename it."
    )


def _hashed(key: str) -> bytes:
    return xxhash.xxh3_128_digest(key.encode(errors="surrogateescape"))


@functools.lru_cache(1)
def _table(path: str) -> np.ndarray:
    return np.frombuffer(storage.read(path), "S16")
