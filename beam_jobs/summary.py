"""What a run did, for people and for a scheduler."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from schemas.errors import counted
from shardmill.commands.display import printable, splits_table


@dataclasses.dataclass(frozen=True)
class Summary:
    """
    Attributes:
        status: `written`, `appended`, `unchanged`, `dry_run`, or `submitted` for a template.
        splits: `num_records`, `num_shards` and `num_bytes` of each split of the whole data set.
            A dry run estimates them.
        read, written, skipped, rejected: This run's input records; the first is the others' sum.
        notes: Other counts, such as short videos and unused files.
        outside_range: With statistics from an earlier run: for each feature, the share of the new
            values that lies outside the analyzed range.
        resumed_units: Units that an interrupted run had finished.
        metrics: The job's Beam counters, if the runner reports them.
        warnings: Each with its `code`, `message` and `count`.
        drift: With statistics from an earlier run: a score by feature. Above 1 it is a warning.
        histograms: By title, this run's input records in each bin, such as the clips' durations.
        changed_scaling: After an overwrite: for each feature that the replaced data set scaled
            differently, a phrase that says how.
    """

    status: str
    job: str
    output: str
    splits: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    read: int = 0
    written: int = 0
    skipped: int = 0
    rejected: int = 0
    notes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    outside_range: Mapping[str, float] = dataclasses.field(default_factory=dict)
    resumed_units: int = 0
    metrics: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notices: tuple[str, ...] = ()
    seconds: float = 0.0
    warnings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    drift: Mapping[str, float] = dataclasses.field(default_factory=dict)
    histograms: Mapping[str, Mapping[str, int]] = dataclasses.field(default_factory=dict)
    changed_scaling: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        output = printable(self.output)
        lines = [
            {
                "written": f"Wrote {output} in {self.seconds:.1f} s.",
                "appended": f"Appended to {output} in {self.seconds:.1f} s. It now holds:",
                "unchanged": f"{output} is up to date: inputs and options are unchanged."
                if self.splits
                else f"There is nothing to write to {output} yet.",
                "dry_run": f"Dry run: nothing was written. Estimated for {output}:",
                "submitted": f"The job for {output} is described. It publishes when it has run.",
            }[self.status]
        ]
        if self.splits:
            lines.append(splits_table(self.splits))
        if self.read:
            verb, fate = ("Sampled", "sound") if self.status == "dry_run" else ("Read", "written")
            lines.append(
                f"{verb} {counted(self.read, 'input record')}: {self.written:,} {fate}, "
                f"{self.skipped:,} skipped, {self.rejected:,} rejected."
            )
        lines += [printable(f"  {what}: {count:,}") for what, count in self.notes.items()]
        for title, counts in self.histograms.items():
            bins = ", ".join(f"{name} ({count:,})" for name, count in counts.items())
            lines.append(printable(f"  {title}: {bins}"))
        if self.outside_range:
            shares = (f"{name} {100 * share:.3g}%" for name, share in self.outside_range.items())
            lines.append(printable(f"New values outside the analyzed range: {', '.join(shares)}"))
        if self.drift:
            scores = (f"{name} {score:.2f}" for name, score in self.drift.items())
            lines.append(printable(f"Drift, where above 1 is a warning: {', '.join(scores)}"))
        if self.changed_scaling:
            lines.append("The scaling differs from that of the data set that was replaced:")
            lines += [printable(f"  {name}: {how}") for name, how in self.changed_scaling.items()]
            lines.append(
                "A model that was trained on the old data set does not fit the new values. To keep "
                f"the scaling when you rebuild, add --transform-from {output}."
            )
        return "\n".join(lines)
