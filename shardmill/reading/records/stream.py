"""The serialized records of epoch after epoch, for `iter_examples`."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np

from shardmill import storage
from shardmill.reading.records import fetching, order
from shardmill.reading.records.slices import Slice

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
    lanes: order.Lanes | None
    seed: int | None
    window: int

    def records(self, epoch: int, stop: int | None, position: int) -> Iterator[tuple[str, bytes]]:
        """Each with its shard's path, from the `position` that counts from the start of `epoch`."""
        size = sum(map(len, self.slices))
        if not size:
            return
        epoch, done = epoch + position // size, position % size
        waits_long = not storage.has_fast_seeks(self.slices[0].path)
        pool = ThreadPoolExecutor(order.CYCLE_LENGTH if waits_long else _THREADS)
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
            turns = order.interleaved(list(map(len, slices)), self.cycle_length)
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
        chunk_bytes = fetching.CHUNK_BYTES * order.CYCLE_LENGTH // max(at_once, order.CYCLE_LENGTH)
        left = [len(part) - taken[index] for index, part in enumerate(slices)]
        readers: dict[int, Iterator[bytes]] = {}
        for index in turns:
            part = slices[index]
            if index not in readers:
                rest = part.cut(taken[index], len(part))
                readers[index] = fetching.read_slice(rest, pool, chunk_bytes)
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
