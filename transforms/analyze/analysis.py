"""What the analyze stage is told and what it gives. Nothing here needs TensorFlow."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from schemas import step_outputs
from schemas.shared_options import SharedOptions
from shardmill import storage
from shardmill.format.manifest import Manifest
from transforms.analyze.measurement import Measured
from transforms.analyze.user_step import UserStep
from transforms.staging.values import StagedValue

DEFAULT_PERCENTILES = (2, 98)


def percentiles_to_find(settings: SharedOptions) -> tuple[float, float] | None:
    """Returns the two percentiles that scaling or clipping needs, or None if neither does."""
    if settings.normalize == "percentile":
        return settings.percentiles or DEFAULT_PERCENTILES
    return settings.percentiles if settings.clip else None


@dataclasses.dataclass(frozen=True)
class Statistics:
    """What the analysis found, by feature and as the manifest has it.

    Attributes:
        features: The `count`, `min`, `max`, `mean` and `std` before scaling.
        normalization: The `scale` and the `offset` that turn a dequantized value into a stored one.
        outputs: What a user's `preprocessing_fn` adds, changes and drops.
    """

    features: dict[str, Any]
    normalization: dict[str, Any]
    outputs: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest) -> "Statistics":
        """Returns the statistics of a published data set."""
        transform = manifest.current["transform"]
        return cls(manifest["statistics"], transform["normalization"], transform["outputs"])

    def step_outputs(self) -> dict[str, step_outputs.StepOutput]:
        """Returns `outputs` as objects."""
        return step_outputs.from_json(self.outputs)


@dataclasses.dataclass(frozen=True)
class NewTransform:
    """Asks the analyze stage to make a transform.

    Attributes:
        step: The user's `preprocessing_fn`, if there is one.
        given_statistics: Another data set's statistics by feature, to scale by in place of this
            run's own. They are used if that data set's saved transform cannot be reused.
    """

    step: UserStep | None = None
    given_statistics: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class StagedTransform:
    """A saved transform in staging. It is this run's, or a copy of another data set's.

    Attributes:
        folder: The folder that holds `transform_fn/` and its metadata.
    """

    folder: str
    statistics: StagedValue[Statistics]

    def read_files(self) -> dict[str, bytes]:
        """Returns the content of each file, by its path within the folder."""
        names = storage.files_under(self.folder)
        return {name: storage.read(storage.join(self.folder, name)) for name in names}


@dataclasses.dataclass(frozen=True)
class Analyzed(Measured):
    """The state of a run once it has the transform that its records are written with."""

    transform: StagedTransform

    @classmethod
    def of(cls, measured: Measured, transform: StagedTransform) -> "Analyzed":
        """Returns the measured state with the transform added."""
        return cls(**vars(measured), transform=transform)
