import gzip
import itertools
import json
import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.inputs import dequantized, frames
from tests.outputs import by_id, manifest, python, shards

EVERYONE = sorted(b"v%d" % n for n in range(101))


def ids(dataset):
    return [i for item in dataset for i in np.ravel(np.array(item["id"], object))]


def loaded_ids(folder, split="train/all", **options):
    options.setdefault("batch_size", 32)  # Batches give the same order, and are faster to fetch.
    return ids(shardmill.load(folder, split, features=["id"], **options).as_numpy_iterator())


def iterated_ids(folder, split="train/all", **options):
    return ids(shardmill.iter_examples(folder, split, features=["id"], **options))


READERS = pytest.mark.parametrize("read", [loaded_ids, iterated_ids])


def test_both_readers_give_the_stored_values_in_one_order(videos):
    records = by_id(videos, "train/all")
    dataset = shardmill.load(videos, "train/all")
    assert len(dataset) == 101
    assert dataset.element_spec["labels"] == tf.TensorSpec([None], tf.int64)
    pairs = zip(
        dataset.as_numpy_iterator(), shardmill.iter_examples(videos, "train/all"), strict=True
    )
    for loaded, iterated in pairs:
        assert list(loaded) == list(iterated)
        expected = records.pop(loaded.pop("id").decode())
        for name, values in loaded.items():
            np.testing.assert_array_equal(values, iterated[name], strict=True)
            np.testing.assert_array_equal(np.ravel(values), expected[name])
    assert not records


def test_batches_have_static_shapes_and_a_length(videos):
    dataset = shardmill.load(videos, "train/all", batch_size=32, drop_remainder=True, repeat=2)
    assert len(dataset) == len(list(dataset)) == 6
    assert dataset.element_spec["mean_rgb"].shape == [32, 8]
    assert isinstance(dataset.element_spec["labels"], tf.RaggedTensorSpec)
    assert len(shardmill.load(videos, "train/all", batch_size=32)) == 4
    for batch_size in (None, 7):
        endless = shardmill.load(videos, "validate/all", repeat=None, batch_size=batch_size)
        assert endless.cardinality() == tf.data.INFINITE_CARDINALITY
        assert len(list(endless.take(40))) == 40


def test_parallelism_changes_no_result(videos):
    options = {"shuffle": True, "seed": 3, "batch_size": 9}
    narrow = {"num_parallel_reads": 1, "num_parallel_calls": 1, "prefetch": 0}
    assert loaded_ids(videos, **options) == loaded_ids(videos, **options, **narrow)


def test_multi_hot_labels(videos):
    for batch in shardmill.load(
        videos, "train/all", batch_size=50, one_hot=True, drop_remainder=True
    ):
        assert batch["labels"].shape == [50, 3862]
        numbers = np.array([int(name[1:]) for name in batch["id"].numpy()])
        np.testing.assert_array_equal(batch["labels"], np.eye(5, 3862)[numbers % 5])
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        list(shardmill.load(videos, "train/all", one_hot=True, num_classes=3))


@pytest.mark.parametrize("max_frames", [None, 13])
def test_frames_are_dequantized_and_cut_or_padded_with_zeros(videos, max_frames):
    training = dequantized(np.concatenate([frames(n, 11 + n % 7) for n in range(101)]))
    dataset = shardmill.load(videos, "validate/frames", max_frames=max_frames)
    assert dataset.element_spec["rgb"].shape.as_list() == [max_frames, 8]
    iterated = shardmill.iter_examples(videos, "validate/frames", max_frames=max_frames)
    for example in (*dataset.as_numpy_iterator(), *iterated):
        number = int(example["id"][1:])
        raw = dequantized(frames(number, 11 + number % 7))[:max_frames]
        assert example["num_frames"] == len(raw)
        np.testing.assert_allclose(
            example["rgb"][: len(raw)], (raw - training.mean()) / training.std(), atol=1e-5
        )
        assert not example["rgb"][len(raw) :].any()
        restored = shardmill.unscale(videos, example)["rgb"]
        np.testing.assert_allclose(
            restored, np.pad(raw, [(0, len(restored) - len(raw)), (0, 0)]), atol=1e-5
        )


def test_frames_can_be_sampled(videos):
    whole = {e["id"]: e["rgb"] for e in shardmill.iter_examples(videos, "train/frames")}
    for example in shardmill.load(
        videos, "train/frames", temporal_samples=13, seed=0
    ).as_numpy_iterator():
        own, count = whole[example["id"]], example["num_frames"]
        steps = [int(np.abs(own - row).sum(axis=1).argmin()) for row in example["rgb"][:count]]
        assert count == min(13, len(own)) and steps == sorted(set(steps))
        np.testing.assert_array_equal(example["rgb"], np.pad(own[steps], [(0, 13 - count), (0, 0)]))


@READERS
def test_shuffling_follows_the_seed_and_changes_each_epoch(videos, read):
    twice = read(videos, shuffle=True, seed=0, repeat=2)
    assert sorted(twice[:101]) == sorted(twice[101:]) == EVERYONE
    assert twice[:101] != twice[101:] and twice[:101] != read(videos)
    assert twice == read(videos, shuffle=True, seed=0, repeat=2)
    assert twice[:101] != read(videos, shuffle=True, seed=1)
    # With no buffer to speak of, only the order of the files can differ.
    assert read(videos, shuffle=True, seed=0, shuffle_buffer=1) != read(videos)


def test_iterating_again_shuffles_anew(videos):
    dataset = shardmill.load(videos, "train/all", shuffle=True, seed=0)
    assert ids(dataset.as_numpy_iterator()) != ids(dataset.as_numpy_iterator())


@READERS
@pytest.mark.parametrize(("split", "count"), [("train/all", 3), ("*/all", 14), ("validate/all", 7)])
def test_workers_parts_are_disjoint_even_and_whole(videos, read, split, count):
    parts = [
        read(videos, split, shard=(index, count), shuffle=True, seed=index)
        for index in range(count)
    ]
    assert sorted(itertools.chain(*parts)) == sorted(read(videos, split))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 5, "shuffle_buffer": 16}])
def test_iter_examples_resumes_from_every_position(videos, options):
    options = options | {"repeat": 2, "shard": (1, 2)}
    whole = iterated_ids(videos, "*/all", **options)
    for position in range(len(whole) + 1):
        assert iterated_ids(videos, "*/all", position=position, **options) == whole[position:]
    examples = shardmill.iter_examples(videos, "*/all", position=3, **options)
    next(examples)
    assert examples.position == 4


@pytest.mark.parametrize("options", [{"batch_size": 4}, {"temporal_samples": 3}])
def test_an_iterator_can_be_checkpointed(videos, tmp_path, options):
    def start():
        return iter(
            shardmill.load(videos, "train/frames", shuffle=True, seed=0, repeat=2, **options)
        )

    def rest(iterator):
        return [
            (np.ravel(item["id"]).tolist(), float(tf.reduce_sum(item["rgb"]))) for item in iterator
        ]

    first, second = start(), start()
    for _ in range(7):
        next(first)
    saved = tf.train.Checkpoint(iterator=first).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(iterator=second).restore(saved)
    assert rest(second) == rest(first) != []


def test_under_tf_distribute(videos):
    code = """
import sys, tensorflow as tf, shardmill
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
def load(**options):
    return shardmill.load(sys.argv[1], "train/all", batch_size=8, features=["id"], **options)
for dataset in (
    strategy.experimental_distribute_dataset(load()),
    strategy.distribute_datasets_from_function(
        lambda c: load(shard=(c.input_pipeline_id, c.num_input_pipelines))
    ),
):
    parts = [part for batch in dataset for part in strategy.experimental_local_results(batch["id"])]
    print(*sorted(name.decode() for part in parts for name in part.numpy()))
"""
    assert python(code, videos).split() == [name.decode() for name in EVERYONE] * 2


def test_the_numpy_side_imports_neither_tensorflow_nor_beam(videos):
    code = """
import sys, shardmill
from beam_jobs.cli import main
example = next(shardmill.iter_examples(sys.argv[1], "train/frames"))
shardmill.unscale(sys.argv[1], example)
assert not any(main([name, sys.argv[1]]) for name in ("info", "verify", "head"))
assert not any(main([job, "--help"]) for job in ("yt8m", "har", "audio", "sentinel2"))
assert main(["report", sys.argv[1], "--output", sys.argv[2]]) == 0
print(sorted({"tensorflow", "apache_beam", "tensorflow_transform"} & set(sys.modules)))
"""
    assert python(code, videos, videos.parent / "page.html").endswith("[]\n")


@READERS
def test_wrong_names_list_the_right_ones(videos, read):
    with pytest.raises(
        ValueError, match="no split 'tran'. Its splits: train/all, train/first_half"
    ):
        read(videos, "tran")
    with pytest.raises(
        ValueError, match="unlike features: train/all and train/frames differ in audio"
    ):
        read(videos, "train/*")
    with pytest.raises(ValueError, match="no feature 'rgb'. Its features: id, labels, num_frames"):
        shardmill.iter_examples(videos, "train/all", features=["rgb"])
    with pytest.raises(ValueError, match="0 <= index < count"):
        read(videos, shard=(2, 2))


@READERS
def test_a_missing_or_cut_shard_is_named_before_reading(copied, read):
    assert sorted(read(copied)) == EVERYONE
    shard = shards(copied, "train/all")[4]
    shard.write_bytes(shard.read_bytes()[:-20])
    with pytest.raises(shardmill.DataLossError, match=f"{shard.name}: .* cut or changed"):
        read(copied)
    shard.unlink()
    with pytest.raises(shardmill.DataLossError, match=f"{shard.name}: .* missing"):
        read(copied)


def test_a_shard_cut_between_records_is_never_a_short_epoch(copied):
    dataset = shardmill.load(copied, "train/all", batch_size=4)
    examples = shardmill.iter_examples(copied, "train/all")
    shard = shards(copied, "train/all")[4]
    plain = gzip.decompress(shard.read_bytes())
    compressor = zlib.compressobj(wbits=31)
    first = plain[: 16 + struct.unpack_from("<Q", plain)[0]]
    shard.write_bytes(compressor.compress(first) + compressor.flush(zlib.Z_FULL_FLUSH))
    with pytest.raises(tf.errors.OpError, match=shard.name):
        list(dataset)
    with pytest.raises(shardmill.DataLossError, match=f"{shard.name}: record 1"):
        list(examples)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4}, "format version 4, and this shardmill reads up to 3. Upgrade"),
        ({"splits": {"train": {}}}, "lacks the key 'shards'"),
        ({"rejected": {"path": "../secret", "num_bytes": 1}}, "outside the data set"),
    ],
)
def test_a_manifest_that_cannot_be_read_says_why(copied, change, message):
    (copied / "manifest.json").write_text(json.dumps(manifest(copied) | change))
    with pytest.raises(shardmill.ManifestError, match=message):
        shardmill.load(copied, "train/all")
