"""The plan of a compaction takes each record once, and gives new shards of equal size."""

import random
from collections import defaultdict

import pytest

from transforms.editing.compaction import plan_merges


def entries(sizes, folder="train"):
    return [
        {"path": f"{folder}/{number}", "num_bytes": size, "num_records": max(1, size // 7)}
        for number, size in enumerate(sizes)
    ]


def planned(shards, size, min_shards=1):
    return plan_merges(shards, defaultdict(lambda: None), size, min_shards)


@pytest.mark.parametrize("seed", range(20))
def test_each_record_of_a_small_shard_goes_into_one_new_shard(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, draw.randint(1, 900)]) for _ in range(draw.randint(20, 900))]
    shards = entries(sizes)
    merges = planned(shards, 1000)
    merged = sorted(source["path"] for merge in merges for source in merge.sources)
    assert merged == sorted(shard["path"] for shard in shards if shard["num_bytes"] < 500)
    for merge in merges:
        assert merge.num_shards <= 32
        assert sum(source["num_bytes"] for source in merge.sources) / merge.num_shards < 1030
        taken = [list(merge.stretches(number)) for number in range(merge.num_shards)]
        for source, stretches in zip(merge.sources, zip(*taken), strict=True):
            numbers = [number for stretch in stretches for number in range(*stretch)]
            assert numbers == list(range(source["num_records"]))
        counts = [sum(stop - start for start, stop in own) for own in taken]
        assert max(counts) - min(counts) <= 1 <= min(counts)


def test_nothing_is_planned_without_a_gain():
    assert not planned(entries([900, 500, 499]), 1000)
    assert not planned(entries([10]) + entries([10], "test"), 1000)
    assert not planned(entries([10] * 4), 1000, min_shards=4)
    assert [merge.num_shards for merge in planned(entries([10] * 8), 1000, min_shards=4)] == [4]
