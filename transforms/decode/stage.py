"""The decode stage: every unit is staged, and the tallies are added up and checked."""

import collections
import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from schemas import limits
from schemas.errors import JobError, counted, some
from transforms.decode.batches import describe_reject
from transforms.decode.tally import Tally
from transforms.decode.unit_stager import stage_unit
from transforms.io import storage
from transforms.io.archives import archive_units
from transforms.io.sources import Unit
from transforms.tasks import SpreadTasks
from transforms.work import Work

METRICS_NAMESPACE = "shardmill"


class Decode(beam.PTransform):
    """Signal in, signal out; the result is `work.decoded`.

    An archive can only be read from its start, so its members fan out right behind the reader.
    On a cluster they cross a shuffle. The local runner would keep them all in memory there, so
    with `archive_threads` they go to that many threads beside the reader instead.
    """

    def __init__(self, work: Work, archive_threads: int | None) -> None:
        super().__init__()
        self._work = work
        self._threads = archive_threads

    def expand(self, signal: beam.PCollection) -> beam.PCollection:
        work = self._work
        units = signal | "Units" >> SpreadTasks(functools.partial(_planned_units, work))
        if self._threads:
            tallies = units | "Stage" >> beam.FlatMap(_stage_with_threads, work, self._threads)
        else:
            tallies = (
                units
                | "OpenArchives" >> beam.FlatMap(_divided, work)
                | "FanOut" >> beam.Reshuffle()
                | "Stage" >> beam.Map(_staged, work)
            )
        return (
            tallies
            | "Count" >> beam.Map(_count)
            | "Sum" >> beam.CombineGlobally(_SumTallies())
            | "Check" >> beam.Map(_check_and_save, work)
        )


def _planned_units(work: Work) -> list[Unit]:
    units = map(Unit.from_json, storage.read_json(work.path("units.json")))
    return sorted(units, key=lambda unit: -unit.weight)


def _divided(unit: Unit, work: Work) -> Iterator[object]:
    """The unit, or an archive's units. A tally among them tells why the archive ended early.

    Beam cannot build a type hint from a union of dataclasses, hence `object`.
    """
    if not unit.sources[0].is_archive:
        yield unit
        return
    try:
        for part in archive_units(unit, work.decoder.takes):
            if work.is_stopped():
                yield Tally(stopped=True)
                return
            yield part
    except JobError as error:
        work.stop()
        yield Tally(failures=[[unit.order, str(error)]], stopped=True)


def _staged(item: Any, work: Work) -> Tally:
    return item if isinstance(item, Tally) else stage_unit(item, work)


def _stage_with_threads(unit: Unit, work: Work, threads: int) -> Iterator[Tally]:
    if not unit.sources[0].is_archive:
        yield stage_unit(unit, work)
        return
    pending: collections.deque[tuple[Future[Tally], int]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for part in _divided(unit, work):
            size = sum(source.size for source in part.sources) if isinstance(part, Unit) else 0
            pending.append((pool.submit(_staged, part, work), size))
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


class _SumTallies(beam.CombineFn):
    def create_accumulator(self) -> Tally:
        return Tally()

    def add_input(self, total: Tally, tally: Tally) -> Tally:
        return total.add(tally)

    def merge_accumulators(self, totals: Iterable[Tally]) -> Tally:
        return functools.reduce(Tally.add, totals, Tally())

    def extract_output(self, total: Tally) -> Tally:
        return total


def _check_and_save(tally: Tally, work: Work) -> None:
    try:
        check(tally, work)
    except JobError as error:
        work.fail(error)
    storage.write_json(work.path("decoded.json"), tally.to_json())


def check(tally: Tally, work: Work) -> None:
    """Raises `JobError` unless what was decoded may become a data set."""
    if tally.failures:
        raise JobError(min(tally.failures)[1])
    rejected = tally.rejected.total()
    share = work.max_bad_share
    if tally.stopped or rejected > (work.max_bad_records if share is None else share * tally.read):
        limit = f"{work.max_bad_records:.0f}" if share is None else f"{100 * share:g}%"
        count = ("At least " if tally.stopped else "") + counted(rejected, "bad record")
        lines = [describe_reject(reject) for reject in tally.first_rejects]
        lines.append(
            f"{count} among {tally.read:,} read, and --max-bad-records is {limit}. Nothing was "
            "published. Mend the input, or raise the limit to skip and list them."
        )
        raise JobError("\n".join(lines))
    if tally.splits:
        work.analyzed_splits(tally.splits)
    elif not work.appends:
        lines = ["The input gave no records, so nothing was published."]
        lines += [describe_reject(reject) for reject in tally.first_rejects]
        lines += [f"Skipped: {count:,} {reason}" for reason, count in tally.skipped.items()]
        lines += [f"Not used: {some(tally.unused, tally.num_unused)}"] * bool(tally.unused)
        raise JobError("\n".join(lines))
