"""Makes the steps in which tf.Transform traces take turns within a process.

tf.Transform keeps the state of a tracing in a global. Each `AnalyzeDataset` begins one without
waiting for its input, so on a runner whose workers have threads, two of them would collide.
"""

import dataclasses
import importlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import tensorflow as tf
from apache_beam.pipeline import AppliedPTransform, PipelineVisitor
from tfx_bsl.tfxio.tensor_adapter import TensorAdapter

from schemas import step_outputs
from schemas.dataset import Schema
from schemas.errors import UsageError
from shardmill.format.features import Feature
from transforms.analyze import statistics
from transforms.analyze.analysis import Analysis, Statistics, analyzed_splits
from transforms.analyze.analyzers import stamps
from transforms.analyze.feeding import Feed, RunTask, adapter_config
from transforms.analyze.graph import PRESENT, REQUESTS, TABLE, Preprocessing, measuring, tft
from transforms.analyze.measurement import Measured, measurement_of
from transforms.decode.tally import Decoded
from transforms.io import storage
from transforms.staging.control import Mailbox, Marks, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import SpreadTasks

_TRACING_STEP = "[tf_v2_only]/CreateSavedModel"  # how tf.Transform ends the label of each
_TURN = threading.Lock()


def trace_one_at_a_time(pipeline: beam.Pipeline) -> None:
    """Applies to every `AnalyzeDataset` that the pipeline has so far."""
    pipeline.visit(_Visitor())


class _InTurn(beam.DoFn):
    def __init__(self, tracing: beam.DoFn) -> None:
        self._tracing = tracing

    def process(self, element: Any, *args: Any) -> list[str]:
        with _TURN:
            return list(self._tracing.process(element, *args))


class _Visitor(PipelineVisitor):
    def visit_transform(self, node: AppliedPTransform) -> None:
        step = node.transform
        if node.full_label.endswith(_TRACING_STEP) and not isinstance(step.fn, _InTurn):
            step.fn = step.dofn = _InTurn(step.fn)


# The analyze stage: tf.Transform adds up what was decoded, and saves the transform.


tft_beam = importlib.import_module("tensorflow_transform.beam")  # only after `import_tft`

_REDUCTIONS_TOGETHER = 48  # a bundle costs more than many of them


@dataclasses.dataclass(frozen=True)
class _Chosen:
    decoded: Decoded
    splits: list[str]


@dataclasses.dataclass(eq=False)
class Analyze(beam.PTransform):
    """One `Decoded` to one `Analysis`.

    Attributes:
        pattern: Of the splits to analyze; None for the default.
        temp_dir: Where tf.Transform's own files go. TensorFlow must reach it from every worker.
    """

    staging: Staging
    preprocessing: Preprocessing
    pattern: str | None
    temp_dir: str

    def expand(self, decoded: beam.PCollection) -> beam.PCollection:
        staging, steps = self.staging, self.preprocessing
        feed = Feed.of(steps.schema, steps.by_record)
        chosen = decoded | "Choose" >> beam.Map(_chosen, self.pattern, steps, staging)
        saved_model, metadata = _analyzed(chosen, feed, steps.__call__, staging, self.temp_dir)
        sides = map(beam.pvalue.AsSingleton, (metadata.deferred_metadata, chosen))
        analysis = saved_model | "Save" >> beam.Map(_save, *sides, feed, steps, staging)
        if not feed.by_record or not steps.schema.analyzed:
            return analysis
        return (decoded, analysis) | Measure(staging, steps.schema, self.temp_dir)


@dataclasses.dataclass(eq=False)
class Measure(beam.PTransform):
    """One `Decoded` and one `Analysis` that has not seen its reductions, to a whole `Analysis`."""

    staging: Staging
    schema: Schema
    temp_dir: str

    def expand(self, inputs: Any) -> beam.PCollection:
        decoded, analysis = inputs[0], beam.pvalue.AsSingleton(inputs[1])
        feed = Feed.of(self.schema, transforms=False)
        chosen = decoded | "Choose" >> beam.Map(_as_chosen_for, analysis)
        saved_model, _ = _analyzed(chosen, feed, measuring, self.staging, self.temp_dir)
        arguments = (analysis, beam.pvalue.AsSingleton(chosen), feed, self.staging)
        return saved_model | "Save" >> beam.Map(_with_measurement, *arguments)


def _analyzed(
    chosen: beam.PCollection, feed: Feed, fn: Callable[..., Any], staging: Staging, temp_dir: str
) -> Any:
    batches = (
        chosen
        | "Runs" >> SpreadTasks(_groups_of_tasks, feed, staging)
        | "Read" >> beam.FlatMap(_batches, feed, staging).with_output_types(pa.RecordBatch)
    )
    with tft_beam.Context(temp_dir=temp_dir):
        transform = (batches, adapter_config(feed)) | "Analyzers" >> tft_beam.AnalyzeDataset(fn)
    trace_one_at_a_time(chosen.pipeline)
    return transform


def _chosen(
    decoded: Decoded, pattern: str | None, steps: Preprocessing, staging: Staging
) -> _Chosen:
    with Mailbox(staging).reporting_errors():
        is_given = steps.given is not None
        splits = [] if is_given else analyzed_splits(pattern, decoded.parts_by_split())
        for part in decoded.parts_of(splits):
            if steps.own and (absent := sorted({*steps.own.analyzes} - {*decoded.features(part)})):
                raise UsageError(
                    f"preprocessing_fn analyzes {absent[0]}, which the split {part} lacks. Name "
                    "the splits that have it with --analyze."
                )
        return _Chosen(decoded, splits)


def _as_chosen_for(decoded: Decoded, analysis: Analysis) -> _Chosen:
    return _Chosen(decoded, analysis.splits)


def _tasks(chosen: _Chosen, feed: Feed, staging: Staging) -> list[RunTask]:
    StopFlag(staging).check()
    with Mailbox(staging).reporting_errors():
        tasks = feed.tasks(chosen.decoded, chosen.splits)
    Marks(staging, "analyze").begin(sum(task.run.num_bytes for task in tasks))
    return tasks


def _groups_of_tasks(chosen: _Chosen, feed: Feed, staging: Staging) -> list[list[RunTask]]:
    tasks, size = _tasks(chosen, feed, staging), 1 if feed.by_record else _REDUCTIONS_TOGETHER
    return [tasks[start : start + size] for start in range(0, len(tasks), size)]


def _batches(tasks: Any, feed: Feed, staging: Staging) -> Iterator[pa.RecordBatch]:
    StopFlag(staging).check()
    with Mailbox(staging).reporting_errors():
        for task in tasks:
            yield from feed.batches(task, staging.root)
    name = f"{tasks[0].run.path.replace('/', '-')}-{tasks[0].run.index_offset}"
    Marks(staging, "analyze").finish_task(name, sum(task.run.num_bytes for task in tasks))


def _save(
    saved_model: str,
    metadata: Any,
    chosen: _Chosen,
    feed: Feed,
    steps: Preprocessing,
    staging: Staging,
) -> Analysis:
    """Copies the transform into staging, which may be on a store that TensorFlow cannot reach."""
    with Mailbox(staging).reporting_errors():
        table, measured = _results(saved_model, chosen, feed, staging)
        described = statistics.describe(table, steps.analyzed, steps.settings)
    described = dataclasses.replace(described, outputs=step_outputs.to_json(steps.outputs))
    specs = tft.tf_metadata.schema_utils.schema_as_feature_spec(metadata.schema).feature_spec
    folders = {
        tft.TFTransformOutput.TRANSFORMED_METADATA_DIR: {
            n: s for n, s in specs.items() if n != TABLE
        },
        tft.TFTransformOutput.RAW_METADATA_DIR: {
            name: _parsing_spec(feature) for name, feature in steps.schema.transform_inputs.items()
        },
    }
    target = staging.locate(staging.new_name("transform"))
    _copy(saved_model, f"{target}/{tft.TFTransformOutput.TRANSFORM_FN_DIR}")
    for name, own in folders.items():
        with tempfile.TemporaryDirectory() as folder:
            tft.tf_metadata.metadata_io.write_metadata(
                tft.DatasetMetadata.from_feature_spec(own), folder
            )
            _copy(folder, f"{target}/{name}")
    stored = stage_value(staging, "statistics", described, Statistics)
    return Analysis(target, stored, chosen.splits, measured)


def _parsing_spec(feature: Feature) -> Any:
    """A `tf.train.Example` has only the widest kind of integer, and the narrow kind of float."""
    kind = tf.as_dtype(feature.staged_dtype)
    dtype = kind if kind == tf.string else tf.float32 if kind.is_floating else tf.int64
    if not feature.varies:
        return tf.io.FixedLenFeature(feature.shape, dtype)
    rows = [tf.io.RaggedFeature.UniformRowLength(size) for size in feature.fixed_shape]
    return tf.io.RaggedFeature(dtype, feature.name, rows, tf.int64)


def _with_measurement(
    saved_model: str, analysis: Analysis, chosen: _Chosen, feed: Feed, staging: Staging
) -> Analysis:
    with Mailbox(staging).reporting_errors():
        return dataclasses.replace(
            analysis, measured=_results(saved_model, chosen, feed, staging)[1]
        )


def _results(
    saved_model: str, chosen: _Chosen, feed: Feed, staging: Staging
) -> tuple[np.ndarray, StagedValue[Measured]]:
    """The table of statistics, and the measurement if the analyzers were fed reductions."""
    StopFlag(staging).check()
    loader = tft.saved.saved_transform_io_v2.SavedModelLoader(saved_model)
    width = feed.inputs[PRESENT].fixed_size
    requests = tf.constant([[request] * width for request in REQUESTS], tf.int64)
    tasks, others = feed.tasks(chosen.decoded, chosen.splits), {}
    if feed.by_record:  # the whole graph runs, and a user's step may fail on stand-ins
        first = next(feed.batches(tasks[0], staging.root))
        tensors = TensorAdapter(adapter_config(feed)).ToBatchTensors(first)
        others = {name: tf.gather(t, [0] * len(REQUESTS)) for name, t in tensors.items()}
    answers = loader.apply_transform_model(others | {PRESENT: requests})[TABLE]
    table, stamped, total = (tf.io.parse_tensor(answer, tf.float64).numpy() for answer in answers)
    features, measured = chosen.decoded.schema.load().analyzed, Measured()
    if table.size or (features and not feed.by_record):  # or no analyzer of ours has run
        feed.check_counted_once(tasks, stamps.Total(*map(int, stamped)))
    if features and not feed.by_record:
        measured = Measured(*(measurement_of(half, features) for half in np.hsplit(total, 2)))
    Marks(staging, "analyze").end()
    return table, stage_value(staging, "measured", measured, Measured)


def _copy(folder: str, target: str) -> None:
    for found in storage.walk(folder):
        relative = found.path.removeprefix(f"{folder}/")
        if not relative.startswith("."):
            storage.write(f"{target}/{relative}", storage.read(found.path))
