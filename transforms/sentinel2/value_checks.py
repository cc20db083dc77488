"""Warns of values that cannot be reflectances, or that contradict their offset or band names.

Decoding counts each scene's values with `count_values`, and `warnings` judges the sums. All limits
are in steps of 0.0001 in reflectance, and leave room for dark water, snow and cloud.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import SupportsInt

import numpy as np

from schemas.errors import counted, first_few
from schemas.sentinel2 import BASELINE_OFFSET, REFLECTANCE_SCALE
from schemas.warnings import DataWarning
from transforms.io.ledger import Ledger

PATCHES = "the patches"  # All patches are counted under this name, so that the ledger stays small.

_FAR_BELOW_ZERO = -200  # Dark water is slightly negative, but not below this.
_MAX_NEGATIVE_SHARE = 0.05
_FAR_ABOVE_ONE = 20_000  # Snow on a sunny slope and the tops of clouds rarely exceed this.
_MAX_BRIGHT_SHARE = 0.2
_WHITE = 255  # This is the brightest value of an 8-bit picture.

# Each row has two bands, a ratio and a floor. If the second band's mean is above the floor, the
# first band's mean is at least that ratio of it, on any ground and at either processing level.
_BAND_RATIOS = (
    ("B9", "B10", 0.5, 30),  # Water vapour absorbs far more light in B10 than in B9.
    ("B9", "B8", 0.03, 1000),  # Even humid air lets about a tenth of the light in B9 through.
    ("B8A", "B8", 0.5, 1000),  # The wavelengths of B8A lie within those of B8.
    ("B8", "B8A", 0.5, 1000),
    ("B2", "B1", 0.1, 500),
    ("B11", "B12", 0.2, 500),
)

# The ledger keeps these counts for each scene.
_NEGATIVE = "negative values"
_WITH_OFFSET = "values that have an offset"
_BRIGHT = "values far above one"
_EIGHT_BIT = "values of 8-bit rasters"
_AT_WHITE = "values of 255"
_ABOVE_WHITE = "values above 255"
# The ledger keeps these counts for each band of each scene.
_COUNT = "values of a band"
_SUM = "sum of a band"

_IF_SUBTRACTED_TWICE = (
    "If the provider has taken the offset off already, pass --offset 0, or --offset SCENE=0."
)
_IF_NEGATIVE_IN_FILE = (
    "Where the offset is 0, the files themselves hold these values. Check whether 1000 was taken "
    "off them once too often, or whether a negative value stands for no-data."
)

_Seen = Mapping[str, Counter[str]]


def count_values(
    name: str, band: str, stored: np.ndarray, offset: int, bias: int, is_8_bit: bool, ledger: Ledger
) -> None:
    """Counts some values of one band for `warnings`.

    Args:
        name: The name of the scene.
        band: The name of the band, or of the image if its bands have no names.
        stored: The stored values as uint16, where 0 is no-data.
        offset: What the reader adds to the stored values.
        bias: What was added to the raster's own values to store them.
        is_8_bit: Whether the raster has 8 bits for each value, and declares no scale.
        ledger: Receives the counts.
    """
    count = int(np.count_nonzero(stored))
    if not count:
        return
    ledger.observe(_COUNT, f"{name}\0{band}", count)
    ledger.observe(_SUM, f"{name}\0{band}", int(stored.sum(dtype=np.uint64)) + offset * count)
    plausible = np.count_nonzero(stored >= max(1, _FAR_BELOW_ZERO - offset))
    counts: dict[str, SupportsInt] = {
        _NEGATIVE: count - plausible,
        _WITH_OFFSET: count if offset + bias else 0,
        _BRIGHT: np.count_nonzero(stored > _FAR_ABOVE_ONE - offset),
        _EIGHT_BIT: count * is_8_bit,
        _AT_WHITE: np.count_nonzero(stored == _WHITE + bias),
        _ABOVE_WHITE: np.count_nonzero(stored > _WHITE + bias),
    }
    for kind, found in counts.items():
        ledger.observe(kind, name, int(found))


def warnings(seen: _Seen) -> Iterator[DataWarning]:
    """Yields the warnings about the values that `count_values` has counted."""
    totals: Counter[str] = Counter()
    for key, count in seen.get(_COUNT, Counter()).items():
        totals[key.partition("\0")[0]] += count
    impossible, negative, misnamed = [], [], []
    remedies = set()
    # A scene gets only the first warning that applies, since one fault causes the later ones.
    for name, means in sorted(_band_means(seen).items()):
        bright, below = seen[_BRIGHT][name] / totals[name], seen[_NEGATIVE][name] / totals[name]
        if seen[_EIGHT_BIT][name]:
            impossible.append(f"{name} (8-bit values)")
        elif seen[_AT_WHITE][name] and not seen[_ABOVE_WHITE][name] and "B2" in means:
            impossible.append(f"{name} (the values end at {_WHITE})")
        elif bright > _MAX_BRIGHT_SHARE:
            impossible.append(f"{name} ({bright:.0%} are above 2)")
        elif below > _MAX_NEGATIVE_SHARE:
            negative.append(f"{name} ({below:.0%})")
            remedies.add(_IF_SUBTRACTED_TWICE if seen[_WITH_OFFSET][name] else _IF_NEGATIVE_IN_FILE)
        elif contradiction := _contradiction(means):
            misnamed.append(f"{name} ({contradiction})")

    if impossible:
        message = (
            f"the values cannot be reflectances in {_listed(impossible)}. They may be a picture "
            "that was stretched for display. Use the product's own bands, in which 10000 stands "
            "for a reflectance of 1."
        )
        yield DataWarning("not_reflectance", message, len(impossible))
    if negative:
        message = (
            f"many reflectances are negative, below -0.02, in {_listed(negative)}. "
            + " ".join(sorted(remedies))
        )
        yield DataWarning("negative_reflectance", message, len(negative))
    if misnamed:
        message = (
            f"the values contradict the bands' names in {_listed(misnamed)}. If each band has a "
            "file of its own, check the files' names, or the eo:bands of the STAC item. If one "
            "file has all the bands, check their names in it, or --band-order. EuroSAT's order is "
            "B1 B2 B3 B4 B5 B6 B7 B8 B9 B10 B11 B12 B8A."
        )
        yield DataWarning("band_order", message, len(misnamed))


def is_too_dark_for_offset(name: str, seen: _Seen) -> bool:
    """Returns whether taking 1000 off a scene's values would leave a band far below zero."""
    means = _band_means(seen).get(name, {})
    return any(mean + BASELINE_OFFSET < _FAR_BELOW_ZERO for mean in means.values())


def _band_means(seen: _Seen) -> dict[str, dict[str, float]]:
    """Returns the mean of each band that has data, by scene and then by band."""
    means: dict[str, dict[str, float]] = {}
    for key, count in seen.get(_COUNT, Counter()).items():
        name, band = key.split("\0")
        means.setdefault(name, {})[band] = seen[_SUM][key] / count
    return means


def _contradiction(means: Mapping[str, float]) -> str | None:
    """Describes the first two bands whose means cannot both be right, if there are such bands."""
    for dark, bright, ratio, floor in _BAND_RATIOS:
        if means.get(bright, 0) > floor and 0 <= means.get(dark, -1) < ratio * means[bright]:
            return (
                f"{dark} has a mean of {means[dark] * REFLECTANCE_SCALE:.3f}, and {bright} of "
                f"{means[bright] * REFLECTANCE_SCALE:.3f}"
            )
    return None


def _listed(scenes: list[str]) -> str:
    """Returns the number of scenes and the first few of them, or the entry for all the patches."""
    if scenes[0].startswith(PATCHES):
        return scenes[0]
    return f"{counted(len(scenes), 'scene')}: {first_few(scenes)}"
