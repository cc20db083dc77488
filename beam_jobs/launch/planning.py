"""A job's own plan, completed with what holds for every job."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence

from beam_jobs.definition import JobDefinition
from beam_jobs.launch import reference
from beam_jobs.output.input_lists import InputFile
from schemas.dataset import Schema
from schemas.errors import UsageError, counted, first_few
from schemas.options import shared
from schemas.step_outputs import needs_of
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Statistics
from transforms.analyze.user_step import UserStep
from transforms.decode.decoder import Plan
from transforms.io import links, listing, read_failures, storage
from transforms.io.sources import Source


def complete_plan(job: JobDefinition, previous: Manifest | None, theirs: Manifest | None) -> Plan:
    """`previous` is the output's manifest, if that is sound, and `theirs` the reference's."""
    if previous and previous["job"] == job.name and not job.force:
        job = copy.copy(job)
        object.__setattr__(job, "previous_schema", Schema.from_json(previous["schema"]))
    with read_failures.checked():
        plan = job.final_plan()
    sources, second_paths = links.without_second_paths(plan.sources)
    notices = list(plan.notices)
    if second_paths:
        count = counted(len(second_paths), "link")
        notices.append(
            f"{count} to files that are read anyway, left out: {first_few(second_paths)}"
        )

    side_files = {source.path: source for source in plan.side_files}
    named = {path for paths in job.path_options().values() for path in paths}
    sources = [source for source in sources if source.path not in named or source.span]
    data = {source.path for source in (*sources, *plan.parts)}
    for source in (source for path in sorted(named) for source in _files_at(path, job.output)):
        if source.path not in data:
            side_files.setdefault(source.path, source)
    unused = [source for source in plan.unused if source.path not in side_files]
    if unused:
        notices.append(f"{counted(len(unused), 'file')} not used: {first_few(unused)}")
    schema = plan.schema
    if theirs and not reference.is_appended_to(job, theirs):
        side_files[""] = reference.transform_file(theirs)
        schema, about_classes = reference.with_class_order(schema, theirs)
        notices += about_classes
    elif shared(job, "sample") and schema.labels_are_names and not schema.classes:
        notices.append(
            "--sample: only the classes that it draws are numbered. To have the numbers of a full "
            "run, list the classes, or pass --transform-from that run."
        )
    schema = with_step_inputs(schema, job, theirs)
    return dataclasses.replace(
        plan,
        sources=sources,
        schema=schema,
        side_files=list(side_files.values()),
        unused=unused,
        notices=notices,
    )


def without_young_files(
    job: JobDefinition, plan: Plan, held: Sequence[InputFile]
) -> tuple[Plan, list[str]]:
    """For `--min-age`: the plan, and the paths that are left for the next run.

    A file that has gone in as it is stays. A young raster holds back all, since all depend on it,
    and so does a young file whose records a rebuild would lose.
    """
    seen = {(file.path, file.size, file.modified) for file in held}

    def is_young(source: Source) -> bool:
        return job.is_too_young(source) and (source.path, source.size, source.modified) not in seen

    if rasters := [s.path for s in plan.parts if s.known_by == "time" and is_young(s)]:
        return dataclasses.replace(plan, sources=()), rasters
    young = dict.fromkeys(source.path for source in plan.sources if is_young(source))
    would_lose = not job.append and any(file.path in young for file in held)
    sources = [] if would_lose else [s for s in plan.sources if s.path not in young]
    return dataclasses.replace(plan, sources=sources), list(young)


def _files_at(path: str, output: str) -> Iterator[Source]:
    if storage.exists(path):
        yield listing.single_file(path, "the option")
    else:
        yield from listing.files_in(path, output)


# A run's `preprocessing_fn`: the job's own, that of `--preprocess`, or the reference's.


def step_of(job: JobDefinition) -> UserStep | None:
    if path := shared(job, "preprocess"):
        return UserStep.of_file(path, listing.single_file(path, "--preprocess").read())
    return UserStep.of_method(job.preprocessing_fn) if job.has_preprocessing else None


def with_step_inputs(schema: Schema, job: JobDefinition, reference: Manifest | None) -> Schema:
    """A reference's saved transform has its step in it, so there the reference says which."""
    step, staged = step_of(job), schema.all_staged()
    file = hashlib.sha256(step.code).hexdigest() if step and not step.method else None
    names = [*(staged if file else job.preprocessing_inputs)]
    if reference:
        theirs = reference["schema"].get("step_file")
        if file and file != theirs:
            raise UsageError(
                f"{reference.folder} was not made with this --preprocess, and its transform is "
                "the one that this run would use. Put the old file back, or rebuild the data set."
            )
        file = theirs
        needs = needs_of(Statistics.of(reference).made())
        names = [name for name in staged if name in needs]
    if unknown := [name for name in names if name not in staged]:
        raise UsageError(f"preprocessing_inputs: {unknown[0]!r} is not among {', '.join(staged)}")
    inputs = {name: staged[name] for name in names if not staged[name].analyzed}
    return dataclasses.replace(schema, step_inputs=inputs, step_file=file)
