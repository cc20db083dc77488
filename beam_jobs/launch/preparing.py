"""From a job and its output folder to the stages of a run. Jobs and `WriteDataset` share this.

`prepare` and `RunSetup.of` only read. `RunSetup.open_staging` is the first thing that writes.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import shardmill
from beam_jobs.definition import JobDefinition
from beam_jobs.launch import leaving_out, planning, reference
from beam_jobs.launch.reruns.decision import Decision, RerunState, decide
from beam_jobs.launch.reruns.gathering import gather_state, in_little_memory, known_member_keys
from beam_jobs.launch.settings import Settings, with_defaults_filled_in
from beam_jobs.output import input_lists, removed_list
from beam_jobs.output.description import Review
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.locking import Lease
from beam_jobs.output.publishing import Publisher, PublishPlan
from beam_jobs.output.reporting import LOGGED, Reporter
from beam_jobs.review.drift import Sample
from beam_jobs.review.quality_checks import Policy, baseline_of
from beam_jobs.runners.versions import library_versions
from schemas.dataset import Schema
from schemas.errors import JobError, counted, first_few
from schemas.input_access import InputAccess
from shardmill.format.manifest import Manifest
from shardmill.format.upgrades import FORMAT_VERSION, checksum_of
from transforms import kernels
from transforms.analyze.analysis import NewTransform, StagedTransform
from transforms.analyze.measurement import MeasureRecords
from transforms.decode import fingerprints
from transforms.decode.decoder import Plan
from transforms.decode.removed import FILES_LEFT_OUT, Removed
from transforms.decode.stage import Decode, RejectLimit
from transforms.decode.tally import Planned
from transforms.io.packed import known_members
from transforms.io.units import Unit, digest, into_units
from transforms.pipeline import Stages
from transforms.shuffle.merging import MergeChunks
from transforms.shuffle.repeats import FindRepeats, FingerprintList, encode_list
from transforms.staging.chunks import NUM_BUCKETS
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import PendingFiles, StagedValue
from transforms.write.stage import WriteShards


@dataclasses.dataclass(frozen=True)
class PreparedRun:
    """What a run has found and decided, before it has written anything.

    Attributes:
        job: It is kept only to decode records and to word its own notices. Options come from
            `settings`.
        previous: The data set that is in the output folder, if there is one.
        reference: The data set whose statistics the run takes, by `--append` or `--transform-from`.
        baseline: What the new records are compared with for drift, if there is a reference.
        removed: What was removed from `previous` and stays out. It is empty with `--force`.
        num_removed_files: How many input files are left out for that reason.
    """

    job: JobDefinition
    settings: Settings
    folder: OutputFolder
    previous: Manifest | None
    reference: Manifest | None
    baseline: Sample | None
    plan: Plan
    state: RerunState
    decision: Decision
    removed: Removed
    num_removed_files: int

    @property
    def removed_entry(self) -> dict[str, Any] | None:
        """The manifest's entry for `removed`, which the run carries on."""
        return removed_list.entry_of(self.previous) if self.removed else None

    @property
    def intact_previous(self) -> Manifest | None:
        """`previous`, unless someone has edited its manifest, which then cannot be trusted."""
        return _if_intact(self.previous)

    @property
    def appended_to(self) -> Manifest | None:
        """`previous`, if the run adds records to it."""
        return self.previous if self.decision.action == "append" else None

    @property
    def policy(self) -> Policy:
        return Policy(self.settings.strict, self.settings.allow, self.settings.max_drift)

    @property
    def notes(self) -> dict[str, int]:
        """The counts for the summary that planning already knows."""
        notes = {
            "files younger than --min-age": len(self.state.young_paths),
            FILES_LEFT_OUT: self.num_removed_files,
        }
        return {what: count for what, count in notes.items() if count}


def prepare(
    job: JobDefinition, notice: Callable[[str], None], keeps_removed_out: bool = False
) -> PreparedRun:
    """Resolves the options, lists the input, and decides what to do about an existing data set.

    Args:
        keeps_removed_out: Whether what was removed stays out even if the job has `force`.

    Raises:
        JobError: The run is refused, or there is no input.
    """
    with InputAccess.of(job).applied():
        return _prepare(job, notice, keeps_removed_out)


def _prepare(
    job: JobDefinition, notice: Callable[[str], None], keeps_removed_out: bool
) -> PreparedRun:
    folder = OutputFolder(job.output)
    previous = folder.previous(job.force)
    intact = _if_intact(previous)
    taken_from = reference.find_reference(job, previous)
    job = with_defaults_filled_in(job, taken_from)
    settings = Settings.of(job)

    forgets_removed = settings.force and not keeps_removed_out
    removed = removed_list.read(None if forgets_removed else previous)
    plan = planning.plan_input(job, settings, intact, taken_from, removed)
    for text in plan.notices:
        notice(text)
    if not plan.sources and not plan.parts:
        raise JobError(f"{first_few(settings.input)}: there is no input that this job can use.")
    seen = input_lists.iter_files(intact) if intact and settings.min_age else ()
    plan, young = planning.without_young_files(plan, job.is_too_young, seen, settings.append)
    if young:
        notice(f"{counted(len(young), 'file')} left for the next run: {first_few(young)}")

    state = gather_state(settings, plan, folder, previous, job.takes, young)
    decision = decide(previous, plan, settings, state)
    decision, num_removed = leaving_out.keep_out(removed, previous, plan, settings, decision)
    for text in (*(plan.deal_notices if decision.sources else ()), *decision.notices):
        notice(text)
    if forgets_removed and removed_list.entry_of(intact):
        notice(
            "--force forgets what was removed from this data set, so those records come back if "
            "they are still in the input. To keep them out, stop now and use --overwrite."
        )
    if intact and decision.action == "write" and not taken_from and _scales_values(intact):
        notice(
            "the scaling is computed anew, so a model that was trained on the old data set may not "
            f"fit the new one. To keep the scaling, stop now and add --transform-from {folder.path}"
        )
    baseline = _baseline(taken_from, settings, decision.schema, notice) if taken_from else None
    plan, state, decision = in_little_memory(previous, plan, state, decision)
    return PreparedRun(
        job,
        settings,
        folder,
        previous,
        taken_from,
        baseline,
        plan,
        state,
        decision,
        removed,
        num_removed,
    )


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """The stages of a run, and the files that they expect to find in staging.

    Attributes:
        planned: The state that the first stage takes.
        unit_ids: The ids of the planned units.
        input_bytes: The size of the input that those units stand for.
        resumes: Whether units that an earlier run has finished may be reused.
    """

    folder: OutputFolder
    staging: Staging
    stages: Stages
    planned: Planned
    publish_plan: StagedValue[PublishPlan]
    files: PendingFiles
    unit_ids: Sequence[str]
    input_bytes: int
    resumes: bool
    input_access: InputAccess

    @classmethod
    def of(cls, run: PreparedRun, staging: Staging) -> "RunSetup":
        """Works out everything in memory. Raises `UsageError` if the reference does not fit."""
        files, schema, units = PendingFiles(staging), run.decision.schema, _units(run)
        # A shell may have made --input thousands of paths long, and no worker needs it.
        settings = dataclasses.replace(run.settings, input=())
        plan = _publish_plan(run, files)
        earlier = files.add_value(
            "earlier-fingerprints",
            [*plan.old_fingerprints, *_published_fingerprints(run.appended_to)],
            list[FingerprintList],
        )
        input_bytes = sum(unit.weight for unit in units)
        decode = _decode_stage(run, settings, files, input_bytes)
        regroup = run.job._regroup_stage(files, decode.reject_limit, run.appended_to)
        stages = Stages(
            schema,
            decode,
            MergeChunks(staging),
            FindRepeats(staging, earlier),
            MeasureRecords(staging, settings, analyzes=run.reference is None),
            _transform(run, files) if units else NewTransform(),
            WriteShards(staging, settings),
            regroup and dataclasses.replace(regroup, removed_path=decode.removed_path),
        )
        planned = Planned(
            files.add_value("schema", schema, Schema), files.add_value("units", units, list[Unit])
        )
        publish_plan = files.add_value("publish-plan", plan, PublishPlan)
        unit_ids = [unit.id for unit in units]
        return cls(
            run.folder,
            staging,
            stages,
            planned,
            publish_plan,
            files,
            unit_ids,
            input_bytes,
            not settings.force,
            InputAccess.of(run.job),
        )

    def open_staging(self, reporter: Reporter = LOGGED) -> None:
        """Clears what earlier runs left, and writes this run's files. Hold the output's lock."""
        kept_units = self.unit_ids if self.resumes else ()
        self.folder.open_staging(kept_units, reporter, own_attempt=self.staging.attempt)
        self.files.write()
        RunControl(self.staging).claim()

    def publisher(self, replaces: Manifest | None, lease: Lease | None) -> Publisher:
        """Returns the publisher, which refuses to commit unless the output still is `replaces`."""
        checksum = checksum_of(replaces.json) if replaces else None
        return Publisher(
            self.staging, self.folder, self.publish_plan, checksum, lease, self.input_access
        )


def _if_intact(manifest: Manifest | None) -> Manifest | None:
    return None if manifest and any(manifest.faults()) else manifest


def _scales_values(manifest: Manifest) -> bool:
    return bool(manifest["statistics"]) and manifest["options"]["normalize"] != "none"


def _has_step(settings: Settings, schema: Schema) -> bool:
    """An append also has the step of the data set's saved transform, even without --preprocess."""
    return settings.has_preprocessing or bool(schema.step_file)


def _baseline(
    taken_from: Manifest, settings: Settings, schema: Schema, notice: Callable[[str], None]
) -> Sample:
    has_step = _has_step(settings, schema)
    baseline = baseline_of(taken_from, has_step)
    if has_step and schema.analyzed and not baseline.measurement.statistics:
        notice(
            "the features' drift is not measured: the statistics before the job's own "
            "preprocessing_fn are not known. A rebuild records them."
        )
    old_classes, classes = taken_from["classes"] or [], list(schema.classes or schema.first_classes)
    has_same_labels = reference.has_label(schema) and classes[: len(old_classes)] == old_classes
    if settings.job_name != taken_from["job"] or not has_same_labels:
        return dataclasses.replace(baseline, label_shares={})  # the labels cannot be compared
    return baseline


def _units(run: PreparedRun) -> list[Unit]:
    """Groups the sources. A unit's id changes with anything that could change its records."""
    settings = run.settings
    # The file of --preprocess is left out, so that mending it does not cost the decoding.
    files = [f for f in (*run.plan.side_files, *run.plan.parts) if f.path != settings.preprocess]
    everything_else = digest(
        shardmill.__version__,
        settings.job_name,
        FORMAT_VERSION,
        dataclasses.asdict(settings.code),
        run.appended_to and checksum_of(run.appended_to.json),
        run.removed_entry,
        settings.decoding_options,
        dataclasses.replace(run.decision.schema, step_file=None).to_json(),
        [file.to_json() for file in files],
    )
    return into_units(run.decision.sources, everything_else)


def _decode_stage(
    run: PreparedRun, settings: Settings, files: PendingFiles, input_bytes: int
) -> Decode:
    decoder, sources = copy.copy(run.job), run.decision.sources
    object.__setattr__(decoder, "input", ())
    has_archives, known = any(source.is_archive for source in sources), None
    if run.appended_to and has_archives:
        keys = known_members.packed(known_member_keys(run.appended_to, run.state))
        archives = (file for file in run.decision.inputs if file.is_archive and file.origin)
        first_paths = {file.path: file.first_path for file in archives}
        known = known_members.KnownMembers(files.add("known-members", keys), first_paths)
    return Decode(
        files.staging,
        settings,
        decoder,
        RejectLimit.of(settings.max_bad_records, run.plan.max_records),
        is_append=run.appended_to is not None,
        known_members=known,
        removed_path=files.add("removed", run.removed.data) if run.removed else None,
        has_archives=has_archives,
        is_large=input_bytes >= kernels.FROM_INPUT_BYTES,
    )


def _transform(run: PreparedRun, files: PendingFiles) -> NewTransform | StagedTransform:
    schema, statistics = run.decision.schema, None
    if run.reference:
        if reference.transform_fits(run.settings, schema, run.reference):
            return reference.copy_transform(run.reference, files)
        statistics = {name: run.reference["statistics"][name] for name in schema.analyzed}
    with InputAccess.of(run.job).applied():  # the file of --preprocess may lie with the input
        step = planning.user_step(run.job, run.settings) if schema.transform_inputs else None
    return NewTransform(step, statistics)


def _publish_plan(run: PreparedRun, files: PendingFiles) -> PublishPlan:
    settings, plan = run.settings, run.plan
    old_fingerprints = []
    if late := run.state.late_digests:
        prints = [fingerprints.Fingerprint("file", value, name, "") for value, name in late]
        data = encode_list(fingerprints.as_columns(prints))
        path = files.add("old-fingerprints", data)
        old_fingerprints.append(FingerprintList.of(path, data, (0, NUM_BUCKETS)))
    has_step = _has_step(settings, plan.schema)
    return PublishPlan(
        entries={
            "job": settings.job_name,
            "job_code": settings.code.file,
            "job_modules": dict(settings.code.modules),
            "versions": library_versions(),
            "options": dict(settings.recorded_options),
            "keep_versions": settings.keep_versions,
        },
        inputs=input_lists.FileList.of(run.decision.inputs),
        old_members=run.state.late_members,
        old_fingerprints=old_fingerprints,
        side_files=[*plan.side_files, *plan.tables, *plan.parts],
        appends=run.decision.action != "write",
        review=Review(run.policy, list(plan.warnings), run.baseline, has_step),
        dtype=settings.dtype,
        removed=run.removed_entry,
    )


def _published_fingerprints(manifest: Manifest | None) -> list[FingerprintList]:
    if manifest is None:
        return []
    return [
        FingerprintList(manifest.locate(e["path"]), e["num_bytes"], e["sha256"], e["buckets"])
        for e in manifest.current["contents"]["fingerprints"]
    ]
