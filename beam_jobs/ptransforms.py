"""The PTransforms for a user's own pipeline that need a job or the publisher.

Their elements are `(split, record)`, where a record is a dict of NumPy values by feature.
"""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import apache_beam as beam

from beam_jobs import registry
from beam_jobs.definition import JobDefinition
from beam_jobs.launch.planning import plan_input
from beam_jobs.launch.preparing import RunSetup, prepare
from beam_jobs.launch.settings import Settings
from beam_jobs.output import locking, removed_list
from beam_jobs.output.folder import OutputFolder
from beam_jobs.placing import Placing
from beam_jobs.review.quality_checks import last_runs_warnings
from beam_jobs.runners.dask.runner import shared_files_of
from beam_jobs.sequences import Sequences
from beam_jobs.yt8m import Yt8m
from schemas import float16
from schemas.dataset import PIPELINE_JOB, Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.input_access import InputAccess
from schemas.options import option
from schemas.shared_options import SharedOptions
from shardmill import storage
from shardmill.format.manifest import STAGING_NAME, Manifest
from shardmill.storage import PathLike
from transforms.decode.decoder import Plan
from transforms.decode.stage import RejectLimit
from transforms.elements.decoding import DecodeRecords
from transforms.elements.elements import Outputs, Rejecting, schema_of, with_schema
from transforms.elements.read_dataset import ReadDataset
from transforms.elements.staging import PIPELINE, StageRecords
from transforms.frames.pool_frames import PoolFrames
from transforms.io import s3_options
from transforms.io.sources import Source
from transforms.io.units import into_units
from transforms.pipeline import AnalyzeAndWrite
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import PendingFiles

__all__ = [
    "PoolFrames",
    "ReadDataset",
    "ReadRecords",
    "ReadSequences",
    "ReadVideos",
    "WriteDataset",
]

_log = logging.getLogger("shardmill")
_NO_OUTPUT = "/dev/null"  # a job must have an output, if only to leave it out of its input
# These options are about input files, or about a run that shardmill launches itself.
_NOT_FOR_WRITING = {
    "input",
    "sample",
    "min_age",
    "append",
    "dry_run",
    "workers",
    "runner_option",
    "input_storage_option",
}
_FOR_READING = {"input", "input_storage_option", "sample", "encoding"}
_FOR_POOLING = {"views", "stats", "short_videos", "short_video_frames", "parts"}


class ReadRecords(Rejecting):
    """Gives `(split, record)` as a job decodes them, before any analysis or scaling.

        samples = pipeline | ReadRecords("har", input="har.tar.gz")

    Args:
        job: The name of a built-in job, or a job's class.
        options: `input`, `input_storage_option`, `sample`, `encoding`, and the job's own options.
    """

    def __init__(self, job: str | type[JobDefinition], **options: Any) -> None:
        super().__init__()
        job_class = registry.job_class(job) if isinstance(job, str) else job
        inherited = {*dataclasses.fields(SharedOptions)} & {*dataclasses.fields(job_class)}
        if wrong := sorted({f.name for f in inherited} & {*options} - _FOR_READING):
            raise UsageError(
                f"{type(self).__name__} only reads, so it takes no {first_few(wrong)}. Options of "
                "the output go to WriteDataset, and .with_rejected() gives the bad records."
            )
        self._job = job_class(output=_NO_OUTPUT, **options)
        if self._job._regroup_stage(PendingFiles(Staging(_NO_OUTPUT)), RejectLimit(0), None):
            raise UsageError(
                f"{type(self).__name__} cannot run the job {self._job.name}, which needs a staging "
                "folder. Run the job with normalize='none', and read its output with ReadDataset."
            )

    def expand(self, begin: Any) -> Any:
        return self.outputs(*self._decode(begin, waits_for_checks=True))

    def _decode(self, begin: Any, waits_for_checks: bool) -> Outputs:
        job, access = self._job, InputAccess.of(self._job)
        given = begin.pipeline.options.get_all_options(drop_default=True)
        with s3_options.configured(given), access.applied():
            plan = plan_input(job, Settings.of(job))
        warnings = (warning.message for warning in plan.warnings)
        for notice in (*plan.notices, *plan.deal_notices, *warnings):
            _log.warning(notice)
        if not plan.sources:
            raise JobError(f"{first_few(job.input)}: there is no input that this job can use.")
        if for_dask_workers := shared_files_of(begin.pipeline):
            with access.applied():
                for_dask_workers.add_inputs((*plan.sources, *plan.parts))
        units = into_units(plan.sources, "")
        decode = DecodeRecords(job, units, plan.schema, self.keeps_rejects, waits_for_checks)
        return Outputs(*(begin | decode))


class _ReadFrames(ReadRecords):
    """Gives the view `frames` of a job that pools frames, under the plain names of the splits."""

    def __init__(self, job: type[JobDefinition], input: Any, options: dict[str, Any]) -> None:
        if wrong := sorted(_FOR_POOLING & {*options}):
            raise UsageError(
                f"{type(self).__name__} gives whole videos. PoolFrames takes {first_few(wrong)}."
            )
        super().__init__(job, input=input, views="frames", **options)

    def expand(self, begin: Any) -> Any:
        # The job's checks of the whole input are only about its views, so nothing waits for them
        # unless there are tables to check.
        has_tables = isinstance(self._job, Placing) and bool(self._job.table_paths())
        frames, rejected = self._decode(begin, waits_for_checks=has_tables)
        schema = schema_of(frames, None, type(self).__name__)
        schema = dataclasses.replace(schema, groups={"*": schema.groups["*/frames"]})
        return self.outputs(with_schema(frames | beam.Map(_without_view), schema), rejected)


class ReadVideos(_ReadFrames):
    """Gives `(split, video)` for each video of frame-level YouTube-8M or AudioSet files.

        videos = pipeline | ReadVideos("frames/train*.tfrecord")

    A video has `id`, `labels`, `num_frames`, and uint8 `[frames, size]` for each feature list.

    Args:
        input: Files, folders or globs.
        options: These options of `shardmill yt8m`: `split`, `features`, `quantized_range`,
            `vocabulary`, `num_classes`, `encoding`, `holdout` and `sample`.
    """

    def __init__(self, input: PathLike | Sequence[PathLike], **options: Any) -> None:
        super().__init__(Yt8m, input, options)


class ReadSequences(_ReadFrames):
    """Gives `(split, sequence)` for each sequence of NumPy, HDF5, Parquet or TFRecord files.

        sequences = pipeline | ReadSequences("features", metadata="labels.csv")

    A sequence has `id`, `num_frames`, any labels, and `[frames, size]` for each feature. Floats are
    given as float32, and bytes as uint8.

    Args:
        input: Files, folders or globs.
        options: The options of `shardmill sequences` that `PoolFrames` and `WriteDataset` do not
            take, such as `features`, `metadata`, `holdout` and `sample`.
    """

    def __init__(self, input: PathLike | Sequence[PathLike], **options: Any) -> None:
        super().__init__(Sequences, input, options)


def _without_view(element: Any) -> Any:
    split, video = element
    return split.removesuffix("/frames"), video


class _PipelineJob(JobDefinition):
    """Stands in for a job where the records come from a user's pipeline."""

    name = PIPELINE_JOB

    schema: Any = option(None, convert=lambda schema: schema, effect="none")

    def plan(self) -> Plan:
        return Plan([Source(PIPELINE, PIPELINE, 0)], self.schema)


class WriteDataset(Rejecting):
    """Analyzes, mixes, writes and publishes `(split, record)`, and then gives the folder's path.

        records | WriteDataset("out/mine", schema, normalize="zscore")

    Applying this transform only reads. The output is first touched when the pipeline runs.

    Args:
        output: The data set's folder.
        schema: The records' features. It may be left out if the records come from shardmill's own
            transforms and still have the same features.
        options: The jobs' options for the output, such as `normalize` and `overwrite`.
    """

    def __init__(self, output: PathLike, schema: Schema | None = None, **options: Any) -> None:
        super().__init__()
        allowed = {field.name for field in dataclasses.fields(SharedOptions)} - _NOT_FOR_WRITING
        if wrong := sorted({*options} - allowed):
            known = first_few(sorted(allowed - {"output"}), limit=50)
            raise UsageError(f"WriteDataset takes no {first_few(wrong)}. Its options: {known}")
        given: dict[str, Any] = {"input": PIPELINE, "output": output, **options}
        self._job = _PipelineJob(**given)
        self._schema = schema
        self._has_reject_limit = "max_bad_records" in options

    def expand(self, records: beam.PCollection) -> Any:
        if not records.is_bounded:
            raise UsageError("WriteDataset analyzes all records, so its input must be bounded.")
        # There are no input files to compare with an earlier run's, so the run is always forced.
        schema = schema_of(records, self._schema, "WriteDataset")
        job = dataclasses.replace(self._job, schema=schema, force=True)
        if self.keeps_rejects and not self._has_reject_limit:
            job = dataclasses.replace(job, max_bad_records="100%")
        pipeline, folder = records.pipeline, OutputFolder(job.output)
        staging, for_dask_workers = Staging(folder.staging), shared_files_of(pipeline)
        with s3_options.configured(pipeline.options.get_all_options(drop_default=True)):
            _data_set_to_replace(folder, self._job.overwrite, self._job.force)  # to fail early
            run = prepare(job, notice=lambda text: None, keeps_removed_out=not self._job.force)
            setup = RunSetup.of(run, staging)
        if for_dask_workers:
            for_dask_workers.add_staging(staging)

        begin = beam.Map(
            _open_output, setup, self._job.overwrite, self._job.force, run.removed_entry
        )
        publisher = beam.pvalue.AsSingleton(pipeline | beam.Impulse() | "OpenOutput" >> begin)
        decoded = records | StageRecords(
            setup.stages.decode, setup.planned, publisher, spills=bool(for_dask_workers)
        )
        written = decoded | AnalyzeAndWrite(setup.stages)
        published = written | "Publish" >> beam.Map(_publish, publisher)
        if not self.keeps_rejects:
            return published
        return Outputs(published, published | "Rejected" >> beam.FlatMap(_read_rejects))


def _data_set_to_replace(folder: OutputFolder, overwrite: bool, force: bool) -> Manifest | None:
    """Returns the intact data set in the folder, or raises `UsageError` if it must stay."""
    folder.check_is_ours()
    previous = folder.previous(force)
    if previous and not (overwrite or force):
        raise UsageError(f"{folder.path} holds a data set. Pass overwrite=True to replace it.")
    return None if previous and any(previous.faults()) else previous


def _open_output(impulse: Any, setup: Any, overwrite: bool, force: bool, removed: Any) -> Any:
    """The pipeline's first step on the output. It returns the publisher for the last step.

    Nothing could release a lock if the pipeline failed, so the lock is held only here and while
    publishing. The publisher refuses an output that has changed in between.

    Args:
        removed: The entry of the list of what was removed, as it was when the pipeline was built.
    """
    folder, control = setup.folder, RunControl(setup.staging)
    with _clearing_up_if_refused(folder, control), locking.locked(folder.path):
        has_published = setup.publisher(None, None).is_published(folder.previous(force=True))
        if has_published or (control.has_claim() and control.is_stopped()):
            raise UsageError(
                f"this pipeline has already been run on {folder.path}, and WriteDataset can run "
                "only once. Whatever it published is intact. Build the pipeline again, with "
                "overwrite=True, to write the data set anew. A `with beam.Pipeline()` block runs "
                "its pipeline when it ends, so call no run() inside one."
            )
        previous = _data_set_to_replace(folder, overwrite, force)
        if not force and previous and removed_list.entry_of(previous) != removed:
            raise JobError(
                f"the list of what was removed from {folder.path} has changed since this pipeline "
                "was built, so nothing is published. Build the pipeline again."
            )
        if not control.has_claim():  # a runner may repeat this step while the others work
            folder.repair(previous)
            setup.open_staging()
    return setup.publisher(previous, None)


@contextlib.contextmanager
def _clearing_up_if_refused(folder: OutputFolder, control: RunControl) -> Iterator[None]:
    """Deletes what tf.Transform's first tracing has staged, since it waits for no other step."""
    try:
        yield
    except JobError:
        with contextlib.suppress(OSError):
            if not control.has_claim():
                attempt = control.staging.attempt
                storage.delete_tree(control.staging.locate(attempt))
                storage.remove_empty_folders(folder.path, [f"{STAGING_NAME}/{attempt}"])
        raise


def _publish(written: Any, publisher: Any) -> str:
    with locking.locked(publisher.folder.path) as lease:
        manifest = dataclasses.replace(publisher, lease=lease).publish(written)
    for warning in last_runs_warnings(manifest.json):
        _log.warning("%s: %s", warning["code"], warning["message"])
    if manifest["options"]["dtype"] == "float16":
        for notice in float16.notices_of(manifest):
            _log.warning(notice)
    return str(publisher.folder.path)


def _read_rejects(output: str) -> Iterator[Any]:
    manifest = OutputFolder(output).manifest()
    if manifest and manifest["rejected"]["path"]:
        with storage.open_read(manifest.locate(manifest["rejected"]["path"])) as file:
            yield from map(json.loads, file)
