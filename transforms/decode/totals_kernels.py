"""The two passes of a reduction, over values as they are stored.

`values` is [rows, steps, pieces, columns]. `real` and `shift` are [rows, steps], and `nodata` is
NaN where there is none.
"""

import numpy as np

from transforms.kernels import kernel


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
