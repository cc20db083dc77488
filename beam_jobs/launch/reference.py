"""The reference: the data set whose statistics a run takes, by `--transform-from` or `--append`."""

import dataclasses
from typing import Any

from beam_jobs.output.folder import OutputFolder, transform_files
from beam_jobs.recipe import Recipe
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, some
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Analysis, Statistics
from transforms.analyze.measurement import Measured
from transforms.io import listing, storage
from transforms.io.sources import Source
from transforms.staging.folder import Staging
from transforms.staging.stored import store

_SCALING = ("normalize", "range", "per_channel")


def reference_of(job: Recipe, previous: Manifest | None) -> Manifest | None:
    if job.append and previous:
        return previous
    if not job.transform_from:
        return None
    found = OutputFolder(job.transform_from).manifest()
    if not found:
        raise UsageError(f"--transform-from {job.transform_from}: there is no manifest.json.")
    if fault := next(found.faults(), None):
        raise JobError(fault)
    return found


def with_scaling_settled(job: Recipe, reference: Manifest | None) -> Recipe:
    """Fills in the scaling options that were not given, from the reference or the defaults."""
    settled: dict[str, Any] = {
        "normalize": job.default_normalize,
        "range": (-1, 1),
        "per_channel": False,
    }
    if reference:
        names = list(_SCALING)
        if job.append and reference.folder == job.output:
            names += ["analyze", "transform_from"]
        settled = {name: reference["options"][name] for name in names}
    not_given = {name: value for name, value in settled.items() if getattr(job, name) is None}
    result = dataclasses.replace(job, **not_given)
    if job.range and result.normalize != "minmax" and job.range != (-1, 1):
        raise UsageError(
            f"--range is the target of --normalize minmax, and here it is {result.normalize}."
        )
    return result


def transform_file(reference: Manifest) -> Source:
    """The file that changes whenever the reference's statistics do."""
    path = reference.locate(f"{reference['transform']['path']}/transform_fn/saved_model.pb")
    return listing.single_file(path, "--transform-from")


def with_class_order(schema: Schema, reference: Manifest) -> tuple[Schema, list[str]]:
    """Classes that are found by name keep the reference's labels. Gives notices too."""
    theirs = reference["classes"]
    if theirs and schema.labels_are_names and schema.classes is None:
        return dataclasses.replace(schema, first_classes=theirs), []
    if theirs and schema.classes and list(schema.classes[: len(theirs)]) != theirs:
        ours = some(schema.classes)
        return schema, [
            f"the labels are not those of {reference.folder}: {ours}, not {some(theirs)}"
        ]
    return schema, []


def transform_fits(job: Recipe, schema: Schema, reference: Manifest) -> bool:
    """Whether the reference's saved transform serves unchanged. If not, its statistics must."""
    theirs, folder = Schema.from_json(reference["schema"]), reference.folder
    for name, feature in schema.analyzed.items():
        if name not in theirs.analyzed:
            known = ", ".join(theirs.analyzed) or "none"
            raise UsageError(f"{folder} has no statistics of {name}. It has: {known}")
        if (count := theirs.analyzed[name].num_channels) != feature.num_channels:
            raise UsageError(
                f"{name} has {feature.num_channels} channels, and {count} in {folder}."
            )
    options = job.options_with_effect("transform")
    fits = (
        job.name == reference["job"]
        and theirs.transform_inputs == schema.transform_inputs
        and all(options[name] == reference["options"][name] for name in _SCALING)
    )
    if not fits and job.has_preprocessing:
        raise UsageError(
            f"this job's preprocessing_fn may have analyzers of its own, so it can use the "
            f"transform of {folder} only with the same features and scaling options."
        )
    return fits


def staged_analysis(reference: Manifest, staging: Staging) -> Analysis:
    """The reference's transform and statistics, as if the analyze stage had made them."""
    folder = staging.locate(staging.new_name("transform"))
    for name, data in transform_files(reference).items():
        storage.write(f"{folder}/{name}", data)
    statistics = Statistics(reference["statistics"], reference["transform"]["normalization"])
    stored = store(staging, "statistics", statistics, Statistics)
    return Analysis(folder, stored, [], store(staging, "measured", Measured(), Measured))
