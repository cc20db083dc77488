"""Reads pieces of logs on a worker, and stages their rows by series."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemas.errors import JobError, first_few
from schemas.sensors import Sensor, Series
from schemas.splits import is_sampled
from transforms.decode.tally import FilePart
from transforms.io import fetching, read_failures, watching
from transforms.io.sources import Source
from transforms.sensors import clocks, logs
from transforms.sensors.logs import BadRow, Layout, Names, Rows, Wanted
from transforms.sensors.staged_rows import Part, Range, write_parts
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging
from transforms.staging.values import LineFile

MAX_SERIES = 100_000
# A column with a new value in every row would give this many series within one block of a log.
_MAX_SERIES_IN_BLOCK = 10_000
_HELD_BYTES = 64 << 20
_MEASURED_ROWS = 4096


@dataclasses.dataclass(frozen=True)
class LogOptions:
    """What the job's options say about its logs.

    Attributes:
        streams: The sensors, grouped by the files that hold them.
        columns: The column of each role that `--columns` names.
        label_names: The class of each label that `--label-names` names.
        drop_labels: The labels and classes whose rows are left out.
        sample: The share of the groups, or else of the series, to keep. None keeps all.
    """

    streams: Sequence[Sequence[Sensor]]
    columns: Mapping[str, str]
    time_unit: str | None
    label_names: Mapping[str, str]
    drop_labels: frozenset[str]
    sample: float | None

    def layout_of(self, source: Source) -> Layout:
        """Reads the start of a planned log, and returns its layout."""
        assert source.details
        sensors = self.streams[source.details["stream"]]
        channels = tuple(column for sensor in sensors for column in sensor.columns)
        return logs.layout_of(source, Wanted(channels, time_unit=self.time_unit, **self.columns))

    def class_of(self, label: str) -> str:
        """Returns the class of a label in a log. A dropped label stays as it is."""
        return label if label in self.drop_labels else self.label_names.get(label, label)


@dataclasses.dataclass
class FoundSeries:
    """What has been staged of one series.

    Attributes:
        ranges: Where its rows are, in the order of the input.
        streams: The numbers of the streams that have rows of it.
        labels: How many of its rows have each class or dropped label.
        num_rows: How many rows it has.
        paths: The logs that have rows of it.
    """

    ranges: list[Range] = dataclasses.field(default_factory=list)
    streams: set[int] = dataclasses.field(default_factory=set)
    labels: Counter[str] = dataclasses.field(default_factory=Counter)
    num_rows: int = 0
    paths: set[str] = dataclasses.field(default_factory=set)

    def add(self, later: "FoundSeries") -> None:
        self.paths |= later.paths
        self.num_rows += later.num_rows
        self.ranges += later.ranges
        self.streams |= later.streams
        self.labels.update(later.labels)


class ReadPiece(NamedTuple):
    """A piece of a log that has been read.

    Attributes:
        file: What the piece adds to the file's digest.
        num_lines: How many lines the piece has, or None if it was not read to its end.
        bad_rows: The path of a `LineFile` with the line, the reason and the detail of each bad row,
            or None if there is no bad row. The lines are counted from the start of the piece.
    """

    file: FilePart
    layout: Layout
    num_lines: int | None
    bad_rows: str | None


class MeasuredRate(NamedTuple):
    """The rate in Hz of some rows of a log, which stand for `num_rows` rows."""

    rate: float
    num_rows: int
    stream: int
    file: str


@dataclasses.dataclass
class Gathered:
    """What one task has read.

    Attributes:
        num_rows: How many rows it has read, whether good or bad.
        num_bad: How many of them were bad.
        num_not_sampled: How many of them `--sample` has left out. The others are staged.
        stopped: Whether it has left some of its input unread, because of too many bad rows.
    """

    series: dict[Series, FoundSeries] = dataclasses.field(default_factory=dict)
    pieces: list[ReadPiece] = dataclasses.field(default_factory=list)
    rates: list[MeasuredRate] = dataclasses.field(default_factory=list)
    num_rows: int = 0
    num_bad: int = 0
    num_not_sampled: int = 0
    stopped: bool = False


class Gatherer:
    """Does one task's reading. It holds up to 64 MiB of rows at a time.

    Args:
        classes: The classes of the data set that the run appends to, or None if any class will do.
        max_bad: Reading stops soon after there have been more bad rows than this.
    """

    def __init__(
        self, options: LogOptions, classes: Collection[str] | None, staging: Staging, max_bad: float
    ) -> None:
        self._options = options
        self._classes = classes
        self._staging = staging
        self._max_bad = max_bad
        self._gathered = Gathered()
        self._held: list[Part] = []
        self._held_bytes = 0

    def run(self, pieces: Sequence[Source]) -> Gathered:
        """Reads and stages the pieces. Raises `JobError` if a log cannot be read at all."""
        with fetching.fetched_ahead(pieces) as fetched:
            for piece in fetched:
                try:
                    with read_failures.checked():
                        self._read(watching.watched(piece))
                finally:  # a file that changed is the real cause of any error
                    watching.check_unchanged([piece])
                if self._gathered.stopped:
                    return self._gathered
        self._write_held()
        return self._gathered

    def _read(self, piece: Source) -> None:
        gathered, control = self._gathered, RunControl(self._staging)
        layout, (start, stop) = self._options.layout_of(piece), piece.span or (0, piece.size)
        bad_path = self._staging.locate(self._staging.new_name("bad-rows"))
        bad_rows, num_lines, splits, is_measured = LineFile(bad_path), 0, set[str](), False
        try:
            for rows in logs.read_piece(piece, layout, (start, stop)):
                if gathered.num_bad > self._max_bad:
                    gathered.stopped = True
                    break
                control.raise_if_stopped()
                parts, bad = self._divide(rows, piece)
                for row in bad:
                    bad_rows.add([row.line, row.reason, row.detail])
                gathered.num_rows += len(rows) + len(rows.bad)
                gathered.num_bad += len(bad)
                num_lines += rows.num_lines
                splits.update(part.series.split for part in parts)
                if parts and rows.times is not None and not is_measured:
                    is_measured = self._measure(parts, num_rows=len(rows))
                for part in parts:
                    self._hold(part)
        finally:
            has_bad_rows = bad_rows.close()
        blocks = None if gathered.stopped else watching.block_digests(piece)
        file = FilePart(piece.path, start, blocks, None, sorted(splits))
        whole_lines = None if gathered.stopped else num_lines
        gathered.pieces.append(
            ReadPiece(file, layout, whole_lines, bad_path if has_bad_rows else None)
        )

    def _divide(self, rows: Rows, piece: Source) -> tuple[list[Part], list[BadRow]]:
        """Returns a part for each series in a block, and the block's bad rows in their order."""
        assert piece.details
        of_file = Series.from_json(piece.details["series"])
        label, start = rows.label, piece.span[0] if piece.span else 0
        if (given := dict(of_file.fields).get("label")) is not None:
            label = Names(np.zeros(len(rows), np.uint8), (given,))
        classes = [self._options.class_of(name) for name in label.names] if label else []
        is_good, bad = self._checked(rows, label, classes)
        # Without times, a bad row still takes up a step, in the series of the row that follows it.
        positions = [row.position for row in rows.bad]
        bad_before = np.bincount(np.array(positions, np.int64), minlength=len(rows) + 1)

        parts = []
        for series, own in _rows_by_series(rows, of_file, piece):
            if rows.times is None:
                times = np.cumsum(bad_before[own] + 1) - 1
                ends_block = own[-1] == len(rows) - 1
                length = int(times[-1] + 1 + (bad_before[-1] if ends_block else 0))
            else:
                times, length = rows.times.take(own), len(own)
            if not (is_kept := is_good[own]).all():
                own, times = own[is_kept], times[is_kept]
            if not len(own):
                continue
            if not is_sampled(f"group/{series.moves_with}", self._options.sample):
                self._gathered.num_not_sampled += len(own)
                continue
            codes, names = _narrowed(label.codes.take(own), classes) if label else (None, [])
            values, stream = rows.values.take(own, axis=0), piece.details["stream"]
            place = (piece.name, piece.path), (start, int(rows.lines[own[0]]))
            parts.append(Part(series, stream, *place, times, length, values, codes, names))
        return parts, bad

    def _checked(
        self, rows: Rows, label: Names | None, classes: Sequence[str]
    ) -> tuple[np.ndarray, list[BadRow]]:
        """Returns which rows have a group, a series and a known class, and all the bad rows."""
        is_good, bad = np.ones(len(rows), bool), list(rows.bad)

        def reject(is_bad: np.ndarray, reason: str, detail: str) -> None:
            lines = rows.lines[is_bad & is_good].tolist()
            bad.extend(BadRow(line, 0, reason, detail) for line in lines)
            is_good[is_bad] = False

        for role, names in (("group", rows.group), ("series", rows.series)):
            if names and "" in names.names:
                detail = f"column {self._options.columns[role]} is empty"
                reject(names.codes == names.names.index(""), f"no {role}", detail)
        if label and self._classes is not None:
            for code, name in enumerate(classes):
                if name not in self._classes and name not in self._options.drop_labels:
                    detail = f"{name!r} is not among {first_few(self._classes, limit=12)}"
                    reject(label.codes == code, "unknown class", detail)
        return is_good, sorted(bad, key=lambda row: row.line)

    def _measure(self, parts: Sequence[Part], num_rows: int) -> bool:
        """Notes the rate of the longest part, and returns whether it has one."""
        part = max(parts, key=lambda part: len(part.times))
        rows = clocks.SensorRows(part.times[:_MEASURED_ROWS], part.values[:_MEASURED_ROWS])
        if rate := clocks.measured_rate(clocks.recordings_of(rows, clocks.SECOND)):
            self._gathered.rates.append(MeasuredRate(rate, num_rows, part.stream, part.file[1]))
        return bool(rate)

    def _hold(self, part: Part) -> None:
        found = self._gathered.series.setdefault(part.series, FoundSeries())
        found.streams.add(part.stream)
        found.paths.add(part.file[1])
        found.num_rows += len(part.times)
        if part.labels is not None:
            for name, count in zip(part.label_names, np.bincount(part.labels).tolist()):
                found.labels[name] += count
        self._held.append(part)
        self._held_bytes += part.num_bytes
        if self._held_bytes > _HELD_BYTES:
            self._write_held()

    def _write_held(self) -> None:
        if self._held:
            path = self._staging.locate(self._staging.new_name("rows"))
            for series, staged in write_parts(path, self._held).items():
                self._gathered.series[series].ranges.append(staged)
        self._held, self._held_bytes = [], 0


def _rows_by_series(
    rows: Rows, of_file: Series, piece: Source
) -> Iterator[tuple[Series, np.ndarray]]:
    """Yields each series of a block, with the positions of its rows in ascending order."""
    keys = np.zeros(len(rows), np.int64)
    for names in (rows.group, rows.series):
        if names:
            keys = keys * len(names.names) + names.codes
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order])) + 1
    if len(starts) >= _MAX_SERIES_IN_BLOCK:
        raise JobError(
            f"{piece}: {len(rows):,} neighbouring rows belong to {len(starts) + 1:,} series, and "
            f"the limit is {_MAX_SERIES_IN_BLOCK:,}. Check group= and series= in --columns."
        )
    for own in np.split(order, starts) if len(rows) else ():
        group = rows.group.names[rows.group.codes[own[0]]] if rows.group else of_file.group
        name = rows.series.names[rows.series.codes[own[0]]] if rows.series else of_file.name
        yield of_file._replace(group=group, name=name), own


def _narrowed(codes: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Returns the codes in the smallest dtype, with only the names that they use."""
    is_used = np.bincount(codes) > 0
    new_codes = (np.cumsum(is_used) - 1).astype(np.min_scalar_type(len(is_used)))
    return new_codes.take(codes), [names[code] for code in np.flatnonzero(is_used).tolist()]
