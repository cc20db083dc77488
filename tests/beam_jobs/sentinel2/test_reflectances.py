"""What a product, or a raster itself, says of its values."""

import numpy as np
import pytest
import rasterio

import shardmill
from beam_jobs import JobError, Sentinel2
from tests.inputs import write_files, write_raster, write_scene
from tests.outputs import decoded, manifest

TERMS = (500000, 10, 0, 5000000, 0, -10)
VALUES = np.arange(1500, 1536).reshape(6, 6)


def codes(source, tmp_path, **options):
    summary = Sentinel2(input=source, output=tmp_path / "dry", dry_run=True, **options).run()
    return {warning["code"]: warning["message"] for warning in summary.warnings}


def reflectances(record, name="x10"):
    stored, offsets = record[name].astype(int), record["offset"][:, None, None, None]
    return np.where(stored > 0, stored + offsets, 0)


def test_bigearthnet_matches_rasterio_with_no_flags(real_data, tmp_path):
    source = real_data / "sentinel2/bigearthnet"
    summary = Sentinel2(input=source, output=tmp_path).run()
    assert any(notice.startswith("offset 0, from no metadata") for notice in summary.notices)
    tiles = sorted(shardmill.iter_examples(tmp_path, "train"), key=lambda e: e["tile_id"])
    whole = np.block([[tiles[5 * r + c]["x10"][0, ..., 0] for c in range(5)] for r in range(5)])
    with rasterio.open(next(source.rglob("*_B02.tif"))) as raster:
        np.testing.assert_allclose(whole, raster.read(1) * 1e-4, rtol=1e-6)
    means = manifest(tmp_path)["statistics"]["x10"]["per_channel"]["mean"]
    assert means[0] == pytest.approx(0.0595, abs=1e-4)


def test_the_shared_cases(real_data, tmp_path):
    cases = real_data.parent / "cases/scenes"
    masked = decoded(Sentinel2, cases / "internal-mask").splits["train"]
    assert max(record["x10"].max() for record in masked) == 2000
    assert "--offset 0" in codes(cases / "offset-already-off", tmp_path)["negative_reflectance"]
    assert "negative_reflectance" not in codes(cases / "offset-already-off", tmp_path, offset=0)


@pytest.mark.parametrize(
    ("pixels", "dtype", "declared", "expected"),
    [
        (VALUES, "uint16", {"nodata": 1500}, VALUES * (VALUES != 1500)),
        (np.where(VALUES % 2, 65535, VALUES), "uint16", {}, VALUES * (1 - VALUES % 2)),
        (VALUES, "uint16", {"scales": [1e-4], "offsets": [-0.1]}, VALUES - 1000),
        (
            np.where(VALUES % 2, -9999, VALUES),
            "int16",
            {"nodata": -9999},
            VALUES * (1 - VALUES % 2),
        ),
        (VALUES, "float32", {}, VALUES),
        ((VALUES - 1560) / 1e4, "float32", {}, VALUES - 1560),
        (np.where(VALUES % 2, np.nan, VALUES / 1e4), "float32", {}, VALUES * (1 - VALUES % 2)),
        (VALUES / 7e3, "float32", {}, None),
    ],
)
def test_what_a_raster_declares_counts(tmp_path, pixels, dtype, declared, expected):
    path = write_raster(tmp_path / "20200101/B02.tif", pixels, TERMS, dtype)
    with rasterio.open(path, "r+") as raster:
        for name, value in declared.items():
            setattr(raster, name, value)
    if expected is None:
        with pytest.raises(JobError, match="B02.tif: the value .* cannot be stored without loss"):
            decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6)
        return
    [record] = decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6).splits["train"]
    np.testing.assert_array_equal(reflectances(record)[0, ..., 0], expected)


def test_a_product_keeps_its_metadata_without_safe_in_its_name(tmp_path):
    write_scene(tmp_path / "mine/GRANULE/L2A_T32TQM_A041_20190601T100502/IMG_DATA", 0, size=24)
    write_files(
        tmp_path, {"mine/MTD_MSIL2A.xml": '<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET>'}
    )
    assert decoded(Sentinel2, tmp_path).splits["train"][0]["offset"].tolist() == [-1000]


def test_folders_of_tiles_follow_the_same_rule(tmp_path):
    for date in ("20210601", "20230601"):
        for meters, bands in ((10, 4), (20, 6), (60, 3)):
            pixels = np.full((60 // meters, 60 // meters, bands), 1500)
            write_raster(tmp_path / f"7/{date}_{meters}m.tif", pixels, TERMS)
    write_raster(tmp_path / "7/y.tif", np.ones((6, 6)), TERMS)
    with pytest.raises(JobError, match="20230601 has no metadata"):
        decoded(Sentinel2, tmp_path)
    [[record]] = decoded(Sentinel2, tmp_path, offset="20230601=-1000").splits.values()
    assert reflectances(record)[:, 0, 0, 0].tolist() == [1500, 500]


def test_halves_are_one_observation_and_an_empty_date_is_none(tmp_path):
    whole = np.tile(VALUES, (1, 2))
    is_left = np.arange(12) < 4
    for name, pixels in {
        "S2A_MSIL2A_20200101T100031_N0213_R122_T32TQM_20200101T120000": whole * is_left,
        "S2A_MSIL2A_20200101T100031_N0500_R122_T32TQM_20230101T130000": (whole + 1000) * ~is_left,
        "S2A_MSIL2A_20200202T100031_N0213_R122_T32TQM_20200202T120000": whole * is_left,
        "S2A_MSIL2A_20200303T100031_N0213_R122_T32TQM_20200303T120000": whole,
    }.items():
        write_raster(tmp_path / name / "B02.tif", pixels, TERMS)
    left, right = decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6).splits["train"]
    assert (left["doy"].tolist(), left["num_observations"]) == ([1, 33, 63], 3)
    assert (right["doy"].tolist(), right["num_observations"]) == ([1, 63, 0], 2)
    np.testing.assert_array_equal(reflectances(left)[0, ..., 0], VALUES)
    np.testing.assert_array_equal(reflectances(right)[:2, ..., 0], [VALUES, VALUES])


def test_warnings_of_levels_and_labels(tmp_path):
    source = tmp_path / "in"
    write_scene(source / "S2A_MSIL1C_20200101T100031", 0)
    write_scene(source / "S2A_MSIL2A_20200202T100031", 1, without=["B10"])
    ids = np.arange(48 * 48).reshape(48, 48) % 3
    far = write_raster(tmp_path / "far.tif", ids, (400000, *TERMS[1:]))
    assert {"mixed_levels", "unlabelled"} <= codes(source, tmp_path, label_raster=far).keys()
    write_files(tmp_path, {"classes.txt": "0|a\n1|b\n"})
    options = {"label_raster": write_raster(tmp_path / "y.tif", ids, TERMS)}
    found = codes(source, tmp_path, classes=tmp_path / "classes.txt", offset=0, **options)
    assert found.keys() == {"mixed_levels", "unlisted_labels"} and "2" in found["unlisted_labels"]


def test_a_scale_alone_says_nothing_of_the_offset(tmp_path):
    path = write_raster(tmp_path / "a/S2A_20230601T101031_N0400_R022/B02.tif", VALUES, TERMS)
    with rasterio.open(path, "r+") as raster:
        raster.scales = [1e-4]
    for options, offset in (({}, -1000), ({"offset": "a/S2A=0"}, 0)):
        [record] = decoded(Sentinel2, tmp_path, bands=["B2"], tile_size=6, **options).splits[
            "train"
        ]
        assert record["offset"].tolist() == [offset]
