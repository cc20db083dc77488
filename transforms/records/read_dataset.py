"""`ReadDataset`: one of our data sets as a source."""

import dataclasses
import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam

from schemas.dataset import Schema
from shardmill import storage
from shardmill.format import split_patterns
from shardmill.format.features import Feature
from shardmill.format.manifest import read_manifest
from shardmill.reading.examples import slice_examples
from shardmill.reading.selection import select
from shardmill.storage import PathLike
from transforms.records.elements import with_schema
from transforms.spreading import SpreadTasks


class ReadDataset(beam.PTransform):
    """Gives `(split, record)`, with the values that `shardmill.iter_examples` gives.

    Args:
        split: A split, or a pattern of splits. By default all.
        features: The ones to read. By default all.
    """

    def __init__(
        self, path: PathLike, split: str | None = None, *, features: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self._path = storage.absolute(os.fspath(path))
        self._split = split
        self._features = features

    def expand(self, begin: Any) -> beam.PCollection:
        manifest = read_manifest(self._path)
        names = list(manifest.splits)
        if self._split is not None:  # `select` explains a pattern that matches nothing
            names = split_patterns.matching(self._split, names) or [self._split]
        chosen = {name: select(self._path, name, self._features, None) for name in names}
        shards = [(name, part) for name, own in chosen.items() for part in own.slices]
        bare = dataclasses.replace(manifest, json={}, splits={})  # it would swell the graph
        needed = {
            name: dataclasses.replace(own, manifest=bare, groups=()) for name, own in chosen.items()
        }
        groups = {
            glob.escape(name): {n: _as_read(own.features[n], own.wanted) for n in own.wanted}
            for name, own in chosen.items()
        }
        first, *others = groups.values()
        schema = Schema(
            {"*": first} if all(group == first for group in others) else groups,
            classes=manifest["classes"],
            class_ids=manifest["class_ids"],
            num_classes=manifest["num_classes"] or 0,
        )
        records = (
            begin
            | beam.Create([shards])
            | "Shards" >> SpreadTasks(list)
            | "Read" >> beam.FlatMap(_records, needed)
        )
        return with_schema(records, schema)


def _records(shard: Any, selections: Mapping[str, Any]) -> Iterator[Any]:
    split, part = shard
    return ((split, example) for example in slice_examples(selections[split], part))


def _as_read(feature: Feature, wanted: Sequence[str]) -> Feature:
    """The reader has applied the scale, the offset and the shift, and made no-data zero."""
    is_half, needs_raw = feature.encoding == "float16", feature.varies and len(feature.shape) > 1
    is_converted = feature.encoding == "raw" and (feature.is_affine or feature.shift)
    is_converted = is_converted or (is_half and needs_raw)
    return dataclasses.replace(
        feature,
        encoding="list" if is_half and not needs_raw else "raw" if is_half else feature.encoding,
        stored_dtype=feature.dtype if is_converted else feature.stored_dtype,
        scale=1.0,
        offset=0.0,
        shift=None,
        nodata=0 if feature.nodata is not None and feature.analyzed else None,
        mask=feature.mask if feature.mask in wanted else None,
        length=feature.length if feature.length in wanted else None,
    )
