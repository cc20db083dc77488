"""The shards depend on the input and the options, and on nothing about the run."""

import json
import shutil

import pytest

from beam_jobs import Har, Yt8m
from beam_jobs.cli import synthetic
from beam_jobs.launch import execution
from beam_jobs.output.publishing import Publisher
from beam_jobs.runners import beam_internals, local
from tests.outputs import by_id, command, shard_hashes
from transforms.shuffle import merging
from transforms.staging import chunks

OPTIONS = {"normalize": "minmax", "num_shards": 3}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    synthetic.write_videos(folder / "in", 12, 8)
    Yt8m(input=folder / "in", output=folder / "out", workers=1, **OPTIONS).run()
    return folder


def test_forked_workers_on_a_copy_of_the_input(reference, tmp_path):
    source = shutil.copytree(reference / "in", tmp_path / "elsewhere", copy_function=shutil.copy)
    arguments = [
        "--normalize",
        "minmax",
        "--num-shards",
        3,
        "--workers",
        3,
        "--runner",
        "DirectRunner",
        "--json",
    ]
    summary = json.loads(
        command("yt8m", "--input", source, "--output", tmp_path / "out [1]", *arguments).stdout
    )
    assert shard_hashes(tmp_path / "out [1]") == shard_hashes(reference / "out")
    assert (summary["metrics"]["records_read"], summary["metrics"]["records_written"]) == (96, 288)


def test_spawned_workers(reference, tmp_path, monkeypatch):
    monkeypatch.setitem(local._PROCESSES_FROM, "spawn", 0)
    Yt8m(input=reference / "in", output=tmp_path, workers=2, **OPTIONS).run()
    assert shard_hashes(tmp_path) == shard_hashes(reference / "out")


def test_heavy_stages_after_decoding_run_on_the_workers(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(execution, "_LIGHT_STAGE_BYTES", -1)
    Yt8m(input=reference / "in", output=tmp_path, workers=2, **OPTIONS).run()
    assert shard_hashes(tmp_path) == shard_hashes(reference / "out")


def test_an_untested_beam_runs_on_its_stock_engine(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "TESTED_BEAM", ("1.0",))
    monkeypatch.setattr(beam_internals, "BundleRunner", None)
    summary = Yt8m(input=reference / "in", output=tmp_path, workers=2, **OPTIONS).run()
    assert "Beam's stock engine" in summary.notices[0]
    assert shard_hashes(tmp_path) == shard_hashes(reference / "out")


def test_bundles_that_run_twice_count_once(reference, tmp_path):
    job = Yt8m(input=reference / "in", output=tmp_path, workers=3, **OPTIONS)
    summary = job.run(["--direct_runner_bundle_repeat", "1"])
    assert shard_hashes(tmp_path) == shard_hashes(reference / "out")
    assert (summary.read, summary.written) == (96, 96)


def test_small_and_merged_chunks_give_the_same_records_in_order(reference, tmp_path, monkeypatch):
    publish, merged = Publisher.publish, []
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 100_000)
    monkeypatch.setattr(merging, "MAX_CHUNKS", 2)
    monkeypatch.setattr(
        Publisher, "publish", lambda *a: merged.extend(tmp_path.rglob("merged/*")) or publish(*a)
    )
    Yt8m(input=reference / "in", output=tmp_path, **OPTIONS).run()
    assert len(merged) > 20
    for split in shard_hashes(tmp_path):
        ours, theirs = by_id(tmp_path, split), by_id(reference / "out", split)
        assert list(ours) == list(theirs)
        assert all((ours[name]["std_rgb"] == theirs[name]["std_rgb"]).all() for name in ours)


def test_an_archive_on_any_number_of_threads_and_unpacked(tmp_path):
    synthetic.write_har(tmp_path / "har.tar.gz", 90)
    shutil.unpack_archive(tmp_path / "har.tar.gz", tmp_path / "unpacked")
    Har(input=tmp_path / "har.tar.gz", output=tmp_path / "a", workers=4).run()
    Har(input=tmp_path / "unpacked", output=tmp_path / "b", workers=1).run()
    assert shard_hashes(tmp_path / "a") == shard_hashes(tmp_path / "b")
