"""Groups the input files into scenes, by their names or by the STAC items among them."""

import dataclasses
import datetime
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from schemas import sentinel2
from schemas.errors import JobError, UsageError, first_few
from schemas.warnings import DataWarning
from transforms.io.sources import Source
from transforms.sentinel2.scenes import stac
from transforms.sentinel2.scenes.dates import acquisition_of, date_in

# The groups of this pattern are the start of the name, the band, and the resolution in meters.
# Files whose names start with MSK_ are a product's quality masks.
_BAND = re.compile(
    r"(?!MSK_)(.*[_.-])?(B0?(?:8A|1[0-2]|[1-9])|SCL)(?:_(\d0)m)?\.(?:tiff?|jp2)", re.IGNORECASE
)
_RASTER = re.compile(r"(?!MSK_).*\.(tiff?|jp2)", re.IGNORECASE)
_METADATA = re.compile(r"MTD_MSIL\w+\.xml|.*metadata.*\.xml|.*\.json", re.IGNORECASE)
ALL_BANDS = stac.ALL_BANDS


@dataclasses.dataclass
class Scene:
    """The files of one satellite image.

    Attributes:
        path: The scene's folder or, if the scene has no folder of its own, the common start of its
            files' paths. For a STAC item, it is the item's id.
        date: The date of the acquisition. Only a patch may have none.
        time: The time of the acquisition as `HHMMSS`, or empty text if it is not known.
        date_source: Words for the summary that say where the date came from.
        files: The raster of each band, or a single raster under the key `ALL_BANDS`.
        metadata: The XML and JSON files that describe the scene.
        stated: What a STAC item says about the bands of each file, by the keys of `files`.
        documents: The paths of the STAC files that led to the scene.
        item_offset: The offset that a STAC item beside the files states for the provider's copies.
        warnings: The warnings about the scene's STAC files.
        copies: The files beside the scene that hold a band at another resolution than its own, by
            band. They are not read.
    """

    path: str
    date: datetime.date | None
    time: str
    date_source: str
    files: dict[str, Source]
    metadata: list[Source]
    stated: Mapping[str, Sequence[stac.StatedBand]] = dataclasses.field(default_factory=dict)
    documents: Sequence[str] = ()
    item_offset: int | None = None
    warnings: Sequence[DataWarning] = ()
    copies: Mapping[str, Source] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def sources(self) -> list[Source]:
        return [*self.files.values(), *self.metadata]

    @property
    def level(self) -> str | None:
        """Returns the processing level, `1C` or `2A`, if the names or the bands reveal it."""
        names = [self.name, *(source.file_name for source in self.metadata)]
        for name in names:
            if found := re.search(r"(?:MSI|\b|_)L(1C|2A)(?![A-Z])", name.upper()):
                return found[1]
        if sentinel2.OPTIONAL_BAND in self.files:
            return "1C"
        has_the_rest = {*sentinel2.FACTORS} - {sentinel2.OPTIONAL_BAND} <= {*self.files}
        return "2A" if has_the_rest or sentinel2.SCL in self.files else None


def find_scenes(files: Sequence[Source], needs_date: bool = True) -> list[Scene]:
    """Returns the scenes among some files, in date order.

    A scene is a STAC item, a set of files with one band each, or any other raster, which may turn
    out to hold many bands when it is opened.

    Args:
        files: The input files.
        needs_date: Whether a scene must have a date. If so, band files without a date are an error,
            and other rasters without a date are left out.
    """
    scenes = _scenes_by_name(files, needs_date)
    if needs_date:
        scenes = _with_stac_items(scenes, files)
    elif not scenes and any(map(stac.is_stac, files)):
        raise UsageError("--patches reads files and folders, but not STAC items.")
    if needs_date and (undated := [scene for scene in scenes if not scene.date]):
        raise JobError(
            f"{undated[0].sources[0]}: no folder above it has a date, such as 20200604, in its "
            "name. For single images without dates, pass --patches."
        )
    return sorted(scenes, key=lambda s: (s.date or datetime.date.min, s.time, s.name, s.path))


def _with_stac_items(scenes: Sequence[Scene], files: Sequence[Source]) -> list[Scene]:
    """Adds the STAC items among the files to the scenes that were found by their names.

    An item that was downloaded together with its rasters may still point to the provider's copies.
    So an item beside a scene describes that scene, and is no scene itself. The exceptions are the
    rasters that the item lists as its assets, and whose names give no band or no date.
    """
    of_bands = {m.path for s in scenes if s.date and ALL_BANDS not in s.files for m in s.metadata}
    beside: dict[str, set[str]] = {}
    for scene in scenes:
        for source in scene.metadata:
            beside.setdefault(source.path, set()).update(s.path for s in scene.files.values())
    items = [
        item
        for item in stac.read_items(files, passed_over=of_bands)
        if item.asset_paths & beside.get(item.documents[-1], item.asset_paths)
    ]
    stac.look_up_assets(items)
    assets = {path for item in items for path in item.asset_paths}
    found = [scene for scene in scenes if scene.sources[0].path not in assets]
    described = _describe_by_items(found)
    for item in items:
        scene = Scene(item.id, *_when(item), item.files, [item.facts], item.stated, item.documents)
        found.append(scene)
        described.append((scene, item))
    for scene, item in described:
        if warning := stac.page_warning(item, len(described)):
            scene.warnings = [warning]
    return found


def _when(item: stac.Item) -> tuple[datetime.date, str, str]:
    return item.time.date(), f"{item.time:%H%M%S}", stac.DATE_SOURCE


def _describe_by_items(scenes: Sequence[Scene]) -> list[tuple[Scene, stac.Item]]:
    """Gives each scene what the STAC item beside its files states, and returns those pairs."""
    num_scenes = Counter(source.path for scene in scenes for source in scene.metadata)
    items_in: dict[str, list[stac.Item]] = {}
    described = []
    for scene in scenes:
        try:
            for source in scene.metadata:
                if source.path not in items_in:
                    items_in[source.path] = stac.items_in(source)
            items = [item for source in scene.metadata for item in items_in[source.path]]
            item = _item_of(scene, items, num_scenes)
        except (JobError, UsageError) as error:
            message = f"a STAC item beside {scene.path} gives it no date and no bands: {error}"
            scene.warnings = [DataWarning("unused_item", message)]
            continue
        if item:
            scene.date, scene.time, scene.date_source = _when(item)
            scene.item_offset = item.offset
            scene.stated = {
                band: item.stated[band]
                for band, source in scene.files.items()
                if band in item.files and item.files[band].path == source.path
            }
            described.append((scene, item))
    return described


def _item_of(
    scene: Scene, items: Sequence[stac.Item], num_scenes: Mapping[str, int]
) -> stac.Item | None:
    """Returns the scene's own item among those beside it, by its assets, its id or its date.

    `num_scenes` says how many scenes each STAC file lies beside. An item is also the scene's own if
    neither of the two has a rival. If several items fit equally well, `JobError` is raised.
    """
    paths = {source.path for source in scene.files.values()}
    for fitting in (
        [item for item in items if item.asset_paths & paths],
        [item for item in items if item.id == scene.name],
        [item for item in items if item.time.date() == scene.date],
        [item for item in items if num_scenes[item.documents[-1]] == 1],
    ):
        if len(ids := sorted({item.id for item in fitting})) > 1:
            raise JobError(f"it is not clear which is the scene's own item: {first_few(ids)}")
        if fitting:
            return fitting[0]
    return None


def _scenes_by_name(files: Sequence[Source], needs_date: bool) -> list[Scene]:
    band_files: dict[str, list[Source]] = {}
    metadata: dict[str, list[Source]] = {}
    copies: dict[str, dict[str, Source]] = {}
    others = []
    for source in files:
        folder = _product_of(source)
        if _band_of(source):
            band_files.setdefault(folder, []).append(source)
        elif _METADATA.fullmatch(source.file_name):
            metadata.setdefault(folder, []).append(source)
        elif found := _BAND.fullmatch(source.file_name):
            copies.setdefault(folder, {})[str(sentinel2.band_name(found[2]))] = source
        elif is_raster(source):
            others.append((folder, source))
    scenes = [
        dataclasses.replace(scene, copies=copies.get(folder, {}))
        for folder, own in band_files.items()
        for scene in _scenes_in(folder, own, metadata.get(folder, []))
        if scene.files.keys() - {sentinel2.SCL}
    ]
    rasters_in = Counter(folder for folder, _ in others)
    for folder, source in others:
        if folder in band_files:
            continue
        stem = posixpath.splitext(source.path)[0]
        is_dated = date_in(posixpath.basename(folder))[0] is not None
        beside = [m for m in metadata.get(folder, ()) if is_dated or m.path.startswith(f"{stem}.")]
        is_alone = rasters_in[folder] == 1
        own = [m for m in beside if is_alone or m.path.startswith(f"{stem}.")]
        acquisition = acquisition_of(stem, folder, own, is_alone)
        if acquisition.date or not needs_date:
            scenes.append(Scene(stem, *acquisition, {ALL_BANDS: source}, beside))
    return scenes


def is_raster(source: Source) -> bool:
    """Tells by its name whether a file is a GeoTIFF or JPEG 2000 image, and no quality mask."""
    return bool(_RASTER.fullmatch(source.file_name))


def advice_on_copies(files: Iterable[Source]) -> str:
    """Returns a line about the first file that has a band at another resolution, or empty text."""
    for source in files:
        found = _BAND.fullmatch(source.file_name)
        if found and found[3] and not _band_of(source):
            return (
                f"\n{source.path} is not read, because {found[3]} m is not that band's own "
                "resolution. Add the band's original file. To use this copy instead, take "
                f"_{found[3]}m out of its name, and pass --resample 10."
            )
    return ""


def _band_of(source: Source) -> str | None:
    """Returns the band that a file's name gives, or None if it gives no band to read."""
    found = _BAND.fullmatch(source.file_name)
    band = sentinel2.band_name(found[2]) if found else None
    if not found or not band:
        return None
    # Level-2A also has coarser copies of each band, which are not read. SCL comes at 20 m.
    meters = 10 * sentinel2.FACTORS.get(band, 2)
    return band if found[3] in (None, str(meters)) else None


def _scenes_in(folder: str, files: Sequence[Source], metadata: list[Source]) -> list[Scene]:
    """Returns the scenes that the band files of one product folder form.

    The files form one scene, unless a band occurs twice. In that case, their subfolders and the
    starts of their names tell the scenes apart.
    """
    by_band = {str(_band_of(source)): source for source in files}
    if len(by_band) == len(files):
        acquisition = acquisition_of(_stem_of(files[0]), folder, metadata, is_alone=True)
        return [Scene(folder, *acquisition, by_band, metadata)]
    scenes: dict[str, Scene] = {}
    for source in files:
        stem, band = _stem_of(source), str(_band_of(source))
        beside = [m for m in metadata if source.path.startswith(f"{posixpath.dirname(m.path)}/")]
        if stem not in scenes:
            own = [m for m in beside if m.path.startswith(stem)]
            scenes[stem] = Scene(stem, *acquisition_of(stem, folder, own, False), {}, beside)
        scene = scenes[stem]
        if scene.files.setdefault(band, source) is not source:
            raise JobError(f"{folder} has {band} twice: {scene.files[band].name} and {source.name}")
    return list(scenes.values())


def _stem_of(source: Source) -> str:
    """Returns a band file's path without the band, and without a folder such as `R10m`."""
    found = _BAND.fullmatch(source.file_name)
    folder = re.sub(r"/R\d0m$", "", posixpath.dirname(source.path))
    return f"{folder}/{found[1][:-1]}" if found and found[1] else folder


def _product_of(source: Source) -> str:
    """Returns the path of the folder that holds the whole product to which a file belongs.

    That is the nearest folder within the input whose name ends in `.SAFE`, or else the folder that
    holds `GRANULE`, or else the nearest folder with a date in its name, or else the file's folder.
    """
    parts = source.path.split("/")[:-1]
    if source.file_name.upper().startswith("MTD_MSIL"):  # This file lies at the top of a product.
        return "/".join(parts)
    depths = range(len(parts), len(parts) - len(source.folders), -1)
    products = (depth for depth in depths if parts[depth - 1].upper().endswith(".SAFE"))
    granules = (depth - 1 for depth in depths if parts[depth - 1] == "GRANULE")
    dated = (depth for depth in depths if date_in(parts[depth - 1])[0])
    candidates = [*products, *granules, *dated, len(parts)]
    return "/".join(parts[: candidates[0]])
