"""Chooses the command that the first argument of `shardmill` names, in both distributions."""

import argparse
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence

import shardmill

# Each command has an entry point and a line of help. Its module is imported only when it runs.
INSPECTING_COMMANDS = {
    "info": ("shardmill.commands.info:main", "show splits, features, ranges and class balance"),
    "verify": ("shardmill.commands.verify:main", "check every shard against the manifest"),
    "head": ("shardmill.commands.head:main", "print the first records"),
    "diff": ("shardmill.commands.diff:main", "compare two data sets"),
    "versions": ("shardmill.commands.versions:main", "list the versions that can be read"),
    "report": (
        "shardmill.commands.report.page:main",
        "write an HTML page with histograms and samples",
    ),
}


def dispatch(
    argv: Sequence[str] | None,
    description: str,
    help_lines: Mapping[str, str],
    run: Callable[[str, list[str]], int],
) -> int:
    """Runs the command that the first argument names, and returns its exit status.

    Args:
        argv: The arguments after the program's name. None stands for those of this process.
        description: The text at the top of `shardmill --help`.
        help_lines: One line of help for each command, by the command's name.
        run: Is called with the command's name and the remaining arguments.
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="shardmill",
        usage="shardmill COMMAND [options]",
        description=description,
        epilog="commands:\n"
        + "".join(f"  {name:11}{text}\n" for name, text in help_lines.items())
        + "\n`shardmill COMMAND --help` lists a command's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=shardmill.__version__)
    parser.add_argument(
        "command", choices=help_lines, metavar="COMMAND", help="one of the commands below"
    )
    try:
        return run(parser.parse_args(arguments[:1]).command, arguments[1:])
    except SystemExit as stop:
        return int(stop.code or 0)


def run_entry_point(entry_point: str, arguments: Sequence[str]) -> int:
    """Imports the function that `entry_point` names as `module:function`, and calls it."""
    return int(pkgutil.resolve_name(entry_point)(arguments))
