"""Turns a reader's arguments into the features and the records that it has to read."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardmill import storage
from shardmill.errors import DataLossError
from shardmill.format.features import Feature, features_to_json, label_among
from shardmill.format.index import lists_labels
from shardmill.format.manifest import Manifest, read_manifest
from shardmill.reading import order, subsets
from shardmill.reading.cache import Cache
from shardmill.reading.slices import Slice, check_size
from shardmill.reading.subsets import SplitSlices, keep_classes, renumbering_table, resolve_splits

# The default shuffle buffer holds this many records, unless they would exceed this size on disk.
_SHUFFLE_RECORDS = 10_000
_SHUFFLE_BYTES = 256 << 20


@dataclasses.dataclass(frozen=True)
class Selection:
    """The features and the records that a reader was asked for.

    Attributes:
        manifest: The data set's manifest.
        features: All features of the selected splits.
        wanted: The names of the features that the caller asked for.
        groups: A list of slices for each selected split, in the order in which they are stored.
            When workers share the records of several runs, there is a list for each run's part of a
            split.
        classes: With `classes=`, the table of each label's new number. See
            `subsets.renumbering_table`.
        first_run: The digest of the first run, if the records were written by several runs.
    """

    manifest: Manifest
    features: dict[str, Feature]
    wanted: tuple[str, ...]
    groups: Sequence[Sequence[Slice]]
    classes: np.ndarray | None = None
    first_run: str | None = None

    @functools.cached_property
    def slices(self) -> tuple[Slice, ...]:
        """All slices. The groups alternate, so that splits are mixed even without shuffling."""
        rows = itertools.zip_longest(*self.groups)
        return tuple(part for row in rows for part in row if part is not None)

    @functools.cached_property
    def num_records(self) -> int:
        return sum(map(len, self.slices))

    @functools.cached_property
    def digest(self) -> str:
        """Identifies the records, their order and their scaling, wherever the data set lies."""
        hashes = {
            self.manifest.locate(shard["path"]): shard.get("first_sha256", shard["sha256"])
            for split in self.manifest["splits"].values()
            for shard in split["shards"]
        }
        described: list[object] = [
            features_to_json(self.features),
            self.first_run,
            self.cycle_length,
        ]
        for part in self.slices:
            only = None if part.only is None else part.only.tolist()
            described.append([hashes[part.path], int(part.start), int(part.stop), only])
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def label(self) -> Feature | None:
        return label_among(self.features)

    @property
    def num_classes(self) -> int | None:
        known: int | None = self.manifest.json.get("num_classes")
        return known if self.classes is None else int(self.classes.max()) + 1

    @property
    def cycle_length(self) -> int:
        """The number of shards that are open at once and give a record in turn.

        If splits share shards, a split consists of several folders, and a shard is a fair sample
        only of its own folder. The cycle then grows to the number of folders, up to a limit.
        """
        if not self.manifest.parts:
            return order.CYCLE_LENGTH
        folders = {posixpath.dirname(part.path) for part in self.slices}
        return min(max(order.CYCLE_LENGTH, len(folders)), order.MAX_OPEN_SHARDS)

    @property
    def lanes(self) -> order.Lanes | None:
        """The lanes that mix several runs in a shuffled epoch, or None if there is only one run."""
        if not self.first_run or not self.slices:
            return None
        return order.Lanes.of(self.slices, self.first_run)

    @property
    def record_bytes(self) -> float:
        """The average size of a record on disk, in bytes."""
        size = sum(part.num_bytes for part in self.slices)
        return max(size, 1) / max(sum(part.total for part in self.slices), 1)

    def with_companions(self, names: Sequence[str]) -> dict[str, Feature]:
        """Returns the features `names`, together with the features that their values depend on."""
        needed = {other for name in names for other in (name, *self.features[name].companions)}
        return {name: feature for name, feature in self.features.items() if name in needed}

    def buffer_size(self, asked: int | None) -> int:
        """Returns the number of records to shuffle among: `asked`, or else the default."""
        if asked is not None:
            return require_count("shuffle_buffer", asked)
        records = sum(part.total for part in self.slices)
        size = sum(part.num_bytes for part in self.slices)
        return max(1, min(_SHUFFLE_RECORDS, _SHUFFLE_BYTES * records // max(size, 1)))

    def warn_if_unindexed(self) -> None:
        """Warns once if a shard has no index. A reader calls this when it will skip records."""
        if not all(part.index for part in self.slices):
            _warn_once_of_no_index(self.manifest.folder)


def select(
    path: storage.PathLike,
    split: str,
    features: Sequence[str] | None,
    shard: subsets.WorkerPart | None = None,
    equal_parts: bool = False,
    classes: Sequence[int | str] | None = None,
    version: int | None = None,
    cache_dir: storage.PathLike | None = None,
    cache_size: float | None = None,
) -> Selection:
    """Reads the manifest, finds the records to read, and checks the sizes of their shards.

    The slices in `split` are applied first, then `classes`, and last the worker's `shard`. The
    arguments mean the same as in `shardmill.load`.
    """
    manifest = read_manifest(path, version=version)
    if fault := next(manifest.count_faults(), None):
        raise DataLossError(manifest.folder, fault)
    chosen = resolve_splits(manifest, split)
    available = _common_features(manifest, chosen, split)
    wanted = [features] if isinstance(features, str) else features or available
    for name in wanted:
        if name not in available:
            raise ValueError(
                f"{split!r} has no feature {name!r}. Its features: {', '.join(available)}"
            )
    index, count = subsets.index_and_count(shard or (0, 1))
    groups = [taken.slices for taken in chosen]
    if cache_dir is not None:
        cache = Cache(cache_dir, cache_size, _hashes_of_splits(manifest, chosen))
        groups = [[dataclasses.replace(part, cache=cache) for part in group] for group in groups]
    elif cache_size is not None:
        raise ValueError("cache_size limits the folder cache_dir, so pass cache_dir too.")
    label = label_among(available)
    table = None
    with ThreadPoolExecutor(16) as pool:
        if classes is not None:
            if not label:
                raise ValueError(f"The option classes needs labels, and {split!r} has none.")
            table = renumbering_table(manifest, classes)
            if lists_labels(label):
                keep = functools.partial(keep_classes, label=label, table=table)
                groups = [list(filter(None, pool.map(keep, group))) for group in groups]
        runs = list(dict.fromkeys(order.run_of(part) for group in groups for part in group))
        if len(runs) > 1 and count > 1:
            # Each group is shared out by itself, so every worker gets a share of every run.
            groups = [series for group in groups for series in order.group_by_folder_and_run(group)]
        groups = subsets.worker_share(groups, index, count, equal_parts)
        first_run = runs[0] if len(runs) > 1 else None
        selection = Selection(manifest, available, tuple(wanted), groups, table, first_run)
        list(pool.map(check_size, selection.slices))
    if any(part.skips for part in selection.slices):
        selection.warn_if_unindexed()
    return selection


def require_count(name: str, value: int, least: int = 1) -> int:
    """Returns `value`, or raises `ValueError` unless it is a whole number of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")
    return value


def _hashes_of_splits(manifest: Manifest, chosen: list[SplitSlices]) -> list[str]:
    """Returns the hashes of all shards and indexes of the chosen splits."""
    shards = [shard for taken in chosen for shard in manifest.splits[taken.split].shards]
    return [file.sha256 for shard in shards for file in (shard, shard.index) if file]


def _common_features(
    manifest: Manifest, chosen: list[SplitSlices], spec: str
) -> dict[str, Feature]:
    """Returns the features of the chosen splits, which must be the same in all of them."""
    first = manifest.splits[chosen[0].split].features
    for other in chosen[1:]:
        theirs = manifest.splits[other.split].features
        if unlike := sorted(n for n in {*first, *theirs} if first.get(n) != theirs.get(n)):
            raise ValueError(
                f"{spec!r} matches splits with unlike features: {chosen[0].split} and "
                f"{other.split} differ in {', '.join(unlike)}"
            )
    return first


@functools.cache
def _warn_once_of_no_index(folder: str) -> None:
    logging.getLogger("shardmill").warning(
        "%s has shards without an index, so finding a record means reading all the records before "
        "it. Run `shardmill index` to add the indexes.",
        folder,
    )
