"""`ReadDataset`, which reads a data set that shardmill has written into a Beam pipeline."""

import dataclasses
import glob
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
from transforms.elements.elements import with_schema
from transforms.spreading import SpreadTasks


class ReadDataset(beam.PTransform):
    """Reads a data set, and gives an element `(split, record)` for each of its records.

    A record is a dict with the values that `shardmill.iter_examples` gives.

        with beam.Pipeline() as pipeline:
            records = pipeline | ReadDataset("out", "train")
            records | beam.MapTuple(lambda split, record: record["id"]) | beam.Map(print)

    Args:
        path: The data set's folder or URL. Its manifest is read when the pipeline is built.
        split: The name of a split, or a pattern such as `train*`. By default all splits are read.
        features: The names of the features to read. By default all features are read.
        version: The number of the data set's version to read, as `shardmill versions` lists them.
            By default the newest version is read.
        storage_options: The arguments of the store's client, as in `shardmill.load`. They travel to
            the workers in the pipeline's graph, which a runner may store.
    """

    def __init__(
        self,
        path: PathLike,
        split: str | None = None,
        *,
        features: Sequence[str] | None = None,
        version: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._path = storage.absolute(storage.with_options(path, storage_options))
        self._split = split
        self._features = features
        self._version = version

    def expand(self, begin: Any) -> beam.PCollection:
        manifest = read_manifest(self._path, version=self._version)
        names = list(manifest.splits)
        if self._split is not None:  # if nothing matches, `select` raises the error
            names = split_patterns.matching(self._split, names) or [self._split]
        selections = {
            name: select(self._path, name, self._features, version=manifest.version)
            for name in names
        }
        # The selections go into the pipeline's graph, which the whole manifest would swell.
        bare_manifest = dataclasses.replace(manifest, json={}, splits={})
        shards, for_workers, groups = [], {}, {}
        for name, selection in selections.items():
            shards += [(name, part) for part in selection.slices]
            for_workers[name] = dataclasses.replace(selection, manifest=bare_manifest, groups=())
            features, wanted = selection.features, selection.wanted
            groups[glob.escape(name)] = {n: _as_read(features[n], wanted) for n in wanted}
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
            | "Read" >> beam.FlatMap(_read_shard, for_workers)
        )
        return with_schema(records, schema)


def _read_shard(shard: Any, selections: Mapping[str, Any]) -> Iterator[Any]:
    split, part = shard
    return ((split, example) for example in slice_examples(selections[split], part))


def _as_read(feature: Feature, wanted: Sequence[str]) -> Feature:
    """Returns the feature that describes the values as the reader gives them.

    The reader has applied the scale, the offset and the shift, has set no-data to zero, and has
    turned float16 into float32. A mask or a length is kept only if it is among the `wanted`.
    """
    encoding, stored_dtype = feature.encoding, feature.stored_dtype
    if encoding == "raw" and (feature.is_affine or feature.shift):
        stored_dtype = feature.dtype
    elif encoding == "float16" and feature.varies and len(feature.shape) > 1:
        encoding, stored_dtype = "raw", feature.dtype  # a list cannot have this shape
    elif encoding == "float16":
        encoding = "list"
    return dataclasses.replace(
        feature,
        encoding=encoding,
        stored_dtype=stored_dtype,
        scale=1.0,
        offset=0.0,
        shift=None,
        nodata=0 if feature.nodata is not None and feature.analyzed else None,
        mask=feature.mask if feature.mask in wanted else None,
        length=feature.length if feature.length in wanted else None,
    )
