"""Check a finished run, and commit its files with their manifest. Every step can be repeated."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from beam_jobs.output import input_lists
from beam_jobs.output.description import Review, describe, manifest_bytes
from beam_jobs.output.folder import OutputFolder, file_entry
from beam_jobs.output.input_lists import InputFile
from beam_jobs.output.locking import Lease
from beam_jobs.output.manifest_swap import ChangedError
from beam_jobs.output.reporting import LOGGED, Reporter
from beam_jobs.review.quality_checks import last_runs_warnings
from schemas.errors import JobError
from shardmill.format import file_names
from shardmill.format.manifest import Manifest, checksum_of
from transforms.analyze.analysis import Analysis
from transforms.decode.tally import Tally
from transforms.io import storage, watching
from transforms.io.packed.known_members import Member
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.shuffle.repeats import FingerprintList
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, inflated_blocks, read_value, store, to_bytes
from transforms.write.written import Outcome, Receipt, Written


@dataclasses.dataclass(frozen=True)
class Intent:
    """What a run knows of its data set before any record is read.

    Attributes:
        digest: Goes into the names of the new files.
        entries: Of the manifest.
        inputs: All files that the data set has seen, those of this run last.
        old_members, old_fingerprints: Of inputs that went in before those were listed.
        side_files: They must be as planned when the run ends.
        replaces: The checksum of the manifest that the run was planned against.
        dtype: `--dtype`.
    """

    digest: str
    entries: dict[str, Any]
    inputs: list[InputFile]
    old_members: list[Member]
    old_fingerprints: list[FingerprintList]
    side_files: list[Source]
    replaces: str | None
    appends: bool
    review: Review
    dtype: str | None = None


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
    intent: StagedValue[Intent]

    def publish(self, outcome: Outcome | None, reporter: Reporter = LOGGED) -> Manifest:
        """Without an `outcome`, only the data set's list of inputs is brought up to date."""
        manifest = self.folder.previous(force=True)
        if not manifest or manifest.json.get("run_id") != self.staging.attempt:
            if (checksum_of(manifest.json) if manifest else None) != self.intent.load().replaces:
                raise ChangedError(self.folder.path)
            commit = self._prepared(outcome, manifest)
            if self.lease:
                self.lease.check()
            manifest = self.folder.commit(commit.manifest.encode(), commit.staged, manifest)
        self.folder.tidy(manifest, reporter)
        return manifest

    def _prepared(self, outcome: Outcome | None, previous: Manifest | None) -> _Commit:
        """Kept in staging, because a second try no longer finds the files that have moved."""
        path = self.staging.path("commit.json")
        if not storage.exists(path):
            intent = self.intent.load()
            earlier = previous if intent.appends else None
            storage.each(
                lambda s: watching.check_unchanged([s]), intent.side_files, self.folder.path
            )
            storage.write(
                path, to_bytes(_Draft(self.staging, intent, earlier).of(outcome, previous), _Commit)
            )
        return read_value(path, _Commit)


class _Draft:
    def __init__(self, staging: Staging, intent: Intent, earlier: Manifest | None) -> None:
        self._staging = staging
        self._intent = intent
        self._earlier = earlier
        self._staged: dict[str, str] = {}

    def of(self, outcome: Outcome | None, previous: Manifest | None) -> _Commit:
        earlier = self._earlier
        tally = outcome.written.decoded.tally.load() if outcome else Tally()
        outcome = self._named_by_content(outcome, tally, previous)
        intent = self._intent
        if outcome is None or (earlier and tally.num_known and not tally.read):  # no new record
            assert earlier
            content = earlier.json | self._inputs(tally, [], run=len(earlier.runs) - 1)
        else:
            written = outcome.written
            _check_counts(written)
            for receipt in written.receipts.load():
                self._staged[receipt.path] = self._staging.locate(receipt.staged)
                self._staged[receipt.index.path] = self._staging.locate(receipt.staged_index)
            entries = {
                **intent.entries,
                "transform": earlier["transform"] if earlier else self._transform(written.analysis),
                "rejected": self._rejected(tally),
                **self._inputs(
                    tally, outcome.repeats.load().lists, len(earlier.runs) if earlier else 0
                ),
            }
            content = describe(outcome, entries, earlier, intent.review, intent.dtype)
            intent.review.policy.enforce(last_runs_warnings(content), content["runs"][-1]["drift"])
        content["run_id"] = self._staging.attempt
        return _Commit(manifest_bytes(content).decode(), self._staged)

    def _named_by_content(
        self, outcome: Outcome | None, tally: Tally, previous: Manifest | None
    ) -> Outcome | None:
        """Gives the new files names that follow from their content.

        A reader may hold an old manifest for long, through rollbacks and overwrites. It must never
        find other records under a name that it knows.
        """
        intent = self._intent
        receipts = outcome.written.receipts.load() if outcome else []
        name = digest(
            intent.digest,
            [file.digest for file in input_lists.with_what_was_read(intent.inputs, tally.files)],
            [receipt.sha256 for receipt in receipts],
            sorted(self._earlier.files()) if self._earlier else [],
        )[:8]
        in_use = "\n".join(previous.files()) if previous else ""
        while name in in_use:  # --force writes the same content beside the live files
            name = digest(name)[:8]
        self._intent = dataclasses.replace(intent, digest=name)
        if outcome is None:
            return None
        renamed = []
        for receipt in receipts:
            before, _, after = receipt.path.rpartition(intent.digest)
            path = before + name + after
            index = receipt.index._replace(path=file_names.index_of(path))
            renamed.append(dataclasses.replace(receipt, path=path, index=index))
        stored = store(self._staging, "receipts", renamed, list[Receipt])
        return Outcome(dataclasses.replace(outcome.written, receipts=stored), outcome.repeats)

    def _inputs(
        self, tally: Tally, fingerprints: list[FingerprintList], run: int
    ) -> dict[str, Any]:
        earlier, intent = self._earlier, self._intent
        files = input_lists.with_what_was_read(intent.inputs, tally.files)
        files = [dataclasses.replace(f, run=run) if f.run > run else f for f in files]
        before = earlier.json.get("contents", {}) if earlier else {}
        members = list(before.get("members", ()))
        if intent.old_members:
            members.append(self._list("members", intent.old_members) | {"run": 0})
        if tally.member_files:  # GZIP files may be joined
            parts = (storage.read(self._staging.locate(path)) for _, path in tally.member_files)
            members.append(self._write(f"members-{intent.digest}.jsonl.gz", parts) | {"run": run})
        prints = list(before.get("fingerprints", ()))
        for own_run, lists in ((0, intent.old_fingerprints), (run, fingerprints)):
            for listed in lists:
                name = f"fingerprints-{intent.digest}-{len(prints)}.arrow"
                self._staged[name] = listed.path
                prints.append(vars(listed) | {"path": name, "run": own_run})
        listed_files = self._list("inputs", map(vars, files))
        return {
            "contents": {"files": listed_files, "members": members, "fingerprints": prints},
            "inputs": input_lists.manifest_inputs(files),
        }

    def _list(self, kind: str, rows: Iterable[Any]) -> dict[str, Any]:
        data = input_lists.packed_lines(rows)
        return self._write(input_lists.list_entry(kind, data)["path"], [data])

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
            "outputs": analysis.statistics.load().outputs,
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


# Publishing from a worker, for a template, whose launcher has exited.


def publish_detached(publisher: Publisher, outcome: Outcome) -> None:
    """A runner may repeat this at any time, also when the output has become another run's.

    Even the clearing up after a commit needs the lease: it would undo that run's commit.
    """
    lease = publisher.lease
    assert lease
    if not lease.exists():
        manifest = publisher.folder.previous(force=True)
        if manifest and manifest.json.get("run_id") == publisher.staging.attempt:
            return
    lease.check()
    publisher.publish(outcome)
    lease.release()
