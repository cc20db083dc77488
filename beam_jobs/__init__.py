"""shardmill's jobs, the pipeline that they share, and what a job of one's own builds on."""

import importlib
from typing import TYPE_CHECKING, Any

from beam_jobs import own_packages
from beam_jobs.registry import JOBS

own_packages.protect()

if TYPE_CHECKING:
    from beam_jobs.audio import Audio as Audio
    from beam_jobs.file_job import FileJob as FileJob
    from beam_jobs.har import Har as Har
    from beam_jobs.job import Job as Job
    from beam_jobs.job import Plan as Plan
    from beam_jobs.ptransforms import PoolFrames as PoolFrames
    from beam_jobs.ptransforms import ReadDataset as ReadDataset
    from beam_jobs.ptransforms import ReadRecords as ReadRecords
    from beam_jobs.ptransforms import ReadSequences as ReadSequences
    from beam_jobs.ptransforms import ReadVideos as ReadVideos
    from beam_jobs.ptransforms import WriteDataset as WriteDataset
    from beam_jobs.records import Records as Records
    from beam_jobs.registry import run as run
    from beam_jobs.runners.dask.runner import DaskRunner as DaskRunner
    from beam_jobs.sensors import Sensors as Sensors
    from beam_jobs.sentinel2 import Sentinel2 as Sentinel2
    from beam_jobs.sequences import Sequences as Sequences
    from beam_jobs.serving import load_transform as load_transform
    from beam_jobs.serving.exporting import export as export
    from beam_jobs.serving.module import serving_module as serving_module
    from beam_jobs.summary import Summary as Summary
    from beam_jobs.yt8m import Yt8m as Yt8m
    from schemas.dataset import Schema as Schema
    from schemas.errors import BadRecord as BadRecord
    from schemas.errors import JobError as JobError
    from schemas.errors import UsageError as UsageError
    from schemas.options import option as option
    from schemas.warnings import DataWarning as DataWarning
    from shardmill.format.features import Feature as Feature
    from transforms.decode.decoder import Batch as Batch
    from transforms.io.ledger import Ledger as Ledger
    from transforms.io.ledger import Origin as Origin
    from transforms.io.sources import Source as Source

# Each name is imported on first use, so that the commands start quickly. The imports above only
# tell type checkers about them.
_NAMES_BY_MODULE = {
    "job": [
        "Batch",
        "Job",
        "JobError",
        "Ledger",
        "Plan",
        "Schema",
        "Source",
        "UsageError",
        "option",
    ],
    "file_job": ["BadRecord", "DataWarning", "Feature", "FileJob", "Origin"],
    "ptransforms": [
        "PoolFrames",
        "ReadDataset",
        "ReadRecords",
        "ReadSequences",
        "ReadVideos",
        "WriteDataset",
    ],
    "registry": ["run"],
    "runners.dask.runner": ["DaskRunner"],
    "serving": ["load_transform"],
    "serving.exporting": ["export"],
    "serving.module": ["serving_module"],
    "summary": ["Summary"],
    **{name: [job.class_name] for name, job in JOBS.items()},
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'beam_jobs' has no attribute {name!r}")
    return getattr(importlib.import_module(f"beam_jobs.{_MODULES[name]}"), name)
