"""Infers what a feature is from a sample of records, for `shardmill info` and the job `records`."""

import dataclasses
from typing import Any

import numpy as np

from shardmill.format import protos

# A sample ends when it has this many records, or this many bytes.
SAMPLE_RECORDS = 1000
SAMPLE_BYTES = 32 << 20


@dataclasses.dataclass
class FeatureSummary:
    """What the sampled records show of one feature or feature list.

    Attributes:
        records: The number of sampled records that have the feature.
        dtypes: The types that its values have had.
        ranges: The lowest and the highest of each measure. `length` is the number of values,
            `bytes` the size of a string, `range` the values themselves, and `steps` the length of a
            feature list.
        not_finite: The number of values that are NaN or infinite.
    """

    records: int = 0
    dtypes: set[str] = dataclasses.field(default_factory=set)
    ranges: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    not_finite: int = 0

    def note(self, measure: str, *numbers: Any) -> None:
        """Widens the range of `measure` so that it includes `numbers`."""
        known = [*self.ranges.get(measure, ()), *numbers]
        self.ranges[measure] = [min(known), max(known)]

    def add(self, values: protos.Values) -> None:
        """Takes in the values of one record, or of one step of a feature list."""
        self.note("length", 0 if values is None else len(values))
        if values is None:
            return
        self.dtypes.add(protos.kind_of(values) or "")
        if isinstance(values, list):
            if values:
                self.note("bytes", *map(len, values))
            return
        finite = values[np.isfinite(values)]
        self.not_finite += len(values) - len(finite)
        if len(finite):
            self.note("range", finite.min().item(), finite.max().item())

    def to_json(self) -> dict[str, Any]:
        dtype = "/".join(sorted(self.dtypes)) or None
        return {
            "dtype": dtype,
            "records": self.records,
            **self.ranges,
            "not_finite": self.not_finite,
        }
