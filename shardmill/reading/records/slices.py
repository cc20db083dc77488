"""A stretch of a shard's records."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from shardmill import storage
from shardmill.errors import DataLossError
from shardmill.format.index import IndexFile
from shardmill.format.manifest import Manifest, Shard


@dataclasses.dataclass(frozen=True, eq=False)
class Slice:
    """The records `start` to `stop` of a shard that holds `total`.

    Attributes:
        only: The numbers of those that are wanted, rising, unless all are.
    """

    path: str
    start: int
    stop: int
    total: int
    num_bytes: int
    index: IndexFile | None
    only: np.ndarray | None = None

    @classmethod
    def whole(cls, manifest: Manifest, shard: Shard) -> "Slice":
        total, index = shard.num_records, manifest.index_of(shard)
        return cls(manifest.locate(shard.path), 0, total, total, shard.num_bytes, index)

    def __len__(self) -> int:
        return self.stop - self.start if self.only is None else len(self.only)

    @property
    def skips(self) -> bool:
        """Whether reading the shard from its start would pass records that are not wanted."""
        return self.start > 0 or self.only is not None

    def number(self, position: int) -> int:
        return self.start + position if self.only is None else int(self.only[position])

    def numbers(self) -> list[int] | range:
        return range(self.start, self.stop) if self.only is None else self.only.tolist()

    def cut(self, start: int, stop: int) -> "Slice":
        """By position among its wanted records, of which at least one is left."""
        stop = min(stop, len(self))
        only = None if self.only is None else self.only[start:stop]
        first, last = self.number(start), self.number(stop - 1)
        return dataclasses.replace(self, start=first, stop=last + 1, only=only)


def stretch(slices: Iterable[Slice], start: int, stop: int) -> Iterator[Slice]:
    """The positions `start` to `stop` of slices in a row."""
    for part in slices:
        if max(start, 0) < min(stop, len(part)):
            yield part.cut(max(start, 0), stop)
        start, stop = start - len(part), stop - len(part)


def check_size(part: Slice) -> None:
    try:
        size = storage.size(part.path)
    except FileNotFoundError:
        raise missing(part) from None
    if size != part.num_bytes:
        raise DataLossError(
            part.path,
            f"the shard has {size:,} bytes and the manifest says {part.num_bytes:,}: "
            "it was cut or changed",
        )


def missing(part: Slice) -> DataLossError:
    return DataLossError(part.path, "the manifest lists this shard, and it is missing")
