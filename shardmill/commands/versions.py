"""`shardmill versions` lists the versions of a data set that can still be read."""

import argparse
import json
from collections.abc import Sequence

from shardmill.commands import invocation, runs
from shardmill.commands.display import printable, table
from shardmill.format.manifest import read_manifest


def main(argv: Sequence[str]) -> int:
    description = "List the versions of a data set that can be read and restored."
    examples = ["out/videos", "s3://bucket/videos --json"]
    parser = invocation.parser_for("versions", description, examples, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return invocation.run(parser, argv, _versions)


def _versions(arguments: argparse.Namespace) -> int:
    manifest = read_manifest(arguments.path)
    keep = manifest.current["keep_versions"]
    entries = [{k: v for k, v in entry.items() if k != "manifest"} for entry in manifest.history]
    if arguments.json:
        settings = {"dataset_version": manifest.version, "keep_versions": keep}
        print(json.dumps(settings | {"versions": entries}))
        return 0
    rows = [
        (
            entry["version"],
            runs.time_text(entry),
            f"{entry['action']} {entry.get('restored', '')}",
            entry["num_runs"],
            f"{entry['num_records']:,}",
        )
        for entry in entries
    ]
    heading = f"{manifest.folder} is at version {manifest.version}, with --keep-versions {keep}."
    print(printable(heading))
    print(table([">version", "time", "action", ">runs", ">records"], rows))
    if gone := manifest.version - len(entries):
        print(f"{gone:,} earlier {'version is' if gone == 1 else 'versions are'} gone.")
    return 0
