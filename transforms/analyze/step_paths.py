"""How a traced `preprocessing_fn` gets from an input to an output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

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
