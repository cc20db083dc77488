"""One feature's values in the graph, on their way to the analyzers and to the output."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling
from transforms.analyze.analyzers.tensor_reduction import reduced
from transforms.analyze.step_inputs import dequantized


@dataclasses.dataclass(frozen=True)
class Values:
    """
    Attributes:
        batch: Has the feature and its companions.
        present: The rows that have it, unless all do.
        real: What is no padding, for a step's output, whose feature does not say.
    """

    feature: Feature
    batch: dict[str, Any]
    present: tf.Tensor | None
    real: tf.Tensor | None = None

    def reduced(self) -> tf.Tensor:
        return tf.stack(reduced(self.feature, self.batch, self.present, self.real))

    def dequantized(self) -> tf.Tensor:
        """Dense, with NaN for what does not count."""
        values, batch = dequantized(self.feature, self.batch), self.batch
        if self.feature.varies:
            values, batch = values.flat_values, scaling.flattened(self.feature, batch)
        real = padding.real_values(self.feature, batch, tf) if self.real is None else self.real
        values = values if real is None else tf.where(real, values, np.nan)
        if self.present is None or self.feature.varies:
            return values
        return tf.boolean_mask(values, self.present)

    def blanked(self, values: Any = None) -> Any:
        values = self.batch[self.feature.name] if values is None else values
        return values if self.real is None else tf.where(self.real, values, tf.zeros_like(values))

    def normalized(self, scale: Any, offset: Any, bounds: Sequence[Any], settings: Scaling) -> Any:
        feature, values = self.feature, self.batch[self.feature.name]
        is_plain = feature.staged_dtype == "float32" and not (
            feature.is_affine or feature.companions
        )
        if is_plain and settings.normalize == "none" and not settings.clip:
            return self.blanked(tf.identity(values))
        batch = scaling.flattened(feature, self.batch) if feature.varies else self.batch
        result = scaling.scaled(
            feature, batch, scale, offset, tf, bounds if settings.clip else None
        )
        return values.with_flat_values(result) if feature.varies else self.blanked(result)
