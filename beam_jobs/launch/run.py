"""One run of a job, from its options to its summary. Start reading the launcher here."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.definition import JobDefinition
from beam_jobs.launch import host_process, summarizing
from beam_jobs.launch.dry_run import dry_run
from beam_jobs.launch.execution import Execution
from beam_jobs.launch.preparing import PreparedRun, RunSetup, prepare
from beam_jobs.launch.progress import Progress
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import publish_from_worker
from beam_jobs.output.reporting import explain_io_error
from beam_jobs.output.rollback import set_keep_versions
from beam_jobs.review.quality_checks import RefusedError
from beam_jobs.runners import beam_options, local, remote
from beam_jobs.runners.dask.runner import DaskRunner
from beam_jobs.summary import Summary
from schemas.errors import JobError
from schemas.input_access import InputAccess
from shardmill import storage
from shardmill.storage import retries
from transforms.io import s3_options
from transforms.staging.control import RunControl
from transforms.staging.folder import UNITS, Staging


def run_job(job: JobDefinition, beam_args: Sequence[str], quiet: bool) -> Summary:
    """Runs a job and returns its summary. `Job.run` describes the arguments."""
    with host_process.as_guest():
        began = time.monotonic()
        options = beam_options.parse(beam_args, job)
        progress = Progress(quiet)
        try:
            with (
                s3_options.configured(options.get_all_options(drop_default=True)),
                retries.waiting(progress.notice),
            ):
                summary = _lock_and_run(job, options, progress)
        except RefusedError as error:
            progress.warn(error.warnings)
            raise
        except Exception as error:
            if not isinstance(error, JobError) and (cause := storage.io_error_behind(error)):
                raise JobError(explain_io_error(cause, job.output)) from error
            raise
    progress.warn(summary.warnings)
    seconds = round(time.monotonic() - began, 2)
    return dataclasses.replace(summary, notices=tuple(progress.notices), seconds=seconds)


def _lock_and_run(job: JobDefinition, options: PipelineOptions, progress: Progress) -> Summary:
    OutputFolder(job.output).check_is_ours()
    if job.dry_run:
        return dry_run(prepare(job, progress.notice), progress.notice)
    with locking.locked(job.output, detached=beam_options.is_template(options)) as lease:
        may_fork = local.may_fork()  # asked before planning, whose libraries may leave idle threads
        run = prepare(job, progress.notice)
        if lease:  # planning may have outlasted the lease, and what follows deletes files
            lease.check()
        run.folder.repair(run.intact_previous, progress)
        if not run.decision.sources:
            return _write_no_records(run, lease, progress)
        return _write_records(run, lease, options, progress, may_fork)


def _write_no_records(run: PreparedRun, lease: locking.Lease | None, progress: Progress) -> Summary:
    """Ends a run with nothing to decode. If input files have moved, their list is updated."""
    if run.decision.action == "relist":
        setup = RunSetup.of(run, Staging(run.folder.staging))
        setup.open_staging(progress)
        setup.publisher(run.intact_previous, lease).publish(None, progress)
    if run.intact_previous:
        set_keep_versions(run.folder, run.settings.keep_versions, lease)
    if not run.state.young_paths:  # if files are waiting, an interrupted run's work may be of use
        with run.folder.tidying(progress):
            run.folder.clear_staging(progress)
    if lease:
        lease.release()
    return summarizing.summary_of_unchanged(run)


def _write_records(
    run: PreparedRun,
    lease: locking.Lease | None,
    options: PipelineOptions,
    progress: Progress,
    may_fork: bool,
) -> Summary:
    settings, staging = run.settings, Staging(run.folder.staging)
    is_template = beam_options.is_template(options)
    is_local = beam_options.is_direct(options) and not is_template
    if not is_local:
        remote.check(options, progress.notice)
    setup = RunSetup.of(run, staging)
    setup.open_staging(progress)
    publisher = setup.publisher(run.intact_previous, lease)
    execution = Execution(setup.stages, setup.planned, options, progress)

    with _clearing_up_if_refused(run.folder, staging, lease):
        if is_template:  # Dataflow starts the pipeline after we have exited, so a worker publishes
            execution.submit(last_step=functools.partial(publish_from_worker, publisher))
            return Summary("submitted", settings.job_name, settings.output, notes=run.notes)
        if is_local:
            engine = local.LocalEngine.choose(
                settings.workers, setup.input_bytes, may_fork, options
            )
            written = execution.run_here(engine, len(setup.unit_ids))
        elif beam_options.is_dask(options):
            runner = DaskRunner(settings.workers, progress.notice)
            with InputAccess.of(run.job).applied():
                runner.files.add_inputs((*run.decision.sources, *run.plan.parts))
            runner.files.add_staging(staging)
            written = execution.run_on_cluster(runner)
        else:
            written = execution.run_on_cluster()

    tally, shards = written.tally.load(), written.shards.load()  # publishing clears staging
    manifest = publisher.publish(written, progress)
    for notice in summarizing.closing_notices(run, manifest, tally, written.analyzed_splits):
        progress.notice(notice)
    return summarizing.summary_of(run, manifest, tally, shards, execution.metrics)


@contextlib.contextmanager
def _clearing_up_if_refused(
    folder: OutputFolder, staging: Staging, lease: locking.Lease | None
) -> Iterator[None]:
    """Takes this run's files out of staging if the block fails before any stage has begun.

    The units that an earlier run has decoded stay, so that the next run can still reuse them.
    """
    try:
        yield
    except JobError:
        with contextlib.suppress(OSError, JobError):
            if lease:  # if the lease is lost, the staging folder is another run's
                lease.check()
            control = RunControl(staging)
            if control.has_claim() and not any(storage.walk(staging.path("progress"))):
                if any(storage.walk(staging.locate(UNITS))):
                    storage.delete_tree(staging.locate(staging.attempt))
                else:
                    folder.clear_staging()
        raise
