"""Runs a user's `preprocessing_fn` on tensors, and finds out what it makes."""

import dataclasses
import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.step_outputs import StepOutput, finished
from shardmill.format.features import Feature
from transforms.analyze.saved_transform import import_tft
from transforms.analyze.step_inputs import Inputs, tensor_spec
from transforms.analyze.step_paths import is_computed_from, is_vouched_for, keeps_steps
from transforms.analyze.user_step import UserStep

tft = import_tft()


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """`analyzes` are the inputs that reach its analyzers."""

    step: UserStep
    outputs: Mapping[str, StepOutput]
    analyzes: Sequence[str]


def results_of(step: UserStep, inputs: Inputs) -> dict[str, Any]:
    """Without the inputs that come back as they were, in the types that records can hold."""
    given = dict(inputs)
    returned = step(inputs)
    if not isinstance(returned, Mapping):
        raise JobError(f"{step.path}: preprocessing_fn must return a dict of tensors by name.")
    results: dict[str, Any] = {}
    for name, tensor in returned.items():
        if tensor is None:
            results[name] = None
        elif not isinstance(tensor, tf.Tensor | tf.RaggedTensor) or tensor.dtype.is_complex:
            raise _fault(step, name, "is no dense or ragged tensor of real numbers or text")
        elif tensor is not given.get(name):
            kind = tensor.dtype
            stored = kind if kind == tf.string else tf.float32 if kind.is_floating else tf.int64
            results[name] = tensor if kind == stored else tf.cast(tensor, stored)
    return results


def real_places(output: StepOutput, inputs: Inputs) -> tf.Tensor | None:
    """bool that broadcasts to the output: False for its padding."""
    assert output.feature
    shape, real = (None, *output.feature.shape), None
    for name in output.padded_like:
        mask = inputs.mask(name)
        shared = next((i for i, (a, b) in enumerate(zip(mask.shape, shape)) if a != b), len(shape))
        shared = min(shared, mask.shape.rank)
        own = tf.reduce_any(mask, list(range(shared, mask.shape.rank)))
        own = own[(..., *[None] * (len(shape) - shared))]
        real = own if real is None else real | own
    return real


def traced(step: UserStep, schema: Schema) -> TracedStep:
    """Raises `JobError` for an error in the function, and for what cannot be stored."""
    features = schema.transform_inputs
    specs = {name: tensor_spec(feature) for name, feature in features.items()}
    dropped: set[str] = set()

    @tf.autograph.experimental.do_not_convert
    def function(staged: Mapping[str, Any]) -> dict[str, Any]:
        results = results_of(step, Inputs(schema, staged))
        dropped.update(name for name, tensor in results.items() if tensor is None)
        # tf.Transform refuses a function without outputs.
        return {n: t for n, t in results.items() if t is not None} | {"": tf.constant([0])}

    helper = importlib.import_module("tensorflow_transform.impl_helper")
    _, staged, results = helper.trace_preprocessing_function(function, specs, False)
    declared = {n: f for group in schema.groups.values() for n, f in group.items()}
    outputs = {name: StepOutput(None) for name in sorted(dropped)}
    for name in sorted(results.keys() - {""}):
        tensor = results[name]
        needs = [features[n] for n in sorted(staged) if is_computed_from(tensor, staged[n])]
        try:
            alike = [f for f in needs if _has_the_steps_of(name, tensor, f, staged[f.name])]
            outputs[name] = _output(name, tensor, needs, alike, declared)
        except ValueError as error:
            raise _fault(step, name, f"cannot be stored: {error}") from None
    _check(step, schema, outputs, declared)
    return TracedStep(step, outputs, tft.get_analyze_input_columns(function, specs))


def _output(
    name: str,
    tensor: Any,
    needs: Sequence[Feature],
    alike: Sequence[Feature],
    declared: Mapping[str, Feature],
) -> StepOutput:
    """`alike` are those of its `needs` whose steps it has."""
    is_ragged = isinstance(tensor, tf.RaggedTensor)
    if not needs or not tensor.shape.rank or tensor.shape[0] is not None:
        raise ValueError("it must be computed from the inputs, with the batch as its first axis")
    shape, dtype = tuple(tensor.shape[1:]), tensor.dtype.name
    if None in shape[is_ragged:] or (is_ragged and (tensor.ragged_rank > 1 or shape[0])):
        raise ValueError(f"its shape {list(shape)} is not known. Set it with tf.ensure_shape")
    if dtype == "string" and shape[is_ragged:]:
        raise ValueError("text is one string for each record, or a ragged list")
    # The input of the same name speaks for it alone.
    alike = [f for f in alike if f.name == name] or alike
    padded = [f for f in alike if not f.varies and (f.length or f.mask or f.nodata is not None)]
    padded = [] if dtype == "string" else padded
    before, model = declared.get(name), next(iter(alike), None)
    is_raw = dtype != "string" and (
        (is_ragged and len(shape) > 1) or bool(model and model.encoding == "raw" and model.analyzed)
    )
    is_like = before is not None and (before.dtype, before.shape) == (dtype, shape)
    feature = Feature(
        name,
        dtype,
        shape,
        model.axes[: len(shape)] if model and model.shape[:-1] in (shape, shape[:-1]) else (),
        encoding="raw" if is_raw else "list",
        stored_dtype=dtype if is_raw else None,
        length=_agreed([f.length for f in padded]),
        mask=_agreed([f.mask for f in padded]),
        nodata=0 if any(f.nodata is not None for f in padded) else None,
    )
    if before and is_like:
        kept = ("axes", "analyzed", "channels")
        feature = dataclasses.replace(feature, **{key: getattr(before, key) for key in kept})
        if before.encoding == "tensor":
            feature = dataclasses.replace(feature, encoding="tensor", stored_dtype=None)
    return StepOutput(feature, [f.name for f in needs], [f.name for f in padded])


def _has_the_steps_of(name: str, tensor: Any, feature: Feature, source: Any) -> bool:
    """It has the feature's shape but for the channels, or the same values in each step."""
    shape = tuple(tensor.shape[1:]) if tensor.shape.rank else ()
    if not shape or not feature.shape or shape[0] != feature.shape[0]:
        return False
    is_dense = isinstance(tensor, tf.Tensor) and not feature.varies
    is_in_its_place = (name, shape) == (feature.name, feature.shape)
    if is_in_its_place or (is_dense and is_vouched_for(tensor, feature.name)):
        return True
    is_reshaped = math.prod(size or 1 for size in shape) == feature.fixed_size
    fits = is_reshaped or (len(feature.shape) > 1 and feature.shape[:-1] in (shape, shape[:-1]))
    return fits and (not is_dense or keeps_steps(tensor, source))


def _agreed(names: Sequence[str | None]) -> str | None:
    return names[0] if len(set(names)) == 1 else None


def _check(
    step: UserStep,
    schema: Schema,
    outputs: Mapping[str, StepOutput],
    declared: Mapping[str, Feature],
) -> None:
    for name, output in outputs.items():
        if name in declared and declared[name].label:
            raise _fault(step, name, "is the label, which stays as it is. Give it another name")
        if not output.feature and name not in declared:
            raise _fault(step, name, f"is None, and no feature. There are: {', '.join(declared)}")
        having = [group for group in schema.groups.values() if group.keys() >= {*output.needs}]
        if not having or any(name in g and g not in having for g in schema.groups.values()):
            raise _fault(step, name, f"needs {', '.join(output.needs)}, which lie in other splits")
    for group in schema.groups.values():
        after = finished(group, outputs)
        if not any(feature.stored for feature in after.values()):
            raise JobError(f"{step.path}: preprocessing_fn leaves no feature.")
        for feature in after.values():
            for name in filter(outputs.__contains__, (feature.length or "", feature.shift or "")):
                raise _fault(
                    step, name, f"must stay as it is, because {feature.name} is read by it"
                )


def _fault(step: UserStep, name: object, text: str) -> JobError:
    return JobError(f"{step.path}: preprocessing_fn gives {name!r}, which {text}.")
