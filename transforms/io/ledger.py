"""Where a record comes from, and the account of every record that a job meets."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from schemas.errors import BadRecord
from schemas.warnings import DataWarning, Findings
from transforms.io.sources import Source


class Origin(NamedTuple):
    """Where an output record comes from.

    Attributes:
        number: The input record's number in its source, from 0.
        part: Tells apart the windows or segments that one input record gives.
        place: The position in words, such as `line 3`.
    """

    source: Source
    number: int = 0
    part: int = 0
    place: str = ""


class TooManyBadRecordsError(Exception):
    """Stops a unit whose own rejects are past the limit already."""


@dataclasses.dataclass
class Ledger:
    """Every record that is `read` must end in a batch, in `skip` or in `reject`.

    Attributes:
        rejects: The first `max_kept` of them. `rejected` counts all, by reason.
        listeners: Are told of every reject.
        seen: For each kind of thing, the values that were met, for the job's `check_decoded`.
    """

    max_rejects: float = float("inf")
    num_read: int = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    notes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    rejects: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rejected: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    max_kept: float = float("inf")
    listeners: list[Callable[[Origin, dict[str, Any]], None]] = dataclasses.field(
        default_factory=list
    )
    seen: dict[str, collections.Counter[str]] = dataclasses.field(default_factory=dict)

    findings: Findings = dataclasses.field(default_factory=Findings)

    def read(self, count: int = 1) -> None:
        self.num_read += count

    def skip(self, reason: str) -> None:
        """A sound record that the options leave out."""
        self.skipped[reason] += 1

    def note(self, what: str, count: int = 1) -> None:
        """Counts something that the user should hear of."""
        if count:
            self.notes[what] += count

    def warn(self, warning: DataWarning, source: Source | None = None) -> None:
        """Warnings of one code are added up, and name their first sources."""
        self.findings.add(warning, str(source or ""))

    def observe(self, kind: str, value: str, count: int = 1) -> None:
        """Counts a value of which the input has few different ones, such as a sample rate."""
        if kind not in self.seen:
            self.seen[kind] = collections.Counter()
        self.seen[kind][value] += count

    def reject(self, origin: Origin, fault: BadRecord) -> None:
        entry = {
            "file": origin.source.path,
            "member": origin.source.name if origin.source.data is not None else None,
            "record": origin.number,
            "position": fault.place or origin.place or None,
            "reason": fault.reason,
            "detail": fault.detail or None,
        }
        self.rejected[fault.reason] += 1
        if len(self.rejects) < self.max_kept:
            self.rejects.append(entry)
        for listener in self.listeners:
            listener(origin, entry)
        if self.rejected.total() > self.max_rejects:
            raise TooManyBadRecordsError


def describe_reject(reject: Mapping[str, Any]) -> str:
    keys = ("file", "member", "position", "reason", "detail")
    return ": ".join(dict.fromkeys(reject[key] for key in keys if reject[key]))
