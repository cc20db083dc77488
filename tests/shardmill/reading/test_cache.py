"""`cache_dir` and `cache_size`. A local folder stands for the store."""

import errno
import itertools
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import time

import pytest
import tensorflow as tf

import shardmill
from shardmill import storage
from shardmill.reading import cache
from tests.shardmill.reading.numbered import indexed, iterated, loaded, write_numbered

READERS = [iterated, indexed, loaded]
ALL = list(range(120))
# The forked children run only the NumPy readers, and never touch TensorFlow's threads.
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def data(tmp_path):
    return write_numbered(tmp_path / "data", [[30] * 4], width=64, compression="none")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Returns a function that lists the shards that any process has downloaded so far."""
    log, download = tmp_path / "downloads", cache._download
    log.touch()

    def logged(file, target):
        with log.open("a") as lines:
            lines.write(f"{file.path}\n")
        download(file, target)

    monkeypatch.setattr(cache, "_download", logged)
    return lambda: [path for path in log.read_text().split() if path.endswith(".tfrecord")]


def shards_of(data):
    return shardmill.read_manifest(data).shards


def copy_of(shard, folder):
    return folder / "shardmill-cache" / f"{shard.sha256}.copy"


def cached(data, folder):
    return [copy_of(shard, folder).exists() for shard in shards_of(data)]


def used_bytes(folder):
    return sum(path.stat().st_size for path in (folder / "shardmill-cache").iterdir())


def flip_byte(path, position):
    """Damages a file as a failing disk would, without changing its size or its time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def let_file_times_advance():
    time.sleep(0.02)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("read", READERS)
def test_the_second_reading_needs_only_the_manifest(tmp_path, folder, read, has_index):
    data = write_numbered(tmp_path / "data", [[30, 20], [25]], indexed=has_index)
    options = {"split": "train[5:]", "classes": ["bee", "ant"]}
    if read is not indexed:
        options |= {"shuffle": True, "seed": 3, "repeat": 2}
    expected = read(data, **options)
    assert read(data, cache_dir=folder, **options) == expected
    shutil.rmtree(data / "train")
    shutil.rmtree(data / "indexes")
    assert read(data, cache_dir=folder, **options) == expected


@pytest.mark.parametrize("room", [0, 2])
@pytest.mark.parametrize("read", READERS)
def test_a_small_cache_keeps_what_fits(data, folder, downloads, caplog, read, room):
    size = (room + 0.5) * shards_of(data)[0].num_bytes
    for _ in range(3):
        assert sorted(read(data, cache_dir=folder, cache_size=size)) == ALL
        assert used_bytes(folder) <= size
        let_file_times_advance()
    assert len(downloads()) == sum(cached(data, folder)) == room
    assert caplog.text.count("has no room") == 1


def test_the_oldest_unused_copies_make_room_and_other_files_stay(tmp_path, data, folder):
    other = write_numbered(tmp_path / "other", [[29]], width=64, compression="none")
    source = shardmill.source(data, "train", cache_dir=folder)
    for position in (0, 30, 60, 90, 0):
        source[position]
        let_file_times_advance()
    size = used_bytes(folder)
    foreign = [folder / "notes", folder / "shardmill-cache/notes.partial"]
    for path in foreign:
        path.write_text("mine")
    assert iterated(other, cache_dir=folder, cache_size=size) == ALL[:29]
    assert cached(data, folder) == [True, False, True, True]
    assert cached(other, folder) == [True]
    shardmill.source(data, "train", cache_dir=folder, cache_size=0)
    assert {path.name for path in folder.glob("*/*")} == {"lock", "notes.partial"}
    assert [path.read_text() for path in foreign] == ["mine", "mine"]


def test_mixed_data_sets_do_not_evict_each_other(tmp_path, data, folder, downloads):
    other = write_numbered(tmp_path / "other", [[29] * 4], width=64, compression="none")
    size = 3.5 * shards_of(data)[0].num_bytes
    sources = [
        shardmill.source(path, "train", cache_dir=folder, cache_size=size) for path in (data, other)
    ]
    for position, source in itertools.product([0, 35, 70, 105] * 3, sources):
        assert source[position]["n"] == position
    assert len(downloads()) == 3


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("read", READERS)
def test_a_damaged_copy_is_replaced(tmp_path, folder, read, has_index):
    data = write_numbered(tmp_path / "data", [[30] * 3], 64, "none", has_index)
    expected = read(data, cache_dir=folder)
    shards = shards_of(data)
    flip_byte(copy_of(shards[0], folder), -20)
    shutil.copyfile(data / shards[2].path, copy_of(shards[1], folder))
    for _ in range(2):
        assert read(data, cache_dir=folder) == expected
    for shard in shards:
        assert copy_of(shard, folder).read_bytes() == (data / shard.path).read_bytes()


@pytest.mark.parametrize("read", READERS)
def test_a_download_with_another_hash_is_refused(data, folder, read):
    first, second, *_ = shards_of(data)
    # The other shard's records have sound checksums, so only the hash can tell.
    shutil.copyfile(data / second.path, data / first.path)
    with pytest.raises((shardmill.DataLossError, tf.errors.OpError), match=f"{first.path}: its"):
        read(data, cache_dir=folder)
    assert not list(folder.glob(f"*/{first.sha256}*"))


def test_processes_download_each_shard_once(data, folder, downloads):
    barrier = FORK.Barrier(4)

    def rank():
        barrier.wait()
        assert sorted(iterated(data, cache_dir=folder)) == ALL

    ranks = [FORK.Process(target=rank) for _ in range(4)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 4
    assert sorted(downloads()) == [str(data / shard.path) for shard in shards_of(data)]


def test_a_killed_download_is_done_again(data, folder):
    def killed():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        indexed(data, cache_dir=folder)

    process = FORK.Process(target=killed)
    process.start()
    process.join()
    assert len(list(folder.glob("*/*.partial"))) == 1
    assert indexed(data, cache_dir=folder) == ALL
    assert all(cached(data, folder)) and not list(folder.glob("*/*.partial"))


def test_a_full_disk_leaves_the_shards_in_the_store(data, folder, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert indexed(data, cache_dir=folder) == ALL
    assert used_bytes(folder) == 0 and "has no room" in caplog.text


def test_a_failure_of_the_store_does_not_end_the_caching(data, folder, monkeypatch):
    def unreachable(path, size):
        raise OSError(errno.EIO, "no answer", path)

    source = shardmill.source(data, "train", cache_dir=folder)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no answer"):
        patch.setattr(storage, "open_read", unreachable)
        source[0]
    assert source[0]["n"] == 0 and cached(data, folder)[0]


def test_a_pickled_source_outlives_its_cache_folder(data, folder):
    source = shardmill.source(data, "train", cache_dir=folder)
    assert repr(source) == repr(shardmill.source(data, "train"))
    shutil.rmtree(folder)
    assert pickle.loads(pickle.dumps(source))[31]["n"] == 31
    assert cached(data, folder) == [False, True, False, False]


def test_a_state_is_the_same_with_a_cache(data, folder):
    plain, caching = (
        shardmill.iter_examples(data, "train", shuffle=True, seed=1, **options)
        for options in ({}, {"cache_dir": folder})
    )
    list(itertools.islice(plain, 50))
    caching.load_state_dict(plain.state_dict())
    assert caching.state_dict() == plain.state_dict()
    assert [example["n"] for example in caching] == [example["n"] for example in plain]
    assert all(cached(data, folder))


def test_a_saved_tensorflow_iterator_resumes_with_a_cache(tmp_path, data, folder):
    options = {"batch_size": 5, "prefetch": 1, "num_parallel_calls": 1}
    plain = iter(shardmill.load(data, "train", **options))
    next(plain)
    saved = tf.train.Checkpoint(iterator=plain).write(str(tmp_path / "saved"))
    caching = iter(shardmill.load(data, "train", cache_dir=folder, **options))
    tf.train.Checkpoint(iterator=caching).read(saved)
    assert [list(batch["n"].numpy()) for batch in caching] == [
        list(batch["n"].numpy()) for batch in plain
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_dir": "s3://bucket/cache"}, "must be a local folder"),
        ({"cache_dir": ""}, "must be the path of a folder"),
        ({"cache_dir": True}, "must be the path of a folder"),
        ({"cache_dir": None, "cache_size": 5}, "pass cache_dir too"),
        ({"cache_size": "5GB"}, "must be a number of bytes"),
        ({"cache_size": -1}, "must be a number of bytes"),
        ({"pure_graph": True}, "pure_graph cannot be combined"),
        ({"storage_options": {"anon": True}}, "only for URLs"),
    ],
)
def test_bad_arguments_are_refused(data, folder, options, message):
    with pytest.raises(ValueError, match=message):
        shardmill.load(data, "train", **{"cache_dir": folder} | options)


def test_an_unusable_folder_is_named_at_once(data):
    with pytest.raises(OSError, match=r"cache_dir cannot be used.*manifest\.json"):
        shardmill.source(data, "train", cache_dir=data / "manifest.json")


def test_a_manifests_hash_cannot_name_another_file(data, folder):
    content = json.loads((data / "manifest.json").read_text())
    content["splits"]["train"]["shards"][0]["sha256"] = "../mine"
    (data / "manifest.json").write_text(json.dumps(content))
    with pytest.raises(shardmill.DataLossError, match="is not a SHA-256"):
        shardmill.source(data, "train", cache_dir=folder)
