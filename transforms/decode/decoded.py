"""What the decode stage takes and gives."""

import dataclasses
from collections.abc import Sequence

from schemas.dataset import Schema
from shardmill.format.features import Feature
from transforms.decode.tally import SplitTally, Tally
from transforms.io.units import Unit
from transforms.staging.stored import Stored


@dataclasses.dataclass(frozen=True)
class Planned:
    schema: Stored[Schema]
    units: Stored[list[Unit]]


@dataclasses.dataclass(frozen=True)
class Decoded:
    """`tally` is the sum over all units, and names their runs."""

    schema: Stored[Schema]
    tally: Stored[Tally]

    @property
    def splits(self) -> dict[str, SplitTally]:
        return self.tally.load().splits

    def classes(self) -> Sequence[str] | None:
        """The schema's, or else the names that occur."""
        schema = self.schema.load()
        if schema.classes is not None or not schema.labels_are_names:
            return schema.classes
        found = {name for split in self.splits.values() for name in split.labels}
        by_number = schema.numbered_classes and all(name.isdecimal() for name in found)
        order = (
            (lambda name: (len(name.lstrip("0")), name.lstrip("0"), name)) if by_number else None
        )
        return [*schema.first_classes, *sorted(found - {*schema.first_classes}, key=order)]

    def features(self, split: str) -> dict[str, Feature]:
        return self.schema.load().features(split) | self.splits[split].extra

    def staged_features(self, split: str) -> dict[str, Feature]:
        return self.schema.load().staged_features(split) | self.splits[split].extra
