"""Divides a location into windows, and cuts each window into time-series tiles.

A window is a rectangle of tiles that one task decodes. Planning calls `choose_windows`, and
`block_splits` for `--holdout`. Decoding calls `TileCutter.cut`, which reads each file's share of a
window once.
"""

import dataclasses
import datetime
import hashlib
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


def choose_windows(
    rows: int, columns: int, side: int, tile_bytes: int, blocks: Sequence[Sequence[float]]
) -> Iterator[list[int]]:
    """Yields a location's windows, each as `[first row, first column, rows, columns]` of tiles.

    Small windows give every worker something to do. But a file is decoded in whole blocks, and a
    block that lies in two windows is decoded twice, so the windows grow until that is rare.

    Args:
        rows: The number of rows of tiles in the location.
        columns: The number of columns of tiles.
        side: The side of a tile in 10 m pixels.
        tile_bytes: The size of a tile with all its dates and bands.
        blocks: For each band of each scene, the height and width of its blocks in 10 m pixels, and
            a weight for the cost of decoding it.
    """
    # Aim at 16 windows, each of at least 4 MiB and at most `BLOCK_BYTES`.
    window_bytes = min(BLOCK_BYTES, max(rows * columns * tile_bytes // 16, 4 << 20))
    count = max(1, window_bytes // tile_bytes)
    widths = [(width, weight) for _, width, weight in blocks]
    heights = [(height, weight) for height, _, weight in blocks]
    across = _window_length(columns, side, math.isqrt(count), widths)
    down = _window_length(rows, side, max(1, count // across), heights)
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            yield [row, column, min(down, rows - row), min(across, columns - column)]


def _window_length(tiles: int, side: int, least: int, blocks: Sequence[tuple[float, float]]) -> int:
    """Returns the shortest length of a window along one axis that wastes little decoding.

    Args:
        tiles: The length of the location, in tiles.
        side: The side of a tile in 10 m pixels.
        least: The shortest length to consider, in tiles.
        blocks: The length of each band's blocks along this axis in 10 m pixels, and its weight.
    """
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
    """Returns the split of each square of tiles for `--holdout`, as a table `[row][column]`.

    The squares are handed out in a fixed, hashed order, until each split is as close to its share
    as it can get. The remaining squares, of which there is at least one, go to `train`.

    Args:
        rows: The number of rows of tiles in the location.
        columns: The number of columns of tiles.
        side: The side of a square, in tiles.
        shares: The share of the tiles that each split should get.
    """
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
    return table


@dataclasses.dataclass(frozen=True)
class Window:
    """Everything that a task needs to cut one window. It travels in the details of a source.

    Attributes:
        location: The name of the location.
        grid: The 10 m grid of the whole location.
        columns: The number of tiles across the whole location, from which tile ids are computed.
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
    columns: int
    tiles: list[int]
    dates: list[str]
    observations: list[list[SceneFiles]]
    labels: LabelMaps | None
    block: int
    splits: list[list[str]] | None
    split: str


class _PendingTile(NamedTuple):
    """A tile that is to be cut. `record` has the features that are known without its pixels."""

    split: str
    origin: Origin
    record: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class TileCutter:
    """Cuts windows into tiles, and skips the tiles that the options leave out.

    Attributes:
        bands: The bands to read, and how to treat clouds.
        side: The side of a tile in 10 m pixels.
        picked: The ids of the only tiles to cut. If there are none, all tiles are cut.
        aoi: The area of interest. A tile that touches none of these polygons is skipped.
        min_labelled: A tile with a smaller share of labelled pixels is skipped.
        sample: The share of the tiles that `--sample` keeps.
    """

    bands: Bands
    side: int
    picked: Sequence[int]
    aoi: Polygons | None
    min_labelled: float | None
    sample: float | None

    def cut(
        self, source: Source, window: Window, schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        """Yields the records of a window's tiles, and enters each tile in the ledger."""
        area = [self.side * tiles for tiles in window.tiles]  # This is the window in 10 m pixels.
        pending = dict(self._tiles_to_cut(source, window, area, schema, ledger))
        if not pending:
            return
        length = next(iter(schema.analyzed.values())).fixed_shape[0]
        tile_bytes = sum(2 * feature.fixed_size for feature in schema.analyzed.values())
        # A window of many dates may not fit into memory, so its planes can spill into a file.
        with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spool:
            planes = self._spool_planes(window, area, spool, ledger)
            step = max(1, 4 * BATCH_BYTES // tile_bytes)
            for start in range(0, max(pending) + 1, step):
                chosen = [index for index in range(start, start + step) if index in pending]
                if chosen:
                    images = self._load_images(planes, spool, chosen, len(window.dates), ledger)
                    tiles = [pending[index] for index in chosen]
                    yield from self._batches(window, tiles, images, length, schema, ledger)

    def _tiles_to_cut(
        self, source: Source, window: Window, area: list[int], schema: Schema, ledger: Ledger
    ) -> Iterator[tuple[int, _PendingTile]]:
        """Yields each tile whose pixels are needed, after the tile's index within the window.

        The tiles that are skipped or rejected without reading any band are counted here.
        """
        top, left, rows, columns = window.tiles
        grid, picked = window.grid.window(*area), set(self.picked)
        inside = _as_tiles(self.aoi.covers(grid), self.side) if self.aoi else None
        ids = None
        if window.labels:
            ids = _as_tiles(window.labels.ids_on(grid), self.side)
            count_labelled_pixels(window.location, ids, ledger)
        for index in range(rows * columns):
            row, column = top + index // columns, left + index % columns
            tile = row * window.columns + column
            if picked and tile not in picked:
                continue
            ledger.read()
            origin = Origin(source, tile, place=f"tile {tile}")
            corner = window.grid.geotransform_at(row * self.side, column * self.side)
            record: dict[str, Any] = {"tile_id": tile, "geotransform": corner}
            if not sampling.is_sampled(origin, self.sample):
                ledger.skip(sampling.SKIPPED)
                continue
            if inside is not None and not inside[index].any():
                ledger.skip("outside --aoi")
                continue
            try:
                if ids is not None:
                    record["labels"] = labels_from_ids(ids[index], schema.class_ids, ledger)
            except BadRecord as fault:
                ledger.reject(origin, fault)
                continue
            if self.min_labelled and (record["labels"] >= 0).mean() < self.min_labelled:
                ledger.skip("below --min-labelled")
                continue
            splits = window.splits
            split = splits[row // window.block][column // window.block] if splits else window.split
            yield index, _PendingTile(split, origin, record)

    def _spool_planes(
        self, window: Window, area: list[int], spool: IO[bytes], ledger: Ledger
    ) -> dict[tuple[int, str], tuple[int, int]]:
        """Reads every band of every date, and writes each plane to `spool` tile by tile.

        Returns:
            For each date's index and band, the position of the plane in `spool`, and the side of a
            tile in that plane's pixels.
        """
        planes = {}
        for part in (part for parts in window.observations for part in parts):
            reflectances.note_offset(part.name, part.offset, ledger)
        series = observations.read_series(window.observations, self.bands, area, ledger)
        for date, band, plane in series:
            side = self.side * len(plane) // area[2]
            planes[date, band] = spool.tell(), side
            spool.write(_as_tiles(plane, side).tobytes())
        return planes

    def _load_images(
        self,
        planes: dict[tuple[int, str], tuple[int, int]],
        spool: IO[bytes],
        chosen: list[int],
        dates: int,
        ledger: Ledger,
    ) -> dict[str, np.ndarray]:
        """Reads the chosen tiles back from `spool`, and masks their clouds.

        Returns:
            Each image as uint16 `[tiles, dates, y, x, bands]`.
        """
        rows = np.array(chosen) - chosen[0]

        def stacked(bands: Sequence[str]) -> np.ndarray:
            side = planes[0, bands[0]][1]
            stack = np.empty((len(chosen), dates, side, side, len(bands)), np.uint16)
            for date in range(dates):
                for index, band in enumerate(bands):
                    spool.seek(planes[date, band][0] + 2 * side * side * chosen[0])
                    data = spool.read(2 * side * side * (int(rows[-1]) + 1))
                    tiles = np.frombuffer(data, np.uint16).reshape(-1, side, side)
                    stack[:, date, :, :, index] = tiles[rows]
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
            "offset": np.array(
                list(map(observations.shared_offset, window.observations)), np.int16
            ),
        }
        is_real = np.any([image.any((2, 3, 4)) for image in images.values()], axis=0)
        by_split: dict[str, list[tuple[Origin, dict[str, Any]]]] = {}
        for row, (split, origin, known) in enumerate(tiles):
            real = np.flatnonzero(is_real[row])
            if not len(real):
                ledger.skip("without any observation")
                continue
            ledger.note("observations left out in all, as empty or cloudy", len(dates) - len(real))
            series = by_date | {name: image[row] for name, image in images.items()}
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


def _as_tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    """Cuts an array `[y, x]` into `[tiles, side, side]`, with the tiles in order row by row."""
    by_row_and_column = pixels.reshape(len(pixels) // side, side, -1, side).swapaxes(1, 2)
    return by_row_and_column.reshape(-1, side, side)
