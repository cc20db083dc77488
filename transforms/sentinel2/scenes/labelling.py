"""Class ids on a grid, from rasters or from polygons."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from schemas.errors import REBUILD_CAUTION, JobError, UsageError
from transforms.io import listing
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.sentinel2 import polygons
from transforms.sentinel2.classes import class_file, declared_classes
from transforms.sentinel2.options import SceneOptions
from transforms.sentinel2.polygons import Polygons
from transforms.sentinel2.rasters import Grid, import_rasterio, open_raster
from transforms.sentinel2.scenes.headers import HeaderCache


@dataclasses.dataclass(frozen=True)
class LabelMaps:
    """
    Attributes:
        rasters: Those that reach the location. The first that has a pixel gives it.
        names: The id of each value of the polygons' field, where those are text.
    """

    rasters: list[str]
    polygons: Polygons | None = None
    names: dict[str, int] | None = None

    def ids_on(self, grid: Grid) -> np.ndarray:
        """float64 [y, x]: the class id under each pixel's centre, or NaN."""
        if self.polygons:
            return self.polygons.ids_on(grid, self.names)
        rasterio = import_rasterio()
        ids = np.full((grid.height, grid.width), np.nan)
        for path in reversed(self.rasters):
            with open_raster(path) as raster:
                rasterio.warp.reproject(
                    rasterio.band(raster, 1),
                    ids,
                    dst_transform=rasterio.Affine.from_gdal(*grid.terms),
                    dst_crs=grid.crs,
                    dst_nodata=np.nan,
                    init_dest_nodata=False,
                    resampling=rasterio.warp.Resampling.nearest,
                )
        return ids


def bounds_in_degrees(grid: Grid) -> list[float]:
    """Its bounds in longitude and latitude. One that crosses the date line goes all around."""
    west, south, east, north = import_rasterio().warp.transform_bounds(
        grid.crs, "EPSG:4326", *grid.bounds
    )
    return [west, south, east, north] if west <= east else [-180.0, south, 180.0, north]


# Planning the labels of scenes: rasters that are matched by place, or polygons.


_MAX_LABEL = 32767  # labels are stored as int16


def label_rasters(job: SceneOptions) -> list[Source]:
    if not job.label_raster:
        return []
    try:
        named, found = listing.list_inputs([job.label_raster], job.output)
    except JobError as error:
        raise JobError(str(error).replace("--input", "--label-raster")) from None
    rasters = [*named, *(s for s in found if s.name.lower().endswith((".tif", ".tiff", ".jp2")))]
    return [dataclasses.replace(source, known_by="time") for source in rasters]


def polygon_files(path: str | None, flag: str) -> list[Source]:
    return [listing.single_file(file, flag) for file in polygons.files_of(path)] if path else []


def polygons_of(files: Sequence[Source], field: str | None = None) -> Polygons:
    return Polygons(files[0].path, field, digest([(f.size, f.modified) for f in files])[:16])


class Labelling:
    """`classes` are the schema's arguments, and `side_files` what all records depend on."""

    def __init__(self, job: SceneOptions, rasters: Sequence[Source], cache: HeaderCache) -> None:
        self._rasters = rasters
        self.side_files = polygon_files(job.label_polygons, "--label-polygons")
        self._polygons = polygons_of(self.side_files, job.label_field) if self.side_files else None
        self.has_labels = bool(rasters or self._polygons)
        if job.classes and not self.has_labels:
            raise UsageError(
                "--classes names the ids in a --label-raster or --label-polygons, and none is given"
            )
        self._names: dict[str, int] | None = None
        self.unlisted: Sequence[str] = ()
        values = (
            cache.get(self.side_files, Any, self._polygons.distinct_values)
            if self._polygons
            else []
        )
        self.classes = declared_classes(class_file(job, self.side_files))
        if values and isinstance(values[0], str):
            self._name_classes([str(value) for value in values])
        elif (
            not self.classes and values and not 0 <= int(values[0]) <= int(values[-1]) <= _MAX_LABEL
        ):
            self.classes = {"classes": [str(value) for value in values], "class_ids": values}
        if len(self.classes.get("classes", ())) > _MAX_LABEL:
            raise JobError(f"--label-field {job.label_field} has over {_MAX_LABEL:,} classes.")
        places = [
            cache.get([s], list[float], functools.partial(_raster_bounds, s)) for s in rasters
        ]
        self._places = np.reshape(places, (-1, 4))

    def maps_for(self, grid: Grid) -> LabelMaps | None:
        if not self.has_labels:
            return None
        west, south, east, north = bounds_in_degrees(grid)
        left, bottom, right, top = self._places.T
        near = np.flatnonzero((right >= west) & (left <= east) & (top >= south) & (bottom <= north))
        return LabelMaps(
            [self._rasters[index].path for index in near.tolist()], self._polygons, self._names
        )

    @property
    def raster_names(self) -> list[str]:
        return [source.name for source in self._rasters]

    def check_no_new_raster(self, known: Mapping[str, Grid], names: Collection[str]) -> None:
        """For an append: a raster that is not among `names` may label no `known` location."""
        new = {source.path for source in self._rasters if source.name not in names}
        for name, grid in known.items() if new else ():
            maps, coarse = self.maps_for(grid), grid.scaled(max(1, grid.width // 1024))
            for path in new.intersection(maps.rasters if maps else ()):
                if not np.isnan(LabelMaps([path]).ids_on(coarse)).all():
                    raise JobError(
                        f"{path} is new, and bears on the records of the location {name} that are "
                        "already written. Rebuild the data set with --overwrite. " + REBUILD_CAUTION
                    )

    def _name_classes(self, names: Sequence[str]) -> None:
        if not self.classes:
            self.classes = {"classes": list(names), "class_ids": list(range(len(names)))}
        self._names = dict(zip(self.classes["classes"], self.classes["class_ids"]))
        self.unlisted = [name for name in names if name not in self._names]


def _raster_bounds(source: Source) -> list[float]:
    with open_raster(source.path, source.size) as raster:
        if not raster.crs:
            raise JobError(f"{source} and the scenes each need a reference system.")
        return bounds_in_degrees(Grid.of(raster))
