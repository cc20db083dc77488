"""Open GeoTIFF and JPEG 2000 files with rasterio."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from schemas import limits
from schemas.errors import UsageError
from shardmill.locations import is_url
from transforms.io import storage

# rasterio takes the cache's size in bytes. It must hold a row of a file's blocks, or GDAL decodes
# each of them again for every line. Idle cores read other files, so it needs no threads.
_SETTINGS = {"GDAL_CACHEMAX": 128 << 20, "GDAL_NUM_THREADS": "1"}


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
    rasterio = import_rasterio()
    # Naming the driver keeps GDAL from following what a file of another format points to.
    driver = "JP2OpenJPEG" if path.lower().endswith(".jp2") else "GTiff"
    inner = f"object/{path.rpartition('/')[2]}"

    def opener(name: str, mode: str = "rb") -> IO[bytes]:
        if name != inner:
            raise FileNotFoundError(name)
        return storage.open_for_seeking(path, size)

    where = {"fp": inner, "opener": opener} if is_url(path) else {"fp": Path(path)}
    try:
        with rasterio.Env(**_SETTINGS), rasterio.open(**where, driver=driver) as raster:
            height, width = raster.block_shapes[0]
            if height * width * raster.count * np.dtype(raster.dtypes[0]).itemsize > limits.MEMBER:
                what = f"a block of {width:,} x {height:,} px"
                raise RasterError(f"{path}: {limits.over(what, limits.MEMBER)}")
            yield raster
    except rasterio.errors.RasterioError as error:
        raise RasterError(f"{path}: not a readable raster: {error.__cause__ or error}") from None


def srid_of(raster: Any) -> int:
    """The EPSG code, or 0 where the raster has none."""
    return int(raster.crs.to_epsg() or 0) if raster.crs else 0
