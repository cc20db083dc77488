"""Which features and which records a reader is asked for."""

import dataclasses
import itertools
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from shardmill import locations
from shardmill.errors import DataLossError, TruncatedError
from shardmill.format import split_patterns
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, Shard, Split, read_manifest
from shardmill.format.records import PROTOBUF_LIMIT, iter_records

# Both readers take a record in turn from this many shards. It is fixed, and not the number of
# cores, so that the order is the same on every machine.
CYCLE_LENGTH = 8
# A shard is a fair sample only of its own part, so a split of many parts is read from more shards
# at once. Each is an open file.
_MAX_CYCLE_LENGTH = 64


class Slice(NamedTuple):
    """The records `start` to `stop` of a shard that holds `total`."""

    path: str
    start: int
    stop: int
    total: int
    num_bytes: int


@dataclasses.dataclass(frozen=True)
class Selection:
    manifest: Manifest
    features: dict[str, Feature]  # all that the splits have
    wanted: tuple[str, ...]
    slices: tuple[Slice, ...]

    @property
    def num_records(self) -> int:
        return sum(part.stop - part.start for part in self.slices)

    @property
    def cycle_length(self) -> int:
        """The shards that take turns."""
        if not self.manifest.parts:
            return CYCLE_LENGTH
        folders = {posixpath.dirname(part.path) for part in self.slices}
        return min(max(CYCLE_LENGTH, len(folders)), _MAX_CYCLE_LENGTH)

    def with_companions(self, names: Sequence[str]) -> dict[str, Feature]:
        """`names`, and the stored features that their values depend on."""
        needed = {other for name in names for other in (name, *self.features[name].companions)}
        return {name: feature for name, feature in self.features.items() if name in needed}

    def buffer_size(self, asked: int | None) -> int:
        """The records to shuffle among: 10,000, or as many as fill 256 MiB on disk."""
        if asked is not None:
            return require_positive("shuffle_buffer", asked)
        records = sum(part.total for part in self.slices)
        size = sum(part.num_bytes for part in self.slices)
        return max(1, min(10_000, (256 << 20) * records // max(size, 1)))


def select(
    path: locations.PathLike,
    split: str,
    features: Sequence[str] | None,
    shard: tuple[int, int] | None,
) -> Selection:
    manifest = read_manifest(path)
    if fault := next(manifest.count_faults(), None):
        raise DataLossError(manifest.folder, fault)
    splits = _matching_splits(manifest, split)
    available = _common_features(splits, split)
    wanted = [features] if isinstance(features, str) else features or available
    for name in wanted:
        if name not in available:
            raise ValueError(
                f"{split!r} has no feature {name!r}. Its features: {', '.join(available)}"
            )
    index, count = shard or (0, 1)
    if not 0 <= index < count:
        raise ValueError(f"shard must be (index, count) with 0 <= index < count, not {shard}")
    slices = _slices(manifest, _without_repeats(splits.values()), index, count)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check_size, slices))
    return Selection(manifest, available, tuple(wanted), slices)


def require_positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return value


def read_slice(part: Slice) -> Iterator[bytes]:
    """Yields a slice's records, and checks the count when it reaches the end of the shard."""
    count = offset = 0
    try:
        records = iter_records(part.path, max_record_size=PROTOBUF_LIMIT)
    except FileNotFoundError:
        raise _missing(part) from None
    for count, record in enumerate(records, start=1):
        # The consumer may never ask for more, so the stream's end is read before the last record.
        if count == part.total and next(records, None):
            raise DataLossError(part.path, f"more than the manifest's {part.total} records")
        offset = record.next_offset
        if count > part.start:
            yield record.data
        if count == part.stop:
            return
    raise TruncatedError(part.path, f"the manifest lists {part.total} records", count, offset)


def _matching_splits(manifest: Manifest, pattern: str) -> dict[str, Split]:
    names = split_patterns.matching(pattern, manifest.splits)
    if not names:
        raise ValueError(
            f"{manifest.folder} has no split {pattern!r}. Its splits: {', '.join(manifest.splits)}"
        )
    return {name: manifest.splits[name] for name in names}


def _common_features(splits: dict[str, Split], pattern: str) -> dict[str, Feature]:
    (first_name, first), *others = splits.items()
    for name, split in others:
        names = {*first.features, *split.features}
        if unlike := sorted(n for n in names if first.features.get(n) != split.features.get(n)):
            raise ValueError(
                f"{pattern!r} matches splits with unlike features: {first_name} and {name} "
                f"differ in {', '.join(unlike)}"
            )
    return first.features


def _without_repeats(splits: Iterable[Split]) -> list[Split]:
    """A shard that several of the splits list stays in the first, so a pattern reads it once."""
    seen: set[Shard] = set()
    kept = []
    for split in splits:
        shards = tuple(shard for shard in split.shards if shard not in seen)
        seen.update(shards)
        total = sum(shard.num_records for shard in shards)
        kept.append(dataclasses.replace(split, shards=shards, num_records=total))
    return kept


def _slices(manifest: Manifest, splits: list[Split], index: int, count: int) -> tuple[Slice, ...]:
    """One worker's part: a run of records from each split. Parts differ by at most one record."""
    by_split = []
    dealt = 0
    for split in splits:
        each, spare = divmod(split.num_records, count)
        sizes = [each + ((worker - dealt) % count < spare) for worker in range(count)]
        dealt += spare
        start = sum(sizes[:index])
        stop = start + sizes[index]
        parts = []
        for shard in split.shards:
            total = shard.num_records
            if max(start, 0) < min(stop, total):
                path = manifest.locate(shard.path)
                parts.append(Slice(path, max(start, 0), min(stop, total), total, shard.num_bytes))
            start, stop = start - total, stop - total
        by_split.append(parts)
    # Shards of several splits alternate, so that a pattern mixes them even without shuffling.
    return tuple(part for row in itertools.zip_longest(*by_split) for part in row if part)


def check_size(part: Slice) -> None:
    try:
        size = locations.size(part.path)
    except FileNotFoundError:
        raise _missing(part) from None
    if size != part.num_bytes:
        raise DataLossError(
            part.path,
            f"the shard has {size:,} bytes and the manifest says {part.num_bytes:,}: "
            "it was cut or changed",
        )


def _missing(part: Slice) -> DataLossError:
    return DataLossError(part.path, "the manifest lists this shard, and it is missing")
