"""The jobs on a real Flink cluster: `make test-flink`. They have not been run yet."""

import subprocess
import time

import pytest

from beam_jobs import registry
from beam_jobs.runners import shipping
from tests.beam_jobs.runners import cluster_checks, flink_cluster
from tests.outputs import SHARDMILL, shard_hashes


@pytest.fixture
def cluster(request, tmp_path_factory):
    if not request.config.getoption("flink"):
        pytest.skip("needs Flink and Beam's job server; run `make test-flink`")
    with flink_cluster.cluster(tmp_path_factory.mktemp("flink")) as started:
        yield started


def flink_flags(port):
    return [
        *("--runner=FlinkRunner", f"--flink_master=127.0.0.1:{port}", "--parallelism=2"),
        *(
            f"--flink_version={flink_cluster.FLINK}",
            f"--flink_job_server_jar={flink_cluster.JOB_SERVER_JAR}",
        ),
    ]


@pytest.mark.parametrize("name", registry.JOBS)
def test_each_job_gives_the_direct_runners_bytes(cluster, job_inputs, tmp_path, name):
    flags = [*flink_flags(cluster[0]), "--environment_type=LOOPBACK"]
    cluster_checks.check_like_direct(name, job_inputs[name], tmp_path, flags)
    assert flink_cluster.rest(cluster[0], "overview")["jobs-finished"] == 1


def test_workers_that_have_only_the_built_package(cluster, job_inputs, tmp_path):
    with cluster_checks.worker_pool(shipping.build_wheel(str(tmp_path)), tmp_path) as environment:
        cluster_checks.check_like_direct(
            "yt8m", job_inputs["yt8m"], tmp_path, [*flink_flags(cluster[0]), *environment]
        )


def test_a_killed_task_manager_changes_no_byte(cluster, job_inputs, tmp_path):
    port, managers = cluster
    flags = [*flink_flags(port), "--environment_type=LOOPBACK"]
    arguments = [
        f"--input={job_inputs['yt8m']}",
        f"--output={tmp_path / 'cluster'}",
        "--max-bad-records=1",
    ]
    launcher = subprocess.Popen([SHARDMILL, "yt8m", *arguments, *flags])
    try:
        while not (busy := flink_cluster.busy_managers(port)) or not list(
            tmp_path.glob("cluster/.shardmill-staging/units/*.json")
        ):
            assert launcher.poll() is None
            time.sleep(0.05)
        managers[busy[0]].kill()
        assert launcher.wait(600) == 0
    finally:
        launcher.kill()
    [job] = flink_cluster.rest(port, "jobs/overview")["jobs"]
    assert job["state"] == "FINISHED"
    failures = flink_cluster.rest(port, f"jobs/{job['jid']}/exceptions")["exceptionHistory"]
    assert failures["entries"], "the kill hit no task"
    registry.run("yt8m", input=job_inputs["yt8m"], output=tmp_path / "direct", max_bad_records=1)
    assert shard_hashes(tmp_path / "cluster") == shard_hashes(tmp_path / "direct")
