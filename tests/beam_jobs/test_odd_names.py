"""Names that are not UTF-8, as old archives and other systems leave them."""

import os

import pytest

import shardmill
from beam_jobs import Audio, Yt8m, load_transform
from beam_jobs.cli import main
from tests import inputs

ODD = os.fsdecode(b"caf\xe9")


def check_commands(out):
    for name in ("verify", "info", "head", "report"):
        assert main([name, str(out)]) == 0


def test_a_class_a_file_and_an_output(tmp_path):
    clip = inputs.clip(inputs.tone(440))
    source = inputs.write_files(tmp_path / ODD, {f"{ODD}/{ODD}.wav": clip, f"dog/{ODD}.wav": b"x"})
    out = tmp_path / f"{ODD}-out"
    job = Audio(input=source, output=out, max_bad_records=1, append=True)
    assert job.run().written == 1 and job.run().status == "unchanged"
    [example] = shardmill.load(out, "train").as_numpy_iterator()
    assert example["id"] == b"caf\xe9/caf\xe9.wav"
    assert load_transform(out)(clip)["stft"][0] == pytest.approx(example["stft"])
    check_commands(out)


def test_a_split(tmp_path):
    inputs.write_videos(tmp_path / "in" / "a.tfrecord", 2)
    Yt8m(input=(tmp_path / "in").rename(tmp_path / ODD), output=tmp_path / "out").run()
    assert len(list(shardmill.load(tmp_path / "out", f"{ODD}/all"))) == 2
    check_commands(tmp_path / "out")
