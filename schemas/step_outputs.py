"""What a `preprocessing_fn` makes of the features that a job has declared."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.format.features import Feature, features_from_json


@dataclasses.dataclass(frozen=True)
class StepOutput:
    """
    Attributes:
        feature: As it is stored, with finished values. None if it is dropped.
        needs: The inputs that it is computed from. Only a split that has them all gets it.
        padded_like: Where none of these inputs has a real value, it is zero.
    """

    feature: Feature | None
    needs: Sequence[str] = ()
    padded_like: Sequence[str] = ()


def finished(
    features: Mapping[str, Feature], outputs: Mapping[str, StepOutput]
) -> dict[str, Feature]:
    """One split's features behind the step."""
    made = {n: o.feature for n, o in outputs.items() if features.keys() >= {*o.needs}}
    return {name: feature for name, feature in {**features, **made}.items() if feature}


def needs_of(outputs: Mapping[str, StepOutput]) -> set[str]:
    return {name for output in outputs.values() for name in output.needs}


def to_json(outputs: Mapping[str, StepOutput]) -> dict[str, Any]:
    return {n: vars(o) | {"feature": o.feature and o.feature.to_json()} for n, o in outputs.items()}


def from_json(entries: Mapping[str, Any]) -> dict[str, StepOutput]:
    features = features_from_json({n: e["feature"] for n, e in entries.items() if e["feature"]})
    return {
        n: StepOutput(features.get(n), e["needs"], e["padded_like"]) for n, e in entries.items()
    }
