"""Declares the output of a job: the features of each split, and the classes."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from schemas.file_tables import FileTables
from schemas.folds import Deal
from shardmill.format.features import Feature, features_from_json, features_to_json, label_among

PIPELINE_JOB = "beam"  # the job's name in the manifest of a data set from `WriteDataset`


@dataclasses.dataclass(frozen=True)
class Schema:
    """The features and classes of a data set, which a job declares before it decodes anything.

    Most jobs have the same features in every split, and use `Schema.of`. This schema has other
    features in the splits whose names end in `/frames`:

        frames = Feature("frames", shape=(None, 3), axes=("time", "channel"))
        mean = Feature("mean", shape=(3,))
        Schema({"*/frames": {"frames": frames}, "*": {"mean": mean}})

    Attributes:
        groups: The features by name, for each glob pattern of split names. A split has the features
            of the first pattern that it matches.
        classes: The class names, in the order of their labels.
        labels_are_names: Whether decoding gives class names in place of numbers. Without `classes`,
            the classes are then the names that occur in the input, sorted.
        class_ids: The id that the source itself uses for each class.
        num_classes: The least number of classes, for a data set whose class names are unknown.
        details: Facts that planning has learned and decoding needs. They must survive a round trip
            through JSON.
        true_colour: The names of the channels that the report shows as red, green and blue.
        first_classes: If the classes are found in the input, these classes get the first labels,
            whether they occur or not.
        id_feature: The feature that identifies an input record. An id that occurs twice gives a
            warning.
        group_feature: The feature that groups records, such as a speaker. A group that is in both
            training and evaluation gives a warning.
        given_features: The features that come from file names or tables, and not from decoding.
        numbered_classes: Whether the classes that are found are sorted as numbers, provided that
            all their names are numbers.
        tables: The rows of `--metadata` and `--split-list`. The manifest does not keep them.
        parts: The splits that each part belongs to. A part is a set of records that several splits
            share and that is stored once. Decoding gives the part's name in place of a split's.
        step_inputs: The staged features that a `preprocessing_fn` gets besides the analyzed ones.
        step_file: The SHA-256 of the file that `--preprocess` names.
        dropped_label: The name of the job's own label, if `--no-labels` or a list of labels has
            taken it out of the features. Decoding may still give it, and it is then ignored.
        deal: What planning has dealt for `--folds` or `--stratify`.
        suffixed_splits: Whether folders such as `dev-clean` name splits. This is False for a data
            set of release 0.1.0 or 0.2.0, and stays so when records are appended to it.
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
    dropped_label: str | None = None
    deal: Deal | None = None
    suffixed_splits: bool = True

    @classmethod
    def of(cls, features: Sequence[Feature], **rest: Any) -> "Schema":
        """Returns a schema whose splits all have the same features.

            features = [Feature("x", shape=(3,)), Feature("label", "int64", label=True)]
            schema = Schema.of(features, classes=["sit", "walk"])

        Args:
            features: The features of every record.
            rest: Any other attributes of the schema, such as `classes`.
        """
        return cls({"*": by_name(features)}, **rest)

    def __post_init__(self) -> None:
        analyzed = self.analyzed
        for group in self.groups.values():
            if sum(feature.label for feature in group.values()) > 1:
                raise ValueError("A split may have at most one label feature.")
            for name in filter(None, (self.id_feature, self.group_feature)):
                if name not in group or group[name].shape:
                    raise ValueError(
                        f"{name!r} is the id_feature or the group_feature, so it must be a feature "
                        "with one value for each record, in every split."
                    )
            for name, feature in group.items():
                if feature.encoding == "float16":
                    raise ValueError(
                        f"feature {name!r}: the encoding float16 cannot be declared. Declare a "
                        "list or a tensor, and pass --dtype float16."
                    )
                if absent := [other for other in feature.companions if other not in group]:
                    raise ValueError(
                        f"The feature {name!r} refers to {absent[0]!r}, which is absent from its "
                        "split. Declare that feature too."
                    )
                if analyzed.get(name, feature) != feature:
                    raise ValueError(
                        f"The analyzed feature {name!r} differs between splits. Declare it in the "
                        "same way everywhere, or give each form its own name."
                    )

    def features(self, split: str) -> dict[str, Feature]:
        """Returns the features of a split by name, as in `schema.features("train")["x"]`."""
        return next(dict(g) for key, g in self.groups.items() if fnmatch.fnmatchcase(split, key))

    def staged_features(self, split: str) -> dict[str, Feature]:
        """Returns a split's features in the form in which decoding stages them.

        They differ from `features` only if the classes are still to be found in the input. The
        label is then a string.
        """
        return self._staged(self.features(split))

    def all_staged(self) -> dict[str, Feature]:
        """Returns the staged features of all splits together, by name."""
        staged = {}
        for group in self.groups.values():
            staged.update(self._staged(group))
        return staged

    def _staged(self, features: Mapping[str, Feature]) -> dict[str, Feature]:
        are_names = self.labels_are_names and self.classes is None
        return {
            name: Feature(name, "string", f.shape, f.axes) if f.label and are_names else f
            for name, f in features.items()
        }

    def as_decoded(self) -> "Schema":
        """Returns the schema without the features that come from file names or tables."""
        return self.without(self.given_features)

    def without(self, names: Collection[str]) -> "Schema":
        """Returns a copy without the named features, as in `schema.without(["speaker"])`."""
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
        """Returns the splits that a part belongs to. Any other name is a split of its own."""
        return self.parts.get(part, (part,))

    def label(self, split: str) -> Feature | None:
        """Returns the label feature of a split, or None if the split has no label."""
        return label_among(self.features(split))

    @property
    def analyzed(self) -> dict[str, Feature]:
        """The features of all splits that get statistics and are scaled, by name."""
        return {n: f for group in self.groups.values() for n, f in group.items() if f.analyzed}

    @property
    def transform_inputs(self) -> dict[str, Feature]:
        """The features that the saved transform takes, by name.

        They are the analyzed features, the `step_inputs`, and the companions of both, such as a
        feature's length or mask.
        """
        inputs = self.analyzed | dict(self.step_inputs)
        for group in self.groups.values():
            for feature in group.values():
                if feature.analyzed or feature.name in self.step_inputs:
                    inputs.update({name: group[name] for name in feature.companions})
        return inputs

    def to_json(self) -> dict[str, Any]:
        """Returns the schema in types that JSON can hold."""
        groups = [[pattern, features_to_json(group)] for pattern, group in self.groups.items()]
        tables = self.tables.to_json() if self.tables else None
        inputs = features_to_json(self.step_inputs)
        deal = vars(self.deal) if self.deal else None
        return vars(self) | {
            "groups": groups,
            "tables": tables,
            "step_inputs": inputs,
            "deal": deal,
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Schema":
        """Returns the schema that `to_json` has turned into `entry`."""
        groups = {pattern: features_from_json(group) for pattern, group in entry["groups"]}
        tables = FileTables.from_json(entry["tables"]) if entry.get("tables") else None
        inputs = features_from_json(entry.get("step_inputs", {}))
        deal = Deal(**entry["deal"]) if entry.get("deal") else None
        converted = {"groups": groups, "tables": tables, "step_inputs": inputs, "deal": deal}
        return cls(**{"suffixed_splits": False, **entry, **converted})


def by_name(features: Sequence[Feature]) -> dict[str, Feature]:
    """Returns the features by name, and raises `ValueError` if two of them share a name."""
    named = {feature.name: feature for feature in features}
    if len(named) < len(features):
        raise ValueError(f"Two features share a name: {[feature.name for feature in features]}.")
    return named
