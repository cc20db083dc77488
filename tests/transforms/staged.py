"""Writes sorted chunks without a pipeline.

A record's `x` holds the top bits of its sort key, so a test can see that both stay together.
"""

import numpy as np

from beam_jobs import Feature
from shardmill import storage
from transforms.staging import chunks
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging

FEATURES = {"x": Feature("x", "int64", (500,))}


def claimed_staging(folder):
    """Returns a staging folder in which tasks are allowed to work."""
    staging = Staging(str(folder))
    RunControl(staging).claim()
    return staging


def random_keys(seed, count):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)


def write_chunk(folder, name, keys):
    values = np.repeat((keys >> np.uint64(8)).astype(np.int64)[:, None], 500, axis=1)
    columns = chunks.in_key_order(FEATURES, [{chunks.KEY: keys, "x": values}])
    with storage.create(f"{folder}/{name}") as file:
        file.write(b"ahead")
        return chunks.write_chunk(file, 5, name, name, FEATURES, columns)


def keys_read(folder, staged, bounds=(0, chunks.NUM_BUCKETS)):
    batches = list(chunks.read_sorted(str(folder), staged, FEATURES, bounds))
    for batch in batches:
        assert (batch["x"][:, -1] == batch[chunks.KEY] >> np.uint64(8)).all()
    return [key for batch in batches for key in batch[chunks.KEY].tolist()]
