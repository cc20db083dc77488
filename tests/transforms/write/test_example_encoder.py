import numpy as np
import tensorflow as tf

from shardmill.format.features import Feature
from shardmill.reading.arrays import Decoder
from tests import inputs
from transforms import columns as cols
from transforms.write.example_encoder import encode_examples


def test_the_bytes_are_protobufs_own():
    random = np.random.default_rng(0)
    features = {
        "floats": Feature("floats", shape=(40, 2)),
        "ints": Feature("ints", "int64", (None,)),
        "name": Feature("name", "string"),
        "raw": Feature("raw", "int64", (3,), encoding="raw", stored_dtype="uint16"),
        "tensor": Feature("tensor", shape=(130, 2), encoding="tensor"),
    }
    values = {
        "floats": random.normal(size=(3, 40, 2)).astype(np.float32),
        "ints": [[0, 127, 128, -1, 2**63 - 1, -(2**63)], [], list(range(300))],
        "name": [b"", "é".encode(), bytes(20_000)],
        "raw": np.array([[0, 1, 65535]] * 3, np.uint16),
        "tensor": random.normal(size=(3, 130, 2)).astype(np.float32),
    }
    records = encode_examples(
        features, {n: cols.as_column(f, values[n]) for n, f in features.items()}
    )
    for row, record in enumerate(records):
        own = {name: column[row] for name, column in values.items()}
        as_bytes = {
            "raw": own["raw"].tobytes(),
            "tensor": tf.io.serialize_tensor(own["tensor"]).numpy(),
        }
        theirs = tf.train.Example.FromString(inputs.example(own | as_bytes))
        assert tf.train.Example.FromString(record) == theirs
        assert len(record) == theirs.ByteSize()
        for name, found in Decoder(features).batch([record]).items():
            assert np.array_equal(found[0], own[name])
