"""Reads and writes a shard's index, which lists where its blocks start and each record's labels.

A block is a sequence of whole records. In a GZIP shard, every block but the last ends with a full
flush. Each block can therefore be inflated by itself, while the shard is still one ordinary GZIP
member.
"""

import dataclasses
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill import storage
from shardmill.errors import DataLossError
from shardmill.format import file_names
from shardmill.format.features import Feature, label_among

_MAGIC = b"shardmill index 1\n"
_NUMBER = np.dtype("<i8")


class IndexFile(NamedTuple):
    """The path, size and hash of an index file, as the manifest lists them."""

    path: str
    num_bytes: int
    sha256: str

    @classmethod
    def of(cls, shard: str, data: bytes) -> "IndexFile":
        """Returns the entry for the index `data` of the shard with the relative path `shard`."""
        return cls(file_names.index_of(shard), len(data), hashlib.sha256(data).hexdigest())


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The boundaries of a shard's blocks.

    Each array is int64 [blocks + 1]. It has an entry for the start of every block, and one for the
    end of the last block.

    Attributes:
        records: The number of records before the boundary.
        offsets: The boundary's byte offset in the file.
        plain_offsets: The boundary's byte offset in the uncompressed records.
    """

    records: np.ndarray
    offsets: np.ndarray
    plain_offsets: np.ndarray


@dataclasses.dataclass(frozen=True)
class Labels:
    """The labels of consecutive records.

    Attributes:
        counts: The number of labels that each record has, as int64 [records].
        values: The labels of all records, one record after another, as int64 [sum of counts].
    """

    counts: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, column: Any, label: Feature) -> "Labels":
        """Returns the labels in `column`, which has the value of `label` for each record."""
        if not label.varies:
            return cls(np.ones(len(column), np.int64), np.asarray(column, np.int64))
        return cls(np.array(list(map(len, column))), np.concatenate(column).astype(np.int64))


def lists_labels(label: Feature | None) -> bool:
    """Returns whether an index stores this label feature.

    An index stores one label for each record, or a list of labels for each record. It does not
    store labels for each pixel or for each time step.
    """
    if label is None or label.encoding != "list":
        return False
    return label.shape == () or (label.varies and label.axes != ("time",))


def listed_label(features: Mapping[str, Feature]) -> Feature | None:
    """Returns the label feature if a record has one label or a list of them, and else None."""
    label = label_among(features)
    return label if lists_labels(label) else None


def to_bytes(blocks: Blocks, labels: Sequence[Labels]) -> bytes:
    """Returns the content of an index file.

    The file is a line that names the format, followed by compressed int64 numbers. These are the
    numbers of boundaries and of labelled records, the arrays of `blocks` as differences, all counts
    of labels, and all labels.

    Args:
        blocks: The boundaries of the shard's blocks.
        labels: The labels of all of the shard's records, batch by batch. The sequence is empty if
            the index stores no labels.
    """
    steps = [np.diff(array, prepend=0) for array in dataclasses.astuple(blocks)]
    counts = [batch.counts for batch in labels]
    values = [batch.values for batch in labels]
    head = [len(blocks.records), sum(map(len, counts))]
    numbers = np.concatenate([head, *steps, *counts, *values]).astype(_NUMBER)
    return _MAGIC + zlib.compress(numbers.tobytes(), 1)  # ISA-L's bytes can vary


def read_index(file: IndexFile) -> tuple[Blocks, Labels | None]:
    """Returns a shard's block boundaries, and its labels if the index stores any.

    Args:
        file: The index with its full path, as `Manifest.index_of` returns it.

    Raises:
        DataLossError: The file is missing, or is not the file that the manifest lists.
    """
    remedy = "Run `shardmill index` to write it again."
    try:
        data = storage.read(file.path)
    except FileNotFoundError:
        cause = (
            "this index is missing. If the data set was changed while it was being read, open it "
            "again. Otherwise, run `shardmill index` to write the index again."
        )
        raise DataLossError(file.path, cause) from None
    if hashlib.sha256(data).hexdigest() != file.sha256 or not data.startswith(_MAGIC):
        raise DataLossError(file.path, f"this index is not the one in the manifest. {remedy}")
    numbers = np.frombuffer(zlib.decompress(data[len(_MAGIC) :]), _NUMBER)
    points, labelled = numbers[:2]
    steps, counts, values = np.split(numbers[2:], [3 * points, 3 * points + labelled])
    blocks = Blocks(*np.cumsum(steps.reshape(3, points), axis=1))
    return blocks, Labels(counts, values) if labelled else None
