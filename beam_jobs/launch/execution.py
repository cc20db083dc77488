"""Runs a job's stages as a Beam pipeline, on this machine or on a cluster."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions, TypeOptions

from beam_jobs.launch.progress import Progress
from beam_jobs.runners import own_code, process_settings, shipping
from beam_jobs.runners.local import LocalEngine, RememberingOptions
from beam_jobs.runners.remote import RemoteJob
from schemas.errors import JobError
from transforms import tasks
from transforms.analyze.analysis import NewTransform
from transforms.analyze.measurement import Measured
from transforms.decode.stage import Decode
from transforms.decode.tally import Decoded, Planned
from transforms.pipeline import (
    METRICS_NAMESPACE,
    AnalyzeAndWrite,
    DecodeUnits,
    RunStage,
    Stages,
    WaitUntilMeasured,
)
from transforms.staging.control import RunControl, StoppedError
from transforms.write.stage import Written

# A stage that handles fewer bytes than this is done before Beam could have spread its tasks.
_LIGHT_STAGE_BYTES = 16 << 20


class Execution:
    """The Beam side of one run of a job.

    Attributes:
        metrics: The job's Beam counters, once it has run.
    """

    def __init__(
        self, stages: Stages, planned: Planned, options: PipelineOptions, progress: Progress
    ) -> None:
        self.metrics: dict[str, int] = {}
        self._stages = stages
        self._planned = planned
        self._options = options
        self._progress = progress
        self._control = RunControl(stages.decode.staging)
        self._first_bars = ["read", "decode"] if stages.regroup else ["decode"]
        self._later_bars = ["write"]
        if isinstance(stages.transform, NewTransform):
            self._later_bars = ["analyze", "write"]

    def run_here(self, engine: LocalEngine, num_units: int) -> Written:
        """Runs the stages on this machine, in two halves.

        The first half decodes and measures, and needs no TensorFlow. The second half analyzes and
        writes, and gets ready while the first runs.
        """
        decode = dataclasses.replace(
            self._stages.decode,
            cores_per_unit=max(1, engine.workers // num_units),
            archive_threads=engine.threads,
        )
        self._options.view_as(TypeOptions).pipeline_type_check = False  # slow, and ours are tested
        self._options = self._options.view_as(RememberingOptions)
        if engine.notice:
            self._progress.notice(engine.notice)
        if engine.start == "fork":
            self._run_halves_at_once(engine, decode)
        else:
            self._run_halves_in_turn(engine, decode)
        return self._control.collect(Written)

    def run_on_cluster(self, runner: Any = None) -> Written:
        """Runs the stages on a cluster, and waits for them. `submit` describes the arguments."""
        try:
            self.submit(runner)
        except Exception:
            if runner:  # its workers may be in the middle of a bundle
                with contextlib.suppress(OSError):
                    self._control.stop()
            raise
        return self._control.collect(Written)

    def submit(
        self, runner: Any = None, last_step: Callable[[Written], None] | None = None
    ) -> None:
        """Runs all stages as one pipeline. For a Dataflow template, it is only described.

        Args:
            runner: A runner that drives the cluster from this process, as ours for Dask does.
                Without it, Beam's options name the runner.
            last_step: What a worker does with the result. By default it is left for the launcher.
        """
        _import_tensorflow()
        stages = self._stages
        steps = [DecodeUnits(stages.decode, stages.regroup), AnalyzeAndWrite(stages)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(own_code.by_value(type(self._stages.decode.decoder)))
            if runner is None:
                stack.enter_context(shipping.shipped(self._options, self._progress.notice))
            self._run(runner, self._planned, steps, self._first_bars + self._later_bars, last_step)

    def _run_halves_at_once(self, engine: LocalEngine, decode: Decode) -> None:
        """Runs the second half in a process of its own, from the start.

        That process imports TensorFlow, forks its workers, builds its pipeline and traces the
        transform. Only then does it wait for the first half's result.
        """
        # This module uses Beam's internals, so importing it could fail on an untested release.
        from beam_jobs.runners.forked_call import ForkedCall

        def second_half() -> dict[str, int]:
            _import_tensorflow()
            steps = [WaitUntilMeasured(), AnalyzeAndWrite(self._stages, is_measured=True)]
            with engine.runner() as runner:
                self._run(runner, self._control, steps, progress_bars=[])
            return self.metrics

        with contextlib.closing(ForkedCall(second_half)) as call:
            with engine.runner() as runner:
                self._control.deliver(self._decode_and_measure(runner, decode))
            with self._progress.watching(self._control, self._later_bars, math.inf):
                self.metrics |= call.result()

    def _run_halves_in_turn(self, engine: LocalEngine, decode: Decode) -> None:
        """Runs both halves from this process. Only the import of TensorFlow is done ahead."""
        background = ThreadPoolExecutor(1)
        # Started any sooner, the import would only take the GIL from the building of the pipeline.
        start_import = functools.cache(lambda: background.submit(_import_tensorflow))
        with engine.runner(when_planned=start_import) as runner, background:
            measured = self._decode_and_measure(runner, decode)
            start_import().result()
        with engine.runner() as runner:
            rest = AnalyzeAndWrite(self._stages, is_measured=True)
            self._run(runner, measured, [rest], self._later_bars)

    def _decode_and_measure(self, runner: Any, decode: Decode) -> Measured:
        """Runs the first half. Light stages after decoding run in the launcher itself."""
        first = DecodeUnits(decode, self._stages.regroup)
        self._run(runner, self._planned, [first], self._first_bars)
        state: Any = self._control.collect(Decoded)
        stages = self._stages.before_analysis
        while stages and _is_light(stages[0], state):
            try:
                state = tasks.run_here(stages.pop(0), state)
            except StoppedError:
                _check_claim(self._control)
                raise
        if not stages:
            return cast(Measured, state)
        steps = [type(stage).__name__ >> RunStage(stage) for stage in stages]
        self._run(runner, state, steps, progress_bars=[])
        return self._control.collect(Measured)

    def _run(
        self,
        runner: Any,
        start: Any,
        steps: list[beam.PTransform],
        progress_bars: list[str],
        last_step: Callable[[Written], None] | None = None,
    ) -> None:
        max_rejects = self._stages.decode.reject_limit.count
        launcher = PipelineLauncher(self._options, self._control, self._progress, Written)
        self.metrics |= launcher.run(runner, start, steps, progress_bars, max_rejects, last_step)


@dataclasses.dataclass(frozen=True)
class PipelineLauncher:
    """Runs a pipeline whose one element is the state of a run, and shows its progress.

    Attributes:
        result_class: The class of the last state. When a remote runner stops answering, a delivered
            result of this class shows that the pipeline has ended.
    """

    options: PipelineOptions
    control: RunControl
    progress: Progress
    result_class: type

    def run(
        self,
        runner: Any,
        start: Any,
        steps: list[beam.PTransform],
        progress_bars: list[str],
        max_rejects: float = math.inf,
        last_step: Callable[[Any], None] | None = None,
    ) -> dict[str, int]:
        """Returns our Beam counters. A task's own error is raised without the runner's wrapping.

        Args:
            runner: A runner that this process drives, or None for the one that the options name.
            start: The first state.
            last_step: What a worker does with the last state. By default it delivers the state.
        """
        control, remote = self.control, None
        if runner is None:
            has_delivered = functools.partial(control.has_delivered, self.result_class)
            remote = RemoteJob(self.options, control, has_delivered, self.progress.notice)
        try:
            pipeline = beam.Pipeline(runner, self.options)
            state = pipeline | beam.Create([start])
            for step in steps:
                state |= step
            _ = state | "Deliver" >> beam.Map(last_step or control.deliver)
            with self.progress.watching(control, progress_bars, max_rejects):
                result = remote.run(pipeline) if remote else pipeline.run()
        except KeyboardInterrupt:
            if not remote:  # a remote job has stopped itself already
                control.stop()
            raise
        except Exception as error:
            _check_claim(control)
            if reported := control.reported_error():
                raise reported from None
            if remote and not isinstance(error, JobError):
                lines = str(error).strip().splitlines() or [repr(error)]
                raise JobError("the runner failed: " + "\n".join(lines[-8:])) from error
            raise
        if result is None:
            return {}
        _check_claim(control)
        return _counters_of(result)


def _is_light(stage: tasks.Stage[Any, Any], state: Any) -> bool:
    return sum(task.weight for task in stage.list_tasks(state)) <= _LIGHT_STAGE_BYTES


def _check_claim(control: RunControl) -> None:
    if not control.has_claim():
        raise JobError(
            f"{control.staging.root} was cleared during this run, so it publishes "
            "nothing. Another run may have taken the output over."
        )


def _import_tensorflow() -> None:
    with process_settings.native_noise_muted(), process_settings.objects_kept():
        from transforms.analyze.stage import Analyze  # noqa: F401


def _counters_of(result: Any) -> dict[str, int]:
    """Returns our Beam counters. Not every runner reports them, and no run fails for that."""
    totals: dict[str, int] = {}
    with contextlib.suppress(Exception):
        found = result.metrics().query(MetricsFilter().with_namespace(METRICS_NAMESPACE))
        for counter in found["counters"]:
            name = counter.key.metric.name
            totals[name] = totals.get(name, 0) + counter.result
    return totals
