"""From which slice each record of an epoch comes.

A run's shards are fair samples of that run alone. So a shuffled epoch of several runs reads them in
lanes, each at a pace that makes it last the whole epoch.
"""

import collections
import dataclasses
import itertools
import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.format import file_names
from shardmill.reading.records.slices import Slice

# Both readers take a record in turn from this many shards. It is fixed, and not the number of
# cores, so that the order is the same on every machine.
CYCLE_LENGTH = 8
MAX_OPEN_SHARDS = 64
_ROUND_RECORDS = 64


def run_of(part: Slice) -> str:
    """The digest in the names of a run's shards. Format 1 has no other trace of its runs."""
    found = file_names.SHARD.fullmatch(part.path)
    return found["run"] if found else ""


def by_series(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Those that one run wrote into one folder, together."""
    series = collections.defaultdict(list)
    for part in slices:
        series[posixpath.dirname(part.path), run_of(part)].append(part)
    return list(series.values())


def interleaved(sizes: Sequence[int], cycle_length: int) -> Iterator[int]:
    """In the order of `tf.data`'s `interleave`."""
    waiting = collections.deque(enumerate(sizes))
    cycle = collections.deque(waiting.popleft() for _ in range(min(cycle_length, len(waiting))))
    while cycle:
        index, left = cycle.popleft()
        if left:
            yield index
            cycle.append((index, left - 1))
        elif waiting:
            cycle.append(waiting.popleft())


@dataclasses.dataclass(frozen=True)
class Lanes:
    """
    Attributes:
        members: Each lane's slices, by their index. It reads them one after another.
        sizes: Each lane's records.
    """

    members: list[list[int]]
    sizes: np.ndarray

    @classmethod
    def of(cls, slices: Sequence[Slice], first_run: str) -> "Lanes":
        """Where lanes run short, later runs share them, but never with the first."""
        places, total = {part: index for index, part in enumerate(slices)}, sum(map(len, slices))
        first: list[list[int]] = []
        later: list[list[int]] = []
        for series in by_series(slices):
            count = math.ceil(CYCLE_LENGTH * sum(map(len, series)) / total)
            lanes = _dealt([[places[part]] for part in series], count)
            (first if run_of(series[0]) == first_run else later).extend(lanes)
        first = _dealt(first, MAX_OPEN_SHARDS // 2)
        members = first + _dealt(later, MAX_OPEN_SHARDS - len(first))
        sizes = [sum(len(slices[index]) for index in lane) for lane in members]
        return cls(members, np.array(sizes, np.int64))

    @property
    def rounds(self) -> int:
        return math.ceil(int(self.sizes.sum()) / _ROUND_RECORDS)

    def takes(self, round_: Any) -> Any:
        """The records that each lane gives in a round, whose number may be a tensor."""
        rounds, count = self.rounds, len(self.sizes)
        phases = np.arange(count) * rounds // count  # or short lanes would all wait for the end
        before = round_ * self.sizes + phases
        return (before + self.sizes) // rounds - before // rounds

    def turns(self, slices: Sequence[Slice], ranks: Sequence[int]) -> Iterator[int]:
        """Each lane reads its slices in the order of their `ranks`."""
        lanes = [
            itertools.chain.from_iterable(
                itertools.repeat(index, len(slices[index]))
                for index in sorted(lane, key=ranks.__getitem__)
            )
            for lane in self.members
        ]
        for round_ in range(self.rounds):
            for lane, count in zip(lanes, self.takes(round_).tolist()):
                yield from itertools.islice(lane, count)


def _dealt(lanes: list[list[int]], most: int) -> list[list[int]]:
    return [list(itertools.chain(*lanes[first::most])) for first in range(min(most, len(lanes)))]
