"""Cancellation that reaches every worker, on any runner."""

import dataclasses

from schemas.errors import JobError
from transforms.io import storage
from transforms.staging.folder import Staging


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
