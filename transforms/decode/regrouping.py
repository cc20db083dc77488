"""The optional stage before `Decode`, for a job whose records do not follow its files.

A window of sensor readings is made of rows that may lie anywhere in several large files. So such a
job first reads the planned units on the workers and stages their rows. From what it has found, it
then plans the units that `Decode` gets. Most jobs have no such stage.
"""

import abc
import dataclasses
from collections.abc import Sequence

from schemas.dataset import Schema
from transforms.decode.stage import RejectLimit
from transforms.decode.tally import Planned, Tally
from transforms.io.sources import Source
from transforms.io.units import Unit, digest, into_units, part_id
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import Stage, Task

PROGRESS_NAME = "read"


@dataclasses.dataclass(frozen=True)
class Regroup(Stage[Planned, Planned]):
    """Has a task for each planned unit. A job supplies `run_task`, `combine` and `for_dry_run`.

    Attributes:
        reject_limit: The value of `--max-bad-records`.
        removed_path: The staged list of what was removed from the data set, if anything was.
    """

    staging: Staging
    reject_limit: RejectLimit
    removed_path: str | None = dataclasses.field(default=None, kw_only=True)

    task_noun = "units of input"
    progress_name = PROGRESS_NAME

    def list_tasks(self, state: Planned) -> list[Task]:
        return [Task(unit.id, unit.weight, unit) for unit in state.units.load()]

    @abc.abstractmethod
    def for_dry_run(self, units: Sequence[Unit]) -> tuple["Regroup", list[Unit]]:
        """Returns a sample of a large input that gives records, and the stage that reads it."""

    def replanned(
        self, state: Planned, sources: Sequence[Source], schema: Schema, counted: Tally
    ) -> Planned:
        """Returns the state for `Decode`. `combine` ends with this.

        Args:
            state: The state that this stage was given.
            sources: What the job's `decode` is to get. These stand for staged rows, not for files.
            schema: The schema, with whatever could be decided only now.
            counted: What this stage has read, skipped and rejected, and the files' digests.
        """
        planned = state.units.load()
        # Staging keeps the finished units whose ids start with that of a planned unit. The rest of
        # the id changes with any of the input, so a later run reuses only what it would repeat.
        stem = f"{planned[0].id}-{digest([unit.id for unit in planned])[:20]}"
        units = [
            dataclasses.replace(unit, id=part_id(stem, number), order=f"{number:09d}")
            for number, unit in enumerate(into_units(sources, ""))
        ]
        return Planned(
            stage_value(self.staging, "schema", schema, Schema),
            stage_value(self.staging, "units", units, list[Unit]),
            stage_value(self.staging, "counted", counted, Tally),
        )
