"""Sentinel-2 time series: the bands, the shapes of a tile, and the features written for it."""

import dataclasses
from collections.abc import Mapping, Sequence

from shardmill.format.features import Feature

BANDS = {
    "x10": ("B2", "B3", "B4", "B8"),
    "x20": ("B5", "B6", "B7", "B8A", "B11", "B12"),
    "x60": ("B1", "B9", "B10"),
}
TRUE_COLOUR = ("B4", "B3", "B2")
OPTIONAL_BAND = "B10"  # Level-2A products have none
PIXEL_FACTORS = {"x10": 1, "x20": 2, "x60": 6}  # a pixel's side, in 10 m pixels
REFLECTANCE_SCALE = 1e-4
BASELINE_WITH_OFFSET = 4.0
BASELINE_OFFSET = -1000
NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class TileShape:
    """`size` is the side in 10 m pixels; `bands` has the count for x10, x20 and x60."""

    observations: int
    size: int
    bands: Sequence[int]

    def __post_init__(self) -> None:
        if self.size < 6 or self.size % 6:
            raise ValueError(f"a tile's side must be a multiple of 6 pixels, not {self.size}")

    def images(self) -> dict[str, tuple[int, ...]]:
        return {
            name: (self.observations, self.size // factor, self.size // factor, bands)
            for (name, factor), bands in zip(PIXEL_FACTORS.items(), self.bands, strict=True)
        }

    @property
    def num_bytes(self) -> int:
        return sum(2 * n * y * x * bands for n, y, x, bands in self.images().values())


def features(
    shape: TileShape,
    base_year: int,
    labels: str | None,
    band_names: Mapping[str, Sequence[str]] | None = None,
) -> list[Feature]:
    """`labels` is `tile`, `date` or None. Only scenes have band names, no-data and an offset."""

    def per_date(name: str, dtype: str, scale: float = 1.0, offset: float = 0.0) -> Feature:
        return Feature(
            name,
            dtype,
            (shape.observations,),
            ("time",),
            encoding="raw",
            stored_dtype="int16",
            scale=scale,
            offset=offset,
            analyzed=False,
            length="num_observations",
        )

    declared = [
        Feature(
            name,
            shape=image_shape,
            axes=("time", "y", "x", "band"),
            encoding="raw",
            stored_dtype="uint16",
            scale=REFLECTANCE_SCALE,
            length="num_observations",
            nodata=0 if band_names else None,
            shift="offset" if band_names else None,
            channels=tuple(band_names[name]) if band_names else None,
        )
        for name, image_shape in shape.images().items()
    ]
    declared += [per_date("doy", "float32", scale=1 / 365)]
    declared += [per_date("year", "float32", offset=float(-base_year))]
    if band_names:
        declared += [per_date("offset", "int64")]
    if labels:
        dated = labels == "date"
        sizes = {"time": shape.observations} if dated else {}
        sizes |= {"y": shape.size, "x": shape.size}
        declared += [
            Feature(
                "labels",
                "int64",
                tuple(sizes.values()),
                tuple(sizes),
                encoding="raw",
                stored_dtype="int16",
                label=True,
                length="num_observations" if dated else None,
            )
        ]
    return [
        *declared,
        Feature("num_observations", "int64"),
        Feature("tile_id", "int64"),
        Feature("geotransform", "float64", (6,), ("term",), encoding="raw", stored_dtype="float64"),
        Feature("srid", "int64"),
    ]
