import shutil

import pytest

from beam_jobs import Yt8m
from tests.inputs import write_videos


@pytest.fixture(scope="package")
def videos(tmp_path_factory):
    """Returns a data set of 101 training videos and 5 validation videos.

    Each training view has 11 shards, which is more than the readers open at once.
    """
    folder = tmp_path_factory.mktemp("videos")
    write_videos(folder / "in" / "train0.tfrecord", 101)
    write_videos(folder / "in" / "validate0.tfrecord", 5, first=200)
    options = {"views": "all,first_half,frames", "num_shards": 11, "normalize": "zscore"}
    Yt8m(input=folder / "in", output=folder / "out", workers=1, **options).run(quiet=True)
    return folder / "out"


@pytest.fixture
def copied(videos, tmp_path):
    return shutil.copytree(videos, tmp_path / "copy [1]")
