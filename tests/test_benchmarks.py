"""The benchmark counts what it should, and its tuned baseline does the same work as the jobs."""

import subprocess
import sys

import pytest

from benchmarks.agreement import check_agreement
from benchmarks.cases import CASES
from benchmarks.measuring import measure
from benchmarks.release import ROOT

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


@pytest.mark.parametrize("job", ["yt8m", "har", "audio", "sentinel2"])
def test_the_tuned_script_writes_the_jobs_values(job, tmp_path):
    source, ours, theirs = CASES[job].source(tmp_path, 40), tmp_path / "ours", tmp_path / "theirs"
    for command in (
        ["beam_jobs", job, "--input", source, "--output", ours],
        ["benchmarks.tuned", job, source, theirs],
    ):
        subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=True)
    check_agreement(ours, theirs, "alike")
