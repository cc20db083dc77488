"""The reference: the data set whose statistics a run takes, by `--transform-from` or `--append`."""

import dataclasses
from collections.abc import Collection, Iterator

from beam_jobs.launch.settings import Settings
from beam_jobs.output.folder import OutputFolder, transform_files
from schemas import step_outputs
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, first_few
from schemas.shared_options import SharedOptions
from schemas.warnings import DataWarning
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import StagedTransform, Statistics, percentiles_to_find
from transforms.io import listing
from transforms.io.sources import Source
from transforms.staging.values import PendingFiles


def find_reference(options: SharedOptions, previous: Manifest | None) -> Manifest | None:
    """Returns the reference, or None if the run computes statistics of its own."""
    if options.append and previous:
        return previous
    if not options.transform_from:
        return None
    found = OutputFolder(options.transform_from).manifest()
    if not found:
        raise UsageError(f"--transform-from {options.transform_from}: there is no manifest.json.")
    if fault := next(found.faults(), None):
        raise JobError(fault)
    return found


def transform_file(reference: Manifest) -> Source:
    """Returns the one file that changes whenever the reference's statistics do."""
    path = reference.locate(f"{reference['transform']['path']}/transform_fn/saved_model.pb")
    return listing.single_file(path, "--transform-from")


def classes_by_id(reference: Manifest) -> dict[int, str]:
    """Returns the reference's classes in the order of their labels, if it has ids for them."""
    return dict(zip(reference.json.get("class_ids") or (), reference["classes"] or ()))


def with_class_order(schema: Schema, reference: Manifest) -> tuple[Schema, list[str]]:
    """Makes classes that are found by name keep the reference's numbers.

    Returns:
        The schema, and a notice if the job has fixed its classes in another order.
    """
    old = reference["classes"]
    if old and schema.labels_are_names and schema.classes is None:
        return dataclasses.replace(schema, first_classes=old), []
    if old and schema.classes and list(schema.classes[: len(old)]) != old:
        difference = f"{first_few(schema.classes)}, not {first_few(old)}"
        return schema, [f"the labels are not those of {reference.folder}: {difference}"]
    return schema, []


def has_label(schema: Schema) -> bool:
    """Tells whether the records of any split have a label."""
    return any(feature.label for group in schema.groups.values() for feature in group.values())


def other_label_warnings(schema: Schema, reference: Manifest) -> Iterator[DataWarning]:
    """Warns if a label stands for another class id than in the reference, which spoils a map."""
    ids, old_ids = schema.class_ids or (), list(classes_by_id(reference))
    if not reference["classes"] and has_label(Schema.from_json(reference["schema"])):
        old_ids = list(range(len(ids)))  # Without a list of classes, each label is its own id.
    for label, (new, old) in enumerate(zip(ids, old_ids)):
        if new != old:
            message = (
                f"the label {label} stands for the class id {new} here, and for {old} in "
                f"{reference.folder}. So the predictions of a model that was trained there would "
                "be drawn as other classes. Give --classes a list in that data set's order."
            )
            yield DataWarning("other_labels", message)
            return


def transform_fits(settings: Settings, schema: Schema, reference: Manifest) -> bool:
    """Tells whether the run can use the reference's saved transform as it is.

    If it cannot, a new transform is built from the reference's statistics.

    Raises:
        UsageError: Those statistics are not enough for that either.
    """
    old_schema, folder = Schema.from_json(reference["schema"]), reference.folder
    for name, feature in schema.analyzed.items():
        if name not in old_schema.analyzed:
            known = ", ".join(old_schema.analyzed) or "none"
            raise UsageError(f"{folder} has no statistics of {name}. It has: {known}")
        if (count := old_schema.analyzed[name].num_channels) != feature.num_channels:
            raise UsageError(
                f"{name} has {feature.num_channels} channels, and {count} in {folder}."
            )
    made_by_step = Statistics.of(reference).step_outputs()
    needed = step_outputs.needs_of(made_by_step)
    fits = (
        settings.job_name == reference["job"]
        and _used_inputs(old_schema, needed) == _used_inputs(schema, needed)
        and all(reference["options"].get(n) == v for n, v in settings.scaling_options.items())
    )
    if not fits and (settings.has_preprocessing or made_by_step or percentiles_to_find(settings)):
        raise UsageError(
            "a preprocessing_fn and percentiles have analyzers of their own, so this run can use "
            f"the transform of {folder} only with the same features and scaling options."
        )
    return fits


def copy_transform(reference: Manifest, files: PendingFiles) -> StagedTransform:
    """Adds the reference's transform to the files to stage, as if this run had made it."""
    for name, data in transform_files(reference).items():
        files.add(f"reference-transform/{name}", data)
    statistics = files.add_value("statistics", Statistics.of(reference), Statistics)
    return StagedTransform(files.staging.path("reference-transform"), statistics)


def _used_inputs(schema: Schema, needed_by_step: Collection[str]) -> dict[str, Feature]:
    step_inputs = {n: f for n, f in schema.step_inputs.items() if n in needed_by_step}
    return dataclasses.replace(schema, step_inputs=step_inputs).transform_inputs
