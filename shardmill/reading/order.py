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
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.format import file_names
from shardmill.reading.slices import CHUNK_BYTES, Slice, read_slice

# Both readers take a record in turn from this many shards. It is fixed, and not the number of
# cores, so that the order is the same on every machine.
CYCLE_LENGTH = 8
MAX_OPEN_SHARDS = 64
_ROUND_RECORDS = 64


def run_of(part: Slice) -> str:
    """The digest in the names of a run's shards. Format 1 has no other trace of its runs."""
    found = file_names.SHARD.fullmatch(part.path)
    return found["run"] if found else ""


def group_by_folder_and_run(slices: Iterable[Slice]) -> list[list[Slice]]:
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
        for series in group_by_folder_and_run(slices):
            count = math.ceil(CYCLE_LENGTH * sum(map(len, series)) / total)
            lanes = _merge_lanes([[places[part]] for part in series], count)
            (first if run_of(series[0]) == first_run else later).extend(lanes)
        first = _merge_lanes(first, MAX_OPEN_SHARDS // 2)
        members = first + _merge_lanes(later, MAX_OPEN_SHARDS - len(first))
        sizes = [sum(len(slices[index]) for index in lane) for lane in members]
        return cls(members, np.array(sizes, np.int64))

    @property
    def rounds(self) -> int:
        return math.ceil(int(self.sizes.sum()) / _ROUND_RECORDS)

    def counts_in_round(self, round_: Any) -> Any:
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
            for lane, count in zip(lanes, self.counts_in_round(round_).tolist()):
                yield from itertools.islice(lane, count)


def _merge_lanes(lanes: list[list[int]], most: int) -> list[list[int]]:
    return [list(itertools.chain(*lanes[first::most])) for first in range(min(most, len(lanes)))]


# The serialized records of epoch after epoch, for `iter_examples`.


_THREADS = 2  # they inflate, which needs no GIL; more would only wait for the caller's parsing


@dataclasses.dataclass(frozen=True)
class Stream:
    """
    Attributes:
        seed: None unless it is shuffled.
        window: The records that are shuffled among each other.
    """

    slices: Sequence[Slice]
    cycle_length: int
    lanes: Lanes | None
    seed: int | None
    window: int

    def records(self, epoch: int, stop: int | None, position: int) -> Iterator[tuple[str, bytes]]:
        """Each with its shard's path, from the `position` that counts from the start of `epoch`."""
        size = sum(map(len, self.slices))
        if not size:
            return
        epoch, done = epoch + position // size, position % size
        waits_long = not storage.has_fast_seeks(self.slices[0].path)
        pool = ThreadPoolExecutor(CYCLE_LENGTH if waits_long else _THREADS)
        try:
            while stop is None or epoch < stop:
                yield from self._epoch(epoch, done, pool)
                epoch, done = epoch + 1, 0
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _epoch(self, epoch: int, done: int, pool: Executor) -> Iterator[tuple[str, bytes]]:
        """The order follows from the counts alone, so resuming opens no finished shard."""
        slices = self.slices
        if self.lanes:
            turns = self.lanes.turns(slices, self._permutation(len(slices), epoch, 0))
        else:
            if self.seed is not None:
                slices = [slices[i] for i in self._permutation(len(slices), epoch, 0)]
            turns = interleaved(list(map(len, slices)), self.cycle_length)
        first_window, skip = divmod(done, self.window)
        taken = collections.Counter(itertools.islice(turns, done - skip))
        records = self._in_turns(slices, turns, taken, pool)
        if self.seed is None:
            yield from records
            return
        for number in itertools.count(first_window + 1):
            window = list(itertools.islice(records, self.window))
            if not window:
                return
            yield from [window[i] for i in self._permutation(len(window), epoch, number)[skip:]]
            skip = 0

    def _in_turns(
        self,
        slices: Sequence[Slice],
        turns: Iterator[int],
        taken: collections.Counter[int],
        pool: Executor,
    ) -> Iterator[tuple[str, bytes]]:
        at_once = len(self.lanes.members) if self.lanes else self.cycle_length
        chunk_bytes = CHUNK_BYTES * CYCLE_LENGTH // max(at_once, CYCLE_LENGTH)
        left = [len(part) - taken[index] for index, part in enumerate(slices)]
        readers: dict[int, Iterator[bytes]] = {}
        for index in turns:
            part = slices[index]
            if index not in readers:
                rest = part.cut(taken[index], len(part))
                readers[index] = read_slice(rest, pool, chunk_bytes)
            data = next(readers[index])
            left[index] -= 1
            if not left[index]:
                del readers[index]
            yield part.path, data

    def _permutation(self, size: int, epoch: int, stream: int) -> list[int]:
        # A bit generator's raw output is the same in every NumPy release; `permutation` is not.
        bits = np.random.PCG64([(self.seed or 0) % 2**64, epoch, stream])
        permutation: list[int] = np.argsort(bits.random_raw(size), kind="stable").tolist()
        return permutation
