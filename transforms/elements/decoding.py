"""Runs a job's decoding inside a user's pipeline, for `ReadRecords` and `ReadVideos`.

The records pass the same checks as in a job. They are not staged, but are handed on as elements.
A job may decode floats in its source's own units, so those are dequantized first.
"""

import collections
import dataclasses
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError, first_few
from schemas.input_access import InputAccess
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.decoder import Decoder
from transforms.decode.loop import CheckedBatch, DecodeLoop, RecordSet
from transforms.decode.stage import whole_input_warnings
from transforms.decode.tally import Tally
from transforms.elements.elements import REJECTED, Element, Outputs, rejected, with_schema
from transforms.io.fetching import fetched_ahead
from transforms.io.ledger import Ledger, Origin
from transforms.io.packed.archives import archive_units
from transforms.io.packed.pieces import Piece, divided
from transforms.io.units import Unit
from transforms.pipeline import SumTallies
from transforms.spreading import OnePerKey, SpreadTasks

_TALLIES = "tallies"
# An element cannot be taken back. So this many bytes of records are held before they are passed on,
# in case a later part of their input record turns out to be bad.
_HELD_BYTES = 64 << 20
_log = logging.getLogger("shardmill")


def dequantized(features: Mapping[str, Feature], columns: cols.Columns) -> cols.Columns:
    """Returns the columns with the scale and the offset applied to each quantized feature."""
    result = dict(columns)
    for name, feature in features.items():
        if _is_quantized(feature):
            scale, offset = np.array(feature.scale), np.array(feature.offset)
            flat = scaling.scaled(feature, cols.flattened(feature, columns), scale, offset, np)
            result[name] = cols.as_records(flat, columns[name]) if feature.varies else flat
    return result


def dequantized_schema(schema: Schema) -> Schema:
    """Returns the schema that describes the records after `dequantized`."""
    groups = {
        pattern: {
            name: dataclasses.replace(f, scale=1.0, offset=0.0) if _is_quantized(f) else f
            for name, f in group.items()
        }
        for pattern, group in schema.groups.items()
    }
    return dataclasses.replace(schema, groups=groups)


def _is_quantized(feature: Feature) -> bool:
    """Returns whether a feature has a scale or an offset that `dequantized` should apply.

    A raw feature keeps its narrow dtype. A feature with no-data or a shift is left alone too,
    because those have a meaning only in its stored units.
    """
    is_plain = feature.encoding != "raw" and feature.nodata is None and not feature.shift
    return is_plain and feature.is_affine


@dataclasses.dataclass(eq=False)
class DecodeRecords(beam.PTransform):
    """Starts a pipeline by decoding a job's units, and gives `Outputs`.

    Attributes:
        decoder: The job.
        keeps_rejects: Whether bad records go to the `rejected` output instead of failing the run.
        waits_for_checks: Whether all records are held back until the job has checked the whole
            input.
    """

    decoder: Decoder
    units: Sequence[Unit]
    schema: Schema
    keeps_rejects: bool
    waits_for_checks: bool

    def expand(self, begin: Any) -> Any:
        context = _Context(self.decoder, self.schema, self.keeps_rejects)
        decode = beam.FlatMap(_decode_unit, context)
        decoded = (
            begin
            | beam.Create([self.units])
            | "Units" >> SpreadTasks(list)
            | "OpenArchives" >> beam.FlatMap(_keyed_parts, context)
            | "FanOut" >> OnePerKey()
            | "Decode" >> decode.with_outputs(REJECTED, _TALLIES, main="records")
        )
        records = decoded.records
        total = decoded[_TALLIES] | "Sum" >> beam.CombineGlobally(SumTallies())
        if self.waits_for_checks:
            checked = total | "Check" >> beam.Map(_check_whole_input, context)
            records |= "Wait" >> beam.Map(_pass_on, beam.pvalue.AsSingleton(checked))
        _ = total | "Warn" >> beam.Map(_log_warnings)
        # One input record may give several elements, so an id may rightly occur twice.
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
    """The arguments of the steps. Beam's type check would refuse a `Decoder` passed by itself."""

    decoder: Decoder
    schema: Schema
    keeps_rejects: bool


def divide_unit(unit: Unit, decoder: Decoder) -> Iterable[Unit | Piece]:
    """Returns the parts of an archive, or else the unit itself."""
    if not unit.sources[0].is_archive:
        return [unit]
    return divided(unit) or archive_units(unit, decoder.takes)


def _keyed_parts(unit: Any, context: _Context) -> Iterator[tuple[str, Any]]:
    access = InputAccess.of(context.decoder)
    with access.applied():
        parts = iter(divide_unit(unit, context.decoder))
    return ((part.id, part) for part in access.applied_to(parts))


def _decode_unit(unit: Any, context: _Context) -> Iterator[Any]:
    return InputAccess.of(context.decoder).applied_to(_outputs_of(unit, context))


def _outputs_of(unit: Any, context: _Context) -> Iterator[Any]:
    """Yields a unit's elements, then its rejects, and last its tally."""
    if isinstance(unit, Piece):
        unit = unit.read(context.decoder.takes, None)
    schema, ledger = context.schema, Ledger(max_kept=0)
    loop, passed_on, rejects = DecodeLoop(schema, ledger), RecordSet(), []

    def note_reject(origin: Origin, entry: dict[str, Any]) -> None:
        rejects.append(rejected(entry, context.keeps_rejects))
        if origin in passed_on:
            raise JobError(
                f"{origin.source}: {entry['reason']}, found after some of its records were passed "
                "on. Mend it, or take it out of the input."
            )

    def elements(batch: CheckedBatch) -> Iterator[Element]:
        features = schema.staged_features(batch.split)
        columns = dequantized(features, batch.columns)
        for row, origin in enumerate(batch.origins):
            if origin not in loop.rejected_late:
                passed_on.add(origin)
                for split in schema.splits_of(batch.split):
                    yield split, {name: columns[name][row] for name in features}

    ledger.listeners.append(note_reject)
    held: collections.deque[CheckedBatch] = collections.deque()
    held_bytes, extra_features = 0, set[str]()
    with fetched_ahead(unit.sources) as sources:
        for batch in loop.run(context.decoder.final_batches, sources):
            extra_features.update(batch.extra)
            held.append(batch)
            held_bytes += cols.size_of(batch.columns)
            while held_bytes > _HELD_BYTES:
                held_bytes -= cols.size_of(held[0].columns)
                yield from elements(held.popleft())
        loop.finish(sources)
    while held:
        yield from elements(held.popleft())
    yield from rejects
    notes = collections.Counter(extra_features)
    yield beam.pvalue.TaggedOutput(
        _TALLIES, Tally(seen=ledger.seen, findings=ledger.findings, notes=notes)
    )


def _check_whole_input(total: Tally, context: _Context) -> bool:
    """Logs the job's warnings. The result only tells the waiting records that the check is done."""
    for warning in whole_input_warnings(context.decoder, context.schema, total):
        _log.warning(warning.message)
    return True


def _pass_on(element: Any, _: bool) -> Any:
    return element


def _log_warnings(total: Tally) -> None:
    for warning in total.findings.warnings():
        _log.warning(warning.message)
    if total.notes:
        _log.warning(
            "features that are not in the schema, left out: %s", first_few(sorted(total.notes))
        )
