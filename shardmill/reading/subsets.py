"""The three ways to read only some of a data set's records.

The argument `split` can name slices as TFDS does, such as `train[:90%]` or `train[100:200]`, and
can join several with `+`. The option `classes` keeps the records of some classes. The option
`shard` keeps one worker's share. Each of them results in slices of shards.
"""

import dataclasses
import numbers
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from shardmill.format import protos, split_patterns
from shardmill.format.features import Feature
from shardmill.format.index import Labels
from shardmill.format.manifest import Manifest, Shard
from shardmill.reading.slices import Slice, cut_slices, index_of, read_slice

# The readers' option `shard`: a pair `(index, count)`, or a list of pairs for a part of a part.
WorkerPart = tuple[int, int] | Sequence[tuple[int, int]]

_END = r"\s*(-?\d[\d_]*(?:\.\d+)?%|-?\d[\d_]*)?\s*"
_SLICED = re.compile(rf"(.+?)\s*\[{_END}:{_END}\]")
_LOOKS_SLICED = re.compile(r".*\[.*[:%].*")


@dataclasses.dataclass(frozen=True)
class SplitSlices:
    """The records that one term, such as `train[:90%]`, takes from one split, in stored order."""

    split: str
    slices: list[Slice]

    def __len__(self) -> int:
        return sum(map(len, self.slices))


def resolve_splits(manifest: Manifest, spec: str) -> list[SplitSlices]:
    """Returns the records that a reader's argument `split` names, for each term and split.

    If two terms overlap, as in `train+train[:10%]`, the shared records are listed twice.
    """
    is_name = not isinstance(spec, str) or spec in manifest.splits
    # A split's name may contain a plus, so the whole text is first tried as a name or a pattern.
    # Text that looks like a slice is never tried as a pattern: a glob would take the brackets of
    # `*[:80%]` for a set of characters, and would match `fold0`.
    if is_name or (
        not _LOOKS_SLICED.fullmatch(spec) and split_patterns.matching(spec, manifest.splits)
    ):
        return list(_whole_splits(manifest, spec))
    return [chosen for term in spec.split("+") for chosen in _resolve_term(manifest, term.strip())]


def _resolve_term(manifest: Manifest, term: str) -> Iterator[SplitSlices]:
    """Yields the records that one term takes from each split that it matches.

    Percentages apply to each split by itself. Positions count across all matching splits.
    """
    found = _SLICED.fullmatch(term)
    if not found or _LOOKS_SLICED.fullmatch(found[1]):
        if _LOOKS_SLICED.fullmatch(term):
            raise ValueError(
                f"{term!r} is not a valid slice. Write one like train[:90%] or train[100:200]."
            )
        yield from _whole_splits(manifest, term)
        return
    pattern, *ends = found.groups()
    splits = list(_whole_splits(manifest, pattern))
    in_percent = [end.endswith("%") for end in ends if end]
    if any(in_percent) and not all(in_percent):
        raise ValueError(f"{term!r} mixes units. Give both ends in percent, or neither.")
    before, total = 0, sum(map(len, splits))
    for whole in splits:
        size = len(whole)
        if any(in_percent):
            start = _position_at_percent(ends[0] or "0%", size, term)
            stop = _position_at_percent(ends[1] or "100%", size, term)
        else:
            bounds = slice(*(int(end) if end else None for end in ends)).indices(total)
            start, stop = bounds[0] - before, bounds[1] - before
        if start > stop:
            raise ValueError(f"{term!r} ends before it starts.")
        yield SplitSlices(whole.split, list(cut_slices(whole.slices, start, stop)))
        before += size


def _position_at_percent(end: str, size: int, term: str) -> int:
    """Returns the position that an end such as `90%` or `-10%` stands for among `size` records."""
    percent = Fraction(end.removesuffix("%"))
    if abs(percent) > 100:
        raise ValueError(f"The percentages in {term!r} must lie between -100 and 100.")
    if percent < 0:
        percent += 100
    return round(percent * size / 100)


def _whole_splits(manifest: Manifest, pattern: str) -> Iterator[SplitSlices]:
    """Yields all records of each split that matches `pattern`.

    If several of these splits list the same shard, only the first keeps it, so that the shard is
    read once.
    """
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


def renumbering_table(manifest: Manifest, classes: Sequence[int | str]) -> np.ndarray:
    """Returns an int64 array that maps each stored label to its place in `classes`, or to -1.

    The array has an extra last entry, so that indexing it with the label -1 gives -1.
    """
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
            shown = [*names[:20], "..."] if len(names) > 20 else names
            named = f", named {', '.join(shown)}" if names else ""
            raise ValueError(
                f"{given!r} in classes does not name exactly one class of {manifest.folder}. "
                f"The labels of that data set are 0 to {count - 1}{named}."
            )
        if table[label] >= 0:
            raise ValueError(f"The class {given!r} is listed twice in classes.")
        table[label] = number
    return table


def keep_classes(part: Slice, label: Feature, table: np.ndarray) -> Slice | None:
    """Returns `part` with only the records whose class `table` keeps, or None if none is left."""
    labels = _labels_of(part, label)
    owners = _record_numbers(labels)[table[labels.values] >= 0]
    only = np.unique(owners[(owners >= part.start) & (owners < part.stop)])
    if len(only) == len(part):
        return part
    return dataclasses.replace(part, only=only).cut(0, len(only)) if len(only) else None


def has_multi_label_record(part: Slice, label: Feature, table: np.ndarray | None) -> bool:
    """Returns whether a record of `part` has several classes, among those that `table` keeps."""
    labels = _labels_of(part, label)
    values = labels.values if table is None else table[labels.values]
    owners = _record_numbers(labels)
    counted = (values >= 0) & (owners >= part.start) & (owners < part.stop)
    owners, values = owners[counted], values[counted]
    return bool(np.any((owners[1:] == owners[:-1]) & (values[1:] != values[:-1])))


def _record_numbers(labels: Labels) -> np.ndarray:
    """Returns, for each entry of `labels.values`, the number of the record that it belongs to."""
    return np.repeat(np.arange(len(labels.counts)), labels.counts)


def _labels_of(part: Slice, label: Feature) -> Labels:
    """Returns the labels of the shard's records, from its first record to at least `part.stop`."""
    indexed = index_of(part)[1] if part.index else None
    return indexed or _read_labels(part, label)


def _read_labels(part: Slice, label: Feature) -> Labels:
    rows = []
    for data in read_slice(dataclasses.replace(part, start=0)):
        values = protos.parse_record(data)[0].get(label.name)
        rows.append(np.asarray([] if values is None else values, np.int64))
    return Labels(np.array(list(map(len, rows))), np.concatenate(rows))


def index_and_count(shard: Any) -> tuple[int, int]:
    """Checks the option `shard`, and returns it as a single pair `(index, count)`.

    For example, `[(1, 2), (0, 3)]` is the first of three workers in the second of two ranks, and
    becomes `(3, 6)`.
    """
    index, count = 0, 1
    try:
        pairs = [shard] if isinstance(shard[0], numbers.Integral) else shard
        for inner_index, inner_count in pairs:
            are_whole = isinstance(inner_index + inner_count, numbers.Integral)
            if not (are_whole and 0 <= inner_index < inner_count):
                raise ValueError
            index, count = index * inner_count + inner_index, count * inner_count
    except (TypeError, ValueError, IndexError):
        raise ValueError(
            f"shard must be (index, count) with 0 <= index < count, not {shard}"
        ) from None
    return int(index), int(count)


def worker_share(
    groups: Sequence[Sequence[Slice]], index: int, count: int, equal: bool
) -> list[list[Slice]]:
    """Returns the consecutive records that the worker `index` of `count` takes from each group.

    The workers' totals differ by at most one record. With `equal` they are the same, because fewer
    than `count` records are left out.
    """
    share: list[list[Slice]] = []
    dealt = 0
    for group in groups:
        each, spare = divmod(sum(map(len, group)), count)
        # The spare records go to the workers in turn, continuing where the last group stopped.
        sizes = [each + 1 if (worker - dealt) % count < spare else each for worker in range(count)]
        dealt += spare
        start = sum(sizes[:index])
        share.append(list(cut_slices(group, start, start + sizes[index])))
    if equal:
        total = sum(len(part) for group in groups for part in group)
        if 0 < total < count:
            raise ValueError(
                f"With equal_parts, {total} records leave each of {count} parts empty. "
                "Use fewer parts."
            )
        if index < total % count:  # This worker got a spare record, and gives it up.
            largest = max(share, key=lambda slices: sum(map(len, slices)))
            largest[:] = cut_slices(largest, 0, sum(map(len, largest)) - 1)
    return share
