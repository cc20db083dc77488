"""A raster's values as the uint16 that is stored, by what the raster declares about itself."""

import datetime
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schemas import sentinel2
from schemas.errors import JobError, UsageError, counted, first_few
from schemas.sentinel2 import BASELINE_OFFSET, REFLECTANCE_SCALE, SATURATED
from schemas.warnings import DataWarning
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2.rasters import RasterError, import_rasterio

_STRIP_BYTES = 32 << 20


class Calibration(NamedTuple):
    """`value * factor + bias` is stored. `offset` is what the raster says to add to the product."""

    factor: float = 1.0
    bias: int = 0
    offset: int | None = None


def calibrations(raster: Any, indexes: Sequence[int], path: str) -> list[Calibration]:
    """For some bands, numbered from 1."""
    are_reflectances = raster.dtypes[0].startswith("float") and _has_fractions(raster, indexes)
    found = []
    for scale, offset in ((raster.scales[i - 1], raster.offsets[i - 1]) for i in indexes):
        if scale == 1 and not are_reflectances:
            found.append(Calibration(offset=round(offset) if offset else None))
            continue
        factor, shift = round(scale / REFLECTANCE_SCALE, 6), offset / REFLECTANCE_SCALE
        if not (factor > 0 and abs(shift) < 30_000 and abs(shift - round(shift)) < 0.01):
            raise RasterError(f"{path}: the scale {scale} and offset {offset} give no reflectance.")
        # Reflectances may be a little negative, and what is stored may not.
        bias = -BASELINE_OFFSET if are_reflectances else 0
        is_silent = (factor, bias, shift) == (1, 0, 0)  # GDAL's offset is 0 where none is set
        found.append(Calibration(factor, bias, None if is_silent else round(shift)))
    return found


def read_stored(
    raster: Any,
    bands: Sequence[tuple[int, Calibration]],
    window: Sequence[int],
    path: str,
    ledger: Ledger,
) -> np.ndarray:
    """uint16 [bands, y, x], with 0 for what is masked, no-data or saturated.

    Args:
        bands: Each one's number, from 1.
        window: Top, left, height and width.
    """
    top, left, height, width = window
    indexes = [index for index, _ in bands]
    flags = import_rasterio().enums.MaskFlags.per_dataset
    has_mask = flags in raster.mask_flag_enums[indexes[0] - 1]
    stored = np.empty((len(bands), height, width), np.uint16)
    # Strips end where the file's blocks do, so that no block is needed twice.
    block = raster.block_shapes[0][0]
    step = block * max(1, _STRIP_BYTES // (4 * len(bands) * width * block))
    for start in range(top - top % step, top + height, step):
        rows = (max(start, top), min(start + step, top + height))
        area = (rows, (left, left + width))
        is_hidden = raster.read_masks(indexes[0], window=area) == 0 if has_mask else False
        for plane, values, (index, calibration) in zip(
            stored, raster.read(indexes, window=area), bands
        ):
            if (nodata := raster.nodatavals[index - 1]) and not math.isnan(nodata):
                values[values == nodata] = 0
            if has_mask:
                values[is_hidden] = 0
            is_saturated = values == SATURATED
            ledger.note("saturated values, stored as no-data", int(np.count_nonzero(is_saturated)))
            values[is_saturated] = 0
            plane[rows[0] - top : rows[1] - top] = _to_stored_values(values, calibration, path)
    return stored


def _to_stored_values(values: np.ndarray, calibration: Calibration, path: str) -> np.ndarray:
    if values.dtype == np.uint16 and calibration[:2] == (1, 0):
        return values
    is_real = (values != 0) & ~np.isnan(values)
    exact = (
        np.where(is_real, values, 0).astype(np.float64) * calibration.factor
        + calibration.bias * is_real
    )
    stored = np.rint(exact)
    is_real &= np.abs(exact) >= 0.01  # the product's 0, with the offset taken off
    with np.errstate(invalid="ignore"):
        is_kept = (np.abs(exact - stored) < 0.01) & (stored >= is_real) & (stored < SATURATED)
    if not is_kept.all():
        raise RasterError(
            f"{path}: the value {values[~is_kept][0]} cannot be stored without loss. Values must "
            "be the product's whole numbers, or reflectances from -0.1 in steps of 0.0001."
        )
    return np.asarray(stored)


def _has_fractions(raster: Any, indexes: Sequence[int]) -> bool:
    """Going by the first block that has values."""
    for _, window in raster.block_windows(indexes[0]):
        values = raster.read(list(indexes), window=window, masked=True).compressed()
        if (values := values[np.isfinite(values) & (values != 0)]).size:
            return bool((values % 1).any())
    return False


# The offset of processing baseline 04.00: one rule for scenes, patches and tiles.


# ESA's XML, Earth Engine's properties and STAC items spell these alike enough.
_STATED_OFFSET = re.compile(r"(?:RADIO|BOA)_ADD_OFFSET(?: band_id=\"\d+\">|\w*\"\s*:\s*\"?)(-?\d+)")
_BASELINE = re.compile(r"processing_baseline\"?\s*[>:]\s*\"?N?(\d+\.?\d*)", re.IGNORECASE)
_ALREADY_SUBTRACTED = re.compile(r"boa_offset_applied\"\s*:\s*true|COPERNICUS/S2(_SR)?_HARMONIZED")
_FIRST_WITH_OFFSET = datetime.date(2022, 1, 25)
_PLACEHOLDER_BASELINE = 99  # BigEarthNet has N9999 in its names, which is no baseline
_FAR_BELOW_ZERO = -200  # dark water reaches a little below
_OFFSETS_USED, _VALUES, _NEGATIVE = "offsets", "values with an offset", "negative values"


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


def check_named_scenes_exist(given: Mapping[str, int], paths: Sequence[str]) -> None:
    for text in given:
        if not any(_selects_scene(text, path) for path in paths):
            names = first_few(map(_scene_name, paths))
            raise UsageError(f"--offset: no scene has {text!r} in its name: {names}")


def offset_of(
    path: str,
    date: datetime.date | None,
    given: Mapping[str, int],
    rasters: Iterable[Calibration],
    metadata: Sequence[Source] = (),
) -> Offset:
    """`path` is the scene's, and ends in its name."""
    name = _scene_name(path)
    declared = {(calibration.offset, calibration.bias) for calibration in rasters}
    if len(declared) > 1:
        raise JobError(f"{path}: its bands declare different scales or offsets.")
    [(own, bias)] = declared
    stated = _offset_from_metadata(path, metadata) if own is None else Offset(own, "the rasters")
    part = max((part for part in given if _selects_scene(part, path)), key=len, default=None)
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


def note_offset(name: str, offset: Offset, ledger: Ledger) -> None:
    ledger.observe(_OFFSETS_USED, f"{offset.value + offset.bias}\0{offset.origin}\0{name}")


def count_negative_values(name: str, stored: np.ndarray, offset: int, ledger: Ledger) -> None:
    if offset < _FAR_BELOW_ZERO:
        real = np.count_nonzero(stored)
        ledger.observe(_VALUES, name, int(real))
        ledger.observe(
            _NEGATIVE, name, int(real - np.count_nonzero(stored >= _FAR_BELOW_ZERO - offset))
        )


def notices(seen: Mapping[str, Counter[str]]) -> Iterator[str]:
    by_origin: dict[tuple[str, str], list[str]] = {}
    for key, count in sorted(seen.get(_OFFSETS_USED, Counter()).items()):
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


def _scene_name(path: str) -> str:
    """With the folder above, where that has the date."""
    folder, name = f"/{path}".split("/")[-2:]
    return (
        name
        if re.search(r"20\d\d", name) or not re.search(r"20\d\d", folder)
        else f"{folder}/{name}"
    )


def _selects_scene(text: str, path: str) -> bool:
    """With a slash, the text may have folders too."""
    return text in (path if "/" in text else _scene_name(path))


def _offset_from_metadata(path: str, metadata: Sequence[Source]) -> Offset | None:
    texts = {source.file_name: source.text() for source in metadata}
    for name, text in texts.items():
        if _ALREADY_SUBTRACTED.search(text):
            return Offset(0, name)
    stated = {int(n): name for name, text in texts.items() for n in _STATED_OFFSET.findall(text)}
    if len(stated) > 1:
        raise JobError(f"{path}: its bands have different offsets: {sorted(stated)}.")
    if stated:
        return Offset(*stated.popitem())
    baselines = [(float(n), name) for name, text in texts.items() for n in _BASELINE.findall(text)]
    baselines += [(int(n) / 100, "its name") for n in re.findall(r"_N(\d{4})_", path)[::-1]]
    for baseline, origin in baselines:
        if baseline < _PLACEHOLDER_BASELINE:
            has_offset = baseline >= sentinel2.BASELINE_WITH_OFFSET
            return Offset(
                sentinel2.BASELINE_OFFSET if has_offset else 0, f"the baseline in {origin}"
            )
    return None
