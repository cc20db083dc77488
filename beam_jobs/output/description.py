"""A finished run as the content of a manifest."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.review.drift import Sample
from beam_jobs.review.quality_checks import Policy, StoredParts, reviewed
from schemas import float16, step_outputs
from schemas.errors import JobError
from schemas.warnings import DataWarning
from shardmill.format.features import Feature, features_to_json
from shardmill.format.manifest import FORMAT_VERSION, Manifest, checksum_of
from transforms.analyze.analysis import Statistics
from transforms.write.written import Outcome, Receipt, Written


@dataclasses.dataclass(frozen=True)
class Review:
    """What a run's records are judged by.

    Attributes:
        warnings: From planning.
        baseline: The analyzed records, if they are another run's.
        has_own_step: The job has a `preprocessing_fn`.
    """

    policy: Policy
    warnings: list[DataWarning]
    baseline: Sample | None
    has_own_step: bool


def describe(
    outcome: Outcome,
    entries: dict[str, Any],
    earlier: Manifest | None,
    review: Review,
    dtype: str | None,
) -> dict[str, Any]:
    """
    Args:
        entries: Those that say what made the data set, and those that name its other files.
        earlier: The data set that the run appends to.
    """
    written = outcome.written
    schema, classes = written.decoded.schema.load(), written.decoded.classes()
    tally = written.decoded.tally.load()
    parts = _run_parts(written)
    run: dict[str, Any] = {"counts": tally.counts(), "splits": _run_splits(written, parts)}
    if tally.histograms:
        run["histograms"] = tally.histograms
    if schema.parts:  # the splits' counts add up to more
        run["num_records"] = sum(part["num_records"] for part in parts.values())
    splits = _splits(written, run["splits"], earlier, dtype)
    labels = [int(label) + 1 for split in splits.values() for label in split["label_counts"]]
    known = [schema.num_classes, *labels]
    counts = tally.counts()
    if earlier:
        known.append(earlier["num_classes"] or 0)
        counts = {key: count + earlier["counts"][key] for key, count in counts.items()}
        run["before"] = _before(earlier)
    content = {
        "format_version": FORMAT_VERSION,
        **entries,
        "splits": splits,
        "statistics": written.analysis.statistics.load().features,
        "classes": classes,
        "class_ids": schema.class_ids,
        "num_classes": len(classes) if classes else max(known) or None,
        "counts": counts,
        "schema": dataclasses.replace(
            schema, classes=None, class_ids=None, first_classes=(), tables=None
        ).to_json(),
    }
    found = [
        *review.warnings,
        *tally.findings.warnings(),
        *outcome.repeats.load().findings.warnings(),
    ]
    measured, earlier_runs = written.analysis.measured.load(), earlier.runs if earlier else []
    stored = StoredParts(parts, written.decoded.parts_of(written.analysis.splits))
    return reviewed(
        content, run, stored, measured, found, review.baseline, earlier_runs, review.has_own_step
    )


def _before(earlier: Manifest) -> dict[str, Any]:
    """What `rollback` cannot work out from the run's own entry."""
    kept = {key: earlier[key] for key in ("options", "versions", "num_classes", "rejected")}
    return kept | {
        "features": {name: list(split.features) for name, split in earlier.splits.items()}
    }


def manifest_bytes(content: Mapping[str, Any]) -> bytes:
    """In this release's format, with the checksum."""
    entries = json.loads(json.dumps({**content, "format_version": FORMAT_VERSION}, allow_nan=False))
    entries["checksum"] = checksum_of(entries)
    entries["inputs"] = entries.pop("inputs")  # the longest goes last
    return json.dumps(entries, indent=1).encode()


def _run_splits(written: Written, parts: Mapping[str, Any]) -> dict[str, Any]:
    splits = {}
    for name, own in written.decoded.parts_by_split().items():
        labels = sum((Counter(parts[part]["label_counts"]) for part in own), Counter[str]())
        splits[name] = {
            "num_records": sum(parts[part]["num_records"] for part in own),
            "num_shards": sum(parts[part]["num_shards"] for part in own),
            "label_counts": in_label_order(labels),
        }
    return splits


def _run_parts(written: Written) -> dict[str, Any]:
    """The counts as the records are stored, where each counts once."""
    decoded, classes = written.decoded, written.decoded.classes()
    num_shards = Counter(receipt.split for receipt in written.receipts.load())
    indices = {name: str(index) for index, name in enumerate(classes or ())}
    splits = {}
    for name, tally in decoded.splits.items():
        labels: Mapping[str, int] = tally.labels
        if decoded.schema.load().classes is None and classes:
            labels = {indices[class_name]: count for class_name, count in labels.items()}
        splits[name] = {
            "num_records": tally.num_records,
            "num_shards": num_shards[name],
            "label_counts": in_label_order(labels),
        }
    return splits


def _splits(
    written: Written, added: dict[str, Any], earlier: Manifest | None, dtype: str | None
) -> dict[str, Any]:
    statistics = written.analysis.statistics.load()
    splits = dict(earlier["splits"]) if earlier else {}
    shards = {name: list(split["shards"]) for name, split in splits.items()}
    schema, parts = written.decoded.schema.load(), written.decoded.parts_by_split()
    for receipt in _interleaved(written.receipts.load()):
        keys = ("path", "num_records", "num_bytes", "sha256")
        shard = {key: getattr(receipt, key) for key in keys} | {"index": receipt.index._asdict()}
        for name in schema.splits_of(receipt.split):
            shards.setdefault(name, []).append(shard)
    for name, own in added.items():
        declared = step_outputs.finished(
            written.decoded.features(parts[name][0]), statistics.made()
        )
        stored = {n: _as_stored(f, statistics) for n, f in declared.items() if f.stored}
        features = features_to_json(float16.as_stored(stored, dtype))
        before = splits.get(name, {"features": {}, "label_counts": {}})
        for key, entry in before["features"].items():
            if features.setdefault(key, entry) != entry:
                raise JobError(f"{name}: the new records' {key} is unlike the data set's.")
        labels = Counter(own["label_counts"]) + Counter(before["label_counts"])
        splits[name] = {
            "num_records": sum(shard["num_records"] for shard in shards[name]),
            "features": features,
            "shards": shards[name],
            "label_counts": in_label_order(labels),
        }
    return dict(sorted(splits.items()))


def _interleaved(receipts: Sequence[Receipt]) -> list[Receipt]:
    """Each part's shards spread evenly over the list, so that reading in order mixes the parts."""
    totals = Counter(receipt.split for receipt in receipts)
    seen: Counter[str] = Counter()
    places = {}
    for receipt in receipts:
        places[receipt.path] = (seen[receipt.split] + 0.5) / totals[receipt.split]
        seen[receipt.split] += 1
    return sorted(receipts, key=lambda receipt: places[receipt.path])


def in_label_order(counts: Mapping[str, int]) -> dict[str, int]:
    return {label: counts[label] for label in sorted(counts, key=int)}


def _as_stored(feature: Feature, statistics: Statistics) -> Feature:
    """The feature as the reader meets it: floats are finished, narrow integers are not."""
    if not feature.analyzed or feature.name in statistics.outputs:
        return feature
    if feature.encoding != "raw":
        return dataclasses.replace(feature, scale=1.0, offset=0.0)
    line = statistics.normalization[feature.name]
    factor, shift = np.array(line["scale"]), np.array(line["offset"])
    low, high = line.get("clip", (None, None))
    scale, offset = factor * feature.scale, factor * feature.offset + shift
    return dataclasses.replace(
        feature, scale=scale.tolist(), offset=offset.tolist(), clip_low=low, clip_high=high
    )
