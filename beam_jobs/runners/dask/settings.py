"""Reads and checks the `--dask_*` options.

Most of them are declared by Beam's own Dask runner. shardmill uses that declaration, because a
second one would clash in a program that imports both runners.
"""

import argparse
import dataclasses
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from schemas.errors import UsageError

_UNSUPPORTED_OPTIONS = ("partition_size", "lazy_side_inputs")


class DaskWaitOptions(PipelineOptions):
    """Declares the one Dask option that shardmill adds to Beam's."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--dask_worker_timeout",
            type=float,
            default=3600,
            help="How many seconds to wait while the Dask cluster has no worker.",
        )


def declare() -> Any:
    """Imports the class of the `--dask_*` options, which declares them to Beam, and returns it."""
    try:
        import distributed  # noqa: F401
        from apache_beam.runners.dask.dask_runner import DaskOptions
    except ImportError as error:
        raise UsageError(f"DaskRunner needs shardmill's extra dask: {error}") from None
    return DaskOptions


@dataclasses.dataclass(frozen=True)
class DaskSettings:
    """The values of the `--dask_*` options.

    Attributes:
        scheduler: The scheduler's address or file, for messages. It is None if the run starts a
            cluster of its own.
        client: The keyword arguments for `distributed.Client`.
        bundles: The number of bundles for each stage, or None to choose it by the cluster's size.
        worker_timeout: How many seconds the run waits while the cluster has no worker.
    """

    scheduler: str | None
    client: dict[str, Any]
    bundles: int | None
    worker_timeout: float

    @classmethod
    def of(cls, options: PipelineOptions) -> "DaskSettings":
        """Returns the settings in Beam's options, or raises `UsageError` if they cannot work."""
        given = options.view_as(declare())
        for name in _UNSUPPORTED_OPTIONS:
            if getattr(given, name):
                raise UsageError(
                    f"--dask_{name} is an option of Beam's own DaskRunner, which shardmill does "
                    "not use. Leave it out."
                )
        if given.address == "" or given.scheduler_file == "":
            raise UsageError("--dask_client_address or --dask_scheduler_file is empty.")
        if given.address and given.scheduler_file:
            raise UsageError("Pass --dask_client_address or --dask_scheduler_file, not both.")
        if given.npartitions is not None and given.npartitions < 1:
            raise UsageError(f"--dask_npartitions must be 1 or more, not {given.npartitions}")
        names = ("address", "scheduler_file", "timeout", "name", "connection_limit")
        return cls(
            given.address or given.scheduler_file,
            {name: getattr(given, name) for name in names if getattr(given, name) is not None},
            given.npartitions,
            options.view_as(DaskWaitOptions).dask_worker_timeout,
        )
