"""What the decode stage takes and gives: the planned units, and the tally of what they held.

A tally travels through the pipeline as data. Beam's metrics would count a retried bundle twice.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.warnings import Findings
from shardmill.format.features import Feature
from transforms.io import digests
from transforms.io.compressed_list import CompressedList
from transforms.io.ledger import Ledger
from transforms.io.units import Unit
from transforms.staging.chunks import SortedChunk
from transforms.staging.values import StagedValue

MAX_EXAMPLES = 20  # a tally keeps this many rejects, and this many unused members, to show them


@dataclasses.dataclass
class SplitTally:
    """The records of one split.

    Attributes:
        chunks: Where the records are staged.
        buckets: How many records each bucket of sort keys has. This is how shards are cut evenly.
        labels: How often each label occurs.
        extra: The list features that only some of the records have, as in `Batch`.
    """

    chunks: list[SortedChunk] = dataclasses.field(default_factory=list)
    buckets: Counter[int] = dataclasses.field(default_factory=Counter)
    labels: Counter[str] = dataclasses.field(default_factory=Counter)
    extra: dict[str, Feature] = dataclasses.field(default_factory=dict)

    @property
    def num_records(self) -> int:
        return sum(chunk.num_records for chunk in self.chunks)

    @property
    def num_bytes(self) -> int:
        return sum(chunk.num_bytes for chunk in self.chunks)

    def add_extra(self, extra: Mapping[str, Feature], where: str) -> None:
        """Notes more extra features, or raises `JobError` if one has had another type before."""
        for name, feature in extra.items():
            if self.extra.setdefault(name, feature) != feature:
                raise JobError(
                    f"{where}: the feature {name!r} is {feature.dtype} in some records and "
                    f"{self.extra[name].dtype} in others. Convert those inputs apart."
                )


class FilePart(NamedTuple):
    """What one unit has read of one file. A large file may be shared among several units.

    Attributes:
        start: The byte at which the unit's part of the file starts.
        blocks: The digests of the part's blocks, or None if the file is not known by its content.
        records: How many of its input records were accepted. This is None if it is not known, as
            for an archive, whose records are counted by member.
        splits: The splits that those records went to.
    """

    path: str
    start: int
    blocks: list[str] | None
    records: int | None
    splits: list[str]


class FileParts(CompressedList[FilePart]):
    """What the units have read of each file, in little memory."""

    to_row = staticmethod(tuple)
    from_row = staticmethod(FilePart._make)


class WholeFile(NamedTuple):
    """The sum of a file's `FilePart`s."""

    path: str
    digest: str | None
    records: int | None
    splits: set[str]

    @classmethod
    def of(cls, parts: Sequence[FilePart]) -> "WholeFile":
        """Puts a file together from all of its parts, which may come in any order."""
        parts = sorted(parts, key=lambda part: part.start)
        blocks = [block for part in parts for block in part.blocks or ()]
        counts = [part.records for part in parts]
        return cls(
            parts[0].path,
            digest=None if parts[0].blocks is None else digests.joined(blocks),
            records=None if None in counts else sum(filter(None, counts)),
            splits={split for part in parts for split in part.splits},
        )


class UnitFile(NamedTuple):
    """A staged list that one unit wrote. Sorting by `unit_order` gives the input's order."""

    unit_order: str
    path: str


class Failure(NamedTuple):
    """An error that ended a unit. Of several, the user sees the first in the input's order."""

    unit_order: str
    message: str


@dataclasses.dataclass
class Tally:
    """The counts and the staged files of one unit, or of many units added up.

    Attributes:
        units: The ids of the units that are counted here.
        last_parts: The ids of those units that are the last part of an archive.
        splits: The records, by the split that they go to.
        read: The number of input records that were read.
        accepted: The number of input records that gave records.
        skipped: The number of input records that options left out, by reason.
        rejected: The number of bad input records, by reason.
        first_rejects: A few of the bad records, to be shown.
        reject_files: The staged lists of all bad records.
        files: What was read of each input file.
        member_files: The staged lists of the archive members that were read.
        fingerprints: The staged fingerprints of files, ids and groups, for finding repeats.
        num_known: The number of archive members that the data set already had.
        num_unused: The number of archive members that the job did not take.
        unused: The names of a few of those.
        notes: Other counts for the summary, from `Ledger.note`.
        seen: What the job told `Ledger.observe`.
        series: What the job told `Ledger.describe_series`.
        findings: The warnings so far.
        histograms: The job's histograms. Only the sum of all units has them.
        resumed_units: The number of units that an earlier run had already finished.
        failures: The errors that ended units.
        stopped: Whether some unit was not decoded to its end.
    """

    units: list[str] = dataclasses.field(default_factory=list)
    last_parts: list[str] = dataclasses.field(default_factory=list)
    splits: dict[str, SplitTally] = dataclasses.field(default_factory=dict)
    read: int = 0
    accepted: int = 0
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    rejected: Counter[str] = dataclasses.field(default_factory=Counter)
    first_rejects: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    reject_files: list[UnitFile] = dataclasses.field(default_factory=list)
    files: FileParts = dataclasses.field(default_factory=FileParts)
    member_files: list[UnitFile] = dataclasses.field(default_factory=list)
    fingerprints: list[SortedChunk] = dataclasses.field(default_factory=list)
    num_known: int = 0
    num_unused: int = 0
    unused: list[str] = dataclasses.field(default_factory=list)
    notes: Counter[str] = dataclasses.field(default_factory=Counter)
    seen: dict[str, Counter[str]] = dataclasses.field(default_factory=dict)
    series: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    findings: Findings = dataclasses.field(default_factory=Findings)
    histograms: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    resumed_units: int = 0
    failures: list[Failure] = dataclasses.field(default_factory=list)
    stopped: bool = False

    @classmethod
    def of_failure(cls, unit_order: str, error: JobError) -> "Tally":
        """Returns the tally of a unit that could not be decoded."""
        return cls(failures=[Failure(unit_order, str(error))], stopped=True)

    def take_counts(self, ledger: Ledger) -> None:
        """Enters all that a ledger has counted. Which records were accepted is not among that."""
        self.read, self.skipped, self.notes = ledger.num_read, ledger.skipped, ledger.notes
        self.rejected, self.first_rejects = ledger.rejected, ledger.rejects
        self.seen, self.series, self.findings = ledger.seen, ledger.series, ledger.findings

    def add(self, other: "Tally") -> "Tally":
        """Adds another tally to this one, and returns this one."""
        self.units += other.units
        self.last_parts += other.last_parts
        self.read += other.read
        self.accepted += other.accepted
        self.skipped.update(other.skipped)
        self.rejected.update(other.rejected)
        rejects = sorted(self.first_rejects + other.first_rejects, key=_place_of_reject)
        self.first_rejects = rejects[:MAX_EXAMPLES]
        self.reject_files += other.reject_files
        self.files += other.files
        self.member_files += other.member_files
        self.fingerprints += other.fingerprints
        self.num_known += other.num_known
        self.num_unused += other.num_unused
        self.unused = sorted(self.unused + other.unused)[:MAX_EXAMPLES]
        self.notes.update(other.notes)
        for kind, values in other.seen.items():
            self.seen.setdefault(kind, Counter()).update(values)
        self.series |= other.series
        self.findings.update(other.findings)
        self.resumed_units += other.resumed_units
        self.failures += other.failures
        self.stopped |= other.stopped
        for name, added in other.splits.items():
            split = self.splits.setdefault(name, SplitTally())
            split.chunks += added.chunks
            split.buckets.update(added.buckets)
            split.labels.update(added.labels)
            try:
                split.add_extra(added.extra, f"split {name}")
            except JobError as error:
                self.failures.append(Failure(name, str(error)))
        return self

    def counts(self) -> dict[str, int]:
        """Returns the counts of input records, as the manifest has them."""
        return {
            "read": self.read,
            "written": self.accepted,
            "skipped": self.skipped.total(),
            "rejected": self.rejected.total(),
        }

    def series_in_order(self) -> list[dict[str, Any]]:
        """Returns the descriptions of the series, as the summary and the manifest list them."""
        return [self.series[key] for key in sorted(self.series)]

    def whole_files(self) -> Iterator[WholeFile]:
        """Yields each input file, put together from the parts that the units have read."""
        # There may be millions of files, so only those that may have several parts are collected.
        hashes = np.fromiter((hash(part.path) for part in self.files), np.int64)
        values, counts = np.unique(hashes, return_counts=True)
        repeated = set(values[counts > 1].tolist())
        by_path: dict[str, list[FilePart]] = defaultdict(list)
        for part in self.files:
            if hash(part.path) in repeated:
                by_path[part.path].append(part)
            else:
                yield WholeFile.of([part])
        yield from map(WholeFile.of, by_path.values())

    def in_order(self) -> "Tally":
        """Returns a copy that does not depend on the order in which the units were added."""
        splits = {
            name: dataclasses.replace(
                split, chunks=sorted(split.chunks), extra=dict(sorted(split.extra.items()))
            )
            for name, split in sorted(self.splits.items())
        }
        return dataclasses.replace(
            self,
            splits=splits,
            files=self.files.with_sorted_blocks(),
            member_files=sorted(self.member_files),
            reject_files=sorted(self.reject_files),
        )


def _place_of_reject(reject: Mapping[str, Any]) -> tuple[str, str, int]:
    return reject["file"], reject["member"] or "", reject["record"]


@dataclasses.dataclass(frozen=True)
class Planned:
    """The state of a run before any record is decoded.

    Attributes:
        counted: The tally of the stage `Regroup`, if the job has that stage and it has run.
    """

    schema: StagedValue[Schema]
    units: StagedValue[list[Unit]]
    counted: StagedValue[Tally] | None = None

    def first_tally(self) -> Tally:
        """Returns a new tally of what was counted before decoding, to add the units' tallies to."""
        return Tally().add(self.counted.load()) if self.counted else Tally()


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The state of a run once every unit is staged. Each later stage's state extends this class.

    Attributes:
        tally: The sum of the tallies of all units.
    """

    schema: StagedValue[Schema]
    tally: StagedValue[Tally]

    @property
    def splits(self) -> dict[str, SplitTally]:
        """The records by the name under which they are stored.

        That is a split's name, except where several splits share records, as folds do. Those
        records are stored once, under the name of one of `Schema.parts`.
        """
        return self.tally.load().splits

    def parts_by_split(self) -> dict[str, list[str]]:
        """Returns each split that the manifest will list, with its keys in `splits`."""
        schema = self.schema.load()
        parts: dict[str, list[str]] = {}
        for part in self.splits:
            for split in schema.splits_of(part):
                parts.setdefault(split, []).append(part)
        return dict(sorted(parts.items()))

    def parts_of(self, splits: Iterable[str]) -> list[str]:
        """Returns the keys in `splits` that hold the records of these splits, each key once."""
        parts = self.parts_by_split()
        return sorted({part for split in splits for part in parts[split]})

    def classes(self) -> Sequence[str] | None:
        """Returns the class names in label order: the schema's, or else the names that occur."""
        schema = self.schema.load()
        if schema.classes is not None or not schema.labels_are_names:
            return schema.classes
        if not any(map(schema.label, schema.groups)):
            return None
        found = {name for split in self.splits.values() for name in split.labels}
        new_names = sorted(found - {*schema.first_classes})
        if schema.numbered_classes and all(name.isdecimal() for name in found):
            new_names.sort(key=lambda name: (len(name.lstrip("0")), name.lstrip("0")))
        return [*schema.first_classes, *new_names]

    def features(self, split: str) -> dict[str, Feature]:
        """Returns the features of a key of `splits`, the extra ones included."""
        return self.schema.load().features(split) | self.splits[split].extra

    def staged_features(self, split: str) -> dict[str, Feature]:
        """Like `features`, but a label is a string while the classes are still to be numbered."""
        return self.schema.load().staged_features(split) | self.splits[split].extra
