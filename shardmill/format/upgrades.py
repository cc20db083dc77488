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

FORMAT_VERSION = 2


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a manifest's content with all keys of the current format. `stored` is not changed.

    The keys are filled in whatever the version says. A job that finds only moved files rewrites a
    manifest of format 1 as format 2, and has no way to add its runs or its baseline.
    """
    absent: dict[str, Any] = {
        "checksum": None,
        "run_id": None,
        "job_code": None,
        "job_modules": None,
        "contents": {"files": None, "members": [], "fingerprints": []},
        "baseline": None,
        "warnings": None,
    }
    if stored["format_version"] == 1:
        absent["checksum"] = checksum_of(stored)
    if "runs" not in stored:
        absent["runs"] = [_single_run(stored)]
    return absent | stored | {"transform": {"outputs": {}} | stored["transform"]}


def checksum_of(content: Mapping[str, Any]) -> str:
    """Returns the checksum of a manifest's values. Reformatting the file does not change it."""
    rest = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def serialize(content: Mapping[str, Any]) -> bytes:
    """Returns the bytes of a manifest in the current format, with its checksum."""
    entries = json.loads(json.dumps({**content, "format_version": FORMAT_VERSION}, allow_nan=False))
    entries["checksum"] = checksum_of(entries)
    entries["inputs"] = entries.pop("inputs")  # the longest entry goes last
    return json.dumps(entries, indent=1).encode()


def serialize_in_own_format(content: Mapping[str, Any], run_id: str | None) -> bytes:
    """Returns the bytes of an edited manifest, in the format that it was stored in.

    This is for a command that has no input, and so cannot fill in what an old format lacks.

    Args:
        content: `Manifest.json`, with the command's changes.
        run_id: The id of the command, or None to keep the manifest's.
    """
    if content["format_version"] == 1:
        return json.dumps(content, indent=1).encode()
    return serialize({**content, "run_id": run_id or content["run_id"]})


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
