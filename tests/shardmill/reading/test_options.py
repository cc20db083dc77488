"""Every option means the same in `load`, `iter_examples` and `source`."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.conftest import ROOT

DATA = ROOT / "tests" / "release" / "format1"
SPLITS = {"har": "train", "mtlcc": "train", "audio": "train", "yt8m": "train/all"}
OPTIONS = [
    {"batch_size": 3, "repeat": 2},
    {"batch_size": 2, "drop_remainder": True, "as_supervised": True, "one_hot": True},
    {"as_supervised": True, "channel_axis": True},
    {"one_hot": True, "num_classes": 4000, "shard": (1, 2), "equal_parts": True},
    {"classes": [1, 0], "batch_size": 4},
    {"classes": [1], "one_hot": True},
    {"temporal_samples": 500, "batch_size": 2},  # more than there are, so nothing is left to luck
    {"temporal_crop": 500},
    {"max_frames": 12, "batch_size": 2, "channel_axis": True},
]
TUNING = {"num_parallel_reads", "num_parallel_calls", "prefetch", "pure_graph"}


def assert_alike(loaded, iterated):
    if isinstance(loaded, dict):
        assert list(loaded) == list(iterated)
        loaded, iterated = tuple(loaded.values()), tuple(iterated.values())
    if isinstance(loaded, tuple | tf.RaggedTensor):
        for one, other in zip(loaded, iterated, strict=True):
            assert_alike(one, other)
    else:
        np.testing.assert_array_equal(loaded.numpy(), iterated, strict=True)


def test_iter_examples_takes_all_that_load_takes():
    names = [
        set(inspect.signature(f).parameters) for f in (shardmill.load, shardmill.iter_examples)
    ]
    assert names[0] - names[1] == TUNING


@pytest.mark.parametrize("name", [*SPLITS, "frames"])
def test_each_option_gives_the_same_in_every_reader(videos, name):
    where = (
        (videos, "validate/frames") if name == "frames" else (DATA / name / "data", SPLITS[name])
    )
    for options in OPTIONS:
        if name == "yt8m" and {"temporal_samples", "temporal_crop"} & {*options}:
            continue
        dataset, examples = (
            shardmill.load(*where, **options),
            shardmill.iter_examples(*where, **options),
        )
        assert len(dataset) == len(examples), options
        for loaded, iterated in zip(dataset, examples, strict=True):
            assert_alike(loaded, iterated)
        if not {"batch_size", "shard"} & {*options}:
            source = shardmill.source(*where, **options)
            if len(source):
                assert_alike(next(iter(dataset)), source[0])


def test_classes_thin_out_lists_and_blank_maps(videos):
    source = shardmill.source(videos, "train/all", classes=[4, 2])
    assert len(source) == 40
    assert all(e["labels"].tolist() == [{4: 0, 2: 1}[int(e["id"][1:]) % 5]] for e in source)
    tiles = DATA / "mtlcc" / "data"
    for whole, kept in zip(*(shardmill.source(tiles, "train", classes=c) for c in (None, [1]))):
        np.testing.assert_array_equal(kept["labels"], np.where(whole["labels"] == 1, 0, -1))


def test_flips_are_alike_for_every_feature_and_follow_the_seed():
    tiles = DATA / "mtlcc" / "data", "train[:1]"
    [plain], seen = shardmill.iter_examples(*tiles), []
    options = {"augment": True, "seed": 0, "repeat": 40}
    for example in shardmill.iter_examples(*tiles, **options):
        [axes] = [
            axes
            for axes in ((), (0,), (1,), (0, 1))
            if np.array_equal(example["x10"], np.flip(plain["x10"], [axis + 1 for axis in axes]))
        ]
        np.testing.assert_array_equal(example["labels"], np.flip(plain["labels"], axes))
        seen.append(example["x10"].tobytes())
    assert len(set(seen)) == 4
    resumed = shardmill.iter_examples(*tiles, position=7, batch_size=5, **options)
    assert [row.tobytes() for batch in resumed for row in batch["x10"]] == seen[7:]


def test_sampled_steps_are_real_in_order_and_new_each_epoch(videos):
    whole = shardmill.source(videos, "train/frames")[6]["rgb"]

    def steps(source):
        example = source[6]
        assert example["num_frames"] == 4
        return tuple(int(np.flatnonzero((whole == row).all(1))[0]) for row in example["rgb"])

    def opened(**options):
        return shardmill.source(videos, "train/frames", temporal_samples=4, **options)

    by_epoch = [steps(opened(seed=1, epoch=epoch)) for epoch in (0, 0, 1, 2, 3)]
    assert by_epoch[0] == by_epoch[1] and len(set(by_epoch)) > 2
    assert all(list(own) == sorted(set(own)) for own in by_epoch)
    unseeded = opened()
    assert len({steps(unseeded) for _ in range(10)}) > 1


def test_a_ragged_batch_can_be_unscaled(videos):
    batch = next(shardmill.iter_examples(videos, "validate/frames", batch_size=3))
    first = next(shardmill.iter_examples(videos, "validate/frames"))
    restored = shardmill.unscale(videos, batch)["rgb"]
    np.testing.assert_array_equal(restored[0], shardmill.unscale(videos, first)["rgb"])
