"""The textbook baseline: Beam and tf.Transform as their tutorials teach, on two worker processes.

Usage: python -m benchmarks.textbook JOB INPUT OUTPUT
"""

import sys
import tempfile
from typing import Any

import apache_beam as beam
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions

from benchmarks.loopback import keep_grpc_on_loopback
from benchmarks.records import har_members, har_sample, video_views

_SPECS = {
    "yt8m": {
        "id": tf.io.FixedLenFeature([], tf.string),
        "labels": tf.io.VarLenFeature(tf.int64),
        "num_frames": tf.io.FixedLenFeature([], tf.int64),
        **{
            f"{statistic}_{name}": tf.io.FixedLenFeature([size], tf.float32)
            for statistic in ("mean", "std")
            for name, size in (("rgb", 1024), ("audio", 128))
        },
    },
    "har": {
        "id": tf.io.FixedLenFeature([], tf.string),
        "acc": tf.io.FixedLenFeature([1200], tf.float32),
        "gyro": tf.io.FixedLenFeature([1200], tf.float32),
        "label": tf.io.FixedLenFeature([], tf.int64),
        "length": tf.io.FixedLenFeature([], tf.int64),
    },
}
_SPLITS = {"yt8m": ["all", "first_half", "second_half"], "har": ["train", "eval"]}


def _preprocessing_fn(inputs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tft.scale_by_min_max(values, -1.0, 1.0) if values.dtype == tf.float32 else values
        for name, values in inputs.items()
    }


def main(job: str, source: str, output: str) -> None:
    keep_grpc_on_loopback()
    flags = ["--direct_num_workers=2", "--direct_running_mode=multi_processing"]
    metadata = tft.DatasetMetadata.from_feature_spec(_SPECS[job])
    names = _SPLITS[job]
    with (
        tempfile.TemporaryDirectory() as temp_dir,
        tft_beam.Context(temp_dir=temp_dir),
        beam.Pipeline(
            beam.runners.portability.fn_api_runner.FnApiRunner(), PipelineOptions(flags)
        ) as pipeline,
    ):
        if job == "yt8m":
            records = pipeline | beam.io.ReadFromTFRecord(f"{source}/*") | beam.FlatMap(video_views)
        else:
            members = pipeline | beam.Create([source]) | beam.FlatMap(har_members)
            records = members | beam.Reshuffle() | beam.Map(har_sample)
        parts = records | beam.Partition(lambda pair, _: names.index(pair[0]), len(names))
        splits = {
            name: part | f"Values {name}" >> beam.Values() for name, part in zip(names, parts)
        }
        transform_fn = (splits[names[0]], metadata) | tft_beam.AnalyzeDataset(_preprocessing_fn)
        _ = transform_fn | tft_beam.WriteTransformFn(output)
        for name, split in splits.items():
            transform = tft_beam.TransformDataset(output_record_batches=True)
            transformed = ((split, metadata), transform_fn) | f"Transform {name}" >> transform
            _ = (
                transformed
                | f"Encode {name}" >> tft_beam.EncodeTransformedDataset()
                | f"Write {name}"
                >> beam.io.WriteToTFRecord(f"{output}/{name}", file_name_suffix=".tfrecord.gz")
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
