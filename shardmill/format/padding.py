"""Decides which values are padding. Scaling, statistics, sampling and the report all ask here.

A step is one entry along a feature's first axis. A step or a value is real if it is neither padding
nor no-data.

In every function, `xp` is the module `numpy` or `tensorflow`, and `batch` maps the names of
features to arrays, with or without a batch axis in front.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature


def real_steps(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """Returns bools [..., steps] that are False for padding.

    Returns None if the feature has no padding, or if `batch` lacks its mask or length feature.
    """
    if feature.varies:
        return None
    if feature.mask:
        return batch[feature.mask] != 0 if feature.mask in batch else None
    if feature.length and feature.length in batch:
        steps = np.arange(feature.fixed_shape[0], dtype=np.int64)
        return batch[feature.length][..., None] > steps
    return None


def real_values(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """Returns bools that broadcast to the stored values, and are False for padding and no-data.

    Returns None if nothing marks any value as padding or no-data.
    """
    return _without_nodata(
        feature, real_steps(feature, batch, xp), batch[feature.name], feature.nodata
    )


def real_steps_after_scaling(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """Returns the result of `real_steps` for values that have been scaled.

    If `batch` lacks the feature's mask or length, a step whose values are all zero is padding.
    """
    real = real_steps(feature, batch, xp)
    if real is not None or feature.varies or not (feature.mask or feature.length):
        return real
    any_of = np.any if xp is np else xp.reduce_any
    return any_of(batch[feature.name] != 0, tuple(range(1 - len(feature.shape), 0)))


def real_values_after_scaling(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """Returns the result of `real_values` for scaled values, in which no-data is exactly zero."""
    steps = real_steps_after_scaling(feature, batch, xp)
    return _without_nodata(
        feature, steps, batch[feature.name], None if feature.nodata is None else 0
    )


def along_steps(per_step: Any, feature: Feature) -> Any:
    """Adds axes of size 1 to `per_step` [..., steps], so that it broadcasts to the feature."""
    within_step = (None,) * (len(feature.shape) - 1)
    return per_step[(..., *within_step)]


def _without_nodata(feature: Feature, steps: Any, values: Any, nodata: int | None) -> Any:
    """Returns bools that are True for the values in real `steps` that are not `nodata`, or None."""
    real = None if steps is None else along_steps(steps, feature)
    if nodata is None:
        return real
    return values != nodata if real is None else real & (values != nodata)
