"""Parses Beam's own options strictly, and checks them against the job before anything starts."""

import argparse
import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any, NoReturn

from apache_beam.options import pipeline_options as beam_options
from apache_beam.options.pipeline_options import PipelineOptions

from beam_jobs.definition import JobDefinition
from beam_jobs.runners.dask import settings as dask_settings
from schemas.errors import UsageError
from schemas.options import flag
from shardmill.storage import is_local

_DIRECT = ("direct", "fnapi", "switchingdirect")
EMBEDDED_FLINK = ("[auto]", "[local]")
# Whatever its help says, Beam makes --job_server_timeout the deadline of the whole job.
JOB_SECONDS = 365 * 24 * 3600
# By itself Flink retries nothing, and gives all slots of a TaskManager one Python process.
_FLINK_DEFAULTS = ("--number_of_execution_retries=3", "--sdk_worker_parallelism=0")


class _Parser(argparse.ArgumentParser):
    """A parser that has the extra method which Beam's option classes need, and never exits."""

    def add_value_provider_argument(self, *names: str, **settings: Any) -> None:
        self.add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def beam_parser() -> argparse.ArgumentParser:
    """Returns a parser for all of Beam's options. It raises `UsageError` for a bad value."""
    parser: argparse.ArgumentParser = _Parser(allow_abbrev=False, add_help=False)
    for group in {str(group): group for group in PipelineOptions.__subclasses__()}.values():
        group._add_argparse_args(parser)
    return parser


def parse(arguments: Sequence[str], job: JobDefinition) -> PipelineOptions:
    """Returns Beam's options for a job, with shardmill's defaults for a remote runner.

    Args:
        arguments: The flags for Beam, such as `["--runner=FlinkRunner"]`.
        job: The job. Its `--runner-option` settings are passed on even if Beam does not know them.

    Raises:
        UsageError: A flag is unknown, which Beam itself would only warn of, or the options do not
            fit the runner or the job's paths.
    """
    ours = [*(flag(field.name) for field in dataclasses.fields(job)), "--json", "--config"]
    return parse_for_command(arguments, job.runner_option, (*job.input, job.output), ours)


def parse_for_command(
    arguments: Sequence[str], settings: Sequence[str], paths: Sequence[str], ours: Sequence[str]
) -> PipelineOptions:
    """Does what `parse` does, for any command that runs a pipeline.

    Args:
        arguments: The flags for Beam.
        settings: The values of `--runner-option`.
        paths: The files and folders that the workers must see.
        ours: The command's own flags, of which one is suggested in place of an unknown flag.
    """
    passed = [f"--{setting}" for setting in settings]
    for_dask = [given for given in (*arguments, *passed) if given.startswith("--dask_")]
    if for_dask:
        dask_settings.declare()
    if arguments:
        _refuse_unknown(arguments, ours)
    options = PipelineOptions([*arguments, *passed])
    if is_dask(options):
        dask_settings.DaskSettings.of(options)  # raises if the Dask options are wrong
    elif for_dask:
        raise UsageError(f"{for_dask[0].partition('=')[0]} needs --runner DaskRunner")
    elif not is_direct(options):
        _check_remote(options, paths)
        # The defaults come first, because the last of two equal flags counts.
        options = PipelineOptions([*_defaults(options), *arguments, *passed])
    return options


def _refuse_unknown(arguments: Sequence[str], ours: Sequence[str]) -> None:
    """Raises `UsageError` for the first flag that Beam does not know, and suggests another."""
    parser = beam_parser()
    _, unknown = parser.parse_known_args(list(arguments))
    if not unknown:
        return
    given = unknown[0].partition("=")[0]
    close = difflib.get_close_matches(given, ours, n=1, cutoff=0.75)
    # Beam has hundreds of options, and any word resembles one of them, so these must match better.
    close += difflib.get_close_matches(given, parser._option_string_actions, n=1, cutoff=0.85)
    hint = f"Did you mean {close[0]}?" if close else "See --help."
    # The value is left out, because it may be a credential.
    raise UsageError(f"neither shardmill nor Beam knows {given}. {hint}")


def runner_name(options: PipelineOptions) -> str:
    """Returns the runner's short name in lower case, such as `flink` for `FlinkRunner`."""
    name: str = options.view_as(beam_options.StandardOptions).runner or "direct"
    return name.rpartition(".")[2].lower().removesuffix("runner")


def is_direct(options: PipelineOptions) -> bool:
    """Returns whether the options name Beam's direct runner, or no runner at all."""
    return runner_name(options) in _DIRECT


def is_dask(options: PipelineOptions) -> bool:
    return runner_name(options) == "dask"


def is_template(options: PipelineOptions) -> bool:
    """Returns whether the pipeline is only saved as a template, which Dataflow starts later."""
    return bool(options.view_as(beam_options.GoogleCloudOptions).template_location)


def environment(options: PipelineOptions) -> str:
    """Returns where a remote runner's Python workers run: DOCKER, PROCESS, EXTERNAL or LOOPBACK."""
    chosen: str | None = options.view_as(beam_options.PortableOptions).environment_type
    name = runner_name(options)
    master = options.view_as(beam_options.FlinkRunnerOptions).flink_master
    is_embedded = name == "prism" or (name == "flink" and master in EMBEDDED_FLINK)
    return chosen or ("LOOPBACK" if is_embedded else "DOCKER")


def _defaults(options: PipelineOptions) -> list[str]:
    """Returns the flags that a remote runner gets unless the user sets them."""
    name = runner_name(options)
    if name == "dataflow":
        return []
    return [f"--job_server_timeout={JOB_SECONDS}", *(_FLINK_DEFAULTS if name == "flink" else ())]


def _check_remote(options: PipelineOptions, paths: Sequence[str]) -> None:
    """Raises `UsageError` if the runner is unknown, lacks an option, or cannot see the files."""
    from apache_beam.runners.runner import create_runner

    name = options.view_as(beam_options.StandardOptions).runner
    try:
        create_runner(name)
    except (ValueError, ImportError, AttributeError):
        raise UsageError(
            f"--runner {name}: Beam has no such runner. Try DirectRunner, DaskRunner, "
            "FlinkRunner, DataflowRunner or PrismRunner."
        ) from None
    cloud = options.view_as(beam_options.GoogleCloudOptions)
    on_dataflow = runner_name(options) == "dataflow"
    if on_dataflow:
        required = ("project", "region", "temp_location")
        if missing := [f"--{key}" for key in required if not getattr(cloud, key)]:
            raise UsageError(f"DataflowRunner needs {', '.join(missing)}")
        if not cloud.temp_location.startswith("gs://"):
            raise UsageError(f"--temp_location must start with gs://, not be {cloud.temp_location}")
    if environment(options) == "DOCKER":
        for path in paths:
            if is_local(path):
                other = "" if on_dataflow else ", or --environment_type LOOPBACK on one machine"
                raise UsageError(
                    f"{path} is a local path, which the workers of {name} cannot see. "
                    f"Use an object store (gs:// or s3://){other}."
                )
