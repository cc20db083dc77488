"""Stages the elements of a user's pipeline for `WriteDataset`, in place of a job's decode stage.

Each element is checked against the schema and gets a digest of its content. The elements are then
grouped into units by ranges of those digests, and each unit is staged as a job's unit is. The unit
of a record and its place in that unit follow from its content. So the shards depend neither on the
order in which the elements arrive nor on the workers.
"""

import dataclasses
import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import xxhash
from apache_beam.transforms.window import GlobalWindows

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import JobError, first_few
from schemas.warnings import DataWarning
from shardmill import storage
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.decode.fingerprints import texts
from transforms.decode.stage import Decode
from transforms.decode.tally import Planned, Tally
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.units import UNIT_BYTES, Unit, digest
from transforms.pipeline import SumTallies
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging, checksum, verify_checksum

PIPELINE = "pipeline"  # this stands in messages and lists where a job would name an input file
_SPILL_BYTES = 128 << 20
_DIGEST_BITS, _BUCKET_BITS = 128, 16


class FittedRecord(NamedTuple):
    """An element that fits the schema, with its values converted to the staged dtypes.

    Attributes:
        digest: A 128-bit hash of the split and of the values.
        size: About how many bytes the record takes in memory.
    """

    split: str
    digest: int
    size: int
    record: dict[str, Any]


def fitted(element: Any, schema: Schema) -> FittedRecord:
    """Converts an element to the schema's dtypes, or raises `JobError` if it does not fit."""
    split, record = split_and_record(element)
    try:
        features = features_of(splits.checked(split), schema)
        if missing := [name for name in features if name not in record]:
            raise ValueError(f"it has no {first_few(missing)}")
        if unknown := [name for name in record if name not in features]:
            raise ValueError(f"it has {first_few(unknown)}, and the schema has not")
        values = {name: _convert_value(f, record[name], schema) for name, f in features.items()}
    except ValueError as error:
        raise misfit(split, record, error) from None
    digest, size = xxhash.xxh3_128(split.encode()), 0
    for value in values.values():
        data = _as_bytes(value)
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
        size += len(data) + 100  # Python's objects add about 100 bytes to each value
    return FittedRecord(split, digest.intdigest(), size, values)


def split_and_record(element: Any) -> tuple[str, Mapping[str, Any]]:
    """Unpacks an element, or raises `JobError` if it is not a pair of a string and a dict."""
    match element:
        case (str() as split, Mapping() as record):
            return split, record
    raise JobError(f"an element must be (split, dict of values), but this one is {element!r:.200}")


def features_of(split: str, schema: Schema) -> dict[str, Feature]:
    """Returns a split's staged features, or raises `ValueError` if the schema lacks the split."""
    try:
        return schema.staged_features(split)
    except StopIteration:
        raise ValueError(f"the schema's splits are {first_few(schema.groups)}") from None


def misfit(split: str, record: Mapping[str, Any], fault: object) -> JobError:
    """Returns the error for a record that does not fit the schema because of `fault`."""
    return JobError(f"{place_of(split, record)} does not fit the schema: {fault}")


def place_of(split: str, record: Mapping[str, Any]) -> str:
    """Returns the words that name a record in a message, such as `the record r1 of train`."""
    named = f"the record {texts([record['id']])[0]}" if "id" in record else "a record"
    return f"{named} of {split}"


def _convert_value(feature: Feature, value: Any, schema: Schema) -> Any:
    """Returns one value of a record in its staged form. A label that is a name stays a string."""
    if feature.label and schema.labels_are_names and np.asarray(value).dtype.kind in "OSU":
        return texts(value) if np.ndim(value) else texts([value])[0]
    if feature.varies and (isinstance(value, str | bytes) or not np.iterable(value)):
        raise ValueError(f"{feature.name} is one value, not a list")
    return cols.as_column(feature, [value])[0]


def _as_bytes(value: Any) -> bytes:
    """Returns the bytes of a converted value, for the record's digest."""
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, list):
        return ascii([_as_bytes(item) for item in value]).encode()
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value.tobytes()


# Grouping the records into units


class _Block(NamedTuple):
    """The place in a spill file of the pickled records whose digests fall into one bucket."""

    bucket: int
    start: int
    stop: int
    checksum: int


@dataclasses.dataclass
class _Spill:
    """A staged file of records, or some blocks of it. It crosses the shuffle in their place."""

    path: str
    blocks: list[_Block]
    num_records: int = 0
    size: int = 0


@dataclasses.dataclass(eq=False)
class GroupRecords(beam.PTransform):
    """Takes `FittedRecord`s, and groups them into units of about `UNIT_BYTES` by their digests.

    It gives two collections. The first has `(number, values)` for each unit, and `_read_group`
    turns those values back into records. The second has one element, which is the number of all
    records and their size in bytes.

    Attributes:
        spill_to: If given, the records wait in staging and only their places cross the shuffle.
            That suits a runner that shuffles in the launcher's memory. The units are the same.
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
        keyed = beam.FlatMap(_key_by_unit, beam.pvalue.AsSingleton(totals), UNIT_BYTES)
        units = records | "Key" >> keyed.with_output_types(tuple[int, Any]) | beam.GroupByKey()
        return units, totals


def _read_group(values: Iterable[Any]) -> Iterator[FittedRecord]:
    """Yields the records of one unit from `GroupRecords`, reading those that were spilled."""
    for value in values:
        if isinstance(value, FittedRecord):
            yield value
            continue
        start = value.blocks[0].start
        data = memoryview(storage.read_range(value.path, start, value.blocks[-1].stop - start))
        for block in value.blocks:
            packed = data[block.start - start : block.stop - start]
            verify_checksum(packed, block.checksum, value.path)
            yield from pickle.loads(packed)


class _SpillRecords(beam.DoFn):
    """Writes records to staging, sorted by bucket, and gives a `_Spill` for each file."""

    def __init__(self, staging: Staging) -> None:
        self._staging = staging

    def start_bundle(self) -> None:
        self._records: list[FittedRecord] = []
        self._size = 0

    def process(self, record: Any) -> Iterator[Any]:
        self._records.append(record)
        self._size += record.size
        if self._size >= _SPILL_BYTES:
            yield self._write_spill()

    def finish_bundle(self) -> Iterator[Any]:
        if self._records:
            yield GlobalWindows.windowed_value(self._write_spill())

    def _write_spill(self) -> _Spill:
        path = self._staging.locate(self._staging.new_name("records"))
        spill, position = _Spill(path, [], len(self._records), self._size), 0
        with storage.create(path) as file:
            for bucket, group in itertools.groupby(sorted(self._records, key=_bucket), _bucket):
                packed = pickle.dumps(list(group), protocol=5)
                file.write(packed)
                end = position + len(packed)
                spill.blocks.append(_Block(bucket, position, end, checksum(packed)))
                position = end
        self.start_bundle()
        return spill


def _bucket(record: FittedRecord) -> int:
    """Returns the top bits of a record's digest."""
    return record.digest >> (_DIGEST_BITS - _BUCKET_BITS)


def _count_and_size(item: Any) -> tuple[int, int]:
    return (item.num_records if isinstance(item, _Spill) else 1), item.size


def _key_by_unit(item: Any, totals: tuple[int, int], unit_bytes: int) -> Iterator[tuple[int, Any]]:
    """Yields a record, or each unit's part of a `_Spill`, keyed by the number of its unit."""
    _, total_bytes = totals
    num_units = total_bytes // unit_bytes + 1

    def unit_of(bucket: int) -> int:
        return (bucket * num_units) >> _BUCKET_BITS

    if isinstance(item, FittedRecord):
        yield unit_of(_bucket(item)), item
        return
    for unit, blocks in itertools.groupby(item.blocks, lambda block: unit_of(block.bucket)):
        yield unit, _Spill(item.path, list(blocks))


# Staging the units


@dataclasses.dataclass(eq=False)
class StageRecords(beam.PTransform):
    """Takes `(split, record)` elements, and gives a `Decoded` run, as a job's decode stage does.

    Attributes:
        opened: A side input that is ready once the staging folder has been opened for this run.
        spills: Whether the records wait in staging, so that none of them crosses a shuffle.
    """

    stage: Decode
    planned: Planned
    opened: Any
    spills: bool = False

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        records = (
            elements
            | beam.WindowInto(beam.window.GlobalWindows())
            | "Fit" >> beam.Map(_fit_element, self.planned, self.opened)
        )
        units, sums = records | GroupRecords(self.stage.staging if self.spills else None)
        totals = beam.pvalue.AsSingleton(sums)
        return (
            units
            | "Stage" >> beam.Map(_stage_group, self.stage, self.planned)
            | "Sum" >> beam.CombineGlobally(SumTallies())
            | "Check" >> beam.Map(_finish_staging, totals, self.stage, self.planned, self.opened)
        )


@dataclasses.dataclass(frozen=True)
class _UnitDecoder:
    """A `Decoder` that yields records that are already in memory, so `Decode` can stage them."""

    records: Sequence[FittedRecord]

    def takes(self, source: Source) -> bool:
        return True

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        # A new batch starts wherever the split changes, and after every `BATCH_BYTES`.
        ends = itertools.accumulate(record.size for record in self.records)
        batch_keys = [(record.split, end // BATCH_BYTES) for record, end in zip(self.records, ends)]
        for (split, _), numbers in itertools.groupby(
            range(len(batch_keys)), lambda n: batch_keys[n]
        ):
            records = {number: self.records[number].record for number in numbers}
            origins = [Origin(sources[0], n, place=place_of(split, r)) for n, r in records.items()]
            ledger.read(len(origins))
            yield Batch.of_records(split, origins, list(records.values()))

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]:
        return ()

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
        return {}


def _fit_element(element: Any, planned: Any, opened: Any) -> Any:
    """Calls `fitted`. The side input `opened` makes this wait until the schema is in staging."""
    return fitted(element, planned.schema.load())


def _stage_group(group: Any, stage: Any, planned: Any) -> Tally:
    """Sorts the records of one unit by their digests, stages them, and returns the unit's tally."""
    number, values = group
    records = sorted(_read_group(values), key=lambda record: (record.split, record.digest))
    size, order = sum(record.size for record in records), f"{number:09d}"
    unit_id = digest(stage.staging.attempt, [record.digest for record in records])[:20]
    unit = Unit(unit_id, order, size, [Source(order, PIPELINE, size)])
    with_records: Decode = dataclasses.replace(stage, decoder=_UnitDecoder(records))
    return with_records.run_unit(unit, planned.schema.load())


def _finish_staging(
    tally: Tally, totals: tuple[int, int], stage: Any, planned: Any, opened: Any
) -> Any:
    """Checks that every record was staged exactly once, and returns the `Decoded` state."""
    control, (num_records, _) = RunControl(stage.staging), totals
    if not control.has_claim():
        raise JobError(
            f"{stage.staging.root} was cleared during this run, so it publishes nothing. Another "
            "run may have taken the output over."
        )
    stage.check(tally, list(set(tally.units)))
    if tally.read != num_records:
        raise JobError(
            f"{num_records:,} records came in and the runner staged {tally.read:,}, so nothing is "
            "published."
        )
    return stage.complete(planned, tally)
