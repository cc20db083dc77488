"""Tracings that a runner starts in several threads of one process all succeed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import tensorflow as tf

from transforms.analyze.stage import tft, tft_beam, trace_one_at_a_time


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
