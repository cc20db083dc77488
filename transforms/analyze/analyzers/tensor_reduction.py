"""A reduction in TensorFlow, for when the analyzers are fed the records."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.format import padding, scaling
from shardmill.format.features import Feature


def reduced(
    feature: Feature, batch: dict[str, Any], present: tf.Tensor | None, real: Any = None
) -> list[tf.Tensor]:
    """One batch's min, max, count, mean above the min, and M2 for each channel, without padding.

    `real` says which single values count, where the feature itself does not.
    """
    is_float32 = feature.staged_dtype == "float32" and not feature.shift
    dtype = "float32" if is_float32 or scaling.is_narrow(feature, batch) else "float64"
    if feature.varies:
        flat = scaling.flattened(feature, batch)
        rows, real = (
            scaling.shifted(feature, flat, dtype, tf),
            padding.real_values(feature, flat, tf),
        )
    else:
        rows = scaling.shifted(feature, batch, dtype, tf) if feature.shift else batch[feature.name]
        steps = padding.real_steps(feature, batch, tf)
        if real is not None:
            real, keep = tf.broadcast_to(real, tf.shape(rows)), present
        elif feature.nodata is not None or (steps is not None and len(feature.shape) == 1):
            real = tf.broadcast_to(padding.real_values(feature, batch, tf), tf.shape(rows))
            keep = present
        elif steps is None or present is None:
            keep = present if steps is None else steps
        else:
            keep = steps & present[:, None]
        if keep is not None:
            rows = tf.boolean_mask(rows, keep)
            real = None if real is None else tf.boolean_mask(real, keep)
        rows = tf.cast(rows, dtype)

    # Reducing wide rows first, and their few channels last, keeps the kernels vectorized.
    width, channels = rows.shape[1:].num_elements(), feature.num_channels
    rows = tf.reshape(rows, [-1, width])
    real = None if real is None else tf.reshape(real, [-1, width])

    def reduce(operation: Callable[..., tf.Tensor], values: tf.Tensor) -> tf.Tensor:
        narrow = operation(values, axis=0)
        if width > channels:
            narrow = operation(tf.reshape(narrow, [-1, channels]), axis=0)
        return tf.cast(narrow, tf.float64)

    def masked(values: tf.Tensor, fill: float) -> tf.Tensor:
        return values if real is None else tf.where(real, values, tf.constant(fill, values.dtype))

    def minus(values: tf.Tensor, per_channel: tf.Tensor) -> tf.Tensor:
        wide = tf.tile(per_channel, [width // channels]) if width > channels else per_channel
        return masked(values - wide, 0.0)

    if real is None:
        count = tf.fill([channels], tf.cast(tf.size(rows, tf.int64) // channels, tf.float64))
    else:
        count = reduce(tf.reduce_sum, tf.cast(real, tf.int32))
    low = reduce(tf.reduce_min, masked(rows, np.inf))
    high = reduce(tf.reduce_max, masked(rows, -np.inf))
    above = minus(tf.cast(rows, tf.float64), low)
    mean = tf.math.divide_no_nan(reduce(tf.reduce_sum, above), count)
    return [low, high, count, mean, reduce(tf.reduce_sum, tf.square(minus(above, mean)))]
