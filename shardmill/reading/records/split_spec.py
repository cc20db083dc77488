"""Splits as TFDS spells them: `train[:90%]`, `train[100:200]`, and sums of such with `+`."""

import dataclasses
import re
from collections.abc import Iterator
from fractions import Fraction

from shardmill.format import split_patterns
from shardmill.format.manifest import Manifest, Shard
from shardmill.reading.records.slices import Slice, stretch

_END = r"\s*(-?\d[\d_]*(?:\.\d+)?%|-?\d[\d_]*)?\s*"
_SLICED = re.compile(rf"(.+?)\s*\[{_END}:{_END}\]")
_LOOKS_SLICED = re.compile(r".*\[.*[:%].*")


@dataclasses.dataclass(frozen=True)
class Chosen:
    """What one term takes of one split, in the order in which it is stored."""

    split: str
    slices: list[Slice]

    def __len__(self) -> int:
        return sum(map(len, self.slices))


def choose(manifest: Manifest, spec: str) -> list[Chosen]:
    is_name = not isinstance(spec, str) or spec in manifest.splits
    # A name may have a plus in it, and a pattern may stand for such a name. But a slice is never
    # taken for a pattern's set of characters, as which `*[:80%]` would match `fold0`.
    if is_name or (
        not _LOOKS_SLICED.fullmatch(spec) and split_patterns.matching(spec, manifest.splits)
    ):
        return list(_whole_splits(manifest, spec))
    return [chosen for term in spec.split("+") for chosen in _term(manifest, term.strip())]


def _term(manifest: Manifest, term: str) -> Iterator[Chosen]:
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
            start, stop = (_share(end, size, term) for end in (ends[0] or "0%", ends[1] or "100%"))
        else:
            bounds = slice(*(int(end) if end else None for end in ends)).indices(total)
            start, stop = bounds[0] - before, bounds[1] - before
        if start > stop:
            raise ValueError(f"{term!r} ends before it starts")
        yield Chosen(whole.split, list(stretch(whole.slices, start, stop)))
        before += size


def _share(end: str, size: int, term: str) -> int:
    percent = Fraction(end.removesuffix("%"))
    if abs(percent) > 100:
        raise ValueError(f"{term!r}: a percentage lies between -100 and 100")
    return round((percent + 100 * (percent < 0)) * size / 100)


def _whole_splits(manifest: Manifest, pattern: str) -> Iterator[Chosen]:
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
        yield Chosen(name, [Slice.whole(manifest, shard) for shard in shards if shard.num_records])
