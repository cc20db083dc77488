"""A data set's decoding and saved transform as one `tf.Module`."""

import contextlib
from collections.abc import Collection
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
from shardmill.storage import PathLike
from transforms.analyze.analysis import Statistics
from transforms.analyze.saved_transform import loaded, scratch_folder
from transforms.analyze.step_inputs import dequantized
from transforms.front_end import all_in_row, required


def serving_module(
    path: PathLike, job: type[Job] | None = None, *, view: str | None = None
) -> "ServingModule":
    """TensorFlow operations alone, from a batch of raw input to what training saw.

    Args:
        job: Needed for a job of one's own.
        view: For `yt8m`: `first_half`, `frames`, and so on. The default is `all` if the data set
            has that view, and otherwise its first view.
    """
    return ServingModule(*open_data_set(path, job), view)


class ServingModule(tf.Module):
    """
    Attributes:
        serve: The `tf.function` behind a call. It is what a saved module offers.
        specs: The forms that a batch of raw input may have.
        features: What a call gives, as the manifest describes it.
        optional: The features that a raw input may lack. A call gives NaN for them in that case.
    """

    def __init__(self, manifest: Manifest, job: Job, schema: Schema, view: str | None) -> None:
        super().__init__(name="serving")
        _check_front_end(type(job))
        split = job.served_split(schema, list(manifest.splits), chosen_view(schema, view))
        front_end = job.front_end(schema, split)
        self._scratch = scratch_folder()  # saving the module copies the assets from there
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
        # Nothing in these is to be saved, so they bypass the tracking of attributes.
        self.__dict__.update(specs=front_end.specs, features=given, optional=optional)

    def __call__(self, raw: Any) -> dict[str, Any]:
        """The features by name. Bad input raises `tf.errors.InvalidArgumentError`.

        Raises:
            ValueError: The batch has the wrong type or shape.
        """
        for spec in self.specs:
            with contextlib.suppress(TypeError, ValueError):
                batch = _as_batch(raw, spec)
                break
        else:
            raise ValueError(f"the module takes {' or '.join(map(str, self.specs))}")
        return dict(self.serve(batch))


def with_features_required(values: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Returns `values` behind a check that every input has the optional features `names`."""
    values = dict(values)
    for name in sorted(names):
        is_present = all_in_row(tf.math.is_finite(values[name]))
        with required(is_present, f"{name} is missing or not finite"):
            values[name] = tf.identity(values[name])
    return values


def _transformed(loader: Any, staged: dict[str, Any], schema: Schema, split: str) -> dict[str, Any]:
    """What the saved transform gives, and the features that it leaves alone."""
    features, inputs = schema.features(split), schema.transform_inputs
    outputs = loader.apply_transform_model({n: staged[n] for n in inputs if n in staged})
    others = (name for name in staged if name not in loader.structured_outputs)
    return {name: dequantized(features[name], staged) for name in others} | dict(outputs)


def _as_stored(feature: Feature, values: Any) -> Any:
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
    """Integers are not taken for floats: 16-bit samples would pass for a very loud clip."""
    if isinstance(spec, dict):
        if set(raw) != set(spec):
            raise ValueError
        return {name: _as_batch(raw[name], own) for name, own in spec.items()}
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


def _check_front_end(job_class: type[Job]) -> None:
    """A job that decodes in a way of its own must not serve with its base's front end."""
    decodes, serves = (
        next(base for base in job_class.__mro__ if name in vars(base))
        for name in ("decode", "front_end")
    )
    if serves is not Job and not issubclass(serves, decodes):
        raise ValueError(f"{decodes.__name__} has its own decode, so it needs its own front_end")
