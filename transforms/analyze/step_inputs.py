"""What a user's `preprocessing_fn` is given: the values that a reader would give unnormalized."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.format import scaling
from shardmill.format.features import Feature


def dequantized(feature: Feature, staged: Mapping[str, Any]) -> Any:
    values = staged[feature.name]
    batch = scaling.flattened(feature, staged) if feature.varies else staged
    is_plain = not (feature.is_affine or feature.companions) and feature.nodata is None
    if feature.encoding == "raw" or not feature.analyzed or is_plain:
        result = scaling.read_back(feature, batch, tf)
    else:
        result = scaling.scaled(
            feature, batch, np.array(feature.scale), np.array(feature.offset), tf
        )
    return values.with_flat_values(result) if feature.varies else result


def tensor_spec(feature: Feature, name: str | None = None) -> Any:
    """Of a staged batch."""
    shape = [None, *feature.shape]
    if feature.varies:
        return tf.RaggedTensorSpec(shape, feature.staged_dtype, ragged_rank=1)
    return tf.TensorSpec(shape, feature.staged_dtype, name)
