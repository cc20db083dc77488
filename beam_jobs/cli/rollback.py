"""`shardmill rollback`: Take the last append out of a data set again."""

import json
from collections.abc import Sequence

from beam_jobs.cli import editing
from beam_jobs.output.rollback import roll_back
from schemas.errors import counted
from shardmill.commands.display import printable, splits_table


def main(argv: Sequence[str]) -> int:
    return editing.run("rollback", __doc__, argv, _edit)


def _edit(path: str, as_json: bool) -> None:
    run, manifest = roll_back(path)
    if as_json:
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
