"""Fingerprints of files, ids and groups, from which `FindRepeats` finds duplicates and leaks.

Fingerprints are staged as sorted chunks, like records. Their sort key is a hash of their kind and
their value, so the fingerprints of one file, id or group end up next to each other.
"""

import uuid
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from shardmill import storage
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.staging import chunks
from transforms.staging.folder import Staging


class Fingerprint(NamedTuple):
    """A note that a file's content, a record's id or a group occurs in a split.

    Attributes:
        kind: `file`, `id` or `group`.
        value: The digest of the file's content, the id, or the group's name.
        file: The input file in which it was found.
        split: The split that its records went to, or an empty string if that is not known.
    """

    kind: str
    value: str
    file: str
    split: str


FEATURES = {name: Feature(name, "string") for name in Fingerprint._fields}


def as_columns(prints: Sequence[Fingerprint]) -> cols.Columns:
    """Returns at least one fingerprint as columns of bytes, sorted by the column `chunks.KEY`."""
    columns = {
        name: cols.as_column(feature, values)
        for (name, feature), values in zip(FEATURES.items(), zip(*prints))
    }
    keys = map(xxhash.xxh3_64_intdigest, columns["kind"] + b"\0" + columns["value"])
    return chunks.in_key_order(FEATURES, [columns | {chunks.KEY: np.fromiter(keys, np.uint64)}])


def write(staging: Staging, stem: str, prints: Sequence[Fingerprint]) -> list[chunks.SortedChunk]:
    """Stages fingerprints as one chunk, and returns a list that has that chunk or is empty.

    Args:
        stem: The start of the new file's path, relative to the staging folder.
    """
    if not prints:
        return []
    path = f"{stem}-{uuid.uuid4().hex[:8]}.fingerprints"
    with storage.create(staging.locate(path)) as file:
        return [chunks.write_chunk(file, 0, path, "", FEATURES, as_columns(prints))]


def texts(values: Iterable[object]) -> list[str]:
    """Returns bytes or numbers as strings. Bytes that are not UTF-8 are escaped, and not lost."""
    return [v.decode(errors="surrogateescape") if isinstance(v, bytes) else str(v) for v in values]
