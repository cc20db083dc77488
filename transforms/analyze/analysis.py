"""What the analyze stage is told and what it gives. Neither needs TensorFlow."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from schemas import step_outputs
from schemas.errors import UsageError, first_few
from shardmill.format import split_patterns
from shardmill.format.manifest import Manifest
from transforms.analyze.measurement import Measured
from transforms.io import storage
from transforms.staging.values import StagedValue


@dataclasses.dataclass(frozen=True)
class Scaling:
    """`--normalize`, `--range`, `--per-channel`, `--percentiles` where they count, and `--clip`."""

    normalize: str
    range: tuple[float, float]
    per_channel: bool
    percentiles: tuple[float, float] | None = None
    clip: bool = False


@dataclasses.dataclass(frozen=True)
class Statistics:
    """By feature, as the manifest has them under `statistics` and in `transform`."""

    features: dict[str, Any]
    normalization: dict[str, Any]
    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest) -> "Statistics":
        transform = manifest["transform"]
        return cls(manifest["statistics"], transform["normalization"], transform.get("outputs", {}))

    def made(self) -> dict[str, step_outputs.StepOutput]:
        """What a `preprocessing_fn` adds, changes and drops."""
        return step_outputs.from_json(self.outputs)


@dataclasses.dataclass(frozen=True)
class Analysis:
    """
    Attributes:
        transform: The folder with `transform_fn/` and its metadata.
        splits: Those that were analyzed. None were if the statistics are another run's.
        measured: This run's own records.
    """

    transform: str
    statistics: StagedValue[Statistics]
    splits: list[str]
    measured: StagedValue[Measured]

    def transform_files(self) -> dict[str, bytes]:
        """By relative path."""
        paths = (found.path for found in storage.walk(self.transform))
        return {path.removeprefix(f"{self.transform}/"): storage.read(path) for path in paths}


def analyzed_splits(pattern: str | None, available: Iterable[str]) -> list[str]:
    """The splits that `--analyze` names. By default those for training, or all if there is none."""
    available = sorted(available)
    matched = split_patterns.matching(pattern or split_patterns.TRAINING, available)
    if not matched and pattern not in (None, split_patterns.TRAINING):
        names = first_few(available, limit=20)
        raise UsageError(f"--analyze {pattern} matches none of the splits: {names}")
    return matched or available
