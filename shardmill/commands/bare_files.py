"""Describes bare TFRecord files for `shardmill info`.

Such files have no manifest, so their features are inferred from their first records.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from shardmill import storage
from shardmill.commands.display import number_text, size_text, table
from shardmill.format import protos
from shardmill.format.inference import SAMPLE_BYTES, SAMPLE_RECORDS, FeatureSummary
from shardmill.format.records import iter_records

_SAMPLE_STEPS = 8  # of each feature list


def describe_files(files: Sequence[str]) -> dict[str, Any]:
    """Returns the summary that `info --json` prints for bare files.

    Every record is counted, but the features are inferred from the first records only.
    """
    features: dict[str, FeatureSummary] = {}
    lists: dict[str, FeatureSummary] = {}
    count = sampled = sampled_bytes = parsed = 0
    for record in (record for path in files for record in iter_records(path)):
        count += 1
        if sampled < SAMPLE_RECORDS and sampled_bytes < SAMPLE_BYTES:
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
    data: bytes, features: dict[str, FeatureSummary], lists: dict[str, FeatureSummary]
) -> bool:
    """Adds a serialized record to the summaries, and tells whether it had any feature."""
    context, encoded = protos.parse_record(data)
    for name, values in context.items():
        seen = features.setdefault(name, FeatureSummary())
        seen.records += 1
        seen.add(values)
    for name, feature_list in encoded.items():
        steps = protos.parse_feature_list(feature_list)
        seen = lists.setdefault(name, FeatureSummary())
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
