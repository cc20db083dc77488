"""Reads polygons from GeoJSON, a GeoPackage or a shapefile, and draws them onto a pixel grid.

The polygons may be in any reference system. pyogrio and shapely are optional dependencies, so they
are imported only when a function needs them.
"""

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

# GDAL's other formats are refused, because they may point to further files or to servers.
_DRIVER_BY_ENDING = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GPKG",
    ".shp": "ESRI Shapefile",
}
_SHAPEFILE_ENDINGS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_SHAPES_PER_CHUNK = 50_000
_LOADING = threading.Lock()  # This keeps two threads from loading the same file at once.


class _PackedShapes(NamedTuple):
    """The polygons of a file, in a packed form that takes a fifth of the memory of shapely's.

    Attributes:
        crs: The reference system of the polygons.
        shapes: Each polygon as well-known binary (WKB). It is unpacked when a window needs it.
        bounds: The west, south, east and north edges of each polygon, as float64 `[polygons, 4]`.
        values: Each polygon's value of the field.
    """

    crs: str
    shapes: np.ndarray
    bounds: np.ndarray
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Polygons:
    """Refers to a file of polygons, which a process loads when it first needs the shapes.

    Attributes:
        path: The path or URL of the file.
        field: The field that holds each polygon's class. An area of interest has no such field.
        version: Changes when the file changes, so that a process that runs several jobs does not
            reuse the shapes that it loaded earlier.
    """

    path: str
    field: str | None = None
    version: str = ""

    def distinct_values(self) -> list[int] | list[str]:
        """Returns the different values of the field in sorted order, without reading any shapes.

        The values are integers if all of them are whole numbers, and are otherwise text.
        """
        with _open_layer(self.path, self.field) as (pyogrio, path, _):
            [values] = pyogrio.raw.read(path, columns=[self.field], read_geometry=False)[3]
        found: set[Any] = {_class_value(value) for value in set(values.tolist())} - {None}
        if fractions := [value for value in found if isinstance(value, float)]:
            raise JobError(
                f"{self.path}: the field {self.field} has the value {fractions[0]}, but a class "
                "must be a whole number or text."
            )
        if len({type(value) for value in found}) > 1:
            found = {str(value) for value in found}
        return sorted(found)

    def covers(self, grid: Grid) -> np.ndarray:
        """Returns a bool array `[y, x]` that is true for each pixel that a polygon touches."""
        return np.asarray(self._rasterize(grid, all_touched=True)[0] > 0)

    def ids_on(self, grid: Grid, names: dict[str, int] | None) -> np.ndarray:
        """Returns the class id at the centre of each pixel as float64 `[y, x]`, or NaN for none.

        Where polygons overlap, the polygon that comes later in the file counts.

        Args:
            grid: The pixels to label.
            names: The class id for each value of the field, if the values are text.
        """
        numbers, values = self._rasterize(grid, all_touched=False)
        ids = [_class_value(value) for value in values.tolist()]
        if names is not None:
            ids = [None if name is None else names.get(str(name)) for name in ids]
        # The number 0 stands for no polygon, and NumPy converts None to NaN.
        return np.asarray(np.array([None, *ids], np.float64)[numbers])

    def _rasterize(self, grid: Grid, all_touched: bool) -> tuple[np.ndarray, np.ndarray]:
        """Draws the polygons that lie near a grid, and numbers those polygons from 1.

        Returns:
            The number of each pixel's polygon as int32 `[y, x]`, with 0 for no polygon, and the
            values of the numbered polygons.
        """
        import shapely

        rasterio = import_rasterio()
        with _LOADING:
            loaded = _load(self)
        # The grid's edges may be curved in the polygons' reference system, so add a margin.
        around = grid.window(-2, -2, grid.height + 4, grid.width + 4).bounds
        west, south, east, north = rasterio.warp.transform_bounds(grid.crs, loaded.crs, *around)
        left, bottom, right, top = loaded.bounds.T
        if west <= east:
            across = (right >= west) & (left <= east)
        else:  # The grid crosses the date line.
            across = (right >= west) | (left <= east)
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
    """Returns the path and, for a shapefile, the paths of the companion files that exist."""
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
    """Raises `JobError` unless the file holds exactly one layer and has a reference system."""
    with _open_layer(path, None):
        pass


@functools.lru_cache(2)  # A job has at most two files: the labels and the area of interest.
def _load(polygons: Polygons) -> _PackedShapes:
    """Reads all the shapes of a file, and raises `JobError` if one is a point or a line."""
    import shapely

    with _open_layer(polygons.path, polygons.field) as (pyogrio, path, crs):
        columns = [polygons.field] if polygons.field else []
        _, _, shapes, values = pyogrio.raw.read(path, columns=columns, force_2d=True)
    bounds = [np.zeros((0, 4))]
    for start in range(0, len(shapes), _SHAPES_PER_CHUNK):
        chunk = shapely.from_wkb(shapes[start : start + _SHAPES_PER_CHUNK], on_invalid="fix")
        points_and_lines = np.flatnonzero(np.isin(shapely.get_dimensions(chunk), (0, 1)))
        if len(points_and_lines):
            first = points_and_lines[0]
            kind = chunk[first].geom_type
            raise JobError(f"{polygons.path}: feature {start + first} is a {kind}, not a polygon.")
        bounds.append(shapely.bounds(chunk))
    return _PackedShapes(
        crs, shapes, np.concatenate(bounds), values[0] if columns else np.ones(len(shapes))
    )


@contextlib.contextmanager
def _open_layer(path: str, field: str | None) -> Iterator[tuple[Any, str, str]]:
    """Checks a file, and yields pyogrio, the path of a local copy, and the reference system."""
    try:
        import pyogrio
    except ImportError:
        raise UsageError(
            "reading polygons needs pyogrio. Install shardmill with its extra: "
            "pip install '.[geotiff]' in a checkout."
        ) from None
    driver = _DRIVER_BY_ENDING.get(posixpath.splitext(path)[1].lower())
    if not driver:
        raise UsageError(
            f"{path}: the name of a file of polygons must end in one of "
            f"{first_few(_DRIVER_BY_ENDING)}."
        )
    with _temporary_copy(path) as local:
        local = f"GeoJSON:{local}" if driver == "GeoJSON" else local
        try:
            if len(layers := pyogrio.list_layers(local)) != 1:
                raise JobError(
                    f"{path} must have exactly one layer. Its layers are: {first_few(layers[:, 0])}"
                )
            about = pyogrio.read_info(local)
            if about["driver"] != driver:
                raise JobError(
                    f"{path} has the format {about['driver']}, but its name says {driver}."
                )
            if not about["crs"]:
                raise JobError(
                    f"{path} has no reference system. A shapefile needs its .prj file beside it."
                )
            if field and field not in about["fields"]:
                fields = first_few(about["fields"], limit=20)
                raise UsageError(f"--label-field: {path} has no field {field!r}. It has: {fields}")
            yield pyogrio, local, about["crs"]
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            raise JobError(f"{path}: the polygons cannot be read: {error}") from None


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
    """Returns a field's value as an int if it is a whole number, even one stored as text or float.

    Other text is stripped, a fraction stays a float, and an empty field gives None.
    """
    if isinstance(value, str):
        text = value.strip()
        return int(text) if text.isdecimal() and len(text) < 16 else text or None
    if value is None or value != value:  # Only NaN differs from itself.
        return None
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else value
