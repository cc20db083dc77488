"""The write stage: each split is cut into shards, and each shard is one task."""

import math
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from transforms.analyze.analysis import Analysis
from transforms.decode.stage import METRICS_NAMESPACE
from transforms.shuffle.merging import Merged
from transforms.staging.control import Mailbox, Marks, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import SpreadTasks, check_each_once
from transforms.write.half_precision import size_ratio
from transforms.write.shard_writer import ShardTask, ShardWriter
from transforms.write.written import Receipt, ShardSettings, Written


class WriteShards(beam.PTransform):
    """One `Merged` and one `Analysis`, as a pair of collections, to one `Written`."""

    def __init__(self, staging: Staging, settings: ShardSettings) -> None:
        super().__init__()
        self._staging = staging
        self._settings = settings

    def expand(self, inputs: Any) -> beam.PCollection:
        merged = inputs[0]
        sides = [beam.pvalue.AsSingleton(value) for value in inputs]
        receipts = (
            merged
            | "Tasks" >> SpreadTasks(_begin, self._staging, self._settings)
            | "Run" >> beam.ParDo(_WriteShard(self._staging, self._settings), *sides)
        )
        arguments = (sides[1], beam.pvalue.AsList(receipts), self._staging, self._settings)
        return merged | beam.Map(_written, *arguments)


def _begin(merged: Merged, staging: Staging, settings: ShardSettings) -> list[ShardTask]:
    StopFlag(staging).check()
    tasks = shard_tasks(merged, staging, settings)
    Marks(staging, "write").begin(sum(task.weight for task in tasks))
    return sorted(tasks, key=lambda task: -task.weight)


def shard_tasks(merged: Merged, staging: Staging, settings: ShardSettings) -> list[ShardTask]:
    is_compressed = settings.compression == "gzip"
    ending = ".tfrecord.gz" if is_compressed else ".tfrecord"
    tasks = []
    for name, split in merged.decoded.splits.items():
        records, size = split.num_records, split.num_bytes
        compressed = sum(run.compressed_bytes for run in split.runs)
        ratio = 1 if settings.count else size_ratio(merged.decoded, name, staging, settings)
        count = settings.count_for(
            records, math.ceil((compressed if is_compressed else size) * ratio)
        )
        for index in range(count):
            path = f"{name}/{settings.name}-{index:05d}-of-{count:05d}{ending}"
            start, stop = index * records // count, (index + 1) * records // count
            tasks.append(ShardTask(name, path, start, stop, size // count))
    return tasks


class _WriteShard(beam.DoFn):
    def __init__(self, staging: Staging, settings: ShardSettings) -> None:
        self._staging = staging
        self._settings = settings
        self._writer: ShardWriter | None = None  # kept, because it loads the transform

    def process(self, task: Any, merged: Merged, analysis: Analysis) -> Iterator[Receipt]:
        if self._writer is None:
            self._writer = ShardWriter(merged, analysis, self._staging, self._settings)
        with Mailbox(self._staging).reporting_errors():
            receipt = self._writer.write(task)
        Metrics.counter(METRICS_NAMESPACE, "records_written").inc(receipt.num_records)
        Metrics.counter(METRICS_NAMESPACE, "bytes_written").inc(receipt.num_bytes)
        yield receipt


def _written(
    merged: Merged,
    analysis: Analysis,
    receipts: list[Receipt],
    staging: Staging,
    settings: ShardSettings,
) -> Written:
    StopFlag(staging).check()
    planned = (task.path for task in shard_tasks(merged, staging, settings))
    with Mailbox(staging).reporting_errors():
        check_each_once(planned, (receipt.path for receipt in receipts), "shards")
    in_order = sorted(receipts, key=lambda receipt: receipt.path)
    Marks(staging, "write").end()
    return Written(
        merged.decoded, analysis, stage_value(staging, "receipts", in_order, list[Receipt])
    )
