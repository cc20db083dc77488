"""`shardmill index`: Give each shard that lacks one an index, for random access."""

import json
import sys
from collections.abc import Sequence

from beam_jobs.output.indexing import add_indexes
from schemas.errors import JobError, counted
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for
from transforms.io import storage


def main(argv: Sequence[str]) -> int:
    parser = parser_for("index", __doc__, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    try:
        count, manifest = add_indexes(storage.absolute(arguments.path))
    except Exception as error:
        if not isinstance(error, JobError) and not storage.io_error_behind(error):
            raise
        print(f"{parser.prog}: error: {printable(error)}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    if arguments.json:
        status = "indexed" if count else "unchanged"
        print(json.dumps({"status": status, "indexed": count, "splits": manifest.split_sizes()}))
    elif count:
        print(printable(f"Indexed {counted(count, 'shard')} of {manifest.folder}:"))
        print(splits_table(manifest.split_sizes()))
    else:
        print(printable(f"Every shard of {manifest.folder} has its index."))
    return 0
