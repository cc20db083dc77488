"""Reads a window of an observation from its files, joins its parts, and masks its clouds.

An observation is one acquisition. It usually has one scene, but may be delivered as several, which
are called its parts. A plane is the two-dimensional array of one band in a window.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemas import sentinel2
from shardmill import storage
from transforms.decode import spare_cores
from transforms.io.ledger import Ledger
from transforms.sentinel2 import reflectances, value_checks
from transforms.sentinel2.options import Bands
from transforms.sentinel2.rasters import open_raster, touched_parts
from transforms.sentinel2.reflectances import read_stored
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene
from transforms.sentinel2.scenes.headers import BandInFile, Header

_AHEAD_BYTES = 256 << 20  # Spare cores may read this many bytes of pixels ahead.
# These are the entries of `SceneFiles.files` for the bands that lie in one file.
_BandsOfFile = dict[str, tuple[str, int, BandInFile]]
_Rectangles = Sequence[Sequence[int]]


class _FileWindow(NamedTuple):
    """The planes that were read from one file, by band, and the counts to add to the ledger."""

    planes: dict[str, np.ndarray]
    notes: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class SceneFiles:
    """Everything that decoding needs to know about a scene.

    Attributes:
        name: The scene's name, for messages.
        offset: The offset of the scene's values.
        files: For each band, the address of its file, the file's size in bytes, and how to read it.
    """

    name: str
    offset: reflectances.Offset
    files: dict[str, tuple[str, int, BandInFile]]

    @classmethod
    def of(cls, scene: Scene, header: Header) -> "SceneFiles":
        sources = {band: scene.files.get(band) or scene.files[ALL_BANDS] for band in header.bands}
        files = {band: (s.address, s.size, header.bands[band]) for band, s in sources.items()}
        return cls(scene.name, header.offset, files)


def shared_offset(parts: Sequence[SceneFiles]) -> int:
    """Returns the offset of a joined observation, which is the lowest offset of its parts."""
    return min(part.offset.value for part in parts)


def final_offset(parts: Sequence[SceneFiles], images: Sequence[np.ndarray]) -> int:
    """Returns the offset to store with one observation of a tile, whose images it may change.

    `reflectances.drop_unneeded_bias` describes the change.
    """
    rasters = [band.calibration for part in parts for _, _, band in part.files.values()]
    return reflectances.drop_unneeded_bias(images, shared_offset(parts), rasters)


def read_planes(
    parts: Sequence[SceneFiles], bands: Bands, window: Sequence[int], ledger: Ledger
) -> Iterator[tuple[str, np.ndarray]]:
    """Reads one observation, and yields the name and the uint16 plane `[y, x]` of each wanted band.

    A spectral band has the resolution of its image, and the scene classification has 10 m pixels.

    Args:
        parts: The scenes of the observation. A pixel comes from the first part that has data for
            it, unless `--mask-scl` masks the pixel by that part's own classification.
        bands: The bands to read.
        window: The top, left, height and width of the window, in 10 m pixels.
        ledger: Receives the counts of the values, for the summary and its warnings.
    """
    files = (_read_file(window, file) for file in _files_of(parts, bands))
    return _join_parts(parts, files, bands, window, ledger)


def read_series(
    series: Sequence[Sequence[SceneFiles]],
    bands: Bands,
    window: Sequence[int],
    ledger: Ledger,
    needed: _Rectangles | None = None,
) -> Iterator[tuple[int, str, np.ndarray]]:
    """Yields the results of `read_planes` for a series, each after the index of its observation.

    Spare cores read the next files in the meantime. If `needed` lists rectangles of the location in
    10 m pixels, only the blocks that they touch are read, and all other pixels are 0.
    """
    to_read = [file for parts in series for file in _files_of(parts, bands)]
    file_bytes = 2 * window[2] * window[3] * max(map(len, to_read), default=1)
    read = functools.partial(_read_file, window, needed=needed)
    files = spare_cores.mapped(read, to_read, _AHEAD_BYTES // file_bytes)
    with contextlib.closing(files):
        for date, parts in enumerate(series):
            for band, plane in _join_parts(parts, files, bands, window, ledger):
                yield date, band, plane


def _bands_in_reading_order(bands: Bands) -> list[str]:
    """Returns the wanted bands with the classification first, as joining the parts needs it."""
    return sorted(bands.wanted, key=lambda band: band != sentinel2.SCL)


def _files_of(parts: Sequence[SceneFiles], bands: Bands) -> list[_BandsOfFile]:
    """Returns the files of an observation, in the order in which `_join_parts` needs them."""
    files: dict[tuple[int, str], _BandsOfFile] = {}
    for band in _bands_in_reading_order(bands):
        for index, part in enumerate(parts):
            if band in part.files:
                path = part.files[band][0]
                files[index, path] = {
                    name: entry for name, entry in part.files.items() if entry[0] == path
                }
    return list(files.values())


def _join_parts(
    parts: Sequence[SceneFiles],
    files: Iterator[_FileWindow],
    bands: Bands,
    window: Sequence[int],
    ledger: Ledger,
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each band's plane, joined from the parts as `read_planes` describes.

    `files` must give the window of each file in the order of `_files_of`.
    """
    factors = {band: bands.factor_of(image) for image, own in bands.images.items() for band in own}
    # A multi-band file is read once, and each part's planes wait here until their band's turn.
    waiting: list[dict[str, np.ndarray]] = [{} for _ in parts]
    # These are the cloud masks of the parts. A lone part needs none, as `mask_clouds` follows.
    clouds: dict[int, np.ndarray] = {}
    for band in _bands_in_reading_order(bands):
        factor = factors.get(band, 1)
        merged = np.zeros((window[2] // factor, window[3] // factor), np.uint16)
        for index, (part, read) in enumerate(zip(parts, waiting, strict=True)):
            if band not in part.files:
                continue
            if band not in read:
                file = next(files)
                ledger.notes.update(file.notes)
                read.update(file.planes)
            plane = _resample(read.pop(band), part.files[band][2].factor, factor, window)
            if band != sentinel2.SCL:
                calibration = part.files[band][2].calibration
                offset = part.offset.value + part.offset.bias - calibration.bias
                value_checks.count_values(
                    part.name, band, plane, offset, calibration.bias, calibration.is_8_bit, ledger
                )
                plane = reflectances.shifted(plane, offset - shared_offset(parts), part.name)
                if clouds:
                    plane = np.where(_coarsen_mask(clouds[index], factor), np.uint16(0), plane)
            elif bands.masked and len(parts) > 1:
                clouds[index] = np.isin(plane, bands.masked)
                # Where the earlier parts are cloudy, this part's class takes over with its pixels.
                merged = np.where(np.isin(merged, bands.masked) & (plane > 0), plane, merged)
            merged = plane if index == 0 else np.where(merged == 0, plane, merged)
        yield band, merged


def mask_clouds(
    images: dict[str, np.ndarray], classes: np.ndarray, bands: Bands, ledger: Ledger
) -> None:
    """Sets the pixels that `--mask-scl` and `--max-cloud` leave out to no-data, in place.

    Args:
        images: The uint16 images by name, each `[..., y, x, bands]`.
        classes: The scene classification at 10 m, `[..., y, x]`.
        bands: Holds the values of the two options.
        ledger: Receives the counts of dropped observations and of masked pixels.
    """
    is_cloud = np.isin(classes, bands.masked or sentinel2.CLOUD_CLASSES)
    if bands.max_cloud is not None:
        is_dropped = is_cloud.sum((-2, -1)) > bands.max_cloud * np.count_nonzero(classes, (-2, -1))
        ledger.note("observations dropped by --max-cloud", int(is_dropped.sum()))
        is_cloud[is_dropped] = False
        for image in images.values():
            image[is_dropped] = 0
    if bands.masked:
        ledger.note("10 m pixels masked by --mask-scl", int(is_cloud.sum()))
        for name, image in images.items():
            image[_coarsen_mask(is_cloud, bands.factor_of(name))] = 0


def _coarsen_mask(is_cloud: np.ndarray, factor: int) -> np.ndarray:
    """Returns a 10 m mask at a coarser resolution, where a pixel is cloud if any part of it is."""
    *lead, height, width = is_cloud.shape
    blocks = is_cloud.reshape(*lead, height // factor, factor, width // factor, factor)
    return np.asarray(blocks.any((-3, -1)))


def _read_file(
    window: Sequence[int], own: _BandsOfFile, needed: _Rectangles | None = None
) -> _FileWindow:
    """Reads a window of all the wanted bands in a file at once, since they may share its blocks."""
    ledger = Ledger()  # This may run on a spare core, and the unit's ledger is not thread-safe.
    path, size, (_, factor, _, _) = next(iter(own.values()))
    top, left, height, width = window
    start = top // factor, left // factor
    stop = math.ceil((top + height) / factor), math.ceil((left + width) / factor)
    numbers = [(band.number, band.calibration) for _, _, band in own.values()]
    planes = np.zeros((len(own), stop[0] - start[0], stop[1] - start[1]), np.uint16)
    with open_raster(path, size) as raster:
        # With `--pad-edges`, a window can reach past the raster. The rest of it is no-data.
        inside = min(stop[0], raster.height) - start[0], min(stop[1], raster.width) - start[1]
        parts = touched_parts(raster, (*start, *inside), needed, factor) if min(inside) > 0 else []
        for part in parts:
            y, x = part[0] - start[0], part[1] - start[1]
            planes[:, y : y + part[2], x : x + part[3]] = read_stored(
                raster, numbers, part, storage.without_signatures(path), ledger
            )
    return _FileWindow(dict(zip(own, planes, strict=True)), ledger.notes)


def _resample(plane: np.ndarray, factor: int, new_factor: int, window: Sequence[int]) -> np.ndarray:
    """Brings a coarse plane to 10 m by nearest neighbour, which changes no value.

    The factors are the sides of a pixel in 10 m pixels. If they differ, `new_factor` must be 1.
    """
    if factor == new_factor:
        return plane
    top, left, height, width = window
    rows = (top % factor + np.arange(height)) // factor
    columns = (left % factor + np.arange(width)) // factor
    return plane[rows][:, columns]
