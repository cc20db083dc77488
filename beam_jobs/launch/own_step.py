"""A run's `preprocessing_fn`: the job's own, that of `--preprocess`, or the reference's."""

import dataclasses
import hashlib

from beam_jobs.options import shared
from beam_jobs.recipe import Recipe
from schemas.dataset import Schema
from schemas.errors import UsageError
from schemas.step_outputs import needs_of
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Statistics
from transforms.analyze.step import Step
from transforms.io import listing


def step_of(job: Recipe) -> Step | None:
    if path := shared(job, "preprocess"):
        return Step.of_file(path, listing.single_file(path, "--preprocess").read())
    return Step.of_method(job.preprocessing_fn) if job.has_preprocessing else None


def with_step_inputs(schema: Schema, job: Recipe, reference: Manifest | None) -> Schema:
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
