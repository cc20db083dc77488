"""The grid that scenes share: checking it, dividing it into blocks, and holding parts out."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from schemas import sentinel2
from schemas.errors import JobError, UsageError
from transforms.sentinel2.rasters import open_raster, srid_of
from transforms.sentinel2.scenes.folders import Scene

_BLOCK_BYTES = 96 << 20  # of pixels, over all dates and bands


@dataclasses.dataclass(frozen=True)
class Grid:
    """`terms` is a geotransform in GDAL's order. `striped` files are cheapest to read by rows."""

    terms: Sequence[float]
    width: int
    height: int
    crs: str
    srid: int
    striped: bool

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


def shared_grid(scenes: Sequence[Scene]) -> tuple[Grid, int, int]:
    """The 10 m grid, and the height and width of the part of it that every band covers."""
    grids = [{band: _grid(source.path) for band, source in s.bands.items()} for s in scenes]
    # The grid that most scenes have is the right one, so that the odd scene gets named.
    model = max(
        range(len(scenes)), key=lambda i: sum(g["B2"].is_like(grids[i]["B2"]) for g in grids)
    )
    fine = grids[model]["B2"]
    height, width = fine.height, fine.width
    for scene, own in zip(scenes, grids, strict=True):
        for name, bands in sentinel2.BANDS.items():
            factor, first = sentinel2.PIXEL_FACTORS[name], grids[model][bands[0]]
            for band in (band for band in bands if band in own):
                if not (first.is_like(own[band]) and fine.is_like(own[band], factor)):
                    reference = "B2" if first.is_like(own[band]) else bands[0]
                    raise JobError(
                        f"{scene.bands[band]} is on another grid than "
                        f"{scenes[model].bands[reference]}: {own[band]}, against "
                        f"{grids[model][reference]}. Convert those scenes apart, "
                        "or warp them onto one grid."
                    )
            height, width = min(height, first.height * factor), min(width, first.width * factor)
    return fine, height, width


def _grid(path: str) -> Grid:
    with open_raster(path) as raster:
        if raster.dtypes != ("uint16",):
            raise JobError(f"{path} must have one uint16 band, and has {', '.join(raster.dtypes)}.")
        if raster.transform.is_identity or raster.transform.is_degenerate:
            raise JobError(f"{path} is not georeferenced.")
        striped = raster.block_shapes[0][1] >= raster.width
        crs = raster.crs.to_wkt() if raster.crs else ""
        return Grid(
            raster.transform.to_gdal(), raster.width, raster.height, crs, srid_of(raster), striped
        )


def blocks(rows: int, columns: int, tile_bytes: int, striped: bool) -> Iterator[list[int]]:
    """[row, column, rows, columns] in tiles: windows that fit in memory, and enough of them."""
    budget = min(_BLOCK_BYTES, max(rows * columns * tile_bytes // 16, 4 << 20))
    count = max(1, budget // tile_bytes)
    across = min(columns, count if striped else math.isqrt(count))
    down = count // across
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            yield [row, column, min(down, rows - row), min(across, columns - column)]


def block_splits(
    rows: int, columns: int, side: int, shares: Mapping[str, float]
) -> list[list[str]]:
    """A split for each square of `side` tiles: in a hashed order, until each share is reached."""
    squares = [(r, c) for r in range(0, rows, side) for c in range(0, columns, side)]
    squares.sort(key=lambda square: hashlib.sha256(repr(square).encode()).digest())
    table = [["train"] * math.ceil(columns / side) for _ in range(0, rows, side)]
    for name, share in sorted(shares.items()):
        given = 0  # tiles
        while len(squares) > 1:
            row, column = squares[-1]
            size = min(side, rows - row) * min(side, columns - column)
            if given and share * rows * columns - given < size / 2:
                break
            table[row // side][column // side] = name
            given += size
            squares.pop()
        if not given:
            raise UsageError(
                f"--holdout: {rows} x {columns} tiles make too few blocks of {side} x {side} for "
                f"{name} to get one. Lower --holdout-block."
            )
    return table
