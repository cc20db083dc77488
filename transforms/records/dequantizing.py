"""Floats that a job hands over in its source's units, as the values that they stand for."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from schemas.dataset import Schema
from shardmill.format import scaling
from shardmill.format.features import Feature
from transforms import columns as cols


def dequantized(features: Mapping[str, Feature], columns: cols.Columns) -> cols.Columns:
    result = dict(columns)
    for name, feature in features.items():
        if _is_quantized(feature):
            line = np.array(feature.scale), np.array(feature.offset)
            flat = scaling.scaled(feature, cols.flattened(feature, columns), *line, np)
            result[name] = cols.as_records(flat, columns[name]) if feature.varies else flat
    return result


def dequantized_schema(schema: Schema) -> Schema:
    groups = {
        pattern: {
            name: dataclasses.replace(f, scale=1.0, offset=0.0) if _is_quantized(f) else f
            for name, f in group.items()
        }
        for pattern, group in schema.groups.items()
    }
    return dataclasses.replace(schema, groups=groups)


def _is_quantized(feature: Feature) -> bool:
    """Raw features stay narrow, and no-data and shifts have a meaning only in stored units."""
    is_plain = feature.encoding != "raw" and feature.nodata is None and not feature.shift
    return is_plain and feature.is_affine
