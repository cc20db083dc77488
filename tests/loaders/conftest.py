import subprocess

import pytest

import shardmill
from tests.conftest import ROOT

WRITE = """
import pathlib, sys
import beam_jobs
from beam_jobs.cli import synthetic
folder = pathlib.Path(sys.argv[1])
synthetic.write_videos(folder / "in", 1, 131, frames=(11, 15), num_classes=6)
beam_jobs.run("yt8m", input=folder / "in", output=folder / "out", views="all", num_shards=3)
"""

APPEND = """
import pathlib, shutil, sys
import beam_jobs
from tests.inputs import write_videos
folder = pathlib.Path(sys.argv[1])
options = dict(input=folder / "in", output=folder / "out", views="all", num_shards=3)
write_videos(folder / "in/train0.tfrecord", 131)
beam_jobs.run("yt8m", **options)
shutil.copytree(folder / "out", folder / "earlier")
write_videos(folder / "in/train1.tfrecord", 40, first=200)
beam_jobs.run("yt8m", append=True, **options)
"""


@pytest.fixture(scope="session")
def full_python(request):
    """Returns the Python of the full install. This environment has only the reader."""
    python = request.config.getoption("full_python")
    if not python:
        pytest.fail("The full install must write the data sets. Run `make test-loaders`.")
    return python


@pytest.fixture(scope="session")
def videos(full_python, tmp_path_factory):
    """Returns a data set of 131 videos, a prime, so that ranks and workers never divide evenly."""
    folder = tmp_path_factory.mktemp("videos")
    subprocess.run([full_python, "-c", WRITE, folder], cwd=ROOT, check=True, timeout=300)
    return folder / "out"


@pytest.fixture(scope="session")
def appended(full_python, tmp_path_factory):
    """Returns a data set of 131 videos, and the same data set after 40 more were appended."""
    folder = tmp_path_factory.mktemp("appended")
    subprocess.run([full_python, "-c", APPEND, folder], cwd=ROOT, check=True, timeout=300)
    return folder / "earlier", folder / "out"


@pytest.fixture
def source(videos):
    return shardmill.source(videos, "train/all", one_hot=True)


@pytest.fixture(scope="session")
def stored(videos):
    """Returns each video's `mean_rgb` by its id, read in one pass."""
    examples = shardmill.iter_examples(videos, "train/all")
    found = {example["id"]: example["mean_rgb"] for example in examples}
    assert len(found) == 131
    return found
