"""The benchmark counts what it should, and its tuned baseline does the same work as the jobs."""

import subprocess
import sys

import numpy as np
import pytest

import shardmill
from beam_jobs import cli
from benchmarks import pandas, release
from benchmarks.agreement import check_agreement
from benchmarks.cases import CASES
from benchmarks.measuring import measure
from benchmarks.release import ROOT
from shardmill.format import protos

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")

_KILLS_ITS_WORKER = """
import os, signal, sys, time
done, tell = os.pipe()
if not (worker := os.fork()):
    while time.process_time() < 0.5:
        pass
    os.write(tell, b".")
    signal.pause()
os.read(done, 1)
time.sleep(1.5)
os.kill(worker, signal.SIGKILL)
if sys.argv[1] == "wait":
    os.waitpid(worker, 0)
"""


def test_a_killed_workers_cpu_time_counts():
    assert measure([sys.executable, "-c", _KILLS_ITS_WORKER, "wait"]).cpu >= 0.5


def test_cpu_time_that_would_go_uncounted_is_an_error():
    with pytest.raises(SystemExit, match="did not wait"):
        measure([sys.executable, "-c", _KILLS_ITS_WORKER, "leave"])


@pytest.mark.parametrize("job", ["yt8m", "sequences", "har", "audio", "sentinel2"])
def test_the_tuned_script_writes_the_jobs_values(job, tmp_path):
    source, ours, theirs = CASES[job].source(tmp_path, 40), tmp_path / "ours", tmp_path / "theirs"
    for command in (
        ["beam_jobs", job, "--input", source, "--output", ours],
        ["benchmarks.tuned", job, source, theirs],
    ):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    check_agreement(ours, theirs, "alike")


def test_the_pandas_script_writes_the_values_of_sensors(tmp_path):
    case, ours, theirs = CASES["sensors"], tmp_path / "ours", tmp_path / "theirs"
    source = str(case.source(tmp_path, 150_000))
    assert cli.main(["sensors", "--input", source, "--output", str(ours), *case.options]) == 0
    pandas.main("sensors", source, str(theirs))
    assert shardmill.read_manifest(ours).splits["train"].num_records > 200
    check_agreement(ours, theirs, "alike")


def test_the_script_for_sequences_pools_as_numpy_does_in_float64(tmp_path):
    source, output = CASES["sequences"].source(tmp_path, 40), tmp_path / "out"
    arrays = {path.stem: np.load(path) for path in source.iterdir()}
    assert len(arrays) == 40
    for frames in arrays.values():
        assert frames.dtype == np.float32 and 30 <= len(frames) <= 90 and frames.shape[1] == 512
    (source / "short").mkdir()
    for count in (1, 10, 11):
        arrays[f"short/v1.{count}"] = arrays["000000"][:count]
        np.save(source / f"short/v1.{count}.npy", arrays["000000"][:count])
    command = [sys.executable, "-m", "benchmarks.tuned", "sequences", source, output]
    subprocess.run(command, cwd=ROOT, check=True)

    for number, view in enumerate(("all", "first_half", "second_half")):
        [shard] = output.glob(f"{view}-*.tfrecord.gz")
        records = [protos.parse_record(record.data)[0] for record in shardmill.iter_records(shard)]
        assert sorted(record["id"][0].decode() for record in records) == sorted(arrays)
        for record in records:
            frames = arrays[record["id"][0].decode()].astype(np.float64)
            if len(frames) > 10:
                frames = (frames, *np.split(frames, [len(frames) // 2]))[number]
            assert record["num_frames"][0] == len(frames)
            np.testing.assert_allclose(record["mean_x"], frames.mean(axis=0), atol=1e-5)
            np.testing.assert_allclose(record["std_x"], frames.std(axis=0), atol=1e-5)


def test_a_release_is_chosen_by_its_commit_and_knows_its_jobs(tmp_path, monkeypatch):
    def git(*arguments):
        author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", *author, *arguments], cwd=clone, check=True, capture_output=True)

    clone = tmp_path / "clone"
    (clone / "beam_jobs").mkdir(parents=True)
    monkeypatch.setattr(release, "ROOT", clone)
    git("init")
    trees = []
    for job in ("yt8m", "sequences"):
        (clone / "beam_jobs" / f"{job}.py").touch()
        git("add", ".")
        git("commit", "-m", job)
        trees.append(release.export(tmp_path, "HEAD"))
    assert release.export(tmp_path, "HEAD~") == trees[0]
    assert [release.has_job(tree, "sequences") for tree in trees] == [False, True]
    with pytest.raises(SystemExit, match="needs a clone with commit nothing"):
        release.export(tmp_path, "nothing")
