"""Decodes a batch of serialized records into the tensors that `load` returns.

The stored tensors are parsed, then cut, sampled, cropped and flipped as the options ask, and last
they are scaled. The module `arrays` takes the same steps in NumPy.
"""

from typing import Any

import tensorflow as tf

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from shardmill.format.index import lists_labels
from shardmill.reading.options import (
    ExampleOptions,
    marking_padding,
    with_fixed_steps,
    with_time_axis,
)


def parse_batch(options: ExampleOptions, records: tf.Tensor, seed: tf.Tensor | None = None) -> Any:
    """Returns a batch as a dict of tensors, or as `(inputs, label)`.

    Args:
        options: The reader's options.
        records: The serialized records, as a string tensor [records].
        seed: An int64 tensor [2] for the random draws. It is needed only if the options are
            random.
    """
    features = options.features
    parsed = tf.io.parse_example(records, {name: _parsing_spec(f) for name, f in features.items()})
    batch = {name: _decode_stored(feature, parsed[name]) for name, feature in features.items()}
    # Sampling and flipping come before scaling, while the values still have their small dtypes.
    if options.max_frames:
        features, batch = with_max_frames(features, batch, options.max_frames)
    if options.is_random:
        seeds = tf.unstack(tf.random.split(seed, 2))
    if count := options.temporal_samples:
        features, batch = sample_time(features, batch, options.timelines, count, seeds[0])
    if count := options.temporal_crop:
        features, batch = crop_time(features, batch, options.timelines, count, seeds[0])
    if options.augment:
        batch = flip(features, batch, seeds[1])
    result = {name: _finish_feature(options, features[name], batch) for name in options.returned}
    for tensor in result.values():
        if isinstance(tensor, tf.Tensor):
            tensor.set_shape(records.shape.concatenate(tensor.shape[1:]))
    return options.arrange(result)


def _finish_feature(options: ExampleOptions, feature: Feature, batch: dict[str, Any]) -> Any:
    """Scales one feature, and applies the options `classes`, `one_hot` and `channel_axis`."""
    values = batch[feature.name]
    if feature.varies:
        flat = scaling.flattened(feature, batch)
        values = values.with_flat_values(scaling.read_back(feature, flat, tf))
    else:
        values = scaling.read_back(feature, batch, tf)
    if feature.label and (table := options.selection.classes) is not None:
        values = tf.gather(table, values % len(table))
        if feature.varies and lists_labels(feature):
            values = tf.ragged.boolean_mask(values, values >= 0)
    if feature.label and options.one_hot and options.num_classes:
        return _one_hot(values, options.num_classes)
    return tf.expand_dims(values, -1) if options.adds_channel_axis(feature) else values


def _parsing_spec(feature: Feature) -> Any:
    if feature.encoding != "list":
        return tf.io.FixedLenFeature([], tf.string)
    if feature.varies:
        return tf.io.RaggedFeature(tf.as_dtype(feature.dtype), row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(feature.shape, tf.as_dtype(feature.dtype))


def _decode_stored(feature: Feature, parsed: Any) -> Any:
    """Returns a parsed feature in its stored dtype and shape. It is ragged if its length varies."""
    if feature.encoding == "list" and feature.varies and feature.fixed_shape:
        # The list is flat, and holds the values of one step after those of another.
        flat = tf.reshape(parsed.flat_values, [-1, *feature.fixed_shape])
        row_splits = parsed.row_splits // feature.fixed_size
        return tf.RaggedTensor.from_row_splits(flat, row_splits, validate=False)
    if feature.encoding == "list":
        return parsed
    dtype = tf.as_dtype("float16" if feature.encoding == "float16" else feature.staged_dtype)
    shape = [-1, *feature.fixed_shape]
    step_bytes = feature.fixed_size * dtype.size
    if feature.varies:
        steps = tf.cast(tf.strings.length(parsed) // step_bytes, tf.int64)
        flat = tf.reshape(tf.io.decode_raw(tf.strings.reduce_join(parsed), dtype), shape)
        flat = tf.cast(flat, feature.staged_dtype)
        return tf.RaggedTensor.from_row_lengths(flat, steps, validate=False)
    if feature.encoding == "tensor":
        # The values are the last bytes of a serialized tensor. Cutting them out works on a whole
        # batch, whereas `tf.io.parse_tensor` would need a loop over the records.
        parsed = tf.strings.substr(parsed, -step_bytes, step_bytes)
    return tf.cast(tf.reshape(tf.io.decode_raw(parsed, dtype), shape), feature.staged_dtype)


def with_max_frames(
    features: dict[str, Feature], batch: dict[str, Any], steps: int
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Cuts or pads each time axis of varying length to `steps`, and updates its length feature.

    Returns the features with their new shapes, and the new batch.
    """
    features, batch = dict(features), dict(batch)
    for name, feature in with_time_axis(features).items():
        if feature.varies:
            features[name] = cut = with_fixed_steps(feature, steps)
            batch[str(cut.length)] = tf.minimum(batch[name].row_lengths(), steps)
            batch[name] = batch[name].to_tensor(shape=[None, *cut.shape])
    return features, batch


def _one_hot(labels: Any, num_classes: int) -> tf.Tensor:
    """Returns float32 one-hot vectors [..., num_classes], which are all zero for the label -1.

    A ragged tensor of labels gives multi-hot vectors [records, num_classes].
    """
    ragged = isinstance(labels, tf.RaggedTensor)
    largest = tf.reduce_max(labels.flat_values if ragged else labels)
    message = ["a label is too large for", num_classes, "classes:", largest]
    with tf.control_dependencies([tf.debugging.Assert(largest < num_classes, message)]):
        if not ragged:
            return tf.one_hot(labels, num_classes)
        places = tf.stack([labels.value_rowids(), labels.flat_values], axis=1)
        ones = tf.ones_like(labels.flat_values, tf.float32)
        counts = tf.scatter_nd(places, ones, [labels.nrows(), num_classes])
        return tf.ensure_shape(tf.minimum(counts, 1.0), [None, num_classes])


def sample_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    count: int,
    seed: tf.Tensor,
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Draws `count` different real steps of each record, and keeps them in their order.

    Features that have the same real steps get the same draw, and a record with too few steps is
    padded at the end. Returns the features with their new shapes, and the new batch.
    """
    reals = [_real_in_any(features, batch, names, count) for names in timelines]
    scores = _step_scores(reals, seed)
    chosen = []
    for real in reals:
        own_scores = tf.where(real, scores[:, : tf.shape(real)[1]], -1.0)
        drawn = tf.math.top_k(own_scores, count, sorted=False).indices
        chosen.append(_real_ones_first(drawn, real))
    return _take_steps(features, batch, timelines, chosen, count)


def _step_scores(reals: list[tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
    """Returns uniform float32 scores [records, steps], for as many steps as any timeline has.

    The first timeline is always decoded. The scores of further steps are drawn one step after the
    other, so that no score depends on which of the other timelines are read.
    """
    scores = tf.random.stateless_uniform(tf.shape(reals[0]), seed)
    if len(reals) == 1:
        return scores
    records, steps = tf.unstack(tf.shape(scores))
    longest = tf.reduce_max([tf.shape(real)[1] for real in reals])
    further = tf.random.stateless_uniform([longest - steps, records], tf.random.fold_in(seed, 1))
    return tf.concat([scores, tf.transpose(further)], axis=1)


def crop_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    count: int,
    seed: tf.Tensor,
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Takes `count` consecutive real steps of each record, from a uniformly random start.

    All features of a record are cropped at the same relative place, and a record with too few steps
    is padded at the end. Returns the features with their new shapes, and the new batch.
    """
    chosen = []
    for names in timelines:
        real = _real_in_any(features, batch, marking_padding(features, names), count)
        # The same seed and shape give the same draws, so all timelines get the same places.
        places = tf.random.stateless_uniform(tf.shape(real)[:1], seed, dtype=tf.float64)
        real_so_far = tf.cumsum(tf.cast(real, tf.int32), axis=1)
        num_starts = tf.maximum(real_so_far[:, -1] - count, 0) + 1
        starts = tf.cast(places * tf.cast(num_starts, tf.float64), tf.int32)
        # This finds the index of each wanted real step, or the end if the record has too few.
        steps = tf.searchsorted(real_so_far, starts[:, None] + tf.range(count), side="right")
        chosen.append(tf.where(steps < tf.shape(real)[1], steps, -1))
    return _take_steps(features, batch, timelines, chosen, count)


def _real_ones_first(drawn: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Sorts the indices `drawn` [records, count], with -1 at the end for each step of padding."""
    end = tf.shape(real)[1]
    drawn = tf.sort(tf.where(tf.gather(real, drawn, batch_dims=1), drawn, end))
    return tf.where(drawn < end, drawn, -1)


def _take_steps(
    features: dict[str, Feature],
    batch: dict[str, Any],
    timelines: list[list[str]],
    chosen: list[tf.Tensor],
    count: int,
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Keeps the chosen steps of each timeline, and updates the length features.

    Args:
        chosen: For each timeline, the indices of the steps as int32 [records, count]. The index -1
            stands for padding.
    """
    features, batch = dict(features), dict(batch)
    for names, steps in zip(timelines, chosen):
        is_real, steps = steps >= 0, tf.maximum(steps, 0)
        for name in names:
            values = batch[name]
            if features[name].varies:
                # Padding reads the step 0, which must exist even if all records are empty.
                values = values.to_tensor(shape=tf.maximum(values.bounding_shape(), 1))
            features[name] = feature = with_fixed_steps(features[name], count, mask=None)
            values = tf.ensure_shape(tf.gather(values, steps, batch_dims=1), [None, *feature.shape])
            # The padding of raw floats is set to zero later, when they are scaled.
            if (feature.encoding, feature.dtype) != ("raw", "float32"):
                dtype = values.dtype
                fill = tf.constant(-1, dtype) if feature.label else tf.zeros([], dtype)
                values = tf.where(padding.along_steps(is_real, feature), values, fill)
            batch[name] = values
            batch[str(feature.length)] = tf.reduce_sum(tf.cast(is_real, tf.int64), axis=1)
    return features, batch


def _real_in_any(
    features: dict[str, Feature], batch: dict[str, Any], names: list[str], count: int
) -> tf.Tensor:
    """Returns bools [records, steps + count] for the steps that are real in any of these features.

    The `count` extra steps are padding. They let `top_k` choose more steps than are stored.
    """
    real = tf.reduce_any([_real_steps(features[name], batch) for name in names], axis=0)
    return tf.pad(real, [[0, 0], [0, count]])


def _real_steps(feature: Feature, batch: dict[str, Any]) -> tf.Tensor:
    """Returns a bool tensor [records, steps], which is False for padding."""
    if feature.varies:
        return tf.sequence_mask(batch[feature.name].row_lengths())
    real = padding.real_steps_after_scaling(feature, batch, tf)
    return tf.ones(tf.shape(batch[feature.name])[:2], tf.bool) if real is None else real


def flip(features: dict[str, Feature], batch: dict[str, Any], seed: tf.Tensor) -> dict[str, Any]:
    """Flips each record along `y` and along `x`, each with probability one half."""
    spatial = {name: f for name, f in features.items() if {"y", "x"} & set(f.axes)}
    batch = dict(batch)
    for name, feature in spatial.items():
        values = batch[name]
        count = values.nrows(tf.int32) if feature.varies else tf.shape(values)[0]
        # The same seed and shape give the same draws, so all features of a record flip together.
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
