import numpy as np


def checked_ids(batches, stored):
    """Returns the ids in their order, after checking that each came with its own values."""
    ids = []
    for batch in batches:
        np.testing.assert_array_equal(batch["mean_rgb"], [stored[name] for name in batch["id"]])
        ids += list(batch["id"])
    return ids
