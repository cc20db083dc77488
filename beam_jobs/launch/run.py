"""One run of a job, from the options to the summary: plan, decide, stage, run and publish."""

import copy
import dataclasses
import errno
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import shardmill
from beam_jobs.launch import evidence, host_process, reference, rerun, summarizing
from beam_jobs.launch.dry_run import dry_run
from beam_jobs.launch.graph import AnalysisSettings, Stages
from beam_jobs.launch.pipeline import JobPipeline, shared_temp_dir
from beam_jobs.launch.planning import complete_plan
from beam_jobs.launch.progress import Progress
from beam_jobs.launch.provenance import run_digest
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Intent, Publisher
from beam_jobs.recipe import Recipe
from beam_jobs.runners import beam_options, local
from beam_jobs.runners.versions import library_versions
from beam_jobs.summary import Summary
from schemas.dataset import Schema
from schemas.errors import JobError, counted, some
from shardmill.commands.display import size_text
from shardmill.format.manifest import FORMAT_VERSION, Manifest, checksum_of
from transforms.analyze import statistics
from transforms.analyze.analysis import Analysis, Scaling
from transforms.decode.decoded import Planned
from transforms.decode.settings import DecodeSettings, RejectLimit
from transforms.io import known_members, storage, store_clients
from transforms.io.units import Unit, digest, into_units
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
        self._previous = previous = folder.previous(job.force)
        self._reference = reference.reference_of(job, previous)
        self._job = job = reference.with_scaling_settled(job, self._reference)
        is_foreign = self._reference is not previous
        self._plan = complete_plan(job, self._reference if is_foreign else None)
        for notice in self._plan.notices:
            progress.notice(notice)
        if not self._plan.sources:
            raise JobError(f"{some(job.input)}: there is no input that this job can use.")
        self._evidence = evidence.gather(job, self._plan, folder, previous)
        self._decision = rerun.decide(previous, self._plan, job, self._evidence)
        for notice in self._decision.notices:
            progress.notice(notice)

    def dry(self) -> Summary:
        if not self._decision.sources:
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
        with tempfile.TemporaryDirectory() as scratch:
            decoding = self._decode_settings(Staging(scratch))
            return dry_run(units, schema, decoding, self._shard_settings(""), summary)

    def execute(self, lease: locking.Lease | None) -> Summary:
        job, folder, options, decision = self._job, self._folder, self._options, self._decision
        # A manifest that has been changed must not decide what is deleted.
        sound = (
            None if self._evidence.damage and not folder.previous(force=True) else self._previous
        )
        folder.repair(sound)
        staging = Staging(folder.staging)
        name = run_digest(job, self._evidence.code, decision.inputs, self._previous)
        if decision.action == "relist":
            folder.open_staging(())
            self._publisher(staging, lease, name, sound).publish(None)
        if not decision.sources:
            folder.clear_staging()
            if lease:
                lease.release()
            return self._unchanged()
        units = self._units()
        analysis = self._analysis_settings()
        is_remote = beam_options.is_template(options) or not beam_options.is_direct(options)
        temp_dir = shared_temp_dir(staging, options) if analysis and is_remote else ""
        folder.open_staging(() if job.force else (unit.id for unit in units))
        stages = Stages(
            staging,
            self._decode_settings(staging),
            analysis or self._frozen_analysis(staging),
            self._shard_settings(name),
        )
        pipeline = JobPipeline(stages, options, self._progress, temp_dir)
        planned = Planned(
            store(staging, "schema", decision.schema, Schema),
            store(staging, "units", units, list[Unit]),
        )
        publisher = self._publisher(staging, lease, name, sound)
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
        status, unused = "written", len(self._plan.unused)
        if decision.action == "append":
            status = "unchanged" if tally.num_known and not tally.read else "appended"
        return summarizing.summary_of(
            job, status, manifest, tally, receipts, unused, pipeline.metrics
        )

    def _units(self) -> list[Unit]:
        appended = self._previous if self._decision.action == "append" else None
        decoding = digest(
            shardmill.__version__,
            self._job.name,
            FORMAT_VERSION,
            dataclasses.asdict(self._evidence.code),
            appended and checksum_of(appended.json),
            self._job.options_with_effect("records"),
            self._decision.schema.to_json(),
            [source.to_json() for source in self._plan.side_files],
        )
        return into_units(self._decision.sources, decoding)

    def _decode_settings(self, staging: Staging) -> DecodeSettings:
        job = copy.copy(self._job)
        object.__setattr__(job, "input", ())  # a shell may have made it thousands of paths long
        limit = RejectLimit.of(job.max_bad_records, self._plan.max_records)
        appended = self._previous if self._decision.action == "append" else None
        known = None
        if appended and any(source.is_archive for source in self._decision.sources):
            origins = {
                f.path: f.first_path for f in self._decision.inputs if f.is_archive and f.origin
            }
            known = known_members.KnownMembers(staging.path("known-members"), origins)
            storage.write(
                known.path, known_members.packed(evidence.member_keys(appended, self._evidence))
            )
        return DecodeSettings(job, job.seed, limit, bool(appended), known)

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

    def _shard_settings(self, name: str) -> ShardSettings:
        job = self._job
        return ShardSettings(
            f"{job.name}-{name}",
            job.compression,
            job.shard_size or DEFAULT_SHARD_SIZE,
            job.num_shards,
            bool(job.per_channel),
        )

    def _publisher(
        self, staging: Staging, lease: locking.Lease | None, name: str, replaced: Manifest | None
    ) -> Publisher:
        code = self._evidence.code
        entries = {
            "job": self._job.name,
            "job_code": code.file,
            "job_modules": dict(code.modules),
            "versions": library_versions(),
            "options": self._job.recorded_options(),
        }
        intent = Intent(
            name,
            entries,
            self._decision.inputs,
            self._evidence.old_members,
            list(self._plan.side_files),
            checksum_of(replaced.json) if replaced else None,
            appends=self._decision.action != "write",
        )
        return Publisher(staging, self._folder, lease, store(staging, "intent", intent, Intent))

    def _unchanged(self) -> Summary:
        assert self._previous
        return Summary("unchanged", self._job.name, self._job.output, self._previous.split_sizes())
