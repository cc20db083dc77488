"""How far new records are from the analyzed ones.

A score is a difference, divided by what is allowed: a tolerance, plus several standard errors for
the sizes of both samples. So 1 is the limit at any size, and larger samples show smaller changes.
The samples' sizes are in input records, because the values of one record are far from independent.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from transforms.analyze.measurement import Measurement

LIMIT = 1.0
_ERRORS = 4.0  # standard errors
_MEAN_TOLERANCE = 0.2  # of the values' standard deviation
_SPREAD_TOLERANCE = 0.2  # as the logarithm of a ratio
_LABEL_TOLERANCE = 0.3  # as Cohen's h: a share of 50% may become 35% or 65%
_STUCK_BY_CHANCE = 0.001
_MAX_SCORE = 1000.0


class Score(NamedTuple):
    value: float
    reason: str


@dataclasses.dataclass(frozen=True)
class Sample:
    """
    Attributes:
        size: In input records.
        label_shares: Of the records that have each label, or of the pixels.
    """

    size: int
    label_shares: dict[str, float]
    measurement: Measurement


def sample_of(splits: Iterable[Mapping[str, Any]], size: int, measurement: Measurement) -> Sample:
    """`splits` have `num_records` and `label_counts`."""
    labelled = [split for split in splits if split["label_counts"]]
    counts = sum((Counter(split["label_counts"]) for split in labelled), Counter[str]())
    records = sum(split["num_records"] for split in labelled)
    is_map = max(counts.values(), default=0) > records
    total = counts.total() if is_map else records
    return Sample(size, {label: count / total for label, count in counts.items()}, measurement)


def feature_scores(old: Sample, new: Sample) -> dict[str, Score]:
    names = (name for name in new.measurement.statistics if name in old.measurement.statistics)
    return {name: max(_feature_scores(name, old, new)) for name in names}


def label_score(old: Sample, new: Sample) -> tuple[float, str] | None:
    """Of the label whose share has moved the most, and that label."""
    if not old.label_shares or not new.label_shares:
        return None

    def angle(sample: Sample, label: str) -> float:  # its standard error is the same at any share
        return 2 * math.asin(math.sqrt(sample.label_shares.get(label, 0)))

    allowed = _LABEL_TOLERANCE + _ERRORS * math.sqrt(1 / old.size + 1 / new.size)
    labels = old.label_shares | new.label_shares
    return max((abs(angle(new, label) - angle(old, label)) / allowed, label) for label in labels)


def _feature_scores(name: str, old: Sample, new: Sample) -> Iterable[Score]:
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
    # One value a record and channel, with long tails, is the least that a sample can tell.
    if typical > 0 and min(old_size, new_size) >= 5:
        ratio = math.log(max(new_typical / typical, 1e-3))
        yield _score(
            ratio, _SPREAD_TOLERANCE + errors, f"{spreads}; {new_typical:.4g} within a channel"
        )
    if was["std"] > 0 and now["std"] == 0 and now["count"] >= 30:
        yield Score(_MAX_SCORE, spreads)
    yield from _stuck_channels(was["per_channel"], now["per_channel"], min(old_size, new_size))


def _stuck_channels(was: Mapping[str, Any], now: Mapping[str, Any], size: int) -> Iterable[Score]:
    """A sparse channel may well have one value for a night, so this goes by how likely that is."""
    for index, (std, value) in enumerate(zip(was["std"], now["min"])):
        if size >= 5 and std and value is not None and value == now["max"][index]:
            gap = was["mean"][index] - value
            reach = max(was["max"][index] - value, value - was["min"][index])
            # Two bounds on the share of that value: Cantelli's, and one from the range.
            share = min(std**2 / (std**2 + gap**2), 1 - (std**2 + gap**2) / reach**2)
            surprise = -size * math.log(max(share, 0.1))
            reason = f"channel {index} is always {value:.4g}"
            yield _score(surprise, math.log(len(was["std"]) / _STUCK_BY_CHANCE), reason)


def _shared_channels(was: Mapping[str, Any], now: Mapping[str, Any]) -> np.ndarray:
    """The old and the new means and deviations, of the channels that have values in both."""
    rows = [statistics["per_channel"][key] for statistics in (was, now) for key in ("mean", "std")]
    table = np.array(rows, float)
    return table[:, np.isfinite(table).all(axis=0)]


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2))) if len(values) else 0.0


def _score(gap: float, allowed: float, reason: str) -> Score:
    return Score(min(abs(gap) / max(allowed, 1e-300), _MAX_SCORE), reason)
