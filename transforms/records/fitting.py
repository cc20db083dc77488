"""An element held against a schema, in one form for equal values, and its content's digest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from schemas import splits
from schemas.dataset import Schema
from schemas.errors import JobError, some
from shardmill.format.features import Feature
from transforms import columns as cols
from transforms.decode.fingerprints import texts


class Fitted(NamedTuple):
    split: str
    digest: int
    size: int
    record: dict[str, Any]


def fitted(element: Any, schema: Schema) -> Fitted:
    split, record = split_and_record(element)
    try:
        features = features_of(splits.checked(split), schema)
        if missing := [name for name in features if name not in record]:
            raise ValueError(f"it has no {some(missing)}")
        if unknown := [name for name in record if name not in features]:
            raise ValueError(f"it has {some(unknown)}, and the schema has not")
        values = {name: _value(f, record[name], schema) for name, f in features.items()}
    except ValueError as error:
        raise misfit(split, record, error) from None
    digest, size = xxhash.xxh3_128(split.encode()), 0
    for value in values.values():
        data = _as_bytes(value)
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
        size += len(data) + 100  # about what Python adds
    return Fitted(split, digest.intdigest(), size, values)


def split_and_record(element: Any) -> tuple[str, Mapping[str, Any]]:
    match element:
        case (str() as split, Mapping() as record):
            return split, record
    raise JobError(f"an element must be (split, dict of values), and one is {element!r:.200}")


def features_of(split: str, schema: Schema) -> dict[str, Feature]:
    try:
        return schema.staged_features(split)
    except StopIteration:
        raise ValueError(f"the schema's splits are {some(schema.groups)}") from None


def misfit(split: str, record: Mapping[str, Any], fault: object) -> JobError:
    return JobError(f"{place_of(split, record)} does not fit the schema: {fault}")


def place_of(split: str, record: Mapping[str, Any]) -> str:
    named = f"the record {texts([record['id']])[0]}" if "id" in record else "a record"
    return f"{named} of {split}"


def _value(feature: Feature, value: Any, schema: Schema) -> Any:
    if feature.label and schema.labels_are_names and np.asarray(value).dtype.kind in "OSU":
        return texts(value) if np.ndim(value) else texts([value])[0]
    if feature.varies and (isinstance(value, str | bytes) or not np.iterable(value)):
        raise ValueError(f"{feature.name} is one value, not a list")
    return cols.as_column(feature, [value])[0]


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, list):
        return ascii([_as_bytes(item) for item in value]).encode()
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value.tobytes()
