"""`iter_examples`, which streams a data set as NumPy arrays without TensorFlow."""

import copy
import dataclasses
import functools
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardmill import storage
from shardmill.errors import VersionError
from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.reading.arrays import (
    ArrayOptions,
    LocatedRecord,
    Seeds,
    decode_batch,
    decode_examples,
)
from shardmill.reading.options import one_or_several
from shardmill.reading.order import Stream
from shardmill.reading.selection import Selection, require_count, select
from shardmill.reading.slices import Slice, check_size
from shardmill.reading.subsets import WorkerPart, index_and_count

# Parsing a batch is far cheaper than parsing its records one by one. So even when the caller asks
# for single examples, records are parsed in batches, which these two limits keep small.
_PARSE_RECORDS = 32
_PARSE_BYTES = 1 << 20

_STATE_KEYS = ("version", "records", "seed", "window", "epoch", "position", "arguments")


@one_or_several
def iter_examples(
    path: storage.PathLike,
    split: str,
    *,
    version: int | None = None,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    repeat: int | None = 1,
    epoch: int = 0,
    drop_remainder: bool = False,
    features: Sequence[str] | None = None,
    classes: Sequence[int | str] | None = None,
    shard: WorkerPart | None = None,
    equal_parts: bool = False,
    position: int = 0,
    as_supervised: bool = False,
    one_hot: bool = False,
    num_classes: int | None = None,
    channel_axis: bool = False,
    max_frames: int | None = None,
    temporal_samples: int | None = None,
    temporal_crop: int | None = None,
    augment: bool = False,
    shuffle_buffer: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: storage.PathLike | None = None,
    cache_size: float | None = None,
) -> "Examples":
    """Returns an iterator over the examples or batches of a split, as NumPy values.

    An example is a dict from feature names to values. In a batch, each feature is an array with a
    row for each record, except that a feature whose length varies is a list of arrays.

    Args:
        path: The data set's folder or URL.
        split: A split's name, a pattern such as `train/*`, a slice such as `train[:90%]`, or
            several of these joined by `+`. A list of such strings gives a list of iterators.
        version: The number of the data set's version to read, as `shardmill versions` lists them.
            By default the newest version is read.
        batch_size: The number of records in a batch, or None for single examples.
        shuffle: Whether to shuffle the shards and the records, differently in each epoch.
        seed: Fixes the shuffling, the sampling, the crops and the flips. If none is given, a seed
            is drawn, and the iterator's `seed` tells which.
        repeat: The number of epochs, or None to repeat for ever.
        epoch: The number of the first epoch. With a seed, each epoch has its own fixed order.
        position: The number of examples to skip. The iterator's `position` counts the examples that
            it has given. A new call with that `position` continues there only if it has the same
            arguments and reads the same `version`, so prefer the iterator's `state_dict`.
        drop_remainder, features, classes, shard, equal_parts, as_supervised, one_hot, num_classes,
            channel_axis, max_frames, temporal_samples, temporal_crop, augment, shuffle_buffer,
            storage_options, cache_dir, cache_size: These mean the same as in `shardmill.load`.

    Example:
        for batch in shardmill.iter_examples("out/har", "train", batch_size=32, shuffle=True):
            print(batch["acc"].shape, batch["label"])
    """
    reopen = functools.partial(iter_examples, **locals())  # So far, the locals are the arguments.
    for name, count in {"batch_size": batch_size, "repeat": repeat}.items():
        if count is not None:
            require_count(name, count)
    require_count("epoch", epoch, 0)
    require_count("position", position, 0)
    if shuffle and seed is None and position:
        raise ValueError(
            "A shuffled iterator can resume at a position only with its seed. Pass the first "
            "iterator's seed as seed=."
        )
    path = storage.with_options(path, storage_options)
    selection = select(
        path, split, features, shard, equal_parts, classes, version, cache_dir, cache_size
    )
    options = ArrayOptions(
        selection,
        features_given=features is not None,
        as_supervised=as_supervised,
        one_hot=one_hot,
        num_classes=num_classes,
        channel_axis=channel_axis,
        max_frames=max_frames,
        temporal_samples=temporal_samples,
        temporal_crop=temporal_crop,
        augment=augment,
    )
    if position:
        selection.warn_if_unindexed()
    if not (shuffle or options.is_random):
        seed = None
    else:
        seed = secrets.randbits(53) if seed is None else int(seed)  # JSON tools round larger ones
    stream = Stream(selection.slices, selection.cycle_length)
    if shuffle:
        window = selection.buffer_size(shuffle_buffer)
        stream = dataclasses.replace(stream, lanes=selection.lanes, seed=seed, window=window)
    worker, num_workers = index_and_count(shard or (0, 1))
    arguments = {
        "split": split,
        "classes": None
        if classes is None
        else [c if isinstance(c, str) else int(c) for c in classes],
        "shard": [worker, num_workers],
        "equal_parts": bool(equal_parts),
        "shuffle": bool(shuffle),
        "shuffle_buffer": int(shuffle_buffer) if shuffle and shuffle_buffer else None,
    }
    return Examples(
        options,
        stream,
        seed,
        position,
        epoch,
        repeat,
        batch_size,
        drop_remainder,
        worker,
        arguments,
        reopen,
    )


def slice_examples(selection: Selection, part: Slice) -> "Examples":
    """Returns the examples of `part`, which is one of the slices of `selection`."""
    narrowed = dataclasses.replace(selection, groups=[[part]])
    return Examples(ArrayOptions(narrowed), Stream([part], cycle_length=1))


def shard_examples(manifest: Manifest, split: Split, shard: Shard, count: int) -> "Examples":
    """Returns a shard's first `count` examples, without looking at any other shard."""
    part = Slice.whole(manifest, shard).cut(0, count)
    check_size(part)
    return slice_examples(Selection(manifest, split.features, tuple(split.features), ()), part)


@dataclasses.dataclass(eq=False)
class Examples(Iterator[Any]):
    """The iterator that `iter_examples` returns.

    A pickled or forked copy continues from the same position, independently of the original.
    `state_dict` and `load_state_dict` save and restore that position, and are the methods that
    torchdata's `StatefulDataLoader` calls.

    Attributes:
        seed: The seed that was given or drawn, or None if nothing is random.
        position: The number of examples given so far, including those skipped at the start.
    """

    _options: ArrayOptions = dataclasses.field(repr=False)
    _stream: Stream = dataclasses.field(repr=False)
    seed: int | None = None
    position: int = 0
    _epoch: int = 0
    _repeat: int | None = 1
    _batch_size: int | None = None
    _drop_remainder: bool = False
    _worker: int = 0
    # The arguments that decide which records come in which order, as JSON values.
    _arguments: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    # Calls `iter_examples` as it was called for this iterator, except for the given arguments.
    _reopen: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        self._start = self.position
        # The generator that is reading, with the id of the process that started it.
        self._running: tuple[int, Iterator[tuple[int, Any]]] | None = None

    @property
    def version(self) -> int:
        """The number of the data set's version that the iterator reads."""
        return self._options.selection.manifest.version

    def state_dict(self) -> dict[str, Any]:
        """Returns the place that the iterator has reached, as a small dict of plain JSON values."""
        return {
            "version": self.version,
            "records": self._options.selection.digest,
            "seed": self.seed,
            "window": int(self._stream.window),
            "epoch": int(self._epoch),
            "position": int(self.position),
            "arguments": copy.deepcopy(self._arguments),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from a state that `state_dict` has returned, also in another process.

        The state's version, seed, epoch and position replace those of this iterator. So it gives
        the records that the saved iterator would have given, even if the data set has changed.

        Raises:
            ValueError: The state was saved by an iterator with other arguments.
            VersionError: The data set no longer has the records on which the state was saved.
        """
        state, selection = state_dict, self._options.selection
        _check_state(state, self._arguments)
        # A later version may have the very same records, and then the saved one is not needed.
        version = self.version if state["records"] == selection.digest else state["version"]
        place = {name: state[name] for name in ("epoch", "position")}
        seed = self.seed if state["seed"] is None else state["seed"]
        remedy = "To train on the data set as it is now, start the epoch again without the state."
        assert self._reopen
        try:
            resumed = self._reopen(
                version=version, seed=seed, shuffle_buffer=state["window"], **place
            )
        except VersionError as error:
            raise VersionError(f"The state cannot be resumed: {error} {remedy}") from None
        folder, digest = selection.manifest.folder, resumed._options.selection.digest
        if digest != state["records"]:
            raise VersionError(
                f"Version {version} of {folder} does not have the records on "
                "which the state was saved. The state belongs to another data set, or this one "
                f"was written afresh. {remedy}"
            )
        vars(self).update(vars(resumed), _arguments=self._arguments, _reopen=self._reopen)

    def __len__(self) -> int:
        """Returns the number of examples or batches from the starting position to the end."""
        size = self._options.selection.num_records
        if self._repeat is None and size:
            raise TypeError("The iterator has no length, because repeat=None makes it endless.")
        remaining = max(size * (self._repeat or 0) - self._start, 0)
        return count_elements(remaining, self._batch_size, self._drop_remainder)

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __next__(self) -> Any:
        if self._running is None or self._running[0] != os.getpid():
            self._running = os.getpid(), _elements(dataclasses.replace(self))
        try:
            count, element = next(self._running[1])
        except BaseException:
            # A generator that has raised looks finished. Dropping it makes the next call try the
            # same position again.
            self._running = None
            raise
        self.position += count
        return element


def _check_state(state: Any, arguments: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless `state` was saved by an iterator with these arguments."""
    is_whole = isinstance(state, Mapping) and all(key in state for key in _STATE_KEYS)
    if not (is_whole and isinstance(state["arguments"], Mapping)):
        raise ValueError(
            "load_state_dict needs a dict from the iterator's state_dict, which has the keys "
            f"{', '.join(_STATE_KEYS)}."
        )
    for name, value in arguments.items():
        if (saved := state["arguments"].get(name)) != value:
            raise ValueError(
                f"The state was saved with {name}={saved!r}, and this iterator has "
                f"{name}={value!r}, so records would be repeated or lost. Resume with the same "
                "arguments, and give each rank and worker the state that it saved."
            )


def count_elements(num_records: int, batch_size: int | None, drop_remainder: bool) -> int:
    """Returns how many batches the records make, or how many examples without a `batch_size`."""
    full_batches, remainder = divmod(num_records, batch_size or 1)
    return full_batches + 1 if remainder and not drop_remainder else full_batches


def records_of(start: Examples) -> Iterator[LocatedRecord]:
    """Yields an iterator's serialized records from its position on, without advancing it."""
    stop = None if start._repeat is None else start._epoch + start._repeat
    return start._stream.records(start._epoch, stop, start.position)


def seeds_of(reader: Examples, position: int, count: int) -> Seeds:
    """Returns the seeds of the random draws for `count` examples from `position` on."""
    # An example's random draws follow from its number among all epochs, so they survive resuming.
    first = reader._epoch * reader._options.selection.num_records + position
    numbers = range(first, first + count) if reader._options.is_random else ()
    return [((reader.seed or 0) % 2**64, reader._worker, number) for number in numbers]


def parse_size(selection: Selection) -> int:
    """Returns how many records to parse at once when the caller asks for single examples."""
    return min(int(_PARSE_BYTES / selection.record_bytes) + 1, _PARSE_RECORDS)


def _elements(start: Examples) -> Iterator[tuple[int, Any]]:
    """Yields `(number of records, example or batch)` from `start.position` on."""
    options, records, position = start._options, records_of(start), start.position
    size = start._batch_size or parse_size(options.selection)
    while batch := list(itertools.islice(records, size)):
        seeds = seeds_of(start, position, len(batch))
        position += len(batch)
        if not start._batch_size:
            yield from ((1, example) for example in decode_examples(options, batch, seeds))
        elif len(batch) == size or not start._drop_remainder:
            yield len(batch), decode_batch(options, batch, seeds)
