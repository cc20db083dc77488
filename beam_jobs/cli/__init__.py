"""The `shardmill` command of the full distribution, which runs jobs and inspects data sets."""

from collections.abc import Callable, Sequence
from typing import NoReturn

from beam_jobs.registry import JOBS, job_class
from beam_jobs.runners import process_settings
from shardmill.commands.dispatch import INSPECTING_COMMANDS, dispatch, run_entry_point
from shardmill.commands.process import run_and_exit

# Each command that is not a job has an entry point and a line of help.
COMMANDS = {
    "demo": ("beam_jobs.cli.demo:main", "make small inputs, run every job and read a batch back"),
    **INSPECTING_COMMANDS,
    "rollback": ("beam_jobs.cli.editing:rollback_command", "take the last append out again"),
    "restore": ("beam_jobs.cli.editing:restore_command", "make a kept version the current one"),
    "remove": ("beam_jobs.cli.removing:remove_command", "take records out by id, group or run"),
    "compact": ("beam_jobs.cli.compacting:compact_command", "merge small shards into full ones"),
    "index": (
        "beam_jobs.cli.editing:index_command",
        "give older shards an index, for random access",
    ),
    "convert": (
        "beam_jobs.cli.converting:convert_command",
        "write a copy as Parquet, for TFDS or as ArrayRecord",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command in this process, and returns its exit status.

    The status is 0 for success, 1 for a failure, 2 for wrong usage, and 3 if a store failed and it
    is not known whether the run was published.

    Args:
        argv: The arguments, such as `["info", "out/demo/har"]`. None stands for those of this
            process.
    """
    description = "Turn raw data sets into sharded TFRecords, and see what is in them."
    help_lines = {name: job.help for name, job in JOBS.items()}
    help_lines |= {name: text for name, (_, text) in COMMANDS.items()}
    return dispatch(argv, description, help_lines, _run)


def _run(name: str, arguments: list[str]) -> int:
    if name in JOBS:
        from beam_jobs.cli.job_command import job_command

        return job_command(job_class(name), arguments, f"shardmill {name}")
    return run_entry_point(COMMANDS[name][0], arguments)


def console() -> NoReturn:
    """Runs the command as a whole process. This is the entry point of the installed script."""
    as_process(main)


def as_process(command: Callable[[], int]) -> NoReturn:
    """Changes the process's settings to suit a job, runs `command`, and ends the process."""
    process_settings.own_the_process()
    process_settings.collect_seldom()
    process_settings.move_stderr()
    run_and_exit(command)
