import numpy as np
import pytest
import tensorflow as tf

from shardmill.format import padding
from shardmill.format.features import Feature

VALUES = np.array([[[1, 0], [0, 0], [7, 2]]], np.float32)
LENGTH, MASK = {"n": np.array([2])}, {"m": np.array([[0, 1, 1]])}


@pytest.mark.parametrize("xp", [np, tf], ids=["numpy", "tensorflow"])
@pytest.mark.parametrize(
    ("declared", "given", "stored", "scaled"),
    [
        ({}, LENGTH, "111111", "111111"),
        ({"length": "n"}, LENGTH, "111100", "111100"),
        ({"length": "n"}, {}, "111111", "110011"),
        ({"length": "n", "mask": "m"}, LENGTH | MASK, "001111", "001111"),
        ({"length": "n", "mask": "m"}, LENGTH, "111111", "110011"),
        ({"nodata": 7}, {}, "111101", "100011"),
        ({"nodata": 0, "length": "n"}, LENGTH, "100000", "100000"),
    ],
)
def test_which_values_are_real(xp, declared, given, stored, scaled):
    feature = Feature("x", shape=(3, 2), **declared)
    convert = tf.constant if xp is tf else np.asarray

    def flags(rule, batch):
        real = rule(feature, {name: convert(value) for name, value in batch.items()}, xp)
        real = np.broadcast_to(True if real is None else real, VALUES.shape)
        return "".join(str(int(flag)) for flag in real.ravel())

    batch = given | {"x": VALUES}
    for form in (batch, {name: value[0] for name, value in batch.items()}):
        assert flags(padding.real_values, form) == stored
        assert flags(padding.real_values_after_scaling, form) == scaled
