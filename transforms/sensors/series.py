"""Joins the staged rows of each series, and turns them into batches of windows.

Sensors that share their files share their rows too. They form one *stream*, which is cut as if it
were one sensor with all their channels. So each row is sorted once and is counted once.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.sensors import Sensor, Series
from schemas.warnings import DataWarning
from transforms.decode.decoder import Batch
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sensors.placing import Place
from transforms.sensors.staged_rows import Part, Range, read_parts
from transforms.sensors.windows import (
    Account,
    CutSeries,
    Cutting,
    SensorRows,
    Windows,
    cut_series,
    times_of_rows,
)

# What the summary calls the rows that are in no window, by the field of `Account` that counts them.
SKIPPED = {
    "dropped_by_label": "dropped by label",
    "too_short": "too short a stretch",
    "no_partner": "no partner sensor",
    "repeated": "repeated time",
    "stray_time": "stray time",
    "no_values": "no values",
    "between_windows": "between windows",
}
OUT_OF_ORDER = "rows that were out of order, and were sorted"
RESTARTS = "times that a clock went back and began a new recording"
_COARSE_TIMES = DataWarning(
    "coarse_times",
    "most rows repeat the time of an earlier row, and were left out. If the times were rounded, as "
    "Excel does to long numbers, save them in full, or leave time= out and give --source-rate.",
)


@dataclasses.dataclass(frozen=True)
class PlannedSeries:
    """What a unit is told about one of its series.

    Attributes:
        number: The series' position among all series of the run.
        place: Where its windows go. It is None for a series that cannot have any.
        taken: The first and last times of the windows that earlier runs have cut from this series.
        digests: The digests of its logs, if their paths give it its name.
    """

    number: int
    series: Series
    place: Place | None
    taken: Sequence[Sequence[int]]
    digests: Sequence[str]


def as_source(planned: Sequence[PlannedSeries], ranges: Sequence[Range]) -> Source:
    """Returns the source that stands for some series, whose rows are in these staged ranges."""
    entries = [[own.number, own.series, own.place, own.taken, own.digests] for own in planned]
    name, size = f"the series {planned[0].series}", sum(own.stop - own.start for own in ranges)
    return Source(name, name, size, details={"series": entries, "ranges": ranges})


@dataclasses.dataclass(frozen=True)
class SeriesCutter:
    """Decodes the sources that `as_source` has made.

    Attributes:
        streams: The sensors, grouped by the files that hold them.
        drop_labels: The labels whose rows are left out.
        source_rate: The rate of the rows in Hz, if the logs have no times.
    """

    streams: Sequence[Sequence[Sensor]]
    cutting: Cutting
    drop_labels: frozenset[str]
    source_rate: float | None

    def batches(self, source: Source, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
        """Yields the windows of the source's series, and accounts for their rows in the ledger."""
        assert source.details
        parts: dict[Series, list[Part]] = {}
        for part in read_parts(Range(*entry) for entry in source.details["ranges"]):
            parts.setdefault(part.series, []).append(part)
        for number, key, place, taken, digests in source.details["series"]:
            series = Series.from_json(key)
            planned = PlannedSeries(number, series, place and Place(*place), taken, digests)
            yield from self._batches_of(planned, *self._cut(parts.pop(series)), schema, ledger)

    def _cut(self, parts: list[Part]) -> tuple[CutSeries, list[str]]:
        """Returns a series' windows and the name of each label code. It empties `parts`."""
        parts.sort(key=lambda part: (part.file, part.position))
        names = sorted({name for part in parts for name in part.label_names})
        codes = {name: code for code, name in enumerate(names)}
        rows = {
            str(number): self._joined([p for p in parts if p.stream == number], sensors, codes)
            for number, sensors in enumerate(self.streams)
        }
        parts.clear()  # A long series should not be in memory twice while it is cut.
        dropped = tuple(code for name, code in codes.items() if name in self.drop_labels)
        return cut_series(rows, dataclasses.replace(self.cutting, dropped=dropped)), names

    def _joined(
        self, parts: Sequence[Part], sensors: Sequence[Sensor], codes: Mapping[str, int]
    ) -> SensorRows:
        """Returns the rows of one stream. Without times, each file begins at the time 0."""
        if not parts:
            channels = sum(len(sensor.columns) for sensor in sensors)
            return SensorRows(np.zeros(0, np.int64), np.zeros((0, channels), np.float32))
        times, labels, file_starts = [], [], []
        file, num_rows, rows_in_file = None, 0, 0
        for part in parts:
            if part.file != file:
                file, rows_in_file = part.file, 0
                file_starts.append(num_rows)
            if self.source_rate:
                times.append(times_of_rows(part.times + rows_in_file, self.source_rate))
            else:
                times.append(part.times)
            if part.labels is not None:
                own_codes = [codes[name] for name in part.label_names]
                labels.append(np.array(own_codes, np.min_scalar_type(len(codes)))[part.labels])
            num_rows += len(part.times)
            rows_in_file += part.length
        return SensorRows(
            np.concatenate(times),
            np.concatenate([part.values for part in parts]),
            np.concatenate(labels) if labels else None,
            file_starts,
        )

    def _batches_of(
        self,
        planned: PlannedSeries,
        cut: CutSeries,
        label_names: Sequence[str],
        schema: Schema,
        ledger: Ledger,
    ) -> Iterator[Batch]:
        series, accounts = planned.series, list(cut.accounts.values())
        for account in accounts:
            _count_rows(account, ledger)
        if any(self._has_coarse_times(account) for account in accounts):
            ledger.warn(_COARSE_TIMES, Source(str(series), str(series), 0))
        description = self._described(planned, cut)
        if cut.window_count:
            assert planned.place
            split, fold = planned.place
            description |= {"split": split} | ({} if fold is None else {"fold": fold})
            part = split if fold is None else _part_of_fold(schema, fold)
            # The origins only decide the order of the records, and so they name no file.
            origin = Source("\0".join(map(str, series)), f"the series {series}", 0)
            starts: list[int] = []
            for windows in cut.batches():
                self._check_is_new(planned, windows.start_ns)
                numbers = range(len(starts), len(starts) + len(windows.start_ns))
                starts += windows.start_ns.tolist()
                columns = self._columns(series, windows, label_names)
                yield Batch(part, [Origin(origin, 0, number) for number in numbers], columns)
            end = max(starts) + self.cutting.shortest_ns
            description |= {"start_ns": min(starts), "end_ns": end}
        ledger.describe_series(f"{planned.number:09d}", description)

    def _has_coarse_times(self, account: Account) -> bool:
        """Tells whether most rows repeat a time, and the others are too few to fill the grid."""
        is_sparse = (account.measured_rate or 0) < self.cutting.rate / 2
        return is_sparse and 2 * account.repeated > account.rows

    def _columns(self, series: Series, windows: Windows, names: Sequence[str]) -> dict[str, Any]:
        texts = dict(series.fields) | {"series": series.name}
        if series.group:
            texts["group"] = series.group
        columns: dict[str, Any] = {n: [text] * len(windows.start_ns) for n, text in texts.items()}
        if windows.labels is not None:
            columns["label"] = [names[code] for code in windows.labels.tolist()]
        for sensors, values in zip(self.streams, windows.values.values(), strict=True):
            for name, channels in _channels_by_sensor(sensors).items():
                columns[name] = np.ascontiguousarray(values[:, :, channels])
        return columns | {"start_ns": windows.start_ns}

    def _described(self, planned: PlannedSeries, cut: CutSeries) -> dict[str, Any]:
        series, rates = planned.series, {}
        for sensors, stream in zip(self.streams, cut.accounts, strict=True):
            for name, channels in _channels_by_sensor(sensors).items():
                if rate := cut.measured_rate(stream, channels):
                    rates[name] = float(f"{rate:.6g}")
        return {
            "group": series.group,
            "series": series.name,
            **({"fields": dict(series.fields)} if series.fields else {}),
            **({"digests": list(planned.digests)} if planned.digests else {}),
            "rows": sum(account.rows for account in cut.accounts.values()),
            "rates": rates,
            "windows": cut.window_count,
        }

    def _check_is_new(self, planned: PlannedSeries, starts: np.ndarray) -> None:
        """Raises `JobError` if a window lies in a time that the data set has of this series."""
        for first, last in planned.taken:
            if ((starts <= last) & (starts + self.cutting.shortest_ns >= first)).any():
                raise JobError(
                    f"the series {planned.series} is already in the data set, from "
                    f"{first / 1e9:.3f} s to {last / 1e9:.3f} s on its clock, and the new files "
                    "have rows of it within that time. Nothing was appended. If they repeat those "
                    "rows, take them out. If they are another recording, give it a series name of "
                    "its own."
                )


def _channels_by_sensor(stream: Sequence[Sensor]) -> dict[str, slice]:
    """Returns which of a stream's channels belong to each of its sensors, by the sensor's name."""
    bounds = [0, *itertools.accumulate(len(sensor.columns) for sensor in stream)]
    return {sensor.name: slice(*bounds[at : at + 2]) for at, sensor in enumerate(stream)}


def _count_rows(account: Account, ledger: Ledger) -> None:
    ledger.read(account.rows)
    ledger.use(account.in_windows)
    for fate, reason in SKIPPED.items():
        ledger.skip(reason, getattr(account, fate))
    ledger.note(OUT_OF_ORDER, account.out_of_order)
    ledger.note(RESTARTS, max(account.recordings - 1, 0))


def _part_of_fold(schema: Schema, fold: int) -> str:
    """Returns the name under which the records that a fold tests are stored."""
    return next(part for part, listed_in in schema.parts.items() if f"fold{fold}/test" in listed_in)
