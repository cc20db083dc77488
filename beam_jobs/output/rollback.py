"""`shardmill rollback`: takes the last append out of a data set again.

The data set changes only when its manifest is replaced, as in a job's commit.
"""

import contextlib
import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from beam_jobs.output import input_lists
from beam_jobs.output.description import in_label_order
from beam_jobs.output.folder import OutputFolder, editing
from beam_jobs.output.locking import Lease
from beam_jobs.output.reporting import LOGGED
from beam_jobs.review.quality_checks import with_warnings
from schemas.errors import UsageError
from shardmill import storage
from shardmill.commands import process
from shardmill.format import upgrades
from shardmill.format.manifest import Manifest
from shardmill.storage import join
from transforms.staging.folder import Staging

# This file names the append that a rollback has set out to remove, until the user has been told
# the result. It is how a repeated command knows that it must not remove a second append.
_UNFINISHED_NAME = ".shardmill-rollback"


@dataclasses.dataclass(frozen=True)
class Rollback:
    """The result of a rollback.

    Attributes:
        run: The manifest's entry of the run that was taken out.
        manifest: The data set that is left.
        was_interrupted: An earlier command took the run out, and this one only cleared up.
    """

    run: dict[str, Any]
    manifest: Manifest
    was_interrupted: bool


@contextlib.contextmanager
def rolling_back(path: str) -> Iterator[Rollback]:
    """Takes the last append out, or finishes a rollback that was interrupted.

    The caller reports the result inside the block. Only then does the rollback count as finished.
    """
    folder, unfinished = OutputFolder(path), join(path, _UNFINISHED_NAME)
    with editing(folder) as (manifest, lease):
        begun = json.loads(storage.read(unfinished)) if storage.exists(unfinished) else None
        if begun is None or begun == _last_run(manifest):
            left = _take_out_last_run(folder, manifest, lease, unfinished)
            yield Rollback(manifest.runs[-1], left, was_interrupted=False)
        elif begun["run"] in manifest.runs[begun["number"] - 1 : begun["number"]]:
            storage.delete(unfinished)
            needed = len(manifest.runs) - begun["number"] + 1
            raise UsageError(
                f"the append of {begun['run']['time']} is still in {path}: its rollback was "
                "interrupted, and another append has followed it. Nothing was changed. Each "
                f"rollback takes out the last append, so it takes {needed} to remove that one."
            )
        else:
            folder.tidy(manifest, LOGGED)
            yield Rollback(begun["run"], manifest, was_interrupted=True)
        process.ignore_interrupts()
        with folder.tidying(LOGGED):
            storage.delete(unfinished)


def _last_run(manifest: Manifest) -> dict[str, Any]:
    return {"number": len(manifest.runs), "run": manifest.runs[-1]}


def _take_out_last_run(
    folder: OutputFolder, manifest: Manifest, lease: Lease | None, unfinished: str
) -> Manifest:
    if len(manifest.runs) < 2:
        cause = (
            "format 1 does not tell its runs apart"
            if manifest.runs[0]["time"] is None
            else "it has only its first run"
        )
        raise UsageError(f"{folder.path} has no append to take out: {cause}.")
    folder.repair(manifest)
    folder.open_staging()
    staging = Staging(folder.staging)
    staged: dict[str, str] = {}
    content = _without_last_run(manifest) | _lists(manifest, staging, staged)
    content = with_warnings(content | {"run_id": staging.attempt})
    if lease:
        lease.check()
    storage.replace(unfinished, json.dumps(_last_run(manifest)).encode(), folder.staging)
    left = folder.commit(upgrades.serialize(content), staged, manifest)
    folder.tidy(left, LOGGED)
    return left


def _without_last_run(manifest: Manifest) -> dict[str, Any]:
    """Returns the manifest's content with the last run's shards and counts taken out."""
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
    """Stages the lists of inputs and rejects without the last run's, and returns their entries."""
    last = len(manifest.runs) - 1
    files = [file for file in input_lists.read_files(manifest) if file.run < last]
    data = input_lists.encode_files(files)
    listed = input_lists.list_entry("inputs", data)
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
    return {"contents": {"files": listed, **kept}, "inputs": input_lists.manifest_inputs(files)}
