"""Dividing a location's tiles: into windows to read, and into blocks to hold out."""

import dataclasses
import datetime
import hashlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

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

BLOCK_BYTES = 96 << 20  # of pixels that are in memory at a time, over all dates and bands
_MAX_WASTE = 1.12  # along one axis: the pixels that are decoded, for each that is needed


def choose_windows(
    rows: int, columns: int, side: int, tile_bytes: int, blocks: Sequence[Sequence[float]]
) -> Iterator[list[int]]:
    """[row, column, rows, columns] in tiles: enough windows for every worker, but so large that
    few of the files' own blocks lie in two of them.

    Args:
        blocks: For each file its blocks' height and width in 10 m pixels, and its weight.
    """
    count = max(1, min(BLOCK_BYTES, max(rows * columns * tile_bytes // 16, 4 << 20)) // tile_bytes)
    across = _window_length(
        columns, side, math.isqrt(count), [(width, w) for _, width, w in blocks]
    )
    down = _window_length(
        rows, side, max(1, count // across), [(height, w) for height, _, w in blocks]
    )
    for row in range(0, rows, down):
        for column in range(0, columns, across):
            yield [row, column, min(down, rows - row), min(across, columns - column)]


def _window_length(tiles: int, side: int, least: int, blocks: Sequence[tuple[float, float]]) -> int:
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


# Cut one window of a location into time-series tiles, reading each file's part of it once.


@dataclasses.dataclass(frozen=True)
class Window:
    """
    Attributes:
        grid: The location's, of which `columns` tiles fit across.
        tiles: Its first row and column, and its rows and columns, in tiles.
        splits: For each square of `block` tiles, if the location is divided. Else `split`.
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


@dataclasses.dataclass(frozen=True)
class TileCutter:
    """`picked` are the only tile ids to cut, if there are any."""

    bands: Bands
    side: int
    picked: Sequence[int]
    aoi: Polygons | None
    min_labelled: float | None
    sample: float | None

    def cut(
        self, source: Source, window: Window, schema: Schema, ledger: Ledger
    ) -> Iterator[Batch]:
        area = [self.side * tiles for tiles in window.tiles]
        records = dict(self._tiles_to_cut(source, window, area, schema, ledger))
        if not records:
            return
        length = next(iter(schema.analyzed.values())).fixed_shape[0]
        tile_bytes = sum(2 * feature.fixed_size for feature in schema.analyzed.values())
        # A window of many dates is larger than the memory, so its planes wait in a file.
        with tempfile.SpooledTemporaryFile(BLOCK_BYTES) as spool:
            planes = self._spool_planes(window, area, spool, ledger)
            step = max(1, 4 * BATCH_BYTES // tile_bytes)
            for start in range(0, max(records) + 1, step):
                chosen = [index for index in range(start, start + step) if index in records]
                if chosen:
                    images = self._load_images(planes, spool, chosen, len(window.dates), ledger)
                    yield from self._batches(
                        window, [records[i] for i in chosen], images, length, schema, ledger
                    )

    def _tiles_to_cut(
        self, source: Source, window: Window, area: list[int], schema: Schema, ledger: Ledger
    ) -> Iterator[tuple[int, tuple[str, Origin, dict[str, Any]]]]:
        """By index in the window: each tile that needs its pixels, with what is known without."""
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
            yield index, (split, origin, record)

    def _spool_planes(
        self, window: Window, area: list[int], spool: IO[bytes], ledger: Ledger
    ) -> dict[tuple[int, str], tuple[int, int]]:
        """Writes each date's bands tile by tile. Gives where each starts, and a tile's side."""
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
        """uint16 [tiles, dates, y, x, bands] for each image."""
        rows = np.array(chosen) - chosen[0]

        def stacked(bands: Sequence[str]) -> np.ndarray:
            side = planes[0, bands[0]][1]
            stack = np.empty((len(chosen), dates, side, side, len(bands)), np.uint16)
            for date in range(dates):
                for index, band in enumerate(bands):
                    spool.seek(planes[date, band][0] + 2 * side * side * chosen[0])
                    data = spool.read(2 * side * side * (int(rows[-1]) + 1))
                    stack[:, date, :, :, index] = np.frombuffer(data, np.uint16).reshape(
                        -1, side, side
                    )[rows]
            return stack

        images = {name: stacked(bands) for name, bands in self.bands.images.items()}
        if self.bands.needs_scl:
            observations.mask_clouds(images, stacked([sentinel2.SCL])[..., 0], self.bands, ledger)
        return images

    def _batches(
        self,
        window: Window,
        tiles: Sequence[tuple[str, Origin, dict[str, Any]]],
        images: dict[str, np.ndarray],
        length: int,
        schema: Schema,
        ledger: Ledger,
    ) -> Iterator[Batch]:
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
    if len(real) == length:
        return values
    padded = np.zeros((length, *values.shape[1:]), values.dtype)
    padded[: len(real)] = values[real]
    return padded


def _as_tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    """[tiles, side, side], row by row."""
    return (
        pixels.reshape(len(pixels) // side, side, -1, side).swapaxes(1, 2).reshape(-1, side, side)
    )
