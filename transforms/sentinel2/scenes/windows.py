"""Dividing a location's tiles: into windows to read, and into blocks to hold out."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from schemas.errors import UsageError

BLOCK_BYTES = 96 << 20  # of pixels that are in memory at a time, over all dates and bands
_MAX_WASTE = 1.12  # along one axis: the pixels that are decoded, for each that is needed


def windows(
    rows: int, columns: int, side: int, tile_bytes: int, blocks: Sequence[Sequence[float]]
) -> Iterator[list[int]]:
    """[row, column, rows, columns] in tiles: enough windows for every worker, but so large that
    few of the files' own blocks lie in two of them.

    Args:
        blocks: For each file its blocks' height and width in 10 m pixels, and its weight.
    """
    count = max(1, min(BLOCK_BYTES, max(rows * columns * tile_bytes // 16, 4 << 20)) // tile_bytes)
    across = _length(columns, side, math.isqrt(count), [(width, w) for _, width, w in blocks])
    down = _length(rows, side, max(1, count // across), [(height, w) for height, _, w in blocks])
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            yield [row, column, min(down, rows - row), min(across, columns - column)]


def _length(tiles: int, side: int, least: int, blocks: Sequence[tuple[float, float]]) -> int:
    sizes, places = np.unique([size for size, _ in blocks], return_inverse=True)
    weights, total = np.bincount(places, [weight for _, weight in blocks]), tiles * side
    for length in range(least, tiles):
        starts = np.arange(0, total, length * side)[:, None]
        stops = np.minimum(np.ceil((starts + length * side) / sizes) * sizes, total)
        decoded = (stops - starts // sizes * sizes).sum(axis=0)
        if np.average(decoded, weights=weights) <= _MAX_WASTE * total:
            return length
    return tiles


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
