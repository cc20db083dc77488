"""Cut one block of the scenes into time-series tiles, with windowed reads."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from schemas import sentinel2
from schemas.dataset import Schema
from schemas.errors import BadRecord
from transforms.decode.batches import BATCH_BYTES, Batch
from transforms.io.ledger import Ledger, Origin
from transforms.io.sources import Source
from transforms.sentinel2.classes import label_rows
from transforms.sentinel2.rasters import import_rasterio, open_raster
from transforms.sentinel2.scenes.grid import Grid


def cut_block(source: Source, schema: Schema, ledger: Ledger) -> Iterator[Batch]:
    """`schema.details` has the scenes and their grid, and `source.details` the block."""
    plan = schema.details
    assert source.details
    block = top, left, rows, columns = source.details["block"]
    grid, size, scenes = Grid(**plan["grid"]), plan["tile_size"], plan["scenes"]
    images = {
        name: _stack(scenes, bands, block, size // sentinel2.PIXEL_FACTORS[name])
        for name, bands in sentinel2.BANDS.items()
    }
    ids = _label_ids(plan["label_raster"], grid, block, size) if plan["label_raster"] else None
    dates = [datetime.date.fromisoformat(scene["date"]) for scene in scenes]
    shared = {
        "doy": np.array([date.timetuple().tm_yday for date in dates], np.int16),
        "year": np.array([date.year for date in dates], np.int16),
        "offset": np.array([scene["offset"] for scene in scenes], np.int16),
        "num_observations": len(scenes),
        "srid": grid.srid,
    }

    picked = set(plan["tile_ids"])
    by_split: dict[str, list[tuple[Origin, dict[str, Any]]]] = {}
    for index in range(rows * columns):
        row, column = top + index // columns, left + index % columns
        tile = row * plan["columns"] + column
        if picked and tile not in picked:
            continue
        ledger.read()
        origin = Origin(source, tile, place=f"tile {tile}")
        record = shared | {name: values[index] for name, values in images.items()}
        record |= {"tile_id": tile, "geotransform": grid.corner(row * size, column * size)}
        try:
            if ids is not None:
                record["labels"] = label_rows(ids[index], schema.class_ids)
        except BadRecord as fault:
            ledger.reject(origin, fault)
            continue
        split = plan["splits"][row // plan["holdout_block"]][column // plan["holdout_block"]]
        by_split.setdefault(split, []).append((origin, record))
    count = max(1, BATCH_BYTES // images["x10"][0].nbytes)
    for split, tiles in by_split.items():
        for start in range(0, len(tiles), count):
            yield Batch.of_records(split, *zip(*tiles[start : start + count], strict=True))


def _stack(
    scenes: Sequence[Mapping[str, Any]], bands: Sequence[str], block: Sequence[int], side: int
) -> np.ndarray:
    """uint16 [tiles, dates, side, side, bands]. A band that a scene lacks is no-data."""
    top, left, rows, columns = block
    window = ((top * side, (top + rows) * side), (left * side, (left + columns) * side))
    stack = np.zeros((rows, columns, len(scenes), side, side, len(bands)), np.uint16)
    for date, scene in enumerate(scenes):
        for index, band in enumerate(bands):
            if band in scene["bands"]:
                with open_raster(scene["bands"][band]) as raster:
                    pixels = raster.read(1, window=window)
                    if raster.nodata:  # some exports mark it with 65535
                        pixels[pixels == raster.nodata] = 0
                stack[:, :, date, :, :, index] = _as_tiles(pixels, side)
    return stack.reshape(-1, *stack.shape[2:])


def _label_ids(path: str, grid: Grid, block: Sequence[int], side: int) -> np.ndarray:
    """float64 [tiles, side, side]: the class id under each pixel's centre, or NaN."""
    rasterio = import_rasterio()
    top, left, rows, columns = block
    ids = np.full((rows * side, columns * side), np.nan)
    with open_raster(path) as raster:
        rasterio.warp.reproject(
            rasterio.band(raster, 1),
            ids,
            dst_transform=rasterio.Affine.from_gdal(*grid.corner(top * side, left * side)),
            dst_crs=grid.crs,
            dst_nodata=np.nan,
            resampling=rasterio.warp.Resampling.nearest,
        )
    return _as_tiles(ids, side).reshape(-1, side, side)


def _as_tiles(pixels: np.ndarray, side: int) -> np.ndarray:
    """[rows, columns, side, side]"""
    return pixels.reshape(len(pixels) // side, side, -1, side).swapaxes(1, 2)
