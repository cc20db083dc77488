"""The command `shardmill remove`."""

import argparse
import datetime
import json
from collections.abc import Sequence

from beam_jobs.cli.editing import run_edit
from beam_jobs.cli.stage_flags import add_stage_flags, runner_from_flags
from beam_jobs.output.removal import Removal, Request, preview, remove
from schemas.errors import UsageError, counted, first_few
from shardmill import storage
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for
from shardmill.commands.runs import num_records, time_text


def remove_command(argv: Sequence[str]) -> int:
    """Runs `shardmill remove`, and returns its exit status."""
    parser = _parser()
    arguments, beam_args = parser.parse_known_args(argv)
    path = storage.absolute(arguments.path)

    def edit() -> None:
        with runner_from_flags(parser, arguments, beam_args, path) as runner:
            request = _request(arguments)
            is_dry_run = arguments.dry_run
            result = preview(path, request) if is_dry_run else remove(path, request, runner.run)
        print((_as_json if arguments.json else _as_text)(result, is_dry_run))

    return run_edit(parser, path, arguments.json, edit)


def _parser() -> argparse.ArgumentParser:
    description = (
        "Take records out of a data set, and keep them out of later runs. No input is needed. "
        "Naming ids or groups also deletes all earlier versions. Beam's own options, such as "
        "--runner, are passed on to Beam."
    )
    examples = ["out/clips --id dog/17.wav --dry-run", "s3://bucket/videos --before 2026-01-01"]
    parser = parser_for("remove", description, examples, bare_files=False)
    add = parser.add_argument
    add("path", metavar="DIR", help="a data set's folder or URL")
    for flag, kind, metavar, text in (
        (
            "--id",
            str,
            "ID",
            "remove the records with these ids; write --id=-x if one starts with -",
        ),
        ("--ids-from", str, "FILE", "remove the ids in these files, which have one on each line"),
        ("--group", str, "NAME", "remove the records of these groups, such as speakers"),
        ("--run", int, "N", "remove the records of these runs, numbered as `info` shows them"),
    ):
        add(flag, type=kind, nargs="+", action="extend", default=[], metavar=metavar, help=text)
    add(
        "--before",
        type=_time,
        metavar="DATE",
        help="remove the runs from before this date or time, which is in UTC unless it has a zone",
    )
    add("--dry-run", action="store_true", help="say what would be removed, and change nothing")
    add("--json", action="store_true", help="print the result as JSON")
    add_stage_flags(parser)
    return parser


def _time(text: str) -> datetime.datetime:
    try:
        time = datetime.datetime.fromisoformat(text)
    except ValueError:
        message = f"{text!r} is not a date such as 2026-01-31, or a time such as 2026-01-31T02:00"
        raise argparse.ArgumentTypeError(message) from None
    return time if time.tzinfo else time.replace(tzinfo=datetime.UTC)


def _request(arguments: argparse.Namespace) -> Request:
    ids = [*arguments.id, *(name for file in arguments.ids_from for name in _read_ids(file))]
    if "" in ids or "" in arguments.group:
        raise UsageError("an id or a group is empty. Nothing was changed.")
    if not (ids or arguments.group or arguments.run or arguments.before):
        raise UsageError("say what to remove, with --id, --ids-from, --group, --run or --before.")
    return Request(ids, arguments.group, arguments.run, arguments.before)


def _read_ids(path: str) -> list[str]:
    """Returns the lines of a file that are not blank, without their line ends."""
    try:
        data = storage.read(storage.absolute(path))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise UsageError(f"--ids-from {path}: there is no such file.") from None
    lines = [line for line in data.splitlines() if line.strip()]
    if not lines:
        raise UsageError(f"--ids-from {path}: the file has no ids.")
    return [line.decode("utf-8-sig", errors="surrogateescape") for line in lines]


def _as_json(result: Removal, is_dry_run: bool) -> str:
    status = "unchanged" if result.is_empty else "removed"
    return json.dumps(
        {
            "status": "dry_run" if is_dry_run else status,
            "dataset_version": result.manifest.version,
            "num_removed": result.num_records,
            "removed": result.removed,
            "removed_runs": result.runs,
            "rewritten_shards": result.shards_rewritten,
            "deleted_shards": result.shards_deleted,
            "purged_versions": result.purged_versions,
            "splits": result.manifest.split_sizes(),
        }
    )


def _as_text(result: Removal, is_dry_run: bool) -> str:
    manifest = result.manifest
    if result.is_empty:
        oldest = next(run for run in manifest.runs if num_records(run))
        return printable(
            f"Nothing was changed: the oldest records of {manifest.folder} are from "
            f"{time_text(oldest)}."
        )
    what = f"{counted(result.num_records, 'record')} from {manifest.folder}"
    lines = [f"Would remove {what}." if is_dry_run else f"Removed {what}."]
    lines += [f"  {split}: {count:,}" for split, count in result.removed.items()]
    if result.runs:
        lines.append(f"  whole runs: {first_few(result.runs, limit=20)}")
    if result.purged_versions:
        purged = "to purge" if is_dry_run else "purged"
        lines.append(f"  earlier versions {purged}: {len(result.purged_versions):,}")
    rewritten, deleted = counted(result.shards_rewritten, "shard"), f"{result.shards_deleted:,}"
    if is_dry_run:
        lines.append(f"It would rewrite {rewritten}, and drop {deleted}. Nothing was changed.")
        return "\n".join(map(printable, lines))
    lines.append(f"Rewrote {rewritten}, and dropped {deleted}. Version {manifest.version} holds:")
    return "\n".join([*map(printable, lines), splits_table(manifest.split_sizes())])
