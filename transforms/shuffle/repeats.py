"""Find files, ids and groups that a data set has twice, or on both sides of training.

Each task takes one range of fingerprints from this run's staged runs and from the lists that
earlier runs have published, so memory does not depend on the size of the data set.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from schemas.errors import REBUILD_CAUTION, JobError, first_few
from schemas.warnings import DataWarning, Findings
from shardmill import storage
from shardmill.format.split_patterns import is_training
from transforms import columns as cols
from transforms.decode import fingerprints
from transforms.decode.fingerprints import FEATURES, Fingerprint
from transforms.shuffle.merging import Merged
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import Stage, Task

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

    @classmethod
    def of(cls, path: str, data: bytes, buckets: tuple[int, int]) -> "FingerprintList":
        return cls(path, len(data), hashlib.sha256(data).hexdigest(), buckets)


@dataclasses.dataclass(frozen=True)
class Repeats:
    """What involves this run's records, and this run's fingerprints for later runs."""

    findings: Findings
    lists: list[FingerprintList]


@dataclasses.dataclass(frozen=True)
class Compared(Merged):
    """The state of a run once its fingerprints have been compared with each other."""

    repeats: StagedValue[Repeats]


@dataclasses.dataclass(frozen=True)
class FindRepeats(Stage[Merged, Compared]):
    """Takes a `Merged` run and gives a `Compared` one.

    Attributes:
        earlier: The fingerprints of the data set that the run appends to.
    """

    staging: Staging
    earlier: StagedValue[list[FingerprintList]]
    task_noun = "searches for duplicates"

    def list_tasks(self, state: Merged) -> list[Task]:
        """Each task's work is a range of buckets, as `(start, stop)`."""
        total = sum(chunk.num_records for chunk in state.tally.load().fingerprints)
        count = min(math.ceil(total / _TASK_RECORDS), chunks.NUM_BUCKETS)
        if not count:
            return []
        bounds = [chunks.NUM_BUCKETS * index // count for index in range(count + 1)]
        size = sum(chunk.num_bytes for chunk in state.tally.load().fingerprints)
        size += sum(listed.num_bytes for listed in self.earlier.load())
        return [Task(str(pair[0]), size // count, pair) for pair in itertools.pairwise(bounds)]

    def run_task(self, state: Merged, work: tuple[int, int]) -> Repeats:
        staged, findings = state.tally.load().fingerprints, Findings()
        new = next(chunks.read_sorted(self.staging.root, staged, FEATURES, work), None)
        if new is None:
            return Repeats(findings, [])
        start, stop = work
        old = [
            _read_matching(listed, new[chunks.KEY])
            for listed in self.earlier.load()
            if listed.buckets[0] < stop and listed.buckets[1] > start
        ]
        for before, now in _shared_values(old, new):
            _warn_of_repeats(before, now, findings)
        data, path = encode_list(new), self.staging.locate(self.staging.new_name("fingerprints"))
        storage.write(path, data)
        return Repeats(findings, [FingerprintList.of(path, data, work)])

    def combine(self, state: Merged, results: list[Repeats]) -> Compared:
        repeats = Repeats(Findings(), [])
        for result in results:
            repeats.findings.update(result.findings)
            repeats.lists.extend(result.lists)
        staged = stage_value(self.staging, "repeats", repeats, Repeats)
        return Compared(**vars(state), repeats=staged)


def encode_list(columns: cols.Columns) -> bytes:
    """Returns sorted fingerprints as the Arrow file that is published for later runs."""
    texts = {name: pa.array(columns[name], pa.binary()) for name in FEATURES}
    table = pa.table({"key": columns[chunks.KEY], **texts})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_file(sink, table.schema, options=options) as writer:
        writer.write_table(table, _TASK_RECORDS)
    return bytes(sink.getvalue().to_pybytes())


def _read_matching(listed: FingerprintList, keys: np.ndarray) -> cols.Columns:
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


def _shared_values(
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


def _warn_of_repeats(before: list[Fingerprint], now: list[Fingerprint], findings: Findings) -> None:
    both, (kind, value, _, _) = before + now, now[0]

    def warn(code: str, count: int, places: set[str]) -> None:
        listed = first_few(sorted(places), limit=3)
        place = f"({listed})" if kind == "file" else f"{value} ({listed})"
        message = f"{_MESSAGES[code, kind]}, and rebuild with --overwrite. {REBUILD_CAUTION}"
        findings.add(DataWarning(code, message, count), place, kind)

    copies = _count_copies(both) - max(_count_copies(before), 1)
    if kind != "group" and copies > 0:
        warn("duplicates", copies, {found.file for found in both})
    # One file's records may be divided between the sides on purpose.
    if _is_on_both_sides(both) and not _is_on_both_sides(before) and (kind != "file" or copies > 0):
        warn("leak", 1, {f.file if kind == "file" else f.split for f in both})


def _count_copies(prints: list[Fingerprint]) -> int:
    """A file has a fingerprint for each of its splits."""
    is_file = prints and prints[0].kind == "file"
    return len({found.file for found in prints}) if is_file else len(prints)


def _is_on_both_sides(prints: list[Fingerprint]) -> bool:
    return len({is_training(split) for split in {found.split for found in prints} if split}) == 2
