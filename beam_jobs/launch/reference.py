"""The reference: the data set whose statistics a run takes, by `--transform-from` or `--append`."""

import dataclasses
from collections.abc import Collection
from typing import Any

from beam_jobs.definition import JobDefinition
from beam_jobs.output.folder import OutputFolder, transform_files
from schemas import step_outputs
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.options import has_taken, shared
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Analysis, Scaling, Statistics
from transforms.analyze.measurement import Measured
from transforms.io import listing, storage
from transforms.io.sources import Source
from transforms.staging.folder import Staging
from transforms.staging.values import store

_PERCENTILES = (2, 98)
_SCALING = ("normalize", "range", "per_channel", "percentiles", "clip")


def reference_of(job: JobDefinition, previous: Manifest | None) -> Manifest | None:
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


def is_appended_to(job: JobDefinition, reference: Manifest) -> bool:
    return job.append and reference.folder == job.output


def with_scaling_settled(job: JobDefinition, reference: Manifest | None) -> JobDefinition:
    """Fills in the scaling options that were not given, from the reference or the defaults."""
    settled: dict[str, Any] = {
        "normalize": job.default_normalize,
        "range": (-1, 1),
        "per_channel": False,
    }
    if reference:
        names = _scaling_names(job)
        if is_appended_to(job, reference):
            names += ["analyze", "transform_from"]
        settled = {name: reference["options"].get(name) for name in names}
    not_given = {name: value for name, value in settled.items() if getattr(job, name) is None}
    result = dataclasses.replace(job, **not_given)
    if shared(result, "clip") is False:
        result = dataclasses.replace(result, clip=None)
    if result.normalize == "percentile" and not has_taken(job, "percentiles"):
        result = dataclasses.replace(result, percentiles=result.percentiles or _PERCENTILES)
    if shared(job, "percentiles") and not scaling_of(result).percentiles:
        raise UsageError("--percentiles goes with --normalize percentile, or with --clip.")
    if job.range and result.normalize not in ("minmax", "percentile") and job.range != (-1, 1):
        raise UsageError(
            f"--range is the target of --normalize minmax, and here it is {result.normalize}."
        )
    return result


def with_dtype_settled(job: JobDefinition, reference: Manifest | None) -> JobDefinition:
    """An append has the data set's. float32 is recorded as None, as before there was a choice."""
    if has_taken(job, "dtype"):
        return job
    dtype = job.dtype
    if dtype is None and reference and is_appended_to(job, reference):
        dtype = "float16" if reference["options"].get("dtype") == "float16" else None
    return dataclasses.replace(job, dtype=None if dtype == "float32" else dtype)


def scaling_of(job: JobDefinition) -> Scaling:
    """Of a job whose scaling is settled."""
    assert job.normalize and job.range
    ends, clip = shared(job, "percentiles"), bool(shared(job, "clip"))
    ends = ends or _PERCENTILES if job.normalize == "percentile" else ends if clip else None
    return Scaling(job.normalize, job.range, bool(job.per_channel), ends, clip)


def _scaling_names(job: JobDefinition) -> list[str]:
    return [name for name in _SCALING if not has_taken(job, name)]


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
        ours = first_few(schema.classes)
        return schema, [
            f"the labels are not those of {reference.folder}: {ours}, not {first_few(theirs)}"
        ]
    return schema, []


def transform_fits(job: JobDefinition, schema: Schema, reference: Manifest) -> bool:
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
    made = Statistics.of(reference).made()
    needs = step_outputs.needs_of(made)
    fits = (
        job.name == reference["job"]
        and _inputs(theirs, needs) == _inputs(schema, needs)
        and all(options[name] == reference["options"].get(name) for name in _scaling_names(job))
    )
    if not fits and (job.has_preprocessing or made or scaling_of(job).percentiles):
        raise UsageError(
            "a preprocessing_fn and percentiles have analyzers of their own, so this run can use "
            f"the transform of {folder} only with the same features and scaling options."
        )
    return fits


def _inputs(schema: Schema, needs: Collection[str]) -> dict[str, Feature]:
    own = {name: feature for name, feature in schema.step_inputs.items() if name in needs}
    return dataclasses.replace(schema, step_inputs=own).transform_inputs


def staged_analysis(reference: Manifest, staging: Staging) -> Analysis:
    """The reference's transform and statistics, as if the analyze stage had made them."""
    folder = staging.locate(staging.new_name("transform"))
    for name, data in transform_files(reference).items():
        storage.write(f"{folder}/{name}", data)
    stored = store(staging, "statistics", Statistics.of(reference), Statistics)
    return Analysis(folder, stored, [], store(staging, "measured", Measured(), Measured))
