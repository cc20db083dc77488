"""The tf.Transform analyzer that adds up the batches: their moments, and their records' stamps.

`tft.mean` and `tft.var` cannot leave out padding, and sums of squares cancel far from zero.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from transforms.analyze import stamps
from transforms.analyze.moments import Moments, merged
from transforms.analyze.tensorflow_import import import_tft

tft = import_tft()


def totals(batch: tf.Tensor, record_stamps: tf.Tensor) -> tuple[list[tf.Tensor], tf.Tensor]:
    """
    Args:
        batch: float64 [4, channels]: one batch's minimum, count, mean above that minimum, and M2.
        record_stamps: int64 [records].

    Returns:
        The data set's count, mean above its minimum, and M2; and float64 [2], a `stamps.Total`.
    """
    channels = batch.shape[1]
    # One output, because each adds steps to the pipeline.
    [flat] = tft.experimental.ptransform_analyzer(
        [batch, record_stamps],
        beam.CombineGlobally(_AddUp(channels)),
        output_dtypes=[tf.float64],
        output_shapes=[[3 * channels + 2]],
        name="totals",
    )
    *moments, total = tf.split(flat, [channels, channels, channels, 2])
    return moments, total


class _Part(NamedTuple):
    """The mean is counted from `low`, so that its rounding is small next to the spread."""

    low: np.ndarray
    moments: Moments
    stamped: stamps.Total

    def counted_from(self, low: np.ndarray) -> Moments:
        size, mean, m2 = self.moments
        return Moments(size, np.where(size > 0, mean + (self.low - low), 0), m2)


def _joined(a: _Part, b: _Part) -> _Part:
    low = np.minimum(a.low, b.low)
    with np.errstate(invalid="ignore", over="ignore"):  # the minimum of nothing is infinite
        moments = merged(a.counted_from(low), b.counted_from(low))
    return _Part(low, moments, stamps.added([a.stamped, b.stamped]))


class _AddUp(beam.CombineFn):
    def __init__(self, channels: int) -> None:
        self._channels = channels

    def create_accumulator(self) -> _Part:
        nothing = Moments(*np.zeros((3, self._channels)))
        return _Part(np.full(self._channels, np.inf), nothing, stamps.Total(0, 0))

    def add_input(self, part: _Part, batch: tuple[np.ndarray, np.ndarray]) -> _Part:
        (low, *moments), record_stamps = batch
        return _joined(part, _Part(low, Moments(*moments), stamps.total_of(record_stamps)))

    def merge_accumulators(self, parts: Iterable[_Part]) -> _Part:
        return functools.reduce(_joined, parts)

    def extract_output(self, part: _Part) -> np.ndarray:
        return np.concatenate([*part.moments, part.stamped])
