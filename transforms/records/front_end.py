"""Parses serialized Examples in TensorFlow operations, for serving."""

from typing import Any

import tensorflow as tf

from schemas.dataset import Schema
from shardmill.format.features import Feature
from transforms.front_end import STRINGS, FrontEnd, required


def example_front_end(schema: Schema) -> FrontEnd:
    """Returns the front end for a schema. An Example may lack its label, its id and its group."""
    features = {name: f for name, f in schema.features("train").items() if not f.label}
    optional = (schema.id_feature, schema.group_feature)

    def decode(raw: tf.Tensor) -> dict[str, Any]:
        specs = {name: _spec(feature, name in optional) for name, feature in features.items()}
        parsed = tf.io.parse_example(raw, specs)
        return {name: _in_steps(feature, parsed[name]) for name, feature in features.items()}

    return FrontEnd([STRINGS], decode)


def _spec(feature: Feature, is_optional: bool) -> Any:
    dtype = tf.as_dtype(feature.dtype)
    if feature.varies:
        return tf.io.RaggedFeature(dtype, row_splits_dtype=tf.int64)
    blank = "" if feature.dtype == "string" else 0
    return tf.io.FixedLenFeature(feature.shape, dtype, blank if is_optional else None)


def _in_steps(feature: Feature, values: Any) -> Any:
    """Cuts the flat lists of a feature with a shape such as `(None, 16)` into their steps."""
    if not feature.varies or not feature.fixed_shape:
        return values
    counts, size = values.row_lengths(), feature.fixed_size
    with required(counts % size == 0, f"the length of {feature.name} is no multiple of {size}"):
        steps = tf.reshape(values.flat_values, [-1, *feature.fixed_shape])
    return tf.RaggedTensor.from_row_lengths(steps, counts // size)
