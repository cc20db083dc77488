"""From a batch of serialized records to the tensors that `load` was asked for."""

import dataclasses
from typing import Any

import tensorflow as tf

from shardmill.format import scaling
from shardmill.format.features import Feature
from shardmill.reading import augmentation
from shardmill.reading.selection import Selection

_CHANNEL_AXES = ("channel", "band")


@dataclasses.dataclass(eq=False)
class BatchParser:
    """Checks `load`'s options against the features, and applies them to each batch."""

    selection: Selection
    features_given: bool
    as_supervised: bool
    one_hot: bool
    num_classes: int | None
    channel_axis: bool
    max_frames: int | None
    temporal_samples: int | None
    augment: bool

    def __post_init__(self) -> None:
        available = self.selection.features
        self._label = next((name for name, feature in available.items() if feature.label), None)
        self._returned = list(self.selection.wanted)
        if (self.as_supervised or self.one_hot) and not self._label:
            raise ValueError("as_supervised and one_hot need labels, and this split has none")
        if self.one_hot and not self.num_classes:
            raise ValueError("the manifest does not know the number of classes; pass num_classes=")
        if self.as_supervised and self._label:
            if not self.features_given:
                self._returned = [name for name in available if available[name].analyzed]
            self._returned = [*(n for n in self._returned if n != self._label), self._label]
        self._timed = {name: f for name, f in available.items() if f.axes[:1] == ("time",)}
        if self.temporal_samples and not self._timed:
            raise ValueError("temporal_samples needs a time axis, and no feature has one")
        if self.augment and not any({"y", "x"} & set(f.axes) for f in available.values()):
            raise ValueError("augment needs the axes y or x, and no feature has them")
        needed = list(self._returned)
        if self.temporal_samples or self.max_frames:
            needed += [f.length for f in self._timed.values() if f.length]
        if self.temporal_samples:
            # The draw must not depend on which features are asked for.
            needed += [name for name, f in self._timed.items() if f.mask]
            needed += [next(iter(self._timed))]
        self._features = self.selection.with_companions(needed)

    @property
    def is_random(self) -> bool:
        return bool(self.temporal_samples or self.augment)

    def __call__(self, records: tf.Tensor, seed: tf.Tensor | None = None) -> Any:
        features = self._features
        parsed = tf.io.parse_example(records, {name: _spec(f) for name, f in features.items()})
        batch = {name: _stored(feature, parsed[name]) for name, feature in features.items()}
        # Sampling and flips come before scaling, while there are fewer and smaller numbers.
        if self.max_frames:
            features, batch = _with_max_frames(features, batch, self.max_frames)
        if self.is_random:
            seeds = tf.unstack(tf.random.split(seed, 2))
        if self.temporal_samples:
            features, batch = augmentation.sample_time(
                features, batch, self.temporal_samples, seeds[0]
            )
        if self.augment:
            batch = augmentation.flip(features, batch, seeds[1])
        result = {name: self._finished(features[name], batch) for name in self._returned}
        for tensor in result.values():
            if isinstance(tensor, tf.Tensor):
                tensor.set_shape(records.shape.concatenate(tensor.shape[1:]))
        if not self.as_supervised or not self._label:
            return result
        label = result.pop(self._label)
        return (next(iter(result.values())) if len(result) == 1 else result), label

    def _finished(self, feature: Feature, batch: dict[str, Any]) -> Any:
        values = batch[feature.name]
        if feature.varies:
            flat = scaling.flattened(feature, batch)
            values = values.with_flat_values(scaling.read_back(feature, flat, tf))
        else:
            values = scaling.read_back(feature, batch, tf)
        if feature.label and self.one_hot and self.num_classes:
            return _hot(values, self.num_classes)
        has_channels = bool(feature.axes) and feature.axes[-1] in _CHANNEL_AXES
        if self.channel_axis and feature.analyzed and not has_channels:
            return tf.expand_dims(values, -1)
        return values


def _spec(feature: Feature) -> Any:
    if feature.encoding != "list":
        return tf.io.FixedLenFeature([], tf.string)
    if feature.varies:
        return tf.io.RaggedFeature(tf.as_dtype(feature.dtype), row_splits_dtype=tf.int64)
    return tf.io.FixedLenFeature(feature.shape, tf.as_dtype(feature.dtype))


def _stored(feature: Feature, parsed: Any) -> Any:
    if feature.encoding == "list":
        return parsed
    dtype = tf.as_dtype(feature.staged_dtype)
    shape = [-1, *feature.fixed_shape]
    step_bytes = feature.fixed_size * dtype.size
    if feature.varies:
        steps = tf.cast(tf.strings.length(parsed) // step_bytes, tf.int64)
        flat = tf.reshape(tf.io.decode_raw(tf.strings.reduce_join(parsed), dtype), shape)
        return tf.RaggedTensor.from_row_lengths(flat, steps, validate=False)
    if feature.encoding == "tensor":
        # The values end a serialized tensor. `parse_tensor` would need a loop over the batch.
        parsed = tf.strings.substr(parsed, -step_bytes, step_bytes)
    return tf.reshape(tf.io.decode_raw(parsed, dtype), shape)


def _with_max_frames(
    features: dict[str, Feature], batch: dict[str, Any], steps: int
) -> tuple[dict[str, Feature], dict[str, Any]]:
    features, batch = dict(features), dict(batch)
    for name, feature in features.items():
        if feature.varies and feature.axes[0] == "time":
            length = feature.length or f"{name}/length"
            batch[length] = tf.minimum(batch[name].row_lengths(), steps)
            shape = (steps, *feature.fixed_shape)
            batch[name] = batch[name].to_tensor(shape=[None, *shape])
            features[name] = dataclasses.replace(feature, shape=shape, length=length)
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
