"""Labels the pixels of scenes, from label rasters or from polygons.

During planning, `Labelling` settles the classes and finds the labels that reach each location.
During decoding, each location's `LabelMaps` gives the class ids of a window.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import REBUILD_CAUTION, JobError, UsageError
from transforms.io import listing
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.sentinel2 import polygons
from transforms.sentinel2.classes import MAX_LABEL, class_file, declared_classes
from transforms.sentinel2.options import SceneOptions
from transforms.sentinel2.polygons import Polygons
from transforms.sentinel2.rasters import Grid, open_raster
from transforms.sentinel2.reprojection import bounds_in_degrees, raster_on
from transforms.sentinel2.scenes.headers import HeaderCache


@dataclasses.dataclass(frozen=True)
class LabelMaps:
    """The rasters or the polygons that label one location.

    Attributes:
        rasters: The paths of the label rasters that reach the location. Where they overlap, the
            first raster that has data for a pixel counts.
        polygons: The polygons, if the labels come from polygons instead.
        names: The class id for each value of the polygons' field, if those values are text.
    """

    rasters: list[str]
    polygons: Polygons | None = None
    names: dict[str, int] | None = None

    def ids_on(self, grid: Grid) -> np.ndarray:
        """Returns the class id at the centre of each pixel as float64 `[y, x]`, or NaN for none."""
        if self.polygons:
            return self.polygons.ids_on(grid, self.names)
        ids = np.full((grid.height, grid.width), np.nan)
        for path in self.rasters:
            with open_raster(path) as raster:
                ids = np.where(np.isnan(ids), raster_on(grid, raster), ids)
        return ids

    def file_with(self, grid: Grid, class_id: float) -> str:
        """Returns the path of the first file that has `class_id` somewhere on a grid."""
        if self.polygons:
            return self.polygons.path
        *others, last = self.rasters
        return next((p for p in others if class_id in LabelMaps([p]).ids_on(grid)), last)


def label_rasters(job: SceneOptions) -> list[Source]:
    """Returns the rasters that `--label-raster` names, as a file, a folder or a glob."""
    if not job.label_raster:
        return []
    try:
        named, found = listing.list_inputs([job.label_raster], job.output)
    except JobError as error:
        raise JobError(str(error).replace("--input", "--label-raster")) from None
    rasters = [*named, *(s for s in found if s.name.lower().endswith((".tif", ".tiff", ".jp2")))]
    return [dataclasses.replace(source, known_by="time") for source in rasters]


def polygon_files(path: str | None, flag: str) -> list[Source]:
    """Returns the files of the polygons that the option `flag` names. A shapefile has several."""
    return [listing.single_file(file, flag) for file in polygons.files_of(path)] if path else []


def polygons_of(
    files: Sequence[Source], field: str | None = None, layer: str | None = None
) -> Polygons:
    """Returns a reference to the polygons in the files that `polygon_files` has found."""
    return Polygons(files[0].path, field, digest([(f.size, f.modified) for f in files])[:16], layer)


class Labelling:
    """Settles the classes of a run, and finds the labels that reach each location.

    Args:
        job: The job's options.
        rasters: The result of `label_rasters`.
        cache: Saves opening the label files again on a rerun.
        reference_classes: The classes of the data set whose statistics the run takes, by their ids.
            Without `--classes` they keep their labels, because a model that was trained on that
            data set predicts those labels.

    Attributes:
        has_labels: Whether any label raster or polygons were given.
        classes: The schema's arguments `classes` and `class_ids`. It is empty if each id is its own
            label.
        side_files: The files of polygons and of classes, on which all records depend.
        unlisted: The class names that the polygons have and `--classes` lacks.
        text_warning: Why the polygons' text may have been misread, or empty text if it was not.
    """

    def __init__(
        self,
        job: SceneOptions,
        rasters: Sequence[Source],
        cache: HeaderCache,
        reference_classes: Mapping[int, str],
    ) -> None:
        self._rasters = rasters
        self.side_files = polygon_files(job.label_polygons, "--label-polygons")
        self._polygons: Polygons | None = None
        values: list[int] | list[str] = []
        self.text_warning = ""
        if self.side_files:
            self._polygons = shapes = polygons_of(self.side_files, job.label_field, job.label_layer)
            values, self.text_warning = cache.get(
                self.side_files,
                tuple[Any, str],
                lambda: (shapes.distinct_values(), shapes.text_warning()),
            )
        self.has_labels = bool(rasters or self._polygons)
        if job.classes and not self.has_labels:
            raise UsageError(
                "--classes names the ids in a --label-raster or --label-polygons, but neither "
                "option is given"
            )
        self._names: dict[str, int] | None = None
        self.unlisted: Sequence[str] = ()
        self.classes = declared_classes(class_file(job, self.side_files), job.encoding)
        if reference_classes and not self.classes:
            self.classes = _with_new_classes(reference_classes, values)
        if values and isinstance(values[0], str):
            self._name_classes([str(value) for value in values])
        elif values and not self.classes and (int(values[0]) < 0 or int(values[-1]) > MAX_LABEL):
            # These ids cannot serve as labels themselves, so they are numbered in sorted order.
            self.classes = {"classes": [str(value) for value in values], "class_ids": values}
        if len(self.classes.get("classes", ())) > MAX_LABEL:
            raise JobError(f"--label-field {job.label_field} has over {MAX_LABEL:,} classes.")
        bounds = [
            cache.get([raster], Sequence[float], functools.partial(_raster_bounds, raster))
            for raster in rasters
        ]
        self._bounds = np.reshape(bounds, (-1, 4))

    def maps_for(self, grid: Grid) -> LabelMaps | None:
        """Returns the labels that may reach a location's grid, or None if the run has no labels."""
        if not self.has_labels:
            return None
        west, south, east, north = bounds_in_degrees(grid)
        left, bottom, right, top = self._bounds.T
        near = np.flatnonzero((right >= west) & (left <= east) & (top >= south) & (bottom <= north))
        return LabelMaps(
            [self._rasters[index].path for index in near.tolist()], self._polygons, self._names
        )

    @property
    def raster_names(self) -> list[str]:
        return [source.name for source in self._rasters]

    def check_no_new_raster(self, known: Mapping[str, Grid], names: Collection[str]) -> None:
        """Refuses an append in which a new label raster covers a location that is already written.

        Args:
            known: The grid of each location in the data set, by name.
            names: The names of the label rasters that earlier runs have used.
        """
        new = {source.path for source in self._rasters if source.name not in names}
        if not new:
            return
        for name, grid in known.items():
            maps = self.maps_for(grid)
            coarse = grid.scaled(max(1, grid.width // 1024))  # This keeps the check quick.
            for path in new.intersection(maps.rasters if maps else ()):
                if not np.isnan(LabelMaps([path]).ids_on(coarse)).all():
                    raise JobError(
                        f"{path} is new, and would change the records of the location {name} that "
                        "are already written. Rebuild the data set with --overwrite. "
                        + REBUILD_CAUTION
                    )

    def _name_classes(self, names: Sequence[str]) -> None:
        """Gives an id to each class name of the polygons, from `--classes` or else by counting."""
        if not self.classes:
            self.classes = {"classes": list(names), "class_ids": list(range(len(names)))}
        self._names = dict(zip(self.classes["classes"], self.classes["class_ids"]))
        self.unlisted = [name for name in names if name not in self._names]


def _with_new_classes(known: Mapping[int, str], values: Sequence[int | str]) -> dict[str, Any]:
    """Returns the schema's `classes` and `class_ids`, with the polygons' new values at the end."""
    classes, names = dict(known), set(known.values())
    new_ids = itertools.count(max(known) + 1)
    for value in values:
        if not isinstance(value, str):
            classes.setdefault(value, str(value))
        elif value not in names:
            classes[next(new_ids)] = value
    return {"classes": list(classes.values()), "class_ids": list(classes)}


def grid_of_labels(path: str, size: int | None = None) -> Grid:
    """Returns the grid of a label raster, after checking that the raster can give labels."""
    with open_raster(path, size) as raster:
        if raster.count > 1:
            raise JobError(
                f"{path} has {raster.count} bands, but --label-raster takes one band of class "
                "ids. If the bands are colours, convert each colour to an id. If one band holds "
                "the ids, extract it, as in `rio stack --bidx 1 IN.tif OUT.tif`."
            )
        if not raster.crs:
            raise JobError(f"{path} needs a reference system to be matched with the images.")
        return Grid.of(raster)


def _raster_bounds(source: Source) -> list[float]:
    """Returns the west, south, east and north edges of a label raster, in degrees."""
    return bounds_in_degrees(grid_of_labels(source.path, source.size))
