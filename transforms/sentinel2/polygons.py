"""Polygons from GeoJSON, a GeoPackage or a shapefile, in any reference system, on a grid."""

import contextlib
import dataclasses
import functools
import posixpath
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from schemas.errors import JobError, UsageError, first_few
from shardmill import storage
from transforms.io import read_failures
from transforms.sentinel2.rasters import Grid, import_rasterio

# Other formats may point to further files or to servers.
_DRIVER_BY_ENDING = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GPKG",
    ".shp": "ESRI Shapefile",
}
_SHAPEFILE_ENDINGS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_SHAPES_PER_CHUNK = 50_000
_LOADING = threading.Lock()


class _PackedShapes(NamedTuple):
    """The shapes stay packed, at a fifth of the memory, until a window needs them."""

    crs: str
    shapes: np.ndarray
    bounds: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Polygons:
    """`version` tells apart the states of the file, for a process that runs several jobs."""

    path: str
    field: str | None = None
    version: str = ""

    def distinct_values(self) -> list[int] | list[str]:
        """Of the field: whole numbers, or else text. It reads no shapes."""
        with _open_layer(self.path, self.field) as (pyogrio, path, _):
            [values] = pyogrio.raw.read(path, columns=[self.field], read_geometry=False)[3]
        found: set[Any] = {_class_value(value) for value in set(values.tolist())} - {None}
        if odd := [value for value in found if isinstance(value, float)]:
            raise JobError(f"{self.path}: the field {self.field} has {odd[0]}, which is no class.")
        return sorted(found if len(set(map(type, found))) < 2 else {str(value) for value in found})

    def covers(self, grid: Grid) -> np.ndarray:
        """bool [y, x]: the pixels that a polygon touches."""
        return np.asarray(self._rasterize(grid, all_touched=True)[0] > 0)

    def ids_on(self, grid: Grid, names: dict[str, int] | None) -> np.ndarray:
        """float64 [y, x]: the value under each pixel's centre, or NaN. The later polygon counts.

        Args:
            names: The id of each value, where the values are text.
        """
        numbers, values = self._rasterize(grid, all_touched=False)
        plain = (_class_value(value) for value in values.tolist())
        ids = [v if names is None or v is None else names.get(str(v)) for v in plain]
        return np.asarray(np.array([None, *ids], np.float64)[numbers])

    def _rasterize(self, grid: Grid, all_touched: bool) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's polygon, numbered from 1, and those polygons' values."""
        import shapely

        rasterio = import_rasterio()
        with _LOADING:
            loaded = _load(self)
        # The edges of the window may be curved in the polygons' system.
        around = grid.window(-2, -2, grid.height + 4, grid.width + 4).bounds
        west, south, east, north = rasterio.warp.transform_bounds(grid.crs, loaded.crs, *around)
        left, bottom, right, top = loaded.bounds.T
        across = (
            (right >= west) & (left <= east) if west <= east else (right >= west) | (left <= east)
        )
        near = np.flatnonzero(across & (top >= south) & (bottom <= north))

        def projected(points: np.ndarray) -> np.ndarray:
            return np.transpose(rasterio.warp.transform(loaded.crs, grid.crs, *points.T))

        numbers = np.zeros((grid.height, grid.width), np.int32)
        transform = rasterio.Affine.from_gdal(*grid.terms)
        for start in range(0, len(near), _SHAPES_PER_CHUNK):
            shapes = shapely.from_wkb(
                loaded.shapes[near[start : start + _SHAPES_PER_CHUNK]], on_invalid="fix"
            )
            pairs = zip(shapely.transform(shapes, projected), range(start + 1, len(near) + 1))
            rasterio.features.rasterize(
                pairs, out=numbers, transform=transform, all_touched=all_touched
            )
        return numbers, loaded.values[near]


def files_of(path: str) -> list[str]:
    """The file, and those that a shapefile has beside it."""
    stem, ending = posixpath.splitext(path)
    if ending.lower() != ".shp":
        return [path]
    files = [path]
    for other in _SHAPEFILE_ENDINGS[1:]:
        spellings = (other.upper(), other) if ending.isupper() else (other, other.upper())
        if found := next(filter(storage.exists, (stem + each for each in spellings)), None):
            files.append(found)
    return files


def check(path: str) -> None:
    """Raises `JobError` unless it is one layer of shapes with a reference system."""
    with _open_layer(path, None):
        pass


@functools.lru_cache(2)  # the labels and the area of interest
def _load(polygons: Polygons) -> _PackedShapes:
    import shapely

    with _open_layer(polygons.path, polygons.field) as (pyogrio, path, crs):
        columns = [polygons.field] if polygons.field else []
        _, _, shapes, values = pyogrio.raw.read(path, columns=columns, force_2d=True)
    bounds = [np.zeros((0, 4))]
    for start in range(0, len(shapes), _SHAPES_PER_CHUNK):
        chunk = shapely.from_wkb(shapes[start : start + _SHAPES_PER_CHUNK], on_invalid="fix")
        if len(flat := np.flatnonzero(np.isin(shapely.get_dimensions(chunk), (0, 1)))):
            kind = chunk[flat[0]].geom_type
            raise JobError(
                f"{polygons.path}: feature {start + flat[0]} is a {kind}, not a polygon."
            )
        bounds.append(shapely.bounds(chunk))
    return _PackedShapes(
        crs, shapes, np.concatenate(bounds), values[0] if columns else np.ones(len(shapes))
    )


@contextlib.contextmanager
def _open_layer(path: str, field: str | None) -> Iterator[tuple[Any, str, str]]:
    """Yields pyogrio, a local path for it, and the reference system."""
    try:
        import pyogrio
    except ImportError:
        raise UsageError(
            "polygons need pyogrio. Install shardmill with its extra geotiff."
        ) from None
    driver = _DRIVER_BY_ENDING.get(posixpath.splitext(path)[1].lower())
    if not driver:
        raise UsageError(
            f"{path}: polygons must be in a file named {first_few(_DRIVER_BY_ENDING)}."
        )
    with _temporary_copy(path) as local:
        local = f"GeoJSON:{local}" if driver == "GeoJSON" else local
        try:
            if len(layers := pyogrio.list_layers(local)) != 1:
                raise JobError(f"{path} must have one layer, and has {first_few(layers[:, 0])}.")
            about = pyogrio.read_info(local)
            if about["driver"] != driver:
                raise JobError(f"{path} is {about['driver']}, and its name says {driver}.")
            if not about["crs"]:
                raise JobError(f"{path} has no reference system. A shapefile's is in its .prj.")
            if field and field not in about["fields"]:
                fields = first_few(about["fields"], limit=20)
                raise UsageError(f"--label-field: {path} has no field {field!r}. It has: {fields}")
            yield pyogrio, local, about["crs"]
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise JobError(f"{path}: not readable polygons: {error}") from None


@contextlib.contextmanager
def _temporary_copy(path: str) -> Iterator[str]:
    """Yields the path of a temporary copy, which has the file's companions beside it.

    A local file is copied too, because GDAL would take a failed read for damage or for the end of
    the shapes, and pyogrio cannot read through a file object of ours.
    """
    paths = files_of(path)
    # While a GeoPackage is open in an editor, its latest saved changes are in SQLite's log.
    if path.lower().endswith(".gpkg") and storage.exists(f"{path}-wal"):
        paths.append(f"{path}-wal")
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, "polygons" + posixpath.splitext(own)[1].lower()) for own in paths]
        for original, copy in zip(paths, copies, strict=True):
            open_original = functools.partial(storage.open_read, original)
            with read_failures.opened(original, open_original) as file, copy.open("wb") as target:
                shutil.copyfileobj(file, target)
        yield str(copies[0])


def _class_value(value: Any) -> int | float | str | None:
    """A whole number however it is stored, or text; None where the field is empty."""
    if isinstance(value, str):
        text = value.strip()
        return int(text) if text.isdecimal() and len(text) < 16 else text or None
    if value is None or value != value:
        return None
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else value
