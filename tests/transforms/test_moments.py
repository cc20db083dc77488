"""Statistics far from zero, against NumPy in float64."""

import functools

import numpy as np
import pytest

from beam_jobs import Feature, FileJob, Schema
from shardmill import iter_examples
from tests import inputs
from tests.outputs import manifest
from transforms.decode import totals
from transforms.decode.totals import Moments, merge_moments


def moments_of(values):
    if not len(values):
        return Moments(*np.zeros((3, 2)))
    return Moments(np.full(2, float(len(values))), values.mean(0), values.var(0) * len(values))


@pytest.mark.parametrize("cuts", [[500], [0, 0, 1, 999], range(1, 1000)])
def test_merged_parts_are_the_whole(cuts):
    values = np.random.default_rng(0).normal([0, 1e6], [1, 0.1], (1000, 2))
    whole = functools.reduce(merge_moments, map(moments_of, np.split(values, cuts)))
    np.testing.assert_allclose(whole, moments_of(values), rtol=1e-8)


def raw(name, stored, shape=(3, 2), **options):
    return Feature(name, shape=shape, encoding="raw", stored_dtype=stored, **options)


STEPS = np.random.default_rng(1).integers(0, 9, (400, 3, 2))
# Name -> the feature, what is stored, and an offset that NumPy can take off without rounding.
FAR = {
    "seconds": (Feature("seconds", shape=(3, 2)), np.float32(1.7e9 + 128 * (STEPS % 2)), 1.7e9),
    "million": (Feature("million", shape=(3, 2)), np.float32(1e6 + 0.05 * (STEPS - 4)), 1e6),
    "int32": (raw("int32", "int32", nodata=2**30), 2**30 + STEPS, 2**30),
    "int64": (raw("int64", "int64"), 10**15 + STEPS + [0, 5], 10**15),
    "float64": (raw("float64", "float64"), 1.7e9 + 1e-5 * STEPS, 1.7e9),
    "ragged": (raw("ragged", "int32", (None, 2), nodata=2**30), 2**30 + STEPS, 2**30),
}


class Far(FileJob):
    name = "far"

    def schema(self):
        return Schema.of([*(feature for feature, _, _ in FAR.values()), Feature("n", "int64")])

    def records(self, source):
        for _, line in source.lines():
            yield {"n": int(line)} | {name: far[1][int(line)] for name, far in FAR.items()}


def test_statistics_do_not_depend_on_the_offset(tmp_path, monkeypatch):
    monkeypatch.setattr(totals, "_SLICE_VALUES", 100)  # several batches, each cut into pieces
    source = inputs.write_files(tmp_path / "in", {"a": "\n".join(map(str, range(400)))})
    Far(input=source, output=tmp_path / "out", normalize="zscore", workers=1).run()
    examples = sorted(iter_examples(tmp_path / "out", "train"), key=lambda e: e["n"])
    for name, (feature, stored, offset) in FAR.items():
        near = np.ma.masked_where(stored == feature.nodata, stored.astype(float) - offset)
        statistics = manifest(tmp_path / "out")["statistics"][name]
        for found, axis in ((statistics, None), (statistics["per_channel"], (0, 1))):
            assert found["count"] == np.array(near.count(axis)).tolist()
            assert found["min"] == (near.min(axis) + offset).tolist()
            assert found["max"] == (near.max(axis) + offset).tolist()
            np.testing.assert_allclose(found["mean"], near.mean(axis) + offset, rtol=1e-15)
            np.testing.assert_allclose(found["std"], near.std(axis), rtol=1e-9)
        if name not in ("int64", "float64"):  # whose means float64 cannot hold that closely
            expected = ((near - near.mean()) / near.std()).filled(0)
            np.testing.assert_allclose([e[name] for e in examples], expected, atol=1e-5)
