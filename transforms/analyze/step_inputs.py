"""What a user's `preprocessing_fn` is given: the values that a reader would give unnormalized."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.step_paths import KEEPS_STEPS


class Inputs(dict[str, Any]):
    """Batched tensors by name, dequantized, with zero for padding and no-data."""

    def __init__(self, schema: Schema, staged: Mapping[str, Any]) -> None:
        self._features, self._staged = schema.transform_inputs, staged
        names = [*schema.analyzed, *schema.step_inputs]
        super().__init__({name: dequantized(self._features[name], staged) for name in names})

    def mask(self, name: str) -> Any:
        """bool, in the shape of the input `name`: False for padding and no-data."""
        feature, values = self._features[name], self._staged[name]
        batch = scaling.flattened(feature, self._staged) if feature.varies else self._staged
        real = padding.real_values(feature, batch, tf)
        real = tf.broadcast_to(True if real is None else real, tf.shape(batch[name]))
        real.set_shape(batch[name].shape)
        return values.with_flat_values(real) if feature.varies else real

    def without_padding(self, name: str, values: Any = None) -> tf.Tensor:
        """For an analyzer: [rows, channels], of the rows in which every channel is real.

        Args:
            values: In place of the input `name`, what has been computed from it, in its shape.
        """
        pair = (self[name] if values is None else values), self.mask(name)
        channels = self._features[name].num_channels
        rows, real = (tf.reshape(getattr(t, "flat_values", t), [-1, channels]) for t in pair)
        return tf.boolean_mask(rows, tf.reduce_all(real, 1))

    def with_padding_of(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """Declares that an output has the steps of the input `name`, and so its padding."""
        if values.shape[1:2] != self[name].shape[1:2]:
            raise ValueError(f"{values.shape} does not have the steps of {name}")
        return tf.identity(values, f"{KEEPS_STEPS}/{name.encode().hex()}/steps")


def dequantized(feature: Feature, staged: Mapping[str, Any]) -> Any:
    values = staged[feature.name]
    batch = scaling.flattened(feature, staged) if feature.varies else staged
    is_plain = not (feature.is_affine or feature.companions) and feature.nodata is None
    if feature.encoding == "raw" or not feature.analyzed or is_plain:
        result = scaling.read_back(feature, batch, tf)
    else:
        result = scaling.scaled(
            feature, batch, np.array(feature.scale), np.array(feature.offset), tf
        )
    return values.with_flat_values(result) if feature.varies else result


def tensor_spec(feature: Feature, name: str | None = None) -> Any:
    """Of a staged batch."""
    shape = [None, *feature.shape]
    if feature.varies:
        return tf.RaggedTensorSpec(shape, feature.staged_dtype, ragged_rank=1)
    return tf.TensorSpec(shape, feature.staged_dtype, name)
