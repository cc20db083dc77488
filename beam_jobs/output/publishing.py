"""Check a finished run, and commit its files with their manifest. Every step can be repeated."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from beam_jobs.output import contents
from beam_jobs.output.contents import InputFile
from beam_jobs.output.description import describe, manifest_bytes
from beam_jobs.output.folder import OutputFolder, file_entry
from beam_jobs.output.locking import Lease
from schemas.errors import JobError
from shardmill.format.manifest import Manifest, checksum_of
from transforms.analyze.analysis import Analysis
from transforms.decode.tally import Tally
from transforms.io import storage, watching
from transforms.io.known_members import Member
from transforms.io.sources import Source
from transforms.staging.folder import Staging
from transforms.staging.line_files import inflated_blocks
from transforms.staging.stored import Stored, read_value, to_bytes
from transforms.write.written import Written


@dataclasses.dataclass(frozen=True)
class Intent:
    """What a run knows of its data set before any record is read.

    Attributes:
        digest: Goes into the names of the new files.
        entries: Of the manifest.
        inputs: All files that the data set has seen, those of this run last.
        old_members: Of archives that went in before members were listed.
        side_files: They must be as planned when the run ends.
        replaces: The checksum of the manifest that the run was planned against.
    """

    digest: str
    entries: dict[str, Any]
    inputs: list[InputFile]
    old_members: list[Member]
    side_files: list[Source]
    replaces: str | None
    appends: bool


@dataclasses.dataclass(frozen=True)
class _Commit:
    manifest: str
    staged: dict[str, str]  # final name -> staged path


@dataclasses.dataclass(frozen=True)
class Publisher:
    """Reads all that it needs from staging, so it can run in the launcher or on a worker."""

    staging: Staging
    folder: OutputFolder
    lease: Lease | None
    intent: Stored[Intent]

    def publish(self, written: Written | None) -> Manifest:
        """Without `written`, only the data set's list of inputs is brought up to date."""
        manifest = self.folder.previous(force=True)
        if not manifest or manifest.json.get("run_id") != self.staging.attempt:
            if (checksum_of(manifest.json) if manifest else None) != self.intent.load().replaces:
                raise JobError(
                    f"{self.folder.path} was changed during this run, so it publishes nothing."
                )
            commit = self._prepared(written, manifest)
            if self.lease:
                self.lease.check()
            manifest = self.folder.commit(commit.manifest.encode(), commit.staged, manifest)
        self.folder.repair(manifest)
        self.folder.clear_staging()
        return manifest

    def publish_and_release(self, written: Written) -> None:
        """As the pipeline's last step."""
        self.publish(written)
        if self.lease:
            self.lease.release()

    def _prepared(self, written: Written | None, previous: Manifest | None) -> _Commit:
        """Kept in staging, because a second try no longer finds the files that have moved."""
        path = self.staging.path("commit.json")
        if not storage.exists(path):
            intent = self.intent.load()
            earlier = previous if intent.appends else None
            storage.each(
                lambda s: watching.check_unchanged([s]), intent.side_files, self.folder.path
            )
            storage.write(
                path, to_bytes(_Draft(self.staging, intent, earlier).of(written), _Commit)
            )
        return read_value(path, _Commit)


class _Draft:
    def __init__(self, staging: Staging, intent: Intent, earlier: Manifest | None) -> None:
        self._staging = staging
        self._intent = intent
        self._earlier = earlier
        self._staged: dict[str, str] = {}

    def of(self, written: Written | None) -> _Commit:
        earlier, entries = self._earlier, self._intent.entries
        if written is None:
            assert earlier
            content = earlier.json | self._inputs(Tally())
        else:
            _check_counts(written)
            tally = written.decoded.tally.load()
            self._staged |= {
                r.path: self._staging.locate(r.staged) for r in written.receipts.load()
            }
            transform = earlier["transform"] if earlier else self._transform(written.analysis)
            lists = {"rejected": self._rejected(tally), **self._inputs(tally)}
            content = describe(written, entries, earlier, transform=transform, **lists)
        content["run_id"] = self._staging.attempt
        return _Commit(manifest_bytes(content).decode(), self._staged)

    def _inputs(self, tally: Tally) -> dict[str, Any]:
        files = contents.with_what_was_read(self._intent.inputs, tally.files)
        data = contents.packed_lines(map(vars, files))
        listed = contents.list_entry("inputs", data)
        self._write(listed["path"], [data])
        members = list(
            self._earlier.json.get("contents", {}).get("members", ()) if self._earlier else ()
        )
        if tally.member_files or self._intent.old_members:
            name = f"members-{self._intent.digest}.jsonl.gz"
            members.append(self._write(name, self._member_lists(tally)))
        return {
            "contents": {"files": listed, "members": members},
            "inputs": contents.manifest_inputs(files),
        }

    def _member_lists(self, tally: Tally) -> Iterator[bytes]:
        yield contents.packed_lines(self._intent.old_members)
        for _, path in tally.member_files:  # GZIP files may be joined
            yield storage.read(self._staging.locate(path))

    def _rejected(self, tally: Tally) -> dict[str, Any]:
        earlier = self._earlier
        before: Any = earlier["rejected"] if earlier else {"count": 0, "reasons": {}, "path": None}
        if not tally.rejected:
            return dict(before)

        def blocks() -> Iterator[bytes]:
            if earlier and before["path"]:
                with storage.open_read(earlier.locate(before["path"])) as file:
                    yield from iter(lambda: file.read(1 << 20), b"")
            for _, path in tally.reject_files:
                yield from inflated_blocks(self._staging.locate(path))

        entry = self._write(f"rejected-{self._intent.digest}.jsonl", blocks())
        reasons = dict(sorted((tally.rejected + Counter(before["reasons"])).items()))
        return {"count": sum(reasons.values()), "reasons": reasons, **entry}

    def _write(self, name: str, blocks: Iterable[bytes]) -> dict[str, Any]:
        self._staged[name] = self._staging.path(name)
        sha256, size = hashlib.sha256(), 0
        with storage.create(self._staged[name]) as file:
            for block in blocks:
                file.write(block)
                sha256.update(block)
                size += len(block)
        return {"path": name, "num_bytes": size, "sha256": sha256.hexdigest()}

    def _transform(self, analysis: Analysis) -> dict[str, Any]:
        target = f"transform-{self._intent.digest}"
        files = {name: file_entry(data) for name, data in analysis.transform_files().items()}
        self._staged |= {f"{target}/{name}": f"{analysis.transform}/{name}" for name in files}
        return {
            "path": target,
            "files": files,
            "analyzed_splits": analysis.splits,
            "normalization": analysis.statistics.load().normalization,
        }


def _check_counts(written: Written) -> None:
    tally = written.decoded.tally.load()
    in_shards: Counter[str] = Counter()
    for receipt in written.receipts.load():
        in_shards[receipt.split] += receipt.num_records
    decoded = {name: split.num_records for name, split in tally.splits.items()}
    accounted = tally.accepted + tally.skipped.total() + tally.rejected.total()
    if in_shards != decoded or tally.read != accounted:
        raise JobError(
            f"the counts do not add up, so nothing is published: {tally.read} records read and "
            f"{accounted} accounted for; decoded {decoded}, and in the shards {dict(in_shards)}."
        )
