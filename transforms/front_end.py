"""What the front ends share. A front end is a job's decoding in TensorFlow operations."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from shardmill.format.features import Feature
from transforms.analyze.step_inputs import tensor_spec

STRINGS = tf.TensorSpec([None], tf.string, name="raw")


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    """
    Attributes:
        specs: The forms that a batch of raw input may have. The first is an export's signature.
        decode: From such a batch to features as the job stages them, ragged where a length varies.
        optional: Float features that a raw input may lack, for which `decode` then gives NaN.
    """

    specs: Sequence[Any]
    decode: Callable[[Any], dict[str, Any]]
    optional: Sequence[str] = ()


def as_staged(features: Iterable[Feature]) -> FrontEnd:
    """Takes a dict of these features, decoded already."""
    specs = {feature.name: tensor_spec(feature, feature.name) for feature in features}

    def decode(batch: dict[str, Any]) -> dict[str, Any]:
        counts = tf.stack([tf.cast(tf.shape(values)[0], tf.int64) for values in batch.values()])
        with required(tf.reduce_all(counts == counts[0]), "the features differ in batch size"):
            return {name: tf.identity(values) for name, values in batch.items()}

    return FrontEnd([specs], decode)


def required(holds: tf.Tensor, fault: str, row: tf.Tensor | None = None) -> Any:
    """A context whose operations wait for an assertion.

    Args:
        holds: A bool for each input, or a single one: for the batch, or for the input `row`.
    """
    if holds.shape.rank:
        row = tf.argmax(tf.concat([~holds, [True]], 0))
    message = fault if row is None else tf.strings.join(["input ", tf.as_string(row), f": {fault}"])
    return tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(holds), [message])])


def all_in_row(holds: Any) -> tf.Tensor:
    """[batch] from dense or ragged bools [batch, ...]."""
    return tf.reduce_all(holds, list(range(1, holds.shape.rank)))
