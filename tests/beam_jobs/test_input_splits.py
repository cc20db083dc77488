"""Which split a TFRecord file's records go to."""

import pytest

from beam_jobs import UsageError, Yt8m
from tests.inputs import write_videos
from tests.outputs import decoded


def with_videos(folder, *names):
    for number, name in enumerate(names):
        write_videos(folder / name, 2, first=2 * number)
    return folder


def codes(result):
    return [warning.code for warning in result.plan.warnings]


@pytest.mark.parametrize(
    ("name", "split", "warnings"),
    [
        ("train/testimonials.tfrecord", "train", []),
        ("train/tester.tfrecord", "train", []),
        ("frames/tester.tfrecord", "test", []),  # as YouTube-8M names its files
        ("eval/tester.tfrecord", "test", []),
        ("bal_train/tester.tfrecord", "bal_train", []),
        ("frames/TestSet.tfrecord", "test", []),
        ("frames/training.tfrecord", "train", []),
        ("frames/traindata-1.tfrecord", "train", []),
        ("frames/trainval.tfrecord", "train", []),
        ("frames/validation.tfrecord", "frames", []),
        ("eval/2026-03-01/part.tfrecord", "eval", []),
        ("train/validate0001.tfrecord", "validate", ["split_unclear"]),
        ("2026-03-01/part.tfrecord", "2026-03-01", ["split_from_folder"]),
        ("holdout/part.tfrecord", "holdout", []),
    ],
)
def test_a_split_from_names(tmp_path, name, split, warnings):
    result = decoded(Yt8m, with_videos(tmp_path / "in", name), views="all")
    assert (result.counts, codes(result)) == ({f"{split}/all": 2}, warnings)


def test_a_holdout_that_can_move_nothing_names_the_remedy(tmp_path):
    source = with_videos(tmp_path / "in", "monday/a.tfrecord", "tuesday/b.tfrecord")
    [warning] = decoded(Yt8m, source, holdout="eval=0.5").plan.warnings
    assert "monday, tuesday" in warning.message and "--split train" in warning.message
    assert not decoded(Yt8m, source, holdout="eval=0.5", split="train").plan.warnings


@pytest.mark.parametrize("option", ["split", "holdout"])
def test_a_split_that_clashes_with_the_outputs_own_files_is_refused_at_once(option):
    value = "metadata/schema.pbtxt" + ("=0.1" if option == "holdout" else "")
    with pytest.raises(UsageError, match="the output has its own metadata/schema.pbtxt"):
        Yt8m(input="/in", output="/out", **{option: value})
