"""`shardmill compact` changes no record, mixes the runs, and keeps each record's run known."""

import json
import shutil
from collections import Counter

import pytest

import shardmill
from beam_jobs.cli import main
from shardmill.format import provenance
from tests.inputs import write_files
from tests.outputs import manifest, serialized, shard_hashes, shards, stored, tree
from tests.release.cases import ALL_CASES
from tests.words import Words, held
from transforms.editing import compaction

NIGHTS, WORDS = 4, 300


def add_night(root, night, count=WORDS):
    files = {
        f"train/{label}/{night}.txt": "".join(f"{night}-{label}{n}\n" for n in range(count // 2))
        for label in ("cat", "dog")
    }
    source = write_files(root / "in", files)
    Words(input=source, output=root / "out", append=True, compression="none").run(quiet=True)


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    root = tmp_path_factory.mktemp("nights")
    for night in range(NIGHTS):
        add_night(root, night)
    return root


@pytest.fixture
def out(nights, tmp_path):
    return shutil.copytree(nights / "out", tmp_path / "out")


@pytest.fixture
def compact(capsys):
    def run(folder, *flags):
        capsys.readouterr()
        assert main(["compact", str(folder), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def size_for_two(out):
    return f"--shard-size={shardmill.read_manifest(out).splits['train'].num_bytes * 6 // 10}"


def records_with_runs(folder):
    """For each split, how often each pair of a serialized record and its run occurs."""
    return {
        name: Counter(
            (record, int(run))
            for entry in split["shards"]
            for record, run in zip(
                serialized([folder / entry["path"]]),
                provenance.record_runs(str(folder), entry),
                strict=True,
            )
        )
        for name, split in provenance.splits_with_runs(shardmill.read_manifest(folder)).items()
    }


def assert_runs_are_the_nights(out):
    entries = provenance.splits_with_runs(shardmill.read_manifest(out))["train"]["shards"]
    runs = [run for entry in entries for run in provenance.record_runs(str(out), entry)]
    assert runs == [int(record["word"][0][:1]) for record in stored(out, "train")]
    return runs


def test_each_new_shard_is_a_shuffled_fair_sample_of_all_runs(out, compact):
    before, old = records_with_runs(out), shards(out, "train")
    result = compact(out, size_for_two(out))
    assert (result["status"], result["merged_shards"], result["new_shards"]) == ("compacted", 4, 2)
    assert records_with_runs(out) == before
    assert not any(path.exists() for path in old)
    runs = assert_runs_are_the_nights(out)
    assert Counter(runs[:600]) == dict.fromkeys(range(NIGHTS), 150)
    assert all(len(set(runs[start : start + 50])) == NIGHTS for start in range(0, 1200, 50))
    assert main(["verify", str(out)]) == 0


def test_the_bytes_depend_on_neither_workers_nor_memory(out, tmp_path, compact, monkeypatch):
    other, size = shutil.copytree(out, tmp_path / "other"), size_for_two(out)
    compact(out, size, "--workers=1")
    monkeypatch.setattr(compaction, "_MEMORY_BYTES", 100)
    compact(other, size, "--workers=3")
    assert shard_hashes(out) == shard_hashes(other)
    assert manifest(out)["splits"] == manifest(other)["splits"]


def test_a_dry_run_and_a_second_compaction_change_nothing(out, compact):
    before = tree(out)
    result = compact(out, "--dry-run")
    assert (result["status"], result["merged_shards"], result["new_shards"]) == ("dry_run", 4, 1)
    assert tree(out) == before
    compact(out)
    before = tree(out)
    assert compact(out)["status"] == "unchanged"
    assert tree(out) == before


def test_appends_and_their_rollback_go_on_afterwards(nights, out, tmp_path, compact, capsys):
    compact(out)
    assert main(["rollback", str(out)]) == 2
    assert "remove" in capsys.readouterr().err
    before = held(out)
    shutil.copytree(nights / "in", tmp_path / "in")
    add_night(tmp_path, NIGHTS, count=10)
    assert len(assert_runs_are_the_nights(out)) == NIGHTS * WORDS + 10
    again = shutil.copytree(out, tmp_path / "again")
    assert main(["rollback", str(out)]) == 0
    assert held(out) == before
    assert compact(again)["merged_shards"] == 2
    assert len(assert_runs_are_the_nights(again)) == NIGHTS * WORDS + 10


def test_a_shard_that_was_swapped_is_not_given_a_valid_hash(out, capsys):
    first, second = shards(out, "train")[:2]
    shutil.copy(first, second)  # it has the same size, and sound records
    before = tree(out)
    assert main(["compact", str(out)]) == 1
    assert second.name in capsys.readouterr().err
    assert tree(out) == before


def test_wrong_usage(out, tmp_path, capsys):
    assert main(["compact", str(out), "--dryrun"]) == 2
    assert "Did you mean --dry-run?" in capsys.readouterr().err
    assert main(["compact", str(tmp_path / "missing")]) == 2
    assert "has no manifest.json" in capsys.readouterr().err


@pytest.mark.parametrize("case", ALL_CASES, ids=str)
def test_the_data_sets_of_the_releases(case, tmp_path, compact):
    folder = shutil.copytree(case.data, tmp_path / "data")
    before = records_with_runs(folder)
    compact(folder, "--shard-size=1GiB")
    assert records_with_runs(folder) == before
    after = shardmill.read_manifest(folder)
    assert set(Counter(shard.path.rpartition("/")[0] for shard in after.shards).values()) == {1}
    assert main(["verify", str(folder)]) == 0
