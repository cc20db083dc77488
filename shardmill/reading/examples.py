"""`iter_examples`: a data set as NumPy arrays, without TensorFlow."""

import dataclasses
import itertools
import os
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from shardmill import storage
from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.reading.arrays import ArrayOptions, decode_batch, decode_examples
from shardmill.reading.options import one_or_several
from shardmill.reading.order import Stream
from shardmill.reading.selection import Selection, require_count, select
from shardmill.reading.slices import Slice, check_size
from shardmill.reading.subsets import WorkerPart, index_and_count

# Parsing is far cheaper by the batch, so records are parsed in batches even when none is asked for.
_PARSE_RECORDS, _PARSE_BYTES = 32, 1 << 20


@one_or_several
def iter_examples(
    path: storage.PathLike,
    split: str,
    *,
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
    augment: bool = False,
    shuffle_buffer: int | None = None,
) -> "Examples":
    """Iterates over a split as NumPy values. In a batch, what varies in length is a list of arrays.

    The arguments mean what they do in `shardmill.load`. The iterator's `position` counts the
    examples it has given; a new call with the same arguments and that `position` goes on there.
    """
    for name, count in {"batch_size": batch_size, "repeat": repeat}.items():
        if count is not None:
            require_count(name, count)
    require_count("epoch", epoch, 0)
    require_count("position", position, 0)
    if shuffle and seed is None and position:
        raise ValueError("a shuffled iterator resumes only with its seed; pass seed=")
    selection = select(path, split, features, shard, equal_parts, classes)
    options = ArrayOptions(
        selection,
        features_given=features is not None,
        as_supervised=as_supervised,
        one_hot=one_hot,
        num_classes=num_classes,
        channel_axis=channel_axis,
        max_frames=max_frames,
        temporal_samples=temporal_samples,
        augment=augment,
    )
    if position:
        selection.warn_if_unindexed()
    if not (shuffle or options.is_random):
        seed = None
    else:
        seed = secrets.randbits(63) if seed is None else int(seed)
    stream = Stream(selection.slices, selection.cycle_length, None, None, 1)
    if shuffle:
        window = selection.buffer_size(shuffle_buffer)
        stream = dataclasses.replace(stream, lanes=selection.lanes, seed=seed, window=window)
    part = index_and_count(shard or (0, 1))[0]
    return Examples(
        options, stream, seed, position, epoch, repeat, batch_size, drop_remainder, part
    )


def slice_examples(selection: Selection, part: Slice) -> "Examples":
    """Those of one of a selection's slices."""
    own = dataclasses.replace(selection, groups=[[part]])
    return Examples(ArrayOptions(own), Stream([part], 1, None, None, 1))


def shard_examples(manifest: Manifest, split: Split, shard: Shard, count: int) -> "Examples":
    """A shard's first `count` examples, at a cost that does not grow with the manifest."""
    part = Slice.whole(manifest, shard).cut(0, count)
    check_size(part)
    return slice_examples(Selection(manifest, split.features, tuple(split.features), ()), part)


@dataclasses.dataclass(eq=False)
class Examples(Iterator[Any]):
    """The iterator that `iter_examples` returns. A pickled or forked copy goes on by itself."""

    _options: ArrayOptions = dataclasses.field(repr=False)
    _stream: Stream = dataclasses.field(repr=False)
    seed: int | None = None
    position: int = 0
    _epoch: int = 0
    _repeat: int | None = 1
    _batch_size: int | None = None
    _drop_remainder: bool = False
    _part: int = 0

    def __post_init__(self) -> None:
        self._start = self.position
        self._running: tuple[int, Iterator[tuple[int, Any]]] | None = None  # in which process

    def __len__(self) -> int:
        """The examples or batches from where it started."""
        size = self._options.selection.num_records
        if self._repeat is None and size:
            raise TypeError("with repeat=None, the examples have no end")
        count, spare = divmod(
            max(size * (self._repeat or 0) - self._start, 0), self._batch_size or 1
        )
        return count + bool(spare and not self._drop_remainder)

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
            self._running = None  # so that a next try goes on here, and does not look like the end
            raise
        self.position += count
        return element


def _elements(start: Examples) -> Iterator[tuple[int, Any]]:
    """Each with the number of examples in it."""
    options, selection = start._options, start._options.selection
    stop = None if start._repeat is None else start._epoch + start._repeat
    records = start._stream.records(start._epoch, stop, start.position)
    size = start._batch_size or min(int(_PARSE_BYTES / selection.record_bytes) + 1, _PARSE_RECORDS)
    place = start._epoch * selection.num_records + start.position
    while some := list(itertools.islice(records, size)):
        places = range(place, place + len(some)) if options.is_random else ()
        seeds = [((start.seed or 0) % 2**64, start._part, own) for own in places]
        place += len(some)
        if not start._batch_size:
            yield from ((1, example) for example in decode_examples(options, some, seeds))
        elif len(some) == size or not start._drop_remainder:
            yield len(some), decode_batch(options, some, seeds)
