"""The files in which parsed rows wait in staging until their series is cut into windows.

A file is a row of blocks, sorted by series. So the rows of neighbouring series are one range of
bytes in each file, however they were mixed in the input. A block is its length, a pickle of `Part`
and a checksum.
"""

import dataclasses
import io
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from schemas.sensors import Series
from shardmill import storage
from transforms.staging.folder import append_checksum, strip_checksum

_LENGTH_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Part:
    """Rows of one series that follow each other in one log, apart from rows of other series.

    Attributes:
        stream: The number of the set of sensors that the log holds.
        file: The name and the path of the log, by which the logs are sorted.
        position: The first byte of the log's piece, and the line in it at which the part begins.
        times: int64 `[rows]`, in nanoseconds. For a log without times, these are the rows' numbers
            in this part, in which bad rows count too.
        length: How many rows the part has, with those bad rows.
        values: float32 `[rows, channels]`, for all the log's sensors side by side.
        labels: An index into `label_names` for each row, or None if there are no labels.
    """

    series: Series
    stream: int
    file: tuple[str, str]
    position: tuple[int, int]
    times: np.ndarray
    length: int
    values: np.ndarray
    labels: np.ndarray | None
    label_names: Sequence[str]

    @property
    def num_bytes(self) -> int:
        """About how much memory the part takes."""
        return self.times.nbytes + self.values.nbytes + 1000


class Range(NamedTuple):
    """Some whole blocks of a staged file."""

    path: str
    start: int
    stop: int


def write_parts(path: str, parts: Iterable[Part]) -> dict[Series, Range]:
    """Writes a file, and returns where each series is in it. A series' parts keep their order."""
    ranges: dict[Series, Range] = {}
    position = 0
    with storage.create(path) as file:
        for part in sorted(parts, key=lambda part: part.series):
            block = append_checksum(pickle.dumps(part, protocol=5))
            file.write(len(block).to_bytes(_LENGTH_BYTES, "little"))
            file.write(block)
            start = ranges[part.series].start if part.series in ranges else position
            position += _LENGTH_BYTES + len(block)
            ranges[part.series] = Range(path, start, position)
    return ranges


def read_parts(ranges: Iterable[Range]) -> Iterator[Part]:
    """Yields the parts in the ranges, or raises `DamagedStagingError`."""
    for path, start, stop in ranges:
        blocks = io.BytesIO(storage.read_range(path, start, stop - start))
        while length := blocks.read(_LENGTH_BYTES):
            block = blocks.read(min(int.from_bytes(length, "little"), stop - start))
            yield pickle.loads(strip_checksum(block, path))
