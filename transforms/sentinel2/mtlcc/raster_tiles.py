"""A tile that is stored as a folder of GeoTIFFs."""

import datetime

import numpy as np

from schemas.errors import BadRecord
from schemas.sentinel2 import PIXEL_FACTORS, TileShape
from transforms.io.sources import Source
from transforms.sentinel2.mtlcc.tiles import RawTile
from transforms.sentinel2.rasters import open_raster, srid_of


def shape_of_raster_tiles(tiles: list[Source]) -> TileShape:
    """For a folder with no `dataset.ini`: the first tile's size and bands, and the most dates."""
    shapes = []
    for path in _files_by_date(tiles[0])[0][1].values():
        with open_raster(path) as raster:
            shapes.append((raster.width, raster.count))
    most = max(len((tile.details or {}).get("dates", ())) for tile in tiles)
    return TileShape(most, shapes[0][0], [count for _, count in shapes])


def place_of_raster_tile(source: Source) -> tuple[list[float], int]:
    with open_raster(_files_by_date(source)[0][1]["x10"]) as raster:
        if raster.transform.is_identity:
            raise BadRecord("no geotransform", "neither geotransforms.csv nor its rasters have one")
        return list(raster.transform.to_gdal()), srid_of(raster)


def read_raster_tile(source: Source, shape: TileShape) -> RawTile:
    dated = _files_by_date(source)
    if len(dated) > shape.observations:
        detail = f"{len(dated)} dates, and dataset.ini calls for at most {shape.observations}"
        raise BadRecord("wrong shape", detail)
    images = {
        name: np.stack([_pixels(files[name], expected[1:]) for _, files in dated])
        for name, expected in shape.images().items()
    }
    assert source.details
    if not source.details["labels"]:
        raise BadRecord("missing file", "the tile has neither y.tif nor labels.tif")
    labels = _pixels(f"{source.path}/{source.details['labels']}", (shape.size, shape.size, 1))
    return RawTile(
        images,
        np.array([date.timetuple().tm_yday for date, _ in dated]),
        np.array([date.year for date, _ in dated]),
        np.broadcast_to(labels[..., 0], (len(dated), shape.size, shape.size)),
    )


def _files_by_date(source: Source) -> list[tuple[datetime.date, dict[str, str]]]:
    assert source.details
    dated = []
    for text, files in sorted(source.details["dates"].items()):
        if missing := [name[1:] for name in PIXEL_FACTORS if name not in files]:
            raise BadRecord("missing file", f"the date {text} has no {missing[0]}m raster")
        try:
            date = datetime.date.fromisoformat(text)
        except ValueError:
            raise BadRecord("not a date", f"{text} in the name of {files['x10']}") from None
        dated.append((date, {name: f"{source.path}/{files[name]}" for name in PIXEL_FACTORS}))
    if not dated:
        raise BadRecord("missing file", "the tile has no dated rasters")
    return dated


def _pixels(path: str, expected: tuple[int, ...]) -> np.ndarray:
    """int64 [y, x, bands]."""
    with open_raster(path) as raster:
        found = (raster.height, raster.width, raster.count)
        if found != expected:
            raise BadRecord(
                "wrong shape", f"{path} is {list(found)}, and {list(expected)} is called for"
            )
        values = np.moveaxis(raster.read(), 0, -1)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.floor(values))).all():
        raise BadRecord(
            "not whole numbers", f"{path} must hold the stored integers, not reflectances"
        )
    return np.asarray(values, np.int64)
