"""Checks a finished run, names its files, and commits them. Every step can be repeated."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from beam_jobs.output import input_lists
from beam_jobs.output.description import Review, describe
from beam_jobs.output.folder import OutputFolder, file_entry
from beam_jobs.output.input_lists import FileList
from beam_jobs.output.locking import Lease
from beam_jobs.output.manifest_swap import ChangedError
from beam_jobs.output.reporting import LOGGED, Reporter
from beam_jobs.review.quality_checks import last_runs_warnings
from schemas.errors import JobError
from schemas.input_access import InputAccess
from shardmill import storage
from shardmill.format import file_names, upgrades
from shardmill.format.manifest import Manifest
from shardmill.storage import retries
from transforms.decode.tally import Tally
from transforms.io import watching
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.shuffle.repeats import FingerprintList
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, inflated_blocks, read_value, to_bytes
from transforms.write.stage import Written


@dataclasses.dataclass(frozen=True)
class PublishPlan:
    """What a run knows about its data set before any record is read.

    Attributes:
        entries: The manifest's entries that say what made the data set.
        inputs: All files that the data set will have seen, with this run's last.
        old_members: Archive members of an earlier run that are listed only now.
        old_fingerprints: The fingerprints of inputs of an earlier run that were taken only now.
        side_files: Files that must still be as they were planned when the run ends.
        appends: Whether the run keeps the records that the data set has.
        review: What the new records are judged by.
        dtype: The value of `--dtype`.
        removed: The manifest's entry for the list of what was removed, which the run carries on.
    """

    entries: dict[str, Any]
    inputs: FileList
    old_members: list[Member]
    old_fingerprints: list[FingerprintList]
    side_files: list[Source]
    appends: bool
    review: Review
    dtype: str | None
    removed: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class _Commit:
    """The text of the new manifest, and the staged path of each new file by its final name."""

    manifest: str
    staged: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Publisher:
    """Publishes one run. It reads all that it needs from staging, so a worker can run it too.

    Attributes:
        replaces: The checksum of the manifest that the run was planned against, if there was one.
        lease: The run's lease on the output, if it holds one in place of a file lock.
        input_access: The input's storage options, with which its side files are checked.
    """

    staging: Staging
    folder: OutputFolder
    plan: StagedValue[PublishPlan]
    replaces: str | None
    lease: Lease | None
    input_access: InputAccess

    def publish(self, written: Written | None, reporter: Reporter = LOGGED) -> Manifest:
        """Commits the run, clears up, and returns the new manifest.

        Args:
            written: The result of the pipeline. With None, only the list of inputs is updated.

        Raises:
            JobError: The counts do not add up, the options refuse the data's warnings, or the
                output has changed since the run was planned. Nothing is published then.
        """
        manifest = self.folder.previous(force=True)
        if not self.is_published(manifest):
            if (upgrades.checksum_of(manifest.json) if manifest else None) != self.replaces:
                raise ChangedError(self.folder.path)
            with self.input_access.applied():
                commit = self._prepare_commit(written, manifest)
            if self.lease:
                self.lease.check()
            manifest = self.folder.commit(commit.manifest.encode(), commit.staged, manifest)
        assert manifest
        self.folder.tidy(manifest, reporter)
        return manifest

    def is_published(self, manifest: Manifest | None) -> bool:
        """Tells whether this run wrote the manifest."""
        return manifest is not None and manifest.current["run_id"] == self.staging.attempt

    @retries.retried  # a long list is uploaded in parts, which cannot be repeated one by one
    def _prepare_commit(self, written: Written | None, previous: Manifest | None) -> _Commit:
        """Builds the commit once and keeps it, since a second try would miss moved files."""
        path = self.staging.path(f"commit-{digest(written and written.shards.path)[:16]}.json")
        if not storage.exists(path):
            plan = self.plan.load()
            storage.map_in_parallel(
                lambda file: watching.check_unchanged([file]), plan.side_files, self.folder.path
            )
            commit = _CommitBuilder(self.staging, self.folder, plan, written, previous).build()
            storage.write(path, to_bytes(commit, _Commit))
        return read_value(path, _Commit)


def publish_from_worker(publisher: Publisher, written: Written) -> None:
    """Publishes as the last step of a Dataflow template, whose launcher has exited.

    A runner may repeat this step at any time, even when the output has become another run's. So
    even the clearing up after a commit needs the lease, or it could undo that run's commit.
    """
    lease = publisher.lease
    assert lease
    if not lease.exists() and publisher.is_published(publisher.folder.previous(force=True)):
        return
    lease.check()
    publisher.publish(written)
    lease.release()


class _CommitBuilder:
    """Writes the lists that go with a run, and puts its manifest together."""

    def __init__(
        self,
        staging: Staging,
        folder: OutputFolder,
        plan: PublishPlan,
        written: Written | None,
        previous: Manifest | None,
    ) -> None:
        self._staging = staging
        self._folder = folder
        self._previous = previous
        self._plan = plan
        self._written = written
        self._earlier = previous if plan.appends else None
        self._tally = written.tally.load() if written else Tally()
        only_known_members = self._earlier and self._tally.num_known and not self._tally.read
        self._adds_run = written is not None and not only_known_members
        earlier_runs = len(self._earlier.runs) if self._earlier else 0
        self._last_run = earlier_runs if self._adds_run else earlier_runs - 1
        self._inputs = plan.inputs.with_what_was_read(self._tally, self._last_run)
        self._digest = self._digest_for_names(previous)
        self._staged: dict[str, str] = {}

    def build(self) -> _Commit:
        written, earlier, plan = self._written, self._earlier, self._plan
        if written is None or not self._adds_run:
            assert earlier
            action = "relist"
            content = earlier.json | {
                "contents": self._contents([]),
                "keep_versions": plan.entries["keep_versions"],
            }
        else:
            _check_counts(written)
            action = "append" if earlier else "overwrite" if self._previous else "write"
            entries = {
                **plan.entries,
                "transform": earlier["transform"] if earlier else self._transform(written),
                "rejected": self._rejected(),
                "contents": self._contents(written.repeats.load().lists),
            }
            shards = self._shards(written)
            content = describe(written, shards, entries, earlier, plan.review, plan.dtype)
            plan.review.policy.enforce(last_runs_warnings(content), content["runs"][-1]["drift"])
        content["run_id"] = self._staging.attempt
        manifest = self._folder.next_version(content, self._staged, self._previous, action)
        return _Commit(manifest.decode(), self._staged)

    def _digest_for_names(self, previous: Manifest | None) -> str:
        """Returns the eight characters in the new files' names, which follow from their content.

        A reader may hold an old manifest for long, through rollbacks and overwrites. It must never
        find other records under a name that it knows.
        """
        entries, inputs = self._plan.entries, hashlib.sha256()
        for file in self._inputs.added:  # the earlier files' names stand for the published rows
            inputs.update(ascii((file.name, file.size, file.modified, file.digest)).encode())
        text = digest(
            [entries["job"], entries["job_code"], entries["options"]],
            inputs.hexdigest(),
            [shard.sha256 for shard in self._written.shards.load()] if self._written else [],
            sorted(self._earlier.files()) if self._earlier else [],
        )[:8]
        names_in_use = "\n".join([*previous.files(), *previous.kept_files()]) if previous else ""
        while text in names_in_use:  # --force writes the same content beside the live files
            text = digest(text)[:8]
        return text

    def _shards(self, written: Written) -> dict[str, list[dict[str, Any]]]:
        """Names the shards, and returns their entries by the folder that they go into."""
        job = self._plan.entries["job"]
        is_compressed = self._plan.entries["options"]["compression"] == "gzip"
        ending = ".tfrecord.gz" if is_compressed else ".tfrecord"
        entries: dict[str, list[dict[str, Any]]] = {}
        for shard in written.shards.load():
            split, number, count = shard.place.split, shard.place.number, shard.place.num_shards
            path = f"{split}/{job}-{self._digest}-{number:05d}-of-{count:05d}{ending}"
            index = shard.index._replace(path=file_names.index_of(path))
            self._staged[path] = self._staging.locate(shard.staged)
            self._staged[index.path] = self._staging.locate(shard.index.path)
            entries.setdefault(split, []).append(
                {
                    "path": path,
                    "num_records": shard.num_records,
                    "num_bytes": shard.num_bytes,
                    "sha256": shard.sha256,
                    "index": index._asdict(),
                }
            )
        return entries

    def _contents(self, fingerprints: list[FingerprintList]) -> dict[str, Any]:
        """Writes the lists of files and members, and returns the manifest's entry `contents`."""
        plan, tally, run = self._plan, self._tally, self._last_run
        members, fingerprint_lists = [], []
        if self._earlier:
            members += self._earlier.current["contents"]["members"]
            fingerprint_lists += self._earlier.current["contents"]["fingerprints"]
        if plan.old_members:
            data = input_lists.encode_rows(plan.old_members)
            members.append(self._write_list("members", data) | {"run": 0})
        if tally.member_files:  # GZIP files may simply be joined
            parts = (storage.read(self._staging.locate(file.path)) for file in tally.member_files)
            members.append(self._write(f"members-{self._digest}.jsonl.gz", parts) | {"run": run})
        for number, lists in ((0, plan.old_fingerprints), (run, fingerprints)):
            for listed in lists:
                name = f"fingerprints-{self._digest}-{len(fingerprint_lists)}.arrow"
                self._staged[name] = listed.path
                fingerprint_lists.append(vars(listed) | {"path": name, "run": number})
        return {
            "files": self._write_list("inputs", self._inputs.encode()),
            "members": members,
            "fingerprints": fingerprint_lists,
            "removed": plan.removed,
        }

    def _rejected(self) -> dict[str, Any]:
        """Writes the list of bad records, the earlier runs' first, and returns its entry."""
        earlier, tally = self._earlier, self._tally
        before: Any = earlier["rejected"] if earlier else {"count": 0, "reasons": {}, "path": None}
        if not tally.rejected:
            return dict(before)

        def blocks() -> Iterator[bytes]:
            if earlier and before["path"]:
                with storage.open_read(earlier.locate(before["path"])) as file:
                    yield from iter(lambda: file.read(1 << 20), b"")
            for listed in tally.reject_files:
                yield from inflated_blocks(self._staging.locate(listed.path))

        entry = self._write(f"rejected-{self._digest}.jsonl", blocks())
        reasons = dict(sorted((tally.rejected + Counter(before["reasons"])).items()))
        return {"count": sum(reasons.values()), "reasons": reasons, **entry}

    def _transform(self, written: Written) -> dict[str, Any]:
        """Names the transform's folder, and returns its entry."""
        target, transform = f"transform-{self._digest}", written.transform
        files = {name: file_entry(data) for name, data in transform.read_files().items()}
        self._staged |= {f"{target}/{name}": f"{transform.folder}/{name}" for name in files}
        return {
            "path": target,
            "files": files,
            "analyzed_splits": written.analyzed_splits,
            "normalization": transform.statistics.load().normalization,
            "outputs": transform.statistics.load().outputs,
        }

    def _write_list(self, kind: str, data: bytes) -> dict[str, Any]:
        return self._write(input_lists.list_entry(kind, data)["path"], [data])

    def _write(self, name: str, blocks: Iterable[bytes]) -> dict[str, Any]:
        """Stages a file that is to be published under `name`, and returns its entry."""
        self._staged[name] = self._staging.path(name)
        sha256, size = hashlib.sha256(), 0
        with storage.create(self._staged[name]) as file:
            for block in blocks:
                file.write(block)
                sha256.update(block)
                size += len(block)
        return {"path": name, "num_bytes": size, "sha256": sha256.hexdigest()}


def _check_counts(written: Written) -> None:
    """Raises `JobError` unless each record that was read is in a shard, skipped or rejected."""
    tally, in_shards = written.tally.load(), Counter[str]()
    for shard in written.shards.load():
        in_shards[shard.place.split] += shard.num_records
    decoded = {name: split.num_records for name, split in tally.splits.items()}
    accounted = tally.accepted + tally.skipped.total() + tally.rejected.total()
    if in_shards != decoded or tally.read != accounted:
        raise JobError(
            f"the counts do not add up, so nothing is published: {tally.read} records read and "
            f"{accounted} accounted for; decoded {decoded}, and in the shards {dict(in_shards)}."
        )
