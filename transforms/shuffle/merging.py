"""A second round of sorting, for splits with very many runs.

A shard's writer reads a piece of every run. With thousands of runs the pieces get tiny and their
number explodes, so groups of runs are first merged, one range of keys at a time.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import apache_beam as beam

from transforms.decode.decoded import Decoded
from transforms.io import storage
from transforms.staging import runs
from transforms.staging.folder import Staging
from transforms.staging.stored import Stored, store
from transforms.tasks import SpreadTasks

MAX_RUNS = 256  # a split with more has them merged


@dataclasses.dataclass(frozen=True)
class Merged:
    """`merged_runs` has the splits that needed merging."""

    decoded: Decoded
    merged_runs: Stored[dict[str, list[runs.Run]]]

    def runs_of(self, split: str) -> list[runs.Run]:
        return self.merged_runs.load().get(split, self.decoded.splits[split].runs)


class MergeTask(NamedTuple):
    decoded: Decoded
    split: str
    first_run: int
    num_runs: int
    start: int  # buckets
    stop: int


class MergeRuns(beam.PTransform):
    """One `Decoded` to one `Merged`."""

    def __init__(self, staging: Staging) -> None:
        super().__init__()
        self._staging = staging

    def expand(self, decoded: beam.PCollection) -> beam.PCollection:
        results = decoded | "Tasks" >> SpreadTasks(merge_tasks) | beam.FlatMap(merge, self._staging)
        return decoded | beam.Map(collected, beam.pvalue.AsList(results), self._staging)


def merge_tasks(decoded: Decoded) -> Iterator[MergeTask]:
    for name, split in decoded.splits.items():
        if len(split.runs) <= MAX_RUNS:
            continue
        group = math.isqrt(len(split.runs)) + 1
        for first in range(0, len(split.runs), group):
            size = sum(run.num_bytes for run in split.runs[first : first + group])
            step = math.ceil(runs.NUM_BUCKETS / math.ceil(size / runs.CHUNK_BYTES))
            for start in range(0, runs.NUM_BUCKETS, step):
                yield MergeTask(decoded, name, first, group, start, start + step)


def merge(task: MergeTask, staging: Staging) -> Iterator[tuple[str, runs.Run]]:
    group = task.decoded.splits[task.split].runs[task.first_run : task.first_run + task.num_runs]
    features = task.decoded.staged_features(task.split)
    for columns in runs.read_sorted(staging.root, group, features, [task.start, task.stop]):
        path = staging.new_name("merged")
        with storage.create(staging.locate(path)) as file:
            run = runs.write_run(file, 0, path, group[0].order, features, columns)
        yield task.split, run


def collected(decoded: Decoded, results: list[tuple[str, runs.Run]], staging: Staging) -> Merged:
    by_split: dict[str, list[runs.Run]] = {}
    for split, run in results:
        by_split.setdefault(split, []).append(run)
    return Merged(decoded, store(staging, "merged", by_split, dict[str, list[runs.Run]]))
