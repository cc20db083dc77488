"""What a job will write: the features of each split, and the classes."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from schemas.file_tables import FileTables
from shardmill.format.features import Feature, features_from_json, features_to_json, label_among


@dataclasses.dataclass(frozen=True)
class Schema:
    """
    Attributes:
        groups: A pattern of split names to those splits' features. The first match counts.
        classes: Class names in label order.
        labels_are_names: Labels are handed over as class names. Without `classes`, the classes
            are then the names that occur, sorted.
        class_ids: The source's own id for each class.
        num_classes: How many classes there are at least, where their names are unknown.
        details: What planning learned and decoding needs. It must survive JSON.
        first_classes: Where the classes are still to be found, these come first, found or not.
        id_feature: Tells input records apart, so that one that comes twice gets a warning.
        group_feature: Records with one value of it belong on one side of training and evaluation.
        given_features: Those that come from files' names or from tables, and not from decoding.
        numbered_classes: Classes that are found are sorted as numbers, if all of them are.
        tables: What `--metadata` and `--split-list` say. The manifest does not keep them.
        true_colour: The channels that the report shows as red, green and blue.
        parts: Records that several splits list are stored once, as a part. This has each part's
            splits. Decoding hands over the part's name in place of a split's.
        step_inputs: What a `preprocessing_fn` gets besides the analyzed features, as it is staged.
        step_file: The SHA-256 of the file of `--preprocess`.
    """

    groups: Mapping[str, Mapping[str, Feature]]
    classes: Sequence[str] | None = None
    labels_are_names: bool = False
    class_ids: Sequence[int] | None = None
    num_classes: int = 0
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    true_colour: Sequence[str] = ()
    first_classes: Sequence[str] = ()
    id_feature: str | None = None
    group_feature: str | None = None
    given_features: Sequence[str] = ()
    numbered_classes: bool = False
    tables: FileTables | None = None
    parts: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    step_inputs: Mapping[str, Feature] = dataclasses.field(default_factory=dict)
    step_file: str | None = None

    @classmethod
    def of(cls, features: Sequence[Feature], **rest: Any) -> "Schema":
        """A schema whose splits all have the same features."""
        return cls({"*": by_name(features)}, **rest)

    def __post_init__(self) -> None:
        analyzed = self.analyzed
        for group in self.groups.values():
            if sum(feature.label for feature in group.values()) > 1:
                raise ValueError("a split has at most one label feature")
            for name in filter(None, (self.id_feature, self.group_feature)):
                if name not in group or group[name].shape:
                    raise ValueError(f"{name!r} must be a feature with one value for each record")
            for name, feature in group.items():
                if feature.encoding == "float16":
                    raise ValueError(
                        f"feature {name!r}: the encoding float16 cannot be declared. Declare a "
                        "list or a tensor, and pass --dtype float16"
                    )
                if absent := [other for other in feature.companions if other not in group]:
                    raise ValueError(f"feature {name!r} refers to {absent[0]!r}, which is absent")
                if analyzed.get(name, feature) != feature:
                    raise ValueError(f"the analyzed feature {name!r} differs between splits")

    def features(self, split: str) -> dict[str, Feature]:
        return next(dict(g) for key, g in self.groups.items() if fnmatch.fnmatchcase(split, key))

    def staged_features(self, split: str) -> dict[str, Feature]:
        """As `features`, but labels are strings while the classes are still to be found."""
        return self._staged(self.features(split))

    def all_staged(self) -> dict[str, Feature]:
        """The staged features of any split."""
        return {n: f for group in self.groups.values() for n, f in self._staged(group).items()}

    def _staged(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        are_names = self.labels_are_names and self.classes is None
        return {
            name: Feature(name, "string", f.shape, f.axes) if f.label and are_names else f
            for name, f in features.items()
        }

    def as_decoded(self) -> "Schema":
        """Without the features that are given from outside."""
        return self.without(self.given_features)

    def without(self, names: Collection[str]) -> "Schema":
        groups = {
            pattern: {name: f for name, f in group.items() if name not in names}
            for pattern, group in self.groups.items()
        }
        return dataclasses.replace(
            self,
            groups=groups,
            group_feature=None if self.group_feature in names else self.group_feature,
            given_features=tuple(name for name in self.given_features if name not in names),
        )

    def splits_of(self, part: str) -> Sequence[str]:
        """A name that is not among `parts` is a split that holds its own records."""
        return self.parts.get(part, (part,))

    def label(self, split: str) -> Feature | None:
        return label_among(self.features(split))

    @property
    def analyzed(self) -> dict[str, Feature]:
        return {n: f for group in self.groups.values() for n, f in group.items() if f.analyzed}

    @property
    def transform_inputs(self) -> dict[str, Feature]:
        """The analyzed features, a step's other inputs, and those that their values depend on."""
        inputs = self.analyzed | dict(self.step_inputs)
        for group in self.groups.values():
            for feature in group.values():
                if feature.analyzed or feature.name in self.step_inputs:
                    inputs.update({name: group[name] for name in feature.companions})
        return inputs

    def to_json(self) -> dict[str, Any]:
        groups = [[pattern, features_to_json(group)] for pattern, group in self.groups.items()]
        tables, inputs = self.tables and self.tables.to_json(), features_to_json(self.step_inputs)
        return vars(self) | {"groups": groups, "tables": tables, "step_inputs": inputs}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Schema":
        groups = {pattern: features_from_json(group) for pattern, group in entry["groups"]}
        tables = FileTables.from_json(entry["tables"]) if entry.get("tables") else None
        inputs = features_from_json(entry.get("step_inputs", {}))
        return cls(**{**entry, "groups": groups, "tables": tables, "step_inputs": inputs})


def by_name(features: Sequence[Feature]) -> dict[str, Feature]:
    named = {feature.name: feature for feature in features}
    if len(named) < len(features):
        raise ValueError(f"two features share a name: {[feature.name for feature in features]}")
    return named
