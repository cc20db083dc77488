"""Recognizes what `shardmill remove` has taken out of a data set, so that later runs leave it out.

Each removed id, group and file has one or more keys. The data set stores only the keys' hashes, in
one sorted table, so that the table does not name the people whose records were removed.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from schemas.record_names import RecordNames
from shardmill import storage
from transforms.decode.fingerprints import texts

SKIPPED = "removed before"  # the reason under which the summary counts the input records
FILES_LEFT_OUT = "files and archive members that were removed before"
RECORDS_LEFT_OUT = "records that were removed before"
_HASH = np.dtype("S16")


def key(kind: str, *values: object) -> str:
    """Returns a key such as that of `key("id", "a.wav")`.

    The key of a kind alone, `key("id")`, is in the table if any id is. The same holds for
    `group` and `file`.
    """
    return "\0".join([kind, *texts(values)])


def content_keys(file_name: str, digest: str) -> list[str]:
    """Returns the keys of a file or a member with a digest: under any name, and under its own."""
    return [key("content", digest), key("content", digest, file_name)]


def undigested_keys(path: str, size: int, modified: float) -> list[str]:
    """Returns the keys of a file without a digest: moved with its time, and touched in place."""
    return [key("time", path.rpartition("/")[2], size, float(modified)), key("path", path, size)]


def series_keys(group: str, digests: Iterable[str]) -> list[str]:
    """Returns the keys that find a sensor's series by the digests of its logs, under any name."""
    return [key("series", group, digest) for digest in digests]


@dataclasses.dataclass(frozen=True)
class Removed:
    """A set of keys. `data` has the first 16 bytes of each key's SHA-256, in ascending order."""

    data: bytes = b""

    def __bool__(self) -> bool:
        return bool(self.data)

    def __or__(self, other: "Removed") -> "Removed":
        return Removed(np.union1d(self._table, other._table).tobytes())

    def __sub__(self, other: "Removed") -> "Removed":
        return Removed(np.setdiff1d(self._table, other._table).tobytes())

    @classmethod
    def of(cls, keys: Iterable[str]) -> "Removed":
        return cls(np.unique(_hashes(keys)).tobytes())

    def has_each(self, keys: Iterable[str]) -> np.ndarray:
        """Returns a bool for each key, which says whether it is in the set."""
        table, hashes = self._table, _hashes(keys)
        is_there: np.ndarray = table.searchsorted(hashes) < table.searchsorted(hashes, "right")
        return is_there

    def has_any(self, *keys: str) -> bool:
        return bool(self.data) and bool(self.has_each(keys).any())

    def rows_among(self, columns: Mapping[str, Any], names: RecordNames) -> set[int]:
        """Returns the rows of a batch whose id or group was removed."""
        rows: set[int] = set()
        for kind, values_of in (("id", names.ids), ("group", names.groups)):
            if self.has_any(key(kind)):
                found = self.has_each(key(kind, value) for value in values_of(columns))
                rows.update(np.flatnonzero(found).tolist())
        return rows

    @property
    def _table(self) -> np.ndarray:
        return np.frombuffer(self.data, _HASH)


@functools.lru_cache(1)
def load(path: str | None) -> Removed:
    """Returns the set that the launcher has put into staging, or an empty one without a path."""
    return Removed(storage.read(path)) if path else Removed()


def _hashes(keys: Iterable[str]) -> np.ndarray:
    digests = (hashlib.sha256(text.encode(errors="surrogateescape")).digest() for text in keys)
    return np.fromiter((digest[: _HASH.itemsize] for digest in digests), _HASH)
