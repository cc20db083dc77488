"""Open GeoTIFF and JPEG 2000 files with rasterio."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from schemas.errors import UsageError
from shardmill.locations import is_url
from transforms.io import storage


class RasterError(Exception):
    """A raster cannot be read. The message names it."""


def import_rasterio() -> Any:
    try:
        import rasterio
        import rasterio.warp
    except ImportError:
        raise UsageError(
            "GeoTIFF and JPEG 2000 input needs rasterio. Install shardmill with its extra: "
            "pip install '.[geotiff]' in a checkout, or pip install rasterio."
        ) from None
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    return rasterio


@contextlib.contextmanager
def open_raster(path: str) -> Iterator[Any]:
    rasterio = import_rasterio()
    # Naming the driver keeps GDAL from following what a file of another format points to.
    driver = "JP2OpenJPEG" if path.lower().endswith(".jp2") else "GTiff"
    inner = f"object/{path.rpartition('/')[2]}"

    def opener(name: str, mode: str = "rb") -> IO[bytes]:
        if name != inner:
            raise FileNotFoundError(name)
        return storage.open_read(path)

    where = {"fp": inner, "opener": opener} if is_url(path) else {"fp": Path(path)}
    try:
        with rasterio.Env(GDAL_CACHEMAX=64), rasterio.open(**where, driver=driver) as raster:
            yield raster
    except rasterio.errors.RasterioError as error:
        raise RasterError(f"{path}: not a readable raster: {error.__cause__ or error}") from None


def srid_of(raster: Any) -> int:
    """The EPSG code, or 0 where the raster has none."""
    return int(raster.crs.to_epsg() or 0) if raster.crs else 0
