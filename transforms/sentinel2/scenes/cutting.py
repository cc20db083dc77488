"""Divides a location into windows, and cuts each window into time-series tiles.

A window is a rectangle of tiles that one task decodes. Planning calls `choose_windows`, and
`block_splits` for `--holdout`. Decoding calls `TileCutter.cut`, which reads each file's share of a
window once.
"""

import dataclasses
import datetime
import functools
import hashlib
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from schemas import sentinel2
from schemas.dataset import Schema
from schemas.errors import BadRecord, UsageError
from transforms.decode import sampling
from transforms.decode.decoder import BATCH_BYTES, Batch
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sentinel2 import reflectances
from transforms.sentinel2.classes import count_labelled_pixels, labels_from_ids
from transforms.sentinel2.options import Bands
from transforms.sentinel2.polygons import Polygons
from transforms.sentinel2.rasters import Grid
from transforms.sentinel2.scenes import observations
from transforms.sentinel2.scenes.labelling import LabelMaps
from transforms.sentinel2.scenes.observations import SceneFiles

BLOCK_BYTES = 96 << 20  # A window keeps this many bytes in memory, over all dates and bands.
_MAX_WASTE = 1.12  # Along each axis, at most this many pixels are decoded for each needed pixel.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Says where the tiles of a location lie. All lengths are in 10 m pixels.

    Attributes:
        side: The side of a tile.
        stride: The distance from one tile to the next.
        height: The height of the area to cut.
        width: The width of that area.
        is_padded: Whether the last tiles reach past the area, so that no pixel is left out.
    """

    side: int
    stride: int
    height: int
    width: int
    is_padded: bool

    @property
    def shape(self) -> tuple[int, int]:
        """Returns the number of rows and of columns of tiles."""
        rounded = math.ceil if self.is_padded else math.floor
        down, across = max(self.height - self.side, 0), max(self.width - self.side, 0)
        return rounded(down / self.stride) + 1, rounded(across / self.stride) + 1

    @property
    def whole_tiles(self) -> tuple[int, int]:
        """Returns the rows and columns that there would be without overlap and padding."""
        return max(1, self.height // self.side), max(1, self.width // self.side)

    def span(self, tiles: int) -> int:
        """Returns the length that this many tiles in a row cover."""
        return (tiles - 1) * self.stride + self.side

    def as_tiles(self, pixels: np.ndarray, factor: int = 1) -> np.ndarray:
        """Returns a view `[rows, columns, y, x]` of a plane whose pixels are `factor` * 10 m."""
        side, stride = self.side // factor, self.stride // factor
        return np.lib.stride_tricks.sliding_window_view(pixels, (side, side))[::stride, ::stride]


def choose_windows(
    tiling: Tiling, tile_bytes: int, blocks: Sequence[Sequence[float]]
) -> Iterator[list[int]]:
    """Yields a location's windows, each as `[first row, first column, rows, columns]` of tiles.

    Small windows give every worker something to do. But a file is decoded in whole blocks, and a
    block that lies in two windows is decoded twice, so the windows grow until that is rare.

    Args:
        tiling: The location's tiles.
        tile_bytes: The size of a tile with all its dates and bands.
        blocks: For each band of each scene, the height and width of its blocks in 10 m pixels, and
            a weight for the cost of decoding it.
    """
    rows, columns = tiling.shape
    # Aim at 16 windows, each of at least 4 MiB and at most `BLOCK_BYTES`.
    window_bytes = min(BLOCK_BYTES, max(rows * columns * tile_bytes // 16, 4 << 20))
    count = max(1, window_bytes // tile_bytes)
    widths = [(width, weight) for _, width, weight in blocks]
    heights = [(height, weight) for height, _, weight in blocks]
    across = _window_length(columns, tiling, math.isqrt(count), widths)
    down = _window_length(rows, tiling, max(1, count // across), heights)
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            yield [row, column, min(down, rows - row), min(across, columns - column)]


def _window_length(
    tiles: int, tiling: Tiling, least: int, blocks: Sequence[tuple[float, float]]
) -> int:
    """Returns the shortest length of a window along one axis that wastes little decoding.

    Args:
        tiles: The length of the location, in tiles.
        tiling: The location's tiles.
        least: The shortest length to consider, in tiles.
        blocks: The length of each band's blocks along this axis in 10 m pixels, and its weight.
    """
    sizes, places = np.unique([size for size, _ in blocks], return_inverse=True)
    weights, total = np.bincount(places, [weight for _, weight in blocks]), tiling.span(tiles)
    for length in range(least, tiles):
        starts = np.arange(0, tiles, length)[:, None] * tiling.stride
        stops = np.minimum(np.ceil((starts + tiling.span(length)) / sizes) * sizes, total)
        decoded = (stops - starts // sizes * sizes).sum(axis=0)
        if np.average(decoded, weights=weights) <= _MAX_WASTE * total:
            return length
    return tiles


def block_splits(tiling: Tiling, side: int, shares: Mapping[str, float]) -> list[list[str]]:
    """Returns the split of each square for `--holdout`, as a table `[row][column]`.

    The squares are handed out in a fixed, hashed order, until each split is as close to its share
    as it can get. The remaining squares, of which there is at least one, go to `train`. Overlap
    and padding do not change the squares.

    Args:
        tiling: The location's tiles.
        side: The side of a square, in whole tiles.
        shares: The share of the area that each split should get.
    """
    rows, columns = tiling.whole_tiles
    squares = [(r, c) for r in range(0, rows, side) for c in range(0, columns, side)]
    squares.sort(key=lambda square: hashlib.sha256(repr(square).encode()).digest())
    table = [["train"] * math.ceil(columns / side) for _ in range(0, rows, side)]
    for name, share in sorted(shares.items()):
        given = 0  # This counts the tiles that the split has so far.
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
    # If the stride does not divide a square's side, a small square may hold no tile of its own.
    lacking = {"train", *shares}
    for row, column in np.ndindex(tiling.shape):
        lacking.discard(_split_of_tile(tiling, side, table, row, column))
        if not lacking:
            return table
    raise UsageError(
        f"--holdout: with --tile-stride {tiling.stride}, no tile lies wholly in the blocks of "
        f"{min(lacking)}. Raise --holdout-block, or choose a stride that divides --tile-size."
    )


def _split_of_tile(
    tiling: Tiling, side: int, table: Sequence[Sequence[str]], row: int, column: int
) -> str | None:
    """Returns a tile's split from `block_splits`, or None if the tile has pixels of two splits."""

    def squares(tile: int, count: int) -> set[int]:
        # The edge that fills no whole tile belongs to the last square.
        ends = tile * tiling.stride, tile * tiling.stride + tiling.side - 1
        return {min(pixel // (side * tiling.side), count - 1) for pixel in ends}

    found = {table[r][c] for r in squares(row, len(table)) for c in squares(column, len(table[0]))}
    return found.pop() if len(found) == 1 else None


@dataclasses.dataclass(frozen=True)
class Window:
    """Everything that a task needs to cut one window. It travels in the details of a source.

    Attributes:
        location: The name of the location.
        grid: The 10 m grid of the whole location.
        tiling: The tiles of the whole location, whose ids count row by row.
        tiles: The window's first row, first column, number of rows and number of columns, in tiles.
        dates: The date of each observation, in ISO format.
        observations: The scenes of each observation.
        labels: The labels that reach the location, or None if the run has no labels.
        block: The side of the squares in `splits`, in tiles.
        splits: The result of `block_splits`, if `--holdout` divides the location.
        split: The split of all the tiles, if the location is not divided.
    """

    location: str
    grid: Grid
    tiling: Tiling
    tiles: list[int]
    dates: list[str]
    observations: list[list[SceneFiles]]
    labels: LabelMaps | None
    block: int
    splits: list[list[str]] | None
    split: str

    @property
    def area(self) -> list[int]:
        """Returns the window's top, left, height and width in 10 m pixels, with any padding."""
        row, column, rows, columns = self.tiles
        stride, span = self.tiling.stride, self.tiling.span
        return [row * stride, column * stride, span(rows), span(columns)]

    def split_at(self, row: int, column: int) -> str | None:
        """Returns the split of a tile of the location, or None if it has pixels of two splits."""
        if not self.splits:
            return self.split
        return _split_of_tile(self.tiling, self.block, self.splits, row, column)

    def clear_padding(self, pixels: np.ndarray, fill: float) -> np.ndarray:
        """Returns a plane of the window, of any resolution, with `fill` beyond the scene's edge."""
        top, left, height, _ = self.area
        factor = height // len(pixels)
        pixels[math.ceil((self.tiling.height - top) / factor) :] = fill
        pixels[:, math.ceil((self.tiling.width - left) / factor) :] = fill
        return pixels


class _PendingTile(NamedTuple):
    """A tile that is to be cut. `record` has the features that are known without its pixels."""

    position: int  # The tiles of a window count row by row.
    split: str
    origin: Origin
    record: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TileCutter:
    """Cuts windows into tiles, and skips the tiles that the options leave out.

    Attributes:
        bands: The bands to read, and how to treat clouds.
        picked: The ids of the only tiles to cut. If there are none, all tiles are cut.
        aoi: The area of interest. A tile that touches none of these polygons is skipped.
        min_labelled: A tile with a smaller share of labelled pixels is skipped.
        sample: The share of the tiles that `--sample` keeps.
    """

    bands: Bands
    picked: Sequence[int]
    aoi: Polygons | None
    min_labelled: float | None
    sample: float | None

    def cut(
        self, source: Source, window: Window, schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Yields the records of a window's tiles, and enters each tile in the ledger."""
        length = next(iter(schema.analyzed.values())).fixed_shape[0]
        tile_bytes = sum(2 * feature.fixed_size for feature in schema.analyzed.values())
        step = max(1, 4 * BATCH_BYTES // tile_bytes)
        inside = self._tiles_in_aoi(window)
        pending = self._tiles_to_cut(source, window, inside, schema, ledger)
        # A window of many dates may not fit into memory, so its planes can spill into a file.
        with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spool:
            planes = None  # If all the tiles are skipped, no band is read.
            for _, group in itertools.groupby(pending, lambda tile: tile.position // step):
                tiles = list(group)
                planes = planes or self._spool_planes(window, inside, spool, ledger)
                images = self._load_images(window, planes, spool, tiles, ledger)
                yield from self._batches(window, tiles, images, length, schema, ledger)

    def _tiles_in_aoi(self, window: Window) -> np.ndarray:
        """Returns whether each tile of a window is in the `aoi`, as `[rows, columns]`."""
        if not self.aoi:
            return np.ones(window.tiles[2:], bool)
        covered = window.clear_padding(self.aoi.covers(window.grid.window(*window.area)), False)
        return np.asarray(window.tiling.as_tiles(covered).any((2, 3)))

    def _tiles_to_cut(
        self, source: Source, window: Window, inside: np.ndarray, schema: Schema, ledger: Ledger
    ) -> Iterator[_PendingTile]:
        """Yields each tile whose pixels are needed.

        The tiles that are skipped or rejected without reading any band are counted here.
        """
        top, left, rows, columns = window.tiles
        tiling, grid, picked = window.tiling, window.grid.window(*window.area), set(self.picked)
        ids, file_with = None, None
        if window.labels:
            plane = window.clear_padding(window.labels.ids_on(grid), np.nan)
            count_labelled_pixels(window.location, plane, ledger)
            ids = tiling.as_tiles(plane)
            file_with = functools.cache(functools.partial(window.labels.file_with, grid))
        for position, index in enumerate(np.ndindex(rows, columns)):
            row, column = top + index[0], left + index[1]
            tile = row * tiling.shape[1] + column
            if picked and tile not in picked:
                continue
            ledger.read()
            origin = Origin(source, tile, place=f"tile {tile}")
            y, x = row * tiling.stride, column * tiling.stride
            corner = window.grid.geotransform_at(y, x)
            record: dict[str, Any] = {"tile_id": tile, "geotransform": corner}
            if not sampling.is_sampled(origin, self.sample):
                ledger.skip(sampling.SKIPPED)
                continue
            if not inside[index]:
                ledger.skip("outside --aoi")
                continue
            split = window.split_at(row, column)
            if split is None:
                ledger.skip("across the edge of a held-out block")
                continue
            try:
                if ids is not None:
                    record["labels"] = labels_from_ids(
                        ids[index], schema.class_ids, ledger, file_with
                    )
            except BadRecord as fault:
                ledger.reject(origin, fault)
                continue
            if self.min_labelled:
                in_scene = record["labels"][: tiling.height - y, : tiling.width - x]
                if (in_scene >= 0).mean() < self.min_labelled:
                    ledger.skip("below --min-labelled")
                    continue
            yield _PendingTile(position, split, origin, record)

    def _spool_planes(
        self, window: Window, inside: np.ndarray, spool: IO[bytes], ledger: Ledger
    ) -> dict[tuple[int, str], tuple[int, int]]:
        """Reads every band of every date, and writes each plane to `spool`.

        Only the blocks that are touched by the tiles marked in `inside` are fetched.

        Returns:
            For each date's index and band, the position of the plane in `spool`, and the side of
            that plane's pixels in 10 m pixels.
        """
        planes = {}
        for part in (part for parts in window.observations for part in parts):
            reflectances.note_offset(part.name, part.offset, ledger)
        needed = None
        if not inside.all():
            corners = (np.argwhere(inside) + window.tiles[:2]) * window.tiling.stride
            needed = [(y, x, window.tiling.side, window.tiling.side) for y, x in corners.tolist()]
        series = observations.read_series(
            window.observations, self.bands, window.area, ledger, needed
        )
        for date, band, plane in series:
            planes[date, band] = spool.tell(), window.area[2] // len(plane)
            spool.write(window.clear_padding(plane, 0).tobytes())
        return planes

    def _load_images(
        self,
        window: Window,
        planes: dict[tuple[int, str], tuple[int, int]],
        spool: IO[bytes],
        tiles: Sequence[_PendingTile],
        ledger: Ledger,
    ) -> dict[str, np.ndarray]:
        """Cuts some tiles out of the planes in `spool`, and masks their clouds.

        Returns:
            Each image as uint16 `[tiles, dates, y, x, bands]`.
        """
        tiling, dates = window.tiling, len(window.dates)
        rows, columns = np.divmod([tile.position for tile in tiles], window.tiles[3])
        # Only the strip of each plane that holds these tiles is read back.
        top, rows = int(rows[0]) * tiling.stride, rows - rows[0]
        height = tiling.span(int(rows[-1]) + 1)

        def stacked(bands: Sequence[str]) -> np.ndarray:
            factor = planes[0, bands[0]][1]
            side, width = tiling.side // factor, window.area[3] // factor
            stack = np.empty((len(tiles), dates, side, side, len(bands)), np.uint16)
            for date in range(dates):
                for index, band in enumerate(bands):
                    spool.seek(planes[date, band][0] + 2 * width * (top // factor))
                    data = spool.read(2 * width * (height // factor))
                    strip = np.frombuffer(data, np.uint16).reshape(-1, width)
                    stack[:, date, :, :, index] = tiling.as_tiles(strip, factor)[rows, columns]
            return stack

        images = {name: stacked(bands) for name, bands in self.bands.images.items()}
        if self.bands.needs_scl:
            observations.mask_clouds(images, stacked([sentinel2.SCL])[..., 0], self.bands, ledger)
        return images

    def _batches(
        self,
        window: Window,
        tiles: Sequence[_PendingTile],
        images: dict[str, np.ndarray],
        length: int,
        schema: Schema,
        ledger: Ledger,
    ) -> Iterator[Batch]:
        """Completes the tiles' records, and yields one batch for each split.

        Each tile keeps only the dates on which it has data, and is padded to `length` observations.
        """
        dates = [datetime.date.fromisoformat(text) for text in window.dates]
        by_date = {
            "doy": np.array([date.timetuple().tm_yday for date in dates], np.int16),
            "year": np.array([date.year for date in dates], np.int16),
        }
        is_real = np.any([image.any((2, 3, 4)) for image in images.values()], axis=0)
        by_split: dict[str, list[tuple[Origin, dict[str, Any]]]] = {}
        for row, (_, split, origin, known) in enumerate(tiles):
            real = np.flatnonzero(is_real[row])
            if not len(real):
                ledger.skip("without any observation")
                continue
            ledger.note("observations left out in all, as empty or cloudy", len(dates) - len(real))
            series = by_date | {name: image[row] for name, image in images.items()}
            offsets = [
                observations.final_offset(parts, [image[row, date] for image in images.values()])
                for date, parts in enumerate(window.observations)
            ]
            series["offset"] = np.array(offsets, np.int16)
            record = known | {
                name: _padded(values, real, length) for name, values in series.items()
            }
            record |= {"num_observations": len(real), "srid": window.grid.srid}
            if "location" in schema.features(split):
                record["location"] = window.location
            by_split.setdefault(split, []).append((origin, record))
        for split, own in by_split.items():
            yield Batch.of_records(split, *zip(*own, strict=True))


def _padded(values: np.ndarray, real: np.ndarray, length: int) -> np.ndarray:
    """Returns the observations at the indices `real`, followed by zeros up to `length`."""
    if len(real) == length:
        return values
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(real)] = values[real]
    return padded
