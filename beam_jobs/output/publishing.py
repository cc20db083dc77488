"""Check a finished run's counts, and commit its files with their manifest."""

import dataclasses
from collections import Counter
from typing import Any

from beam_jobs.output.description import describe
from beam_jobs.output.folder import OutputFolder, file_entry
from beam_jobs.output.locking import Lease
from schemas.errors import JobError
from shardmill.format.manifest import Manifest
from transforms.analyze.analysis import Analysis
from transforms.decode.tally import Tally
from transforms.io import storage
from transforms.staging.folder import Staging
from transforms.staging.stored import Stored
from transforms.write.written import Written


@dataclasses.dataclass(frozen=True)
class Publisher:
    """Reads all that it needs from staging, so it can run in the launcher or on a worker.

    Attributes:
        digest: Goes into the names of the new files.
        made_from: The manifest's entries that are known before any record is read.
    """

    staging: Staging
    folder: OutputFolder
    lease: Lease | None
    digest: str
    made_from: Stored[dict[str, Any]]
    appends: bool

    def publish(self, written: Written) -> Manifest:
        _check_counts(written)
        earlier = self.folder.manifest() if self.appends else None
        staged = {r.path: self.staging.locate(r.staged) for r in written.receipts.load()}
        content = describe(
            written,
            self.made_from.load(),
            earlier,
            rejected=self._rejected(written.decoded.tally.load(), staged, earlier),
            transform=earlier["transform"]
            if earlier
            else self._transform(written.analysis, staged),
        )
        if self.lease:
            self.lease.check()
        manifest = self.folder.commit(content, staged)
        self.folder.repair(manifest)
        self.folder.clear_staging()
        return manifest

    def publish_and_release(self, written: Written) -> None:
        """As the pipeline's last step. A retry after the staging is gone has nothing left to do."""
        if storage.exists(self.made_from.path):
            self.publish(written)
        if self.lease:
            self.lease.release()

    def _rejected(
        self, tally: Tally, staged: dict[str, str], earlier: Manifest | None
    ) -> dict[str, Any]:
        before: Any = earlier["rejected"] if earlier else {"count": 0, "reasons": {}, "path": None}
        if not tally.rejected:
            return dict(before)
        parts = [self.staging.locate(path) for _, path in tally.reject_files]
        if earlier and before["path"]:
            parts.insert(0, earlier.locate(before["path"]))
        name = f"rejected-{self.digest}.jsonl"
        staged[name] = self.staging.path(name)
        with storage.create(staged[name]) as file:
            size = sum(file.write(storage.read(part)) for part in parts)
        reasons = dict(sorted((tally.rejected + Counter(before["reasons"])).items()))
        return {"count": sum(reasons.values()), "reasons": reasons, "path": name, "num_bytes": size}

    def _transform(self, analysis: Analysis, staged: dict[str, str]) -> dict[str, Any]:
        target = f"transform-{self.digest}"
        files = {name: file_entry(data) for name, data in analysis.transform_files().items()}
        staged |= {f"{target}/{name}": f"{analysis.transform}/{name}" for name in files}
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
