"""Cuts the rows of one series into windows, with all its sensors on one grid of times.

**Stray times.** A jump is a step of the clock of more than a second, in either direction. (For a
slow sensor, it is more than three of its usual steps.) A row that jumps away from the rows on
both sides of it is stray, and so are several such rows with one time, like WISDM's rows with the
time 0. So are rows of up to a second that jump out of order, if the clock then goes on where it
was. Stray rows are left out, and the rest is read as if they had never been there.

**Recordings.** A new recording begins where the clock goes back by more than a second, and where
a new file begins earlier than the file before it ended. Recordings are never mixed. Within a
recording, rows are sorted by time. Of several rows with one time, the first in the file counts.
The others only supply the samples that it lacks, if they have its label.

**Partners.** A recording needs a partner in every other sensor. Where the clock ranges of
recordings overlap and every sensor has the same number of them, the first is paired with the
first, the second with the second, and so on. If the numbers differ, or if a pair would not
overlap, nothing tells which recordings belong together, and they are all left out.

**Stretches.** A stretch is a time in which every channel of every sensor has samples that are at
most `max_gap` apart. NaN is a missing sample of its channel alone, so a short dropout is bridged.
A row with a dropped label always ends a stretch. With `pure`, so does a change of label in any
sensor, and the sensors that have labels must agree.

**Windows.** Each stretch has its own grid, which starts at the first instant that all sensors
cover. Each channel is interpolated linearly onto the grid, and is never extrapolated. Nothing is
filtered first. The first window begins with the stretch, another begins after every hop, and a
window's last step must lie within the stretch. With `majority`, a step has the label of the last
row at or before it, in the first sensor that has labels. A window takes the label of most of its
steps, and in a tie the one of those labels that comes first in the window.

**The account.** Every row of every sensor has exactly one fate, and `Account` lists them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schemas.errors import UsageError
from transforms.sensors.clocks import (
    SECOND,
    UNITS,
    Ints,
    Mask,
    Recordings,
    SensorRows,
    Values,
    fitting_time_unit,
    measured_rate,
    paired_recordings,
    recordings_of,
    step_offsets,
    times_of_rows,
)

__all__ = [
    "FATES",
    "Account",
    "CutSeries",
    "Cutting",
    "SensorRows",
    "Windows",
    "cut_series",
    "time_unit_problem",
    "times_of_rows",
]

# The fields of `Account` that add up to its rows. A row has the first fate that applies to it.
FATES = (
    "stray_time",
    "repeated",
    "dropped_by_label",
    "no_values",
    "in_windows",
    "between_windows",
    "no_partner",
    "too_short",
)

_BATCH_VALUES = 2**19


@dataclass(frozen=True)
class Cutting:
    """How a series is cut. Making one raises UsageError if the numbers do not fit together.

    Attributes:
        rate: The steps in a second.
        window: The seconds of a window. They must hold a whole number of steps.
        hop: The seconds from one window's start to the next. They must hold whole steps too.
        max_gap: The most seconds between two samples of a channel that a window may span.
        window_label: "pure" or "majority".
        dropped: The codes of the labels whose rows are left out.
    """

    rate: float
    window: float
    hop: float
    max_gap: float = 0.25
    window_label: str = "pure"
    dropped: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        lengths = {"--window": self.window, "--hop": self.hop}
        for flag, value in {"--rate": self.rate, **lengths, "--max-gap": self.max_gap}.items():
            if not 1e-6 <= value <= 1e9:
                raise UsageError(f"{flag} must be between 0.000001 and 1e9, but it is {value:g}.")
        for flag, seconds in lengths.items():
            steps = seconds * self.rate
            if not math.isclose(steps, round(steps), rel_tol=1e-6):
                nearest = max(1, round(steps))
                raise UsageError(
                    f"{flag} {seconds:.10g} at --rate {self.rate:.10g} is {steps:.10g} steps, but "
                    f"it must be a whole number of steps. For example, {flag} "
                    f"{nearest / self.rate:.10g} is {nearest}."
                )
        if self.window_label not in ("pure", "majority"):
            raise UsageError(f"--window-label is pure or majority, not {self.window_label!r}.")

    @property
    def steps(self) -> int:
        """The steps of a window."""
        return round(self.window * self.rate)

    @property
    def hop_steps(self) -> int:
        """The steps from one window's start to the next."""
        return round(self.hop * self.rate)

    @property
    def max_gap_ns(self) -> int:
        """The longest gap that a window may span, in nanoseconds."""
        return round(self.max_gap * SECOND)

    @cached_property
    def shortest_ns(self) -> int:
        """The nanoseconds from a window's first step to its last."""
        return int(self.offsets(np.array(self.steps - 1)))

    def offsets(self, steps: Ints) -> Ints:
        """Returns the nanoseconds from a grid's start to some of its steps, rounded down."""
        return step_offsets(steps, self.rate)[0]


@dataclass(frozen=True)
class Account:
    """What became of one sensor's rows. The fields that FATES names add up to `rows`.

    Attributes:
        stray_time: Rows whose time has nothing to do with the times around them.
        repeated: Rows with the time of an earlier row of their recording.
        dropped_by_label: Rows with a dropped label.
        no_values: Rows in which all of this sensor's channels are missing.
        in_windows: Rows of a stretch that lie within the seconds of one of its windows.
        between_windows: Rows that a hop longer than the window passes over.
        no_partner: Rows of a recording without a partner, and rows that could have been in a
            window if the other sensors had a stretch with the same label at their time.
        too_short: Rows of a stretch that is shorter than a window, and those after the last
            window of a stretch.
        out_of_order: Rows that were earlier than some row before them, and were sorted.
        largest_step_back_ns: The largest step back from one row to the next within a recording.
        recordings: How many recordings the sensor has.
        measured_rate: The different times with a sample in a second, apart from pauses. It is
            None if no recording has two such times.
    """

    rows: int
    stray_time: int
    repeated: int
    dropped_by_label: int
    no_values: int
    in_windows: int
    between_windows: int
    no_partner: int
    too_short: int
    out_of_order: int
    largest_step_back_ns: int
    recordings: int
    measured_rate: float | None


@dataclass(frozen=True)
class Windows:
    """A batch of windows.

    Attributes:
        values: For each sensor, float32 `[windows, steps, channels]`.
        labels: int64 codes `[windows]`, or None if no sensor has labels.
        start_ns: int64 `[windows]`, the time of each window's first step.
    """

    values: dict[str, NDArray[np.float32]]
    labels: Ints | None
    start_ns: Ints


class _Ranges(NamedTuple):
    """Sorted ranges of times or of rows that do not overlap. Each includes both of its ends."""

    first: Ints
    last: Ints

    def where(self, chosen: Mask | slice) -> "_Ranges":
        return _Ranges(self.first[chosen], self.last[chosen])


@dataclass(frozen=True)
class _Pair:
    """Recordings that were made together: each sensor's rows, and the stretches they share."""

    rows: dict[str, slice]
    stretches: _Ranges
    window_counts: Ints


@dataclass(frozen=True)
class CutSeries:
    """A series whose windows have been placed. Their values are computed by `batches`.

    Attributes:
        accounts: What became of the rows of each sensor.
    """

    accounts: dict[str, Account]
    _cutting: Cutting
    _sensors: dict[str, Recordings]
    _pairs: list[_Pair]

    @property
    def window_count(self) -> int:
        """How many windows `batches` yields in all."""
        return sum(int(pair.window_counts.sum()) for pair in self._pairs)

    def measured_rate(self, name: str, channels: slice) -> float | None:
        """Returns the rate in Hz of the rows that have a sample in at least one of `channels`.

        Sensors that share a log are cut together under one `name`, and each has its own channels.
        """
        sensor = self._sensors[name]
        values = sensor.values[:, channels]
        if values.shape == sensor.values.shape:
            return self.accounts[name].measured_rate
        return measured_rate(sensor, left_out=_without_samples(values))

    def batches(self, batch_values: int = _BATCH_VALUES) -> Iterator[Windows]:
        """Yields the windows by recording and then by time, about `batch_values` values at once."""
        channels = sum(sensor.values.shape[1] for sensor in self._sensors.values())
        size = max(1, batch_values // (self._cutting.steps * channels))
        for pair in self._pairs:
            for stretch, number in _numbered(pair.window_counts, size):
                yield self._windows(pair, pair.stretches.first[stretch], number)

    def _windows(self, pair: _Pair, grid_starts: Ints, numbers: Ints) -> Windows:
        cutting = self._cutting
        steps = numbers[:, None] * cutting.hop_steps + np.arange(cutting.steps)
        offsets, fraction = step_offsets(steps, cutting.rate)
        grid = grid_starts[:, None] + offsets
        values = {}
        labels = None
        for name, sensor in self._sensors.items():
            rows = _rows_around(sensor.times, pair.rows[name], grid, cutting.max_gap_ns)
            times = sensor.times[rows]
            values[name] = _interpolated(times, sensor.values[rows], grid, fraction)
            if labels is not None or sensor.labels is None:
                continue
            if cutting.window_label == "pure":
                labels = sensor.labels[rows][_row_at(times, grid[:, 0])]
            else:
                labels = _majority(sensor.labels[rows][_row_at(times, grid + (fraction > 0))])
        start_ns = grid[:, 0] + (fraction[:, 0] >= 0.5)
        return Windows(values, None if labels is None else labels.astype(np.int64), start_ns)


def cut_series(rows: Mapping[str, SensorRows], cutting: Cutting) -> CutSeries:
    """Places the windows of one series, and accounts for its rows.

    `rows` must name every sensor. A sensor that the series lacks is given with no rows.
    """
    sensors = {name: recordings_of(rows[name], cutting.max_gap_ns) for name in rows}
    own = {name: _own_stretches(sensor, cutting) for name, sensor in sensors.items()}
    partners = paired_recordings(list(sensors.values()))

    # A wrong time unit can make a recording of every few rows, so these are ruled out together.
    own_bounds = {name: np.searchsorted(own[name].first, sensors[name].bounds) for name in rows}
    have_stretches = [
        np.diff(bounds)[numbers] > 0 for bounds, numbers in zip(own_bounds.values(), partners.T)
    ]
    pairs = []
    for numbers in partners[np.all(have_stretches, axis=0)]:
        pair_rows = {}
        covered = []
        for (name, sensor), number in zip(sensors.items(), numbers):
            pair_rows[name] = sensor.rows_of(number)
            first, last = own[name].where(slice(*own_bounds[name][number : number + 2]))
            covered.append(_Ranges(sensor.times[first], sensor.times[last]))
        stretches = reduce(_intersection, covered)
        if cutting.window_label == "pure":
            stretches = stretches.where(_labels_agree(sensors, pair_rows, stretches.first))
        pairs.append(_Pair(pair_rows, stretches, _window_counts(stretches, cutting)))

    accounts = {
        name: _account(name, sensor, own[name], numbers, pairs, cutting)
        for (name, sensor), numbers in zip(sensors.items(), partners.T)
    }
    return CutSeries(accounts, cutting, sensors, pairs)


def time_unit_problem(measured: float | None, time_unit: str, cutting: Cutting) -> str | None:
    """Returns sentences that say why `time_unit` seems wrong, or None if it is believable."""
    if measured is None:
        return None
    unit = fitting_time_unit(measured, time_unit, cutting.rate, cutting.max_gap)
    if unit is None:
        return None
    problem = (
        f"With --time-unit {time_unit}, the rows come at {measured:.4g} Hz, which is far from "
        f"--rate {cutting.rate:g}. With --time-unit {unit}, they would come at "
        f"{measured * UNITS[time_unit] / UNITS[unit]:.4g} Hz."
    )
    if measured < cutting.rate:
        problem += f" If the sensor really is that slow, set --max-gap above {1 / measured:.4g}."
    return problem


def _dropped_rows(sensor: Recordings, cutting: Cutting) -> Mask:
    if sensor.labels is None or not cutting.dropped:
        return np.zeros(len(sensor.times), bool)
    return np.isin(sensor.labels, cutting.dropped, kind="sort")


def _own_stretches(sensor: Recordings, cutting: Cutting) -> _Ranges:
    """Returns the ranges of rows in which this sensor alone would have a window."""
    dropped = _dropped_rows(sensor, cutting)
    barrier = dropped[1:] | dropped[:-1]  # Element i is between the rows i and i + 1.
    barrier[sensor.bounds[1:-1] - 1] = True
    if sensor.labels is not None and cutting.window_label == "pure":
        barrier |= sensor.labels[1:] != sensor.labels[:-1]
    stretches = _runs(~barrier & (np.diff(sensor.times) <= cutting.max_gap_ns))

    for channel in sensor.values.T:
        present = np.isfinite(channel)
        if present.all():
            continue
        samples = np.flatnonzero(present)
        linked = np.diff(sensor.times[samples]) <= cutting.max_gap_ns
        after_barriers = np.searchsorted(samples, np.flatnonzero(barrier), "right")
        linked[after_barriers[(after_barriers > 0) & (after_barriers < len(samples))] - 1] = False
        first, last = _runs(linked)
        stretches = _intersection(stretches, _Ranges(samples[first], samples[last]))
    durations = sensor.times[stretches.last] - sensor.times[stretches.first]
    return stretches.where(durations >= cutting.shortest_ns)


def _runs(linked: Mask) -> _Ranges:
    """Returns the chains of rows, where `linked[i]` joins the rows i and i + 1."""
    edges = np.flatnonzero(np.diff(linked, prepend=False, append=False))
    return _Ranges(edges[::2], edges[1::2])


def _intersection(one: _Ranges, other: _Ranges) -> _Ranges:
    """Returns the ranges that both cover, apart from single points."""
    begin = np.searchsorted(other.last, one.first, "right")
    counts = np.searchsorted(other.first, one.last, "left") - begin
    in_one = np.repeat(np.arange(len(counts)), counts)
    in_other = np.arange(len(in_one)) + (begin - np.cumsum(counts) + counts)[in_one]
    return _Ranges(
        np.maximum(one.first[in_one], other.first[in_other]),
        np.minimum(one.last[in_one], other.last[in_other]),
    )


def _row_at(times: Ints, instants: Ints) -> Ints:
    """Returns the last row at or before each instant."""
    return np.searchsorted(times, instants, "right") - 1


def _labels_agree(sensors: dict[str, Recordings], rows: dict[str, slice], instants: Ints) -> Mask:
    """Marks the instants at which all sensors that have labels have the same one."""
    labels = [
        sensor.labels[rows[name]][_row_at(sensor.times[rows[name]], instants)]
        for name, sensor in sensors.items()
        if sensor.labels is not None
    ]
    agree = np.ones(len(instants), bool)
    for other in labels[1:]:
        agree &= other == labels[0]
    return agree


def _window_counts(stretches: _Ranges, cutting: Cutting) -> Ints:
    """Returns how many windows fit into each stretch."""
    durations = stretches.last - stretches.first
    nearest_step = np.rint(durations * (cutting.rate / SECOND)).astype(np.int64)
    steps = nearest_step + (cutting.offsets(nearest_step) <= durations)
    return np.maximum(0, (steps - cutting.steps) // cutting.hop_steps + 1)


def _numbered(window_counts: Ints, size: int) -> Iterator[tuple[Ints, Ints]]:
    """Yields each window's stretch and its number in that stretch, for `size` windows at once."""
    before = np.cumsum(window_counts) - window_counts
    total = int(window_counts.sum())
    for start in range(0, total, size):
        windows = np.arange(start, min(start + size, total))
        stretch = np.searchsorted(before, windows, "right") - 1
        yield stretch, windows - before[stretch]


def _rows_around(times: Ints, recording: slice, grid: Ints, max_gap_ns: int) -> slice:
    """Returns the rows of a recording from which the steps of `grid` can be interpolated."""
    times = times[recording]
    earliest = max(int(grid[0, 0]) - max_gap_ns, int(times[0]))
    latest = min(int(grid[-1, -1]) + max_gap_ns, int(times[-1]))
    return slice(
        recording.start + int(np.searchsorted(times, earliest, "left")),
        recording.start + int(np.searchsorted(times, latest, "right")),
    )


def _interpolated(
    times: Ints, values: Values, grid: Ints, fraction: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Returns `[windows, steps, channels]` at the times `grid + fraction`."""
    result = np.empty((*grid.shape, values.shape[1]), np.float32)
    of_all_rows = None
    for number, channel in enumerate(values.T):
        present = np.isfinite(channel)
        if present.all():
            of_all_rows = of_all_rows or _neighbours(times, grid, fraction)
            before, weight = of_all_rows
        else:
            channel = channel[present]
            before, weight = _neighbours(times[present], grid, fraction)
        result[..., number] = channel[before] * (1 - weight) + channel[before + 1] * weight
    return result


def _neighbours(
    times: Ints, grid: Ints, fraction: NDArray[np.float64]
) -> tuple[Ints, NDArray[np.float64]]:
    """Returns the sample before each step, and the weight of the sample that follows it.

    Only differences of times become floats, since a float64 cannot hold a date in nanoseconds.
    """
    before = np.minimum(_row_at(times, grid), len(times) - 2)
    earlier = times[before]
    elapsed = grid - earlier
    distance = times[before + 1] - earlier
    weight = (elapsed + fraction) / distance
    if fraction.any():
        # Times are whole nanoseconds, so a sample that is less than one from a step is at the step.
        weight[elapsed + (fraction > 0) >= distance] = 1
        weight[elapsed == 0] = 0
    return before, weight


def _majority(step_labels: NDArray[np.integer]) -> NDArray[np.integer]:
    """Returns the most frequent label of each window, and in a tie the one that comes first."""
    labels = step_labels[:, 0].copy()
    mixed = np.flatnonzero((step_labels != labels[:, None]).any(axis=1))
    if len(mixed):
        codes = np.unique(step_labels[mixed], return_inverse=True)[1].reshape(len(mixed), -1)
        keys = codes + np.arange(len(mixed))[:, None] * (codes.max() + 1)
        _, key_numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
        votes = counts[key_numbers].reshape(keys.shape)
        labels[mixed] = step_labels[mixed, votes.argmax(axis=1)]
    return labels


def _within(count: int, first: Ints, stop: Ints) -> Mask:
    """Marks, of `count` rows, those from each `first` up to its `stop`. The ranges are sorted."""
    edges = np.stack([first, stop], axis=1).ravel()
    lengths = np.diff(edges, prepend=0, append=count)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)


def _rows_of_pair(times: Ints, pair: _Pair, cutting: Cutting) -> tuple[Mask, Mask, Mask]:
    """Marks a recording's rows in stretches, those before their tails, and those in windows."""

    def rows_from(stretch: Ints | Mask, first_step: Ints, stop_step: Ints) -> Mask:
        start, end = pair.stretches.first[stretch], pair.stretches.last[stretch]
        first = np.searchsorted(times, start + cutting.offsets(first_step))
        last = start + np.minimum(cutting.offsets(stop_step) - 1, end - start)
        return _within(len(times), first, np.searchsorted(times, last, "right"))

    first, last = pair.stretches
    in_stretches = _within(len(times), np.searchsorted(times, first), _row_at(times, last) + 1)
    used = pair.window_counts > 0
    stop_steps = (pair.window_counts[used] - 1) * cutting.hop_steps + cutting.steps
    before_tails = rows_from(used, np.zeros_like(stop_steps), stop_steps)
    if cutting.hop_steps <= cutting.steps:
        return in_stretches, before_tails, before_tails
    in_windows = np.zeros(len(times), bool)
    for stretch, number in _numbered(pair.window_counts, max(len(times), _BATCH_VALUES)):
        first_steps = number * cutting.hop_steps
        in_windows |= rows_from(stretch, first_steps, first_steps + cutting.steps)
    return in_stretches, before_tails, in_windows


def _without_samples(values: Values) -> Mask:
    """Marks the rows in which all channels are missing."""
    is_empty = np.ones(len(values), bool)
    for channel in values.T:
        is_empty &= ~np.isfinite(channel)
    return is_empty


def _account(
    name: str, sensor: Recordings, own: _Ranges, paired: Ints, pairs: list[_Pair], cutting: Cutting
) -> Account:
    """Gives each row of a sensor its fate. `paired` lists its recordings that have partners."""
    count = len(sensor.times)
    in_stretches, before_tails, in_windows = np.zeros((3, count), bool)
    for pair in pairs:
        rows = pair.rows[name]
        marks = _rows_of_pair(sensor.times[rows], pair, cutting)
        in_stretches[rows], before_tails[rows], in_windows[rows] = marks
    unpaired = ~_within(count, sensor.bounds[paired], sensor.bounds[paired + 1])
    uncovered = _within(count, own.first, own.last + 1) & ~in_stretches
    no_values = _without_samples(sensor.values)

    undecided = np.ones(count, bool)

    def claim(rows: Mask) -> int:
        claimed = undecided & rows
        undecided[claimed] = False
        return int(np.count_nonzero(claimed))

    return Account(
        rows=count + sensor.stray + sensor.repeated,
        stray_time=sensor.stray,
        repeated=sensor.repeated,
        dropped_by_label=claim(_dropped_rows(sensor, cutting)),
        no_values=claim(no_values),
        in_windows=claim(in_windows),
        between_windows=claim(before_tails),
        no_partner=claim(unpaired | uncovered),
        too_short=claim(undecided),
        out_of_order=sensor.out_of_order,
        largest_step_back_ns=sensor.largest_step_back_ns,
        recordings=len(sensor.bounds) - 1,
        measured_rate=measured_rate(sensor, left_out=no_values),
    )
