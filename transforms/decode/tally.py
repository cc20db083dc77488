"""The counts and staged runs of one unit, or of many added up.

They are data in the pipeline, not metrics, so a bundle that runs twice still counts once.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from schemas.errors import JobError
from shardmill.format.features import Feature, features_from_json, features_to_json
from transforms.shuffle.runs import Run

EXAMPLES = 20  # the rejects and unused members that are kept to be shown


@dataclasses.dataclass
class SplitTally:
    runs: list[Run] = dataclasses.field(default_factory=list)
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


@dataclasses.dataclass
class Tally:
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

    def to_json(self) -> dict[str, Any]:
        splits = {
            name: [
                s.runs,
                [[*s.buckets], [*s.buckets.values()]],
                s.labels,
                features_to_json(s.extra),
            ]
            for name, s in sorted(self.splits.items())
        }
        return vars(self) | {"splits": splits}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Tally":
        splits = {
            name: SplitTally(
                sorted(Run(*run) for run in runs),
                Counter(dict(zip(*buckets))),
                Counter(labels),
                features_from_json(dict(sorted(extra.items()))),
            )
            for name, (runs, buckets, labels, extra) in entry["splits"].items()
        }
        counters = {key: Counter(entry[key]) for key in ("skipped", "rejected", "notes")}
        return cls(**{**entry, **counters, "splits": splits})


def _place(reject: Mapping[str, Any]) -> tuple[str, str, int]:
    return reject["file"], reject["member"] or "", reject["record"]
