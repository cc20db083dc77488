import dataclasses
import itertools
import json
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import shardmill
from tests.loaders.batches import checked_ids

pytestmark = pytest.mark.filterwarnings("error:The given NumPy array is not writable")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_what_one_process_does(source, stored, start):
    def loader(**options):
        seeded = torch.Generator().manual_seed(1)
        return DataLoader(source, batch_size=8, shuffle=True, generator=seeded, **options)

    alone = checked_ids(loader(), stored)  # first, so that the workers get a source that was used
    found = list(loader(num_workers=2, multiprocessing_context=start))
    assert (found[0]["mean_rgb"].dtype, found[0]["labels"].shape) == (torch.float32, (8, 3862))
    assert checked_ids(found, stored) == alone
    assert sorted(alone) == sorted(stored)


def test_a_distributed_sampler_divides_a_source_anew_each_epoch(source, stored):
    def ids(rank, epoch):
        sampler = DistributedSampler(source, num_replicas=2, rank=rank, drop_last=True)
        sampler.set_epoch(epoch)
        return checked_ids(DataLoader(source, 8, sampler=sampler, num_workers=2), stored)

    first, second = ids(0, 0), ids(1, 0)
    assert (len(first), len(second), len({*first, *second})) == (65, 65, 130)
    assert set(ids(0, 1)) != set(first)


@dataclasses.dataclass
class Videos(IterableDataset):
    path: Path
    rank: int
    epoch: int = 0
    equal_parts: bool = True

    def __iter__(self):
        worker = get_worker_info()
        return shardmill.iter_examples(
            self.path,
            "train/all",
            batch_size=11,
            drop_remainder=self.equal_parts,
            one_hot=True,
            shuffle=True,
            seed=1,
            epoch=self.epoch,
            shard=[(self.rank, 2), (worker.id, worker.num_workers) if worker else (0, 1)],
            equal_parts=self.equal_parts,
        )


def streamed(data_set, stored, start="fork"):
    loader = DataLoader(data_set, batch_size=None, num_workers=2, multiprocessing_context=start)
    return checked_ids(loader, stored)


def test_ranks_and_their_workers_read_each_record_once(videos, stored):
    first, second = (streamed(Videos(videos, rank, equal_parts=False), stored) for rank in (0, 1))
    assert sorted(first + second) == sorted(stored)


def test_equal_parts_give_the_ranks_the_same_number_of_steps(videos, stored):
    """Parts of 33, 33, 33 and 32 would give one rank 6 batches, and the other 5."""
    first, second = (streamed(Videos(videos, rank), stored) for rank in (0, 1))
    assert (len(first), len(second), len({*first, *second})) == (44, 44, 88)


def test_each_epoch_has_its_own_order_however_the_workers_start(videos, stored):
    later = streamed(Videos(videos, 0, epoch=1), stored)
    assert later != streamed(Videos(videos, 0), stored)
    assert later == streamed(Videos(videos, 0, epoch=1), stored, "spawn")


@pytest.mark.parametrize(("workers", "done"), [(0, 3), (2, 0), (2, 3), (2, 5)])
def test_a_stateful_loader_finishes_its_epoch_after_an_append(appended, workers, done):
    def loader(path, rank):
        data_set = Videos(path, rank, equal_parts=False)
        return StatefulDataLoader(data_set, batch_size=None, num_workers=workers)

    def ids(batches):
        return [name for batch in batches for name in batch["id"]]

    earlier, later = appended
    seen = []
    for rank in (0, 1):
        before, after = loader(earlier, rank), loader(later, rank)
        batches = iter(before)
        seen += ids(itertools.islice(batches, done))
        after.load_state_dict(json.loads(json.dumps(before.state_dict())))
        rest = ids(after)
        assert rest == ids(batches)
        seen += rest
    assert len(seen) == len(set(seen)) == 131
    assert len(ids(after)) == 85  # The next epoch has the appended videos.
