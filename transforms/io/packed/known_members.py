"""For `--append`: which members of an archive the data set has already, at 16 bytes for each."""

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
    """One that went in, with the count of its input records that did, where that is known."""

    archive: str
    name: str
    size: int
    digest: str
    records: int | None
    table_values: tuple[str | None, str | None] = (None, None)  # by the tables, and by the lists


def content_key(name: str, folder: str, digest: str, gave_records: bool) -> str:
    """The same content under the same name is the same file, wherever it lies. One that gave no
    record gets another try in another folder, which may be what mends it.
    """
    return f"{digest}/{name}" if gave_records else f"{digest}/{folder}/{name}"


def undigested_key(name: str, folder: str, size: int) -> str:
    return f"{size}\0\0{folder}/{name}"


def place_key(archive: str, name: str) -> str:
    return f"{archive}\0{name}"


def packed(keys: Iterable[str]) -> bytes:
    table = np.fromiter(map(_hashed, keys), "S16")
    table.sort()
    return table.tobytes()


@dataclasses.dataclass(frozen=True)
class KnownMembers:
    """
    Attributes:
        path: Of the `packed` keys: of all content, and of the places of members that gave records.
        origins: For an archive that has been seen before, the path under which it first went in.
    """

    path: str
    origins: Mapping[str, str]

    def has(self, member: Source) -> bool:
        """Raises `JobError` for a member that has been edited since its records went in."""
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
    return JobError(
        f"{names}: changed since it went into the data set, so its records would be there twice "
        "or out of date. Rebuild the data set with --overwrite. " + REBUILD_CAUTION
    )


def look_alike(name: str, earlier: str) -> JobError:
    return JobError(
        f"{name} has the name and size of {earlier} that went into the data set without a digest "
        "and is not there to compare. If it is that file, take it out of the input; if it is "
        "another, rename it."
    )


def _hashed(key: str) -> bytes:
    return xxhash.xxh3_128_digest(key.encode(errors="surrogateescape"))


@functools.lru_cache(1)
def _table(path: str) -> np.ndarray:
    return np.frombuffer(storage.read(path), "S16")
