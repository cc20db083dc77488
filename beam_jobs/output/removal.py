"""`shardmill remove`: takes records out of a data set by their ids, their groups or their runs.

The data set changes only when its manifest is replaced, as in a job's commit.
"""

import contextlib
import dataclasses
import datetime
import hashlib
import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from beam_jobs.output import removed_list
from beam_jobs.output.description import in_label_order
from beam_jobs.output.folder import OutputFolder, commit_edit, editing, file_entry
from beam_jobs.output.reporting import LOGGED
from beam_jobs.review.quality_checks import with_warnings_after_edit
from schemas.dataset import Schema
from schemas.errors import JobError, UsageError, counted, first_few
from schemas.record_names import RecordNames
from shardmill import storage
from shardmill.commands.runs import num_records
from shardmill.format import file_names, provenance, versions
from shardmill.format.manifest import MANIFEST_NAME, Manifest
from transforms import columns as cols
from transforms.decode import fingerprints, removed
from transforms.editing.removing import (
    Loss,
    RemoveRecords,
    Search,
    Searched,
    SearchedShard,
    Unwanted,
)
from transforms.io.units import digest
from transforms.shuffle.repeats import encode_list
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import RunsStage


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user has asked to remove.

    Attributes:
        runs: The numbers of runs as `info` shows them, counted from 1.
        before: The runs that ended before this time are removed too.
    """

    ids: Collection[str] = ()
    groups: Collection[str] = ()
    runs: Collection[int] = ()
    before: datetime.datetime | None = None


@dataclasses.dataclass(frozen=True)
class Removal:
    """What a removal did, or would do.

    Attributes:
        num_records: How many records it removed. A record that splits share counts once.
        removed: How many records each split lost, for the splits that lost any.
        runs: The numbers of the runs that were removed as a whole, counted from 1.
        purged_versions: The earlier versions that were deleted because ids or groups were named.
        manifest: The data set afterwards. In a dry run, that is the data set as it is.
    """

    num_records: int
    removed: dict[str, int]
    runs: list[int]
    shards_rewritten: int
    shards_deleted: int
    purged_versions: list[int]
    manifest: Manifest

    @property
    def is_empty(self) -> bool:
        """Whether there was nothing to remove or to purge."""
        return not (self.num_records or self.purged_versions)


def preview(path: str, request: Request) -> Removal:
    """Returns what `remove` would do. It searches in this process, and takes no lock."""
    if not (manifest := OutputFolder(path).manifest()):
        raise UsageError(f"{path} has no {MANIFEST_NAME}.")
    if fault := next(manifest.faults(), None):
        raise JobError(fault)
    search = _search_of(manifest, _unwanted(manifest, request))
    edit = _Edit(manifest, search, _searched_here(search, search.shards))
    edit.check()
    return edit.result(manifest)


def remove(path: str, request: Request, run_stage: RunsStage) -> Removal:
    """Removes records from the data set at `path`, and commits the rest as a new version."""
    folder = OutputFolder(path)
    with editing(folder) as (manifest, lease):
        folder.repair(manifest)
        search = _search_of(manifest, _unwanted(manifest, request))
        if search.unwanted == Unwanted():  # no run is older than `before`
            folder.tidy(manifest, LOGGED)
            return _Edit(manifest, search, []).result(manifest)
        folder.open_staging()
        staging, staged = Staging(folder.staging), dict[str, str]()
        try:
            stage = RemoveRecords(staging, manifest["options"]["compression"])
            searched = run_stage(stage, stage_value(staging, "search", search, Search), Searched)
            edit = _Edit(manifest, search, searched.shards)
            edit.check()
            content = edit.content(staging, staged)
        except Exception:
            with contextlib.suppress(OSError):
                folder.clear_staging()
            raise
        purge = search.unwanted.has_names
        return edit.result(commit_edit(folder, content, staged, manifest, lease, "remove", purge))


def _unwanted(manifest: Manifest, request: Request) -> Unwanted:
    """Checks all of a request that can be checked without reading a shard."""
    schema, runs = Schema.from_json(manifest["schema"]), manifest.runs
    naming = [RecordNames.of(schema, split) for split in manifest.splits]
    if request.ids and not any(names.id_features for names in naming):
        raise UsageError(
            f"the records of {manifest.folder} have no ids: the job names no id_feature, and "
            "writes no feature called id. Nothing was changed."
        )
    if request.groups and not any(names.group_features for names in naming):
        raise UsageError(
            f"the records of {manifest.folder} have no groups. A job takes groups from "
            "--name-pattern or --columns. Nothing was changed."
        )
    for number in request.runs:
        if not 1 <= number <= len(runs):
            raise UsageError(
                f"there is no run {number}: {manifest.folder} has {counted(len(runs), 'run')}, "
                "counted from 1. Nothing was changed."
            )
        if not num_records(runs[number - 1]):
            raise UsageError(f"run {number} has no records left. Nothing was changed.")
    chosen = {number - 1 for number in request.runs}
    if request.before:
        chosen.update(_runs_before(runs, request.before))
    return Unwanted(frozenset(request.ids), frozenset(request.groups), frozenset(chosen))


def _runs_before(runs: Sequence[Mapping[str, Any]], time: datetime.datetime) -> list[int]:
    """Returns the runs, counted from 0, that ended before `time` and still have records."""
    known = {n: run["time"] for n, run in enumerate(runs) if run["time"]}
    early = [n for n, text in known.items() if datetime.datetime.fromisoformat(text) < time]
    if 0 not in known and num_records(runs[0]):
        if not early:
            raise UsageError(
                "the time of run 1 is not known, because format 1 did not record it. Name it with "
                "--run 1 if it is to go. Nothing was changed."
            )
        early.insert(0, 0)
    return [number for number in early if num_records(runs[number])]


def _search_of(manifest: Manifest, unwanted: Unwanted) -> Search:
    schema = Schema.from_json(manifest["schema"])
    return Search(manifest.folder, provenance.splits_with_runs(manifest), schema, unwanted)


def _searched_here(search: Search, paths: Iterable[str]) -> list[SearchedShard]:
    return storage.map_in_parallel(lambda path: search.in_shard(path)[0], paths, search.folder)


def _not_found(unwanted: Unwanted, shards: Iterable[SearchedShard]) -> Unwanted:
    """Returns the ids and groups that none of the shards has."""
    losses = [loss for shard in shards for loss in shard.losses.values()]
    return Unwanted(
        unwanted.ids.difference(*(loss.ids for loss in losses)),
        unwanted.groups.difference(*(loss.groups for loss in losses)),
    )


class _Edit:
    """Works out the new manifest from what was found in the shards."""

    def __init__(self, manifest: Manifest, search: Search, shards: Sequence[SearchedShard]) -> None:
        self._manifest = manifest
        self._search = search
        self._unwanted = search.unwanted
        self._shards = shards
        self._touched = {shard.path: shard for shard in shards if shard.num_removed}
        # Each run's losses, with the folder of the shard in which each of them is.
        self._losses: dict[int, list[tuple[str, Loss]]] = defaultdict(list)
        for shard in shards:
            for run, loss in shard.losses.items():
                self._losses[run].append((posixpath.dirname(shard.path), loss))
        self._runs = [self._run_left(number, run) for number, run in enumerate(manifest.runs)]

    def check(self) -> None:
        """Raises `UsageError` if a named id or group is not there, or if nothing would be left."""
        missing = self._not_in_kept_versions(_not_found(self._unwanted, self._shards))
        asked, earlier = self._unwanted, removed_list.read(self._manifest)
        has_work = (missing.ids, missing.groups) != (asked.ids, asked.groups) or asked.runs
        for kind, found in (("id", missing.ids), ("group", missing.groups)):
            names = sorted(found)
            if has_work:  # a list of requests may grow, and still name those that are done
                is_done = earlier.has_each(removed.key(kind, name) for name in names)
                names = list(itertools.compress(names, ~is_done))
            if names:
                raise UsageError(self._describe_missing(kind, names))
        if not any(map(num_records, self._runs)):
            raise UsageError(
                f"that would remove every record of {self._manifest.folder}, and a data set is "
                "never empty. Delete its folder instead. Nothing was changed."
            )

    def _not_in_kept_versions(self, missing: Unwanted) -> Unwanted:
        """Looks in the earlier versions too, since a record that only they have must be purged."""
        seen = set(self._search.shards)
        for file in versions.kept_manifests(self._manifest.current):
            if missing.has_names:
                search = _search_of(self._manifest.kept(file), missing)
                missing = _not_found(missing, _searched_here(search, search.shards.keys() - seen))
                seen.update(search.shards)
        return missing

    def _describe_missing(self, kind: str, names: Sequence[str]) -> str:
        keys = (removed.key(kind, name) for name in names)
        were_removed = removed_list.read(self._manifest).has_each(keys)
        notes = (" (removed before)" if was else "" for was in were_removed)
        listed = first_few(f"{name!r}{note}" for name, note in zip(names, notes, strict=True))
        naming = RecordNames.of(self._search.schema, next(iter(self._manifest.splits)))
        features = "/".join(naming.id_features if kind == "id" else naming.group_features)
        return (
            f"no record of {self._manifest.folder} has the {kind} {listed}. Nothing was changed. "
            f"A record's {kind} is its value of `{features}`, which `shardmill head` shows."
        )

    def result(self, manifest: Manifest) -> Removal:
        left = {name: self._totals(name)["num_records"] for name in self._manifest.splits}
        lost = {name: s.num_records - left[name] for name, s in self._manifest.splits.items()}
        deleted = sum(
            shard.num_removed == self._search.shard(path).entry["num_records"]
            for path, shard in self._touched.items()
        )
        history = self._manifest.history if self._unwanted.has_names else []
        return Removal(
            num_records=sum(shard.num_removed for shard in self._shards),
            removed={name: count for name, count in lost.items() if count},
            runs=[number + 1 for number in sorted(self._unwanted.runs)],
            shards_rewritten=len(self._touched) - deleted,
            shards_deleted=deleted,
            purged_versions=[entry["version"] for entry in history],
            manifest=manifest,
        )

    # The counts

    def _run_left(self, number: int, run: dict[str, Any]) -> dict[str, Any]:
        """Returns a run's entry with the counts of the records that stay."""
        losses, schema = self._losses[number], self._search.schema
        is_gone = number in self._unwanted.runs
        if not (losses or is_gone):
            return run

        def without(counts: Mapping[str, Any], own: Sequence[Loss]) -> dict[str, Any]:
            if is_gone:
                return {"num_records": 0, "label_counts": {}}
            labels = Counter(counts["label_counts"])
            for loss in own:
                labels.subtract(loss.labels)
            left = counts["num_records"] - sum(loss.num_records for loss in own)
            return {"num_records": left, "label_counts": in_label_order(+labels)}

        splits = {}
        for name, counts in run["splits"].items():
            own = [loss for part, loss in losses if name in schema.splits_of(part)]
            splits[name] = counts | without(counts, own)
        whole = without(run | {"num_records": num_records(run)}, [loss for _, loss in losses])
        entry = run | {
            "splits": splits,
            "label_counts": whole["label_counts"],
            "removed": run.get("removed", 0) + num_records(run) - whole["num_records"],
        }
        if "num_records" in run:
            entry["num_records"] = whole["num_records"]
        return entry

    def _totals(self, split: str) -> dict[str, Any]:
        """Returns the counts of a split, which are the sums over the runs."""
        own = [run["splits"][split] for run in self._runs if split in run["splits"]]
        labels = Counter[str]()
        for counts in own:
            labels.update(counts["label_counts"])
        total = sum(counts["num_records"] for counts in own)
        return {"num_records": total, "label_counts": in_label_order(labels)}

    def _stays(self, series: Mapping[str, Any]) -> bool:
        """Tells whether an entry of a run's `series` has no unwanted id and no unwanted group."""
        names = RecordNames.of(self._search.schema, next(iter(self._manifest.splits)))
        texts = {**series.get("fields", {}), **series}
        columns = {n: [texts.get(n) or ""] for n in (*names.id_features, *names.group_features)}
        ids, groups = self._unwanted.ids, self._unwanted.groups
        return ids.isdisjoint(names.ids(columns)) and groups.isdisjoint(names.groups(columns))

    def _series_keys(self) -> set[str]:
        """Returns the keys by which later runs recognize the logs of the removed series.

        If a series that stays has an identical log, its key is left out, or it would be lost too.
        """
        of_removed, of_staying = set[str](), set[str]()
        for run in self._manifest.runs:
            for series in run.get("series", ()):
                own = removed.series_keys(series.get("group", ""), series.get("digests", ()))
                (of_staying if self._stays(series) else of_removed).update(own)
        return of_removed - of_staying

    # The new manifest

    def content(self, staging: Staging, staged: dict[str, str]) -> dict[str, Any]:
        """Returns the new manifest, and enters the path of each new file in `staged`."""
        taken = {*self._manifest.files(), *self._manifest.kept_files()}
        splits = self._splits(staging, staged, taken)
        runs = []
        for number, run in enumerate(provenance.with_shard_counts(self._runs, splits)):
            run["splits"] = {name: own for name, own in run["splits"].items() if name in splits}
            if "series" in run:
                is_gone = number in self._unwanted.runs
                run["series"] = [] if is_gone else list(filter(self._stays, run["series"]))
            runs.append(run)

        current, unwanted = self._manifest.current, self._unwanted
        lists = self._fingerprints(staging, staged, taken)
        keys = removed_list.extended(self._manifest, unwanted.ids, unwanted.groups, unwanted.runs)
        keys |= removed.Removed.of(self._series_keys())
        listed, files = removed_list.stage(keys, staging)
        staged |= {name: path for name, path in files.items() if name not in taken}
        contents = current["contents"] | {"fingerprints": lists, "removed": listed}
        changed = {"splits": splits, "runs": runs, "contents": contents}
        return with_warnings_after_edit(current | changed)

    def _splits(self, staging: Staging, staged: dict[str, str], taken: set[str]) -> dict[str, Any]:
        """Returns the splits that still have records. A copy takes the place of its shard."""
        entries = {
            p: entry for p, (_, entry) in self._search.shards.items() if p not in self._touched
        }
        for path, shard in self._touched.items():
            if shard.copy:
                name = _new_name(path, self._manifest["job"], shard.copy.sha256, taken)
                entries[path], files = shard.copy.published_as(name, staging)
                staged |= files
        splits = {}
        for name, split in self._search.splits.items():
            if shards := [entries[s["path"]] for s in split["shards"] if s["path"] in entries]:
                splits[name] = split | self._totals(name) | {"shards": shards}
                if sum(entry["num_records"] for entry in shards) != splits[name]["num_records"]:
                    raise JobError(f"the counts of {name} do not add up. Nothing was changed.")
        return splits

    def _fingerprints(
        self, staging: Staging, staged: dict[str, str], taken: set[str]
    ) -> list[dict[str, Any]]:
        """Returns the lists of fingerprints, without the ids and groups that are gone.

        The lists hold them as plain text. They would also cause false warnings of leaks.
        """
        lists: list[dict[str, Any]] = []
        for entry in self._manifest.current["contents"]["fingerprints"]:
            if entry["run"] in self._unwanted.runs:
                continue
            if self._losses[entry["run"]]:
                data = self._fingerprints_left(entry)
                if (sha256 := file_entry(data)["sha256"]) != entry["sha256"]:
                    name = _free_name("fingerprints-", f"-{len(lists)}.arrow", sha256, taken)
                    staged[name] = staging.path(name)
                    storage.write(staged[name], data)
                    lists.append(entry | file_entry(data) | {"path": name})
                    continue
            lists.append(entry)
        return lists

    def _fingerprints_left(self, entry: Mapping[str, Any]) -> bytes:
        path, run = self._manifest.locate(entry["path"]), entry["run"]
        data = storage.read(path)
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise JobError(f"{path} is damaged. Nothing was changed.")
        ids = {record_id for _, loss in self._losses[run] for record_id in loss.ids}
        groups = {(part, group) for part, loss in self._losses[run] for group in loss.groups}
        for shard in self._shards:
            part = posixpath.dirname(shard.path)
            groups.difference_update((part, group) for group in shard.groups_left.get(run, ()))

        table = pa.ipc.open_file(data).read_all()
        rows = zip(*(fingerprints.texts(table[n].to_pylist()) for n in ("kind", "value", "split")))
        is_gone = [
            value in ids if kind == "id" else kind == "group" and (split, value) in groups
            for kind, value, split in rows
        ]
        table = table.filter(pa.array([not gone for gone in is_gone], pa.bool_()))
        columns = {
            n: cols.as_column(f, table[n].to_pylist()) for n, f in fingerprints.FEATURES.items()
        }
        return encode_list(columns | {chunks.KEY: table["key"].to_numpy()})


def _new_name(path: str, job: str, sha256: str, taken: set[str]) -> str:
    """Names a shard's copy. The run's digest stays, because readers tell runs apart by it."""
    found = file_names.SHARD.fullmatch(path)
    ending = path[found.start("run") :] if found else posixpath.basename(path)
    return _free_name(f"{posixpath.dirname(path)}/{job}-", f"-{ending}", sha256, taken)


def _free_name(start: str, ending: str, content_digest: str, taken: set[str]) -> str:
    """Returns a name with eight characters of the digest, which is not among the `taken` names."""
    while (name := f"{start}{content_digest[:8]}{ending}") in taken:
        content_digest = digest(content_digest)
    return name
