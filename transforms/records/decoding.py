"""Floats that a job hands over in its source's units, as the values that they stand for."""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError, first_few
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.decoder import Batch, Decoder
from transforms.decode.loop import DecodeLoop, RecordSet
from transforms.decode.placement import check_rows
from transforms.decode.stage import SumTallies
from transforms.decode.tally import Tally
from transforms.io import read_failures, watching
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed.archives import archive_units
from transforms.io.packed.pieces import Piece, divided
from transforms.io.units import Unit
from transforms.records.elements import REJECTED, Element, Outputs, rejected, with_schema
from transforms.tasks import OnePerKey, SpreadTasks


def dequantized(features: Mapping[str, Feature], columns: cols.Columns) -> cols.Columns:
    result = dict(columns)
    for name, feature in features.items():
        if _is_quantized(feature):
            line = np.array(feature.scale), np.array(feature.offset)
            flat = scaling.scaled(feature, cols.flattened(feature, columns), *line, np)
            result[name] = cols.as_records(flat, columns[name]) if feature.varies else flat
    return result


def dequantized_schema(schema: Schema) -> Schema:
    groups = {
        pattern: {
            name: dataclasses.replace(f, scale=1.0, offset=0.0) if _is_quantized(f) else f
            for name, f in group.items()
        }
        for pattern, group in schema.groups.items()
    }
    return dataclasses.replace(schema, groups=groups)


def _is_quantized(feature: Feature) -> bool:
    """Raw features stay narrow, and no-data and shifts have a meaning only in stored units."""
    is_plain = feature.encoding != "raw" and feature.nodata is None and not feature.shift
    return is_plain and feature.is_affine


# A job's units to records, by the job's own decoding and the checks that every job's pass.


_TALLIES = "tallies"
_HELD_BYTES = 64 << 20  # of records that wait, in case a later part of their input record is bad
_log = logging.getLogger("shardmill")


@dataclasses.dataclass(eq=False)
class DecodeRecords(beam.PTransform):
    """The start of a pipeline to `Outputs`.

    Attributes:
        checks_whole: No record is passed on until the job has judged the whole input.
    """

    decoder: Decoder
    units: Sequence[Unit]
    schema: Schema
    keeps_rejects: bool
    checks_whole: bool

    def expand(self, begin: Any) -> Any:
        context = _Context(self.decoder, self.schema, self.keeps_rejects)
        decode = beam.FlatMap(_decoded, context)
        decoded = (
            begin
            | beam.Create([self.units])
            | "Units" >> SpreadTasks(list)
            | "OpenArchives" >> beam.FlatMap(_parts, context)
            | "FanOut" >> OnePerKey()
            | "Decode" >> decode.with_outputs(REJECTED, _TALLIES, main="records")
        )
        records = decoded.records
        total = decoded[_TALLIES] | "Sum" >> beam.CombineGlobally(SumTallies())
        if self.checks_whole:
            checked = total | "Check" >> beam.Map(_check, context)
            records |= "Wait" >> beam.Map(_after, beam.pvalue.AsSingleton(checked))
        _ = total | "Warn" >> beam.Map(_warn)
        # One input record may give several elements, so an id that comes twice is no fault.
        passed_on = dataclasses.replace(
            dequantized_schema(self.schema),
            id_feature=None,
            given_features=(),
            tables=None,
            parts={},
        )
        return Outputs(with_schema(records, passed_on), decoded[REJECTED])


@dataclasses.dataclass(frozen=True)
class _Context:
    """Beam's type check refuses a protocol as an argument of its own."""

    decoder: Decoder
    schema: Schema
    keeps_rejects: bool


def _parts(unit: Any, context: _Context) -> Iterator[tuple[str, Any]]:
    parts: Iterable[Unit | Piece] = [unit]
    if unit.sources[0].is_archive:
        parts = divided(unit) or archive_units(unit, context.decoder.takes)
    return ((part.id, part) for part in parts)


def _decoded(unit: Any, context: _Context) -> Iterator[Any]:
    if isinstance(unit, Piece):
        unit = unit.read(context.decoder.takes, None)
    decoder, schema = context.decoder, context.schema
    ledger, given, bad, unlisted = Ledger(max_kept=0), RecordSet(), RecordSet(), set[str]()
    admission = DecodeLoop(schema, ledger)
    rejects: list[Any] = []
    held: collections.deque[tuple[str, list[Origin], cols.Columns]] = collections.deque()

    def note_reject(origin: Origin, entry: dict[str, Any]) -> None:
        rejects.append(rejected(entry, context.keeps_rejects))
        bad.add(origin)
        if origin in given:
            raise JobError(
                f"{origin.source}: {entry['reason']}, found after some of its records were passed "
                "on. Mend it, or take it out of the input."
            )

    def elements(part: str, origins: list[Origin], columns: cols.Columns) -> Iterator[Element]:
        features = schema.staged_features(part)
        columns = dequantized(features, columns)
        for row, origin in enumerate(origins):
            if origin not in bad:
                given.add(origin)
                for split in schema.splits_of(part):
                    yield split, {name: columns[name][row] for name in features}

    def batches() -> Iterator[Batch]:
        # As a generator, this also puts the call itself under the check for failed reads.
        yield from decoder.final_batches(unit.sources, schema, ledger)

    ledger.listeners.append(note_reject)
    size = 0
    try:
        for batch in read_failures.checked_items(batches()):
            origins, columns = admission.admit(batch) if batch.origins else ([], {})
            if origins:
                unlisted.update(batch.extra)
                held.append((batch.split, origins, columns))
                size += cols.size_of(columns)
            while size > _HELD_BYTES:
                size -= cols.size_of(held[0][2])
                yield from elements(*held.popleft())
    finally:
        watching.check_unchanged(unit.sources)
    while held:
        yield from elements(*held.popleft())
    if ledger.num_read != len(given) + ledger.skipped.total() + ledger.rejected.total():
        raise JobError(f"{unit.sources[0]}: the job's decode lost or doubled a record.")
    yield from rejects
    tally = Tally(seen=ledger.seen, findings=ledger.findings, notes=collections.Counter(unlisted))
    yield beam.pvalue.TaggedOutput(_TALLIES, tally)


def _check(total: Tally, context: _Context) -> bool:
    decoder, schema = context.decoder, context.schema
    about_rows = check_rows(schema.tables, total.seen) if schema.tables else ()
    for warning in (*(decoder.check_decoded(total.seen) or ()), *about_rows):
        _log.warning(warning.message)
    return True


def _after(element: Any, _: bool) -> Any:
    return element


def _warn(total: Tally) -> None:
    for warning in total.findings.warnings():
        _log.warning(warning.message)
    if total.notes:
        _log.warning(
            "features that are not in the schema, left out: %s", first_few(sorted(total.notes))
        )
