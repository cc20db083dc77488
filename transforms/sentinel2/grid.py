"""Where a raster's pixels lie."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from transforms.sentinel2.rasters import srid_of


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
            self.corner(row, column) for row in (0, self.height) for column in (0, self.width)
        ]
        xs, ys = [corner[0] for corner in corners], [corner[3] for corner in corners]
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def pixel_size(self) -> float:
        return math.hypot(self.terms[1], self.terms[4])

    def part(self, top: int, left: int, height: int, width: int) -> "Grid":
        return dataclasses.replace(self, terms=self.corner(top, left), height=height, width=width)

    def scaled(self, factor: float) -> "Grid":
        """With pixels that are `factor` times as large."""
        terms = [term if index % 3 == 0 else term * factor for index, term in enumerate(self.terms)]
        width, height = round(self.width / factor), round(self.height / factor)
        return dataclasses.replace(self, terms=terms, width=width, height=height)

    def __str__(self) -> str:
        x, size, _, y, _, _ = self.terms
        corner = f"({x:.10g}, {y:.10g}) in EPSG:{self.srid}"
        return f"{self.width} x {self.height} px of {size:.6g} from {corner}"

    def is_like(self, other: "Grid", factor: int = 1) -> bool:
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

    def corner(self, row: int, column: int) -> list[float]:
        """The geotransform of a window that starts at this pixel."""
        x, x_right, x_down, y, y_right, y_down = self.terms
        x, y = x + column * x_right + row * x_down, y + column * y_right + row * y_down
        return [x, x_right, x_down, y, y_right, y_down]
