"""The tf.Transform `preprocessing_fn` that every job shares: analyze, dequantize, normalize.

Each analyzer costs start-up time, so all features' channels are joined into one row, three
analyzers run over it, and the overall statistics are derived from the channels'. The scaling is
built from those, because `tft.scale_by_min_max` and its kin turn into a sigmoid, without a word,
where a feature is constant.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling
from transforms.analyze.tensorflow_import import import_tft

tft = import_tft()

# Only the analysis gives this input: [records, analyzed features], 0 where a split lacks one.
PRESENT = "present_features"
# This output is the table of all statistics, serialized, for a row of PRESENT that holds REQUEST.
# tf.Transform returns only the outputs whose inputs it is given, so users never see it.
TABLE = "figures"  # its name in the transforms that have been saved
REQUEST = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Preprocessing:
    """Called as a `preprocessing_fn`.

    Attributes:
        own_fn: The job's step, which comes first.
        given: [len(statistics.NAMES), channels] from another run, to use in place of the analyzers.
    """

    schema: Schema
    settings: Scaling
    own_fn: Callable[[dict[str, Any]], dict[str, Any]] | None = None
    given: np.ndarray | None = None

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        features = self.schema.analyzed
        if not features:
            return _on_request(tf.zeros([12, 0], tf.float64), inputs)
        batch = dict(inputs)
        if self.own_fn:
            batch |= _checked(self.own_fn({name: batch[name] for name in features}), features)

        owners = np.repeat(np.arange(len(features)), [f.num_channels for f in features.values()])
        scale, offset = (
            np.concatenate(
                [np.broadcast_to(getattr(f, key), f.num_channels) for f in features.values()]
            )
            for key in ("scale", "offset")
        )
        if self.given is None:
            channels = _analyzed(self.schema, batch, scale, offset)
        else:
            channels = tf.unstack(tf.constant(self.given))
        overall = _overall(channels, owners)
        factor, shift = _normalization(
            channels if self.settings.per_channel else overall, self.settings
        )
        table = tf.stack([*channels, *overall, factor, shift])

        sizes = np.bincount(owners)
        scales, offsets = tf.split(factor * scale, sizes), tf.split(factor * offset + shift, sizes)
        return _on_request(table, inputs) | {
            name: self._transformed(feature, batch, scales[index], offsets[index])
            for index, (name, feature) in enumerate(features.items())
        }

    def _transformed(self, feature: Feature, batch: dict[str, Any], scale: Any, offset: Any) -> Any:
        values = batch[feature.name]
        plain = feature.staged_dtype == "float32" and not feature.is_affine
        if plain and self.settings.normalize == "none" and not feature.companions:
            return tf.identity(values)
        if not feature.varies:
            return scaling.scaled(feature, batch, scale, offset, tf)
        flat = {feature.name: values.flat_values}
        return values.with_flat_values(scaling.scaled(feature, flat, scale, offset, tf))


def _on_request(table: tf.Tensor, inputs: Mapping[str, Any]) -> dict[str, Any]:
    asked = tf.cast(inputs[PRESENT][:, 0] == REQUEST, tf.int32)
    return {TABLE: tf.gather(tf.stack(["", tf.io.serialize_tensor(table)]), asked)}


def _checked(outputs: dict[str, Any], features: Mapping[str, Feature]) -> dict[str, Any]:
    for name, tensor in outputs.items():
        feature = features.get(name)
        if feature is None or feature.encoding == "raw":
            raise ValueError(f"preprocessing_fn gives {name!r}, which is no analyzed float feature")
        if tensor.dtype != tf.float32 or not tensor.shape[1:].is_compatible_with(feature.shape):
            raise ValueError(f"preprocessing_fn must keep {name!r} float32 {list(feature.shape)}")
    return outputs


def _analyzed(
    schema: Schema, batch: dict[str, Any], scale: np.ndarray, offset: np.ndarray
) -> list[tf.Tensor]:
    """`statistics.NAMES` for each channel, dequantized."""
    per_feature = []
    for index, (name, feature) in enumerate(schema.analyzed.items()):
        everywhere = all(name in group for group in schema.groups.values())
        present = None if everywhere else batch[PRESENT][:, index] != 0
        per_feature.append(_reduced(feature, batch, present))
    lows, highs, *totals = (tf.concat(parts, 0)[None] for parts in zip(*per_feature, strict=True))
    low = tft.min(lows, reduce_instance_dims=False)
    high = tft.max(highs, reduce_instance_dims=False)
    count, total, squares = tf.split(tft.sum(tf.concat(totals, 1), reduce_instance_dims=False), 3)
    # Sums of float32 values and their squares, taken in float64, leave the spread more exact
    # than the values themselves are.
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - mean * mean, 0)
    constant = low == high
    mean = tf.where(constant, low, mean)
    std = tf.where(constant, tf.zeros_like(mean), tf.sqrt(variance))
    low, high = tf.where(scale < 0, high, low), tf.where(scale < 0, low, high)
    return [count, *(x * scale + offset for x in (low, high, mean)), std * np.abs(scale)]


def _reduced(feature: Feature, batch: dict[str, Any], present: tf.Tensor | None) -> list[tf.Tensor]:
    """One batch's min, max, count, sum and sum of squares for each channel, without padding."""
    real = None  # which single values count
    if feature.varies:
        rows = tf.cast(batch[feature.name].flat_values, tf.float32)
        if feature.nodata is not None:
            real = rows != feature.nodata
    else:
        rows = (
            scaling.shifted(feature, batch, "float32", tf) if feature.shift else batch[feature.name]
        )
        steps = padding.real_steps(feature, batch, tf)
        if feature.nodata is not None or (steps is not None and len(feature.shape) == 1):
            real = tf.broadcast_to(padding.real_values(feature, batch, tf), tf.shape(rows))
            keep = present
        elif steps is None or present is None:
            keep = present if steps is None else steps
        else:
            keep = steps & present[:, None]
        if keep is not None:
            rows = tf.boolean_mask(rows, keep)
            real = None if real is None else tf.boolean_mask(real, keep)
        rows = tf.cast(rows, tf.float32)

    # Reducing wide rows first, and their few channels last, keeps the kernels vectorized.
    width = rows.shape[1:].num_elements()

    def reduce(operation: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        wide = operation(tf.reshape(values, [-1, width]), axis=0)
        narrow = operation(tf.reshape(wide, [-1, feature.num_channels]), axis=0)
        return tf.cast(narrow, tf.float64)

    def masked(fill: float) -> tf.Tensor:
        return rows if real is None else tf.where(real, rows, fill)

    if real is None:
        each = tf.size(rows, tf.int64) // feature.num_channels
        count = tf.fill([feature.num_channels], tf.cast(each, tf.float64))
    else:
        count = reduce(tf.reduce_sum, tf.cast(real, tf.int32))
    exact = tf.cast(masked(0.0), tf.float64)
    low, high = reduce(tf.reduce_min, masked(np.inf)), reduce(tf.reduce_max, masked(-np.inf))
    return [low, high, count, reduce(tf.reduce_sum, exact), reduce(tf.reduce_sum, exact * exact)]


def _overall(channels: list[tf.Tensor], owners: np.ndarray) -> list[tf.Tensor]:
    """The same statistics over whole features, repeated for each of a feature's channels."""
    count, low, high, mean, std = channels

    def over(operation: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        return tf.gather(operation(values, owners), owners)

    total = over(tf.math.segment_sum, count)
    share = tf.math.divide_no_nan(count, total)
    low, high = over(tf.math.segment_min, low), over(tf.math.segment_max, high)
    middle = over(tf.math.segment_sum, share * mean)
    spread = tf.sqrt(over(tf.math.segment_sum, share * (std**2 + (mean - middle) ** 2)))
    constant = low == high
    spread = tf.where(constant, tf.zeros_like(spread), spread)
    return [total, low, high, tf.where(constant, low, middle), spread]


def _normalization(statistics: list[tf.Tensor], settings: Scaling) -> tuple[tf.Tensor, tf.Tensor]:
    """The factor and shift that normalize a dequantized value.

    A constant is moved to the middle and not stretched, so the scaling can always be undone. With
    no values to go by, nothing changes.
    """
    count, low, high, mean, std = statistics
    one, zero = tf.ones_like(count), tf.zeros_like(count)
    if settings.normalize == "none":
        return one, zero
    if settings.normalize == "minmax":
        start, end = settings.range
        factor = tf.where(high > low, (end - start) / (high - low), one)
        shift = tf.where(high > low, start - low * factor, (start + end) / 2 - low)
    else:
        factor = tf.where(std > 0, 1 / std, one)
        shift = -mean * factor
    return factor, tf.where(count > 0, shift, zero)
