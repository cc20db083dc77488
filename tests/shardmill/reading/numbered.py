"""Data sets whose records are numbered in the order in which they are stored."""

import json

import numpy as np

import shardmill
from shardmill.format import index
from shardmill.format.features import Feature, features_to_json
from transforms.write.example_encoder import encode_examples
from transforms.write.shard_file import ShardFile

CLASSES = ["ant", "bee", "cat", "dog"]


def label_of(numbers):
    """Returns the records' labels. Of six records, three are ants, two bees and one a cat."""
    return np.array([0, 0, 0, 1, 1, 2])[numbers % 6]


def write_numbered(folder, runs, width=1, compression="gzip", indexed=True, extras=()):
    """Writes a data set without a pipeline. `runs` lists the record counts of each run's shards.

    `extras` has pairs of a further feature and a function from a record's number to its value.
    """
    label = Feature("label", "int64", label=True)
    features = {"n": Feature("n", "int64"), "x": Feature("x", shape=(width,)), "label": label}
    features |= {feature.name: feature for feature, _ in extras}
    (folder / "train").mkdir(parents=True)
    (folder / "indexes/train").mkdir(parents=True)
    shards, total = [], 0
    for run, sizes in enumerate(runs):
        for number, size in enumerate(sizes):
            n = np.arange(total, total := total + size)
            x = np.random.default_rng(total).random((size, width), np.float32)
            columns = {"n": n, "x": x, "label": label_of(n)}
            for feature, value_of in extras:
                rows = [np.array(value_of(one), feature.staged_dtype) for one in n]
                columns[feature.name] = rows if feature.varies else np.stack(rows)
            name = f"train/job-{run:08x}-{number:05d}-of-{len(sizes):05d}.tfrecord"
            with open(folder / name, "wb") as file:
                shard = ShardFile(file, compression)
                shard.write(encode_examples(features, columns))
                entry = {"path": name, "num_records": size, "sha256": shard.finish()}
            shards.append(entry | {"num_bytes": shard.num_bytes})
            if indexed:
                data = index.to_bytes(shard.blocks(), [index.Labels.of(label_of(n), label)])
                shards[-1]["index"] = index.IndexFile.of(name, data)._asdict()
                (folder / shards[-1]["index"]["path"]).write_bytes(data)
    counts = dict(enumerate(np.bincount(label_of(np.arange(total))).tolist()))
    split = {"num_records": total, "label_counts": counts, "shards": shards}
    content = {
        **{"format_version": 1, "job": "job", "inputs": [], "statistics": {}},
        "options": {"compression": compression},
        "splits": {"train": split | {"features": features_to_json(features)}},
        **{"classes": CLASSES, "num_classes": len(CLASSES), "rejected": {"path": None}},
        "transform": {"path": "transform", "files": {}},
    }
    (folder / "manifest.json").write_text(json.dumps(content))
    return folder


def loaded(folder, split="train", name="n", **options):
    batches = shardmill.load(folder, split, batch_size=512, **options).as_numpy_iterator()
    return [value for batch in batches for value in batch[name].tolist()]


def iterated(folder, split="train", name="n", **options):
    batches = shardmill.iter_examples(folder, split, batch_size=512, **options)
    return [value for batch in batches for value in batch[name].tolist()]


def indexed(folder, split="train", name="n", **options):
    source = shardmill.source(folder, split, **options)
    return [int(example[name]) for example in source.__getitems__(range(len(source)))]
