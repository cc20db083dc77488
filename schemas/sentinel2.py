"""Describes Sentinel-2 data: the bands, the shape of a tile, and the features of a record.

A record has one image for each of the satellite's three resolutions. The images are named `x10`,
`x20` and `x60`, after the side of their pixels in meters.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from shardmill.format.features import Feature

BANDS = {
    "x10": ("B2", "B3", "B4", "B8"),
    "x20": ("B5", "B6", "B7", "B8A", "B11", "B12"),
    "x60": ("B1", "B9", "B10"),
}
TRUE_COLOUR = ("B4", "B3", "B2")
OPTIONAL_BAND = "B10"  # Level-2A products do not have this band.
PIXEL_FACTORS = {"x10": 1, "x20": 2, "x60": 6}  # The side of a pixel, in 10 m pixels.
FACTORS = {band: PIXEL_FACTORS[name] for name, bands in BANDS.items() for band in bands}
SCL = "SCL"  # The band of Level-2A that classifies each pixel, for example as cloud.
CLOUD_CLASSES = (3, 8, 9, 10)  # Cloud shadow, medium and high cloud probability, and cirrus.
SATURATED = 65535
REFLECTANCE_SCALE = 1e-4
# From processing baseline 04.00 on, ESA adds 1000 to every value. The offset takes that off again.
BASELINE_WITH_OFFSET = 4.0
BASELINE_OFFSET = -1000
NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class TileShape:
    """The dimensions of a tile, which is a square of ground that was observed on several dates.

    Attributes:
        observations: The length of the time axis, including any padding.
        size: The side of the tile in 10 m pixels.
        bands: The number of bands in `x10`, `x20` and `x60`.
    """

    observations: int
    size: int
    bands: Sequence[int]

    def __post_init__(self) -> None:
        if self.size < 6 or self.size % 6:
            raise ValueError(f"a tile's side must be a multiple of 6 pixels, not {self.size}")

    def images(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape `(observations, y, x, bands)` of each image, by the image's name."""
        return {
            name: (self.observations, self.size // factor, self.size // factor, bands)
            for (name, factor), bands in zip(PIXEL_FACTORS.items(), self.bands, strict=True)
        }

    @property
    def num_bytes(self) -> int:
        """Returns the size of the three images when they are stored as uint16."""
        return sum(2 * math.prod(shape) for shape in self.images().values())


def band_name(text: str) -> str | None:
    """Returns the standard spelling of a band's name, such as `B2` for `B02` or `b2`.

    The result is None if the text names neither a spectral band nor the scene classification.
    """
    name = re.sub(r"^B0", "B", text.strip().upper())
    return name if name in FACTORS or name == SCL else None


def features(
    images: Mapping[str, tuple[int, ...]],
    base_year: int,
    labels: Mapping[str, int] | None,
    has_offset: bool = False,
    band_names: Mapping[str, Sequence[str]] | None = None,
) -> list[Feature]:
    """Returns the features of a tile or a patch: its images, dates, labels and position.

    Args:
        images: The shape of each image, by name. It is `[observations, y, x, bands]` for a tile,
            and `[y, x, bands]` for a patch.
        base_year: The reader subtracts this year from the stored year.
        labels: The size of each axis of the label map, or None if records have no label map.
        has_offset: Whether the values come from rasters. Each observation then has an `offset`, and
            the stored value 0 means no-data.
        band_names: The names of each image's bands, if they are known.
    """
    time = next(iter(images.values()))[:-3]
    time_axes, length = (("time",), "num_observations") if time else ((), None)

    def per_date(name: str, dtype: str, scale: float = 1.0, offset: float = 0.0) -> Feature:
        return Feature(
            name,
            dtype,
            time,
            time_axes,
            encoding="raw",
            stored_dtype="int16",
            scale=scale,
            offset=offset,
            analyzed=False,
            length=length,
        )

    declared = [
        Feature(
            name,
            shape=shape,
            axes=(*time_axes, "y", "x", "band"),
            encoding="raw",
            stored_dtype="uint16",
            scale=REFLECTANCE_SCALE,
            length=length,
            nodata=0 if has_offset else None,
            shift="offset" if has_offset else None,
            channels=tuple(band_names[name]) if band_names else None,
        )
        for name, shape in images.items()
    ]
    declared.append(per_date("doy", "float32", scale=1 / 365))
    declared.append(per_date("year", "float32", offset=float(-base_year)))
    if has_offset:
        declared.append(per_date("offset", "int64"))
    if labels:
        declared.append(
            Feature(
                "labels",
                "int64",
                tuple(labels.values()),
                tuple(labels),
                encoding="raw",
                stored_dtype="int16",
                label=True,
                length=length if "time" in labels else None,
            )
        )
    if time:
        declared += [Feature("num_observations", "int64"), Feature("tile_id", "int64")]
    return [
        *declared,
        Feature("geotransform", "float64", (6,), ("term",), encoding="raw", stored_dtype="float64"),
        Feature("srid", "int64"),
    ]
