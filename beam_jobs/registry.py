"""The built-in jobs by name, without importing any."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from beam_jobs.definition import JobDefinition
    from beam_jobs.summary import Summary

JOBS = {
    "yt8m": "frame-level YouTube-8M or AudioSet to video-level records",
    "har": "the HAR tarball to accelerometer and gyroscope records",
    "audio": "folders of clips to STFT records",
    "sentinel2": "MTLCC tiles or GeoTIFF scenes to time-series tiles",
}
PIPELINE_JOB = "beam"  # in the manifest of what `WriteDataset` has written


def job_class(name: str) -> "type[Recipe]":
    if name not in JOBS:
        raise ValueError(f"there is no job {name!r}. The jobs: {', '.join(JOBS)}")
    found: type[JobDefinition] = getattr(
        importlib.import_module(f"beam_jobs.{name}"), name.capitalize()
    )
    return found


def run(
    job: str, *, beam_args: Sequence[str] = (), quiet: bool = False, **options: Any
) -> "Summary":
    """Runs a built-in job: `run("har", input="har.tar.gz", output="out/har")`."""
    from beam_jobs.launch.run import run_job

    return run_job(job_class(job)(**options), beam_args, quiet)
