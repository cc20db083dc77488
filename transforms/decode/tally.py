"""The counts and staged runs of one unit, or of many added up.

They are data in the pipeline, not metrics, so a bundle that runs twice still counts once.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.warnings import Findings
from shardmill.format.features import Feature
from transforms.io.units import Unit
from transforms.staging.chunks import SortedChunk
from transforms.staging.values import StagedValue

EXAMPLES = 20  # the rejects and unused members that are kept to be shown


@dataclasses.dataclass
class SplitTally:
    runs: list[SortedChunk] = dataclasses.field(default_factory=list)
    buckets: Counter[int] = dataclasses.field(default_factory=Counter)
    labels: Counter[str] = dataclasses.field(default_factory=Counter)
    extra: dict[str, Feature] = dataclasses.field(default_factory=dict)

    @property
    def num_records(self) -> int:
        return sum(run.num_records for run in self.runs)

    @property
    def num_bytes(self) -> int:
        return sum(run.num_bytes for run in self.runs)

    def add_extra(self, extra: Mapping[str, Feature], where: str) -> None:
        for name, feature in extra.items():
            if self.extra.setdefault(name, feature) != feature:
                raise JobError(
                    f"{where}: the feature {name!r} is {feature.dtype} in some records and "
                    f"{self.extra[name].dtype} in others. Convert those inputs apart."
                )


class FileRead(NamedTuple):
    """What a unit read of one file: the digests of the blocks from `start`, and the records that
    went in. An archive's records are counted by member instead.
    """

    path: str
    start: int
    blocks: list[str] | None
    records: int | None
    splits: list[str]


@dataclasses.dataclass
class Tally:
    units: list[str] = dataclasses.field(default_factory=list)  # their ids
    last_parts: list[str] = dataclasses.field(default_factory=list)  # of archives
    files: list[FileRead] = dataclasses.field(default_factory=list)
    member_files: list[list[str]] = dataclasses.field(default_factory=list)  # [order, path]
    seen: dict[str, Counter[str]] = dataclasses.field(default_factory=dict)
    findings: Findings = dataclasses.field(default_factory=Findings)
    # Of the sum of all units only.
    histograms: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    fingerprints: list[SortedChunk] = dataclasses.field(default_factory=list)
    num_known: int = 0
    read: int = 0
    accepted: int = 0
    num_unused: int = 0
    resumed_units: int = 0
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    rejected: Counter[str] = dataclasses.field(default_factory=Counter)
    notes: Counter[str] = dataclasses.field(default_factory=Counter)
    splits: dict[str, SplitTally] = dataclasses.field(default_factory=dict)
    unused: list[str] = dataclasses.field(default_factory=list)
    first_rejects: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    reject_files: list[list[str]] = dataclasses.field(default_factory=list)  # [order, path]
    failures: list[list[str]] = dataclasses.field(default_factory=list)  # [order, message]
    stopped: bool = False  # some units were not decoded to their end

    def add(self, other: "Tally") -> "Tally":
        self.units += other.units
        self.last_parts += other.last_parts
        self.files += other.files
        self.member_files += other.member_files
        for kind, values in other.seen.items():
            self.seen.setdefault(kind, Counter()).update(values)
        self.findings.update(other.findings)
        self.fingerprints += other.fingerprints
        self.num_known += other.num_known
        self.read += other.read
        self.accepted += other.accepted
        self.num_unused += other.num_unused
        self.resumed_units += other.resumed_units
        self.skipped.update(other.skipped)
        self.rejected.update(other.rejected)
        self.notes.update(other.notes)
        self.unused = sorted(self.unused + other.unused)[:EXAMPLES]
        self.first_rejects = sorted(self.first_rejects + other.first_rejects, key=_place)[:EXAMPLES]
        self.reject_files += other.reject_files
        self.failures += other.failures
        self.stopped |= other.stopped
        for name, theirs in other.splits.items():
            ours = self.splits.setdefault(name, SplitTally())
            ours.runs += theirs.runs
            ours.buckets.update(theirs.buckets)
            ours.labels.update(theirs.labels)
            try:
                ours.add_extra(theirs.extra, f"split {name}")
            except JobError as error:
                self.failures.append([name, str(error)])
        return self

    def counts(self) -> dict[str, int]:
        """Of input records. The first is the sum of the others."""
        return {
            "read": self.read,
            "written": self.accepted,
            "skipped": self.skipped.total(),
            "rejected": self.rejected.total(),
        }

    def in_order(self) -> "Tally":
        """The same, whichever order the units were added in."""
        splits = {
            name: dataclasses.replace(
                split, runs=sorted(split.runs), extra=dict(sorted(split.extra.items()))
            )
            for name, split in sorted(self.splits.items())
        }
        return dataclasses.replace(
            self,
            splits=splits,
            files=sorted(self.files, key=lambda file: file[:2]),
            member_files=sorted(self.member_files),
            reject_files=sorted(self.reject_files),
        )


def _place(reject: Mapping[str, Any]) -> tuple[str, str, int]:
    return reject["file"], reject["member"] or "", reject["record"]


# What the decode stage takes and gives.


@dataclasses.dataclass(frozen=True)
class Planned:
    schema: StagedValue[Schema]
    units: StagedValue[list[Unit]]


@dataclasses.dataclass(frozen=True)
class Decoded:
    """`tally` is the sum over all units, and names their runs."""

    schema: StagedValue[Schema]
    tally: StagedValue[Tally]

    @property
    def splits(self) -> dict[str, SplitTally]:
        """As they are stored, so with each of the schema's `parts` in place of its splits."""
        return self.tally.load().splits

    def parts_by_split(self) -> dict[str, list[str]]:
        """The splits as the manifest will name them, each with its keys in `splits`."""
        schema = self.schema.load()
        parts: dict[str, list[str]] = {}
        for part in self.splits:
            for split in schema.splits_of(part):
                parts.setdefault(split, []).append(part)
        return dict(sorted(parts.items()))

    def parts_of(self, splits: Iterable[str]) -> list[str]:
        """The keys in `splits` that hold these splits' records, each once."""
        parts = self.parts_by_split()
        return sorted({part for split in splits for part in parts[split]})

    def classes(self) -> Sequence[str] | None:
        """The schema's, or else the names that occur."""
        schema = self.schema.load()
        if schema.classes is not None or not schema.labels_are_names:
            return schema.classes
        found = {name for split in self.splits.values() for name in split.labels}
        by_number = schema.numbered_classes and all(name.isdecimal() for name in found)
        order = (
            (lambda name: (len(name.lstrip("0")), name.lstrip("0"), name)) if by_number else None
        )
        return [*schema.first_classes, *sorted(found - {*schema.first_classes}, key=order)]

    def features(self, split: str) -> dict[str, Feature]:
        return self.schema.load().features(split) | self.splits[split].extra

    def staged_features(self, split: str) -> dict[str, Feature]:
        return self.schema.load().staged_features(split) | self.splits[split].extra
