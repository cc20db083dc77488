"""Reads polygons from GeoJSON, a GeoPackage or a shapefile, and draws them onto a pixel grid.

The polygons may be in any reference system. pyogrio and shapely are optional dependencies, so they
are imported only when a function needs them.
"""

import contextlib
import dataclasses
import functools
import posixpath
import shutil
import struct
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from schemas.errors import JobError, UsageError, first_few
from shardmill import storage
from transforms.io import read_failures
from transforms.sentinel2 import reprojection
from transforms.sentinel2.rasters import Grid, import_rasterio

# GDAL's other formats are refused, because they may point to further files or to servers.
_DRIVER_BY_ENDING = {
    ".geojson": "GeoJSON",
    ".json": "GeoJSON",
    ".gpkg": "GPKG",
    ".shp": "ESRI Shapefile",
}
_SHAPEFILE_ENDINGS = (".shp", ".shx", ".dbf", ".prj", ".cpg")
_HEADER_BYTES = 100  # The length of the header of a .shp or .shx file.
_SHAPES_PER_CHUNK = 50_000
# An area of interest must reach this far into a pixel. Less than that is a rounded coordinate.
_SLIVER_PIXELS = 0.01
# A .dbf file names its code page in this byte. Programs write 0 or 87 whatever the text is.
_CODE_PAGE_BYTE = 29
_VAGUE_CODE_PAGES = (0, 87)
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


class _Layer(NamedTuple):
    """An open layer of polygons.

    Attributes:
        read: pyogrio's `raw.read`, with the file, the layer, its encoding and its field filled in.
        crs: The reference system of the polygons.
        doubt: Why the text may not read as it was typed, or else an empty string.
    """

    read: Callable[..., Any]
    crs: str
    doubt: str


@dataclasses.dataclass(frozen=True)
class Polygons:
    """Refers to a file of polygons, which a process loads when it first needs the shapes.

    Attributes:
        path: The path or URL of the file.
        field: The field that holds each polygon's class. An area of interest has no such field.
        version: Changes when the file changes, so that a process that runs several jobs does not
            reuse the shapes that it loaded earlier.
        layer: The name of the layer. It may be left out if only one layer has shapes.
    """

    path: str
    field: str | None = None
    version: str = ""
    layer: str | None = None

    def text_warning(self) -> str:
        """Returns a warning if the class names may not read as they were typed, or no text."""
        with _open_layer(self) as layer:
            return layer.doubt

    def distinct_values(self) -> list[int] | list[str]:
        """Returns the different values of the field in sorted order, without reading any shapes.

        The values are integers if all of them are whole numbers, and are otherwise text.
        """
        with _open_layer(self) as layer:
            [values] = layer.read(read_geometry=False)[3]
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
        """Returns a bool array `[y, x]` that is true where a pixel shares area with a polygon."""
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
        left, bottom, right, top = loaded.bounds.T
        near_by_box = {
            box: (right > box[0]) & (top > box[1]) & (left < box[2]) & (bottom < box[3])
            for box in reprojection.boxes_around(grid, loaded.crs)
        }
        near = np.flatnonzero(np.any(list(near_by_box.values()), axis=0))
        numbers = np.zeros((grid.height, grid.width), np.int32)
        transform = rasterio.Affine.from_gdal(*grid.terms)
        for start in range(0, len(near), _SHAPES_PER_CHUNK):
            chunk = near[start : start + _SHAPES_PER_CHUNK]
            shapes = shapely.from_wkb(loaded.shapes[chunk], on_invalid="fix")
            pairs: list[tuple[Any, int]] = []
            for box, is_near in near_by_box.items():
                chosen = np.flatnonzero(is_near[chunk])
                parts, indices = reprojection.shapes_on(grid, shapes[chosen], loaded.crs, box)
                if all_touched:  # GDAL would also count a pixel that only borders on a polygon.
                    parts = shapely.buffer(parts, -_SLIVER_PIXELS * grid.pixel_size)
                kept = ~shapely.is_empty(parts)
                pairs += zip(parts[kept], (start + 1 + chosen[indices[kept]]).tolist())
            if pairs:
                pairs.sort(key=lambda pair: pair[1])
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
    """Raises `JobError` unless the file has one layer of shapes and a reference system."""
    with _open_layer(Polygons(path)):
        pass


@functools.lru_cache(2)  # A job has at most two files: the labels and the area of interest.
def _load(polygons: Polygons) -> _PackedShapes:
    """Reads all the shapes of a file, and raises `JobError` if one is a point or a line."""
    import shapely

    with _open_layer(polygons) as layer:
        _, _, shapes, values = layer.read(force_2d=True)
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
        layer.crs, shapes, np.concatenate(bounds), values[0] if values else np.ones(len(shapes))
    )


@contextlib.contextmanager
def _open_layer(polygons: Polygons) -> Iterator[_Layer]:
    """Checks a file, and yields its layer of polygons, which is read from a local copy."""
    path, field = polygons.path, polygons.field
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
        if driver == "ESRI Shapefile":
            _check_shapefile(polygons, Path(local))
        local_stem = str(Path(local).with_suffix(""))
        local = f"GeoJSON:{local}" if driver == "GeoJSON" else local
        try:
            name = _choose_layer(polygons, pyogrio.list_layers(local))
            encoding, doubt = None, ""
            if driver == "ESRI Shapefile":
                encoding, doubt = _shapefile_encoding(pyogrio, Path(local), field)
            about = pyogrio.read_info(local, layer=name, encoding=encoding)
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
            columns = [field] if field else []
            read = functools.partial(
                pyogrio.raw.read, local, layer=name, encoding=encoding, columns=columns
            )
            yield _Layer(read, about["crs"], doubt and f"{path}: {doubt}")
        except UnicodeDecodeError:
            raise JobError(
                f"{path}: its text is not UTF-8, as the file claims. Save the file as UTF-8, or "
                "name a shapefile's true encoding, such as 1252, in its .cpg file."
            ) from None
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
            cause = str(error).replace(local_stem, posixpath.splitext(path)[0])
            raise JobError(f"{path}: the polygons cannot be read: {cause}") from None


def _check_shapefile(polygons: Polygons, local: Path) -> None:
    """Raises `JobError` if a part of a shapefile is missing, is cut short, or fits no other part.

    GDAL would leave out the shapes that it cannot read. `local` is the copy of the .shp file.
    """
    stem, remedy = posixpath.splitext(polygons.path)[0], "Copy or export the shapefile again."
    counts = {}
    for ending in (".shp", ".shx", ".dbf"):
        part = local.with_suffix(ending)
        name = stem + (ending.upper() if polygons.path.endswith(".SHP") else ending)
        if not part.exists():
            if ending == ".dbf" and not polygons.field:
                continue
            raise JobError(f"{name} is missing, and {polygons.path} needs it. {remedy}")
        with part.open("rb") as file:
            header = file.read(_HEADER_BYTES).ljust(_HEADER_BYTES, b"\0")
        if ending == ".dbf":
            counts[ending], start, row_bytes = struct.unpack_from("<IHH", header, 4)
            needed = max(32, start + counts[ending] * row_bytes)
        else:  # The header gives the file's length in words of two bytes.
            needed = max(_HEADER_BYTES, 2 * struct.unpack_from(">I", header, 24)[0])
            counts[ending] = (needed - _HEADER_BYTES) // 8  # An entry of the .shx has 8 bytes.
        if (size := part.stat().st_size) < needed:
            raise JobError(
                f"{name} is cut short: it has {size:,} bytes, and needs {needed:,}. {remedy}"
            )
    if counts.get(".dbf", counts[".shx"]) != counts[".shx"]:
        raise JobError(
            f"{polygons.path}: its .shx file lists {counts['.shx']:,} shapes, but its .dbf file "
            f"lists {counts['.dbf']:,}. {remedy}"
        )


def _choose_layer(polygons: Polygons, layers: np.ndarray) -> str | None:
    """Returns the name of the layer to read, or None for a format that has no layers.

    `layers` has each layer's name and kind of shape. Tables without shapes, such as the styles that
    QGIS saves, are passed over.
    """
    is_geopackage = polygons.path.lower().endswith(".gpkg")
    if not is_geopackage:
        if polygons.layer:
            raise UsageError(
                f"--label-layer: {polygons.path} is no GeoPackage, so it has no layers."
            )
        return None
    names = [str(name) for name, kind in layers if kind]
    if not names:
        raise JobError(f"{polygons.path} has no layer with shapes.")
    if polygons.layer in names or (len(names) == 1 and not polygons.layer):
        return polygons.layer or names[0]
    listed = first_few(names, limit=20)
    if polygons.layer:
        raise UsageError(
            f"--label-layer: {polygons.path} has no layer {polygons.layer!r} with shapes. "
            f"It has: {listed}"
        )
    remedy = "Choose one with --label-layer" if polygons.field else "Save one as a file of its own"
    raise UsageError(f"{polygons.path} has several layers with shapes: {listed}. {remedy}.")


def _shapefile_encoding(pyogrio: Any, path: Path, field: str | None) -> tuple[str | None, str]:
    """Returns the encoding of a shapefile's text, and a warning if that encoding is in doubt.

    The encoding is None if the file declares one that GDAL should follow.
    """
    if not field or not path.with_suffix(".dbf").exists():
        return "ISO-8859-1", ""
    # ISO-8859-1 has a character for every byte, so it gives back the bytes as they are stored.
    read = functools.partial(pyogrio.raw.read, path, encoding="ISO-8859-1", read_geometry=False)
    names = pyogrio.read_info(path, encoding="ISO-8859-1")["fields"].tolist()
    columns = [field] if field.isascii() else [name for name in names if not name.isascii()]
    texts = {*columns} & {*names}
    for values in read(columns=columns)[3]:
        texts.update(value for value in values.tolist() if isinstance(value, str))
    stored = sorted(text.encode("latin-1") for text in texts if not text.isascii())
    if not stored:
        return "ISO-8859-1", ""
    is_utf8 = all(text.decode("utf-8", "ignore").encode() == text for text in stored)
    has_cpg = path.with_suffix(".cpg").exists()
    if is_utf8 and not has_cpg:
        return "UTF-8", ""
    with path.with_suffix(".dbf").open("rb") as table:
        has_code_page = table.read(32)[_CODE_PAGE_BYTE] not in _VAGUE_CODE_PAGES
    remedy = (
        "write its true encoding, such as UTF-8 or 1251, into a .cpg file beside the shapefile."
    )
    # pyogrio reports UTF-8 if GDAL knows the declared encoding, and so converts the text.
    if (has_cpg or has_code_page) and pyogrio.read_info(path)["encoding"] == "UTF-8":
        declared = read(encoding=None, columns=[field])[3]
        if not is_utf8 or all(
            map(np.array_equal, declared, read(encoding="UTF-8", columns=[field])[3])
        ):
            return None, ""
        return None, (
            f"its text looks like UTF-8, as in {stored[0].decode()!r}, but is read in the encoding "
            f"that its .cpg file names. If the class names are wrong, {remedy}"
        )
    if is_utf8:
        return "UTF-8", ""
    example = stored[0].decode("cp1252", "replace")
    # Windows-1252 lacks five bytes, and dropping those could make two names the same.
    is_windows = "\ufffd" not in b"".join(stored).decode("cp1252", "replace")
    return "CP1252" if is_windows else "ISO-8859-1", (
        f"it declares no known encoding, so its text is read as Western European, as in "
        f"{example!r}. If that is wrong, {remedy}"
    )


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
