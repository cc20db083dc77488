"""Opens a published data set for serving, and rebuilds the job that wrote it."""

import dataclasses
import os
from typing import NoReturn

from beam_jobs import registry
from beam_jobs.job import Job
from beam_jobs.output.folder import OutputFolder
from schemas.dataset import PIPELINE_JOB, Schema
from schemas.options import declaration_of
from shardmill import storage
from shardmill.format.manifest import Manifest
from shardmill.storage import PathLike


class _Written(Job):
    """Takes the place of the job for a data set that `WriteDataset` wrote. It decodes nothing."""

    name = PIPELINE_JOB

    def source_of(self, raw: bytes) -> NoReturn:
        raise ValueError(
            "This data set was written with WriteDataset, so shardmill cannot decode its raw "
            "input. Decode the input yourself, and pass arrays by feature."
        )


def open_data_set(path: PathLike, job_class: type[Job] | None) -> tuple[Manifest, Job, Schema]:
    """Returns a data set's manifest, its job, and the schema of the features that the job decodes.

    The job has the options that made the data set, except those that are declared with
    `serving=False`. The schema leaves out the features that came from file names or tables.

    Args:
        path: The data set's folder or URL.
        job_class: The job's class, which is needed only if the job is not built in.
    """
    folder = storage.absolute(os.fspath(path))
    manifest = OutputFolder(folder).manifest()
    if not manifest:
        raise FileNotFoundError(f"{folder} has no manifest.json, so it is not a data set.")
    if job_class is None and manifest["job"] == _Written.name:
        job_class = _Written
    if job_class is None and manifest["job"] not in registry.JOBS:
        raise ValueError(
            f"{folder} was made by the job {manifest['job']}, which is not built in, "
            "so you must pass its class as job=."
        )
    job_type = job_class or registry.job_class(manifest["job"])
    known = {f.name for f in dataclasses.fields(job_type) if declaration_of(f).serving}
    options = {name: value for name, value in manifest["options"].items() if name in known}
    job = job_type(input=(folder,), output=folder, **options)
    assert isinstance(job, Job)
    return manifest, job, Schema.from_json(manifest["schema"]).as_decoded()


def chosen_view(schema: Schema, view: str | None) -> str | None:
    """Returns the view to serve: the one that is asked for, or else `all` if the data set has it.

    None leaves the choice to the job, which takes its first view.
    """
    if not view and any(pattern.endswith("/all") for pattern in schema.groups):
        return "all"
    return view
