"""Opens a scene's files to learn their grid, bands, blocks and offset, and caches the results."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from schemas import limits, sentinel2
from schemas.errors import JobError, UsageError, counted, first_few
from schemas.warnings import DataWarning
from transforms.io.sources import Source
from transforms.io.units import digest
from transforms.sentinel2 import reflectances
from transforms.sentinel2.options import Bands
from transforms.sentinel2.rasters import Grid, RasterError, open_raster
from transforms.sentinel2.reflectances import Calibration, calibrations
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene, advice_on_copies
from transforms.sentinel2.scenes.stac import DATE_SOURCE, StatedBand
from transforms.staging.values import from_plain, to_plain

_T = TypeVar("_T")
_PIXEL_FACTORS = tuple(sentinel2.PIXEL_FACTORS.values())
_WEB_MERCATOR = 3857  # This system stretches its meters, so they do not give a pixel's true size.
# From half a pixel on, a coarse pixel no longer lies mostly on the 10 m pixels that go with it.
_MAX_SHIFT = 0.49


class BandInFile(NamedTuple):
    """Says where a band is in its file, and how to read the band.

    Attributes:
        number: The number of the band in the file, which counts from 1.
        factor: The side of the band's pixels, measured in 10 m pixels.
        block: The height and width of the file's blocks, measured in 10 m pixels.
        calibration: How the band's values become stored values.
    """

    number: int
    factor: int
    block: tuple[int, int]
    calibration: Calibration


@dataclasses.dataclass(frozen=True)
class Header:
    """Everything that planning learns by opening the files of one scene.

    Attributes:
        grid: The scene's grid at 10 m.
        covered: The height and width of the part of the grid that all the bands cover.
        bands: The wanted bands that the scene has, by name.
        offset: The offset of the scene's values.
        has_shifted_band: Whether a coarse band starts half a pixel or more from the grid's corner.
    """

    grid: Grid
    covered: tuple[int, int]
    bands: dict[str, BandInFile]
    offset: reflectances.Offset
    has_shifted_band: bool = False


class NoBandsError(UsageError):
    """A raster does not say which bands it has, so it may not be a scene at all."""


class _OpenedBand(NamedTuple):
    """A band as its own file describes it. `block` is measured in that file's pixels."""

    source: Source
    grid: Grid
    number: int
    block: tuple[int, int]
    calibration: Calibration


def read_header(
    scene: Scene, bands: Bands, given: Mapping[str, int], needs_georeference: bool = True
) -> Header:
    """Opens the files of a scene, checks that they fit together, and returns what they declare.

    Args:
        scene: The scene to open.
        bands: The bands that are wanted.
        given: The parsed values of `--offset`.
        needs_georeference: Whether the files must say where they lie. Patches need not.

    Raises:
        JobError: A band is missing, or the bands lie on different grids.
        RasterError: A file is damaged.
    """
    found = _open_bands(scene, bands, needs_georeference)
    missing = [band for band in bands.wanted if band not in found and not bands.is_optional(band)]
    if missing:
        has = "" if ALL_BANDS in scene.files else f" It has {', '.join(scene.files)}."
        raise JobError(
            f"{scene.path} lacks {', '.join(missing)}.{has} Choose the bands to read with --bands."
            + advice_on_copies(scene.copies[band] for band in missing if band in scene.copies)
        )

    spectral = [band for band in bands.spectral if band in found]
    finest = min(spectral, key=lambda band: sentinel2.FACTORS[band])
    reference = found[finest]
    grid = reference.grid.scaled(1 / _pixel_factor(scene, reference.grid, finest, bands))

    # Each band must match the first band of its own resolution, and also the 10 m grid.
    first_by_factor: dict[int, _OpenedBand] = {}
    described = {}
    for name in (name for name in (finest, *bands.wanted) if name in found):
        band = found[name]
        factor = min(_PIXEL_FACTORS, key=lambda factor: abs(band.grid.width * factor - grid.width))
        first = first_by_factor.setdefault(factor, band)
        if not first.grid.matches(band.grid) or (
            needs_georeference and not grid.matches(band.grid, factor)
        ):
            if first.source is band.source:
                raise grid_mismatch_error(band.source.path, band.grid, reference.source.path, grid)
            raise grid_mismatch_error(band.source.path, band.grid, first.source.path, first.grid)
        if not bands.is_resampled and factor != sentinel2.FACTORS.get(name, factor):
            raise UsageError(
                f"{band.source} has {name} at {10 * factor} m, which is not that band's own "
                "resolution. Pass --resample 10."
            )
        block = (band.block[0] * factor, band.block[1] * factor)
        described[name] = BandInFile(band.number, factor, block, band.calibration)

    height, width = grid.height, grid.width
    for factor, first in first_by_factor.items():
        height = min(height, first.grid.height * factor)
        width = min(width, first.grid.width * factor)
    declared = [found[name].calibration for name in spectral]
    of_item = (
        None if scene.item_offset is None else reflectances.Offset(scene.item_offset, DATE_SOURCE)
    )
    offset = reflectances.offset_of(
        scene.path, scene.date, given, declared, scene.metadata, spectral, of_item
    )
    if any(band.scale not in (None, 1) for own in scene.stated.values() for band in own):
        offset = offset._replace(origin=offset.origin.replace("the rasters", DATE_SOURCE))
    is_shifted = any(grid.shift_of(band.grid) > _MAX_SHIFT for band in first_by_factor.values())
    return Header(grid, (height, width), described, offset, is_shifted)


def shift_warnings(names: Collection[str]) -> Iterator[DataWarning]:
    """Yields a warning that names the scenes or patches with a shifted band, if there are any."""
    if names:
        message = (
            "a 20 or 60 m band starts half a pixel or more from the finest band in "
            f"{first_few(sorted(names))}. The bands are stacked from their corners, so that band "
            "is shifted against the others and the labels. Clip all bands to one box whose edges "
            "are those of 60 m pixels, or convert the whole scenes with --aoi."
        )
        yield DataWarning("shifted_band", message, len(names))


def _open_bands(scene: Scene, bands: Bands, needs_georeference: bool) -> dict[str, _OpenedBand]:
    """Opens each file that may hold a wanted band, and returns the wanted bands by name."""
    found = {}
    for key, source in scene.files.items():
        if key != ALL_BANDS and key not in bands.wanted:
            continue
        stated = scene.stated.get(key, ())
        with open_raster(source.address, source.size) as opened:
            raster = _AsStated(opened, stated, source) if stated else opened
            numbers = _band_numbers(raster, source, bands) if key == ALL_BANDS else {key: 1}
            _check_raster(raster, source, key != ALL_BANDS, needs_georeference)
            spectral = [number for band, number in numbers.items() if band != sentinel2.SCL]
            is_stated = any(band.scale or band.offset for band in stated)
            declarer = f"{DATE_SOURCE} of {scene.name}" if is_stated else "the raster"
            declared = calibrations(raster, spectral, source.path, declarer) if spectral else []
            grid, block = Grid.of(raster), raster.block_shapes[0]
        calibration_by_number = dict(zip(spectral, declared))
        for band, number in numbers.items():
            calibration = calibration_by_number.get(number, Calibration())
            if stated:
                calibration = _with_statement(calibration, stated[number - 1])
            found[band] = _OpenedBand(source, grid, number, block, calibration)
    return found


class _AsStated:
    """An open raster whose bands have the names, scales and offsets that a STAC item states."""

    def __init__(self, raster: Any, stated: Sequence[StatedBand], source: Source) -> None:
        if len(stated) != raster.count:
            raise JobError(
                f"{source} has {counted(raster.count, 'band')}, but its STAC item describes "
                f"{len(stated)}."
            )
        self._raster = raster
        self.descriptions = [band.name for band in stated]
        self.scales = [band.scale or own for band, own in zip(stated, raster.scales)]
        self.offsets = [
            own if band.offset is None else band.offset for band, own in zip(stated, raster.offsets)
        ]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raster, name)


def _with_statement(calibration: Calibration, band: StatedBand) -> Calibration:
    """Adds a STAC item's no-data value, and the offset 0 if the item states it with a scale."""
    if calibration.offset is None and band.offset == 0 and band.scale not in (None, 1):
        calibration = calibration._replace(offset=0)
    has_nodata = band.nodata is not None and math.isfinite(band.nodata)
    return calibration._replace(nodata=band.nodata) if has_nodata else calibration


def _pixel_factor(scene: Scene, grid: Grid, band: str, bands: Bands) -> int:
    """Returns the side of the pixels of the scene's finest band, measured in 10 m pixels.

    With `--resample`, a grid in meters gives the answer. Otherwise a multi-band file or a grid of
    10 m pixels counts as 10 m, and any other band is taken to have its usual resolution.
    """
    by_size = [factor for factor in _PIXEL_FACTORS if abs(grid.pixel_size / factor - 10) < 1]
    is_in_meters = grid.pixel_size > 1 and grid.srid != _WEB_MERCATOR
    if bands.is_resampled and is_in_meters:
        if not by_size:
            raise JobError(
                f"{scene.path} has pixels of {grid.pixel_size:.3g} m, but --resample takes only "
                "pixels of 10, 20 or 60 m."
            )
        return by_size[0]
    return 1 if ALL_BANDS in scene.files or by_size == [1] else sentinel2.FACTORS[band]


def grid_mismatch_error(path: str, grid: Grid, other_path: str, other: Grid) -> JobError:
    """Returns the error for a file whose grid differs from the grid of the file at `other_path`."""
    return JobError(
        f"{path} is on another grid than {other_path}: {grid}, against {other}. Convert those "
        "scenes in separate runs, or warp them onto one grid."
    )


def _check_raster(raster: Any, source: Source, is_one_band: bool, needs_georeference: bool) -> None:
    """Refuses a raster that is too large, has the wrong bands, or lacks a needed georeference."""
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
    """Returns the number, counted from 1, of each wanted band that a multi-band file has.

    The bands' names come from `--band-order`, or else from the descriptions in the file.
    """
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
            f"{source} does not name its {raster.count} bands. Give their order with --band-order. "
            "EuroSAT's order is B1 B2 B3 B4 B5 B6 B7 B8 B9 B10 B11 B12 B8A."
        )
    if twice := [name for name in bands.wanted if names.count(name) > 1]:
        raise JobError(f"{source} has {twice[0]} twice.")
    return {name: names.index(name) + 1 for name in bands.wanted if name in names}


class HeaderCache:
    """Remembers what planning has learned by opening files, so that a rerun need not open them.

    Args:
        earlier: The `entries` of the previous run, which the manifest has kept.
        settings: All the options on which the cached values depend.

    Attributes:
        entries: The values that this run has asked for, as JSON for the next manifest.
    """

    def __init__(self, earlier: Mapping[str, Any], settings: object) -> None:
        self._earlier = earlier
        # An entry that was written with other fields cannot be read, so the fields are in the key.
        self._settings = digest(settings, Calibration._fields, reflectances.Offset._fields)
        self.entries: dict[str, Any] = {}

    def get(self, files: Sequence[Source], kind: Any, read: Callable[[], _T]) -> _T:
        """Returns the cached value for some files, or calls `read` if they are new or have changed.

        Args:
            files: The files that `read` opens.
            kind: The type of the value. Its full name is part of the key, so moving or renaming
                `Header` would make a rerun on an existing data set open every file again.
            read: Computes the value.
        """
        key = digest(self._settings, str(kind), [(f.path, f.size, f.modified) for f in files])[:24]
        self.entries[key] = self._earlier[key] if key in self._earlier else to_plain(read(), kind)
        value: _T = from_plain(self.entries[key], kind)
        return value
