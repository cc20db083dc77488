"""What tf.Transform's analyzers are fed: the totals of each analyzed chunk, or its records."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter, TensorAdapterConfig

from schemas.errors import JobError
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analyzers import RowCount
from transforms.analyze.graph import CHUNK_TOTALS, HAS_FEATURES, ROW_IDS, Preprocessing
from transforms.analyze.measurement import CHUNKS_PER_TASK, Measured
from transforms.decode import totals
from transforms.staging import chunks
from transforms.staging.chunks import SortedChunk
from transforms.staging.folder import checksum
from transforms.tasks import Task

_BATCH_BYTES = 2 << 20


class SplitChunk(NamedTuple):
    """A sorted chunk, with the name of the split that it belongs to."""

    split: str
    chunk: SortedChunk


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """Reads the analyzed splits from staging, as the Arrow batches that `preprocessing` takes."""

    preprocessing: Preprocessing

    @functools.cached_property
    def inputs(self) -> dict[str, Feature]:
        """The inputs of the `preprocessing_fn`: the job's features, and the analysis's own."""
        schema = self.preprocessing.schema
        inputs = schema.transform_inputs | {ROW_IDS: Feature(ROW_IDS, "int64")}
        if schema.analyzed and self.preprocessing.needs_records:
            inputs[HAS_FEATURES] = Feature(HAS_FEATURES, "int64", (len(schema.analyzed),))
        elif schema.analyzed:
            shape = (totals.NUM_ROWS, sum(f.num_channels for f in schema.analyzed.values()))
            inputs[CHUNK_TOTALS] = Feature(
                CHUNK_TOTALS, "float64", shape, encoding="raw", stored_dtype="float64"
            )
        return inputs

    def list_tasks(self, state: Measured) -> list[Task]:
        """Returns tasks whose work is a list of `SplitChunk`s, the largest chunks first."""
        by_size = sorted(self._chunks(state), key=lambda item: -item.chunk.num_bytes)
        size = 1 if self.preprocessing.needs_records else CHUNKS_PER_TASK
        groups = [by_size[start : start + size] for start in range(0, len(by_size), size)]
        return [
            Task(str(number), sum(item.chunk.num_bytes for item in group), group)
            for number, group in enumerate(groups)
        ]

    def batches(self, state: Measured, work: Sequence[SplitChunk]) -> Iterator[pa.RecordBatch]:
        """Yields the batches of one task."""
        for split, chunk in work:
            next_id = _first_row_id(split, chunk)
            for columns in self._rows(state, split, chunk):
                count = len(next(iter(columns.values())))
                columns[ROW_IDS] = np.arange(next_id, next_id + count, dtype=np.int64)
                next_id += count
                arrays = {n: _as_lists(f, columns.get(n), count) for n, f in self.inputs.items()}
                yield pa.record_batch(arrays)

    def one_record(self, state: Measured) -> dict[str, Any]:
        """Returns the first staged record as tensors, from an analyzed split if there is one."""
        split = (state.parts_of(state.analyzed_splits) or list(state.splits))[0]
        batch = next(self.batches(state, [SplitChunk(split, state.splits[split].chunks[0])]))
        tensors = TensorAdapter(self.adapter_config()).ToBatchTensors(batch)
        return {name: tf.gather(tensor, [0]) for name, tensor in tensors.items()}

    def check_counted_once(self, state: Measured, counted: RowCount) -> None:
        """Raises `JobError` unless the analyzer has counted every row exactly once."""
        expected, needs_records = RowCount(), self.preprocessing.needs_records
        for split, chunk in self._chunks(state):
            count, first_id = chunk.num_records if needs_records else 1, _first_row_id(split, chunk)
            expected = expected.plus(RowCount(count, count * first_id + count * (count - 1) // 2))
        if counted != expected:
            raise JobError(
                f"of {expected.num_rows:,} {'records' if needs_records else 'chunks'} to analyze, "
                f"the runner lost some or counted some too often ({counted.num_rows:,} were "
                "counted), so nothing is published. The same command continues the work."
            )

    def adapter_config(self) -> TensorAdapterConfig:
        """Tells tf.Transform how the Arrow batches become tensors."""
        fields, representations = [], {}
        for name, feature in self.inputs.items():
            if feature.dtype == "string":
                item_type = pa.large_binary()
            else:
                item_type = pa.from_numpy_dtype(np.dtype(feature.staged_dtype))
            fields.append((name, pa.large_list(item_type)))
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

    def _chunks(self, state: Measured) -> list[SplitChunk]:
        if not self.preprocessing.needs_records and CHUNK_TOTALS not in self.inputs:
            return []  # there is nothing to analyze
        parts = state.parts_of(state.analyzed_splits)
        return [SplitChunk(part, chunk) for part in parts for chunk in state.splits[part].chunks]

    def _rows(self, state: Measured, split: str, chunk: SortedChunk) -> Iterator[cols.Columns]:
        analyzed, folder = self.preprocessing.schema.analyzed, self.preprocessing.staging.root
        if not self.preprocessing.needs_records:
            chunk_totals = chunks.read_totals(folder, chunk)
            yield {CHUNK_TOTALS: totals.of_channels_only(chunk_totals, analyzed)[None]}
            return
        staged = {n: f for n, f in state.staged_features(split).items() if n in self.inputs}
        has_features = np.array([name in staged for name in analyzed], np.int64)
        for columns in chunks.ChunkReader(folder, chunk, staged).batches(_BATCH_BYTES):
            yield columns | {HAS_FEATURES: np.tile(has_features, (len(columns[chunks.KEY]), 1))}


def _first_row_id(split: str, chunk: SortedChunk) -> int:
    """Returns the id of a chunk's first row, which is a hash of its split and its order.

    The records' sort keys would not do as ids, because the views of one video share their key.
    """
    return 1 + checksum(f"{split}\0{chunk.order}".encode(errors="surrogateescape")) % (1 << 32)


def _as_lists(feature: Feature, column: np.ndarray | None, count: int) -> pa.Array:
    """Returns a column as an Arrow list for each row. A missing column is zero or empty."""
    if feature.varies:
        lists = cols.empty_lists(feature, count) if column is None else column
        return cols.to_arrow(feature, lists)
    if feature.dtype == "string":
        texts = pa.array([b""] * count if column is None else column.tolist(), pa.large_binary())
        return pa.LargeListArray.from_arrays(np.arange(count + 1), texts)
    if column is None:
        column = np.zeros((count, feature.fixed_size), feature.staged_dtype)
    return pa.LargeListArray.from_arrays(np.arange(count + 1) * feature.fixed_size, column.ravel())
