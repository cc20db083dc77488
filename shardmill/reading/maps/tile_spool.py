"""Tiles that come in any order wait on disk, and come back as whole blocks of the mosaic."""

import itertools
import sqlite3
from collections.abc import Iterator

import numpy as np

from shardmill.reading.maps.tile_grid import TileGrid

BLOCK = 256  # pixels a side


class TileSpool:
    """SQLite sorts on disk, so memory does not depend on the number of tiles."""

    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path)
        self._db.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA synchronous = OFF;
            CREATE TABLE tiles (id INTEGER PRIMARY KEY, y, x, height, width, dtype, pixels);
            CREATE TABLE blocks (top, start, tile, PRIMARY KEY (top, start, tile)) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._db.close()

    def add(self, row: int, column: int, pixels: np.ndarray) -> None:
        """`pixels` is [y, x]."""
        values = (row, column, *pixels.shape, pixels.dtype.str, pixels.tobytes())
        self._db.execute("INSERT INTO tiles VALUES (NULL, ?, ?, ?, ?, ?, ?)", values)

    def blocks(
        self, grid: TileGrid, dtype: str, nodata: int
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        """The row, column and pixels of each block that a tile touches. Where tiles overlap, the
        last one with a value counts.
        """
        self._db.executemany("INSERT OR IGNORE INTO blocks VALUES (?, ?, ?)", self._touched(grid))
        found = self._db.execute(
            "SELECT top, start, y, x, height, width, dtype, pixels "
            "FROM blocks CROSS JOIN tiles ON id = tile ORDER BY top, start, tile"
        )
        for (top, left), tiles in itertools.groupby(found, key=lambda entry: entry[:2]):
            shape = min(BLOCK, grid.shape[0] - top), min(BLOCK, grid.shape[1] - left)
            block = np.full(shape, nodata, dtype)
            for _, _, y, x, height, width, stored, data in tiles:
                row, column = y - grid.top - top, x - grid.left - left
                target = block[max(row, 0) : row + height, max(column, 0) : column + width]
                pixels = np.frombuffer(data, stored).reshape(height, width)
                pixels = pixels[max(-row, 0) : shape[0] - row, max(-column, 0) : shape[1] - column]
                np.copyto(target, pixels, where=pixels != nodata)
            yield top, left, block

    def _touched(self, grid: TileGrid) -> Iterator[tuple[int, int, int]]:
        for tile, y, x, height, width in self._db.execute(
            "SELECT id, y, x, height, width FROM tiles"
        ):
            row, column = y - grid.top, x - grid.left
            for top in range(row - row % BLOCK, row + height, BLOCK):
                for left in range(column - column % BLOCK, column + width, BLOCK):
                    yield top, left, tile
