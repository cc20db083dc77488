"""The analyze stage: tf.Transform's `AnalyzeDataset` makes the transform, which is then staged."""

import dataclasses
import importlib
import tempfile
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor

from schemas import step_outputs
from schemas.errors import JobError, UsageError
from shardmill import storage
from shardmill.format.features import Feature
from transforms.analyze import analyzers, graph
from transforms.analyze.analysis import Analyzed, StagedTransform, Statistics, percentiles_to_find
from transforms.analyze.feeding import Feed
from transforms.analyze.graph import Preprocessing, ScalingTable, tft
from transforms.analyze.measurement import Measured
from transforms.analyze.saved_transform import scratch_folder
from transforms.analyze.step_tracing import example_dtype
from transforms.analyze.tft_files import (
    TRACING_STEP,
    TftFiles,
    send_through_staging,
    temp_dir_while_building,
)
from transforms.decode import totals
from transforms.spreading import SpreadTasks
from transforms.staging.control import RunControl
from transforms.staging.values import stage_value
from transforms.tasks import Task

tft_beam = importlib.import_module("tensorflow_transform.beam")  # this must follow `import_tft`

_PROGRESS_NAME = "analyze"
_TRACING_LOCK = threading.Lock()


@dataclasses.dataclass(eq=False)
class Analyze(beam.PTransform):
    """Takes a `Measured` run and gives an `Analyzed` one."""

    preprocessing: Preprocessing

    def expand(self, measured: beam.PCollection) -> beam.PCollection:
        feed, staging = Feed(self.preprocessing), self.preprocessing.staging
        batches = (
            measured
            | "Chunks" >> SpreadTasks(_list_tasks, feed)
            | "Read" >> beam.FlatMap(_read_batches, feed).with_output_types(pa.RecordBatch)
        )
        with temp_dir_while_building(staging) as temp_dir, tft_beam.Context(temp_dir=temp_dir):
            analyze_dataset = tft_beam.AnalyzeDataset(self.preprocessing.__call__)
            saved_model, metadata = (batches, feed.adapter_config()) | analyze_dataset
        own_label = batches.producer.parent.full_label
        send_through_staging(measured.pipeline, own_label, TftFiles(staging))
        trace_one_at_a_time(measured.pipeline)
        results = map(beam.pvalue.AsSingleton, (saved_model, metadata.deferred_metadata))
        return measured | "Save" >> beam.Map(_stage_transform, *results, feed)


def _list_tasks(state: Any, feed: Feed) -> list[tuple[Measured, Task]]:
    control, step = RunControl(feed.preprocessing.staging), feed.preprocessing.step
    with control.supervising():
        for split in state.parts_of(state.analyzed_splits):
            if step and (absent := sorted({*step.analyzes} - {*state.features(split)})):
                raise UsageError(
                    f"preprocessing_fn analyzes {absent[0]}, which the split {split} lacks. Name "
                    "the splits that have it with --analyze."
                )
        tasks = feed.list_tasks(state)
    control.mark_stage_begun(_PROGRESS_NAME, sum(task.weight for task in tasks))
    return [(state, task) for task in tasks]


def _read_batches(state_and_task: Any, feed: Feed) -> Iterator[pa.RecordBatch]:
    state, task = state_and_task
    control = RunControl(feed.preprocessing.staging)
    with control.supervising():
        yield from feed.batches(state, task.work)
    control.mark_task_done(_PROGRESS_NAME, task.id, task.weight)


def _stage_transform(state: Any, model: str, metadata: Any, feed: Feed) -> Analyzed:
    """Reads the results out of the last SavedModel, and stages the files that get published."""
    preprocessing, staging = feed.preprocessing, feed.preprocessing.staging
    control = RunControl(staging)
    with control.supervising(), scratch_folder() as saved_model:
        TftFiles(staging).get_model(model, saved_model)
        results = _read_results(saved_model, state, feed)
        if graph.FOUND_ROW_COUNT in results:
            counted = analyzers.RowCount(*map(int, results[graph.FOUND_ROW_COUNT]))
            feed.check_counted_once(state, counted)
        statistics = stage_value(
            staging, "statistics", _statistics(preprocessing, results), Statistics
        )
        folder, names = staging.locate(staging.new_name("transform")), tft.TFTransformOutput
        _copy_folder(saved_model, f"{folder}/{names.TRANSFORM_FN_DIR}")
        outputs = tft.tf_metadata.schema_utils.schema_as_feature_spec(metadata.schema).feature_spec
        outputs = {n: spec for n, spec in outputs.items() if n not in graph.RESULT_OUTPUTS}
        _write_metadata(outputs, f"{folder}/{names.TRANSFORMED_METADATA_DIR}")
        inputs = {n: _parsing_spec(f) for n, f in preprocessing.schema.transform_inputs.items()}
        _write_metadata(inputs, f"{folder}/{names.RAW_METADATA_DIR}")
    control.mark_stage_ended(_PROGRESS_NAME)
    return Analyzed.of(state, StagedTransform(folder, statistics))


def _read_results(saved_model: str, state: Measured, feed: Feed) -> dict[str, np.ndarray]:
    """Runs the saved transform on one row, and returns those `RESULT_OUTPUTS` that it has.

    tf.Transform makes up the inputs that it is not given, and runs the whole graph on them. A
    user's step may fail on such values, as on an empty string, so a step is given a real record.
    """
    inputs = {graph.ROW_IDS: tf.constant([0], tf.int64)}
    if feed.preprocessing.step and state.splits:
        inputs = feed.one_record(state)
    loader = tft.saved.saved_transform_io_v2.SavedModelLoader(saved_model)
    outputs = loader.apply_transform_model(inputs)
    return {
        name: tf.io.parse_tensor(outputs[name][0], tf.float64).numpy()
        for name in graph.RESULT_OUTPUTS
        if name in outputs
    }


def _statistics(preprocessing: Preprocessing, results: Mapping[str, np.ndarray]) -> Statistics:
    """Turns what the graph has found into the manifest's entries."""
    features, settings = preprocessing.analyzed_features, preprocessing.settings
    given = preprocessing.given_statistics
    statistics: dict[str, Any] = {}
    normalization: dict[str, Any] = {}
    start = 0
    for name, feature in features.items():
        channels = slice(start, start + feature.num_channels)
        start = channels.stop
        if given is None:
            found = results[graph.FOUND_TOTALS][:, channels]
            if not np.isfinite(found[:, found[totals.COUNT] > 0]).all():  # the input was finite
                raise JobError(f"the job's preprocessing_fn gives NaN or infinity for {name}.")
            statistics |= analyzers.statistics_by_feature(found, [feature])
        else:
            statistics[name] = given[name]
        columns = channels if settings.per_channel else channels.start
        table = ScalingTable(*results[graph.FOUND_SCALING][:, columns].tolist())
        normalization[name] = {"scale": table.factor, "offset": table.shift}
        if percentiles_to_find(settings):
            normalization[name]["percentiles"] = [table.low, table.high]
        if settings.clip:
            normalization[name]["clip"] = [table.clip_low, table.clip_high]
    return Statistics(statistics, normalization, step_outputs.to_json(preprocessing.step_outputs))


def _parsing_spec(feature: Feature) -> Any:
    """Returns a feature's spec for `tf.io.parse_example`, which knows only int64 and float32."""
    dtype = example_dtype(tf.as_dtype(feature.staged_dtype))
    if not feature.varies:
        return tf.io.FixedLenFeature(feature.shape, dtype)
    rows = [tf.io.RaggedFeature.UniformRowLength(size) for size in feature.fixed_shape]
    return tf.io.RaggedFeature(dtype, feature.name, rows, tf.int64)


def _write_metadata(feature_spec: Mapping[str, Any], target: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        metadata = tft.DatasetMetadata.from_feature_spec(feature_spec)
        tft.tf_metadata.metadata_io.write_metadata(metadata, folder)
        _copy_folder(folder, target)


def _copy_folder(folder: str, target: str) -> None:
    for name in storage.files_under(folder):
        if not name.startswith("."):
            storage.write(f"{target}/{name}", storage.read(f"{folder}/{name}"))


def trace_one_at_a_time(pipeline: beam.Pipeline) -> None:
    """Puts a lock around the steps in which tf.Transform traces, wherever the pipeline has them.

    tf.Transform keeps the state of a tracing in a global. Each `AnalyzeDataset` starts one without
    waiting for its input, so on a runner whose workers have threads, two of them would collide.
    """
    pipeline.visit(_LockTracingSteps())


class _LockTracingSteps(PipelineVisitor):
    def visit_transform(self, node: AppliedPTransform) -> None:
        step = node.transform
        if node.full_label.endswith(TRACING_STEP) and not isinstance(step.fn, _LockedDoFn):
            step.fn = step.dofn = _LockedDoFn(step.fn)


class _LockedDoFn(beam.DoFn):
    def __init__(self, tracing: beam.DoFn) -> None:
        self._tracing = tracing

    def process(self, element: Any, *args: Any) -> list[str]:
        with _TRACING_LOCK:
            return list(self._tracing.process(element, *args))
