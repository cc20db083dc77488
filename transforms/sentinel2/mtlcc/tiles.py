"""Reads one MTLCC tile, from a TFRecord file or a folder of GeoTIFFs, and makes a record of it.

`read_tile` and `read_raster_tile` both return a `RawTile`, which `tile_record` then converts.
"""

import dataclasses
import datetime
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from schemas.errors import BadRecord
from schemas.sentinel2 import NO_LABEL, PIXEL_FACTORS, TileShape
from shardmill.format import protos
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2 import reflectances, value_checks
from transforms.sentinel2.classes import labels_from_ids
from transforms.sentinel2.mtlcc.tile_files import serialized_tile
from transforms.sentinel2.rasters import open_raster, srid_of
from transforms.sentinel2.reflectances import calibrations, read_stored


@dataclasses.dataclass(frozen=True)
class RawTile:
    """The integer arrays of a tile, before they are sorted by date and checked.

    Attributes:
        images: The images `x10`, `x20` and `x60`, each `[observations, y, x, bands]`.
        doy: The day of the year of each observation. An observation with `doy <= 0` is padding.
        year: The year of each observation.
        labels: The class ids, `[observations, y, x]`.
        offset: The offset of each observation, if the tile comes from rasters.
    """

    images: dict[str, np.ndarray]
    doy: np.ndarray
    year: np.ndarray
    labels: np.ndarray
    offset: np.ndarray | None = None


def read_tile(source: Source, shape: TileShape) -> RawTile:
    """Reads the tile in a TFRecord file, and checks that the tile has the given shape.

    Raises:
        BadRecord: The file is damaged or holds something else. A file holds only one tile, so
            damage costs exactly one record.
    """
    try:
        features, _ = protos.parse_in_place(serialized_tile(source))
    except ValueError as error:
        raise BadRecord("not a tile", str(error)) from None

    def array(group: str, key: str, expected: tuple[int, ...]) -> np.ndarray:
        data, stated = features.get(f"{group}/{key}"), features.get(f"{group}/shape")
        if not isinstance(data, list) or len(data) != 1 or not isinstance(stated, np.ndarray):
            detail = (
                f"it needs {group}/{key} and {group}/shape, and has {', '.join(sorted(features))}"
            )
            raise BadRecord("not a tile", detail)
        if stated.tolist() != list(expected):
            detail = f"{group} is {stated.tolist()}, and dataset.ini calls for {list(expected)}"
            raise BadRecord("wrong shape", detail)
        if len(data[0]) != 8 * math.prod(expected):
            needed = f"its shape {list(expected)} calls for [{math.prod(expected)}]"
            found = f"the bytes of [{len(data[0]) / 8:.10g}] int64 values"
            detail = f"{group}/{key} has {found}, and {needed}"
            raise BadRecord("wrong shape", detail)
        return np.frombuffer(data[0], "<i8").reshape(expected)

    count = shape.observations
    return RawTile(
        {name: array(name, "data", expected) for name, expected in shape.images().items()},
        array("dates", "doy", (count,)),
        array("dates", "year", (count,)),
        array("labels", "data", (count, shape.size, shape.size)),
    )


def tile_record(
    tile: RawTile,
    observations: int,
    class_ids: Sequence[int] | None,
    labels_per_date: bool,
    ledger: Ledger,
) -> dict[str, Any]:
    """Returns a tile's images, dates, labels and `num_observations` as they are stored.

    The real observations come first, in date order, and zeros pad the rest of the time axis. Images
    are uint16, and dates and labels are int16.

    Args:
        tile: The tile as it was read.
        observations: The length of the record's time axis.
        class_ids: The ids in the list of classes, or None if each id is its own label.
        labels_per_date: Whether to keep a label map for each date. Otherwise the labels are `[y,
            x]`, and must be the same on all dates.
        ledger: Receives the counts of class ids that are not in the list.

    Raises:
        BadRecord: A value is out of range, or the labels change although they may not.
    """
    real = np.flatnonzero(tile.doy > 0)
    real = real[np.lexsort((tile.doy[real], tile.year[real]))]
    count = len(real)
    # If the observations are already in order, a slice selects them without copying.
    chosen = slice(count) if np.array_equal(real, np.arange(count)) else real

    def padded(name: str, values: np.ndarray, dtype: str, limit: int) -> np.ndarray:
        values = values[chosen]
        # As unsigned numbers, negative values are huge, so one pass checks both ends.
        if count and values.astype(np.int64, copy=False).view(np.uint64).max() > limit:
            wrong = np.argwhere((values < 0) | (values > limit))[0]
            detail = f"{name} has {values[tuple(wrong)]}, which is not from 0 to {limit}"
            raise BadRecord("value out of range", detail, f"observation {real[wrong[0]]}")
        result = np.empty((observations, *values.shape[1:]), dtype)
        result[:count], result[count:] = values, 0
        return result

    record: dict[str, Any] = {
        n: padded(n, image, "uint16", 65535) for n, image in tile.images.items()
    }
    record["doy"] = padded("doy", tile.doy, "int16", 366)
    record["year"] = padded("year", tile.year, "int16", 9999)
    if tile.offset is not None:
        record["offset"] = np.pad(tile.offset[chosen], (0, observations - count))
    labels = tile.labels[chosen] if count else tile.labels[:1]
    if labels_per_date:
        record["labels"] = np.full((observations, *labels.shape[1:]), NO_LABEL, np.int16)
        record["labels"][:count] = labels_from_ids(labels[:count], class_ids, ledger)
    elif (changed := (labels != labels[0]).any(axis=0)).any():
        detail = f"{changed.sum()} pixels change; pass --labels-per-date to keep each date's labels"
        raise BadRecord("labels change between dates", detail)
    else:
        record["labels"] = labels_from_ids(labels[0], class_ids, ledger)
    return record | {"num_observations": count}


def shape_of_raster_tiles(tiles: list[Source]) -> TileShape:
    """Returns the shape of GeoTIFF tiles for which there is no `dataset.ini`.

    The size and the bands are those of the first tile, and the time axis fits the longest series.
    """
    shapes = []
    for path in _files_by_date(tiles[0])[0][1].values():
        with open_raster(path) as raster:
            shapes.append((raster.width, raster.count))
    most = max(len((tile.details or {}).get("dates", ())) for tile in tiles)
    return TileShape(most, shapes[0][0], [count for _, count in shapes])


def georeference_of_raster_tile(source: Source) -> tuple[list[float], int]:
    """Returns the geotransform and the EPSG code of a tile's first 10 m raster."""
    with open_raster(_files_by_date(source)[0][1]["x10"]) as raster:
        if raster.transform.is_identity:
            raise BadRecord("no geotransform", "neither geotransforms.csv nor its rasters have one")
        return list(raster.transform.to_gdal()), srid_of(raster)


def read_raster_tile(
    source: Source, shape: TileShape, given: Mapping[str, int], ledger: Ledger
) -> RawTile:
    """Reads a tile that is stored as a folder of GeoTIFFs. An empty date becomes padding.

    Args:
        source: The tile's folder, whose `details` name its files.
        shape: The shape that the tile must have. The tile may have fewer dates.
        given: The parsed values of `--offset`.
        ledger: Receives the offsets, and the counts of empty dates and saturated values.
    """
    dated = _files_by_date(source)
    if len(dated) > shape.observations:
        detail = f"{len(dated)} dates, and dataset.ini calls for at most {shape.observations}"
        raise BadRecord("wrong shape", detail)
    observed = [_read_observation(source, *entry, shape, given, ledger) for entry in dated]
    images = {name: np.stack([own[name] for own, _ in observed]) for name in PIXEL_FACTORS}
    is_real = np.any([image.any((1, 2, 3)) for image in images.values()], axis=0)
    ledger.note("observations of a tile that are empty", int(np.count_nonzero(~is_real)))
    assert source.details
    if not source.details["labels"]:
        raise BadRecord("missing file", "the tile has neither y.tif nor labels.tif")
    labels = _read_class_ids(source, f"{source.path}/{source.details['labels']}", shape.size)
    return RawTile(
        images,
        np.array([date.timetuple().tm_yday for date, _ in dated]) * is_real,
        np.array([date.year for date, _ in dated]),
        np.broadcast_to(labels, (len(dated), shape.size, shape.size)),
        np.array([offset for _, offset in observed], np.int16),
    )


def _files_by_date(source: Source) -> list[tuple[datetime.date, dict[str, str]]]:
    """Returns a tile's dates in order, each with the path of its raster for each resolution."""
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


def _read_observation(
    source: Source,
    date: datetime.date,
    files: Mapping[str, str],
    shape: TileShape,
    given: Mapping[str, int],
    ledger: Ledger,
) -> tuple[dict[str, np.ndarray], int]:
    """Reads one date, and returns uint16 `[y, x, bands]` for each resolution, and the offset."""
    name = f"{date:%Y%m%d}"
    images, declared = {}, {}
    for key, (_, height, width, count) in shape.images().items():
        with _open_part(source, files[key]) as raster:
            _check_shape(raster, files[key], [height, width, count])
            declared[key] = calibrations(raster, raster.indexes, files[key])
            bands = list(zip(raster.indexes, declared[key], strict=True))
            stored = read_stored(raster, bands, (0, 0, height, width), files[key], ledger)
        images[key] = np.moveaxis(stored, 0, -1)
    every_band = [calibration for own in declared.values() for calibration in own]
    offset = reflectances.offset_of(f"{source.path}/{name}", date, given, every_band)
    reflectances.note_offset(name, offset, ledger)
    for key, (own, *_) in declared.items():
        image = images[key] = reflectances.shifted(images[key], offset.bias - own.bias, name)
        value_checks.count_values(name, key, image, offset.value, offset.bias, own.is_8_bit, ledger)
    return images, reflectances.drop_unneeded_bias(images.values(), offset.value, every_band)


def _open_part(tile: Source, path: str) -> AbstractContextManager[Any]:
    """Opens one of a tile's rasters, from memory if it was fetched ahead."""
    fetched = next((part for part in tile.parts if part.path == path and part.fetch), None)
    return open_raster(path, content=fetched.read() if fetched else None)


def _read_class_ids(tile: Source, path: str, side: int) -> np.ndarray:
    """Returns the class ids in a label raster as int64 `[y, x]`, with -1 where it has no data."""
    with _open_part(tile, path) as raster:
        _check_shape(raster, path, [side, side, 1])
        ids = raster.read(1, masked=True).astype(np.float64).filled(NO_LABEL)
    if not (np.isfinite(ids) & (ids == np.floor(ids))).all():
        raise BadRecord("not whole numbers", f"{path} must hold class ids")
    return np.asarray(ids, np.int64)


def _check_shape(raster: Any, path: str, expected: list[int]) -> None:
    if (found := [raster.height, raster.width, raster.count]) != expected:
        raise BadRecord("wrong shape", f"{path} has the shape {found}, but must have {expected}")
