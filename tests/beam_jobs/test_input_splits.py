"""Which split a TFRecord file's records go to."""

import numpy as np
import pytest
import tensorflow as tf

from beam_jobs import Audio, UsageError, Yt8m
from tests.inputs import example, write_records, write_videos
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


def test_a_data_set_of_videos_as_input_keeps_its_splits(tmp_path):
    source = with_videos(tmp_path / "in", "train0.tfrecord", "train1.tfrecord", "eval/a.tfrecord")
    Yt8m(input=source, output=tmp_path / "out", views="all,first_half").run(quiet=True)
    assert decoded(Yt8m, tmp_path / "out/*/all").counts == {"train/all": 4, "eval/all": 2}
    assert decoded(Yt8m, tmp_path / "out/eval/all").counts == {"eval/all": 2}
    with pytest.raises(UsageError, match="split eval/first_half of a shardmill data set"):
        decoded(Yt8m, tmp_path / "out")


def test_a_data_set_of_spectrograms_as_input_keeps_its_splits(tmp_path):
    stfts = np.random.default_rng(0).random((20, 3, 4), np.float32)
    records = [example({"stft": tf.io.serialize_tensor(s).numpy(), "label": 0}) for s in stfts]
    source = write_records(tmp_path / "in/a.tfrecord", records)
    summary = Audio(input=source, output=tmp_path / "out", holdout="unseen=0.4").run(quiet=True)
    counts = {name: split["num_records"] for name, split in summary.splits.items()}
    assert decoded(Audio, tmp_path / "out").counts == counts and len(counts) == 2


@pytest.mark.parametrize("option", ["split", "holdout"])
def test_a_split_that_clashes_with_the_outputs_own_files_is_refused_at_once(option):
    value = "metadata/schema.pbtxt" + ("=0.1" if option == "holdout" else "")
    with pytest.raises(UsageError, match="the output has its own metadata/schema.pbtxt"):
        Yt8m(input="/in", output="/out", **{option: value})
