"""Raw features that are not float32, through both readers and through serving."""

import numpy as np
import pytest

import shardmill
from beam_jobs import Feature, FileJob, Schema, load_transform
from tests import inputs


def raw(name, dtype, stored="int16", shape=(3,), **options):
    axes = ("time",) if shape == (3,) else ()
    return Feature(name, dtype, shape, axes, encoding="raw", stored_dtype=stored, **options)


# Each feature, what is stored, and what that stands for. Two of three steps are real.
CASES = [
    (raw("scaled", "float64", scale=0.01), [150, -25, 0], [1.5, -0.25, 0]),
    (raw("moved", "float64", offset=1e12, length="n"), [1, 2, 3], [1e12 + 1, 1e12 + 2, 0]),
    (raw("holes", "float64", scale=0.5, offset=1, nodata=-9), [1, -9, 4], [1.5, 0, 3]),
    (raw("shifted", "float64", scale=0.5, shift="by"), [1, 2, 3], [5.5, 11, 16.5]),
    (raw("only_shifted", "int64", shift="by"), [1, 2, 3], [11, 22, 33]),
    (raw("channels", "float64", shape=(1, 2), scale=(0.5, 2)), [[3, 3]], [[1.5, 6]]),
    (raw("ragged", "float64", shape=(None,), scale=0.5, shift="ragged_by"), [1, 2], [2, 3.5]),
    (
        raw("nanoseconds", "int64", "int64", scale=1000, offset=1, length="n"),
        [1_700_000_000_000_001, 2, 3],
        [1_700_000_000_000_001_001, 2001, 0],
    ),
    (raw("rounded", "int64", scale=0.1), [30, 29, -16], [3, 3, -2]),
    (raw("plain", "float64", "float64", length="n", nodata=7), [0.1, 7, 5], [0.1, 7, 5]),
    (raw("by", "int64", length="n"), [10, 20, 30], [10, 20, 30]),
    (raw("ragged_by", "int64", shape=(None,)), [3, 5], [3, 5]),
    (Feature("n", "int64"), 2, 2),
]
LABEL = raw("label", "int64", offset=-1, length="n", label=True)


class RawFeatures(FileJob):
    name = "stored"

    def schema(self):
        return Schema.of([LABEL, *(feature for feature, _, _ in CASES)])

    def records(self, source):
        yield {"label": [1, 2, 0]} | {feature.name: stored for feature, stored, _ in CASES}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    source = inputs.write_files(root / "in", {"a": "x"})
    RawFeatures(input=source, output=root / "out", workers=1).run(quiet=True)
    return root / "out"


@pytest.mark.parametrize("reader", ["numpy", "tf.data", "serving"])
def test_values_are_scaled_whatever_their_dtype(folder, reader):
    if reader == "numpy":
        [example] = shardmill.iter_examples(folder, "train")
    elif reader == "tf.data":
        [batch] = shardmill.load(folder, "train", batch_size=1)
        example = {name: values[0].numpy() for name, values in batch.items()}
    else:
        example = {
            name: values[0] for name, values in load_transform(folder, RawFeatures)("x").items()
        }
    for feature, _, expected in CASES:
        wanted = np.array(expected, feature.dtype)
        np.testing.assert_array_equal(example[feature.name], wanted, feature.name, strict=True)
    if reader != "serving":
        assert example["label"].tolist() == [0, 1, -1]


def test_sampled_steps_are_scaled_and_their_padding_is_zero(folder):
    [batch] = shardmill.load(folder, "train", batch_size=1, temporal_samples=4, seed=0)
    assert batch["moved"].numpy()[0, [0, 1, 3]].tolist() == [1e12 + 1, 1e12 + 2, 0]
