"""`shardmill index`: Give each shard that lacks one an index, for random access."""

import json
from collections.abc import Sequence

from beam_jobs.cli import editing
from beam_jobs.output.indexing import add_indexes
from schemas.errors import counted
from shardmill.commands.display import printable, splits_table


def main(argv: Sequence[str]) -> int:
    return editing.run("index", __doc__, argv, _edit)


def _edit(path: str, as_json: bool) -> None:
    count, manifest = add_indexes(path)
    if as_json:
        status = "indexed" if count else "unchanged"
        print(json.dumps({"status": status, "indexed": count, "splits": manifest.split_sizes()}))
    elif count:
        print(printable(f"Indexed {counted(count, 'shard')} of {manifest.folder}:"))
        print(splits_table(manifest.split_sizes()))
    else:
        print(printable(f"Every shard of {manifest.folder} has its index."))
