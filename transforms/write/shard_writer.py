"""One shard gathers its share of the sorted records, transforms them and writes them."""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schemas.errors import JobError
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analysis import Analysis
from transforms.analyze.saved_transform import SavedTransform
from transforms.io import storage
from transforms.io.units import digest
from transforms.shuffle.merging import Merged
from transforms.staging import runs
from transforms.staging.folder import Staging
from transforms.staging.marks import Marks
from transforms.write.example_encoder import encode_examples
from transforms.write.shard_file import ShardFile
from transforms.write.written import Receipt, ShardSettings

_BATCH_BYTES = 2 << 20
_PIECE_VALUES = 1 << 20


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
        features = self._decoded.features(task.split)
        stored = {name: feature for name, feature in features.items() if feature.stored}
        staged = self._staging.new_name("shards")
        ranges: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        with storage.create(self._staging.locate(staged)) as file:
            shard = ShardFile(file, self._settings.compression)
            for columns in self._batches(task):
                shard.write(encode_examples(stored, self._finished(features, columns, ranges)))
            sha256 = shard.finish()
        Marks(self._staging, "write").finish_task(digest(task.path)[:20], task.weight)
        counts = {name: dict(counter) for name, counter in ranges.items()}
        return Receipt(
            task.split, task.path, staged, shard.num_records, shard.num_bytes, sha256, counts
        )

    def _batches(self, task: ShardTask) -> Iterator[cols.Columns]:
        split = self._decoded.splits[task.split]
        counts = np.zeros(runs.NUM_BUCKETS + 1, np.int64)
        counts[np.array(list(split.buckets)) + 1] = list(split.buckets.values())
        before = np.cumsum(counts)  # the records in the buckets before each one
        record_bytes = split.num_bytes / split.num_records
        ranks = np.arange(task.start, task.stop, max(1, int(runs.CHUNK_BYTES / record_bytes)))
        starts = np.unique(np.searchsorted(before, ranks, "right") - 1).tolist()
        bounds = [*starts, int(np.searchsorted(before, task.stop))]

        rank = int(before[bounds[0]])
        rows = max(1, int(_BATCH_BYTES / record_bytes))
        features = self._decoded.staged_features(task.split)
        own_runs = self._merged.runs_of(task.split)
        for chunk in runs.read_sorted(self._staging.root, own_runs, features, bounds):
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
        is_frozen = not self._analysis.splits
        if is_frozen:
            for name, feature in analyzed.items():
                if feature.encoding == "raw":
                    ranges[name].update(self._raw_range_counts(feature, columns))
        if floats:
            values = self._transform(columns)
            for name in floats:
                if not np.isfinite(cols.flat_values(values[name])).all():
                    cause = "the job's preprocessing_fn, or a value far outside the analyzed range"
                    raise JobError(f"{name} is NaN or infinite after the transform: {cause}.")
                if is_frozen:
                    flat = cols.flattened(features[name], columns)
                    finished = cols.flat_values(values[name])
                    ranges[name].update(self._range_counts(features[name], flat, finished))
            columns = columns | {name: values[name] for name in floats}
        for name, feature in features.items():
            if feature.label and self._class_indices:
                indices = self._class_indices
                rows = [
                    [indices[n] for n in r] if feature.varies else indices[r] for r in columns[name]
                ]
                columns = columns | {name: cols.as_column(feature, rows)}
        return columns

    def _raw_range_counts(
        self, feature: Feature, columns: cols.Columns
    ) -> collections.Counter[str]:
        """A few steps at a time, because a long record's values as floats would fill the memory."""
        line = self._analysis.statistics.load().normalization[feature.name]
        factor, shift = np.array(line["scale"]), np.array(line["offset"])
        scale, offset = factor * feature.scale, factor * feature.offset + shift
        flat = cols.flattened(feature, columns)
        rows = max(1, _PIECE_VALUES // feature.fixed_size)
        counts = collections.Counter(values=0, outside=0)
        for start in range(0, len(flat[feature.name]), rows):
            piece = cols.take(flat, slice(start, start + rows))
            values = scaling.scaled(feature, piece, np.asarray(scale), np.asarray(offset), np)
            counts.update(self._range_counts(feature, piece, values))
        return counts

    def _range_counts(
        self, feature: Feature, staged: cols.Columns, values: np.ndarray
    ) -> dict[str, int]:
        """How many real values there are, and how many lie outside what was analyzed.

        `staged` is flattened, and `values` is what the transform makes of it.
        """
        analyzed = self._analysis.statistics.load()
        statistics = analyzed.features[feature.name]
        if self._settings.per_channel:
            statistics = statistics["per_channel"]
        line = analyzed.normalization[feature.name]
        low, high = (
            np.array(statistics[key], float) * line["scale"] + line["offset"]
            for key in ("min", "max")
        )
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # float32 rounding
        outside = ~((values >= low - slack) & (values <= high + slack))
        real = padding.real_values(feature, staged, np)
        real = np.broadcast_to(True if real is None else real, values.shape)
        return {
            "values": int(np.count_nonzero(real)),
            "outside": int(np.count_nonzero(outside & real)),
        }

    @functools.cached_property
    def _transform(self) -> SavedTransform:
        return SavedTransform(self._analysis.transform_files(), self._decoded.schema.load())

    @functools.cached_property
    def _class_indices(self) -> dict[bytes, int]:
        """Empty unless labels were staged as names."""
        names = self._decoded.classes() if self._decoded.schema.load().classes is None else None
        return {name.encode(errors="surrogateescape"): i for i, name in enumerate(names or ())}
