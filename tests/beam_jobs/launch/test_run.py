"""Reruns, overwrites, appends, overlap and bad records."""

import json
import shutil

import numpy as np
import pytest

import beam_jobs
import shardmill
from beam_jobs import Audio, JobError, UsageError, Yt8m
from beam_jobs.cli import main
from beam_jobs.output import locking
from tests import inputs
from tests.inputs import video, write_records, write_videos
from tests.outputs import by_id, manifest, shard_hashes, shards, tree

OPTIONS = {"views": "all", "normalize": "minmax", "num_shards": 2}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    write_videos(folder / "in" / "train0.tfrecord", 20)
    Yt8m(input=folder / "in", output=folder / "out", **OPTIONS).run()
    return folder


@pytest.fixture
def out(first_run, tmp_path):
    return shutil.copytree(first_run / "out", tmp_path / "out")


@pytest.fixture
def run(first_run, tmp_path, out):
    """Runs the first job again on a copy of its output. Files in `tmp_path/new` join the input."""

    def again(**options):
        sources = [first_run / "in", *tmp_path.glob("new")]
        return beam_jobs.run("yt8m", **({"input": sources, "output": out} | OPTIONS | options))

    return again


def test_an_unchanged_rerun_does_nothing_but_repair_the_copies(out, run):
    before = tree(out)
    shutil.rmtree(out / "transform_fn")
    (out / "transformed_metadata" / "schema.pbtxt").write_text("stale")
    for options in ({}, {"overwrite": True, "workers": 1}, {"append": True}):
        assert run(**options).status == "unchanged"
        assert tree(out) == before
    assert not (out / ".shardmill-staging").exists()


def test_a_change_is_spelled_out_and_needs_a_flag(out, run, tmp_path):
    before = tree(out)
    write_videos(tmp_path / "new" / "train1.tfrecord", 1)
    with pytest.raises(UsageError) as refusal:
        run(seed=4)
    for part in (
        "--seed was 0 and is now 4",
        f"1 new input: {tmp_path}/new/train1.tfrecord",
        "--overwrite",
        "--append",
    ):
        assert part in str(refusal.value)
    assert tree(out) == before


def test_overwrite_replaces_our_files_and_keeps_the_users(out, run):
    old, order = shards(out, "train/all"), list(by_id(out, "train/all"))
    mine = {"notes.txt": "mine", "train/all/mine.txt": "mine", "transform_fn/mine.txt": "mine"}
    inputs.write_files(out, mine)
    assert run(overwrite=True, seed=1, split="training", num_shards=50).status == "written"
    assert not any(path.exists() for path in old) and len(list(out.glob("transform-*"))) == 1
    assert all((out / name).exists() for name in mine)
    assert len(shards(out, "training/all")) == 20  # never an empty shard
    assert (
        sorted(by_id(out, "training/all"))
        == sorted(order)
        != list(by_id(out, "training/all"))
        != order
    )
    assert main(["verify", str(out)]) == 0


def test_a_lost_shard_is_not_up_to_date_and_comes_back_the_same(out, run):
    hashes, lost = shard_hashes(out), shards(out, "train/all")[0]
    lost.unlink()
    with pytest.raises(UsageError, match=f"missing or have the wrong size: train/all/{lost.name}"):
        run()
    run(overwrite=True)
    assert shard_hashes(out) == hashes


@pytest.mark.parametrize(
    "files", [{"deep/thesis.tex": "mine"}, {"manifest.json": '{"name": "an app"}'}]
)
def test_a_folder_that_is_not_ours_is_never_touched(run, tmp_path, files):
    folder = inputs.write_files(tmp_path / "theirs", files)
    with pytest.raises(UsageError, match="not a shardmill"):
        run(output=folder, overwrite=True)
    assert tree(folder) == {name: content.encode() for name, content in files.items()}


def test_append_adds_new_files_with_the_frozen_transform(out, run, tmp_path):
    before, old = manifest(out), tree(out)
    bright = inputs.sequence_example(
        {"id": b"bright", "labels": [1]}, {"rgb": [b"\xff" * 8], "audio": [b"\x80" * 4]}
    )
    write_records(tmp_path / "new" / "train1.tfrecord", [bright, video("v3 again", 14, 3), b"\xff"])
    summary = run(append=True, normalize=None, max_bad_records=1)
    assert (summary.status, summary.read, summary.written) == ("appended", 3, 2)
    assert summary.outside_range == {
        "mean_audio": 0,
        "mean_rgb": 0.5,
        "std_audio": 0.5,
        "std_rgb": 0.5,
    }
    after, records = manifest(out), by_id(out, "train/all")
    assert (after["statistics"], after["transform"]) == (before["statistics"], before["transform"])
    replaced = ("manifest.json", before["contents"]["files"]["path"])
    assert all(tree(out)[name] == data for name, data in old.items() if name not in replaced)
    assert [path.name[-26:-12] for path in shards(out, "train/all")] == [
        "00000-of-00002",
        "00001-of-00002",
    ] * 2
    np.testing.assert_array_equal(records["v3 again"]["mean_rgb"], records["v3"]["mean_rgb"])
    assert after["counts"] == {"read": 23, "written": 22, "skipped": 0, "rejected": 1}
    assert after["splits"]["train/all"]["label_counts"]["1"] == 5
    assert run(append=True).status == run(max_bad_records=1).status == "unchanged"
    assert main(["verify", str(out)]) == 0

    moved = (tmp_path / "new").rename(tmp_path / "moved")
    assert run(append=True, input=moved).status == "unchanged"
    write_videos(moved.rename(tmp_path / "new") / "train1.tfrecord", 1)
    with pytest.raises(
        JobError, match=r"train1\.tfrecord: changed since it went into the data set"
    ):
        run(append=True)


def test_append_refuses_other_options_and_other_features(run, tmp_path):
    with pytest.raises(UsageError, match="--normalize was minmax and is now zscore"):
        run(append=True, normalize="zscore")
    wide = inputs.sequence_example({"id": b"wide"}, {"rgb": [bytes(9)], "audio": [bytes(4)]})
    with pytest.raises(JobError, match="differs .* in mean_rgb, std_rgb"):
        run(append=True, input=write_records(tmp_path / "train9.tfrecord", [wide]))


def test_append_keeps_the_class_order(tmp_path):
    def add(name, **options):
        inputs.write_files(tmp_path / "in", {name: inputs.clip(inputs.tone(440))})
        return Audio(input=tmp_path / "in", output=tmp_path / "out", append=True, **options).run()

    inputs.write_files(tmp_path / "in", {"b/1.wav": inputs.clip(inputs.tone(880))})
    assert add("c/1.wav").status == "written"
    assert add("c/2.wav").status == "appended"
    labels = {e["id"]: e["label"] for e in shardmill.iter_examples(tmp_path / "out", "train")}
    assert labels == {b"b/1.wav": 0, b"c/1.wav": 1, b"c/2.wav": 1}
    with pytest.raises(JobError, match="unknown class: 'a' is not among b, c"):
        add("a/1.wav")


def test_a_second_run_stops_at_once(out, run):
    with locking.locked(str(out)), pytest.raises(JobError, match="another run is writing here"):
        run()
    assert run().status == "unchanged"


def test_bad_records_within_the_limit_are_listed_and_past_it_nothing_is_published(
    out, run, tmp_path
):
    before = manifest(out)
    path = write_records(
        tmp_path / "new" / "train1.tfrecord",
        [video("a"), b"\xff", video("b", labels=[-1]), video("c"), video("d")],
    )
    for limit in (1, "7%"):
        with pytest.raises(
            JobError,
            match=f"(?s)record 1 .*record 2 .*2 bad records.* is {limit}. Nothing was published",
        ):
            run(overwrite=True, max_bad_records=limit)
        assert manifest(out) == before and main(["verify", str(out)]) == 0
    summary = run(overwrite=True, max_bad_records="8%")
    assert (summary.read, summary.written, summary.rejected, summary.resumed_units) == (
        25,
        23,
        2,
        1,
    )
    assert summary.metrics["records_read"] == 25 and summary.metrics["records_written"] == 23
    rejected = manifest(out)["rejected"]
    assert rejected["reasons"] == {"label out of range": 1, "not a video record": 1}
    first = json.loads((out / rejected["path"]).read_text().splitlines()[0])
    assert (first["file"], first["position"]) == (
        str(path),
        f"record 1 at offset {len(video('a')) + 16}",
    )

    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(JobError, match="hides the rest of the file"):
        run(overwrite=True, max_bad_records="100%")


def test_a_job_past_the_limit_stops_early(tmp_path):
    big = inputs.sequence_example({"id": b"x"}, {"rgb": inputs.frames(0, 300, 2000)})
    for number in range(30):
        write_records(tmp_path / "in" / f"train{number:02d}.tfrecord", [big, b"\xff"])
    with pytest.raises(JobError, match="At least 1 bad record among 2 read"):
        Yt8m(input=tmp_path / "in", output=tmp_path / "out", workers=1).run()


def test_a_dry_run_estimates_checks_and_writes_nothing(first_run, run, tmp_path):
    summary = run(dry_run=True, output=tmp_path / "planned")
    [(split, estimate)] = summary.splits.items()
    assert (summary.status, split, estimate["num_records"], estimate["num_shards"]) == (
        "dry_run",
        "train/all",
        20,
        2,
    )
    assert estimate["num_bytes"] == pytest.approx(
        sum(p.stat().st_size for p in shards(first_run / "out", split)), rel=0.3
    )
    write_records(tmp_path / "new" / "train1.tfrecord", [b"\xff"])
    with pytest.raises(JobError, match=r"train1\.tfrecord: record 0"):
        run(dry_run=True, output=tmp_path / "planned")
    assert not (tmp_path / "planned").exists()
