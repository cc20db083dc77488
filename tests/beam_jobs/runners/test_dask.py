"""What `make test` runs on Dask. test_dask_faults.py has the rest."""

import time

import pytest

from beam_jobs import UsageError, run
from beam_jobs.cli import synthetic
from tests.beam_jobs.runners import cluster_checks, dask_cluster
from tests.outputs import shard_hashes


def test_both_workers_decode_analyze_and_write_the_default_runners_bytes(tmp_path):
    synthetic.write_videos(tmp_path / "in", 8, 12)
    options = {"input": tmp_path / "in", "num_shards": 4}
    python = dask_cluster.python_with_the_wheel(tmp_path)
    with dask_cluster.Cluster(python, tmp_path, workers=2) as cluster:
        run("yt8m", output=tmp_path / "direct", **options)
        began = time.time()
        cluster.workers_by_stage(began)  # starts the recording
        run("yt8m", output=tmp_path / "dask", beam_args=cluster.flags, **options)
        workers = cluster.workers_by_stage(began)
        assert shard_hashes(tmp_path / "dask") == shard_hashes(tmp_path / "direct")
        began = time.time()
        cluster_checks.check_edits_like_direct(tmp_path / "direct", tmp_path, cluster.flags)
        assert cluster.workers_by_stage(began)
    assert [len(workers[stage]) for stage in ("Decode", "Analyze", "WriteShards")] == [2, 2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dask_client_address=tcp://127.0.0.1:1"], "needs --runner DaskRunner"),
        (["--runner=DaskRunner", "--dask_client_address="], "is empty"),
        (["--runner=DaskRunner", "--dask_partition_size=3"], "Beam's own DaskRunner"),
        (["--runner=DaskRunner", "--dask_npartitions=0"], "1 or more"),
    ],
)
def test_options_that_would_be_ignored_are_refused(tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        run("yt8m", input=tmp_path, output=tmp_path / "out", beam_args=flags)
