"""What becomes of bad records: they fail the pipeline, or go to a `rejected` output."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import apache_beam as beam

from schemas.errors import JobError
from transforms.io.ledger import describe_reject

REJECTED = "rejected"


class Outputs(NamedTuple):
    """`rejected` has a dict for each bad record, as a line of a data set's list of rejects has."""

    main: beam.PCollection
    rejected: beam.PCollection


class Rejecting(beam.PTransform):
    keeps_rejects = False

    def with_rejected(self) -> Self:
        """The transform then gives the pair `(main, rejected)`, and bad records do not fail it."""
        other = copy.copy(self)
        other.keeps_rejects = True
        return other

    def outputs(self, main: beam.PCollection, rejected: beam.PCollection) -> Any:
        return Outputs(main, rejected) if self.keeps_rejects else main


def rejected(entry: Mapping[str, Any], is_kept: bool) -> Any:
    if not is_kept:
        raise JobError(
            f"{describe_reject(entry)}\nMend the input, or call .with_rejected() on the transform "
            "to get bad records as an output."
        )
    return beam.pvalue.TaggedOutput(REJECTED, entry)
