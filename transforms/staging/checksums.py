"""Checksums of what is staged. It is not flushed, and may lie for days before a run resumes."""

from typing import Any

import xxhash

from schemas.errors import JobError

_SEAL_BYTES = 17


class DamagedStagingError(JobError):
    def __init__(self, path: str) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return (
            f"{self.args[0]}: this staged file is damaged, so nothing is published. Check the "
            "disk. The same command does that part of the work again."
        )


def checksum(data: Any) -> int:
    return xxhash.xxh3_64_intdigest(data)


def check(data: Any, expected: int, path: str) -> None:
    if checksum(data) != expected:
        raise DamagedStagingError(path)


def sealed(data: bytes) -> bytes:
    """With a last line that holds the checksum."""
    return b"%b\n%016x" % (data, checksum(data))


def unsealed(content: bytes, path: str) -> bytes:
    data = content[:-_SEAL_BYTES]
    if sealed(data) != content:
        raise DamagedStagingError(path)
    return data
