"""Brings the manifest of an older format up to the current one, in memory, when it is read.

This is the only module that asks which format a data set has. All other code reads
`Manifest.current`, where every key of the current format is present. What an old format did not
record is None or empty there.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest's content with all keys of the current format. `stored` is not changed.

    The keys are filled in whatever the version says. A job that finds only moved files rewrites a
    manifest of format 1 in the current one, and has no way to add its runs or its baseline.
    """
    absent: dict[str, Any] = {
        "checksum": None,
        "run_id": None,
        "job_code": None,
        "job_modules": None,
        "contents": {"files": None, "members": [], "fingerprints": []},
        "baseline": None,
        "warnings": None,
        "dataset_version": 1,
        "keep_versions": 1,
    }
    if stored["format_version"] == 1:
        absent["checksum"] = checksum_of(stored)
    if "runs" not in stored:
        absent["runs"] = [_single_run(stored)]
    content = absent | stored | {"transform": {"outputs": {}} | stored["transform"]}
    if "history" not in content:
        content["history"] = [_first_version(content)]
    return content


def num_stored_records(content: Mapping[str, Any]) -> int:
    """Returns the number of a manifest's records. A record that splits share counts once."""
    shards = (shard for split in content["splits"].values() for shard in split["shards"])
    return sum({shard["path"]: shard["num_records"] for shard in shards}.values())


def checksum_of(content: Mapping[str, Any]) -> str:
    """Returns the checksum of a manifest's values. Reformatting the file does not change it."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def serialize(content: Mapping[str, Any]) -> bytes:
    """Returns the bytes of a manifest in the current format, with its checksum."""
    entries = {**content, "format_version": FORMAT_VERSION}
    if entries["contents"]["files"]:  # Format 1 has no such list, so its `inputs` must stay.
        entries.pop("inputs", None)
    entries = json.loads(json.dumps(entries, allow_nan=False))
    entries["checksum"] = checksum_of(entries)
    return json.dumps(entries, indent=1).encode()


def is_format_1(stored: Mapping[str, Any]) -> bool:
    """Tells whether release 0.1.0 can still read the data set."""
    return bool(stored["format_version"] == 1)


def _first_version(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the only entry in the history of a data set whose format does not number commits."""
    return {
        "version": 1,
        "time": content["runs"][-1]["time"],
        "action": "append" if content["runs"][1:] else "write",
        "num_records": num_stored_records(content),
        "num_runs": len(content["runs"]),
        "manifest": None,
    }


def _single_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one run's entry for a whole data set, because format 1 does not tell runs apart."""
    splits, labels = {}, Counter[str]()
    for name, split in stored["splits"].items():
        labels.update(split["label_counts"])
        splits[name] = {
            "num_records": split["num_records"],
            "num_shards": len(split["shards"]),
            "label_counts": split["label_counts"],
        }
    return {
        "time": None,
        "counts": stored.get("counts"),
        "splits": splits,
        "label_counts": dict(labels),
        "statistics": {},
        "drift": {},
        "warnings": [],
    }
