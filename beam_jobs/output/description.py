"""Turns the results of a finished run into the content of a manifest."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beam_jobs.review.drift import Sample
from beam_jobs.review.quality_checks import Policy, StoredParts, reviewed, warnings_of
from schemas import float16, step_outputs
from schemas.errors import JobError
from schemas.warnings import DataWarning
from shardmill.format.features import Feature, features_to_json
from shardmill.format.manifest import Manifest
from shardmill.format.upgrades import FORMAT_VERSION
from transforms.analyze.analysis import Analyzed, Statistics

# The manifest's entries of a run's shards, by the folder that they lie in.
ShardEntries = Mapping[str, Sequence[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Review:
    """What the quality checks need to judge a run's records.

    Attributes:
        policy: Which warnings and how much drift keep the run from being published.
        warnings: The warnings that planning found.
        baseline: A summary of the analyzed records, if an earlier run analyzed them.
        has_own_step: Whether the job has a `preprocessing_fn`.
    """

    policy: Policy
    warnings: list[DataWarning]
    baseline: Sample | None
    has_own_step: bool


def describe(
    state: Analyzed,
    shards: ShardEntries,
    entries: dict[str, Any],
    earlier: Manifest | None,
    review: Review,
    dtype: str | None,
) -> dict[str, Any]:
    """Returns the content of the manifest that the data set has after this run.

    Args:
        state: The result of the pipeline.
        shards: The entries of the shards that this run wrote.
        entries: The manifest's entries that say what made the data set and name its other files.
        earlier: The data set that the run appends to, if it appends.
        review: What the new records are judged by.
        dtype: The value of `--dtype`.
    """
    schema, classes = state.schema.load(), state.classes()
    tally = state.tally.load()
    parts = _run_parts(state, shards)
    run: dict[str, Any] = {"counts": tally.counts(), "splits": _run_splits(state, parts)}
    if tally.histograms:
        run["histograms"] = tally.histograms
    if tally.series:
        run["series"] = tally.series_in_order()
    if schema.parts:  # splits share records then, so their counts cannot be added up
        run["num_records"] = sum(part["num_records"] for part in parts.values())
    splits = _splits(state, shards, run["splits"], earlier, dtype)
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
        "statistics": state.transform.statistics.load().features,
        "classes": classes,
        "class_ids": schema.class_ids,
        "num_classes": len(classes) if classes else max(known) or None,
        "counts": counts,
        "schema": dataclasses.replace(
            schema,
            classes=None,
            class_ids=None,
            first_classes=(),
            tables=None,
            deal=schema.deal and schema.deal.without_records(),
        ).to_json(),
    }
    found = [
        *review.warnings,
        *tally.findings.warnings(),
        *state.repeats.load().findings.warnings(),
    ]
    measured, earlier_runs = state.measurements.load(), earlier.runs if earlier else []
    stored = StoredParts(parts, state.parts_of(state.analyzed_splits))
    return reviewed(
        content, run, stored, measured, found, review.baseline, earlier_runs, review.has_own_step
    )


def _before(earlier: Manifest) -> dict[str, Any]:
    """Returns the entries of the earlier version that cannot be worked out by subtraction."""
    kept = {key: earlier[key] for key in ("options", "versions", "num_classes", "rejected")}
    return kept | {
        "features": {name: list(split.features) for name, split in earlier.splits.items()},
        "warnings": [vars(warning) for warning in warnings_of(earlier.json)],
    }


def _run_splits(state: Analyzed, parts: Mapping[str, Any]) -> dict[str, Any]:
    splits = {}
    for name, own in state.parts_by_split().items():
        labels = sum((Counter(parts[part]["label_counts"]) for part in own), Counter[str]())
        splits[name] = {
            "num_records": sum(parts[part]["num_records"] for part in own),
            "num_shards": sum(parts[part]["num_shards"] for part in own),
            "label_counts": in_label_order(labels),
        }
    return splits


def _run_parts(state: Analyzed, shards: ShardEntries) -> dict[str, Any]:
    """Returns this run's counts for each folder of shards, so that each record counts once."""
    classes = state.classes()
    indices = {name: str(index) for index, name in enumerate(classes or ())}
    splits = {}
    for name, tally in state.splits.items():
        labels: Mapping[str, int] = tally.labels
        if state.schema.load().classes is None and classes:
            labels = {indices[class_name]: count for class_name, count in labels.items()}
        splits[name] = {
            "num_records": tally.num_records,
            "num_shards": len(shards[name]),
            "label_counts": in_label_order(labels),
        }
    return splits


def _splits(
    state: Analyzed,
    new_shards: ShardEntries,
    added: dict[str, Any],
    earlier: Manifest | None,
    dtype: str | None,
) -> dict[str, Any]:
    """Returns the manifest's entry `splits`: the earlier shards, followed by this run's."""
    statistics = state.transform.statistics.load()
    splits = dict(earlier["splits"]) if earlier else {}
    shards = {name: list(split["shards"]) for name, split in splits.items()}
    schema, parts = state.schema.load(), state.parts_by_split()
    for part, shard in interleaved(new_shards):
        for name in schema.splits_of(part):
            shards.setdefault(name, []).append(shard)
    for name, own in added.items():
        declared = step_outputs.finished(state.features(parts[name][0]), statistics.step_outputs())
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


def interleaved(shards: ShardEntries) -> list[tuple[str, dict[str, Any]]]:
    """Spreads each part's shards evenly over one list, so that reading it mixes the parts."""
    placed = [
        ((number + 0.5) / len(entries), entry["path"], part, entry)
        for part, entries in shards.items()
        for number, entry in enumerate(entries)
    ]
    return [(part, entry) for _, _, part, entry in sorted(placed, key=lambda item: item[:2])]


def in_label_order(counts: Mapping[str, int]) -> dict[str, int]:
    """Sorts counts by their keys, which are label numbers written as text."""
    return {label: counts[label] for label in sorted(counts, key=int)}


def _as_stored(feature: Feature, statistics: Statistics) -> Feature:
    """Returns the feature as the manifest declares it to the readers.

    Floats are scaled before they are stored. Narrow integers are stored as they are, so their
    feature carries the scale and the offset that a reader must apply.
    """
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
