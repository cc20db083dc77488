"""Turns a batch of sequences into a view's staged features with TensorFlow, for serving."""

from typing import Any

import tensorflow as tf

from schemas.frames import own_length
from transforms.frames.front_end import ViewPooler
from transforms.front_end import FrontEnd, all_in_row, required
from transforms.sequences.layout import Layout


def for_sequences(layout: Layout, pooler: ViewPooler) -> FrontEnd:
    """Returns a front end for a dict of dense or ragged [batch, frames, size], by feature.

    If there is one feature, it also takes that feature's tensor alone.
    """
    dense, ragged = {}, {}
    for name, size in layout.sizes.items():
        dtype = "float32" if layout.dtypes[name] == "float16" else layout.dtypes[name]
        dense[name] = tf.TensorSpec([None, None, size], dtype, name)
        ragged[name] = tf.RaggedTensorSpec([None, None, size], dtype, ragged_rank=1)
    specs: list[Any] = [dense, ragged]
    if len(layout.sizes) == 1:
        # A loaded model tries the specs in order, and fails if it holds a dict to a ragged spec.
        specs = [*dense.values(), *specs, *ragged.values()]

    def decode(batch: Any) -> dict[str, Any]:
        given = batch if isinstance(batch, dict) else dict.fromkeys(layout.sizes, batch)
        frames = _checked({name: given[name] for name in layout.sizes})
        features = pooler(frames)
        if pooler.view == "frames":
            for name, values in frames.items():
                features[name] = tf.cast(values, tf.float32) if values.dtype.is_floating else values
            for name in list(frames)[1:]:
                features[own_length(name)] = frames[name].row_lengths()
        return features

    return FrontEnd(specs, decode)


def _checked(batch: dict[str, Any]) -> dict[str, Any]:
    """Returns each feature as a ragged tensor, with assertions against bad records."""
    frames = {
        name: own if isinstance(own, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(own)
        for name, own in batch.items()
    }
    count = next(iter(frames.values())).nrows()
    for name, own in frames.items():
        with (
            required(own.nrows() == count, "the features differ in batch size"),
            required(own.row_lengths() > 0, f"the sequence has no frames of {name}"),
        ):
            own = own.with_flat_values(tf.identity(own.flat_values))
        if own.dtype.is_floating:
            with required(all_in_row(tf.math.is_finite(own)), f"{name} is not finite"):
                own = own.with_flat_values(tf.identity(own.flat_values))
        frames[name] = own
    return frames
