"""`shardmill rollback`: Take the last append out of a data set again."""

import json
import sys
from collections.abc import Sequence

from beam_jobs.output.rollback import roll_back
from schemas.errors import JobError, counted
from shardmill.commands.display import printable, splits_table
from shardmill.commands.invocation import parser_for
from transforms.io import storage


def main(argv: Sequence[str]) -> int:
    parser = parser_for("rollback", __doc__, bare_files=False)
    parser.add_argument("path", metavar="DIR", help="a data set's folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    try:
        run, manifest = roll_back(storage.absolute(arguments.path))
    except Exception as error:
        if not isinstance(error, JobError) and not storage.io_error_behind(error):
            raise
        print(f"{parser.prog}: error: {printable(error)}", file=sys.stderr)
        return getattr(error, "exit_status", 1)
    if arguments.json:
        removed = {"time": run["time"], "counts": run["counts"]}
        print(
            json.dumps(
                {"status": "rolled_back", "removed": removed, "splits": manifest.split_sizes()}
            )
        )
    else:
        records = counted(run["counts"]["written"], "input record")
        print(
            printable(
                f"Took the append of {run['time']}, {records}, out of {manifest.folder}. Left:"
            )
        )
        print(splits_table(manifest.split_sizes()))
        print("The next --append adds that run's files again if they are still in the input.")
    return 0
