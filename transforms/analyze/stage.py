"""The analyze stage: tf.Transform reads the staged training records and saves the transform."""

import dataclasses
import importlib
import tempfile
from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from schemas.dataset import Schema
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze import stamps, statistics
from transforms.analyze.analysis import Analysis, Scaling, Statistics, analyzed_splits
from transforms.analyze.graph import (
    PRESENT,
    REQUEST_STAMPS,
    REQUEST_STATISTICS,
    TABLE,
    Preprocessing,
    tft,
)
from transforms.decode.decoded import Decoded
from transforms.io import storage
from transforms.staging.folder import Staging
from transforms.staging.mailbox import Mailbox
from transforms.staging.marks import Marks
from transforms.staging.runs import KEY, Run, RunReader
from transforms.staging.stored import store
from transforms.tasks import SpreadTasks

tft_beam = importlib.import_module("tensorflow_transform.beam")  # only after `import_tft`

_BATCH_BYTES = 2 << 20


class Analyze(beam.PTransform):
    """One `Decoded` to one `Analysis`.

    Args:
        pattern: Of the splits to analyze; None for the default.
        temp_dir: Where tf.Transform's own files go. TensorFlow must reach it from every worker.
    """

    def __init__(
        self, staging: Staging, preprocessing: Preprocessing, pattern: str | None, temp_dir: str
    ) -> None:
        super().__init__()
        self._staging = staging
        self._preprocessing = preprocessing
        self._pattern = pattern
        self._temp_dir = temp_dir

    def expand(self, decoded: beam.PCollection) -> beam.PCollection:
        staging, preprocessing = self._staging, self._preprocessing
        is_given = preprocessing.given is not None
        chosen = decoded | "Choose" >> beam.Map(_chosen, self._pattern, is_given, staging)
        # A job's own step may look at a record as a whole.
        read = beam.FlatMap(_record_batches, staging, may_cut=preprocessing.own_fn is None)
        batches = (
            chosen
            | "Runs" >> SpreadTasks(_analyzed_runs, staging)
            | "Read" >> read.with_output_types(pa.RecordBatch)
        )
        with tft_beam.Context(temp_dir=self._temp_dir):
            saved_model, metadata = (batches, _adapter_config(preprocessing.schema)) | (
                "Analyzers" >> tft_beam.AnalyzeDataset(preprocessing.__call__)
            )
        sides = map(beam.pvalue.AsSingleton, (metadata.deferred_metadata, chosen))
        arguments = (preprocessing.settings, preprocessing.reads_records, staging)
        return saved_model | "Save" >> beam.Map(_save, *sides, *arguments)


@dataclasses.dataclass(frozen=True)
class _Chosen:
    decoded: Decoded
    splits: list[str]

    def runs(self) -> list[tuple[str, Run]]:
        return [(name, run) for name in self.splits for run in self.decoded.splits[name].runs]


def _chosen(decoded: Decoded, pattern: str | None, is_given: bool, staging: Staging) -> _Chosen:
    with Mailbox(staging).reporting_errors():
        return _Chosen(decoded, [] if is_given else analyzed_splits(pattern, decoded.splits))


def _inputs(schema: Schema) -> dict[str, Feature]:
    present = Feature(PRESENT, "int64", (max(len(schema.analyzed), 1),))
    return schema.transform_inputs | {PRESENT: present}


def _adapter_config(schema: Schema) -> TensorAdapterConfig:
    fields, representations = [], {}
    for name, feature in _inputs(schema).items():
        fields.append((name, pa.large_list(pa.from_numpy_dtype(np.dtype(feature.staged_dtype)))))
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


def _analyzed_runs(chosen: _Chosen, staging: Staging) -> list[tuple[Decoded, str, Run]]:
    with Mailbox(staging).reporting_errors():
        tasks = [(chosen.decoded, split, run) for split, run in chosen.runs()]
    Marks(staging, "analyze").begin(sum(run.num_bytes for _, _, run in tasks))
    return sorted(tasks, key=lambda task: -task[2].num_bytes)


def _record_batches(task: Any, staging: Staging, may_cut: bool) -> Iterator[pa.RecordBatch]:
    decoded, split, run = task
    with Mailbox(staging).reporting_errors():
        schema = decoded.schema.load()
        inputs = _inputs(schema)
        staged = {name: f for name, f in decoded.staged_features(split).items() if name in inputs}
        present = np.array([name in staged for name in schema.analyzed] or [False], np.int64)
        stamp = stamps.first_stamp(split, run)
        for columns in RunReader(staging.root, run, staged).batches(_BATCH_BYTES):
            count = len(columns[KEY])
            columns[PRESENT] = (
                2 * np.arange(stamp, stamp + count, dtype=np.int64)[:, None] + present
            )
            stamp += count
            for piece in _pieces(staged, columns) if may_cut else [columns]:
                yield pa.record_batch(
                    {name: _list_array(f, piece.get(name), count) for name, f in inputs.items()}
                )
    name = f"{run.path.replace('/', '-')}-{run.index_offset}"
    Marks(staging, "analyze").finish_task(name, run.num_bytes)


def _pieces(features: dict[str, Feature], columns: cols.Columns) -> Iterator[cols.Columns]:
    """Long records a few steps at a time, because the analysis takes 30 bytes for each value.

    Only the first piece has the stamps and the features of fixed shape.
    """
    varying = {name: columns[name] for name, feature in features.items() if feature.varies}
    size = cols.size_of(varying)
    if size <= 2 * _BATCH_BYTES:
        yield columns
        return
    longest = max(len(row) for column in varying.values() for row in column)
    step = max(1, longest * _BATCH_BYTES // size)
    for start in range(0, longest, step):
        steps = slice(start, start + step)
        piece = {name: cols.take_steps(column, steps) for name, column in varying.items()}
        yield piece if start else columns | piece


def _list_array(feature: Feature, column: np.ndarray | None, count: int) -> pa.Array:
    if feature.varies:
        return cols.to_arrow(
            feature, cols.empty_lists(feature, count) if column is None else column
        )
    if column is None:
        column = np.zeros((count, feature.fixed_size), feature.staged_dtype)
    return pa.LargeListArray.from_arrays(np.arange(count + 1) * feature.fixed_size, column.ravel())


def _save(
    saved_model: str,
    metadata: Any,
    chosen: _Chosen,
    settings: Scaling,
    reads_records: bool,
    staging: Staging,
) -> Analysis:
    """Copies the transform into staging, which may be on a store that TensorFlow cannot reach."""
    with Mailbox(staging).reporting_errors():
        schema = chosen.decoded.schema.load()
        table, stamped = _results(saved_model, schema)
        if reads_records:
            stamps.check_counted_once(chosen.runs(), stamped)
        described = statistics.describe(table, schema.analyzed, settings.per_channel)
    specs = tft.tf_metadata.schema_utils.schema_as_feature_spec(metadata.schema).feature_spec
    outputs = tft.tf_metadata.schema_utils.schema_from_feature_spec(
        {name: spec for name, spec in specs.items() if name != TABLE}
    )
    target = staging.locate(staging.new_name("transform"))
    _copy(saved_model, f"{target}/{tft.TFTransformOutput.TRANSFORM_FN_DIR}")
    with tempfile.TemporaryDirectory() as folder:
        tft.tf_metadata.metadata_io.write_metadata(tft.DatasetMetadata(outputs), folder)
        _copy(folder, f"{target}/{tft.TFTransformOutput.TRANSFORMED_METADATA_DIR}")
    Marks(staging, "analyze").end()
    return Analysis(target, store(staging, "statistics", described, Statistics), chosen.splits)


def _results(saved_model: str, schema: Schema) -> tuple[np.ndarray, stamps.Total]:
    """The table of statistics, and what was counted for it."""
    loader = tft.saved.saved_transform_io_v2.SavedModelLoader(saved_model)
    width = _inputs(schema)[PRESENT].fixed_size
    requests = tf.constant([[REQUEST_STATISTICS] * width, [REQUEST_STAMPS] * width], tf.int64)
    answers = loader.apply_transform_model({PRESENT: requests})[TABLE]
    table, stamped = (tf.io.parse_tensor(answer, tf.float64).numpy() for answer in answers)
    return table, stamps.Total(*map(int, stamped))


def _copy(folder: str, target: str) -> None:
    for found in storage.walk(folder):
        relative = found.path.removeprefix(f"{folder}/")
        if not relative.startswith("."):
            storage.write(f"{target}/{relative}", storage.read(found.path))
