"""The totals of a set of records: a few exact numbers from which their statistics follow.

Totals are float64 `[5, columns]`. The rows are the minimum, the maximum, the count, the mean above
that minimum, and M2, which is the sum of the squared distances from the mean. Totals of two sets
merge into those of both, so the records themselves need not be read again.

Each analyzed feature has a column for each of its channels, in the units that it is staged in. Two
more columns describe whole records, dequantized, for drift: each record's mean, and the square root
of its standard deviation. Padding and no-data are left out everywhere.

In this module, a row of a feature is one record, or one step if the feature's length varies.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms import kernels
from transforms.kernels import kernel

NUM_ROWS = 5
MINIMUM, MAXIMUM, COUNT, MEAN_ABOVE_MINIMUM, M2 = range(NUM_ROWS)
RECORD_COLUMNS = 2

# So many values are handled at a time. NumPy's float64 copy of them has to stay in the CPU's cache.
_SLICE_VALUES = 1 << 17
_COMPILED_SLICE_VALUES = 1 << 19
_PIECE_VALUES = 384  # the kernels' sums for about this many columns fit into the L1 cache


class Moments(NamedTuple):
    """The count, the mean and the M2 of some values, as three float64 arrays of one shape.

    Where `size` is 0, `mean` and `m2` are 0 too.
    """

    size: np.ndarray
    mean: np.ndarray
    m2: np.ndarray


def merge_moments(a: Moments, b: Moments) -> Moments:
    """Returns the moments of both sets of values, by the formula of Chan, Golub and LeVeque."""
    size = a.size + b.size
    share = b.size / np.maximum(size, 1)
    step = b.mean - a.mean
    return Moments(size, a.mean + step * share, a.m2 + b.m2 + a.size * share * step * step)


def column_spans(features: Mapping[str, Feature]) -> dict[str, slice]:
    """Returns the columns that each feature has in the totals of all these features."""
    spans, start = {}, 0
    for name, feature in features.items():
        spans[name] = slice(start, start + feature.num_channels + RECORD_COLUMNS)
        start = spans[name].stop
    return spans


def num_columns(features: Mapping[str, Feature]) -> int:
    """Returns the number of columns in the totals of these features."""
    return sum(feature.num_channels + RECORD_COLUMNS for feature in features.values())


def empty(width: int) -> np.ndarray:
    """Returns the totals `[5, width]` of no values. Merging with them changes nothing."""
    return np.repeat([[np.inf], [-np.inf], [0], [0], [0]], width, axis=1)


def merge(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the totals of two sets of values together."""
    minimum = np.minimum(a[MINIMUM], b[MINIMUM])

    def moments_above_minimum(part: np.ndarray) -> Moments:
        mean = part[MEAN_ABOVE_MINIMUM] + (part[MINIMUM] - minimum)
        return Moments(part[COUNT], np.where(part[COUNT] > 0, mean, 0), part[M2])

    with np.errstate(invalid="ignore", over="ignore"):  # the minimum of no values is infinite
        moments = merge_moments(moments_above_minimum(a), moments_above_minimum(b))
    return np.stack([minimum, np.maximum(a[MAXIMUM], b[MAXIMUM]), *moments])


def add_up(parts: Iterable[np.ndarray], width: int) -> np.ndarray:
    """Merges any number of totals of `width` columns, in the order given."""
    return functools.reduce(merge, parts, empty(width))


def of_channels_only(totals: np.ndarray, features: Mapping[str, Feature]) -> np.ndarray:
    """Returns the totals without the columns that describe whole records."""
    spans = column_spans(features).values()
    return np.hstack([totals[:, span][:, :-RECORD_COLUMNS] for span in spans])


def of_records(features: Mapping[str, Feature], columns: cols.Columns) -> np.ndarray:
    """Returns the totals of a batch of records.

    Args:
        features: All analyzed features of the data set. If the batch lacks one of them, because
            its split does, that feature's columns are `empty`.
    """
    parts = [empty(0)]
    for name, feature in features.items():
        if name in columns:
            parts.append(_totals_of_feature(feature, columns))
        else:
            parts.append(empty(feature.num_channels + RECORD_COLUMNS))
    return np.hstack(parts)


def _totals_of_feature(feature: Feature, columns: cols.Columns) -> np.ndarray:
    """Returns one feature's totals `[5, channels + 2]`."""
    flat = cols.flattened(feature, columns)
    num_rows = len(flat[feature.name])
    is_compiled = kernels.in_use() and _suits_the_kernels(feature, flat)
    totals_of_rows = _totals_of_rows_compiled if is_compiled else _totals_of_rows
    slice_values = _COMPILED_SLICE_VALUES if is_compiled else _SLICE_VALUES
    slice_rows = max(1, slice_values // feature.fixed_size)

    of_channels = empty(feature.num_channels)
    by_row = np.zeros((3, num_rows))
    for start in range(0, num_rows, slice_rows):
        rows = slice(start, start + slice_rows)
        of_slice, by_row[:, rows] = totals_of_rows(feature, cols.take(flat, rows))
        of_channels = merge(of_channels, of_slice) if start else of_slice

    by_record = _merge_steps(by_row, columns[feature.name]) if feature.varies else by_row
    count, mean, m2 = by_record[:, by_record[0] > 0]
    spread = (m2 / count) ** 0.25
    return np.hstack([of_channels, _totals_of_table(np.stack([mean, spread], axis=1))])


def _totals_of_rows(feature: Feature, rows: cols.Columns) -> tuple[np.ndarray, np.ndarray]:
    """Adds up some rows of a feature with NumPy, both by channel and by row.

    Returns:
        The totals `[5, channels]` in staged units, and `[3, rows]` with the count, the mean and
        the M2 of each row's dequantized values.
    """
    staged = scaling.shifted(feature, rows, "float64", np) if feature.shift else rows[feature.name]
    is_real = padding.real_values(feature, rows, np)
    if is_real is not None:
        is_real = np.broadcast_to(is_real, staged.shape).reshape(len(staged), -1)
    # Each row is laid out flat, so the channels repeat along it. The copy is changed in place.
    values = staged.reshape(len(staged), -1).astype(np.float64)
    channels, repeats = feature.num_channels, feature.fixed_size // feature.num_channels
    where = True if is_real is None else is_real
    low = values.min(0, initial=np.inf, where=where).reshape(-1, channels).min(0)
    high = values.max(0, initial=-np.inf, where=where).reshape(-1, channels).max(0)

    # Counted from the minimum, a sum of squares loses no more digits than the count has.
    origin = np.where(np.isfinite(low), low, 0)
    values -= np.tile(origin, repeats)
    by_column = _sums_along(0, values, is_real)
    by_channel = _moments_of(*(sums.reshape(-1, channels).sum(0) for sums in by_column))

    # A row mixes the channels, so its dequantized values are counted from the first one's origin.
    dequantized_origin = origin * feature.scale + feature.offset
    values *= np.tile(feature.scale, repeats) if np.ndim(feature.scale) else feature.scale
    values += np.tile(dequantized_origin - dequantized_origin[0], repeats)
    count, mean, m2 = _moments_of(*_sums_along(1, values, is_real))
    return np.stack([low, high, *by_channel]), np.stack([count, mean + dequantized_origin[0], m2])


def _sums_along(axis: int, values: np.ndarray, is_real: np.ndarray | None) -> list[np.ndarray]:
    """Returns a table's counts, sums and sums of squares, after setting its padding to zero."""
    if is_real is None:
        count = np.full(values.shape[1 - axis], values.shape[axis])
    else:
        np.copyto(values, 0, where=~is_real)
        count = is_real.sum(axis)
    squares = np.einsum("ij,ij->i" if axis else "ij,ij->j", values, values)
    return [count, values.sum(axis), squares]


def _moments_of(count: np.ndarray, total: np.ndarray, squares: np.ndarray) -> Moments:
    mean = total / np.maximum(count, 1)
    return Moments(count, mean, np.maximum(squares - total * mean, 0))


def _merge_steps(by_step: np.ndarray, column: np.ndarray) -> np.ndarray:
    """Merges the moments `[3, steps]` of all steps of a column into the moments `[3, records]`."""
    record_of_step = np.repeat(np.arange(len(column)), [len(record) for record in column])

    def sum_by_record(values: np.ndarray) -> np.ndarray:
        return np.bincount(record_of_step, values, len(column))

    count, mean, m2 = by_step
    record_count = sum_by_record(count)
    record_mean = sum_by_record(count * mean) / np.maximum(record_count, 1)
    record_m2 = sum_by_record(m2 + count * (mean - record_mean[record_of_step]) ** 2)
    return np.stack([record_count, record_mean, record_m2])


def _totals_of_table(values: np.ndarray) -> np.ndarray:
    """Returns the totals `[5, columns]` of a table `[rows, columns]` that has no padding."""
    if not len(values):
        return empty(values.shape[1])
    low, count = values.min(0), np.full(values.shape[1], len(values))
    return np.stack([low, values.max(0), count, (values - low).mean(0), count * values.var(0)])


# The same sums with Numba, for large inputs. The kernels read the values as they are stored, and so
# they save the float64 copy.


def _suits_the_kernels(feature: Feature, flat: cols.Columns) -> bool:
    """Returns whether a feature can be laid out as `_find_extremes` describes.

    Its padding and its shift must each be the same for a whole step, and a step must hold whole
    sets of channels.
    """
    has_steps = _has_steps(feature)
    if feature.staged_dtype == "float16":  # Numba has no such type
        return False
    if feature.shift and flat[feature.shift].ndim > (2 if has_steps else 1):
        return False
    return not has_steps or len(feature.shape) > 1


def _has_steps(feature: Feature) -> bool:
    """Returns whether one row has several steps that may differ in their padding or their shift."""
    return bool(feature.companions) and not feature.varies


def _totals_of_rows_compiled(feature: Feature, rows: cols.Columns) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `_totals_of_rows` returns, except for the last digits of the sums."""
    num_rows, channels = len(rows[feature.name]), feature.num_channels
    num_steps = feature.fixed_shape[0] if _has_steps(feature) else 1
    width = _piece_width(feature.fixed_size // num_steps, channels)
    values = np.ascontiguousarray(rows[feature.name]).reshape(num_rows, num_steps, -1, width)
    is_real, shift = np.ones((num_rows, num_steps), bool), np.zeros((num_rows, num_steps))
    if (real_steps := padding.real_steps(feature, rows, np)) is not None:
        is_real[:] = real_steps
    if feature.shift:
        shift[:] = rows[feature.shift].reshape(num_rows, -1)
    nodata = np.nan if feature.nodata is None else float(feature.nodata)

    lows, highs = _find_extremes(values, is_real, shift, nodata).reshape(2, -1, channels)
    low, high = lows.min(0), highs.max(0)
    origin = np.where(np.isfinite(low), low, 0)
    dequantized_origin = origin * feature.scale + feature.offset
    terms = np.broadcast_arrays(origin, feature.scale, dequantized_origin - dequantized_origin[0])
    conversion = np.tile(np.stack(terms), width // channels)

    by_column, by_row = np.zeros((3, width)), np.zeros((3, num_rows))
    _add_to_sums(values, is_real, shift, nodata, conversion, by_column, by_row)
    by_channel = _moments_of(*by_column.reshape(3, -1, channels).sum(1))
    count, mean, m2 = _moments_of(*by_row)
    return np.stack([low, high, *by_channel]), np.stack([count, mean + dequantized_origin[0], m2])


def _piece_width(step_size: int, channels: int) -> int:
    """Returns the width of the equal pieces that the kernels cut a step's values into.

    A piece holds whole sets of channels, and about `_PIECE_VALUES` values. If no such width divides
    the step, the whole step is one piece.
    """
    widest = math.ceil(_PIECE_VALUES / channels) * channels
    for width in range(widest, _PIECE_VALUES // 4, -channels):
        if step_size % width == 0:
            return width
    return step_size


@kernel()
def _find_extremes(
    values: np.ndarray, is_real: np.ndarray, shift: np.ndarray, nodata: float
) -> np.ndarray:
    """Returns the minimum and the maximum of each column, as float64 `[2, columns]`.

    Args:
        values: `[rows, steps, pieces, columns]`, in the dtype that they are stored in.
        is_real: bool `[rows, steps]`, False for the steps that are padding.
        shift: float64 `[rows, steps]`, which is added to each value of the step.
        nodata: The stored value to leave out, or NaN if there is none.
    """
    rows, steps, pieces, columns = values.shape
    low, high = np.full(columns, np.inf), np.full(columns, -np.inf)
    for row in range(rows):
        for step in range(steps):
            for piece in range(pieces if is_real[row, step] else 0):
                of_piece, added = values[row, step, piece], shift[row, step]
                for i in range(columns):
                    stored = np.float64(of_piece[i])
                    value = np.nan if stored == nodata else stored + added
                    low[i], high[i] = np.fmin(low[i], value), np.fmax(high[i], value)
    return np.stack((low, high))


@kernel(reorders_sums=True)
def _add_to_sums(
    values: np.ndarray,
    is_real: np.ndarray,
    shift: np.ndarray,
    nodata: float,
    conversion: np.ndarray,
    by_column: np.ndarray,
    by_row: np.ndarray,
) -> None:
    """Fills `by_column` and `by_row` with counts, sums and sums of squares.

    Args:
        values, is_real, shift, nodata: As for `_find_extremes`.
        conversion: float64 `[3, columns]`, with each column's origin, scale and offset.
        by_column: Zeros `[3, columns]`, for the sums of `value - origin`.
        by_row: Zeros `[3, rows]`, for the sums of `(value - origin) * scale + offset`.
    """
    rows, steps, pieces, columns = values.shape
    origin, scale, offset = conversion[0], conversion[1], conversion[2]
    counts, totals, squares = by_column[0], by_column[1], by_column[2]
    above, weights = np.empty(columns), np.empty(columns)
    for row in range(rows):
        count = total = square = 0.0
        for step in range(steps):
            for piece in range(pieces if is_real[row, step] else 0):
                of_piece, added = values[row, step, piece], shift[row, step]
                for i in range(columns):
                    stored = np.float64(of_piece[i])
                    weights[i] = stored != nodata
                    above[i] = (stored + added) - origin[i] if stored != nodata else 0.0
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
