"""What the public PTransforms share: their elements, their schemas and their output of rejects.

An element is a pair `(split, record)`, where the record is a dict of values by feature. Each of our
transforms attaches a schema to the collection that it gives. A later one looks for that schema
upstream, so the user can put steps of their own in between without passing `schema=`.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import apache_beam as beam

from schemas.dataset import Schema
from schemas.errors import JobError, UsageError
from transforms.io.ledger import describe_reject

Element = tuple[str, dict[str, Any]]
REJECTED = "rejected"  # the tag of the output for bad records
_SCHEMA_ATTRIBUTE = "shardmill_schema"


def with_schema(records: beam.PCollection, schema: Schema) -> beam.PCollection:
    """Attaches a schema to a collection for `schema_of` to find, and returns the collection."""
    setattr(records, _SCHEMA_ATTRIBUTE, schema)
    return records


def schema_of(records: beam.PCollection, given: Schema | None, step: str) -> Schema:
    """Returns the schema of a collection's records.

    Args:
        given: The user's `schema=` argument. If it is None, every path upstream from `records` must
            lead to one of our transforms, and the nearest of those must agree on the schema.
        step: The name of the transform that asks, for error messages.
    """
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
        if schema := getattr(collection, _SCHEMA_ATTRIBUTE, None):
            found.append(schema)
        elif collection.producer and collection.producer.inputs:
            waiting += collection.producer.inputs
        else:
            raise UsageError(
                f"{step} needs schema=, because its records do not all come from shardmill's "
                "own transforms."
            )
    if any(schema != found[0] for schema in found):
        raise UsageError(
            f"{step} needs schema=, because its records come from sources with different schemas."
        )
    return found[0]


class Outputs(NamedTuple):
    """The two collections that a transform gives after `with_rejected`.

    Attributes:
        main: The good records, as `(split, record)`.
        rejected: A dict for each bad record, like a line in a data set's list of rejects.
    """

    main: beam.PCollection
    rejected: beam.PCollection


class Rejecting(beam.PTransform):
    """A PTransform that fails the pipeline at a bad record, unless `with_rejected` was called."""

    keeps_rejects = False

    def with_rejected(self) -> Self:
        """Returns a copy of the transform that gives bad records as an output instead of failing.

        The copy gives the pair `(main, rejected)`:

            videos, rejected = pipeline | ReadVideos("data/*.tfrecord").with_rejected()
        """
        other = copy.copy(self)
        other.keeps_rejects = True
        return other

    def outputs(self, main: beam.PCollection, rejected: beam.PCollection) -> Any:
        """Returns both collections if `with_rejected` was called, and otherwise only `main`."""
        return Outputs(main, rejected) if self.keeps_rejects else main


def rejected(entry: Mapping[str, Any], is_kept: bool) -> Any:
    """Returns a reject tagged for the `rejected` output, or raises `JobError` unless `is_kept`."""
    if not is_kept:
        raise JobError(
            f"{describe_reject(entry)}\nMend the input, or call .with_rejected() on the transform "
            "to get bad records as an output."
        )
    return beam.pvalue.TaggedOutput(REJECTED, entry)
