"""Describes how a user's `preprocessing_fn`, the step, changes the features of a job."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.format.features import Feature, features_from_json


@dataclasses.dataclass(frozen=True)
class StepOutput:
    """One feature that the step adds, replaces or drops.

    Attributes:
        feature: The feature as it is stored, with its values already transformed. It is None if the
            step drops the feature.
        needs: The inputs that the output is computed from. Only a split that has all of them gets
            the output.
        padded_like: The inputs whose padding the output shares. The output is zero wherever all of
            them are padding.
    """

    feature: Feature | None
    needs: Sequence[str] = ()
    padded_like: Sequence[str] = ()


def finished(
    features: Mapping[str, Feature], outputs: Mapping[str, StepOutput]
) -> dict[str, Feature]:
    """Returns the features of one split as they are after the user's `preprocessing_fn`."""
    result: dict[str, Feature | None] = dict(features)
    for name, output in outputs.items():
        if all(needed in features for needed in output.needs):
            result[name] = output.feature
    return {name: feature for name, feature in result.items() if feature}


def needs_of(outputs: Mapping[str, StepOutput]) -> set[str]:
    """Returns the names of all inputs that any of the outputs is computed from."""
    return {name for output in outputs.values() for name in output.needs}


def to_json(outputs: Mapping[str, StepOutput]) -> dict[str, Any]:
    entries = {}
    for name, output in outputs.items():
        feature = output.feature.to_json() if output.feature else None
        entries[name] = vars(output) | {"feature": feature}
    return entries


def from_json(entries: Mapping[str, Any]) -> dict[str, StepOutput]:
    features = features_from_json({n: e["feature"] for n, e in entries.items() if e["feature"]})
    return {
        n: StepOutput(features.get(n), e["needs"], e["padded_like"]) for n, e in entries.items()
    }
