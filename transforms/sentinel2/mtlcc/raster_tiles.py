"""A tile that is stored as a folder of GeoTIFFs."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np

from schemas.errors import BadRecord
from schemas.sentinel2 import NO_LABEL, PIXEL_FACTORS, TileShape
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2 import offsets
from transforms.sentinel2.mtlcc.tiles import RawTile
from transforms.sentinel2.pixels import calibrations, read_stored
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


def read_raster_tile(
    source: Source, shape: TileShape, given: Mapping[str, int], ledger: Ledger
) -> RawTile:
    dated = _files_by_date(source)
    if len(dated) > shape.observations:
        detail = f"{len(dated)} dates, and dataset.ini calls for at most {shape.observations}"
        raise BadRecord("wrong shape", detail)
    observed = [_observation(source, *entry, shape, given, ledger) for entry in dated]
    images = {name: np.stack([own[name] for own, _ in observed]) for name in PIXEL_FACTORS}
    is_real = np.any([image.any((1, 2, 3)) for image in images.values()], axis=0)
    ledger.note("observations of a tile that are empty", int(np.count_nonzero(~is_real)))
    assert source.details
    if not source.details["labels"]:
        raise BadRecord("missing file", "the tile has neither y.tif nor labels.tif")
    labels = _label_ids(f"{source.path}/{source.details['labels']}", shape.size)
    return RawTile(
        images,
        np.array([date.timetuple().tm_yday for date, _ in dated]) * is_real,
        np.array([date.year for date, _ in dated]),
        np.broadcast_to(labels, (len(dated), shape.size, shape.size)),
        np.array([offset for _, offset in observed], np.int16),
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


def _observation(
    source: Source,
    date: datetime.date,
    files: Mapping[str, str],
    shape: TileShape,
    given: Mapping[str, int],
    ledger: Ledger,
) -> tuple[dict[str, np.ndarray], int]:
    """uint16 [y, x, bands] for each resolution, and the offset."""
    name = f"{date:%Y%m%d}"
    images, declared = {}, []
    for key, (_, height, width, count) in shape.images().items():
        with open_raster(files[key]) as raster:
            _check_shape(raster, files[key], [height, width, count])
            own = calibrations(raster, raster.indexes, files[key])
            bands = list(zip(raster.indexes, own, strict=True))
            stored = read_stored(raster, bands, (0, 0, height, width), files[key], ledger)
        images[key] = np.moveaxis(stored, 0, -1)
        declared += own
    offset = offsets.offset_of(f"{source.path}/{name}", date, given, declared)
    offsets.observe(name, offset, ledger)
    for image in images.values():
        offsets.observe_values(name, image, offset.value, ledger)
    return images, offset.value


def _label_ids(path: str, side: int) -> np.ndarray:
    """int64 [y, x], with -1 where the raster has no data."""
    with open_raster(path) as raster:
        _check_shape(raster, path, [side, side, 1])
        ids = raster.read(1, masked=True).astype(np.float64).filled(NO_LABEL)
    if not (np.isfinite(ids) & (ids == np.floor(ids))).all():
        raise BadRecord("not whole numbers", f"{path} must hold class ids")
    return np.asarray(ids, np.int64)


def _check_shape(raster: Any, path: str, expected: list[int]) -> None:
    if (found := [raster.height, raster.width, raster.count]) != expected:
        raise BadRecord("wrong shape", f"{path} is {found}, and {expected} is called for")
