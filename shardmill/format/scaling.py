"""From stored numbers to values, the same in NumPy, in the reader and in the tf.Transform graph.

`xp` is the module `numpy` or `tensorflow`. `batch` maps names to arrays with a batch axis.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from shardmill.format.padding import real_values

_NARROW = ("uint8", "int8", "uint16", "int16")  # float32 holds them, and sums of two, exactly


def cast(values: Any, dtype: str, xp: Any) -> Any:
    return values.astype(dtype, copy=False) if xp is np else xp.cast(values, dtype)


def shifted(feature: Feature, batch: Mapping[str, Any], dtype: str, xp: Any) -> Any:
    values = cast(batch[feature.name], dtype, xp)
    if feature.shift:
        shift = cast(batch[feature.shift], dtype, xp)  # for each step, or for the whole record
        values = values + shift[(..., *[None] * (len(values.shape) - len(shift.shape)))]
    return values


def flattened(feature: Feature, batch: Mapping[str, Any]) -> dict[str, Any]:
    """For ragged tensors: the steps of all records in a row, as the functions here take them."""
    return {name: batch[name].flat_values for name in (feature.name, *feature.companions)}


def is_narrow(feature: Feature, batch: Mapping[str, Any]) -> bool:
    """Whether the stored values, shifted, are integers that float32 holds exactly."""
    has_wide_shift = feature.shift and batch[feature.shift].dtype.name not in _NARROW
    return feature.staged_dtype in _NARROW and not has_wide_shift


def scaled(
    feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any, xp: Any, bounds: Any = None
) -> Any:
    """`(stored + shift) * scale + offset` in a float feature's dtype; 0 for padding and no-data.

    Narrow integers are exact in float32. Anything else takes the detour through float64, so that
    the extremes land on the ends of the range, and a large offset costs no precision. `bounds` are
    the lowest and the highest value to give.
    """
    dtype = feature.dtype if is_narrow(feature, batch) else "float64"
    values = _affine(feature, batch, scale, offset, dtype, xp)
    if bounds is not None:
        low, high = (cast(bound, dtype, xp) for bound in bounds)
        values = xp.minimum(xp.maximum(values, low), high)
    return _blank_padding(feature, batch, cast(values, feature.dtype, xp), xp)


def read_back(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """The values that the readers return for a feature of the manifest."""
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
    return shifted(feature, batch, dtype, xp) * cast(scale, dtype, xp) + cast(offset, dtype, xp)


def _blank_padding(feature: Feature, batch: Mapping[str, Any], values: Any, xp: Any) -> Any:
    real = real_values(feature, batch, xp)
    blank = np.array(-1 if feature.label else 0, feature.dtype)  # the label 0 is a class
    return values if real is None else xp.where(real, values, blank)
