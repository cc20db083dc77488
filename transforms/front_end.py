"""The type and the helpers that all front ends share.

A front end is a job's decoding, written again in TensorFlow operations so that it can be saved with
a model.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from shardmill.format.features import Feature
from transforms.analyze.saved_transform import tensor_spec

STRINGS = tf.TensorSpec([None], tf.string, name="raw")


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    """A job's decoding in TensorFlow operations, as `Job.front_end` returns it.

    Attributes:
        specs: The type specs that a batch of raw input may have. The first becomes the signature of
            an exported model.
        decode: Turns such a batch into features as the job stages them, with a batch axis. A
            feature whose length varies is a ragged tensor.
        optional: Float features that a raw input may lack, for which `decode` then gives NaN.
    """

    specs: Sequence[Any]
    decode: Callable[[Any], dict[str, Any]]
    optional: Sequence[str] = ()


def as_staged(features: Iterable[Feature]) -> FrontEnd:
    """Returns a front end that decodes nothing. It takes a dict of these features as staged."""
    specs = {feature.name: tensor_spec(feature, feature.name) for feature in features}

    def decode(batch: dict[str, Any]) -> dict[str, Any]:
        counts = tf.stack([tf.cast(tf.shape(values)[0], tf.int64) for values in batch.values()])
        with required(tf.reduce_all(counts == counts[0]), "the features differ in batch size"):
            return {name: tf.identity(values) for name, values in batch.items()}

    return FrontEnd([specs], decode)


def required(holds: tf.Tensor, fault: str, row: tf.Tensor | None = None) -> Any:
    """Returns a context whose operations run only after an assertion has passed.

        with required(lengths > 0, "the clip is empty"):
            clips = tf.identity(clips)

    Args:
        holds: The condition. With shape [batch], the error names the first input that fails. A
            scalar is about the whole batch, or about the input `row`.
        fault: The error's message, which follows the input's number, as in `input 3: ...`.
        row: The number of the input that a scalar condition is about.
    """
    if holds.shape.rank:
        # The extra element keeps `argmax` from failing on an empty batch.
        row = tf.argmax(tf.concat([~holds, [True]], 0))
    message = fault if row is None else tf.strings.join(["input ", tf.as_string(row), f": {fault}"])
    return tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(holds), [message])])


def all_in_row(holds: Any) -> tf.Tensor:
    """Reduces dense or ragged bools of shape [batch, ...] to [batch], true where all are true."""
    return tf.reduce_all(holds, list(range(1, holds.shape.rank)))
