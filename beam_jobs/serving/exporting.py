"""Saves a Keras 3 model together with the decoding and the transform of its data set."""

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
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Writes a SavedModel that takes a batch of raw input and returns the model's predictions.

    The SavedModel offers `serve` and the signature `serving_default`, and needs only TensorFlow.

        model = keras.Sequential([keras.Input((20, 60), name="acc"), keras.layers.GRU(6)])
        beam_jobs.export(model, "out/demo/har", "out/model")
        line = ",".join(["0.5"] * 2400)
        predictions = tf.saved_model.load("out/model").serve(tf.constant([line]))

    Args:
        model: A built Keras 3 model on the TensorFlow backend.
        data_set: The folder or URL of the data set that the model was trained on.
        path: The folder to write the SavedModel to.
        job: The class of the job that wrote the data set, if that job is your own.
        view: The view of a `yt8m` or `sequences` data set, as for `serving_module`.
        features: The features that the model takes, in order. They are not needed if the model's
            inputs are named after features. The default is the scaled features, which
            `shardmill.load` gives with `as_supervised`.
        channel_axis: The value that `shardmill.load` was given in training.
        max_frames: The value that `shardmill.load` was given in training.
        storage_options: The arguments of the client of the data set's store, as in
            `shardmill.load`.

    Raises:
        ValueError: The model is not built, or takes features that serving does not give.
    """
    if not isinstance(model, keras.Model) or keras.backend.backend() != "tensorflow":
        raise ValueError("export takes a Keras 3 model on the TensorFlow backend.")
    if not model.built:
        raise ValueError("The model is not built. Train it or call it before you export it.")
    if max_frames is not None:
        require_count("max_frames", max_frames)
    module = serving_module(data_set, job, view=view, storage_options=storage_options)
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
    """Returns the names of the features to feed the model, in the structure of its input.

    The keys of a dict of inputs decide first, then `chosen`, and then the names of the model's
    inputs. If none of those gives names, the model gets the analyzed features.
    """
    if isinstance(model, keras.Sequential):
        declared = getattr(model, "inputs", [None])[0]
    else:
        declared = getattr(model, "input", None)
    input_names = [tensor.name for tensor in tf.nest.flatten(declared) if tensor is not None]
    if isinstance(declared, dict):
        chosen = list(declared)
    elif not chosen and input_names and (len(input_names) > 1 or input_names[0] in served):
        chosen = input_names
    chosen = [chosen] if isinstance(chosen, str) else chosen
    chosen = chosen or [name for name, feature in served.items() if feature.analyzed]
    unknown = [name for name in chosen if name not in served]
    if unknown or (input_names and len(input_names) != len(chosen)):
        raise ValueError(
            f"the model takes {', '.join(unknown or input_names)}, "
            f"and serving gives {', '.join(served)}. "
            "Name the model's inputs after features, or pass features=."
        )
    if isinstance(declared, dict) or (not input_names and len(chosen) > 1):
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
