"""Save a Keras 3 model behind its data set's serving module."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from beam_jobs.job import Job
from beam_jobs.serving.module import serving_module, with_features_required
from shardmill.format.features import Feature
from shardmill.reading.options import lacks_channel_axis
from shardmill.reading.selection import require_count
from shardmill.reading.tensors import with_max_frames
from shardmill.storage import PathLike, plain_path


def export(
    model: Any,
    data_set: PathLike,
    path: PathLike,
    *,
    job: type[Job] | None = None,
    view: str | None = None,
    features: Sequence[str] | None = None,
    channel_axis: bool = False,
    max_frames: int | None = None,
) -> None:
    """Writes a SavedModel whose `serve` and `serving_default` take a batch of raw input.

    Args:
        job, view: As for `serving_module`.
        features: What the model takes, where its inputs are not named after features. By default
            the scaled features, as `shardmill.load` gives them with `as_supervised`.
        channel_axis, max_frames: As they were given to `shardmill.load` in training.
    """
    if not isinstance(model, keras.Model) or keras.backend.backend() != "tensorflow":
        raise ValueError("export takes a Keras 3 model on the TensorFlow backend")
    if not model.built:
        raise ValueError("the model is not built: train it or call it first")
    if max_frames is not None:
        require_count("max_frames", max_frames)
    module = serving_module(data_set, job, view=view)
    names = _input_names(model, module.features, features)
    demanded = set(module.optional) & set(tf.nest.flatten(names))

    def serve(raw: Any) -> Any:
        values = with_features_required(module.serve(raw), demanded)
        values = _as_loaded(module.features, values, channel_axis, max_frames)
        return model(tf.nest.map_structure(lambda name: values[name], names), training=False)

    function = tf.function(serve)
    for spec in module.specs:
        function.get_concrete_function(spec)
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.track(module)
    archive.add_endpoint("serve", function)
    archive.write_out(plain_path(path), verbose=False)


def _input_names(model: Any, served: Mapping[str, Feature], chosen: Sequence[str] | None) -> Any:
    """The features' names, in the structure of the model's input."""
    if isinstance(model, keras.Sequential):
        declared = getattr(model, "inputs", [None])[0]
    else:
        declared = getattr(model, "input", None)
    own = [tensor.name for tensor in tf.nest.flatten(declared) if tensor is not None]
    if isinstance(declared, dict):
        chosen = list(declared)
    elif not chosen and own and (len(own) > 1 or own[0] in served):
        chosen = own
    chosen = [chosen] if isinstance(chosen, str) else chosen
    chosen = chosen or [name for name, feature in served.items() if feature.analyzed]
    unknown = [name for name in chosen if name not in served]
    if unknown or (own and len(own) != len(chosen)):
        raise ValueError(
            f"the model takes {', '.join(unknown or own)}, and serving gives {', '.join(served)}. "
            "Name the model's inputs after features, or pass features=."
        )
    if isinstance(declared, dict) or (not own and len(chosen) > 1):
        return {name: name for name in chosen}
    return tf.nest.pack_sequence_as(declared, list(chosen))


def _as_loaded(
    features: dict[str, Feature], values: dict[str, Any], channel_axis: bool, max_frames: int | None
) -> dict[str, Any]:
    """Applies the options of `shardmill.load` to a served batch, with the reader's own rules."""
    if max_frames:
        features, values = with_max_frames(features, values, max_frames)
    loaded = {name: values[name] for name in features}
    for name, feature in features.items():
        if channel_axis and lacks_channel_axis(feature):
            loaded[name] = tf.expand_dims(loaded[name], -1)
    return loaded
