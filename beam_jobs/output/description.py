"""A finished run as the content of a manifest."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from schemas.errors import JobError
from shardmill.format.features import Feature, features_to_json
from shardmill.format.manifest import FORMAT_VERSION, Manifest, checksum_of
from transforms.write.written import Written


def describe(
    written: Written, made_from: dict[str, Any], earlier: Manifest | None, **files: Any
) -> dict[str, Any]:
    """
    Args:
        made_from: The entries that are known before any record is read.
        earlier: The data set that the run appends to.
        files: The entries `rejected`, `transform`, `contents` and `inputs`.
    """
    schema, classes = written.decoded.schema.load(), written.decoded.classes()
    splits = _splits(written, earlier)
    labels = [int(label) + 1 for split in splits.values() for label in split["label_counts"]]
    known = [schema.num_classes, *labels]
    if earlier:
        known.append(earlier["num_classes"] or 0)
    return {
        "format_version": FORMAT_VERSION,
        **made_from,
        "splits": splits,
        "statistics": written.analysis.statistics.load().features,
        "classes": classes,
        "class_ids": schema.class_ids,
        "num_classes": len(classes) if classes else max(known) or None,
        "counts": _counts(written, earlier),
        **files,
        "schema": dataclasses.replace(
            schema, classes=None, class_ids=None, first_classes=()
        ).to_json(),
    }


def manifest_bytes(content: Mapping[str, Any]) -> bytes:
    """In this release's format, with the checksum."""
    entries = json.loads(json.dumps({**content, "format_version": FORMAT_VERSION}, allow_nan=False))
    entries["checksum"] = checksum_of(entries)
    entries["inputs"] = entries.pop("inputs")  # the longest goes last
    return json.dumps(entries, indent=1).encode()


def _splits(written: Written, earlier: Manifest | None) -> dict[str, Any]:
    decoded, classes = written.decoded, written.decoded.classes()
    normalization = written.analysis.statistics.load().normalization
    splits = dict(earlier["splits"]) if earlier else {}
    shards = {name: list(split["shards"]) for name, split in splits.items()}
    for receipt in written.receipts.load():
        keys = ("path", "num_records", "num_bytes", "sha256")
        shards.setdefault(receipt.split, []).append({key: getattr(receipt, key) for key in keys})
    for name, tally in decoded.splits.items():
        features = features_to_json(
            {n: _as_stored(f, normalization) for n, f in decoded.features(name).items() if f.stored}
        )
        before = splits.get(name, {"features": {}, "label_counts": {}})
        for key, entry in before["features"].items():
            if features.setdefault(key, entry) != entry:
                raise JobError(f"{name}: the new records' {key} is unlike the data set's.")
        labels = tally.labels
        if decoded.schema.load().classes is None and classes:
            indices = {class_name: str(index) for index, class_name in enumerate(classes)}
            labels = Counter({indices[class_name]: count for class_name, count in labels.items()})
        labels = labels + Counter(before["label_counts"])
        splits[name] = {
            "num_records": sum(shard["num_records"] for shard in shards[name]),
            "features": features,
            "shards": shards[name],
            "label_counts": {label: labels[label] for label in sorted(labels, key=int)},
        }
    return dict(sorted(splits.items()))


def _counts(written: Written, earlier: Manifest | None) -> dict[str, int]:
    counts = written.decoded.tally.load().counts()
    return {key: n + (earlier["counts"][key] if earlier else 0) for key, n in counts.items()}


def _as_stored(feature: Feature, normalization: dict[str, Any]) -> Feature:
    """The feature as the reader meets it: floats are finished, narrow integers are not."""
    if not feature.analyzed:
        return feature
    if feature.encoding != "raw":
        return dataclasses.replace(feature, scale=1.0, offset=0.0)
    factor, shift = (np.array(normalization[feature.name][key]) for key in ("scale", "offset"))
    scale, offset = factor * feature.scale, factor * feature.offset + shift
    return dataclasses.replace(feature, scale=scale.tolist(), offset=offset.tolist())
