"""Joins a job's front end and a data set's saved transform into one `tf.Module`."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from beam_jobs.job import Job
from beam_jobs.output.folder import transform_files
from beam_jobs.serving.data_set import chosen_view, open_data_set
from schemas import float16
from schemas.dataset import Schema
from schemas.step_outputs import needs_of
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from shardmill.storage import PathLike, with_options
from transforms.analyze.analysis import Statistics
from transforms.analyze.saved_transform import dequantized, loaded, scratch_folder
from transforms.front_end import all_in_row, required


def serving_module(
    path: PathLike,
    job: type[Job] | None = None,
    *,
    view: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "ServingModule":
    """Returns a `tf.Module` that turns a batch of raw input into the features of training.

    The module consists of TensorFlow operations alone, so it works in `tf.data` and can be saved.

        module = beam_jobs.serving_module("out/demo/yt8m", view="first_half")
        records = tf.data.TFRecordDataset("out/demo/inputs/frames/train0000.tfrecord")
        for features in records.batch(4).map(module):
            print(features["mean_rgb"].shape)

    Args:
        path: The data set's folder or URL.
        job: The class of the job that wrote the data set, if that job is your own.
        view: The view of a `yt8m` or `sequences` data set, such as `first_half`. The default is
            `all` if the data set has that view, and otherwise its first view.
        storage_options: The arguments of the store's client, as in `shardmill.load`.
    """
    return ServingModule(*open_data_set(with_options(path, storage_options), job), view)


class ServingModule(tf.Module):
    """Decodes and transforms raw input in TensorFlow operations. `serving_module` builds it.

    Attributes:
        serve: The `tf.function` that a call runs. A saved module offers this function.
        specs: The type specs that a batch of raw input may have.
        features: The manifest's description of each feature that a call returns.
        optional: The features that a raw input may lack. A call gives NaN for them in that case.
    """

    def __init__(self, manifest: Manifest, job: Job, schema: Schema, view: str | None) -> None:
        super().__init__(name="serving")
        _check_front_end(type(job))
        split = job.served_split(schema, list(manifest.splits), chosen_view(schema, view))
        front_end = job.front_end(schema, split)
        # The folder must live as long as the module, because saving copies the assets from it.
        self._scratch = scratch_folder()
        loader = loaded(transform_files(manifest), self._scratch.name)
        self._transform = loader._imported
        stored = {n: f for n, f in manifest.splits[split].features.items() if not f.label}
        used_by_transform = needs_of(Statistics.of(manifest).step_outputs())
        optional = [name for name in front_end.optional if name not in used_by_transform]

        def serve(raw: Any) -> dict[str, Any]:
            declared = schema.features(split)
            decoded = with_features_required(
                front_end.decode(raw), used_by_transform & {*front_end.optional}
            )
            staged = _checked({n: decoded[n] for n in declared if n in decoded}, declared, optional)
            values = _transformed(loader, staged, schema, split)
            return {n: _as_stored(f, values[n]) for n, f in stored.items() if n in values}

        self.serve = tf.function(serve, autograph=False)
        traces = [self.serve.get_concrete_function(spec) for spec in front_end.specs]
        given = {name: stored[name] for name in traces[0].structured_outputs}
        # `tf.Module` tracks each assigned attribute in order to save it. These must not be saved.
        self.__dict__.update(specs=front_end.specs, features=given, optional=optional)

    def __call__(self, raw: Any) -> dict[str, Any]:
        """Returns the features of a batch of raw input as tensors, by name.

            module = beam_jobs.serving_module("out/demo/har")
            module([",".join(["0.5"] * 2400)])["acc"]  # float32, of shape [1, 20, 60]

        Args:
            raw: A batch that fits one of `specs`. It may be a tensor, an array or a list, or a dict
                of those if the spec is a dict.

        Raises:
            ValueError: The batch has the wrong type or shape.
            tf.errors.InvalidArgumentError: An input in the batch is a bad record.
        """
        for spec in self.specs:
            with contextlib.suppress(TypeError, ValueError):
                batch = _as_batch(raw, spec)
                break
        else:
            raise ValueError(
                "The batch has the wrong type or shape: "
                f"the module takes {' or '.join(map(str, self.specs))}."
            )
        return dict(self.serve(batch))


def with_features_required(values: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns `values` with an assertion that every input has the optional features `names`."""
    values = dict(values)
    for name in sorted(names):
        is_present = all_in_row(tf.math.is_finite(values[name]))
        with required(is_present, f"{name} is missing or not finite"):
            values[name] = tf.identity(values[name])
    return values


def _transformed(loader: Any, staged: dict[str, Any], schema: Schema, split: str) -> dict[str, Any]:
    """Returns the saved transform's outputs, and the other staged features dequantized."""
    features, inputs = schema.features(split), schema.transform_inputs
    outputs = loader.apply_transform_model({n: staged[n] for n in inputs if n in staged})
    others = (name for name in staged if name not in loader.structured_outputs)
    return {name: dequantized(features[name], staged) for name in others} | dict(outputs)


def _as_stored(feature: Feature, values: Any) -> Any:
    """Rounds the values of a feature that is stored as float16, as the shards have them."""
    if feature.encoding != "float16":
        return values
    held = tf.clip_by_value(values, -float16.LARGEST, float16.LARGEST)
    return tf.cast(tf.cast(held, tf.float16), tf.float32)


def _checked(
    staged: dict[str, Any], features: dict[str, Feature], optional: Collection[str]
) -> dict[str, Any]:
    """Gives the values their declared shapes, and checks that they are finite, as in any data set.

    The `optional` features are not checked, because they are NaN where an input lacks them.
    """
    checked = {}
    for name, values in staged.items():
        if not features[name].varies:
            values = tf.ensure_shape(values, [None, *features[name].shape])
        if values.dtype.is_floating and name not in optional:
            with required(all_in_row(tf.math.is_finite(values)), f"{name} is not finite"):
                values = tf.identity(values)
        checked[name] = values
    return checked


def _as_batch(raw: Any, spec: Any) -> Any:
    """Converts `raw` to tensors that fit `spec`, or raises `ValueError` or `TypeError`.

    Integers are never converted to floats, because 16-bit samples would pass for a very loud clip.
    """
    if isinstance(spec, dict):
        if not isinstance(raw, Mapping) or set(raw) != set(spec):
            raise ValueError
        return {
            name: _as_batch(_ragged_if_needed(raw[name], own), own) for name, own in spec.items()
        }
    if isinstance(raw, Mapping):
        raise ValueError
    if not isinstance(raw, tf.Tensor | tf.RaggedTensor):
        if spec.dtype == tf.string:
            raw = tf.convert_to_tensor(raw, tf.string)
        elif isinstance(spec, tf.RaggedTensorSpec):
            raw = tf.RaggedTensor.from_row_lengths(np.concatenate(raw), [len(r) for r in raw])
        else:
            raw = tf.convert_to_tensor(np.asarray(raw))
    if raw.dtype.is_floating and spec.dtype.is_floating:
        raw = tf.cast(raw, spec.dtype)
    if not tf.type_spec_from_value(raw).is_compatible_with(spec):
        raise ValueError
    return raw


def _ragged_if_needed(values: Any, spec: Any) -> Any:
    """Lets some tensors in a dict be dense, although others are ragged."""
    if isinstance(spec, tf.RaggedTensorSpec) and isinstance(values, tf.Tensor):
        return tf.RaggedTensor.from_tensor(values)
    return values


def _check_front_end(job_class: type[Job]) -> None:
    """Refuses a job that overrides `decode` and inherits a front end written for its base.

    That front end would silently give other features than the model saw in training.
    """
    owner_of_decode = next(base for base in job_class.__mro__ if "decode" in vars(base))
    owner_of_front_end = next(base for base in job_class.__mro__ if "front_end" in vars(base))
    if owner_of_front_end is not Job and not issubclass(owner_of_front_end, owner_of_decode):
        raise ValueError(
            f"{owner_of_decode.__name__} has its own decode, so it needs its own front_end. "
            "Override front_end too, or use load_transform, which runs decode."
        )
