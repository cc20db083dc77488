"""Puts a sensor's rows in the order of time, and finds the recordings that sensors share.

windows.py states the rules. All times are int64 nanoseconds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Values = NDArray[np.floating]

SECOND = 10**9
UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}

# The rate is measured in blocks of this many steps, which is more than a burst of rows has.
_RATE_BLOCK = 128


@dataclass(frozen=True)
class SensorRows:
    """One sensor's rows of one series, in the order of its files. Cutting never changes them.

    Attributes:
        times: int64 `[rows]`, in nanoseconds.
        values: float32 or float64 `[rows, channels]`. NaN and infinity are missing samples.
        labels: Integer codes `[rows]`, or None. A code means the same label in every sensor.
        file_starts: The numbers, from 0, of the rows with which a new file begins.
    """

    times: Ints
    values: Values
    labels: NDArray[np.integer] | None = None
    file_starts: Sequence[int] = ()


@dataclass(frozen=True)
class Recordings:
    """A sensor's rows without stray and repeated times, sorted within each recording.

    Attributes:
        bounds: Recording `k` has the rows from `bounds[k]` up to `bounds[k + 1]`.
        stray: How many rows were left out because their time was stray.
        repeated: How many rows were left out because an earlier row had their time.
        out_of_order: How many rows were earlier than some row before them in their recording.
        largest_step_back_ns: The largest step back from one row to the next within a recording.
    """

    times: Ints
    values: Values
    labels: NDArray[np.integer] | None
    bounds: Ints
    stray: int = 0
    repeated: int = 0
    out_of_order: int = 0
    largest_step_back_ns: int = 0

    def rows_of(self, recording: int) -> slice:
        """Returns the rows of one recording."""
        return slice(int(self.bounds[recording]), int(self.bounds[recording + 1]))


def step_offsets(steps: Ints, rate: float) -> tuple[Ints, NDArray[np.float64]]:
    """Returns `steps / rate` seconds as whole nanoseconds and the fraction of one that is left.

    The arithmetic is exact, so a rate such as 30 Hz does not drift.
    """
    period = SECOND / Fraction(rate).limit_denominator(10**6)
    whole, rest = divmod(period.numerator, period.denominator)
    if not rest:
        return steps * whole, np.zeros(steps.shape)
    carried, left = np.divmod(steps * rest, period.denominator)
    return steps * whole + carried, left / period.denominator


def times_of_rows(row_numbers: NDArray[np.integer], source_rate: float) -> Ints:
    """Returns the times of rows that were sampled at `source_rate` Hz, with row 0 at time 0."""
    whole, fraction = step_offsets(np.asarray(row_numbers, np.int64), source_rate)
    return whole + (fraction >= 0.5)


def recordings_of(rows: SensorRows, max_gap_ns: int) -> Recordings:
    """Divides a sensor's rows into recordings, and sorts each of them."""
    if not len(rows.times):
        return Recordings(rows.times, rows.values, rows.labels, np.zeros(1, np.int64))
    order = np.flatnonzero(~_stray_rows(rows.times, max_gap_ns))
    stray = len(rows.times) - len(order)
    times = rows.times[order]

    back = np.flatnonzero(times[1:] < times[:-1]) + 1
    back_by = times[back - 1] - times[back]
    file_starts = np.searchsorted(order, np.asarray(rows.file_starts, np.int64))
    restarts = (back_by > SECOND) | np.isin(back, file_starts)
    bounds = np.unique(np.concatenate([[0], back[restarts], [len(times)]]))

    out_of_order = 0
    for recording in np.unique(np.searchsorted(bounds, back[~restarts], "right") - 1):
        part = slice(bounds[recording], bounds[recording + 1])
        out_of_order += int(np.count_nonzero(times[part] < np.maximum.accumulate(times[part])))
        order[part] = order[part][np.argsort(times[part], kind="stable")]
        times[part].sort(kind="stable")

    is_repeat = np.zeros(len(times), bool)
    is_repeat[1:] = times[1:] == times[:-1]
    is_repeat[bounds[:-1]] = False
    repeats = np.flatnonzero(is_repeat)
    repeats_in_file = order[repeats]
    if len(repeats):
        order, times = order[~is_repeat], times[~is_repeat]

    values, labels = rows.values, rows.labels
    if len(order) < len(rows.times) or not restarts.all():
        values = values.take(order, axis=0)
        labels = None if labels is None else labels[order]
        firsts = repeats - np.arange(1, len(repeats) + 1)
        _fill_from_repeats(values, labels, firsts, rows, repeats_in_file)
    return Recordings(
        times,
        values,
        labels,
        bounds - np.searchsorted(repeats, bounds),
        stray=stray,
        repeated=len(repeats),
        out_of_order=out_of_order,
        largest_step_back_ns=int(back_by[~restarts].max(initial=0)),
    )


def _fill_from_repeats(
    values: Values,
    labels: NDArray[np.integer] | None,
    firsts: Ints,
    rows: SensorRows,
    repeats: Ints,
) -> None:
    """Fills the missing samples of `values[firsts]` from the `repeats` among `rows`.

    A log that has a line for each sensor in turn writes one instant as several such rows.
    """
    if labels is not None and rows.labels is not None:
        same_label = labels[firsts] == rows.labels[repeats]
        firsts, repeats = firsts[same_label], repeats[same_label]
    for channel in range(values.shape[1]):
        offered = rows.values[repeats, channel]
        useful = np.isfinite(offered) & ~np.isfinite(values[firsts, channel])
        filled, earliest = np.unique(firsts[useful], return_index=True)
        values[filled, channel] = offered[useful][earliest]


def _jump_size(steps: Ints) -> int:
    """Returns the size above which a step is a jump: a second, or more for a slow sensor."""
    sample = steps[steps > 0][:: 1 + len(steps) // 100_000]
    if not len(sample):
        return SECOND
    return max(SECOND, 3 * int(np.quantile(sample, 0.25, method="lower")))


def _stray_rows(times: Ints, max_gap_ns: int) -> Mask:
    """Marks the rows whose time has nothing to do with the times around them.

    The jumps of the clock divide the rows into pieces, and a piece is stray as a whole.
    """
    steps = np.diff(times)
    jump = _jump_size(steps)
    jumps = np.flatnonzero((steps > jump) | (steps < -jump))
    if not len(jumps):
        return np.zeros(len(times), bool)
    starts = np.concatenate([[0], jumps + 1])
    spans = np.maximum.reduceat(times, starts) - np.minimum.reduceat(times, starts)
    one_time = spans == 0

    def on_either_side(of_jumps: Mask) -> Mask:
        return np.pad(of_jumps, (1, 0)) | np.pad(of_jumps, (0, 1))

    out_of_order = on_either_side(steps[jumps] < 0)
    bridged = on_either_side((steps[jumps] > 0) & (steps[jumps] <= max_gap_ns))

    # A piece interrupts a recording if the clock goes on after the piece where it was before.
    across = np.abs(times[jumps[1:] + 1] - times[jumps[:-1]])
    interrupts = np.pad((across > 0) & (across <= jump), 1)
    # The good row between two stray rows stands alone as well, but the clock goes on through it.
    skipped = interrupts & one_time
    goes_on = np.pad(skipped[:-1], (1, 0)) | np.pad(skipped[1:], (0, 1))

    alone = one_time & (out_of_order | ~bridged)
    brief_interruption = interrupts & out_of_order & (spans <= SECOND)
    stray = (alone | brief_interruption) & ~goes_on
    return np.repeat(stray, np.diff(starts, append=len(times)))


def measured_rate(recordings: Recordings, left_out: Mask | None = None) -> float | None:
    """Returns how many different times a sensor has in a second, or None if it has no two.

    Pauses do not count. This is a mean, since the median step of rows that arrive in bursts
    is far too short.

    Args:
        left_out: Marks the rows that do not count, such as those of another sensor in a shared log.
    """
    times, starts = recordings.times, recordings.bounds[1:-1]
    if left_out is not None and left_out.any():
        kept = np.flatnonzero(~left_out)
        times, starts = times[kept], np.searchsorted(kept, starts)
    steps = np.diff(times)
    steps[starts[(starts > 0) & (starts < len(times))] - 1] = 0
    steps = steps[(steps > 0) & (steps <= _jump_size(steps))]
    if not len(steps):
        return None
    starts = np.arange(0, max(1, len(steps) - _RATE_BLOCK + 1), _RATE_BLOCK)
    counts = np.diff(starts, append=len(steps))
    durations = np.add.reduceat(steps, starts)
    mean_steps = durations / counts
    usual = mean_steps <= 2 * np.median(mean_steps)
    return float(SECOND * counts[usual].sum() / durations[usual].sum(dtype=np.float64))


def fitting_time_unit(measured: float, time_unit: str, rate: float, max_gap: float) -> str | None:
    """Returns the unit that the times seem to have, or None if `time_unit` is believable.

    A measured rate is not believable if its steps are longer than `max_gap` seconds, or if it is
    above 2 kHz and also 200 times the `rate` of the windows. The unit that fits is the one that
    brings the measured rate nearest to `rate`.
    """
    too_slow = measured * max_gap < 1 and measured < rate
    too_fast = measured > max(2000, 200 * rate)
    if not too_slow and not too_fast:
        return None

    def distance(unit: str) -> float:
        return abs(math.log(measured * UNITS[time_unit] / UNITS[unit] / rate))

    best = min(UNITS, key=distance)
    return None if best == time_unit else best


def paired_recordings(sensors: Sequence[Recordings]) -> Ints:
    """Returns `[pairs, sensors]`: the numbers of the recordings that were made together."""
    firsts = [sensor.times[sensor.bounds[:-1]] for sensor in sensors]
    lasts = [sensor.times[sensor.bounds[1:] - 1] for sensor in sensors]
    candidates = []
    for first, last in zip(firsts, lasts):
        overlaps = [_overlaps_any(first, last, *other) for other in zip(firsts, lasts)]
        candidates.append(np.flatnonzero(np.all(overlaps, axis=0)))
    if not all(len(numbers) for numbers in candidates):
        return np.zeros((0, len(sensors)), np.int64)

    # A cluster is a range of the clock within which recordings overlap, directly or in a chain.
    cluster_starts = _cluster_starts(
        np.concatenate([first[numbers] for first, numbers in zip(firsts, candidates)]),
        np.concatenate([last[numbers] for last, numbers in zip(lasts, candidates)]),
    )
    clusters = [
        np.searchsorted(cluster_starts, first[numbers], "right") - 1
        for first, numbers in zip(firsts, candidates)
    ]
    counts = np.array([np.bincount(cluster, minlength=len(cluster_starts)) for cluster in clusters])
    even = (counts == counts[0]).all(axis=0)
    columns = []
    for numbers, cluster in zip(candidates, clusters):
        in_order = np.argsort(cluster, kind="stable")
        columns.append(numbers[in_order][even[cluster[in_order]]])

    # If one pair of a cluster does not overlap, the order says nothing about its other pairs.
    begins = np.max([first[column] for first, column in zip(firsts, columns)], axis=0)
    ends = np.min([last[column] for last, column in zip(lasts, columns)], axis=0)
    cluster_of_pair = np.repeat(np.flatnonzero(even), counts[0, even])
    pairs = np.stack(columns, axis=1)[~np.isin(cluster_of_pair, cluster_of_pair[begins > ends])]

    # Two pairs that come in one order in one sensor, and in the other in another, are both unsure.
    pairs = pairs[np.argsort(pairs[:, 0])]
    after_earlier = pairs == np.maximum.accumulate(pairs)
    before_later = pairs == np.minimum.accumulate(pairs[::-1])[::-1]
    return pairs.compress((after_earlier & before_later).all(axis=1), axis=0)


def _overlaps_any(first: Ints, last: Ints, other_first: Ints, other_last: Ints) -> Mask:
    """Marks the ranges from `first` to `last` that share an instant with one of the others."""
    if not len(other_first):
        return np.zeros(len(first), bool)
    order = np.argsort(other_first)
    begun = np.searchsorted(other_first[order], last, "right")
    reached = np.maximum.accumulate(other_last[order])
    return (begun > 0) & (reached[begun - 1] >= first)


def _cluster_starts(first: Ints, last: Ints) -> Ints:
    """Returns the sorted times at which a range begins after all earlier ranges have ended."""
    order = np.argsort(first)
    reached = np.maximum.accumulate(last[order])
    return first[order].compress(np.concatenate([[True], first[order][1:] > reached[:-1]]))
