"""The `shardmill` command of `shardmill-reader`, the distribution that only reads data."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from shardmill.commands.dispatch import INSPECTING_COMMANDS, dispatch, run_entry_point
from shardmill.commands.process import run_and_exit

FULL_ONLY = (
    "yt8m",
    "sequences",
    "har",
    "sensors",
    "audio",
    "sentinel2",
    "records",
    "demo",
    "rollback",
    "restore",
    "remove",
    "compact",
    "index",
    "convert",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status. A command that writes data exits with 2."""
    help_lines = {name: text for name, (_, text) in INSPECTING_COMMANDS.items()}
    help_lines |= dict.fromkeys(FULL_ONLY, "(needs the full distribution)")
    return dispatch(argv, "See what is in data sets of sharded TFRecords.", help_lines, _run)


def _run(name: str, arguments: list[str]) -> int:
    if name in INSPECTING_COMMANDS:
        return run_entry_point(INSPECTING_COMMANDS[name][0], arguments)
    print(
        f"shardmill {name}: error: this needs the full distribution, and shardmill-reader only "
        "reads and inspects. To switch: `pip uninstall shardmill-reader shardmill`, then "
        "`pip install .` in a checkout.",
        file=sys.stderr,
    )
    return 2


def console() -> NoReturn:
    """Runs the command as a whole process. This is the entry point of the installed script."""
    run_and_exit(main)
