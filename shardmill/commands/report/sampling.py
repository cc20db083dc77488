"""The records that the report reads: some of every split, from its first shard to its last."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.format.manifest import Manifest, Shard, Split
from shardmill.format.split_patterns import is_training, training_first
from shardmill.reading.examples import shard_examples

# From each split. Beyond `_FULL_SPLITS` of them, the splits share what that many would get.
_RECORDS, _VALUES, _FULL_SPLITS = 2000, 8_000_000, 6
_SHARDS = 64  # opened in each split
_COLOURS = 8


@dataclasses.dataclass(frozen=True)
class Sample:
    run: int  # counted from 1
    example: dict[str, Any]


def sample_splits(manifest: Manifest) -> dict[str, list[Sample]]:
    """In the order of the runs. Training comes first, to have one colour in every report."""
    run_of_shard: dict[str, list[int]] = defaultdict(list)
    for number, run in enumerate(manifest.runs, start=1):
        for name, added in run["splits"].items():
            run_of_shard[name] += [number] * added["num_shards"]
    share = min(1, _FULL_SPLITS / max(len(manifest.splits), 1))
    return {
        name: list(_sample(manifest, manifest.splits[name], run_of_shard[name], share))
        for name in training_first(manifest.splits)
    }


def split_groups(names: Sequence[str]) -> dict[str, list[str]]:
    """What a chart sets side by side: each split, or two pools where colours would run out."""
    if len(names) <= _COLOURS:
        return {name: [name] for name in names}
    training = [name for name in names if is_training(name)]
    others = [name for name in names if not is_training(name)]
    pools = (("training", training), ("evaluation", others))
    return {f"{kind} splits ({len(pool):,})": pool for kind, pool in pools if pool}


def _sample(
    manifest: Manifest, split: Split, runs: Sequence[int], share: float
) -> Iterator[Sample]:
    """A shard is in a random order, so its first records are a fair sample of it alone."""
    if not split.num_records:
        return
    first = next(shard for shard in split.shards if shard.num_records)
    [example] = shard_examples(manifest, split, first, 1)
    values = _VALUES * share
    count = max(2, int(min(_RECORDS * share, values / max(_size(example), 1))))
    quotas = _quotas(split.shards, count)
    for index, quota in quotas.items():
        # Where lengths vary, the first record may be far shorter than the rest.
        left = 2 * values * quota / quotas.total()
        for example in shard_examples(manifest, split, split.shards[index], quota):
            yield Sample(runs[index], example)
            left -= _size(example)
            if left <= 0:
                break


def _quotas(shards: Sequence[Shard], count: int) -> Counter[int]:
    """The records to take from each shard, in proportion to its size. The last gives some."""
    ends = np.cumsum([shard.num_records for shard in shards])
    count = min(count, int(ends[-1]))
    probes = count if len(shards) <= _SHARDS else min(count, _SHARDS)
    places = np.linspace(0, ends[-1] - 1, probes).round()
    hits = Counter(np.searchsorted(ends, places, side="right").tolist())
    return Counter({i: min(n * count // probes, shards[i].num_records) for i, n in hits.items()})


def _size(example: dict[str, Any]) -> int:
    return sum(np.size(values) for values in example.values())
