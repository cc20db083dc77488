"""Reads the records that training saw, and compares served features with them."""

import numpy as np
import tensorflow as tf

import shardmill


def training_records(data, view=None):
    """Returns the records of a view, in the order of the raw input."""

    def place(record):
        key = record[data.key]
        index = list(data.raw).index(key.decode() if isinstance(key, bytes) else key)
        return index, record.get("window", 0), record.get("segment_start_time", 0)

    splits = shardmill.read_manifest(data.folder).splits
    own = (split for split in splits if split.endswith(view or ""))
    return sorted((r for s in own for r in shardmill.iter_examples(data.folder, s)), key=place)


def assert_served(served, records):
    for name, values in served.items():
        rows = values.numpy() if isinstance(values, tf.Tensor | tf.RaggedTensor) else values
        for row, record in zip(rows, records, strict=True):
            if isinstance(row, bytes):
                assert row == record[name]
            else:
                np.testing.assert_allclose(row, record[name], 0, 1e-4, err_msg=name, strict=True)
