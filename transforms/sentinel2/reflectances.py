"""Converts a raster's values to stored values, and finds the offset that goes with them.

A record stores each pixel as a uint16, where 0 means no-data. The reader computes the reflectance
as `(stored + offset) * 0.0001`. The offset exists because ESA adds 1000 to every value from
processing baseline 04.00 on, and only some providers take that off again. Scenes, patches and tiles
all get their offset from `offset_of`.
"""

import datetime
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schemas.errors import JobError, UsageError, first_few
from schemas.sentinel2 import BASELINE_OFFSET, BASELINE_WITH_OFFSET, REFLECTANCE_SCALE, SATURATED
from schemas.warnings import DataWarning
from transforms.io.ledger import Ledger
from transforms.io.sources import Source
from transforms.sentinel2 import value_checks
from transforms.sentinel2.rasters import RasterError, import_rasterio

_STRIP_BYTES = 32 << 20  # A large window is read in strips of about this size.

# These patterns search metadata as plain text. ESA's XML, Earth Engine's properties and STAC items
# spell their keys so similarly that one pattern serves all three.
_STATED_OFFSET = re.compile(r"(?:RADIO|BOA)_ADD_OFFSET(?: band_id=\"\d+\">|\w*\"\s*:\s*\"?)(-?\d+)")
_BASELINE = re.compile(r"processing_baseline\"?\s*[>:]\s*\"?N?(\d+\.?\d*)", re.IGNORECASE)
# Any software may give its version under this key, so only the form of a baseline counts.
_VERSION = re.compile(r"\"processing:version\"\s*:\s*\"(0\d\.\d\d)\"")
_ALREADY_SUBTRACTED = re.compile(r"boa_offset_applied\"\s*:\s*true|COPERNICUS/S2(_SR)?_HARMONIZED")
_FIRST_WITH_OFFSET = datetime.date(2022, 1, 25)
_PLACEHOLDER_BASELINE = 99  # BigEarthNet has N9999 in its names, which is not a real baseline.
_MAX_REFLECTANCE = SATURATED * REFLECTANCE_SCALE

_WHOLE_NAME = "\0"  # A text of `--offset` that ends in this selects only a scene of that name.
_OFFSETS_USED = "offsets"  # The ledger counts the scenes' offsets under this name.
# These are the origins of an offset that is only assumed.
_NO_METADATA = "no metadata"
_NO_DATE = "no metadata and no date"


class Calibration(NamedTuple):
    """Says how one band's values become stored values, which are `value * factor + bias`.

    Attributes:
        factor: Converts the band's values to steps of 0.0001 in reflectance.
        bias: Is added if the raster's type has a sign, so that negative values can be stored.
        offset: The offset that the raster itself declares, in steps of 0.0001. It is None if the
            raster declares nothing.
        is_8_bit: Whether the raster has 8 bits for each value, and declares no scale.
        nodata: A no-data value that a STAC item states, besides the raster's own.
    """

    factor: float = 1.0
    bias: int = 0
    offset: int | None = None
    is_8_bit: bool = False
    nodata: float | None = None


def calibrations(
    raster: Any, indexes: Sequence[int], path: str, declarer: str = "the raster"
) -> list[Calibration]:
    """Returns the calibration of some bands, from their data type, scale and offset.

    Args:
        raster: An open rasterio dataset.
        indexes: The numbers of the bands, which count from 1.
        path: The raster's path, for error messages.
        declarer: Words for error messages that say where the scale and the offset come from.
    """
    dtype = np.dtype(raster.dtypes[0])
    are_reflectances = dtype.kind == "f" and _holds_reflectances(raster, indexes)
    bias = 0 if dtype.kind == "u" else -BASELINE_OFFSET
    found = []
    for scale, offset in ((raster.scales[i - 1], raster.offsets[i - 1]) for i in indexes):
        if scale == 1 and not are_reflectances:
            found.append(Calibration(1.0, bias, round(offset) or None, dtype.itemsize == 1))
            continue
        factor, shift = round(scale / REFLECTANCE_SCALE, 6), offset / REFLECTANCE_SCALE
        if not (factor > 0 and abs(shift) < 30_000 and abs(shift - round(shift)) < 0.01):
            raise RasterError(
                f"{path}: {declarer} declares the scale {scale} and the offset {offset}, which do "
                "not convert its values to reflectances. The offset is added after the scale, so "
                "the usual pair is 0.0001 and -0.1."
            )
        # GDAL reports the offset 0 where none is set, so the usual scale alone declares no offset.
        declares_nothing = (factor, shift) == (1, 0)
        found.append(Calibration(factor, bias, None if declares_nothing else round(shift)))
    return found


def read_stored(
    raster: Any,
    bands: Sequence[tuple[int, Calibration]],
    window: Sequence[int],
    path: str,
    ledger: Ledger,
) -> np.ndarray:
    """Reads a window of some bands, and returns the stored values as uint16 `[bands, y, x]`.

    A pixel that is masked, no-data or saturated becomes 0.

    Args:
        raster: An open rasterio dataset.
        bands: The number of each band, which counts from 1, and the band's calibration.
        window: The top, left, height and width of the window, in the raster's own pixels.
        path: The raster's path, for error messages.
        ledger: Receives the numbers of saturated, negative and rounded values.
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
            for nodata in filter(None, (raster.nodatavals[index - 1], calibration.nodata)):
                values[values == nodata] = 0
            if has_mask:
                values[is_hidden] = 0
            is_saturated = values == SATURATED
            ledger.note("saturated values, stored as no-data", int(np.count_nonzero(is_saturated)))
            values[is_saturated] = 0
            plane[rows[0] - top : rows[1] - top] = _to_stored(values, calibration, path, ledger)
    return stored


def _to_stored(
    values: np.ndarray, calibration: Calibration, path: str, ledger: Ledger
) -> np.ndarray:
    """Applies a calibration, and raises `RasterError` if a result does not fit a uint16.

    The median of an even number of values may end in .5. Such a result is rounded to the even
    number beside it, which leaves the mean unchanged. Any other fraction is refused.
    """
    factor, bias = calibration.factor, calibration.bias
    if values.dtype == np.uint16 and factor == 1 and bias == 0:
        return values
    has_data = (values != 0) & ~np.isnan(values)
    exact = np.where(has_data, values, 0).astype(np.float64) * factor + bias * has_data
    halves = np.rint(2 * exact) / 2
    stored = np.rint(halves)
    # A reflectance of -0.1 is the product's no-data value 0 after the offset was taken off.
    is_lowest = has_data & (stored == 0)
    ledger.note("values at a reflectance of -0.1, stored as no-data", int(is_lowest.sum()))
    has_data &= ~is_lowest
    with np.errstate(invalid="ignore"):
        fits = (np.abs(exact - halves) < 0.01) & (stored >= 0) & (stored < SATURATED)
    if not fits.all():
        raise RasterError(
            f"{path}: the value {values[~fits][0]} cannot be stored without loss. Values must be "
            "whole numbers from -1000, or reflectances from -0.1 in steps of 0.0001. Only the half "
            "steps of a median are rounded. Round other values first, or declare this value as "
            "the raster's no-data value if it marks missing pixels."
        )
    ledger.note("values that ended in .5 and were rounded", int(np.count_nonzero(stored != halves)))
    negative = int(np.count_nonzero(has_data & (values < 0)))
    ledger.note("values below zero, kept with the help of the offset", negative)
    return np.asarray(stored)


def _holds_reflectances(raster: Any, indexes: Sequence[int]) -> bool:
    """Returns whether a raster of floats holds reflectances, and not the product's numbers.

    The first block that has any data decides. Reflectances are small, and have fractions.
    """
    for _, window in raster.block_windows(indexes[0]):
        values = raster.read(list(indexes), window=window, masked=True).compressed()
        if (values := values[np.isfinite(values) & (values != 0)]).size:
            # A median of the product's numbers has halves, and is small too in a dark band.
            limit = _MAX_REFLECTANCE if (values % 0.5).any() else 0.5
            return bool((values % 1).any() and np.median(values) <= limit)
    return False


def shifted(stored: np.ndarray, by: int, name: str) -> np.ndarray:
    """Adds `by` to the stored values that have data, so that the scene can use a lower offset."""
    if not by:
        return stored
    if int(stored.max()) + by >= SATURATED:
        raise RasterError(f"{name}: its values do not fit the offset of its other bands or parts.")
    return np.where(stored > 0, stored + np.uint16(by), stored)


def drop_unneeded_bias(
    images: Collection[np.ndarray], offset: int, rasters: Collection[Calibration]
) -> int:
    """Takes the bias off one observation's images in place, unless some value needs it.

    The product's own numbers are thus stored unchanged, whatever the type of their raster.

    Args:
        images: The stored values of the observation, as uint16.
        offset: The offset that goes with those values.
        rasters: The calibrations of the observation's bands.

    Returns:
        The offset that goes with the values afterwards.
    """
    bias = max((own.bias for own in rasters if own.factor == 1), default=0)
    if not bias or any(((image > 0) & (image <= bias)).any() for image in images):
        return offset
    for image in images:
        image[image > 0] -= bias
    return offset + bias


class Offset(NamedTuple):
    """The number that the reader adds to a scene's stored values before it scales them.

    Attributes:
        value: The whole offset, such as -1000.
        origin: Where the offset was found, in words for the summary.
        bias: The largest `Calibration.bias` of the bands, which `value` takes off again. The
            product's own offset is therefore `value + bias`.
    """

    value: int
    origin: str
    bias: int = 0


def parse_offsets(texts: Sequence[str]) -> dict[str, int]:
    """Parses `--offset`, and returns each offset by the text that selects its scenes.

    `["-1000", "20200604=0"]` gives `{"": -1000, "20200604": 0}`. The empty text selects all scenes.
    """
    offsets = {}
    for text in texts:
        part, _, number = text.rpartition("=")
        if not re.fullmatch(r"[+-]?\d{1,4}", number):
            raise ValueError(f"--offset: {text!r} is not N or SCENE=N, such as -1000")
        # Products only ever add to their values, so both 1000 and -1000 can only mean -1000.
        offsets[part] = -abs(int(number))
    return offsets


def check_named_scenes_exist(given: Mapping[str, int], paths: Sequence[str]) -> None:
    """Raises `UsageError` if an `--offset SCENE=N` selects none of the scenes at `paths`."""
    for text in given:
        if not any(_selects_scene(text, path) for path in paths):
            names = first_few(map(_scene_name, paths))
            raise UsageError(
                f"--offset: no scene has {text!r} in its name. The scenes are: {names}"
            )


def with_whole_names(given: Mapping[str, int], paths: Sequence[str]) -> dict[str, int]:
    """Narrows each text that is a scene's whole name to that scene, so `s_1` spares `s_10`."""
    return {
        text + _WHOLE_NAME if any(_is_named(text, path) for path in paths) else text: value
        for text, value in given.items()
    }


def offset_of(
    path: str,
    date: datetime.date | None,
    given: Mapping[str, int],
    rasters: Sequence[Calibration],
    metadata: Sequence[Source] = (),
    bands: Sequence[str] = (),
    stated: Offset | None = None,
) -> Offset:
    """Returns a scene's offset, from `--offset`, or else its rasters, or else its metadata.

    Args:
        path: The scene's path, which ends in the scene's name.
        date: The date of the acquisition, if it is known.
        given: The result of `parse_offsets`. The scene's whole name counts, or else the longest
            text that selects the scene.
        rasters: The calibrations of the scene's spectral bands.
        metadata: The scene's XML and JSON files.
        bands: The names that go with `rasters`, for error messages.
        stated: The offset that a STAC item states for other copies of the scene's files.

    Raises:
        JobError: The bands disagree, or nothing gives the offset of a scene that is recent enough
            to have been processed with baseline 04.00 from the start.
    """
    declared = {calibration.offset for calibration in rasters}
    bias = max(calibration.bias for calibration in rasters)
    found = _offset_from_metadata(path, metadata, stated) if None in declared else None
    # A band that declares nothing has the metadata's offset, which must be that of the others.
    offsets = {found.value if own is None and found else own for own in declared}
    if len(offsets) > 1:
        raise JobError(
            f"{path}: its bands declare different scales or offsets. "
            f"{_offsets_by_band(rasters, bands, found)}. Correct the files or their STAC item, or "
            "choose bands that agree."
        )
    if (raster_offset := offsets.pop()) is not None and found is None:
        found = Offset(raster_offset, "the rasters")

    if selecting := [text for text in given if _selects_scene(text, path)]:
        value = given[max(selecting, key=lambda text: (_is_named(text, path), len(text)))]
        origin = "--offset"
        if found is not None and found.value != value:
            origin += f", which overrules {found.origin}"
        found = Offset(value, origin)

    if found is None:
        if date and date >= _FIRST_WITH_OFFSET:
            raise JobError(
                f"{path} has no metadata that says whether its values carry the +1000 of "
                "processing baseline 04.00, which shifts reflectance by 0.1. Pass --offset -1000 "
                "if they do, or --offset 0 if they do not. To set the offset of this scene alone, "
                f"pass --offset {_scene_name(path)}=N."
            )
        found = Offset(0, _NO_METADATA if date else _NO_DATE)
    return Offset(found.value - bias, found.origin, bias)


def _offsets_by_band(
    rasters: Sequence[Calibration], bands: Sequence[str], fallback: Offset | None
) -> str:
    """Returns a sentence that says which bands have which offset."""
    missing = f"{fallback.value} (from {fallback.origin})" if fallback else "not declared"
    names = bands or [f"band {number}" for number in range(1, len(rasters) + 1)]
    groups: dict[str, list[str]] = {}
    for name, own in zip(names, rasters, strict=True):
        groups.setdefault(missing if own.offset is None else str(own.offset), []).append(name)
    parts = (f"{offset} for {' '.join(own)}" for offset, own in groups.items())
    return f"In steps of 0.0001, the offset is {', and '.join(parts)}"


def note_offset(name: str, offset: Offset, ledger: Ledger) -> None:
    """Records which offset a scene got, for `notices`. Patches pass an empty name."""
    ledger.observe(_OFFSETS_USED, f"{offset.value + offset.bias}\0{offset.origin}\0{name}")


def notices(seen: Mapping[str, Counter[str]]) -> Iterator[str]:
    """Yields the lines of the summary that say which scenes got which offset, and from where."""
    by_origin: dict[tuple[str, str], list[str]] = {}
    for key, count in sorted(seen.get(_OFFSETS_USED, Counter()).items()):
        value, origin, name = key.split("\0")
        by_origin.setdefault((value, origin), []).append(name or f"{count:,} of the patches")
    for (value, origin), names in by_origin.items():
        yield f"offset {value}, from {origin}: {first_few(names, limit=100)}"


def warnings(seen: Mapping[str, Counter[str]]) -> Iterator[DataWarning]:
    """Yields the warnings about the values, and a warning if some offsets were only assumed."""
    yield from value_checks.warnings(seen)
    assumed: Counter[str] = Counter()
    for key, count in sorted(seen.get(_OFFSETS_USED, Counter()).items()):
        _, origin, name = key.split("\0")
        # Patches without a date, such as EuroSAT's, are not loose bands of some product.
        if origin == _NO_DATE and value_checks.is_too_dark_for_offset(value_checks.PATCHES, seen):
            continue
        if origin.startswith(_NO_METADATA):
            assumed[name or f"{count:,} of the patches"] = 1 if name else count
    if assumed:
        message = (
            f"no metadata gives the offset of {first_few(list(assumed))}, so the job assumed 0. "
            "ESA has reprocessed the years before 2022 with 1000 added to every value, which "
            "shifts reflectance by 0.1. Pass --offset -1000 if the values have the 1000 added, or "
            "--offset 0 if they do not."
        )
        yield DataWarning("assumed_offset", message, assumed.total())


def _scene_name(path: str) -> str:
    """Returns the last name in a path, and its folder too if only the folder has a year in it."""
    folder, name = f"/{path}".split("/")[-2:]
    if re.search(r"20\d\d", folder) and not re.search(r"20\d\d", name):
        return f"{folder}/{name}"
    return name


def _is_named(text: str, path: str) -> bool:
    """Returns whether `text` is the scene's whole name, with or without folders before it."""
    return f"/{path}".endswith(f"/{text.removesuffix(_WHOLE_NAME)}")


def _selects_scene(text: str, path: str) -> bool:
    """Returns whether `text` is in the scene's name or, if `text` has a slash, in its path."""
    if text.endswith(_WHOLE_NAME):
        return _is_named(text, path)
    return text in (path if "/" in text else _scene_name(path))


def _offset_from_metadata(
    path: str, metadata: Sequence[Source], of_item: Offset | None
) -> Offset | None:
    """Returns the offset that the metadata or the product's name implies, or None if neither does.

    A statement that the offset was taken off counts first, then a STAC item's offset, then any
    other stated offset, and then the processing baseline.
    """
    texts = {source.file_name: source.text() for source in metadata}
    for name, text in texts.items():
        if _ALREADY_SUBTRACTED.search(text):
            return Offset(0, name)
    if of_item:
        return of_item
    stated = {int(n): name for name, text in texts.items() for n in _STATED_OFFSET.findall(text)}
    if len(stated) > 1:
        raise JobError(f"{path}: its bands have different offsets: {sorted(stated)}.")
    if stated:
        return Offset(*stated.popitem())
    baselines = [
        (float(n), name)
        for pattern in (_BASELINE, _VERSION)
        for name, text in texts.items()
        for n in pattern.findall(text)
    ]
    baselines += [(int(n) / 100, "its name") for n in re.findall(r"_N(\d{4})_", path)[::-1]]
    for baseline, origin in baselines:
        if baseline < _PLACEHOLDER_BASELINE:
            has_offset = baseline >= BASELINE_WITH_OFFSET
            return Offset(BASELINE_OFFSET if has_offset else 0, f"the baseline in {origin}")
    return None
