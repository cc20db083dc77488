"""`temporal_crop`, `temporal_samples` and `max_frames` on features with steps of every kind."""

import collections

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill.format.features import Feature
from tests.shardmill.reading.numbered import write_numbered

READERS = ["load", "iter_examples", "source"]
MASK = np.array([0, 1, 1, 0, 1, 1, 1, 0, 1])
# The numbers of real steps in each of the four records. A real step's value is its index plus 1.
COUNTS = {
    "video": [7, 2, 6, 4],
    "depth": [7, 2, 6, 4],
    "sound": [19, 9, 6, 0],
    "padded": [7, 2, 8, 0],
    "other": [3, 8, 8, 5],
}
LENGTHS = {name: f"num_{name}" for name in COUNTS} | {"depth": "num_video"}


def timed(name, steps, **fields):
    return Feature(name, shape=(steps, 2), axes=("time", "value"), **fields)


def counted(name, steps=None, **fields):
    def value_of(n):
        numbers = np.arange(1, 1 + (steps or COUNTS[name][n]))
        # The padding is not stored as zero, so that it shows if a reader takes it for real.
        return np.where(numbers <= COUNTS[name][n], numbers, 99)[:, None].repeat(2, axis=1)

    return timed(name, steps, length=LENGTHS[name], **fields), value_of


def length_of(name):
    return Feature(LENGTHS[name], "int64"), COUNTS[name].__getitem__


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    raw = {"encoding": "raw", "stored_dtype": "uint8"}
    extras = [
        counted("video", **raw),
        counted("depth"),
        counted("sound", encoding="raw", stored_dtype="float32"),
        counted("padded", 8, **raw),
        counted("other", 8),
        *map(length_of, ("video", "sound", "padded", "other")),
        (timed("gaps", 9, mask="mask"), lambda n: np.arange(1, 10)[:, None].repeat(2, axis=1)),
        (Feature("mask", "int64", (9,), ("time",)), lambda n: MASK),
        (Feature("dates", "int64", (8,), ("time",)), lambda n: np.arange(1, 9)),
    ]
    return write_numbered(tmp_path_factory.mktemp("steps"), [[4]], extras=extras)


def read(reader, folder, epochs=1, split="train", **options):
    """Returns the examples of several epochs, in NumPy."""
    if reader == "source":
        sources = (shardmill.source(folder, split, epoch=n, **options) for n in range(epochs))
        return [example for source in sources for example in source]
    examples = getattr(shardmill, reader)(folder, split, repeat=epochs, **options)
    return list(examples.as_numpy_iterator() if reader == "load" else examples)


def real_steps(example, name, count):
    """Returns the indices of a feature's chosen steps, after checking its padding and length."""
    values, length = example[name], min(count, COUNTS[name][example["n"]])
    assert values.shape == (count, 2) and values.dtype == np.float32
    assert example[LENGTHS[name]] == length
    assert not values[length:].any()
    steps = (values[:length, 0].astype(int) - 1).tolist()
    assert set(steps) <= set(range(COUNTS[name][example["n"]]))
    return steps


@pytest.mark.parametrize("reader", READERS)
def test_a_crop_is_consecutive_uniform_and_at_one_place_in_all_features(folder, reader):
    starts = collections.Counter()
    for example in read(reader, folder, 200, temporal_crop=4, seed=0):
        earliest, latest = 0, 1
        for name, counts in COUNTS.items():
            steps = real_steps(example, name, 4)
            start, num_starts = min(steps, default=0), max(counts[example["n"]] - 4, 0) + 1
            assert steps == list(range(start, start + len(steps)))
            earliest = max(earliest, start / num_starts)
            latest = min(latest, (start + 1) / num_starts)
        assert earliest < latest
        np.testing.assert_array_equal(example["video"], example["depth"])
        np.testing.assert_array_equal(example["dates"], example["padded"][:, 0])
        assert example["gaps"][:, 0].tolist() in ([2, 3, 5, 6], [3, 5, 6, 7], [5, 6, 7, 9])
        assert example["mask"].all()
        if example["n"] == 0:
            starts[real_steps(example, "video", 4)[0]] += 1
    assert sorted(starts) == [0, 1, 2, 3]
    assert all(30 <= count <= 70 for count in starts.values())


@pytest.mark.parametrize("reader", READERS)
def test_samples_come_from_each_features_own_steps(folder, reader):
    names = ["n", *COUNTS, *dict.fromkeys(LENGTHS.values())]
    seen = set()
    for example in read(reader, folder, 50, temporal_samples=4, seed=0, features=names):
        steps = {name: real_steps(example, name, 4) for name in COUNTS}
        assert all(own == sorted(set(own)) for own in steps.values())
        assert steps["video"] == steps["depth"]
        if example["n"] == 2:
            assert steps["video"] == steps["sound"] and steps["padded"] == steps["other"]
        seen.update(steps["sound"])
    assert seen == set(range(19))


@pytest.mark.parametrize("reader", READERS)
def test_max_frames_cuts_each_feature_and_comes_before_a_crop(folder, reader):
    for example in read(reader, folder, max_frames=8):
        for name in ("video", "sound"):
            count = min(8, COUNTS[name][example["n"]])
            assert real_steps(example, name, 8) == list(range(count))
    examples = read(reader, folder, 30, "train[:1]", max_frames=5, temporal_crop=4, seed=0)
    assert {real_steps(example, "sound", 4)[0] for example in examples} == {0, 1}


@pytest.mark.parametrize("reader", ["load", "iter_examples"])
@pytest.mark.parametrize("option", ["temporal_crop", "temporal_samples"])
def test_the_steps_do_not_depend_on_the_features_that_are_read(folder, reader, option):
    options = {option: 4, "seed": 3}
    names = ["depth", "num_sound", "num_other", *(["dates"] if option == "temporal_crop" else [])]
    some = read(reader, folder, 5, features=names, **options)
    for few, whole in zip(some, read(reader, folder, 5, **options), strict=True):
        np.testing.assert_equal(few, {name: whole[name] for name in names})


def test_a_batch_without_any_step_is_all_padding(folder):
    [batch] = shardmill.load(folder, "train[3:]", batch_size=1, temporal_crop=3)
    assert batch["sound"].shape == (1, 3, 2) and not batch["sound"].numpy().any()
    assert batch["num_sound"].numpy().tolist() == [0]


@pytest.mark.parametrize("reader", READERS)
def test_crops_follow_the_seed_and_the_epoch(folder, reader):
    def crops(**options):
        examples = getattr(shardmill, reader)(
            folder, "train", features=["sound"], temporal_crop=2, **options
        )
        return [float(example["sound"][0, 0]) for example in examples]

    first = crops(seed=1)
    assert first == crops(seed=1)
    assert first != crops(seed=2) and first != crops(seed=1, epoch=1)


def test_crops_survive_resuming(folder, tmp_path):
    options = {"features": ["sound"], "temporal_crop": 2, "seed": 0, "shuffle": True, "repeat": 6}
    whole = list(shardmill.iter_examples(folder, "train", **options))
    resumed = shardmill.iter_examples(folder, "train", position=7, **options)
    np.testing.assert_equal(list(resumed), whole[7:])

    before, after = (iter(shardmill.load(folder, "train", batch_size=3, **options)) for _ in "ab")
    next(before)
    saved = tf.train.Checkpoint(batches=before).save(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(batches=after).restore(saved)
    for one, other in zip(before, after, strict=True):
        np.testing.assert_array_equal(one["sound"], other["sound"])


def seeded_samples(reader, folder):
    examples = read(reader, folder, temporal_samples=3, seed=7)
    return [example["depth"][:, 0].astype(int).tolist() for example in examples]


def write_shared_steps(folder):
    extras = [counted("video"), counted("depth"), length_of("video")]
    return write_numbered(folder, [[4]], extras=extras)


@pytest.mark.parametrize(
    ("reader", "expected"),
    [
        ("load", [[2, 3, 6], [1, 2, 0], [3, 4, 5], [1, 3, 4]]),
        ("iter_examples", [[4, 5, 7], [1, 2, 0], [1, 2, 4], [1, 3, 4]]),
        ("source", [[4, 5, 7], [1, 2, 0], [1, 2, 4], [1, 3, 4]]),
    ],
)
def test_seeded_samples_stay_the_same_from_release_to_release(tmp_path, reader, expected):
    tf.random.set_seed(None)  # tf.data mixes in any global seed, which another test may have set
    assert seeded_samples(reader, write_shared_steps(tmp_path)) == expected


@pytest.mark.parametrize("reader", READERS)
def test_a_crop_that_cannot_be_made_is_refused(folder, tmp_path, reader):
    with pytest.raises(ValueError, match="temporal_samples and temporal_crop both"):
        read(reader, folder, temporal_crop=2, temporal_samples=2)
    for count in (0, -1, 2.5):
        with pytest.raises(ValueError, match="temporal_crop must be a whole number of 1 or more"):
            read(reader, folder, temporal_crop=count)
    with pytest.raises(ValueError, match="temporal_crop needs a time axis"):
        read(reader, write_numbered(tmp_path, [[1]]), temporal_crop=2)
