"""Class ids on a grid, from rasters or from polygons."""

import dataclasses

import numpy as np

from transforms.sentinel2.grid import Grid
from transforms.sentinel2.polygons import Polygons
from transforms.sentinel2.rasters import import_rasterio, open_raster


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


def degrees_of(grid: Grid) -> list[float]:
    """Its bounds in longitude and latitude. One that crosses the date line goes all around."""
    west, south, east, north = import_rasterio().warp.transform_bounds(
        grid.crs, "EPSG:4326", *grid.bounds
    )
    return [west, south, east, north] if west <= east else [-180.0, south, 180.0, north]
