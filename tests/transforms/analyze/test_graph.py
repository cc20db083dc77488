"""The shared `preprocessing_fn`, run eagerly on statistics that are given, with no pipeline."""

import numpy as np
import pytest
import tensorflow as tf

from beam_jobs import Feature, Schema
from schemas.shared_options import SharedOptions
from transforms.analyze import analyzers, graph
from transforms.analyze.measurement import statistics_of

SCHEMA = Schema.of([Feature("x", shape=(3, 2), length="n"), Feature("n", "int64")])
BATCH = {
    "x": tf.constant([[[0.0, 5], [4, 5], [99, 99]]]),
    "n": tf.constant([2], tf.int64),
    graph.ROW_IDS: tf.constant([0], tf.int64),
}
TOTALS = [[0, 5], [4, 5], [2, 2], [2, 0], [8, 0]]  # min, max, count, mean above the min, M2
GIVEN = {"x": statistics_of(np.float64(TOTALS), SCHEMA.analyzed["x"])}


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
def test_values_are_scaled_and_padding_is_zero(normalize, per_channel, expected):
    settings = SharedOptions(
        input="in", output="out", normalize=normalize, range=(-1, 1), per_channel=per_channel
    )
    preprocessing = graph.Preprocessing(SCHEMA, settings, staging=None, given_statistics=GIVEN)
    np.testing.assert_allclose(preprocessing(BATCH)["x"][0], [*expected, [0, 0]], atol=1e-6)


def test_padding_stays_out_of_a_batchs_statistics():
    assert analyzers.totals_of_batch(SCHEMA.analyzed["x"], BATCH).numpy().tolist() == TOTALS
