"""`shardmill index` on the data sets that the release wrote."""

import json
import os
import shutil

import pytest

import shardmill
from beam_jobs.cli import main
from beam_jobs.output import locking
from shardmill.format import file_names
from shardmill.storage.local import LocalStore
from tests.beam_jobs.output import disk_changes
from tests.outputs import manifest, serialized, shards, tree
from tests.release import values
from tests.release.cases import CASES, add_second_batch, printed, printed_json
from tests.release.values import assert_same, expected
from transforms.write import shard_file

HAR = CASES["har"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(shard_file, "_STORED_BLOCK_BYTES", 100)
    monkeypatch.setattr(shard_file, "_MAX_BLOCK_BYTES", 100)


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(HAR.data, tmp_path / "data")


def without_shards(content):
    return content | {"splits": {n: s | {"shards": None} for n, s in content["splits"].items()}}


@pytest.mark.parametrize("case", CASES.values(), ids=str)
def test_only_the_shard_entries_change(case, tmp_path):
    data = shutil.copytree(case.data, tmp_path / "data")
    old = shardmill.read_manifest(case.data).shards
    result = printed_json("index", data)
    assert (result["status"], result["indexed"]) == ("indexed", len(old))
    assert without_shards(manifest(data)) == without_shards(manifest(case.data))
    for before, after in zip(old, shardmill.read_manifest(data).shards, strict=True):
        assert after.index
        assert serialized([data / after.path]) == serialized([case.data / before.path])
        assert len({file_names.SHARD.fullmatch(s.path).groups() for s in (before, after)}) == 1
    assert printed_json("verify", data)["faults"] == []
    assert values.shuffled(data, position=3) == values.shuffled(case.data, position=3)
    once = tree(data)
    assert printed_json("index", data)["status"] == "unchanged" and tree(data) == once


def test_reruns_appends_and_rollback_go_on(tmp_path):
    root = HAR.copy(tmp_path / "copy")
    data = root / "data"
    assert "Indexed" in printed("index", data)
    indexed, listed = tree(data), shardmill.read_manifest(data).shards
    assert HAR.run(root).status == "unchanged" and tree(data) == indexed
    printed("rollback", data, status=2)
    add_second_batch(root)
    assert HAR.run(root, append=True).status == "appended"
    assert_same(values.examples(data), expected(HAR)["appended"], 2e-5)

    appended = tree(data)
    shutil.rmtree(data / "indexes")
    printed("index", data)
    assert tree(data) == appended

    printed("rollback", data)
    assert shardmill.read_manifest(data).shards == listed
    assert printed_json("verify", data)["faults"] == []


@pytest.mark.parametrize("has_other_blocks", [False, True])
def test_a_damaged_index_is_written_anew(data, monkeypatch, has_other_blocks):
    printed("index", data)
    before = tree(data)
    path = data / shardmill.read_manifest(data).splits["train"].shards[0].index.path
    path.write_bytes(path.read_bytes()[::-1])
    [fault] = printed_json("verify", data, status=1)["faults"]
    assert fault.startswith(str(path)) and "shardmill index" in fault
    if has_other_blocks:
        monkeypatch.undo()
    assert printed_json("index", data)["indexed"] == 1
    assert (tree(data) == before) != has_other_blocks
    assert printed_json("verify", data)["faults"] == []
    assert_same(values.examples(data), expected(HAR)["examples"])


@pytest.mark.parametrize("place", [4, 40, None], ids=["header", "records", "missing"])
def test_a_damaged_shard_gets_no_new_hash(data, capsys, place):
    path = shards(data, "train")[-1]
    content = bytearray(path.read_bytes())
    path.unlink()
    if place:
        content[place] ^= 1
        path.write_bytes(content)
    before = tree(data)
    assert main(["index", str(data)]) == 1
    assert path.name in capsys.readouterr().err and tree(data) == before


def test_it_needs_a_data_set_and_the_lock(data, tmp_path):
    printed("index", tmp_path / "nothing", status=2)
    with locking.locked(str(data)):
        printed("index", data, status=1)
    assert tree(data) == tree(HAR.data)


def test_a_kill_or_a_failure_at_each_step(data, tmp_path, monkeypatch):
    def run(folder, after_step):
        def watch(do_it, step, paths):
            do_it()
            after_step()

        with monkeypatch.context() as patch:
            patch.setattr(os, "cpu_count", lambda: 1)
            with disk_changes.intercepted(watch, disk_changes.FILE_STEPS):
                return main(["index", str(folder)])

    monkeypatch.setattr(LocalStore, "flush", lambda store, path: None)
    left = []
    assert not run(data, lambda: left.append(shutil.copytree(data, tmp_path / f"kill{len(left)}")))
    assert len(left) > 20
    for number in range(len(left)):
        steps = iter(range(1000))

        def fail(steps=steps, number=number):
            if next(steps) == number:
                raise OSError(5, "Input/output error")

        left.append(shutil.copytree(HAR.data, tmp_path / f"failure{number}"))
        run(left[-1], fail)
    for folder in left:
        assert manifest(folder) in (manifest(HAR.data), manifest(data))
        assert_same(values.examples(folder), expected(HAR)["examples"])
        printed("index", folder)
        assert tree(folder) == tree(data)


def test_a_shard_that_splits_share_is_indexed_once(data):
    content = manifest(data)
    content["splits"]["all"] = content["splits"]["train"]
    content["schema"]["parts"] = {"train": ["train", "all"]}
    (data / "manifest.json").write_text(json.dumps(content))
    assert printed_json("index", data)["indexed"] == len(shardmill.read_manifest(HAR.data).shards)
    assert shards(data, "all") == shards(data, "train")
    assert printed_json("verify", data)["faults"] == []
