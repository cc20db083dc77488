"""The decode stage: every unit is staged, and the tallies are added up and checked."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from schemas import limits
from schemas.dataset import Schema
from schemas.errors import JobError, counted, first_few
from transforms.decode.decoder import DecodeSettings
from transforms.decode.placement import check_rows
from transforms.decode.tally import Decoded, Planned, Tally
from transforms.decode.unit_staging import Unpacked, stage_unit, with_file_fingerprints
from transforms.io.ledger import describe_reject
from transforms.io.packed import pieces
from transforms.io.packed.archives import archive_units
from transforms.io.units import Unit, part_id
from transforms.staging.control import Mailbox, Marks, StopFlag
from transforms.staging.folder import Staging
from transforms.staging.values import stage_value
from transforms.tasks import OnePerKey, SpreadTasks, check_each_once

METRICS_NAMESPACE = "shardmill"


class Decode(beam.PTransform):
    """One `Planned` to one `Decoded`.

    A plain tar or a ZIP is divided among the workers. A compressed tar can only be read from its
    start, so its members fan out right behind the reader: through staging on a cluster, or with
    `archive_threads` to that many threads beside the reader.
    """

    def __init__(
        self, staging: Staging, settings: DecodeSettings, archive_threads: int | None = None
    ) -> None:
        super().__init__()
        self._staging = staging
        self._settings = settings
        self._threads = archive_threads or 0

    def expand(self, planned: beam.PCollection) -> beam.PCollection:
        context = (beam.pvalue.AsSingleton(planned), self._staging, self._settings)
        units = planned | "Units" >> SpreadTasks(_planned_units, self._staging)
        if self._settings.has_archives:
            open_archives = beam.FlatMap(_opened, self._staging, self._settings, not self._threads)
            units = (
                units
                | "OpenArchives" >> open_archives
                | "Key" >> beam.Map(_keyed).with_output_types(tuple[str, Any])
                | "FanOut" >> OnePerKey()
            )
        tallies = units | "Stage" >> beam.FlatMap(_stage_with_threads, self._threads, *context)
        return (
            tallies
            | "Count" >> beam.Map(_count)
            | "Sum" >> beam.CombineGlobally(SumTallies())
            | "Check" >> beam.Map(_checked, *context)
        )


def _planned_units(planned: Planned, staging: Staging) -> list[Unit]:
    units = planned.units.load()
    Marks(staging, "decode").begin(sum(unit.weight for unit in units))
    return sorted(units, key=lambda unit: -unit.weight)


def _opened(
    unit: Unit, staging: Staging, settings: DecodeSettings, unpacks: bool
) -> Iterator[object]:
    """The unit, or what an archive's parts are read from.

    Beam cannot build a type hint from a union of dataclasses, hence `object`.
    """
    if not unit.sources[0].is_archive:
        yield unit
    elif found := pieces.divided(unit):
        yield from found
    elif unpacks:
        for part in _read_through(unit, staging, settings):
            yield part if isinstance(part, Tally) else Unpacked.of(part, staging)
    else:
        yield unit


def _read_through(unit: Unit, staging: Staging, settings: DecodeSettings) -> Iterator[Unit | Tally]:
    """An archive's units. A tally among them tells why the archive ended early."""
    stop = StopFlag(staging)
    try:
        for part in archive_units(unit, settings.decoder.takes, settings.known):
            if stop.is_set():
                yield Tally(stopped=True)
                return
            yield part
    except JobError as error:
        stop.set()
        yield Tally(failures=[[unit.order, str(error)]], stopped=True)


def _keyed(item: Any) -> tuple[str, Any]:
    return ("stopped" + ascii(item.failures) if isinstance(item, Tally) else item.id), item


def _staged(item: Any, planned: Planned, staging: Staging, settings: DecodeSettings) -> Tally:
    if isinstance(item, Tally):
        return item
    return stage_unit(item, planned.schema.load(), staging, settings)


def _stage_with_threads(
    unit: Any, threads: int, planned: Planned, staging: Staging, settings: DecodeSettings
) -> Iterator[Tally]:
    if not isinstance(unit, Unit) or not unit.sources[0].is_archive:
        yield _staged(unit, planned, staging, settings)
        return
    pending: collections.deque[tuple[Future[Tally], int]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for part in _read_through(unit, staging, settings):
            size = sum(source.size for source in part.sources) if isinstance(part, Unit) else 0
            pending.append((pool.submit(_staged, part, planned, staging, settings), size))
            while len(pending) > threads or sum(size for _, size in pending) > limits.MEMBER:
                yield pending.popleft()[0].result()
        yield from (future.result() for future, _ in pending)


def _count(tally: Tally) -> Tally:
    counts = {
        "records_read": tally.read,
        "records_skipped": tally.skipped.total(),
        "records_rejected": tally.rejected.total(),
    }
    for name, count in counts.items():
        Metrics.counter(METRICS_NAMESPACE, name).inc(count)
    return tally


class SumTallies(beam.CombineFn):
    def create_accumulator(self) -> Tally:
        return Tally()

    def add_input(self, total: Tally, tally: Tally) -> Tally:
        return total.add(tally)

    def merge_accumulators(self, totals: Iterable[Tally]) -> Tally:
        return functools.reduce(Tally.add, totals, Tally())

    def extract_output(self, total: Tally) -> Tally:
        return total


def _checked(tally: Tally, planned: Planned, staging: Staging, settings: DecodeSettings) -> Decoded:
    with Mailbox(staging).reporting_errors():
        check(tally, planned.units.load(), settings)
        tally = completed(tally, planned.schema.load(), staging, settings)
    Marks(staging, "decode").end()
    return Decoded(planned.schema, stage_value(staging, "tally", tally, Tally))


def check(tally: Tally, units: Sequence[Unit], settings: DecodeSettings) -> None:
    """Raises `JobError` unless what was decoded may become a data set."""
    if tally.failures:
        raise JobError(min(tally.failures)[1])
    rejected, limit = tally.rejected.total(), settings.reject_limit
    rejects = [describe_reject(reject) for reject in tally.first_rejects]
    if not tally.stopped:
        check_each_once(_expected_ids(units, tally.last_parts), tally.units, "units of input")
    if tally.stopped or not limit.allows(rejected, tally.read):
        count = ("At least " if tally.stopped else "") + counted(rejected, "bad record")
        verdict = (
            f"{count} among {tally.read:,} read, and --max-bad-records is {limit}. Nothing was "
            "published. Mend the input, or raise the limit to skip and list them."
        )
        raise JobError("\n".join([*rejects, verdict]))
    if not tally.splits and not settings.may_be_empty:
        lines = ["The input gave no records, so nothing was published.", *rejects]
        lines += [f"Skipped: {count:,} {reason}" for reason, count in tally.skipped.items()]
        lines += [warning.message for warning in tally.findings.warnings()]
        if tally.unused:
            lines.append(f"Not used: {first_few(tally.unused, tally.num_unused)}")
        raise JobError("\n".join(lines))


def completed(tally: Tally, schema: Schema, staging: Staging, settings: DecodeSettings) -> Tally:
    """With what shows only in the sum of all units."""
    findings = copy.deepcopy(tally.findings)
    for warning in settings.decoder.check_decoded(tally.seen) or ():
        findings.add(warning)
    for warning in check_rows(schema.tables, tally.seen) if schema.tables else ():
        findings.add(warning)
    histograms = settings.decoder.histograms_of(tally.seen)
    tally = dataclasses.replace(tally, findings=findings, histograms=histograms)
    return with_file_fingerprints(tally, staging).in_order()


def _expected_ids(units: Sequence[Unit], last_parts: Sequence[str]) -> Iterator[str]:
    """An archive's last part tells how many it has. One whose end is missing counts as lost."""
    counts = {archive: int(n) + 1 for archive, _, n in (p.rpartition("-") for p in last_parts)}
    for unit in units:
        if unit.id in counts:
            yield from (part_id(unit.id, number) for number in range(counts[unit.id]))
        else:
            yield unit.id
