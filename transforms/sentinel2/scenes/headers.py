"""What a scene's files say of themselves: their grid, bands, blocks and offset."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from schemas import limits, sentinel2
from schemas.errors import JobError, UsageError, first_few
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.sentinel2 import reflectances
from transforms.sentinel2.options import Bands
from transforms.sentinel2.rasters import Grid, RasterError, open_raster
from transforms.sentinel2.reflectances import Calibration, calibrations
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene
from transforms.staging.values import from_plain, to_plain


class BandInFile(NamedTuple):
    """`number` counts from 1. `factor` is a pixel's side, and `block` a block's, in 10 m pixels."""

    number: int
    factor: int
    block: tuple[int, int]
    calibration: Calibration


@dataclasses.dataclass(frozen=True)
class Header:
    """`grid` is at 10 m. `covered` is the height and width of what all bands have of it."""

    grid: Grid
    covered: tuple[int, int]
    bands: dict[str, BandInFile]
    offset: reflectances.Offset


class NoBandsError(UsageError):
    """A raster that does not say which bands it has, and may be no scene at all."""


def read_header(
    scene: Scene, bands: Bands, given: Mapping[str, int], needs_georeference: bool = True
) -> Header:
    """`needs_georeference`: The files must be georeferenced."""
    found: dict[str, tuple[Source, Grid, int, tuple[int, int], Calibration]] = {}
    for key, source in scene.files.items():
        if key == ALL_BANDS or key in bands.wanted:
            with open_raster(source.path, source.size) as raster:
                numbers = _band_numbers(raster, source, bands) if key == ALL_BANDS else {key: 1}
                _check_raster(raster, source, key != ALL_BANDS, needs_georeference)
                spectral = [number for band, number in numbers.items() if band != sentinel2.SCL]
                calibration_of = dict(
                    zip(spectral, calibrations(raster, spectral, source.path) if spectral else ())
                )
                grid, block = Grid.of(raster), raster.block_shapes[0]
            found |= {
                b: (source, grid, n, block, calibration_of.get(n, Calibration()))
                for b, n in numbers.items()
            }
    if missing := [b for b in bands.wanted if b not in found and not bands.is_optional(b)]:
        has = "" if ALL_BANDS in scene.files else f" It has {', '.join(scene.files)}."
        raise JobError(f"{scene.path} lacks {', '.join(missing)}.{has} See --bands.")

    finest = min((b for b in bands.spectral if b in found), key=lambda b: sentinel2.FACTORS[b])
    reference, grid = found[finest][:2]
    grid = grid.scaled(1 / _pixel_factor(scene, grid, finest, bands))
    firsts: dict[int, tuple[Source, Grid]] = {}
    described = {}
    for band in (band for band in (finest, *bands.wanted) if band in found):
        source, own, number, block, calibration = found[band]
        factor = min((1, 2, 6), key=lambda f: abs(own.width * f - grid.width))
        first, first_grid = firsts.setdefault(factor, (source, own))
        if not first_grid.matches(own) or (needs_georeference and not grid.matches(own, factor)):
            other = (first, first_grid) if first is not source else (reference, grid)
            raise grid_mismatch_error(source.path, own, other[0].path, other[1])
        if not bands.is_resampled and factor != sentinel2.FACTORS.get(band, factor):
            raise UsageError(f"{source} has {band} at {10 * factor} m. Pass --resample 10.")
        described[band] = BandInFile(
            number, factor, (block[0] * factor, block[1] * factor), calibration
        )
    height = min(grid.height, *(own.height * factor for factor, (_, own) in firsts.items()))
    width = min(grid.width, *(own.width * factor for factor, (_, own) in firsts.items()))
    band_calibrations = (b.calibration for name, b in described.items() if name != sentinel2.SCL)
    offset = reflectances.offset_of(
        scene.path, scene.date, given, band_calibrations, scene.metadata
    )
    return Header(grid, (height, width), described, offset)


def _pixel_factor(scene: Scene, grid: Grid, band: str, bands: Bands) -> int:
    """Of the finest band's pixels. A grid in degrees, or none, does not tell it."""
    by_size = [f for f in (1, 2, 6) if abs(grid.pixel_size / f - 10) < 1]
    is_in_meters = grid.pixel_size > 1 and grid.srid != 3857  # Mercator's are stretched
    if bands.is_resampled and is_in_meters:
        if not by_size:
            size = f"{grid.pixel_size:.3g} m"
            raise JobError(f"{scene.path} has pixels of {size}; --resample takes 10, 20 and 60 m.")
        return by_size[0]
    return 1 if ALL_BANDS in scene.files or by_size == [1] else sentinel2.FACTORS[band]


def grid_mismatch_error(path: str, grid: Grid, other_path: str, other: Grid) -> JobError:
    return JobError(
        f"{path} is on another grid than {other_path}: {grid}, against {other}. Convert those "
        "scenes apart, or warp them onto one grid."
    )


def _check_raster(raster: Any, source: Source, is_one_band: bool, needs_georeference: bool) -> None:
    if max(raster.shape) > limits.RASTER_SIDE:
        raise JobError(
            f"{source}: {raster.width:,} x {raster.height:,} px is over the limit of "
            f"{limits.RASTER_SIDE:,} px a side."
        )
    if (is_one_band and raster.count > 1) or raster.dtypes[0].startswith("complex"):
        raise RasterError(
            f"{source} must have one band of numbers, and has {first_few(raster.dtypes)}."
        )
    if raster.transform.is_degenerate or (needs_georeference and raster.transform.is_identity):
        raise JobError(f"{source} is not georeferenced.")


def _band_numbers(raster: Any, source: Source, bands: Bands) -> dict[str, int]:
    """The wanted bands of a file that has many."""
    names = [sentinel2.band_name(text or "") for text in raster.descriptions]
    if bands.order:
        if len(bands.order) != raster.count:
            kind = NoBandsError if raster.count == 1 else UsageError
            raise kind(
                f"--band-order names {len(bands.order)} bands, and {source} has {raster.count}."
            )
        names = [sentinel2.band_name(name) for name in bands.order]
    if not any(names):
        raise NoBandsError(
            f"{source} does not name its {raster.count} bands. Give their order with --band-order."
        )
    if twice := [name for name in bands.wanted if names.count(name) > 1]:
        raise JobError(f"{source} has {twice[0]} twice.")
    return {name: names.index(name) + 1 for name in bands.wanted if name in names}


# What planning has learned by opening files. The manifest keeps it, so a rerun opens none.


_T = TypeVar("_T")


class HeaderCache:
    """`entries` has what this run has asked for. `settings` is all that the answers depend on."""

    def __init__(self, earlier: Mapping[str, Any], settings: object) -> None:
        self._earlier = earlier
        self._settings = digest(settings)
        self.entries: dict[str, Any] = {}

    def get(self, files: Sequence[Source], kind: Any, read: Callable[[], _T]) -> _T:
        key = digest(self._settings, str(kind), [(f.path, f.size, f.modified) for f in files])[:24]
        self.entries[key] = self._earlier[key] if key in self._earlier else to_plain(read(), kind)
        value: _T = from_plain(self.entries[key], kind)
        return value
