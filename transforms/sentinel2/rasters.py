"""Open GeoTIFF and JPEG 2000 files with rasterio."""

import contextlib
import dataclasses
import functools
import math
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from schemas import limits
from schemas.errors import UsageError
from shardmill import storage
from shardmill.storage import is_local
from transforms.io import read_failures

# rasterio takes the cache's size in bytes. It must hold a row of a file's blocks, or GDAL decodes
# each of them again for every line. Idle cores read other files, so it needs no threads.
# It looks for a raster's sidecar files by their names, because it cannot list our folders.
_GDAL_SETTINGS = {
    "GDAL_CACHEMAX": 128 << 20,
    "GDAL_NUM_THREADS": "1",
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
}
_FOLDER = "input/"  # GDAL is told that every raster lies here
_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".j2w", ".jp2w", ".wld", ".tab")
_RANDOM_PREFIX = re.compile(rf"/vsi\w+/{_FOLDER}")  # rasterio puts it before the name
# Opening and closing a raster changes GDAL's table of file systems, which has no lock of its own.
# Threads take turns at this for local files. For objects they would wait for each other's requests.
_LOCAL_OPEN_LOCK = threading.Lock()


class RasterError(Exception):
    """A raster cannot be read. The message names it."""


def import_rasterio() -> Any:
    try:
        import rasterio
        import rasterio.features
        import rasterio.warp
    except ImportError:
        raise UsageError(
            "GeoTIFF and JPEG 2000 input needs rasterio. Install shardmill with its extra: "
            "pip install '.[geotiff]' in a checkout, or pip install rasterio."
        ) from None
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    return rasterio


@contextlib.contextmanager
def open_raster(path: str, size: int | None = None) -> Iterator[Any]:
    """Raises `RasterError` for a damaged raster, and `OSError` if reading the file fails.

    GDAL reads even a local file through us. By itself it would take a failed read for damage, or
    would go on without the tag or the sidecar file that it could not read.
    """
    rasterio = import_rasterio()
    lock = _LOCAL_OPEN_LOCK if is_local(path) else contextlib.nullcontext()
    try:
        with read_failures.checked(), rasterio.Env(**_GDAL_SETTINGS):
            with lock:
                raster = _open_dataset(rasterio, path, size)
            try:
                _check_block_size(raster, path)
                yield raster
            finally:
                with lock:
                    raster.close()
    except rasterio.errors.RasterioError as error:
        cause = _RANDOM_PREFIX.sub("", str(error.__cause__ or error))
        raise RasterError(f"{path}: not a readable raster: {cause}") from None


def _open_dataset(rasterio: Any, path: str, size: int | None) -> Any:
    # Naming the driver keeps GDAL from following what a file of another format points to.
    driver = "JP2OpenJPEG" if path.lower().endswith(".jp2") else "GTiff"
    opener = functools.partial(_open_for_gdal, path, size)
    raster = rasterio.open(_FOLDER + path.rpartition("/")[2], driver=driver, opener=opener)
    if not is_local(path) or not raster.transform.is_identity or not _has_world_file(path):
        return raster
    # Through rasterio's opener, GDAL finds no lines in a world file, so it has to read by itself.
    raster.close()
    return rasterio.open(Path(path), driver=driver)


def _has_world_file(path: str) -> bool:
    stem = path.rpartition(".")[0]
    endings = (*_WORLD_FILES, *map(str.upper, _WORLD_FILES))
    return any(storage.exists(stem + ending) for ending in endings)


def _check_block_size(raster: Any, path: str) -> None:
    height, width = raster.block_shapes[0]
    if height * width * raster.count * np.dtype(raster.dtypes[0]).itemsize > limits.MEMBER:
        what = f"a block of {width:,} x {height:,} px"
        raise RasterError(f"{path}: {limits.over(what, limits.MEMBER)}")


def _open_for_gdal(raster_path: str, size: int | None, name: str, mode: str = "rb") -> IO[bytes]:
    """Opens the raster, or a sidecar file of a local raster, by the `name` that GDAL knows."""
    folder, slash, _ = raster_path.rpartition("/")
    path = folder + slash + name.removeprefix(_FOLDER)
    if path != raster_path:
        # In an object store, looking for each possible sidecar would take a request.
        if not is_local(path) or not name.startswith(_FOLDER):
            raise FileNotFoundError(name)
        with read_failures.reading(path):
            sidecar = storage.entry(path)
        if not sidecar:
            raise FileNotFoundError(name)
    return read_failures.opened(path, lambda: storage.open_for_seeking(path, size), quiet=True)


def srid_of(raster: Any) -> int:
    """The EPSG code, or 0 where the raster has none."""
    return int(raster.crs.to_epsg() or 0) if raster.crs else 0


# Where a raster's pixels lie.


@dataclasses.dataclass(frozen=True)
class Grid:
    """`terms` is a geotransform in GDAL's order. `crs` is text that rasterio reads, if any."""

    terms: Sequence[float]
    width: int
    height: int
    crs: str
    srid: int

    @classmethod
    def of(cls, raster: Any) -> "Grid":
        srid = srid_of(raster)
        crs = f"EPSG:{srid}" if srid else raster.crs.to_wkt() if raster.crs else ""
        return cls(list(raster.transform.to_gdal()), raster.width, raster.height, crs, srid)

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """West, south, east and north."""
        corners = [
            self.geotransform_at(row, column)
            for row in (0, self.height)
            for column in (0, self.width)
        ]
        xs, ys = [corner[0] for corner in corners], [corner[3] for corner in corners]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def pixel_size(self) -> float:
        return math.hypot(self.terms[1], self.terms[4])

    def window(self, top: int, left: int, height: int, width: int) -> "Grid":
        return dataclasses.replace(
            self, terms=self.geotransform_at(top, left), height=height, width=width
        )

    def scaled(self, factor: float) -> "Grid":
        """With pixels that are `factor` times as large."""
        terms = [term if index % 3 == 0 else term * factor for index, term in enumerate(self.terms)]
        width, height = round(self.width / factor), round(self.height / factor)
        return dataclasses.replace(self, terms=terms, width=width, height=height)

    def __str__(self) -> str:
        x, size, _, y, _, _ = self.terms
        corner = f"({x:.10g}, {y:.10g}) in EPSG:{self.srid}"
        return f"{self.width} x {self.height} px of {size:.6g} from {corner}"

    def matches(self, other: "Grid", factor: int = 1) -> bool:
        """Whether `other` is this grid with pixels `factor` times as large.

        The three resolutions of a real export start a fraction of a pixel apart.
        """
        ours, theirs = np.reshape(self.terms, (2, 3)), np.reshape(other.terms, (2, 3))
        pixel = np.abs(theirs[:, 1:]).max(axis=1)
        reach = np.array([other.width, other.height])
        start = np.abs(theirs[:, 0] - ours[:, 0]) / pixel
        drift = np.abs((theirs[:, 1:] - factor * ours[:, 1:]) @ reach) / pixel
        sizes = np.abs(reach - np.array([self.width, self.height]) / factor)
        same_crs = self.srid == other.srid if self.srid else self.crs == other.crs
        return same_crs and bool(np.max([start, drift, sizes]) <= (0.01 if factor == 1 else 1))

    def geotransform_at(self, row: int, column: int) -> list[float]:
        """The geotransform of a window that starts at this pixel."""
        x, x_right, x_down, y, y_right, y_down = self.terms
        x, y = x + column * x_right + row * x_down, y + column * y_right + row * y_down
        return [x, x_right, x_down, y, y_right, y_down]
