"""What bare TFRecord files hold, going by their records."""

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


@dataclasses.dataclass
class _FeatureSummary:
    records: int = 0
    dtypes: set[str] = dataclasses.field(default_factory=set)
    ranges: dict[str, list[Any]] = dataclasses.field(default_factory=dict)  # lowest and highest
    not_finite: int = 0

    def note(self, what: str, *numbers: Any) -> None:
        known = [*self.ranges.get(what, ()), *numbers]
        self.ranges[what] = [min(known), max(known)]

    def add(self, values: protos.Values) -> None:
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
    """Counts every record, and infers the features from the first ones."""
    features: dict[str, _FeatureSummary] = {}
    lists: dict[str, _FeatureSummary] = {}
    count = sampled = sampled_bytes = parsed = 0
    for record in (record for path in files for record in iter_records(path)):
        count += 1
        if sampled < _SAMPLE_RECORDS and sampled_bytes < _SAMPLE_BYTES:
            sampled, sampled_bytes = sampled + 1, sampled_bytes + len(record.data)
            with contextlib.suppress(ValueError):  # a TFRecord file may hold anything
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
    context, encoded = protos.parse_record(data)
    for name, values in context.items():
        seen = features.setdefault(name, _FeatureSummary())
        seen.records += 1
        seen.add(values)
    for name, steps in ((name, protos.parse_feature_list(e)) for name, e in encoded.items()):
        seen = lists.setdefault(name, _FeatureSummary())
        seen.records += 1
        seen.note("steps", len(steps))
        for values in steps[:8]:
            seen.add(values)
    return bool(context or encoded)


def files_text(summary: dict[str, Any]) -> str:
    def span(entry: dict[str, Any], key: str) -> str:
        ends = [str(n) if isinstance(n, int) else number_text(n) for n in entry.get(key, ())]
        return " to ".join(dict.fromkeys(ends))

    rows = [
        (
            name,
            entry["dtype"] or "empty",
            *(span(entry, key) for key in ("steps", "length", "bytes")),
            span(entry, "range")
            + (f", {entry['not_finite']} not finite" if entry["not_finite"] else ""),
            entry["records"],
        )
        for name, entry in (*summary["features"].items(), *summary["feature_lists"].items())
    ]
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
