"""One run of a job, from the options to the summary: plan, decide, stage, run and publish."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from beam_jobs.definition import JobDefinition
from beam_jobs.launch import host_process, summarizing
from beam_jobs.launch.dry_run import dry_run, traced_outputs
from beam_jobs.launch.execution import JobPipeline, shared_temp_dir
from beam_jobs.launch.graph import AnalysisSettings
from beam_jobs.launch.preparing import PreparedRun
from beam_jobs.launch.progress import Progress
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Intent, Publisher, publish_detached
from beam_jobs.output.reporting import explain_io_error
from beam_jobs.review.quality_checks import RefusedError, warnings_of
from beam_jobs.runners import beam_options, local
from beam_jobs.runners.dask.runner import DaskRunner
from beam_jobs.runners.remote import preflight
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, counted
from shardmill.commands.display import size_text
from transforms.decode.tally import Planned, Tally
from transforms.io import s3_options, storage
from transforms.io.units import Unit
from transforms.staging.control import StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import store


def run_job(job: JobDefinition, beam_args: Sequence[str], quiet: bool) -> Summary:
    with host_process.as_guest():
        began = time.monotonic()
        options = beam_options.parse(beam_args, job)
        progress = Progress(quiet)
        try:
            with s3_options.configured(options.get_all_options(drop_default=True)):
                summary = _run_locked(job, options, progress)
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


def _run_locked(job: JobDefinition, options: Any, progress: Progress) -> Summary:
    folder = OutputFolder(job.output)
    folder.check_is_ours()
    if job.dry_run:
        return _dry(PreparedRun(job, folder, progress), progress)
    with locking.locked(job.output, beam_options.is_template(options)) as lease:
        fork = local.may_fork()  # before planning, whose libraries may leave idle threads
        return _execute(PreparedRun(job, folder, progress), options, progress, lease, fork)


def _dry(prepared: PreparedRun, progress: Progress) -> Summary:
    job, sources = prepared.job, prepared.decision.sources
    if not sources:
        return _unchanged(prepared)
    units = prepared.units()
    size = size_text(sum(unit.weight for unit in units))
    files = counted(len({source.path for source in sources}), "input")
    progress.notice(f"the plan: {files}, {size}, in {counted(len(units), 'unit')} of work")

    def tell(tally: Tally) -> None:
        for notice in job.notices_of(tally.seen, [*map(str, prepared.plan.unused), *tally.unused]):
            progress.notice(notice)

    with tempfile.TemporaryDirectory() as scratch:
        stages, intent = prepared.staged(Staging(scratch))
        if isinstance(stages.analysis, AnalysisSettings) and stages.analysis.step:
            progress.notice(traced_outputs(stages.analysis.step, stages.schema))
        summary = Summary("dry_run", job.name, job.output, notes=prepared.notes)
        return dry_run(units, stages, intent, prepared.appended, summary, tell)


def _execute(
    prepared: PreparedRun, options: Any, progress: Progress, lease: locking.Lease | None, fork: bool
) -> Summary:
    job, folder, decision = prepared.job, prepared.folder, prepared.decision
    if lease:  # planning may have outlasted it, and what follows deletes files
        lease.check()
    folder.repair(prepared.replaced, progress)
    staging = Staging(folder.staging, revocable=True)
    if decision.action == "relist":
        folder.open_staging(())
        intent = store(staging, "intent", prepared.intent(staging), Intent)
        Publisher(staging, folder, lease, intent).publish(None, progress)
    if not decision.sources:
        if not prepared.evidence.young:  # an interrupted run's work may yet be of use
            with folder.tidying(progress):
                folder.clear_staging(progress)
        if lease:
            lease.release()
        return _unchanged(prepared)
    units = prepared.units()
    is_remote = beam_options.is_template(options) or not beam_options.is_direct(options)
    temp_dir = shared_temp_dir(staging, options) if is_remote else ""
    if is_remote:
        preflight.check(options, progress.notice)
    prepared.check_reference()
    folder.open_staging(() if job.force else (unit.id for unit in units), progress)
    StopFlag(staging).claim()
    stages, whole_intent = prepared.staged(staging)
    pipeline = JobPipeline(stages, options, progress, temp_dir)
    planned = Planned(
        store(staging, "schema", decision.schema, Schema),
        store(staging, "units", units, list[Unit]),
    )
    publisher = Publisher(staging, folder, lease, store(staging, "intent", whole_intent, Intent))
    if beam_options.is_template(options):
        pipeline.submit(planned, functools.partial(publish_detached, publisher))
        return Summary("submitted", job.name, job.output, notes=prepared.notes)
    if beam_options.is_dask(options):
        runner = DaskRunner(job.workers, progress.notice)
        runner.files.add_inputs((*decision.sources, *prepared.plan.parts))
        runner.files.add_staging(staging)
        outcome = pipeline.run_on_cluster(planned, runner)
    elif is_remote:
        outcome = pipeline.run_on_cluster(planned)
    else:
        size = sum(unit.weight for unit in units)
        engine = local.LocalEngine.choose(job.workers, size, fork, options)
        outcome = pipeline.run_here(planned, engine, len(units))
    written = outcome.written
    tally, receipts = written.decoded.tally.load(), written.receipts.load()
    manifest = publisher.publish(outcome, progress)
    unused = [source.path for source in prepared.plan.unused]
    for notice in summarizing.notices_of(job, manifest, tally, written.analysis.splits, unused):
        progress.notice(notice)
    status = "written"
    if decision.action == "append":
        status = "unchanged" if tally.num_known and not tally.read else "appended"
    notes = {**prepared.notes, "unused files": len(unused)}
    summary = summarizing.summary_of(
        job, status, manifest, tally, receipts, notes, pipeline.metrics
    )
    if decision.action == "write" and prepared.replaced:
        for notice in summarizing.changed_classes(prepared.replaced, manifest):
            progress.notice(notice)
        changes = summarizing.changed_scaling(prepared.replaced, manifest)
        summary = dataclasses.replace(summary, changed_scaling=changes)
    return summary


def _unchanged(prepared: PreparedRun) -> Summary:
    """The data set's warnings stand. They fail a strict run that would have written them."""
    job, previous = prepared.job, prepared.previous
    warnings: list[Any] = []
    if previous:
        warnings = previous.json.get("warnings") or [*map(vars, warnings_of(previous.json))]
    if not job.append:
        prepared.policy.enforce(warnings, {})
    splits = previous.split_sizes() if previous else {}
    return Summary(
        "unchanged", job.name, job.output, splits, notes=prepared.notes, warnings=warnings
    )
