"""Small input files cost one request each, are fetched ahead, and may not change."""

import collections
import dataclasses
import email.utils
import math
import threading

import numpy as np
import pytest

from beam_jobs import Audio, Har, Records, Sensors, Sentinel2, Sequences, Yt8m
from shardmill import storage
from tests import inputs
from tests.beam_jobs.stores.proxy import refusal
from tests.outputs import decoded
from transforms.decode.unit_staging import stage_unit
from transforms.io import digests, fetching, watching
from transforms.io.listing import list_inputs
from transforms.io.units import into_units
from transforms.staging.folder import Staging


def write_clips(folder):
    clips = {f"train/{n % 2}/{n}.wav": inputs.clip(inputs.tone(300 + n, 0.2)) for n in range(4)}
    inputs.write_files(folder, clips)


def write_videos(folder):
    for number in range(3):
        inputs.write_videos(folder / f"train{number}.tfrecord", 2, first=2 * number)


def write_samples(folder):
    lines = {f"train/{n}.csv": inputs.csv_line(inputs.har_values(n)) for n in range(3)}
    inputs.write_files(folder, lines)


def write_arrays(folder):
    for number in range(3):
        np.save(folder / f"{number}.npy", np.full((4, 2), number, np.float32))


def write_tables(folder):
    inputs.write_files(folder, {f"{n}.csv": f"a,b\n{n},1.5\n{n},2.5\n" for n in range(3)})


def write_tile(folder):
    arrays, terms = inputs.tile_arrays(0, nobs=4, size=6, real=3), np.array(inputs.geotransform(2))
    inputs.write_mtlcc(folder, {"2016": (4, {2: arrays})}, [2], size=6)
    (folder / "data2016" / "2.tfrecord").unlink()
    inputs.write_raster(folder / "data2016/2/y.tif", arrays["labels"][0], terms, "int32")
    for name in ("x10", "x20", "x60"):
        inputs.write_raster(folder / f"data2016/2/20160105_{name[1:]}m.tif", arrays[name][0], terms)


@pytest.fixture
def url(proxy, tmp_path):
    return f"{proxy.bucket}/{tmp_path.name}"


def upload(write, folder, url):
    folder.mkdir()
    write(folder)
    for name in storage.files_under(str(folder)):
        storage.write(f"{url}/{name}", (folder / name).read_bytes())


def stager(job, staging):
    """Plans the job, and returns the files of its only unit and a function that stages the unit."""
    plan = job.final_plan()
    [unit] = into_units(plan.sources, "")
    files = [file for source in unit.sources for file in source.parts or [source]]
    arguments = unit, job.final_batches, plan.schema, Staging(str(staging)), 0, math.inf
    return files, lambda: stage_unit(*arguments)


@pytest.fixture
def clips(url, tmp_path):
    upload(write_clips, tmp_path / "in", url)
    return stager(Audio(input=url, output=tmp_path / "out"), tmp_path / "staging")


def stating_times(proxy, files):
    """The emulator of GCS leaves `Last-Modified` out of a download, so this rule adds it."""
    times = {file.path.partition("bucket/")[2]: int(file.modified) for file in files}

    def rule(request):
        answer = proxy.forward(request)
        stated = email.utils.formatdate(times[request.name], usegmt=True)
        answer.headers.setdefault("last-modified", stated)
        return answer

    return rule


@pytest.mark.parametrize(
    ("job_class", "write", "options"),
    [
        (Audio, write_clips, {}),
        (Yt8m, write_videos, {}),
        (Har, write_samples, {}),
        (Sequences, write_arrays, {"no_labels": True}),
        (Records, write_tables, {}),
        (Sentinel2, write_tile, {}),
    ],
)
def test_one_request_a_file_stages_what_the_disk_gives(
    proxy, url, tmp_path, job_class, write, options
):
    upload(write, tmp_path / "in", url)
    job = job_class(input=tmp_path / "in", output=tmp_path / "out", **options)
    expected = stager(job, tmp_path / "disk")[1]()
    job = job_class(input=url, output=tmp_path / "out", **options)
    files, stage = stager(job, tmp_path / "store")
    with proxy.watching(stating_times(proxy, files)) as requests:
        tally = stage()
    assert collections.Counter(request.kind for request in requests) == {"get": len(files)}
    assert tally.accepted == expected.accepted > 0
    assert [file.blocks for file in tally.files] == [file.blocks for file in expected.files]

    def chunks(folder, staged):
        paths = [chunk.path for split in staged.splits.values() for chunk in split.chunks]
        return [(folder / path).read_bytes() for path in paths]

    assert chunks(tmp_path / "store", tally) == chunks(tmp_path / "disk", expected)


def test_keys_with_a_dot_as_a_folder_are_read(proxy, url):
    # A script that joins a prefix with the paths from `os.walk(".")` makes such keys.
    for name in ("./train/cat/a.wav", "train/./dog/b.wav"):
        storage.write(f"{url}/{name}", inputs.clip(inputs.tone(300 + len(name), 0.2)))
    records = decoded(Audio, url).splits["train"]
    assert sorted(record["id"] for record in records) == [b"train/cat/a.wav", b"train/dog/b.wav"]


def test_a_small_log_is_fetched_once(proxy, url):
    rows = "".join(f"{step / 10},{step},walk\n" for step in range(30))
    for name in "abc":
        storage.write(f"{url}/{name}.csv", f"t,x,label\n{rows}".encode())
    options = {"sensor": ["a=*.csv:x"], "columns": ["time=t", "label=label"], "time_unit": "s"}
    with proxy.watching() as requests:
        splits = decoded(Sensors, url, rate=10, window=1, hop=1, **options).splits
    assert sum(map(len, splits.values())) == 9
    assert [request.kind for request in requests].count("get") == 3


def test_the_files_of_a_unit_are_asked_for_at_once(proxy, clips):
    files, stage = clips
    all_asked = threading.Barrier(len(files), timeout=30)

    def wait_for_the_others(request):
        if request.kind == "get":
            all_asked.wait()

    with proxy.watching(wait_for_the_others):
        assert stage().accepted == len(files)
    assert not all_asked.broken


@pytest.mark.parametrize("change", ["longer", "shorter", "emptied", "removed"])
def test_a_file_that_changed_after_the_listing_fails_its_unit(clips, change):
    files, stage = clips
    path = files[2].path
    data = storage.read(path)
    if change == "removed":
        storage.delete(path)
    else:
        storage.write(path, {"longer": data + b"xx", "shorter": data[:-2], "emptied": b""}[change])
    [failure] = stage().failures
    assert f"{path} was changed or removed while the job ran" in failure.message


def test_a_file_of_the_same_size_is_told_by_its_time(url):
    storage.write(f"{url}/a", b"new")
    listed = storage.entry(f"{url}/a")
    assert storage.read_if_unchanged(listed) == b"new"
    assert storage.read_if_unchanged(listed._replace(modified=listed.modified - 2)) is None


def test_a_refused_file_is_no_bad_record(proxy, clips):
    files, stage = clips

    def refuse_one(request):
        if request.kind == "get" and files[1].path.endswith(request.name):
            return refusal(request, 403, "AccessDenied")
        return None

    with proxy.watching(refuse_one), pytest.raises(OSError, match=files[1].path):
        stage()


def test_a_broken_download_is_tried_again(proxy, url):
    storage.write(f"{url}/a", b"0123456789")
    listed = storage.entry(f"{url}/a")

    def break_the_first(request):
        return dataclasses.replace(proxy.forward(request), is_lost=len(proxy.requests) == 1)

    with proxy.watching(break_the_first):
        assert storage.read_if_unchanged(listed) == b"0123456789"


def test_only_small_files_within_the_budget_are_held(url, monkeypatch):
    monkeypatch.setattr(fetching, "SMALL_FILE_BYTES", 10)
    monkeypatch.setattr(fetching, "BUDGET_BYTES", 20)
    contents = {"a": b"a" * 10, "b": b"b" * 11, "c": b"", "d": b"d" * 10, "e": b"e"}
    for name, data in contents.items():
        storage.write(f"{url}/{name}", data)
    with fetching.fetched_ahead(list_inputs([url], "/nowhere")[1]) as sources:
        assert [source.name for source in sources if source.fetch] == ["a", "c", "d"]
        assert {source.name: source.read() for source in sources} == contents
        assert list(map(watching.digest_of, sources)) == [*map(digests.of_bytes, contents.values())]
        assert dataclasses.replace(sources[0], path=f"{url}/d").read() == contents["d"]
