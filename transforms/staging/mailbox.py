"""How a pipeline's result or error gets to the launcher.

Beam returns no values, and runners wrap, cut or drop exceptions.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

from schemas.errors import JobError, UsageError
from transforms.io import storage
from transforms.staging.folder import Staging
from transforms.staging.stop_flag import StopFlag, StoppedError
from transforms.staging.stored import read_value, to_bytes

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
