"""Counts the new values that lie outside the range that another run has analyzed.

An append, or a run with `--transform-from`, scales by statistics that did not see its records. The
share of its values outside their minimum and maximum shows how well those statistics still fit.
"""

import dataclasses
from collections import Counter

import numpy as np

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analysis import Statistics

_SLICE_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RangeCheck:
    """Compares scaled values with the scaled minimum and maximum of the `analyzed` statistics."""

    analyzed: Statistics
    per_channel: bool

    def counts(
        self, feature: Feature, staged: cols.Columns, transformed: np.ndarray | None
    ) -> Counter[str]:
        """Returns how many real `values` a batch has of a feature, and how many are `outside`.

        Args:
            staged: The batch before the transform.
            transformed: The feature's column after the transform. It is None for a raw feature
                that is stored as it was staged.
        """
        name = feature.name
        is_clipped = "clip" in self.analyzed.normalization[name]
        if name in self.analyzed.outputs:  # only the user's preprocessing_fn can compute it
            assert transformed is not None
            if is_clipped:  # clipping has hidden which values were outside
                return Counter()
            values = cols.flat_values(transformed)
            is_real = padding.real_values_after_scaling(feature, staged | {name: values}, np)
            return self._count_scaled(name, values, is_real)
        flat = cols.flattened(feature, staged)
        if transformed is None or is_clipped:
            return self._scale_and_count(feature, flat)
        is_real = padding.real_values(feature, flat, np)
        return self._count_scaled(name, cols.flat_values(transformed), is_real)

    def _scale_and_count(self, feature: Feature, flat: cols.Columns) -> Counter[str]:
        """Scales a few rows at a time, because a long record as floats could fill the memory."""
        normalization = self.analyzed.normalization[feature.name]
        factor, shift = np.array(normalization["scale"]), np.array(normalization["offset"])
        scale, offset = factor * feature.scale, factor * feature.offset + shift
        slice_rows = max(1, _SLICE_VALUES // feature.fixed_size)
        counts = Counter(values=0, outside=0)
        for start in range(0, len(flat[feature.name]), slice_rows):
            rows = cols.take(flat, slice(start, start + slice_rows))
            values = scaling.scaled(feature, rows, np.asarray(scale), np.asarray(offset), np)
            is_real = padding.real_values(feature, rows, np)
            counts.update(self._count_scaled(feature.name, values, is_real))
        return counts

    def _count_scaled(
        self, name: str, values: np.ndarray, is_real: np.ndarray | None
    ) -> Counter[str]:
        statistics, normalization = self.analyzed.features[name], self.analyzed.normalization[name]
        if self.per_channel:
            statistics = statistics["per_channel"]
        low = np.array(statistics["min"], float) * normalization["scale"] + normalization["offset"]
        high = np.array(statistics["max"], float) * normalization["scale"] + normalization["offset"]
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # the values are rounded to float32
        is_inside = (values >= low - slack) & (values <= high + slack)
        is_real = np.broadcast_to(True if is_real is None else is_real, values.shape)
        return Counter(
            values=int(np.count_nonzero(is_real)),
            outside=int(np.count_nonzero(is_real & ~is_inside)),
        )
