"""The elements of our PTransforms, and how a collection's schema reaches the steps behind it."""

from typing import Any

import apache_beam as beam

from schemas.dataset import Schema
from schemas.errors import UsageError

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
