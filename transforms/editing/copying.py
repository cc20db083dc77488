"""Copies the serialized records of published shards, byte for byte, into new shards in staging."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from schemas.errors import JobError
from shardmill import storage
from shardmill.commands.index_check import labels_of
from shardmill.errors import DataLossError
from shardmill.format import file_names, index, provenance
from shardmill.format.features import Feature
from shardmill.format.hashing import HashedFile
from shardmill.format.index import IndexFile
from shardmill.format.records import PROTOBUF_LIMIT, read_records
from shardmill.reading.slices import Slice, read_slice
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.write.shard_file import ShardFile

_BATCH_BYTES = 2 << 20
_SECONDS_BETWEEN_STOP_CHECKS = 1


@dataclasses.dataclass(frozen=True)
class PublishedShard:
    """A shard of a data set, from which a task reads. Damage is raised as a `JobError`.

    Attributes:
        folder: The data set's folder or URL.
        entry: The shard's entry in the manifest, from `provenance.splits_with_runs`.
    """

    folder: str
    entry: dict[str, Any]

    @property
    def path(self) -> str:
        return storage.join(self.folder, self.entry["path"])

    def runs(self) -> np.ndarray:
        """Returns the run of each record, counted from 0, as int32 [records]."""
        with _reporting_damage():
            return provenance.record_runs(self.folder, self.entry)

    def records(self) -> Iterator[bytes]:
        """Yields all records, and then raises an error if the shard differs from its entry."""
        size, expected, count = self.entry["num_bytes"], self.entry["num_records"], 0
        with _reporting_damage(), storage.open_read(self.path, size) as file:
            hashed = HashedFile(file)
            stream = hashed.buffered()
            for record in read_records(stream, self.path, max_record_size=PROTOBUF_LIMIT):
                count += 1
                if count <= expected:
                    yield record.data
            if fault := next(hashed.faults(self.path, size, self.entry["sha256"]), None):
                raise JobError(f"{fault}. Nothing was changed.")
            if count != expected:
                cause = f"{count:,} records, and the manifest says {expected:,}"
                raise DataLossError(self.path, cause)

    def records_between(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields the records from `start` up to `stop`. Only their own checksums are checked."""
        listed = self.entry.get("index")
        file = listed and IndexFile(
            storage.join(self.folder, listed["path"]), listed["num_bytes"], listed["sha256"]
        )
        total, size = self.entry["num_records"], self.entry["num_bytes"]
        with _reporting_damage():
            yield from read_slice(Slice(self.path, start, stop, total, size, file))


@contextlib.contextmanager
def _reporting_damage() -> Iterator[None]:
    """Turns damage into a `JobError`, which is the kind of error that reaches the launcher."""
    try:
        yield
    except DataLossError as error:
        raise JobError(f"{str(error).removesuffix('.')}. Nothing was changed.") from None


@dataclasses.dataclass(frozen=True)
class CopiedShard:
    """A finished shard in staging, with its index and the runs of its records.

    Attributes:
        staged: Its path, relative to the staging folder. The paths of `index` and `runs` are
            relative to that folder too.
        run: The run that wrote all of its records, or None if they are of several runs.
        runs: The file of run numbers, if `run` is None.
    """

    staged: str
    num_records: int
    num_bytes: int
    sha256: str
    index: IndexFile
    run: int | None
    runs: IndexFile | None

    def published_as(self, path: str, staging: Staging) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the shard's entry in the manifest, and the staged path of each file by its name.

        Args:
            path: The shard's new name, relative to the data set's folder.
        """
        listed = self.index._replace(path=file_names.index_of(path))
        staged = {path: self.staged, listed.path: self.index.path}
        entry: dict[str, Any] = {
            "path": path,
            "num_records": self.num_records,
            "num_bytes": self.num_bytes,
            "sha256": self.sha256,
            "index": listed._asdict(),
        }
        if self.runs:
            entry["runs"] = self.runs._replace(path=provenance.runs_file_of(path))._asdict()
            staged[entry["runs"]["path"]] = self.runs.path
        else:
            entry["run"] = self.run
        return entry, {name: staging.locate(relative) for name, relative in staged.items()}


def copy_records(
    staging: Staging,
    records: Iterable[bytes],
    runs: np.ndarray,
    compression: str,
    label: Feature | None,
) -> CopiedShard:
    """Writes records into a new shard in staging. It holds only a few megabytes of them at once.

    Args:
        records: The serialized records. There must be at least one.
        runs: The run of each of these records, counted from 0.
        compression: The data set's `--compression`.
        label: The feature that the index lists, as `index.listed_label` gives it.
    """
    staged, labels, last_check = staging.new_name("shards"), [], time.monotonic()
    with storage.create(staging.locate(staged)) as file:
        shard = ShardFile(file, compression)
        for batch in batched(records):
            if time.monotonic() - last_check > _SECONDS_BETWEEN_STOP_CHECKS:
                RunControl(staging).raise_if_stopped()  # a shard may take minutes
                last_check = time.monotonic()
            shard.write(batch)
            if label:
                labels.append(_labels(batch, label))
        sha256 = shard.finish()
    assert shard.num_records == len(runs) > 0

    def write_beside(ending: str, data: bytes) -> IndexFile:
        storage.write(staging.locate(staged + ending), data)
        return IndexFile.of(staged, data)._replace(path=staged + ending)

    index_file = write_beside(".index", index.to_bytes(shard.blocks(), labels))
    run = int(runs[0]) if (runs == runs[0]).all() else None
    runs_file = write_beside(".runs", provenance.to_bytes(runs)) if run is None else None
    return CopiedShard(staged, len(runs), shard.num_bytes, sha256, index_file, run, runs_file)


def batched(records: Iterable[bytes]) -> Iterator[list[bytes]]:
    """Yields the records in lists of a few megabytes."""
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += len(record)
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _labels(records: list[bytes], label: Feature) -> index.Labels:
    try:
        return labels_of(records, label)
    except ValueError as error:
        cause = f"a record does not fit the manifest: {error}"
        raise JobError(f"{cause}. Nothing was changed. `shardmill verify` says more.") from None
