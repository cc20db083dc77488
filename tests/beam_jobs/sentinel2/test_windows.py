"""Each pixel is fetched and decoded about once."""

import math
import threading

import fsspec
import numpy as np
import pytest
import rasterio

from beam_jobs import JobError, Sentinel2
from benchmarks.scenes import write_scenes
from shardmill.storage.objects import ObjectStore
from tests.inputs import write_raster, write_scene
from tests.outputs import decoded, shard_hashes
from transforms.sentinel2.scenes import cutting, observations


def test_twelve_dates_of_tiled_jpeg_2000_are_read_about_once(tmp_path, monkeypatch):
    """Blocks have a quarter of a real product's side, and the memory is in proportion."""
    write_scenes(tmp_path, dates=12, side=1368, block=256, bands=["B2", "B5"])
    fsspec.filesystem("memory").put(f"{tmp_path}/", "/scenes", recursive=True)
    monkeypatch.setattr(cutting, "BLOCK_BYTES", cutting.BLOCK_BYTES // 4**2)
    fetched, pixels = [], []
    read, read_stored = ObjectStore.read, observations.read_stored

    def fetch(store, path, start, stop):
        data = read(store, path, start, stop)
        fetched.append(len(data))
        return data

    def decode(raster, bands, window, *others):
        top, left, height, width = window
        sides = [
            min(math.ceil((start + size) / block) * block, whole) - start // block * block
            for start, size, block, whole in zip(
                (top, left), (height, width), raster.block_shapes[0], raster.shape
            )
        ]
        pixels.append(math.prod(sides))
        return read_stored(raster, bands, window, *others)

    monkeypatch.setattr(ObjectStore, "read", fetch)
    monkeypatch.setattr(observations, "read_stored", decode)
    result = decoded(Sentinel2, "memory://scenes", tile_size=24, bands=["B2", "B5"])
    assert len(result.plan.sources) > 3 and result.counts == {"train": 57**2}
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.jp2"))
    assert size <= sum(fetched) <= 1.5 * size
    assert 1 <= sum(pixels) / (12 * (1368**2 + 684**2)) <= 1.5


def test_idle_workers_read_a_lone_windows_files_to_the_same_bytes(tmp_path, monkeypatch):
    """Each date has two parts, of which the second fills the first's lower half of B02."""
    for day in range(1, 4):
        first, second = (
            tmp_path / f"in/S2A_MSIL1C_2020010{day}T100031_N0208_R122_T32TQM_2020010{day}T1{n}0000"
            for n in (1, 2)
        )
        write_scene(first, day)
        write_scene(second, 10 + day)
        pixels = np.full((48, 48), 2000 + day)
        pixels[24:], pixels[9, :day] = 0, 65535
        write_raster(first / "T32_B02.tif", pixels, (500000, 10, 0, 5000000, 0, -10))
    alone = Sentinel2(input=tmp_path / "in", output=tmp_path / "1", workers=1).run()
    read_stored, together, threads = observations.read_stored, threading.Barrier(3), set()

    def meeting(*arguments):
        if threading.get_ident() not in threads:
            threads.add(threading.get_ident())
            together.wait(60)
        return read_stored(*arguments)

    monkeypatch.setattr(observations, "read_stored", meeting)
    helped = Sentinel2(input=tmp_path / "in", output=tmp_path / "3", workers=3).run()
    assert len(threads) == 3 and shard_hashes(tmp_path / "3") == shard_hashes(tmp_path / "1")
    assert helped.notes == alone.notes and helped.notes["saturated values, stored as no-data"] == 6


def test_a_small_file_that_claims_to_be_huge_is_refused(tmp_path):
    (tmp_path / "20200101").mkdir()
    sparse = {"tiled": True, "blockxsize": 8192, "blockysize": 8192, "sparse_ok": True}
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    shape = {"width": 1_200_000, "height": 1_200_000, "count": 1, "dtype": "uint16"}
    rasterio.open(tmp_path / "20200101/B02.tif", "w", **shape, **sparse, **place).close()
    with pytest.raises(JobError, match="B02.tif: .* over the limit of 65,536 px"):
        decoded(Sentinel2, tmp_path, bands=["B2"])
