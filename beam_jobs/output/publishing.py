"""Check a finished run's counts, describe it in a manifest, and commit it."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np

from beam_jobs.output.folder import OutputFolder, file_entry
from beam_jobs.output.locking import Lease
from schemas.errors import JobError
from shardmill.format.features import Feature, features_to_json
from shardmill.format.manifest import FORMAT_VERSION, Manifest
from shardmill.locations import join
from transforms.io import storage
from transforms.work import Work


@dataclasses.dataclass(frozen=True)
class Publisher:
    """Reads all that it needs from staging, so it can run in the launcher or on a worker."""

    work: Work
    folder: OutputFolder
    lease: Lease | None

    def publish(self) -> Manifest:
        work = self.work
        origin = storage.read_json(work.path("origin.json"))
        digest = origin.pop("digest")
        earlier = self.folder.manifest() if work.appends else None
        receipts = sorted(storage.read_json(work.path("written.json")), key=lambda r: r["path"])
        figures = storage.read_json(work.path("figures.json"))
        self._check_counts(receipts)

        staged = {receipt["path"]: work.path(receipt["staged"]) for receipt in receipts}
        splits = self._splits(receipts, figures["normalization"], earlier)
        labels = [int(label) + 1 for split in splits.values() for label in split["label_counts"]]
        num_classes = max(
            work.schema.num_classes, earlier["num_classes"] or 0 if earlier else 0, *labels
        )
        content = {
            "format_version": FORMAT_VERSION,
            **origin,
            "splits": splits,
            "statistics": figures["statistics"],
            "classes": work.classes,
            "class_ids": work.schema.class_ids,
            "num_classes": len(work.classes) if work.classes else num_classes or None,
            "counts": self._counts(earlier),
            "rejected": self._rejected(f"rejected-{digest}.jsonl", staged, earlier),
            "transform": earlier["transform"]
            if earlier
            else self._transform(digest, figures, staged),
            "schema": dataclasses.replace(work.schema, classes=None, class_ids=None).to_json(),
        }
        content["inputs"] = content.pop("inputs")  # the longest goes last
        if self.lease:
            self.lease.check()
        manifest = self.folder.commit(content, staged)
        self.folder.repair(manifest)
        self.folder.clear_staging()
        return manifest

    def publish_and_release(self, _: Any) -> None:
        """As the pipeline's last step. A retry after the staging is gone has nothing left to do."""
        if storage.exists(self.work.path("origin.json")):
            self.publish()
        if self.lease:
            self.lease.release()

    def _check_counts(self, receipts: list[dict[str, Any]]) -> None:
        tally = self.work.decoded
        written: Counter[str] = Counter()
        for receipt in receipts:
            written[receipt["split"]] += receipt["num_records"]
        decoded = {name: split.num_records for name, split in tally.splits.items()}
        accounted = tally.accepted + tally.skipped.total() + tally.rejected.total()
        if written != decoded or tally.read != accounted:
            raise JobError(
                f"the counts do not add up, so nothing is published: {tally.read} records read and "
                f"{accounted} accounted for; decoded {decoded}, and in the shards {dict(written)}."
            )

    def _splits(
        self,
        receipts: list[dict[str, Any]],
        normalization: dict[str, Any],
        earlier: Manifest | None,
    ) -> dict[str, Any]:
        work = self.work
        splits = dict(earlier["splits"]) if earlier else {}
        for name, tally in work.decoded.splits.items():
            declared = work.schema.features(name) | tally.extra
            features = features_to_json(
                {n: _as_stored(f, normalization) for n, f in declared.items() if f.stored}
            )
            before = splits.get(name, {"features": {}, "shards": [], "label_counts": {}})
            for key, entry in before["features"].items():
                if features.setdefault(key, entry) != entry:
                    raise JobError(f"{name}: the new records' {key} is unlike the data set's.")
            labels = tally.labels
            if work.schema.classes is None and work.classes:
                labels = Counter({str(work.classes.index(n)): c for n, c in labels.items()})
            labels = labels + Counter(before["label_counts"])
            keys = ("path", "num_records", "num_bytes", "sha256")
            shards = before["shards"] + [
                {k: r[k] for k in keys} for r in receipts if r["split"] == name
            ]
            splits[name] = {
                "num_records": sum(shard["num_records"] for shard in shards),
                "features": features,
                "shards": shards,
                "label_counts": {label: labels[label] for label in sorted(labels, key=int)},
            }
        return dict(sorted(splits.items()))

    def _counts(self, earlier: Manifest | None) -> dict[str, int]:
        tally = self.work.decoded
        counts = {
            "read": tally.read,
            "written": tally.accepted,
            "skipped": tally.skipped.total(),
            "rejected": tally.rejected.total(),
        }
        return {key: n + (earlier["counts"][key] if earlier else 0) for key, n in counts.items()}

    def _rejected(
        self, name: str, staged: dict[str, str], earlier: Manifest | None
    ) -> dict[str, Any]:
        tally = self.work.decoded
        before: Any = earlier["rejected"] if earlier else {"count": 0, "reasons": {}, "path": None}
        if not tally.rejected:
            return dict(before)
        parts = [join(self.work.staging, path) for _, path in sorted(tally.reject_files)]
        if before["path"]:
            parts.insert(0, join(self.folder.path, before["path"]))
        staged[name] = self.work.path(name)
        with storage.create(staged[name]) as file:
            size = sum(file.write(storage.read(part)) for part in parts)
        reasons = dict(sorted((tally.rejected + Counter(before["reasons"])).items()))
        return {"count": sum(reasons.values()), "reasons": reasons, "path": name, "num_bytes": size}

    def _transform(
        self, digest: str, figures: dict[str, Any], staged: dict[str, str]
    ) -> dict[str, Any]:
        source, target = self.work.path("transform"), f"transform-{digest}"
        files = {}
        for found in storage.walk(source):
            name = found.path[len(source) + 1 :]
            files[name] = file_entry(storage.read(found.path))
            staged[f"{target}/{name}"] = found.path
        return {
            "path": target,
            "files": files,
            "analyzed_splits": self.work.analyzed_splits(self.work.decoded.splits),
            "normalization": figures["normalization"],
        }


def _as_stored(feature: Feature, normalization: dict[str, Any]) -> Feature:
    """The feature as the reader meets it: floats are finished, narrow integers are not."""
    if not feature.analyzed:
        return feature
    if feature.encoding != "raw":
        return dataclasses.replace(feature, scale=1.0, offset=0.0)
    factor, shift = (np.array(normalization[feature.name][key]) for key in ("scale", "offset"))
    scale, offset = factor * feature.scale, factor * feature.offset + shift
    return dataclasses.replace(feature, scale=scale.tolist(), offset=offset.tolist())
