"""`mix`, which draws the examples of several NumPy readers in given proportions."""

import bisect
import collections
import copy
import dataclasses
import itertools
import math
import numbers
import operator
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, SupportsIndex, overload

import numpy as np

from shardmill.reading.arrays import decode_batch, decode_examples
from shardmill.reading.examples import Examples, count_elements, parse_size, records_of, seeds_of
from shardmill.reading.mix_checks import check_alike
from shardmill.reading.random_access import Source
from shardmill.reading.selection import require_count

Stop = Literal["first", "all"]


@overload
def mix(
    readers: Sequence[Examples],
    weights: Sequence[float] | None = None,
    *,
    seed: int | None = None,
    stop: Stop = "first",
) -> "MixedExamples": ...


@overload
def mix(
    readers: Sequence[Source],
    weights: Sequence[float] | None = None,
    *,
    seed: int | None = None,
    stop: Stop = "first",
) -> "MixedSource": ...


def mix(
    readers: Sequence[Any],
    weights: Sequence[float] | None = None,
    *,
    seed: int | None = None,
    stop: Stop = "first",
) -> "MixedExamples | MixedSource":
    """Returns a reader that takes its records from several readers, in given proportions.

    Iterators give an iterator, which draws a reader at random for each record, also within a batch.
    Sources give a source, which holds the largest random choice of their records that has the
    proportions. The readers that you pass are left as they are.

    Args:
        readers: Either results of `iter_examples`, all with the same `batch_size`, or results of
            `source`. They must return the same features and classes. If their scaling differs, you
            get a `UserWarning`.
        weights: For each reader, its share of the records, in any unit. By default the shares are
            equal. A reader with the weight 0 is never read.
        seed: Fixes the draws, together with the readers' `epoch`. No seed means the seed 0, so that
            training processes agree on the draws.
        stop: With `first`, an iterator ends when it draws a reader that has run out, so the weights
            hold to the end. With `all`, it goes on with the other readers until all have run out.

    Raises:
        ValueError: The readers' features or classes differ, or the weights do not fit the readers.

    Example:
        paths = ["out/studio", "out/street"]
        readers = [shardmill.iter_examples(path, "train", batch_size=32) for path in paths]
        for batch in shardmill.mix(readers, weights=[3, 1], seed=0):
            print(batch["label"])
    """
    _check_kinds(readers)
    shares = _checked_weights([1] * len(readers) if weights is None else weights, len(readers))
    if stop not in ("first", "all"):
        raise ValueError(f"stop must be 'first' or 'all', not {stop!r}")
    check_alike([reader._options for reader in readers])
    for number, (reader, share) in enumerate(zip(readers, shares)):
        selection = reader._options.selection
        if share and stop == "first" and not selection.num_records:
            raise ValueError(
                f"Reader {number} ({selection.manifest.folder}) has no records, so the mix cannot "
                "have its share. Give it the weight 0, or divide it among fewer workers."
            )
    if isinstance(readers[0], Examples):
        _check_iterators(readers)
        return MixedExamples(readers, shares, int(seed or 0), stop)
    if stop == "all":
        raise ValueError(
            "stop='all' is only for iterators, because a source that holds every record cannot "
            "also follow the weights. Mix results of iter_examples instead."
        )
    return MixedSource(readers, shares, int(seed or 0))


def _check_kinds(readers: Any) -> None:
    if not isinstance(readers, list | tuple):
        raise TypeError(f"mix needs a list of readers, not a {type(readers).__name__}.")
    if not readers:
        raise ValueError("mix needs at least one reader.")
    if {type(reader) for reader in readers} not in ({Examples}, {Source}):
        raise TypeError(
            "The readers must all come from shardmill.iter_examples, or all from shardmill.source, "
            f"and their types are {', '.join(type(reader).__name__ for reader in readers)}. "
            "A mix cannot be mixed again, so give all readers in one list. To mix results of "
            "shardmill.load, use tf.data.Dataset.sample_from_datasets."
        )


def _checked_weights(weights: Any, count: int) -> list[float]:
    """Returns the weights as floats, or raises `ValueError` unless they can be shares."""
    given = list(weights) if isinstance(weights, list | tuple | np.ndarray) else []
    are_shares = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in given)
    if len(given) != count or not are_shares or not any(given):
        raise ValueError(
            f"weights must be a list of {count} finite numbers, one for each reader. None may be "
            f"negative, and at least one must be above 0. It is {weights!r}."
        )
    return [float(weight) for weight in given]


def _check_iterators(readers: Sequence[Examples]) -> None:
    batching = [(reader._batch_size, bool(reader._drop_remainder)) for reader in readers]
    if len(set(batching)) > 1:
        raise ValueError(
            "The mix makes batches as its readers would, so all must have the same batch_size and "
            f"drop_remainder. They have {', '.join(map(str, batching))}."
        )
    parts = [tuple(reader._arguments["shard"]) for reader in readers]
    if len(set(parts)) > 1:
        warnings.warn(
            f"The readers differ in shard=, which is {', '.join(map(str, parts))}, so several "
            "workers may read the same records. Pass the same shard= to all readers.",
            stacklevel=3,
        )


class MixedExamples(Iterator[Any]):
    """The iterator that `mix` returns for results of `iter_examples`.

    Its place is nothing but its readers' positions, because a draw follows from the seed, the
    readers' epochs and the number of records given so far. A pickled or forked copy continues from
    the same place, independently of the original.
    """

    def __init__(
        self, readers: Sequence[Examples], weights: list[float], seed: int, stop: Stop
    ) -> None:
        self._weights = [weight / max(weights) for weight in weights]
        self._stop = stop
        self._batch_size = readers[0]._batch_size
        self._drop_remainder = readers[0]._drop_remainder
        self._start_at([dataclasses.replace(reader) for reader in readers], seed)

    def _start_at(self, readers: list[Examples], seed: int) -> None:
        self.seed = seed
        self._readers = readers  # These copies are never advanced.
        self._start = self._positions = tuple(reader.position for reader in readers)
        # The generator that is reading, with the id of the process that started it.
        self._running: tuple[int, Iterator[tuple[list[int], Any]]] | None = None

    @property
    def epoch(self) -> int:
        """The first reader's `epoch`. For another epoch, mix readers that were opened with it."""
        return self._readers[0]._epoch

    @property
    def position(self) -> int:
        """The number of examples that all readers together have given."""
        return sum(self._positions)

    @property
    def versions(self) -> list[int]:
        """For each reader, the number of the data set's version that it reads."""
        return [reader.version for reader in self._readers]

    def state_dict(self) -> dict[str, Any]:
        """Returns the seed, the epoch and each reader's state, as a dict of plain JSON values."""
        readers = [reader.state_dict() for reader in self._current()]
        return {"seed": self.seed, "epoch": int(self.epoch), "readers": readers}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a state that `state_dict` has returned, also in another process.

        If any reader refuses its state, the mix stays as it was.

        Raises:
            ValueError: The state was saved by a mix of other readers.
            VersionError: A data set no longer has the records on which the state was saved.
        """
        state = state_dict if isinstance(state_dict, Mapping) else {}
        if not (isinstance(state.get("seed"), int) and isinstance(state.get("readers"), list)):
            raise ValueError(
                "load_state_dict needs a dict from the state_dict of a mix, which has the keys "
                "seed and readers."
            )
        readers = self._current()
        if len(state["readers"]) != len(readers):
            raise ValueError(
                f"The state was saved by a mix of {len(state['readers'])} readers, and this mix "
                f"has {len(readers)}. To stop reading a data set, give it the weight 0."
            )
        for number, (reader, saved) in enumerate(zip(readers, state["readers"])):
            try:
                reader.load_state_dict(saved)
            except ValueError as error:
                error.add_note(
                    f"This concerns reader {number} of the mix. First check that the readers are "
                    "in the same order as when the state was saved."
                )
                raise
        self._start_at(readers, state["seed"])

    def __len__(self) -> int:
        """Returns the number of examples or batches from the starting position to the end."""
        left = list(self._records_left(self._start).values())
        if (min(left) if self._stop == "first" else max(left)) == math.inf:
            raise TypeError("The mix has no length, because repeat=None makes it endless.")
        count = sum(1 for _ in self._turns(self._start)) if self._stop == "first" else sum(left)
        return count_elements(int(count), self._batch_size, self._drop_remainder)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __next__(self) -> Any:
        if self._running is None or self._running[0] != os.getpid():
            # The generator gets a copy, so that it does not keep this iterator and its files alive.
            self._running = os.getpid(), copy.copy(self)._elements()
        try:
            turns, element = next(self._running[1])
        except BaseException:
            # Dropping the generator makes the next call try the same place again.
            self._running = None
            raise
        self._positions = tuple(done + turns.count(n) for n, done in enumerate(self._positions))
        return element

    def _current(self) -> list[Examples]:
        """Returns copies of the readers, at the positions that the mix has reached."""
        places = zip(self._readers, self._positions)
        return [dataclasses.replace(reader, position=position) for reader, position in places]

    def _records_left(self, positions: Sequence[int]) -> dict[int, float]:
        """Returns how many records follow `positions`, for each reader that has a weight."""
        left: dict[int, float] = {}
        for number, reader in enumerate(self._readers):
            if self._weights[number]:
                size = reader._options.selection.num_records
                total = size * (reader._repeat or math.inf) if size else 0
                left[number] = max(total - positions[number], 0)
        return left

    def _turns(self, positions: Sequence[int]) -> Iterator[int]:
        """Yields the number of the reader that each record comes from, from `positions` on."""
        left = self._records_left(positions)
        # A bit generator's raw output is the same in every NumPy release; `choice` is not.
        bits = np.random.PCG64([self.seed % 2**64, *(reader._epoch for reader in self._readers)])
        bits.advance(int(sum(positions)))
        while candidates := [n for n in left if left[n] or self._stop == "first"]:
            *bounds, total = itertools.accumulate(self._weights[n] for n in candidates)
            while True:
                drawn = candidates[bisect.bisect_right(bounds, bits.random_raw() / 2**64 * total)]
                if not left[drawn]:
                    return
                yield drawn
                left[drawn] -= 1
                if not left[drawn] and self._stop == "all":
                    break

    def _elements(self) -> Iterator[tuple[list[int], Any]]:
        """Yields each example or batch, after the numbers of the readers that gave its records."""
        readers, all_turns = self._current(), self._turns(self._positions)
        streams = [records_of(reader) for reader in readers]
        size = self._batch_size or min(parse_size(r._options.selection) for r in readers)
        decode = decode_batch if self._batch_size else decode_examples
        while turns := list(itertools.islice(all_turns, size)):
            if self._batch_size and self._drop_remainder and len(turns) < size:
                return
            decoded = {}
            for number, count in sorted(collections.Counter(turns).items()):
                reader = readers[number]
                records = list(itertools.islice(streams[number], count))
                seeds = seeds_of(reader, reader.position, count)
                decoded[number] = decode(reader._options, records, seeds)
                reader.position += count
            if self._batch_size:
                rows = np.argsort(np.argsort(turns, kind="stable"))
                yield turns, _joined(list(decoded.values()), rows)
            else:
                examples = {number: iter(part) for number, part in decoded.items()}
                yield from (([number], next(examples[number])) for number in turns)


def _joined(batches: list[Any], rows: np.ndarray) -> Any:
    """Concatenates batches of the same form, and puts the records into the order of `rows`."""
    first = batches[0]
    if isinstance(first, dict):
        return {name: _joined([batch[name] for batch in batches], rows) for name in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(parts), rows) for parts in zip(*batches))
    if isinstance(first, list):  # This is a feature whose length varies.
        values = list(itertools.chain(*batches))
        return [values[row] for row in rows]
    return np.concatenate(batches)[rows]


class MixedSource:
    """The sequence of examples that `mix` returns for results of `source`.

    Its length is the same in every epoch. Setting `epoch` chooses and orders the records anew.
    """

    def __init__(self, sources: Sequence[Source], weights: list[float], seed: int) -> None:
        self._sources = [copy.copy(source) for source in sources]
        self._seed = seed
        shares = [Fraction(weight) for weight in weights]
        unit = min(len(source) / share for source, share in zip(sources, shares) if share)
        self._counts = [round(unit * share) for share in shares]
        self._choose_records()

    @property
    def versions(self) -> list[int]:
        """For each source, the number of the data set's version that it reads."""
        return [source.version for source in self._sources]

    @property
    def epoch(self) -> int:
        """The number of the epoch, which starts as the first source's."""
        return self._sources[0].epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        for source in self._sources:
            source.epoch = require_count("epoch", epoch, 0)
        self._choose_records()

    def _choose_records(self) -> None:
        """Decides, for each position of the mix, on a source and on a position in that source."""
        bits = np.random.PCG64([self._seed % 2**64, self.epoch])
        chosen = [
            np.argsort(bits.random_raw(len(source)), kind="stable")[:count]
            for source, count in zip(self._sources, self._counts)
        ]
        order = np.argsort(bits.random_raw(len(self)), kind="stable")
        self._owners = np.repeat(np.arange(len(chosen)), self._counts)[order]
        self._places = np.concatenate(chosen)[order]

    def __len__(self) -> int:
        return sum(self._counts)

    def __repr__(self) -> str:
        """Identifies the records. Grain resumes a checkpoint only if this text is unchanged."""
        choice = f"{self._counts} records, seed {self._seed}, epoch {self.epoch}"
        return f"shardmill.mix({self._sources}, {choice})"

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, position: SupportsIndex) -> Any:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[SupportsIndex]) -> list[Any]:
        """Returns the examples at several positions, and asks each source only once."""
        wanted = [operator.index(position) for position in positions]
        for position in wanted:
            if not -len(self) <= position < len(self):
                raise IndexError(
                    f"The mix has {len(self):,} records, so the position {position:,} is out of "
                    "range."
                )
        owners, places = self._owners[wanted], self._places[wanted]
        examples = [
            iter(source.__getitems__(places[owners == number].tolist()))
            for number, source in enumerate(self._sources)
        ]
        return [next(examples[number]) for number in owners]
