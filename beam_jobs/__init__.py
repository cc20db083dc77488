"""shardmill's jobs, the pipeline that they share, and what a job of one's own builds on."""

import importlib
from typing import TYPE_CHECKING, Any

from beam_jobs import own_packages

own_packages.protect()

if TYPE_CHECKING:
    from beam_jobs.audio import Audio
    from beam_jobs.file_job import FileJob
    from beam_jobs.har import Har
    from beam_jobs.job import Job, Plan
    from beam_jobs.ptransforms.exports import (
        PoolFrames,
        ReadDataset,
        ReadRecords,
        ReadVideos,
        WriteDataset,
    )
    from beam_jobs.registry import run
    from beam_jobs.runners.dask.runner import DaskRunner
    from beam_jobs.sentinel2 import Sentinel2
    from beam_jobs.serving import load_transform
    from beam_jobs.serving.exporting import export
    from beam_jobs.serving.module import serving_module
    from beam_jobs.summary import Summary
    from beam_jobs.yt8m import Yt8m
    from schemas.dataset import Schema
    from schemas.errors import BadRecord, JobError, UsageError
    from schemas.options import option
    from schemas.warnings import DataWarning
    from shardmill.format.features import Feature
    from transforms.decode.decoder import Batch
    from transforms.io.ledger import Ledger, Origin
    from transforms.io.sources import Source

__all__ = [
    "Audio",
    "BadRecord",
    "Batch",
    "DaskRunner",
    "DataWarning",
    "Feature",
    "FileJob",
    "Har",
    "Job",
    "JobError",
    "Ledger",
    "Origin",
    "Plan",
    "PoolFrames",
    "ReadDataset",
    "ReadRecords",
    "ReadVideos",
    "Schema",
    "Sentinel2",
    "Source",
    "Summary",
    "UsageError",
    "WriteDataset",
    "Yt8m",
    "export",
    "load_transform",
    "option",
    "run",
    "serving_module",
]

# Imported on first use, so that the commands start quickly. `beam_jobs.job` has the rest.
_MODULES = {
    "Audio": "audio",
    "BadRecord": "file_job",
    "DaskRunner": "runners.dask.runner",
    "DataWarning": "file_job",
    "Feature": "file_job",
    "FileJob": "file_job",
    "Har": "har",
    "Origin": "file_job",
    "PoolFrames": "ptransforms.exports",
    "ReadDataset": "ptransforms.exports",
    "ReadRecords": "ptransforms.exports",
    "ReadVideos": "ptransforms.exports",
    "Sentinel2": "sentinel2",
    "Summary": "summary",
    "WriteDataset": "ptransforms.exports",
    "Yt8m": "yt8m",
    "export": "serving.exporting",
    "load_transform": "serving",
    "run": "registry",
    "serving_module": "serving.module",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'beam_jobs' has no attribute {name!r}")
    return getattr(importlib.import_module(f"beam_jobs.{_MODULES.get(name, 'job')}"), name)
