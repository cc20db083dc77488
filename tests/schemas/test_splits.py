import collections

import pytest

from schemas import splits
from schemas.errors import BadRecord


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train0123.tfrecord", "train"),
        ("trainte.tfrecord", "train"),
        ("validateZ9.tfrecord", "validate"),
        ("yt8m_Test-01.tfrecord.gz", "test"),
        ("training-00001.tfrecord", "train"),
        ("testset.tfrecord", "test"),
        ("contest.tfrecord", None),
        ("testimonials.tfrecord", None),
        ("trainers_day.tfrecord", None),
        ("-0.tfrecord", None),
    ],
)
def test_from_file_name(name, split):
    assert splits.from_file_name(name) == split


@pytest.mark.parametrize(
    "name",
    [
        *("", "..", "a/../b", "/abs", ".hidden", "a\\b", "a" * 256, "lost+found", "a/__MACOSX"),
        *("transform_fn", "metadata/schema.pbtxt", "metadata/schema.pbtxt/a"),
        "inputs-0123abcd.jsonl.gz",
    ],
)
def test_a_split_stays_below_the_output(name):
    with pytest.raises(ValueError, match="cannot name a split"):
        splits.checked(name)


def test_holdout_gives_the_shares_and_leaves_evaluation_alone():
    holdout = ["eval=0.1", "test=20%"]
    counts = collections.Counter(
        splits.held_out("train", f"a/{n}.wav", holdout) for n in range(5000)
    )
    assert [round(counts[name] / 5000, 1) for name in ("train", "eval", "test")] == [0.7, 0.1, 0.2]
    assert {splits.held_out("val", f"{n}", holdout) for n in range(50)} == {"val"}
    assert all(
        splits.held_out("train", f"{n}", holdout) == splits.held_out("train", f"{n}", holdout[::-1])
        for n in range(50)
    )


@pytest.mark.parametrize(
    "shares", [["eval"], ["eval=1"], ["a=0.6", "b=0.5"], ["retrain=0.1"], ["a=nan"]]
)
def test_wrong_holdouts(shares):
    with pytest.raises(ValueError):
        splits.parse_holdout(shares)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["clips", "real"], [], ("train", "real")),
        (["clips", "Validation", "fake"], [], ("validation", "fake")),
        (["clips", "test", "fake", "speaker1"], [], ("test", "fake")),
        (["clips", "fake", "speaker1"], ["fake", "real"], ("train", "fake")),
        (["vehicles", "train"], ["bus", "train"], ("train", "train")),
    ],
)
def test_a_clips_split_and_class(folders, classes, expected):
    assert splits.split_and_class(folders, classes) == expected


def test_a_clip_needs_a_class_folder():
    with pytest.raises(BadRecord, match="--classes"):
        splits.split_and_class(["clips", "train"], [])
