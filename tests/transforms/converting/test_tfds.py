"""The formats `tfds` and `arrayrecord`, read with stock TensorFlow. tests/interop uses TFDS."""

import io
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from array_record.python.array_record_module import ArrayRecordReader

from schemas.errors import UsageError
from shardmill.format.features import Feature
from shardmill.format.manifest import Manifest
from transforms.converting.array_record import ArrayRecordFormat
from transforms.converting.formats import Conversion, ConvertedFile, ConvertedSplit
from transforms.converting.tfds import TfdsFormat

# The encodings are those of the source data set. They must not reach the converted files.
FEATURES = {
    feature.name: feature
    for feature in (
        Feature("id", "string"),
        Feature("words", "string", (None,)),
        Feature("weight", encoding="float16"),
        Feature("time", "float64", encoding="raw", stored_dtype="float64"),
        Feature("tile", shape=(2, 3), encoding="tensor"),
        Feature("rgb", shape=(None, 2), encoding="raw", stored_dtype="uint8", scale=0.5),
        Feature("boxes", "int64", (None, 2), encoding="raw", stored_dtype="int16"),
        Feature("my/labels", "int64", (None,), label=True),
    )
}
BATCH = {
    "id": np.array([b"a\x00", b"\xff"], object),
    "words": [np.array([b"x", b""], object), np.array([], object)],
    "weight": np.float32([0.1, -2]),
    "time": np.float64([1e9 + 1e-3, 0]),
    "tile": np.arange(12, dtype=np.float32).reshape(2, 3, 2).transpose(0, 2, 1) / 7,
    "rgb": [np.zeros((0, 2), np.float32), np.float32([[0.5, 300], [-1, 0]])],
    "boxes": [np.int64([[-1, 2**40]]), np.zeros((0, 2), np.int64)],
    "my/labels": [np.int64([]), np.int64([2, 0])],
}


def written(file_format, batches=(BATCH,)):
    file = io.BytesIO()
    file_format.write(file, FEATURES, batches)
    return file.getvalue()


def described(file_format, features=FEATURES, classes=("a", "b", "c"), job="yt8m"):
    content = {"job": job, "classes": classes, "num_classes": len(classes or ()) or None}
    files = (ConvertedFile(file_format.file_name("train_all", 0, 1), 2, 100, ""),)
    split = ConvertedSplit("train_all", "train/all", features, files)
    return file_format.describe(Conversion(Manifest("", content, {}), (split,)))


def entries_of(files):
    return json.loads(files["features.json"])["featuresDict"]["features"]


def parsed(record, name, entry):
    """Parses one feature by nothing but its entry in `features.json`."""
    tensor = entry.get("tensor", {"dtype": "int64", "shape": {"dimensions": [-1]}})
    if tensor.get("encoding") == "bytes":
        data = tf.io.parse_single_example(record, {name: tf.io.FixedLenFeature([], tf.string)})
        values = tf.io.decode_raw(data[name], tensor["dtype"])
    else:
        spec = tf.io.VarLenFeature(tf.as_dtype(tensor["dtype"]))
        values = tf.io.parse_single_example(record, {name: spec})[name].values
    return values.numpy().reshape(tensor["shape"]["dimensions"])


def tfrecords_in(path):
    return list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())


def array_records_in(path):
    reader = ArrayRecordReader(str(path))
    assert "group_size:1," in reader.writer_options_string()  # Grain needs this
    return reader.read_all()


@pytest.mark.parametrize(
    ("file_format", "records_in"),
    [(TfdsFormat(), tfrecords_in), (ArrayRecordFormat(), array_records_in)],
)
def test_the_records_are_what_the_description_says(file_format, records_in, tmp_path):
    (tmp_path / "shard").write_bytes(written(file_format))
    records, entries = records_in(tmp_path / "shard"), entries_of(described(file_format))
    assert len(records) == 2
    assert list(entries) == list(FEATURES)
    for name, entry in entries.items():
        for record, expected in zip(records, BATCH[name]):
            expected = np.asarray(expected, object if FEATURES[name].dtype == "string" else None)
            np.testing.assert_array_equal(parsed(record, name, entry), expected, strict=True)


@pytest.mark.parametrize("file_format", [TfdsFormat(), ArrayRecordFormat()])
def test_the_bytes_do_not_depend_on_the_batches(file_format):
    singles = [{name: column[row : row + 1] for name, column in BATCH.items()} for row in (0, 1)]
    assert written(file_format, singles * 50) == written(file_format, [BATCH] * 50)


def test_the_splits_name_their_files():
    files = described(ArrayRecordFormat(), job="3d-scans")
    assert list(files)[-1] == "dataset_info.json"
    info = json.loads(files["dataset_info.json"])
    assert (info["name"], info["version"]) == ("job_3d_scans", "1.0.0")
    [split] = info["splits"]
    assert (split["name"], split["shardLengths"]) == ("train_all", [2])
    name = split["filepathTemplate"].format(
        SPLIT="train_all", FILEFORMAT=info["fileFormat"], SHARD_X_OF_Y="00000-of-00001"
    )
    assert name == ArrayRecordFormat().file_name("train_all", 0, 1)
    assert TfdsFormat().file_name("a", 7, 100_000) == "a.tfrecord-000007-of-100000"


def test_each_class_keeps_a_line_of_its_own():
    classes = ["Rock", "Rock", "", " two\r\nlines ", "Café", "bad\udcff"]
    files = described(TfdsFormat(), classes=classes)
    lines = ["Rock", "Rock (1)", "(2)", "two lines", "Café", "bad\\udcff", ""]
    assert files["my.labels.labels.txt"].decode().split("\n") == lines
    assert json.loads(files["metadata.json"])["classes"] == classes


@pytest.mark.parametrize(
    ("shape", "classes", "kind"),
    [
        ((), ["a"], "classLabel"),
        ((4,), ["a"], "sequence"),
        ((4, 4), ["a"], "tensor"),
        ((), None, "tensor"),
    ],
)
def test_a_label_has_names_where_tfds_can_hold_them(shape, classes, kind):
    files = described(TfdsFormat(), {"y": Feature("y", "int64", shape, label=True)}, classes)
    assert kind in entries_of(files)["y"]
    assert ("y.labels.txt" in files) == (kind != "tensor")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[arrayrecord\]'"):
        ArrayRecordFormat().check(FEATURES)
