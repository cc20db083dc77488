"""Running the stages as a Beam pipeline, here or on a cluster."""

import contextlib
import dataclasses
import functools
import glob
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, TypeOptions

from beam_jobs.launch.graph import Stages
from beam_jobs.launch.progress import Progress
from beam_jobs.runners import own_code, process_settings, shipping
from beam_jobs.runners.local import LocalEngine, RememberingOptions
from beam_jobs.runners.remote.remote_job import RemoteJob
from schemas.errors import JobError, UsageError
from shardmill.locations import is_for_tensorflow, is_url
from transforms.analyze.analysis import Analysis
from transforms.analyze.saved_transform import scratch_folder
from transforms.decode.stage import METRICS_NAMESPACE
from transforms.decode.tally import Decoded, Planned
from transforms.shuffle.merging import merge_tasks
from transforms.staging.control import Mailbox, StopFlag
from transforms.staging.folder import Staging
from transforms.write.written import Outcome

_Build = Callable[[beam.Pipeline], Any]


@dataclasses.dataclass
class JobPipeline:
    """
    Attributes:
        shared_temp_dir: For tf.Transform on a cluster.
        metrics: The job's Beam counters, once it has run.
    """

    stages: Stages
    options: PipelineOptions
    progress: Progress
    shared_temp_dir: str
    metrics: dict[str, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._mailbox = Mailbox(self.stages.staging)

    def run_here(self, planned: Planned, engine: LocalEngine, num_units: int) -> Outcome:
        """Decoding needs no TensorFlow, so it is a pipeline of its own while that is imported."""
        cores = max(1, engine.workers // num_units)
        decoding = dataclasses.replace(self.stages.decoding, cores=cores)
        stages, deliver = dataclasses.replace(self.stages, decoding=decoding), self._mailbox.deliver
        self.options.view_as(TypeOptions).pipeline_type_check = False  # slow, and ours are tested
        self.options = self.options.view_as(RememberingOptions)
        if engine.notice:
            self.progress.notice(engine.notice)

        def decode(pipeline: beam.Pipeline) -> None:
            _ = stages.decode(pipeline | beam.Create([planned]), engine.threads) | beam.Map(deliver)

        background = ThreadPoolExecutor(1)
        # Sooner, the import would only keep the building of the pipeline from the GIL.
        start_import = functools.cache(lambda: background.submit(_import_analysis))
        with engine.runner(when_planned=start_import) as runner, background:
            self._run(runner, decode, ["decode"])
            start_import().result()
        decoded = self._mailbox.collect(Decoded)

        def finish(pipeline: beam.Pipeline) -> None:
            start, may_merge = pipeline | beam.Create([decoded]), any(merge_tasks(decoded))
            _ = stages.analyze_and_write(start, temp, may_merge) | beam.Map(deliver)

        with engine.runner() as runner, self._local_temp_dir() as temp:
            self._run(runner, finish, ["analyze", "write"])
        return self._mailbox.collect(Outcome)

    def run_on_cluster(self, planned: Planned, runner: Any = None) -> Outcome:
        """`runner` is one that works from this process. Without it, the options name one."""
        try:
            self.submit(planned, self._mailbox.deliver, runner)
        except Exception:
            if runner:  # its workers may be in the middle of a bundle
                with contextlib.suppress(OSError):
                    StopFlag(self.stages.staging).set()
            raise
        return self._mailbox.collect(Outcome)

    def submit(
        self, planned: Planned, last_step: Callable[[Outcome], None], runner: Any = None
    ) -> None:
        """Runs all stages as one pipeline. A template is only described."""
        _import_analysis()

        def build(pipeline: beam.Pipeline) -> None:
            decoded = self.stages.decode(pipeline | beam.Create([planned]))
            _ = self.stages.analyze_and_write(
                decoded, self.shared_temp_dir
            ) | "Publish" >> beam.Map(last_step)

        with contextlib.ExitStack() as stack:
            stack.enter_context(own_code.by_value(type(self.stages.decoding.decoder)))
            if runner is None:
                stack.enter_context(shipping.shipped(self.options, self.progress.notice))
            self._run(runner, build, ["decode", "analyze", "write"])

    def _run(self, runner: Any, build: _Build, watched: list[str]) -> None:
        staging = self.stages.staging
        if isinstance(self.stages.analysis, Analysis) and not self.stages.schema.analyzed:
            watched = [stage for stage in watched if stage != "analyze"]
        stop, remote = StopFlag(staging), None
        if runner is None:
            remote = RemoteJob(
                self.options, stop, lambda: self._mailbox.holds(Outcome), self.progress.notice
            )
        try:
            pipeline = beam.Pipeline(runner, self.options)
            build(pipeline)
            with self.progress.watching(staging, watched, self.stages.decoding.reject_limit.count):
                result = remote.run(pipeline) if remote else pipeline.run()
        except KeyboardInterrupt:
            if not remote:
                stop.set()
            raise
        except Exception as error:
            self._check_claim()
            if expected := self._mailbox.error():
                raise expected from None
            if remote and not isinstance(error, JobError):
                lines = str(error).strip().splitlines() or [repr(error)]
                raise JobError("the runner failed: " + "\n".join(lines[-8:])) from error
            raise
        if result is not None:
            self._check_claim()
            self.metrics |= _metrics(result)

    def _check_claim(self) -> None:
        if StopFlag(self.stages.staging).is_revoked():
            raise JobError(
                f"{self.stages.staging.root} was cleared during this run, so it publishes "
                "nothing. Another run may have taken the output over."
            )

    @contextlib.contextmanager
    def _local_temp_dir(self) -> Iterator[str]:
        inside = self.stages.staging.path("tft")  # there, the next run clears up after a killed one
        if is_url(inside) or not _suits_tensorflow(inside):
            with scratch_folder() as folder:
                yield folder
        else:
            yield inside


def shared_temp_dir(staging: Staging, options: PipelineOptions) -> str:
    """tf.Transform does its own I/O, through TensorFlow, on whichever worker it is."""
    candidates = [staging.path("tft")]
    if location := options.view_as(GoogleCloudOptions).temp_location:
        candidates.append(f"{location.rstrip('/')}/shardmill-{staging.attempt}")
    for folder in candidates:
        if _suits_tensorflow(folder):
            return folder
    if any(folder.startswith("gs://") and not is_for_tensorflow(folder) for folder in candidates):
        return f"{tempfile.gettempdir()}/shardmill-{staging.attempt}"  # an emulator is local
    raise UsageError(
        "tf.Transform's workers need a folder that TensorFlow can open, unlike the output: "
        "TensorFlow has no S3 support, and takes * ? [ for a pattern. Pass --temp_location "
        "with a gs:// folder, or a path that every worker has mounted."
    )


def _suits_tensorflow(folder: str) -> bool:
    """It takes a SavedModel's path for a pattern, and for UTF-8."""
    is_plain = folder.isprintable() and not glob.has_magic(folder) and "\\" not in folder
    return is_plain and is_for_tensorflow(folder)


def _import_analysis() -> None:
    with process_settings.native_noise_muted(), process_settings.objects_kept():
        from transforms.analyze.stage import Analyze  # noqa: F401


def _metrics(result: Any) -> dict[str, int]:
    """For people to look at. The counts that matter are in the tallies."""
    totals: dict[str, int] = {}
    with contextlib.suppress(Exception):
        found = result.metrics().query(MetricsFilter().with_namespace(METRICS_NAMESPACE))
        for counter in found["counters"]:
            name = counter.key.metric.name
            totals[name] = totals.get(name, 0) + counter.result
    return totals
