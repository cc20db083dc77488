"""Runs a user's `preprocessing_fn` on tensors, and finds out which features it makes.

The function is traced once before the run. Its graph shows the dtype and the shape of each output,
the inputs that the output is computed from, and whether the output still has the time steps of a
padded input. Such an output inherits the padding: it is zero there, and its statistics skip it.

The user's function as a whole is called the step. The plural, steps, always means the entries along
a record's first axis, such as frames or dates. That is axis 1 of a batch.
"""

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
from transforms.analyze.saved_transform import dequantized, import_tft, tensor_spec
from transforms.analyze.user_step import UserStep

tft = import_tft()

_FILLER_OUTPUT = ""  # tf.Transform refuses to trace a function without outputs
_SHAPE_OPS = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}  # they ignore the values
_REORDERING_OPS = {"ReverseV2", "ReverseSequence", "Roll", "Transpose", "TopKV2"}
_REDUCING_OPS = {
    "Sum",
    "Mean",
    "Max",
    "Min",
    "Prod",
    "Any",
    "All",
    "ArgMax",
    "ArgMin",
    "EuclideanNorm",
}


class Inputs(dict[str, Any]):
    """The argument of a user's `preprocessing_fn`: a dict of batched tensors by feature.

    The values are dequantized and not yet scaled, and they are zero for padding and no-data.

        def preprocessing_fn(inputs):
            real = inputs.without_padding("acc")
            return {"acc": inputs["acc"] - tft.mean(real)}
    """

    def __init__(self, schema: Schema, staged: Mapping[str, Any]) -> None:
        self._features, self._staged = schema.transform_inputs, staged
        names = [*schema.analyzed, *schema.step_inputs]
        super().__init__({name: dequantized(self._features[name], staged) for name in names})

    def mask(self, name: str) -> Any:
        """Returns bools in the shape of an input, which are False for padding and no-data.

            num_values = tf.math.count_nonzero(inputs.mask("acc"), axis=[1, 2])

        Args:
            name: The name of the input.
        """
        feature, values = self._features[name], self._staged[name]
        batch = scaling.flattened(feature, self._staged) if feature.varies else self._staged
        is_real = padding.real_values(feature, batch, tf)
        is_real = tf.broadcast_to(True if is_real is None else is_real, tf.shape(batch[name]))
        is_real.set_shape(batch[name].shape)
        return values.with_flat_values(is_real) if feature.varies else is_real

    def without_padding(self, name: str, values: Any = None) -> tf.Tensor:
        """Returns an input as a table `[rows, channels]` without padding, to give to an analyzer.

        A row is left out if any of its channels is padding or no-data.

            mean_square = tft.mean(inputs.without_padding("acc", inputs["acc"] ** 2))

        Args:
            name: The name of the input.
            values: A tensor in the input's shape, to take the rows from in place of the input.
        """
        channels = self._features[name].num_channels

        def as_table(tensor: Any) -> tf.Tensor:
            return tf.reshape(getattr(tensor, "flat_values", tensor), [-1, channels])

        rows = as_table(self[name] if values is None else values)
        return tf.boolean_mask(rows, tf.reduce_all(as_table(self.mask(name)), 1))

    def with_padding_of(self, name: str, values: tf.Tensor) -> tf.Tensor:
        """Returns `values`, marked as having the steps of an input and therefore its padding.

        This is needed only where tracing cannot see that the steps are kept.

            mixed = tf.tensordot(inputs["acc"], weights, 1)
            return {"mixed": inputs.with_padding_of("acc", mixed)}

        Args:
            name: The name of the input.
            values: A tensor `[records, steps, ...]` that has as many steps as the input.
        """
        if values.shape[1:2] != self[name].shape[1:2]:
            raise ValueError(
                f"a tensor of the shape {values.shape} does not have the steps of {name}, whose "
                f"shape is {self[name].shape}. Axis 1 must be the same in both."
            )
        return tf.identity(values, f"{_padding_mark(name)}steps")


def call_step(step: UserStep, inputs: Inputs) -> dict[str, Any]:
    """Calls the user's function, and returns its outputs as float32, int64 or string tensors.

    An input that the function returns unchanged is left out. A feature that it drops is None.
    """
    given = dict(inputs)  # the function may change the dict
    returned = step(inputs)
    if not isinstance(returned, Mapping):
        raise JobError(f"{step.path}: preprocessing_fn must return a dict of tensors by name.")
    results: dict[str, Any] = {}
    for name, tensor in returned.items():
        if tensor is None:
            results[name] = None
        elif not isinstance(tensor, tf.Tensor | tf.RaggedTensor) or tensor.dtype.is_complex:
            raise _bad_output(step, name, "is not a dense or ragged tensor of real numbers or text")
        elif tensor is not given.get(name):
            dtype = example_dtype(tensor.dtype)
            results[name] = tensor if tensor.dtype == dtype else tf.cast(tensor, dtype)
    return results


def example_dtype(dtype: tf.DType) -> tf.DType:
    """Returns the dtype in which a `tf.train.Example` holds these values."""
    if dtype == tf.string:
        return tf.string
    return tf.float32 if dtype.is_floating else tf.int64


def mask_of_output(output: StepOutput, inputs: Inputs) -> tf.Tensor | None:
    """Returns bools that broadcast to an output and are False at its padding, if it has any.

    A place in the output is real if any of the inputs that pad it has a real value there.
    """
    assert output.feature
    shape, is_real = (None, *output.feature.shape), None
    for name in output.padded_like:
        mask = inputs.mask(name)
        shared_axes = 0
        for input_size, output_size in zip(mask.shape, shape):
            if input_size != output_size:
                break
            shared_axes += 1
        mask = tf.reduce_any(mask, list(range(shared_axes, mask.shape.rank)))
        new_axes = [tf.newaxis] * (len(shape) - shared_axes)
        mask = mask[(..., *new_axes)]
        is_real = mask if is_real is None else is_real | mask
    return is_real


# Describing the outputs


@dataclasses.dataclass(frozen=True)
class TracedStep:
    """A user's function, with what tracing has found out about it.

    Attributes:
        outputs: The features that it adds, changes or drops.
        analyzes: The names of the inputs that reach its analyzers.
    """

    step: UserStep
    outputs: Mapping[str, StepOutput]
    analyzes: Sequence[str]


def traced(step: UserStep, schema: Schema) -> TracedStep:
    """Traces a user's function on the schema's features. No record is needed for that.

    Raises:
        JobError: The function fails, or gives an output that cannot be stored.
    """
    features = schema.transform_inputs
    specs = {name: tensor_spec(feature) for name, feature in features.items()}
    dropped: set[str] = set()

    @tf.autograph.experimental.do_not_convert
    def function(staged: Mapping[str, Any]) -> dict[str, Any]:
        results = call_step(step, Inputs(schema, staged))
        dropped.update(name for name, tensor in results.items() if tensor is None)
        tensors = {name: tensor for name, tensor in results.items() if tensor is not None}
        return tensors | {_FILLER_OUTPUT: tf.constant([0])}

    helper = importlib.import_module("tensorflow_transform.impl_helper")
    _, staged, results = helper.trace_preprocessing_function(function, specs, False)
    declared = {name: f for group in schema.groups.values() for name, f in group.items()}
    outputs = {name: StepOutput(None) for name in sorted(dropped)}
    for name in sorted(results.keys() - {_FILLER_OUTPUT}):
        tensor = results[name]
        needs = [features[n] for n in sorted(staged) if _is_computed_from(tensor, staged[n])]
        try:
            same_steps = [f for f in needs if _has_the_steps_of(name, tensor, f, staged[f.name])]
            _check_can_be_stored(tensor, needs)
            outputs[name] = _describe_output(name, tensor, needs, same_steps, declared.get(name))
        except ValueError as error:
            raise _bad_output(step, name, f"cannot be stored: {error}") from None
    _check_against_schema(step, schema, outputs, declared)
    return TracedStep(step, outputs, tft.get_analyze_input_columns(function, specs))


def _check_can_be_stored(tensor: Any, needs: Sequence[Feature]) -> None:
    """Raises `ValueError` unless the output has one row for each record, of a known shape."""
    if not needs or not tensor.shape.rank or tensor.shape[0] is not None:
        raise ValueError("it must be computed from the inputs, with the batch as its first axis")
    shape, is_ragged = tuple(tensor.shape[1:]), isinstance(tensor, tf.RaggedTensor)
    fixed_shape = shape[1:] if is_ragged else shape
    if None in fixed_shape or (is_ragged and (tensor.ragged_rank > 1 or shape[0])):
        raise ValueError(f"its shape {list(shape)} is not known. Set it with tf.ensure_shape")
    if tensor.dtype == tf.string and fixed_shape:
        raise ValueError("text must be one string for each record, or a ragged list of strings")


def _describe_output(
    name: str,
    tensor: Any,
    needs: Sequence[Feature],
    same_steps: Sequence[Feature],
    replaced: Feature | None,
) -> StepOutput:
    """Returns the feature that an output is stored as.

    Args:
        needs: The inputs that the output is computed from.
        same_steps: Those of the inputs whose steps the output has kept.
        replaced: The job's own feature of the same name, if there is one.
    """
    shape, dtype = tuple(tensor.shape[1:]), tensor.dtype.name
    # If the output replaces one of these inputs, that input alone decides about the padding.
    same_steps = [f for f in same_steps if f.name == name] or same_steps
    model = same_steps[0] if same_steps else None  # the output's axes and encoding follow it
    padded, is_raw = [], False
    if dtype != "string":
        padded = [f for f in same_steps if _is_padded(f)]
        is_ragged_table = isinstance(tensor, tf.RaggedTensor) and len(shape) > 1
        is_raw = is_ragged_table or bool(model and model.encoding == "raw" and model.analyzed)
    feature = Feature(
        name,
        dtype,
        shape,
        model.axes[: len(shape)] if model and model.shape[:-1] in (shape, shape[:-1]) else (),
        encoding="raw" if is_raw else "list",
        stored_dtype=dtype if is_raw else None,
        length=_common_name([f.length for f in padded]),
        mask=_common_name([f.mask for f in padded]),
        nodata=0 if any(f.nodata is not None for f in padded) else None,
    )
    if replaced and (replaced.dtype, replaced.shape) == (dtype, shape):
        feature = dataclasses.replace(
            feature, axes=replaced.axes, analyzed=replaced.analyzed, channels=replaced.channels
        )
        is_list_of_steps = replaced.encoding == "list" and replaced.varies and len(shape) > 1
        if replaced.encoding == "tensor" or is_list_of_steps:
            feature = dataclasses.replace(feature, encoding=replaced.encoding, stored_dtype=None)
    return StepOutput(feature, [f.name for f in needs], [f.name for f in padded])


def _is_padded(feature: Feature) -> bool:
    return not feature.varies and bool(feature.length or feature.mask or feature.nodata is not None)


def _common_name(names: Sequence[str | None]) -> str | None:
    """Returns the name if all the names are the same, and otherwise None."""
    return names[0] if len(set(names)) == 1 else None


def _check_against_schema(
    step: UserStep,
    schema: Schema,
    outputs: Mapping[str, StepOutput],
    declared: Mapping[str, Feature],
) -> None:
    """Raises `JobError` if the outputs would leave some split with records that cannot be read."""
    groups = list(schema.groups.values())
    for name, output in outputs.items():
        if name in declared and declared[name].label:
            raise _bad_output(step, name, "is the label and must not change. Give it another name")
        if not output.feature and name not in declared:
            problem = f"is None, and no feature has that name. There are: {', '.join(declared)}"
            raise _bad_output(step, name, problem)
        lacking = [group for group in groups if not group.keys() >= {*output.needs}]
        if len(lacking) == len(groups) or any(name in group for group in lacking):
            problem = f"needs {', '.join(output.needs)}, which lie in other splits"
            raise _bad_output(step, name, problem)
    for group in groups:
        after_step = finished(group, outputs)
        if not any(feature.stored for feature in after_step.values()):
            raise JobError(f"{step.path}: preprocessing_fn leaves no feature to store.")
        for feature in after_step.values():
            for name in filter(None, (feature.length, feature.shift)):
                if name in outputs:
                    problem = f"must stay as it is, because it is needed to read {feature.name}"
                    raise _bad_output(step, name, problem)


def _bad_output(step: UserStep, name: object, problem: str) -> JobError:
    return JobError(f"{step.path}: preprocessing_fn gives {name!r}, which {problem}.")


# Following the graph from an input to an output


def _is_computed_from(output: Any, source: Any) -> bool:
    """Returns whether data flows from one dense or ragged tensor into another.

    A control dependency, which only fixes the order of stateful operations, does not count.
    """
    ancestors = _ancestors(tf.nest.flatten(output, expand_composites=True), lambda tensor: True)
    return any(part.name in ancestors for part in tf.nest.flatten(source, expand_composites=True))


def _has_the_steps_of(name: str, output: Any, feature: Feature, source: Any) -> bool:
    """Returns whether the output `name` has kept the steps of `source`, the input `feature`.

    It has if the user has said so, or if it replaces the input in the same shape and is not plainly
    reversed or rolled. Otherwise its shape must fit, and no operation on the way may move the
    steps. A shape fits if it differs from the input's only in the channels, or if each step is
    merely reshaped.
    """
    shape = tuple(output.shape[1:]) if output.shape.rank else ()
    if not shape or not feature.shape or shape[0] != feature.shape[0]:
        return False
    is_dense = isinstance(output, tf.Tensor) and not feature.varies
    replaces_input = (name, shape) == (feature.name, feature.shape)
    if is_dense and _has_padding_mark(output, feature.name):
        return True
    if replaces_input:
        return not (is_dense and _is_reversed_or_rolled(output, source))
    is_reshaped = math.prod(size or 1 for size in shape) == feature.fixed_size
    has_other_channels = len(feature.shape) > 1 and feature.shape[:-1] in (shape, shape[:-1])
    return (is_reshaped or has_other_channels) and (not is_dense or _keeps_steps(output, source))


def _padding_mark(name: str) -> str:
    """Returns the scope that `with_padding_of` gives its operation. Hex is valid in any scope."""
    return f"with_padding_of/{name.encode().hex()}/"


def _has_padding_mark(output: tf.Tensor, name: str) -> bool:
    """Returns whether the output is the result of `with_padding_of(name, ...)`, or a copy of it."""
    copies = _ancestors([output], lambda tensor: tensor.op.type in ("Identity", "Cast"))
    return any(_padding_mark(name) in tensor_name for tensor_name in copies)


def _keeps_steps(output: tf.Tensor, source: tf.Tensor) -> bool:
    """Returns whether axis 1 keeps its size and its order on every path from source to output."""
    ancestors = _ancestors([output], lambda tensor: tensor.op.type not in _SHAPE_OPS)
    reached = {source.name}
    for operation in output.graph.get_operations():  # each is listed after its inputs
        if operation.type in _SHAPE_OPS or reached.isdisjoint(t.name for t in operation.inputs):
            continue
        for tensor in operation.outputs:
            if tensor.name not in ancestors:
                continue
            if tensor.shape[1:2] != source.shape[1:2] or _may_move_steps(operation):
                return False
            reached.add(tensor.name)
    return output.name in reached


def _is_reversed_or_rolled(output: tf.Tensor, source: tf.Tensor) -> bool:
    """Returns whether the real steps have surely left their places, where padding would erase them.

    An even number of such operations may put the steps back, so that does not count.
    """
    ancestors, moves = _ancestors([output], lambda tensor: tensor.op.type not in _SHAPE_OPS), 0
    for operation in output.graph.get_operations():
        if operation.type not in ("ReverseV2", "Roll", "StridedSlice"):
            continue
        moved = operation.inputs[0]
        if operation.outputs[0].name not in ancestors or moved.shape[1:2] != source.shape[1:2]:
            continue
        last = tf.get_static_value(operation.inputs[-1])  # the axes, or a slice's strides
        if last is None or not moved.shape.rank:
            continue
        if operation.type == "StridedSlice":
            moves += _may_move_steps(operation)
        else:
            moves += 1 in np.ravel(last) % moved.shape.rank
    return moves % 2 == 1


def _ancestors(tensors: Sequence[tf.Tensor], follows: Callable[[tf.Tensor], bool]) -> set[str]:
    """Returns the names of the tensors, and of all tensors that they are computed from.

    Args:
        follows: Says whether the search goes on from a tensor to the inputs of its operation.
    """
    names: set[str] = set()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if tensor.name not in names:
            names.add(tensor.name)
            if follows(tensor):
                waiting.extend(tensor.op.inputs)
    return names


def _may_move_steps(operation: tf.Operation) -> bool:
    """Returns whether an operation may reduce or reorder axis 1, although the size is the same."""
    if operation.type in _REDUCING_OPS or operation.type == "GatherV2":
        axes, rank = tf.get_static_value(operation.inputs[-1]), operation.inputs[0].shape.rank
        return axes is None or not rank or 1 in np.ravel(axes) % rank
    if operation.type == "StridedSlice":
        strides = tf.get_static_value(operation.inputs[3])
        starts_with_ellipsis = operation.get_attr("ellipsis_mask") & 1  # as in `x[..., ::-1]`
        return strides is None or (not starts_with_ellipsis and bool((strides[1:2] < 0).any()))
    return operation.type in _REORDERING_OPS
