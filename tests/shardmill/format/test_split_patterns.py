import pytest

import shardmill
from shardmill.format.split_patterns import matching

NAMES = ["train/all", "train/first_half", "Test", "test", "eval [1]", "2016/Training"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("train", ["train/all", "train/first_half"]),
        ("train/*", ["train/all", "train/first_half"]),
        ("*/all", ["train/all"]),
        ("*train*", ["train/all", "train/first_half", "2016/Training"]),
        ("test", ["test"]),
        ("TEST", ["Test", "test"]),
        ("eval [1]", ["eval [1]"]),
        ("tra", []),
    ],
)
def test_matching(pattern, expected):
    assert matching(pattern, NAMES) == expected


def test_the_readers_go_by_the_same_rule(videos):
    assert len(list(shardmill.iter_examples(videos, "*/ALL"))) == 106
    with pytest.raises(ValueError, match="unlike features: train/all and train/frames"):
        shardmill.load(videos, "train")
