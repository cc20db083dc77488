"""The staging folder, where a run keeps its work until it publishes, and its checksums.

    units/        The sorted chunks and the counts of each finished unit. A later run reuses them.
    <attempt>/    Everything else of one run: its plan, its progress, the transform and the shards.

Staged files are not flushed to disk, and may lie for days before a run resumes. So each has a
checksum, which is checked whenever it is read.
"""

import dataclasses
import uuid
from typing import Any

import xxhash

from schemas.errors import JobError
from shardmill.storage import join

UNITS = "units"
_CHECKSUM_LINE_BYTES = 17


@dataclasses.dataclass(frozen=True)
class Staging:
    """The paths in the staging folder that belong to one run. Making this object writes nothing.

    Attributes:
        root: The path of the staging folder.
        attempt: A random id of the run, which names its own subfolder.
    """

    root: str
    attempt: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])

    def locate(self, relative: str) -> str:
        """Returns the whole path of a name that is relative to the staging folder."""
        return join(self.root, relative)

    def path(self, name: str) -> str:
        """Returns the whole path of a name in this run's own subfolder."""
        return join(self.root, self.attempt, name)

    def new_name(self, kind: str) -> str:
        """Returns a relative path that nothing else writes to, not even a retry of this task."""
        return f"{self.attempt}/{kind}/{uuid.uuid4().hex}"

    def unit_commit(self, unit_id: str) -> str:
        """Returns the path of the file that marks a unit as finished and lists its other files."""
        return join(self.root, UNITS, f"{unit_id}.json")

    def new_unit_stem(self, unit_id: str) -> str:
        """Returns the start of the relative paths of the files that one try of a unit writes."""
        return f"{UNITS}/{unit_id}-{uuid.uuid4().hex[:8]}"


class DamagedStagingError(JobError):
    """A staged file does not match its checksum."""

    def __init__(self, path: str) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: this staged file is damaged, so nothing is published. Check the "
            "disk. The same command does that part of the work again."
        )


def checksum(data: Any) -> int:
    """Returns the 64-bit checksum of bytes or of any other buffer."""
    return xxhash.xxh3_64_intdigest(data)


def verify_checksum(data: Any, expected: int, path: str) -> None:
    """Raises `DamagedStagingError` for `path` unless the data has the expected checksum."""
    if checksum(data) != expected:
        raise DamagedStagingError(path)


def append_checksum(data: bytes) -> bytes:
    """Returns the data with one more line, which holds its checksum."""
    return b"%b\n%016x" % (data, checksum(data))


def strip_checksum(content: bytes, path: str) -> bytes:
    """Undoes `append_checksum`, or raises `DamagedStagingError` for `path`."""
    data = content[:-_CHECKSUM_LINE_BYTES]
    if append_checksum(data) != content:
        raise DamagedStagingError(path)
    return data
