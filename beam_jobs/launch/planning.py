"""Calls a job's `plan`, and completes the result with what holds for every job."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator

from beam_jobs.definition import JobDefinition
from beam_jobs.launch import reference
from beam_jobs.launch.settings import Settings
from beam_jobs.output.input_lists import InputFile
from schemas.dataset import Schema
from schemas.errors import UsageError, counted, first_few
from schemas.step_outputs import needs_of
from shardmill import storage
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Statistics
from transforms.analyze.user_step import UserStep
from transforms.decode.decoder import Plan
from transforms.decode.removed import Removed
from transforms.io import listing, read_failures, tfrecord_input
from transforms.io.sources import Source


def plan_input(
    job: JobDefinition,
    settings: Settings,
    previous: Manifest | None = None,
    taken_from: Manifest | None = None,
    removed: Removed | None = None,
) -> Plan:
    """Returns the job's plan, with each file once and with the files that options name tracked.

    Args:
        previous: The data set that is in the output folder.
        taken_from: The data set whose statistics the run takes.
        removed: What was removed from `previous`.
    """
    earlier = None
    if previous and previous["job"] == settings.job_name and not settings.force:
        earlier = Schema.from_json(previous["schema"])
    # A data set keeps its rule for split folders until it is rebuilt. The rule is set on the run's
    # own job, and not only on the copy that plans, because `takes` needs it on the workers too.
    keeps_rule = settings.append or not settings.overwrite
    suffixed_splits = earlier.suffixed_splits if earlier and keeps_rule else True
    object.__setattr__(job, "_suffixed_splits", suffixed_splits)
    if earlier or taken_from:
        job = copy.copy(job)
    if taken_from:
        object.__setattr__(job, "_reference_classes", reference.classes_by_id(taken_from))
    if earlier:
        object.__setattr__(job, "previous_schema", earlier)
        if settings.append or settings.overwrite:  # any other rerun writes nothing
            object.__setattr__(job, "_removed", removed)
    with read_failures.checked():
        plan = job.final_plan()
    notices, warnings = list(plan.notices), list(plan.warnings)

    sources, second_paths = listing.without_second_paths(plan.sources)
    if second_paths:
        count, names = counted(len(second_paths), "link"), first_few(second_paths)
        notices.append(f"{count} to files that are read anyway, left out: {names}")

    if any(map(tfrecord_input.split_in_data_set, sources)):
        notices.append(
            "the input is a shardmill data set. Its records keep their splits, and are read as "
            "they are stored, so --normalize scales values that may be scaled already. The class "
            "names and an audio record's num_frames are lost. To keep them, convert the raw input."
        )

    # A file that an option names is a side file, and is not decoded even if it lies in --input.
    named = {path for paths in settings.path_options.values() for path in paths}
    sources = [source for source in sources if source.path not in named or source.span]
    decoded_paths = {source.path for source in (*sources, *plan.parts)} if named else set()
    side_files = {source.path: source for source in plan.side_files}
    for path in sorted(named):
        for source in _files_at(path, settings.output):
            if source.path not in decoded_paths:
                side_files.setdefault(source.path, source)
    unused = [source for source in plan.unused if source.path not in side_files]
    if unused:
        notices.append(f"{counted(len(unused), 'file')} not used: {first_few(unused)}")

    schema = dataclasses.replace(plan.schema, suffixed_splits=suffixed_splits)
    all_side_files = list(side_files.values())
    is_append = settings.append and taken_from is not None and taken_from.folder == settings.output
    if taken_from and not is_append:
        all_side_files.append(reference.transform_file(taken_from))
        schema, about_classes = reference.with_class_order(schema, taken_from)
        notices += about_classes
        warnings += reference.other_label_warnings(schema, taken_from)
    elif settings.sample and schema.labels_are_names and not schema.classes:
        notices.append(
            "--sample: only the classes that it draws are numbered. To have the numbers of a full "
            "run, list the classes, or pass --transform-from that run."
        )
    return dataclasses.replace(
        plan,
        sources=sources,
        schema=_with_step_inputs(schema, job, settings, taken_from),
        side_files=all_side_files,
        unused=unused,
        notices=notices,
        warnings=warnings,
    )


def without_young_files(
    plan: Plan, is_too_young: Callable[[Source], bool], seen: Iterable[InputFile], is_append: bool
) -> tuple[Plan, list[str]]:
    """Applies `--min-age`. Returns the plan, and the paths that are left for the next run.

    A file that is already in the data set, unchanged, is never too young. In two cases one young
    file empties the whole plan, so that the job changes nothing: if it is a raster, on which all
    records depend, and if a rebuild without it would lose its earlier records.

    Args:
        seen: The files that the data set has seen.
    """
    young_paths = {s.path for s in (*plan.sources, *plan.parts) if is_too_young(s)}
    if not young_paths:
        return plan, []
    seen = [file for file in seen if file.path in young_paths]
    unchanged = {(file.path, file.size, file.modified) for file in seen}

    def must_wait(source: Source) -> bool:
        return is_too_young(source) and (source.path, source.size, source.modified) not in unchanged

    if rasters := [s.path for s in plan.parts if s.known_by == "time" and must_wait(s)]:
        return dataclasses.replace(plan, sources=()), rasters
    young = dict.fromkeys(source.path for source in plan.sources if must_wait(source))
    would_lose_records = not is_append and any(file.path in young for file in seen)
    sources = [] if would_lose_records else [s for s in plan.sources if s.path not in young]
    return dataclasses.replace(plan, sources=sources), list(young)


def user_step(job: JobDefinition, settings: Settings) -> UserStep | None:
    """Returns the user's `preprocessing_fn`: that of `--preprocess`, or the job's own method."""
    if path := settings.preprocess:
        return UserStep.of_file(path, listing.single_file(path, "--preprocess").read())
    return UserStep.of_method(job.preprocessing_fn) if settings.has_preprocessing else None


def _with_step_inputs(
    schema: Schema, job: JobDefinition, settings: Settings, taken_from: Manifest | None
) -> Schema:
    """Notes in the schema which features the user's step gets, and which file it comes from."""
    step, staged = user_step(job, settings), schema.all_staged()
    file_hash = hashlib.sha256(step.code).hexdigest() if step and not step.method else None
    names = list(staged if file_hash else job.preprocessing_inputs)
    if taken_from:  # its saved transform has the step in it, so that data set decides
        recorded_hash = taken_from["schema"].get("step_file")
        if file_hash and file_hash != recorded_hash:
            raise UsageError(
                f"{taken_from.folder} was not made with this --preprocess, and its transform is "
                "the one that this run would use. Put the old file back, or rebuild the data set."
            )
        file_hash = recorded_hash
        needed = needs_of(Statistics.of(taken_from).step_outputs())
        names = [name for name in staged if name in needed]
    if unknown := [name for name in names if name not in staged]:
        raise UsageError(f"preprocessing_inputs: {unknown[0]!r} is not among {', '.join(staged)}")
    inputs = {name: staged[name] for name in names if not staged[name].analyzed}
    return dataclasses.replace(schema, step_inputs=inputs, step_file=file_hash)


def _files_at(path: str, output: str) -> Iterator[Source]:
    if storage.exists(path):
        yield listing.single_file(path, "the option")
    else:
        yield from listing.files_in(path, output)
