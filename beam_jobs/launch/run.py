"""One run of a job, from the options to the summary: plan, decide, stage, run and publish."""

import copy
import dataclasses
import errno
import time
from collections.abc import Sequence
from typing import Any

import shardmill
from beam_jobs.launch import host_process, reference, rerun, summarizing
from beam_jobs.launch.dry_run import dry_run
from beam_jobs.launch.graph import AnalysisSettings, Stages
from beam_jobs.launch.pipeline import JobPipeline, shared_temp_dir
from beam_jobs.launch.progress import Progress
from beam_jobs.launch.provenance import code_hash
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Publisher
from beam_jobs.recipe import Recipe
from beam_jobs.runners import beam_options, local
from beam_jobs.runners.versions import library_versions
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, counted, some
from shardmill.commands.display import size_text
from transforms.analyze import statistics
from transforms.analyze.analysis import Analysis, Scaling
from transforms.decode.decoded import Planned
from transforms.decode.plan import Plan
from transforms.decode.settings import DecodeSettings, RejectLimit
from transforms.io import storage, store_clients
from transforms.io.sources import Unit, digest, into_units
from transforms.staging.folder import Staging
from transforms.staging.stored import store
from transforms.write.written import ShardSettings

DEFAULT_SHARD_SIZE = 128 << 20


def run_job(job: Recipe, beam_args: Sequence[str], quiet: bool) -> Summary:
    with host_process.as_guest():
        began = time.monotonic()
        options = beam_options.parse(beam_args, job)
        progress = Progress(quiet)
        try:
            with store_clients.configured(options.get_all_options(drop_default=True)):
                summary = _run_locked(job, options, progress)
        except Exception as error:
            if not isinstance(error, JobError) and (cause := storage.io_error_behind(error)):
                raise JobError(_explained(cause, job.output)) from error
            raise
    seconds = round(time.monotonic() - began, 2)
    return dataclasses.replace(summary, notices=tuple(progress.notices), seconds=seconds)


def _run_locked(job: Recipe, options: Any, progress: Progress) -> Summary:
    folder = OutputFolder(job.output)
    folder.check_is_ours()
    if job.dry_run:
        return _Run(job, options, folder, progress).dry()
    with locking.locked(job.output, beam_options.is_template(options)) as lease:
        return _Run(job, options, folder, progress).execute(lease)


def _explained(error: BaseException, output: str) -> str:
    code = getattr(error, "errno", None)
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            f"{output}: {getattr(error, 'strerror', error)}. Make room, and the same command "
            "continues the work. Staging needs the output's uncompressed size, beside the output."
        )
    if code and getattr(error, "filename", None):
        return f"{getattr(error, 'filename', '')}: {getattr(error, 'strerror', '')}"
    return str(getattr(error, "message", error))


class _Run:
    def __init__(self, job: Recipe, options: Any, folder: OutputFolder, progress: Progress) -> None:
        self._fork = local.may_fork()  # before planning, whose libraries may leave idle threads
        self._options, self._folder, self._progress = options, folder, progress
        self._previous = previous = folder.manifest()
        self._reference = reference.reference_of(job, previous)
        self._job = job = reference.with_scaling_settled(job, self._reference)
        self._plan = self._planned()
        damage = folder.damage(previous) if previous and not job.force else ()
        self._decision = rerun.decide(previous, self._plan, job, code_hash(type(job)), damage)

    def dry(self) -> Summary:
        if self._decision.action == "keep":
            return self._unchanged()
        units, schema = self._units(), self._decision.schema
        if self._reference:
            reference.transform_fits(self._job, schema, self._reference)
        size = size_text(sum(unit.weight for unit in units))
        files = counted(len({source.path for source in self._decision.sources}), "input")
        self._progress.notice(
            f"the plan: {files}, {size}, in {counted(len(units), 'unit')} of work"
        )
        summary = Summary("dry_run", self._job.name, self._job.output)
        return dry_run(units, schema, self._decode_settings(), self._shard_settings(""), summary)

    def execute(self, lease: locking.Lease | None) -> Summary:
        job, folder, options, decision = self._job, self._folder, self._options, self._decision
        folder.repair(self._previous)
        if decision.action == "keep":
            folder.clear_staging()
            if lease:
                lease.release()
            return self._unchanged()
        staging, units = Staging(folder.staging), self._units()
        run_digest = decision.provenance.digest(self._previous)
        analysis = self._analysis_settings()
        is_remote = beam_options.is_template(options) or not beam_options.is_direct(options)
        temp_dir = shared_temp_dir(staging, options) if analysis and is_remote else ""
        folder.open_staging(unit.id for unit in units)
        stages = Stages(
            staging,
            self._decode_settings(),
            analysis or self._frozen_analysis(staging),
            self._shard_settings(run_digest),
        )
        pipeline = JobPipeline(stages, options, self._progress, temp_dir)
        planned = Planned(
            store(staging, "schema", decision.schema, Schema),
            store(staging, "units", units, list[Unit]),
        )
        made_from = store(staging, "made-from", self._made_from(), dict[str, Any])
        appends = decision.action == "append"
        publisher = Publisher(staging, folder, lease, run_digest, made_from, appends)
        if beam_options.is_template(options):
            pipeline.submit(planned, publisher.publish_and_release)
            return Summary("submitted", job.name, job.output)
        if not is_remote:
            size = sum(unit.weight for unit in units)
            engine = local.LocalEngine.choose(job.workers, size, self._fork, options)
            written = pipeline.run_here(planned, engine)
        else:
            written = pipeline.run_on_cluster(planned)
        tally, receipts = written.decoded.tally.load(), written.receipts.load()
        manifest = publisher.publish(written)
        for notice in summarizing.notices_of(job, manifest, tally, written.analysis.splits):
            self._progress.notice(notice)
        status, unused = "appended" if appends else "written", len(self._plan.unused)
        return summarizing.summary_of(
            job, status, manifest, tally, receipts, unused, pipeline.metrics
        )

    def _planned(self) -> Plan:
        plan = self._job.plan()
        if self._reference and self._reference is not self._previous:
            side_files = [*plan.side_files, reference.transform_file(self._reference)]
            plan = dataclasses.replace(plan, side_files=side_files)
        for notice in plan.notices:
            self._progress.notice(notice)
        if plan.unused:
            self._progress.notice(
                f"{counted(len(plan.unused), 'file')} not used: {some(plan.unused)}"
            )
        if not plan.sources:
            raise JobError(f"{some(self._job.input)}: there is no input that this job can use.")
        return plan

    def _units(self) -> list[Unit]:
        decoding = digest(
            shardmill.__version__,
            self._job.name,
            self._decision.provenance.code,
            self._job.options_with_effect("records"),
            self._decision.schema.to_json(),
            [source.to_json() for source in self._plan.side_files],
        )
        return into_units(self._decision.sources, decoding)

    def _decode_settings(self) -> DecodeSettings:
        job = copy.copy(self._job)
        object.__setattr__(job, "input", ())  # a shell may have made it thousands of paths long
        limit = RejectLimit.of(job.max_bad_records, self._plan.max_records)
        return DecodeSettings(job, job.seed, limit, may_be_empty=self._decision.action == "append")

    def _analysis_settings(self) -> AnalysisSettings | None:
        """None where the reference's transform serves as it is."""
        job, schema, given = self._job, self._decision.schema, None
        if self._reference:
            if reference.transform_fits(job, schema, self._reference):
                return None
            given = statistics.channel_table(self._reference["statistics"], schema.analyzed)
        assert job.normalize and job.range
        scaling = Scaling(job.normalize, job.range, bool(job.per_channel))
        own_fn = job.preprocessing_fn if job.has_preprocessing else None
        return AnalysisSettings(schema, scaling, job.analyze, own_fn, given)

    def _frozen_analysis(self, staging: Staging) -> Analysis:
        assert self._reference
        return reference.staged_analysis(self._reference, staging)

    def _shard_settings(self, run_digest: str) -> ShardSettings:
        job = self._job
        return ShardSettings(
            f"{job.name}-{run_digest}",
            job.compression,
            job.shard_size or DEFAULT_SHARD_SIZE,
            job.num_shards,
            bool(job.per_channel),
        )

    def _made_from(self) -> dict[str, Any]:
        provenance = self._decision.provenance
        return {
            "job": provenance.job,
            "job_code": provenance.code,
            "versions": library_versions(),
            "options": provenance.options,
            "inputs": provenance.inputs,
        }

    def _unchanged(self) -> Summary:
        assert self._previous
        return Summary("unchanged", self._job.name, self._job.output, self._previous.split_sizes())
