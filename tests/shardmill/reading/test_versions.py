"""Readers of a data set that changes: earlier versions, and resuming from a saved state."""

import itertools
import json
import pickle
import shutil
import types

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import beam_jobs
import shardmill
from beam_jobs.output.indexing import add_indexes
from tests.inputs import write_videos
from tests.release.cases import CASES
from tests.shardmill.reading.numbered import write_numbered

SPLIT = "train/all"
SHUFFLED = {"shuffle": True, "shuffle_buffer": 4}


def ids(examples):
    return [bytes(np.asarray(example["id"]).item()) for example in examples]


def numbers(examples):
    return [int(example["n"]) for example in examples]


def saved(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def resumed(state, *arguments, **options):
    iterator = shardmill.iter_examples(*arguments, **options)
    iterator.load_state_dict(state)
    return iterator


def all_readers(folder, **options):
    return [
        shardmill.load(folder, SPLIT, prefetch=1, **options).as_numpy_iterator(),
        shardmill.iter_examples(folder, SPLIT, **options),
        iter(shardmill.source(folder, SPLIT, **options)),
    ]


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """Writes 60 videos, appends 21, and overwrites them with 7 others, keeping two versions.

    Returns the data set as `overwritten`, and copies of it as it was `written` and `appended`.
    `through` has what each reader gave that began on version 1 and ended after the overwrite.
    """
    root = tmp_path_factory.mktemp("changed")
    out = root / "out"

    def run(name, count, first, **options):
        write_videos(root / name, count, first)
        options |= {"views": "all", "normalize": "zscore", "num_shards": 20, "workers": 1}
        beam_jobs.Yt8m(input=(root / name).parent, output=out, **options).run(quiet=True)

    run("in/train0.tfrecord", 60, 0, keep_versions=2)
    written = shutil.copytree(out, root / "written")
    run("in/train1.tfrecord", 21, 100, append=True)
    appended = shutil.copytree(out, root / "appended")
    readers = all_readers(out, version=1)
    begun = [[next(reader)] for reader in readers]
    run("other/train2.tfrecord", 7, 200, overwrite=True)
    through = [[*first, *rest] for first, rest in zip(begun, readers)]
    return types.SimpleNamespace(
        written=written, appended=appended, overwritten=out, through=through
    )


def test_a_pinned_reader_finishes_its_epoch_through_an_overwrite(changed):
    for found, reader in zip(changed.through, all_readers(changed.written), strict=True):
        assert len(set(ids(found))) == 60
        np.testing.assert_equal(found, list(reader))


@pytest.mark.parametrize(
    ("version", "copy", "count"),
    [(1, "written", 60), (2, "appended", 81), (3, "overwritten", 7), (None, "overwritten", 7)],
)
def test_each_reader_gives_a_version_as_it_was(changed, version, copy, count):
    then = all_readers(getattr(changed, copy))
    for reader, expected in zip(all_readers(changed.overwritten, version=version), then):
        found = list(reader)
        assert len(found) == count
        np.testing.assert_equal(found, list(expected))
    assert shardmill.source(changed.overwritten, SPLIT, version=version).version == (version or 3)


def test_the_helpers_of_the_readers_take_a_version(changed):
    now, then = changed.overwritten, changed.written
    example = next(shardmill.iter_examples(then, SPLIT))
    expected = shardmill.unscale(then, example)["mean_rgb"]
    assert np.array_equal(shardmill.unscale(now, example, version=1)["mean_rgb"], expected)
    assert not np.array_equal(shardmill.unscale(now, example)["mean_rgb"], expected)
    weights = shardmill.class_weights(then, SPLIT)
    assert shardmill.class_weights(now, SPLIT, version=1) == weights
    with beam.Pipeline(FnApiRunner()) as pipeline:
        records = pipeline | beam_jobs.ReadDataset(now, SPLIT, version=1)
        found = records | beam.MapTuple(lambda _, record: record["id"])
        assert_that(found, equal_to(ids(shardmill.iter_examples(then, SPLIT))))


@pytest.mark.parametrize("reader", ["load", "iter_examples", "source"])
def test_a_version_that_is_not_there_is_named(changed, reader):
    with pytest.raises(shardmill.VersionError, match="has no version 4"):
        getattr(shardmill, reader)(changed.overwritten, SPLIT, version=4)


@pytest.mark.parametrize("later", ["appended", "overwritten"])
def test_ranks_and_workers_finish_the_epoch_that_they_began(changed, later):
    seen = []
    for rank, worker in itertools.product(range(2), range(3)):
        options = {"shard": [(rank, 2), (worker, 3)], **SHUFFLED}  # Each draws its own seed.
        before = shardmill.iter_examples(changed.written, SPLIT, **options)
        seen += ids(itertools.islice(before, 3 + worker))
        after = resumed(saved(before), getattr(changed, later), SPLIT, **options)
        assert (after.version, len(after), saved(after)) == (1, 7 - worker, saved(before))
        rest = list(after)
        np.testing.assert_equal(rest, list(before))
        seen += ids(rest)
    assert sorted(seen) == sorted(ids(shardmill.iter_examples(changed.written, SPLIT)))


@pytest.mark.parametrize("done", [0, 1, 13, 14, 27])
def test_a_state_resumes_anywhere_and_replaces_the_seed_and_the_epoch(tmp_path, done):
    folder = write_numbered(tmp_path, [[20, 20], [9]])
    options = {"classes": ["bee", np.int64(0)], "repeat": 2, "batch_size": 3, **SHUFFLED}
    before = shardmill.iter_examples(folder, "train", seed=np.int64(5), epoch=3, **options)
    list(itertools.islice(before, done))
    after = shardmill.iter_examples(folder, "train", seed=6, **options)
    next(after)
    after.load_state_dict(saved(before))
    copy = pickle.loads(pickle.dumps(after))
    copy.load_state_dict(saved(after))
    rest = list(before)
    assert len(rest) == 28 - done
    np.testing.assert_equal([list(after), list(copy)], [rest, rest])
    assert list(resumed(saved(before), folder, "train", **options)) == []


@pytest.mark.parametrize(
    "other",
    [
        {"split": "train[:9]"},
        {"classes": [0]},
        {"shard": (1, 2)},
        {"equal_parts": True},
        {"shuffle": False},
        {"shuffle_buffer": 5},
    ],
)
def test_a_state_is_refused_with_an_argument_that_changes_the_order(tmp_path, other):
    options = {"path": write_numbered(tmp_path, [[20]]), "split": "train", **SHUFFLED}
    state = saved(shardmill.iter_examples(**options))
    with pytest.raises(ValueError, match=f"saved with {next(iter(other))}="):
        resumed(state, **options | other)


def test_a_state_of_other_records_is_refused_and_changes_nothing(tmp_path):
    state = saved(shardmill.iter_examples(write_numbered(tmp_path / "a", [[9]]), "train"))
    iterator = shardmill.iter_examples(write_numbered(tmp_path / "b", [[9]], width=2), "train")
    next(iterator)
    with pytest.raises(shardmill.VersionError, match="belongs to another data set"):
        iterator.load_state_dict(state)
    for wrong in (None, {}, {"position": 3}, state | {"arguments": None}):
        with pytest.raises(ValueError, match="needs a dict from the iterator's state_dict"):
            iterator.load_state_dict(wrong)
    assert numbers(iterator) == list(range(1, 9))


def test_a_state_whose_version_is_gone_resumes_only_on_the_same_records(changed, tmp_path):
    folder = shutil.copytree(changed.appended, tmp_path / "out")
    old, whole = (shardmill.iter_examples(folder, split) for split in (f"{SPLIT}[:50]", SPLIT))
    next(old)
    content = json.loads((folder / "manifest.json").read_text())
    content |= {"dataset_version": 3, "history": [content["history"][-1] | {"version": 3}]}
    content["splits"] = shardmill.read_manifest(changed.written)["splits"]
    (folder / "manifest.json").write_text(json.dumps(content))
    after = resumed(saved(old), folder, f"{SPLIT}[:50]")
    assert (after.version, ids(after)) == (3, ids(old))
    with pytest.raises(shardmill.VersionError, match=r"version 2 of .* is gone.*epoch again"):
        resumed(saved(whole), folder, SPLIT)


def test_a_state_outlasts_the_indexing_of_format_1(tmp_path):
    folder = shutil.copytree(CASES["har"].data, tmp_path / "data")
    before = shardmill.iter_examples(folder, "train", shuffle=True)
    next(before)
    state, rest = saved(before), list(before)
    assert rest and add_indexes(str(folder))[0]
    np.testing.assert_equal(list(resumed(state, folder, "train", shuffle=True)), rest)
