"""Statistics from an earlier run: for `--transform-from` and `--append`."""

import dataclasses
from typing import Any

from beam_jobs.job import Job
from beam_jobs.output.folder import OutputFolder, file_entry
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError
from shardmill.format.manifest import Manifest
from transforms.analyze import statistics
from transforms.io import listing, storage
from transforms.io.sources import Source
from transforms.work import Work

_SCALING = ("normalize", "range", "per_channel")


def lender(job: Job, previous: Manifest | None) -> Manifest | None:
    """The data set whose statistics this run uses."""
    if job.append and previous:
        return previous
    if not job.transform_from:
        return None
    found = OutputFolder(job.transform_from).manifest()
    if not found:
        raise UsageError(f"--transform-from {job.transform_from}: there is no manifest.json.")
    return found


def with_scaling_settled(job: Job, lent: Manifest | None) -> Job:
    """Fills in the scaling options that were not given, from the lender or else the defaults."""
    settled: dict[str, Any] = {
        "normalize": job.default_normalize,
        "range": (-1, 1),
        "per_channel": False,
    }
    if lent:
        names = (
            (*_SCALING, "analyze", "transform_from")
            if lent.folder == job.output and job.append
            else _SCALING
        )
        settled = {name: lent["options"][name] for name in names}
    result = dataclasses.replace(
        job, **{n: v for n, v in settled.items() if getattr(job, n) is None}
    )
    if job.range and result.normalize != "minmax" and job.range != (-1, 1):
        raise UsageError(
            f"--range is the target of --normalize minmax, and here it is {result.normalize}."
        )
    return result


def transform_file(lent: Manifest) -> Source:
    """The file that changes whenever the lender's statistics do."""
    path = lent.locate(f"{lent['transform']['path']}/transform_fn/saved_model.pb")
    return listing.single_file(path, "--transform-from")


def appended_schema(schema: Schema, previous: Manifest) -> Schema:
    """The schema with the data set's class order. Raises if the features are not the same."""
    for pattern, theirs in Schema.from_json(previous["schema"]).groups.items():
        ours = schema.groups.get(pattern, {})
        if unlike := sorted(n for n in {*ours, *theirs} if ours.get(n) != theirs.get(n)):
            raise JobError(f"the new input differs from {previous.folder} in {', '.join(unlike)}.")
    return dataclasses.replace(schema, classes=previous["classes"])


def fits_as_it_is(job: Job, schema: Schema, lent: Manifest) -> bool:
    """Whether the lender's saved transform serves unchanged. If not, its statistics must."""
    theirs = Schema.from_json(lent["schema"])
    for name, feature in schema.analyzed.items():
        if name not in theirs.analyzed:
            known = ", ".join(theirs.analyzed) or "none"
            raise UsageError(f"{lent.folder} has no statistics of {name}. It has: {known}")
        if (count := theirs.analyzed[name].num_channels) != feature.num_channels:
            raise UsageError(
                f"{name} has {feature.num_channels} channels, and {count} in {lent.folder}."
            )
    options = job.options_with_effect("transform")
    fits = (
        job.name == lent["job"]
        and theirs.transform_inputs == schema.transform_inputs
        and all(options[name] == lent["options"][name] for name in _SCALING)
    )
    if not fits and job.has_preprocessing:
        raise UsageError(
            f"this job's preprocessing_fn may have analyzers of its own, so it can use the "
            f"transform of {lent.folder} only with the same features and scaling options."
        )
    return fits


def given_figures(schema: Schema, lent: Manifest) -> Any:
    return statistics.channel_table(lent["statistics"], schema.analyzed)


def transform_files(manifest: Manifest) -> dict[str, bytes]:
    """The transform that the manifest names, checked against it."""
    files = {}
    for name, entry in manifest["transform"]["files"].items():
        path = manifest.locate(f"{manifest['transform']['path']}/{name}")
        files[name] = storage.read(path)
        if file_entry(files[name]) != entry:
            raise JobError(f"{path} is damaged: it does not match the manifest.")
    return files


def stage_transform(lent: Manifest, work: Work) -> None:
    """Puts the lender's transform where the analysis would have put its own."""
    for name, data in transform_files(lent).items():
        storage.write(work.path(f"transform/{name}"), data)
    normalization = lent["transform"]["normalization"]
    storage.write_json(
        work.path("figures.json"),
        {"statistics": lent["statistics"], "normalization": normalization},
    )
