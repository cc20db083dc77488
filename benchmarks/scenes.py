"""Seeded Sentinel-2 scenes in tiled JPEG 2000, as ESA's products are."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import rasterio

from schemas.sentinel2 import FACTORS


def write_scenes(
    folder: Path, dates: int, side: int, block: int = 1024, bands: Iterable[str] = FACTORS
) -> None:
    """Every date has the same files, since encoding takes longer than the job."""
    random, first = np.random.default_rng(0), folder / "20200101"
    first.mkdir(parents=True)
    for band in bands:
        factor = FACTORS[band]
        size, own_block = side // factor, max(32, block * {1: 16, 2: 10, 6: 3}[factor] // 16)
        with rasterio.open(
            first / f"{band}.jp2",
            "w",
            driver="JP2OpenJPEG",
            width=size,
            height=size,
            count=1,
            dtype="uint16",
            crs="EPSG:32632",
            transform=rasterio.Affine(10 * factor, 0, 600_000, 0, -10 * factor, 5_400_000),
            blockxsize=own_block,
            blockysize=own_block,
            reversible="YES",
            quality=100,
        ) as raster:
            raster.write(random.normal(1500, 60, (1, size, size)).astype(np.uint16))
    for month in range(2, dates + 1):
        shutil.copytree(first, folder / f"2020{month:02}01")
