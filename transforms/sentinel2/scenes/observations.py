"""One window of one observation, read from its files and brought onto the images' grids."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemas import sentinel2
from transforms.decode import spare_cores
from transforms.io.ledger import Ledger
from transforms.sentinel2 import reflectances
from transforms.sentinel2.options import Bands
from transforms.sentinel2.rasters import RasterError, open_raster
from transforms.sentinel2.reflectances import read_stored
from transforms.sentinel2.scenes.folders import ALL_BANDS, Scene
from transforms.sentinel2.scenes.headers import BandInFile, Header

_AHEAD_BYTES = 256 << 20  # of pixels that are read before their turn
_BandsOfFile = dict[str, tuple[str, int, BandInFile]]  # the bands of a scene that share a path


class _FileWindow(NamedTuple):
    planes: dict[str, np.ndarray]
    notes: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class SceneFiles:
    """All that decoding needs of a scene. `files` has each band's path, size and place in it."""

    name: str
    offset: reflectances.Offset
    files: dict[str, tuple[str, int, BandInFile]]

    @classmethod
    def of(cls, scene: Scene, header: Header) -> "SceneFiles":
        sources = {band: scene.files.get(band) or scene.files[ALL_BANDS] for band in header.bands}
        files = {band: (s.path, s.size, header.bands[band]) for band, s in sources.items()}
        return cls(scene.name, header.offset, files)


def shared_offset(parts: Sequence[SceneFiles]) -> int:
    return min(part.offset.value for part in parts)


def read_planes(
    parts: Sequence[SceneFiles], bands: Bands, window: Sequence[int], ledger: Ledger
) -> Iterator[tuple[str, np.ndarray]]:
    """Each wanted band as uint16 [y, x]; the scene classification at 10 m.

    Args:
        parts: Of one acquisition. The first that has a pixel gives it, unless `--mask-scl` masks
            that pixel by the part's own classification.
        window: Top, left, height and width in 10 m pixels.
    """
    files = (_read_file(window, file) for file in _files_of(parts, bands))
    return _join_parts(parts, files, bands, window, ledger)


def read_series(
    series: Sequence[Sequence[SceneFiles]], bands: Bands, window: Sequence[int], ledger: Ledger
) -> Iterator[tuple[int, str, np.ndarray]]:
    """`read_planes` of each date, with the date's index. Spare cores read the next files."""
    needed = [file for parts in series for file in _files_of(parts, bands)]
    file_bytes = 2 * window[2] * window[3] * max(map(len, needed), default=1)
    files = spare_cores.mapped(
        functools.partial(_read_file, window), needed, _AHEAD_BYTES // file_bytes
    )
    with contextlib.closing(files):
        for date, parts in enumerate(series):
            for band, plane in _join_parts(parts, files, bands, window, ledger):
                yield date, band, plane


def _bands_in_reading_order(bands: Bands) -> list[str]:
    """The classification first, since the parts are joined by it."""
    return sorted(bands.wanted, key=lambda band: band != sentinel2.SCL)


def _files_of(parts: Sequence[SceneFiles], bands: Bands) -> list[_BandsOfFile]:
    """In the order in which `_join_parts` comes to need them."""
    paths = (
        (index, part.files[band][0])
        for band in _bands_in_reading_order(bands)
        for index, part in enumerate(parts)
        if band in part.files
    )
    return [
        {band: about for band, about in parts[index].files.items() if about[0] == path}
        for index, path in dict.fromkeys(paths)
    ]


def _join_parts(
    parts: Sequence[SceneFiles],
    files: Iterator[_FileWindow],
    bands: Bands,
    window: Sequence[int],
    ledger: Ledger,
) -> Iterator[tuple[str, np.ndarray]]:
    factors = {band: bands.factor_of(image) for image, own in bands.images.items() for band in own}
    waiting: list[dict[str, np.ndarray]] = [{} for _ in parts]
    clouds: dict[int, np.ndarray] = {}  # by part; `mask_clouds` does for a single one
    for band in _bands_in_reading_order(bands):
        factor = factors.get(band, 1)
        merged = np.zeros((window[2] // factor, window[3] // factor), np.uint16)
        for index, (part, read) in enumerate(zip(parts, waiting, strict=True)):
            if band not in part.files:
                continue
            if band not in read:
                read.update(_booked(next(files), ledger))
            plane = _resample(read.pop(band), part.files[band][2].factor, factor, window)
            if band != sentinel2.SCL:
                reflectances.count_negative_values(part.name, plane, part.offset.value, ledger)
                plane = _shift_values(plane, part.offset.value - shared_offset(parts), part.name)
                if clouds:
                    plane = np.where(_coarsen_mask(clouds[index], factor), np.uint16(0), plane)
            elif bands.masked and len(parts) > 1:
                clouds[index] = np.isin(plane, bands.masked)
                merged = np.where(np.isin(merged, bands.masked) & (plane > 0), plane, merged)
            merged = plane if index == 0 else np.where(merged == 0, plane, merged)
        yield band, merged


def mask_clouds(
    images: dict[str, np.ndarray], classes: np.ndarray, bands: Bands, ledger: Ledger
) -> None:
    """Makes no-data of what `--mask-scl` and `--max-cloud` leave out.

    Args:
        images: Each [..., y, x, bands].
        classes: The scene classification, [..., y, x] at 10 m.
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
    *lead, height, width = is_cloud.shape
    blocks = is_cloud.reshape(*lead, height // factor, factor, width // factor, factor)
    return np.asarray(blocks.any((-3, -1)))


def _read_file(window: Sequence[int], own: _BandsOfFile) -> _FileWindow:
    """All its bands at once, since a block may hold them all."""
    ledger = Ledger()  # the unit's is for one thread only
    path, size, (_, factor, _, _) = next(iter(own.values()))
    top, left, height, width = window
    start = top // factor, left // factor
    stop = math.ceil((top + height) / factor), math.ceil((left + width) / factor)
    numbers = [(band.number, band.calibration) for _, _, band in own.values()]
    with open_raster(path, size) as raster:
        area = (*start, stop[0] - start[0], stop[1] - start[1])
        planes = read_stored(raster, numbers, area, path, ledger)
    return _FileWindow(dict(zip(own, planes, strict=True)), ledger.notes)


def _booked(read: _FileWindow, ledger: Ledger) -> dict[str, np.ndarray]:
    ledger.notes.update(read.notes)
    return read.planes


def _resample(plane: np.ndarray, has: int, needs: int, window: Sequence[int]) -> np.ndarray:
    """By nearest neighbour, which changes no value."""
    if has == needs:
        return plane
    top, left, height, width = window
    return plane[(top % has + np.arange(height)) // has][:, (left % has + np.arange(width)) // has]


def _shift_values(plane: np.ndarray, by: int, name: str) -> np.ndarray:
    if not by:
        return plane
    if int(plane.max()) + by >= sentinel2.SATURATED:
        raise RasterError(
            f"{name}: its values do not fit the offset of its acquisition's other part."
        )
    return np.where(plane > 0, plane + np.uint16(by), plane)
