"""The jobs on Prism, Beam's own portable runner: `make test-prism`."""

import os
import socket
import sys

import pytest

from beam_jobs import registry
from tests.beam_jobs.runners import cluster_checks
from tests.outputs import command, manifest, shard_hashes

PIPELINE = """
import sys
import apache_beam as beam
from beam_jobs import PoolFrames, ReadVideos, WriteDataset

with beam.Pipeline(argv=sys.argv[3:]) as pipeline:
    videos = pipeline | ReadVideos(sys.argv[1]) | PoolFrames()
    for shards in (1, 2):
        videos | f"In{shards}" >> WriteDataset(f"{sys.argv[2]}/{shards}", num_shards=shards)
"""


@pytest.fixture
def flags(request):
    program = request.config.getoption("prism")
    if not program:
        pytest.skip("needs Prism; run `make test-prism`")
    assert os.path.isfile(program)
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"], "Prism listens on every interface; run `make test-prism`"
    return ["--runner=PrismRunner", f"--prism_location={program}"]


@pytest.mark.parametrize("name", registry.JOBS)
def test_each_job_gives_the_direct_runners_bytes(flags, job_inputs, tmp_path, name):
    cluster_checks.check_like_direct(name, job_inputs[name], tmp_path, flags)


def test_percentiles_give_the_direct_runners_bytes(flags, job_inputs, tmp_path):
    registry.run("har", input=job_inputs["har"], output=tmp_path / "direct", normalize="percentile")
    arguments = ["--input", job_inputs["har"], "--normalize", "percentile", *flags]
    command("har", "--output", tmp_path / "prism", *arguments)
    assert shard_hashes(tmp_path / "prism") == shard_hashes(tmp_path / "direct")


def test_two_write_datasets_give_the_direct_runners_bytes(flags, job_inputs, tmp_path):
    here = ["--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner"]
    for name, own in (("direct", here), ("prism", flags)):
        command(job_inputs["yt8m"], tmp_path / name, *own, program=(sys.executable, "-c", PIPELINE))
    for own in ("1", "2"):
        assert manifest(tmp_path / "prism" / own)["counts"]["read"] > 0
        assert shard_hashes(tmp_path / "prism" / own) == shard_hashes(tmp_path / "direct" / own)
