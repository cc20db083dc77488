"""What the commands share: the argument PATH, and errors as exit statuses."""

import argparse
import glob
import os
import sys
from collections.abc import Callable, Sequence

from shardmill import storage
from shardmill.commands.display import printable
from shardmill.errors import DataLossError
from shardmill.format.manifest import MANIFEST_NAME, Manifest, read_manifest


class WrongUsageError(ValueError):
    """An option does not fit the data."""


def parser_for(name: str, doc: str | None, bare_files: bool = True) -> argparse.ArgumentParser:
    """`doc` is the command's module docstring."""
    parser = argparse.ArgumentParser(
        prog=f"shardmill {name}", description=(doc or "").partition(": ")[2]
    )
    if bare_files:
        what = "a data set's folder or URL, or TFRecord files, globs or a folder of them"
        parser.add_argument("paths", nargs="+", metavar="PATH", help=what)
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def run(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    command: Callable[[argparse.Namespace], int],
) -> int:
    arguments = parser.parse_args(argv)
    try:
        return command(arguments)
    except BrokenPipeError:
        raise
    except (OSError, ValueError, DataLossError, ImportError) as error:
        print(f"{parser.prog}: error: {printable(error)}", file=sys.stderr)
        return 2 if isinstance(error, WrongUsageError) else 1


def resolve(paths: Sequence[str]) -> Manifest | list[str]:
    """A data set's manifest, or else the bare files that the paths stand for."""
    if len(paths) == 1 and _is_data_set(paths[0]):
        return read_manifest(paths[0])
    files = []
    for path in paths:
        if _is_data_set(path):
            raise WrongUsageError(f"{path} is a data set, so it must be the only PATH")
        found = [path] if storage.exists(path) else _files_in(path)
        if not found and glob.has_magic(path):
            found = storage.matching(path)
        if not found:
            raise FileNotFoundError(f"{path}: no data set, and no TFRecord file, is there")
        files += found
    return list(dict.fromkeys(files))


def is_shard_name(name: str) -> bool:
    """Whether a relative path looks like a TFRecord file's, and is not hidden."""
    parts = name.split("/")
    return ".tfrecord" in parts[-1].lower() and not any(part.startswith(".") for part in parts)


def _is_data_set(path: str) -> bool:
    named = os.path.basename(path) == MANIFEST_NAME
    return named or storage.exists(storage.join(path, MANIFEST_NAME))


def _files_in(folder: str) -> list[str]:
    return [storage.join(folder, n) for n in storage.files_under(folder) if is_shard_name(n)]
