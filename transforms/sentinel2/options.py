"""Describes the options of `shardmill sentinel2` in the form that planning and decoding use.

This package may not import the job, so two protocols list the options that planning reads. `Bands`
gathers the options that choose bands and mask clouds.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

from schemas import sentinel2


class Options(Protocol):
    """The options that planning reads for any input. `beam_jobs.Sentinel2` explains each option."""

    @property
    def input(self) -> Sequence[str]: ...
    @property
    def append(self) -> bool: ...
    @property
    def output(self) -> str: ...
    @property
    def section(self) -> Sequence[str]: ...
    @property
    def fold(self) -> int | str: ...
    @property
    def tile_ids(self) -> Sequence[int]: ...
    @property
    def labels_per_date(self) -> bool: ...
    @property
    def base_year(self) -> int: ...
    @property
    def classes(self) -> str | None: ...
    @property
    def encoding(self) -> str | None: ...
    @property
    def tile_size(self) -> int: ...
    @property
    def label_raster(self) -> str | None: ...
    @property
    def holdout(self) -> Sequence[str]: ...
    @property
    def holdout_block(self) -> int | None: ...
    @property
    def offset(self) -> Sequence[str]: ...


class SceneOptions(Options, Protocol):
    """The further options that planning reads for scenes and patches."""

    @property
    def assign(self) -> Sequence[str]: ...
    @property
    def label_polygons(self) -> str | None: ...
    @property
    def label_field(self) -> str | None: ...
    @property
    def label_layer(self) -> str | None: ...
    @property
    def aoi(self) -> str | None: ...
    @property
    def pad_edges(self) -> bool: ...
    @property
    def tile_stride(self) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Bands:
    """Says which bands are read, and which image of a record each band goes into.

    The names of these fields are part of the keys of the `HeaderCache` in existing manifests.

    Attributes:
        asked: The bands that `--bands` names. If there are none, all bands are read.
        order: The names that `--band-order` gives to the bands of a multi-band file.
        is_resampled: Whether all bands go into one image `x` at 10 m.
        masked: The classes of the scene classification whose pixels become no-data.
        max_cloud: An observation of a tile is dropped if a larger share of it than this is cloud.
    """

    asked: Sequence[str]
    order: Sequence[str]
    is_resampled: bool
    masked: Sequence[int]
    max_cloud: float | None

    @property
    def images(self) -> dict[str, list[str]]:
        """Returns the bands of each image, such as `{"x10": ["B4", "B2"], "x20": ["B11"]}`."""
        if self.is_resampled:
            return {"x": list(self.asked or sorted(sentinel2.FACTORS, key=_by_wavelength))}
        chosen = self.asked or list(sentinel2.FACTORS)
        images = {}
        for image, possible in sentinel2.BANDS.items():
            if bands := [band for band in chosen if band in possible]:
                images[image] = bands
        return images

    @property
    def spectral(self) -> list[str]:
        """Returns the bands that go into a record, image by image."""
        return [band for bands in self.images.values() for band in bands]

    @property
    def needs_scl(self) -> bool:
        """Returns whether an option needs the scene classification to find clouds."""
        return bool(self.masked) or self.max_cloud is not None

    @property
    def wanted(self) -> list[str]:
        """Returns all the bands to read, including the scene classification if it is needed."""
        return [*self.spectral, sentinel2.SCL] if self.needs_scl else self.spectral

    @property
    def side_multiple(self) -> int:
        """Returns the number that must divide a tile's side for all images to have whole pixels."""
        return math.lcm(*map(self.factor_of, self.images))

    def is_optional(self, band: str) -> bool:
        """Returns whether a scene may lack this band. Only B10 may, unless `--bands` names it."""
        return band == sentinel2.OPTIONAL_BAND and not self.asked

    def factor_of(self, image: str) -> int:
        """Returns the side of an image's pixels, measured in 10 m pixels."""
        return sentinel2.PIXEL_FACTORS.get(image, 1)

    def shapes(self, height: int, width: int) -> dict[str, tuple[int, ...]]:
        """Returns each image's shape `(y, x, bands)` for an area that is given in 10 m pixels."""
        return {
            name: (height // self.factor_of(name), width // self.factor_of(name), len(bands))
            for name, bands in self.images.items()
        }


def _by_wavelength(band: str) -> float:
    """Returns a sort key that follows the bands' numbers, and puts B8A between B8 and B9."""
    return float(band[1:].replace("A", ".5"))
