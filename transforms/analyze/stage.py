"""The analyze stage: tf.Transform reads the staged training records and saves the transform."""

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.tfxio.tensor_adapter import TensorAdapterConfig

from schemas.dataset import Schema
from schemas.errors import JobError
from shardmill.format.features import Feature
from shardmill.locations import is_url
from transforms import columns as cols
from transforms.analyze import statistics
from transforms.analyze.graph import PRESENT, REQUEST, TABLE, Preprocessing, tft
from transforms.io import storage
from transforms.shuffle import runs
from transforms.tasks import SpreadTasks
from transforms.work import Work

tft_beam = importlib.import_module("tensorflow_transform.beam")  # only after `import_tft`

_BATCH_BYTES = 2 << 20


class Analyze(beam.PTransform):
    """Signal in, signal out; the results are `transform/` and `figures.json` in staging.

    Args:
        temp_dir: Where tf.Transform's own files go. TensorFlow must reach it from every worker.
    """

    def __init__(self, work: Work, preprocessing: Preprocessing, temp_dir: str) -> None:
        super().__init__()
        self._work = work
        self._preprocessing = preprocessing
        self._temp_dir = temp_dir

    def expand(self, signal: beam.PCollection) -> beam.PCollection:
        work = self._work
        batches = (
            signal
            | "Runs" >> SpreadTasks(functools.partial(_analyzed_runs, work))
            | "Read" >> beam.FlatMap(_record_batches, work).with_output_types(pa.RecordBatch)
        )
        preprocessing = self._preprocessing
        with _context(self._temp_dir):
            saved_model, metadata = (batches, _adapter_config(preprocessing.schema)) | (
                "Analyzers" >> tft_beam.AnalyzeDataset(preprocessing.__call__)
            )
        output_metadata = beam.pvalue.AsSingleton(metadata.deferred_metadata)
        return saved_model | "Save" >> beam.Map(_save, output_metadata, work)


@contextlib.contextmanager
def _context(temp_dir: str) -> Iterator[None]:
    """An object store has no folders, so the launcher need not have TensorFlow's client make any.

    That client ignores Beam's credentials and any emulator.
    """
    with tft_beam.Context(temp_dir=temp_dir), contextlib.ExitStack() as stack:
        if is_url(temp_dir):
            stack.enter_context(mock.patch.object(tf.io.gfile, "makedirs"))
        yield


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


def _analyzed_runs(work: Work) -> list[tuple[str, int]]:
    splits = work.decoded.splits
    tasks = [(s, i) for s in work.analyzed_splits(splits) for i in range(len(splits[s].runs))]
    return sorted(tasks, key=lambda task: -splits[task[0]].runs[task[1]].num_bytes)


def _record_batches(task: tuple[str, int], work: Work) -> Iterator[pa.RecordBatch]:
    split, index = task
    run = work.decoded.splits[split].runs[index]
    inputs = _inputs(work.schema)
    staged = {name: f for name, f in work.staged_features(split).items() if name in inputs}
    present = [name in staged for name in work.schema.analyzed] or [False]
    for columns in runs.RunReader(work.staging, run, staged).batches(_BATCH_BYTES):
        count = len(columns[runs.KEY])
        columns[PRESENT] = np.tile(np.array(present, np.int64), (count, 1))
        yield pa.record_batch({n: _list_array(f, columns.get(n), count) for n, f in inputs.items()})
    work.mark("analyze", run.path.replace("/", "-") + f"-{run.index_offset}", run.num_bytes)


def _list_array(feature: Feature, column: np.ndarray | None, count: int) -> pa.Array:
    if feature.varies:
        return cols.to_arrow(
            feature, cols.empty_lists(feature, count) if column is None else column
        )
    if column is None:
        column = np.zeros((count, feature.fixed_size), feature.staged_dtype)
    return pa.LargeListArray.from_arrays(np.arange(count + 1) * feature.fixed_size, column.ravel())


def _save(saved_model: str, metadata: Any, work: Work) -> None:
    """Copies the transform into staging through Beam, which reaches more stores than TensorFlow."""
    loader = tft.saved.saved_transform_io_v2.SavedModelLoader(saved_model)
    request = tf.constant(REQUEST, tf.int64, [1, *_inputs(work.schema)[PRESENT].fixed_shape])
    table = tf.io.parse_tensor(
        loader.apply_transform_model({PRESENT: request})[TABLE][0], tf.float64
    )
    try:
        described = statistics.describe(
            table.numpy(), work.schema.analyzed, work.scaling.per_channel
        )
    except JobError as error:
        work.fail(error)
    specs = tft.tf_metadata.schema_utils.schema_as_feature_spec(metadata.schema).feature_spec
    schema = tft.tf_metadata.schema_utils.schema_from_feature_spec(
        {name: spec for name, spec in specs.items() if name != TABLE}
    )

    def copy(folder: str, name: str) -> None:
        for found in storage.walk(folder):
            relative = found.path[len(folder) + 1 :]
            if not relative.startswith("."):
                storage.write(work.path(f"transform/{name}/{relative}"), storage.read(found.path))

    copy(saved_model, tft.TFTransformOutput.TRANSFORM_FN_DIR)
    with tempfile.TemporaryDirectory() as folder:
        tft.tf_metadata.metadata_io.write_metadata(tft.DatasetMetadata(schema), folder)
        copy(folder, tft.TFTransformOutput.TRANSFORMED_METADATA_DIR)
    storage.write_json(work.path("figures.json"), described)
