"""`shardmill remove` takes out exactly what was named, and leaves every count true."""

import datetime
import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import beam_jobs
import shardmill
from beam_jobs.output import removal
from beam_jobs.output.removal import Request
from tests.outputs import manifest, run_stage_here, serialized, shards, tree, values_of
from tests.release.cases import FIRST, SECOND, add_second_batch, printed, printed_json


def records(data):
    """Returns each split's serialized records, as stock TensorFlow reads them."""
    return {split: serialized(shards(data, split)) for split in manifest(data)["splits"]}


def name_of(record, *features):
    values = values_of(tf.train.Example.FromString(record).features)
    cells = (values[name][0] for name in features)
    return "/".join(cell.decode() if isinstance(cell, bytes) else str(cell) for cell in cells)


def without(splits, name, *features):
    left = {s: [r for r in own if name_of(r, *features) != name] for s, own in splits.items()}
    return {split: own for split, own in left.items() if own}


def remove(data, **request):
    """Removes without starting Beam."""
    return removal.remove(str(data), Request(**request), run_stage_here)


def assert_sound(data):
    printed("verify", data)
    printed("info", data)
    content = manifest(data)
    for name, split in content["splits"].items():
        label = next((n for n, f in split["features"].items() if f.get("label")), None)
        labels = Counter()
        for example in shardmill.iter_examples(data, name) if label else ():
            values = np.asarray(example[label])
            labels.update(map(str, values.ravel().tolist()))
        assert split["label_counts"] == labels
        added = [run["splits"][name] for run in content["runs"] if name in run["splits"]]
        assert sum(own["num_records"] for own in added) == split["num_records"]


def fingerprinted(data):
    tables = (pa.ipc.open_file(path).read_all() for path in data.glob("fingerprints-*"))
    return {value.decode() for table in tables for value in table["value"].to_pylist()}


@pytest.mark.parametrize(
    ("case", "features"),
    [
        (FIRST.cases["yt8m"], ["id"]),
        (FIRST.cases["audio"], ["id"]),
        (FIRST.cases["rejects"], ["id"]),
        (FIRST.cases["mtlcc"], ["tile_id"]),
        (SECOND.cases["yt8m"], ["id"]),
        (SECOND.cases["nightly"], ["id"]),
        (SECOND.cases["folds"], ["tile_id"]),
        (SECOND.cases["scenes"], ["location", "tile_id"]),
        (SECOND.cases["blocks"], ["id"]),
    ],
    ids=str,
)
def test_an_id_goes_from_every_split_and_nothing_else_changes(case, features, tmp_path):
    data = case.copy(tmp_path / "case") / "data"
    shutil.rmtree(data.parent / "in", ignore_errors=True)
    before, old = records(data), shardmill.read_manifest(data)
    split = next(name for name in before if "train" in name)
    name = name_of(before[split][0], *features).lstrip("/")
    holders = {
        shard.path
        for shard in old.shards
        if name in {name_of(r, *features).lstrip("/") for r in serialized([data / shard.path])}
    }
    result = remove(data, ids=[name])
    assert records(data) == without(before, name_of(before[split][0], *features), *features)
    assert {s.path for s in old.shards} - {s.path for s in result.manifest.shards} == holders
    assert not [path for path in holders if (data / path).exists()]
    stored = [sum(shard.num_records for shard in m.shards) for m in (old, result.manifest)]
    assert result.num_records == stored[0] - stored[1]
    assert sum(run.get("removed", 0) for run in result.manifest.runs) == result.num_records
    assert result.manifest["transform"]["files"] == old["transform"]["files"]
    assert name not in fingerprinted(data)
    assert_sound(data)


def test_a_group_goes_with_its_split_and_stays_out(tmp_path):
    case = SECOND.cases["speakers"]
    root = case.copy(tmp_path / "case")
    data, before = root / "data", records(root / "data")
    assert "dee" in fingerprinted(data)
    files = tree(data)
    planned = printed_json("remove", data, "--group", "dee", "--dry-run")
    assert tree(data) == files
    done = printed_json("remove", data, "--group", "dee")
    assert planned["removed"] == done["removed"] == {"test": len(before["test"])}
    assert records(data) == without(before, "dee", "group")
    assert "dee" not in fingerprinted(data)
    add_second_batch(root)
    case.run(root, append=True)
    assert "dee" not in {name_of(r, "group") for own in records(data).values() for r in own}
    assert_sound(data)


def test_a_group_is_fingerprinted_until_its_last_id_goes(tmp_path):
    data = SECOND.cases["speakers"].copy(tmp_path / "case") / "data"
    first, *others = (name_of(record, "id") for record in records(data)["test"])
    remove(data, ids=others)
    assert "dee" in fingerprinted(data)
    remove(data, ids=[first])
    assert "dee" not in fingerprinted(data)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_run_goes_and_keeps_its_number(compacted, tmp_path):
    data = SECOND.cases["nightly"].copy(tmp_path / "case") / "data"
    first_run = manifest(data)["runs"][0]["splits"]
    expected = {}
    for split in manifest(data)["splits"]:
        if later := shards(data, split)[first_run.get(split, {}).get("num_shards", 0) :]:
            expected[split] = sorted(serialized(later))
    if compacted:
        printed("compact", data, "--shard-size", "1MiB")
    printed("remove", data, "--run", 1)
    assert {split: sorted(own) for split, own in records(data).items()} == expected
    assert [bool(run["label_counts"]) for run in manifest(data)["runs"]] == [False, True]
    assert_sound(data)
    printed("remove", data, "--run", 1, status=2)


def test_before_takes_the_runs_that_are_older():
    runs = [
        {"time": time, "splits": {"train": {"num_records": count}}}
        for time, count in [
            (None, 3),
            ("2026-01-01T02:00:00+00:00", 0),
            ("2026-01-02T02:00:00+00:00", 3),
            ("2026-01-03T00:00:00+00:00", 3),
        ]
    ]
    time = datetime.datetime.fromisoformat
    assert removal._runs_before(runs, time("2026-01-03T00:00Z")) == [0, 2]
    assert removal._runs_before(runs, time("2026-01-02T02:30+01:00")) == [0]
    with pytest.raises(beam_jobs.UsageError, match="time of run 1 is not known"):
        removal._runs_before(runs, time("2025-01-01T00:00Z"))


def test_an_id_that_only_a_kept_version_has_is_purged(tmp_path):
    case = SECOND.cases["nightly"]
    root = case.copy(tmp_path / "case")
    data, before = root / "data", records(root / "data")
    case.run(root, append=True, keep_versions=5)
    remove(data, runs=[2])
    left = records(data)
    gone = next(record for record in before["train"] if record not in left["train"])
    assert gone in serialized(sorted(data.rglob("*.tfrecord.gz")))
    result = remove(data, ids=[name_of(gone, "id")])
    assert (result.num_records, records(data)) == (0, left)
    assert gone not in serialized(sorted(data.rglob("*.tfrecord.gz")))
    assert len(manifest(data)["history"]) == 1


def test_a_purge_deletes_the_shards_of_a_kept_version_whose_manifest_is_damaged(tmp_path):
    case = SECOND.cases["nightly"]
    root = case.copy(tmp_path / "case")
    data = root / "data"
    case.run(root, append=True, keep_versions=5)
    remove(data, runs=[2])
    next(data.glob("version-*.json")).write_text("{}")
    remove(data, ids=[name_of(records(data)["train"][0], "id")])
    listed = [path for split in manifest(data)["splits"] for path in shards(data, split)]
    assert sorted(map(str, data.rglob("*.tfrecord.gz"))) == sorted(map(str, listed))


def test_a_date_before_every_run_is_no_error(tmp_path):
    data = SECOND.cases["nightly"].copy(tmp_path / "case") / "data"
    before = tree(data)
    assert printed_json("remove", data, "--before", "2001-01-01")["status"] == "unchanged"
    assert "the oldest records" in printed("remove", data, "--before", "2001-01-01", "--dry-run")
    assert tree(data) == before


def test_a_series_goes_from_its_run(tmp_path):
    logs, data = tmp_path / "logs", tmp_path / "data"
    logs.mkdir()
    for name in ("ana_a", "ana_b", "ben_a", "eva_a"):
        (logs / f"{name}.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(20)))
    options = {"sensor": ["acc=x"], "source_rate": 10, "rate": 10, "window": 1, "quiet": True}
    beam_jobs.run(
        "sensors", input=logs, output=data, name_pattern="{group}_{series}.csv", **options
    )
    remove(data, ids=["ana/a"], groups=["eva"])
    described = [f"{s['group']}/{s['series']}" for s in manifest(data)["runs"][0]["series"]]
    left = {name_of(record, "group", "series") for record in records(data)["train"]}
    assert sorted(left) == described == ["ana/b", "ben/a"]


def test_ids_come_from_a_file_and_a_second_try_says_that_they_are_gone(tmp_path, capsys):
    data = SECOND.cases["yt8m"].copy(tmp_path / "case") / "data"
    before = records(data)
    name = name_of(before["train/all"][0], "id")
    (tmp_path / "ids.txt").write_bytes(f"\ufeff{name}\r\n\r\n".encode())
    printed("remove", data, "--ids-from", tmp_path / "ids.txt")
    assert records(data) == without(before, name, "id")
    printed("remove", data, f"--id={name}", "--dry-run", status=2)
    assert f"{name!r} (removed before)" in capsys.readouterr().err
    left = records(data)
    other = name_of(left["train/all"][0], "id")
    remove(data, ids=[name, other])
    assert records(data) == without(left, other, "id")


def test_a_rebuild_may_not_take_the_ids_from_another_column(tmp_path):
    (tmp_path / "rows.csv").write_text("user,note,x\nana,a,1.5\nben,b,2.5\neva,c,3.5\n")
    paths = {"input": tmp_path / "rows.csv", "output": tmp_path / "data", "quiet": True}
    beam_jobs.run("records", columns="id=user", **paths)
    remove(tmp_path / "data", ids=["ana"])
    with pytest.raises(beam_jobs.UsageError, match=r"would come back\. Keep --columns id=user"):
        beam_jobs.run("records", columns="id=note", overwrite=True, **paths)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say what to remove"),
        (["--id", "nobody", "--run", "2"], "has the id 'nobody'"),
        (["--id", ""], "is empty"),
        (["--id", "a", "-b"], "-b"),
        (["--group", "ana"], "have no groups"),
        (["--run", "0"], "there is no run 0"),
        (["--run", "3"], "there is no run 3"),
        (["--run", "1", "2"], "every record"),
        (["--ids-from", "absent.txt"], "no such file"),
    ],
    ids=str,
)
def test_a_wrong_request_changes_nothing(flags, message, tmp_path, capsys):
    data = SECOND.cases["nightly"].copy(tmp_path / "case") / "data"
    before = tree(data)
    failure = json.loads(printed("remove", data, *flags, "--json", status=2))
    assert message in capsys.readouterr().err
    assert failure["status"] == "failed" and message in failure["error"]
    assert tree(data) == before


def test_format_1_appends_after_losing_its_analyzed_split(tmp_path):
    case = FIRST.cases["har"]
    root = case.copy(tmp_path / "case")
    remove(root / "data", ids=[name_of(r, "id") for r in records(root / "data")["train"]])
    assert "train" not in manifest(root / "data")["splits"]
    add_second_batch(root)
    assert case.run(root, append=True).status == "appended"
    assert_sound(root / "data")
