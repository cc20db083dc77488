"""What the analyzers are fed: each run's reduction or, for a step or percentiles, its records."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from schemas.dataset import Schema
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analyzers import stamps
from transforms.analyze.graph import PRESENT, REDUCED
from transforms.decode import totals
from transforms.decode.tally import Decoded
from transforms.staging import chunks

_BATCH_BYTES = 2 << 20


class RunTask(NamedTuple):
    decoded: Decoded
    split: str
    is_analyzed: bool
    run: chunks.SortedChunk


@dataclasses.dataclass(frozen=True)
class Feed:
    """
    Attributes:
        inputs: Of the `preprocessing_fn`.
        by_record: The rows are records, and not reductions.
    """

    inputs: Mapping[str, Feature]
    by_record: bool

    @classmethod
    def of(cls, schema: Schema, by_record: bool = False, transforms: bool = True) -> "Feed":
        inputs = schema.transform_inputs if transforms else {}
        inputs[PRESENT] = Feature(PRESENT, "int64", (max(len(schema.analyzed), 1),))
        if schema.analyzed and not by_record:
            shape = (5, 2 * totals.num_columns(schema.analyzed))
            inputs[REDUCED] = Feature(
                REDUCED, "float64", shape, encoding="raw", stored_dtype="float64"
            )
        return cls(inputs, by_record)

    def tasks(self, decoded: Decoded, analyzed: list[str]) -> list[RunTask]:
        analyzed = decoded.parts_of(analyzed)
        splits = analyzed if self.by_record else decoded.splits if REDUCED in self.inputs else ()
        tasks = [
            RunTask(decoded, s, s in analyzed, r) for s in splits for r in decoded.splits[s].runs
        ]
        return sorted(tasks, key=lambda task: -task.run.num_bytes)

    def check_counted_once(self, tasks: list[RunTask], found: stamps.Total) -> None:
        rows = (
            (t.split, t.run if self.by_record else t.run._replace(num_records=1)) for t in tasks
        )
        stamps.check_counted_once(rows, found, "records" if self.by_record else "runs")

    def batches(self, task: RunTask, folder: str) -> Iterator[pa.RecordBatch]:
        staged = task.decoded.staged_features(task.split)
        analyzed = task.decoded.schema.load().analyzed
        present = np.array([name in staged for name in analyzed] or [True], np.int64)
        stamp = stamps.first_stamp(task.split, task.run)
        for columns in self._rows(
            task, folder, {n: f for n, f in staged.items() if n in self.inputs}
        ):
            count = len(next(iter(columns.values())))
            own_stamps = np.arange(stamp, stamp + count, dtype=np.int64)
            columns[PRESENT] = 2 * own_stamps[:, None] + present
            stamp += count
            yield pa.record_batch(
                {name: _list_array(f, columns.get(name), count) for name, f in self.inputs.items()}
            )

    def _rows(
        self, task: RunTask, folder: str, staged: dict[str, Feature]
    ) -> Iterator[cols.Columns]:
        if self.by_record:
            yield from chunks.ChunkReader(folder, task.run, staged).batches(_BATCH_BYTES)
            return
        reduced = chunks.read_totals(folder, task.run)
        first = reduced if task.is_analyzed else totals.empty(reduced.shape[1])
        yield {REDUCED: np.hstack([first, reduced])[None]}


def adapter_config(feed: Feed) -> TensorAdapterConfig:
    fields, representations = [], {}
    for name, feature in feed.inputs.items():
        is_text = feature.dtype == "string"
        item = pa.large_binary() if is_text else pa.from_numpy_dtype(np.dtype(feature.staged_dtype))
        fields.append((name, pa.large_list(item)))
        form = representations[name] = schema_pb2.TensorRepresentation()
        if feature.varies:
            form.ragged_tensor.feature_path.step.append(name)
            for size in feature.fixed_shape:
                form.ragged_tensor.partition.add(uniform_row_length=size)
        else:
            form.dense_tensor.column_name = name
            form.dense_tensor.shape.SetInParent()
            for size in feature.fixed_shape:
                form.dense_tensor.shape.dim.add(size=size)
    return TensorAdapterConfig(pa.schema(fields), representations)


def _list_array(feature: Feature, column: np.ndarray | None, count: int) -> pa.Array:
    if feature.varies:
        return cols.to_arrow(
            feature, cols.empty_lists(feature, count) if column is None else column
        )
    if feature.dtype == "string":
        texts = pa.array([b""] * count if column is None else column.tolist(), pa.large_binary())
        return pa.LargeListArray.from_arrays(np.arange(count + 1), texts)
    if column is None:
        column = np.zeros((count, feature.fixed_size), feature.staged_dtype)
    return pa.LargeListArray.from_arrays(np.arange(count + 1) * feature.fixed_size, column.ravel())
