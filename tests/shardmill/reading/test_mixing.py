"""`mix` keeps its proportions, resumes exactly, and refuses readers that do not fit together."""

import itertools
import json
import pickle
import shutil

import numpy as np
import pytest

import shardmill
from shardmill.format.features import Feature
from shardmill.reading import mixing
from tests.shardmill.reading.numbered import write_numbered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZES = (300, 60)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Returns two data sets, whose feature `origin` is 0 in the first and 1 in the second."""
    root = tmp_path_factory.mktemp("mixing")
    steps = Feature("steps", shape=(None, 1), axes=("time", "channel"))
    for origin, size in enumerate(SIZES):
        extras = [
            (Feature("origin", "int64"), lambda n, origin=origin: origin),
            (steps, lambda n: np.arange(n % 5 + 3)[:, None]),
        ]
        write_numbered(root / str(origin), [[size // 3] * 3], extras=extras)
    return [root / "0", root / "1"]


def readers(folders, **options):
    return [shardmill.iter_examples(folder, "train", **options) for folder in folders]


def keys(elements):
    """Returns `(origin, n)` for each record of the examples or batches."""
    return [
        pair
        for element in elements
        for pair in zip(np.ravel(element["origin"]).tolist(), np.ravel(element["n"]).tolist())
    ]


def edited(folder, tmp_path, **changes):
    copied = shutil.copytree(folder, tmp_path / "edited")
    content = json.loads((copied / "manifest.json").read_text())
    (copied / "manifest.json").write_text(json.dumps(content | changes))
    return copied


def test_endless_readers_are_drawn_by_their_weights(folders):
    mixed = shardmill.mix(readers(folders, repeat=None, batch_size=4000), [1, 3])
    assert next(mixed)["origin"].mean() == pytest.approx(0.75, abs=0.03)
    with pytest.raises(TypeError, match="endless"):
        len(mixed)


def test_stop_all_gives_each_readers_own_examples_in_its_own_order(folders):
    given = readers(folders, shuffle=True, seed=1, temporal_crop=2, repeat=2, epoch=3)
    mixed = shardmill.mix(given, stop="all")
    examples = list(mixed)
    assert len(examples) == len(mixed) == mixed.position == 2 * sum(SIZES)
    for origin, reader in enumerate(given):
        np.testing.assert_equal([e for e in examples if e["origin"] == origin], list(reader))


@pytest.mark.parametrize("repeat", [1, None])
def test_the_mix_ends_with_the_first_reader_that_runs_out(folders, repeat):
    mixed = shardmill.mix(readers(folders[:1], repeat=repeat) + readers(folders[1:]))
    origins = [origin for origin, _ in keys(mixed)]
    assert origins.count(1) == 60 and 35 < origins.count(0) < 90
    assert len(mixed) == len(origins)
    assert list(mixed) == []


@pytest.mark.parametrize("stop", ["first", "all"])
def test_a_reader_with_the_weight_zero_is_not_read(folders, stop):
    mixed = shardmill.mix(readers(folders), [0, 0.1], stop=stop)
    assert keys(mixed) == keys(readers(folders)[1])


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_batches_hold_the_same_records_as_single_examples(folders, drop_remainder):
    examples = list(shardmill.mix(readers(folders), stop="all"))
    given = readers(folders, batch_size=50, drop_remainder=drop_remainder)
    mixed = shardmill.mix(given, stop="all")
    batches = list(mixed)
    assert len(batches) == len(mixed) == (7 if drop_remainder else 8)
    assert set(batches[0]["origin"]) == {0, 1} and isinstance(batches[0]["steps"], list)
    rows = [dict(zip(batch, row)) for batch in batches for row in zip(*batch.values())]
    np.testing.assert_equal(rows, examples[:350] if drop_remainder else examples)


def test_a_written_data_set_mixed_with_itself_keeps_its_values(videos):
    reader = shardmill.iter_examples(videos, "train/frames", batch_size=256)
    [mixed], [whole] = shardmill.mix([reader, reader], stop="all"), reader
    assert sorted(mixed["id"]) == sorted([*whole["id"], *whole["id"]])
    rows = [list(whole["id"]).index(video) for video in mixed["id"]]
    for name, column in whole.items():
        assert type(mixed[name]) is type(column)
        np.testing.assert_equal(list(mixed[name]), [column[row] for row in rows])


def test_supervised_batches_keep_inputs_and_labels_together(folders):
    options = {"features": ["n"], "as_supervised": True, "one_hot": True, "batch_size": 40}
    numbers, labels = next(shardmill.mix(readers(folders, **options)))
    assert labels.argmax(axis=1).tolist() == [[0, 0, 0, 1, 1, 2][n % 6] for n in numbers]


def test_the_seed_and_the_epoch_decide_the_draws(folders):
    def drawn(seed, epoch):
        return keys(shardmill.mix(readers(folders, epoch=epoch), seed=seed))

    assert drawn(1, 0) == drawn(1, 0)
    assert drawn(2, 0) != drawn(1, 0) != drawn(1, 1)


@pytest.mark.parametrize("stop", ["first", "all"])
def test_equal_parts_take_equally_many_steps_and_share_no_record(folders, stop):
    parts = []
    for rank, worker in itertools.product(range(2), range(4)):
        given = readers(folders, shard=[(rank, 2), (worker, 4)], equal_parts=True, shuffle=True)
        parts.append(keys(shardmill.mix(given, [2, 1], stop=stop)))
    assert len({len(part) for part in parts}) == 1
    assert len(set(itertools.chain(*parts))) == 8 * len(parts[0]) > 0


@pytest.mark.parametrize("stop", ["first", "all"])
@pytest.mark.parametrize(("batch_size", "taken"), [(None, 0), (None, 41), (7, 5), (7, 30), (7, 99)])
def test_a_state_or_a_pickle_continues_exactly(folders, stop, batch_size, taken):
    options = {"shuffle": True, "temporal_crop": 2, "batch_size": batch_size}
    before = shardmill.mix(readers(folders, epoch=2, **options), seed=5, stop=stop)
    list(itertools.islice(before, taken))
    after = shardmill.mix(readers(folders, **options), stop=stop)
    next(after)
    after.load_state_dict(json.loads(json.dumps(before.state_dict())))
    unpickled = pickle.loads(pickle.dumps(before))
    rest = list(before)
    assert len(after) == len(rest)
    np.testing.assert_equal(list(after), rest)
    np.testing.assert_equal(list(unpickled), rest)


def test_resuming_with_other_weights_repeats_and_loses_no_record(folders):
    before = shardmill.mix(readers(folders, batch_size=30), stop="all")
    seen = keys([next(before)])
    after = shardmill.mix(readers(folders), [9, 1], stop="all")
    after.load_state_dict(before.state_dict())
    assert sorted(seen + keys(after)) == sorted(keys(itertools.chain(*readers(folders))))


def test_a_refused_state_changes_nothing(folders):
    mixed = shardmill.mix(readers(folders))
    start = mixed.state_dict()
    other = shardmill.mix(readers([folders[0], folders[0]]))
    list(itertools.islice(other, 20))
    with pytest.raises(shardmill.VersionError, match="another data set"):
        mixed.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="a mix of 1 readers"):
        mixed.load_state_dict(shardmill.mix(readers(folders[:1])).state_dict())
    with pytest.raises(ValueError, match="the keys seed and readers"):
        mixed.load_state_dict(start["readers"][0])
    assert mixed.state_dict() == start


def test_a_batch_that_fails_halfway_is_tried_again(folders, monkeypatch):
    def fail_for_the_second_reader(options, *arguments):
        if options.selection.num_records == SIZES[1]:
            raise OSError("the store is away")
        return decode_batch(options, *arguments)

    decode_batch = mixing.decode_batch
    mixed = shardmill.mix(readers(folders, batch_size=20))
    with monkeypatch.context() as patched, pytest.raises(OSError, match="away"):
        patched.setattr(mixing, "decode_batch", fail_for_the_second_reader)
        next(mixed)
    assert keys(mixed) == keys(shardmill.mix(readers(folders)))


def test_mixed_sources_have_exact_shares_and_choose_anew_in_each_epoch(folders):
    sources = [shardmill.source(folder, "train") for folder in folders]
    mixed = shardmill.mix(sources, [0.75, 0.25], seed=1)
    first = keys(mixed.__getitems__(range(len(mixed))))
    assert len(set(first)) == len(mixed) == 240
    assert sum(origin for origin, _ in first) == 60
    assert keys(pickle.loads(pickle.dumps(mixed))) == first
    assert keys([mixed[-1]]) == first[-1:] and mixed.__getitems__([]) == []
    with pytest.raises(IndexError, match="240 records"):
        mixed[240]
    mixed.epoch = 1
    assert len(mixed) == 240 and set(keys(mixed)) != set(first)
    assert sources[0].epoch == 0
    assert len(shardmill.mix(sources, [1, 0])) == 300
    with pytest.raises(ValueError, match="only for iterators"):
        shardmill.mix(sources, stop="all")


@pytest.mark.parametrize(
    "weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")], ["1", "2"], 2]
)
def test_bad_weights_are_refused(folders, weights):
    with pytest.raises(ValueError, match="weights must be a list of 2 finite numbers"):
        shardmill.mix(readers(folders), weights)


def test_what_is_not_a_list_of_like_readers_is_refused(folders):
    [iterator, _], source = readers(folders), shardmill.source(folders[1], "train")
    with pytest.raises(TypeError, match="Examples, Source"):
        shardmill.mix([iterator, source])
    with pytest.raises(TypeError, match="a list of readers"):
        shardmill.mix(iterator)
    with pytest.raises(ValueError, match="at least one reader"):
        shardmill.mix([])
    with pytest.raises(ValueError, match="Reader 1 .* has no records"):
        shardmill.mix([iterator, shardmill.iter_examples(folders[1], "train[:0]")])
    with pytest.warns(UserWarning, match="differ in shard="):
        shardmill.mix([iterator, *readers(folders[1:], shard=(0, 2))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["n", "x", "label", "steps"]}, "has the features origin"),
        ({"max_frames": 4}, r"'steps' has shape=\[None, 1\] in the first, and shape=\[4, 1\]"),
        ({"one_hot": True}, "Only one of them has one_hot=True"),
        ({"classes": ["ant", "bee"]}, "The first has 4 classes, and the second has 2"),
        ({"batch_size": 2}, "the same batch_size"),
    ],
)
def test_readers_that_return_unlike_examples_are_refused(folders, options, message):
    with pytest.raises(ValueError, match=message):
        shardmill.mix(readers(folders[:1]) + readers(folders[1:], **options))


def test_other_classes_are_refused_unless_the_readers_align_them(folders, tmp_path):
    pair = [folders[0], edited(folders[1], tmp_path, classes=["bee", "ant", "cat", "dog"])]
    with pytest.raises(ValueError, match="label 0 means the class 'ant' in the first, and 'bee'"):
        shardmill.mix(readers(pair))
    assert len(shardmill.mix(readers(pair, classes=["ant", "bee"]), stop="all")) == 300
    assert len(shardmill.mix(readers(pair, features=["x"]), stop="all")) == 360


def test_other_scaling_of_a_returned_feature_gives_a_warning(folders, tmp_path):
    normalization = {"x": {"scale": 2.0, "offset": -1.0}}
    transform = {"path": "transform", "files": {}, "normalization": normalization}
    pair = [folders[0], edited(folders[1], tmp_path, transform=transform)]
    with pytest.warns(UserWarning, match="differ in the scaling of x,") as caught:
        shardmill.mix(readers(pair))
    assert caught[0].filename == __file__
    assert len(shardmill.mix(readers(pair, features=["n"]), stop="all")) == 360


def test_the_epoch_of_a_mix_of_iterators_is_its_readers(folders):
    mixed = shardmill.mix(readers(folders, epoch=2))
    assert mixed.epoch == mixed.state_dict()["epoch"] == 2
    with pytest.raises(AttributeError):
        mixed.epoch = 3
