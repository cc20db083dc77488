"""The first stage of the `sensors` job, which brings the rows of each series together.

Its tasks read pieces of the logs, and stage the rows by series. Only then is it known which series
and groups there are. So the stage ends by checking the input as a whole, giving each series its
split, and planning the units in which `Decode` cuts the series into windows.
"""

import dataclasses
import functools
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from schemas import folds
from schemas.dataset import Schema
from schemas.errors import BadRecord, JobError, UsageError, counted, first_few
from schemas.record_names import RecordNames
from schemas.sensors import Series
from schemas.warnings import DataWarning
from shardmill import storage
from transforms.decode import removed, sampling
from transforms.decode.regrouping import Regroup
from transforms.decode.tally import (
    MAX_EXAMPLES,
    FilePart,
    FileParts,
    Planned,
    Tally,
    UnitFile,
    WholeFile,
)
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.io.units import Unit, unit_size
from transforms.sensors.gathering import (
    MAX_SERIES,
    FoundSeries,
    Gathered,
    Gatherer,
    LogOptions,
    MeasuredRate,
    ReadPiece,
)
from transforms.sensors.log_cells import MISSING
from transforms.sensors.placing import Place, SeriesPlacer
from transforms.sensors.series import PlannedSeries, as_source
from transforms.sensors.staged_rows import Range
from transforms.sensors.windows import Cutting, time_unit_problem
from transforms.staging.values import LineFile, StagedValue, inflated_blocks

# A series is cut in memory. A row of three channels takes 21 bytes, so this is 12 million rows.
MAX_SERIES_BYTES = 256 << 20
NOTICES = "notices about the series"  # The tally has the stage's notices in `seen`, by this name.
_DRY_RUN_BYTES = 32 << 20
_MOST_ROWS_FOR_A_STEP = 20_000  # Days that are read as seconds give 86,400 times the true rate.


@dataclasses.dataclass(frozen=True)
class GatherSeries(Regroup):
    """Takes a run whose units are pieces of logs, and gives one whose units are series.

    Attributes:
        earlier: The manifest's descriptions of the series that the run's data set already has.
        is_sample: Whether a dry run reads only some of the input, which may lack groups or sensors.
    """

    options: LogOptions
    cutting: Cutting
    placer: SeriesPlacer
    earlier: StagedValue[list[dict[str, Any]]]
    is_sample: bool = False

    def run_task(self, state: Planned, work: Unit) -> Gathered:
        # Once a piece has too many bad rows, only the pieces before it are still read. They may
        # have an earlier fault, and their lines must be counted.
        failed = self.staging.path("too-many-bad-rows")
        position = f"{[unit.id for unit in state.units.load()].index(work.id):09d}"
        if any(name.isdecimal() and name < position for name in storage.files_under(failed)):
            return Gathered(stopped=True)
        limit, classes = self.reject_limit.count, state.schema.load().classes
        gathered = Gatherer(self.options, classes, self.staging, limit + MAX_EXAMPLES).run(
            work.sources
        )
        if gathered.num_bad > limit + MAX_EXAMPLES:
            storage.touch(storage.join(failed, position))
        return gathered

    def combine(self, state: Planned, results: list[Gathered]) -> Planned:
        tally = self._counted(results)
        self._check_rates([rate for result in results for rate in result.rates])
        found: dict[Series, FoundSeries] = {}
        for result in results:
            for series, own in result.series.items():
                found.setdefault(series, FoundSeries()).add(own)
        schema = state.schema.load()
        digests = self._digests_of_logs(found, results)
        for series in self._removed_among(digests, schema):
            num_rows = found.pop(series).num_rows
            tally.read += num_rows
            tally.skipped[removed.SKIPPED] += num_rows
        _check_sizes(found)

        labels = self._usable(found)
        placer = dataclasses.replace(self.placer, folds=None) if self.is_sample else self.placer
        places, deal = placer.placed(labels, self.earlier.load()) if labels else ({}, None)
        if deal := deal or placer.earlier_deal:
            schema = dataclasses.replace(schema, deal=deal, parts=folds.parts_for(deal.num_folds))
        notices = [*self._notices(found), *placer.notices(places, deal)]
        tally.seen[NOTICES] = Counter(notices)
        for warning in self._warnings(labels):
            tally.findings.add(warning)
        return self.replanned(state, list(self._sources(found, places, digests)), schema, tally)

    def for_dry_run(self, units: Sequence[Unit]) -> tuple["GatherSeries", list[Unit]]:
        """Takes the start of each stream, because that is where their rows are sure to meet."""
        taken, sample = Counter[int](), []
        for unit in units:
            streams = [(source.details or {})["stream"] for source in unit.sources]
            if any(taken[stream] < _DRY_RUN_BYTES for stream in streams):
                sample.append(unit)
                for stream, source in zip(streams, unit.sources, strict=True):
                    taken[stream] += source.weight
        return dataclasses.replace(self, is_sample=len(sample) < len(units)), sample

    # The rows that go no further

    def _counted(self, results: Sequence[Gathered]) -> Tally:
        """Lists the bad rows, and returns the tally of the files and of the rows that end here.

        Raises:
            JobError: There are more bad rows than `--max-bad-records` allows.
        """
        pieces = [piece for result in results for piece in result.pieces]
        ledger, name = Ledger(max_kept=MAX_EXAMPLES), self.staging.new_name("rejected")
        listed = LineFile(self.staging.locate(name))
        ledger.listeners.append(lambda origin, entry: listed.add(entry))
        try:
            for origin, fault in _bad_rows(pieces):
                ledger.reject(origin, fault)
        finally:
            has_rejects = listed.close()
        ledger.skip(sampling.SKIPPED, sum(result.num_not_sampled for result in results))
        ledger.read(ledger.rejected.total() + ledger.skipped.total())

        tally = Tally(files=FileParts(piece.file for piece in pieces))
        tally.take_counts(ledger)
        tally.reject_files = [UnitFile("", name)] if has_rejects else []
        num_rows, stopped = sum(r.num_rows for r in results), any(r.stopped for r in results)
        self.reject_limit.enforce(dataclasses.replace(tally, read=num_rows, stopped=stopped))
        return tally

    def _digests_of_logs(
        self, found: Mapping[Series, FoundSeries], results: Sequence[Gathered]
    ) -> dict[Series, list[str]]:
        """Returns the digests of each series' logs, unless a column names the series.

        A series that its path names has another id once its log has moved. The digests then still
        show that it was removed.
        """
        if "series" in self.options.columns:
            return {series: [] for series in found}
        parts: dict[str, list[FilePart]] = {}
        for result in results:
            for piece in result.pieces:
                parts.setdefault(piece.file.path, []).append(piece.file)
        of_log = {path: WholeFile.of(own).digest for path, own in parts.items()}
        return {
            series: sorted(filter(None, map(of_log.get, own.paths)))
            for series, own in found.items()
        }

    def _removed_among(self, digests: Mapping[Series, list[str]], schema: Schema) -> list[Series]:
        """Returns the series that were removed from the data set, by id, by group or by log.

        Args:
            digests: Every series of this run, with the digests of its logs.
        """
        found, names = list(digests), RecordNames.of(schema, "train")
        texts = [dict(own.fields) | {"series": own.name, "group": own.group} for own in found]
        features = (*names.id_features, *names.group_features)
        columns = {name: [own[name] for own in texts] for name in features}
        left_out = removed.load(self.removed_path)
        rows = left_out.rows_among(columns, names)
        return [
            series
            for row, series in enumerate(found)
            if row in rows or left_out.has_any(*removed.series_keys(series.group, digests[series]))
        ]

    # The checks of the whole input

    def _check_rates(self, measured: Sequence[MeasuredRate]) -> None:
        """Raises `UsageError` if most rows of a stream come at a rate that cannot be meant."""
        for stream in range(len(self.options.streams)):
            if not (own := sorted(rate for rate in measured if rate.stream == stream)):
                continue
            rows_so_far = itertools.accumulate(rate.num_rows for rate in own)
            half = sum(rate.num_rows for rate in own) / 2
            median = next(rate for rate, rows in zip(own, rows_so_far) if rows >= half)
            unit, longest = self.options.time_unit, self.cutting.max_gap
            if problem := unit and time_unit_problem(median.rate, unit, self.cutting):
                raise UsageError(f"{median.file}: --time-unit seems to be wrong. {problem}")
            if median.rate * longest < 0.99:
                raise UsageError(
                    f"{median.file}: the times are {1 / median.rate:.4g} s apart, and no window "
                    f"may span a gap of more than {longest:g} s. If the times are only rounded "
                    "that coarsely, leave time= out and give --source-rate. If the sensor is that "
                    "slow, raise --max-gap."
                )
            if median.rate > _MOST_ROWS_FOR_A_STEP * self.cutting.rate:
                raise UsageError(
                    f"{median.file}: by column {self.options.columns['time']}, the rows come at "
                    f"{median.rate:.4g} Hz, which is far from --rate {self.cutting.rate:g}. If the "
                    "times count days, as Excel's do, save them as ISO dates or as seconds."
                )

    def _usable(self, found: Mapping[Series, FoundSeries]) -> dict[Series, Counter[str]]:
        """Returns the classes of each series that has all sensors and is not dropped entirely.

        Raises:
            JobError: There are series, and none of them has all the sensors.
        """
        streams, dropped = self.options.streams, self.options.drop_labels
        whole = {series: own for series, own in found.items() if len(own.streams) == len(streams)}
        if found and not whole and not self.is_sample:
            lines = [
                f"  {', '.join(sensor.name for sensor in sensors)}: "
                + first_few(series for series in sorted(found) if number in found[series].streams)
                for number, sensors in enumerate(streams)
            ]
            advice = (
                "Sensors are aligned within a series. Name the series with --columns series=, or "
                "with {series} in --name-pattern, where * stands for what differs between sensors."
            )
            if self.earlier.load():
                advice += " If an earlier run has read the other sensors' logs, use --overwrite."
            raise JobError("\n".join(["No series has all the sensors. They have:", *lines, advice]))
        return {
            series: Counter({name: n for name, n in own.labels.items() if name not in dropped})
            for series, own in whole.items()
            if not own.labels or own.labels.keys() - dropped
        }

    def _warnings(self, labels: Mapping[Series, Counter[str]]) -> Iterator[DataWarning]:
        classes = {name for own in labels.values() for name in own}
        if missing := sorted(name for name in classes if re.fullmatch(MISSING, name)):
            yield DataWarning(
                "missing_label",
                f"labels that may stand for no label have become classes: {first_few(missing)}. "
                "Leave their rows out with --drop-labels.",
                len(missing),
            )
        earlier = {old["group"] for old in self.earlier.load()}
        spellings: dict[str, list[str]] = {}
        for group in sorted(earlier | {series.group for series in labels}):
            spellings.setdefault(re.sub(r"(?<!\d)0+(?=\d)", "", group.casefold()), []).append(group)
        if similar := [own for own in spellings.values() if len(own) > 1 and {*own} - earlier]:
            yield DataWarning(
                "similar_groups",
                "these count as different groups, although they differ only by letter case or by "
                f"leading zeros: {first_few(' and '.join(own) for own in similar)}. If they are "
                "one subject, spell it in one way, or it may be in both training and testing.",
                len(similar),
            )

    def _notices(self, found: Mapping[Series, FoundSeries]) -> Iterator[str]:
        labels = {name for own in found.values() for name in own.labels}
        if self.is_sample:
            yield (
                "the dry run has read only the start of each sensor's logs. So it deals no folds, "
                "and the whole run may divide the windows among the splits in other shares."
            )
        elif absent := sorted(self.options.drop_labels - labels - {""}):
            known = first_few(sorted(labels - {""}), limit=12)
            yield f"--drop-labels: no row has the label {first_few(absent)}. The labels: {known}"
        if count := sum(own.labels[""] for own in found.values()):
            yield f"an empty label counts as a dropped label, and {counted(count, 'row')} had one"
        if lacking := sorted(s for s in found if len(found[s].streams) < len(self.options.streams)):
            yield f"series that lack a sensor, and so give no windows: {first_few(lacking)}"
        if continued := sorted(series for series in found if _key_of(series) in self._taken):
            yield (
                f"series that the data set already has are continued: {first_few(continued)}. No "
                "window spans the old and the new rows."
            )

    # The units

    @functools.cached_property
    def _taken(self) -> dict[tuple[Any, ...], list[tuple[int, int]]]:
        """The first and last times of the earlier runs' windows, by `_key_of` their series."""
        taken: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
        for old in self.earlier.load():
            if old["windows"]:
                key = (old["group"], old["series"], *sorted(old.get("fields", {}).items()))
                taken.setdefault(key, []).append((old["start_ns"], old["end_ns"]))
        return taken

    def _sources(
        self,
        found: Mapping[Series, FoundSeries],
        places: Mapping[Series, Place],
        digests: Mapping[Series, list[str]],
    ) -> Iterator[Source]:
        """Yields sources of neighbouring series, each of which needs one range of a staged file."""
        target = unit_size(sum(_size_of(own.ranges) for own in found.values()))
        planned: list[PlannedSeries] = []
        ranges: dict[str, Range] = {}
        size = 0
        for number, series in enumerate(sorted(found)):
            own_size = _size_of(found[series].ranges)
            if planned and size + own_size > target:
                yield as_source(planned, list(ranges.values()))
                planned, ranges, size = [], {}, 0
            taken = self._taken.get(_key_of(series), [])
            planned.append(
                PlannedSeries(number, series, places.get(series), taken, digests[series])
            )
            size += own_size
            for own in found[series].ranges:
                ranges[own.path] = ranges.get(own.path, own)._replace(stop=own.stop)
        if planned:
            yield as_source(planned, list(ranges.values()))


def _key_of(series: Series) -> tuple[Any, ...]:
    return (series.group, series.name, *sorted(series.fields))


def _size_of(ranges: Sequence[Range]) -> int:
    return sum(own.stop - own.start for own in ranges)


def _check_sizes(found: Mapping[Series, FoundSeries]) -> None:
    """Raises `JobError` if there are too many series, or if one is too long to be cut in memory."""
    if len(found) > MAX_SERIES:
        raise JobError(
            f"The input has {len(found):,} series, and the limit is {MAX_SERIES:,}. Check group= "
            "and series= in --columns, or convert the input in parts."
        )
    for series, own in sorted(found.items()):
        if (size := _size_of(own.ranges)) > MAX_SERIES_BYTES:
            raise JobError(
                f"The series {series} has {size >> 20:,} MiB of times and values, and the limit is "
                f"{MAX_SERIES_BYTES >> 20} MiB, which is 12 million rows of three channels. If it "
                "is several recordings, tell them apart with --columns series=. Otherwise divide "
                "its logs, such as by day, and take the series from the files' names."
            )


def _bad_rows(pieces: Sequence[ReadPiece]) -> Iterator[tuple[Origin, BadRecord]]:
    """Yields the bad rows, with their lines counted from the start of their files."""
    lines_before: dict[str, int | None] = {}
    for piece in pieces:
        path = piece.file.path
        before = lines_before.get(path) if piece.file.start else 0
        if before is None:  # an earlier piece has stopped the run, and was not read to its end
            continue
        lines_before[path] = None if piece.num_lines is None else before + piece.num_lines
        if piece.bad_rows:
            source = Source(path, path, 0)
            for text in io.BytesIO(b"".join(inflated_blocks(piece.bad_rows))):
                line, reason, detail = json.loads(text)
                place = piece.layout.place(before + line)
                yield Origin(source, before + line - 1, place=place), BadRecord(reason, detail)
