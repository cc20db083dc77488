"""One run of a job, from the options to the summary: plan, decide, stage, run and publish."""

import copy
import dataclasses
import errno
import math
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import shardmill
from beam_jobs.job import Job, Plan
from beam_jobs.launch import reuse
from beam_jobs.launch.pipeline import JobPipeline
from beam_jobs.launch.progress import Progress
from beam_jobs.launch.provenance import Provenance, library_versions
from beam_jobs.output import locking
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Publisher
from beam_jobs.runners import beam_options
from beam_jobs.runners.local_runner import may_fork
from beam_jobs.summary import Summary
from schemas import splits
from schemas.errors import JobError, UsageError, counted, some
from shardmill.commands.display import size_text
from shardmill.format.manifest import Manifest
from transforms.decode.batches import describe_reject
from transforms.io import storage
from transforms.io.sources import Source, Unit, digest, into_units
from transforms.work import Scaling, Work

DEFAULT_SHARD_SIZE = 128 << 20


def run_job(job: Job, beam_args: Sequence[str], quiet: bool) -> Summary:
    began = time.monotonic()
    options = beam_options.parse(beam_args, job)
    storage.configure(options)
    progress = Progress(quiet)
    folder = OutputFolder(job.output)
    try:
        folder.check_is_ours()
        if job.dry_run:
            summary = _Run(job, options, folder, progress).dry()
        else:
            with locking.locked(job.output, beam_options.is_template(options)) as lease:
                summary = _Run(job, options, folder, progress).execute(lease)
    except Exception as error:
        if not isinstance(error, JobError) and (cause := storage.io_error_behind(error)):
            raise JobError(_explained(cause, job.output)) from error
        raise
    seconds = round(time.monotonic() - began, 2)
    return dataclasses.replace(summary, notices=tuple(progress.notices), seconds=seconds)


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
    def __init__(self, job: Job, options: Any, folder: OutputFolder, progress: Progress) -> None:
        self._fork = may_fork()  # asked before planning, whose libraries may leave idle threads
        self._options, self._folder, self._progress = options, folder, progress
        self._previous = folder.manifest()
        self._appended = self._previous if job.append else None
        self._lender = reuse.lender(job, self._previous)
        self._job = job = reuse.with_scaling_settled(job, self._lender)
        self._plan = self._planned()
        self._provenance = Provenance.of(job, self._plan)
        self._sources = self._sources_to_decode()
        self._summary = Summary("unchanged", job.name, job.output)

    def dry(self) -> Summary:
        from beam_jobs.launch.dry_run import dry_run

        if not self._sources:
            return self._unchanged()
        units = self._units()
        self._reuses_transform()
        size = size_text(sum(unit.weight for unit in units))
        files = counted(len({source.path for source in self._sources}), "input")
        self._progress.notice(
            f"the plan: {files}, {size}, in {counted(len(units), 'unit')} of work"
        )
        summary = dataclasses.replace(self._summary, status="dry_run")
        return dry_run(units, self._plan.schema, self._work(""), summary)

    def execute(self, lease: locking.Lease | None) -> Summary:
        folder, options = self._folder, self._options
        folder.repair(self._previous)
        if not self._sources:
            folder.clear_staging()
            if lease:
                lease.release()
            return self._unchanged()

        run_digest = self._provenance.digest(self._previous)
        work, units = self._work(run_digest), self._units()
        reused = self._reuses_transform()
        lent = self._lender
        given = reuse.given_figures(self._plan.schema, lent) if lent and not reused else None
        input_bytes = sum(unit.weight for unit in units)
        pipeline = JobPipeline(work, options, self._progress, input_bytes, reused, given)
        folder.open_staging(unit.id for unit in units)
        storage.write_json(work.path("units.json"), [unit.to_json() for unit in units])
        storage.write_json(work.path("schema.json"), self._plan.schema.to_json())
        storage.write_json(work.path("origin.json"), self._origin(run_digest))
        if lent and reused:
            reuse.stage_transform(lent, work)

        publisher = Publisher(work, folder, lease)
        if beam_options.is_template(options):
            pipeline.run_on_cluster(publisher.publish_and_release)
            return dataclasses.replace(self._summary, status="submitted")
        if beam_options.is_direct(options):
            metrics = pipeline.run_here(self._job.workers, self._fork)
        else:
            metrics = pipeline.run_on_cluster()
        receipts = storage.read_json(work.path("written.json"))
        return self._summarized(work, publisher.publish(), receipts, metrics)

    def _planned(self) -> Plan:
        plan = self._job.plan()
        if self._appended:
            plan = dataclasses.replace(
                plan, schema=reuse.appended_schema(plan.schema, self._appended)
            )
        elif self._lender:
            side_files = [*plan.side_files, reuse.transform_file(self._lender)]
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

    def _sources_to_decode(self) -> Sequence[Source]:
        """Empty if the data set is up to date."""
        job, previous = self._job, self._previous
        if not previous or job.force:
            return self._plan.sources
        damage = self._folder.damage(previous)
        if job.append:
            if damage:
                raise JobError(f"{job.output}: {damage[0]}. Rebuild the data set with --overwrite.")
            return self._provenance.new_sources(previous, self._plan.sources)
        changes = damage + self._provenance.changes_since(previous)
        if changes and not job.overwrite:
            raise UsageError(
                f"{job.output} holds a data set that is not what this run would write:\n"
                + "".join(f"  {change}\n" for change in changes)
                + "Pass --overwrite to replace it, or --append to add new input files to it."
            )
        return self._plan.sources if changes else ()

    def _reuses_transform(self) -> bool:
        return bool(
            self._lender and reuse.fits_as_it_is(self._job, self._plan.schema, self._lender)
        )

    def _units(self) -> list[Unit]:
        decoding = digest(
            shardmill.__version__,
            self._job.name,
            self._provenance.code,
            self._job.options_with_effect("records"),
            self._plan.schema.to_json(),
            [source.to_json() for source in self._plan.side_files],
        )
        return into_units(self._sources, decoding)

    def _work(self, run_digest: str) -> Work:
        job = copy.copy(self._job)
        object.__setattr__(job, "input", ())  # a shell may have made it thousands of paths long
        assert job.normalize and job.range
        limit, share = job.max_bad_records, None
        if isinstance(limit, str):
            share = float(limit[:-1]) / 100
        most = self._plan.max_records
        return Work(
            decoder=job,
            preprocessing_fn=job.preprocessing_fn if job.has_preprocessing else None,
            staging=self._folder.staging,
            attempt=uuid.uuid4().hex[:12],
            shard_name=f"{job.name}-{run_digest}",
            seed=job.seed,
            scaling=Scaling(job.normalize, job.range, bool(job.per_channel)),
            analyze=job.analyze,
            frozen=self._lender is not None,
            appends=self._appended is not None,
            compression=job.compression,
            shard_size=job.shard_size or DEFAULT_SHARD_SIZE,
            num_shards=job.num_shards,
            max_bad_records=int(limit) if share is None else share * most if most else math.inf,
            max_bad_share=share,
        )

    def _origin(self, run_digest: str) -> dict[str, Any]:
        """The part of the manifest that is known before any record is read."""
        inputs = self._provenance.inputs
        if self._appended:
            new = {source.path for source in self._sources}
            inputs = self._appended["inputs"] + [entry for entry in inputs if entry["path"] in new]
        return {
            "digest": run_digest,
            "job": self._job.name,
            "job_code": self._provenance.code,
            "versions": library_versions(),
            "options": self._provenance.options,
            "inputs": inputs,
        }

    def _unchanged(self) -> Summary:
        assert self._previous
        return dataclasses.replace(self._summary, splits=self._previous.split_sizes())

    def _summarized(
        self, work: Work, manifest: Manifest, receipts: list[Any], metrics: dict[str, int]
    ) -> Summary:
        tally, notice = work.decoded, self._progress.notice
        analyzed = work.analyzed_splits(tally.splits)
        if (
            analyzed
            and work.analyze in (None, splits.TRAINING)
            and not splits.matching(splits.TRAINING, analyzed)
        ):
            notice(f"there is no training split, so the statistics come from all: {some(analyzed)}")
        for pattern in self._job.expected_splits():
            if not splits.matching(pattern, manifest.splits):
                notice(f"no record went to {pattern}, so the data set has no such split")
        if tally.resumed_units:
            notice(f"kept {counted(tally.resumed_units, 'unit')} that an earlier run had finished")
        if tally.unused:
            notice(
                f"{counted(tally.num_unused, 'member')} not used: "
                f"{some(tally.unused, tally.num_unused)}"
            )
        for reject in tally.first_rejects:
            notice(f"rejected {describe_reject(reject)}")
        if tally.rejected:
            notice(f"every reject is listed in {manifest.locate(manifest['rejected']['path'])}")

        ranges: dict[str, Counter[str]] = {}
        for receipt in receipts:
            for name, counts in receipt["ranges"].items():
                ranges.setdefault(name, Counter()).update(counts)
        unused = {
            "unused files": len(self._plan.unused),
            "unused archive members": tally.num_unused,
        }
        skipped = {f"skipped, {reason}": count for reason, count in tally.skipped.items()}
        return dataclasses.replace(
            self._summary,
            status="appended" if work.appends else "written",
            splits=manifest.split_sizes(),
            read=tally.read,
            written=tally.accepted,
            skipped=tally.skipped.total(),
            rejected=tally.rejected.total(),
            notes={
                what: n for what, n in sorted({**tally.notes, **skipped, **unused}.items()) if n
            },
            outside_range={n: c["outside"] / c["values"] for n, c in ranges.items() if c["values"]},
            resumed_units=tally.resumed_units,
            metrics=metrics,
        )
