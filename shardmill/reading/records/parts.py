"""A worker's part of the chosen records."""

import numbers
from collections.abc import Sequence
from typing import Any

from shardmill.reading.records.slices import Slice, stretch

Part = tuple[int, int] | Sequence[tuple[int, int]]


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


def deal(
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
        own.append(list(stretch(group, start, start + sizes[index])))
    if equal:
        total = sum(len(part) for group in groups for part in group)
        if 0 < total < count:
            raise ValueError(f"equal_parts: {total} records leave each of {count} parts empty")
        if index < total % count:  # the spare records went to the first parts
            largest = max(own, key=lambda slices: sum(map(len, slices)))
            largest[:] = stretch(largest, 0, sum(map(len, largest)) - 1)
    return own
