import json

import grain
import numpy as np
import pytest
from absl import flags

import shardmill
from tests.loaders.batches import checked_ids

flags.FLAGS.mark_as_parsed()  # Grain's workers read flags, as if under `absl.app.run`


def batches(source, seed=1, epochs=1, workers=0):
    mixed = grain.MapDataset.source(source).shuffle(seed=seed).repeat(epochs).batch(8)
    return mixed.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(num_workers=workers))


def test_shuffled_batches_hold_each_record_once_in_the_order_of_the_seed(source, stored):
    found = list(batches(source))
    assert [len(batch["id"]) for batch in found] == [8] * 16 + [3]
    assert (found[0]["mean_rgb"].dtype, found[0]["labels"].shape) == (np.float32, (8, 3862))
    ids = checked_ids(found, stored)
    assert sorted(ids) == sorted(stored)
    assert ids == checked_ids(batches(source), stored) != checked_ids(batches(source, 2), stored)


def test_worker_processes_give_the_same_batches(source, stored):
    assert checked_ids(batches(source, workers=2), stored) == checked_ids(batches(source), stored)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_checkpoint_resumes_with_a_new_source(videos, source, stored, workers):
    whole = checked_ids(batches(source, epochs=2), stored)
    first = iter(batches(source, epochs=2, workers=workers))
    before = checked_ids([next(first) for _ in range(5)], stored)
    saved = json.dumps(first.get_state())
    first.close()
    anew = shardmill.source(videos, "train/all", one_hot=True)
    second = iter(batches(anew, epochs=2, workers=workers))
    second.set_state(json.loads(saved))
    assert before + checked_ids(second, stored) == whole


def test_a_data_loader_resumes_only_with_the_same_records(videos):
    def iterator(split):
        source = shardmill.source(videos, split)
        sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=1, seed=1)
        return iter(grain.DataLoader(data_source=source, sampler=sampler))

    first = iterator("train/all[:50]")
    next(first)
    saved = first.get_state()
    second = iterator("train/all[:50]")
    second.set_state(saved)
    rest = [example["id"] for example in first]
    assert [example["id"] for example in second] == rest and len(rest) == 49
    with pytest.raises(ValueError, match="DataSource"):
        iterator("train/all[50:100]").set_state(saved)
