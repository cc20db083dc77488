"""A raster's values as the uint16 that is stored, by what the raster declares about itself."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from schemas.sentinel2 import BASELINE_OFFSET, REFLECTANCE_SCALE, SATURATED
from transforms.io.ledger import Ledger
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
        for plane, values, (index, how) in zip(stored, raster.read(indexes, window=area), bands):
            if (nodata := raster.nodatavals[index - 1]) and not math.isnan(nodata):
                values[values == nodata] = 0
            if has_mask:
                values[is_hidden] = 0
            is_saturated = values == SATURATED
            ledger.note("saturated values, stored as no-data", int(np.count_nonzero(is_saturated)))
            values[is_saturated] = 0
            plane[rows[0] - top : rows[1] - top] = _converted(values, how, path)
    return stored


def _converted(values: np.ndarray, how: Calibration, path: str) -> np.ndarray:
    if values.dtype == np.uint16 and how[:2] == (1, 0):
        return values
    is_real = (values != 0) & ~np.isnan(values)
    exact = np.where(is_real, values, 0).astype(np.float64) * how.factor + how.bias * is_real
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
