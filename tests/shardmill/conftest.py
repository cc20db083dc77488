import shutil

import pytest

from beam_jobs import Yt8m
from tests.inputs import write_videos


@pytest.fixture(scope="package")
def videos(tmp_path_factory):
    """101 training videos in 11 shards a view, more than are read at once, and 5 others."""
    folder = tmp_path_factory.mktemp("videos")
    write_videos(folder / "in" / "train0.tfrecord", 101)
    write_videos(folder / "in" / "validate0.tfrecord", 5, first=200)
    views = "all,first_half,frames"
    Yt8m(
        input=folder / "in", output=folder / "out", views=views, num_shards=11, normalize="zscore"
    ).run()
    return folder / "out"


@pytest.fixture
def copied(videos, tmp_path):
    return shutil.copytree(videos, tmp_path / "copy [1]")
