"""The Beam pipeline that every job shares, and running it here or on a cluster."""

import contextlib
import dataclasses
import functools
import glob
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions, TypeOptions

from beam_jobs.launch.progress import Progress
from beam_jobs.runners import beam_options, process_settings, shipping
from beam_jobs.runners.beam_shortcuts import beam_shortcuts
from beam_jobs.runners.local_runner import local_runner
from schemas.errors import JobError, UsageError
from shardmill.locations import is_url
from transforms.analyze.saved_transform import scratch_folder
from transforms.decode.stage import METRICS_NAMESPACE, Decode
from transforms.shuffle.merging import merge_runs
from transforms.work import Work
from transforms.write.stage import write_shards

# Below this much input, threads finish before processes would have paid for their start.
_PROCESSES_FROM = {"fork": 16 << 20, "spawn": 1 << 30}
_MAX_THREADS = 8  # they share one interpreter, and one process's memory limit


@dataclasses.dataclass(frozen=True)
class JobPipeline:
    """
    Attributes:
        input_bytes: The size of what is decoded.
        transform_is_staged: The transform is another run's, so there is no analysis.
        given_figures: Another run's statistics, to build the transform from.
    """

    work: Work
    options: PipelineOptions
    progress: Progress
    input_bytes: int
    transform_is_staged: bool
    given_figures: Any

    def __post_init__(self) -> None:
        if not beam_options.is_direct(self.options):
            self._shared_temp_dir()  # refuses before anything is staged

    def run_here(self, workers: int | None, fork: bool) -> dict[str, int]:
        """Runs on this machine and returns the job's Beam metrics.

        Decoding needs no TensorFlow, so it runs as a pipeline of its own while that is imported.
        """
        asked = self.options.get_all_options(drop_default=True).get("direct_num_workers")
        workers = workers or asked or usable_cores()
        self.options.view_as(TypeOptions).pipeline_type_check = False  # slow, and ours are tested
        start = "fork" if fork else "spawn"
        if workers == 1 or self.input_bytes < _PROCESSES_FROM[start]:
            start, workers = "threads", min(workers, _MAX_THREADS)
        runner = functools.partial(local_runner, workers, start, self.options)
        decode = Decode(self.work, archive_threads=min(workers, _MAX_THREADS))
        with _quiet_libraries(), beam_shortcuts():
            with runner() as decoder, ThreadPoolExecutor(1) as background:
                imported = background.submit(_import_analysis)
                metrics = self._run(decoder, lambda signal: signal | decode, ["decode"])
                imported.result()
            with runner() as writer, self._local_temp_dir() as temp_dir:
                build = functools.partial(self._analyze_and_write, temp_dir=temp_dir)
                return metrics | self._run(writer, build, ["analyze", "write"])

    def run_on_cluster(self, last_step: Callable[[Any], None] | None = None) -> dict[str, int]:
        """Runs as one pipeline. `last_step` is for a launcher that will not be there at the end."""
        temp_dir = self._shared_temp_dir()
        _import_analysis()

        def build(signal: beam.PCollection) -> None:
            done = self._analyze_and_write(signal | Decode(self.work, None), temp_dir)
            if last_step:
                _ = done | "Publish" >> beam.Map(last_step)

        with _quiet_libraries(), shipping.shipped(self.options, type(self.work.decoder)):
            return self._run(None, build, ["decode", "analyze", "write"])

    def _analyze_and_write(self, decoded: beam.PCollection, temp_dir: str) -> beam.PCollection:
        work = self.work
        ready = decoded | merge_runs(work)
        if not self.transform_is_staged:
            from transforms.analyze.graph import Preprocessing
            from transforms.analyze.stage import Analyze

            steps = Preprocessing(
                work.schema, work.scaling, work.preprocessing_fn, self.given_figures
            )
            analyzed = decoded | Analyze(work, steps, temp_dir)
            ready = ready | "AfterAnalysis" >> beam.Map(_first, beam.pvalue.AsList(analyzed))
        return ready | write_shards(work)

    def _run(self, runner: Any, build: Callable[[Any], Any], stages: list[str]) -> dict[str, int]:
        result = None
        try:
            pipeline = beam.Pipeline(runner, self.options)
            build(pipeline | beam.Impulse())
            with self.progress.watching(self.work, stages, self.input_bytes):
                result = pipeline.run()
                if beam_options.is_template(self.options):
                    return {}
                if hasattr(result, "job_id"):
                    self.progress.notice(f"the runner's job is {result.job_id()}")
                state = result.wait_until_finish()
                if state != "DONE":
                    raise JobError(f"the runner's job ended in the state {state}")
        except KeyboardInterrupt:
            self.work.stop()
            if result is not None and runner is None:
                result.cancel()
            raise
        except Exception as error:
            if expected := self.work.failure():
                raise expected from None
            if runner is None and not isinstance(error, JobError):
                lines = str(error).strip().splitlines() or [repr(error)]
                raise JobError("the runner failed: " + "\n".join(lines[-8:])) from error
            raise
        return _metrics(result)

    @contextlib.contextmanager
    def _local_temp_dir(self) -> Iterator[str]:
        inside = self.work.path("tft")  # there, the next run clears up after a killed one
        if is_url(inside) or glob.has_magic(inside) or "\\" in inside:
            with scratch_folder() as folder:
                yield folder
        else:
            yield inside

    def _shared_temp_dir(self) -> str:
        """tf.Transform does its own I/O, through TensorFlow, on whichever worker it is."""
        candidates = [self.work.path("tft")]
        if location := self.options.view_as(GoogleCloudOptions).temp_location:
            candidates.append(f"{location.rstrip('/')}/shardmill-{self.work.attempt}")
        for folder in candidates:
            if (folder.startswith("gs://") or not is_url(folder)) and not glob.has_magic(folder):
                return folder
        if self.transform_is_staged:
            return ""
        raise UsageError(
            "tf.Transform's workers need a folder that TensorFlow can open, unlike the output: "
            "TensorFlow has no S3 support, and takes * ? [ for a pattern. Pass --temp_location "
            "with a gs:// folder, or a path that every worker has mounted."
        )


def usable_cores() -> int:
    """The cores that this process may use, within a container's CPU quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())
        cores = min(cores, -(-quota // period))
    return cores


def _first(signal: Any, _: Any) -> Any:
    return signal


def _import_analysis() -> None:
    with process_settings.native_noise_muted():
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


@contextlib.contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Beam logs each exception with its traceback before it raises it, and we report it anyway."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
