"""One Sentinel-2 tile: reading it from a TFRecord, and making it a record."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schemas import limits
from schemas.errors import BadRecord
from schemas.sentinel2 import NO_LABEL, TileShape
from shardmill.errors import DataLossError
from shardmill.format import protos, records
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2.classes import label_rows


@dataclasses.dataclass(frozen=True)
class RawTile:
    """Integers as the source has them. An observation with `doy <= 0` is padding.

    Attributes:
        images: `x10`, `x20` and `x60`, each [observations, y, x, bands].
        labels: Class ids, [observations, y, x].
        offset: For each observation, if the tile comes from rasters.
    """

    images: dict[str, np.ndarray]
    doy: np.ndarray
    year: np.ndarray
    labels: np.ndarray
    offset: np.ndarray | None = None


def read_tile(source: Source, shape: TileShape) -> RawTile:
    """A file is one tile, so any damage to it is one bad record and hides no others."""
    try:
        with source.open() as file:
            reader = records.read_records(file, source.path, max_record_size=limits.RECORD)
            first, second = next(reader, None), next(reader, None)
        if second or not first:
            raise BadRecord(
                "not one tile", f"the file has {'several records' if second else 'none'}"
            )
        features, _ = protos.parse_in_place(first.data)
    except DataLossError as error:
        place = f"record {error.record} at offset {error.offset}"
        raise BadRecord("damaged tile", error.cause, place) from None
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
    """The real observations first, in date order, and zeros behind them up to `observations`."""
    real = np.flatnonzero(tile.doy > 0)
    real = real[np.lexsort((tile.doy[real], tile.year[real]))]
    count = len(real)
    chosen = slice(count) if np.array_equal(real, np.arange(count)) else real  # a view if it can be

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
        record["labels"][:count] = label_rows(labels[:count], class_ids, ledger)
    elif (changed := (labels != labels[0]).any(axis=0)).any():
        detail = f"in {changed.sum()} pixels; --labels-per-date keeps each date's"
        raise BadRecord("labels change between dates", detail)
    else:
        record["labels"] = label_rows(labels[0], class_ids, ledger)
    return record | {"num_observations": count}
