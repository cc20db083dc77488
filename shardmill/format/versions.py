"""The history of a data set: which earlier versions can be read, and how.

A version that was only appended to is worked out from a later manifest, by taking runs off. So
each entry of the history names the manifest that it is worked out from, and says how many of that
manifest's runs it has. The functions here work on the content of manifests, and open no file.
"""

import datetime
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.format.upgrades import checksum_of, num_stored_records

_Content = Mapping[str, Any]

# These commits leave the records of the runs that remain as they are, and in the same order.
_KEEP_RECORDS = ("append", "relist", "index", "keep", "rollback")
# The last sentence of a warning about drift, in today's words and in those of release 0.2.0.
_ROLLBACK_ADVICE = re.compile(
    r" (If this run was an append, )?`shardmill rollback` undoes (it|an append)\.$"
)


def is_worked_out_after(entry: _Content, action: str, num_runs: int) -> bool:
    """Tells whether the manifest of a new commit will do to work out the version of `entry`."""
    return not entry["manifest"] and action in _KEEP_RECORDS and entry["num_runs"] <= num_runs


def next_history(
    previous: _Content | None,
    content: _Content,
    action: str,
    replaced: _Content | None,
    purge: bool,
) -> dict[str, Any]:
    """Returns the entries `dataset_version`, `keep_versions` and `history` of a new commit.

    Args:
        previous: The manifest that the commit replaces, with all keys of the current format.
        content: The new manifest. If it has no `keep_versions`, that of `previous` holds.
        action: What the commit does, such as `append`.
        replaced: The entry of the file that `previous` is kept in, or None if it is not kept.
        purge: Whether all earlier versions go.
    """
    number = previous["dataset_version"] + 1 if previous else 1
    keep = keep_versions(previous, content)
    num_runs = len(content["runs"])
    history = []
    for entry in previous["history"] if previous and not purge else ():
        if is_worked_out_after(entry, action, num_runs):
            history.append(entry)
        elif (file := entry["manifest"] or replaced) and file["version"] > number - keep:
            history.append(entry | {"manifest": file})
    history.append(
        {
            "version": number,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "action": action,
            "num_records": num_stored_records(content),
            "num_runs": num_runs,
            "manifest": None,
        }
    )
    return {"dataset_version": number, "keep_versions": keep, "history": history}


def keep_versions(previous: _Content | None, content: _Content) -> int:
    """Returns how many versions a commit keeps: as many as it asks for, or else as before."""
    return int(content.get("keep_versions") or (previous["keep_versions"] if previous else 1))


def kept_manifests(content: _Content) -> list[dict[str, Any]]:
    """Returns the entry of each file that holds an earlier manifest."""
    files = (entry["manifest"] for entry in content["history"] if entry["manifest"])
    return list({file["path"]: file for file in files}.values())


def numbers_text(history: Sequence[_Content]) -> str:
    """Returns the numbers of the versions with ranges, such as `1 to 4, 7`."""
    numbers = {entry["version"] for entry in history}
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = zip(firsts, lasts, strict=True)
    return ", ".join(f"{first} to {last}" if first < last else str(first) for first, last in ranges)


def worked_out(later: _Content, entry: _Content, history: Sequence[_Content]) -> dict[str, Any]:
    """Returns the manifest of the version of `entry`, from a manifest that has only been added to.

    The lists of inputs and of rejected records stay the later ones, which include this version's.
    """
    content = dict(later)
    while len(content["runs"]) > entry["num_runs"]:
        content = without_last_run(content)
    if content["rejected"]["path"]:
        counts = {key: content["rejected"][key] for key in ("count", "reasons")}
        content["rejected"] = later["rejected"] | counts
    if len(content["runs"]) < len(later["runs"]):
        content["warnings"] = all_warnings(content["warnings"], content["runs"])
    content |= {
        "run_id": None,
        "dataset_version": entry["version"],
        "history": [other for other in history if other["version"] <= entry["version"]],
    }
    return content | {"checksum": checksum_of(content)}


def without_last_run(content: _Content) -> dict[str, Any]:
    """Returns a manifest's content with the last run's shards and counts taken out.

    That run's shards must be the last of each split. The entry `warnings` is left to the caller.
    """
    *runs, last = content["runs"]
    before = dict(last["before"])
    splits = {}
    for name, features in before.pop("features").items():
        if not (split := content["splits"].get(name)):  # `remove` has taken all of its records
            continue
        added = last["splits"].get(name, {"num_records": 0, "num_shards": 0, "label_counts": {}})
        splits[name] = {
            "num_records": split["num_records"] - added["num_records"],
            "features": {feature: split["features"][feature] for feature in features},
            "shards": split["shards"][: len(split["shards"]) - added["num_shards"]],
            "label_counts": dict(Counter(split["label_counts"]) - Counter(added["label_counts"])),
        }
    counts = {key: count - last["counts"][key] for key, count in content["counts"].items()}
    contents = content["contents"] | {
        kind: [entry for entry in content["contents"][kind] if entry["run"] < len(runs)]
        for kind in ("members", "fingerprints")
    }
    changed = {"splits": splits, "counts": counts, "runs": runs, "contents": contents}
    return {**content, **before, **changed}


def all_warnings(of_whole: Sequence[_Content], runs: Sequence[_Content]) -> list[_Content]:
    """Returns the warnings about a data set as a whole, followed by those of each of its runs."""
    warnings = list(of_whole)
    for number, run in enumerate(runs, start=1):
        prefix = f"run {number}: " if runs[1:] else ""
        # A rollback takes out the last run, so it is no remedy for an earlier one.
        own = run["warnings"] if number == len(runs) else without_rollback_advice(run["warnings"])
        warnings += [{**found, "message": prefix + found["message"]} for found in own]
    return warnings


def without_rollback_advice(warnings: Sequence[_Content]) -> list[_Content]:
    """Returns a run's warnings without the sentence that says how to undo the run."""
    return [{**found, "message": _ROLLBACK_ADVICE.sub("", found["message"])} for found in warnings]
