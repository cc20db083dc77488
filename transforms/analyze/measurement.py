"""Statistics of a set of records as the job decoded them, from their reduction. No TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.format.features import Feature
from transforms.decode.totals import RECORD_COLUMNS, column_spans

# A statistic is a float64 vector with an entry for each channel of each analyzed feature.
NAMES = ("count", "min", "max", "mean", "std")


@dataclasses.dataclass(frozen=True)
class Measurement:
    """By feature.

    Attributes:
        statistics: As the manifest has them.
        records: Their `count`, and the mean and standard deviation, over records, of each record's
            `mean` and of its `spread`, the root of its standard deviation.
    """

    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    records: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Measured:
    """Of a run's `analyzed` splits, and of `all` of them."""

    analyzed: Measurement = dataclasses.field(default_factory=Measurement)
    all: Measurement = dataclasses.field(default_factory=Measurement)


def measurement_of(reduction: np.ndarray, features: Mapping[str, Feature]) -> Measurement:
    found = Measurement()
    for name, span in column_spans(features).items():
        part = reduction[:, span]
        channels, records = part[:, :-RECORD_COLUMNS], part[:, -RECORD_COLUMNS:]
        if channels[2].any():
            found.statistics[name] = _statistics(channels, features[name])
            low, _, count, above, m2 = records
            means, spreads = np.stack([low + above, np.sqrt(m2 / count)], axis=1).tolist()
            found.records[name] = {"count": int(count[0]), "mean": means, "spread": spreads}
    return found


def _statistics(channels: np.ndarray, feature: Feature) -> dict[str, Any]:
    low, high, count, above, m2 = channels
    scale, offset, has_values = np.array(feature.scale), np.array(feature.offset), count > 0
    start, end = (np.where(has_values, x, 0) * scale + offset for x in (low, high))
    low, high = np.minimum(start, end), np.maximum(start, end)
    std = np.sqrt(m2 / np.maximum(count, 1)) * np.abs(scale)
    # Counted from one of the values, the means keep the digits that the spread needs.
    origin = start[has_values][0]
    means = (start - origin) + above * scale
    middle = np.average(means, weights=count)
    overall = {
        "count": int(count.sum()),
        "min": float(low[has_values].min()),
        "max": float(high[has_values].max()),
        "mean": float(origin + middle),
        "std": float(np.sqrt(np.average(std**2 + (means - middle) ** 2, weights=count))),
    }
    return overall | {"per_channel": listed(np.stack([count, low, high, origin + means, std]))}


def listed(rows: np.ndarray) -> dict[str, list[Any]]:
    counts = [int(count) for count in rows[0]]
    return {"count": counts} | {
        key: [value if count else None for value, count in zip(row.tolist(), counts, strict=True)]
        for key, row in zip(NAMES[1:], rows[1:], strict=True)
    }
