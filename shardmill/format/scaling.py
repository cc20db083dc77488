"""From stored numbers to values, the same in NumPy, in the reader and in the tf.Transform graph.

`xp` is the module `numpy` or `tensorflow`. `batch` maps names to arrays with a batch axis.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from shardmill.format.padding import along_steps, real_values


def cast(values: Any, dtype: str, xp: Any) -> Any:
    return values.astype(dtype, copy=False) if xp is np else xp.cast(values, dtype)


def shifted(feature: Feature, batch: Mapping[str, Any], dtype: str, xp: Any) -> Any:
    values = cast(batch[feature.name], dtype, xp)
    if feature.shift:
        values = values + along_steps(cast(batch[feature.shift], dtype, xp), feature)
    return values


def scaled(feature: Feature, batch: Mapping[str, Any], scale: Any, offset: Any, xp: Any) -> Any:
    """`stored * scale + offset` as float32, and exactly zero for padding and no-data.

    Narrow integers are exact in float32. Floats take the detour through float64, so that the
    extremes land on the ends of the range, and a large offset costs no precision.
    """
    dtype = "float32" if feature.staged_dtype in ("uint8", "int8", "uint16", "int16") else "float64"
    values = shifted(feature, batch, dtype, xp) * cast(scale, dtype, xp) + cast(offset, dtype, xp)
    values = cast(values, "float32", xp)
    real = real_values(feature, batch, xp)
    return values if real is None else xp.where(real, values, np.float32(0))


def read_back(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """The values that the readers return for a feature of the manifest."""
    if feature.encoding != "raw":
        return batch[feature.name]
    if feature.dtype != "float32":
        return cast(batch[feature.name], feature.dtype, xp)
    return scaled(feature, batch, np.array(feature.scale), np.array(feature.offset), xp)
