"""The tf.Transform analyzers that add up the batches: extremes, moments, and their rows' stamps.

`tft.mean` and `tft.var` cannot leave out padding, and sums of squares cancel far from zero.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from transforms.analyze.analyzers import stamps
from transforms.analyze.saved_transform import import_tft
from transforms.decode import totals

tft = import_tft()


def totals(batch: tf.Tensor, stamps_of_rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The reduction of all batches from that of one, and float64 [2], a `stamps.Total`."""
    width = batch.shape[1]
    # As few analyzers and outputs as can be, because each adds steps to the pipeline.
    both = tft.max(tf.concat([-batch[:1], batch[1:2]], 1), reduce_instance_dims=False)
    low, high = -both[:width], both[width:]
    [flat] = tft.experimental.ptransform_analyzer(
        [batch, stamps_of_rows],
        beam.CombineGlobally(_AddUp(width)),
        output_dtypes=[tf.float64],
        output_shapes=[[3 * width + 2]],
        name="totals",
    )
    *moments, total = tf.split(flat, [width, width, width, 2])
    return tf.stack([low, high, *moments]), total


class _Part(NamedTuple):
    reduced: np.ndarray
    stamped: stamps.Total


def _joined(a: _Part, b: _Part) -> _Part:
    return _Part(totals.joined(a.reduced, b.reduced), stamps.added([a.stamped, b.stamped]))


class _AddUp(beam.CombineFn):
    def __init__(self, width: int) -> None:
        self._width = width

    def create_accumulator(self) -> _Part:
        return _Part(totals.empty(self._width), stamps.Total(0, 0))

    def add_input(self, part: _Part, batch: tuple[np.ndarray, np.ndarray]) -> _Part:
        return _joined(part, _Part(batch[0], stamps.total_of(batch[1])))

    def merge_accumulators(self, parts: Iterable[_Part]) -> _Part:
        return functools.reduce(_joined, parts)

    def extract_output(self, part: _Part) -> np.ndarray:
        return np.concatenate([*part.reduced[2:], part.stamped])
