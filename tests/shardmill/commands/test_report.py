import cProfile
import pstats

import numpy as np
import pytest

from shardmill.commands.report import gallery
from shardmill.commands.report.sampling import sample_splits
from shardmill.format.manifest import read_manifest
from tests.shardmill.commands.data_sets import write_nights
from tests.shardmill.commands.pages import Page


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
    samples = sample_splits(read_manifest(folder))["train"]
    zeros = [not sample.example["acc"].any() for sample in samples]
    assert zeros == [sample.run == count for sample in samples]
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
    monkeypatch.setattr(gallery, "_PICTURE_BYTES", 1)
    run("report", nights)
    before, after = Page(nights / "report.html").text.split("without pictures")
    assert "train · run 4" in before and "eval · run 4" in after
