"""The write stage: each split is cut into shards, and each shard is written by one task.

A shard holds one stretch of its split's records, in the order of their sort keys. Its task reads
that stretch from every sorted chunk, applies the transform, and encodes the records. Meanwhile a
few threads compress them, so a split with fewer shards than cores still keeps the cores busy.
"""

import collections
import contextlib
import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from schemas import float16, step_outputs
from schemas.errors import JobError
from schemas.shared_options import SharedOptions
from shardmill import storage
from shardmill.cores import usable_cores
from shardmill.format import index
from shardmill.format.features import Feature, label_among
from transforms import columns as cols
from transforms.analyze.analysis import Analyzed
from transforms.analyze.saved_transform import SavedTransform
from transforms.staging import chunks
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import Stage, Task
from transforms.write.example_encoder import encode_examples
from transforms.write.half_precision import size_ratio, to_float16
from transforms.write.range_check import RangeCheck
from transforms.write.shard_file import ShardFile

DEFAULT_SHARD_SIZE = 128 << 20
_BATCH_BYTES = 2 << 20
_SECONDS_BETWEEN_STOP_CHECKS = 1
_MAX_THREADS = 3  # these compress a shard about as fast as its task can make the records

# The threads of one process share a loaded transform, for as long as any of them holds it.
_transforms: weakref.WeakValueDictionary[str, SavedTransform] = weakref.WeakValueDictionary()
_transforms_lock = threading.Lock()


class ShardPlace(NamedTuple):
    """Which shard of a split this is, and which records it holds.

    Attributes:
        number: Its place among the split's `num_shards` shards, from 0.
        start, stop: The ranks of its records in the split's order, from `start` up to `stop`.
    """

    split: str
    number: int
    num_shards: int
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class WrittenShard:
    """A finished shard in staging. It gets its name when it is published.

    Attributes:
        staged: Its path, relative to the staging folder.
        index: Its index, whose path is relative to the staging folder too.
        range_counts: If the statistics are another run's, then by feature the number of `values`,
            and the number of those `outside` the analyzed range.
    """

    place: ShardPlace
    staged: str
    num_records: int
    num_bytes: int
    sha256: str
    index: index.IndexFile
    range_counts: dict[str, dict[str, int]]


@dataclasses.dataclass(frozen=True)
class Written(Analyzed):
    """The state of a run whose shards are all in staging. It is what publishing takes."""

    shards: StagedValue[list[WrittenShard]]


def count_shards(settings: SharedOptions, num_records: int, num_bytes: int) -> int:
    """Returns the number of shards for a split of `num_bytes` on disk, leaving no shard empty."""
    by_size = math.ceil(num_bytes / (settings.shard_size or DEFAULT_SHARD_SIZE))
    return min(settings.num_shards or by_size, num_records)


@dataclasses.dataclass
class WriteShards(Stage[Analyzed, Written]):
    """Takes an `Analyzed` run and gives a `Written` one."""

    staging: Staging
    settings: SharedOptions
    task_noun = "shards"
    progress_name = "write"

    def list_tasks(self, state: Analyzed) -> list[Task]:
        tasks: list[Task] = []
        for name, split in state.splits.items():
            records = split.num_records
            count = count_shards(self.settings, records, self._estimate_size(state, name))
            for number in range(count):
                start, stop = number * records // count, (number + 1) * records // count
                place = ShardPlace(name, number, count, start, stop)
                tasks.append(Task(str(len(tasks)), split.num_bytes // count, place))
        return tasks

    def run_task(self, state: Analyzed, work: ShardPlace) -> WrittenShard:
        made_by_step = state.transform.statistics.load().step_outputs()
        features = step_outputs.finished(state.features(work.split), made_by_step)
        stored = {name: feature for name, feature in features.items() if feature.stored}
        stored = float16.as_stored(stored, self.settings.dtype)
        label, labels = index.listed_label(stored), []
        class_numbers = _class_numbers(state)
        range_counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)

        staged = self.staging.new_name("shards")
        with storage.create(self.staging.locate(staged)) as file, self._threads() as threads:
            shard = ShardFile(file, self.settings.compression, threads)
            for columns in self._read_records(state, work):
                scaled = self._apply_transform(state, features, columns)
                if not state.analyzed_splits:
                    self._count_outside_range(state, features, columns, scaled, range_counts)
                columns = columns | scaled | _numbered_labels(class_numbers, features, columns)
                shard.write(encode_examples(stored, to_float16(stored, columns)))
                if label:
                    labels.append(index.Labels.of(columns[label.name], label))
            sha256 = shard.finish()

        index_bytes = index.to_bytes(shard.blocks(), labels)
        index_file = index.IndexFile.of(staged, index_bytes)._replace(path=f"{staged}.index")
        storage.write(self.staging.locate(index_file.path), index_bytes)
        counts = {name: dict(counter) for name, counter in range_counts.items()}
        return WrittenShard(
            work, staged, shard.num_records, shard.num_bytes, sha256, index_file, counts
        )

    def combine(self, state: Analyzed, results: list[WrittenShard]) -> Written:
        shards = stage_value(self.staging, "shards", results, list[WrittenShard])
        return Written(**vars(state), shards=shards)

    def _threads(self) -> contextlib.AbstractContextManager[Executor | None]:
        """Returns the pool that compresses one shard. A run that is to use one core has none."""
        count = min(self.settings.workers or usable_cores(), _MAX_THREADS)
        return storage.InheritingThreadPool(count) if count > 1 else contextlib.nullcontext()

    def _estimate_size(self, state: Analyzed, name: str) -> int:
        """Returns about how many bytes a split's shards will take on disk."""
        split = state.splits[name]
        size = split.num_bytes
        if self.settings.compression == "gzip":
            size = sum(chunk.compressed_bytes for chunk in split.chunks)
        if self.settings.num_shards:  # the size does not matter, so no sample is read for it
            return size
        return math.ceil(size * size_ratio(state, name, self.staging, self.settings))

    def _read_records(self, state: Analyzed, place: ShardPlace) -> Iterator[cols.Columns]:
        """Yields a shard's records in their final order, a few megabytes at a time."""
        split = state.splits[place.split]
        bucket_sizes = np.zeros(chunks.NUM_BUCKETS + 1, np.int64)
        bucket_sizes[np.array(list(split.buckets)) + 1] = list(split.buckets.values())
        first_ranks = np.cumsum(bucket_sizes)  # the rank of each bucket's first record

        # Whole buckets are read, so many at a time that they take about `CHUNK_BYTES` to sort.
        record_bytes = split.num_bytes / split.num_records
        ranks = np.arange(place.start, place.stop, max(1, int(chunks.CHUNK_BYTES / record_bytes)))
        first_buckets = np.unique(np.searchsorted(first_ranks, ranks, "right") - 1).tolist()
        bounds = [*first_buckets, int(np.searchsorted(first_ranks, place.stop))]
        batches = chunks.read_sorted(
            self.staging.root,
            state.chunks_to_write(place.split),
            state.staged_features(place.split),
            bounds,
            rows=max(1, int(_BATCH_BYTES / record_bytes)),
        )

        rank, last_check = int(first_ranks[bounds[0]]), time.monotonic()
        for batch in batches:
            if time.monotonic() - last_check > _SECONDS_BETWEEN_STOP_CHECKS:
                RunControl(self.staging).raise_if_stopped()  # a shard may take minutes
                last_check = time.monotonic()
            # The first and the last bucket also hold records of the neighbouring shards.
            count = len(batch[chunks.KEY])
            start, stop = max(place.start - rank, 0), min(place.stop - rank, count)
            if start < stop:
                yield cols.take(batch, slice(start, stop))
            rank += count

    def _apply_transform(
        self, state: Analyzed, features: Mapping[str, Feature], columns: cols.Columns
    ) -> cols.Columns:
        """Returns the features that the saved transform computes.

        A raw feature is not among them. It is stored as it is, and the readers scale it.
        """
        made_by_step = state.transform.statistics.load().outputs
        names = [
            name
            for name, feature in features.items()
            if name in made_by_step or (feature.analyzed and feature.encoding != "raw")
        ]
        outputs = self._saved_transform(state)(columns) if names else {}
        for name in names:
            if len(outputs[name]) != len(columns[chunks.KEY]):
                raise JobError(f"preprocessing_fn must give {name} one row for each record.")
            is_float = features[name].dtype == "float32"
            if is_float and not np.isfinite(cols.flat_values(outputs[name])).all():
                cause = "the job's preprocessing_fn, or a value far outside the analyzed range"
                raise JobError(f"{name} is NaN or infinite after the transform: {cause}.")
        return {name: outputs[name] for name in names}

    def _saved_transform(self, state: Analyzed) -> SavedTransform:
        with _transforms_lock:
            transform = _transforms.get(state.transform.folder)
            if transform is None:
                transform = SavedTransform(state.transform.read_files(), state.schema.load())
                _transforms[state.transform.folder] = transform
        self._last_transform = transform  # this keeps it loaded for the worker's next shard
        return transform

    def _count_outside_range(
        self,
        state: Analyzed,
        features: Mapping[str, Feature],
        staged: cols.Columns,
        scaled: cols.Columns,
        counts: Mapping[str, collections.Counter[str]],
    ) -> None:
        ranges = RangeCheck(state.transform.statistics.load(), bool(self.settings.per_channel))
        for name, feature in features.items():
            if feature.analyzed:
                counts[name].update(ranges.counts(feature, staged, scaled.get(name)))


def _class_numbers(state: Analyzed) -> dict[bytes, int]:
    """Returns each class's number if the labels were staged as names, and otherwise nothing."""
    names = state.classes() if state.schema.load().classes is None else None
    return {name.encode(errors="surrogateescape"): n for n, name in enumerate(names or ())}


def _numbered_labels(
    class_numbers: Mapping[bytes, int], features: Mapping[str, Feature], columns: cols.Columns
) -> cols.Columns:
    """Returns the label's column with numbers in place of names, if it has names."""
    label = label_among(features)
    if not label or not class_numbers:
        return {}
    if label.varies:
        lists = [[class_numbers[name] for name in names] for names in columns[label.name]]
        return {label.name: cols.as_column(label, lists)}
    numbers = [class_numbers[name] for name in columns[label.name]]
    return {label.name: cols.as_column(label, numbers)}
