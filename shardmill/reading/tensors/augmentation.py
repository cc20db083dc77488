"""Random steps of the time axis and random flips, alike for every feature of a record."""

from typing import Any

import tensorflow as tf

from shardmill.format import padding
from shardmill.format.features import Feature
from shardmill.reading.form import with_steps, with_time_axis


def sample_time(
    features: dict[str, Feature], batch: dict[str, Any], count: int, seed: tf.Tensor
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Draws `count` real steps without replacement, in order; padding fills up behind them."""
    timed = with_time_axis(features)
    dense = {
        name: batch[name].to_tensor() if f.varies else batch[name] for name, f in timed.items()
    }
    real = tf.reduce_any([_real_steps(f, batch, dense[name]) for name, f in timed.items()], axis=0)
    # Extra padding steps serve a count above the stored length.
    real = tf.pad(real, [[0, 0], [0, count]])
    steps = tf.shape(real)[1]
    luck = tf.where(real, tf.random.stateless_uniform(tf.shape(real), seed), -1.0)
    drawn = tf.math.top_k(luck, count, sorted=False).indices
    drawn = tf.sort(tf.where(tf.gather(real, drawn, batch_dims=1), drawn, steps))
    is_real = drawn < steps
    drawn = tf.where(is_real, drawn, 0)

    features, batch = dict(features), dict(batch)
    for name, feature in timed.items():
        features[name] = sampled = with_steps(feature, count, mask=None)
        length, shape = str(sampled.length), sampled.shape
        values = tf.ensure_shape(tf.gather(dense[name], drawn, batch_dims=1), [None, *shape])
        # Raw floats are zeroed when they are scaled.
        if (feature.encoding, feature.dtype) != ("raw", "float32"):
            fill = tf.constant(-1, values.dtype) if feature.label else tf.zeros([], values.dtype)
            values = tf.where(padding.along_steps(is_real, feature), values, fill)
        batch[name] = values
        batch[length] = tf.reduce_sum(tf.cast(is_real, tf.int64), axis=1)
    return features, batch


def _real_steps(feature: Feature, batch: dict[str, Any], dense: tf.Tensor) -> tf.Tensor:
    if feature.varies:
        return tf.sequence_mask(batch[feature.name].row_lengths(), tf.shape(dense)[1])
    real = padding.real_steps_after_scaling(feature, batch, tf)
    return tf.ones(tf.shape(dense)[:2], tf.bool) if real is None else real


def flip(features: dict[str, Feature], batch: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
    """Flips each record along `y` and along `x`, each with probability one half."""
    spatial = {name: f for name, f in features.items() if {"y", "x"} & set(f.axes)}
    batch = dict(batch)
    for name, feature in spatial.items():
        values = batch[name]
        count = values.nrows(tf.int32) if feature.varies else tf.shape(values)[0]
        # The same seed and shape give every feature the same coins.
        coins = tf.random.stateless_uniform([count, 2], seed) < 0.5
        for column, axis_name in enumerate(("y", "x")):
            if axis_name in feature.axes:
                values = _mirrored(values, 1 + feature.axes.index(axis_name), coins[:, column])
        batch[name] = values
    return batch


def _mirrored(values: Any, axis: int, chosen: tf.Tensor) -> Any:
    """Reverses a dense or ragged batch along `axis`, in the records where `chosen` is True."""
    mirrored = tf.reverse(values, [axis])
    if not isinstance(values, tf.RaggedTensor):
        return tf.raw_ops.Select(condition=chosen, x=mirrored, y=values)
    chosen_steps = tf.gather(chosen, values.value_rowids())
    steps = tf.raw_ops.Select(condition=chosen_steps, x=mirrored.flat_values, y=values.flat_values)
    return values.with_flat_values(steps)
