"""Which files make a scene, and its date, going by their names alone."""

import contextlib
import dataclasses
import datetime
import posixpath
import re
from collections.abc import Sequence

from schemas import sentinel2
from schemas.errors import JobError
from transforms.io.sources import Source

_BAND = re.compile(
    r"(?!MSK_)(.*[_.-])?(B0?(?:8A|1[0-2]|[1-9])|SCL)(?:_(\d0)m)?\.(?:tiff?|jp2)", re.IGNORECASE
)
_RASTER = re.compile(r"(?!MSK_).*\.(tiff?|jp2)", re.IGNORECASE)
_DATE = re.compile(r"(?<!\d)(20\d\d)([-_.]?)(\d\d)\2(\d\d)(?:T?(\d{6}))?(?!\d)")
_METADATA = re.compile(r"MTD_MSIL\w+\.xml|.*metadata.*\.xml|.*\.json", re.IGNORECASE)
ALL_BANDS = "*"  # stands for the bands of a file that has many


@dataclasses.dataclass
class Scene:
    """
    Attributes:
        path: Of its folder or file, or what its files' paths start with.
        time: Of the acquisition, where its name has it.
        files: By band.
    """

    path: str
    date: datetime.date | None
    time: str
    files: dict[str, Source]
    metadata: list[Source]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def sources(self) -> list[Source]:
        return [*self.files.values(), *self.metadata]

    @property
    def level(self) -> str | None:
        """`1C` or `2A`, where its names or its bands tell."""
        names = [self.name, *(source.file_name for source in self.metadata)]
        for name in names:
            if found := re.search(r"(?:MSI|\b|_)L(1C|2A)(?![A-Z])", name.upper()):
                return found[1]
        if sentinel2.OPTIONAL_BAND in self.files:
            return "1C"
        has_the_rest = {*sentinel2.FACTORS} - {sentinel2.OPTIONAL_BAND} <= {*self.files}
        return "2A" if has_the_rest or sentinel2.SCL in self.files else None


def find_scenes(files: Sequence[Source], needs_date: bool = True) -> list[Scene]:
    """Scenes with a file for each band, and other rasters that may have many; in date order."""
    band_files: dict[str, list[Source]] = {}
    metadata: dict[str, list[Source]] = {}
    others = []
    for source in files:
        folder = _product_of(source)
        if _band_of(source):
            band_files.setdefault(folder, []).append(source)
        elif _METADATA.fullmatch(source.file_name):
            metadata.setdefault(folder, []).append(source)
        elif _RASTER.fullmatch(source.file_name) and not _BAND.fullmatch(source.file_name):
            others.append((folder, source))
    scenes = [
        scene
        for folder, own in band_files.items()
        for scene in _scenes_in(folder, own, metadata.get(folder, []))
        if scene.files.keys() - {sentinel2.SCL}
    ]
    if needs_date and (undated := [scene for scene in scenes if not scene.date]):
        raise JobError(
            f"{undated[0].sources[0]}: no folder above it has a date, such as 20200604, in its "
            "name. For single images without dates, pass --patches."
        )
    for folder, source in others:
        stem = posixpath.splitext(source.path)[0]
        date, time = _date_in(stem, folder)
        is_dated = _date_in(folder)[0] is not None
        beside = [m for m in metadata.get(folder, ()) if is_dated or m.path.startswith(f"{stem}.")]
        if folder not in band_files and (date or not needs_date):
            scenes.append(Scene(stem, date, time, {ALL_BANDS: source}, beside))
    return sorted(scenes, key=lambda s: (s.date or datetime.date.min, s.time, s.name, s.path))


def _band_of(source: Source) -> str | None:
    found = _BAND.fullmatch(source.file_name)
    band = sentinel2.band_name(found[2]) if found else None
    if not found or not band:
        return None
    # Level-2A has each band at coarser resolutions too.
    meters = 10 * sentinel2.FACTORS.get(band, 2)
    return band if found[3] in (None, str(meters)) else None


def _scenes_in(folder: str, files: Sequence[Source], metadata: list[Source]) -> list[Scene]:
    """One, unless a band is there twice. Then folders and the starts of names tell them apart."""
    by_band = {str(_band_of(source)): source for source in files}
    if len(by_band) == len(files):
        stem = _stem_of(files[0])
        granule = stem.partition("/IMG_DATA")[0]
        return [Scene(folder, *_date_in(folder, stem, granule), by_band, metadata)]
    scenes: dict[str, Scene] = {}
    for source in files:
        stem, band = _stem_of(source), str(_band_of(source))
        beside = [m for m in metadata if source.path.startswith(f"{posixpath.dirname(m.path)}/")]
        scene = scenes.setdefault(stem, Scene(stem, *_date_in(stem, folder), {}, beside))
        if scene.files.setdefault(band, source) is not source:
            raise JobError(f"{folder} has {band} twice: {scene.files[band].name} and {source.name}")
    return list(scenes.values())


def _stem_of(source: Source) -> str:
    """Its path without the band, and without the folder of its resolution."""
    found = _BAND.fullmatch(source.file_name)
    folder = re.sub(r"/R\d0m$", "", posixpath.dirname(source.path))
    return f"{folder}/{found[1][:-1]}" if found and found[1] else folder


def _product_of(source: Source) -> str:
    """The folder that holds `GRANULE` or is named `.SAFE`; else the nearest within the input that
    has a date; else the file's own.
    """
    parts = source.path.split("/")[:-1]
    depths = range(len(parts), len(parts) - len(source.folders), -1)
    products = (depth for depth in depths if parts[depth - 1].upper().endswith(".SAFE"))
    granules = (depth - 1 for depth in depths if parts[depth - 1] == "GRANULE")
    dated = (depth for depth in depths if _date_in(parts[depth - 1])[0])
    is_products_own = source.file_name.upper().startswith("MTD_MSIL")
    depth = len(parts) if is_products_own else [*products, *granules, *dated, len(parts)][0]
    return "/".join(parts[:depth])


def _date_in(*paths: str) -> tuple[datetime.date | None, str]:
    """The first date, with its time, in the last names of the paths."""
    for path in paths:
        for year, _, month, day, time in _DATE.findall(path.rpartition("/")[2]):
            with contextlib.suppress(ValueError):
                return datetime.date(int(year), int(month), int(day)), time
    return None, ""
