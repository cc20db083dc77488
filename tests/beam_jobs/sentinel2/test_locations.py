"""Many locations in one data set."""

import numpy as np
import pytest

import shardmill
from beam_jobs import JobError, Sentinel2
from shardmill import storage
from tests.inputs import write_raster, write_scene
from tests.outputs import decoded, manifest


def write_location(source, number, dates):
    """Returns each date's x10."""
    return [
        write_scene(
            source / f"site{number}/2020010{day + 1}", 10 * number + day, 24, 500000 + 9000 * number
        )["x10"]
        for day in range(dates)
    ]


def places(out):
    return {
        example["location"].decode(): (split, example)
        for split in manifest(out)["splits"]
        for example in shardmill.load(out, split).as_numpy_iterator()
    }


def test_locations_are_padded_labelled_by_place_assigned_and_appended(tmp_path, monkeypatch):
    source, out = tmp_path / "in", tmp_path / "out"

    def add(number, dates):
        terms = (500000 + 9000 * number, 10, 0, 5000000, 0, -10)
        write_raster(tmp_path / f"y/{9 - number}.tif", np.full((24, 24), number), terms)
        return write_location(source, number, dates)

    def run(source=source, **options):
        labels = tmp_path / "y/*.tif"
        return Sentinel2(
            input=source, output=out, label_raster=labels, assign="test=site1", **options
        ).run()

    series = [add(0, 3), add(1, 1)]
    run()
    with monkeypatch.context() as patch:
        patch.delattr(storage, "open_for_seeking")  # a rerun opens no raster
        assert run().status == "unchanged"
    series.append(add(2, 2))
    assert run(append=True).written == 1
    assert run(append=True).status == "unchanged"
    found = places(out)
    assert {n: split for n, (split, _) in found.items()} == {
        "site0": "train",
        "site1": "test",
        "site2": "train",
    }
    for number, dates in enumerate(series):
        example = found[f"site{number}"][1]
        assert example["num_observations"] == len(dates) and (example["labels"] == number).all()
        np.testing.assert_array_equal(np.rint(example["x10"][: len(dates)] * 1e4), dates)
        assert len(example["x10"]) == 3 and not example["x10"][len(dates) :].any()

    write_location(tmp_path / "long", 3, 4)
    with pytest.raises(JobError, match="site3 has 4 observations.*room for 3"):
        run(tmp_path / "long", append=True)
    write_raster(tmp_path / "y/late.tif", np.ones((6, 6)), (500000, 10, 0, 5000000, 0, -10))
    with pytest.raises(JobError, match="late.tif is new.*site0"):
        run(append=True)
    (tmp_path / "y/late.tif").unlink()
    write_scene(source / "site2/20200109", 0, 24, 518000)
    with pytest.raises(JobError, match="20200109 is new.*site2"):
        run(append=True)


def test_holdout_moves_whole_locations(tmp_path):
    for number in range(8):
        write_location(tmp_path, number, 1)
    result = decoded(Sentinel2, tmp_path, tile_size=12, holdout="test=0.4")
    pairs = {(r["location"], split) for split, own in result.splits.items() for r in own}
    assert len(pairs) == 8 and sum(result.counts.values()) == 32 and len(result.counts) == 2


def test_the_same_numbers_in_another_zone_are_another_location(tmp_path):
    write_scene(tmp_path / "20200101_T32UPU", 0, 24)
    write_scene(tmp_path / "20200101_T33UUP", 1, 24, crs="EPSG:32633")
    records = decoded(Sentinel2, tmp_path).splits["train"]
    assert [(r["location"], r["srid"]) for r in records] == [(b"32UPU", 32632), (b"33UUP", 32633)]


def test_split_folders_names_and_overlaps(tmp_path):
    for name, west in {"train/a": 0, "test/a": 180, "train/b": 240 + 180}.items():
        write_scene(tmp_path / name / "20200101", 0, 24, 500000 + west)
    result = decoded(Sentinel2, tmp_path)
    assert [record["location"] for record in result.splits["test"]] == [b"test/a"]
    [leak] = result.plan.warnings
    assert leak.message.startswith("train/a and test/a (25%): locations that overlap")
    with pytest.raises(
        JobError, match="no location is named c. The locations are: test/a, train/a"
    ):
        decoded(Sentinel2, tmp_path, assign="test=c")
    write_scene(tmp_path / "train/b/20200202", 0, 6, 500420)
    with pytest.raises(JobError, match="20200202/T32_B02.tif is on another grid"):
        decoded(Sentinel2, tmp_path)
