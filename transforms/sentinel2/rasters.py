"""Opens GeoTIFF and JPEG 2000 files, and describes where their pixels lie on the ground.

rasterio is an optional dependency, so it is imported only when a function needs it.
"""

import contextlib
import dataclasses
import functools
import io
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

_GDAL_SETTINGS = {
    # The cache, whose size is in bytes, must hold one row of a file's blocks. Otherwise GDAL
    # decodes each block again for every line of pixels.
    "GDAL_CACHEMAX": 128 << 20,
    # GDAL needs no threads of its own, because idle cores read other files.
    "GDAL_NUM_THREADS": "1",
    # GDAL cannot list a folder through our opener, so it must ask for each sidecar file by name.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
}
_FOLDER = "input/"  # GDAL is told that every raster lies in this folder.
_WORLD_FILES = (".tfw", ".tifw", ".tiffw", ".j2w", ".jp2w", ".wld", ".tab")
_RANDOM_PREFIX = re.compile(rf"/vsi\w+/{_FOLDER}")  # rasterio puts this before a file's name.
# Opening and closing a raster changes GDAL's table of file systems, which has no lock of its own.
# Threads therefore take turns to open and close local files. Files in an object store are opened
# without the lock, because the threads would otherwise wait for each other's requests.
_LOCAL_OPEN_LOCK = threading.Lock()


class RasterError(Exception):
    """A raster is damaged, or holds values that the job cannot use. The message names the file."""


def import_rasterio() -> Any:
    """Returns the module `rasterio`, or raises a `UsageError` that says how to install it."""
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
def open_raster(path: str, size: int | None = None, content: bytes | None = None) -> Iterator[Any]:
    """Opens a local or remote raster, and yields it as a rasterio dataset.

    GDAL reads even a local file through a file object of ours. If GDAL read by itself, it would
    take a failed read for damage, or would go on without the tag or the sidecar file that it could
    not read.

    Args:
        path: The path or URL of a GeoTIFF or JPEG 2000 file.
        size: The size of the file in bytes, if it is known. It saves asking an object store.
        content: The bytes of the file, if they have been fetched from an object store already.

    Raises:
        RasterError: The raster is damaged.
        OSError: Fetching the file's bytes failed.
    """
    rasterio = import_rasterio()
    shown = storage.without_signatures(path)
    needs_no_request = is_local(path) or content is not None
    lock = _LOCAL_OPEN_LOCK if needs_no_request else contextlib.nullcontext()
    try:
        with (
            storage.signatures_hidden(path),
            read_failures.checked(),
            # GDAL needs no keys. Given some, rasterio would set up a session for AWS for each file.
            rasterio.Env(session=rasterio.session.DummySession(), **_GDAL_SETTINGS),
        ):
            with lock:
                raster = _open_dataset(rasterio, path, size, content)
            try:
                _check_block_size(raster, shown)
                yield raster
            finally:
                with lock:
                    raster.close()
    except rasterio.errors.RasterioError as error:
        cause = _RANDOM_PREFIX.sub("", str(error.__cause__ or error))
        raise RasterError(f"{shown}: not a readable raster: {cause}") from None


def touched_parts(
    raster: Any, area: Sequence[int], needed: Sequence[Sequence[int]] | None, factor: int
) -> list[Sequence[int]]:
    """Returns the parts of an area that lie in the blocks which some rectangles touch.

    Every rectangle is a top, a left, a height and a width.

    Args:
        raster: An open rasterio dataset.
        area: The rectangle to divide. It is in the raster's own pixels, and so is the result.
        needed: The rectangles whose pixels are needed, in 10 m pixels. None means the whole area.
        factor: The side of the raster's pixels, measured in 10 m pixels.
    """
    if needed is None:
        return [area]
    block = np.array(raster.block_shapes[0])
    is_touched = np.zeros(-(-np.array(raster.shape) // block), bool)
    starts, sizes = np.hsplit(np.reshape(needed, (-1, 4)), 2)
    firsts, lasts = starts // (block * factor), (starts + sizes - 1) // (block * factor)
    for top, left, bottom, right in np.unique(np.hstack([firsts, lasts]), axis=0):
        is_touched[top : bottom + 1, left : right + 1] = True
    parts: list[Sequence[int]] = []
    for place in np.argwhere(is_touched):
        start = np.maximum(place * block, area[:2])
        stop = np.minimum((place + 1) * block, np.add(area[:2], area[2:]))
        if (stop > start).all():
            parts.append([*start.tolist(), *(stop - start).tolist()])
    return parts


def _open_dataset(rasterio: Any, path: str, size: int | None, content: bytes | None) -> Any:
    # Naming the driver keeps GDAL from following what a file of another format points to.
    name = storage.without_signatures(path).rpartition("/")[2]
    driver = "JP2OpenJPEG" if name.lower().endswith(".jp2") else "GTiff"
    opener = functools.partial(_open_for_gdal, path, size, content)
    raster = rasterio.open(_FOLDER + name, driver=driver, opener=opener)
    if not is_local(path) or not raster.transform.is_identity or not _has_world_file(path):
        return raster
    # GDAL cannot parse a world file through rasterio's opener, so here GDAL reads by itself.
    raster.close()
    return rasterio.open(Path(path), driver=driver)


def _has_world_file(path: str) -> bool:
    """Returns whether a text file beside the raster gives the raster's position."""
    stem = path.rpartition(".")[0]
    endings = (*_WORLD_FILES, *map(str.upper, _WORLD_FILES))
    return any(storage.exists(stem + ending) for ending in endings)


def _check_block_size(raster: Any, path: str) -> None:
    """Refuses a raster whose blocks, which GDAL decodes whole, would take too much memory."""
    height, width = raster.block_shapes[0]
    if height * width * raster.count * np.dtype(raster.dtypes[0]).itemsize > limits.MEMBER:
        what = f"a block of {width:,} x {height:,} px"
        raise RasterError(f"{path}: {limits.over(what, limits.MEMBER)}")


def _open_for_gdal(
    raster_path: str, size: int | None, content: bytes | None, name: str, mode: str = "rb"
) -> IO[bytes]:
    """Opens the raster, or a sidecar file of a local raster, by the `name` that GDAL knows."""
    folder, slash, own_name = storage.without_signatures(raster_path).rpartition("/")
    path = raster_path
    if name.removeprefix(_FOLDER) != own_name:
        path = folder + slash + name.removeprefix(_FOLDER)
        # In an object store, looking for each possible sidecar would take a request.
        if not is_local(path) or not name.startswith(_FOLDER):
            raise FileNotFoundError(name)
        with read_failures.reading(path):
            sidecar = storage.entry(path)
        if not sidecar:
            raise FileNotFoundError(name)
    elif content is not None:
        return read_failures.opened(path, lambda: io.BytesIO(content), quiet=True)
    return read_failures.opened(path, lambda: storage.open_for_seeking(path, size), quiet=True)


def srid_of(raster: Any) -> int:
    """Returns the EPSG code of a raster's reference system, or 0 if there is no such code."""
    return int(raster.crs.to_epsg() or 0) if raster.crs else 0


@dataclasses.dataclass(frozen=True)
class Grid:
    """The size of a raster, and the position of its pixels on the ground.

    Attributes:
        terms: The six terms of the geotransform in GDAL's order: the x of the top left corner, the
            change of x per column and per row, the y of that corner, and the change of y per column
            and per row.
        width: The number of columns.
        height: The number of rows.
        crs: The reference system as text that rasterio reads. It is empty if the raster has none.
        srid: The EPSG code of the reference system, or 0.
    """

    terms: Sequence[float]
    width: int
    height: int
    crs: str
    srid: int

    @classmethod
    def of(cls, raster: Any) -> "Grid":
        """Returns the grid of an open rasterio dataset."""
        srid = srid_of(raster)
        if srid:
            crs = f"EPSG:{srid}"
        elif raster.crs:
            crs = raster.crs.to_wkt()
        else:
            crs = ""
        return cls(list(raster.transform.to_gdal()), raster.width, raster.height, crs, srid)

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """Returns the west, south, east and north edges, in the units of the reference system."""
        corners = [
            self.geotransform_at(row, column)
            for row in (0, self.height)
            for column in (0, self.width)
        ]
        xs, ys = [corner[0] for corner in corners], [corner[3] for corner in corners]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def pixel_size(self) -> float:
        """Returns the width of a pixel, in the units of the reference system."""
        return math.hypot(self.terms[1], self.terms[4])

    def window(self, top: int, left: int, height: int, width: int) -> "Grid":
        """Returns the grid of a rectangle of this grid's pixels."""
        return dataclasses.replace(
            self, terms=self.geotransform_at(top, left), height=height, width=width
        )

    def scaled(self, factor: float) -> "Grid":
        """Returns a grid of the same area whose pixels have `factor` times as long a side."""
        x, x_right, x_down, y, y_right, y_down = self.terms
        terms = [x, x_right * factor, x_down * factor, y, y_right * factor, y_down * factor]
        width, height = round(self.width / factor), round(self.height / factor)
        return dataclasses.replace(self, terms=terms, width=width, height=height)

    def __str__(self) -> str:
        x, size, _, y, _, _ = self.terms
        corner = f"({x:.10g}, {y:.10g}) in EPSG:{self.srid}"
        return f"{self.width} x {self.height} px of {size:.6g} from {corner}"

    def shift_of(self, other: "Grid") -> float:
        """Returns how far apart the two grids' top left corners are, in the pixels of `other`.

        The result is the larger of the distances along x and along y.
        """
        ours, theirs = np.reshape(self.terms, (2, 3)), np.reshape(other.terms, (2, 3))
        return float(np.max(np.abs(theirs[:, 0] - ours[:, 0]) / np.abs(theirs[:, 1:]).max(axis=1)))

    def matches(self, other: "Grid", factor: int = 1) -> bool:
        """Returns whether `other` is this grid with pixels of `factor` times as long a side.

        Grids of one resolution may differ by a hundredth of a pixel. Grids of two resolutions may
        differ by a whole coarse pixel, because the three resolutions of a real export start a
        fraction of a pixel apart.
        """
        # The first row is for x and the second for y. Each has the origin, and then two steps.
        ours, theirs = np.reshape(self.terms, (2, 3)), np.reshape(other.terms, (2, 3))
        pixel = np.abs(theirs[:, 1:]).max(axis=1)
        other_size = np.array([other.width, other.height])
        # The differences are measured in the other grid's pixels.
        drift_to_far_corner = np.abs((theirs[:, 1:] - factor * ours[:, 1:]) @ other_size) / pixel
        size_difference = np.abs(other_size - np.array([self.width, self.height]) / factor)
        largest = np.max([self.shift_of(other), *drift_to_far_corner, *size_difference])
        tolerance = 0.01 if factor == 1 else 1
        same_crs = self.srid == other.srid if self.srid else self.crs == other.crs
        return same_crs and bool(largest <= tolerance)

    def geotransform_at(self, row: int, column: int) -> list[float]:
        """Returns the geotransform of a window whose top left pixel is at this row and column."""
        x, x_right, x_down, y, y_right, y_down = self.terms
        x, y = x + column * x_right + row * x_down, y + column * y_right + row * y_down
        return [x, x_right, x_down, y, y_right, y_down]
