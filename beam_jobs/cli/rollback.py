"""`shardmill rollback`: Take the last append out of a data set again."""

import json
import sys
from collections.abc import Sequence

from beam_jobs.cli import editing
from beam_jobs.output.rollback import Rollback, rolling_back
from schemas.errors import counted
from shardmill.commands.display import printable, splits_table


def main(argv: Sequence[str]) -> int:
    return editing.run("rollback", __doc__, argv, _edit)


def _edit(path: str, as_json: bool) -> None:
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
