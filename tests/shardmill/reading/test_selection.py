"""Slices, classes, parts and the mixing of runs."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from tests.shardmill.reading.numbered import indexed, iterated, label_of, loaded, write_numbered

ALL_THREE = pytest.mark.parametrize("read", [loaded, iterated, indexed])


@pytest.fixture(scope="module", params=[True, False], ids=["index", "no index"])
def small(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return write_numbered(folder, [[20, 25, 20]], width=2000, indexed=request.param)


@pytest.fixture(scope="module")
def appended(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("appended"), [[10_000] * 2, *[[200]] * 30])


@ALL_THREE
def test_slices_go_by_stored_position(small, read):
    for split, expected in {
        "train[:90%]": range(58),  # 58.5 rounds to even, as in TFDS
        "train[90%:]": range(58, 65),
        "train[-20%:]": range(52, 65),
        "train[18:47]": range(18, 47),
        "TRAIN[-3:1000]": range(62, 65),
        "train[5:5]": [],
        "train[:2] + train[60:-3]": [0, 1, 60, 61],
    }.items():
        assert sorted(read(small, split)) == list(expected), split


def test_slices_of_any_cut_are_disjoint_and_whole(videos):
    def ids(split):
        return [e["id"] for e in shardmill.iter_examples(videos, split, features="id")]

    for cut in ("0%", "1%", "33.3%", "50%", "100%", "7", "103", "-1"):
        first, second = ids(f"*/all[:{cut}]"), ids(f"*/all[{cut}:]")
        assert sorted(first + second) == sorted(ids("*/all"))
    assert len(ids("*/all[100:103]")) == 3
    assert len(ids("train/all+validate/all[:80%]")) == 101 + 4


def test_a_slice_is_never_a_set_of_characters(tmp_path):
    path = write_numbered(tmp_path, [[10]]) / "manifest.json"
    path.write_text(path.read_text().replace('"train":', '"fold0/train":'))
    assert [len(shardmill.source(tmp_path, s)) for s in ("*[:80%]", "*[80%:]", "*[0:3]")] == [
        8,
        2,
        3,
    ]
    assert len(shardmill.source(tmp_path, "fold[01]")) == 10


@pytest.mark.parametrize("reader", ["load", "iter_examples", "source"])
def test_a_list_of_splits_gives_a_list(small, reader):
    readers = getattr(shardmill, reader)(small, ["train[:10]", "train[10:]"])
    assert list(map(len, readers)) == [10, 55]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train[:110%]", "between -100 and 100"),
        ("train[10:50%]", "both ends in percent"),
        ("train[60%:50%]", "ends before it starts"),
        ("train[:0.9]", "is not a valid slice"),
        ("train[::2]", "is not a valid slice"),
        ("train[:5][:2]", "is not a valid slice"),
        ("train+tset[:5]", "no split 'tset'"),
    ],
)
def test_a_wrong_slice_is_refused(small, split, message):
    with pytest.raises(ValueError, match=message):
        shardmill.source(small, split)


@ALL_THREE
def test_classes_are_kept_and_numbered_anew(small, read):
    numbers = read(small, "train[3:]", classes=["cat", 1])
    assert sorted(numbers) == [n for n in range(3, 65) if n % 6 >= 3]
    labels = read(small, "train[3:]", "label", classes=["cat", 1])
    assert labels == (2 - label_of(np.array(numbers))).tolist()
    assert read(small, classes=["dog"]) == []


@pytest.mark.parametrize("classes", [["eel"], [4], [-1], [0, "ant"], [], "ant", {0, 1}, [0.0]])
def test_wrong_classes_are_refused(small, classes):
    with pytest.raises(ValueError, match="classes"):
        shardmill.source(small, "train", classes=classes)


def test_class_weights_even_out_the_classes_in_keras(small):
    for split, counts in {"train": [33, 22, 10], "train[3:15]": [6, 4, 2]}.items():
        expected = {label: sum(counts) / 3 / count for label, count in enumerate(counts)}
        assert shardmill.class_weights(small, split) == pytest.approx(expected | {3: 1})
        two = [(counts[2] + counts[0]) / 2 / counts[label] for label in (2, 0)]
        assert shardmill.class_weights(small, split, classes=[2, 0]) == pytest.approx(
            dict(enumerate(two))
        )
    model = tf.keras.Sequential([tf.keras.layers.Dense(4, "softmax", kernel_initializer="zeros")])
    model.compile(loss="sparse_categorical_crossentropy")
    dataset = shardmill.load(small, "train", batch_size=65, as_supervised=True)
    history = model.fit(dataset, class_weight=shardmill.class_weights(small, "train"), verbose=0)
    assert history.history["loss"] == pytest.approx([np.log(4)], 1e-5)  # the mean weight is 1


@pytest.mark.parametrize("reader", ["load", "iter_examples"])
def test_equal_parts_take_the_same_number_of_steps(small, reader):
    def steps(**options):
        options |= {"batch_size": 11, "drop_remainder": True}
        parts = [
            getattr(shardmill, reader)(small, "train", shard=(i, 2), **options) for i in (0, 1)
        ]
        assert [len(part) for part in parts] == [sum(1 for _ in part) for part in parts]
        return list(map(len, parts))

    assert (steps(), steps(equal_parts=True)) == ([3, 2], [2, 2])


def test_ranks_and_workers_combine(small, appended):
    for folder, options, total in ((small, {"classes": [0, 2]}, 43), (appended, {}, 26_000)):
        parts = [
            iterated(folder, shard=[(rank, 2), (worker, 3)], equal_parts=True, **options)
            for rank, worker in itertools.product(range(2), range(3))
        ]
        assert {len(part) for part in parts} == {total // 6}
        assert len(set(itertools.chain(*parts))) == total // 6 * 6
    with pytest.raises(ValueError, match="65 records leave each of 66 parts empty"):
        iterated(small, shard=(0, 66), equal_parts=True)


# Both readers follow the same lanes. `load` traces a graph for each lane, so it gets fewer runs.
@pytest.mark.parametrize(("read", "later_runs"), [(loaded, 4), (iterated, 30)])
def test_appended_records_are_in_every_part_and_every_tenth(tmp_path, read, later_runs):
    appended = write_numbered(tmp_path, [[10_000] * 2, *[[6_000 // later_runs]] * later_runs])
    epoch = read(appended, shuffle=True, seed=0)
    parts = [read(appended, shuffle=True, seed=0, shard=(index, 4)) for index in range(4)]
    assert sorted(epoch) == sorted(itertools.chain(*parts)) == list(range(26_000))
    for some in (*np.split(np.array(epoch), 10), *parts):
        assert np.mean(np.array(some) >= 20_000) == pytest.approx(0.23, abs=0.03)


def test_more_runs_than_lanes_mix_too_and_resume(tmp_path):
    folder = write_numbered(tmp_path, [[100] * 3, *[[1]] * 300])
    options = {"shuffle": True, "seed": 1, "shuffle_buffer": 7, "repeat": 2}
    whole = iterated(folder, **options)
    assert sorted(whole[:600]) == sorted(whole[600:]) == list(range(600))
    for fifth in np.split(np.array(whole), 10):
        assert np.mean(fifth >= 300) == pytest.approx(0.5, abs=0.15)
    for position in (1, 333, 600, 1199):
        assert iterated(folder, position=position, **options) == whole[position:]


def test_an_iterator_over_runs_and_skipped_records_can_be_checkpointed(tmp_path):
    folder = write_numbered(tmp_path / "data", [[50, 50], [9], [9]])
    options = {"shuffle": True, "seed": 0, "shuffle_buffer": 4, "shard": (1, 3), "batch_size": 2}
    first, second = (iter(shardmill.load(folder, "train", **options)) for _ in range(2))
    next(first)
    saved = tf.train.Checkpoint(iterator=first).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(iterator=second).restore(saved)
    rests = [[n for batch in own for n in batch["n"].numpy()] for own in (first, second)]
    assert rests[0] == rests[1] and len(rests[0]) == 37


def test_an_epochs_number_gives_its_order(small):
    options = {"shuffle": True, "seed": 0}
    assert (
        iterated(small, epoch=1, repeat=2, **options) == iterated(small, repeat=3, **options)[65:]
    )
    orders = [loaded(small, epoch=epoch, **options) for epoch in (0, 1, 1)]
    assert orders[0] != orders[1] == orders[2]
