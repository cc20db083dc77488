"""Every kind of job on Dask, and clusters that lose, gain or have the wrong workers."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import distributed
import psutil
import pytest

from beam_jobs import JobError, ReadVideos, UsageError, WriteDataset, run
from beam_jobs.cli import synthetic
from beam_jobs.runners.dask import executor
from examples import own_pipeline
from tests import inputs
from tests.beam_jobs.runners import dask_cluster
from tests.beam_jobs.runners.cluster_checks import needed_options
from tests.beam_jobs.runners.servers import free_port
from tests.conftest import ROOT
from tests.outputs import command, manifest, shard_hashes


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return dask_cluster.python_with_the_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def cluster(python, tmp_path_factory):
    with dask_cluster.Cluster(python, tmp_path_factory.mktemp("dask"), workers=1) as started:
        started.add_worker(threads=2)
        started.client.wait_for_workers(2)
        yield started


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    synthetic.write_videos(folder / "in", 8, 12)
    run("yt8m", input=folder / "in", output=folder / "out")
    return folder / "in", shard_hashes(folder / "out")


@pytest.fixture
def traffic(monkeypatch):
    """The bytes of elements that each bundle took from the launcher and gave to it."""
    sizes, original = [], executor.DaskExecutor.run

    def counting(self, bundle):
        result = original(self, bundle)
        sizes.append(len(bundle.inputs) + len(result.outputs))
        return result

    monkeypatch.setattr(executor.DaskExecutor, "run", counting)
    return sizes


@pytest.mark.parametrize("name", ["audio", "sensors", "sentinel2"])
def test_a_job_gives_the_default_runners_bytes(cluster, job_inputs, tmp_path, name):
    options = {"input": job_inputs[name], "max_bad_records": 1, **needed_options(name)}
    run(name, output=tmp_path / "direct", **options)
    run(name, output=tmp_path / "dask", beam_args=cluster.flags, **options)
    assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct")
    assert manifest(tmp_path / "dask")["counts"] == manifest(tmp_path / "direct")["counts"]


def test_percentiles_give_the_default_runners_bytes(cluster, videos, tmp_path):
    options = {"input": videos[0], "normalize": "percentile", "per_channel": True}
    run("yt8m", output=tmp_path / "direct", **options)
    run("yt8m", output=tmp_path / "dask", beam_args=cluster.flags, **options)
    assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct") != videos[1]


def test_a_tarballs_members_do_not_pass_the_launcher(cluster, tmp_path, traffic):
    synthetic.write_har(tmp_path / "har.tar.gz", 1000)
    run("har", input=tmp_path / "har.tar.gz", output=tmp_path / "direct")
    run("har", input=tmp_path / "har.tar.gz", output=tmp_path / "dask", beam_args=cluster.flags)
    assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct")
    assert 0 < sum(traffic) < (tmp_path / "har.tar.gz").stat().st_size / 4


def test_write_dataset_gives_the_same_bytes_and_keeps_records_from_the_launcher(
    cluster, videos, tmp_path, traffic
):
    for name, flags in {
        "direct": ["--runner=FnApiRunner"],
        "dask": ["--runner=beam_jobs.DaskRunner", cluster.flags[1]],
    }.items():
        with beam.Pipeline(argv=flags) as pipeline:
            _ = pipeline | ReadVideos(videos[0]) | WriteDataset(tmp_path / name)
    assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct")
    assert 0 < sum(traffic) < sum(path.stat().st_size for path in videos[0].iterdir()) / 10


def test_beams_own_dask_runner_is_refused(videos, tmp_path):
    theirs = "--runner=apache_beam.runners.dask.dask_runner.DaskRunner"
    with pytest.raises(UsageError, match="gives wrong results"):
        own_pipeline.main(str(videos[0]), str(tmp_path), theirs)


def test_a_job_of_ones_own_travels_with_the_modules_beside_it(cluster, tmp_path):
    job = (ROOT / "examples" / "accelerometer_job.py").read_text()
    files = {
        "logs/a.txt": "7,Walking,0,1,2,3\n",
        "base.py": job,
        "mine.py": "import base\nclass Mine(base.Accelerometer): pass\nMine.main()",
    }
    inputs.write_files(tmp_path, files)
    for output, flags in {"direct": [], "dask": cluster.flags}.items():
        arguments = ["--input=logs", f"--output={output}", *flags]
        command(*arguments, program=(sys.executable, "mine.py"), cwd=tmp_path)
    assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct")


def test_bad_data_is_reported_as_plainly_as_here(cluster, job_inputs, tmp_path):
    with pytest.raises(JobError, match="real/broken.wav: unreadable clip"):
        run("audio", input=job_inputs["audio"], output=tmp_path, beam_args=cluster.flags)


@pytest.mark.parametrize("hidden", ["input", "output"])
def test_a_worker_that_cannot_see_a_path_is_refused(cluster, videos, tmp_path, monkeypatch, hidden):
    (tmp_path / "in").symlink_to(videos[0])
    monkeypatch.chdir(tmp_path)  # each process has its own /proc/self/cwd
    paths = {"input": tmp_path / "in", "output": tmp_path / "out"}
    paths[hidden] = f"/proc/self/cwd/{paths[hidden].name}"
    with pytest.raises(UsageError, match=f"is refused: it cannot see the {hidden} /proc/self/cwd"):
        run("yt8m", beam_args=cluster.flags, **paths)
    assert not list(tmp_path.glob("out/*/units/*"))


def test_a_worker_killed_in_each_stage_changes_no_byte(cluster, videos, tmp_path):
    stages, folder = ("Decode", "Analyze", "WriteShards"), str(tmp_path)

    class Killer(distributed.WorkerPlugin):
        """Strikes once a stage, when a task has done its work and its result is not yet told."""

        name, finished = "killer", 0

        def transition(self, key, start, finish, **_):
            stage = key.rpartition("-")[0]
            self.finished += finish == "memory" and stage in stages
            if finish == "memory" and stage in stages and self.finished > 1:
                try:
                    os.mkdir(f"{folder}/{stage}")
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    cluster.client.register_plugin(Killer())
    try:
        run("yt8m", input=videos[0], output=tmp_path / "out", beam_args=cluster.flags)
    finally:
        cluster.client.unregister_worker_plugin("killer")
    assert all((tmp_path / stage).is_dir() for stage in stages)
    assert shard_hashes(tmp_path / "out") == videos[1]


def test_late_workers_get_work_and_a_lost_scheduler_loses_none(python, videos, tmp_path):
    paths = {"input": videos[0], "output": tmp_path / "out"}
    with dask_cluster.Cluster(python, tmp_path, workers=0) as cluster, ThreadPoolExecutor() as pool:
        began = time.time()
        cluster.workers_by_stage(began)
        running = pool.submit(run, "yt8m", beam_args=cluster.flags, **paths)
        cluster.add_worker()
        while not list(tmp_path.glob("out/*/units/*.json")):
            assert not running.done(), running.result()
            time.sleep(0.05)
        [first] = cluster.client.nthreads()
        pid = cluster.client.run(os.getpid)[first]
        os.kill(pid, signal.SIGSTOP)  # so that the run lasts until the second one is there
        cluster.add_worker()
        cluster.client.wait_for_workers(2, timeout=120)
        os.kill(pid, signal.SIGCONT)
        while not set().union(*cluster.workers_by_stage(began).values()) - {first}:
            assert not running.done(), running.result()
            time.sleep(0.05)
        cluster.scheduler.kill()
        with pytest.raises(JobError, match=f"Dask scheduler at {cluster.address} was lost"):
            running.result(timeout=120)
    assert not (tmp_path / "out" / "manifest.json").exists()
    assert run("yt8m", **paths).resumed_units > 0
    assert shard_hashes(tmp_path / "out") == videos[1]


def test_workers_of_another_version_or_none_are_refused(videos, tmp_path):
    python = dask_cluster.python_with_the_wheel(tmp_path)
    [init] = python.parents[1].glob("lib/*/site-packages/shardmill/__init__.py")
    init.write_text(init.read_text() + "\n# changed\n")
    paths = {"input": videos[0], "output": tmp_path / "out"}
    with dask_cluster.Cluster(python, tmp_path, workers=0) as cluster:
        with pytest.raises(JobError, match="has had no worker for 0.5 s"):
            run("yt8m", beam_args=[*cluster.flags, "--dask_worker_timeout=0.5"], **paths)
        cluster.add_worker()
        with pytest.raises(UsageError, match=r"refused: it has shardmill .*, and the launcher"):
            run("yt8m", beam_args=cluster.flags, **paths)
        (init.parents[1] / "beam_jobs/runners/dask/worker_checks.py").unlink()
        cluster.client.restart()
        with pytest.raises(UsageError, match="refused: it lacks shardmill"):
            run("yt8m", beam_args=cluster.flags, **paths)


def test_a_scheduler_that_is_not_there_is_named(videos, tmp_path):
    for flag in (f"client_address=tcp://127.0.0.1:{free_port()}", f"scheduler_file={tmp_path}/f"):
        flags = ["--runner=DaskRunner", f"--dask_{flag}", "--dask_connection_timeout=1"]
        with pytest.raises(JobError, match=f"no Dask scheduler .*{flag.partition('=')[2]}"):
            run("yt8m", input=videos[0], output=tmp_path / "out", beam_args=flags)


def test_without_an_address_a_cluster_starts_on_loopback(videos, tmp_path):
    hosts, has_ended = set(), threading.Event()

    def watch():
        while not has_ended.wait(0.5):
            family = {child.pid for child in psutil.Process().children(recursive=True)}
            own = (found for found in psutil.net_connections() if found.pid in family)
            hosts.update(found.laddr.ip for found in own if found.status == "LISTEN")

    threading.Thread(target=watch, daemon=True).start()
    arguments = ["--input", videos[0], "--output", tmp_path / "out", "--workers=1", "--json"]
    done = command("yt8m", *arguments, "--runner=DaskRunner")
    has_ended.set()
    assert "on 1 Dask worker at this machine" in json.loads(done.stdout)["notices"]
    assert hosts == {"127.0.0.1"}
    assert shard_hashes(tmp_path / "out") == videos[1]
