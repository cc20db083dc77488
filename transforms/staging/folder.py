"""The layout of the staging folder.

units/      each finished unit's runs and counts; a later run reuses them
<attempt>/  this run's plan, progress marks, merged runs, transform and shards
"""

import dataclasses
import uuid

from shardmill.locations import join

UNITS = "units"


@dataclasses.dataclass(frozen=True)
class Staging:
    """
    Attributes:
        attempt: Names this run's own folder.
        revocable: The run's tasks stop once a later run has cleared that folder.
    """

    root: str
    attempt: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])
    revocable: bool = False

    def locate(self, relative: str) -> str:
        return join(self.root, relative)

    def path(self, name: str) -> str:
        """In this run's own folder."""
        return join(self.root, self.attempt, name)

    def new_name(self, kind: str) -> str:
        """A relative path for one try of a task, which no other try of it writes to."""
        return f"{self.attempt}/{kind}/{uuid.uuid4().hex}"

    def unit_commit(self, unit_id: str) -> str:
        return join(self.root, UNITS, f"{unit_id}.json")

    def new_unit_stem(self, unit_id: str) -> str:
        """What the relative paths of one try of a unit start with."""
        return f"{UNITS}/{unit_id}-{uuid.uuid4().hex[:8]}"
