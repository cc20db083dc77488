"""Sparse members of a GNU tar, which store only a map of their regions and those regions' data."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Enough for a member at the size limit that changes between hole and data every 512 bytes.
MAX_MAP_BYTES = 16 << 20
PAX_MAP = b"GNU.sparse.map"


class SparseFile(NamedTuple):
    """
    Attributes:
        size: With the holes.
        regions: Each one's offset and length in turn. None if they precede the data, as text.
    """

    size: int
    regions: Sequence[int] | None


def from_pax(records: Mapping[bytes, bytes]) -> SparseFile | None:
    """For the formats 0.0, 0.1 and 1.0. Raises `ValueError` for any other, and for damage."""
    if not any(key.startswith(b"GNU.sparse.") for key in records):
        return None
    size = _decimal(records.get(b"GNU.sparse.realsize") or records.get(b"GNU.sparse.size", b""))
    version = records.get(b"GNU.sparse.major", b"0"), records.get(b"GNU.sparse.minor", b"0")
    if version == (b"1", b"0"):
        return SparseFile(size, None)
    if version[0] != b"0":
        raise ValueError("its format is none of 0.0, 0.1 and 1.0")
    listed = records.get(PAX_MAP)
    return SparseFile(size, [_decimal(text) for text in listed.split(b",")] if listed else [])


def expanded(file: SparseFile, stored: bytes) -> bytes:
    """The content, with zeros in the holes. Raises `ValueError` if the map does not fit."""
    regions, position = _leading_map(stored) if file.regions is None else (file.regions, 0)
    if len(regions) % 2 or position + sum(regions[1::2]) != len(stored):
        raise ValueError("its map does not fit its data")
    content, end = io.BytesIO(bytes(file.size)), 0
    for offset, length in zip(regions[::2], regions[1::2], strict=True):
        if offset < end or offset + length > file.size:
            raise ValueError("its regions overlap, or lie past its end")
        content.seek(offset)
        content.write(memoryview(stored)[position : position + length])
        position, end = position + length, offset + length
    return content.getvalue()


def _leading_map(stored: bytes) -> tuple[list[int], int]:
    """Format 1.0: a count, then a number a line, padded to a block. Also gives where that ends."""
    text = io.BytesIO(stored[:MAX_MAP_BYTES])
    numbers = (_decimal(line.removesuffix(b"\n")) for line in text)
    count = min(2 * next(numbers, 0), MAX_MAP_BYTES)
    regions = list(itertools.islice(numbers, count))
    if len(regions) < count:
        raise ValueError("its map is cut")
    return regions, text.tell() + -text.tell() % 512


def _decimal(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise ValueError("its size or its map holds something that is no number")
    return int(text)
