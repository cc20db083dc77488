"""The stage that finds duplicates and leaks, by comparing the fingerprints that decoding left.

A duplicate is a file or an id that the data set has twice. A leak is a file, an id or a group that
is both in a training split and in another split. Each task compares one range of buckets, from this
run's chunks and from the lists that earlier runs have published. So this run's fingerprints never
have to be in memory all at once.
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

_TASK_RECORDS = 200_000  # one task compares about this many of the run's fingerprints
_MESSAGES = {
    ("duplicates", "file"): "the same content is in the data set more than once. Remove the copies",
    ("duplicates", "id"): "the same id is in the data set more than once. Remove the copies",
    ("leak", "file"): "the same content is in training and in evaluation. Keep it on one side",
    ("leak", "id"): "the same id is in training and in evaluation. Keep it on one side",
    ("leak", "group"): "the same group is in training and in evaluation. Split by group",
}


@dataclasses.dataclass(frozen=True)
class FingerprintList:
    """An Arrow file of sorted fingerprints, which is published for later runs to compare with.

    Attributes:
        buckets: The range of buckets that the file covers, as `(start, stop)`.
    """

    path: str
    num_bytes: int
    sha256: str
    buckets: tuple[int, int]

    @classmethod
    def of(cls, path: str, data: bytes, buckets: tuple[int, int]) -> "FingerprintList":
        """Describes the file at `path`, whose content is `data`."""
        return cls(path, len(data), hashlib.sha256(data).hexdigest(), buckets)


@dataclasses.dataclass(frozen=True)
class Repeats:
    """The result of the search.

    Attributes:
        findings: The warnings about those duplicates and leaks that involve this run's records.
        lists: This run's fingerprints, ready to be published.
    """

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
        """Returns tasks whose work is a range of buckets, as `(start, stop)`."""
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
    """Reads an earlier run's list, and returns the fingerprints whose key is in sorted `keys`."""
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
    """Yields the earlier and the new fingerprints of each new value whose key occurs again."""
    all_keys = np.concatenate([columns[chunks.KEY] for columns in (*old, new)])
    keys, counts = np.unique(all_keys, return_counts=True)
    # Different values may have the same key, so the fingerprints are grouped by the value itself.
    by_value: dict[tuple[str, str], tuple[list[Fingerprint], list[Fingerprint]]] = {}
    for columns in (*old, new):
        shared = cols.take(columns, np.isin(columns[chunks.KEY], keys[counts > 1]))
        for found in map(Fingerprint, *(fingerprints.texts(shared[name]) for name in FEATURES)):
            before, now = by_value.setdefault((found.kind, found.value), ([], []))
            (now if columns is new else before).append(found)
    for before, now in by_value.values():
        if now:
            yield before, now


def _warn_of_repeats(before: list[Fingerprint], now: list[Fingerprint], findings: Findings) -> None:
    """Adds warnings for the duplicates and the leak that this run causes with one value.

    Args:
        before: The value's fingerprints from earlier runs, whose repeats were reported then.
        now: The value's fingerprints from this run.
    """
    both, kind, value = before + now, now[0].kind, now[0].value

    def warn(code: str, count: int, places: set[str]) -> None:
        listed = first_few(sorted(places), limit=3)
        place = f"({listed})" if kind == "file" else f"{value} ({listed})"
        message = f"{_MESSAGES[code, kind]}, and rebuild with --overwrite. {REBUILD_CAUTION}"
        findings.add(DataWarning(code, message, count), place, kind)

    copies = _count_copies(both) - max(_count_copies(before), 1)
    if kind != "group" and copies > 0:
        warn("duplicates", copies, {found.file for found in both})
    is_new_leak = _is_on_both_sides(both) and not _is_on_both_sides(before)
    # One file's records may be divided between the sides on purpose, so only a copy of it leaks.
    if is_new_leak and (kind != "file" or copies > 0):
        warn("leak", 1, {f.file if kind == "file" else f.split for f in both})


def _count_copies(prints: list[Fingerprint]) -> int:
    """Returns how often a value occurs. A file counts once, however many splits it is in."""
    is_file = prints and prints[0].kind == "file"
    return len({found.file for found in prints}) if is_file else len(prints)


def _is_on_both_sides(prints: list[Fingerprint]) -> bool:
    """Returns whether a value is both in a training split and in a split of another kind."""
    splits = {found.split for found in prints if found.split}
    return {is_training(split) for split in splits} == {True, False}
