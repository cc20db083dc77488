"""Cancellation that reaches every worker, on any runner."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from schemas.errors import JobError, UsageError
from transforms.io import storage
from transforms.staging.folder import Staging
from transforms.staging.values import read_value, to_bytes


class StoppedError(JobError):
    """A task was left undone because the run is over. The cause lies elsewhere."""


@dataclasses.dataclass(frozen=True)
class StopFlag:
    """Set by a marker, or by the loss of the run's claim on staging.

    A later run clears an earlier one's folder, and the marker with it. So the workers of a job
    that outlived its launcher go by the claim, which is cleared at the same time.
    """

    staging: Staging

    def claim(self) -> None:
        """Before the first task of a run whose staging is `revocable`."""
        storage.touch(self.staging.path("claim"))

    def is_revoked(self) -> bool:
        return self.staging.revocable and not storage.exists(self.staging.path("claim"))

    def set(self) -> None:
        """Tells every worker to leave the remaining tasks alone."""
        if not self.is_revoked():
            storage.touch(self.staging.path("stop"))

    def is_set(self) -> bool:
        return storage.exists(self.staging.path("stop")) or self.is_revoked()

    def check(self) -> None:
        if self.is_set():
            raise StoppedError("the run was stopped. The same command continues the work.")


# How a pipeline's result or error gets to the launcher.
#
# Beam returns no values, and runners wrap, cut or drop exceptions.


_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Mailbox:
    staging: Staging

    def deliver(self, result: Any) -> None:
        storage.write(self._path(type(result)), to_bytes(result, type(result)))

    def holds(self, kind: type) -> bool:
        return storage.exists(self._path(kind))

    def collect(self, kind: type[_T]) -> _T:
        return read_value(self._path(kind), kind)

    @contextlib.contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Leaves a copy of any `JobError` that the block raises, while someone may read it."""
        try:
            yield
        except JobError as error:
            if not isinstance(error, StoppedError) and not StopFlag(self.staging).is_revoked():
                storage.write_json(self._path(JobError), [error.exit_status, str(error)])
            raise

    def error(self) -> JobError | None:
        if not self.holds(JobError):
            return None
        status, message = storage.read_json(self._path(JobError))
        return UsageError(message) if status == UsageError.exit_status else JobError(message)

    def _path(self, kind: type) -> str:
        return self.staging.path(f"mailbox/{kind.__name__}.json")


# Progress as names of files, so that one listing shows it, on any runner.


_TOTAL, _END = "total", "end"
_MARK = re.compile(r"([^.].*)_(\d+)_(\d+)")


class StageProgress(NamedTuple):
    """`done` and `total` are weights, in bytes."""

    done: int
    total: int
    rejects: int
    has_ended: bool


@dataclasses.dataclass(frozen=True)
class Marks:
    staging: Staging
    stage: str

    def begin(self, total: int) -> None:
        self.finish_task(_TOTAL, total)

    def finish_task(self, task: str, weight: int, rejects: int = 0) -> None:
        storage.touch(f"{self._folder}/{task}_{weight}_{rejects}")

    def end(self) -> None:
        self.finish_task(_END, 0)

    def read(self) -> StageProgress:
        weights, rejects = {}, 0
        for found in storage.walk(self._folder):
            mark = _MARK.fullmatch(found.path.rpartition("/")[2])
            if not mark:  # a file manager may leave files of its own
                continue
            task, weight, count = mark.groups()
            weights[task] = int(weight)
            rejects += int(count)
        total = weights.pop(_TOTAL, 0)
        return StageProgress(sum(weights.values()), total, rejects, _END in weights)

    @property
    def _folder(self) -> str:
        return self.staging.path(f"progress/{self.stage}")
