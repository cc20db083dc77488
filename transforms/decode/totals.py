"""The totals of a set of records: a few exact numbers from which their statistics follow.

Totals are float64 `[5, columns]`. The rows are the minimum, the maximum, the count, the mean above
that minimum, and M2, which is the sum of the squared distances from the mean. Totals of two sets
merge into those of both, so the records themselves need not be read again.

Each analyzed feature has a column for each of its channels, in the units that it is staged in. Two
more columns describe whole records, dequantized, for drift: each record's mean, and the square root
of its standard deviation. Padding and no-data are left out everywhere.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms import kernels
from transforms.kernels import kernel


class Moments(NamedTuple):
    """float64 arrays of one shape. `m2` is the sum of squared distances from the mean.

    Where `size` is 0, `mean` and `m2` are 0 too.
    """

    size: np.ndarray
    mean: np.ndarray
    m2: np.ndarray


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of values together, by the formula of Chan, Golub and LeVeque."""
    size = a.size + b.size
    share = b.size / np.maximum(size, 1)
    step = b.mean - a.mean
    return Moments(size, a.mean + step * share, a.m2 + b.m2 + a.size * share * step * step)


NUM_ROWS = 5
MINIMUM, MAXIMUM, COUNT, MEAN_ABOVE_MINIMUM, M2 = range(NUM_ROWS)
RECORD_COLUMNS = 2
_SLICE_VALUES = 1 << 17  # stay in the cache as float64
_COMPILED_CHUNK_VALUES = 1 << 19
_PIECE_VALUES = 384


def column_spans(features: Mapping[str, Feature]) -> dict[str, slice]:
    stops = np.cumsum([f.num_channels + RECORD_COLUMNS for f in features.values()]).tolist()
    return dict(zip(features, map(slice, [0, *stops], stops), strict=False))


def num_columns(features: Mapping[str, Feature]) -> int:
    return sum(feature.num_channels + RECORD_COLUMNS for feature in features.values())


def empty(width: int) -> np.ndarray:
    return np.repeat([[np.inf], [-np.inf], [0], [0], [0]], width, axis=1)


def merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The reduction of both sets of values."""
    low = np.minimum(a[0], b[0])
    with np.errstate(invalid="ignore", over="ignore"):  # the minimum of nothing is infinite
        parts = (
            Moments(n, np.where(n > 0, mean + (own - low), 0), m2) for own, _, n, mean, m2 in (a, b)
        )
        return np.stack([low, np.maximum(a[1], b[1]), *merge_moments(*parts)])


def add_up(parts: Iterable[np.ndarray], width: int) -> np.ndarray:
    """Merges any number of totals of `width` columns, in the order given."""
    return functools.reduce(merge, parts, empty(width))


def of_channels_only(totals: np.ndarray, features: Mapping[str, Feature]) -> np.ndarray:
    """Returns the totals without the columns that describe whole records."""
    spans = column_spans(features).values()
    return np.hstack([totals[:, span][:, :-RECORD_COLUMNS] for span in spans])


def of_records(features: Mapping[str, Feature], columns: cols.Columns) -> np.ndarray:
    """`features` are all that are analyzed. The batch may lack some."""
    parts = [
        _reduce_feature(feature, columns)
        if name in columns
        else empty(feature.num_channels + RECORD_COLUMNS)
        for name, feature in features.items()
    ]
    return np.hstack([empty(0), *parts])


def _reduce_feature(feature: Feature, columns: cols.Columns) -> np.ndarray:
    flat = cols.flattened(feature, columns)
    num_rows = len(flat[feature.name])  # records, or steps where their number varies
    channels = empty(feature.num_channels)
    by_row = np.zeros((3, num_rows))  # count, mean and M2, dequantized
    is_compiled = kernels.in_use() and _suits_the_kernels(feature, flat)
    totals_of_rows = _reduce_rows_compiled if is_compiled else _totals_of_rows
    step = max(1, (_COMPILED_CHUNK_VALUES if is_compiled else _SLICE_VALUES) // feature.fixed_size)
    for start in range(0, num_rows, step):
        rows = slice(start, start + step)
        part, by_row[:, rows] = totals_of_rows(feature, cols.take(flat, rows))
        channels = merge(channels, part) if start else part
    count, mean, m2 = _by_record(by_row, columns[feature.name]) if feature.varies else by_row
    has_values = count > 0
    records = np.stack([mean[has_values], (m2[has_values] / count[has_values]) ** 0.25], axis=1)
    return np.hstack([channels, _of_columns(records)])


def _totals_of_rows(feature: Feature, piece: cols.Columns) -> tuple[np.ndarray, np.ndarray]:
    """The channels' reduction, and each row's count, mean and M2."""
    values = (
        scaling.shifted(feature, piece, "float64", np) if feature.shift else piece[feature.name]
    )
    real = padding.real_values(feature, piece, np)
    if real is not None:
        real = np.broadcast_to(real, values.shape).reshape(len(values), -1)
    values = values.reshape(len(values), -1)
    channels, repeats = feature.num_channels, feature.fixed_size // feature.num_channels
    wide = values.astype(np.float64)
    where = True if real is None else real
    low = wide.min(0, initial=np.inf, where=where).reshape(-1, channels).min(0)
    high = wide.max(0, initial=-np.inf, where=where).reshape(-1, channels).max(0)
    start = np.where(np.isfinite(low), low, 0)

    def sums(axis: int) -> list[np.ndarray]:
        if real is not None:
            np.copyto(wide, 0, where=~real)
        count = np.full(wide.shape[1 - axis], wide.shape[axis]) if real is None else real.sum(axis)
        return [count, wide.sum(axis), np.einsum("ij,ij->i" if axis else "ij,ij->j", wide, wide)]

    # Counted from the minimum, a sum of squares loses no more digits than the count has.
    wide -= np.tile(start, repeats)
    by_channel = _moments(*(part.reshape(-1, channels).sum(0) for part in sums(0)))
    ends = start * feature.scale + feature.offset
    wide *= np.tile(feature.scale, repeats) if np.ndim(feature.scale) else feature.scale
    wide += np.tile(ends - ends[0], repeats)
    count, mean, m2 = _moments(*sums(1))
    return np.stack([low, high, *by_channel]), np.stack([count, mean + ends[0], m2])


def _suits_the_kernels(feature: Feature, flat: cols.Columns) -> bool:
    """They take padding and shifts along the first axis, and whole sets of channels behind it."""
    has_steps = bool(feature.companions) and not feature.varies
    has_plain_shift = not feature.shift or flat[feature.shift].ndim <= 1 + has_steps
    is_supported = feature.staged_dtype != "float16"
    return is_supported and has_plain_shift and (not has_steps or len(feature.shape) > 1)


def _reduce_rows_compiled(feature: Feature, piece: cols.Columns) -> tuple[np.ndarray, np.ndarray]:
    """As `_totals_of_rows`, but for the last digits of the sums."""
    rows, channels = len(piece[feature.name]), feature.num_channels
    steps = feature.fixed_shape[0] if feature.companions and not feature.varies else 1
    width = _piece_width(feature.fixed_size // steps, channels)
    values = np.ascontiguousarray(piece[feature.name]).reshape(rows, steps, -1, width)
    real, shift = np.ones((rows, steps), bool), np.zeros((rows, steps))
    if (real_steps := padding.real_steps(feature, piece, np)) is not None:
        real[:] = real_steps
    if feature.shift:
        shift[:] = piece[feature.shift].reshape(rows, -1)
    given = values, real, shift, np.nan if feature.nodata is None else float(feature.nodata)
    lows, highs = extremes(*given).reshape(2, -1, channels)
    low, high = lows.min(0), highs.max(0)
    start = np.where(np.isfinite(low), low, 0)
    ends = start * feature.scale + feature.offset
    line = np.tile(np.stack(np.broadcast_arrays(start, feature.scale, ends - ends[0])), len(lows))
    by_column, by_row = np.zeros(line.shape), np.zeros((3, rows))
    add_to_sums(*given, line, by_column, by_row)
    by_channel = _moments(*by_column.reshape(3, -1, channels).sum(1))
    count, mean, m2 = _moments(*by_row)
    return np.stack([low, high, *by_channel]), np.stack([count, mean + ends[0], m2])


def _piece_width(size: int, channels: int) -> int:
    """Whole sets of channels that divide `size`, if it can be so few that sums stay in the L1."""
    widths = range(-(-_PIECE_VALUES // channels) * channels, _PIECE_VALUES // 4, -channels)
    return next((width for width in widths if size % width == 0), size)


def _moments(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> Moments:
    mean = total / np.maximum(count, 1)
    return Moments(count, mean, np.maximum(squares - total * mean, 0))


def _by_record(by_step: np.ndarray, column: np.ndarray) -> np.ndarray:
    owners = np.repeat(np.arange(len(column)), [len(record) for record in column])

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values, len(column))

    count, mean, m2 = by_step
    middle = total(count * mean) / np.maximum(total(count), 1)
    return np.stack([total(count), middle, total(m2 + count * (mean - middle[owners]) ** 2)])


def _of_columns(values: np.ndarray) -> np.ndarray:
    if not len(values):
        return empty(values.shape[1])
    low, count = values.min(0), np.full(values.shape[1], len(values))
    return np.stack([low, values.max(0), count, (values - low).mean(0), count * values.var(0)])


# The two passes of a reduction, over values as they are stored.
#
# `values` is [rows, steps, pieces, columns]. `real` and `shift` are [rows, steps], and `nodata` is
# NaN where there is none.


@kernel()
def extremes(values: np.ndarray, real: np.ndarray, shift: np.ndarray, nodata: float) -> np.ndarray:
    """[2, columns]"""
    rows, steps, pieces, columns = values.shape
    low, high = np.full(columns, np.inf), np.full(columns, -np.inf)
    for row in range(rows):
        for step in range(steps):
            for piece in range(pieces if real[row, step] else 0):
                own, added = values[row, step, piece], shift[row, step]
                for i in range(columns):
                    stored = np.float64(own[i])
                    value = np.nan if stored == nodata else stored + added
                    low[i] = value if value < low[i] else low[i]
                    high[i] = value if value > high[i] else high[i]
    return np.stack((low, high))


@kernel(reorders_sums=True)
def add_to_sums(
    values: np.ndarray,
    real: np.ndarray,
    shift: np.ndarray,
    nodata: float,
    line: np.ndarray,
    by_column: np.ndarray,
    by_row: np.ndarray,
) -> None:
    """Counts, sums and sums of squares. `line` is [3, columns]: a start, a scale and an offset.

    `by_column` is of the values above the start, and `by_row` of those scaled and offset.
    """
    rows, steps, pieces, columns = values.shape
    start, scale, offset = line[0], line[1], line[2]
    counts, totals, squares = by_column[0], by_column[1], by_column[2]
    above, weights = np.empty(columns), np.empty(columns)
    for row in range(rows):
        count = total = square = 0.0
        for step in range(steps):
            for piece in range(pieces if real[row, step] else 0):
                own, added = values[row, step, piece], shift[row, step]
                for i in range(columns):
                    stored = np.float64(own[i])
                    weights[i] = stored != nodata
                    above[i] = (stored + added) - start[i] if stored != nodata else 0.0
                for i in range(columns):
                    counts[i] += weights[i]
                    totals[i] += above[i]
                    squares[i] += above[i] * above[i]
                for i in range(columns):
                    value = above[i] * scale[i] + offset[i] * weights[i]
                    count += weights[i]
                    total += value
                    square += value * value
        by_row[0, row], by_row[1, row], by_row[2, row] = count, total, square
