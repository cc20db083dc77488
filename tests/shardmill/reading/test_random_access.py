import multiprocessing
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.outputs import shards, stored
from tests.shardmill.reading.numbered import iterated, loaded, write_numbered


@pytest.fixture(params=["gzip", "none"])
def folder(request, tmp_path):
    return write_numbered(tmp_path, [[700, 1, 299]], width=1000, compression=request.param)


def flip(path, share):
    data = bytearray(path.read_bytes())
    data[int(len(data) * share)] ^= 4
    path.write_bytes(data)


def test_a_source_gives_what_tensorflow_finds_at_that_position(videos):
    source, records = shardmill.source(videos, "train/all"), stored(videos, "train/all")
    assert len(source) == len(records) == 101
    positions = [100, 3, 3, -1, np.int64(57), *range(101)]
    for position, example in zip(positions, source.__getitems__(positions), strict=True):
        assert example["id"] == source[position]["id"] == records[position]["id"][0]
        np.testing.assert_array_equal(example["mean_rgb"], records[position]["mean_rgb"])
    assert [example["id"] for example in source] == [record["id"][0] for record in records]
    with pytest.raises(IndexError, match="101 records"):
        source[101]


def test_any_positions_from_threads_and_from_a_copy(folder):
    source, draw = shardmill.source(folder, "train"), random.Random(0)
    copy = pickle.loads(pickle.dumps(source))
    assert repr(copy) == repr(source) != repr(shardmill.source(folder, "train", classes=[1]))
    asked = [draw.choices(range(1000), k=draw.choice([0, 1, 2, 30, 400])) for _ in range(30)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(copy.__getitems__, asked))
    assert [[example["n"] for example in some] for some in found] == asked


def test_a_pickled_or_forked_iterator_goes_on_by_itself(folder):
    examples = shardmill.iter_examples(
        folder, "train", shuffle=True, shuffle_buffer=5, batch_size=9
    )
    next(examples)
    copy, (ours, theirs) = pickle.loads(pickle.dumps(examples)), multiprocessing.Pipe()

    def rest(batches):
        return [n for batch in batches for n in batch["n"].tolist()]

    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(rest(examples)))
    child.start()
    try:
        assert ours.poll(60)
        assert ours.recv() == rest(copy) == rest(examples) and examples.position == 1000
    finally:
        child.kill()


def test_what_is_skipped_is_not_read(folder):
    flip(shards(folder, "train")[0], 0.1)
    for read in (loaded, iterated):
        assert sorted(read(folder, shard=(1, 2))) == list(range(500, 1000))
        assert sorted(read(folder, "train[200:]")) == list(range(200, 1000))
    assert len(iterated(folder, position=400)) == 600
    with pytest.raises(tf.errors.OpError, match="is damaged"):
        loaded(folder, shard=(1, 2), pure_graph=True)


def test_every_reader_names_a_shard_with_a_flipped_byte(folder):
    shard = shards(folder, "train")[2]
    flip(shard, 0.5)
    for split in ("train", "train[:900]", "train[800:]"):
        with pytest.raises(tf.errors.OpError, match=shard.name):
            loaded(folder, split)
    examples = shardmill.iter_examples(folder, "train")
    for _ in range(2):  # asking again does not look like the end
        with pytest.raises(shardmill.DataLossError, match=f"{shard.name}: record \\d+ at offset"):
            list(examples)
    with pytest.raises(shardmill.DataLossError, match=shard.name):
        shardmill.source(folder, "train").__getitems__(range(800, 900))


def test_a_shard_that_vanishes_during_an_epoch_is_named(folder):
    dataset, shard = shardmill.load(folder, "train"), shards(folder, "train")[1]
    shard.unlink()
    with pytest.raises(tf.errors.OpError, match=shard.name):
        list(dataset)


def test_a_damaged_index_says_how_to_mend_it(tmp_path):
    folder = write_numbered(tmp_path, [[3]])
    flip(next(folder.glob("indexes/train/*")), 0.8)
    with pytest.raises(shardmill.DataLossError, match=r"\.index: .*`shardmill index`"):
        shardmill.source(folder, "train")[0]


def test_without_an_index_there_is_one_notice(tmp_path, caplog):
    folder = write_numbered(tmp_path, [[30, 30]], indexed=False)
    assert len(iterated(folder)) == 60 and not caplog.records
    assert [shardmill.source(folder, "train")[n]["n"] for n in (45, 2)] == [45, 2]
    assert iterated(folder, shard=(3, 4)) == list(range(45, 60))
    assert ["`shardmill index`" in record.message for record in caplog.records] == [True]
