"""Each staged record is analyzed once, in pieces of a bounded size."""

import numpy as np
import pytest

from beam_jobs import JobError, Yt8m
from tests import inputs
from tests.outputs import manifest
from transforms.analyze import stage
from transforms.decode import totals
from transforms.write import ranges

listed_runs = stage._tasks


def one_view_for_the_other(chosen, feed, staging):
    first, second = listed_runs(chosen, feed, staging)  # the same videos, so the same keys
    assert (first.run.num_records, first.run.num_bytes) == (
        second.run.num_records,
        second.run.num_bytes,
    )
    return [first, first]


def no_runs(chosen, feed, staging):
    return listed_runs(chosen, feed, staging)[:0]


def damaged_runs(chosen, feed, staging):
    tasks = listed_runs(chosen, feed, staging)
    with open(staging.locate(tasks[0].run.path), "r+b") as file:
        file.seek(tasks[0].run.end - 512)
        file.write(bytes(512))
    return tasks


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (one_view_for_the_other, r"^of 2 runs to analyze, the runner lost .*\(2 were counted"),
        (no_runs, r"^of 2 runs to analyze, the runner lost .*\(0 were counted"),
        (damaged_runs, r"^\S+\.runs: this staged file is damaged"),
    ],
)
def test_a_fault_reaches_the_user_and_the_rerun_works(tmp_path, monkeypatch, faulty, message):
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 5)
    job = Yt8m(input=source, output=tmp_path / "out", views=["all", "first_half"], workers=1)
    with monkeypatch.context() as patch, pytest.raises(JobError, match=message) as caught:
        patch.setattr(stage, "_tasks", faulty)
        job.run()
    assert caught.type is JobError  # the mailbox's copy, which is all that a cluster leaves
    assert not (tmp_path / "out" / "manifest.json").exists()
    job.run()
    assert manifest(tmp_path / "out")["statistics"]["mean_rgb"]["count"] == 10 * 8


def write_video(path, frames):
    record = inputs.sequence_example({"id": path.name.encode()}, {"rgb": frames})
    return inputs.write_records(path, [record])


def test_a_long_record_is_analyzed_and_range_checked_in_pieces(tmp_path, monkeypatch):
    first, later = inputs.frames(0, 6000, 1024) // 2 + 64, inputs.frames(1, 6000, 1024)
    sizes = {"analyze": [], "write": []}
    reduce_rows, range_counts = totals._reduce_rows, ranges.Ranges._counts

    def measured_rows(feature, piece):
        sizes["analyze"].append(piece[feature.name].size)
        return reduce_rows(feature, piece)

    def measured_counts(own, name, values, real):
        sizes["write"].append(values.size)
        return range_counts(own, name, values, real)

    monkeypatch.setattr(totals, "_reduce_rows", measured_rows)
    monkeypatch.setattr(ranges.Ranges, "_counts", measured_counts)
    options = {"output": tmp_path / "out", "views": "frames", "normalize": "minmax", "workers": 1}
    Yt8m(input=write_video(tmp_path / "train0.tfrecord", first), **options).run()
    statistics = manifest(tmp_path / "out")["statistics"]["rgb"]["per_channel"]
    assert statistics["count"] == [6000] * 1024
    for key in ("min", "max", "mean", "std"):
        expected = getattr(inputs.dequantized(first), key)(axis=0)
        np.testing.assert_allclose(statistics[key], expected, atol=1e-12)

    source = write_video(tmp_path / "train1.tfrecord", later)
    summary = Yt8m(input=source, append=True, **options).run()
    assert summary.outside_range == {"rgb": ((later < 64) | (later > 191)).mean()}
    assert max(sizes["analyze"]) <= 2 << 20 and max(sizes["write"]) <= 2 << 20
