"""The options of `shardmill sentinel2`, as planning sees them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

from schemas import sentinel2


class Options(Protocol):
    """Those of `shardmill sentinel2` that planning goes by."""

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
    @property
    def assign(self) -> Sequence[str]: ...
    @property
    def label_polygons(self) -> str | None: ...
    @property
    def label_field(self) -> str | None: ...
    @property
    def aoi(self) -> str | None: ...


# Which bands are read, and which image of a record each goes into.


@dataclasses.dataclass(frozen=True)
class Bands:
    """
    Attributes:
        asked: `--bands`; all by default.
        order: `--band-order`.
        is_resampled: All go into one image `x` at 10 m.
        masked: The classes of the scene classification that become no-data.
        max_cloud: An observation with a larger share of cloud is dropped.
    """

    asked: Sequence[str]
    order: Sequence[str]
    is_resampled: bool
    masked: Sequence[int]
    max_cloud: float | None

    @property
    def images(self) -> dict[str, list[str]]:
        if self.is_resampled:
            return {"x": list(self.asked or sorted(sentinel2.FACTORS, key=_by_wavelength))}
        chosen = self.asked or list(sentinel2.FACTORS)
        images = {name: [b for b in chosen if b in own] for name, own in sentinel2.BANDS.items()}
        return {name: bands for name, bands in images.items() if bands}

    @property
    def spectral(self) -> list[str]:
        return [band for bands in self.images.values() for band in bands]

    @property
    def needs_scl(self) -> bool:
        return bool(self.masked) or self.max_cloud is not None

    @property
    def wanted(self) -> list[str]:
        return [*self.spectral, sentinel2.SCL] if self.needs_scl else self.spectral

    @property
    def side_multiple(self) -> int:
        """A tile's side is a multiple of this, to hold whole pixels of every image."""
        return math.lcm(*map(self.factor_of, self.images))

    def is_optional(self, band: str) -> bool:
        return band == sentinel2.OPTIONAL_BAND and not self.asked

    def factor_of(self, image: str) -> int:
        return sentinel2.PIXEL_FACTORS.get(image, 1)

    def shapes(self, height: int, width: int) -> dict[str, tuple[int, ...]]:
        """Of one observation of this many 10 m pixels."""
        return {
            name: (height // self.factor_of(name), width // self.factor_of(name), len(bands))
            for name, bands in self.images.items()
        }


def _by_wavelength(band: str) -> float:
    return float(band[1:].replace("A", ".5"))
