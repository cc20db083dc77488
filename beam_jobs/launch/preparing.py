"""From a job and its output folder to the values that the stages and the publisher are given."""

import copy
import dataclasses

import shardmill
from beam_jobs.definition import JobDefinition
from beam_jobs.launch import planning, reference
from beam_jobs.launch.graph import AnalysisSettings, Stages
from beam_jobs.launch.progress import Progress
from beam_jobs.launch.reruns import decision, gathering
from beam_jobs.launch.reruns.provenance import run_digest
from beam_jobs.output import input_lists
from beam_jobs.output.description import Review
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.publishing import Intent
from beam_jobs.review.drift import Sample
from beam_jobs.review.quality_checks import Policy, baseline_of
from beam_jobs.runners.versions import library_versions
from schemas.errors import JobError, counted, first_few
from schemas.options import shared
from shardmill.format.manifest import FORMAT_VERSION, checksum_of
from transforms import kernels
from transforms.analyze import statistics
from transforms.analyze.analysis import Analysis
from transforms.decode import fingerprints
from transforms.decode.decoder import DecodeSettings, RejectLimit
from transforms.io import storage
from transforms.io.packed import known_members
from transforms.io.units import Unit, digest, into_units
from transforms.shuffle.repeats import FingerprintList, write_list
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.staging.values import store
from transforms.write.written import ShardSettings

DEFAULT_SHARD_SIZE = 128 << 20


class PreparedRun:
    """Plans and decides, which writes nothing.

    Attributes:
        previous: The data set that is there. It is `replaced` too, unless its manifest has been
            changed, and `appended` if the run adds records to it.
    """

    def __init__(self, job: JobDefinition, folder: OutputFolder, progress: Progress) -> None:
        self.folder = folder
        self.previous = previous = folder.previous(job.force)
        self.replaced = None if previous and any(previous.faults()) else previous
        self._reference = reference.reference_of(job, previous)
        job = reference.with_dtype_settled(job, self._reference)
        self.job = job = reference.with_scaling_settled(job, self._reference)
        plan = planning.complete_plan(job, self.replaced, self._reference)
        for notice in plan.notices:
            progress.notice(notice)
        self._has_step = job.has_preprocessing or bool(plan.schema.step_file)
        if not plan.sources and not plan.parts:
            raise JobError(f"{first_few(job.input)}: there is no input that this job can use.")
        held = (
            input_lists.read_files(self.replaced)
            if self.replaced and shared(job, "min_age")
            else ()
        )
        self.plan, young = planning.without_young_files(job, plan, held)
        self.notes = {"files younger than --min-age": len(young)} if young else {}
        if young:
            progress.notice(
                f"{counted(len(young), 'file')} left for the next run: {first_few(young)}"
            )
        self.evidence = gathering.gather(job, self.plan, folder, previous)
        self.evidence.young = young
        self.decision = decision.decide(previous, self.plan, job, self.evidence)
        for notice in self.decision.notices:
            progress.notice(notice)
        self._baseline = baseline = self._reference_sample()
        if (
            baseline
            and self._has_step
            and plan.schema.analyzed
            and not baseline.measurement.statistics
        ):
            progress.notice(
                "the features' drift is not measured: the statistics before the job's own "
                "preprocessing_fn are not known. A rebuild records them."
            )
        self.appended = previous if self.decision.action == "append" else None
        self.policy = Policy(*(shared(job, name) for name in ("strict", "allow", "max_drift")))
        self._name = run_digest(job, self.evidence.code, self.decision.inputs)

    def units(self) -> list[Unit]:
        # A run that its --preprocess has failed keeps its decoding while the file is mended.
        files, step_file = (*self.plan.side_files, *self.plan.parts), shared(self.job, "preprocess")
        decoding = digest(
            shardmill.__version__,
            self.job.name,
            FORMAT_VERSION,
            dataclasses.asdict(self.evidence.code),
            self.appended and checksum_of(self.appended.json),
            self.job.options_with_effect("records"),
            dataclasses.replace(self.decision.schema, step_file=None).to_json(),
            [source.to_json() for source in files if source.path != step_file],
        )
        return into_units(self.decision.sources, decoding)

    def check_reference(self) -> None:
        if self._reference:
            reference.transform_fits(self.job, self.decision.schema, self._reference)

    def staged(self, staging: Staging) -> tuple[Stages, Intent]:
        """Writes what they name into staging."""
        job, intent = self.job, self.intent(staging)
        shards = ShardSettings(
            f"{job.name}-{self._name}",
            job.compression,
            job.shard_size or DEFAULT_SHARD_SIZE,
            job.num_shards,
            bool(job.per_channel),
            shared(job, "dtype"),
            reference.scaling_of(job),
        )
        earlier = list(intent.old_fingerprints)
        if appended := self.appended:
            earlier += [
                FingerprintList(
                    appended.locate(e["path"]), e["num_bytes"], e["sha256"], e["buckets"]
                )
                for e in appended.json.get("contents", {}).get("fingerprints", ())
            ]
        stages = Stages(
            staging,
            self.decision.schema,
            self._decode_settings(staging),
            self._analysis(staging),
            shards,
            store(staging, "earlier", earlier, list[FingerprintList]),
        )
        return stages, intent

    def intent(self, staging: Staging) -> Intent:
        job, code = self.job, self.evidence.code
        entries = {
            "job": job.name,
            "job_code": code.file,
            "job_modules": dict(code.modules),
            "versions": library_versions(),
            "options": job.recorded_options(),
        }
        old = [fingerprints.Fingerprint("file", *file, "") for file in self.evidence.old_files]
        every_bucket = (0, chunks.NUM_BUCKETS)
        return Intent(
            self._name,
            entries,
            self.decision.inputs,
            self.evidence.old_members,
            [write_list(staging, fingerprints.as_columns(old), every_bucket)] if old else [],
            [*self.plan.side_files, *self.plan.tables, *self.plan.parts],
            checksum_of(self.replaced.json) if self.replaced else None,
            appends=self.decision.action != "write",
            review=Review(self.policy, list(self.plan.warnings), self._baseline, self._has_step),
            dtype=shared(job, "dtype"),
        )

    def _reference_sample(self) -> Sample | None:
        if not self._reference:
            return None
        baseline = baseline_of(self._reference, self._has_step)
        theirs, schema = self._reference["classes"] or [], self.decision.schema
        ours = list(schema.classes or schema.first_classes)
        if self.job.name != self._reference["job"] or ours[: len(theirs)] != theirs:
            return dataclasses.replace(baseline, label_shares={})  # they mean other classes
        return baseline

    def _decode_settings(self, staging: Staging) -> DecodeSettings:
        job = copy.copy(self.job)
        object.__setattr__(job, "input", ())  # a shell may have made it thousands of paths long
        limit = RejectLimit.of(job.max_bad_records, self.plan.max_records)
        known, has_archives = None, any(source.is_archive for source in self.decision.sources)
        if self.appended and has_archives:
            archives = (file for file in self.decision.inputs if file.is_archive and file.origin)
            origins = {file.path: file.first_path for file in archives}
            known = known_members.KnownMembers(staging.path("known-members"), origins)
            keys = gathering.member_keys(self.appended, self.evidence)
            storage.write(known.path, known_members.packed(keys))
        is_large = sum(s.weight for s in self.decision.sources) >= kernels.FROM_INPUT_BYTES
        return DecodeSettings(
            job, job.seed, limit, bool(self.appended), known, has_archives, is_large
        )

    def _analysis(self, staging: Staging) -> AnalysisSettings | Analysis:
        job, schema, given = self.job, self.decision.schema, None
        if self._reference:
            if reference.transform_fits(job, schema, self._reference):
                return reference.staged_analysis(self._reference, staging)
            given = statistics.channel_table(self._reference["statistics"], schema.analyzed)
        step = planning.step_of(job) if schema.transform_inputs else None
        return AnalysisSettings(reference.scaling_of(job), job.analyze, step, given)
