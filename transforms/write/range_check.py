"""With another run's statistics: how many of the new values lie outside the analyzed range."""

import collections
import dataclasses

import numpy as np

from shardmill.format import padding, scaling
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.analyze.analysis import Statistics

_PIECE_VALUES = 1 << 20


@dataclasses.dataclass(frozen=True)
class RangeCheck:
    analyzed: Statistics
    per_channel: bool

    def counts(
        self, feature: Feature, staged: cols.Columns, finished: np.ndarray | None
    ) -> collections.Counter[str]:
        """The real `values`, and those `outside`. `finished` is what the transform has given."""
        name = feature.name
        is_clipped = "clip" in self.analyzed.normalization[name]
        if name in self.analyzed.outputs:
            assert finished is not None
            if is_clipped:  # what was outside is no longer known
                return collections.Counter()
            values = cols.flat_values(finished)
            real = padding.real_values_after_scaling(feature, staged | {name: values}, np)
            return self._count_scaled(name, values, real)
        flat = cols.flattened(feature, staged)
        if finished is None or is_clipped:
            return self._of_staged(feature, flat)
        return self._count_scaled(
            name, cols.flat_values(finished), padding.real_values(feature, flat, np)
        )

    def _of_staged(self, feature: Feature, flat: cols.Columns) -> collections.Counter[str]:
        """A few steps at a time, because a long record's values as floats would fill the memory."""
        line = self.analyzed.normalization[feature.name]
        factor, shift = np.array(line["scale"]), np.array(line["offset"])
        scale, offset = factor * feature.scale, factor * feature.offset + shift
        rows = max(1, _PIECE_VALUES // feature.fixed_size)
        counts = collections.Counter(values=0, outside=0)
        for start in range(0, len(flat[feature.name]), rows):
            piece = cols.take(flat, slice(start, start + rows))
            values = scaling.scaled(feature, piece, np.asarray(scale), np.asarray(offset), np)
            counts.update(
                self._count_scaled(feature.name, values, padding.real_values(feature, piece, np))
            )
        return counts

    def _count_scaled(
        self, name: str, values: np.ndarray, real: np.ndarray | None
    ) -> collections.Counter[str]:
        statistics = self.analyzed.features[name]
        if self.per_channel:
            statistics = statistics["per_channel"]
        line = self.analyzed.normalization[name]
        low, high = (
            np.array(statistics[key], float) * line["scale"] + line["offset"]
            for key in ("min", "max")
        )
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # float32 rounding
        outside = ~((values >= low - slack) & (values <= high + slack))
        real = np.broadcast_to(True if real is None else real, values.shape)
        return collections.Counter(
            values=int(np.count_nonzero(real)), outside=int(np.count_nonzero(outside & real))
        )
