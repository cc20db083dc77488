"""How the launcher and the tasks of a run signal each other: stopping, errors and progress.

The signals are small files in staging, so they work on every runner. Beam itself returns no values
from a pipeline, and runners wrap, cut or drop the exceptions of tasks.
"""

import contextlib
import contextvars
import dataclasses
import json
import re
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from schemas.errors import JobError, UsageError
from shardmill import storage
from shardmill.storage import retries
from transforms.staging.folder import Staging
from transforms.staging.values import read_value, to_bytes

_T = TypeVar("_T")
# A progress mark is an empty file named `<task>_<weight>_<rejects>`, so one listing shows them all.
_PROGRESS_MARK = re.compile(r"([^.].*)_(\d+)_(\d+)")
_TOTAL_MARK, _END_MARK = "total", "end"
_POLL_SECONDS = 0.01
_halt = contextvars.ContextVar[threading.Event | None]("halt", default=None)


@contextlib.contextmanager
def stopped_by(halt: threading.Event) -> Iterator[None]:
    """Makes this thread's tasks stop once the event is set, which works without the store."""
    token = _halt.set(halt)
    try:
        yield
    finally:
        _halt.reset(token)


class StoppedError(JobError):
    """A task was left undone because the run is over. The cause lies elsewhere."""


class StageProgress(NamedTuple):
    """How far a stage is. `done` and `total` are in bytes, and `rejects` counts bad records."""

    done: int
    total: int
    rejects: int
    has_ended: bool


@dataclasses.dataclass(frozen=True)
class RunControl:
    """The signals of the run that owns `staging`."""

    staging: Staging

    @contextlib.contextmanager
    def supervising(self, even_if_stopped: bool = False) -> Iterator[None]:
        """Wraps a piece of a pipeline's work, and leaves any `JobError` of it for the launcher.

        In the block, requests wait for a store that is unavailable.

        Args:
            even_if_stopped: Do the work although the run was stopped. Otherwise the block is not
                entered, and `StoppedError` is raised.
        """
        with retries.waiting():
            if not even_if_stopped:
                self.raise_if_stopped()
            try:
                yield
            except JobError as error:
                if not isinstance(error, StoppedError) and self.has_claim():
                    report = json.dumps([error.exit_status, str(error)])
                    storage.write(self.staging.path("error.json"), report.encode())
                raise

    # Stopping

    def claim(self) -> None:
        """Allows this run's tasks to work, until a later run clears the claim out of staging.

        That is what stops the workers of a cluster job that has outlived its launcher.
        """
        storage.touch(self.staging.path("claim"))

    def has_claim(self) -> bool:
        """Returns whether the staging folder still belongs to this run."""
        return storage.exists(self.staging.path("claim"))

    def stop(self) -> None:
        """Tells every worker to leave the remaining tasks undone."""
        if self.has_claim():
            storage.touch(self.staging.path("stop"))

    def is_stopped(self) -> bool:
        """Returns whether the run was stopped, or has lost its claim to a later run."""
        if (halt := _halt.get()) and halt.is_set():
            return True
        return storage.exists(self.staging.path("stop")) or not self.has_claim()

    def raise_if_stopped(self) -> None:
        """Raises `StoppedError` if the run is over. A long task calls this now and then."""
        if self.is_stopped():
            raise StoppedError("the run was stopped. The same command continues the work.")

    # The outcome

    def reported_error(self) -> JobError | None:
        """Returns the error that a task has left for the launcher, if there is one."""
        path = self.staging.path("error.json")
        if not storage.exists(path):
            return None
        status, message = json.loads(storage.read(path))
        return UsageError(message) if status == UsageError.exit_status else JobError(message)

    def deliver(self, result: Any) -> None:
        """Leaves the result of a pipeline for the launcher, which finds it by its class."""
        storage.write(self._result_path(type(result)), to_bytes(result, type(result)))

    def has_delivered(self, kind: type) -> bool:
        """Returns whether a pipeline has delivered a result of this class."""
        return storage.exists(self._result_path(kind))

    def collect(self, kind: type[_T]) -> _T:
        """Returns the result of this class that a pipeline has delivered."""
        return read_value(self._result_path(kind), kind)

    def wait_for(self, kind: type[_T]) -> _T:
        """Returns the result of this class once it is delivered. It is meant for local staging."""
        while not self.has_delivered(kind):
            self.raise_if_stopped()
            time.sleep(_POLL_SECONDS)
        return self.collect(kind)

    def _result_path(self, kind: type) -> str:
        return self.staging.path(f"results/{kind.__name__}.json")

    # Progress

    def mark_stage_begun(self, stage: str, total_weight: int) -> None:
        """Records how many bytes a stage's tasks handle in all."""
        self.mark_task_done(stage, _TOTAL_MARK, total_weight)

    def mark_task_done(self, stage: str, task_id: str, weight: int, rejects: int = 0) -> None:
        """Records that a task has handled `weight` bytes, and has found so many bad records."""
        storage.touch(self.staging.path(f"progress/{stage}/{task_id}_{weight}_{rejects}"))

    def mark_stage_ended(self, stage: str) -> None:
        """Records that a stage is complete."""
        self.mark_task_done(stage, _END_MARK, 0)

    def progress_of(self, stage: str) -> StageProgress:
        """Adds up a stage's marks. A task that ran twice counts once."""
        weights, rejects = {}, 0
        for name in storage.files_under(self.staging.path(f"progress/{stage}")):
            if mark := _PROGRESS_MARK.fullmatch(name):  # a file manager may leave files of its own
                weights[mark[1]] = int(mark[2])
                rejects += int(mark[3])
        total = weights.pop(_TOTAL_MARK, 0)
        return StageProgress(sum(weights.values()), total, rejects, _END_MARK in weights)
