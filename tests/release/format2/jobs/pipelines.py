"""A Beam pipeline of one's own that ends in `WriteDataset`."""

import hashlib

import apache_beam as beam

from beam_jobs import Feature, Schema, WriteDataset


def blocks(output):
    """Writes records that do not compress, so that one shard has several blocks in its index."""
    features = [
        Feature("id", "string"),
        Feature("noise", "string"),
        Feature("x", shape=(2,)),
        Feature("label", "int64", label=True),
    ]
    schema = Schema.of(features, labels_are_names=True)
    records = [
        {
            "id": f"r{n}",
            "noise": hashlib.shake_128(bytes([n])).digest(1000),
            "x": [n, n / 4],
            "label": ("cat", "dog", "owl")[n % 3],
        }
        for n in range(48)
    ]
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        _ = (
            pipeline
            | beam.Create([("train", record) for record in records])
            | WriteDataset(output, schema, normalize="none", num_shards=1)
        )
