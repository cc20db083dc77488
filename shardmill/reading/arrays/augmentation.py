"""Cutting, sampling and flipping a batch of stored arrays, alike for every feature of a record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.format import padding
from shardmill.format.features import Feature
from shardmill.reading.form import with_steps, with_time_axis

_Changed = tuple[dict[str, Feature], dict[str, Any]]


def with_max_frames(features: dict[str, Feature], batch: dict[str, Any], count: int) -> _Changed:
    features, batch = dict(features), dict(batch)
    for name, feature in with_time_axis(features).items():
        if feature.varies:
            features[name] = with_steps(feature, count)
            _fill(features[name], [row[:count] for row in batch[name]], batch, 0)
    return features, batch


def sample_time(
    features: dict[str, Feature],
    batch: dict[str, Any],
    count: int,
    generators: Sequence[np.random.Generator],
) -> _Changed:
    """Draws `count` real steps without replacement, in order; padding fills up behind them."""
    timed = with_time_axis(features)
    reals = [_real_steps(feature, batch) for feature in timed.values()]
    drawn = []
    for generator, *own in zip(generators, *reals):
        real = np.flatnonzero(np.any(own, axis=0))
        drawn.append(np.sort(real[np.argsort(generator.random(len(real)))[:count]]))
    features, batch = dict(features), dict(batch)
    for name, feature in timed.items():
        features[name] = with_steps(feature, count, mask=None)
        rows = [row[steps] for row, steps in zip(batch[name], drawn)]
        _fill(features[name], rows, batch, -1 if feature.label else 0)
    return features, batch


def flip(
    features: dict[str, Feature], batch: dict[str, Any], generators: Sequence[np.random.Generator]
) -> None:
    """Flips each record along `y` and along `x`, each with probability one half."""
    for row, generator in enumerate(generators):
        flipped = [axis for axis, coin in zip("yx", generator.random(2)) if coin < 0.5]
        for name, feature in features.items():
            if axes := [feature.axes.index(axis) for axis in flipped if axis in feature.axes]:
                batch[name][row] = np.flip(batch[name][row], tuple(axes)).copy()


def _real_steps(feature: Feature, batch: dict[str, Any]) -> Any:
    real = padding.real_steps_after_scaling(feature, batch, np)
    return [np.ones(len(row), bool) for row in batch[feature.name]] if real is None else real


def _fill(feature: Feature, rows: list[np.ndarray], batch: dict[str, Any], blank: int) -> None:
    """Enters the rows, padded to the feature's steps, and their lengths."""
    dense = np.empty((len(rows), *feature.fixed_shape), rows[0].dtype)
    dense[:] = b"" if feature.dtype == "string" else np.array(blank).astype(dense.dtype)
    for target, row in zip(dense, rows):
        target[: len(row)] = row
    batch[feature.name] = dense
    batch[str(feature.length)] = np.array(list(map(len, rows)), np.int64)
