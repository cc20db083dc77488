"""Take the last append out of a data set again. Replacing the manifest is the only commit."""

import itertools
from collections import Counter
from typing import Any

from beam_jobs.output import contents
from beam_jobs.output.description import in_label_order, manifest_bytes
from beam_jobs.output.editing import editing
from beam_jobs.output.folder import OutputFolder
from beam_jobs.output.reporting import LOGGED
from beam_jobs.review.verdict import with_warnings
from schemas.errors import UsageError
from shardmill.format.manifest import Manifest
from transforms.io import storage
from transforms.staging.folder import Staging


def roll_back(path: str) -> tuple[dict[str, Any], Manifest]:
    """Returns the entry of the run that was taken out, and what is left."""
    folder = OutputFolder(path)
    with editing(folder) as (manifest, lease):
        if len(manifest.runs) < 2:
            cause = (
                "format 1 does not tell its runs apart"
                if "runs" not in manifest.json
                else "it has only its first run"
            )
            raise UsageError(f"{path} has no append to take out: {cause}.")
        folder.repair(manifest)
        folder.open_staging(())
        staging = Staging(folder.staging)
        staged: dict[str, str] = {}
        content = _without_last_run(manifest) | _lists(manifest, staging, staged)
        content = with_warnings(content | {"run_id": staging.attempt})
        if lease:
            lease.check()
        result = folder.commit(manifest_bytes(content), staged, manifest)
        folder.tidy(result, LOGGED)
    return manifest.runs[-1], result


def _without_last_run(manifest: Manifest) -> dict[str, Any]:
    *runs, last = manifest.runs
    before = dict(last["before"])
    splits = {}
    for name, features in before.pop("features").items():
        split = manifest["splits"][name]
        added = last["splits"].get(name, {"num_records": 0, "num_shards": 0, "label_counts": {}})
        labels = Counter(split["label_counts"]) - Counter(added["label_counts"])
        splits[name] = {
            "num_records": split["num_records"] - added["num_records"],
            "features": {feature: split["features"][feature] for feature in features},
            "shards": split["shards"][: len(split["shards"]) - added["num_shards"]],
            "label_counts": in_label_order(labels),
        }
    counts = {key: count - last["counts"][key] for key, count in manifest["counts"].items()}
    return manifest.json | before | {"splits": splits, "counts": counts, "runs": runs}


def _lists(manifest: Manifest, staging: Staging, staged: dict[str, str]) -> dict[str, Any]:
    """Stages the earlier list of inputs, and that of rejects, which the present one starts with."""
    last = len(manifest.runs) - 1
    files = [file for file in contents.read_files(manifest) if file.run < last]
    data = contents.packed_lines(map(vars, files))
    listed = contents.list_entry("inputs", data)
    staged[listed["path"]] = staging.path(listed["path"])
    storage.write(staged[listed["path"]], data)
    earlier, now = manifest.runs[-1]["before"]["rejected"], manifest["rejected"]
    if earlier["path"] and earlier["path"] != now["path"]:
        staged[earlier["path"]] = staging.path(earlier["path"])
        with (
            storage.open_read(manifest.locate(now["path"])) as lines,
            storage.create(staged[earlier["path"]]) as file,
        ):
            for line in itertools.islice(lines, earlier["count"]):
                file.write(line)
    kept = {
        kind: [entry for entry in manifest["contents"][kind] if entry["run"] < last]
        for kind in ("members", "fingerprints")
    }
    return {"contents": {"files": listed, **kept}, "inputs": contents.manifest_inputs(files)}
