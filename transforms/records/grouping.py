"""Records to units, by ranges of their digests."""

import dataclasses
import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from transforms.io import storage
from transforms.io.units import UNIT_BYTES
from transforms.records.fitting import Fitted
from transforms.staging import checksums
from transforms.staging.folder import Staging

_SPILL_BYTES = 128 << 20
_BUCKET_BITS = 16


class _Block(NamedTuple):
    """The records of one bucket of digests, in a spilled file."""

    bucket: int
    start: int
    stop: int
    checksum: int


@dataclasses.dataclass
class _Spill:
    path: str
    blocks: list[_Block]
    num_records: int = 0
    size: int = 0


@dataclasses.dataclass(eq=False)
class GroupRecords(beam.PTransform):
    """`Fitted` records to `(number, records)` for each unit, and to their count and size in all.

    Attributes:
        spill_to: If given, the records wait there and only their places cross the shuffle. That
            is for a runner whose shuffle is the launcher's memory. The units are the same.
    """

    spill_to: Staging | None

    def expand(self, records: beam.PCollection) -> Any:
        if self.spill_to:
            records |= "Spill" >> beam.ParDo(_SpillRecords(self.spill_to))
        totals = (
            records
            | "Sizes" >> beam.Map(_count_and_size)
            | "Total" >> beam.CombineGlobally(beam.combiners.TupleCombineFn(sum, sum))
        )
        keyed = beam.FlatMap(_keyed, beam.pvalue.AsSingleton(totals), UNIT_BYTES)
        units = records | "Key" >> keyed.with_output_types(tuple[int, Any]) | beam.GroupByKey()
        return units, totals


def records_of(values: Iterable[Any]) -> Iterator[Fitted]:
    """Of a unit that `GroupRecords` gave."""
    for value in values:
        if isinstance(value, Fitted):
            yield value
            continue
        start = value.blocks[0].start
        data = memoryview(storage.read_range(value.path, start, value.blocks[-1].stop - start))
        for block in value.blocks:
            packed = data[block.start - start : block.stop - start]
            checksums.check(packed, block.checksum, value.path)
            yield from pickle.loads(packed)


class _SpillRecords(beam.DoFn):
    def __init__(self, staging: Staging) -> None:
        self._staging = staging

    def start_bundle(self) -> None:
        self._records: list[Fitted] = []
        self._size = 0

    def process(self, record: Any) -> Iterator[Any]:
        self._records.append(record)
        self._size += record.size
        if self._size >= _SPILL_BYTES:
            yield self._spilled()

    def finish_bundle(self) -> Iterator[Any]:
        if self._records:
            yield GlobalWindows.windowed_value(self._spilled())

    def _spilled(self) -> _Spill:
        path = self._staging.locate(self._staging.new_name("records"))
        spill, position = _Spill(path, [], len(self._records), self._size), 0
        with storage.create(path) as file:
            for bucket, own in itertools.groupby(sorted(self._records, key=_bucket), _bucket):
                packed = pickle.dumps(list(own), protocol=5)
                file.write(packed)
                end = position + len(packed)
                spill.blocks.append(_Block(bucket, position, end, checksums.checksum(packed)))
                position = end
        self.start_bundle()
        return spill


def _bucket(record: Fitted) -> int:
    return record.digest >> (128 - _BUCKET_BITS)


def _count_and_size(item: Any) -> tuple[int, int]:
    return (item.num_records if isinstance(item, _Spill) else 1), item.size


def _keyed(item: Any, totals: tuple[int, int], unit_bytes: int) -> Iterator[tuple[int, Any]]:
    count = totals[1] // unit_bytes + 1
    if isinstance(item, Fitted):
        yield _bucket(item) * count >> _BUCKET_BITS, item
        return
    for unit, blocks in itertools.groupby(item.blocks, lambda b: b.bucket * count >> _BUCKET_BITS):
        yield unit, _Spill(item.path, list(blocks))
