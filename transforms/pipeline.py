"""The stages of a run in their order, and the thin layer of Beam over them.

    Planned -> Decode -> MergeChunks -> FindRepeats -> MeasureRecords -> Analyze -> WriteShards

A job may put the stage `Regroup` before `Decode`.

Each collection between two stages has exactly one element: the state of the run so far. The records
themselves stay in the staging folder. Building the pipeline reads and writes nothing there.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from schemas.dataset import Schema
from schemas.input_access import InputAccess
from shardmill.storage import retries
from transforms import tasks
from transforms.analyze.analysis import Analyzed, NewTransform, StagedTransform
from transforms.analyze.measurement import Measured, MeasureRecords
from transforms.decode.regrouping import Regroup
from transforms.decode.stage import Decode, id_of
from transforms.decode.tally import Tally
from transforms.shuffle.merging import MergeChunks
from transforms.shuffle.repeats import FindRepeats
from transforms.spreading import OnePerKey, SpreadTasks
from transforms.write.stage import WriteShards

METRICS_NAMESPACE = "shardmill"


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages of one run, each with all that it needs to know.

    Attributes:
        transform: Either the request for a new transform, or another run's saved transform.
        regroup: The job's stage before decoding, if it has one.
    """

    schema: Schema
    decode: Decode
    merge: MergeChunks
    find_repeats: FindRepeats
    measure: MeasureRecords
    transform: NewTransform | StagedTransform
    write: WriteShards
    regroup: Regroup | None = None

    @property
    def before_analysis(self) -> list[tasks.Stage[Any, Any]]:
        """The stages between decoding and the analysis, in their order."""
        return [self.merge, self.find_repeats, self.measure]


@dataclasses.dataclass(eq=False)
class DecodeUnits(beam.PTransform):
    """Takes a `Planned` run and gives a `Decoded` one."""

    stage: Decode
    regroup: Regroup | None = None

    def default_label(self) -> str:
        return "Decode"

    def expand(self, planned: beam.PCollection) -> beam.PCollection:
        if self.regroup:
            planned |= "Regroup" >> RunStage(self.regroup, InputAccess.of(self.stage.decoder))
        plan = beam.pvalue.AsSingleton(planned)
        work = planned | "Units" >> SpreadTasks(self.stage.list_units)
        if self.stage.has_archives:
            divide = beam.FlatMap(_divide_archive, self.stage).with_output_types(tuple[str, Any])
            work = work | "DivideArchives" >> divide | "FanOut" >> OnePerKey()
        return (
            work
            | "Stage" >> beam.FlatMap(_decode_work, self.stage, plan)
            | "Sum" >> beam.CombineGlobally(SumTallies())
            | "Check" >> beam.Map(_finish_decoding, self.stage, plan)
        )


@dataclasses.dataclass(eq=False)
class AnalyzeAndWrite(beam.PTransform):
    """Takes a `Decoded` run and gives a `Written` one, which is ready to be published.

    Attributes:
        is_measured: Whether the input is a `Measured` run instead.
    """

    stages: Stages
    is_measured: bool = False

    def expand(self, state: beam.PCollection) -> beam.PCollection:
        if not self.is_measured:
            for stage in self.stages.before_analysis:
                state |= type(stage).__name__ >> RunStage(stage)
        return (
            state
            | "Analyze" >> self._analyze()
            | "WriteShards" >> RunStage(self.stages.write)
            | "Count" >> beam.Map(_count_written)
        )

    def _analyze(self) -> beam.PTransform:
        stages, transform = self.stages, self.stages.transform
        if isinstance(transform, StagedTransform):
            return beam.Map(_with_transform, transform)
        # These import TensorFlow, which takes seconds and which decoding does not need.
        from transforms.analyze.graph import Preprocessing
        from transforms.analyze.stage import Analyze
        from transforms.analyze.step_tracing import traced

        preprocessing = Preprocessing(
            stages.schema,
            stages.write.settings,
            stages.write.staging,
            traced(transform.step, stages.schema) if transform.step else None,
            transform.given_statistics,
        )
        return Analyze(preprocessing)


class WaitUntilMeasured(beam.PTransform):
    """Takes a `RunControl`, and gives the `Measured` run once another pipeline has delivered it."""

    def expand(self, control: beam.PCollection) -> beam.PCollection:
        # The local runner first runs all stages that take no input, such as tf.Transform's first
        # tracing. The grouping puts the waiting into a stage that comes after those.
        return control | beam.WithKeys(0) | OnePerKey() | beam.Map(_wait_until_measured)


@dataclasses.dataclass(eq=False)
class RunStage(beam.PTransform):
    """Runs a `tasks.Stage`: it lists the tasks, spreads them, and combines their results.

    Attributes:
        access: The input's storage options, for a stage whose tasks read the input.
    """

    stage: tasks.Stage[Any, Any]
    access: InputAccess = InputAccess()

    def expand(self, state: beam.PCollection) -> beam.PCollection:
        results = (
            state
            | "Tasks" >> SpreadTasks(_begin_stage, self.stage)
            | "Run" >> beam.Map(_run_task, self.stage, self.access)
        )
        return state | "Combine" >> beam.Map(_end_stage, self.stage, beam.pvalue.AsList(results))


class SumTallies(beam.CombineFn):
    """Adds up the tallies of units."""

    def create_accumulator(self) -> Tally:
        return Tally()

    def add_input(self, total: Tally, tally: Tally) -> Tally:
        return total.add(tally)

    def merge_accumulators(self, totals: Iterable[Tally]) -> Tally:
        return functools.reduce(Tally.add, totals, Tally())

    def extract_output(self, total: Tally) -> Tally:
        return total


# Beam turns annotations into type hints, and cannot do so for our generic classes and unions. So
# the functions that it calls are annotated with `Any`.


def _divide_archive(unit: Any, stage: Any) -> Iterator[tuple[str, Any]]:
    with retries.waiting():
        for work in InputAccess.of(stage.decoder).applied_to(stage.divide_archive(unit)):
            yield id_of(work), work


def _decode_work(work: Any, stage: Any, planned: Any) -> Iterator[Any]:
    with retries.waiting():
        tallies = stage.run_work(work, planned.schema.load())
        for tally in InputAccess.of(stage.decoder).applied_to(tallies):
            _count("records_read", tally.read)
            _count("records_skipped", tally.skipped.total())
            _count("records_rejected", tally.rejected.total())
            yield tally


def _finish_decoding(total: Any, stage: Any, planned: Any) -> Any:
    return stage.finish(planned, total)


def _begin_stage(state: Any, stage: Any) -> list[Any]:
    return [(state, task) for task in tasks.begin_stage(stage, state)]


def _run_task(state_and_task: Any, stage: Any, access: Any) -> Any:
    with access.applied():
        return tasks.run_task(stage, *state_and_task)


def _end_stage(state: Any, stage: Any, results: Any) -> Any:
    return tasks.end_stage(stage, state, results)


def _wait_until_measured(control: Any) -> Any:
    return control.wait_for(Measured)


def _with_transform(measured: Any, transform: Any) -> Any:
    return Analyzed.of(measured, transform)


def _count_written(written: Any) -> Any:
    shards = written.shards.load()
    _count("records_written", sum(shard.num_records for shard in shards))
    _count("bytes_written", sum(shard.num_bytes for shard in shards))
    return written


def _count(name: str, amount: int) -> None:
    """Adds to a Beam counter. These are only for display, and the manifest uses the tallies."""
    Metrics.counter(METRICS_NAMESPACE, name).inc(amount)
