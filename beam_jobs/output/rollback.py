"""Goes back in a data set's history: `rollback` by one append, and `restore` to a kept version.

The data set changes only when its manifest is replaced, as in a job's commit.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from beam_jobs.output import input_lists, removed_list
from beam_jobs.output.folder import OutputFolder, commit_edit, editing
from beam_jobs.output.locking import Lease
from beam_jobs.output.reporting import LOGGED
from beam_jobs.review.quality_checks import with_warnings
from schemas.errors import JobError, UsageError
from shardmill import storage
from shardmill.commands import process
from shardmill.commands.runs import is_emptied, num_records
from shardmill.errors import VersionError
from shardmill.format import provenance, versions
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
        is_there = begun is not None and _is_still_there(begun, manifest)
        if begun is None or (is_there and begun["number"] == len(manifest.runs)):
            left = _take_out_last_run(folder, manifest, lease, unfinished)
            yield Rollback(manifest.runs[-1], left, was_interrupted=False)
        elif is_there:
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


def restore(path: str, version: int) -> tuple[bool, Manifest]:
    """Commits a kept version's content as the next version.

    Returns whether the data set changed, and its manifest. It does not change if that version is
    the current one, or if the last commit has restored it.
    """
    folder = OutputFolder(path)
    with editing(folder) as (manifest, lease):
        if version in (manifest.version, manifest.history[-1].get("restored")):
            folder.tidy(manifest, LOGGED)
            return False, manifest
        try:
            entry = manifest.history_entry(version)
            later = manifest.kept(entry["manifest"]) if entry["manifest"] else manifest
            wanted = manifest.at_version(version)
        except VersionError as error:
            raise UsageError(str(error)) from None
        if faults := folder.damage(wanted):
            raise JobError(f"version {version} of {path}: {faults[0]}. Nothing was changed.")
        folder.repair(manifest)
        folder.open_staging()
        staging = Staging(folder.staging)
        content, staged = _with_first_runs(later, later.current, entry["num_runs"], staging)
        removed = removed_list.entry_of(later)
        if removed_list.entry_of(manifest) not in (None, removed):
            keys = removed_list.after_restoring(manifest, later, entry["num_runs"])
            removed, staged_list = removed_list.stage(keys, staging)
            taken = {*manifest.files(), *manifest.kept_files()}
            staged |= {name: path for name, path in staged_list.items() if name not in taken}
        content |= {
            "contents": content["contents"] | {"removed": removed},
            "keep_versions": manifest.current["keep_versions"],
        }
        done = commit_edit(folder, content, staged, manifest, lease, "restore", restored=version)
        return True, done


def set_keep_versions(folder: OutputFolder, count: int | None, lease: Lease | None) -> None:
    """Records a new value of `--keep-versions` for a job that has nothing else to commit."""
    manifest = folder.previous(force=True) if count else None
    if manifest and manifest.current["keep_versions"] != count:
        folder.open_staging()
        content = manifest.current | {"keep_versions": count}
        commit_edit(folder, content, {}, manifest, lease, "keep")


def _is_still_there(begun: Mapping[str, Any], manifest: Manifest) -> bool:
    """Tells whether the data set has the run that an interrupted rollback set out to take out."""
    if begun["number"] > len(manifest.runs):
        return False
    run = manifest.runs[begun["number"] - 1]  # `remove` and `compact` change its other keys
    return all(run[key] == begun["run"][key] for key in ("time", "counts", "statistics"))


def _take_out_last_run(
    folder: OutputFolder, manifest: Manifest, lease: Lease | None, unfinished: str
) -> Manifest:
    if cause := _why_no_rollback(manifest):
        raise UsageError(
            f"{folder.path} has no append to take out: {cause}. To undo another change, see "
            "`shardmill versions` and `shardmill restore`."
        )
    folder.repair(manifest)
    folder.open_staging()
    last = len(manifest.runs) - 1
    content, staged = _with_first_runs(
        manifest, _with_last_run_last(manifest), last, Staging(folder.staging)
    )
    content["splits"] = {name: s for name, s in content["splits"].items() if s["shards"]}
    if lease:
        lease.check()
    begun = {"number": len(manifest.runs), "run": manifest.runs[-1]}
    storage.replace(unfinished, json.dumps(begun).encode(), folder.staging)
    return commit_edit(folder, content, staged, manifest, lease, "rollback")


def _why_no_rollback(manifest: Manifest) -> str | None:
    *earlier, last = manifest.runs
    number = len(manifest.runs)
    if not earlier:
        is_unknown = last["time"] is None
        return (
            "format 1 does not tell its runs apart" if is_unknown else "it has only its first run"
        )
    if is_emptied(last):
        return (
            f"the last one, run {number}, is removed already. To take out an earlier run, use "
            "`shardmill remove --run N`"
        )
    if provenance.is_mixed(manifest, number - 1):
        return (
            "`compact` has merged the last one with other runs. Use `shardmill remove --run "
            f"{number}`, which also keeps that run's files out of later appends"
        )
    if not any(map(num_records, earlier)):
        return "the records of all earlier runs are removed, so nothing would be left"
    return None


def _with_last_run_last(manifest: Manifest) -> dict[str, Any]:
    """Returns the manifest's content with the last run's shards at the end of each split."""
    last, splits = len(manifest.runs) - 1, {}
    for name, marked in provenance.splits_with_runs(manifest).items():
        split = manifest["splits"][name]
        own = {shard["path"] for shard in marked["shards"] if shard.get("run") == last}
        splits[name] = split | {"shards": sorted(split["shards"], key=lambda s: s["path"] in own)}
    return manifest.current | {"splits": splits}


def _with_first_runs(
    manifest: Manifest, content: dict[str, Any], count: int, staging: Staging
) -> tuple[dict[str, Any], dict[str, str]]:
    """Takes all but the first `count` runs off `content`, and stages the lists that change.

    Returns the new content, and the staged path of each new file by its final name.
    """
    staged: dict[str, str] = {}
    if count == len(manifest.runs):
        return dict(content), staged
    while len(content["runs"]) > count:
        content = versions.without_last_run(content)
    listed = _stage_inputs(manifest, count, staging)
    staged[listed["path"]] = staging.path(listed["path"])
    earlier, now = content["rejected"], manifest["rejected"]
    if earlier["path"] and earlier["path"] != now["path"]:
        staged[earlier["path"]] = staging.path(earlier["path"])
        with (
            storage.open_read(manifest.locate(now["path"])) as lines,
            storage.create(staged[earlier["path"]]) as file,
        ):
            for line in itertools.islice(lines, earlier["count"]):
                file.write(line)
    return with_warnings(content | {"contents": content["contents"] | {"files": listed}}), staged


def _stage_inputs(manifest: Manifest, count: int, staging: Staging) -> dict[str, Any]:
    """Stages the list of the input files of the first `count` runs, and returns its entry."""
    data = input_lists.encode_files(f for f in input_lists.iter_files(manifest) if f.run < count)
    listed = input_lists.list_entry("inputs", data)
    storage.write(staging.path(listed["path"]), data)
    return listed
