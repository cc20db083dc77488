import cProfile
import errno
import os
import pstats
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shardmill.commands.report import samples
from shardmill.commands.report.samples import sample_splits
from shardmill.format.features import Feature
from shardmill.format.manifest import read_manifest
from tests.shardmill.commands.data_sets import write_nights
from tests.shardmill.commands.pages import Page
from tests.shardmill.reading.full_disk import room_for


def test_it_opens_with_the_warnings_and_shows_the_night_of_zeros(nights, run):
    run("report", nights)
    page = Page(nights / "report.html")
    assert page.text.index("<b>acc</b> is 0") < page.text.index("Contents")
    assert not {"b", "z"} & {tag for tag, _ in page.tags}
    for shown in ("0 ± 0", "a run with one value", "acc: <z>", "train · run 4", "eval · run 1"):
        assert shown in page.text


@pytest.mark.parametrize(("count", "records"), [(10, 300), (100, 30)])
def test_samples_reach_the_last_append_in_proportion(tmp_path, count, records):
    folder = write_nights(tmp_path / "d", ["train"], count, dead=count, records=records)
    sampled = sample_splits(read_manifest(folder))["train"]
    zeros = [not sample.example["acc"].any() for sample in sampled]
    assert zeros == [sample.run == count for sample in sampled]
    assert np.mean(zeros) == pytest.approx(1 / count, abs=0.008)


def test_the_work_is_linear_in_the_splits(tmp_path, run):
    def calls(count):
        folder = write_nights(tmp_path / str(count), [f"s{n}" for n in range(count)], records=2)
        with cProfile.Profile() as profile:
            run("report", folder)
        stats = pstats.Stats(profile).get_stats_profile().func_profiles
        assert stats["parse_manifest"].ncalls == "1"
        return pstats.Stats(profile).total_calls

    calls(1)  # imports
    assert calls(300) < 10.5 * calls(30)


def test_splits_beyond_the_room_for_pictures_are_named(nights, run, monkeypatch):
    monkeypatch.setattr(samples, "_PICTURE_BYTES", 1)
    run("report", nights)
    before, after = Page(nights / "report.html").text.split("without pictures")
    assert "train · run 4" in before and "eval · run 4" in after


def test_each_channel_of_each_sensor_is_drawn_and_named(nights):
    names = [f"<i>{number}" for number in range(10)]
    features = {
        name: Feature(name, shape=(5, size), axes=("time", "channel"), channels=names[:size])
        for name, size in {"a": 3, "b": 1, "<u>": 10}.items()
    }
    features["c"] = Feature("c", shape=(5, 3), axes=("time", "channel"))
    example = {name: np.ones(feature.shape) for name, feature in features.items()}
    figures = list(samples.pictures(read_manifest(nights), features, example))
    assert [figure.count("<polyline") for figure in figures] == [3, 1, 8, 2, 3]
    assert "channel 3" in figures[4]
    assert "&lt;i&gt;9" in figures[3] and "&lt;u&gt; over time" in figures[3]
    assert not any("<i>" in figure or "<u>" in figure for figure in figures)


@pytest.mark.parametrize("earlier", [None, "the earlier page"])
def test_a_full_disk_is_named_and_leaves_the_folder_as_it_was(nights, run, earlier):
    target = nights / "report.html"
    if earlier:
        target.write_text(earlier)
    before = sorted(nights.iterdir())
    with room_for(1000):
        printed = run("report", nights, status=1)
    assert f"{target} cannot be written: File too large. Make room" in printed
    assert sorted(nights.iterdir()) == before
    assert not earlier or target.read_text() == earlier


def test_a_full_disk_that_shows_only_on_flushing_leaves_the_earlier_page(nights, run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (nights / "report.html").write_text("the earlier page")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left on device. Make room" in run("report", nights, status=1)
    assert (nights / "report.html").read_text() == "the earlier page"


def test_a_folder_as_the_output_is_refused(nights, run, tmp_path):
    printed = run("report", nights, "--output", tmp_path, status=1)
    assert f"{tmp_path} cannot be written: Is a directory. Choose a path" in printed


def test_a_new_page_keeps_the_permissions_of_the_earlier_one_and_links_to_it(nights, run, tmp_path):
    target, link = tmp_path / "page.html", tmp_path / "link.html"
    target.touch(0o600)
    link.symlink_to(target)
    run("report", nights, "--output", link)
    assert link.is_symlink() and target.read_text().endswith("</html>\n")
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_the_page_can_go_into_a_pipe(nights, run):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read)
        with open(writing, "wb"):
            run("report", nights, "--output", f"/dev/fd/{writing}")
        assert received.result().endswith(b"</html>\n")
