"""Data sets of many runs or splits, written without a pipeline."""

import json

import numpy as np

from shardmill.format.features import Feature, features_to_json
from tests import inputs

FEATURES = {
    "acc": Feature("acc", shape=(8, 3), axes=("time", "channel"), channels=("x", "y", "<z>")),
    "label": Feature("label", "int64", label=True),
}
WARNING = {"code": "constant", "message": "<b>acc</b> is 0\x1b[2J", "count": 1}


def statistics_of(values):
    keys = {"min": np.min, "max": np.max, "mean": np.mean, "std": np.std}
    rows = values.reshape(-1, 3)
    channels = {key: f(rows, axis=0).tolist() for key, f in keys.items()}
    overall = {key: float(f(values)) for key, f in keys.items()}
    return overall | {"count": values.size, "per_channel": channels | {"count": [len(rows)] * 3}}


def write_nights(folder, names, nights=1, dead=None, records=6):
    """Each night adds a shard to each split. The night numbered `dead` is all zeros."""
    random, runs = np.random.default_rng(0), []
    splits = {
        name: {
            "num_records": nights * records,
            "features": features_to_json(FEATURES),
            "shards": [],
            "label_counts": {"0": 0, "1": 0},
        }
        for name in names
    }
    folder.mkdir(parents=True)
    for night in range(1, nights + 1):
        is_dead = night == dead
        values = np.zeros((records, 8, 3)) if is_dead else random.normal(5, 1, (records, 8, 3))
        labels = [1 if is_dead else n % 2 for n in range(records)]
        counts = {str(label): labels.count(label) for label in set(labels)}
        examples = [
            inputs.example({"acc": acc.ravel().tolist(), "label": [label]})
            for acc, label in zip(values, labels)
        ]
        for index, split in enumerate(splits.values()):
            path = inputs.write_records(folder / f"{index}-{night}.tfrecord", examples)
            sizes = {"num_records": records, "num_bytes": path.stat().st_size}
            split["shards"].append({"path": path.name, "sha256": "", **sizes})
            for label, count in counts.items():
                split["label_counts"][label] += count
        added = {"num_records": records, "num_shards": 1, "label_counts": counts}
        runs.append(
            {
                "time": "2026-01-01T02:00:00+00:00",
                "splits": dict.fromkeys(names, added),
                "label_counts": {label: n * len(names) for label, n in counts.items()},
                "statistics": {"acc": statistics_of(values)},
                "drift": {"acc": 1000.0 if is_dead else 0.2} if runs else {},
                "warnings": [WARNING] if is_dead else [],
            }
        )
    content = {
        "format_version": 2,
        "job": "nights",
        "options": {"normalize": "none", "per_channel": False, "compression": "none"},
        "inputs": [],
        "splits": splits,
        "statistics": runs[0]["statistics"],
        "classes": ["sit", "walk"],
        "counts": {"written": nights * records * len(names)},
        "rejected": {"count": 0, "path": None},
        "transform": {"path": "transform", "files": {}, "analyzed_splits": names[:1]},
        "runs": runs,
        "warnings": [WARNING] if dead else [],
    }
    (folder / "manifest.json").write_text(json.dumps(content))
    return folder


def edited(folder, target, **entries):
    """A folder with only a manifest: that of `folder`, with other entries."""
    target.mkdir()
    content = json.loads((folder / "manifest.json").read_text())
    (target / "manifest.json").write_text(json.dumps(content | entries))
    return target
