"""Describes bare TFRecord files for `shardmill info`.

Such files have no manifest, so their features are inferred from their first records.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.commands.display import number_text, size_text, table
from shardmill.format import protos
from shardmill.format.records import iter_records

_SAMPLE_RECORDS = 1000
_SAMPLE_BYTES = 32 << 20
_SAMPLE_STEPS = 8  # of each feature list


@dataclasses.dataclass
class _FeatureSummary:
    """What the sampled records show of one feature or feature list.

    Attributes:
        records: The number of sampled records that have the feature.
        dtypes: The types that its values have had.
        ranges: The lowest and the highest of each measure. `length` is the number of values,
            `bytes` the size of a string, `range` the values themselves, and `steps` the length of a
            feature list.
        not_finite: The number of values that are NaN or infinite.
    """

    records: int = 0
    dtypes: set[str] = dataclasses.field(default_factory=set)
    ranges: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    not_finite: int = 0

    def note(self, measure: str, *numbers: Any) -> None:
        """Widens the range of `measure` so that it includes `numbers`."""
        known = [*self.ranges.get(measure, ()), *numbers]
        self.ranges[measure] = [min(known), max(known)]

    def add(self, values: protos.Values) -> None:
        """Takes in the values of one record, or of one step of a feature list."""
        self.note("length", 0 if values is None else len(values))
        if values is None:
            return
        self.dtypes.add(protos.kind_of(values) or "")
        if isinstance(values, list):
            if values:
                self.note("bytes", *map(len, values))
            return
        finite = values[np.isfinite(values)]
        self.not_finite += len(values) - len(finite)
        if len(finite):
            self.note("range", finite.min().item(), finite.max().item())

    def to_json(self) -> dict[str, Any]:
        dtype = "/".join(sorted(self.dtypes)) or None
        return {
            "dtype": dtype,
            "records": self.records,
            **self.ranges,
            "not_finite": self.not_finite,
        }


def describe_files(files: Sequence[str]) -> dict[str, Any]:
    """Returns the summary that `info --json` prints for bare files.

    Every record is counted, but the features are inferred from the first records only.
    """
    features: dict[str, _FeatureSummary] = {}
    lists: dict[str, _FeatureSummary] = {}
    count = sampled = sampled_bytes = parsed = 0
    for record in (record for path in files for record in iter_records(path)):
        count += 1
        if sampled < _SAMPLE_RECORDS and sampled_bytes < _SAMPLE_BYTES:
            sampled, sampled_bytes = sampled + 1, sampled_bytes + len(record.data)
            with contextlib.suppress(ValueError):  # A record need not be an Example.
                parsed += _add_record(record.data, features, lists)
    return {
        "num_files": len(files),
        "num_records": count,
        "num_bytes": sum(map(storage.size, files)),
        "record_type": "SequenceExample" if lists else "Example" if parsed else "bytes",
        "sampled_records": sampled,
        "features": {name: seen.to_json() for name, seen in sorted(features.items())},
        "feature_lists": {name: seen.to_json() for name, seen in sorted(lists.items())},
    }


def _add_record(
    data: bytes, features: dict[str, _FeatureSummary], lists: dict[str, _FeatureSummary]
) -> bool:
    """Adds a serialized record to the summaries, and tells whether it had any feature."""
    context, encoded = protos.parse_record(data)
    for name, values in context.items():
        seen = features.setdefault(name, _FeatureSummary())
        seen.records += 1
        seen.add(values)
    for name, feature_list in encoded.items():
        steps = protos.parse_feature_list(feature_list)
        seen = lists.setdefault(name, _FeatureSummary())
        seen.records += 1
        seen.note("steps", len(steps))
        for values in steps[:_SAMPLE_STEPS]:
            seen.add(values)
    return bool(context or encoded)


def files_text(summary: dict[str, Any]) -> str:
    """Returns the result of `describe_files` as text for a terminal."""

    def span(entry: dict[str, Any], key: str) -> str:
        ends = [str(n) if isinstance(n, int) else number_text(n) for n in entry.get(key, ())]
        return " to ".join(dict.fromkeys(ends))

    rows = []
    for name, entry in (*summary["features"].items(), *summary["feature_lists"].items()):
        sizes = [span(entry, key) for key in ("steps", "length", "bytes")]
        value_range = span(entry, "range")
        if entry["not_finite"]:
            value_range += f", {entry['not_finite']} not finite"
        rows.append((name, entry["dtype"] or "empty", *sizes, value_range, entry["records"]))
    text = (
        f"Files: {summary['num_files']:,}, {size_text(summary['num_bytes'])}. "
        f"Records: {summary['num_records']:,}, of the type {summary['record_type']}."
    )
    if rows:
        titles = ["feature", "dtype", "steps", "values", "bytes each", "range", ">records"]
        text += (
            f"\n\nInferred from the first {summary['sampled_records']:,}:\n{table(titles, rows)}"
        )
    return text
