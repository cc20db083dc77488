"""Measures drift: how far new records are from the records that were analyzed.

A score is a difference divided by the difference that is allowed. The allowance is a fixed
tolerance plus several standard errors for the sizes of the two samples. So the limit is 1 at any
size, and larger samples reveal smaller changes. A sample's size is counted in input records,
because the values within one record are far from independent.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from transforms.analyze.measurement import Measurement

LIMIT = 1.0
_ERRORS = 4.0  # how many standard errors are allowed
_MEAN_TOLERANCE = 0.2  # of the values' standard deviation
_SPREAD_TOLERANCE = 0.2  # as the logarithm of a ratio
_LABEL_TOLERANCE = 0.3  # as Cohen's h: a share of 50% may become 35% or 65%
_STUCK_BY_CHANCE = 0.001
_MAX_SCORE = 1000.0


class Score(NamedTuple):
    """A drift score, and a phrase that says what has changed."""

    value: float
    reason: str


@dataclasses.dataclass(frozen=True)
class Sample:
    """A summary of some records, either the analyzed ones or the new ones.

    Attributes:
        size: The number of input records.
        label_shares: For each label, the share of the records, or of the pixels, that have it.
        measurement: The statistics of the features.
    """

    size: int
    label_shares: dict[str, float]
    measurement: Measurement


def sample_of(splits: Iterable[Mapping[str, Any]], size: int, measurement: Measurement) -> Sample:
    """Summarizes records from the `num_records` and `label_counts` of their splits."""
    labelled = [split for split in splits if split["label_counts"]]
    counts = sum((Counter(split["label_counts"]) for split in labelled), Counter[str]())
    records = sum(split["num_records"] for split in labelled)
    is_map = max(counts.values(), default=0) > records
    total = counts.total() if is_map else records
    return Sample(size, {label: count / total for label, count in counts.items()}, measurement)


def feature_scores(old: Sample, new: Sample) -> dict[str, Score]:
    """Returns the highest score of each feature that both samples have."""
    names = (name for name in new.measurement.statistics if name in old.measurement.statistics)
    return {name: max(_feature_scores(name, old, new)) for name in names}


def label_score(old: Sample, new: Sample) -> tuple[float, str] | None:
    """Returns the score of the label whose share has moved the most, and that label."""
    if not old.label_shares or not new.label_shares:
        return None

    # Shares are compared as angles, whose standard error is the same for any share.
    def angle(sample: Sample, label: str) -> float:
        return 2 * math.asin(math.sqrt(sample.label_shares.get(label, 0)))

    allowed = _LABEL_TOLERANCE + _ERRORS * math.sqrt(1 / old.size + 1 / new.size)
    labels = old.label_shares | new.label_shares
    return max((abs(angle(new, label) - angle(old, label)) / allowed, label) for label in labels)


def _feature_scores(name: str, old: Sample, new: Sample) -> Iterable[Score]:
    """Yields a score for each way in which a feature can change: its mean, spread and channels."""
    was, now = old.measurement.statistics[name], new.measurement.statistics[name]
    of_old, of_new = old.measurement.records.get(name), new.measurement.records[name]
    old_size = min(old.size, of_old["count"] if of_old else old.size)
    new_size = min(new.size, of_new["count"])
    # A few analyzed records say little of how much records vary.
    errors = _ERRORS * math.sqrt(1 / old_size + 1 / new_size) * (1 + 6 / old_size)
    is_known = of_old is not None and old_size >= 5

    between = of_old["mean"][1] if of_old and is_known else was["std"]
    allowed = _MEAN_TOLERANCE * was["std"] + errors * between + 1e-6 * abs(was["mean"])
    yield _score(
        now["mean"] - was["mean"], allowed, f"mean {now['mean']:.4g}, was {was['mean']:.4g}"
    )

    mean, std, new_mean, new_std = _shared_channels(was, now)
    typical, new_typical = _root_mean_square(std), _root_mean_square(new_std)
    if len(mean) > 1 and old_size >= 5:
        gap = _root_mean_square(new_mean - mean)
        allowed = (_MEAN_TOLERANCE + errors) * typical + 1e-6 * _root_mean_square(mean)
        yield _score(gap, allowed, f"its channels' means have moved by {gap:.4g}")

    spreads = f"std {now['std']:.4g}, was {was['std']:.4g}"
    if of_old and is_known and of_old["spread"][0] > 0:
        (spread, varies), new_spread = of_old["spread"], of_new["spread"][0]
        yield _score(new_spread - spread, _SPREAD_TOLERANCE / 2 * spread + errors * varies, spreads)
    # This allowance assumes the worst case: one long-tailed value for each record and channel.
    if typical > 0 and min(old_size, new_size) >= 5:
        ratio = math.log(max(new_typical / typical, 1e-3))
        yield _score(
            ratio, _SPREAD_TOLERANCE + errors, f"{spreads}; {new_typical:.4g} within a channel"
        )
    if was["std"] > 0 and now["std"] == 0 and now["count"] >= 30:
        yield Score(_MAX_SCORE, spreads)
    yield from _stuck_channels(was["per_channel"], now["per_channel"], min(old_size, new_size))


def _stuck_channels(was: Mapping[str, Any], now: Mapping[str, Any], size: int) -> Iterable[Score]:
    """Yields a score for each channel that used to vary and now has a single value.

    A sparse channel may well have one value for a night, so the score says how unlikely that is.
    """
    for index, (std, value) in enumerate(zip(was["std"], now["min"])):
        if size >= 5 and std and value is not None and value == now["max"][index]:
            gap = was["mean"][index] - value
            reach = max(was["max"][index] - value, value - was["min"][index])
            # How common can this value have been? Cantelli's inequality and the range bound that.
            share = min(std**2 / (std**2 + gap**2), 1 - (std**2 + gap**2) / reach**2)
            surprise = -size * math.log(max(share, 0.1))
            reason = f"channel {index} is always {value:.4g}"
            yield _score(surprise, math.log(len(was["std"]) / _STUCK_BY_CHANCE), reason)


def _shared_channels(was: Mapping[str, Any], now: Mapping[str, Any]) -> np.ndarray:
    """Returns the old and new means and deviations of the channels with values in both samples."""
    rows = [statistics["per_channel"][key] for statistics in (was, now) for key in ("mean", "std")]
    table = np.array(rows, float)
    return table[:, np.isfinite(table).all(axis=0)]


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if len(values) else 0.0


def _score(gap: float, allowed: float, reason: str) -> Score:
    return Score(min(abs(gap) / max(allowed, 1e-300), _MAX_SCORE), reason)
