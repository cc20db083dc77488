"""The summary of a run, as text for people and as JSON for a scheduler."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from schemas.errors import counted
from shardmill.commands.display import printable, splits_table

_SERIES_SHOWN = 20


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a run did. `str(summary)` is the text that the command prints.

        summary = beam_jobs.run("har", input="har.tar.gz", output="out/har")
        print(summary.status, summary.splits["train"]["num_records"])

    Attributes:
        status: One of `written`, `appended`, `unchanged`, `dry_run`, and `submitted` for a Dataflow
            template.
        job: The name of the job.
        output: The folder of the data set.
        splits: The `num_records`, `num_shards` and `num_bytes` of each split of the whole data set.
            A dry run estimates them.
        read: How many input records this run read. It is the sum of the next three.
        written: How many of them went into the data set.
        skipped: How many of them an option left out on purpose.
        rejected: How many of them were bad.
        notes: Other counts, such as those of short videos and of unused files.
        outside_range: For each feature, the share of the new values that lie outside the range
            that was analyzed. It is empty unless the statistics come from an earlier run.
        resumed_units: How many units of work an interrupted run had already finished.
        metrics: The job's Beam counters, if the runner reports them.
        notices: The remarks that the run printed.
        seconds: How long the run took.
        warnings: The `code`, `message` and `count` of each warning.
        drift: For each feature, how far the new records are from the analyzed records. A score
            above 1 is a warning. It is empty unless the statistics come from an earlier run.
        histograms: For each title, such as the clips' durations, the input records in each bin.
        changed_scaling: After an overwrite, a phrase for each feature that is now scaled
            differently, which says how.
        series: For `sensors`, a description of each series that the run read. It has the `group`,
            the name `series`, the `split`, the numbers of `rows` and `windows`, the times
            `start_ns` and `end_ns`, and `rates`, which has each sensor's measured rate in Hz. A
            series that no column names also has the `digests` of its logs.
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
    series: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        """Returns the summary as the plain dict that `--json` prints."""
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
        lines += map(printable, _series_lines(self.series))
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
                "A model that was trained on the old data set does not fit the new values. To "
                f"keep the new scaling through later rebuilds, add --transform-from {output}."
            )
        return "\n".join(lines)


def _series_lines(series: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yields the measured rates of the first series, and the range of the rates of the others."""
    if series:
        yield f"Measured rates of {len(series):,} series:"
    for entry in series[:_SERIES_SHOWN]:
        name = "/".join(filter(None, [entry.get("group"), entry.get("series")]))
        rates = [f"{sensor} {rate:.4g} Hz" for sensor, rate in entry.get("rates", {}).items()]
        windows = counted(entry.get("windows", 0), "window")
        yield f"  {name}: {', '.join(rates) or 'no rate'}; {windows}"
    if others := series[_SERIES_SHOWN:]:
        by_sensor: dict[str, list[float]] = {}
        for entry in others:
            for sensor, rate in entry.get("rates", {}).items():
                by_sensor.setdefault(sensor, []).append(rate)
        ranges = [f"{name} {min(own):.4g} to {max(own):.4g} Hz" for name, own in by_sensor.items()]
        yield f"  {len(others):,} more, which --json lists: {', '.join(ranges) or 'no rate'}"
