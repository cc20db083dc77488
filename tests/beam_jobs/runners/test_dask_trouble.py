"""Dask clusters that are empty, paused or cut off from the store. The workers are threads."""

import contextlib
import errno
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import dask
import distributed
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from distributed.core import Status

from beam_jobs import DaskRunner, JobError
from beam_jobs.runners import process_settings
from beam_jobs.runners.beam_internals import BundleRunner
from beam_jobs.runners.dask import executor
from beam_jobs.runners.executors import ProcessExecutor, ThreadExecutor
from shardmill.storage import retries
from transforms.staging.control import RunControl
from transforms.staging.folder import Staging


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(process_settings, "own_the_process", lambda: None)
    monkeypatch.setattr(executor, "_POLL_SECONDS", 0.05)
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(
            n_workers=0,
            threads_per_worker=1,
            memory_limit=0,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as started,
    ):
        yield started


def grow(cluster, workers):
    cluster.scale(workers)
    until(lambda: len(cluster.scheduler.workers) == len(cluster.workers) == workers)


def pause(cluster):
    for worker in cluster.workers.values():
        cluster.loop.add_callback(setattr, worker, "status", Status.paused)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_two_bundles(runner, function, *flags):
    """Calls the function with 0 and with 1, each in a bundle of its own."""
    with beam.Pipeline(runner, PipelineOptions(flags)) as pipeline:
        keyed = pipeline | beam.Create([(0, 0), (1, 1)], reshuffle=False) | beam.GroupByKey()
        _ = keyed | beam.Keys() | beam.Map(function)


def run_on(cluster, function, notice=print):
    address = f"--dask_client_address={cluster.scheduler_address}"
    run_two_bundles(DaskRunner(notice=notice), function, address, "--dask_worker_timeout=60")


def test_an_adaptive_cluster_without_workers_gets_some(cluster, tmp_path):
    cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=1000)
    run_on(cluster, lambda number: (tmp_path / str(number)).touch())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


def test_a_cluster_that_stays_paused_fails_the_run(cluster, monkeypatch):
    monkeypatch.setattr(executor, "_PAUSED_SECONDS", 0.2)
    grow(cluster, 1)
    pause(cluster)
    notices = []
    with pytest.raises(JobError, match="every worker .* has been paused for lack of memory"):
        run_on(cluster, str, notices.append)
    assert sum("Dask has paused 1 worker" in notice for notice in notices) == 1


def test_tasks_that_wait_on_a_paused_worker_go_to_another(cluster, tmp_path):
    def work(number):
        (tmp_path / f"{number}-on-{distributed.get_worker().name}").touch()
        until((tmp_path / "go").exists)

    grow(cluster, 1)
    [first] = cluster.workers.values()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_on, cluster, work)
        until(lambda: list(tmp_path.iterdir()) and first.state.ready)
        pause(cluster)
        grow(cluster, 2)
        until(lambda: list(tmp_path.glob("*-on-1")))
        # Later, a task that has just finished on the paused worker may be given out once more.
        begun = sorted(path.name[-1] for path in tmp_path.glob("*-on-*"))
        (tmp_path / "go").touch()
        running.result(60)
    assert begun == ["0", "1"]
    assert len(list(tmp_path.glob("*-on-0"))) == 1


@pytest.fixture(params=["threads", "spawn", "dask"])
def run_on_two_workers(request):
    if request.param == "dask":
        cluster = request.getfixturevalue("cluster")
        grow(cluster, 2)
        yield functools.partial(run_on, cluster)
        return
    is_threads = request.param == "threads"
    workers = ThreadExecutor(2) if is_threads else ProcessExecutor(2, request.param, {})

    def run(function, notice):
        with retries.waiting(notice):
            run_two_bundles(BundleRunner(workers), function)

    with contextlib.closing(workers):
        yield run


def test_a_workers_notice_arrives_and_its_failure_stops_the_others(run_on_two_workers, tmp_path):
    control = RunControl(Staging(str(tmp_path / "staging")))
    control.claim()

    def work(number):
        if number == 0:  # Beam waits for this bundle first
            (tmp_path / "begun").touch()
            until(control.is_stopped)
            control.raise_if_stopped()
        until((tmp_path / "begun").exists)
        if not (tmp_path / "told").exists():
            raise retries.UnavailableError(errno.EIO, "restarting", "s3://bucket/a")
        raise PermissionError(errno.EACCES, "denied", "s3://bucket/a")

    def notice(text):
        if "unavailable" in text:
            (tmp_path / "told").write_text(text)

    with pytest.raises(Exception, match="denied"):
        run_on_two_workers(work, notice)
    assert "s3://bucket/a: restarting" in (tmp_path / "told").read_text()
