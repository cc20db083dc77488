"""Folders of Sentinel-2 scenes: each scene's date, band files and radiometric offset."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Sequence

from schemas import sentinel2
from schemas.errors import JobError, UsageError, some
from transforms.io.sources import Source

_BAND = re.compile(r"(?!MSK_)(?:.*[_.-])?B0?(8A|1[0-2]|[1-9])(?:_(\d0)m)?\.(?:tiff?|jp2)", re.I)
_DATE = re.compile(r"(?<!\d)(20\d\d)([-_.]?)(\d\d)\2(\d\d)(?:\d{6})?(?!\d)")
_METADATA = re.compile(r"MTD_MSIL\w+\.xml|.*metadata.*\.xml|.*\.json", re.IGNORECASE)
# ESA's XML, Earth Engine's properties and STAC items spell these alike enough.
_STATED_OFFSET = re.compile(r"(?:RADIO|BOA)_ADD_OFFSET(?: band_id=\"\d+\">|\w*\"\s*:\s*\"?)(-?\d+)")
_BASELINE = re.compile(r"processing_baseline\"?\s*[>:]\s*\"?N?(\d+\.?\d*)", re.IGNORECASE)
_TAKEN_OFF = re.compile(r"boa_offset_applied\"\s*:\s*true|COPERNICUS/S2(_SR)?_HARMONIZED")
_FIRST_WITH_OFFSET = datetime.date(2022, 1, 25)
_METERS = {band: name[1:] for name, bands in sentinel2.BANDS.items() for band in bands}


@dataclasses.dataclass
class Scene:
    folder: str
    date: datetime.date
    bands: dict[str, Source] = dataclasses.field(default_factory=dict)
    metadata: list[Source] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.folder.rpartition("/")[2]


def find_scenes(files: Sequence[Source]) -> list[Scene]:
    """The scenes in date order, each with all of its bands."""
    scenes: dict[str, Scene] = {}
    for source in files:
        found = _BAND.fullmatch(source.file_name)
        band = f"B{found[1].upper()}" if found else ""
        if found and found[2] not in (None, _METERS[band]):
            continue  # Level-2A has each band at coarser resolutions too
        if not found and not _METADATA.fullmatch(source.file_name):
            continue
        dated = _dated_folder(source)
        if not dated:
            if found:
                raise JobError(
                    f"{source}: no folder above it has a date, such as 20200604, in its name."
                )
            continue
        scene = scenes.setdefault(dated[0], Scene(*dated))
        if not found:
            scene.metadata.append(source)
        elif scene.bands.setdefault(band, source) is not source:
            raise JobError(
                f"{scene.folder} has {band} twice: {scene.bands[band].name} and {source.name}"
            )
    whole = sorted(
        (s for s in scenes.values() if s.bands), key=lambda s: (s.date, s.name, s.folder)
    )
    for scene in whole:
        if missing := [b for b in _METERS if b not in scene.bands and b != sentinel2.OPTIONAL_BAND]:
            raise JobError(
                f"{scene.folder} lacks {', '.join(missing)}. It has {', '.join(scene.bands)}."
            )
    return whole


def parse_offsets(texts: Sequence[str]) -> dict[str, int]:
    """`["-1000", "20200604=0"]` by part of a scene's name. The empty part stands for all."""
    offsets = {}
    for text in texts:
        part, _, number = text.rpartition("=")
        if not re.fullmatch(r"[+-]?\d{1,4}", number):
            raise ValueError(f"--offset: {text!r} is not N or SCENE=N, such as -1000")
        offsets[part] = -abs(int(number))  # products only ever add; people write either sign
    return offsets


def scene_offsets(scenes: Sequence[Scene], given: dict[str, int]) -> tuple[list[int], list[str]]:
    """What to add to each scene's values before they are scaled, and notices about it."""
    for text in given:
        if not any(text in scene.name for scene in scenes):
            raise UsageError(
                f"--offset: no scene has {text!r} in its name: {some(s.name for s in scenes)}"
            )
    offsets: list[int] = []
    assumed: list[str] = []
    overruled: list[str] = []
    for scene in scenes:
        stated = _stated_offset(scene)
        part = max((part for part in given if part in scene.name), key=len, default=None)
        if part is not None and stated not in (None, given[part]):
            overruled.append(scene.name)
        if part is None and stated is None:
            if scene.date >= _FIRST_WITH_OFFSET:
                raise JobError(
                    f"{scene.folder} has no metadata that says whether its values carry the +1000 "
                    "of processing baseline 04.00, which shifts reflectance by 0.1. Pass --offset "
                    f"-1000 if they do, or --offset 0; --offset {scene.name}=N is for it alone."
                )
            assumed.append(scene.name)
        offsets.append(given[part] if part is not None else stated or 0)
    notices = []
    if overruled:
        notices.append(f"--offset overrules the metadata of {some(overruled)}")
    if assumed:
        notices.append(
            f"no metadata, so no offset is assumed for {some(assumed)}; "
            "reprocessed products need --offset -1000"
        )
    return offsets, notices


def _stated_offset(scene: Scene) -> int | None:
    text = "\n".join(source.text() for source in scene.metadata)
    if _TAKEN_OFF.search(text):
        return 0
    if stated := {int(number) for number in _STATED_OFFSET.findall(text)}:
        if len(stated) > 1:
            raise JobError(f"{scene.folder}: its bands have different offsets: {sorted(stated)}.")
        return stated.pop()
    if found := _BASELINE.search(text):
        baseline = float(found[1])
    elif found := re.search(r"_N(\d{4})_", scene.name):
        baseline = int(found[1]) / 100
    else:
        return None
    return sentinel2.BASELINE_OFFSET if baseline >= sentinel2.BASELINE_WITH_OFFSET else 0


def _dated_folder(source: Source) -> tuple[str, datetime.date] | None:
    """The product that holds a file: a `.SAFE` folder, or else the nearest folder with a date."""
    parts = source.path.split("/")[:-1]
    depths = range(len(parts), len(parts) - len(source.folders), -1)
    for depth in sorted(depths, key=lambda depth: not parts[depth - 1].upper().endswith(".SAFE")):
        for year, _, month, day in _DATE.findall(parts[depth - 1]):
            with contextlib.suppress(ValueError):
                return "/".join(parts[:depth]), datetime.date(int(year), int(month), int(day))
    return None
