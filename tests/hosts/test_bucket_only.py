"""Jobs on hosts that share nothing but a bucket give the local run's bytes, despite faults."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from beam_jobs import run
from beam_jobs.cli import synthetic
from tests.conftest import ROOT
from tests.hosts.cluster import Cluster, new_network, wait_until
from tests.outputs import command, manifest, shard_hashes, tree

STORE_DOWN_SECONDS = 20
LINK_DOWN_SECONDS = 10
SHARD_SIZE = "2MiB"
FLAGS = [f"--shard-size={SHARD_SIZE}"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    synthetic.write_videos(folder / "yt8m", 8, 12)
    synthetic.write_clips(folder / "audio", 120)
    return folder


@pytest.fixture(scope="module")
def cluster(inputs, pytestconfig, tmp_path_factory):
    if not pytestconfig.getoption("weed"):
        pytest.fail("These tests need --weed, the program of SeaweedFS. Run `make test-hosts`.")
    weed = Path(pytestconfig.getoption("weed")).resolve()
    logs = tmp_path_factory.mktemp("hosts")
    print(f"The logs of the hosts are in {logs}.")
    with new_network(logs, weed) as network:
        started = Cluster(network, weed)
        started.upload(inputs)
        started.wait_for_workers()
        yield started


@pytest.fixture
def start_locally(inputs, tmp_path):
    """Starts a job on this machine, and returns the future of its output folder.

    A test calls it during a fault, when the cluster is idle. The run has a thread of its own, so
    that a slow machine does not make the fault last longer.
    """

    def run_locally(name):
        run(name, input=inputs / name, output=tmp_path / name, shard_size=SHARD_SIZE)
        return tmp_path / name

    with ThreadPoolExecutor() as pool:
        yield lambda name: pool.submit(run_locally, name)


def check_like_local(cluster, name, job, local):
    """Waits for a job, and compares the objects that it left with the files of a local run."""
    assert job.wait() == 0, job.output()
    print(job.output())
    assert "Traceback" not in job.output()
    remote = cluster.download(name)
    assert manifest(remote)["counts"] == manifest(local)["counts"]
    assert shard_hashes(remote) == shard_hashes(local)
    assert shard_bytes(remote) == shard_bytes(local)
    assert len(shard_bytes(local)) > 1
    assert not [path for path in tree(remote) if path.startswith(".")], "staging or a lease is left"
    command("verify", remote)


def shard_bytes(folder):
    splits = manifest(folder)["splits"].values()
    return [(folder / shard["path"]).read_bytes() for split in splits for shard in split["shards"]]


def test_the_hosts_share_no_files_and_have_no_way_out(cluster, inputs):
    for host in cluster.network.hosts:
        host.run("touch", f"/tmp/{host.name}.mark", f"/dev/shm/{host.name}.mark")
    for host in cluster.network.hosts:
        marks = host.run("find", "/tmp", "/dev/shm", "-maxdepth", "1", "-name", "*.mark").split()
        assert marks == [f"/tmp/{host.name}.mark", f"/dev/shm/{host.name}.mark"]
        host.run("test", "!", "-e", inputs)
        host.run("test", "!", "-w", ROOT)
        [route] = host.run("ip", "route").splitlines()
        assert route.startswith("10.0.0.0/24 dev eth0")


def test_yt8m_survives_a_restart_of_the_store(cluster, start_locally):
    def refused_to_workers():
        return sum(worker.failed_connections() for worker in cluster.workers)

    job = cluster.start_job("yt8m", *FLAGS)
    refused_before = refused_to_workers()
    cluster.kill_store()
    try:
        back_at = time.monotonic() + STORE_DOWN_SECONDS
        local = start_locally("yt8m")
        wait_until(lambda: refused_to_workers() > refused_before, "a worker missed the store", job)
        wait_until(lambda: time.monotonic() > back_at, "the store was started again", job)
    finally:
        cluster.start_store()
    check_like_local(cluster, "yt8m", job, local.result())


def test_audio_survives_a_cut_link(cluster, start_locally):
    worker, store = cluster.workers[0], cluster.store

    def is_a_request_stuck():
        return worker.undelivered_bytes(store) + store.undelivered_bytes(worker) > 0

    job = cluster.start_job("audio", *FLAGS)
    # A worker talks to the store only for a job. If the cut finds the worker without a task, it
    # interrupts nothing, so the link is mended for a moment and then cut again.
    while True:
        with cluster.network.cut_off(worker):
            back_at = time.monotonic() + LINK_DOWN_SECONDS
            time.sleep(1)
            if is_a_request_stuck():
                local = start_locally("audio")
                time.sleep(max(back_at - time.monotonic(), 0))
                assert job.is_running(), f"the job did not wait for the worker:\n{job.output()}"
                break
        assert job.is_running(), f"the job ended before a cut met a request:\n{job.output()}"
        time.sleep(0.5)
    check_like_local(cluster, "audio", job, local.result())
