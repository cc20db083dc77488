"""A second round of sorting, for splits with very many runs.

A shard's writer reads a piece of every run. With thousands of runs the pieces get tiny and their
number explodes, so groups of runs are first merged, one range of keys at a time.
"""

import functools
import math
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import apache_beam as beam

from shardmill.locations import join
from transforms.io import storage
from transforms.shuffle import runs
from transforms.tasks import RunTasks
from transforms.work import Work


class MergeTask(NamedTuple):
    split: str
    first_run: int
    num_runs: int
    start: int  # buckets
    stop: int


def merge_runs(work: Work) -> beam.PTransform:
    """Signal in, signal out; the result is what `runs_to_write` reads."""
    tasks = functools.partial(merge_tasks, work)
    return "Merge" >> RunTasks(tasks, beam.FlatMap(merge, work), work.path("merged.json"))


def merge_tasks(work: Work) -> Iterator[MergeTask]:
    for name, split in work.decoded.splits.items():
        if len(split.runs) <= work.max_runs:
            continue
        group = math.isqrt(len(split.runs)) + 1
        for first in range(0, len(split.runs), group):
            size = sum(run.num_bytes for run in split.runs[first : first + group])
            step = math.ceil(runs.NUM_BUCKETS / math.ceil(size / runs.CHUNK_BYTES))
            for start in range(0, runs.NUM_BUCKETS, step):
                yield MergeTask(name, first, group, start, start + step)


def merge(task: MergeTask, work: Work) -> Iterator[tuple[str, runs.Run]]:
    group = work.decoded.splits[task.split].runs[task.first_run :][: task.num_runs]
    features = work.staged_features(task.split)
    for columns in runs.read_sorted(work.staging, group, features, [task.start, task.stop]):
        path = f"{work.attempt}/merged/{uuid.uuid4().hex}.runs"
        with storage.create(join(work.staging, path)) as file:
            run = runs.write_run(file, 0, path, group[0].order, features, columns)
        yield task.split, run


def runs_to_write(work: Work) -> dict[str, list[runs.Run]]:
    """Each split's merged runs, or its own where it needed no merging."""
    merged: dict[str, list[runs.Run]] = {}
    for split, run in storage.read_json(work.path("merged.json")):
        merged.setdefault(split, []).append(runs.Run(*run))
    return {name: merged.get(name, split.runs) for name, split in work.decoded.splits.items()}
