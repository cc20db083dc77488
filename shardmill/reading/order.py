"""The order of the records in an epoch, and the stream that `iter_examples` reads in that order.

Usually a few shards are open at once, and give one record each in turn. That is not enough for a
data set that has been appended to, because a shard is a fair sample only of the run that wrote it.
A shuffled epoch of several runs therefore uses lanes. A lane is a list of slices that are read one
after another, at a pace that makes the lane last for the whole epoch.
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
from shardmill.format.protos import Serialized
from shardmill.reading.slices import CHUNK_BYTES, Slice, stream_slice

# `load` and `iter_examples` take one record in turn from this many shards. The number is fixed, and
# does not follow the number of cores, so that the order is the same on every machine.
CYCLE_LENGTH = 8
MAX_OPEN_SHARDS = 64
_ROUND_RECORDS = 64  # All lanes together give about this many records in a round.
# These threads inflate, which releases the GIL. More would only wait for the caller to parse.
_THREADS = 2


def run_of(part: Slice) -> str:
    """Returns the digest in the shard's file name, which all shards of one run share.

    The name is used because a manifest of format 1 does not record its runs.
    """
    found = file_names.SHARD.fullmatch(part.path)
    return found["run"] if found else ""


def group_by_folder_and_run(slices: Iterable[Slice]) -> list[list[Slice]]:
    """Groups the slices, so that each group holds what one run wrote into one folder."""
    series = collections.defaultdict(list)
    for part in slices:
        series[posixpath.dirname(part.path), run_of(part)].append(part)
    return list(series.values())


def interleaved(sizes: Sequence[int], cycle_length: int) -> Iterator[int]:
    """Yields the index of the slice that each record comes from, as tf.data's `interleave` would.

    Args:
        sizes: The number of records in each slice.
        cycle_length: The number of slices that take turns at any time.
    """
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
    """A plan that spreads the records of every run evenly over an epoch.

    The epoch is divided into rounds, and in each round every lane gives its share of records.

    Attributes:
        members: For each lane, the indices of its slices.
        sizes: The number of records in each lane, as int64 [lanes].
    """

    members: list[list[int]]
    sizes: np.ndarray

    @classmethod
    def of(cls, slices: Sequence[Slice], first_run: str) -> "Lanes":
        """Gives each run a number of lanes in proportion to its records, and at least one.

        If that would open too many shards, later runs share lanes with each other. They never share
        a lane with the first run.
        """
        places = {part: index for index, part in enumerate(slices)}
        total = sum(map(len, slices))
        first: list[list[int]] = []
        later: list[list[int]] = []
        for series in group_by_folder_and_run(slices):
            count = math.ceil(CYCLE_LENGTH * sum(map(len, series)) / total)
            lanes = _merge_lanes([[places[part]] for part in series], count)
            if run_of(series[0]) == first_run:
                first += lanes
            else:
                later += lanes
        first = _merge_lanes(first, MAX_OPEN_SHARDS // 2)
        members = first + _merge_lanes(later, MAX_OPEN_SHARDS - len(first))
        sizes = [sum(len(slices[index]) for index in lane) for lane in members]
        return cls(members, np.array(sizes, np.int64))

    @property
    def rounds(self) -> int:
        return math.ceil(int(self.sizes.sum()) / _ROUND_RECORDS)

    def counts_in_round(self, round_: Any) -> Any:
        """Returns how many records each lane gives in a round, as int64 [lanes].

        The number of the round may be an integer or a tensor.
        """
        rounds, count = self.rounds, len(self.sizes)
        # Each lane starts at another phase. Otherwise all short lanes would give their few records
        # in the same rounds, the last ones at the very end of the epoch.
        phases = np.arange(count) * rounds // count
        before = round_ * self.sizes + phases
        return (before + self.sizes) // rounds - before // rounds

    def turns(self, slices: Sequence[Slice], ranks: Sequence[int]) -> Iterator[int]:
        """Yields the index of the slice that each record of the epoch comes from.

        Each lane reads its slices in the order of `ranks`, which has a number for each slice.
        """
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
    """Joins lanes so that at most `most` remain, by dealing them out in turn."""
    return [list(itertools.chain(*lanes[first::most])) for first in range(min(most, len(lanes)))]


@dataclasses.dataclass(frozen=True)
class Stream:
    """The serialized records of one epoch after another, in an order that can be resumed.

    Attributes:
        slices: The records of one epoch.
        cycle_length: The number of slices that take turns, if there are no lanes.
        lanes: The lanes of a shuffled epoch of several runs, or None.
        seed: The seed of the shuffling, or None for no shuffling.
        window: The number of consecutive records that are shuffled among each other.
    """

    slices: Sequence[Slice]
    cycle_length: int
    lanes: Lanes | None = None
    seed: int | None = None
    window: int = 1

    def records(
        self, epoch: int, stop: int | None, position: int
    ) -> Iterator[tuple[str, Serialized]]:
        """Yields the shard's path and the bytes of each record.

        Args:
            epoch: The number of the first epoch.
            stop: The number of the epoch before which to stop, or None to go on for ever.
            position: The number of records to skip, counted from the start of `epoch`.
        """
        size = sum(map(len, self.slices))
        if not size:
            return
        epoch, done = epoch + position // size, position % size
        # Where each request has to wait for a store, every open shard gets a thread.
        has_fast_seeks = storage.has_fast_seeks(self.slices[0].path)
        pool = ThreadPoolExecutor(_THREADS if has_fast_seeks else CYCLE_LENGTH)
        try:
            while stop is None or epoch < stop:
                yield from self._epoch(epoch, done, pool)
                epoch, done = epoch + 1, 0
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _epoch(self, epoch: int, done: int, pool: Executor) -> Iterator[tuple[str, Serialized]]:
        """Yields the records of one epoch, except for the first `done`.

        The order is computed from the record counts alone, so resuming does not open the shards
        that were finished before the current window.
        """
        slices = self.slices
        if self.lanes:
            turns = self.lanes.turns(slices, self._permutation(len(slices), epoch, 0))
        else:
            if self.seed is not None:
                slices = [slices[i] for i in self._permutation(len(slices), epoch, 0)]
            turns = interleaved(list(map(len, slices)), self.cycle_length)
        # Reading resumes at the start of a window, whose first `skip` records are then dropped.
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
            del window  # Otherwise two windows would be in memory while the next one is read.

    def _in_turns(
        self,
        slices: Sequence[Slice],
        turns: Iterator[int],
        taken: collections.Counter[int],
        pool: Executor,
    ) -> Iterator[tuple[str, Serialized]]:
        """Yields the next record of each slice that `turns` names.

        `taken` says how many records to skip at the start of each slice.
        """
        at_once = len(self.lanes.members) if self.lanes else self.cycle_length
        chunk_bytes = CHUNK_BYTES * CYCLE_LENGTH // max(at_once, CYCLE_LENGTH)
        left = [len(part) - taken[index] for index, part in enumerate(slices)]
        readers: dict[int, Iterator[Serialized]] = {}
        for index in turns:
            part = slices[index]
            if index not in readers:
                rest = part.cut(taken[index], len(part))
                readers[index] = stream_slice(rest, pool, chunk_bytes)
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
