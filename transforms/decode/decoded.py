"""What the decode stage takes and gives."""

import dataclasses
from collections.abc import Iterable, Sequence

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
        """As they are stored, so with each of the schema's `parts` in place of its splits."""
        return self.tally.load().splits

    def parts_by_split(self) -> dict[str, list[str]]:
        """The splits as the manifest will name them, each with its keys in `splits`."""
        schema = self.schema.load()
        parts: dict[str, list[str]] = {}
        for part in self.splits:
            for split in schema.splits_of(part):
                parts.setdefault(split, []).append(part)
        return dict(sorted(parts.items()))

    def parts_of(self, splits: Iterable[str]) -> list[str]:
        """The keys in `splits` that hold these splits' records, each once."""
        parts = self.parts_by_split()
        return sorted({part for split in splits for part in parts[split]})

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
