"""The write stage: each shard gathers its share of the sorted records and transforms them."""

import collections
import functools
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
from apache_beam.metrics import Metrics

from schemas.errors import JobError
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.saved_transform import SavedTransform
from transforms.decode.stage import METRICS_NAMESPACE
from transforms.io import storage
from transforms.io.sources import digest
from transforms.shuffle import runs
from transforms.shuffle.merging import runs_to_write
from transforms.tasks import RunTasks
from transforms.work import Work
from transforms.write.example_encoder import encode_examples
from transforms.write.shard_file import ShardFile

_BATCH_BYTES = 2 << 20


class ShardTask(NamedTuple):
    """A shard holds the records that rank from `start` up to `stop` in their split's key order."""

    split: str
    path: str
    start: int
    stop: int
    weight: int


def write_shards(work: Work) -> beam.PTransform:
    """Signal in, signal out; the result is `written.json`, with a receipt for each shard."""
    tasks = functools.partial(shard_tasks, work)
    return "Write" >> RunTasks(tasks, beam.ParDo(_WriteShard(work)), work.path("written.json"))


def shard_tasks(work: Work) -> list[ShardTask]:
    ending = ".tfrecord.gz" if work.compression == "gzip" else ".tfrecord"
    tasks = []
    for name, split in work.decoded.splits.items():
        records, size = split.num_records, split.num_bytes
        compressed = sum(run.compressed_bytes for run in split.runs)
        count = work.shard_count(records, compressed if work.compression == "gzip" else size)
        for index in range(count):
            path = f"{name}/{work.shard_name}-{index:05d}-of-{count:05d}{ending}"
            start, stop = index * records // count, (index + 1) * records // count
            tasks.append(ShardTask(name, path, start, stop, size // count))
    return sorted(tasks, key=lambda task: -task.weight)


class _WriteShard(beam.DoFn):
    def __init__(self, work: Work) -> None:
        self._work = work

    def setup(self) -> None:
        self._writer = ShardWriter(self._work)

    def process(self, task: ShardTask) -> Iterator[dict[str, Any]]:
        receipt = self._writer.write(task)
        Metrics.counter(METRICS_NAMESPACE, "records_written").inc(receipt["num_records"])
        Metrics.counter(METRICS_NAMESPACE, "bytes_written").inc(receipt["num_bytes"])
        yield receipt


class ShardWriter:
    def __init__(self, work: Work) -> None:
        self._work = work

    def write(self, task: ShardTask) -> dict[str, Any]:
        """Writes one shard into staging, under this try's own name, and returns its receipt."""
        work = self._work
        features = work.schema.features(task.split) | work.decoded.splits[task.split].extra
        stored = {name: feature for name, feature in features.items() if feature.stored}
        staged = f"shards/{uuid.uuid4().hex}"
        ranges: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        with storage.create(work.path(staged)) as file:
            shard = ShardFile(file, work.compression)
            for columns in self._batches(task):
                shard.write(encode_examples(stored, self._finished(features, columns, ranges)))
            sha256 = shard.finish()
        work.mark("write", digest(task.path)[:20], task.weight)
        return {
            "split": task.split,
            "path": task.path,
            "staged": staged,
            "num_records": shard.num_records,
            "num_bytes": shard.num_bytes,
            "sha256": sha256,
            "ranges": dict(ranges),
        }

    def _batches(self, task: ShardTask) -> Iterator[cols.Columns]:
        split = self._work.decoded.splits[task.split]
        counts = np.zeros(runs.NUM_BUCKETS + 1, np.int64)
        counts[np.array(list(split.buckets)) + 1] = list(split.buckets.values())
        before = np.cumsum(counts)  # the records in the buckets before each one
        record_bytes = split.num_bytes / split.num_records
        ranks = np.arange(task.start, task.stop, max(1, int(runs.CHUNK_BYTES / record_bytes)))
        starts = np.unique(np.searchsorted(before, ranks, "right") - 1).tolist()
        bounds = [*starts, int(np.searchsorted(before, task.stop))]

        rank = int(before[bounds[0]])
        rows = max(1, int(_BATCH_BYTES / record_bytes))
        features = self._work.staged_features(task.split)
        for chunk in runs.read_sorted(self._work.staging, self._runs[task.split], features, bounds):
            count = len(chunk[runs.KEY])
            stop = min(task.stop - rank, count)
            for start in range(max(task.start - rank, 0), stop, rows):
                yield cols.take(chunk, slice(start, min(start + rows, stop)))
            rank += count

    def _finished(
        self,
        features: dict[str, Feature],
        columns: cols.Columns,
        ranges: dict[str, collections.Counter[str]],
    ) -> cols.Columns:
        analyzed = {name: feature for name, feature in features.items() if feature.analyzed}
        # Narrow integers are stored as they are, and the reader scales them.
        floats = [name for name, feature in analyzed.items() if feature.encoding != "raw"]
        if floats or (analyzed and self._work.frozen):
            values = self._transform(columns)
            if self._work.frozen:
                for name, feature in analyzed.items():
                    ranges[name].update(self._range_counts(feature, columns, values[name]))
            for name in floats:
                if not np.isfinite(cols.flat_values(values[name])).all():
                    cause = "the job's preprocessing_fn, or a value far outside the analyzed range"
                    self._work.fail(
                        JobError(f"{name} is NaN or infinite after the transform: {cause}.")
                    )
            columns = columns | {name: values[name] for name in floats}
        for name, feature in features.items():
            if feature.label and self._class_indices:
                indices = self._class_indices
                rows = [
                    [indices[n] for n in r] if feature.varies else indices[r] for r in columns[name]
                ]
                columns = columns | {name: cols.as_column(feature, rows)}
        return columns

    def _range_counts(
        self, feature: Feature, columns: cols.Columns, transformed: np.ndarray
    ) -> dict[str, int]:
        """How many real values there are, and how many lie outside what was analyzed."""
        statistics = self._figures["statistics"][feature.name]
        if self._work.scaling.per_channel:
            statistics = statistics["per_channel"]
        line = self._figures["normalization"][feature.name]
        low, high = (
            np.array(statistics[key], float) * line["scale"] + line["offset"]
            for key in ("min", "max")
        )
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # float32 rounding
        values = cols.flat_values(transformed)
        outside = ~((values >= low - slack) & (values <= high + slack))
        flat = columns | {feature.name: cols.flat_values(columns[feature.name])}
        real = scaling.real_values(feature, flat, np)
        real = np.broadcast_to(True if real is None else real, values.shape)
        return {
            "values": int(np.count_nonzero(real)),
            "outside": int(np.count_nonzero(outside & real)),
        }

    @functools.cached_property
    def _runs(self) -> dict[str, list[runs.Run]]:
        return runs_to_write(self._work)

    @functools.cached_property
    def _figures(self) -> Any:
        return storage.read_json(self._work.path("figures.json"))

    @functools.cached_property
    def _transform(self) -> SavedTransform:
        folder = self._work.path("transform")
        files = {f.path[len(folder) + 1 :]: storage.read(f.path) for f in storage.walk(folder)}
        return SavedTransform(files, self._work.schema)

    @functools.cached_property
    def _class_indices(self) -> dict[bytes, int]:
        """Empty unless labels were staged as names."""
        names = self._work.classes if self._work.schema.classes is None else None
        return {name.encode(errors="surrogateescape"): i for i, name in enumerate(names or ())}
