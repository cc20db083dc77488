"""The graph's table of statistics as the manifest holds them, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from schemas.errors import JobError
from shardmill.format.features import Feature
from transforms.analyze.analysis import Scaling, Statistics
from transforms.analyze.measurement import NAMES, listed

_OF_NOTHING = (0.0, np.inf, -np.inf, 0.0, 0.0)


def describe(table: np.ndarray, features: Mapping[str, Feature], scaling: Scaling) -> Statistics:
    """From the table that the graph gives."""
    statistics, normalization = {}, {}
    start = 0
    for name, feature in features.items():
        part = table[:, start : start + feature.num_channels]
        start += feature.num_channels
        if not np.isfinite(part[:, part[0] > 0]).all():  # the input was checked when it was decoded
            raise JobError(f"the job's preprocessing_fn gives NaN or infinity for {name}.")
        overall = {key: values[0] for key, values in listed(part[5:10, :1]).items()}
        statistics[name] = overall | {"per_channel": listed(part[:5])}
        rows = (part[10:] if scaling.per_channel else part[10:, 0]).tolist()
        normalization[name] = {"scale": rows[0], "offset": rows[1]}
        if scaling.percentiles:
            normalization[name]["percentiles"] = rows[2:4]
        if scaling.clip:
            normalization[name]["clip"] = rows[4:6]
    return Statistics(statistics, normalization)


def channel_table(statistics: Mapping[str, Any], features: Mapping[str, Feature]) -> np.ndarray:
    """A manifest's statistics as the graph takes them: [5, channels]."""
    return np.array(
        [
            [
                nothing if value is None else value
                for name in features
                for value in statistics[name]["per_channel"][key]
            ]
            for key, nothing in zip(NAMES, _OF_NOTHING, strict=True)
        ],
        np.float64,
    )
