"""The command `shardmill compact`."""

import argparse
import json
from collections.abc import Sequence

from beam_jobs.cli.editing import run_edit
from beam_jobs.cli.stage_flags import add_stage_flags, runner_from_flags
from beam_jobs.output.compacting import Compaction, compact, preview
from schemas.errors import counted
from schemas.options import parse_size
from shardmill import storage
from shardmill.commands.display import printable, size_text, splits_table
from shardmill.commands.invocation import parser_for


def compact_command(argv: Sequence[str]) -> int:
    """Runs `shardmill compact`, and returns its exit status."""
    parser = _parser()
    arguments, beam_args = parser.parse_known_args(argv)
    path = storage.absolute(arguments.path)

    def edit() -> None:
        with runner_from_flags(parser, arguments, beam_args, path) as runner:
            if arguments.dry_run:
                result = preview(path, arguments.shard_size)
            else:
                result = compact(path, runner.run, arguments.shard_size)
        print((_as_json if arguments.json else _as_text)(result, arguments.dry_run))

    return run_edit(parser, path, arguments.json, edit)


def _parser() -> argparse.ArgumentParser:
    description = (
        "Merge the small shards of many appends into full, mixed ones. A shard is small if it has "
        "less than half of the shard size. No input is needed, and no value changes. Beam's own "
        "options, such as --runner, are passed on to Beam."
    )
    examples = ["out/videos", "s3://bucket/videos --shard-size 512MiB --dry-run"]
    parser = parser_for("compact", description, examples, bare_files=False)
    add = parser.add_argument
    add("path", metavar="DIR", help="a data set's folder or URL")
    add(
        "--shard-size",
        type=_size,
        metavar="SIZE",
        help="the approximate size of a new shard on disk (default: as the data set was written)",
    )
    add("--dry-run", action="store_true", help="say what would be merged, and change nothing")
    add("--json", action="store_true", help="print the result as JSON")
    add_stage_flags(parser)
    return parser


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _as_json(result: Compaction, is_dry_run: bool) -> str:
    status = "compacted" if result.num_merged else "unchanged"
    return json.dumps(
        {
            "status": "dry_run" if is_dry_run else status,
            "dataset_version": result.manifest.version,
            "merged_shards": result.num_merged,
            "merged_bytes": result.num_bytes,
            "new_shards": result.num_new,
            "splits": result.manifest.split_sizes(),
        }
    )


def _as_text(result: Compaction, is_dry_run: bool) -> str:
    manifest = result.manifest
    if not result.num_merged:
        return printable(
            f"Nothing was changed: merging the small shards of {manifest.folder} would not leave "
            "fewer shards. A larger --shard-size merges more."
        )
    what = (
        f"{counted(result.num_merged, 'small shard')} of {manifest.folder} "
        f"({size_text(result.num_bytes)}) into {result.num_new:,}"
    )
    if is_dry_run:
        return printable(f"Would merge {what}. Nothing was changed.")
    headline = printable(f"Merged {what}, as version {manifest.version}:")
    return f"{headline}\n{splits_table(manifest.split_sizes())}"
