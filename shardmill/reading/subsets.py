"""Splits as TFDS spells them: `train[:90%]`, `train[100:200]`, and sums of such with `+`."""

import dataclasses
import numbers
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shardmill.format import protos, split_patterns
from shardmill.format.features import Feature
from shardmill.format.index import Labels, read_index
from shardmill.format.manifest import Manifest, Shard
from shardmill.reading.slices import Slice, cut_slices, read_slice

_END = r"\s*(-?\d[\d_]*(?:\.\d+)?%|-?\d[\d_]*)?\s*"
_SLICED = re.compile(rf"(.+?)\s*\[{_END}:{_END}\]")
_LOOKS_SLICED = re.compile(r".*\[.*[:%].*")


@dataclasses.dataclass(frozen=True)
class SplitSlices:
    """What one term takes of one split, in the order in which it is stored."""

    split: str
    slices: list[Slice]

    def __len__(self) -> int:
        return sum(map(len, self.slices))


def resolve_splits(manifest: Manifest, spec: str) -> list[SplitSlices]:
    is_name = not isinstance(spec, str) or spec in manifest.splits
    # A name may have a plus in it, and a pattern may stand for such a name. But a slice is never
    # taken for a pattern's set of characters, as which `*[:80%]` would match `fold0`.
    if is_name or (
        not _LOOKS_SLICED.fullmatch(spec) and split_patterns.matching(spec, manifest.splits)
    ):
        return list(_whole_splits(manifest, spec))
    return [chosen for term in spec.split("+") for chosen in _resolve_term(manifest, term.strip())]


def _resolve_term(manifest: Manifest, term: str) -> Iterator[SplitSlices]:
    found = _SLICED.fullmatch(term)
    if not found or _LOOKS_SLICED.fullmatch(found[1]):
        if _LOOKS_SLICED.fullmatch(term):
            raise ValueError(f"{term!r} is no slice. Write train[:90%] or train[100:200].")
        yield from _whole_splits(manifest, term)
        return
    pattern, *ends = found.groups()
    splits = list(_whole_splits(manifest, pattern))
    units = {end.endswith("%") for end in ends if end}
    if len(units) > 1:
        raise ValueError(f"{term!r}: give both ends in percent, or neither")
    before, total = 0, sum(map(len, splits))
    for whole in splits:
        size = len(whole)
        if True in units:
            start, stop = (
                _position_at_percent(end, size, term)
                for end in (ends[0] or "0%", ends[1] or "100%")
            )
        else:
            bounds = slice(*(int(end) if end else None for end in ends)).indices(total)
            start, stop = bounds[0] - before, bounds[1] - before
        if start > stop:
            raise ValueError(f"{term!r} ends before it starts")
        yield SplitSlices(whole.split, list(cut_slices(whole.slices, start, stop)))
        before += size


def _position_at_percent(end: str, size: int, term: str) -> int:
    percent = Fraction(end.removesuffix("%"))
    if abs(percent) > 100:
        raise ValueError(f"{term!r}: a percentage lies between -100 and 100")
    return round((percent + 100 * (percent < 0)) * size / 100)


def _whole_splits(manifest: Manifest, pattern: str) -> Iterator[SplitSlices]:
    """A shard that several of the splits list stays in the first, so a pattern reads it once."""
    names = split_patterns.matching(pattern, manifest.splits)
    if not names:
        raise ValueError(
            f"{manifest.folder} has no split {pattern!r}. Its splits: {', '.join(manifest.splits)}"
        )
    seen: set[Shard] = set()
    for name in names:
        shards = [shard for shard in manifest.splits[name].shards if shard not in seen]
        seen.update(shards)
        yield SplitSlices(
            name, [Slice.whole(manifest, shard) for shard in shards if shard.num_records]
        )


# `classes=`: the records that have one of some classes, and those classes' new numbers.


def renumbering_table(manifest: Manifest, classes: Sequence[int | str]) -> np.ndarray:
    """Each label's new number, or -1. The last entry is for the label -1."""
    if isinstance(classes, str | bytes | set | frozenset | numbers.Integral) or not len(classes):
        raise ValueError(f"classes must be a list of labels or names, in order, not {classes!r}")
    names, count = manifest["classes"] or [], manifest.json.get("num_classes") or 0
    table = np.full(count + 1, -1, np.int64)
    for number, given in enumerate(classes):
        if isinstance(given, str) and names.count(given) == 1:
            label = names.index(given)
        elif isinstance(given, numbers.Integral) and 0 <= int(given) < count:
            label = int(given)
        else:
            named = f", named {', '.join(names[:20])}{', ...' * (len(names) > 20)}" * bool(names)
            raise ValueError(
                f"classes: {given!r} is not one class of {manifest.folder}. Its labels are 0 to "
                f"{count - 1}{named}"
            )
        if table[label] >= 0:
            raise ValueError(f"classes: {given!r} is listed twice")
        table[label] = number
    return table


def keep_classes(part: Slice, label: Feature, table: np.ndarray) -> Slice | None:
    """Only the records that have a class which `table` keeps, if there are any."""
    labels = _labels_of(part, label)
    owners = np.repeat(np.arange(len(labels.counts)), labels.counts)[table[labels.values] >= 0]
    only = np.unique(owners[(owners >= part.start) & (owners < part.stop)])
    if len(only) == len(part):
        return part
    return dataclasses.replace(part, only=only).cut(0, len(only)) if len(only) else None


def has_multi_label_record(part: Slice, label: Feature, table: np.ndarray | None) -> bool:
    """Whether a record of `part` has several classes, among those that `table` keeps."""
    labels = _labels_of(part, label)
    values = labels.values if table is None else table[labels.values]
    owners = np.repeat(np.arange(len(labels.counts)), labels.counts)
    counted = (values >= 0) & (owners >= part.start) & (owners < part.stop)
    owners, values = owners[counted], values[counted]
    return bool(np.any((owners[1:] == owners[:-1]) & (values[1:] != values[:-1])))


def _labels_of(part: Slice, label: Feature) -> Labels:
    """Returns the labels of the shard's records, from its first record to at least `part.stop`."""
    return (read_index(part.index)[1] if part.index else None) or _read_labels(part, label)


def _read_labels(part: Slice, label: Feature) -> Labels:
    rows = []
    for data in read_slice(dataclasses.replace(part, start=0)):
        values = protos.parse_record(data)[0].get(label.name)
        rows.append(np.asarray([] if values is None else values, np.int64))
    return Labels(np.array(list(map(len, rows))), np.concatenate(rows))


# A worker's part of the chosen records.


WorkerPart = tuple[int, int] | Sequence[tuple[int, int]]


def index_and_count(shard: Any) -> tuple[int, int]:
    """Pairs within pairs, such as a rank and one of its workers, as one pair."""
    index, count = 0, 1
    try:
        for own, of in [shard] if isinstance(shard[0], numbers.Integral) else shard:
            if not (isinstance(own + of, numbers.Integral) and 0 <= own < of):
                raise ValueError
            index, count = index * of + own, count * of
    except (TypeError, ValueError, IndexError):
        raise ValueError(
            f"shard must be (index, count) with 0 <= index < count, not {shard}"
        ) from None
    return int(index), int(count)


def worker_share(
    groups: Sequence[Sequence[Slice]], index: int, count: int, equal: bool
) -> list[list[Slice]]:
    """A stretch of each group. Parts differ by at most one record, or with `equal` by none."""
    own: list[list[Slice]] = []
    dealt = 0
    for group in groups:
        each, spare = divmod(sum(map(len, group)), count)
        sizes = [each + ((worker - dealt) % count < spare) for worker in range(count)]
        dealt += spare
        start = sum(sizes[:index])
        own.append(list(cut_slices(group, start, start + sizes[index])))
    if equal:
        total = sum(len(part) for group in groups for part in group)
        if 0 < total < count:
            raise ValueError(f"equal_parts: {total} records leave each of {count} parts empty")
        if index < total % count:  # the spare records went to the first parts
            largest = max(own, key=lambda slices: sum(map(len, slices)))
            largest[:] = cut_slices(largest, 0, sum(map(len, largest)) - 1)
    return own
