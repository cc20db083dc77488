"""What the analyze stage is told and what it gives. Neither needs TensorFlow."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from schemas.errors import UsageError, some
from shardmill.format import split_patterns
from transforms.analyze.measurement import Measured
from transforms.io import storage
from transforms.staging.stored import Stored


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`--normalize`, `--range` and `--per-channel`."""

    normalize: str
    range: tuple[float, float]
    per_channel: bool


@dataclasses.dataclass(frozen=True)
class Statistics:
    """By feature, as the manifest has them under `statistics` and `transform.normalization`."""

    features: dict[str, Any]
    normalization: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """
    Attributes:
        transform: The folder with `transform_fn/` and `transformed_metadata/`.
        splits: Those that were analyzed. None were if the statistics are another run's.
        measured: This run's own records.
    """

    transform: str
    statistics: Stored[Statistics]
    splits: list[str]
    measured: Stored[Measured]

    def transform_files(self) -> dict[str, bytes]:
        """By relative path."""
        paths = (found.path for found in storage.walk(self.transform))
        return {path.removeprefix(f"{self.transform}/"): storage.read(path) for path in paths}


def analyzed_splits(pattern: str | None, available: Iterable[str]) -> list[str]:
    """The splits that `--analyze` names. By default those for training, or all if there is none."""
    available = sorted(available)
    matched = split_patterns.matching(pattern or split_patterns.TRAINING, available)
    if not matched and pattern not in (None, split_patterns.TRAINING):
        names = some(available, limit=20)
        raise UsageError(f"--analyze {pattern} matches none of the splits: {names}")
    return matched or available
