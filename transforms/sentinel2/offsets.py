"""The offset of processing baseline 04.00: one rule for scenes, patches and tiles."""

import datetime
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from schemas import sentinel2
from schemas.errors import JobError, UsageError, counted, first_few
from schemas.warnings import DataWarning
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2.pixels import Calibration

# ESA's XML, Earth Engine's properties and STAC items spell these alike enough.
_STATED_OFFSET = re.compile(r"(?:RADIO|BOA)_ADD_OFFSET(?: band_id=\"\d+\">|\w*\"\s*:\s*\"?)(-?\d+)")
_BASELINE = re.compile(r"processing_baseline\"?\s*[>:]\s*\"?N?(\d+\.?\d*)", re.IGNORECASE)
_TAKEN_OFF = re.compile(r"boa_offset_applied\"\s*:\s*true|COPERNICUS/S2(_SR)?_HARMONIZED")
_FIRST_WITH_OFFSET = datetime.date(2022, 1, 25)
_PLACEHOLDER = 99  # BigEarthNet has N9999 in its names, which is no baseline
_FAR_BELOW_ZERO = -200  # dark water reaches a little below
_GIVEN, _VALUES, _NEGATIVE = "offsets", "values with an offset", "negative values"


class Offset(NamedTuple):
    """What to add to the stored values before they are scaled, and where that comes from.

    `bias` of it undoes what was added to store reflectances, and is not the product's.
    """

    value: int
    origin: str
    bias: int = 0


def parse_offsets(texts: Sequence[str]) -> dict[str, int]:
    """`["-1000", "20200604=0"]` by part of a scene's name. The empty part stands for all."""
    offsets = {}
    for text in texts:
        part, _, number = text.rpartition("=")
        if not re.fullmatch(r"[+-]?\d{1,4}", number):
            raise ValueError(f"--offset: {text!r} is not N or SCENE=N, such as -1000")
        offsets[part] = -abs(int(number))  # products only ever add; people write either sign
    return offsets


def check_given(given: Mapping[str, int], paths: Sequence[str]) -> None:
    for text in given:
        if not any(_is_meant(text, path) for path in paths):
            names = first_few(map(_name_of, paths))
            raise UsageError(f"--offset: no scene has {text!r} in its name: {names}")


def offset_of(
    path: str,
    date: datetime.date | None,
    given: Mapping[str, int],
    rasters: Iterable[Calibration],
    metadata: Sequence[Source] = (),
) -> Offset:
    """`path` is the scene's, and ends in its name."""
    name = _name_of(path)
    declared = {(how.offset, how.bias) for how in rasters}
    if len(declared) > 1:
        raise JobError(f"{path}: its bands declare different scales or offsets.")
    [(own, bias)] = declared
    stated = _stated(path, metadata) if own is None else Offset(own, "the rasters")
    part = max((part for part in given if _is_meant(part, path)), key=len, default=None)
    if part is not None:
        overruled = stated and stated.value != given[part] and f", which overrules {stated.origin}"
        stated = Offset(given[part], f"--offset{overruled or ''}")
    if stated is None and date and date >= _FIRST_WITH_OFFSET:
        raise JobError(
            f"{path} has no metadata that says whether its values carry the +1000 of processing "
            "baseline 04.00, which shifts reflectance by 0.1. Pass --offset -1000 if they do, or "
            f"--offset 0; --offset {name}=N is for it alone."
        )
    stated = stated or Offset(0, "no metadata; reprocessed products need --offset -1000")
    return Offset(stated.value - bias, stated.origin, bias)


def observe(name: str, offset: Offset, ledger: Ledger) -> None:
    ledger.observe(_GIVEN, f"{offset.value + offset.bias}\0{offset.origin}\0{name}")


def observe_values(name: str, stored: np.ndarray, offset: int, ledger: Ledger) -> None:
    if offset < _FAR_BELOW_ZERO:
        real = np.count_nonzero(stored)
        ledger.observe(_VALUES, name, int(real))
        ledger.observe(
            _NEGATIVE, name, int(real - np.count_nonzero(stored >= _FAR_BELOW_ZERO - offset))
        )


def notices(seen: Mapping[str, Counter[str]]) -> Iterator[str]:
    by_origin: dict[tuple[str, str], list[str]] = {}
    for key, count in sorted(seen.get(_GIVEN, Counter()).items()):
        value, origin, name = key.split("\0")
        by_origin.setdefault((value, origin), []).append(name or f"{count:,} of the patches")
    for (value, origin), names in by_origin.items():
        yield f"offset {value}, from {origin}: {first_few(names, limit=100)}"


def warnings(seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    values = seen.get(_VALUES, Counter())
    shares = {
        name: seen[_NEGATIVE][name] / count for name, count in sorted(values.items()) if count
    }
    if found := [f"{name} ({share:.0%})" for name, share in shares.items() if share > 0.05]:
        message = (
            f"many reflectances are negative, below -0.02, in {counted(len(found), 'scene')}: "
            f"{first_few(found)}. If the provider has taken the offset off already, pass --offset 0, or "
            "--offset SCENE=0."
        )
        yield DataWarning("negative_reflectance", message, len(found))


def _name_of(path: str) -> str:
    """With the folder above, where that has the date."""
    folder, name = f"/{path}".split("/")[-2:]
    return (
        name
        if re.search(r"20\d\d", name) or not re.search(r"20\d\d", folder)
        else f"{folder}/{name}"
    )


def _is_meant(text: str, path: str) -> bool:
    """With a slash, the text may have folders too."""
    return text in (path if "/" in text else _name_of(path))


def _stated(path: str, metadata: Sequence[Source]) -> Offset | None:
    texts = {source.file_name: source.text() for source in metadata}
    for name, text in texts.items():
        if _TAKEN_OFF.search(text):
            return Offset(0, name)
    stated = {int(n): name for name, text in texts.items() for n in _STATED_OFFSET.findall(text)}
    if len(stated) > 1:
        raise JobError(f"{path}: its bands have different offsets: {sorted(stated)}.")
    if stated:
        return Offset(*stated.popitem())
    baselines = [(float(n), name) for name, text in texts.items() for n in _BASELINE.findall(text)]
    baselines += [(int(n) / 100, "its name") for n in re.findall(r"_N(\d{4})_", path)[::-1]]
    for baseline, origin in baselines:
        if baseline < _PLACEHOLDER:
            has_offset = baseline >= sentinel2.BASELINE_WITH_OFFSET
            return Offset(
                sentinel2.BASELINE_OFFSET if has_offset else 0, f"the baseline in {origin}"
            )
    return None
