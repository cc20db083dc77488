"""`shardmill-reader` as a user gets it: by pip, into a new environment outside the checkout."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardmill
from tests.conftest import ROOT

RELEASED = ROOT / "tests" / "release" / "format1"
OFFLINE = ("-q", "--no-index", "--find-links", ROOT / ".wheels")
READ = """
import pickle, sys, shardmill
source = shardmill.source(sys.argv[1], "train/all")
batches = shardmill.iter_examples(sys.argv[1], "train/all", batch_size=2, one_hot=True)
with open(sys.argv[2], "wb") as file:
    pickle.dump(([source[i] for i in range(len(source))], list(batches)), file)
"""


def call(*arguments, cwd, status=0):
    done = subprocess.run(
        list(map(str, arguments)), cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The source as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    built = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    for name in ("reader", "shardmill", "beam_jobs"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built)
    for name in ("setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Source"]):
        call("git", *author, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the sdist, which so has to be complete."""
    folder = tmp_path_factory.mktemp("dist")
    code = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    call(sys.executable, "-c", code, folder, cwd=repository / "reader")
    [sdist] = folder.glob("*.tar.gz")
    options = ("--no-deps", "--no-build-isolation", "--no-cache-dir")
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, *options, sdist, cwd=folder)
    return folder / f"shardmill_reader-{shardmill.__version__}-py3-none-any.whl"


def installed(folder, *arguments):
    venv.create(folder, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    call(*pip, "install", *OFFLINE, "--no-cache-dir", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return installed(tmp_path_factory.mktemp("wheel"), wheel)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    url = f"git+{repository.as_uri()}#subdirectory=reader"
    return installed(tmp_path_factory.mktemp("git"), "--no-compile", url)


@pytest.fixture(params=["from_wheel", "from_git"])
def run(request, tmp_path):
    programs = request.getfixturevalue(request.param) / "bin"
    return lambda name, *rest, status=0: call(programs / name, *rest, cwd=tmp_path, status=status)


@pytest.fixture(scope="module", autouse=True)
def job(tmp_path_factory):
    """Runs while pip installs."""
    folder = tmp_path_factory.mktemp("videos")
    options = ("--input", RELEASED / "yt8m" / "in", "--output", folder, "--views", "all")
    with ThreadPoolExecutor(1) as pool:
        command = (sys.executable, "-m", "beam_jobs", "yt8m", *options)
        yield folder, pool.submit(call, *command, cwd=ROOT)


@pytest.fixture
def videos(job):
    folder, running = job
    running.result()
    return folder


def test_the_wheel_holds_the_whole_package_and_no_other(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (ROOT / "shardmill").rglob("*") if path.is_file())
    assert held == {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}


def test_it_takes_under_150_mb(from_wheel):
    walked = os.walk(from_wheel / "lib")
    sizes = [os.path.getsize(f"{folder}/{name}") for folder, _, names in walked for name in names]
    assert 10e6 < sum(sizes) < 150e6


def test_both_readers_give_what_they_do_in_the_full_install(run, videos, tmp_path):
    run("python", "-c", READ, videos, "read.pickle")
    examples, batches = pickle.loads((tmp_path / "read.pickle").read_bytes())
    assert len(examples) == shardmill.read_manifest(videos).splits["train/all"].num_records > 2
    np.testing.assert_equal(examples, list(shardmill.source(videos, "train/all")))
    expected = shardmill.iter_examples(videos, "train/all", batch_size=2, one_hot=True)
    np.testing.assert_equal(batches, list(expected))


def test_the_inspecting_commands_work(run, videos, tmp_path):
    assert "mean_rgb" in run("shardmill", "info", videos)
    assert json.loads(run("shardmill", "verify", videos, "--json"))["ok"]
    assert "mean_rgb" in run("shardmill", "head", videos)
    assert "train/all" in run("shardmill", "diff", videos, RELEASED / "yt8m" / "data")
    run("shardmill", "report", RELEASED / "mtlcc" / "data", "--output", "page.html")
    assert "data:image/" in (tmp_path / "page.html").read_text()


def test_what_needs_the_full_install_says_so(run):
    for name in ("yt8m", "demo", "rollback", "index"):
        printed = run("shardmill", name, "--output", "out", status=2)
        assert printed.startswith(f"shardmill {name}: error: this needs the full distribution")


def test_there_is_neither_beam_nor_tensorflow_and_load_says_so(run):
    code = (
        "from importlib.util import find_spec\n"
        "assert not any(map(find_spec, ['apache_beam', 'tensorflow', 'beam_jobs']))\n"
        "from shardmill import *\n"
        "print('imported')\n"
        "load('out', 'train')"
    )
    printed = run("python", "-c", code, status=1)
    assert printed.startswith("imported\n") and "shardmill.load needs TensorFlow" in printed


@pytest.mark.parametrize(("scheme", "library"), [("gs", "gcsfs"), ("s3", "s3fs")])
def test_a_url_without_its_extra_names_the_library(run, scheme, library):
    printed = run("shardmill", "info", f"{scheme}://bucket/data", status=1)
    assert f"install {library}" in printed.lower() and "Traceback" not in printed
