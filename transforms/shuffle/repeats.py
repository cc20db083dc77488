"""Find files, ids and groups that a data set has twice, or on both sides of training.

Each task takes one range of fingerprints from this run's staged runs and from the lists that
earlier runs have published, so memory does not depend on the size of the data set.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa

from schemas.errors import REBUILD_CAUTION, JobError, first_few
from schemas.warnings import DataWarning, Findings
from shardmill.format.split_patterns import is_training
from transforms import columns as cols
from transforms.decode import fingerprints
from transforms.decode.fingerprints import FEATURES, Fingerprint
from transforms.decode.tally import Decoded
from transforms.io import storage
from transforms.staging import chunks
from transforms.staging.control import Mailbox, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import SpreadTasks, check_each_once

_TASK_RECORDS = 200_000
_MESSAGES = {
    ("duplicates", "file"): "the same content is in the data set more than once. Remove the copies",
    ("duplicates", "id"): "the same id is in the data set more than once. Remove the copies",
    ("leak", "file"): "the same content is in training and in evaluation. Keep it on one side",
    ("leak", "id"): "the same id is in training and in evaluation. Keep it on one side",
    ("leak", "group"): "the same group is in training and in evaluation. Split by group",
}


@dataclasses.dataclass(frozen=True)
class FingerprintList:
    """A file of fingerprints, from the first of `buckets` up to the second."""

    path: str
    num_bytes: int
    sha256: str
    buckets: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Repeats:
    """What involves this run's records, and this run's fingerprints for later runs."""

    findings: Findings
    lists: list[FingerprintList]


class RepeatsTask(NamedTuple):
    decoded: Decoded
    start: int  # buckets
    stop: int


class FindRepeats(beam.PTransform):
    """One `Decoded` to one `StagedValue[Repeats]`."""

    def __init__(self, staging: Staging, earlier: StagedValue[list[FingerprintList]]) -> None:
        super().__init__()
        self._staging = staging
        self._earlier = earlier

    def expand(self, decoded: beam.PCollection) -> beam.PCollection:
        tasks = decoded | "Tasks" >> SpreadTasks(repeats_tasks)
        parts = tasks | beam.Map(find_repeats, self._earlier, self._staging)
        return decoded | beam.Map(collected, beam.pvalue.AsList(parts), self._staging)


def repeats_tasks(decoded: Decoded) -> list[RepeatsTask]:
    total = sum(run.num_records for run in decoded.tally.load().fingerprints)
    count = min(math.ceil(total / _TASK_RECORDS), chunks.NUM_BUCKETS)
    bounds = [chunks.NUM_BUCKETS * index // max(count, 1) for index in range(count + 1)]
    return [RepeatsTask(decoded, start, stop) for start, stop in itertools.pairwise(bounds)]


def find_repeats(task: Any, earlier: Any, staging: Staging) -> Repeats:
    StopFlag(staging).check()
    own_runs, bounds = task.decoded.tally.load().fingerprints, (task.start, task.stop)
    findings = Findings()
    with Mailbox(staging).reporting_errors():
        new = next(chunks.read_sorted(staging.root, own_runs, FEATURES, bounds), None)
        if new is None:
            return Repeats(findings, [FingerprintList("", 0, "", bounds)])
        old = [
            _matching(listed, new[chunks.KEY])
            for listed in earlier.load()
            if listed.buckets[0] < task.stop and listed.buckets[1] > task.start
        ]
    for before, now in _collisions(old, new):
        _judge(before, now, findings)
    return Repeats(findings, [write_list(staging, new, bounds)])


def collected(decoded: Decoded, parts: list[Repeats], staging: Staging) -> object:
    """Gives a `StagedValue[Repeats]`, which Beam cannot make a type hint of."""
    StopFlag(staging).check()
    lists = sorted((listed for part in parts for listed in part.lists), key=lambda it: it.buckets)
    planned = ((task.start, task.stop) for task in repeats_tasks(decoded))
    with Mailbox(staging).reporting_errors():
        check_each_once(planned, (listed.buckets for listed in lists), "searches for duplicates")
    findings = Findings()
    for part in parts:
        findings.update(part.findings)
    return stage_value(
        staging, "repeats", Repeats(findings, [it for it in lists if it.path]), Repeats
    )


def write_list(
    staging: Staging, columns: cols.Columns, buckets: tuple[int, int]
) -> FingerprintList:
    texts = {name: pa.array(columns[name], pa.binary()) for name in FEATURES}
    table = pa.table({"key": columns[chunks.KEY], **texts})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table, _TASK_RECORDS)
    data, path = sink.getvalue().to_pybytes(), staging.locate(staging.new_name("fingerprints"))
    storage.write(path, data)
    return FingerprintList(path, len(data), hashlib.sha256(data).hexdigest(), buckets)


def _matching(listed: FingerprintList, keys: np.ndarray) -> cols.Columns:
    """An earlier run's fingerprints that have one of the sorted `keys`."""
    data = storage.read(listed.path)
    if hashlib.sha256(data).hexdigest() != listed.sha256:
        advice = f"Rebuild the data set with --force. {REBUILD_CAUTION}"
        raise JobError(f"{listed.path} is damaged. {advice}")
    table = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    theirs = table["key"].to_numpy()
    nearest = keys[np.minimum(np.searchsorted(keys, theirs), len(keys) - 1)]
    found = table.filter(nearest == theirs)
    columns = {name: cols.as_column(f, found[name].to_pylist()) for name, f in FEATURES.items()}
    return columns | {chunks.KEY: found["key"].to_numpy()}


def _collisions(
    old: Sequence[cols.Columns], new: cols.Columns
) -> Iterator[tuple[list[Fingerprint], list[Fingerprint]]]:
    """The earlier and the new fingerprints of each value that has several."""
    keys, counts = np.unique(
        np.concatenate([c[chunks.KEY] for c in (*old, new)]), return_counts=True
    )
    by_value: dict[tuple[str, str], tuple[list[Fingerprint], list[Fingerprint]]] = {}
    for columns in (*old, new):
        shared = cols.take(columns, np.isin(columns[chunks.KEY], keys[counts > 1]))
        for found in map(Fingerprint, *(fingerprints.texts(shared[name]) for name in FEATURES)):
            before, now = by_value.setdefault(found[:2], ([], []))
            (now if columns is new else before).append(found)
    yield from (pair for pair in by_value.values() if pair[1])


def _judge(before: list[Fingerprint], now: list[Fingerprint], findings: Findings) -> None:
    both, (kind, value, _, _) = before + now, now[0]

    def warn(code: str, count: int, places: set[str]) -> None:
        listed = first_few(sorted(places), limit=3)
        place = f"({listed})" if kind == "file" else f"{value} ({listed})"
        message = f"{_MESSAGES[code, kind]}, and rebuild with --overwrite. {REBUILD_CAUTION}"
        findings.add(DataWarning(code, message, count), place, kind)

    copies = _count(both) - max(_count(before), 1)
    if kind != "group" and copies > 0:
        warn("duplicates", copies, {found.file for found in both})
    # One file's records may be divided between the sides on purpose.
    if _is_on_both_sides(both) and not _is_on_both_sides(before) and (kind != "file" or copies > 0):
        warn("leak", 1, {f.file if kind == "file" else f.split for f in both})


def _count(prints: list[Fingerprint]) -> int:
    """A file has a fingerprint for each of its splits."""
    is_file = prints and prints[0].kind == "file"
    return len({found.file for found in prints}) if is_file else len(prints)


def _is_on_both_sides(prints: list[Fingerprint]) -> bool:
    return len({is_training(split) for split in {found.split for found in prints} if split}) == 2
