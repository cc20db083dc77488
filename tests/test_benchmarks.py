"""The benchmark counts what it should, and its baselines do the same work as the jobs."""

import functools
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import shardmill
from beam_jobs import cli
from benchmarks import pandas, reading, release
from benchmarks.agreement import check_agreement, check_peer
from benchmarks.cases import CASES
from benchmarks.measuring import measure, output_of
from benchmarks.peers import NotInstalledError, Peers
from benchmarks.release import ROOT
from benchmarks.reporting import Report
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
_STAND_IN_FOR_DATASETS = """
import pathlib, pickle, types
def load_from_disk(path):
    records = pickle.loads(pathlib.Path(path).read_bytes())
    return types.SimpleNamespace(with_format=lambda _: records)
"""


def test_a_killed_workers_cpu_time_counts():
    assert measure([sys.executable, "-c", _KILLS_ITS_WORKER, "wait"]).cpu >= 0.5


def test_cpu_time_that_would_go_uncounted_is_an_error():
    with pytest.raises(SystemExit, match="did not wait"):
        measure([sys.executable, "-c", _KILLS_ITS_WORKER, "leave"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Returns a function that gives a job's small input, and the data set that the job wrote."""

    @functools.cache
    def write(job):
        folder = tmp_path_factory.mktemp(job)
        source, output = CASES[job].source(folder, 40), folder / "ours"
        assert cli.main([job, "--input", str(source), "--output", str(output)]) == 0
        return source, output

    return write


@pytest.mark.parametrize("job", ["yt8m", "sequences", "har", "audio", "sentinel2"])
def test_the_tuned_script_writes_the_jobs_values(job, written, tmp_path):
    (source, ours), theirs = written(job), tmp_path / "theirs"
    output_of([sys.executable, "-m", "benchmarks.tuned", job, source, theirs], ROOT)
    check_agreement(ours, theirs, "alike")


def test_missing_peers_are_named_with_the_way_to_install_them(tmp_path, monkeypatch):
    monkeypatch.delenv("PEERS_HOME", raising=False)
    with pytest.raises(NotInstalledError, match="has no script `run`.*--peers"):
        Peers.find(tmp_path)
    (tmp_path / "run").touch()
    with pytest.raises(NotInstalledError, match="PEERS_HOME is not set.*/install"):
        Peers.find(tmp_path)
    monkeypatch.setenv("PEERS_HOME", str(tmp_path))
    with pytest.raises(NotInstalledError, match="env-torch/bin/python does not exist.*/install"):
        Peers.find(tmp_path)


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_no_variable_can_tell_the_peers_script_to_leave_out_its_network(tmp_path, monkeypatch):
    monkeypatch.setenv("PEERS_ISOLATED", "1")
    write_script(tmp_path / "run", 'echo "${PEERS_ISOLATED:-unset}" "$@"')
    command = Peers(tmp_path, tmp_path).writing("hf", "audio", "in", "out")
    assert output_of(command) == "unset hf audio in out\n"


@pytest.fixture
def peers(tmp_path):
    """Peers whose `hf` is this Python with a stand-in for the library, which reads a pickle."""
    if subprocess.run("unshare -n ip link set lo up", shell=True, capture_output=True).returncode:
        pytest.skip("needs `unshare`, `ip` and the right to make a network namespace")
    (tmp_path / "datasets.py").write_text(_STAND_IN_FOR_DATASETS)
    python = f'PYTHONPYCACHEPREFIX= PYTHONPATH="{tmp_path}" exec "{sys.executable}" "$@"'
    write_script(tmp_path / "venv-hf" / "bin" / "python", python)
    return Peers(tmp_path, tmp_path)


def test_a_peer_reads_in_a_network_of_its_own(peers):
    code = "import os; print(os.readlink('/proc/self/ns/net'))"
    assert output_of([*peers.python("hf"), "-c", code]).strip() != os.readlink("/proc/self/ns/net")


def test_a_peers_changed_or_missing_record_is_found(peers, written, tmp_path):
    _, ours = written("audio")
    records = [r | {"id": r["id"].decode()} for r in shardmill.iter_examples(ours, "train")]

    def check(given):
        (tmp_path / "theirs").write_bytes(pickle.dumps(given))
        check_peer(ours, tmp_path / "theirs", peers, "hf", "alike")

    check(records[::-1])
    with pytest.raises(SystemExit, match="train: the ids differ"):
        check(records[1:])
    with pytest.raises(SystemExit, match="train: stft differs"):
        check([records[0] | {"stft": records[1]["stft"]}, *records[1:]])


def test_a_reader_is_timed_only_if_it_gives_every_record(written, tmp_path):
    _, ours = written("audio")
    name, report = "iter_examples, GZIP", Report(tmp_path / "results.jsonl", "audio", "clips")
    readers = {name: reading.our_readers(ours, ours)[name]}
    reading.compare_readers(readers, 40, 1, report)
    logged = json.loads(report.path.read_text())
    assert (logged["reader"], logged["count"]) == (name, 40)
    with pytest.raises(SystemExit, match="gave 40 of 41 records"):
        reading.compare_readers(readers, 41, 1, report)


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
