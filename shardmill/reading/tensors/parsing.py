"""From a batch of serialized records to the tensors that `load` was asked for."""

from typing import Any

import tensorflow as tf

from shardmill.format import scaling
from shardmill.format.features import Feature
from shardmill.format.index import lists_labels
from shardmill.reading.form import Form, with_steps, with_time_axis
from shardmill.reading.tensors import augmentation


def parse_batch(form: Form, records: tf.Tensor, seed: tf.Tensor | None = None) -> Any:
    features = form.features
    parsed = tf.io.parse_example(records, {name: _spec(f) for name, f in features.items()})
    batch = {name: _stored(feature, parsed[name]) for name, feature in features.items()}
    # Sampling and flips come before scaling, while there are fewer and smaller numbers.
    if form.max_frames:
        features, batch = with_max_frames(features, batch, form.max_frames)
    if form.is_random:
        seeds = tf.unstack(tf.random.split(seed, 2))
    if form.temporal_samples:
        features, batch = augmentation.sample_time(features, batch, form.temporal_samples, seeds[0])
    if form.augment:
        batch = augmentation.flip(features, batch, seeds[1])
    result = {name: _finished(form, features[name], batch) for name in form.returned}
    for tensor in result.values():
        if isinstance(tensor, tf.Tensor):
            tensor.set_shape(records.shape.concatenate(tensor.shape[1:]))
    return form.arranged(result)


def _finished(form: Form, feature: Feature, batch: dict[str, Any]) -> Any:
    values = batch[feature.name]
    if feature.varies:
        flat = scaling.flattened(feature, batch)
        values = values.with_flat_values(scaling.read_back(feature, flat, tf))
    else:
        values = scaling.read_back(feature, batch, tf)
    if feature.label and (table := form.selection.classes) is not None:
        values = tf.gather(table, values % len(table))
        if feature.varies and lists_labels(feature):
            values = tf.ragged.boolean_mask(values, values >= 0)
    if feature.label and form.one_hot and form.num_classes:
        return _hot(values, form.num_classes)
    return tf.expand_dims(values, -1) if form.adds_channel_axis(feature) else values


def _spec(feature: Feature) -> Any:
    if feature.encoding != "list":
        return tf.io.FixedLenFeature([], tf.string)
    if feature.varies:
        return tf.io.RaggedFeature(tf.as_dtype(feature.dtype), row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(feature.shape, tf.as_dtype(feature.dtype))


def _stored(feature: Feature, parsed: Any) -> Any:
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
        # The values end a serialized tensor. `parse_tensor` would need a loop over the batch.
        parsed = tf.strings.substr(parsed, -step_bytes, step_bytes)
    return tf.cast(tf.reshape(tf.io.decode_raw(parsed, dtype), shape), feature.staged_dtype)


def with_max_frames(
    features: dict[str, Feature], batch: dict[str, Any], steps: int
) -> tuple[dict[str, Feature], dict[str, Any]]:
    """Cuts or pads each time axis of varying length to `steps`, and updates its length feature."""
    features, batch = dict(features), dict(batch)
    for name, feature in with_time_axis(features).items():
        if feature.varies:
            features[name] = cut = with_steps(feature, steps)
            batch[str(cut.length)] = tf.minimum(batch[name].row_lengths(), steps)
            batch[name] = batch[name].to_tensor(shape=[None, *cut.shape])
    return features, batch


def _hot(labels: Any, num_classes: int) -> tf.Tensor:
    """One-hot for each label (all zero for -1), or multi-hot for a ragged list of them."""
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
