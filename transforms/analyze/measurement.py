"""The measure stage: statistics of the records as the job decoded them, for drift and warnings.

It only adds up the totals that decoding left with each chunk, so it needs no TensorFlow and runs
for an append too. The statistics that values are scaled by come from the analyze stage.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from schemas.errors import UsageError, first_few
from schemas.shared_options import SharedOptions
from shardmill import storage
from shardmill.format import split_patterns
from shardmill.format.features import Feature
from transforms.decode import totals
from transforms.shuffle.repeats import Compared
from transforms.staging import chunks
from transforms.staging.folder import Staging
from transforms.staging.values import StagedValue, stage_value
from transforms.tasks import Stage, Task

CHUNKS_PER_TASK = 48  # starting a task costs more than reading the totals of many chunks


@dataclasses.dataclass(frozen=True)
class Measurement:
    """What is known about a set of records, by feature.

    Attributes:
        statistics: The statistics of the values, as `statistics_of` gives them.
        records: How much whole records differ from each other. It has their `count`, and the mean
            and the standard deviation of each record's `mean` and of each record's `spread`. The
            spread is the square root of the record's standard deviation.
    """

    statistics: dict[str, Any] = dataclasses.field(default_factory=dict)
    records: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """The measurement of a run's `analyzed` splits, and that of `all` its splits."""

    analyzed: Measurement
    all: Measurement


@dataclasses.dataclass(frozen=True)
class Measured(Compared):
    """The state of a run after measuring.

    Attributes:
        analyzed_splits: The splits that the data set's statistics come from. There are none if the
            run takes its statistics from another run.
    """

    analyzed_splits: list[str]
    measurements: StagedValue[Measurements]


class _ChunkRange(NamedTuple):
    split: str
    start: int
    stop: int


@dataclasses.dataclass(frozen=True)
class MeasureRecords(Stage[Compared, Measured]):
    """Takes a `Compared` run and gives a `Measured` one.

    Attributes:
        analyzes: Whether this run computes statistics of its own to scale by.
    """

    staging: Staging
    settings: SharedOptions
    analyzes: bool
    task_noun = "groups of chunks to measure"

    def list_tasks(self, state: Compared) -> list[Task]:
        tasks: list[Task] = []
        for name, split in state.splits.items() if state.schema.load().analyzed else ():
            for start in range(0, len(split.chunks), CHUNKS_PER_TASK):
                work = _ChunkRange(name, start, start + CHUNKS_PER_TASK)
                weight = sum(chunk.totals_size for chunk in split.chunks[work.start : work.stop])
                tasks.append(Task(str(len(tasks)), weight, work))
        return tasks

    def run_task(self, state: Compared, work: _ChunkRange) -> tuple[str, np.ndarray]:
        folder, group = self.staging.root, state.splits[work.split].chunks[work.start : work.stop]
        read = storage.map_in_parallel(lambda c: chunks.read_totals(folder, c), group, folder)
        return work.split, totals.add_up(read, read[0].shape[1])

    def combine(self, state: Compared, results: list[tuple[str, np.ndarray]]) -> Measured:
        features, splits = state.schema.load().analyzed, []
        if self.analyzes:
            splits = choose_analyzed_splits(self.settings.analyze, state.parts_by_split())

        def measure(parts: list[str]) -> Measurement:
            chosen = [task_totals for part, task_totals in results if part in parts]
            return measurement_of(totals.add_up(chosen, totals.num_columns(features)), features)

        measurements = Measurements(measure(state.parts_of(splits)), measure(list(state.splits)))
        staged = stage_value(self.staging, "measurements", measurements, Measurements)
        return Measured(**vars(state), analyzed_splits=splits, measurements=staged)


def choose_analyzed_splits(pattern: str | None, available: Iterable[str]) -> list[str]:
    """Returns the splits that `--analyze` names: by default those for training, or else all."""
    available = sorted(available)
    matched = split_patterns.matching(pattern or split_patterns.TRAINING, available)
    if not matched and pattern not in (None, split_patterns.TRAINING):
        names = first_few(available, limit=20)
        raise UsageError(f"--analyze {pattern} matches none of the splits: {names}")
    return matched or available


def measurement_of(all_totals: np.ndarray, features: Mapping[str, Feature]) -> Measurement:
    """Turns the totals of some records into their measurement. An empty feature is left out."""
    measurement = Measurement()
    for name, span in totals.column_spans(features).items():
        of_channels = all_totals[:, span][:, : -totals.RECORD_COLUMNS]
        of_records = all_totals[:, span][:, -totals.RECORD_COLUMNS :]
        if of_channels[totals.COUNT].any():
            measurement.statistics[name] = statistics_of(of_channels, features[name])
            low, _, count, mean_above_low, m2 = of_records
            mean, spread = np.stack([low + mean_above_low, np.sqrt(m2 / count)], axis=1).tolist()
            measurement.records[name] = {"count": int(count[0]), "mean": mean, "spread": spread}
    return measurement


def statistics_of(channel_totals: np.ndarray, feature: Feature) -> dict[str, Any]:
    """Returns a feature's dequantized statistics, as the manifest has them.

    Args:
        channel_totals: The totals `[5, channels]` of the feature's stored values.

    Returns:
        The `count`, `min`, `max`, `mean` and `std` of all values, and under `per_channel` a list of
        each. Where there are no values, all but the count are None.
    """
    stored_low, stored_high, count, mean_above_low, m2 = channel_totals
    scale, offset, has_values = np.array(feature.scale), np.array(feature.offset), count > 0
    start = np.where(has_values, stored_low, 0) * scale + offset
    end = np.where(has_values, stored_high, 0) * scale + offset
    low, high = np.minimum(start, end), np.maximum(start, end)  # the scale may be negative
    mean = start + mean_above_low * scale
    std = np.sqrt(m2 / np.maximum(count, 1)) * np.abs(scale)

    per_channel: dict[str, list[Any]] = {"count": [int(n) for n in count]}
    for key, row in {"min": low, "max": high, "mean": mean, "std": std}.items():
        per_channel[key] = [value if n else None for value, n in zip(row.tolist(), count)]
    if not has_values.any():
        nothing = dict.fromkeys(("min", "max", "mean", "std"))
        return {"count": 0, **nothing, "per_channel": per_channel}

    # Far from zero, the last digits of the channels' means are not small next to the spread. So
    # the means are counted from one of the values, which keeps those digits.
    origin = start[has_values][0]
    distances = (start - origin) + mean_above_low * scale
    middle = np.average(distances, weights=count)
    return {
        "count": int(count.sum()),
        "min": float(low[has_values].min()),
        "max": float(high[has_values].max()),
        "mean": float(origin + middle),
        "std": float(np.sqrt(np.average(std**2 + (distances - middle) ** 2, weights=count))),
        "per_channel": per_channel,
    }
