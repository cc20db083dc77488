"""The Keras example learns the demo's videos. tests/loaders runs the PyTorch example."""

import re
import runpy

import numpy as np
import pytest

import beam_jobs
from beam_jobs.cli import synthetic
from tests.docs.pages import ROOT

EXAMPLE = str(ROOT / "examples/train_video_keras.py")


def test_the_keras_example_learns_the_demos_videos(tmp_path, monkeypatch, capsys):
    frames, vocabulary, output = tmp_path / "frames", tmp_path / "vocabulary.csv", tmp_path / "out"
    synthetic.demo_videos(frames)
    synthetic.demo_vocabulary(vocabulary)
    beam_jobs.run("yt8m", input=frames, output=output, vocabulary=vocabulary, normalize="zscore")
    monkeypatch.setattr("sys.argv", [EXAMPLE, str(output)])
    runpy.run_path(EXAMPLE, run_name="__main__")
    scores = re.search(r"GAP (\S+), and (\S+) by guessing", capsys.readouterr().out)
    assert float(scores[1]) > 0.7
    assert float(scores[2]) < 0.3


def test_gap_ranks_the_guesses_of_all_videos_together():
    gap = runpy.run_path(EXAMPLE)["gap"]
    scores = np.array([[0.9, 0.6, 0.1], [0.2, 0.8, 0.7]])
    labels = np.array([[1, 0, 1], [0, 0, 1]])
    # The first and the third of the four guesses are right, and one label is never guessed.
    assert gap(scores, labels, top=2) == pytest.approx((1 / 1 + 2 / 3) / 3)
