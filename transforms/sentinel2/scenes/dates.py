"""Finds out when a scene was acquired, from its names and its metadata.

Names also hold the dates on which a product was processed, exported or downloaded. So a date that
is known to be the acquisition's wins over a date that merely stands in a name.
"""

import contextlib
import datetime
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from schemas.errors import counted, first_few
from transforms.io.sources import Source

_DATE = re.compile(r"(?<!\d)(20\d\d)([-_.]?)(\d\d)\2(\d\d)(?:T?(\d{6}))?(?!\d)")
_TILE = r"T?\d\d[C-X][A-Z]{2}"
# In the names that providers give, the acquisition's date begins where this pattern ends.
_BEFORE_ACQUISITION = re.compile(
    r"_MSIL(?:1C|2A)P?_(?=20)"  # ESA's products
    r"|_R\d{3}_V(?=20)"  # ESA's products from before December 2016
    rf"|(?<![A-Z\d]){_TILE}_(?=20\d{{6}}T\d{{6}}(?:_B\w\w|_SCL|$))"  # ESA's band files
    rf"|S2[A-D]_{_TILE}_(?=20)"  # Earth Search
    r"|SENTINEL2[A-DX]_(?=20)"  # Theia
    rf"|(?=20\d{{6}}T\d{{6}}_20\d{{6}}T\d{{6}}_{_TILE})",  # Earth Engine
    re.IGNORECASE,
)
# Providers time one acquisition some minutes apart, and the next orbit comes 100 minutes later.
_SAME_PASS_MINUTES = 30
_ISO_TIME = r"(20\d\d-\d\d-\d\d)(?:[T ](\d\d):(\d\d):(\d\d))?"
# The most reliable statement comes first. A granule's time is some minutes after its product's.
_STATEMENTS = [
    re.compile(pattern + _ISO_TIME)
    for pattern in (
        r"<PRODUCT_START_TIME>\s*",
        r"<SENSING_TIME[^>]*>\s*",
        r'"(?:acquisition_date|acquisition_time)"\s*:\s*"',
    )
]


class Acquisition(NamedTuple):
    """When a scene was taken. The fields are those of `Scene` that follow its path.

    Attributes:
        time: The time as `HHMMSS`, or empty text if it is not known.
        source: Words for the summary that say where the date came from.
    """

    date: datetime.date | None = None
    time: str = ""
    source: str = ""


def date_in(name: str) -> tuple[datetime.date | None, str]:
    """Returns the first valid date in a name, with its time."""
    for year, _, month, day, time in _DATE.findall(name):
        with contextlib.suppress(ValueError):
            return datetime.date(int(year), int(month), int(day)), time
    return None, ""


def acquisition_of(
    stem: str, folder: str, metadata: Sequence[Source], is_alone: bool
) -> Acquisition:
    """Returns the acquisition of a scene, which has no date if nothing gives one.

    Args:
        stem: The path of the scene's files, without the band and the ending.
        folder: The path of the folder that holds the scene's whole product.
        metadata: The files that describe this scene, and no other.
        is_alone: Whether the folder holds no other scene.
    """
    folder_name, own_name = folder.rpartition("/")[2], stem.rpartition("/")[2]
    between = stem.removeprefix(folder).split("/")[:-1]
    names = [folder_name, own_name] if is_alone else [own_name, *reversed(between), folder_name]
    for name in names:
        found = _BEFORE_ACQUISITION.search(name)
        if found and (stated := date_in(name[found.end() :]))[0]:
            return Acquisition(*stated, "the product's name")
    if acquisition := _from_metadata(metadata):
        return acquisition

    of_folder = Acquisition(*date_in(folder_name), "the folder's name")
    of_file = Acquisition(*date_in(own_name), "the file's name")
    of_granule = Acquisition(*date_in("/".join(between)), "the folder's name")
    if is_alone and of_folder.date and of_file.date:
        # Whatever else a date may stand for, it happened after the acquisition.
        return of_file if of_file.date < of_folder.date else of_folder
    return next((own for own in (of_file, of_folder, of_granule) if own.date), Acquisition())


def _from_metadata(metadata: Sequence[Source]) -> Acquisition | None:
    texts = [source.text() for source in metadata]
    for statement in _STATEMENTS:
        stated = {found for text in texts for found in statement.findall(text)}
        if len({day for day, *_ in stated}) == 1:
            day, *time = min(stated)
            if date := date_in(day)[0]:
                return Acquisition(date, "".join(time), "the metadata")
    return None


def repeated(
    observations: Iterable[tuple[str, datetime.date | None, str]],
) -> Iterator[tuple[str, str]]:
    """Yields the names of each two observations that one satellite took in one pass.

    An observation is its name, date and time. All of them must be of one location.
    """
    minutes_by_day: dict[object, list[tuple[int, str]]] = {}
    for name, date, time in observations:
        if time:
            satellite = re.match(r"S2[A-D]", name)
            own = minutes_by_day.setdefault((date, satellite and satellite[0]), [])
            own.append((60 * int(time[:2]) + int(time[2:4]), name))
    for own in minutes_by_day.values():
        for (start, first), (end, second) in itertools.pairwise(sorted(own)):
            if end - start <= _SAME_PASS_MINUTES:
                yield first, second


def notices(scenes: Iterable[tuple[str, datetime.date | None, str]]) -> Iterator[str]:
    """Yields a remark for each place that dates came from. A scene is its name, date and source."""
    by_source: dict[str, list[str]] = {}
    for name, date, source in scenes:
        if date:
            by_source.setdefault(source, []).append(f"{date} for {name}")
    for source, dated in by_source.items():
        yield f"the date came from {source} for {counted(len(dated), 'scene')}: {first_few(dated)}"
