"""The `--dask_*` options. They are Beam's, so that both can be imported in one program."""

import argparse
import dataclasses
from typing import Any

from apache_beam.options.pipeline_options import PipelineOptions

from schemas.errors import UsageError

_WITHOUT_MEANING = ("partition_size", "lazy_side_inputs")


class DaskWaitOptions(PipelineOptions):
    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--dask_worker_timeout",
            type=float,
            default=3600,
            help="Seconds to wait while the Dask cluster has no worker.",
        )


def declare() -> Any:
    """Makes the options known to Beam, and gives their class."""
    try:
        import distributed  # noqa: F401
        from apache_beam.runners.dask.dask_runner import DaskOptions
    except ImportError as error:
        raise UsageError(f"DaskRunner needs shardmill's extra dask: {error}") from None
    return DaskOptions


@dataclasses.dataclass(frozen=True)
class DaskSettings:
    """
    Attributes:
        scheduler: Its address or its file, for messages. None for a cluster of the run's own.
        client: The arguments of `distributed.Client`.
        bundles: Into which a stage is divided. None to go by the cluster's size.
    """

    scheduler: str | None
    client: dict[str, Any]
    bundles: int | None
    worker_timeout: float

    @classmethod
    def of(cls, options: PipelineOptions) -> "DaskSettings":
        given = options.view_as(declare())
        for name in (name for name in _WITHOUT_MEANING if getattr(given, name)):
            raise UsageError(f"--dask_{name} is an option of Beam's own DaskRunner, not of ours.")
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
