"""Our own tf.Transform analyzer of means and spreads.

`tft.mean` and `tft.var` cannot leave padding out, and their sums of squares lose their digits far
from zero. `moments` merges the totals of `transforms.decode.totals` instead.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import tensorflow as tf

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.measurement import statistics_of
from transforms.analyze.saved_transform import import_tft
from transforms.decode import totals

tft = import_tft()

_ID_SUM_MODULUS = 1 << 52  # keeps the sum exact in the analyzer's float64 output
_WITHOUT_VALUES = {"count": 0.0, "min": np.inf, "max": -np.inf, "mean": 0.0, "std": 0.0}


class RowCount(NamedTuple):
    """How many rows an analyzer was fed, and the sum of their ids.

    If a runner loses one row and doubles another, the number is right but the sum is not.
    """

    num_rows: int = 0
    id_sum: int = 0

    def plus(self, other: "RowCount") -> "RowCount":
        id_sum = (self.id_sum + other.id_sum) % _ID_SUM_MODULUS
        return RowCount(self.num_rows + other.num_rows, id_sum)


class Moments(NamedTuple):
    """What `moments` has found, as float64 tensors for all features in a row.

    Attributes:
        count_of_values, mean, std: The dequantized statistics to scale by, each `[channels]`.
        totals: The totals `[5, channels]` of all batches, in staged units.
        row_count: The two numbers of a `RowCount`.
    """

    count_of_values: tf.Tensor
    mean: tf.Tensor
    std: tf.Tensor
    totals: tf.Tensor
    row_count: tf.Tensor


def moments(
    batch_totals: tf.Tensor, row_ids: tf.Tensor, features: Sequence[Feature], per_channel: bool
) -> Moments:
    """An analyzer that returns the count, the mean and the standard deviation over all batches.

    Args:
        batch_totals: The totals `[5, channels]` of one batch, for all `features` in a row.
        row_ids: The ids of the batch's rows.
        per_channel: If False, each feature's overall values are repeated for each of its channels.
    """
    width = batch_totals.shape[1]
    all_totals, row_count, found = tft.experimental.ptransform_analyzer(
        [batch_totals, row_ids],
        _AddUpBatches(features, per_channel),
        output_dtypes=[tf.float64] * 3,
        output_shapes=[[totals.NUM_ROWS, width], [2], [3, width]],
        name="moments",
    )
    count_of_values, mean, std = tf.unstack(found)
    return Moments(count_of_values, mean, std, all_totals, row_count)


def statistics_by_feature(
    channel_totals: np.ndarray, features: Sequence[Feature]
) -> dict[str, dict[str, Any]]:
    """Cuts the totals of all features in a row apart, and returns the statistics of each."""
    ends = np.cumsum([feature.num_channels for feature in features])
    parts = np.split(channel_totals, ends[:-1], axis=1)
    return {f.name: statistics_of(part, f) for f, part in zip(features, parts, strict=True)}


def statistics_table(statistics: Iterable[Mapping[str, Any]], per_channel: bool) -> np.ndarray:
    """Returns the rows count, min, max, mean and std, for the channels of several features.

    Args:
        statistics: Each feature's, as the manifest has them.
        per_channel: If False, a feature's overall values are repeated for each of its channels.
    """
    rows: dict[str, list[float]] = {key: [] for key in _WITHOUT_VALUES}
    for of_feature in statistics:
        for key, stand_in in _WITHOUT_VALUES.items():
            of_channels = of_feature["per_channel"][key]
            values = of_channels if per_channel else [of_feature[key]] * len(of_channels)
            rows[key] += [stand_in if value is None else value for value in values]
    return np.array(list(rows.values()), np.float64)


class _AddUpBatches(beam.PTransform):
    def __init__(self, features: Sequence[Feature], per_channel: bool) -> None:
        super().__init__()
        self._features = features
        self._per_channel = per_channel

    def expand(self, batches: beam.PCollection) -> Any:
        width = sum(feature.num_channels for feature in self._features)
        outputs = (
            batches
            | beam.CombineGlobally(_SumTotals(width))
            | beam.FlatMap(_tagged_outputs, self._features, self._per_channel).with_outputs(
                "totals", "row_count", "moments"
            )
        )
        return outputs["totals"], outputs["row_count"], outputs["moments"]


def _tagged_outputs(total: Any, features: Any, per_channel: bool) -> Iterable[Any]:
    all_totals, row_count = total
    with np.errstate(all="ignore"):  # a user's step may give NaN, which is reported later
        statistics = statistics_by_feature(all_totals, features)
    count, _, _, mean, std = statistics_table(statistics.values(), per_channel)
    yield beam.pvalue.TaggedOutput("totals", all_totals)
    yield beam.pvalue.TaggedOutput("row_count", np.array(row_count, np.float64))
    yield beam.pvalue.TaggedOutput("moments", np.stack([count, mean, std]))


_Sum = tuple[np.ndarray, RowCount]


class _SumTotals(beam.CombineFn):
    def __init__(self, width: int) -> None:
        self._width = width

    def create_accumulator(self) -> _Sum:
        return totals.empty(self._width), RowCount()

    def add_input(self, total: _Sum, batch: tuple[np.ndarray, np.ndarray]) -> _Sum:
        batch_totals, row_ids = batch
        return _add(total, (batch_totals, RowCount(len(row_ids), int(row_ids.sum()))))

    def merge_accumulators(self, sums: Iterable[_Sum]) -> _Sum:
        return functools.reduce(_add, sums)

    def extract_output(self, total: _Sum) -> Any:
        return total


def _add(first: _Sum, second: _Sum) -> _Sum:
    return totals.merge(first[0], second[0]), first[1].plus(second[1])


def totals_of_batch(
    feature: Feature,
    batch: Mapping[str, Any],
    has_feature: tf.Tensor | None = None,
    is_real: Any = None,
) -> tf.Tensor:
    """Returns the totals `[5, channels]` of one feature of a batch, without its padding.

    This is `totals.of_records` in TensorFlow, for when the analyzers are fed the records.

    Args:
        batch: The tensors by name, in their staged units.
        has_feature: bool `[records]`, False for the records to leave out.
        is_real: Bools that are False at the padding, if the feature does not declare its own.
    """
    rows, is_real = _rows_to_count(feature, batch, has_feature, is_real)
    # Reducing wide rows first, and their few channels last, keeps the kernels vectorized.
    width, channels = rows.shape[1:].num_elements(), feature.num_channels
    rows = tf.reshape(rows, [-1, width])
    is_real = None if is_real is None else tf.reshape(is_real, [-1, width])

    def by_channel(reduce: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        reduced = reduce(values, axis=0)
        if width > channels:
            reduced = reduce(tf.reshape(reduced, [-1, channels]), axis=0)
        return tf.cast(reduced, tf.float64)

    def fill_padding(values: tf.Tensor, fill: float) -> tf.Tensor:
        if is_real is None:
            return values
        return tf.where(is_real, values, tf.constant(fill, values.dtype))

    def subtract(values: tf.Tensor, of_channels: tf.Tensor) -> tf.Tensor:
        wide = tf.tile(of_channels, [width // channels]) if width > channels else of_channels
        return fill_padding(values - wide, 0.0)

    if is_real is None:
        count = tf.fill([channels], tf.cast(tf.size(rows, tf.int64) // channels, tf.float64))
    else:
        count = by_channel(tf.reduce_sum, tf.cast(is_real, tf.int32))
    low = by_channel(tf.reduce_min, fill_padding(rows, np.inf))
    high = by_channel(tf.reduce_max, fill_padding(rows, -np.inf))
    above_low = subtract(tf.cast(rows, tf.float64), low)
    mean_above_low = tf.math.divide_no_nan(by_channel(tf.reduce_sum, above_low), count)
    m2 = by_channel(tf.reduce_sum, tf.square(subtract(above_low, mean_above_low)))
    return tf.stack([low, high, count, mean_above_low, m2])


def _rows_to_count(
    feature: Feature, batch: Mapping[str, Any], has_feature: tf.Tensor | None, is_real: Any
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Drops the records and the steps that do not count.

    Returns:
        The remaining values as floats, and bools of the same shape that are False for the single
        values that do not count. Those bools are None if all values count.
    """
    is_float32 = feature.staged_dtype == "float32" and not feature.shift
    dtype = "float32" if is_float32 or scaling.is_narrow(feature, batch) else "float64"
    if feature.varies:
        steps = scaling.flattened(feature, batch)
        return scaling.shifted(feature, steps, dtype, tf), padding.real_values(feature, steps, tf)

    rows = scaling.shifted(feature, batch, dtype, tf) if feature.shift else batch[feature.name]
    real_steps, keep = padding.real_steps(feature, batch, tf), has_feature
    steps_are_values = real_steps is not None and len(feature.shape) == 1
    if is_real is None and (feature.nodata is not None or steps_are_values):
        is_real = padding.real_values(feature, batch, tf)
    if is_real is not None:
        is_real = tf.broadcast_to(is_real, tf.shape(rows))
    elif real_steps is not None:
        keep = real_steps if has_feature is None else real_steps & has_feature[:, None]
    if keep is not None:
        rows = tf.boolean_mask(rows, keep)
        is_real = None if is_real is None else tf.boolean_mask(is_real, keep)
    return tf.cast(rows, dtype), is_real
