"""Gives each patch a mask, which is the part of the label rasters that lies at the patch's place.

There may be as many label rasters as patches, and opening them all takes long. So planning pairs a
patch with the raster that is named after it, and decoding checks that their places agree. Only if
some patch has no such raster does planning open the rasters, and build an index of their places.
"""

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from schemas import sentinel2
from schemas.dataset import Schema
from schemas.errors import BadRecord
from schemas.warnings import DataWarning
from shardmill import storage
from shardmill.format.features import Feature
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2.classes import labels_from_ids
from transforms.sentinel2.rasters import Grid, RasterError, open_raster
from transforms.sentinel2.reprojection import bounds_in_degrees
from transforms.sentinel2.scenes import labelling

MASK = "mask"
CLASSES = "mask_classes"  # The schema's details keep the mask's classes under this key.
_FILES_AT_ONCE = 1000  # Waiting tasks take memory, so threads get no more than this many at once.
_PAIRS_TO_TRY = 9  # Planning opens this many pairs to see whether names agree with places.
_SEPARATORS = str.maketrans("/.- ", "____")
_UNLABELLED = (
    "no label lies on the patch, so every pixel of its mask is -1. Check that --label-raster "
    "covers that area and has the right reference system."
)


class _Place(NamedTuple):
    """The edges of a raster in its own reference system. This takes less memory than a `Grid`."""

    crs: str
    west: float
    south: float
    east: float
    north: float

    @classmethod
    def of(cls, grid: Grid) -> "_Place":
        return cls(sys.intern(grid.crs), *(round(edge, 7) for edge in grid.bounds))

    def overlaps(self, other: "_Place") -> bool:
        """Returns whether more than a hundredth of this place lies in the other place."""
        width = max(0, min(self.east, other.east) - max(self.west, other.west))
        height = max(0, min(self.north, other.north) - max(self.south, other.south))
        area = (self.east - self.west) * (self.north - self.south)
        return self.crs == other.crs and width * height > area / 100

    def in_degrees(self) -> list[float]:
        terms = [self.west, self.east - self.west, 0, self.north, 0, self.south - self.north]
        return bounds_in_degrees(Grid(terms, 1, 1, self.crs, 0))


class _RasterIndex:
    """Finds the label rasters of a patch, without comparing the patch with every raster."""

    def __init__(self, rasters: Sequence[Source]) -> None:
        self._at: dict[_Place | None, list[str]] = {}
        for raster, place in zip(rasters, _places(_place_of_labels, rasters)):
            self._at.setdefault(place, []).append(raster.path)

    def paths_for(self, patch: Source, place: _Place) -> list[str]:
        """Returns the rasters that have exactly the patch's edges, or else those that reach it.

        One place may have a patch and a mask for each of several dates. So among rasters with the
        same edges, those that are named after the patch win.
        """
        if exact := self._at.get(place):
            name = _name_of(patch)
            return [path for path in exact if _is_named_after(path, name)] or exact
        import shapely

        tree, paths = self._tree
        near = tree.query(shapely.box(*place.in_degrees()))
        return [path for index in sorted(near) for path in paths[index]]

    @functools.cached_property
    def _tree(self) -> tuple[Any, list[list[str]]]:
        import shapely

        boxes = [place and shapely.box(*place.in_degrees()) for place in self._at]
        return shapely.STRtree(boxes), list(self._at.values())


def feature(height: int, width: int) -> Feature:
    """Returns the feature of a mask that lies beside the patch's own label."""
    return Feature(
        MASK,
        "int64",
        (height, width),
        ("y", "x"),
        encoding="raw",
        stored_dtype="int16",
        analyzed=False,
    )


def with_mask_as_label(schema: Schema) -> Schema:
    """Returns the schema for patches that have no label of their own, so that the mask is it."""
    groups = {
        pattern: {**group, MASK: dataclasses.replace(group[MASK], label=True)}
        for pattern, group in schema.without(["label"]).groups.items()
    }
    return dataclasses.replace(
        schema, groups=groups, labels_are_names=False, **schema.details[CLASSES]
    )


def attach(patches: Sequence[Source], finest: Sequence[Source], rasters: Sequence[Source]) -> None:
    """Sets the `details` of each patch to the paths of the label rasters that make its mask.

    Args:
        patches: The sources of the plan.
        finest: For each patch, the file that has its smallest pixels.
        rasters: All the label rasters.
    """
    named = _named_rasters(patches, rasters)
    pairs = [(file, raster) for file, raster in zip(finest, named) if raster]
    sample = pairs[:: max(1, len(pairs) // _PAIRS_TO_TRY)][:_PAIRS_TO_TRY]
    names_agree = all(
        _place_of_patch(file) in (None, _place_of_labels(raster)) for file, raster in sample
    )
    unpaired, their_files = [], []
    for patch, file, raster in zip(patches, finest, named):
        if raster and names_agree:
            patch.details = {"side_paths": [raster.path], "by_name": True}
        else:
            unpaired.append(patch)
            their_files.append(file)
    if unpaired:
        index = _RasterIndex(rasters)
        for patch, place in zip(unpaired, _places(_place_of_patch, their_files)):
            patch.details = {"side_paths": index.paths_for(patch, place) if place else []}


def read_mask(
    patch: Source, finest: Source, grid: Grid, schema: Schema, ledger: Ledger
) -> np.ndarray:
    """Returns the labels of a patch's pixels as int16 `[y, x]`, with -1 where there is none.

    `finest` is the patch's file with the smallest pixels, and `grid` is the patch's grid at 10 m.

    Raises:
        BadRecord: The patch does not say where it lies, the raster that is named after the patch
            lies elsewhere, or an id cannot be a label.
    """
    if not grid.crs:
        raise BadRecord(
            "not georeferenced", "a patch needs a reference system to be matched with its mask"
        )
    if (patch.details or {}).get("by_name"):
        [path] = patch.side_paths
        labels = labelling.grid_of_labels(path)
        place = _Place.of(labels)
        if place != _Place.of(grid) and place != _place_of_patch(finest):
            raise BadRecord(
                "mask elsewhere",
                f"{path} is named after the patch, but has other edges: {labels}, against {grid}. "
                "Correct that raster, or rename it so that it is matched by its place alone.",
            )
    maps = labelling.LabelMaps(list(patch.side_paths))
    ids = maps.ids_on(grid)
    if np.isnan(ids).all():
        ledger.warn(DataWarning("unlabelled", _UNLABELLED), patch)
    class_ids = schema.details[CLASSES].get("class_ids")
    return labels_from_ids(ids, class_ids, ledger, functools.partial(maps.file_with, grid))


def overlap(first: Source, second: Source) -> bool:
    """Returns whether two files of patches show some of the same ground."""
    place, other = _place_of_patch(first), _place_of_patch(second)
    return bool(place and other and place.overlaps(other))


def finest_file(files: dict[str, Source]) -> Source:
    """Returns the file with the smallest pixels, given the files of a patch by band."""
    return files[min(files, key=lambda band: sentinel2.FACTORS.get(band, 2))]


def _name_of(source: Source) -> str:
    """Returns the name of a file without its ending, or of a folder, with `_` between its words."""
    name = source.file_name if source.parts else source.file_name.rpartition(".")[0]
    return name.translate(_SEPARATORS)


def _named_rasters(patches: Sequence[Source], rasters: Sequence[Source]) -> list[Source | None]:
    """Returns for each patch the raster whose file is named after it, without opening any file.

    The result is None for a patch that has no such raster, has several, or shares its name with
    another patch. If there are the patches `p_1` and `p_1_2`, then `p_1_2_map.tif` is named only
    after the longer one.
    """
    names = [_name_of(patch) for patch in patches]
    counts = collections.Counter(names)
    found: dict[str, Source | None] = {}
    for raster in rasters:
        words = _name_of(raster).split("_")
        spans = itertools.combinations(range(len(words) + 1), 2)
        phrases = ("_".join(words[start:stop]) for start, stop in spans)
        if name := max((phrase for phrase in phrases if phrase in counts), key=len, default=""):
            found[name] = None if name in found or counts[name] > 1 else raster
    return [found.get(name) for name in names]


def _is_named_after(path: str, name: str) -> bool:
    """Returns whether a path contains `name` as whole words, as `p_1_map.tif` does `p_1`."""
    return f"_{name}_" in f"_{path}".translate(_SEPARATORS)


def _places(
    read: Callable[[Source], _Place | None], files: Sequence[Source]
) -> Iterator[_Place | None]:
    """Yields the place of each file. Threads keep an object store from being asked one by one."""
    with storage.InheritingThreadPool(8) as pool:
        for start in range(0, len(files), _FILES_AT_ONCE):
            yield from pool.map(read, files[start : start + _FILES_AT_ONCE])


def _place_of_labels(source: Source) -> _Place:
    return _Place.of(labelling.grid_of_labels(source.path, source.size))


def _place_of_patch(source: Source) -> _Place | None:
    """Returns None for a damaged or unplaced patch, which decoding then rejects as a bad record."""
    try:
        with open_raster(source.path, source.size) as raster:
            return _Place.of(Grid.of(raster)) if raster.crs else None
    except RasterError:
        return None
