"""Staged runs without a pipeline. A record's `x` is its key's top bits, so orders can be seen."""

import numpy as np

from beam_jobs import Feature
from shardmill import storage
from transforms.staging import chunks

FEATURES = {"x": Feature("x", "int64", (500,))}


def random_keys(seed, count):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


def write_chunk(folder, name, keys):
    values = np.repeat((keys >> np.uint64(8)).astype(np.int64)[:, None], 500, axis=1)
    columns = chunks.in_key_order(FEATURES, [{chunks.KEY: keys, "x": values}])
    with storage.create(f"{folder}/{name}") as file:
        file.write(b"ahead")
        return chunks.write_chunk(file, 5, name, name, FEATURES, columns)


def keys_read(folder, staged_runs, bounds=(0, chunks.NUM_BUCKETS)):
    chunks = list(chunks.read_sorted(str(folder), staged_runs, FEATURES, bounds))
    for chunk in chunks:
        assert (chunk["x"][:, -1] == chunk[chunks.KEY] >> np.uint64(8)).all()
    return [key for chunk in chunks for key in chunk[chunks.KEY].tolist()]
