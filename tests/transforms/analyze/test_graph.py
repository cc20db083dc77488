"""The shared `preprocessing_fn`, run eagerly on statistics that are given, with no pipeline."""

import numpy as np
import pytest
import tensorflow as tf

from beam_jobs import Feature, Schema
from transforms.analyze import graph
from transforms.analyze.analysis import Scaling
from transforms.analyze.analyzers import tensor_reduction

SCHEMA = Schema.of([Feature("x", shape=(3, 2), length="n"), Feature("n", "int64")])
BATCH = {
    "x": tf.constant([[[0.0, 5], [4, 5], [99, 99]]]),
    "n": tf.constant([2], tf.int64),
    graph.REDUCED: tf.zeros([1, 5, 8], tf.float64),
    graph.PRESENT: tf.ones([1, 1], tf.int64),
}
GIVEN = np.array([[2.0, 2], [0, 5], [4, 5], [2, 5], [2, 0]])  # count, min, max, mean, std


@pytest.mark.parametrize(
    ("normalize", "per_channel", "expected"),
    [
        ("none", False, [[0, 5], [4, 5]]),
        ("minmax", False, [[-1, 1], [0.6, 1]]),
        ("minmax", True, [[-1, 0], [1, 0]]),
        ("zscore", True, [[-1, 0], [1, 0]]),
        ("zscore", False, (np.array([[0, 5], [4, 5]]) - 3.5) / np.std([0, 5, 4, 5])),
    ],
)
def test_values_are_scaled_and_padding_is_zero(normalize, per_channel, expected, monkeypatch):
    monkeypatch.setattr(graph, "totals", lambda batch, stamps: (batch, stamps))
    steps = graph.Preprocessing(SCHEMA, Scaling(normalize, (-1, 1), per_channel), given=GIVEN)
    np.testing.assert_allclose(steps(BATCH)["x"][0], [*expected, [0, 0]], atol=1e-6)


def test_padding_stays_out_of_a_batchs_statistics():
    low, high, count, *_ = tensor_reduction.reduced(SCHEMA.analyzed["x"], BATCH, None)
    assert [part.numpy().tolist() for part in (low, high, count)] == [[0, 5], [4, 5], [2, 2]]
