"""Parses the arguments that the inspecting commands share, and turns errors into exit statuses.

A command takes either a data set or bare files, which are TFRecord files without a manifest.
"""

import argparse
import glob
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from shardmill import storage
from shardmill.commands.display import printable
from shardmill.errors import DataLossError, VersionError
from shardmill.format.manifest import MANIFEST_NAME, Manifest, read_manifest

HELP_WIDTH = 78


class WrongUsageError(ValueError):
    """An argument is wrong or does not fit the data. The command exits with 2."""


def with_examples(description: str, examples: Sequence[str]) -> dict[str, Any]:
    """Returns the arguments of `ArgumentParser` that make `--help` open with some examples."""
    lines = "".join(f"\n  {example}" for example in examples)
    text = f"{textwrap.fill(' '.join(description.split()), HELP_WIDTH)}\n\nexamples:{lines}"
    return {"description": text, "formatter_class": argparse.RawDescriptionHelpFormatter}


def parser_for(
    name: str, description: str, examples: Sequence[str], bare_files: bool = True
) -> argparse.ArgumentParser:
    """Returns the parser of the command `shardmill <name>`.

    Args:
        name: The command's name, such as `info`.
        description: The text at the top of the command's `--help`.
        examples: The arguments of each example that `--help` shows.
        bare_files: Whether the command also takes bare files. If so, the parser gets the arguments
            `PATH ...` and `--json`. Otherwise the caller adds all arguments.
    """
    prog = f"shardmill {name}"
    commands = [f"{prog} {arguments}".strip() for arguments in examples]
    parser = argparse.ArgumentParser(prog=prog, **with_examples(description, commands))
    if bare_files:
        paths_help = "a data set's folder or URL, or else TFRecord files, globs or folders"
        parser.add_argument("paths", nargs="+", metavar="PATH", help=paths_help)
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    command: Callable[[argparse.Namespace], int],
) -> int:
    """Calls `command` with the parsed arguments, and returns the exit status.

    An expected error is printed without a traceback. It gives 2 for wrong usage, and otherwise 1.
    """
    arguments = parser.parse_args(argv)
    try:
        return command(arguments)
    except BrokenPipeError:
        raise
    except (OSError, ValueError, DataLossError, ImportError) as error:
        print(f"{parser.prog}: error: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, WrongUsageError | VersionError) else 1


def resolve(paths: Sequence[str]) -> Manifest | list[str]:
    """Returns the manifest if `paths` names a data set, and otherwise a list of bare files.

    Folders and globs are expanded, and a file that is named twice is listed once.
    """
    if len(paths) == 1 and _is_data_set(paths[0]):
        return read_manifest(paths[0])
    files = []
    for path in paths:
        if _is_data_set(path):
            raise WrongUsageError(f"{path} is a data set, so it must be the only PATH.")
        found = [path] if storage.exists(path) else _files_in(path)
        if not found and glob.has_magic(path):
            found = storage.matching(path)
        if not found:
            raise FileNotFoundError(f"{path}: there is no data set and no TFRecord file there.")
        files += found
    return list(dict.fromkeys(files))


def is_shard_name(name: str) -> bool:
    """Tells whether a relative path has the name of a TFRecord file, and is not hidden."""
    parts = name.split("/")
    return ".tfrecord" in parts[-1].lower() and not any(part.startswith(".") for part in parts)


def _is_data_set(path: str) -> bool:
    named = os.path.basename(path) == MANIFEST_NAME
    return named or storage.exists(storage.join(path, MANIFEST_NAME))


def _files_in(folder: str) -> list[str]:
    return [storage.join(folder, n) for n in storage.files_under(folder) if is_shard_name(n)]
