"""Where tiles lie on the one grid of pixels that they share."""

import math
from typing import NamedTuple

MAX_SIDE = 250_000  # pixels: 2,500 km at 10 m
_TOLERANCE = 1e-3  # of a pixel, so that it holds in metres and in degrees alike


class Place(NamedTuple):
    """`terms` is the geotransform, in GDAL's order."""

    terms: tuple[float, ...]
    srid: int


class TileGrid:
    """Rows and columns count from the first tile's corner. The extent grows with each tile."""

    def __init__(self, first: Place) -> None:
        self.srid = first.srid
        self.top = self.left = self._bottom = self._right = 0
        self._first = first.terms
        # The outermost tiles' own coordinates, since computing them would round.
        self._x, self._y = first.terms[0], first.terms[3]

    @property
    def shape(self) -> tuple[int, int]:
        return self._bottom - self.top, self._right - self.left

    @property
    def terms(self) -> tuple[float, ...]:
        """The geotransform of the whole."""
        return self._x, self._first[1], 0.0, self._y, 0.0, self._first[5]

    def add(self, place: Place, height: int, width: int) -> tuple[int, int]:
        """Gives the tile's first row and column. Raises `ValueError` if it does not fit in."""
        x, x_size, x_turn, y, y_turn, y_size = place.terms
        if not all(map(math.isfinite, place.terms)) or x_turn or y_turn or 0 in (x_size, y_size):
            raise ValueError(f"{place.terms} is not the geotransform of a grid without rotation")
        if place.srid != self.srid:
            raise ValueError(
                f"the tiles have several reference systems: srid {self.srid} and {place.srid}. "
                "Write a file for each."
            )
        row = self._index(place, y - self._first[3], y_size, self._first[5], height)
        column = self._index(place, x - self._first[0], x_size, self._first[1], width)
        if row < self.top:
            self.top, self._y = row, y
        if column < self.left:
            self.left, self._x = column, x
        self._bottom = max(self._bottom, row + height)
        self._right = max(self._right, column + width)
        self._check_side(place, max(self.shape))
        return row, column

    def _index(self, place: Place, distance: float, size: float, step: float, length: int) -> int:
        """Along one axis. `size` is the tile's pixel size, and `step` the grid's."""
        start = distance / step
        self._check_side(place, abs(start))
        if abs(start - round(start)) > _TOLERANCE or abs(size / step - 1) * length > _TOLERANCE:
            raise ValueError(
                f"the tiles are not on one grid: {place.terms} does not line up with "
                f"{self._first}. Write a file for each grid, and keep geotransforms float64."
            )
        return round(start)

    def _check_side(self, place: Place, side: float) -> None:
        if side > MAX_SIDE:
            raise ValueError(
                f"with the tile at {place.terms} the mosaic would be {side:,.0f} pixels a side or "
                f"more, and the limit is {MAX_SIDE:,}. Write a file for each region."
            )
