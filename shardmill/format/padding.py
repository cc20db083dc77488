"""What padding is: the one rule that scaling, statistics, sampling and the report go by.

`xp` is the module `numpy` or `tensorflow`. `batch` maps names to arrays, with or without a batch
axis in front.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature


def real_steps(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """[..., steps] bool, False for padding. None where `batch` does not mark any."""
    if feature.varies:
        return None
    if feature.mask:
        return batch[feature.mask] != 0 if feature.mask in batch else None
    if feature.length and feature.length in batch:
        steps = np.arange(feature.fixed_shape[0], dtype=np.int64)
        return batch[feature.length][..., None] > steps
    return None


def real_values(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """For stored values: bools that broadcast to them, False for padding and no-data. Or None."""
    return _without_nodata(
        feature, real_steps(feature, batch, xp), batch[feature.name], feature.nodata
    )


def real_steps_after_scaling(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """As `real_steps`. Where the mask or the length is not at hand, steps of zeros are padding."""
    real = real_steps(feature, batch, xp)
    if real is not None or feature.varies or not (feature.mask or feature.length):
        return real
    any_of = np.any if xp is np else xp.reduce_any
    return any_of(batch[feature.name] != 0, tuple(range(1 - len(feature.shape), 0)))


def real_values_after_scaling(feature: Feature, batch: Mapping[str, Any], xp: Any) -> Any:
    """As `real_values`, for what the readers give. There, no-data is exactly zero."""
    steps = real_steps_after_scaling(feature, batch, xp)
    return _without_nodata(
        feature, steps, batch[feature.name], None if feature.nodata is None else 0
    )


def along_steps(per_step: Any, feature: Feature) -> Any:
    """[..., steps] with the axes of size 1 that make it broadcast to the feature."""
    within_step = (None,) * (len(feature.shape) - 1)
    return per_step[(..., *within_step)]


def _without_nodata(feature: Feature, steps: Any, values: Any, nodata: int | None) -> Any:
    real = None if steps is None else along_steps(steps, feature)
    if nodata is None:
        return real
    return values != nodata if real is None else real & (values != nodata)
