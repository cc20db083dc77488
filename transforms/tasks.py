"""What a stage is, and the wrapper that every stage's work runs in.

A stage is three plain functions: it lists its tasks, runs one task, and combines the results. The
functions here add what all stages need: stopping, error reports, progress, and a check that each
task counted once. `transforms.pipeline` calls them from Beam, and `run_here` calls them in a loop.
"""

import abc
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from schemas.errors import JobError
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging

State = TypeVar("State")
NextState = TypeVar("NextState")


class Task(NamedTuple):
    """One piece of a stage's work.

    Attributes:
        id: A name that is unique in the stage, and is the same whenever the tasks are listed. It
            becomes part of a file's name.
        weight: About how many bytes the task handles. Heavy tasks start first.
        work: The argument that the stage's `run_task` is given.
    """

    id: str
    weight: int
    work: Any


class Stage(abc.ABC, Generic[State, NextState]):
    """A step of a run. It takes the run's state, and returns the state with its results added.

    Any of its methods may be called twice, on any worker, so each must be safe to repeat.

    Attributes:
        staging: The folder in which the stage keeps its files.
        task_noun: What the tasks are called in a message, in the plural.
        progress_name: The name of the stage's progress bar, or None if it has no bar.
    """

    staging: Staging
    task_noun: ClassVar[str]
    progress_name: ClassVar[str | None] = None

    @abc.abstractmethod
    def list_tasks(self, state: State) -> Sequence[Task]:
        """Returns the tasks. They depend on the input and the options, never on the workers."""

    @abc.abstractmethod
    def run_task(self, state: State, work: Any) -> Any:
        """Does one task's work, and returns a small result. Bulk data goes into staging."""

    @abc.abstractmethod
    def combine(self, state: State, results: list[Any]) -> NextState:
        """Combines the results, which come in the order in which their tasks were listed."""


class RunsStage(Protocol):
    """A function that runs a whole stage on some runner. `kind` is the class of the result."""

    def __call__(
        self, stage: Stage[Any, NextState], state: Any, kind: type[NextState]
    ) -> NextState: ...


def begin_stage(stage: Stage[State, Any], state: State) -> list[Task]:
    """Returns a stage's tasks, the heaviest first."""
    control = RunControl(stage.staging)
    with control.supervising():
        tasks = stage.list_tasks(state)
        if stage.progress_name:
            control.mark_stage_begun(stage.progress_name, sum(task.weight for task in tasks))
    return sorted(tasks, key=lambda task: -task.weight)


def run_task(stage: Stage[State, Any], state: State, task: Task) -> tuple[str, Any]:
    """Runs one task, and returns its id with its result."""
    control = RunControl(stage.staging)
    with control.supervising():
        result = stage.run_task(state, task.work)
        if stage.progress_name:
            control.mark_task_done(stage.progress_name, task.id, task.weight)
    return task.id, result


def end_stage(
    stage: Stage[State, NextState], state: State, results: Sequence[tuple[str, Any]]
) -> NextState:
    """Checks that there is exactly one result for each task, and has the stage combine them."""
    control = RunControl(stage.staging)
    with control.supervising():
        planned = [task.id for task in stage.list_tasks(state)]
        check_each_once(planned, (task_id for task_id, _ in results), stage.task_noun)
        by_id = dict(results)
        next_state = stage.combine(state, [by_id[task_id] for task_id in planned])
        if stage.progress_name:
            control.mark_stage_ended(stage.progress_name)
    return next_state


def run_here(stage: Stage[State, NextState], state: State) -> NextState:
    """Runs a whole stage in this thread, without Beam."""
    results = [run_task(stage, state, task) for task in begin_stage(stage, state)]
    return end_stage(stage, state, results)


def check_each_once(planned: Iterable[str], done: Iterable[str], noun: str) -> None:
    """Raises `JobError` if the runner has lost a task's result, or has delivered one twice."""
    expected, found = Counter(planned), Counter(done)
    if found != expected:
        raise JobError(
            f"of {expected.total():,} {noun}, the runner lost {(expected - found).total():,} and "
            f"counted {(found - expected).total():,} too often, so nothing is published. The same "
            "command continues the work."
        )
