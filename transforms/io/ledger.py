"""Tracks where each record comes from, and what became of every record that a job has read."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from schemas.errors import BadRecord
from schemas.warnings import DataWarning, Findings
from transforms.io.sources import Source


class Origin(NamedTuple):
    """Says which input record an output record comes from.

    Together with the seed, the origin decides the record's place in the shuffled split.

        origin = Origin(source, number=2, place="line 3")

    Args:
        source: The file or archive member that holds the input record.
        number: The input record's number in its source, counted from 0.
        part: Tells apart the windows or segments that come from the same input record.
        place: The position in words, such as `line 3`. Error messages show it.
    """

    source: Source
    number: int = 0
    part: int = 0
    place: str = ""


class TooManyBadRecordsError(Exception):
    """Stops the decoding of a unit that by itself has more bad records than the run allows."""


@dataclasses.dataclass
class Ledger:
    """Counts the input records that a job's `decode` reads, skips and rejects.

    Every record that is counted with `read` must end up in a batch, in `skip` or in `reject`.
    Otherwise the job fails, because it would have lost records without saying so.

        for number, line in source.lines():
            ledger.read()
            if line.startswith("#"):
                ledger.skip("comment")
            elif "," not in line:
                ledger.reject(Origin(source, number - 1), BadRecord("no comma"))
            else:
                ...  # The record goes into a batch.

    Args:
        max_rejects: `reject` raises `TooManyBadRecordsError` once there are more rejects than this.
        max_kept: How many rejects are described in `rejects`. Later ones are only counted.
        listeners: Functions that are called with the origin and the description of every reject.

    Attributes:
        num_read: How many input records have been read.
        skipped: How many records were skipped, by reason.
        notes: The counts that `note` has received, by their text.
        rejects: A description of each of the first `max_kept` rejects.
        rejected: How many records were rejected, by reason.
        seen: The counts that `observe` has received, by kind and then by value. The job's
            `check_decoded` gets their sum over the whole input.
        findings: The warnings that `warn` has received.
        num_used: How many input records `use` has counted, or None if the job has not called it.
        series: The descriptions that `describe_series` has received, by their keys.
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
    num_used: int | None = dataclasses.field(default=None, init=False)
    series: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict, init=False)

    def read(self, count: int = 1) -> None:
        """Counts input records as read. Call it before you yield, skip or reject them.

            ledger.read(len(rows))

        Args:
            count: How many records were read.
        """
        self.num_read += count

    def use(self, count: int) -> None:
        """Counts input records as written, in a job that makes each record out of many of them.

        Such a job counts all written input records in this way. The origins of its batches then
        only decide the records' order.

            ledger.use(len(rows_in_windows))

        Args:
            count: How many input records have gone into at least one record.
        """
        self.num_used = (self.num_used or 0) + count

    def skip(self, reason: str, count: int = 1) -> None:
        """Counts a record that is valid, but that the job's options leave out.

            ledger.skip("shorter than --duration")

        Args:
            reason: A few words by which the skipped records are counted in the summary.
            count: How many records are left out for this reason.
        """
        if count:
            self.skipped[reason] += count

    def note(self, what: str, count: int = 1) -> None:
        """Counts something for the summary that does not change what becomes of a record.

            ledger.note("values that were clipped", 12)

        Args:
            what: Names the things that are counted, in the plural.
            count: How many there were. A count of 0 adds no note.
        """
        if count:
            self.notes[what] += count

    def warn(self, warning: DataWarning, source: Source | None = None) -> None:
        """Adds a warning about the data. Warnings with the same code become one warning.

            ledger.warn(DataWarning("gap", "the sensor paused for over a second"), source)

        Args:
            warning: The code, the message and the count of the warning.
            source: The file that the warning is about. The first few such files are named.
        """
        self.findings.add(warning, str(source or ""))

    def observe(self, kind: str, value: str, count: int = 1) -> None:
        """Counts a value of which the whole input has only a few different ones.

            ledger.observe("sample rate", "16000")

        Args:
            kind: The name of the property that was observed.
            value: The value of that property, as text.
            count: How often the value was seen.
        """
        if kind not in self.seen:
            self.seen[kind] = collections.Counter()
        self.seen[kind][value] += count

    def describe_series(self, key: str, description: dict[str, Any]) -> None:
        """Adds one continuous recording to the list `series` of the summary and the manifest.

            ledger.describe_series("000001", {"series": "watch", "rates": {"acc": 49.8}})

        Args:
            key: Unique in the whole input. The list is sorted by it.
            description: Values that JSON can hold. The printed summary shows `group`, `series`,
                `windows`, and `rates`, which has the rate of each sensor in Hz.
        """
        self.series[key] = description

    def reject(self, origin: Origin, fault: BadRecord) -> None:
        """Counts one input record as bad, and notes where it is and what is wrong with it.

            ledger.reject(Origin(source, 2, place="line 3"), BadRecord("too few columns"))

        Args:
            origin: The input record. It must have been counted with `read`.
            fault: What is wrong. If it names a place, that place is reported and not the origin's.

        Raises:
            TooManyBadRecordsError: There are now more than `max_rejects` rejects. Do not catch it.
        """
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
    """Returns an entry of `Ledger.rejects` as one line, such as `a.csv: line 3: no label`."""
    keys = ("file", "member", "position", "reason", "detail")
    return ": ".join(dict.fromkeys(reject[key] for key in keys if reject[key]))
