"""A data set that the release wrote opens, whole, and can be served from and added to."""

import shutil
from pathlib import Path

import pytest

import shardmill
from tests.outputs import manifest, shards, stored, tree
from tests.release import values
from tests.release.cases import CASES, add_second_batch, printed, printed_json
from tests.release.values import assert_same, expected

COMPUTED = 2e-5  # other library versions and processors round differently


def cases(wanted=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(wanted, CASES.values())), ids=str)


@cases()
def test_iter_examples(case):
    assert_same(values.examples(case.data), expected(case)["examples"])


@cases()
def test_load(case):
    assert_same(values.loaded(case.data), expected(case)["examples"])
    assert_same(values.training_batch(case.data), expected(case)["training_batch"])


@cases(lambda case: case.name != "rejects")  # it has an append, and those are now mixed in evenly
def test_a_seed_and_a_saved_position_mean_what_they_did(case):
    assert values.shuffled(case.data) == expected(case)["shuffled"]
    assert values.shuffled(case.data, position=3) == expected(case)["resumed"]


@cases()
def test_unscale(case):
    assert_same(values.unscaled(case.data), expected(case)["unscaled"], COMPUTED)


@cases(lambda case: case.job == "sentinel2")
def test_original_class_ids(case):
    assert_same(shardmill.original_class_ids(case.data, [-1, 0, 1, 2]), expected(case)["class_ids"])


@cases()
def test_serving(case):
    assert_same(values.served(case, expected(case)["raw"]), expected(case)["served"], COMPUTED)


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


@cases()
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


@pytest.mark.parametrize(
    ("case", "old_inputs"),
    [(case, place) for case in CASES.values() if case.appends for place in ("in place", "moved")]
    + [(CASES[name], "gone") for name in ("audio", "rejects")],
    ids=str,
)
def test_append(case, old_inputs, tmp_path):
    root = case.copy(tmp_path / "copy")
    data, source = root / "data", root / "in"
    before = manifest(data)
    if old_inputs == "moved":
        source = source.rename(root / "elsewhere")
    elif old_inputs == "gone":
        for entry in before["inputs"]:
            if entry["role"] == "data":
                Path(entry["path"]).unlink()
    add_second_batch(root, source.name)

    assert case.run(root, input=source, append=True).status == "appended"

    after = manifest(data)
    for split, old in before["splits"].items():
        kept = shards(data, split)[: len(old["shards"])]
        assert [p.read_bytes() for p in kept] == [p.read_bytes() for p in shards(case.data, split)]
        assert_same(after["splits"][split]["features"], old["features"], may_add_keys=True)
    for key in ("statistics", "transform"):
        assert_same(after[key], before[key], 0, may_add_keys=True)
    # Every record, old and new: none is lost or doubled, and none has another feature.
    assert_same(values.examples(data), expected(case)["appended"], COMPUTED)
    for split, records in expected(case)["appended"].items():
        assert [set(record) for record in stored(data, split)] == [set(r) for r in records]
    assert_same(values.tallies(data), expected(case)["tallies"], may_add_keys=True)
    assert printed_json("verify", data)["ok"]
    assert case.run(root, input=source, append=True).status == "unchanged"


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
