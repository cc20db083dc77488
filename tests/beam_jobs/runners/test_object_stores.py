import gzip
import json
import os
import time

import numpy as np
import pytest

import shardmill
from beam_jobs import JobError, Sentinel2, UsageError, Yt8m
from beam_jobs.cli import main
from beam_jobs.output import locking
from shardmill import storage
from tests import inputs
from tests.outputs import command, decoded, shard_hashes


@pytest.fixture(params=["gcs", "s3"])
def bucket(request):
    request.getfixturevalue(request.param)
    return {"gcs": "gs", "s3": "s3"}[request.param] + "://bucket"


def test_a_job_an_overwrite_an_append_and_verify(bucket, tmp_path):
    def upload(name, count, first):
        storage.write(
            f"{bucket}/in/{name}",
            inputs.write_videos(tmp_path / "in" / name, count, first).read_bytes(),
        )

    def run(source=f"{bucket}/in/*.tfrecord", output=f"{bucket}/out [1]", **options):
        return Yt8m(
            input=source, output=output, views="all", normalize="minmax", num_shards=2, **options
        ).run()

    out = f"{bucket}/out [1]"
    upload("train0.tfrecord", 12, 0)
    assert run().status == "written"
    assert run(f"{bucket}/in").status == "unchanged"
    storage.write(f"{out}/mine.txt", b"a user's file")
    assert run(overwrite=True, seed=1).status == "written"
    run(tmp_path / "in", tmp_path / "local", seed=1)
    shards = shardmill.read_manifest(out).splits["train/all"].shards
    assert [shard.sha256 for shard in shards] == shard_hashes(tmp_path / "local")["train/all"]

    upload("train1.tfrecord", 3, 12)
    assert run(append=True, seed=1).status == "appended"
    content = shardmill.read_manifest(out)
    expected = {"manifest.json", "mine.txt", *content.files(), *content["transform"]["files"]}
    assert {entry.path[len(out) + 1 :] for entry in storage.walk(out)} == expected
    assert main(["verify", out]) == 0
    for examples in (
        shardmill.load(out, "train/all").as_numpy_iterator(),
        shardmill.iter_examples(out, "train/all"),
    ):
        assert sorted(int(example["id"][1:]) for example in examples) == list(range(15))
    storage.delete(content.locate(shards[0].path))
    assert main(["verify", out]) == 1
    with pytest.raises(UsageError, match="not a shardmill output"):
        run(output=f"{bucket}/in", source=tmp_path / "in", overwrite=True)


def test_a_lease_blocks_until_it_expires(bucket):
    out = f"{bucket}/leased"
    with (
        locking.locked(out),
        pytest.raises(JobError, match=r"another run is writing here.* expires in \d+ s"),
        locking.locked(out),
    ):
        pass
    dead = locking.Lease(out, "dead_1")
    dead.write()
    time.sleep(2.1)
    with (
        locking.locked(out),
        pytest.raises(JobError, match="lease expired and another run took over"),
    ):
        dead.check()
    assert not list(storage.walk(out))


def test_scenes_on_an_object_store(bucket, tmp_path):
    inputs.write_scene(tmp_path / "scenes/20200101", 0, size=24)
    for path in (tmp_path / "scenes/20200101").iterdir():
        storage.write(f"{bucket}/scenes/20200101/{path.name}", path.read_bytes())
    np.testing.assert_equal(
        decoded(Sentinel2, f"{bucket}/scenes").splits,
        decoded(Sentinel2, tmp_path / "scenes").splits,
    )


def test_an_object_with_a_gzip_content_encoding(gcs, tmp_path, capsys):
    blob = gcs.blob("encoded/train0.tfrecord")
    blob.content_encoding = "gzip"
    blob.upload_from_string(gzip.compress(inputs.write_videos(tmp_path / "plain", 5).read_bytes()))
    assert decoded(Yt8m, "gs://bucket/encoded", views="all").counts == {"train/all": 5}
    assert main(["verify", "gs://bucket/encoded/train0.tfrecord", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["num_records"] == 5


def test_beams_s3_flags_reach_the_store(s3, tmp_path, monkeypatch):
    source = inputs.write_videos(tmp_path / "train0.tfrecord", 3)
    flags = [f"--s3_endpoint_url={os.environ['AWS_ENDPOINT_URL']}", "--s3_region_name=us-east-1"]
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ENDPOINT_URL")
        command("yt8m", "--input", source, "--output", "s3://bucket/flags", *flags)
    assert main(["verify", "s3://bucket/flags"]) == 0
