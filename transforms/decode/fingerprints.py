"""Fingerprints of files, ids and groups, staged as runs, so that equal ones meet when sorted."""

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
    """
    Attributes:
        kind: `file`, `id` or `group`.
        value: The digest of the file's content, the id, or the group's name.
        split: Empty where it is not known.
    """

    kind: str
    value: str
    file: str
    split: str


FEATURES = {name: Feature(name, "string") for name in Fingerprint._fields}


def as_columns(prints: Sequence[Fingerprint]) -> cols.Columns:
    """Sorted by key."""
    columns = {n: cols.as_column(FEATURES[n], values) for n, values in zip(FEATURES, zip(*prints))}
    keys = map(xxhash.xxh3_64_intdigest, columns["kind"] + b"\0" + columns["value"])
    return chunks.in_key_order(FEATURES, [columns | {chunks.KEY: np.fromiter(keys, np.uint64)}])


def write(staging: Staging, stem: str, prints: Sequence[Fingerprint]) -> list[chunks.SortedChunk]:
    """As a run in a file of its own, if there are any."""
    if not prints:
        return []
    path = f"{stem}-{uuid.uuid4().hex[:8]}.fingerprints"
    with storage.create(staging.locate(path)) as file:
        return [chunks.write_chunk(file, 0, path, "", FEATURES, as_columns(prints))]


def texts(values: Iterable[object]) -> list[str]:
    return [v.decode(errors="surrogateescape") if isinstance(v, bytes) else str(v) for v in values]
