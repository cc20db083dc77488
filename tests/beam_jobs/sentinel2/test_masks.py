"""`--patches` with `--label-raster`, and label rasters that have several bands."""

import numpy as np
import pytest
import rasterio

import shardmill
from beam_jobs import JobError, Sentinel2
from tests.inputs import write_files, write_raster, write_scene
from tests.outputs import decoded, manifest
from transforms.sentinel2.scenes import masks as masks_module

OPTIONS = {"patches": True, "bands": ["B2"], "band_order": ["B2"], "offset": 0}
IDS = np.random.default_rng(0).integers(1, 4, (8, 24))


def terms(column):
    return (500000 + 10 * column, 10, 0, 5000000, 0, -10)


@pytest.fixture
def root(tmp_path):
    """Three neighbouring patches. Their masks are in the input too, under unrelated names."""
    for index, name in enumerate("abc"):
        place = terms(8 * index)
        write_raster(tmp_path / f"in/{name}.tif", np.full((8, 8), 900 + index), place)
        write_raster(tmp_path / f"in/maps/{9 - index}.tif", IDS[:, 8 * index :][:, :8], place)
    return tmp_path / "in"


def masks_of(source, rasters, **options):
    result = decoded(Sentinel2, source, label_raster=rasters, **OPTIONS, **options)
    return result, {record["id"].decode(): record["mask"] for record in result.splits["train"]}


def test_masks_are_matched_by_place_and_are_the_label(root):
    result, masks = masks_of(root, root / "maps")
    assert result.plan.schema.label("train").name == "mask"
    np.testing.assert_array_equal(np.hstack(list(masks.values())), IDS)
    assert [len(source.side_paths) for source in result.plan.sources] == [1, 1, 1]


def test_an_offset_for_the_whole_name_of_a_patch_spares_longer_names(tmp_path):
    for name in ("p_1", "p_10"):
        write_raster(tmp_path / f"crop/{name}.tif", np.full((8, 8), 1900), terms(0))
    records = decoded(Sentinel2, tmp_path, **OPTIONS | {"offset": ["-1000", "p_1=0"]}).splits
    assert [record["offset"] for record in records["train"]] == [0, -1000]


def test_rasters_on_other_grids_are_joined_and_missing_labels_are_reported(root, tmp_path):
    write_raster(tmp_path / "maps/left.tif", IDS[:, :3], terms(0))
    write_raster(tmp_path / "maps/right.tif", IDS[:, 3:12], terms(3))
    result, masks = masks_of(root / "*.tif", tmp_path / "maps")
    expected = np.where(np.arange(24) < 12, IDS, -1)
    np.testing.assert_array_equal(np.hstack(list(masks.values())), expected)
    assert "no label lies on the patch" in str(list(result.ledger.findings.warnings()))
    assert list(masks_of(root / "*.tif", tmp_path / "maps", min_labelled=0.6)[1]) == ["a.tif"]


def test_of_several_masks_at_one_place_the_one_named_after_the_patch_wins(tmp_path):
    for number in (1, 10, 11):
        write_raster(tmp_path / f"in/p_{number}.tif", np.full((8, 8), 900), terms(0))
        write_raster(tmp_path / f"maps/p_{number}_map.tif", np.full((8, 8), number), terms(0))
    _, masks = masks_of(tmp_path / "in", tmp_path / "maps")
    assert {name: mask.max() for name, mask in masks.items()} == {
        f"p_{number}.tif": number for number in (1, 10, 11)
    }


def write_pairs(folder, numbers):
    """Writes patches side by side, each with a mask that is named after it and holds its number."""
    for number in numbers:
        place = terms(8 * number)
        write_raster(folder / f"in/p_{number}.tif", np.full((8, 8), 900), place)
        write_raster(folder / f"maps/p_{number}_map.tif", np.full((8, 8), number), place)


def job_for(folder, **options):
    paths = {"input": folder / "in", "output": folder / "out", "label_raster": folder / "maps"}
    return Sentinel2(**paths, **OPTIONS, **options)


def test_planning_opens_only_a_sample_of_the_masks_that_are_named_after_patches(tmp_path):
    write_pairs(tmp_path, range(1, 13))
    (tmp_path / "maps/p_9_map.tif").write_bytes(b"not a raster")
    masks = {source.name: source.side_paths for source in job_for(tmp_path).plan().sources}
    assert masks == {f"p_{n}.tif": [f"{tmp_path}/maps/p_{n}_map.tif"] for n in range(1, 13)}


def test_places_win_over_names_that_contradict_them(tmp_path):
    write_pairs(tmp_path, [1, 2])
    write_raster(tmp_path / "maps/p_1_map.tif", np.full((8, 8), 2), terms(16))
    write_raster(tmp_path / "maps/p_2_map.tif", np.full((8, 8), 1), terms(8))
    _, masks = masks_of(tmp_path / "in", tmp_path / "maps")
    assert {name: mask.min() for name, mask in masks.items()} == {"p_1.tif": 1, "p_2.tif": 2}


@pytest.mark.parametrize(
    "shape, column, message",
    [((8, 8), 20, "is named after the patch, but has other edges"), ((8, 8, 3), 16, "has 3 bands")],
)
def test_decoding_checks_the_masks_that_planning_did_not_open(
    tmp_path, monkeypatch, shape, column, message
):
    monkeypatch.setattr(masks_module, "_PAIRS_TO_TRY", 1)
    write_pairs(tmp_path, [1, 2])
    write_raster(tmp_path / "maps/p_2_map.tif", np.ones(shape), terms(column))
    with pytest.raises(JobError, match=f"p_2_map.tif {message}"):
        job_for(tmp_path).run()


def test_a_rerun_changes_nothing_and_an_append_takes_new_patches_with_their_masks(tmp_path):
    write_pairs(tmp_path, [1, 2])
    write_raster(tmp_path / "in/bare.tif", np.full((8, 8), 900), terms(0))
    job_for(tmp_path).run()
    write_pairs(tmp_path, [3])
    job_for(tmp_path, append=True).run()
    appended = manifest(tmp_path / "out")
    job_for(tmp_path).run()
    assert manifest(tmp_path / "out") == appended
    examples = shardmill.load(tmp_path / "out", "train").as_numpy_iterator()
    assert sorted(example["mask"].max() for example in examples) == [-1, 1, 2, 3]

    # This raster is the mask of a new patch, but also lies on a patch that is already written.
    write_pairs(tmp_path, [0])
    with pytest.raises(JobError, match="p_0_map.tif is new, and bears on the records"):
        job_for(tmp_path, append=True).run()


def test_a_patch_without_a_reference_system_is_a_bad_record(root):
    write_raster(root / "d.tif", np.full((8, 8), 900), terms(0), crs=None)
    with pytest.raises(JobError, match="d.tif.*needs a reference system"):
        Sentinel2(
            input=root, output=root.parent / "out", label_raster=root / "maps", **OPTIONS
        ).run()


@pytest.mark.parametrize("column", ["label=kind", "labels=kind", None])
def test_classes_number_the_mask_and_a_table_gives_splits_and_labels(root, tmp_path, column):
    table = "file,kind,part\na.tif,wood,train\nb.tif,lake,train\nc.tif,wood,test\n"
    write_files(tmp_path, {"table.csv": table, "classes.txt": "3|c\n1|a\n2|b\n"})
    out = tmp_path / "out"
    Sentinel2(
        input=root,
        output=out,
        label_raster=root / "maps",
        classes=tmp_path / "classes.txt",
        metadata=[str(tmp_path / "table.csv")],
        columns=["file=file", "split=part", *([column] if column else [])],
        **OPTIONS,
    ).run()
    [example] = shardmill.load(out, "test").as_numpy_iterator()
    np.testing.assert_array_equal(example["mask"], IDS[:, 16:] % 3)
    assert manifest(out)["classes"] == (["lake", "wood"] if column else ["c", "a", "b"])
    if column:
        assert np.ravel(example[column.partition("=")[0]]).tolist() == [1]


def test_a_real_reference_map_of_bigearthnet(real_data, tmp_path):
    [path] = (real_data / "sentinel2/bigearthnet-extras").glob("*_reference_map.tif")
    with rasterio.open(path) as raster:
        ids, place, crs = raster.read(1), raster.transform.to_gdal(), raster.crs
    write_raster(tmp_path / "patch/B02.tif", np.full(ids.shape, 900), place, crs=crs)
    [mask] = masks_of(tmp_path, path)[1].values()
    np.testing.assert_array_equal(mask, np.where(ids, ids.astype(int), -1))


@pytest.mark.parametrize("patches", [False, True])
def test_a_label_raster_in_colours_is_refused(tmp_path, patches):
    write_scene(tmp_path / "in/20200101", 0)
    path = write_raster(tmp_path / "rgb.tif", np.ones((48, 48, 3)), terms(0), "uint8")
    with pytest.raises(JobError, match=r"rgb\.tif has 3 bands.*convert each colour to an id"):
        decoded(Sentinel2, tmp_path / "in", label_raster=path, patches=patches)


@pytest.mark.parametrize(("value", "advice"), [(1.5, "interpolation"), (70000, "--classes")])
def test_an_unusable_id_is_traced_to_its_raster(tmp_path, value, advice):
    write_scene(tmp_path / "in/20200101", 0, 24)
    (tmp_path / "maps").mkdir()
    for index, own in enumerate([1, value, 2]):
        place = {"crs": "EPSG:32632", "transform": rasterio.Affine.from_gdal(*terms(8 * index))}
        path = tmp_path / f"maps/{index}.tif"
        with rasterio.open(path, "w", "GTiff", 8, 24, 1, dtype="float32", **place) as raster:
            raster.write(np.full((1, 24, 8), own))
    for patches in (False, True):
        found = decoded(Sentinel2, tmp_path / "in", label_raster=tmp_path / "maps", patches=patches)
        message = str(found.ledger.rejects)
        assert f"{value} in {tmp_path}/maps/1.tif" in message and advice in message


@pytest.mark.parametrize(
    ("step", "options", "codes"),
    [
        (4, {"holdout": "eval=0.5"}, ["leak"]),
        (8, {"holdout": "eval=0.5"}, []),
        (4, {}, []),
        (4, {"holdout": "eval=0.5", "name_pattern": "{group}_{number}.tif"}, []),
    ],
)
def test_overlapping_patches_that_are_held_out_singly_get_a_warning(tmp_path, step, options, codes):
    for number in range(3):
        write_raster(tmp_path / f"in/p_{number}.tif", np.full((8, 8), 900), terms(step * number))
    job = Sentinel2(input=tmp_path / "in", output=tmp_path / "out", **OPTIONS, **options)
    assert [warning.code for warning in job.plan().warnings] == codes
