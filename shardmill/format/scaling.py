"""Turns stored numbers into values, in the same way in NumPy, in tf.data and in tf.Transform.

In every function, `xp` is the module `numpy` or `tensorflow`, and `batch` maps the names of
features to arrays that have a batch axis.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from shardmill.format.padding import real_values

# float32 holds every integer of these dtypes exactly, and also the sum of any two.
_NARROW = ("uint8", "int8", "uint16", "int16")


def cast(values: Any, dtype: str, xp: Any) -> Any:
    return values.astype(dtype, copy=False) if xp is np else xp.cast(values, dtype)


def shifted(feature: Feature, batch: Mapping[str, Any], dtype: str, xp: Any) -> Any:
    """Returns a feature's stored values as `dtype`, with its shift feature added if it has one."""
    values = cast(batch[feature.name], dtype, xp)
    if feature.shift:
        shift = cast(batch[feature.shift], dtype, xp)
        # There is one shift for each step or for the whole record, so it lacks the last axes.
        new_axes = (None,) * (len(values.shape) - len(shift.shape))
        values = values + shift[(..., *new_axes)]
    return values


def flattened(feature: Feature, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a ragged feature and its companions with the steps of all records on one axis.

    The other functions of this module need dense tensors, and can take this result as their
    `batch`.
    """
    return {name: batch[name].flat_values for name in (feature.name, *feature.companions)}


def is_narrow(feature: Feature, batch: Mapping[str, Any]) -> bool:
    """Returns whether float32 holds the stored values exactly, even after they are shifted."""
    has_wide_shift = feature.shift and batch[feature.shift].dtype.name not in _NARROW
    return feature.staged_dtype in _NARROW and not has_wide_shift


def scaled(
    feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any, xp: Any, bounds: Any = None
) -> Any:
    """Returns `(stored + shift) * scale + offset` in a float feature's dtype.

    Padding and no-data become 0. Integers of up to 16 bits are scaled in the feature's own dtype,
    because float32 holds them exactly. All other values are scaled in float64, so that the minimum
    and the maximum land on the ends of the range, and a large offset costs no precision.

    Args:
        scale, offset: Arrays or tensors with one number, or with a number for each channel.
        bounds: The lowest and the highest value to return, or None for no clipping.
    """
    dtype = feature.dtype if is_narrow(feature, batch) else "float64"
    values = _affine(feature, batch, scale, offset, dtype, xp)
    if bounds is not None:
        low, high = (cast(bound, dtype, xp) for bound in bounds)
        values = xp.minimum(xp.maximum(values, low), high)
    return _blank_padding(feature, batch, cast(values, feature.dtype, xp), xp)


def read_back(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """Returns the values that the readers give for a feature, as the manifest describes it."""
    if feature.encoding != "raw":
        return batch[feature.name]
    if feature.dtype != "float32" and not (feature.is_affine or feature.shift):
        return cast(batch[feature.name], feature.dtype, xp)
    scale, offset = np.array(feature.scale, np.float64), np.array(feature.offset, np.float64)
    if feature.dtype != "int64":
        ends = (feature.clip_low, feature.clip_high)
        bounds = None if feature.clip_low is None else [np.array(end, np.float64) for end in ends]
        return scaled(feature, batch, scale, offset, xp, bounds)
    # float64 would lose the low digits of a large integer, such as a time in nanoseconds.
    if np.dtype(feature.staged_dtype).kind != "f" and not ((scale % 1).any() or (offset % 1).any()):
        whole = np.array(feature.scale, np.int64), np.array(feature.offset, np.int64)
        values = _affine(feature, batch, *whole, "int64", xp)
    else:
        values = cast(xp.round(_affine(feature, batch, scale, offset, "float64", xp)), "int64", xp)
    return _blank_padding(feature, batch, values, xp)


def _affine(
    feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any, dtype: str, xp: Any
) -> Any:
    """Returns `(stored + shift) * scale + offset`, computed in `dtype`."""
    return shifted(feature, batch, dtype, xp) * cast(scale, dtype, xp) + cast(offset, dtype, xp)


def _blank_padding(feature: Feature, batch: Mapping[str, Any], values: Any, xp: Any) -> Any:
    """Returns `values` with 0 for padding and no-data, or with -1 if the feature is a label."""
    real = real_values(feature, batch, xp)
    blank = np.array(-1 if feature.label else 0, feature.dtype)  # The label 0 would be a class.
    return values if real is None else xp.where(real, values, blank)
