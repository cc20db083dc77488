"""Cancellation that reaches every worker, on any runner."""

import dataclasses

from transforms.io import storage
from transforms.staging.folder import Staging


@dataclasses.dataclass(frozen=True)
class StopFlag:
    staging: Staging

    def set(self) -> None:
        """Tells every worker to leave the remaining tasks alone."""
        storage.touch(self.staging.path("stop"))

    def is_set(self) -> bool:
        return storage.exists(self.staging.path("stop"))
