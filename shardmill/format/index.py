"""A shard's index: where its blocks start, and each record's labels.

A block is a run of whole records. In a GZIP shard all but the last end with a full flush, so each
inflates by itself, and the shard is still one ordinary GZIP member.
"""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from shardmill import storage
from shardmill.errors import DataLossError
from shardmill.format import file_names
from shardmill.format.features import Feature, label_among

_MAGIC = b"shardmill index 1\n"
_NUMBER = np.dtype("<i8")


class IndexFile(NamedTuple):
    """An index as the manifest lists it."""

    path: str
    num_bytes: int
    sha256: str

    @classmethod
    def of(cls, shard: str, data: bytes) -> "IndexFile":
        return cls(file_names.index_of(shard), len(data), hashlib.sha256(data).hexdigest())


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Each array has an entry for the start of every block, and one for the end of the last.

    Attributes:
        records: The number of records before that point.
        offsets: Its place in the file.
        plain_offsets: Its place in the uncompressed records.
    """

    records: np.ndarray
    offsets: np.ndarray
    plain_offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Labels:
    """How many labels each record has, and all of them in a row."""

    counts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, column: Any, label: Feature) -> "Labels":
        """Of some records, with a row for each."""
        if not label.varies:
            return cls(np.ones(len(column), np.int64), np.asarray(column, np.int64))
        return cls(np.array(list(map(len, column))), np.concatenate(column).astype(np.int64))


def lists_labels(label: Feature | None) -> bool:
    """Whether an index has this label: one for a record, or a list. It has no map of them."""
    if label is None or label.encoding != "list":
        return False
    return label.shape == () or (label.varies and label.axes != ("time",))


def listed_label(features: Mapping[str, Feature]) -> Feature | None:
    """The label that the index of a shard with these features has, if any."""
    return label if lists_labels(label := label_among(features)) else None


def to_bytes(blocks: Blocks, labels: Sequence[Labels]) -> bytes:
    """`labels` are those of all records in turn, or none."""
    steps = [np.diff(array, prepend=0) for array in dataclasses.astuple(blocks)]
    listed = [
        *(some.counts for some in labels),
        *(some.values for some in labels),
    ]
    head = [len(blocks.records), sum(len(some.counts) for some in labels)]
    numbers = np.concatenate([head, *steps, *listed]).astype(_NUMBER)
    return _MAGIC + bytes(isal_zlib.compress(numbers.tobytes(), 1))


def read_index(file: IndexFile) -> tuple[Blocks, Labels | None]:
    """`file` has the whole path. Raises `DataLossError` unless it is what the manifest lists."""
    remedy = "`shardmill index` writes it anew"
    try:
        data = storage.read(file.path)
    except FileNotFoundError:
        raise DataLossError(file.path, f"this index is missing; {remedy}") from None
    if hashlib.sha256(data).hexdigest() != file.sha256 or not data.startswith(_MAGIC):
        raise DataLossError(file.path, f"this index is not the one in the manifest; {remedy}")
    numbers = np.frombuffer(isal_zlib.decompress(data[len(_MAGIC) :]), _NUMBER)
    points, labelled = numbers[:2]
    steps, counts, values = np.split(numbers[2:], [3 * points, 3 * points + labelled])
    blocks = Blocks(*np.cumsum(steps.reshape(3, points), axis=1))
    return blocks, Labels(counts, values) if labelled else None
