"""Choosing bands, files with many of them, clouds, and `--patches`."""

import numpy as np
import pytest
import rasterio

import shardmill
from beam_jobs import JobError, Sentinel2
from beam_jobs.cli import main
from tests.inputs import write_files, write_raster, write_scene
from tests.outputs import decoded, manifest

TERMS = (500000, 10, 0, 5000000, 0, -10)
ORDER = "B1 B2 B3 B4 B5 B6 B7 B8 B9 B10 B11 B12 B8A"


def test_eurosat_matches_rasterio(real_data, tmp_path):
    source = real_data / "sentinel2/eurosat"
    flags = f"--patches --resample 10 --band-order {ORDER} --bands B4 B3 B2 B8A".split()
    assert main(["sentinel2", "--input", str(source), "--output", str(tmp_path), *flags]) == 0
    classes = manifest(tmp_path)["classes"]
    examples = list(shardmill.load(tmp_path, "train").as_numpy_iterator())
    assert sorted(example["label"] for example in examples) == [0, 1, 2]
    for example in examples:
        name = example["id"].decode()
        assert name.startswith(classes[example["label"]] + "/")
        with rasterio.open(source / name) as raster:
            expected = np.moveaxis(raster.read([4, 3, 2, 13]), 0, -1) * 1e-4
        np.testing.assert_allclose(example["x"], expected, rtol=1e-6)


def test_only_the_bands_asked_for_are_needed_and_resampled_at_any_size(tmp_path):
    arrays = write_scene(tmp_path / "20200101", 0, without=["B03", "B12"])
    result = decoded(Sentinel2, tmp_path, bands=["B8", "B02"], tile_size=16)
    assert list(result.plan.schema.analyzed) == ["x10"]
    np.testing.assert_array_equal(
        result.splits["train"][0]["x10"][0], arrays["x10"][:16, :16, [3, 0]]
    )
    result = decoded(Sentinel2, tmp_path, bands=["B9", "B4", "B11"], resample=10, tile_size=7)
    planes = [(6, "x60", 1), (1, "x10", 2), (2, "x20", 4)]
    whole = np.dstack([arrays[n][..., i].repeat(f, 0).repeat(f, 1) for f, n, i in planes])
    assert result.counts == {"train": 36}
    for record in result.splits["train"]:
        row, column = divmod(record["tile_id"], 6)
        np.testing.assert_array_equal(record["x"][0], whole[7 * row :, 7 * column :][:7, :7])


def test_a_file_with_many_bands_is_read_by_its_descriptions(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 9000, (8, 8, 3))
    path = write_raster(tmp_path / "export_2020-06-01.tif", pixels, TERMS, "float32")
    options = {"bands": ["B2", "B11"], "resample": 10, "tile_size": 8}
    with pytest.raises(JobError, match="does not name its 3 bands.*--band-order"):
        decoded(Sentinel2, tmp_path, **options)
    with rasterio.open(path, "r+") as raster:
        raster.descriptions = ["B11", "QA60", "B02"]
    [record] = decoded(Sentinel2, tmp_path, **options).splits["train"]
    np.testing.assert_array_equal(record["x"][0], pixels[..., [2, 0]])


def test_clouds_are_masked_or_dropped_and_counted(tmp_path):
    for name, cloudy_columns in (("20200101", 1), ("20200202", 4), ("20200303", 0)):
        write_raster(tmp_path / name / "B02.tif", np.full((12, 12), 500), TERMS)
        classes = np.tile(np.where(np.arange(6) < cloudy_columns, 9, 4), (6, 1))
        write_raster(
            tmp_path / name / "SCL.tif", classes, (500000, 20, 0, 5000000, 0, -20), "uint8"
        )
    result = decoded(
        Sentinel2, tmp_path, bands=["B2"], tile_size=12, mask_scl=[3, 9], max_cloud=0.5
    )
    [record] = result.splits["train"]
    assert record["doy"].tolist() == [1, 63, 0]
    assert (record["x10"][..., 0] == 0).sum((1, 2)).tolist() == [24, 0, 144]
    assert result.ledger.notes["observations dropped by --max-cloud"] == 1
    assert result.ledger.notes["10 m pixels masked by --mask-scl"] == 24
    (tmp_path / "20200303/SCL.tif").unlink()
    with pytest.raises(JobError, match="20200303 lacks SCL"):
        decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=12, max_cloud=0.5)


def test_each_part_of_an_acquisition_is_masked_by_its_own_classes(tmp_path):
    """By pairs of columns, the first part is empty, saturated, cloudy twice and clear twice."""
    parts = {
        "130000": ([0, 65535, 9000, 9000, 2000, 2000], [4, 4, 9, 9, 4, 4]),
        "150000": ([8000, 8000, 3000, 8000, 8000, 3000], [9, 9, 4, 9, 9, 4]),
    }
    coarse = (500000, 20, 0, 5000000, 0, -20)
    for time, (values, classes) in parts.items():
        folder = tmp_path / f"S2A_MSIL2A_20210601T101031_N0300_R022_T32UPU_20210601T{time}"
        write_raster(folder / "B02.tif", np.tile(np.repeat(values, 2), (12, 1)), TERMS)
        write_raster(folder / "B05.tif", np.tile(values, (6, 1)), coarse)
        write_raster(folder / "SCL.tif", np.tile(classes, (6, 1)), coarse, "uint8")
    result = decoded(
        Sentinel2, tmp_path, bands=["B2", "B5"], tile_size=12, mask_scl=[9], max_cloud=0.2
    )
    [record] = result.splits["train"]
    expected = np.tile([0, 0, 3000, 0, 2000, 2000], (6, 1))
    np.testing.assert_array_equal(record["x20"][0, ..., 0], expected)
    np.testing.assert_array_equal(record["x10"][0, ..., 0], expected.repeat(2, 0).repeat(2, 1))


def test_patch_folders_take_labels_from_a_table_and_are_appended(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    options = {"patches": True, "metadata": tmp_path / "t.csv", "max_bad_records": 1}
    arrays = {n: write_scene(source / f"p{n}", n, size=18 if n == 3 else 12) for n in range(4)}
    rows = "file_name,label\np0,hop\np1,rye\np2,hop\np3,rye\n"
    write_files(tmp_path, {"t.csv": rows})
    summary = Sentinel2(input=source, output=out, **options).run()
    assert (summary.written, summary.rejected) == (3, 1)
    assert Sentinel2(input=source, output=out, **options).run().status == "unchanged"
    arrays[4] = write_scene(source / "p4", 4, size=12)
    write_files(tmp_path, {"t.csv": rows + "p4,rye\n"})
    assert Sentinel2(input=source, output=out, append=True, **options).run().written == 1
    found = {int(e["id"][-1:]): e for e in shardmill.iter_examples(out, "train")}
    assert {n: e["label"] for n, e in found.items()} == {0: 0, 1: 1, 2: 0, 4: 1}
    for n, example in found.items():
        np.testing.assert_array_equal(np.rint(example["x20"] * 1e4), arrays[n]["x20"])


def test_files_at_20_m_are_resampled_to_10(tmp_path):
    pixels = np.arange(1, 37).reshape(6, 6)
    write_raster(tmp_path / "20200101/B2.tif", pixels, (500000, 20, 0, 5000000, 0, -20))
    [record] = decoded(Sentinel2, tmp_path, bands=["B2"], resample=10, tile_size=12).splits["train"]
    np.testing.assert_array_equal(record["x"][0, ..., 0], pixels.repeat(2, 0).repeat(2, 1))
    assert tuple(record["geotransform"]) == TERMS
