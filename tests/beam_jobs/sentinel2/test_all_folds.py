"""`--fold all`: splits that share their shards."""

import collections
import dataclasses
import json

import numpy as np
import pytest

import shardmill
from beam_jobs import JobError, Sentinel2, UsageError
from beam_jobs.cli import main
from beam_jobs.output.rollback import rolling_back
from beam_jobs.review.quality_checks import warnings_of
from shardmill.commands import runs, verify
from tests.inputs import CLASS_IDS, tile_arrays, write_mtlcc

TILES = {tile: tile_arrays(tile, nobs=4, size=6, real=3) for tile in range(16)}
LISTS = {"eval": [0, 1]}
for fold in range(3):
    LISTS[f"fold{fold}/train"] = [tile for tile in range(2, 16) if tile % 3 != fold]
    LISTS[f"fold{fold}/test"] = [tile for tile in range(2, 16) if tile % 3 == fold]


def write_folds(root, present=TILES, lists=LISTS, sections=("2016",)):
    tiles = {tile: TILES[tile] for tile in present}
    write_mtlcc(root, dict.fromkeys(sections, (4, tiles)), [], size=6)
    for name, listed in lists.items():
        stem = "_".join(reversed(name.split("/")))
        (root / "tileids" / f"{stem}.tileids").write_text("".join(f"{t}\n" for t in listed))
    return root


def job(folder, **options):
    return Sentinel2(input=folder / "in", output=folder / "out", fold="all", **options)


def ids(folder, split):
    return [int(example["tile_id"]) for example in shardmill.iter_examples(folder, split)]


def label_counts(tiles):
    found = (i for tile in tiles for i in TILES[tile]["labels"][0].ravel())
    return collections.Counter(str(CLASS_IDS.index(i) if i in CLASS_IDS else -1) for i in found)


def assert_statistics_cover(manifest, tiles):
    values = np.stack([TILES[tile]["x10"][TILES[tile]["doy"] > 0] for tile in tiles]) * 1e-4
    assert manifest["statistics"]["x10"]["count"] == values.size
    assert manifest["statistics"]["x10"]["mean"] == pytest.approx(values.mean())
    assert manifest["baseline"]["num_records"] == len(tiles)


def test_every_fold_from_one_copy(tmp_path, capsys):
    write_folds(tmp_path / "in")
    dry, summary = job(tmp_path, dry_run=True).run(), job(tmp_path, num_shards=2).run()
    out, manifest = tmp_path / "out", shardmill.read_manifest(tmp_path / "out")
    for found in (dry, summary):
        sizes = {name: split["num_records"] for name, split in found.splits.items()}
        assert sizes == {n: len(own) for n, own in LISTS.items()}
        assert [w["code"] for w in found.warnings] == ["unlisted_labels"]  # the tiles' id 99
    for name, listed in LISTS.items():
        assert sorted(ids(out, name)) == listed
        assert manifest.splits[name].label_counts == label_counts(listed)
    assert sorted(ids(out, "*")) == [*TILES]
    order = ids(out, "fold0/train")
    assert order == [example["tile_id"] for example in shardmill.load(out, "fold0/train")]
    assert {tile % 3 for tile in order[:2]} == {1, 2}
    assert_statistics_cover(manifest, range(2, 16))
    assert any("the statistics cover the 14 records" in notice for notice in summary.notices)
    assert runs.num_records(manifest.runs[0]) == 16
    assert manifest.runs[0]["label_counts"] == label_counts(TILES)
    capsys.readouterr()
    assert verify.main([str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["num_records"] == 16
    assert main(["info", str(out)]) == 0
    assert "stored once: 16 in all" in capsys.readouterr().out
    assert main(["report", str(out), "--output", str(tmp_path / "report.html")]) == 0
    assert job(tmp_path, num_shards=2).run().status == "unchanged"

    split = manifest.splits["fold0/test"]
    for name in ("fold0/test", "fold0/train"):
        own = manifest.splits[name]
        doubled = {name: dataclasses.replace(own, shards=own.shards + split.shards)}
        changed = dataclasses.replace(manifest, splits=manifest.splits | doubled)
        assert "twice" in next(changed.count_faults())
    del manifest["splits"]["fold0/train"]["label_counts"]["1"]
    assert [warning.code for warning in warnings_of(manifest.json)] == ["class_missing"]


def test_append_rollback_and_a_lost_manifest(tmp_path):
    out = tmp_path / "out"
    write_folds(tmp_path / "in", [0, 2, 3, 5, 6])
    job(tmp_path, analyze="fold0/train").run()
    first = shardmill.read_manifest(out)
    assert first["transform"]["analyzed_splits"] == ["fold0/train"]
    assert_statistics_cover(first, [2, 5])
    write_folds(tmp_path / "in")
    summary = job(tmp_path, append=True).run()
    assert (summary.status, summary.written) == ("appended", 11)
    assert [warning["code"] for warning in summary.warnings] == ["unlisted_labels"]
    assert {name: sorted(ids(out, name)) for name in LISTS} == LISTS
    with rolling_back(str(out)) as rollback:
        assert rollback.manifest["splits"] == first["splits"]
    assert verify.main([str(out)]) == 0
    (out / "manifest.json").unlink()
    job(tmp_path, force=True).run()
    assert verify.main([str(out)]) == 0


def test_sections_and_picked_tiles(tmp_path):
    lists = {"fold0/train": [2], "fold1/train": [3], "fold1/test": [2]}
    write_folds(tmp_path / "in", lists=lists, sections=("2016", "2017"))
    summary = job(tmp_path, section=("2016", "2017"), tile_ids=(2, 3, 4), dry_run=True).run()
    names = {f"{year}/{name}" for year in (2016, 2017) for name in (*lists, "unlisted")}
    assert ({*summary.splits}, summary.written) == (names, 6)


def test_a_tile_in_two_splits_of_one_fold_is_an_error(tmp_path):
    write_folds(tmp_path / "in", lists=LISTS | {"fold2/test": [3]})
    with pytest.raises(JobError, match=r"test_fold2\.tileids both list the tile 3"):
        job(tmp_path).run()


def test_the_option():
    assert [Sentinel2(input="a", output="b", fold=k).fold for k in (0, "2")] == [0, 2]
    for wrong in (-1, "every", True, 1.5):
        with pytest.raises(UsageError, match="--fold"):
            Sentinel2(input="a", output="b", fold=wrong)


def test_a_split_of_many_parts_is_read_from_all_of_them_at_once(tmp_path):
    """Folds that are drawn apart from each other give many small parts, here one for each pair."""
    tiles = {tile: tile_arrays(tile, nobs=4, size=6, real=3) for tile in range(32)}
    write_mtlcc(tmp_path / "in", {"2016": (4, tiles)}, tiles, size=6)
    for bit in range(4):
        listed = "".join(f"{tile}\n" for tile in tiles if tile // 2 >> bit & 1)
        (tmp_path / "in" / "tileids" / f"train_fold{bit + 1}.tileids").write_text(listed)
    job(tmp_path).run()
    order = ids(tmp_path / "out", "fold0/train")
    assert len({tile // 2 for tile in order[:16]}) == 16
    assert order == [one["tile_id"] for one in shardmill.load(tmp_path / "out", "fold0/train")]
