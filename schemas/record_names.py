"""Says what a record's id and group are, for `shardmill remove` and for the runs that follow it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from schemas.dataset import Schema
from shardmill.format.features import Feature

# If a job names no `id_feature`, the first of these sets of features that its records have is
# their id. They are a file's path, a sensor's series, and a Sentinel-2 tile.
_USUAL_IDS = (("id",), ("group", "series"), ("series",), ("location", "tile_id"), ("tile_id",))


@dataclasses.dataclass(frozen=True)
class RecordNames:
    """The features that give the id and the group of a split's records.

    The views of a video and the windows of a clip have the same id.

    Attributes:
        id_features: The features whose values, joined by `/`, are the id. There may be none.
        group_features: The feature that holds the group, if there is one.
    """

    id_features: tuple[str, ...]
    group_features: tuple[str, ...]

    @classmethod
    def of(cls, schema: Schema, split: str) -> "RecordNames":
        """Finds the features for a split, or for a part that several splits share."""
        single = {name for name, f in schema.features(split).items() if _can_name(f)}
        usual = next((names for names in _USUAL_IDS if single.issuperset(names)), ())
        group = schema.group_feature or ("group" if "group" in single else None)
        return cls((schema.id_feature,) if schema.id_feature else usual, (group,) if group else ())

    def ids(self, columns: Mapping[str, Any]) -> list[str]:
        """Returns the id of each record in a batch, or an empty list if records have no ids."""
        return _joined(columns, self.id_features)

    def groups(self, columns: Mapping[str, Any]) -> list[str]:
        """Returns the group of each record in a batch, or an empty list if there are no groups."""
        return _joined(columns, self.group_features)


def _can_name(feature: Feature) -> bool:
    """Tells whether a feature is one text or integer, which is stored as decoding gave it."""
    is_plain = feature.stored and not (feature.shape or feature.analyzed or feature.label)
    return is_plain and feature.dtype in ("string", "int64")


def _joined(columns: Mapping[str, Any], names: tuple[str, ...]) -> list[str]:
    rows = zip(*(columns[name] for name in names), strict=True)
    return ["/".join(filter(None, map(_text, row))) for row in rows]


def _text(value: object) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
