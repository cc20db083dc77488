"""The elements of our PTransforms, and how a collection's schema reaches the steps behind it."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import apache_beam as beam

from schemas.dataset import Schema
from schemas.errors import JobError, UsageError
from transforms.io.ledger import describe_reject

Element = tuple[str, dict[str, Any]]
_ATTRIBUTE = "shardmill_schema"


def with_schema(records: beam.PCollection, schema: Schema) -> beam.PCollection:
    setattr(records, _ATTRIBUTE, schema)
    return records


def schema_of(records: beam.PCollection, given: Schema | None, step: str) -> Schema:
    """`given`, or else that of the nearest of our transforms on every path to `records`."""
    if given is not None:
        if not isinstance(given, Schema):
            raise UsageError(f"{step}: schema= takes a Schema, as Schema.of([Feature(...)]) gives.")
        return given
    found: list[Schema] = []
    waiting, seen = [records], set()
    while waiting:
        collection = waiting.pop()
        if id(collection) in seen:
            continue
        seen.add(id(collection))
        if schema := getattr(collection, _ATTRIBUTE, None):
            found.append(schema)
        elif collection.producer and collection.producer.inputs:
            waiting += collection.producer.inputs
        else:
            raise UsageError(
                f"{step} needs schema=, because its records do not all come from shardmill's "
                "own transforms."
            )
    if any(schema != found[0] for schema in found):
        raise UsageError(f"{step} needs schema=, because its records' sources have unlike ones.")
    return found[0]


# What becomes of bad records: they fail the pipeline, or go to a `rejected` output.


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
