"""Records to staged runs, in place of a job's decode stage.

Units and each record's place in its unit follow from the records' content, so nothing depends on
the order in which they come, or on the workers.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.warnings import DataWarning
from transforms.decode.batches import BATCH_BYTES, Batch
from transforms.decode.decoded import Decoded
from transforms.decode.settings import DecodeSettings
from transforms.decode.stage import SumTallies, check, completed
from transforms.decode.tally import Tally
from transforms.decode.unit_stager import stage_unit
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.units import Unit, digest
from transforms.records.fitting import Fitted, fitted, place_of
from transforms.records.grouping import GroupRecords, records_of
from transforms.staging.folder import Staging
from transforms.staging.stored import Stored, store

PIPELINE = "pipeline"  # stands where a job names an input file


@dataclasses.dataclass(eq=False)
class StageRecords(beam.PTransform):
    """Elements to one `Decoded`. With `spills`, no record crosses a shuffle."""

    staging: Staging
    schema: Stored[Schema]
    settings: DecodeSettings
    spills: bool = False

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        context = _Context(self.staging, self.schema, self.settings)
        records = (
            elements
            | beam.WindowInto(beam.window.GlobalWindows())
            | "Fit" >> beam.Map(_fitted, context)
        )
        units, sums = records | GroupRecords(self.staging if self.spills else None)
        totals = beam.pvalue.AsSingleton(sums)
        return (
            units
            | "Stage" >> beam.Map(_staged, context)
            | "Sum" >> beam.CombineGlobally(SumTallies())
            | "Check" >> beam.Map(_checked, totals, context)
        )


@dataclasses.dataclass(frozen=True)
class _Context:
    """Beam's type check refuses a `Stored[...]` as an argument of its own."""

    staging: Staging
    schema: Stored[Schema]
    settings: DecodeSettings


@dataclasses.dataclass(frozen=True)
class _UnitDecoder:
    records: Sequence[Fitted]

    def takes(self, source: Source) -> bool:
        return True

    def final_batches(
        self, sources: Sequence[Source], schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        ends = itertools.accumulate(record.size for record in self.records)
        batches = [(r.split, end // BATCH_BYTES) for r, end in zip(self.records, ends)]
        for (split, _), own in itertools.groupby(range(len(batches)), batches.__getitem__):
            records = {number: self.records[number].record for number in own}
            origins = [Origin(sources[0], n, place=place_of(split, r)) for n, r in records.items()]
            ledger.read(len(origins))
            yield Batch.of_records(split, origins, list(records.values()))

    def check_decoded(self, seen: Mapping[str, Counter[str]]) -> Iterable[DataWarning]:
        return ()

    def histograms_of(self, seen: Mapping[str, Counter[str]]) -> dict[str, dict[str, int]]:
        return {}


def _fitted(element: Any, context: _Context) -> Any:
    return fitted(element, context.schema.load())


def _staged(group: Any, context: _Context) -> Tally:
    number, records = group[0], sorted(records_of(group[1]), key=lambda record: record[:2])
    size, order = sum(record.size for record in records), f"{number:09d}"
    unit_id = digest(context.staging.attempt, [record.digest for record in records])[:20]
    unit = Unit(unit_id, order, size, [Source(order, PIPELINE, size)])
    own = dataclasses.replace(context.settings, decoder=_UnitDecoder(records))
    return stage_unit(unit, context.schema.load(), context.staging, own)


def _checked(tally: Tally, totals: tuple[int, int], context: _Context) -> Decoded:
    staging, schema, settings = context.staging, context.schema, context.settings
    check(tally, [Unit(unit_id, "", 0, ()) for unit_id in set(tally.units)], settings)
    if tally.read != totals[0]:
        raise JobError(
            f"{totals[0]:,} records came in and the runner staged {tally.read:,}, so nothing is "
            "published."
        )
    tally = completed(tally, schema.load(), staging, settings)
    return Decoded(schema, store(staging, "tally", tally, Tally))
