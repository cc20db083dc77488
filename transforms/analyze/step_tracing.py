"""Runs a user's `preprocessing_fn` on tensors, and finds out what it makes."""

import dataclasses
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from schemas.dataset import Schema
from schemas.errors import JobError
from schemas.step_outputs import StepOutput, finished
from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.saved_transform import import_tft
from transforms.analyze.step_inputs import dequantized, tensor_spec
from transforms.analyze.user_step import UserStep

tft = import_tft()


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """`analyzes` are the inputs that reach its analyzers."""

    step: UserStep
    outputs: Mapping[str, StepOutput]
    analyzes: Sequence[str]


def call_step(step: UserStep, inputs: Inputs) -> dict[str, Any]:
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


def mask_of_output(output: StepOutput, inputs: Inputs) -> tf.Tensor | None:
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
        results = call_step(step, Inputs(schema, staged))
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


KEEPS_STEPS = "with_padding_of"  # the name of an operation by which the user vouches for it

_OF_SHAPES = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_REORDERING = {"ReverseV2", "ReverseSequence", "Roll", "Transpose", "TopKV2"}
_REDUCING = {"Sum", "Mean", "Max", "Min", "Prod", "Any", "All", "ArgMax", "ArgMin", "EuclideanNorm"}


def is_computed_from(output: Any, source: Any) -> bool:
    """Of dense or ragged tensors. An order among stateful operations does not count."""
    behind = _behind(tf.nest.flatten(output, expand_composites=True), lambda tensor: True)
    return any(part.name in behind for part in tf.nest.flatten(source, expand_composites=True))


def is_vouched_for(output: tf.Tensor, name: str) -> bool:
    return any(
        f"{KEEPS_STEPS}/{name.encode().hex()}/" in key for key in _behind([output], _is_a_copy)
    )


def keeps_steps(output: tf.Tensor, source: tf.Tensor) -> bool:
    """Whether the source's second axis stays the second, in order, on each way to the output."""
    behind = _behind([output], lambda tensor: tensor.op.type not in _OF_SHAPES)
    reached = {source.name}
    for operation in output.graph.get_operations():  # each comes after its inputs
        if operation.type in _OF_SHAPES or reached.isdisjoint(t.name for t in operation.inputs):
            continue
        for tensor in (tensor for tensor in operation.outputs if tensor.name in behind):
            if tensor.shape[1:2] != source.shape[1:2] or _moves_steps(operation):
                return False
            reached.add(tensor.name)
    return output.name in reached


def _behind(tensors: list[tf.Tensor], goes_on: Callable[[tf.Tensor], bool]) -> set[str]:
    names: set[str] = set()
    while tensors:
        tensor = tensors.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            tensors += tensor.op.inputs if goes_on(tensor) else ()
    return names


def _is_a_copy(tensor: tf.Tensor) -> bool:
    return tensor.op.type in ("Identity", "Cast")


def _moves_steps(operation: tf.Operation) -> bool:
    if operation.type in _REDUCING or operation.type == "GatherV2":
        axes, rank = tf.get_static_value(operation.inputs[-1]), operation.inputs[0].shape.rank
        return axes is None or not rank or 1 in np.ravel(axes) % rank
    if operation.type == "StridedSlice":
        strides = tf.get_static_value(operation.inputs[3])
        is_behind_ellipsis = operation.get_attr("ellipsis_mask") & 1
        return strides is None or (not is_behind_ellipsis and bool((strides[1:2] < 0).any()))
    return operation.type in _REORDERING
