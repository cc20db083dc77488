"""`shardmill rollback`: Take the last append out of a data set again."""

import json
import sys
from collections.abc import Callable, Sequence

from beam_jobs.output.indexing import add_indexes
from beam_jobs.output.reporting import explain_io_error
from beam_jobs.output.rollback import Rollback, rolling_back
from schemas.errors import JobError, counted
from shardmill import storage
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for


def rollback_command(argv: Sequence[str]) -> int:
    return run("rollback", "Take the last append out of a data set again.", argv, _roll_back)


def _roll_back(path: str, as_json: bool) -> None:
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


# `shardmill index`: Give each shard that lacks one an index, for random access.


def index_command(argv: Sequence[str]) -> int:
    return run("index", "Give each shard that lacks one an index, for random access.", argv, _index)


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


# What `rollback` and `index` share: a data set's folder, `--json`, and plain errors.


def run(name: str, about: str, argv: Sequence[str], edit: Callable[[str, bool], None]) -> int:
    """`edit` is given the folder, and whether to print JSON."""
    parser = parser_for(name, f"{name}: {about}", bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    path = storage.absolute(arguments.path)
    try:
        edit(path, arguments.json)
    except JobError as error:
        message, status = str(error), error.exit_status
    except Exception as error:
        cause = storage.io_error_behind(error)
        if not cause or isinstance(error, BrokenPipeError):
            raise
        message, status = explain_io_error(cause, path), 1
    else:
        return 0
    print(f"{parser.prog}: error: {printable(message)}", file=sys.stderr)
    return status
