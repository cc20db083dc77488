"""One shard gathers its share of the sorted records, transforms them and writes them."""

import collections
import functools
import threading
import time
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schemas import float16, step_outputs
from schemas.errors import JobError
from shardmill.format import index
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analysis import Analysis
from transforms.analyze.saved_transform import SavedTransform
from transforms.io import storage
from transforms.io.units import digest
from transforms.shuffle.merging import Merged
from transforms.staging import chunks
from transforms.staging.control import Marks, StopFlag
from transforms.staging.folder import Staging
from transforms.write.example_encoder import encode_examples
from transforms.write.half_precision import to_float16
from transforms.write.ranges import Ranges
from transforms.write.shard_file import ShardFile
from transforms.write.written import Receipt, ShardSettings

_BATCH_BYTES = 2 << 20
_CHECK_SECONDS = 1
_loaded: weakref.WeakValueDictionary[str, SavedTransform] = weakref.WeakValueDictionary()
_loading = threading.Lock()


class ShardTask(NamedTuple):
    """A shard holds the records that rank from `start` up to `stop` in their split's key order."""

    split: str
    path: str
    start: int
    stop: int
    weight: int


class ShardWriter:
    def __init__(
        self, merged: Merged, analysis: Analysis, staging: Staging, settings: ShardSettings
    ) -> None:
        self._merged = merged
        self._decoded = merged.decoded
        self._analysis = analysis
        self._staging = staging
        self._settings = settings

    def write(self, task: ShardTask) -> Receipt:
        """Writes one shard into staging, under this try's own name."""
        StopFlag(self._staging).check()
        features = self._decoded.features(task.split)
        after = step_outputs.finished(features, self._made)
        stored = {name: feature for name, feature in after.items() if feature.stored}
        stored = float16.as_stored(stored, self._settings.dtype)
        staged = self._staging.new_name("shards")
        ranges: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        label = index.listed_label(stored)
        labels: list[index.Labels] = []
        with storage.create(self._staging.locate(staged)) as file:
            shard = ShardFile(file, self._settings.compression)
            for columns in self._batches(task):
                columns = self._finished(features, columns, ranges)
                shard.write(encode_examples(stored, to_float16(stored, columns)))
                if label:
                    labels.append(index.Labels.of(columns[label.name], label))
            sha256 = shard.finish()
        data = index.to_bytes(shard.blocks(), labels)
        counts = {name: dict(counter) for name, counter in ranges.items()}
        sizes, listed = (shard.num_records, shard.num_bytes), index.IndexFile.of(task.path, data)
        receipt = Receipt(task.split, task.path, staged, *sizes, sha256, listed, counts)
        storage.write(self._staging.locate(receipt.staged_index), data)
        Marks(self._staging, "write").finish_task(digest(task.path)[:20], task.weight)
        return receipt

    def _batches(self, task: ShardTask) -> Iterator[cols.Columns]:
        split = self._decoded.splits[task.split]
        counts = np.zeros(chunks.NUM_BUCKETS + 1, np.int64)
        counts[np.array(list(split.buckets)) + 1] = list(split.buckets.values())
        before = np.cumsum(counts)  # the records in the buckets before each one
        record_bytes = split.num_bytes / split.num_records
        ranks = np.arange(task.start, task.stop, max(1, int(chunks.CHUNK_BYTES / record_bytes)))
        starts = np.unique(np.searchsorted(before, ranks, "right") - 1).tolist()
        bounds = [*starts, int(np.searchsorted(before, task.stop))]

        rank = int(before[bounds[0]])
        rows = max(1, int(_BATCH_BYTES / record_bytes))
        features = self._decoded.staged_features(task.split)
        own_runs = self._merged.runs_of(task.split)
        due = time.monotonic() + _CHECK_SECONDS
        for batch in chunks.read_sorted(self._staging.root, own_runs, features, bounds, rows):
            if time.monotonic() > due:  # a shard may take minutes
                StopFlag(self._staging).check()
                due = time.monotonic() + _CHECK_SECONDS
            count = len(batch[chunks.KEY])
            start, stop = max(task.start - rank, 0), min(task.stop - rank, count)
            if start < stop:
                yield cols.take(batch, slice(start, stop))
            rank += count

    def _finished(
        self,
        features: dict[str, Feature],
        columns: cols.Columns,
        ranges: dict[str, collections.Counter[str]],
    ) -> cols.Columns:
        after = step_outputs.finished(features, self._made)
        # Narrow integers are stored as they are, and the reader scales them.
        computed = [
            name
            for name, f in after.items()
            if name in self._made or (f.analyzed and f.encoding != "raw")
        ]
        values = self._transform(columns) if computed else {}
        values = {name: values[name] for name in computed}
        for name, column in values.items():
            if len(column) != len(columns[chunks.KEY]):
                raise JobError(f"preprocessing_fn must give {name} one row for each record.")
            if after[name].dtype == "float32" and not np.isfinite(cols.flat_values(column)).all():
                cause = "the job's preprocessing_fn, or a value far outside the analyzed range"
                raise JobError(f"{name} is NaN or infinite after the transform: {cause}.")
        if not self._analysis.splits:
            for name in (name for name, feature in after.items() if feature.analyzed):
                ranges[name].update(self._ranges.counts(after[name], columns, values.get(name)))
        columns = columns | values
        for name, feature in features.items():
            if feature.label and self._class_indices:
                indices = self._class_indices
                rows = [
                    [indices[n] for n in r] if feature.varies else indices[r] for r in columns[name]
                ]
                columns = columns | {name: cols.as_column(feature, rows)}
        return columns

    @functools.cached_property
    def _made(self) -> dict[str, step_outputs.StepOutput]:
        return self._analysis.statistics.load().made()

    @functools.cached_property
    def _ranges(self) -> Ranges:
        return Ranges(self._analysis.statistics.load(), self._settings.per_channel)

    @functools.cached_property
    def _transform(self) -> SavedTransform:
        key = f"{self._staging.attempt} {self._analysis.transform}"
        with _loading:  # a run's threads share one
            if not (transform := _loaded.get(key)):
                files, schema = self._analysis.transform_files(), self._decoded.schema.load()
                transform = _loaded[key] = SavedTransform(files, schema)
        return transform

    @functools.cached_property
    def _class_indices(self) -> dict[bytes, int]:
        """Empty unless labels were staged as names."""
        names = self._decoded.classes() if self._decoded.schema.load().classes is None else None
        return {name.encode(errors="surrogateescape"): i for i, name in enumerate(names or ())}
