import runpy

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import shardmill
from beam_jobs import PoolFrames, ReadRecords, ReadVideos, UsageError, WriteDataset, Yt8m
from beam_jobs.cli import synthetic
from beam_jobs.har import Har
from shardmill.commands import verify
from tests import inputs, outputs
from tests.beam_jobs.ptransforms.pipelines import STOCK, pipeline
from tests.conftest import ROOT


def by_id(folder, split):
    return {record["id"]: record for record in shardmill.iter_examples(folder, split)}


def plain(split, record):
    return split, {name: np.asarray(value).tolist() for name, value in record.items()}


def test_the_example_gives_the_commands_values(tmp_path):
    videos = [inputs.video(f"v{n}", 8 + n, n, [n, 11] if n % 3 else [n]) for n in range(9)]
    inputs.write_records(tmp_path / "all" / "train0.tfrecord", videos)
    inputs.write_records(tmp_path / "cars" / "train0.tfrecord", videos[1::3] + videos[2::3])
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    example = runpy.run_path(str(ROOT / "examples" / "own_pipeline.py"))
    example["main"](f"{tmp_path}/all/*.tfrecord", str(ours), *STOCK)
    Yt8m(input=tmp_path / "cars", output=theirs, normalize="minmax", workers=1).run(quiet=True)

    assert verify.main([str(ours)]) == 0
    found, expected = outputs.manifest(ours), outputs.manifest(theirs)
    assert found["splits"].keys() == expected["splits"].keys() and not found["warnings"]
    assert found["num_classes"] == expected["num_classes"]
    for name, split in expected["splits"].items():
        assert found["splits"][name]["features"] == split["features"]
        records, wanted = by_id(ours, name), by_id(theirs, name)
        assert records.keys() == wanted.keys() and len(records) == 6
        for key, record in records.items():
            for feature in record.keys() - {"id"}:
                np.testing.assert_allclose(record[feature], wanted[key][feature], atol=1e-5)


def test_warnings_are_logged_with_their_codes_and_none_is_on_type_hints(tmp_path, caplog):
    """Beam warns of each `expand` that is annotated with a tuple."""
    path = inputs.write_records(tmp_path / "train0.tfrecord", [inputs.video("twice", 12)] * 2)
    with pipeline() as p:
        _ = p | ReadVideos(path) | PoolFrames() | WriteDataset(str(tmp_path / "out"))
    warnings = outputs.manifest(tmp_path / "out")["warnings"]
    logged = [record.getMessage() for record in caplog.records if record.name == "shardmill"]
    assert warnings and logged == [f"{own['code']}: {own['message']}" for own in warnings]
    assert "type hint" not in caplog.text


def test_pooling_is_dequantized_and_equals_the_jobs(tmp_path):
    videos = [inputs.video("short", 4), inputs.video("long", 15, 1)]
    path = inputs.write_records(tmp_path / "train0.tfrecord", videos)
    options = {"stats": ["mean", "std", "x3", "top2", "std_all"], "short_videos": "skip"}
    with pipeline() as p:
        pooled = p | ReadVideos(path) | PoolFrames(**options)
        job = p | ReadRecords("yt8m", input=path, **options)
        both = (pooled, job) | beam.Flatten() | beam.MapTuple(plain)
        texts = both | beam.MapTuple(lambda split, record: repr((split, sorted(record.items()))))
        counts = texts | beam.combiners.Count.PerElement() | beam.Values()
        assert_that(counts, equal_to([2] * 4), label="alike")
        mean = inputs.dequantized(inputs.frames(0, 4)).mean(0)
        short = pooled | beam.Filter(lambda e: e[1]["id"] == b"short")
        close = short | beam.Map(lambda e: (e[0], np.allclose(e[1]["mean_rgb"], mean, atol=1e-6)))
        assert_that(close, equal_to([("train/all", True)]), label="dequantized")


def test_any_job_is_a_source_archives_included(tmp_path):
    synthetic.write_har(tmp_path / "har.tar.gz", 12)
    expected = outputs.decoded(Har, tmp_path / "har.tar.gz").splits
    with pipeline() as p:
        records = p | ReadRecords(Har, input=tmp_path / "har.tar.gz") | beam.MapTuple(plain)
        assert_that(records, equal_to([plain(s, r) for s, own in expected.items() for r in own]))


def test_bad_records_fail_the_pipeline_or_are_an_output(tmp_path):
    records = [inputs.video("a"), b"\xff no video", inputs.video("b")]
    path = inputs.write_records(tmp_path / "train0.tfrecord", records)
    with pytest.raises(Exception, match="record 1 .*not a video record"), pipeline() as p:
        _ = p | ReadVideos(path)
    with pipeline() as p:
        videos, rejected = p | ReadVideos(path).with_rejected()
        shapes = videos | beam.MapTuple(lambda s, v: (s, v["rgb"].shape, v["rgb"].dtype.name))
        assert_that(shapes, equal_to([("train", (14, 8), "uint8")] * 2), label="videos")
        reasons = rejected | beam.Map(lambda entry: (entry["record"], entry["reason"]))
        assert_that(reasons, equal_to([(1, "not a video record")]), label="rejected")
        cut = videos | beam.MapTuple(lambda s, v: (s, v | {"rgb": v["rgb"][:3]}))
        reasons = (cut | PoolFrames().with_rejected()).rejected | beam.Map(lambda e: e["reason"])
        assert_that(reasons, equal_to(["lists of unequal length"] * 2), label="unequal")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReadRecords("har", input="x", normalize="none"), "takes no normalize"),
        (lambda: ReadVideos("x", stats=["max"]), "PoolFrames takes stats"),
        (lambda: PoolFrames(stats=["median"]), "'median' is not one of"),
        (lambda: PoolFrames(views=["frames"]), "views are among"),
        (lambda: WriteDataset("x", append=True), "takes no append"),
        (lambda: WriteDataset("x", normalize="other"), "'other' is not one of"),
    ],
)
def test_wrong_options(make, message):
    with pytest.raises(UsageError, match=message):
        make()
