"""`source`, which reads examples by their position, for Grain and PyTorch's `DataLoader`."""

import bisect
import collections
import dataclasses
import hashlib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from shardmill import storage
from shardmill.reading.arrays import ArrayOptions, LocatedRecord, decode_examples
from shardmill.reading.options import one_or_several
from shardmill.reading.selection import require_count, select
from shardmill.reading.slices import Slice, fetch_records, read_slice


@one_or_several
def source(
    path: storage.PathLike,
    split: str,
    *,
    version: int | None = None,
    features: Sequence[str] | None = None,
    classes: Sequence[int | str] | None = None,
    as_supervised: bool = False,
    one_hot: bool = False,
    num_classes: int | None = None,
    channel_axis: bool = False,
    max_frames: int | None = None,
    temporal_samples: int | None = None,
    temporal_crop: int | None = None,
    augment: bool = False,
    seed: int | None = None,
    epoch: int = 0,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: storage.PathLike | None = None,
    cache_size: float | None = None,
) -> "Source":
    """Returns a split as a sequence of NumPy examples, in the order in which they are stored.

    Args:
        path: The data set's folder or URL.
        split: A split's name, a pattern such as `train/*`, a slice such as `train[:90%]`, or
            several of these joined by `+`. A list of such strings gives a list of sources.
        version: The number of the data set's version to read, as `shardmill versions` lists them.
            By default the newest version is read.
        features, classes, as_supervised, one_hot, num_classes, channel_axis, max_frames,
            temporal_samples, temporal_crop, augment, storage_options, cache_dir, cache_size: These
            mean the same as in `shardmill.load`.
        seed: Without a seed, the chosen steps and the flips differ each time an example is read.
            With a seed, they depend only on the seed, the epoch and the example's position.
        epoch: The number of the epoch. Set the source's attribute `epoch` to get new draws.

    Example:
        examples = shardmill.source("out/har", "train")
        print(len(examples), examples[0]["label"])
    """
    path = storage.with_options(path, storage_options)
    selection = select(
        path,
        split,
        features,
        classes=classes,
        version=version,
        cache_dir=cache_dir,
        cache_size=cache_size,
    )
    selection.warn_if_unindexed()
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
    return Source(options, split, seed, require_count("epoch", epoch, 0))


class Source:
    """The sequence of examples that `source` returns.

    A source keeps no file open, and reading does not change what it gives, so threads and forked
    processes may share one.
    """

    def __init__(self, options: ArrayOptions, split: str, seed: int | None, epoch: int) -> None:
        self._options = options
        self._split = split
        self._slices = [part for group in options.selection.groups for part in group]
        self._starts = [0, *itertools.accumulate(map(len, self._slices))]
        self.seed = seed
        self.epoch = epoch

    @property
    def version(self) -> int:
        """The number of the data set's version that the source reads."""
        return self._options.selection.manifest.version

    def __len__(self) -> int:
        return self._starts[-1]

    def __repr__(self) -> str:
        """Identifies the records. Grain resumes a checkpoint only if this text is unchanged."""
        selection = self._options.selection
        shards = "".join(shard.sha256 for shard in selection.manifest.shards)
        classes = b"" if selection.classes is None else selection.classes.tobytes()
        digest = hashlib.sha256(shards.encode() + classes).hexdigest()[:12]
        return f"shardmill.source({self._split!r}, {len(self)} records, {digest})"

    def __iter__(self) -> Iterator[Any]:
        records = ((part.path, data) for part in self._slices for data in read_slice(part))
        for position, record in enumerate(records):
            yield from self._examples([record], [position])

    def __getitem__(self, position: SupportsIndex) -> Any:
        return self.__getitems__([position])[0]

    def __getitems__(self, positions: Sequence[SupportsIndex]) -> list[Any]:
        """Returns the examples at several positions, and reads each block of a shard only once."""
        checked = [self._checked(position) for position in positions]
        if not checked:
            return []
        by_slice = collections.defaultdict(list)
        for position in sorted(set(checked)):
            by_slice[bisect.bisect_right(self._starts, position) - 1].append(position)
        found: dict[int, LocatedRecord] = {}
        for index, wanted in by_slice.items():
            part, start = self._slices[index], self._starts[index]
            records = _records(part, [part.number(position - start) for position in wanted])
            for position, data in zip(wanted, records):
                found[position] = part.path, data
        return self._examples([found[position] for position in checked], checked)

    def _checked(self, position: SupportsIndex) -> int:
        """Checks that `position` is in range, and returns it counted from the start."""
        number, size = operator.index(position), len(self)
        if not -size <= number < size:
            raise IndexError(
                f"{self._split!r} has {size:,} records, so the position {number:,} is out of range."
            )
        return number % size

    def _examples(self, records: Sequence[LocatedRecord], positions: Sequence[int]) -> list[Any]:
        if self.seed is None:
            return decode_examples(self._options, records, [None] * len(records))
        seeds = [(int(self.seed) % 2**64, self.epoch, position) for position in positions]
        return decode_examples(self._options, records, seeds)


def _records(part: Slice, numbers: list[int]) -> list[bytes]:
    """Returns the serialized records with these ascending numbers in the shard of `part`."""
    if part.index:
        return fetch_records(part, numbers)
    wanted = dataclasses.replace(part, only=np.array(numbers)).cut(0, len(numbers))
    return list(read_slice(wanted))
