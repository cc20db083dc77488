"""A data set that a release wrote opens, whole, and can be served from and added to."""

import json
import shutil
from pathlib import Path

import pytest

import shardmill
from tests.outputs import manifest, shards, stored, tree
from tests.release import surface, values
from tests.release.cases import (
    ALL_CASES,
    CASES,
    FIRST,
    SECOND,
    add_second_batch,
    printed,
    printed_json,
    set_times,
)
from tests.release.values import assert_same, expected

COMPUTED = 2e-5  # other library versions and processors round differently
NIGHTLY = SECOND.cases["nightly"]


def cases(wanted=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(wanted, ALL_CASES)), ids=str)


def format2_cases(*names):
    return cases(lambda case: case.release == SECOND and (not names or case.name in names))


@cases()
def test_iter_examples(case):
    assert_same(values.examples(case.data), expected(case)["examples"])


@cases()
def test_load(case):
    """Each call traces a graph, so of format 2 only the splits that training reads are loaded."""
    for split, examples in expected(case)["examples"].items():
        if case.release == FIRST or split in ("train", "train/all", "train/frames", "fold0/train"):
            assert_same(values.loaded(case.data, split), examples)
            batch = values.training_batch(case.data, split)
            assert_same(batch, expected(case)["training_batch"][split])


@cases(lambda case: case.name != "rejects")  # it has an append, and those are now mixed in evenly
def test_a_seed_and_a_saved_position_mean_what_they_did(case):
    assert values.shuffled(case.data) == expected(case)["shuffled"]
    assert values.shuffled(case.data, position=3) == expected(case)["resumed"]


@format2_cases("nightly", "blocks")
def test_reading_resumes_at_a_position_that_the_release_gave(case):
    saved = expected(case)["saved_position"]
    assert_same(list(values.shuffled_batches(case.data, saved["position"])), saved["rest"])


@format2_cases("nightly", "blocks")
def test_a_follower_resumes_from_a_state_that_the_release_gave(case):
    saved = expected(case)["follower"]
    state = json.loads(saved["state"].replace(case.neutral_path, str(case.folder)))
    records = shardmill.Follower(state).read(shards(case.data, "train")[0])
    assert [record.offset for record in records] == saved["rest"]


@format2_cases()
def test_random_access(case):
    examples = expected(case)["examples"]
    wanted = {
        split: [examples[split][place] for place in order]
        for split, order in expected(case)["stored_order"].items()
    }
    assert_same(values.random_access(case.data), wanted)


@format2_cases("nightly", "blocks")
def test_a_slice_and_a_choice_of_classes(case):
    assert_same(values.selections(case.data), expected(case)["selections"])


@format2_cases()
def test_the_releases_indexes_need_no_rewriting(case, tmp_path):
    data = shutil.copytree(case.data, tmp_path / "data")
    assert printed_json("index", data)["status"] == "unchanged"
    assert tree(data) == tree(case.data)


@cases()
def test_unscale(case):
    assert_same(values.unscaled(case.data), expected(case)["unscaled"], COMPUTED)


@cases(lambda case: case.job == "sentinel2")
def test_original_class_ids(case):
    assert_same(shardmill.original_class_ids(case.data, [-1, 0, 1, 2]), expected(case)["class_ids"])


@cases()
def test_serving(case):
    served = values.served(case, expected(case)["raw"])
    assert_same(served, expected(case)["served"], case.tolerance)


@format2_cases()
def test_serving_module(case):
    served = values.served_by_module(case, expected(case)["batch"])
    assert_same(served, expected(case)["served_by_module"], case.tolerance)


@cases()
@pytest.mark.parametrize("command", ["verify", "info"])
def test_verify_and_info(case, command):
    assert_same(printed_json(command, case.data), expected(case)[command], may_add_keys=True)


@cases()
def test_head(case):
    assert_same(values.heads(case.data), expected(case)["head"])


@cases()
def test_what_is_shown_to_people(case, tmp_path):
    printed("report", case.data, "--output", tmp_path / "report.html")
    page, info = (tmp_path / "report.html").read_text(), printed("info", case.data)
    assert printed("verify", case.data).startswith("OK")
    for split, records in expected(case)["examples"].items():
        assert split in page and split in info
        head = printed("head", case.data, "--split", split)
        assert all(name in head and name in info for name in records[0])
    release = expected(case)["info"]
    assert all(name in page for name in (*release["statistics"], *release["rejected"]["reasons"]))


@cases(lambda case: not case.is_pipeline)
@pytest.mark.parametrize("flag", [None, "overwrite", "append"])
def test_a_rerun_changes_nothing(case, flag, tmp_path):
    root = case.copy(tmp_path / "copy")
    before = tree(root / "data")
    assert case.run(root, **{flag: True} if flag else {}).status == "unchanged"
    assert tree(root / "data") == before


@cases(lambda case: case.is_built_in)
def test_a_rerun_of_the_command_changes_nothing(case, tmp_path):
    root = case.copy(tmp_path / "copy")
    assert printed_json(case.job, *case.flags(root))["status"] == "unchanged"


@cases(lambda case: case.release == SECOND and not case.is_pipeline)
def test_the_releases_own_lists_recognize_an_input_that_has_moved(case, tmp_path):
    root = shutil.copytree(case.folder, tmp_path / "copy")  # with no path rewritten
    set_times(root)
    assert case.run(root).status == "unchanged"
    assert printed_json("verify", root / "data")["ok"]


@pytest.mark.parametrize(
    ("case", "old_inputs"),
    [(case, "in place") for case in ALL_CASES if case.appends and case != NIGHTLY]
    + [(case, "moved") for case in CASES.values() if case.appends]
    + [(case, "gone") for case in (CASES["audio"], CASES["rejects"], NIGHTLY)],
    ids=str,
)
def test_append_and_its_rollback(case, old_inputs, tmp_path):
    root = case.copy(tmp_path / "copy")
    data, source = root / "data", root / "in"
    before = manifest(data)
    if old_inputs == "moved":
        source = source.rename(root / "elsewhere")
    elif old_inputs == "gone":
        for entry in shardmill.read_manifest(data)["inputs"]:
            if entry["role"] == "data":
                Path(entry["path"]).unlink()
    add_second_batch(root, source.name)

    summary = case.run(root, input=source, append=True)

    assert summary.status == "appended"
    codes = {warning["code"] for warning in summary.warnings}
    assert codes >= set(expected(case).get("append_warnings", ()))  # 0.1.0 had no warnings
    after = manifest(data)
    for split, old in before["splits"].items():
        kept = shards(data, split)[: len(old["shards"])]
        assert [p.read_bytes() for p in kept] == [p.read_bytes() for p in shards(case.data, split)]
        assert_same(after["splits"][split]["features"], old["features"], may_add_keys=True)
    for key in ("statistics", "transform"):
        assert_same(after[key], before[key], 0, may_add_keys=True)
    # Every record, old and new: none is lost or doubled, and none has another feature.
    assert_same(values.examples(data), expected(case)["appended"], case.tolerance)
    for split, records in expected(case)["appended"].items():
        assert [set(record) for record in stored(data, split)] == [set(r) for r in records]
    assert_same(values.tallies(data), expected(case)["tallies"], may_add_keys=True)
    assert printed_json("verify", data)["ok"]
    assert case.run(root, input=source, append=True).status == "unchanged"

    printed("rollback", data)
    assert_same(values.examples(data), expected(case)["examples"])
    assert printed_json("verify", data)["ok"]


@pytest.mark.smoke
def test_the_releases_append_is_rolled_back_and_made_again(tmp_path):
    root = NIGHTLY.copy(tmp_path / "copy")
    data, released = root / "data", expected(NIGHTLY)

    assert printed_json("rollback", data)["status"] == "rolled_back"
    assert_same(values.examples(data), released["rolled_back"]["examples"])
    assert_same(values.tallies(data), released["rolled_back"]["tallies"], may_add_keys=True)
    assert printed_json("verify", data)["ok"]
    printed("rollback", data, status=2)

    assert NIGHTLY.run(root, append=True).status == "appended"
    assert_same(values.examples(data), released["examples"], COMPUTED)
    assert printed_json("verify", data)["ok"]


@pytest.mark.smoke
@format2_cases()
def test_a_fresh_run_writes_the_releases_shards(case, tmp_path):
    """Processors may round computed floats differently, so those are compared within a tolerance.

    The bytes must be the release's wherever no value differs, and in an exact case none may.
    """
    root = shutil.copytree(case.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("data"))
    case.write(root)
    data, released = root / "data", expected(case)

    examples = values.examples(data)
    assert_same(examples, released["examples"], case.tolerance)
    assert shard_counts(data) == shard_counts(case.data)
    if case.is_exact or values.plain(examples) == values.plain(released["examples"]):
        assert values.shard_digests(data) == released["shard_digests"]
    old, new = (
        surface.json_fields(dict(shardmill.read_manifest(folder))) for folder in (case.data, data)
    )
    assert surface.missing_fields(old, new) == []


def shard_counts(data):
    splits = manifest(data)["splits"]
    return {name: [s["num_records"] for s in split["shards"]] for name, split in splits.items()}


@cases(lambda case: case.name in ("har", "centred"))
def test_a_new_data_set_borrows_the_transform(case, tmp_path):
    root = case.copy(tmp_path / "copy")
    case.run(root, input=root / "more", output=root / "new", transform_from=root / "data")
    key = "id" if case.name == "har" else "name"
    appended = {record[key]: record for record in expected(case)["appended"]["train"]}
    records = list(shardmill.iter_examples(root / "new", "train"))
    assert len(records) == len(appended) - len(expected(case)["examples"]["train"]) > 0
    for record in records:
        assert_same(record, appended[record[key]], COMPUTED, may_add_keys=True)


def test_scenes_are_rebuilt_for_a_new_date(tmp_path):
    case = CASES["scenes"]
    root = case.copy(tmp_path / "copy")
    shutil.copytree(root / "in/2023-06-01", root / "in/2023-07-01")
    before = tree(root / "data")
    assert printed_json(case.job, *case.flags(root), status=2)["status"] == "failed"
    assert tree(root / "data") == before

    assert case.run(root, overwrite=True).status == "written"
    assert printed_json("verify", root / "data")["ok"]  # which finds old shards that are left over
    for split, records in expected(case)["examples"].items():
        tiles = {int(t["tile_id"]): t for t in shardmill.iter_examples(root / "data", split)}
        records = [record for record in records if record["x10"].any()]  # or it is no observation
        assert sorted(tiles) == sorted(int(record["tile_id"]) for record in records)
        for record in records:
            tile = tiles[int(record["tile_id"])]
            assert_same(tile["x10"], record["x10"][[0, 1, 1]])
            assert_same(tile["labels"], record["labels"])
