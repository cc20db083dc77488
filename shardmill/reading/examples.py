"""`iter_examples`: a data set as NumPy arrays, without TensorFlow."""

import collections
import dataclasses
import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shardmill import locations
from shardmill.errors import DataLossError
from shardmill.format import protos, scaling
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.reading.selection import (
    Selection,
    Slice,
    check_size,
    read_slice,
    require_positive,
    select,
)


def iter_examples(
    path: locations.PathLike,
    split: str,
    *,
    features: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    repeat: int | None = 1,
    shard: tuple[int, int] | None = None,
    position: int = 0,
    max_frames: int | None = None,
    shuffle_buffer: int | None = None,
) -> "Examples":
    """Iterates over a split, or a pattern of splits, as dicts of NumPy values.

    The arguments mean what they do in `shardmill.load`. The iterator's `position` counts the
    examples it has given; a new call with the same arguments and that `position` goes on there.
    """
    if repeat is not None:
        require_positive("repeat", repeat)
    if max_frames is not None:
        require_positive("max_frames", max_frames)
    if position < 0:
        raise ValueError(f"position must be 0 or more, not {position}")
    if shuffle and seed is None:
        if position:
            raise ValueError("a shuffled iterator resumes only with its seed; pass seed=")
        seed = secrets.randbits(63)
    selection = select(path, split, features, shard)
    window = selection.buffer_size(shuffle_buffer) if shuffle else 1
    return Examples(selection, seed if shuffle else None, window, repeat, max_frames, position)


def shard_examples(manifest: Manifest, split: Split, shard: Shard, count: int) -> "Examples":
    """A shard's first `count` examples, at a cost that does not grow with the manifest."""
    total = shard.num_records
    part = Slice(manifest.locate(shard.path), 0, min(count, total), total, shard.num_bytes)
    check_size(part)
    selection = Selection(manifest, split.features, tuple(split.features), (part,))
    return Examples(selection, None, 1, 1, None, 0)


@dataclasses.dataclass
class Examples(Iterator[dict[str, Any]]):
    """The iterator that `iter_examples` returns."""

    _selection: Selection = dataclasses.field(repr=False)
    seed: int | None
    _window: int
    _repeat: int | None
    _max_frames: int | None
    position: int

    def __post_init__(self) -> None:
        self._features = self._selection.with_companions(self._selection.wanted)
        self._records = self._epochs()

    def __next__(self) -> dict[str, Any]:
        path, data = next(self._records)
        try:
            example = decode_example(data, self._features, self._max_frames)
        except ValueError as error:
            raise DataLossError(path, f"a record does not fit the manifest: {error}") from None
        self.position += 1
        return {name: example[name] for name in self._selection.wanted}

    def _epochs(self) -> Iterator[tuple[str, bytes]]:
        if not self._selection.num_records:
            return
        epoch, done = divmod(self.position, self._selection.num_records)
        while self._repeat is None or epoch < self._repeat:
            yield from self._epoch(epoch, done)
            epoch, done = epoch + 1, 0

    def _epoch(self, epoch: int, done: int) -> Iterator[tuple[str, bytes]]:
        """The order follows from the counts alone, so resuming opens no finished shard."""
        slices = list(self._selection.slices)
        if self.seed is not None:
            slices = [slices[i] for i in self._permutation(len(slices), epoch, 0)]
        turns = _turns(slices, self._selection.cycle_length)
        first_window, skip = divmod(done, self._window)
        taken = collections.Counter(itertools.islice(turns, done - skip))
        readers: dict[int, Iterator[bytes]] = {}

        def take(index: int) -> tuple[str, bytes]:
            part = slices[index]
            if index not in readers:
                readers[index] = read_slice(part._replace(start=part.start + taken[index]))
            data = next(readers[index])
            taken[index] += 1
            if part.start + taken[index] == part.stop:
                del readers[index]
            return part.path, data

        for number in itertools.count(first_window + 1):
            window = [take(index) for index in itertools.islice(turns, self._window)]
            if not window:
                return
            if self.seed is not None:
                window = [window[i] for i in self._permutation(len(window), epoch, number)]
            yield from window[skip:]
            skip = 0

    def _permutation(self, size: int, epoch: int, stream: int) -> np.ndarray:
        # A bit generator's raw output is the same in every NumPy release; `permutation` is not.
        bits = np.random.PCG64([(self.seed or 0) % 2**64, epoch, stream])
        return np.argsort(bits.random_raw(size), kind="stable")


def _turns(slices: Sequence[Slice], cycle_length: int) -> Iterator[int]:
    """The slice that each record comes from, in the order of `tf.data`'s `interleave`."""
    waiting = collections.deque(enumerate(part.stop - part.start for part in slices))
    cycle = collections.deque(waiting.popleft() for _ in range(min(cycle_length, len(waiting))))
    while cycle:
        index, left = cycle.popleft()
        if left:
            yield index
            cycle.append((index, left - 1))
        elif waiting:
            cycle.append(waiting.popleft())


def decode_example(
    data: bytes, features: Mapping[str, Feature], max_frames: int | None = None
) -> dict[str, Any]:
    """One serialized record as the values that `features` describe."""
    found, _ = protos.parse_record(data)
    batch = {name: _stored(feature, found.get(name))[None] for name, feature in features.items()}
    example = {name: scaling.read_back(feature, batch, np)[0] for name, feature in features.items()}
    for name, feature in features.items():
        if max_frames and feature.varies and feature.axes[0] == "time":
            kept = example[name][:max_frames]
            example[name] = np.zeros((max_frames, *kept.shape[1:]), kept.dtype)
            example[name][: len(kept)] = kept
            if feature.length in example:
                example[feature.length] = np.int64(len(kept))
    return example


def _stored(feature: Feature, values: protos.Values) -> np.ndarray:
    if values is None:
        if not (feature.varies and feature.encoding == "list"):
            raise ValueError(f"it has no feature {feature.name!r}")
        values = [] if feature.dtype == "string" else np.zeros(0, feature.dtype)
    if not isinstance(values, list):
        array = values
    elif feature.encoding == "raw":
        array = np.frombuffer(values[0], np.dtype(feature.staged_dtype).newbyteorder("<"))
    elif feature.encoding == "tensor":
        array = protos.parse_tensor(values[0])
    else:
        array = np.array(values, object)
    # A copy, because PyTorch wants arrays that it may write to.
    return array.reshape([-1 if size is None else size for size in feature.shape]).copy()
