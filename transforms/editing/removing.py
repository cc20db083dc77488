"""The stage of `shardmill remove`, which copies shards without their unwanted records."""

import dataclasses
import functools
import itertools
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.record_names import RecordNames
from shardmill.format import index, padding
from shardmill.format.features import Feature, features_from_json, label_among
from shardmill.reading.arrays import Decoder
from transforms.editing.copying import CopiedShard, PublishedShard, batched, copy_records
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue
from transforms.tasks import Stage, Task


@dataclasses.dataclass(frozen=True)
class Unwanted:
    """Chooses the records that have one of these ids or groups, or that one of these runs wrote.

    Attributes:
        runs: The numbers of the runs, counted from 0.
    """

    ids: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    runs: frozenset[int] = frozenset()

    @property
    def has_names(self) -> bool:
        return bool(self.ids or self.groups)


@dataclasses.dataclass
class Loss:
    """The records that one run loses in one shard, because of their ids or groups.

    Attributes:
        labels: How often each label occurs in those records.
        ids: The ids of those records.
        groups: The groups of those records.
    """

    num_records: int = 0
    labels: Counter[str] = dataclasses.field(default_factory=Counter)
    ids: set[str] = dataclasses.field(default_factory=set)
    groups: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class SearchedShard:
    """What was found in one shard.

    Attributes:
        path: The shard's path, relative to the data set's folder.
        num_removed: How many of its records are unwanted.
        losses: The records with unwanted ids or groups, by their run.
        groups_left: The groups of the other records, by their run.
        copy: The shard without the unwanted records, if it has both kinds and is to be rewritten.
    """

    path: str
    num_removed: int = 0
    losses: dict[int, Loss] = dataclasses.field(default_factory=dict)
    groups_left: dict[int, set[str]] = dataclasses.field(default_factory=dict)
    copy: CopiedShard | None = None


@dataclasses.dataclass(frozen=True)
class Search:
    """A search through the shards of one version of a data set.

    Attributes:
        splits: The manifest's `splits`, from `provenance.splits_with_runs`.
    """

    folder: str
    splits: dict[str, Any]
    schema: Schema
    unwanted: Unwanted

    @functools.cached_property
    def shards(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """The name of a split that lists each shard, and the shard's entry, by the shard's path."""
        return {
            entry["path"]: (name, entry)
            for name, split in self.splits.items()
            for entry in split["shards"]
        }

    def shard(self, path: str) -> PublishedShard:
        return PublishedShard(self.folder, self.shards[path][1])

    def features(self, path: str) -> dict[str, Feature]:
        return features_from_json(self.splits[self.shards[path][0]]["features"])

    def in_shard(self, path: str) -> tuple[SearchedShard, np.ndarray]:
        """Returns what a shard holds, and a bool for each record that says whether it stays.

        The shard is read only if there are ids or groups to look for.
        """
        result, runs = SearchedShard(path), self.shard(path).runs()
        stays = ~np.isin(runs, list(self.unwanted.runs))
        if self.unwanted.has_names:
            names = RecordNames.of(self.schema, posixpath.dirname(path))
            features, start = self.features(path), 0
            for count, columns in _decoded(self.shard(path), features, names):
                rows = slice(start, start + count)
                stays[rows] &= ~self._note(result, columns, runs[rows], names, features)
                start += count
        result.num_removed = int(np.count_nonzero(~stays))
        return result, stays

    def _note(
        self,
        result: SearchedShard,
        columns: Mapping[str, Any],
        runs: np.ndarray,
        names: RecordNames,
        features: Mapping[str, Feature],
    ) -> np.ndarray:
        """Enters a batch in `result`, and returns which of its records have an unwanted name."""
        nameless, label = [""] * len(runs), label_among(features)
        ids, groups = names.ids(columns) or nameless, names.groups(columns) or nameless
        is_named = np.zeros(len(runs), bool)
        for row, (run, record_id, group) in enumerate(zip(runs.tolist(), ids, groups, strict=True)):
            if record_id in self.unwanted.ids or group in self.unwanted.groups:
                is_named[row] = True
                loss = result.losses.setdefault(run, Loss())
                loss.num_records += 1
                loss.ids.add(record_id)
                loss.groups.add(group)
                if label:
                    loss.labels.update(_count_labels(label, columns, row))
            elif group:
                result.groups_left.setdefault(run, set()).add(group)
        return is_named


def _decoded(
    shard: PublishedShard, features: Mapping[str, Feature], names: RecordNames
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the size of each batch of records, with their ids, groups and labels as columns."""
    wanted = {*names.id_features, *names.group_features}
    if missing := sorted(wanted - features.keys()):
        raise JobError(
            f"{shard.path} does not store the feature {missing[0]}, by which its records are "
            "named. Nothing was changed."
        )
    if label := label_among(features):
        wanted |= {label.name, *label.companions}
    decoder = Decoder({name: features[name] for name in features if name in wanted})
    for records in batched(shard.records()):
        try:
            yield len(records), decoder.batch(records)
        except ValueError as error:
            cause = f"a record does not fit the manifest: {error}"
            raise JobError(f"{shard.path}: {cause}. Nothing was changed.") from None


def _count_labels(label: Feature, columns: Mapping[str, Any], row: int) -> dict[str, int]:
    """Counts one record's labels as a job counts them, which is without padding."""
    record = {
        name: columns[name][row] for name in (label.name, *label.companions) if name in columns
    }
    real = padding.real_steps(label, record, np)
    values = record[label.name] if real is None else record[label.name][real]
    labels, counts = np.unique(values, return_counts=True)
    return dict(zip(map(str, labels.tolist()), counts.tolist(), strict=True))


@dataclasses.dataclass(frozen=True)
class Searched:
    """The result of the stage, which has an item for each shard."""

    shards: list[SearchedShard]


@dataclasses.dataclass(frozen=True)
class RemoveRecords(Stage[StagedValue[Search], Searched]):
    """Searches every shard, and stages a copy of each shard that loses only some of its records.

    Attributes:
        compression: The data set's `--compression`.
    """

    staging: Staging
    compression: str
    task_noun = "searches of shards"
    progress_name = "remove"

    def list_tasks(self, state: StagedValue[Search]) -> Sequence[Task]:
        shards = enumerate(state.load().shards.items())
        return [
            Task(str(number), entry["num_bytes"], path) for number, (path, (_, entry)) in shards
        ]

    def run_task(self, state: StagedValue[Search], work: str) -> SearchedShard:
        search = state.load()
        result, stays = search.in_shard(work)
        if stays.any() and not stays.all():
            shard, label = search.shard(work), index.listed_label(search.features(work))
            records = itertools.compress(shard.records(), stays)
            runs = shard.runs()[stays]
            result.copy = copy_records(self.staging, records, runs, self.compression, label)
        return result

    def combine(self, state: StagedValue[Search], results: list[SearchedShard]) -> Searched:
        return Searched(results)
