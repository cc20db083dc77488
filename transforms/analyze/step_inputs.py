"""Staged features as tensors, for the analysis, a user's `preprocessing_fn` and serving."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format import scaling
from shardmill.format.features import Feature


def dequantized(feature: Feature, staged: Mapping[str, Any]) -> Any:
    """Returns a feature's dequantized values, with zero for padding and no-data.

    Args:
        staged: A batch of dense or ragged tensors by name, in their staged units. It has the
            feature, and the features that give its length, its mask or its shift.
    """
    import tensorflow as tf

    batch = scaling.flattened(feature, staged) if feature.varies else staged
    is_plain = not (feature.is_affine or feature.companions) and feature.nodata is None
    if feature.encoding == "raw" or not feature.analyzed or is_plain:
        result = scaling.read_back(feature, batch, tf)
    else:
        scale, offset = np.array(feature.scale), np.array(feature.offset)
        result = scaling.scaled(feature, batch, scale, offset, tf)
    return staged[feature.name].with_flat_values(result) if feature.varies else result


def tensor_spec(feature: Feature, name: str | None = None) -> Any:
    """Returns the spec of a staged batch of the feature. It is ragged if the length varies."""
    import tensorflow as tf

    shape = [None, *feature.shape]
    if feature.varies:
        return tf.RaggedTensorSpec(shape, feature.staged_dtype, ragged_rank=1)
    return tf.TensorSpec(shape, feature.staged_dtype, name)
