"""A tf.Transform analyzer of percentiles that gives the same result for any order of the batches.

`tft.quantiles` does not. This one counts each distinct float32, and where those become too many,
drops their last bits.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from transforms.analyze.tensorflow_import import import_tft

tft = import_tft()

_CELLS, _CELLS_A_COLUMN = 1 << 17, 1 << 11
_SIGN = np.uint32(1 << 31)


def percentiles(values: tf.Tensor, percents: Sequence[float]) -> tf.Tensor:
    """float64 [percents, columns] of float32 [rows, columns], without its NaNs."""
    [found] = tft.experimental.ptransform_analyzer(
        [values],
        beam.CombineGlobally(Histogram(values.shape[1], percents)),
        output_dtypes=[tf.float64],
        output_shapes=[[len(percents), values.shape[1]]],
        name="percentiles",
    )
    return found


class _Counts(NamedTuple):
    """A key is a column above 32 bits that sort as the value does, of which `dropped` are zero."""

    keys: np.ndarray
    counts: np.ndarray
    dropped: int


class Histogram(beam.CombineFn):
    def __init__(self, columns: int, percents: Sequence[float]) -> None:
        self._columns, self._percents = columns, percents

    def create_accumulator(self) -> _Counts:
        return _Counts(np.zeros(0, np.int64), np.zeros(0, np.int64), 0)

    def add_input(self, total: _Counts, batch: Sequence[np.ndarray]) -> _Counts:
        bits = (batch[0] + np.float32(0)).view(np.uint32)  # -0 is 0
        keys = np.where(bits & _SIGN, ~bits, bits | _SIGN) + (np.arange(self._columns) << 32)
        keys = keys[~np.isnan(batch[0])] >> total.dropped << total.dropped
        return self._joined(total, _Counts(*np.unique(keys, return_counts=True), total.dropped))

    def merge_accumulators(self, parts: Iterable[_Counts]) -> _Counts:
        return functools.reduce(self._joined, parts)

    def extract_output(self, total: _Counts) -> np.ndarray:
        """As `np.percentile`, with a cell's values taken to be evenly spread."""
        before = np.concatenate([[0], np.cumsum(total.counts)])
        ends = before[np.searchsorted(total.keys, np.arange(self._columns + 1) << 32)]
        sizes = np.diff(ends)
        ranks = ends[:-1] + np.outer(self._percents, sizes - 1) / 100

        def value_at(rank: np.ndarray) -> np.ndarray:
            cell = np.searchsorted(before, rank, "right") - 1
            within = (rank - before[cell] + 0.5) / total.counts[cell] * (2**total.dropped - 1)
            key = (total.keys[cell] + within.astype(np.int64)).astype(np.uint32)
            return np.array(np.where(key & _SIGN, key ^ _SIGN, ~key).view(np.float32), np.float64)

        found, known = np.zeros(ranks.shape), ranks[:, sizes > 0]
        low, high = value_at(np.floor(known)), value_at(np.ceil(known))
        found[:, sizes > 0] = low + (high - low) * (known % 1)
        return found

    def _joined(self, a: _Counts, b: _Counts) -> _Counts:
        keys, counts = np.concatenate([a.keys, b.keys]), np.concatenate([a.counts, b.counts])
        order, dropped = np.argsort(keys, kind="stable"), max(a.dropped, b.dropped)
        keys, counts = keys[order], counts[order]
        while len(keys):
            keys = keys >> dropped << dropped
            starts = np.flatnonzero(np.diff(keys, prepend=-1))
            keys, counts = keys[starts], np.add.reduceat(counts, starts)
            if len(keys) <= max(_CELLS, _CELLS_A_COLUMN * self._columns):
                break
            dropped += 1
        return _Counts(keys, counts, dropped)
