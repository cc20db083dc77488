"""`shardmill compact`: merges the small shards of many appends into full, mixed ones.

The data set changes only when its manifest is replaced, as in a job's commit.
"""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from beam_jobs.output.description import interleaved
from beam_jobs.output.folder import OutputFolder, commit_edit, editing
from beam_jobs.review.quality_checks import with_warnings_after_edit
from schemas.errors import JobError, UsageError
from shardmill import storage
from shardmill.commands.index_check import indexed_labels
from shardmill.format import provenance
from shardmill.format.manifest import MANIFEST_NAME, Manifest
from transforms.editing.compaction import Compacted, Merge, MergeShards, plan_merges
from transforms.editing.copying import CopiedShard
from transforms.io.units import digest
from transforms.staging.folder import UNITS, Staging
from transforms.staging.values import stage_value
from transforms.tasks import RunsStage
from transforms.write.stage import DEFAULT_SHARD_SIZE


@dataclasses.dataclass(frozen=True)
class Compaction:
    """What `compact` has done, or what it would do.

    Attributes:
        manifest: The data set afterwards. After a dry run it is the unchanged data set.
        num_merged: The number of small shards that are replaced. It is 0 if there is no gain.
        num_new: The number of shards that replace them.
        num_bytes: The size of the small shards together.
    """

    manifest: Manifest
    num_merged: int
    num_new: int
    num_bytes: int

    @classmethod
    def of(cls, manifest: Manifest, merges: Sequence[Merge]) -> "Compaction":
        sizes = [source["num_bytes"] for merge in merges for source in merge.sources]
        return cls(manifest, len(sizes), sum(merge.num_shards for merge in merges), sum(sizes))


def preview(path: str, shard_size: int | None = None) -> Compaction:
    """Returns what `compact` would do. It reads only the manifest, and takes no lock."""
    manifest = OutputFolder(path).manifest()
    if not manifest:
        raise UsageError(f"{path} has no {MANIFEST_NAME}.")
    if fault := next(manifest.faults(), None):
        raise JobError(fault)
    return Compaction.of(manifest, _plan(manifest, shard_size))


def compact(path: str, run_stage: RunsStage, shard_size: int | None = None) -> Compaction:
    """Merges the small shards of the data set at `path`, if that leaves fewer shards.

    Args:
        shard_size: The size of a full shard. By default it is the data set's own.
    """
    folder = OutputFolder(path)
    with editing(folder) as (manifest, lease):
        folder.repair(manifest)
        if faults := folder.damage(manifest):
            raise JobError(f"{path}: {faults[0]}. Nothing was changed.")
        merges, staging = _plan(manifest, shard_size), Staging(folder.staging)
        if not merges:
            if not any(storage.walk(staging.locate(UNITS))):  # an interrupted job's work stays
                folder.clear_staging()
            return Compaction.of(manifest, merges)
        folder.open_staging()
        stage = MergeShards(staging, path, manifest["options"]["compression"])
        try:
            planned = stage_value(staging, "merges", merges, list[Merge])
            shards = run_stage(stage, planned, Compacted).shards
        except Exception:
            with contextlib.suppress(OSError, JobError):
                if lease:  # if the lease is lost, the staging folder is another run's
                    lease.check()
                folder.clear_staging()
            raise
        entries, staged = _named(manifest, merges, shards, staging)
        content = _with_new_shards(manifest, merges, entries)
        result = commit_edit(folder, content, staged, manifest, lease, "compact")
    return Compaction.of(result, merges)


def _plan(manifest: Manifest, shard_size: int | None) -> list[Merge]:
    """Plans with the data set's own `--shard-size` or `--num-shards`, unless a size is given."""
    splits, options = provenance.splits_with_runs(manifest), manifest["options"]
    shards = {entry["path"]: entry for split in splits.values() for entry in split["shards"]}
    size = shard_size or options.get("shard_size") or DEFAULT_SHARD_SIZE
    min_shards = 1 if shard_size else options.get("num_shards") or 1
    return plan_merges(list(shards.values()), indexed_labels(manifest), size, min_shards)


def _named(
    manifest: Manifest, merges: Sequence[Merge], shards: Sequence[CopiedShard], staging: Staging
) -> tuple[dict[str, list[dict[str, Any]]], dict[str, str]]:
    """Names the new shards as one series, with a digest that follows from their content.

    Returns:
        The entries of the new shards by their folder, and each new file's staged path by its name.
    """
    text = digest(
        manifest.version,
        [(shard.sha256, shard.run, shard.runs and shard.runs.sha256) for shard in shards],
    )[:8]
    names_in_use = "\n".join([*manifest.files(), *manifest.kept_files()])
    while text in names_in_use:
        text = digest(text)[:8]
    ending = ".tfrecord.gz" if manifest["options"]["compression"] == "gzip" else ".tfrecord"
    folders = [merge.folder for merge in merges for _ in range(merge.num_shards)]
    counts = Counter(folders)
    entries: dict[str, list[dict[str, Any]]] = {folder: [] for folder in counts}
    staged: dict[str, str] = {}
    for folder, shard in zip(folders, shards, strict=True):
        place = f"{len(entries[folder]):05d}-of-{counts[folder]:05d}"
        path = f"{folder}/{manifest['job']}-{text}-{place}{ending}"
        entry, files = shard.published_as(path, staging)
        entries[folder].append(entry)
        staged |= files
    return entries, staged


def _with_new_shards(
    manifest: Manifest, merges: Sequence[Merge], entries: Mapping[str, list[dict[str, Any]]]
) -> dict[str, Any]:
    """Returns the manifest's content with the new shards where the first merged shard was."""
    folder_of = {source["path"]: merge.folder for merge in merges for source in merge.sources}
    splits = provenance.splits_with_runs(manifest)
    for split in splits.values():
        old = split["shards"]
        folders = {folder_of[entry["path"]] for entry in old if entry["path"] in folder_of}
        new = [entry for _, entry in interleaved({name: entries[name] for name in folders})]
        before = list(itertools.takewhile(lambda entry: entry["path"] not in folder_of, old))
        after = [entry for entry in old[len(before) :] if entry["path"] not in folder_of]
        split["shards"] = before + new + after
    runs = provenance.with_shard_counts(manifest.runs, splits)
    return with_warnings_after_edit(manifest.current | {"splits": splits, "runs": runs})
