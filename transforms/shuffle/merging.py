"""A second round of sorting, for splits with very many runs.

A shard's writer reads a piece of every run. With thousands of runs the pieces get tiny and their
number explodes, so groups of runs are first merged, one range of keys at a time.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import apache_beam as beam

from transforms.decode.tally import Decoded
from transforms.io import storage
from transforms.staging import chunks
from transforms.staging.control import Mailbox, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import SpreadTasks, check_each_once

MAX_CHUNKS = 256  # a split with more has them merged


@dataclasses.dataclass(frozen=True)
class Merged:
    """`merged_runs` has the splits that needed merging."""

    decoded: Decoded
    merged_runs: StagedValue[dict[str, list[chunks.SortedChunk]]]

    def runs_of(self, split: str) -> list[chunks.SortedChunk]:
        return self.merged_runs.load().get(split, self.decoded.splits[split].runs)


class MergeTask(NamedTuple):
    decoded: Decoded
    split: str
    first_run: int
    num_runs: int
    start: int  # buckets
    stop: int


@dataclasses.dataclass(frozen=True)
class MergeResult:
    split: str
    first_run: int
    start: int
    merged: list[chunks.SortedChunk]


class MergeChunks(beam.PTransform):
    """One `Decoded` to one `Merged`. Without `may_merge`, it is known to have no tasks."""

    def __init__(self, staging: Staging, may_merge: bool = True) -> None:
        super().__init__()
        self._staging = staging
        self._may_merge = may_merge

    def expand(self, decoded: beam.PCollection) -> beam.PCollection:
        if not self._may_merge:
            return decoded | beam.Map(collected, [], self._staging)
        results = decoded | "Tasks" >> SpreadTasks(merge_tasks) | beam.Map(merge, self._staging)
        return decoded | beam.Map(collected, beam.pvalue.AsList(results), self._staging)


def merge_tasks(decoded: Decoded) -> Iterator[MergeTask]:
    for name, split in decoded.splits.items():
        if len(split.runs) <= MAX_CHUNKS:
            continue
        group = math.isqrt(len(split.runs)) + 1
        for first in range(0, len(split.runs), group):
            size = sum(run.num_bytes for run in split.runs[first : first + group])
            step = math.ceil(chunks.NUM_BUCKETS / math.ceil(size / chunks.CHUNK_BYTES))
            for start in range(0, chunks.NUM_BUCKETS, step):
                yield MergeTask(decoded, name, first, group, start, start + step)


def merge(task: MergeTask, staging: Staging) -> MergeResult:
    StopFlag(staging).check()
    group = task.decoded.splits[task.split].runs[task.first_run : task.first_run + task.num_runs]
    features = task.decoded.staged_features(task.split)
    merged = []
    with Mailbox(staging).reporting_errors():
        for columns in chunks.read_sorted(staging.root, group, features, [task.start, task.stop]):
            path = staging.new_name("merged")
            with storage.create(staging.locate(path)) as file:
                merged.append(chunks.write_chunk(file, 0, path, group[0].order, features, columns))
    return MergeResult(task.split, task.first_run, task.start, merged)


def collected(decoded: Decoded, results: list[MergeResult], staging: Staging) -> Merged:
    StopFlag(staging).check()
    planned = ((task.split, task.first_run, task.start) for task in merge_tasks(decoded))
    with Mailbox(staging).reporting_errors():
        check_each_once(planned, ((r.split, r.first_run, r.start) for r in results), "merges")
    by_split: dict[str, list[chunks.SortedChunk]] = {}
    for result in results:
        by_split.setdefault(result.split, []).extend(result.merged)
    return Merged(
        decoded, stage_value(staging, "merged", by_split, dict[str, list[chunks.SortedChunk]])
    )
