"""Each input format, with a disk that fails at each of its reads in turn. No pipeline runs."""

import contextlib
import errno
import functools
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyogrio
import pytest
import shapely

from beam_jobs import Audio, BadRecord, Feature, FileJob, Har, Schema, Sentinel2, Yt8m
from shardmill import storage
from shardmill.storage import local
from tests import inputs
from tests.outputs import parts_of
from tests.transforms.audio.test_clips import FORMATS, encoded
from transforms.decode.unit_staging import stage_unit
from transforms.elements import decoding
from transforms.io import read_failures
from transforms.io.sources import Source
from transforms.io.units import into_units
from transforms.sentinel2 import polygons
from transforms.sentinel2.rasters import RasterError, open_raster
from transforms.staging.folder import Staging

# An exception that escapes into a C library is printed with its traceback.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

TERMS = (500000, 10, 0, 5000000, 0, -10)
LINES = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n)) for n in range(2)}


class Disk:
    """Counts each opening and each read of the files in `folder`, and fails one of them once."""

    def __init__(self, folder):
        self.folder = folder
        self.count, self.failing, self.failed_path = 0, None, None

    def step(self, path):
        self.count += 1
        if self.count == self.failing:
            self.failed_path = path
            raise OSError(errno.EIO, "Input/output error")

    def open(self, path, mode, **options):
        if not path.startswith(str(self.folder)):
            return open(path, mode, **options)
        self.step(path)
        return io.BufferedReader(FailingFile(path, self))

    def check_each_read(self, work):
        """Fails each step of `work` in turn. Returns what `work` gives when nothing fails."""
        self.count, self.failing = 0, None
        result, total = work(), self.count
        assert total >= 2
        for self.failing in range(1, total + 1):
            self.count = 0
            with pytest.raises(OSError, match="Input/output error") as caught:
                work()
            told = storage.io_error_behind(caught.value)
            assert (told.errno, told.filename) == (errno.EIO, self.failed_path)
        self.failing = None
        return result


class FailingFile(io.FileIO):
    def __init__(self, path, disk):
        super().__init__(path)
        self.disk = disk

    def readinto(self, buffer):
        self.disk.step(self.name)
        return super().readinto(buffer)

    def read(self, size=-1):
        self.disk.step(self.name)
        return super().read(size)

    def readall(self):
        return self.read()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    disk = Disk(tmp_path / "in")
    disk.folder.mkdir()
    monkeypatch.setattr(local, "open", disk.open, raising=False)
    return disk


def staged(job, folder):
    """Plans and stages as a job does, and returns the count of records. It allows bad records."""
    polygons._load.cache_clear()
    storage.delete_tree(str(folder))
    plan, staging = job.final_plan(), Staging(str(folder))
    count = 0
    for part in (part for unit in into_units(plan.sources, "") for part in parts_of(unit, job)):
        try:
            tally = stage_unit(
                part, job.final_batches, plan.schema, staging, seed=0, max_rejects=1e9
            )
        except OSError:
            assert not storage.exists(staging.unit_commit(part.id))
            raise
        assert not tally.failures and not tally.rejected
        for split in tally.splits.values():
            count += sum(chunk.num_records for chunk in split.chunks)
    return count


def read_as_records(job):
    """Plans and decodes as `ReadRecords` does, and returns the count of records."""
    polygons._load.cache_clear()
    plan = job.final_plan()
    context = decoding._Context(job, plan.schema, True)
    count = 0
    for unit in into_units(plan.sources, ""):
        for _, part in decoding._keyed_parts(unit, context):
            for output in decoding._decode_unit(part, context):
                assert getattr(output, "tag", None) != decoding.REJECTED
                count += isinstance(output, tuple)
    return count


@pytest.fixture(params=["job", "ReadRecords"])
def sweep(request, disk, tmp_path):
    def sweep(job_class, **options):
        job = job_class(input=disk.folder, output=tmp_path / "out", **options)
        if request.param == "job":
            return disk.check_each_read(lambda: staged(job, tmp_path / "staging"))
        return disk.check_each_read(lambda: read_as_records(job))

    return sweep


@pytest.mark.parametrize("format", [*FORMATS, "24-bit"])
def test_audio(disk, sweep, format):
    if format == "24-bit":
        data = inputs.clip(inputs.tone(500, 2), subtype="PCM_24")
    else:
        data = encoded(format, seconds=1.9)
    inputs.write_files(disk.folder, {"train/tone/a.wav": data})
    assert sweep(Audio, windows=True, duration=1) == 2


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tfrecords(disk, sweep, compression):
    videos = [inputs.video(f"v{n}", 200, n) for n in range(6)]
    inputs.write_records(disk.folder / "train0.tfrecord", videos, compression)
    assert sweep(Yt8m) == 6 * 3  # three views of each video


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_tars(disk, sweep, mode):
    inputs.write_tar(disk.folder / "a.tar", LINES, mode)
    assert sweep(Har) == 2


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
@pytest.mark.parametrize("program", [b"", b"a program that unpacks it"], ids=["plain", "program"])
def test_zips(disk, sweep, method, program):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        for name, line in LINES.items():
            archive.writestr(name, line)
    (disk.folder / "a.zip").write_bytes(program + file.getvalue())
    assert sweep(Har) == 2


def test_text_and_tables(disk, sweep):
    table = "file_name,group\n0.csv,a\n1.csv,b\n"
    two_lines = {"train/1.csv": "A title\n" + 2 * LINES["train/1.csv"]}
    inputs.write_files(disk.folder, LINES | two_lines | {"table.txt": table})
    assert sweep(Har, metadata=str(disk.folder / "table.txt")) == 3


def test_mtlcc_tiles(disk, sweep):
    tiles = {n: inputs.tile_arrays(n, nobs=2, size=6, real=2) for n in range(2)}
    inputs.write_mtlcc(disk.folder, {"2016": (2, tiles)}, train=[0, 1], size=6)
    assert sweep(Sentinel2) == 2


def write_band(path, **profile):
    pixels = np.random.default_rng(0).integers(1200, 9000, (96, 96))
    return inputs.write_raster(path, pixels, TERMS, **profile)


@pytest.mark.parametrize("ending", ["tif", "jp2"])
def test_patches(disk, sweep, ending):
    lossless = {"driver": "JP2OpenJPEG", "reversible": "YES", "quality": 100}
    for name in "ab":
        write_band(disk.folder / f"forest/{name}.{ending}", **lossless if ending == "jp2" else {})
    assert sweep(Sentinel2, patches=True, bands="B02", band_order="B02", offset=0) == 2


@pytest.mark.parametrize("ending", ["tif", "geojson", "gpkg", "shp"])
def test_scenes_and_their_labels(disk, sweep, ending):
    write_band(disk.folder / "20200601/B02.tif")
    path = disk.folder.with_name("in-labels") / f"labels.{ending}"
    path.parent.mkdir()
    if ending == "tif":
        inputs.write_raster(path, np.ones((96, 96)), TERMS)
        options = {"label_raster": path}
    else:
        shapes = shapely.to_wkb([shapely.box(500000, 4999000, 501000, 5000000)])
        about = {"geometry_type": "Polygon", "crs": "EPSG:32632"}
        pyogrio.raw.write(str(path), shapes, [np.array([1])], ["crop"], **about)
        options = {"label_polygons": path, "label_field": "crop"}
    assert sweep(Sentinel2, bands="B02", tile_size=48, offset=0, **options) == 4


def test_a_sidecar_of_a_raster_is_applied_or_fails(disk):
    path = write_band(disk.folder / "a.tif")
    band = '<PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand>'
    (disk.folder / "a.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")

    def no_data_value():
        with open_raster(str(path)) as raster:
            return raster.nodata

    assert disk.check_each_read(no_data_value) == 7


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_a_world_file_places_a_raster(tmp_path):
    path = write_band(tmp_path / "a.tif", transform=None)
    (tmp_path / "a.tfw").write_text("10\n0\n0\n-10\n500005\n4999995\n")
    with open_raster(str(path)) as raster:
        assert raster.transform.to_gdal() == TERMS


def test_a_damaged_raster_is_no_failure_to_read(tmp_path):
    (tmp_path / "a.tif").write_text("no raster")
    message = "not a readable raster: 'a.tif' not recognized"
    with pytest.raises(RasterError, match=message), open_raster(str(tmp_path / "a.tif")):
        pass


class OwnJob(FileJob):
    name = "own"

    def schema(self):
        return Schema.of([Feature("x")])

    def blocks(self, source):
        with source.open() as file:
            while block := file.read(10_000):
                yield {"x": len(block)}


class Swallowing(OwnJob):
    def records(self, source):
        with contextlib.suppress(Exception):
            yield from self.blocks(source)


class Rejecting(OwnJob):
    def records(self, source):
        try:
            yield from self.blocks(source)
        except OSError as error:
            raise BadRecord("unreadable") from error


class RejectingWhole(OwnJob):
    def records(self, source):
        try:
            yield from [{"x": len(source.read())}] * 3
        except OSError:
            yield BadRecord("unreadable")


class SwallowingInAThread(Swallowing):
    def records(self, source):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(list, super().records(source)).result()


@pytest.mark.parametrize("job", [Swallowing, Rejecting, RejectingWhole, SwallowingInAThread])
def test_a_job_that_catches_the_failure(disk, sweep, job):
    (disk.folder / "a.bin").write_bytes(bytes(30_000))
    assert sweep(job) == 3


def test_a_failure_is_not_blamed_on_another_threads_unit(tmp_path):
    def read_missing_file():
        with read_failures.checked(), contextlib.suppress(OSError):
            Source("a", str(tmp_path / "a"), 1).read()

    with read_failures.checked(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(read_missing_file).exception(), FileNotFoundError)


def test_a_seek_to_an_impossible_position_is_no_failure_to_read(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    with read_failures.checked(), Source("a", str(tmp_path / "a"), 3).open() as file:
        with pytest.raises(OSError, match="Invalid argument"):
            file.seek(-22, io.SEEK_END)
        assert file.read() == b"abc"


def test_a_file_that_cannot_be_examined_is_not_taken_for_absent(tmp_path):
    def failing_stat(path):
        raise OSError(errno.EIO, "Input/output error", path)

    exists = functools.partial(storage.exists, str(tmp_path / "a"))
    assert not exists()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(os, "stat", failing_stat)
        patch.setattr(os, "lstat", failing_stat)
        exists()


def test_a_raster_is_opened_without_a_session_for_aws(tmp_path, monkeypatch):
    path = write_band(tmp_path / "a.tif")
    monkeypatch.setattr("boto3.Session", None)  # rasterio makes one if the environment has keys
    assert "AWS_ACCESS_KEY_ID" in os.environ
    with open_raster(str(path)) as raster:
        assert raster.shape == (96, 96)
