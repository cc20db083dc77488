"""The schema beside the shards, as tf.Transform and TFX's parser read it."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow_metadata.proto.v0 import schema_pb2
from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

import shardmill
from shardmill.format.example_schema import schema_files, schema_text
from shardmill.format.features import Feature
from transforms.analyze.saved_transform import import_tft

RELEASES = Path(__file__).parents[2] / "release"


def schema_of(*splits):
    return text_format.Parse(schema_text(splits), schema_pb2.Schema())


def feature_spec(schema):
    return import_tft().tf_metadata.schema_utils.schema_as_feature_spec(schema).feature_spec


@pytest.mark.parametrize(
    "case", ["format1/har", "format1/mtlcc", "format2/yt8m", "format2/scenes", "format2/folds"]
)
def test_the_schema_parses_every_stored_feature(case):
    manifest = shardmill.read_manifest(RELEASES / case / "data")
    schema = schema_of(*(split.features for split in manifest.splits.values()))
    paths = [manifest.locate(shard.path) for shard in manifest.shards]
    compression = "GZIP" if paths[0].endswith(".gz") else ""
    records = list(tf.data.TFRecordDataset(paths, compression).as_numpy_iterator())
    by_tensorflow = tf.io.parse_example(records, feature_spec(schema))
    by_tfx = ExamplesToRecordBatchDecoder(schema.SerializeToString()).DecodeBatch(records)
    for row, record in enumerate(records):
        for name, feature in tf.train.Example.FromString(record).features.feature.items():
            stored = list(getattr(feature, feature.WhichOneof("kind")).value)
            assert by_tfx[name][row].as_py() == stored
            if isinstance(by_tensorflow[name], tf.Tensor):
                assert np.ravel(by_tensorflow[name].numpy()[row : row + 1]).tolist() == stored


def test_only_what_every_record_has_gets_a_shape():
    odd_name = 'é" }\n'
    shared = {
        odd_name: Feature(odd_name, shape=(2, 3)),
        "half": Feature("half", shape=(None, 3), encoding="float16"),
        "labels": Feature("labels", "int64", (None,)),
    }
    train = shared | {"label": Feature("label", "int64"), "x": Feature("x", shape=(2,))}
    test = shared | {"x": Feature("x", shape=(3,))}
    assert feature_spec(schema_of(train, test)) == {
        odd_name: tf.io.FixedLenFeature([2, 3], tf.float32),
        "half": tf.io.FixedLenFeature([], tf.string),
        "labels": tf.io.VarLenFeature(tf.int64),
        "label": tf.io.VarLenFeature(tf.int64),
        "x": tf.io.VarLenFeature(tf.float32),
    }


def test_a_feature_of_two_types_gets_neither():
    [feature] = schema_of({"x": Feature("x")}, {"x": Feature("x", "int64")}).feature
    assert not feature.HasField("type")


def test_a_released_format_keeps_the_copy_that_its_release_verifies():
    assert schema_files(shardmill.read_manifest(RELEASES / "format2/yt8m/data")) == {}
