"""The `shardmill` command."""

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import shardmill
from beam_jobs.registry import JOBS, job_class
from beam_jobs.runners import process_settings

_COMMANDS = {
    "demo": ("beam_jobs.cli.demo", "make small inputs, run every job and read a batch back"),
    "info": ("shardmill.commands.info", "splits, features, ranges and class balance"),
    "verify": ("shardmill.commands.verify", "check every shard against the manifest"),
    "head": ("shardmill.commands.head", "print the first records"),
    "diff": ("shardmill.commands.diff", "compare two data sets"),
    "rollback": ("beam_jobs.cli.rollback", "take the last append out again"),
    "index": ("beam_jobs.cli.index", "give older shards an index, for random access"),
    "report": ("shardmill.commands.report.page", "write an HTML page with histograms and samples"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 0 done, 1 failed, 2 wrong usage."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    about = JOBS | {name: text for name, (_, text) in _COMMANDS.items()}
    parser = argparse.ArgumentParser(
        prog="shardmill",
        usage="shardmill COMMAND [options]",
        description="Turn raw data sets into sharded TFRecords, and see what is in them.",
        epilog="commands:\n"
        + "".join(f"  {name:11}{text}\n" for name, text in about.items())
        + "\n`shardmill COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=shardmill.__version__)
    parser.add_argument("command", choices=about, metavar="COMMAND", help="one of those below")
    try:
        name = parser.parse_args(arguments[:1]).command
        if name in JOBS:
            from beam_jobs.cli.job_command import job_command

            return job_command(job_class(name), arguments[1:], f"shardmill {name}")
        return int(importlib.import_module(_COMMANDS[name][0]).main(arguments[1:]))
    except SystemExit as stop:
        return int(stop.code or 0)


def console() -> NoReturn:
    as_process(main)


class _Signalled(KeyboardInterrupt):
    pass


def as_process(command: Callable[[], int]) -> NoReturn:
    """Runs a command that has the process to itself, and ends the process."""
    process_settings.own_the_process()
    # Importing TensorFlow and Beam makes a million objects that all stay. Looking for garbage
    # among them after every 700 would take a quarter of the start-up time.
    gc.set_threshold(200_000)
    process_settings.move_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")

    def interrupt(number: int, _: Any) -> None:
        raise _Signalled(number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        status = command()
        sys.stdout.flush()
    except _Signalled as stop:
        print("shardmill: interrupted. The same command continues the work.", file=sys.stderr)
        status = 128 + stop.args[0]
    except BrokenPipeError:  # as in `shardmill head PATH | head -1`
        status = 128 + signal.SIGPIPE
    atexit._run_exitfuncs()  # Beam stops a job server that it started in one of these
    with contextlib.suppress(OSError):
        sys.stderr.flush()
    # Taking TensorFlow apart in good order costs a second, and leaves nothing to gain.
    os._exit(status)
