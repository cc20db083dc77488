"""The flags with which `remove`, `compact` and `convert` choose where their pipelines run."""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager

from beam_jobs.launch.single_stage import StageRunner, stage_runner


def add_stage_flags(parser: argparse.ArgumentParser) -> None:
    """Adds `--quiet`, `--workers` and `--runner-option`. Parse with `parse_known_args`."""
    parser.allow_abbrev = False  # or Beam's --runner would be taken for --runner-option
    parser.add_argument("--quiet", action="store_true", help="show no progress and no notices")
    parser.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help="how many workers to run on this machine (default: all usable cores)",
    )
    parser.add_argument(
        "--runner-option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="pass on an option that only the runner's job server knows",
    )


def runner_from_flags(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    beam_args: Sequence[str],
    *paths: str,
) -> AbstractContextManager[StageRunner]:
    """Returns the `stage_runner` that the flags ask for, whose workers must see `paths`."""
    return stage_runner(
        beam_args,
        paths,
        workers=arguments.workers,
        quiet=arguments.quiet,
        runner_option=arguments.runner_option,
        own_flags=list(parser._option_string_actions),
    )
