"""The commands that change a data set without a pipeline: `rollback`, `index` and `restore`."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence

from beam_jobs.output.indexing import add_indexes
from beam_jobs.output.reporting import explain_io_error
from beam_jobs.output.rollback import Rollback, restore, rolling_back
from schemas.errors import JobError, counted
from shardmill import storage
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for
from shardmill.errors import DataLossError, ManifestError


def rollback_command(argv: Sequence[str]) -> int:
    """Runs `shardmill rollback`, and returns its exit status."""
    description = "Take the last append out of a data set again."
    return _run("rollback", description, argv, _roll_back)


def _roll_back(path: str, as_json: bool) -> None:
    """Takes the last append out, and prints the result before the rollback counts as finished.

    If the command is interrupted before the user has seen the result, running it again therefore
    finishes this rollback and does not take out a second append.
    """
    with rolling_back(path) as rollback:
        print(_as_json(rollback) if as_json else _as_text(rollback))
        sys.stdout.flush()


def _as_json(rollback: Rollback) -> str:
    return json.dumps(
        {
            "status": "rolled_back",
            "removed": {"time": rollback.run["time"], "counts": rollback.run["counts"]},
            "splits": rollback.manifest.split_sizes(),
            "finished_interrupted": rollback.was_interrupted,
        }
    )


def _as_text(rollback: Rollback) -> str:
    records = counted(rollback.run["counts"]["written"], "input record")
    what = f"the append of {rollback.run['time']}, {records}, out of {rollback.manifest.folder}"
    headline = f"Took {what}. Left:"
    if rollback.was_interrupted:
        headline = (
            f"An interrupted rollback had already taken {what}. This command only cleared up "
            "after it. Left:"
        )
    lines = [
        printable(headline),
        splits_table(rollback.manifest.split_sizes()),
        "The next --append adds that run's files again if they are still in the input.",
    ]
    return "\n".join(lines)


def index_command(argv: Sequence[str]) -> int:
    """Runs `shardmill index`, and returns its exit status."""
    description = "Write an index for each shard that has none, for random access."
    return _run("index", description, argv, _index)


def _index(path: str, as_json: bool) -> None:
    count, manifest = add_indexes(path)
    if as_json:
        status = "indexed" if count else "unchanged"
        print(json.dumps({"status": status, "indexed": count, "splits": manifest.split_sizes()}))
    elif count:
        print(printable(f"Indexed {counted(count, 'shard')} of {manifest.folder}:"))
        print(splits_table(manifest.split_sizes()))
    else:
        print(printable(f"Every shard of {manifest.folder} has its index."))


def restore_command(argv: Sequence[str]) -> int:
    """Runs `shardmill restore`, and returns its exit status."""
    description = (
        "Make a kept version the current one, as a new version. The files of the version that it "
        "replaces are deleted, unless the data set has --keep-versions 2 or more."
    )
    parser = _parser("restore", description, ["out/videos 3", "s3://bucket/videos 3 --json"])
    parser.add_argument("version", type=int, metavar="N", help="a number from `shardmill versions`")
    arguments = parser.parse_args(argv)
    path = storage.absolute(arguments.path)
    return run_edit(
        parser, path, arguments.json, lambda: _restore(path, arguments.version, arguments.json)
    )


def _restore(path: str, version: int, as_json: bool) -> None:
    has_changed, manifest = restore(path, version)
    if as_json:
        status, sizes = "restored" if has_changed else "unchanged", manifest.split_sizes()
        numbers = {"restored": version, "dataset_version": manifest.version}
        print(json.dumps({"status": status, **numbers, "splits": sizes}))
        return
    headline = f"{path} already has the content of version {version}:"
    if has_changed:
        headline = f"Restored version {version} of {path} as version {manifest.version}:"
    print(printable(headline))
    print(splits_table(manifest.split_sizes()))


def _parser(name: str, description: str, examples: Sequence[str]) -> argparse.ArgumentParser:
    parser = parser_for(name, description, examples, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _run(
    name: str, description: str, argv: Sequence[str], edit: Callable[[str, bool], None]
) -> int:
    """Runs a command whose `edit` takes only the data set's folder and whether to print JSON."""
    parser = _parser(name, description, ["out/videos", "s3://bucket/videos --json"])
    arguments = parser.parse_args(argv)
    path = storage.absolute(arguments.path)
    return run_edit(parser, path, arguments.json, lambda: edit(path, arguments.json))


def run_edit(
    parser: argparse.ArgumentParser, path: str, as_json: bool, edit: Callable[[], None]
) -> int:
    """Calls `edit`, which changes the data set at `path`, and returns the exit status.

    Expected errors, and failures of the storage, are printed without a traceback.
    """
    try:
        edit()
    except JobError as error:
        message, status = str(error), error.exit_status
    except (DataLossError, ManifestError) as error:
        message, status = str(error), 1
    except Exception as error:
        cause = storage.io_error_behind(error)
        if not cause or isinstance(error, BrokenPipeError):
            raise
        message, status = explain_io_error(cause, path), 1
    else:
        return 0
    print(f"{parser.prog}: error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"status": "failed", "error": message, "exit_status": status}))
    return status
