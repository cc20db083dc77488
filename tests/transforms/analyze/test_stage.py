"""Each staged record is analyzed once, in pieces of a bounded size, and tracings take turns."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf

from beam_jobs import JobError, Yt8m
from tests import inputs
from tests.outputs import manifest
from transforms.analyze.feeding import Feed
from transforms.analyze.stage import tft, tft_beam, trace_one_at_a_time
from transforms.decode import totals
from transforms.write import range_check

list_tasks = Feed.list_tasks


def one_view_for_the_other(feed, state):
    [task] = list_tasks(feed, state)
    first, second = task.work  # they hold the same videos, so they have the same sort keys
    assert first.chunk.num_records == second.chunk.num_records
    assert first.chunk.num_bytes == second.chunk.num_bytes
    return [task._replace(work=[first, first])]


def no_chunks(feed, state):
    return []


def damaged_chunk(feed, state):
    [task] = list_tasks(feed, state)
    chunk = task.work[0].chunk
    with open(feed.preprocessing.staging.locate(chunk.path), "r+b") as file:
        file.seek(chunk.end - 512)
        file.write(bytes(512))
    return [task]


FAULTS = [
    (one_view_for_the_other, r"^of 2 chunks to analyze, the runner lost .*\(2 were counted"),
    (no_chunks, r"^of 2 chunks to analyze, the runner lost .*\(0 were counted"),
    (damaged_chunk, r"^\S+\.chunks: this staged file is damaged"),
]


def test_each_fault_reaches_the_user_and_the_rerun_works(tmp_path, monkeypatch):
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 5)
    job = Yt8m(input=source, output=tmp_path / "out", views=["all", "first_half"], workers=1)
    for faulty, message in FAULTS:
        with monkeypatch.context() as patch, pytest.raises(JobError, match=message) as caught:
            patch.setattr(Feed, "list_tasks", faulty)
            job.run()
        assert caught.type is JobError  # the copy in staging, which is all that a cluster leaves
        assert not (tmp_path / "out" / "manifest.json").exists()
    job.run()
    assert manifest(tmp_path / "out")["statistics"]["mean_rgb"]["count"] == 10 * 8


def write_video(path, frames):
    record = inputs.sequence_example({"id": path.name.encode()}, {"rgb": frames})
    return inputs.write_records(path, [record])


def test_a_long_record_is_analyzed_and_range_checked_in_pieces(tmp_path, monkeypatch):
    first, later = inputs.frames(0, 6000, 1024) // 2 + 64, inputs.frames(1, 6000, 1024)
    sizes = {"analyze": [], "write": []}
    totals_of_rows, range_counts = totals._totals_of_rows, range_check.RangeCheck._count_scaled

    def measured_rows(feature, piece):
        sizes["analyze"].append(piece[feature.name].size)
        return totals_of_rows(feature, piece)

    def measured_counts(own, name, values, real):
        sizes["write"].append(values.size)
        return range_counts(own, name, values, real)

    monkeypatch.setattr(totals, "_totals_of_rows", measured_rows)
    monkeypatch.setattr(range_check.RangeCheck, "_count_scaled", measured_counts)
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


@tf.autograph.experimental.do_not_convert
def slow_step(inputs):
    time.sleep(0.2)  # so that the other thread begins meanwhile
    return {"y": inputs["x"] + 1}


class Tracings(beam.pipeline.PipelineVisitor):
    def __init__(self):
        self.steps = []

    def visit_transform(self, node):
        if node.full_label.endswith("/CreateSavedModel"):
            self.steps.append(node.transform)


def test_two_tracings_at_once_each_save_their_model(tmp_path):
    pipeline, found = beam.Pipeline(), Tracings()
    records = pipeline | beam.Create([{"x": 1.0}])
    metadata = tft.DatasetMetadata.from_feature_spec({"x": tf.io.FixedLenFeature([], tf.float32)})
    for name in ("one", "two"):
        with tft_beam.Context(temp_dir=str(tmp_path / name)):
            (records, metadata) | name >> tft_beam.AnalyzeDataset(slow_step)
        trace_one_at_a_time(pipeline)
    pipeline.visit(found)
    with ThreadPoolExecutor(2) as threads:
        saved = list(threads.map(lambda step: step.fn.process(None, *step.args), found.steps))
    assert [os.path.isfile(f"{folder}/saved_model.pb") for [folder] in saved] == [True, True]
